"""The two kinds of posterior that a sampled learner may return, and what can be wrong with them."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from .._core import LAW_TOLERANCE, Values, namespace, read

# Probabilities [B, W], or means [B, D] with variances [B, D] or covariances [B, D, D].
Posteriors = Any
# For each way of being wrong, which members of a batch are.
Faults = dict[str, Values]

NOT_FINITE = "holds NaN or inf"
SINGULAR = (
    "has a singular covariance, and so infinite information: add noise to the learner, or use "
    "Chain() with metric= and continuous=True if the loss is continuous in the hypothesis"
)
# Entries of a correlation matrix may be this far off: an inverse in float32 is not symmetric.
_ASYMMETRY = 1e-3


class Layout(NamedTuple):
    """What all of a problem's posteriors have in common."""

    gaussian: bool
    # The number of hypotheses, or the dimension.
    size: int
    full_covariance: bool
    # The machine epsilon of the learner's own arithmetic.
    resolution: float


def read_posteriors(value: Any, name: str, batched: bool) -> Posteriors:
    """One posterior, or a batch, with a covariance that is one number spread over the diagonal."""
    ndim = 2 if batched else 1
    if not isinstance(value, tuple):
        return read(value, name, ndim)
    if len(value) != 2:
        raise ValueError(
            f"{name} must be an array or a pair (mean, covariance), not a longer tuple"
        )
    mean, spread = (
        read(value[0], f"the mean in {name}", ndim),
        read(value[1], f"{name}'s covariance"),
    )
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


def find_faults(posteriors: Posteriors, layout: Layout, allow_singular: bool) -> Faults:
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
        SINGULAR: singular & (not allow_singular),
    }


def first_fault(faults: Faults) -> tuple[int, str] | None:
    """The first member of a concrete batch that is wrong, and how."""
    table = np.stack(list(faults.values()), 1)
    if not table.any():
        return None
    member, fault = np.argwhere(table)[0]
    return int(member), list(faults)[fault]
