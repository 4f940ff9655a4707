"""Rounding a user's couplings to a valid chain."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core import matmul
from ..measures import negligible, round_to_marginals, safe_divide


def as_masses(entries: Array) -> Array:
    """The entries clipped to [0, 1], so that their total cannot overflow and then count as 0."""
    return jnp.where(entries > 1, 1, jnp.maximum(entries, 0))


def round_chain(
    couplings: Float[Array, "K S W W"], weights: Array, posterior: Array
) -> Float[Array, "K S W W"]:
    """A valid chain near a user's couplings; one that is valid already is left as it is."""
    levels, source = [], posterior
    for k, plan in enumerate(as_masses(couplings)):
        target = plan.sum(1)
        if k == len(couplings) - 1:
            target = jnp.broadcast_to(matmul(weights, target), target.shape)
        # A plan with no mass ends at the uniform law. Any other gets exactly 0 added.
        target += jnp.maximum(negligible(target) - target.sum(-1, keepdims=True), 0)
        target = safe_divide(target, target.sum(-1, keepdims=True))
        levels.append(jax.vmap(round_to_marginals)(plan, source, target))
        source = target
    return jnp.stack(levels)
