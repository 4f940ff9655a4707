"""The record of what each row leaks."""

import dataclasses
import textwrap
from typing import Any, ClassVar

import numpy as np

from .._core import Figure, html_table, number
from ._accountant import Accountant

# How many rows are printed.
_SHOWN = 10


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Leakage:
    """For each row, bounds on any membership test that sees the last weights.

    :func:`leakage` makes one, and :func:`jaxbounds.plot.leakage` draws it. All its bounds hold
    together with probability 1 - delta. It is not differential privacy.

    Attributes:
        rows: the rows' positions in the data. Each array here has an entry for each.
        labels: their pandas labels, or None.
        twin_advantage, twin_true_positive_rate: the confidence bounds from the steered twins.
        estimate: the mean that `twin_advantage` bounds. It guarantees nothing, and ranks the rows.
        accountant: an accountant's `advantage` and `true_positive_rate`, or None.
        false_positive_rate: where the true positive rate is bounded.
        delta: the probability that any bound fails.
        runs: the runs behind each bound.
        neighbour: what training without a row means for this learner.
        pretrained: whether you vouched that the first weights never saw the rows.
        steered: False where only the whole path can be bounded, as with noise before Adam.

    >>> learner = jb.learners.GradientDescent.from_step(
    ...     lambda key: 0.0, lambda w, batch: batch.mean(), steps=1, noise=0.5
    ... )
    >>> int(jb.leakage(learner, [0.0] * 9 + [10.0]).to_pandas()["advantage"].idxmax())
    9
    """

    rows: np.ndarray
    labels: Any
    twin_advantage: np.ndarray
    twin_true_positive_rate: np.ndarray
    estimate: np.ndarray
    accountant: Accountant | None
    false_positive_rate: float
    delta: float
    runs: int
    neighbour: str
    pretrained: bool
    steered: bool
    _no_accountant: str | None
    kind: ClassVar[str] = "confidence bound"

    @property
    def advantage(self) -> np.ndarray:
        """A bound on the true less the false positive rate: the twin's or the accountant's."""
        return np.minimum(self.twin_advantage, self.accountant.advantage if self.accountant else 1)

    @property
    def true_positive_rate(self) -> np.ndarray:
        """A bound on it at `false_positive_rate`: the twin's or the accountant's."""
        most = self.accountant.true_positive_rate if self.accountant else 1
        return np.minimum(self.twin_true_positive_rate, most)

    def to_pandas(self) -> Any:
        """A DataFrame with a line for each row, under its label or position. It needs pandas."""
        import pandas as pd

        names = ["advantage", "true_positive_rate", "estimate"]
        names += ["twin_advantage", "twin_true_positive_rate"] if self.accountant else []
        columns = {name: getattr(self, name) for name in names}
        if self.accountant:
            columns |= {f"accountant_{name}": x for name, x in self.accountant._asdict().items()}
        index = pd.Index(self.rows, name="row") if self.labels is None else self.labels
        return pd.DataFrame(columns, index=index)

    def _ranked(self) -> np.ndarray:
        return np.lexsort((-self.estimate, -self.advantage))

    def _names(self) -> list[str]:
        return [str(x) for x in (self.rows if self.labels is None else self.labels)]

    def _parts(self) -> tuple[str, list[str], list[list[str]], list[str]]:
        def shown(value: Any) -> str:
            return number(Figure(float(value)), 3)

        count, names = len(self.rows), self._names()
        title = (
            f"Leakage of {count} row{'s' * (count > 1)}: confidence bounds from {self.runs} runs, "
            f"together with probability 1 - {self.delta:g}"
        )
        header = ["row", "advantage", f"true positive rate at {self.false_positive_rate:g}"]
        figures = self.advantage, self.true_positive_rate
        cells = [[names[i], *(shown(x[i]) for x in figures)] for i in self._ranked()[:_SHOWN]]
        if count > _SHOWN:
            cells.append([f"{count - _SHOWN} more", "", ""])
        cells.append(["mean", *(shown(x.mean()) for x in figures)])
        if self.accountant:
            own = self.twin_advantage, self.twin_true_positive_rate
            cells.append(["mean, twins alone", *(shown(x.mean()) for x in own)])
            cells.append(["accountant, any row", *map(shown, self.accountant)])
        notes = [
            "This is not differential privacy: it holds for this data set only, and the figures "
            "depend on the data.",
            "The test sees only the last weights, so the key that trained them must be random and "
            f"secret. Without a row, {self.neighbour}.",
        ]
        if self.pretrained:
            notes.append("The pretrained weights are assumed to have been made without these rows.")
        if not self.steered:
            notes.append(
                "These bound the whole path: no twin can be steered through this optimizer."
            )
        if self._no_accountant:
            notes.append(self._no_accountant[0].upper() + self._no_accountant[1:] + ".")
        return title, header, cells, notes

    def __repr__(self) -> str:
        title, header, cells, notes = self._parts()
        first = max(len(row[0]) for row in cells)
        lines = (
            f"  {a:<{first}}  {b:>9}  {c:>{len(header[2])}}".rstrip()
            for a, b, c in [header, *cells]
        )
        return "\n".join([textwrap.fill(title, 92), *lines, *(textwrap.fill(x, 92) for x in notes)])

    def _repr_html_(self) -> str:
        title, header, cells, notes = self._parts()
        return html_table(cells, header=header, caption=title, notes=notes, right=(1, 2))
