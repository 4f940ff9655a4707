"""The table of a comparison: its rows beside the truth, shown and saved."""

import dataclasses
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

from .._core import Figure, replace, storable, storage
from ..bounds import EXPECTED_GAP, Problem
from ..optimize import Result
from ._catalogue import labelled_rows
from ._formats import (
    VACUOUS,
    Grid,
    Table,
    cost_of_choosing,
    figure,
    joined,
    level,
    lower_limit,
    plain,
    symbol,
)

# Where a row or the truth is an estimate, the row is marked this many standard errors below it.
_ERRORS = 5
_LIMIT = (
    "No bound from this channel and metric is under the best possible. A row that is per sample, "
    "or reads the scales or the loss table, may be."
)
_ESTIMATES = "An estimate of a bound is no bound: it can fall below the truth."


@storable("Comparison")
@dataclasses.dataclass(eq=False, repr=False)
class Comparison(Table, Mapping[str, Result]):
    """What :func:`compare` returns: a mapping from each row's label to its :class:`Result`.

    Rows are grouped by what they bound, the tightest first. Estimates come after all the bounds,
    and are never ranked among them. A ratio is a value over the size of the truth. A value that
    is no lower than what the loss's range alone gives is marked as vacuous.

    Attributes:
        omitted: the reason for each row that was left out, by label.
        best_possible: the value of :func:`best_possible`, if it was asked for.

    >>> table = jb.compare(jb.examples.finite("mode-erm"), {"MI": jb.MutualInformation()})
    >>> print(f"{table['MI'].value / table.truth['E gen']:.3f}")
    1.428
    """

    _results: dict[str, Result]
    omitted: dict[str, str]
    # The value for each target, and its standard error if it is an estimate.
    _truths: dict[str, tuple[float, float | None]]
    best_possible: float | None = None
    # The rounding error of an exact truth, beyond a relative one.
    _resolution: float = 0.0
    # The labels of the rows that were run on the per-sample view.
    _per_sample: tuple[str, ...] = ()
    _remarks: tuple[str, ...] = ()
    # Sentences above the table: which gap it is about, and the learner's risks.
    _heading: tuple[str, ...] = ()

    _deferred: ClassVar = ("_results",)

    def __post_init__(self) -> None:
        targets = [result.target for result in self._results.values()]

        def rank(row: tuple[str, Result]) -> tuple:
            return row[1].kind == "estimate", targets.index(row[1].target), row[1].value

        self._results = dict(sorted(self._results.items(), key=rank))

    def __getitem__(self, label: str) -> Result:
        return self._results[label]

    def __iter__(self) -> Iterator[str]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    @property
    def truth(self) -> dict[str, float]:
        """The true value of each target that the problem knows or can estimate."""
        return {target: float(value) for target, (value, _) in self._truths.items()}

    @property
    def under_truth(self) -> list[str]:
        """The labels of the rows that lie under the truth, so that they are not bounds here.

        Where the row or the truth is an estimate, it must lie five standard errors under.
        """
        return [label for label, result in self.items() if self._is_under(result)]

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each bound, indexed by label. It needs pandas."""
        import pandas as pd

        claims = ["target", "kind", "value", "standard_error", "delta"]
        rows = [[getattr(result, name) for name in claims] for result in self.values()]
        frame = pd.DataFrame(rows, pd.Index(list(self), name="label"), pd.Index(claims))
        frame["ratio"] = [self._ratio(result.value, result.target) for result in self.values()]
        frame["truth"] = [self.truth.get(result.target) for result in self.values()]
        frame["under_truth"] = frame.index.isin(self.under_truth)
        frame["vacuous"] = [result._vacuous for result in self.values()]
        return frame.astype(dict.fromkeys([*claims[2:], "ratio", "truth"], float))

    def save(self, path: str | os.PathLike) -> None:
        """Write the table, with each row's problem and witness, to one .npz, for :func:`load`."""
        results = {label: result._for_saving() for label, result in self.items()}
        storage.write(path, replace(self, _results=results))

    def _is_under(self, result: Result) -> bool:
        truth, error = self._truths.get(result.target, (-math.inf, None))
        own_error = result.standard_error if result.kind == "estimate" else None
        noise = _ERRORS * math.hypot(error or 0, own_error or 0)
        return bool(result.value < truth - 1e-9 * abs(truth) - self._resolution - noise)

    def _warning(self) -> str:
        return (
            f"Under the truth: {'; '.join(self.under_truth)}. Unless a confidence bound has "
            "failed by chance, an assumption or a formula is false on this problem."
        )

    def _ratio(self, value: float, target: str) -> float | None:
        truth = abs(self.truth.get(target, 0))
        return value / truth if truth > 0 else None

    def _grid(self) -> Grid:
        """Each truth above its bounds, and then the estimates."""

        def row(label: str, result: Result) -> list[str]:
            marks = "vacuous" * result._vacuous, "UNDER THE TRUTH" * self._is_under(result)
            kind = joined(result.kind, level(result.delta), *marks)
            ratio = _shown(self._ratio(result.value, result.target))
            return [label, symbol(result.target), figure(result), ratio, kind]

        bounds, limited = [], [] if self.best_possible is None else [EXPECTED_GAP]
        for target in dict.fromkeys([*(x.target for x in self.values()), *limited]):
            bounds += self._references(target)
            bounds += (
                row(k, x) for k, x in self.items() if x.target == target and x.kind != "estimate"
            )
        estimates = [row(k, x) for k, x in self.items() if x.kind == "estimate"]
        header = ["bound", "bounds", "value", "ratio", "kind"]
        if all(cells[4] in ("", "bound") for cells in (*bounds, *estimates)):
            header, bounds = header[:4], [cells[:4] for cells in bounds]
        return Grid(header, [bounds, estimates], (2, 3), self._heading, self._notes())

    def _references(self, target: str) -> Iterator[list[str]]:
        if target in self._truths:
            value, error = self._truths[target]
            shown = figure(Figure(value, "estimate", error))
            yield ["truth", symbol(target), shown, "", "" if error is None else "estimate"]
        if target == EXPECTED_GAP and (least := self.best_possible) is not None:
            ratio = _shown(self._ratio(least, target))
            yield ["best possible", symbol(target), lower_limit(least), ratio, ""]

    def _notes(self) -> list[str]:
        labels: dict[str, list[str]] = {}
        for label, reason in self.omitted.items():
            labels.setdefault(reason, []).append(label)
        notes = [self._warning()] if self.under_truth else []
        notes += cost_of_choosing([x.delta for x in self.values() if x.delta is not None])
        notes += [_ESTIMATES] * any(x.kind == "estimate" for x in self.values())
        notes += [VACUOUS] * any(x._vacuous for x in self.values())
        notes += [] if self.best_possible is None else [_LIMIT]
        notes += (f"Left out: {'; '.join(names)}: {reason}" for reason, names in labels.items())
        return [*notes, *self._remarks]

    @staticmethod
    def _restore(fields: dict[str, Any], like: Any) -> dict[str, Any]:
        problem, given = None, {}
        for part in like if isinstance(like, list | tuple) else [like]:
            if isinstance(part, Problem):
                problem = part
            elif isinstance(part, Comparison):
                given.update(part)
            elif part is not None:
                given.update((row.label, row.bound) for row in labelled_rows(part))

        def restore(label: str, open_like: Any) -> Result:
            template = given.get(label)
            if problem is None or isinstance(template, Result):
                return open_like(template)
            seen = problem.per_sample() if label in fields["_per_sample"] else problem
            if template is None:
                return open_like(seen)
            return open_like(replace(open_like(None), bound=template, problem=seen))

        return fields | {"_results": {k: restore(k, x) for k, x in fields["_results"].items()}}


def _shown(ratio: float | None) -> str:
    return "" if ratio is None else plain(ratio, ".2f" if ratio < 1e4 else ".2g")
