"""Where numbered draws come from: a user's sampler, or stored rows.

A sampler is checked to draw its data from its key. One data set that is drawn again and again shows
no information, and would get a bound near 0.
"""

import contextlib
import dataclasses
import enum
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import (
    as_key,
    compiled,
    is_key,
    is_traced,
    key_like,
    one_trace,
    outside_mesh,
    shared,
    storable,
    under_trace,
)
from .._core.tracing import Program, Trace, capture, trace

# It keeps the draws' keys apart from those that a caller splits off the same key.
_SALT = np.uint32(0x9E3779B9)

_HINT = "draw them with jax.random from the key, not with NumPy's generator"
# Independent samples repeat one multiset this often with a chance of at most 2^-63.
_SHUFFLES = 64
# How much an array looks like data: not at all, like a statistic, or with an axis of n samples.
_OTHER, _STATISTIC, _SAMPLES = range(3)


class Role(enum.IntEnum):
    """What a draw is for. Draws of different roles are independent, whatever their keys."""

    FIT = 0
    VALIDATE = 1
    REPORT = 2


@dataclasses.dataclass(frozen=True, init=False)
class _Origin:
    """What a trace came from. It has no fields, so that it does not keep compiled code apart."""

    def __init__(self, **parts: Any) -> None:
        vars(self).update(parts)


class TracedSampler(eqx.Module):
    """A function of a key, as it was traced. It returns a value and its `Losses`, or None for them.

    A learner in float32 stays in float32 when its bound is computed in float64. `check` raises if
    the function will not do, and is called for each new program that it traces to.
    """

    constants: list[Any]
    # The floating numbers that were written into the trace.
    literals: list[Any]
    program: Program = eqx.field(static=True, repr=False)
    has_losses: bool = eqx.field(static=True, repr=False)
    origin: _Origin = eqx.field(static=True, repr=False)

    def __init__(
        self,
        function: Callable[[Array], Any],
        has_losses: bool = False,
        check: Callable[[], None] = lambda: None,
        checked: Program | None = None,
    ) -> None:
        # A trace would keep the caller's mesh, and clash with that of a later search.
        with contextlib.nullcontext() if under_trace() else outside_mesh():
            self.program, self.constants, self.literals = capture(function, key_like())
            if self.program != checked:
                check()
        self.has_losses, wide = has_losses, jnp.result_type(float) == np.float64
        leaves = [*self.constants, *self.literals]
        self.origin = _Origin(function=function, check=check, wide=wide, leaves=leaves)

    def now(self) -> "TracedSampler":
        """The function traced again, once in a public call, so that a changed global is seen.

        Arrays that a transform or `tree_at` has put in place of the traced ones are kept.
        """
        origin, leaves = vars(self.origin), jax.tree.leaves(self)
        if is_traced(leaves) or not all(map(operator.is_, leaves, origin["leaves"])):
            return self

        def again() -> TracedSampler:
            with jax.enable_x64(origin["wide"]):
                return TracedSampler(
                    origin["function"], self.has_losses, origin["check"], self.program
                )

        return shared((TracedSampler, origin["function"], under_trace()), again)

    def count(self, role: Role, wanted: int) -> int:
        return wanted

    def take(self, role: Array, key: Array, numbers: Array) -> Any:
        run = partial(self.program, self.constants, self.literals)
        return jax.vmap(lambda number: run(_draw_key(role, key, number)))(numbers)

    def pick(self, key: Array, size: int) -> Array:
        return jnp.arange(size, dtype=jnp.int32)

    def describe(self, role: Role, key: Array, number: int) -> str:
        data = jax.random.key_data(_draw_key(int(role), key, number)).tolist()
        return f"draw {number}, from sample(jax.random.wrap_key_data(np.uint32({data}))),"


