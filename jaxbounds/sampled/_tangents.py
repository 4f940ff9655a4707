"""A theorem's bound on an edge, written so that it is linear in what a draw determines.

A root is the least of its tangents: sqrt(2 a b) = min over t of a / t + t b / 2. With the slope t
fixed in advance, the mean of the tangent over the draws is a plain expectation, and still a bound.
"""

import math

import jax.numpy as jnp
from jaxtyping import Array

from ..bounds import StochasticChain
from ..gaussian import EdgeBound, orlicz_edge

# Free logs are clipped here, so that nothing overflows in float32.
_LOG_LIMIT = 9.0
# An absolute value at most doubles the moment generating function.
ABSOLUTE = EdgeBound(math.sqrt(2), math.log(2))


def stochastic_edge(bound: StochasticChain) -> EdgeBound:
    if bound.sharp:
        return orlicz_edge(True, math.log(2), 0)
    return orlicz_edge(False, 0, 2 if bound.relaxed else 1)


def tangent(
    edge: EdgeBound, entropy: Array, mass: Array | float, square: Array | float, slope: Array
) -> Array:
    """The bound per unit of length, in units of 1 / sqrt(n).

    `entropy` is the kl of the edge's `mass` from its reference, and `square` is the mass times
    the squared length, in that unit.
    """
    root = ((entropy + edge.shift * mass) / slope + slope * square / 2) / math.sqrt(2)
    return edge.factor * (root + edge.constant * (mass + square) / 2)


def slopes_of(edge: EdgeBound, logs: Array) -> Array:
    """Slopes of the shape that the best ones have, sqrt(2 D + 2 shift)."""
    return jnp.sqrt(positive(logs) ** 2 + 2 * edge.shift)


def positive(logs: Array) -> Array:
    return jnp.exp(jnp.clip(logs, -_LOG_LIMIT, _LOG_LIMIT))


def log_slope(divergence: Array) -> Array:
    """The log of the best slope for a divergence."""
    return jnp.log(2 * jnp.maximum(divergence, 0) + math.exp(1 - 2 * _LOG_LIMIT)) / 2
