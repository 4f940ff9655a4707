"""Nested nets of a space, and the best choice among a chain's possible levels."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._core import Values, is_traced, namespace
from ..measures import farthest_first


def net_order(metric: Values, count: int) -> Values:
    """The centre, then each time the point that is farthest from those before it."""
    # Ties must break alike in both dtypes, since parameters are laid out in this order.
    xp = namespace(metric)
    metric = jax.lax.stop_gradient(metric) if is_traced(metric) else metric
    narrow = xp.ldexp(metric, -xp.frexp(metric.max())[1]).astype("float32")
    return farthest_first(lambda point: narrow[point], xp.argmin(narrow.max(0)), count)[0]


def shortest_path(costs: Float[Array, "K K"]) -> Int[Array, " K"]:
    """The cheapest rising path from node 0 to node K - 1, padded in front with node 0.

    The step from i to j > i costs costs[j, i]. Whatever the costs are, the result is a path.
    """
    nodes = jnp.arange(len(costs))

    def reach(totals: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        node, row = step
        offers = jnp.where(nodes < node, totals + row, jnp.inf)
        return totals.at[node].set(jnp.where(node > 0, offers.min(), 0)), jnp.argmin(offers)

    costs = jax.lax.stop_gradient(costs)
    before = jax.lax.scan(reach, jnp.zeros_like(costs[0]), (nodes, costs))[1]
    return jax.lax.scan(lambda at, _: (before[at], at), nodes[-1], nodes, reverse=True)[1]
