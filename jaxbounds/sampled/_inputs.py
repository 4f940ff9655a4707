"""Reading the arguments of a sampled problem."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import (
    Columns,
    Flag,
    Values,
    check_distances,
    check_ends,
    check_finite,
    check_nonnegative,
    check_positive,
    check_shape,
    is_traced,
    key_like,
    labels_of,
    names_of,
    read,
    read64,
    read_ends,
    refuse_memory,
    tracing,
)
from ..finite import RiskLearner, comparable_losses
from ..measures import in_one_order, refuse_copies
from ..montecarlo import Stored, TracedSampler, check_sampler, refuse
from ._posteriors import GapChecks, Layout, Losses, find_faults, layout_of, read_posteriors

_MIN_ROWS = 16
_TABLE = "the losses that sample returns"


def align_posteriors(posteriors: Any, gaps: Any, metric: Any, scales: Any) -> tuple:
    """The arguments, with labelled ones in the order of the posteriors' rows and columns."""
    gaussian = isinstance(posteriors, tuple) and len(posteriors) == 2
    first, spread = posteriors if gaussian else (posteriors, None)
    _, spread, gaps = in_one_order(posteriors=(first, 0), covariance=(spread, 0), gaps=(gaps, 0))
    _, spread, metric, scales = in_one_order(
        posteriors=(first, 1),
        covariance=(spread, 1),
        metric=(metric, -1) if gaussian else (metric, 0, 1),
        scales=(scales, 0),
    )
    return (first, spread) if gaussian else first, gaps, metric, scales


def align_learner(learner: Any, metric: Any, scales: Any) -> tuple:
    """The arguments in one order, which is taken to be that of the learner's output."""
    # A Gaussian learner's metric has rows that are not hypotheses.
    rows, columns = labels_of(metric), labels_of(metric, 1)
    square = rows is not None and columns is not None and set(rows) == set(columns)
    metric, scales = in_one_order(
        metric=(metric, 0, 1) if square else (metric, -1), scales=(scales, 0)
    )
    if isinstance(learner, RiskLearner):
        learner = learner._in_order_of(names_of(scales), "scales")
        learner = learner._in_order_of(names_of(metric, Columns(metric)), "metric")
    return learner, metric, scales


def trace_learner(
    sample: Any, learner: Any, gap: Any, n: Any, batch_size: int
) -> tuple[TracedSampler, Any, Layout]:
    """The posterior and the gap as functions of a key, and the posteriors' layout."""
    count, on_table = read(n, "n", 0), isinstance(learner, RiskLearner)
    learn = partial(_on_losses, learner, count) if on_table else learner
    for name, function in (("sample", sample), ("learner", learn), ("gap", gap or sample)):
        if not callable(function) or isinstance(function, type):
            raise ValueError(f"{name} must be a function, but is {function!r:.60}")
    # Those of the posterior and of the data, in the first trace and in the latest.
    shapes = []

    def posterior_of(key: Array) -> Any:
        data = sample(key)
        posterior = read_posteriors(learn(data), "the learner's output", batched=False)
        shapes[1:] = [(layout_of(posterior), [*map(np.shape, jax.tree.leaves(data))])]
        return posterior, _summary(data) if on_table else None

    def gap_of(key: Array) -> Any:
        data = sample(key)
        return read(gap(data, learn(data)), "the output of gap", 0), None

    def check() -> None:
        (first, before), (last, after) = shapes[0], shapes[-1]
        if (first[:3], before) != (last[:3], after):
            raise ValueError(
                "the output of sample or learner has changed its shape since the problem was "
                "built. If it was built in a loop, bind the loop's variable with functools.partial"
            )
        check_sampler(sample, None if is_traced(count) or count % 1 != 0 else int(count))

    try:
        # Most operations are fused with others, so each entry counts as a byte.
        needed = batch_size * tracing.trace(sample, key_like()).footprint
        refuse_memory(needed, f"drawing {batch_size} data sets", "lower n or batch_size")
        source, gaps = (
            TracedSampler(posterior_of, on_table, check),
            None if gap is None else TracedSampler(gap_of),
        )
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise ValueError(
            "sample, learner and gap must be JAX functions that can be jitted: run other code "
            "yourself, and give its results to SampledProblem.from_posteriors"
        ) from error
    return source, gaps, shapes[0][0]


