"""A table of bounds across a sweep."""

import dataclasses
import math
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from .._core import read
from ._cells import figure, joined, level, plain, symbol
from ._curves import Curve, Curves, read_curves
from ._formats import VACUOUS, Grid, Shown, cost_of_choosing


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class SweepTable(Shown):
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
