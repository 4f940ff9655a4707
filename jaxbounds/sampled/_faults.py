"""What can be wrong with a draw: its posterior, the losses behind it, or its gap."""

import abc
import collections
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import LAW_TOLERANCE, Values, eps, namespace
from ._posteriors import Layout, Posteriors

# For each way of being wrong, which members of a batch are. The first that applies is reported.
Faults = dict[str, Values]

NOT_FINITE = "holds NaN or inf"
SINGULAR = (
    "has a singular covariance, and so infinite information: add noise to the learner, or use "
    "Chain() with metric= and continuous=True if the loss is continuous in the hypothesis"
)
# Entries of a correlation matrix may be this far off: an inverse in float32 is not symmetric.
_ASYMMETRY = 1e-3
# The share of the range's length by which a computed loss, or a computed gap, may pass its ends.
_LOSS_SLACK, _GAP_SLACK = 1e-6, 1e-4
# Two independent copies differ by this many MGF scales with a chance under 2 exp(-14^2 / 4).
_IMPOSSIBLE = 14


class Losses(NamedTuple):
    """What the checks need of a table of losses. The extremes keep the table's dtype."""

    least: Array
    greatest: Array
    risks: Array


class Checks(eqx.Module):
    name: ClassVar[str]

    @abc.abstractmethod
    def __call__(self, values: Any, losses: Losses | None) -> Faults: ...

    def entries(self) -> int:
        """The numbers in one draw."""
        return 1


class PosteriorChecks(Checks):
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
            slack = _LOSS_SLACK * (ends[1] - ends[0])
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

    def entries(self) -> int:
        gaussian, size, full, _ = self.layout
        return size * (1 + size if full else 1 + gaussian)


class GapChecks(Checks):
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
    xp = namespace(posteriors)
    leaves = [xp.asarray(x) for x in jax.tree.leaves(posteriors)]
    broken = sum(~xp.isfinite(x).reshape(len(x), -1).all(1) for x in leaves) > 0
    last = xp.where(xp.isfinite(leaves[-1]), leaves[-1], 0)
    if not layout.gaussian:
        return {
            NOT_FINITE: broken,
            "holds a negative probability": (last < 0).any(1),
            "does not sum to 1": abs(last.sum(1) - 1) > LAW_TOLERANCE,
        }
    variances = xp.diagonal(last, axis1=1, axis2=2) if layout.full_covariance else last
    invalid, singular = (variances < 0).any(1), (variances == 0).any(1)
    if layout.full_covariance:
        # Correlations have no unit, so a coordinate that is merely small does not look singular.
        deviations = xp.sqrt(xp.where(variances > 0, variances, 1))
        correlations = last / deviations[:, :, None] / deviations[:, None]
        least = xp.linalg.eigvalsh(correlations)[:, 0]
        skew = abs(correlations - correlations.swapaxes(1, 2)).max((1, 2))
        invalid |= (skew > _ASYMMETRY) | (least < -_ASYMMETRY)
        singular |= least <= 4 * layout.size * layout.resolution
    return {
        NOT_FINITE: broken,
        "has a covariance that is not symmetric and positive semidefinite": invalid,
        SINGULAR: singular & xp.logical_not(allow_singular),
    }


def first_fault(faults: Faults) -> tuple[int, str] | None:
    """The first member of a concrete batch that is wrong, and how."""
    table = np.stack(list(faults.values()), 1)
    if not table.any():
        return None
    member, fault = np.argwhere(table)[0]
    return int(member), list(faults)[fault]
