"""A tilted chain's bound at n = 1, and its gradient.

The gradient is written out, since automatic differentiation of the loop over levels keeps many more
tall arrays and takes twice as long to compile. An event with masses x[s], mean m and divergence D
adds d m r to the bound, where d is its distance and r = sqrt(2 D). The slope of that in x[s] is::

    weights[s] (d / r) (D + log(x[s] / m))

For an edge, x[s] = A[s, u] K[u, v] B[s, v], so the sums of the slopes factor as the statistics do.
"""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from .._core import matmul
from ..measures import TILT_LIMIT, clip_tilt, log_ratio, safe_divide, safe_sqrt
from ._chain_statistics import (
    Events,
    Flow,
    Rows,
    Statistics,
    chain_statistics,
    count_blocks,
    flow_of,
    from_blocks,
    in_blocks,
    over_levels,
)
from ._products import cross_product


class Moves(NamedTuple):
    """What a chain has in all scenarios."""

    kernels: Float[Array, "K W W"]
    metric: Float[Array, "W W"]
    # Each hypothesis' mean distance from the prior. Against an independent prior, the edges from u
    # all have u's divergence, so this is all that the closing level needs.
    reach: Float[Array, " W"]


def chain_shares(rows: Rows, moves: Moves) -> Float[Array, " K+1"]:
    return _shares(chain_statistics(rows, moves.kernels)[0], moves)


@jax.custom_jvp
def chain_value(rows: Rows, moves: Moves) -> Float[Array, ""]:
    return chain_shares(rows, moves).sum()


@partial(chain_value.defjvp, symbolic_zeros=True)
def _chain_value_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    rows, moves = primals
    found, flow = chain_statistics(rows, moves.kernels)
    edges = _Slopes.of(found.edges, moves.kernels * moves.metric)
    ends = _Slopes.of(found.ends, moves.reach)
    if flow is not None:
        by_row, kernels = _backward(rows, moves.kernels, flow, edges, ends)
    else:

        def add(total: Array, block: Rows) -> tuple[Array, Rows]:
            by_row, part = _backward(
                block, moves.kernels, flow_of(block, moves.kernels), edges, ends
            )
            return total + part, by_row

        blocks = in_blocks(rows, count_blocks(rows))
        kernels, by_row = jax.lax.scan(add, jnp.zeros_like(moves.kernels), blocks)
        by_row = from_blocks(by_row, len(rows.weights))
    roots = _roots(found.edges)
    by_move = Moves(
        kernels + moves.metric * roots, (moves.kernels * roots).sum(0), _roots(found.ends)
    )
    pairs = zip((*by_row, *by_move), (*tangents[0], *tangents[1]), strict=True)
    changes = [jnp.sum(slope * t) for slope, t in pairs if not isinstance(t, SymbolicZero)]
    return _shares(found, moves).sum(), sum(changes[1:], changes[0])


def _roots(events: Events) -> Array:
    return safe_sqrt(events.mass) * safe_sqrt(2 * events.entropy)


def _shares(found: Statistics, moves: Moves) -> Array:
    moving = (moves.metric * (moves.kernels * _roots(found.edges))).sum((1, 2))
    return jnp.append(moving, (moves.reach * _roots(found.ends)).sum())


class _Slopes(NamedTuple):
    """The slope in x[s], over weights[s], is constant + factor log x[s]."""

    constant: Array
    factor: Array

    @staticmethod
    def of(events: Events, distances: Array) -> "_Slopes":
        divergence = safe_divide(events.entropy, events.mass)
        factor = safe_divide(distances, safe_sqrt(2 * divergence))
        return _Slopes(factor * (divergence - _log(events.mass)), factor)


def _log(masses: Array) -> Array:
    return log_ratio(masses, jnp.ones((), masses.dtype))


def _backward(
    rows: Rows, kernels: Array, flow: Flow, edges: _Slopes, ends: _Slopes
) -> tuple[Rows, Array]:
    """The gradient in the rows, and that in the kernels by way of the flow."""
    weights = rows.weights[:, None]

    def level(later: tuple, inputs: tuple) -> tuple[tuple, tuple[Array, Array]]:
        # The slope in the law that the level ends at, the same times that law, and in the weights.
        in_end, in_log_end, in_weights = later
        kernel, free, scaling, totals, (constant, factor) = inputs
        log_tilt, log_scaling = clip_tilt(free), _log(scaling)
        tilt, weighted = jnp.exp(log_tilt), weights * scaling
        spread = matmul(tilt, factor.T)
        own = matmul(tilt, constant.T) + matmul(tilt * log_tilt, factor.T) + log_scaling * spread
        in_product = in_end * tilt
        in_source = (weights * own + matmul(in_product, kernel.T)) / totals
        # This is minus the slope in the totals.
        pull = in_source * scaling
        in_tilt = matmul(weighted, constant) + matmul(weighted * log_scaling, factor)
        in_tilt += log_tilt * matmul(weighted, factor) - matmul(pull, kernel)
        in_free = jnp.where(jnp.abs(free) > TILT_LIMIT, 0, in_log_end + tilt * in_tilt)
        in_kernel = cross_product(scaling, in_product) - cross_product(pull, tilt)
        in_weights += (scaling * (own - spread)).sum(1)
        return (in_source, pull * totals, in_weights), (in_free, in_kernel)

    own = ends.constant + ends.factor * _log(flow.end)
    last = (weights * own, weights * own * flow.end, (flow.end * (own - ends.factor)).sum(1))
    levels = (kernels, rows.log_tilts, flow.scalings, flow.totals, edges)
    (in_posterior, _, in_weights), (in_tilts, in_kernels) = over_levels(level, last, levels, True)
    return Rows(in_weights, in_posterior, in_tilts), in_kernels
