"""Farthest-point traversal of a finite metric space. Its first m points are a net."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import Values, is_traced, namespace


def farthest_first(
    distances_from: Callable[[Any], Values], first: Any, count: int
) -> tuple[Values, Values]:
    """`first`, then each time the point farthest from those before it; and each one's distance.

    The first distance is inf, and ties go to the lowest index. Concrete distances stay in NumPy.
    """
    row = distances_from(first)
    xp = namespace(row, first)

    def add(carry: tuple[Any, Any], _: None) -> tuple[tuple[Any, Any], tuple[Any, Any]]:
        before, point = carry
        chosen = xp.arange(len(row)) == point
        nearest = xp.where(chosen, -1, xp.minimum(before, distances_from(point)))
        return (nearest, xp.argmax(nearest)), (point, before[point])

    carry = (xp.full(len(row), xp.inf, xp.result_type(row, 0.0)), xp.asarray(first, int))
    if is_traced(row, first):
        return jax.lax.scan(add, carry, length=count)[1]
    order, reach = np.empty(count, int), np.empty(count)
    for place in range(count):
        carry, (order[place], reach[place]) = add(carry, None)
    return order, reach


def traverse(metric: Array) -> Array:
    """Each point's distance from those before it, in the traversal that starts at the centre."""
    order, reach = farthest_first(lambda i: metric[i], jnp.argmin(metric.max(1)), len(metric))
    return jnp.zeros_like(metric[0]).at[order].set(reach)
