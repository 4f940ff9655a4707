"""The masses and entropies of a tilted chain's edges, in matrix products.

A level starts from the law F[s, u] and has a kernel K[u, v] and a tilt B[s, v]. With
A = F / (B K^T), its coupling is A[s, u] K[u, v] B[s, v], and the next level starts from (A K) * B.
Sums over s of the coupling and of its x log x then factor, so no [S, W, W] array is formed.
"""

from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float

from .._core import matmul, tiny
from ..measures import (
    clip_tilt,
    kl_terms,
    log_ratio,
    mass_and_entropy,
    negligible,
    normalize,
    safe_divide,
    summation_margin,
)
from ._products import cross_product, tall_product

# Past this many entries of the posterior, scenarios go through in blocks of about _BLOCK entries.
_WHOLE = 2**21
_BLOCK = 2**19

# The mass and the entropy of each edge [K - 1, W, W], then of each hypothesis at the chain's end.
Statistics = tuple[tuple[Array, Array], tuple[Array, Array]]


def chain_statistics(
    weights: Float[Array, " S"],
    posterior: Float[Array, "S W"],
    kernels: Float[Array, "K W W"],
    log_tilts: Sequence[Float[Array, "S W"]],
) -> Statistics:
    scenarios, size = posterior.shape
    if scenarios * size <= _WHOLE:
        return _statistics(weights, posterior, kernels, log_tilts)
    blocks = -(-scenarios // max(_BLOCK // size, 4 * size))

    def split(array: Array, mode: str) -> Array:
        # Every blocks-th scenario forms a block, so that each block spans all of a mesh's devices.
        padding = [(0, -scenarios % blocks)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding, mode).reshape(-1, blocks, *array.shape[1:]).swapaxes(0, 1)

    @jax.checkpoint
    def absorb(seen: tuple, block: tuple) -> tuple[tuple, None]:
        share = block[0].sum()
        found = _statistics(safe_divide(block[0], share), block[1], kernels, block[2])
        pairs = zip(seen[1], found, strict=True)
        return (seen[0] + share, tuple(_merge(seen[0], a, share, b) for a, b in pairs)), None

    edges, ends = jnp.zeros_like(kernels), jnp.zeros_like(posterior[0])
    start = (jnp.zeros_like(weights[0]), ((edges, edges), (ends, ends)))
    tilts = [split(tilt, "constant") for tilt in log_tilts]
    rows = (split(weights, "constant"), split(posterior + tiny(posterior), "edge"), tilts)
    return jax.lax.scan(absorb, start, rows)[0][1]


def _merge(weight: Array, first: tuple, other_weight: Array, second: tuple) -> tuple:
    """The statistics of two groups of scenarios: the entropy within them, plus that between."""
    total = weight + other_weight
    parts = [(safe_divide(weight, total), *first), (safe_divide(other_weight, total), *second)]
    mass = sum(share * mean for share, mean, _ in parts) + tiny(total)
    entropy = sum(share * (within + kl_terms(mean, mass)) for share, mean, within in parts)
    return mass, entropy * (1 + summation_margin(total[None]))


def _statistics(
    weights: Array, posterior: Array, kernels: Array, log_tilts: Sequence[Array]
) -> Statistics:
    source, masses, entropies = normalize(posterior), [], []
    for kernel, log_tilt in zip(kernels, log_tilts, strict=True):
        source, mass, entropy = _level(weights, source, kernel, clip_tilt(log_tilt))
        masses.append(mass)
        entropies.append(entropy)
    edges = (jnp.stack(masses), jnp.stack(entropies)) if masses else (kernels, kernels)
    return edges, mass_and_entropy(weights, source)


def _level(weights: Array, source: Array, kernel: Array, log_tilt: Array) -> tuple[Array, ...]:
    """The law that the level ends at, and its edges' masses and entropies."""
    tilt = jnp.exp(log_tilt)
    scaling = safe_divide(source, tall_product(tilt, kernel.T))
    # Dividing each column by its mean centres the logs, so that less cancels in the entropy.
    centre = jax.lax.stop_gradient(matmul(weights, scaling)) + negligible(source)
    weighted, weighted_logs = _weighted(weights[:, None], scaling, centre)
    # One wide product in place of two leaves the gradient one tall array fewer to hold.
    moment, logs = jnp.hsplit(cross_product(weighted, jnp.hstack([tilt, tilt * log_tilt])), 2)
    logs += cross_product(weighted_logs, tilt)
    mixed = moment * log_ratio(moment, jnp.ones_like(centre))
    # By Jensen's inequality the negative terms of `logs` total at most `negative`.
    ratios = (1 + matmul(weights, jax.lax.stop_gradient(tilt))) / (moment + negligible(source))
    negative = 2 * moment * jax.lax.stop_gradient(jnp.log1p(ratios))
    size = logs + 2 * negative + jnp.abs(mixed) + moment
    entropy = jnp.maximum(logs - mixed, 0) + summation_margin(weights) * size
    factor = kernel * centre[:, None]
    return tall_product(scaling, kernel) * tilt, factor * moment, factor * entropy


@jax.custom_jvp
def _weighted(weights: Array, values: Array, centre: Array) -> tuple[Array, Array]:
    """p x and p x log x, for x = values / centre. The centre is a constant."""
    weighted = weights * (values * (1 / centre))
    return weighted, weighted * log_ratio(values, centre)


@partial(_weighted.defjvp, symbolic_zeros=True)
def _weighted_jvp(primals: tuple, tangents: tuple) -> tuple[tuple, tuple]:
    (weights, values, centre), logs = primals, log_ratio(*primals[1:])
    weighted = weights * (values * (1 / centre))
    first = second = jnp.zeros_like(weighted)
    if not isinstance(tangents[0], SymbolicZero):
        first = tangents[0] * (values * (1 / centre))
    if not isinstance(tangents[1], SymbolicZero):
        second = weights * (1 / centre) * tangents[1]
    return (weighted, weighted * logs), (first + second, (first + second) * logs + second)
