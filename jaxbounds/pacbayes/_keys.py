"""Independent streams of randomness from a user's key, one for each purpose."""

import math
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from .._core import is_traced


def seed_for(key: Any, purpose: str) -> np.ndarray:
    """Two words of seed. They stay on the host, where every process of a mesh has the same ones.

    Hashing also keeps them apart from whatever the user drew with the same key, as they must be
    when a posterior was trained with the key that then certifies it.
    """
    if is_traced(key):
        raise ValueError("key must be concrete: this function cannot run under jit or vmap")
    if isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key)
    words = np.asarray(key)
    if words.dtype != np.uint32 or words.ndim != 1:
        raise ValueError("key must be one JAX key, such as jax.random.key(0)")
    return np.random.SeedSequence([zlib.crc32(purpose.encode()), *words.tolist()]).generate_state(2)


def as_key(seed: Any) -> PRNGKeyArray:
    return jax.random.wrap_key_data(jnp.asarray(seed), impl="threefry2x32")


def generator_for(key: Any, purpose: str) -> np.random.Generator:
    return np.random.default_rng(seed_for(key, purpose))


def normals(seed: Any, rows: Any, draws: Any, count: int) -> Float[Array, "rows draws count"]:
    """Standard normals that depend on the seed, the row and the draw, but not on the batching.

    Threefry takes the row and the draw into its key, and gives two numbers for each value of its
    counter. It runs on flat arrays, behind barriers: XLA unrolls nested ones and compiles slowly.
    """
    pairs = jnp.arange((count + 1) // 2, dtype=jnp.uint32)
    words = jnp.broadcast_arrays(seed[0] + rows[:, None, None], seed[1] + draws[:, None], pairs)
    *key, counter = jax.lax.optimization_barrier([word.ravel() for word in words])
    hashed = jax.random.key_data(jax.vmap(jax.random.fold_in)(as_key(jnp.stack(key, -1)), counter))
    bits = jax.lax.optimization_barrier(jnp.stack([hashed[:, 0], hashed[:, 1]]))
    # The 2^24 odd multiples of 2^-24 in (-1, 1), all of which float32 holds exactly.
    uniform = ((bits.astype(jnp.int32) >> 7) | 1).astype(jnp.float32) * 2.0**-24
    halves = jax.lax.optimization_barrier(math.sqrt(2) * jax.lax.erf_inv(uniform))
    return jnp.concatenate(halves.reshape(2, *words[0].shape), axis=-1)[..., :count]
