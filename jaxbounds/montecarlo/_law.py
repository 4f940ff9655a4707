"""The law of one example, as stored rows or a sampler, and samples from it.

Samples are made from pairs of random words. Each call to one of JAX's samplers holds up to three
hashes, and a hash takes a few tenths of a second to compile, so a run takes all its words from few.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt32

from .._core import as_key, read_rows, storable
from .._core.tracing import threefry2x32_p, trace
from ._running import Opaque
from ._sources import check_sampler

Words = UInt32[Array, "... 2"]
# Among 2 n draws and so many more, from over 4 n values, fewer than n are distinct with a chance
# under exp(-128), by Hoeffding's inequality.
_SPARE = 128
# A shorter shuffle takes too little time to repay a larger program.
_FEW = 256

# A label that NumPy draws can agree in two traces by chance, so a sampler is checked this often.
_CHECKS = 8
_SAMPLER = "the sampler in data"


@storable("TrainingLaw")
class Law(eqx.Module):
    """Exactly one of the two fields is None."""

    rows: Any
    sampler: Opaque | None = eqx.field(static=True, default=None)

    @staticmethod
    def of(data: Any) -> "Law":
        """The law of a user's rows or sampler, in the dtypes that JAX's flags allow now."""
        if not callable(data):
            return Law(read_rows(data=data, traced=True).data)
        if not jax.tree.leaves(trace(data, jax.random.key(0), name=_SAMPLER).output):
            raise ValueError(f"{_SAMPLER} must return one example, but returns no array")
        for _ in range(_CHECKS):
            check_sampler(data, name=_SAMPLER)
        return Law(None, Opaque(data))

    def __len__(self) -> int:
        return len(jax.tree.leaves(self.rows)[0])

    def draw(self, bits: Words) -> Any:
        """An independent example for each pair of random words."""
        if self.sampler is None:
            return take(self.rows, below(bits, len(self)))
        sampler = self.sampler.value
        return jax.vmap(lambda seed: jax.tree.map(jnp.asarray, sampler(as_key(seed))))(bits)

    def words_for(self, n: int, replace: bool) -> int:
        """How many pairs of random words `sample` needs."""
        return n if replace else split_words(n, len(self))

    def sample(self, bits: Words, n: int, replace: bool) -> tuple[Any, Array | None, "Fresh"]:
        """n examples, their places if they are distinct rows, and the law of one more.

        Only stored rows can go without replacement.
        """
        if replace:
            fresh = Fresh(self, None if self.sampler else len(self), lambda k: k)
            return self.draw(bits), None, fresh
        chosen, other = split(bits, n, len(self))
        return take(self.rows, chosen), chosen, Fresh(self, len(self) - n, other)

    def example(self) -> Any:
        """The shapes and dtypes of one example."""
        rows = self.rows
        if rows is None:
            bits = np.zeros((1, 2), np.uint32)
            rows = trace(self.draw, bits, name=_SAMPLER).output
        return example_of(rows)


class Fresh(NamedTuple):
    """The law of an example that is exchangeable with those of a sample."""

    law: Law
    # How many rows it is uniform on, or None for a sampler; and the place of the k-th of them.
    size: int | None
    place: Callable[[Array], Array]

    def draw(self, bits: Words) -> Any:
        if self.size is None:
            return self.law.draw(bits)
        return take(self.law.rows, self.place(below(bits, self.size)))

    def survey(self, bits: Words) -> Any:
        """Examples whose mean is unbiased: all its rows if they are no more than the words."""
        if (self.size or math.inf) > len(bits):
            return self.draw(bits)
        return take(self.law.rows, self.place(jnp.arange(self.size, dtype=jnp.int32)))


def example_of(rows: Any) -> Any:
    """The shapes and dtypes of one row."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), rows)


def take(rows: Any, places: Any) -> Any:
    return jax.tree.map(lambda x: jnp.take(jnp.asarray(x), places, axis=0, mode="clip"), rows)


