"""What users have after a sweep, read as a claim for each label and point, and its table."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.typing import ArrayLike

from .._core import Figure, check_shape, read
from ..bounds import ABSOLUTE_GAP, EXPECTED_GAP
from ..optimize import Result
from ._comparison import Comparison
from ._formats import VACUOUS, Grid, Table, cost_of_choosing, figure, joined, level, plain, symbol

Curves = Mapping[str, Any] | Sequence[Comparison] | Sequence[Result]


class Curve(NamedTuple):
    label: str
    # A value of NaN stands for a point that the curve does not have.
    claims: list[Figure]
    # What was given for each point.
    entries: Sequence[Any] = ()

    @property
    def result(self) -> Result | None:
        return next((x for x in self.entries if isinstance(x, Result)), None)

    @property
    def values(self) -> np.ndarray:
        return np.array([claim.value for claim in self.claims])

    @property
    def vacuous(self) -> list[bool]:
        """For each entry, whether the loss's range alone gives as much."""
        return [isinstance(x, Result) and x._vacuous for x in self.entries]

    @property
    def is_truth(self) -> bool:
        return self.label.lower().startswith("truth")

    @property
    def is_estimate(self) -> bool:
        return any(claim.kind == "estimate" for claim in self.claims)

    @property
    def delta(self) -> float | None:
        return max((x.delta for x in self.claims if x.delta is not None), default=None)


def read_curves(curves: Curves, points: np.ndarray, name: str) -> list[Curve]:
    """The curves, each with a claim for each of `points`, the argument `name`."""
    named = dict(curves) if isinstance(curves, Mapping) else _by_label(list(curves))
    found = [_read_curve(str(label), entries) for label, entries in named.items()]
    for curve in found:
        check_shape(curve.values, points.shape, f"curve {curve.label!r}", f"that of {name}")
    return found


def over_truth(curves: Curves, points: np.ndarray, name: str) -> list[Curve]:
    """Each curve over the truth that it bounds, and last the truth, which is then 1."""
    found, ratios = read_curves(curves, points, name), []
    truths = {curve.label: curve.values for curve in found if curve.is_truth}
    for curve in (curve for curve in found if not curve.is_truth):
        truth = truths.get(f"truth, {curve.result and curve.result.target}", truths.get("truth"))
        truth = _exact_truths(curve.entries) if truth is None else truth
        if truth is None:
            raise ValueError(
                f'the truth for {curve.label!r} is not known: add a curve labelled "truth"'
            )
        ratios.append(curve._replace(claims=[*map(_over, curve.claims, np.abs(truth))]))
    return [*ratios, Curve("truth", [Figure(1.0)] * len(points))]


def _over(claim: Figure, truth: float) -> Figure:
    scale, error = 1 / truth if truth else math.nan, claim.standard_error
    return Figure(claim.value * scale, claim.kind, error and error * scale, claim.delta)


def _read_curve(label: str, curve: Any) -> Curve:
    # A batched result holds all the values in one claim.
    batched = hasattr(curve, "value")
    entries = [curve] * len(curve.value) if batched else list(curve)
    given = curve.value if batched else [getattr(x, "value", x) for x in entries]
    claims = [
        Figure(
            float(value),
            getattr(entry, "kind", "bound"),
            None if batched else getattr(entry, "standard_error", None),
            None if batched else getattr(entry, "delta", None),
        )
        for entry, value in zip(entries, read(given, f"curve {label!r}", 1), strict=True)
    ]
    return Curve(label, claims, entries)


def _by_label(tables: list) -> dict[str, Any]:
    if tables and all(isinstance(result, Result) for result in tables):
        truth = _exact_truths(tables)
        return {tables[0].bound._name(): tables} | ({} if truth is None else {"truth": truth})
    if not all(isinstance(table, Comparison) for table in tables):
        raise ValueError("curves must be a dict by label, a list of results or of comparisons")
    labels = dict.fromkeys(label for table in tables for label in table)
    curves: dict[str, list] = {x: [table.get(x, math.nan) for table in tables] for x in labels}
    targets = dict.fromkeys(target for table in tables for target in table.truth)
    for target in targets:
        truths = (table._truths.get(target, (math.nan, None)) for table in tables)
        curves["truth" if len(targets) == 1 else f"truth, {target}"] = [
            abs(value) if error is None else Figure(abs(value), "estimate", error)
            for value, error in truths
        ]
    return curves


def _exact_truths(results: Sequence[Any]) -> np.ndarray | None:
    if not all(isinstance(x, Result) and x.target in (EXPECTED_GAP, ABSOLUTE_GAP) for x in results):
        return None
    try:
        return np.abs([x.problem.true_gap(absolute=x.target == ABSOLUTE_GAP) for x in results])
    except (AttributeError, ValueError):  # The problem is not loaded, or does not know its gap.
        return None


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SweepTable(Table):
    """What :func:`tabulate` returns: a row for each bound, and a column for each point.

    >>> jb.tabulate([10, 100], {"mine": [0.3, 0.1]}).to_pandas()["value"].tolist()
    [0.3, 0.1]
    """

    _name: str
    _points: np.ndarray
    _curves: list[Curve]

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each label and point. It needs pandas."""
        import pandas as pd

        points = self._points.tolist()
        claims = {
            (curve.label, point): dataclasses.asdict(claim) | {"vacuous": vacuous}
            for curve in self._curves
            for point, claim, vacuous in zip(points, curve.claims, curve.vacuous, strict=True)
            if not math.isnan(claim.value)
        }
        index = pd.MultiIndex.from_tuples(claims, names=["label", self._name])
        frame = pd.DataFrame(list(claims.values()), index=index)
        return frame.astype({"standard_error": float, "delta": float})

    def _grid(self) -> Grid:
        def row(curve: Curve) -> list[str]:
            claims = curve.claims
            if curve.is_truth:
                claims = [dataclasses.replace(x, kind="estimate") for x in claims]
            label = joined(curve.label, "estimate" * curve.is_estimate, level(curve.delta))
            marks = ("vacuous" * x for x in curve.vacuous)
            return [label, *map(joined, map(figure, claims), marks)]

        truths = [curve for curve in self._curves if curve.is_truth]
        others = [curve for curve in self._curves if not curve.is_truth]
        bounds = [*truths, *(curve for curve in others if not curve.is_estimate)]
        estimates = [curve for curve in others if curve.is_estimate]
        deltas = [x.delta for curve in others for x in curve.claims if x.delta is not None]
        header = [symbol(self._name), *(plain(point, ".10g") for point in self._points)]
        sections = [[*map(row, bounds)], [*map(row, estimates)]]
        notes = cost_of_choosing(deltas) + [VACUOUS] * any(any(x.vacuous) for x in others)
        return Grid(header, sections, range(1, len(header)), below=notes)


def tabulate(points: ArrayLike, curves: Curves, *, name: str = "n") -> SweepTable:
    """The table of what :func:`~jaxbounds.plot.against_n` draws, as text, pandas and LaTeX.

    Args:
        points: the sample sizes, or the values of whatever else was swept.
        curves: what :func:`sweep` returned; or a comparison for each point; or for each label,
            the values or the results at those points.
        name: what the points are.

    >>> problems = [jb.examples.finite("mode-erm", n) for n in (4, 12)]
    >>> jb.tabulate([4, 12], jb.sweep(jb.MutualInformation(), problems))
    n                       4      12
    truth               0.277   0.149
    MutualInformation  0.3664  0.2127
    """
    values = read(points, "points", 1)
    return SweepTable(str(name), values, read_curves(curves, values, "points"))
