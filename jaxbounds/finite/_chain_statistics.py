"""The masses and entropies of a tilted chain's edges, in matrix products.

A level starts from the law F[s, u] and has a kernel K[u, v] and a tilt B[s, v]. With
A = F / (B K^T), its coupling is A[s, u] K[u, v] B[s, v], and the next level starts from (A K) * B.
Sums over s of the coupling and of its x log x then factor, so no [S, W, W] array is formed.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core import block_size, matmul, tiny
from ..measures import (
    clip_tilt,
    kl_terms,
    log_ratio,
    mass_and_entropy,
    negligible,
    safe_divide,
    summation_margin,
)
from ._products import cross_product

# On a CPU, past this many entries of the posterior, scenarios go through in blocks of _BLOCK.
_WHOLE = 2**21
_BLOCK = 2**19
# The bytes that an entry of a block takes, in all its arrays.
_ENTRY = 8


class Rows(NamedTuple):
    """What a chain has for each scenario. The posterior's rows sum to 1."""

    weights: Float[Array, " S"]
    posterior: Float[Array, "S W"]
    log_tilts: Float[Array, "K S W"]


class Flow(NamedTuple):
    """Each level's A and B K^T, and the law that the last level ends at."""

    scalings: Float[Array, "K S W"]
    totals: Float[Array, "K S W"]
    end: Float[Array, "S W"]


class Events(NamedTuple):
    """The probabilities m of events, and m D(P(S | event) || P(S)) with its rounding margin."""

    mass: Array
    entropy: Array


class Statistics(NamedTuple):
    # Each edge [K, W, W], divided by its entry of the kernel.
    edges: Events
    # Each hypothesis [W], at the end of the last level.
    ends: Events


def over_levels(step: Callable, start: Any, levels: Any, reverse: bool = False) -> Any:
    """A scan, so that compiling takes no longer for many levels. One or two are written out."""
    few = len(jax.tree.leaves(levels)[0]) in (1, 2)
    return jax.lax.scan(step, start, levels, reverse=reverse, unroll=few)


def flow_of(rows: Rows, kernels: Float[Array, "K W W"]) -> Flow:
    def move(source: Array, level: tuple[Array, Array]) -> tuple[Array, tuple[Array, Array]]:
        kernel, tilt = level[0], jnp.exp(clip_tilt(level[1]))
        # The kernel's rows sum to 1 and the tilt is clipped, so no total is near 0.
        totals = matmul(tilt, kernel.T)
        scaling = source / totals
        return matmul(scaling, kernel) * tilt, (scaling, totals)

    end, (scalings, totals) = over_levels(move, rows.posterior, (kernels, rows.log_tilts))
    return Flow(scalings, totals, end)


def chain_statistics(rows: Rows, kernels: Float[Array, "K W W"]) -> tuple[Statistics, Flow | None]:
    """The statistics, and the flow too if the scenarios were few enough to be taken at once."""
    blocks = count_blocks(rows)
    if blocks == 1:
        flow = flow_of(rows, kernels)
        return _statistics(rows, flow), flow

    @jax.checkpoint
    def absorb(seen: tuple, block: Rows) -> tuple[tuple, None]:
        share = block.weights.sum()
        block = block._replace(weights=safe_divide(block.weights, share))
        pairs = zip(seen[1], _statistics(block, flow_of(block, kernels)), strict=True)
        merged = Statistics(*(_merge(seen[0], a, share, b) for a, b in pairs))
        return (seen[0] + share, merged), None

    edges, ends = jnp.zeros_like(kernels), jnp.zeros_like(rows.posterior[0])
    start = (jnp.zeros_like(rows.weights[0]), Statistics(Events(edges, edges), Events(ends, ends)))
    return jax.lax.scan(absorb, start, in_blocks(rows, blocks))[0][1], None


def count_blocks(rows: Rows) -> int:
    scenarios, size = rows.posterior.shape
    if scenarios * size <= block_size(_ENTRY, on_cpu=_ENTRY * _WHOLE):
        return 1
    return -(-scenarios // max(block_size(_ENTRY * size, on_cpu=_ENTRY * _BLOCK), 4 * size))


def in_blocks(rows: Rows, blocks: int) -> Rows:
    """The rows with a leading axis of blocks, filled up with scenarios of no weight."""

    def split(array: Array, axis: int) -> Array:
        # Every blocks-th scenario forms a block, so that each block spans all of a mesh's devices.
        before, scenarios, after = array.shape[:axis], array.shape[axis], array.shape[axis + 1 :]
        padding = [(0, -scenarios % blocks * (i == axis)) for i in range(array.ndim)]
        shape = (*before, -(-scenarios // blocks), blocks, *after)
        return jnp.moveaxis(jnp.pad(array, padding).reshape(shape), axis + 1, 0)

    return Rows(split(rows.weights, 0), split(rows.posterior, 0), split(rows.log_tilts, 1))


def from_blocks(rows: Rows, scenarios: int) -> Rows:
    """The inverse of `in_blocks`."""

    def join(array: Array, axis: int) -> Array:
        moved = jax.lax.collapse(jnp.moveaxis(array, 0, axis + 1), axis, axis + 2)
        return jax.lax.slice_in_dim(moved, 0, scenarios, axis=axis)

    return Rows(join(rows.weights, 0), join(rows.posterior, 0), join(rows.log_tilts, 1))


def _merge(weight: Array, first: Events, other_weight: Array, second: Events) -> Events:
    """The statistics of two groups of scenarios: the entropy within them, plus that between."""
    total = weight + other_weight
    parts = [(safe_divide(weight, total), *first), (safe_divide(other_weight, total), *second)]
    mass = sum(share * mean for share, mean, _ in parts) + tiny(total)
    entropy = sum(share * (within + kl_terms(mean, mass)) for share, mean, within in parts)
    return Events(jnp.asarray(mass), jnp.asarray(entropy) * (1 + summation_margin(total[None])))


def _statistics(rows: Rows, flow: Flow) -> Statistics:
    def level(_: None, inputs: tuple[Array, Array]) -> tuple[None, Events]:
        return None, _edges(rows.weights, inputs[0], clip_tilt(inputs[1]))

    edges = over_levels(level, None, (flow.scalings, rows.log_tilts))[1]
    return Statistics(edges, Events(*mass_and_entropy(rows.weights, flow.end)))


def _edges(weights: Array, scaling: Array, log_tilt: Array) -> Events:
    tilt = jnp.exp(log_tilt)
    # Dividing each column by its mean centres the logs, so that less cancels in the entropy.
    centre = jax.lax.stop_gradient(matmul(weights, scaling)) + negligible(scaling)
    weighted = weights[:, None] * (scaling * (1 / centre))
    moment = cross_product(weighted, tilt)
    logs = cross_product(weighted, tilt * log_tilt)
    logs += cross_product(weighted * log_ratio(scaling, centre), tilt)
    mixed = moment * log_ratio(moment, jnp.ones_like(centre))
    # By Jensen's inequality the negative terms of `logs` total at most `negative`.
    ratios = (1 + matmul(weights, tilt)) / (moment + negligible(scaling))
    negative = 2 * moment * jax.lax.stop_gradient(log_ratio(1 + ratios, jnp.ones_like(centre)))
    size = logs + 2 * negative + jnp.abs(mixed) + moment
    entropy = jnp.maximum(logs - mixed, 0) + summation_margin(weights) * size
    return Events(centre[:, None] * moment, centre[:, None] * entropy)
