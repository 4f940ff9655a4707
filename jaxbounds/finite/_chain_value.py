"""`Chain`'s value at n = 1 and its gradient, in matrix products.

A level starts from the law F[s, u] and has a kernel K[u, v] and a tilt B[s, v]. With
A = F / (B K^T), its coupling is A[s, u] K[u, v] B[s, v], and the next level starts from (A K) * B.
Sums over s of the coupling and of its x log x then factor, so no [S, W, W] array is formed.
Only A K waits for the level before. All else is done for all levels at once.

The gradient is written out, since automatic differentiation of the loop over levels keeps many more
tall arrays and takes twice as long to compile. An event with masses x[s], mean m and divergence D
adds d m r to the bound, where d is its distance and r = sqrt(2 D). The slope of that in x[s] is::

    weights[s] (d / r) (D + log(x[s] / m))

For an edge, x[s] = A[s, u] K[u, v] B[s, v], so the sums of the slopes factor as the statistics do.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jax.lax import optimization_barrier
from jaxtyping import Array, Float

from .._core import block_size, current_device, matmul, tiny
from ..measures import (
    TILT_LIMIT,
    clip_tilt,
    kl_terms,
    log_ratio,
    mass_and_entropy,
    negligible,
    normalize,
    safe_divide,
    safe_sqrt,
    summation_margin,
)

# On a CPU the scenarios go through in blocks with about so many bytes of tilts. The work arrays are
# 20 times as large, and the C library fetches over 32 MB afresh, page by page, at every call.
_BLOCK_BYTES = 2**20
# The bytes that `block_size` counts for each tilt.
_TILT_BYTES = 8


class Scenarios(NamedTuple):
    """What a chain has for each scenario. The posterior's rows are normalized on reading."""

    weights: Float[Array, " S"]
    posterior: Float[Array, "S W"]
    # One array [K, S, W], or a tuple of K arrays.
    log_tilts: Any

    def stacked(self) -> "Scenarios":
        tilts = jnp.asarray(self.log_tilts, self.posterior.dtype)
        return self._replace(log_tilts=tilts.reshape(-1, *self.posterior.shape))

    def like(self, other: "Scenarios") -> "Scenarios":
        """These stacked rows, with their tilts held as those of `other` are."""
        is_tuple = isinstance(other.log_tilts, tuple)
        return self._replace(log_tilts=tuple(self.log_tilts)) if is_tuple else self


class Moves(NamedTuple):
    """What a chain has in all scenarios."""

    kernels: Float[Array, "K W W"]
    metric: Float[Array, "W W"]
    # Each hypothesis' mean distance from the prior. Against an independent prior, the edges from u
    # all have u's divergence, so this is all that the closing level needs.
    prior_distances: Float[Array, " W"]


