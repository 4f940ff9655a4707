"""Reading the arguments of a sampled problem, and checking the posteriors and gaps drawn."""

import collections
from functools import partial
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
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
    eps,
    is_traced,
    key_like,
    labels_of,
    names_of,
    namespace,
    read,
    read64,
    read_ends,
    refuse_memory,
    tracing,
)
from ..finite import RiskLearner, comparable_losses
from ..measures import in_one_order, refuse_copies
from ..montecarlo import (
    ASYMMETRY,
    LOSS_SLACK,
    NO_COVARIANCE,
    NOT_FINITE,
    Faults,
    Stored,
    TracedSampler,
    check_sampler,
    correlations_of,
    law_faults,
    refuse,
)

# Probabilities [B, W], or means [B, D] with variances [B, D] or covariances [B, D, D].
Posteriors = Any

_SINGULAR = (
    "has a singular covariance, and so infinite information: add noise to the learner, or use "
    "Chain() with metric= and continuous=True if the loss is continuous in the hypothesis"
)
# The share of the range's length by which a computed gap may pass it.
_GAP_SLACK = 1e-4
# Two independent copies differ by this many MGF scales with a chance under 2 exp(-14^2 / 4).
_MAX_SCALES = 14
_MIN_ROWS = 16
_TABLE = "the losses that sample returns"


class Layout(NamedTuple):
    """What all of a problem's posteriors have in common."""

    gaussian: bool
    # The number of hypotheses, or the dimension.
    size: int
    full_covariance: bool
    # The machine epsilon of the learner's own arithmetic.
    resolution: float

    def entries(self) -> int:
        """The numbers in one posterior."""
        return self.size * (1 + self.size if self.full_covariance else 1 + self.gaussian)


def _read_posteriors(value: Any, name: str, batched: bool) -> Posteriors:
    """One posterior, or a batch, with a covariance that is one number spread over the diagonal."""
    ndim = 2 if batched else 1
    if not isinstance(value, tuple):
        return read(value, name, ndim)
    if len(value) != 2:
        raise ValueError(
            f"{name} must be an array or a pair (mean, covariance), not a longer tuple"
        )
    mean = read(value[0], f"the mean in {name}", ndim)
    spread = read(value[1], f"{name}'s covariance")
    if spread.shape in ((), mean.shape[:-1]):
        return mean, namespace(spread).broadcast_to(spread[..., None], mean.shape)
    if spread.shape not in (mean.shape, full := (*mean.shape, mean.shape[-1])):
        raise ValueError(
            f"the covariance in {name} must have shape {mean.shape[:-1]}, {mean.shape} or {full}, "
            f"but has {spread.shape}"
        )
    return mean, spread


def _layout_of(posteriors: Posteriors) -> Layout:
    leaves = jax.tree.leaves(posteriors)
    first, last = leaves[0], leaves[-1]
    resolution = float(jnp.finfo(last.dtype).eps)
    return Layout(len(leaves) == 2, first.shape[-1], last.ndim > first.ndim, resolution)


class Losses(NamedTuple):
    """What the checks need of a table of losses. The extremes keep the table's dtype."""

    least: Array
    greatest: Array
    risks: Array


class PosteriorChecks(eqx.Module):
    """Finds the faults of a batch of posteriors, and of the losses that they came from."""

    layout: Layout = eqx.field(static=True)
    allow_singular: Values
    n: Values
    metric: Values | None
    scales: Values | None
    loss_range: Values | None

    name: ClassVar = "posterior"

    def __call__(self, values: Posteriors, losses: Losses | None) -> Faults:
        wide = jax.tree.map(lambda x: x.astype(float), values)
        faults = collections.OrderedDict(_find_faults(wide, self.layout, self.allow_singular))
        if losses is None:
            return faults
        if (ends := self.loss_range) is not None:
            slack = LOSS_SLACK * (ends[1] - ends[0])
            # Rounding keeps order, so a loss in the range is within its rounded ends.
            dtype = jnp.result_type(losses.least, 1.0)
            low, high = (ends[0] - slack).astype(dtype), (ends[1] + slack).astype(dtype)
            outside = (losses.least < low) | (losses.greatest > high)
            faults["comes from losses outside loss_range: widen the range"] = outside
        risks, size = losses.risks, jnp.abs(jnp.stack(losses[:2]) * 1.0).max()
        rounding = eps(risks) * (16 * size + self.n * jnp.ptp(jnp.stack(losses[:2]) * 1.0))
        changes, limit = risks - risks[0], _MAX_SCALES / jnp.sqrt(self.n)
        message = "comes from losses that vary far more than {} allows: state a larger one"
        if self.scales is not None:
            far = jnp.abs(changes) > limit * self.scales + rounding
            faults[message.format("their scale")] = far.any(1)
        if self.metric is not None:
            far = jnp.abs(changes - changes[:, :1]) > limit * self.metric[0] + 2 * rounding
            faults[message.format("metric")] = far.any(1)
        return faults