def with_example(rows: Any, chosen: Array, example: Any) -> Any:
    """The rows, with `example` in place of those where `chosen` is true."""
    return jax.tree.map(
        lambda old, new: jnp.where(chosen.reshape(-1, *[1] * new.ndim), new, old), rows, example
    )


def words(seed: Words, row: Array | int, columns: Array) -> Words:
    """Two random words for each column, independent for different rows, columns and seeds."""
    parts = [jnp.asarray(x).astype(jnp.uint32) for x in (seed[0], seed[1], row, columns)]
    # Under vmap, the primitive needs all its arguments to be batched alike.
    zeros = 0 * (parts[0] ^ parts[2] ^ parts[3])
    return jnp.stack(threefry2x32_p.bind(*(x + zeros for x in parts)), -1)


def below(bits: Words, count: int) -> Array:
    """Uniform integers from 0 to count - 1: the 64 bits' remainder."""
    size = np.uint32(count)
    high, low = bits[..., 0] % size, bits[..., 1] % size
    # The high word moves up in shifts that cannot overflow.
    shift, left = 32 - count.bit_length(), 32
    while left:
        high, left = (high << min(shift, left)) % size, left - min(shift, left)
    return ((high + low) % size).astype(jnp.int32)


def shuffle(bits: Words) -> Array:
    """A uniform permutation: the order of the pairs of words, as numbers of 64 bits."""
    count, places = len(bits), jnp.arange(len(bits), dtype=jnp.int32)
    if not _FEW <= count <= 2**16:
        return jax.lax.sort((bits[:, 0], bits[:, 1], places), num_keys=2, is_stable=False)[2]
    # One array sorts four times as fast as three. So each place goes into the low bits of its first
    # word, and neighbours that tie in the rest are then exchanged until all are in order.
    low = np.uint32(2 ** (count - 1).bit_length() - 1)
    packed = jax.lax.sort(bits[:, 0] & ~low | places.astype(jnp.uint32), is_stable=False)

    def descents(order: Array) -> Array:
        first, second = bits[order].T
        return (first[:-1] > first[1:]) | ((first[:-1] == first[1:]) & (second[:-1] > second[1:]))

    def exchange(state: tuple[Array, Array]) -> tuple[Array, Array]:
        order, wrong = state
        # Only the first of several descents in a row is taken, so no place moves twice.
        ahead = jnp.pad(wrong & ~jnp.pad(wrong[:-1], (1, 0)), (0, 1)).astype(jnp.int32)
        order = order[places + ahead - jnp.roll(ahead, 1)]
        return order, descents(order)

    order = (packed & low).astype(jnp.int32)
    return jax.lax.while_loop(lambda state: state[1].any(), exchange, (order, descents(order)))[0]


def split_words(n: int, count: int) -> int:
    """How many pairs of words `split` needs. Its time follows n, however many rows there are."""
    return count if count <= 4 * n + _SPARE else 2 * n + _SPARE


def split(bits: Words, n: int, count: int) -> tuple[Array, Callable[[Array], Array]]:
    """n distinct uniform integers under `count`, and a function from k to the k-th of the rest."""
    if len(bits) == count:
        order = shuffle(bits)
        return order[:n], lambda k: order[n + k]
    # These are the first n distinct values among independent draws.
    turns = jnp.arange(len(bits), dtype=jnp.int32)
    values, turns = jax.lax.sort((below(bits, count), turns), num_keys=2, is_stable=False)
    repeated = jnp.diff(values, prepend=-1) == 0
    chosen = jax.lax.sort((jnp.where(repeated, len(bits), turns), values), num_keys=1)[1][:n]
    others_before = jnp.sort(chosen) - jnp.arange(n, dtype=jnp.int32)
    return chosen, lambda k: k + jnp.searchsorted(others_before, k, side="right")