@storable("StoredPosteriors")
class Stored(eqx.Module):
    """Rows that were computed elsewhere.

    A row's role follows from its number alone, so no later search, with any key or with more rows
    appended, fits on a row that reports. Odd rows report; of the even ones, every fourth validates.
    """

    rows: Any

    def __len__(self) -> int:
        return len(jax.tree.leaves(self.rows)[0])

    def now(self) -> "Stored":
        return self

    def count(self, role: Role, wanted: int) -> int:
        even = (len(self) + 1) // 2
        return (even - even // 4, even // 4, len(self) // 2)[role]

    def take(self, role: Array, key: Array, numbers: Array) -> Any:
        rows = jnp.stack([self._row(each, numbers) for each in Role])[role]
        return jax.tree.map(lambda x: jnp.asarray(x)[rows], self.rows), None

    def pick(self, key: Array, size: int) -> Array:
        return jax.random.randint(key, (size,), 0, self.count(Role.FIT, 0), jnp.int32)

    def describe(self, role: Role, key: Array, number: int) -> str:
        return f"row {self._row(role, number)}"

    def _row(self, role: Role, number: Any) -> Any:
        number = number % self.count(role, 0)
        return (2 * (number + number // 3), 8 * number + 6, 2 * number + 1)[role]


def _draw_key(role: Any, key: Array, number: Any) -> Array:
    """A key that depends on a draw's number, not on its batch, of the one kind that a trace takes.

    Threefry's streams are independent for any two keys, so a role changes the key's bits. Hashing
    it in would take as long again to compile.
    """
    # Other generators' keys have one word, or four.
    words = jnp.resize(jax.random.key_data(key), (2,)) ^ (jnp.asarray(role, jnp.uint32) + _SALT)
    return jax.random.fold_in(as_key(words), number)


def check_sampler(
    sample: Callable[[Array], Any], n: int | None = None, name: str = "sample"
) -> None:
    """Raise ValueError unless the data that `sample(key)` returns are drawn from the key.

    A seed beside fixed data does not count, nor does a shuffle of them. `n` is the number of
    samples that one call returns, if it returns several. JAX's tracing errors pass through.
    """
    opaque = []

    def arrays(key: Array) -> list:
        leaves = [_as_array(leaf) for leaf in jax.tree.leaves(sample(key))]
        opaque.extend(x for x in leaves if not (eqx.is_array(x) or isinstance(x, str)))
        return list(filter(eqx.is_array, leaves))

    traced, again = (trace(arrays, key_like()).off_mesh() for _ in (0, 1))
    if traced.differs_from(again):
        raise ValueError(
            f"{name} ignores its key for some of its data, which differ between two calls with "
            f"one key: {_HINT}"
        )
    shapes: list[Any] = traced.output
    moves = [_follows_key(traced, place) for place in range(len(shapes))]
    # An object that is not a pytree may hold the data.
    if opaque and traced.reads_arguments:
        return
    if not any(moves):
        raise ValueError(f"{name} ignores its key: its data never change, so {_HINT}")
    ranks = [_rank(x, n, moving) for x, moving in zip(shapes, moves, strict=True)]
    drawn = [place for place, moving in enumerate(moves) if moving and ranks[place] > _OTHER]
    if max(ranks) > max((ranks[place] for place in drawn), default=_OTHER):
        raise ValueError(
            f"{name} ignores its key for the data of shape {shapes[np.argmax(ranks)].shape}: "
            f"{_HINT}. If that array is a constant, let the learner close over it"
        )
    sorts = traced.uses("sort", "top_k")
    if sorts and {ranks[place] for place in drawn} == {_SAMPLES} and _shuffles(traced, drawn, n):
        raise ValueError(
            f"{name} uses its key only to shuffle one data set: draw the n samples independently, "
            "with replacement"
        )


def _as_array(leaf: Any) -> Any:
    if isinstance(leaf, jax.Array) or not (hasattr(leaf, "__array__") or np.isscalar(leaf)):
        return leaf
    array = np.asarray(leaf)
    return array if array.dtype.kind in "biuf" else "not numbers"


def _rank(array: Any, n: int | None, moving: bool) -> int:
    if is_key(array) or array.dtype == np.uint32:
        return _OTHER
    if n != 1 and n in array.shape:
        return _SAMPLES
    return _STATISTIC if moving or array.size > 1 else _OTHER


def _follows_key(traced: Trace, place: int) -> bool:
    """vmap refuses to leave an output unbatched if it was computed from the batched key."""
    over_keys = jax.vmap(lambda key: traced(key)[place], out_axes=None)
    try:
        jax.eval_shape(over_keys, jax.ShapeDtypeStruct((2,), key_like().dtype))
    except (ValueError, NotImplementedError):
        return True
    return False


@one_trace()
def _shuffles(traced: Trace, places: list[int], n: int | None) -> bool:
    """Whether the outputs change from draw to draw, but only in the order of their samples."""
    run = compiled(lambda seed: traced(key_like(seed)), runs=_SHUFFLES)
    first, changed = None, False
    for seed in np.arange(_SHUFFLES, dtype=np.int32):
        if is_traced(outputs := run(seed)):
            return False
        found = [np.asarray(outputs[place]) for place in places]
        first = first or found
        for old, new in zip(first, found, strict=True):
            axes = [axis for axis, length in enumerate(new.shape) if length == n]
            if not all(np.array_equal(np.sort(old, a), np.sort(new, a)) for a in axes):
                return False
            changed |= not np.array_equal(old, new)
    return changed
