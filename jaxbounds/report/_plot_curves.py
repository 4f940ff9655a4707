"""Plots that set several bounds side by side."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from jax.typing import ArrayLike

from .._core import Figure, check_shape, read
from ..bounds import ABSOLUTE_GAP, EXPECTED_GAP
from ..optimize import Result
from ._axes import Axes, axes, legend_above, text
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
        if line.label in table.under_truth:
            name, style["color"] = "under the truth", "red"
        bars[name] = ax.barh(row, shown[row], height=0.7, alpha=0.85, **style)
        ax.bar_label(bars[name], [f"{value:#.3g}".rstrip(".")], padding=3, fontsize="small")
    if relative:
        bars["truth"] = ax.axvline(1, color="black", linestyle="--", linewidth=1)
    if (least := table.best_possible) is not None:
        place = table._ratio(least, EXPECTED_GAP) if relative else least
        bars["best possible"] = ax.axvline(place or 0, color="black", linestyle=":", linewidth=1)
    ax.set_yticks(range(len(lines)), [text(line.label) for line in lines])
    ax.set(xlabel="bound / truth" if relative else "bound", ylim=(len(lines) - 0.4, -0.6))
    ax.set_xlim(0, 1.15 * shown.max() or 1)
    legend_above(ax, bars.values(), bars)
    return ax


def against_n(
    n: ArrayLike,
    curves: Mapping[str, Any] | Sequence[Comparison] | Sequence[Result],
    *,
    ax: Axes = None,
    ratio: bool = False,
) -> Axes:
    """Bounds against the sample size, on logarithmic axes.

    Args:
        n: the sample sizes.
        curves: for each label, the values or the results at those sizes; or what
            :func:`~jaxbounds.sweep` returned; or a comparison for each size. A curve labelled
            "truth" is dashed.
        ratio: draw each bound over the truth, which shows bounds that are too tight to tell from
            it. Results supply their problems' exact truth, unless a curve is labelled "truth".

    >>> jb.plot.against_n([10, 100], {"bound": [0.3, 0.1], "truth": [0.1, 0.01]}).get_xscale()
    'log'
    """
    curves = dict(curves) if isinstance(curves, Mapping) else _curves_of(list(curves))
    ax = _draw(axes(ax), n, "n", _ratios(curves) if ratio else curves, marker="o", markersize=3)
    ax.set(xscale="log", xlabel="n", ylabel="bound / truth" if ratio else "bound")
    ax.set_yscale("linear" if ratio and ax.dataLim.ymax < 5 else "log")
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


def _curves_of(tables: list) -> dict[str, Any]:
    if tables and all(isinstance(result, Result) for result in tables):
        truth = _exact_truths(tables)
        return {tables[0].bound._name(): tables} | ({} if truth is None else {"truth": truth})
    if not all(isinstance(table, Comparison) for table in tables):
        raise ValueError("curves must be a dict by label, a list of results or of comparisons")
    labels = dict.fromkeys(label for table in tables for label in table)
    curves: dict[str, list] = {x: [table.get(x, math.nan) for table in tables] for x in labels}
    targets = dict.fromkeys(target for table in tables for target in table.truth)
    for target in targets:
        name = "truth" if len(targets) == 1 else f"truth, {target}"
        curves[name] = [abs(table.truth.get(target, math.nan)) for table in tables]
    return curves


def _exact_truths(results: list) -> np.ndarray | None:
    if not all(isinstance(x, Result) and x.target in (EXPECTED_GAP, ABSOLUTE_GAP) for x in results):
        return None
    try:
        return np.abs([x.problem.true_gap(absolute=x.target == ABSOLUTE_GAP) for x in results])
    except (AttributeError, ValueError):  # The problem is not loaded, or does not know its gap.
        return None


def _ratios(curves: dict[str, Any]) -> dict[str, Any]:
    """Each curve over the truth that it bounds. An estimate stays marked as one."""
    ratios: dict[str, Any] = {}
    for label, curve in curves.items():
        if _is_truth(label):
            continue
        entries, values = _read_curve(label, curve)
        target = next((x.target for x in entries if isinstance(x, Result)), None)
        given = curves.get(f"truth, {target}", curves.get("truth"))
        truth = _exact_truths(entries) if given is None else _read_curve("truth", given)[1]
        if truth is None:
            raise ValueError(f'the truth for {label!r} is not known: add a curve labelled "truth"')
        check_shape(truth, values.shape, 'curve "truth"', f"that of {label!r}")
        ratios[label] = [
            Figure(value / abs(true) if true else math.nan, getattr(entry, "kind", "bound"))
            for entry, value, true in zip(entries, values, truth, strict=True)
        ]
        ratios["truth"] = np.ones(len(values))
    return dict(sorted(ratios.items(), key=lambda item: _is_truth(item[0])))


def _is_truth(label: Any) -> bool:
    return str(label).lower().startswith("truth")


def _read_curve(label: Any, curve: Any) -> tuple[list, np.ndarray]:
    entries = list(curve.value if hasattr(curve, "value") else curve)
    return entries, read([getattr(x, "value", x) for x in entries], f"curve {label!r}")


def _draw(ax: Axes, x: ArrayLike, name: str, curves: Mapping[str, Any], **style: Any) -> Axes:
    points, lines, labels = read(x, name, 1), [], []
    for label, curve in curves.items():
        entries, values = _read_curve(label, curve)
        check_shape(values, points.shape, f"curve {label!r}", f"that of {name}")
        dashes = {"color": "black", "linestyle": "--"} if _is_truth(label) else {}
        lines += ax.plot(points, values, **style, **dashes)
        estimate = any(getattr(entry, "kind", None) == "estimate" for entry in entries)
        labels.append(text(label) + (" (estimate)" if estimate else ""))
    ax.legend(lines, labels, frameon=False, fontsize="small")
    return ax