def _on_losses(learner: RiskLearner, n: Values, table: Any) -> Array:
    losses = jnp.asarray(read(table, _TABLE, 2))
    if not is_traced(n) and len(losses) != n:
        raise ValueError(f"sample must return n = {n:g} rows of losses, not {len(losses)}")
    if isinstance(table, jax.Array) and jnp.issubdtype(table.dtype, jnp.integer):
        # Large integers do not fit in float32. Their differences are exact as unsigned ones.
        excess = table - table.min(1, keepdims=True)
        losses = excess.astype(f"uint{8 * table.dtype.itemsize}").astype(losses.dtype)
    risks, resolution = (x.mean(0) for x in comparable_losses(losses))
    return jnp.where(jnp.isfinite(losses).all(), learner._posterior(risks, resolution), jnp.nan)


def _summary(table: Any) -> Losses:
    losses = jnp.asarray(read(table, _TABLE, 2))
    given = table if isinstance(table, jax.Array) and table.dtype != bool else losses
    return Losses(given.min(), given.max(), losses[0] + (losses - losses[0]).mean(0))


def read_stored_posteriors(posteriors: Any, continuous: bool) -> tuple[Stored, Layout]:
    """Stored posteriors, and their layout."""
    rows = read_posteriors(posteriors, "posteriors", batched=True)
    layout = layout_of(rows)
    source = Stored(jax.tree.map(lambda x: read64(x, "posteriors"), rows))
    if len(source) < _MIN_ROWS:
        raise ValueError(f"posteriors must have at least {_MIN_ROWS} rows, but has {len(source)}")
    refuse(find_faults(source.rows, layout, continuous), "row {} of posteriors".format)
    refuse_copies(jax.tree.leaves(source.rows)[0], "the rows of posteriors")
    return source, layout


def centre_means(source: Stored) -> tuple[Stored, Values]:
    """Gaussian rows less an origin, so that float32 keeps their differences; and that origin."""
    means, covariances = source.rows
    if is_traced(means):
        return source, jnp.zeros_like(means[0])
    middle = np.median(means[::2], 0)
    # A number that float32 holds exactly is the same origin in either precision.
    origin = np.where(abs(middle) < 1e38, middle, 0).astype(np.float32).astype(np.float64)
    return Stored((means - origin, covariances)), origin


def read_gaps(gaps: Any, rows: int, loss_range: Any) -> Stored | None:
    if gaps is None:
        return None
    known = read(gaps, "gaps", 1)
    check_shape(known, (rows,), "gaps", "one for each row of posteriors")
    check_finite(known, "gaps")
    if not is_traced(known, loss_range):
        refuse(GapChecks(loss_range, np.True_)(known), "row {} of gaps".format)
    return Stored(read64(known, "gaps"))


def read_scales(layout: Layout, n: Any, metric: Any, scales: Any, loss_range: Any) -> tuple:
    """n, the metric, the scales and the loss's range, as arrays."""
    if metric is None and scales is None and loss_range is None:
        raise ValueError("give metric=, scales= or loss_range=: draws cannot show a loss's scale")
    size, n = layout.size, read64(n, "n", 0)
    if loss_range is not None:
        check_ends(loss_range := read_ends(loss_range))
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
    check_scales(layout, n, metric, scales, loss_range)
    return n, metric, scales, loss_range


def check_scales(layout: Layout, n: Any, metric: Any, scales: Any, loss_range: Any) -> Flag:
    valid = check_positive(n, "n")
    if loss_range is not None:
        valid &= check_ends(loss_range)
    if scales is not None:
        valid &= check_nonnegative(scales, "scales")
    if metric is not None:
        valid &= (check_finite if layout.gaussian else check_distances)(metric, "metric")
    return valid
