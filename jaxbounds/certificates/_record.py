"""The record that every certificate is: its claim, and how that is checked, saved and shown."""

import abc
import dataclasses
import math
import os
import textwrap
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from .._core import html_table, read_delta, statement, storage
from ._inequalities import MARGIN

SAMPLE = "the examples are independent draws from the law that the risk is taken under"
PRETRAINED = "what the learner holds of an earlier training was made without these rows"

# What is printed under a headline: pairs of a name and its text.
Lines = list[tuple[str, str]]


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Record(abc.ABC):
    """A value that holds with probability 1 - delta, and a witness from which it follows.

    A method adds its terms and its witness as fields, and `assumptions` as a field or a property.
    If its call took data, it extends `verify` to take the data in the same way.
    """

    value: float
    delta: float
    if TYPE_CHECKING:
        assumptions: Any = dataclasses.field(init=False)

    @property
    def kind(self) -> str:
        """The same for every certificate."""
        return "confidence bound"

    @property
    def standard_error(self) -> None:
        """None, since the value is a bound."""
        return None

    def verify(self) -> float:
        """The value, computed again. Raises ValueError if it claims more than the witness shows."""
        read_delta(self.delta)
        return self._verified_value()

    def save(self, path: str | os.PathLike) -> None:
        """Write the record and its witness to one .npz, for :func:`jaxbounds.load`."""
        storage.write(path, self._for_saving())

    @abc.abstractmethod
    def to_pandas(self) -> Any:
        """The figures as a DataFrame. It needs pandas."""

    @abc.abstractmethod
    def _verified_value(self) -> float:
        """The value that the witness gives, once each entry is found to agree with the witness."""

    @abc.abstractmethod
    def _headline(self) -> str:
        """The claim, in one line."""

    @abc.abstractmethod
    def _lines(self) -> Lines:
        """What is printed between the headline and the assumptions."""

    def _for_saving(self) -> "Record":
        """The record with each field in a form that a file can hold."""
        return self

    def _confirm(self, name: str, found: Any, supported: Any = None) -> None:
        """Raise unless a field is `supported` by what the witness gives, or by default equal."""
        recorded = getattr(self, name)
        confirm(name, recorded, found, recorded == found if supported is None else supported)

    def _confirm_value(self, found: float, least: float = 0.0) -> None:
        """Raise if the value is under `found`, by more than another machine's rounding."""
        allowed = 1e-6 * (found - least) + (MARGIN - 1) * abs(found)
        self._confirm("value", found, found <= self.value + allowed)

    def _confirm_assumptions(self, needed: tuple[str, ...]) -> None:
        self._confirm("assumptions", needed, set(needed) <= set(self.assumptions))

    def _confirm_digests(self, recorded: dict[str, str], parts: str) -> None:
        """Raise if one of the parts that only training again could recompute was edited."""
        for name, digest in storage.digests(self._for_saving(), parts).items():
            if digest != recorded.get(name):
                raise ValueError(f"{name} was edited: its witness is of the run that was made")

    def _shown(self) -> tuple[str, Lines]:
        assumed = [("assumes", text) for text in self.assumptions]
        return f"{self._headline()} ({self.kind})", self._lines() + assumed

    def __repr__(self) -> str:
        headline, lines = self._shown()
        # A name may hold a row's label, which can have any length.
        width = max([16, *(len(name) for name, _ in lines if len(name) <= 32)])
        under = " " * (width + 3)
        filled = (
            textwrap.fill(text, 92, initial_indent=f"  {name:<{width}} ", subsequent_indent=under)
            for name, text in lines
        )
        return "\n".join([headline, *filled])

    def _repr_html_(self) -> str:
        headline, lines = self._shown()
        return html_table(lines, caption=headline)


class Summary(NamedTuple):
    """A certificate in a few words, for a table of several.

    `covers` says whether the predictor is "fixed" or "random", and `rows` which rows were used.
    """

    method: str
    covers: str
    rows: str


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class RiskRecord(Record):
    """A bound on a predictor's risk, from its mean loss on n rows.

    A method adds `predictor`, which names it, as a field or a property.
    """

    n: int
    empirical_risk: float
    loss_range: tuple[float, float]
    _title: ClassVar[str] = "Certificate"
    if TYPE_CHECKING:
        predictor: Any = dataclasses.field(init=False)

    def to_pandas(self) -> Any:
        """Its line of :func:`jaxbounds.compare_certificates`, as a DataFrame. It needs pandas."""
        import pandas as pd

        names = ("value", "delta", "empirical_risk", "n")
        figures = {name: getattr(self, name) for name in names}
        words = self._summary()._asdict() | {"predictor": self.predictor, "loss": self._loss_text()}
        return pd.DataFrame([figures | words])

    @abc.abstractmethod
    def _summary(self) -> Summary: ...

    def _loss_text(self) -> str:
        return "in [{:.10g}, {:.10g}]".format(*self.loss_range)

    def _headline(self) -> str:
        return f"{self._title}: {statement(self, 'risk', self._digits)}"

    def _risk_line(self) -> tuple[str, str]:
        (low, high), digits = self.loss_range, self._digits
        span = f"[{low:.{digits + 2}g}, {high:.{digits + 2}g}]"
        return "empirical risk", f"{self.empirical_risk:.{digits}g}, of a loss in {span}"

    @property
    def _digits(self) -> int:
        """Four, and as many more as an offset of the loss takes up."""
        low, high = self.loss_range
        return min(17, 4 + int(math.log10(max(1.0, abs(low) / (high - low)))))


def confirm(name: str, recorded: Any, found: Any, supported: Any) -> None:
    """Raise unless an entry of a record is `supported` by what its witness gives."""
    if not supported:
        raise ValueError(f"{name} is {recorded!r}, but its witness gives {found!r}")


def are_given(x: Any, y: Any) -> bool:
    """Whether `verify` was given the data."""
    if (x is None) != (y is None):
        raise ValueError("give both x and y, or neither")
    return x is not None
