"""Farthest-point traversal of a finite metric space."""

import jax
import jax.numpy as jnp
from jaxtyping import Array


def traverse(metric: Array) -> Array:
    """Each point's distance from those before it in a farthest-point order; inf for the first."""

    def add(_: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        reach, distances = carry
        point = jnp.argmax(distances)
        nearer = jnp.minimum(distances, metric[point]).at[point].set(-1)
        return reach.at[point].set(distances[point]), nearer

    centre = jnp.argmin(metric.max(1))
    start = (jnp.full_like(metric[0], jnp.inf), metric[centre].at[centre].set(-1))
    return jax.lax.fori_loop(1, len(metric), add, start)[0]