class _ScenarioBlocks(NamedTuple):
    """A division of the scenarios into blocks that stay in cache, with no copy of the whole.

    The scenarios form equal segments, and a block has `length` rows of each segment. So each block
    spans all of a mesh's devices. The last block may overlap the one before it.
    """

    segments: int
    length: int
    number: int

    @staticmethod
    def of(rows: Scenarios) -> "_ScenarioBlocks":
        scenarios, size = rows.posterior.shape
        each = max(len(rows.log_tilts), 1) * size
        on_cpu = _BLOCK_BYTES * _TILT_BYTES // rows.posterior.dtype.itemsize
        # With fewer rows than hypotheses, the work on edges would outweigh that on rows.
        wanted = max(block_size(_TILT_BYTES * each, on_cpu=on_cpu), 2 * size)
        if scenarios <= wanted:
            return _ScenarioBlocks(1, scenarios, 1)
        segments, number = math.gcd(scenarios, jax.device_count()), -(-scenarios // wanted)
        length = -(-scenarios // (segments * number))
        return _ScenarioBlocks(segments, length, -(-scenarios // (segments * length)))

    def take(self, rows: Scenarios, index: Array) -> Scenarios:
        """A block of scenarios, stacked. Those that an earlier block holds have no weight in it."""
        start = self._start(rows, index)

        def part(array: Array, axis: int) -> Array:
            whole, along = self._split(array, axis)
            cut = jax.lax.dynamic_slice_in_dim(whole, start, self.length, along)
            return jax.lax.collapse(cut, axis, along + 1)

        block = _along_scenarios(part, rows).stacked()
        new = jnp.tile(start + jnp.arange(self.length) >= index * self.length, self.segments)
        return block._replace(weights=jnp.where(new, block.weights, 0))

    def put(self, rows: Scenarios, block: Scenarios, index: Array) -> Scenarios:
        """The rows with a block written in. Where blocks overlap, write the earlier one last."""
        start = self._start(rows, index)

        def write(array: Array, part: Array, axis: int) -> Array:
            (whole, along), (part, _) = self._split(array, axis), self._split(part, axis)
            whole = jax.lax.dynamic_update_slice_in_dim(whole, part, start, along)
            return whole.reshape(array.shape)

        return _along_scenarios(write, rows, block.like(rows))

    def indices(self) -> Array:
        return jnp.arange(self.number, dtype=jnp.int32)

    def _start(self, rows: Scenarios, index: Array) -> Array:
        return jnp.minimum(index * self.length, len(rows.weights) // self.segments - self.length)

    def _split(self, array: Array, axis: int) -> tuple[Array, int]:
        """The array with an axis of segments, and the axis within them."""
        if self.segments == 1:
            # XLA would copy the array to add an axis of length 1.
            return array, axis
        lengths = self.segments, array.shape[axis] // self.segments
        return array.reshape(*array.shape[:axis], *lengths, *array.shape[axis + 1 :]), axis + 1


def _along_scenarios(change: Callable, *rows: Scenarios) -> Scenarios:
    return jax.tree.map(lambda *x: change(*x, max(x[0].ndim - 2, 0)), *rows)


class Factors(NamedTuple):
    """Each level's log B, B and A."""

    log_tilts: Float[Array, "K S W"]
    tilts: Float[Array, "K S W"]
    scalings: Float[Array, "K S W"]
    # The mean of A, and the log of A over it. Less cancels in the entropy with centred logs.
    centres: Float[Array, "K 1 W"]
    log_scalings: Float[Array, "K S W"]

    @staticmethod
    def of(weights: Array, scalings: Array, tilts: Array, log_tilts: Array) -> "Factors":
        centres = jax.lax.stop_gradient(matmul(weights, scalings))[:, None] + negligible(scalings)
        return Factors(log_tilts, tilts, scalings, centres, log_ratio(scalings, centres))


class _Flow(NamedTuple):
    """Each level's factors and B K^T, and the law that the last level ends at."""

    factors: Factors
    totals: Float[Array, "K S W"]
    end: Float[Array, "S W"]


class _Events(NamedTuple):
    """The probabilities m of events, and m D(P(S | event) || P(S)) with its rounding margin."""

    mass: Array
    entropy: Array


class _Statistics(NamedTuple):
    # Each edge [K, W, W], divided by its entry of the kernel.
    edges: _Events
    # Each hypothesis [W], at the end of the last level.
    ends: _Events


def over_levels(step: Callable, start: Any, levels: Any, reverse: bool = False) -> Any:
    """A scan, so that compiling takes no longer for many levels. One or two are written out."""
    few = len(jax.tree.leaves(levels)[0]) in (1, 2)
    return jax.lax.scan(step, start, levels, reverse=reverse, unroll=few)


def _transposed(tall: Float[Array, "K S W"]) -> Float[Array, "K W S"]:
    """Each matrix transposed, in a way that no product before or after it absorbs.

    XLA's fast CPU product does not take a transposed left operand, and the one that does is two to
    four times as slow. The barriers make XLA copy the transpose, which costs far less.
    """
    if current_device().platform != "cpu":
        return tall.mT
    return optimization_barrier(optimization_barrier(tall).mT)


def _log(masses: Array) -> Array:
    return log_ratio(masses, jnp.ones((), masses.dtype))


def flow_of(rows: Scenarios, kernels: Float[Array, "K W W"]) -> _Flow:
    def move(source: Array, level: tuple[Array, Array, Array]) -> tuple[Array, Array]:
        kernel, tilt, total = level
        scaling = source / total
        return matmul(scaling, kernel) * tilt, scaling

    log_tilts = clip_tilt(rows.log_tilts)
    tilts = jnp.exp(log_tilts)
    # The kernel's rows sum to 1 and the tilt is clipped, so no total is near 0.
    totals = matmul(tilts, _transposed(kernels))
    end, scalings = over_levels(move, normalize(rows.posterior), (kernels, tilts, totals))
    return _Flow(Factors.of(rows.weights, scalings, tilts, log_tilts), totals, end)


def _chain_statistics(
    rows: Scenarios, kernels: Float[Array, "K W W"]
) -> tuple[_Statistics, _Flow | None]:
    """The statistics, and the flow too if the scenarios were few enough to be taken at once."""
    blocks = _ScenarioBlocks.of(rows)
    if blocks.number == 1:
        flow = flow_of(rows.stacked(), kernels)
        return _statistics(rows.weights, flow), flow

    @jax.checkpoint
    def absorb(seen: tuple, index: Array) -> tuple[tuple, None]:
        block = blocks.take(rows, index)
        share = block.weights.sum()
        block = block._replace(weights=safe_divide(block.weights, share))
        pairs = zip(seen[1], _statistics(block.weights, flow_of(block, kernels)), strict=True)
        merged = _Statistics(*(_merge(seen[0], a, share, b) for a, b in pairs))
        return (seen[0] + share, merged), None

    edges, ends = jnp.zeros_like(kernels), jnp.zeros_like(rows.posterior[0])
    start = (
        jnp.zeros_like(rows.weights[0]),
        _Statistics(_Events(edges, edges), _Events(ends, ends)),
    )
    return jax.lax.scan(absorb, start, blocks.indices())[0][1], None


def _merge(weight: Array, first: _Events, other_weight: Array, second: _Events) -> _Events:
    """The statistics of two groups of scenarios: the entropy within them, plus that between."""
    total = weight + other_weight
    parts = [(safe_divide(weight, total), *first), (safe_divide(other_weight, total), *second)]
    mass = sum(share * mean for share, mean, _ in parts) + tiny(total)
    entropy = sum(share * (within + kl_terms(mean, mass)) for share, mean, within in parts)
    return _Events(jnp.asarray(mass), jnp.asarray(entropy) * (1 + summation_margin(total[None])))


def _statistics(weights: Array, flow: _Flow) -> _Statistics:
    return _Statistics(
        edge_events(weights, flow.factors), _Events(*mass_and_entropy(weights, flow.end))
    )


def edge_events(weights: Array, factors: Factors) -> _Events:
    """The statistics of each edge [K, W, W], divided by its entry of the kernel."""
    tilts, centre = factors.tilts, factors.centres.mT
    weighted = weights[:, None] * (factors.scalings * (1 / factors.centres))
    left = _transposed(weighted)
    moment, logs = matmul(left, tilts), matmul(left, tilts * factors.log_tilts)
    # Inside a transposition XLA would take the logs one at a time, so the tilts go on the left.
    logs += _transposed(matmul(_transposed(tilts), weighted * factors.log_scalings))
    mixed = moment * _log(moment)
    # By Jensen's inequality the negative terms of `logs` total at most `negative`.
    ratios = (1 + matmul(weights, tilts)[:, None]) / (moment + negligible(tilts))
    negative = 2 * moment * jax.lax.stop_gradient(_log(1 + ratios))
    size = logs + 2 * negative + jnp.abs(mixed) + moment
    entropy = jnp.maximum(logs - mixed, 0) + summation_margin(weights) * size
    return _Events(centre * moment, centre * entropy)


def chain_shares(rows: Scenarios, moves: Moves) -> Float[Array, " K+1"]:
    return _shares(_chain_statistics(rows, moves.kernels)[0], moves)


@jax.custom_jvp
def chain_value(rows: Scenarios, moves: Moves) -> Float[Array, ""]:
    return chain_shares(rows, moves).sum()


@partial(chain_value.defjvp, symbolic_zeros=True)
def _chain_value_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    rows, moves = primals
    found, flow = _chain_statistics(rows, moves.kernels)
    edges = _Slopes.of(found.edges, moves.kernels * moves.metric)
    ends = _Slopes.of(found.ends, moves.prior_distances)
    if flow is None:
        by_row, kernels = _backward_in_blocks(rows, moves.kernels, edges, ends)
    else:
        by_row, kernels = _backward(rows.stacked(), moves.kernels, flow, edges, ends)
        by_row = by_row.like(rows)
    roots = _roots(found.edges)
    in_metric = (moves.kernels * roots).sum(0)
    by_move = Moves(kernels + moves.metric * roots, in_metric, _roots(found.ends))
    pairs = zip(*map(jax.tree.leaves, ((by_row, by_move), tangents)), strict=True)
    changes = [jnp.sum(slope * t) for slope, t in pairs if not isinstance(t, SymbolicZero)]
    return _shares(found, moves).sum(), sum(changes[1:], changes[0])


def _roots(events: _Events) -> Array:
    return safe_sqrt(events.mass) * safe_sqrt(2 * events.entropy)


def _shares(found: _Statistics, moves: Moves) -> Array:
    moving = (moves.metric * (moves.kernels * _roots(found.edges))).sum((1, 2))
    return jnp.append(moving, (moves.prior_distances * _roots(found.ends)).sum())


class _Slopes(NamedTuple):
    """The slope in x[s], over weights[s], is constant + factor log x[s]."""

    constant: Array
    factor: Array

    @staticmethod
    def of(events: _Events, distances: Array) -> "_Slopes":
        divergence = safe_divide(events.entropy, events.mass)
        factor = safe_divide(distances, safe_sqrt(2 * divergence))
        return _Slopes(factor * (divergence - _log(events.mass)), factor)


def _backward_in_blocks(
    rows: Scenarios, kernels: Array, edges: _Slopes, ends: _Slopes
) -> tuple[Scenarios, Array]:
    """The flow of each block is computed again, which takes less time than fresh memory does."""
    blocks = _ScenarioBlocks.of(rows)

    def add(found: tuple[Scenarios, Array], index: Array) -> tuple[tuple[Scenarios, Array], None]:
        block = blocks.take(rows, index)
        by_row, part = _backward(block, kernels, flow_of(block, kernels), edges, ends)
        return (blocks.put(found[0], by_row, index), found[1] + part), None

    zeros = jax.tree.map(jnp.zeros_like, (rows, kernels))
    return jax.lax.scan(add, zeros, blocks.indices(), reverse=True)[0]


def _backward(
    rows: Scenarios, kernels: Array, flow: _Flow, edges: _Slopes, ends: _Slopes
) -> tuple[Scenarios, Array]:
    """The gradient in the stacked rows, and that in the kernels by way of the flow.

    A name `in_x` is the slope of the bound in x.
    """
    weights, factor = rows.weights[:, None], edges.factor
    (log_tilts, tilts, scalings, centres, log_scalings), totals, end = flow
    # The logs of A are centred, so the constant takes the rest.
    constant = edges.constant + _log(centres).mT * factor
    # The slope of each level's own term in A, over the weights; and the same at the chain's end.
    across = _transposed(factor)
    spread = matmul(tilts, across)
    own = matmul(tilts, _transposed(constant)) + matmul(tilts * log_tilts, across)
    own += log_scalings * spread
    last = ends.constant + ends.factor * _log(end)

    def level(later: tuple[Array, Array], inputs: tuple) -> tuple[tuple, tuple]:
        # The slope in the law that the level ends at, and the same times that law.
        in_end, in_log_end = later
        kernel, tilt, total, scaling, own = inputs
        in_product = in_end * tilt
        in_source = (weights * own + matmul(in_product, kernel)) / total
        # This is minus the slope in the totals.
        pull = in_source * scaling
        return (in_source, pull * total), (in_product, pull, in_log_end)

    start = weights * last, weights * last * end
    levels = _transposed(kernels), tilts, totals, scalings, own
    (in_law, in_log_law), by_level = over_levels(level, start, levels, reverse=True)
    in_products, pulls, in_log_ends = by_level
    in_tilts = matmul(scalings, constant) + matmul(scalings * log_scalings, factor)
    in_tilts = weights * (in_tilts + log_tilts * matmul(scalings, factor)) - matmul(pulls, kernels)
    in_free = jnp.where(jnp.abs(rows.log_tilts) > TILT_LIMIT, 0, in_log_ends + tilts * in_tilts)
    in_kernels = matmul(_transposed(scalings), in_products)
    in_kernels -= _transposed(matmul(_transposed(tilts), pulls))
    in_weights = (end * (last - ends.factor)).sum(1) + (scalings * (own - spread)).sum((0, 2))
    row_sums = rows.posterior.sum(1, keepdims=True)
    in_posterior = (in_law - in_log_law.sum(1, keepdims=True)) / row_sums
    return Scenarios(in_weights, in_posterior, in_free), in_kernels
