"""Plots that set several bounds side by side."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from .._core import check_shape, read
from ._axes import Axes, axes, text
from ._table import Comparison


def comparison(table: Comparison, *, ax: Axes = None) -> Axes:
    """A bar for each row of :func:`~jaxbounds.compare`, as a multiple of the truth if it is known.

    Colours tell the targets apart, and estimates are hatched.

    >>> table = jb.compare(jb.examples.finite("mode-erm"), [jb.MutualInformation()])
    >>> jb.plot.comparison(table).get_xlabel()
    'bound / truth'
    """
    lines = table._lines()
    if not lines:
        raise ValueError("table has no rows to plot: its omitted says why")
    ax = axes(ax, 1.2 + 0.24 * len(lines), 7.0)
    relative = all(line.ratio is not None for line in lines)
    values = np.array([line.ratio if relative else line.value for line in lines], float)
    shown = np.where(np.isfinite(values), values, 0)
    targets, bars = list(dict.fromkeys(line.target for line in lines)), {}
    for row, (line, value) in enumerate(zip(lines, values, strict=True)):
        estimate = line.kind == "estimate"
        style = {"color": f"C{targets.index(line.target)}", "hatch": "//" if estimate else None}
        name = line.target + (", estimate" if estimate else "")
        bars[name] = ax.barh(row, shown[row], height=0.7, alpha=0.85, **style)
        ax.bar_label(bars[name], [f"{value:#.3g}".rstrip(".")], padding=3, fontsize="small")
    if relative:
        bars["truth"] = ax.axvline(1, color="black", linestyle="--", linewidth=1)
    ax.set_yticks(range(len(lines)), [text(line.label) for line in lines])
    ax.set(xlabel="bound / truth" if relative else "bound", ylim=(len(lines) - 0.4, -0.6))
    ax.set_xlim(0, 1.15 * shown.max() or 1)
    above = {"loc": "lower right", "bbox_to_anchor": (1, 1), "borderaxespad": 0, "ncols": 3}
    ax.legend(bars.values(), map(text, bars), frameon=False, **above)
    return ax


def against_n(
    n: ArrayLike, curves: Mapping[str, Any] | Sequence[Comparison], *, ax: Axes = None
) -> Axes:
    """Bounds against the sample size, on logarithmic axes.

    Args:
        n: the sample sizes.
        curves: for each label, the values or the results at those sizes; or a comparison for each
            size. A curve labelled "truth" is dashed.

    >>> jb.plot.against_n([10, 100], {"bound": [0.3, 0.1], "truth": [0.1, 0.01]}).get_xscale()
    'log'
    """
    if not isinstance(curves, Mapping):
        curves = _curves_of(curves)
    ax = _draw(axes(ax), n, "n", curves, marker="o", markersize=3)
    ax.set(xscale="log", yscale="log", xlabel="n", ylabel="bound")
    return ax


def tails(deviations: ArrayLike, curves: Mapping[str, Any], *, ax: Axes = None) -> Axes:
    """Tail probabilities against the deviation, on a logarithmic axis.

    Args:
        deviations: the deviations.
        curves: for each label, the probabilities at those deviations. A curve labelled "truth" is
            dashed.

    >>> t = np.linspace(0, 3, 20)
    >>> jb.plot.tails(t, {"Gaussian": np.exp(-t**2 / 2)}).get_yscale()
    'log'
    """
    ax = _draw(axes(ax), deviations, "deviations", curves)
    ax.set_yscale("log", nonpositive="mask")
    # One curve that plunges would otherwise flatten the others against the top.
    ax.set(xlabel="deviation", ylabel="probability", ylim=(max(ax.get_ylim()[0], 1e-12), 2))
    return ax


def _curves_of(tables: Sequence[Comparison]) -> dict[str, list]:
    labels = dict.fromkeys(label for table in tables for label in table)
    curves: dict[str, list] = {x: [table.get(x, math.nan) for table in tables] for x in labels}
    targets = dict.fromkeys(target for table in tables for target in table.truth)
    for target in targets:
        name = "truth" if len(targets) == 1 else f"truth, {target}"
        curves[name] = [abs(table.truth.get(target, math.nan)) for table in tables]
    return curves


def _draw(ax: Axes, x: ArrayLike, name: str, curves: Mapping[str, Any], **style: Any) -> Axes:
    points, lines, labels = read(x, name, 1), [], []
    for label, curve in curves.items():
        entries = list(curve.value if hasattr(curve, "value") else curve)
        values = read([getattr(entry, "value", entry) for entry in entries], f"curve {label!r}")
        check_shape(values, points.shape, f"curve {label!r}", f"that of {name}")
        true = str(label).lower().startswith("truth")
        dashes = {"color": "black", "linestyle": "--"} if true else {}
        lines += ax.plot(points, values, **style, **dashes)
        estimate = any(getattr(entry, "kind", None) == "estimate" for entry in entries)
        labels.append(text(label) + (" (estimate)" if estimate else ""))
    ax.legend(lines, labels, frameon=False, fontsize="small")
    return ax
