"""Reading the arguments of a sampled problem."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import (
    Flag,
    Values,
    check_delta,
    check_distances,
    check_finite,
    check_nonnegative,
    check_positive,
    check_shape,
    eps,
    is_traced,
    read,
    read64,
    require,
)
from ..finite import RiskLearner
from ._posteriors import Layout, find_faults, first_fault, layout_of, read_posteriors
from ._sources import Drawn, Stored

MIN_ROWS = 16


def trace_learner(sample: Any, learner: Any, gap: Any, n: Any) -> tuple[Drawn, Any, Layout]:
    """The posterior and the gap as functions of a key, and the posteriors' layout."""
    if isinstance(learner, RiskLearner):
        learner = _on_losses(learner, read(n, "n", 0))
    for name, function in (("sample", sample), ("learner", learner), ("gap", gap or sample)):
        if not callable(function) or isinstance(function, type):
            raise ValueError(f"{name} must be a function, but is {function!r:.60}")
    layouts = []

    def posterior_of(key: Array) -> Any:
        posterior = read_posteriors(learner(sample(key)), "the learner's output", batched=False)
        layouts.append(layout_of(posterior))
        return posterior

    def gap_of(key: Array) -> Values:
        data = sample(key)
        return read(gap(data, learner(data)), "the output of gap", 0)

    source = Drawn(posterior_of)
    if not source.uses_key():
        # One data set, drawn again and again, would show no information and so a bound of 0.
        raise ValueError("sample ignores its key: draw with jax.random, not with NumPy's generator")
    return source, None if gap is None else Drawn(gap_of), layouts[0]


def _on_losses(learner: RiskLearner, n: Values) -> Callable[[Any], Array]:
    def posterior(table: Any) -> Array:
        losses = jnp.asarray(read(table, "the losses that sample returns", 2))
        if not is_traced(n) and len(losses) != n:
            raise ValueError(f"sample must return n = {n:g} rows of losses, not {len(losses)}")
        risks, resolution = losses.mean(0), 8 * eps(losses) * jnp.abs(losses).mean(0)
        return jnp.where(jnp.isfinite(risks).all(), learner._posterior(risks, resolution), jnp.nan)

    return posterior


def read_rows(posteriors: Any, gaps: Any, continuous: bool) -> tuple[Stored, Any, Layout]:
    """Stored posteriors and gaps, and the posteriors' layout."""
    rows = read_posteriors(posteriors, "posteriors", batched=True)
    layout = layout_of(rows)
    source = Stored(jax.tree.map(lambda x: read64(x, "posteriors"), rows))
    if len(source) < MIN_ROWS:
        raise ValueError(f"posteriors must have at least {MIN_ROWS} rows, but has {len(source)}")
    if not is_traced(rows) and (found := first_fault(find_faults(source.rows, layout, continuous))):
        raise ValueError(f"row {found[0]} of posteriors {found[1]}")
    if gaps is None:
        return source, None, layout
    known = read64(gaps, "gaps", 1)
    check_shape(known, (len(source),), "gaps", "one for each row of posteriors")
    check_finite(known, "gaps")
    return source, Stored(known), layout


def read_process(layout: Layout, n: Any, metric: Any, scales: Any, loss_range: Any) -> tuple:
    """n, the metric, the scales and the loss's range, as arrays."""
    if metric is None and scales is None and loss_range is None:
        raise ValueError("give metric=, scales= or loss_range=: draws cannot show a loss's scale")
    size, n = layout.size, read64(n, "n", 0)
    if loss_range is not None:
        loss_range = read64(loss_range, "loss_range")
        check_shape(loss_range, (2,), "loss_range", "the least and the greatest loss")
        scales = abs(loss_range[1] - loss_range[0]) / 2 if scales is None else scales
    if scales is not None:
        scales = read64(scales, "scales", 0 if layout.gaussian else None)
        if not layout.gaussian:
            scales = scales + np.zeros(size, scales.dtype) if scales.ndim == 0 else scales
            check_shape(scales, (size,), "scales", "one for each hypothesis")
    if metric is not None:
        metric = read64(metric, "metric")
        if layout.gaussian:
            metric = metric + np.zeros(size, metric.dtype) if metric.ndim == 0 else metric
            wanted = (size,) if metric.ndim == 1 else (len(metric), size)
            check_shape(metric, wanted, "metric", "a column for each coordinate")
        else:
            check_shape(metric, (size, size), "metric", "hypotheses by hypotheses")
    check_process(layout, n, metric, scales, loss_range)
    return n, metric, scales, loss_range


def check_process(layout: Layout, n: Any, metric: Any, scales: Any, loss_range: Any) -> Flag:
    valid = check_positive(n, "n")
    if loss_range is not None:
        valid &= check_finite(loss_range, "loss_range")
        valid &= require(loss_range[0] <= loss_range[1], "loss_range must be (least, greatest)")
    if scales is not None:
        valid &= check_nonnegative(scales, "scales")
    if metric is not None:
        valid &= (check_finite if layout.gaussian else check_distances)(metric, "metric")
    return valid


def read_delta(delta: Any, layout: Layout, loss_range: Any) -> float | None:
    if delta is None:
        return None
    if is_traced(delta):
        raise ValueError("delta must be a concrete number: it is fixed before any draw")
    check_delta(level := read(delta, "delta", 0))
    if layout.gaussian and loss_range is None:
        raise ValueError(
            "delta needs loss_range= with Gaussian posteriors: their terms have no range"
        )
    return float(level)
