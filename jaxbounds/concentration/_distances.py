"""Distances between two laws on one finite space."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from .._core import check_distances, check_shape, eps, or_inf, read, round_up
from ..measures import read_laws, safe_divide
from ..transport import optimal_coupling
from ._sizes import cast_sizes, common_dtype


def total_variation(law: ArrayLike, other: ArrayLike) -> Float[Array, "..."]:
    """Half the sum of abs(law - other) along the last axis (equation 28).

    Example:
        >>> print(f"{jb.concentration.total_variation([0.5, 0.5, 0], [0.25, 0.25, 0.5]):.3f}")
        0.500
    """
    valid, (p, q) = read_laws(law=law, other=other)
    check_shape(q, (*q.shape[:-1], p.shape[-1]), "other", "one entry for each of law's")
    return or_inf(valid, jnp.abs(p - q).sum(-1) / 2)


def transport_distance(law: ArrayLike, other: ArrayLike, distances: ArrayLike) -> Float[Array, ""]:
    """The least mean distance under a coupling of two laws, from above.

    It is the cost of a Sinkhorn plan that was rounded to exact marginals, plus a rounding margin,
    so it is never too small. It is exact for the discrete metric, where it is the total variation.

    Example:
        >>> line = np.abs(np.arange(3) - np.arange(3)[:, None])
        >>> print(f"{jb.concentration.transport_distance([1, 0, 0], [0, 0.5, 0.5], line):.3f}")
        1.500
    """
    valid, (p, q) = read_laws(law=read(law, "law", ndim=1), other=other)
    matrix = read(distances, "distances", ndim=2)
    valid &= check_distances(matrix, "distances")
    check_shape(q, p.shape, "other", "one entry for each of law's")
    check_shape(matrix, p.shape * 2, "distances", "a row for each entry of law")
    dtype = common_dtype(p, matrix)
    return or_inf(valid, _transport(p.astype(dtype), q.astype(dtype), cast_sizes(matrix, dtype)))


@jax.jit
def _transport(law: Array, other: Array, distances: Array) -> Array:
    farthest = jax.lax.stop_gradient(jnp.max(distances * ((law > 0)[:, None] & (other > 0))))
    cost = jnp.sum(moving_plan(law, other, distances) * distances)
    return round_up(cost) + plan_error(law) * farthest


def moving_plan(law: Array, other: Array, cost: Array) -> Array:
    """The part of a nearly optimal coupling that moves; the mass the laws share stays put.

    That loses nothing under a metric, and keeps Sinkhorn's blur in proportion to what does move.
    """
    common = jnp.minimum(law, other)
    sent, received = law - common, other - common
    source, target = (safe_divide(mass, mass.sum()) for mass in (sent, received))
    return (sent.sum() + received.sum()) / 2 * optimal_coupling(source, target, cost)


def plan_error(law: Array) -> float:
    """The mass by which a plan between laws of this size can miss its marginals."""
    return (16 + law.shape[-1]) * eps(law)
