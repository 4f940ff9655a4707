"""The two kinds of posterior that a sampled learner may return."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from .._core import namespace, read

# Probabilities [B, W], or means [B, D] with variances [B, D] or covariances [B, D, D].
Posteriors = Any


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
