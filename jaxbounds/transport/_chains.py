"""Rounding a user's couplings to a valid chain."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core import matmul, tiny
from ..measures import safe_divide
from ._rounding import round_to_marginals


def as_masses(entries: Array) -> Array:
    """The entries within [0, 1]: a total that overflowed would read as no mass, at no cost."""
    return jnp.where(entries > 1, 1, jnp.maximum(entries, 0))


def mend_couplings(
    couplings: Float[Array, "K S W W"], weights: Array, posterior: Array
) -> Float[Array, "K S W W"]:
    """A valid chain near a user's couplings; one that is valid already is left as it is."""
    levels, source = [], posterior
    for k, plan in enumerate(as_masses(couplings)):
        target = plan.sum(1)
        if k == len(couplings) - 1:
            target = jnp.broadcast_to(matmul(weights, target), target.shape)
        total = target.sum(-1, keepdims=True)
        target = jnp.where(total > tiny(total), safe_divide(target, total), 1 / target.shape[-1])
        levels.append(jax.vmap(round_to_marginals)(plan, source, target))
        source = target
    return jnp.stack(levels)
