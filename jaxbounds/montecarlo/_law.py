"""The law of one example, as stored rows or a sampler, and a sample from it.

Each call to one of JAX's samplers holds up to three hashes, and a hash takes a few tenths of a
second to compile. So a run takes all the words that it needs from very few.
"""

import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, UInt32

from .._core import (
    aligned,
    as_key,
    for_numpy,
    is_traced,
    labels_of,
    read,
    refuse_missing,
    refuse_rows,
    storable,
    tracing,
)
from .._core.tracing import threefry2x32_p, trace
from ._running import Opaque
from ._sources import check_sampler

Words = UInt32[Array, "... 2"]
# Among 2 n draws and so many more, from over 4 n values, fewer than n are distinct with a chance
# under exp(-128), by Hoeffding's inequality.
_SPARE = 128
# A shorter shuffle takes too little time to repay a larger program.
_FEW = 256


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


@storable("TrainingLaw")
class Law(eqx.Module):
    """Exactly one of the two fields is None."""

    rows: Any
    sampler: Opaque | None = eqx.field(static=True, default=None)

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

    def sample(self, bits: Words, n: int, replace: bool) -> tuple[Any, "Fresh"]:
        """n examples, and the law of one more. Only stored rows can go without replacement."""
        if replace:
            return self.draw(bits), Fresh(self, None if self.sampler else len(self), lambda k: k)
        chosen, other = split(bits, n, len(self))
        return take(self.rows, chosen), Fresh(self, len(self) - n, other)

    def example(self) -> Any:
        """The shapes and dtypes of one example."""
        rows = self.rows
        if rows is None:
            bits = np.zeros((1, 2), np.uint32)
            rows = tracing.trace(self.draw, bits, name="the sampler in data").output
        return jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), rows)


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


def take(rows: Any, places: Any) -> Any:
    return jax.tree.map(lambda x: jnp.take(jnp.asarray(x), places, axis=0, mode="clip"), rows)


def with_example(rows: Any, chosen: Array, example: Any) -> Any:
    """The rows, with `example` in place of those where `chosen` is true."""
    return jax.tree.map(
        lambda old, new: jnp.where(chosen.reshape(-1, *[1] * new.ndim), new, old), rows, example
    )


# Narrowing a column to float32 may move its values by this share of their spread.
_NARROWING = 0.01
# A label that NumPy draws can agree in two traces by chance, so a sampler is checked this often.
_CHECKS = 8


def read_law(data: Any) -> Law:
    """The law, in the dtypes that JAX's flags allow now."""
    if callable(data):
        _check_sampler(data)
        return Law(None, Opaque(data))
    found, structure = jax.tree.flatten_with_path(data, is_leaf=_is_numbers)
    if not found:
        raise ValueError("data must hold arrays with a row for each example, or be a sampler")
    if isinstance(data, list) and len(found) > 1 and len({np.shape(x) for _, x in found}) == 1:
        raise ValueError(
            "data is a list of arrays of one shape, which could be rows or columns: pass "
            "np.stack(data) for rows, or a tuple for columns"
        )
    columns = {f"data{jax.tree_util.keystr(path)}": leaf for path, leaf in found}
    for name, column in columns.items():
        refuse_rows(column, name)
        refuse_missing(column, name)
    leader = next((name for name, x in columns.items() if labels_of(x) is not None), "")
    labels = labels_of(columns.get(leader))
    lengths = {name: len(x) for name, x in columns.items() if getattr(x, "ndim", 0) > 0}
    _check_lengths(lengths)
    arrays = {k: _read_column(aligned(x, labels, k, leader), k) for k, x in columns.items()}
    _check_lengths({name: len(x) for name, x in arrays.items()})
    return Law(jax.tree.unflatten(structure, list(arrays.values())))


def _is_numbers(node: Any) -> bool:
    def plain(item: Any) -> bool:
        if isinstance(item, list):
            return all(map(plain, item))
        return isinstance(item, numbers.Number | np.generic | str)

    return isinstance(node, list) and plain(node)


def _check_lengths(lengths: dict[str, int]) -> None:
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise ValueError(f"the arrays in data must have the same length, but {listed} rows")


def _read_column(column: Any, name: str) -> Any:
    if is_traced(column):
        return column
    try:
        array = np.asarray(for_numpy(column))
    except ValueError:
        raise ValueError(f"the rows of {name} must all have the same length") from None
    if array.dtype.kind not in "biu" or array.size == 0:
        array = read(array.astype(np.float32) if array.dtype.itemsize == 2 else array, name)
        if not np.isfinite(array).all():
            raise ValueError(f"{name} must be finite, but holds NaN or inf")
    if array.ndim == 0:
        raise ValueError(f"{name} must have a row for each example, but is a single value")
    with np.errstate(over="ignore"):
        kept = np.array(array, jax.dtypes.canonicalize_dtype(array.dtype))
    if kept.dtype != array.dtype and _is_damaged(array, kept):
        raise ValueError(
            f"{name} does not fit in {kept.dtype}, which would merge or change its values: "
            "subtract its offset or change its unit, or build the problem with jax_enable_x64"
        )
    return kept


def _is_damaged(array: np.ndarray, kept: np.ndarray) -> bool:
    if array.dtype.kind != "f":
        return not np.array_equal(array, kept)
    spread, moved = np.ptp(array, axis=0), np.abs(array - kept).max(0)
    # A spread near float64's own rounding is that of a constant column.
    varies = spread > 1e-14 * np.abs(array[0])
    return bool(np.isinf(moved).any() or (varies & (moved > _NARROWING * spread)).any())


def _check_sampler(sampler: Any) -> None:
    shapes = trace(sampler, jax.random.key(0), name="the sampler in data").output
    if not jax.tree.leaves(shapes):
        raise ValueError("the sampler in data must return one example, but returns no array")
    for _ in range(_CHECKS):
        check_sampler(sampler, name="the sampler in data")
