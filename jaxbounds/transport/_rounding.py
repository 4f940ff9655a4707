"""Turning a nearly feasible plan into a coupling."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from ..measures import safe_divide


def round_to_marginals(
    plan: Float[Array, "U V"], source: Float[Array, " U"], target: Float[Array, " V"]
) -> Float[Array, "U V"]:
    """A coupling of `source` and `target`, which have equal totals, that is close to `plan`.

    Rows and columns that hold too much are scaled down, and what is then missing is coupled
    independently (Altschuler, Weed and Rigollet, 2017). Entries that are not finite count as 0.
    """
    plan = jnp.where(jnp.isfinite(plan) & (plan > 0), plan, 0)
    plan = plan * _shrinkage(plan.sum(1), source)[:, None]
    plan = plan * _shrinkage(plan.sum(0), target)
    unsent = jnp.maximum(source - plan.sum(1), 0)
    unfilled = jnp.maximum(target - plan.sum(0), 0)
    return plan + unsent[:, None] * safe_divide(unfilled, unfilled.sum())


def _shrinkage(held: Array, allowed: Array) -> Array:
    # No comparison: XLA may compute a sum twice with different rounding, and near a coupling two
    # uses of `held > allowed` then disagree. This quotient is continuous, so rounding stays small.
    return safe_divide(allowed, jnp.maximum(held, allowed))
