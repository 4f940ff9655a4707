"""The two kinds of posterior that a sampled learner may return, and the checks of a draw."""

import collections
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core import Values, eps, namespace, read
from ..montecarlo import (
    ASYMMETRY,
    LOSS_SLACK,
    NO_COVARIANCE,
    NOT_FINITE,
    Faults,
    correlations_of,
    law_faults,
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
_IMPOSSIBLE = 14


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


def read_posteriors(value: Any, name: str, batched: bool) -> Posteriors:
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


def layout_of(posteriors: Posteriors) -> Layout:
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
        faults = collections.OrderedDict(find_faults(wide, self.layout, self.allow_singular))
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
        changes, limit = risks - risks[0], _IMPOSSIBLE / jnp.sqrt(self.n)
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


def find_faults(posteriors: Posteriors, layout: Layout, allow_singular: Any) -> Faults:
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
