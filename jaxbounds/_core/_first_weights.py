"""Telling first weights that are drawn afresh from arrays that may hold an earlier training."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from .tracing import compiled, trace

_SEEDS = np.array([[0, 1], [2, 3]], np.uint32)
# An array that someone typed has at most so many entries, of so many significant digits.
_TYPED_ENTRIES, _TYPED_DIGITS = 8, 3


def is_constant(array: np.ndarray) -> bool:
    return array.size == 0 or bool(np.all(array == array.flat[0]))


def is_pattern(array: np.ndarray) -> bool:
    """Whether it is constant, a raw key, a run of indices, or a triangular or diagonal mask."""
    array = np.squeeze(array)
    if is_constant(array) or (array.dtype == np.uint32 and array.shape == (2,)):
        return True
    if array.dtype.itemsize >= 4 and np.all(np.diff(array.ravel().astype(np.float64)) == 1):
        return True
    if array.ndim != 2 or len(array) != array.shape[1] or len(array) < 3:
        return False
    lower = np.tri(len(array), dtype=bool)
    masks = (lower, lower.T, ~lower, ~lower.T, lower & lower.T)
    return any(np.array_equal(array, array.max() * mask) for mask in masks)


def closes_over_arrays(draw: Callable[[Any], Any]) -> bool:
    """Whether arrays that could hold a training reach `draw(seed)`, even if noise is added."""
    traced = trace(draw, _SEEDS[0])
    arrays = (np.asarray(x) for x in traced.live().constants if not _is_key(x))
    hidden = traced.uses("pure_callback", "io_callback")
    return hidden or not all(is_pattern(x) or _is_typed(x) for x in arrays)


def undrawn_array(draw: Callable[[Any], dict[str, Any]]) -> str | None:
    """The name of an array of `draw(seed)` that could hold a training: "" if unknown, or None."""
    first, second = map(compiled(draw, runs=2), _SEEDS)
    numbers = {name: np.asarray(x) for name, x in first.items() if not _is_key(x)}
    same = {name: x for name, x in numbers.items() if np.array_equal(x, second[name])}
    # With nothing random in it, a model may hold its training in arrays of one entry.
    doubted = [
        name
        for name, x in same.items()
        if not is_pattern(x) or (x.size == 1 and len(same) == len(numbers))
    ]

    def are_made(names: list[str]) -> bool:
        """Whether they are computed from a fixed key or from typed numbers, as a ramp is."""

        def part(seed: Any) -> list:
            return list(map(draw(seed).get, names))

        live = trace(part, _SEEDS[0]).live()
        typed = all(_is_typed(np.asarray(x)) for x in live.numbers if not _is_key(x))
        return (typed or live.is_random) and not closes_over_arrays(part)

    if doubted and not are_made(doubted):
        return next((name for name in doubted if not are_made([name])), "")
    return "" if closes_over_arrays(draw) else None


def _is_typed(array: np.ndarray) -> bool:
    if array.size > _TYPED_ENTRIES:
        return False
    if array.dtype.kind in "biu" and array.ndim == 0:
        return True
    short = [float(f"{x:.{_TYPED_DIGITS}g}") for x in array.astype(np.float64).flat]
    return np.array_equal(np.array(short).astype(array.dtype), array.ravel())


def _is_key(array: Any) -> bool:
    return isinstance(array, jax.Array) and jnp.issubdtype(array.dtype, jax.dtypes.prng_key)
