"""Reading a user's random key, and independent streams from it, one for each purpose."""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray

from ._inputs import is_traced

GENERATOR = "threefry2x32"


def read_key(key: Any) -> PRNGKeyArray:
    """One typed key, from a typed or a raw key, or from a seed. None is the seed 0."""
    key = 0 if key is None else key
    typed = isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    try:
        if type(key) is int:
            return _from_seed(key)
        if typed and key.shape == ():
            return key
        if not typed and np.ndim(key) == 0 and jnp.issubdtype(jnp.result_type(key), jnp.integer):
            return jax.random.key(key) if is_traced(key) else _from_seed(int(key))
        if not typed and np.ndim(key) == 1:
            return jax.random.wrap_key_data(key)
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"key must be one JAX random key or a seed, but is {key!r:.60}")


def _from_seed(seed: int) -> PRNGKeyArray:
    """Without x64, JAX would keep only a seed's low 32 bits. One of over 64 is hashed."""
    if -(2**31) <= seed < 2**32:
        return jax.random.key(seed)
    if -(2**63) <= seed < 2**64:
        return as_key(np.array(divmod(seed % 2**64, 2**32), np.uint32))
    return as_key(np.random.SeedSequence([seed < 0, abs(seed)]).generate_state(2))


def seed_for(key: Any, purpose: str) -> np.ndarray:
    """Two words of seed. They stay on the host, where every process of a mesh has the same ones.

    Hashing also keeps them apart from whatever the user drew with the same key, as they must be
    when a posterior was trained with the key that then certifies it.
    """
    if is_traced(key):
        raise ValueError("key must be concrete: this function cannot run under jit or vmap")
    if not (isinstance(key, np.ndarray) and key.dtype == np.uint32 and key.ndim == 1):
        with jax.ensure_compile_time_eval():
            key = np.asarray(jax.random.key_data(read_key(key)))
    return np.random.SeedSequence([zlib.crc32(purpose.encode()), *key.tolist()]).generate_state(2)


def as_key(seed: Any) -> PRNGKeyArray:
    return jax.random.wrap_key_data(jnp.asarray(seed), impl=GENERATOR)


def key_like(seed: Any = 0) -> PRNGKeyArray:
    """A key of the kind that users' functions are given, whatever JAX's default is."""
    return jax.random.key(seed, impl=GENERATOR)


def generator_for(key: Any, purpose: str) -> np.random.Generator:
    return np.random.default_rng(seed_for(key, purpose))