class GapChecks(eqx.Module):
    """Finds the faults of a batch of gaps."""

    loss_range: Values | None
    # Whether a gap that is not finite is a fault too.
    finite: Values

    name: ClassVar = "gap"

    def __call__(self, values: Values, losses: Losses | None = None) -> Faults:
        xp = namespace(values)
        faults = collections.OrderedDict({NOT_FINITE: ~xp.isfinite(values) & self.finite})
        if (ends := self.loss_range) is not None:
            most = (1 + _GAP_SLACK) * (ends[1] - ends[0]) + 16 * eps(values) * abs(ends).max()
            faults["is larger than loss_range is long: widen the range"] = abs(values) > most
        return faults


def _find_faults(posteriors: Posteriors, layout: Layout, allow_singular: Any) -> Faults:
    if not layout.gaussian:
        return law_faults(posteriors)
    xp = namespace(posteriors)
    means, spreads = map(xp.asarray, posteriors)
    broken = sum(~xp.isfinite(x).reshape(len(x), -1).all(1) for x in (means, spreads)) > 0
    spreads = xp.where(xp.isfinite(spreads), spreads, 0)
    variances = xp.diagonal(spreads, axis1=1, axis2=2) if layout.full_covariance else spreads
    invalid, singular = (variances < 0).any(1), (variances == 0).any(1)
    if layout.full_covariance:
        correlations, skew = correlations_of(spreads)
        least = xp.linalg.eigvalsh(correlations)[:, 0]
        invalid |= skew | (least < -ASYMMETRY)
        singular |= least <= 4 * layout.size * layout.resolution
    singular &= xp.logical_not(allow_singular)
    return {NOT_FINITE: broken, NO_COVARIANCE: invalid, _SINGULAR: singular}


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
    learn = partial(_posterior_on_losses, learner, count) if on_table else learner
    for name, function in (("sample", sample), ("learner", learn), ("gap", gap or sample)):
        if not callable(function) or isinstance(function, type):
            raise ValueError(f"{name} must be a function, but is {function!r:.60}")
    # Those of the posterior and of the data, in the first trace and in the latest.
    shapes = []

    def posterior_of(key: Array) -> Any:
        data = sample(key)
        posterior = _read_posteriors(learn(data), "the learner's output", batched=False)
        shapes[1:] = [(_layout_of(posterior), [*map(np.shape, jax.tree.leaves(data))])]
        return posterior, _summarize_losses(data) if on_table else None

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
        source = TracedSampler(posterior_of, on_table, check)
        gaps = None if gap is None else TracedSampler(gap_of)
    except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
        raise ValueError(
            "sample, learner and gap must be JAX functions that can be jitted: run other code "
            "yourself, and give its results to SampledProblem.from_posteriors"
        ) from error
    return source, gaps, shapes[0][0]


def _posterior_on_losses(learner: RiskLearner, n: Values, table: Any) -> Array:
    losses = jnp.asarray(read(table, _TABLE, 2))
    if not is_traced(n) and len(losses) != n:
        raise ValueError(f"sample must return n = {n:g} rows of losses, not {len(losses)}")
    if isinstance(table, jax.Array) and jnp.issubdtype(table.dtype, jnp.integer):
        # Large integers do not fit in float32. Their differences are exact as unsigned ones.
        excess = table - table.min(1, keepdims=True)
        losses = excess.astype(f"uint{8 * table.dtype.itemsize}").astype(losses.dtype)
    risks, resolution = (x.mean(0) for x in comparable_losses(losses))
    return jnp.where(jnp.isfinite(losses).all(), learner._posterior(risks, resolution), jnp.nan)


def _summarize_losses(table: Any) -> Losses:
    losses = jnp.asarray(read(table, _TABLE, 2))
    given = table if isinstance(table, jax.Array) and table.dtype != bool else losses
    return Losses(given.min(), given.max(), losses[0] + (losses - losses[0]).mean(0))


def read_stored_posteriors(posteriors: Any, continuous: bool) -> tuple[Stored, Layout]:
    """Stored posteriors, and their layout."""
    rows = _read_posteriors(posteriors, "posteriors", batched=True)
    layout = _layout_of(rows)
    source = Stored(jax.tree.map(lambda x: read64(x, "posteriors"), rows))
    if len(source) < _MIN_ROWS:
        raise ValueError(f"posteriors must have at least {_MIN_ROWS} rows, but has {len(source)}")
    refuse(_find_faults(source.rows, layout, continuous), "row {} of posteriors".format)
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
