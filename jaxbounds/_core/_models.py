"""What a user's model holds: its mode, its running statistics, and any earlier training.

The library calls a model of Equinox, Flax NNX or Flax linen on one example at a time, as a pure
function. In training mode batch normalization would then normalize each example by itself, and
dropout would keep one mask for good. Either is another model than the user means.

First weights must be drawn afresh from the key. Any other array may have been trained on the rows.
"""

import contextlib
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ._precision import is_key
from .tracing import Trace, compiled, trace

# How Flax linen, NNX, Equinox and ports from PyTorch mark running statistics.
_STATISTIC_NAMES = {"batch_stats", "running_mean", "running_var"}
_STATISTIC_TYPES = ("flax.BatchStat", "equinox.State", "equinox.StateIndex")
_MOMENTS = {"mean", "var", "running_mean", "running_var"}

_EVALUATE = (
    "put it in evaluation mode, with model.eval() in NNX, eqx.nn.inference_mode(model) in Equinox, "
    "or use_running_average=True and deterministic=True in linen"
)
_BATCH_NORM = (
    "{name} runs batch normalization in training mode, but it is called on one example at a time, "
    f"so it would normalize each example by itself: use LayerNorm or GroupNorm, or {_EVALUATE}"
)
_DROPOUT = "{name} runs dropout in training mode, and has no fresh key for it: {hint}"
# What the frameworks themselves raise: the error's class, a part of its text, and the cause.
_ERRORS = (
    ("ModifyScopeVariableError", "batch_stats", _BATCH_NORM),
    ("NameError", "unbound axis name", _BATCH_NORM),
    ("TraceContextError", "BatchStat", _BATCH_NORM),
    ("TraceContextError", "Rng", _DROPOUT),
    ("InvalidRngError", "needs PRNG", _DROPOUT),
    ("RuntimeError", "Dropout requires a key", _DROPOUT),
    ("ValueError", "`deterministic` is False", _DROPOUT),
)

_SEEDS = np.array([[0, 1], [2, 3]], np.uint32)
# An array that someone typed has at most so many entries, of so many significant digits.
_TYPED_ENTRIES, _TYPED_DIGITS = 8, 3


def check_mode(
    apply: Callable[[Any, Any], Any],
    model: Any,
    example: Any,
    name: str = "the model",
    *,
    fresh_keys: bool = False,
    on_batches: bool = False,
    hint: str = _EVALUATE,
) -> None:
    """Raise ValueError if `apply(model, example)` runs the model in training mode.

    It is only traced, so arrays may be given as their shapes. With `fresh_keys` the caller gives
    each call new random keys, and dropout is allowed. Otherwise `hint` says what to do about it.
    `on_batches` says that `example` is a whole batch, which may be normalized by its own moments.
    """
    leaves, structure = jax.tree.flatten(model)
    arrays = {
        i: x for i, x in enumerate(leaves) if eqx.is_array(x) or isinstance(x, jax.ShapeDtypeStruct)
    }

    def flat(arrays: dict[int, Any], example: Any) -> Any:
        filled = structure.unflatten(arrays.get(i, x) for i, x in enumerate(leaves))
        return eqx.filter(apply(filled, example), eqx.is_array)

    with naming_the_mode(name, hint):
        traced = trace(flat, arrays, example)
    check_traced_mode(traced, model, list(arrays), name, fresh_keys, on_batches, hint)


def check_traced_mode(
    traced: Trace,
    model: Any,
    arrays: Sequence[int],
    name: str = "the model",
    fresh_keys: bool = False,
    on_batches: bool = False,
    hint: str = _EVALUATE,
) -> None:
    """`check_mode` for a trace whose first arguments are the leaves at the positions `arrays`."""
    norms = jax.tree.leaves(model, is_leaf=lambda x: isinstance(x, eqx.nn.BatchNorm))
    if any(isinstance(x, eqx.nn.BatchNorm) and not x.inference for x in norms):
        raise ValueError(_BATCH_NORM.format(name=name))
    leaves, live = jax.tree.leaves(model), traced.live()
    read = {i for i, flag in zip(arrays, live.arguments, strict=False) if flag}
    floats = {i for i in arrays if jnp.issubdtype(leaves[i].dtype, jnp.floating)}
    statistics = statistics_positions(model) & floats
    # Flax's own layer is seen to take a mean, wherever its statistics are kept.
    if (statistics or not on_batches) and live.sums_within("BatchNorm.__call__"):
        raise ValueError(_BATCH_NORM.format(name=name))
    # Any other shows its training mode by leaving its statistics unread.
    statistics -= _of_known_layers(model, read)
    paths = _paths(model)
    moments = {i for i in statistics if _MOMENTS & set(paths[i])}
    if moments - read or (statistics and not statistics & read):
        raise ValueError(_BATCH_NORM.format(name=name))
    drops = live.calls("_bernoulli") or _positions_in(model, "flax.RngCount") & read
    if drops and not fresh_keys:
        raise ValueError(_DROPOUT.format(name=name, hint=hint))


def _of_known_layers(model: Any, read: set[int]) -> set[int]:
    """The positions of statistics that may be unread: their layer is unused, or shows its mode."""
    known = _positions_in(model, "flax.BatchNorm")
    if _positions_in(model, "equinox.BatchNorm"):
        known |= _positions_in(model, "equinox.State", "equinox.StateIndex")
    # Linen keeps a layer's weights and its statistics at one path, in two collections.
    paths, used = _paths(model), {}
    for i, path in enumerate(paths):
        if path[:1] == ("params",):
            used[path[1:-1]] = used.get(path[1:-1], False) or i in read
    return known | {i for i, path in enumerate(paths) if not used.get(path[1:-1], True)}


@contextlib.contextmanager
def naming_the_mode(name: str = "the model", hint: str = _EVALUATE) -> Iterator[None]:
    """Turns a framework's error about a model in training mode into one that says so."""
    try:
        yield
    except Exception as error:
        for kind, text, cause in _ERRORS:
            if type(error).__name__ == kind and text in str(error):
                raise ValueError(cause.format(name=name, hint=hint)) from error
        raise


def in_evaluation_mode(model: Any) -> Any:
    """A copy of a pytree, with each Equinox or NNX module in it switched to evaluation mode."""

    def switch(node: Any) -> Any:
        if isinstance(node, eqx.Module):
            return eqx.nn.inference_mode(node)
        if _is_a(node, "flax.Module"):
            node = jax.tree.map(lambda x: x, node)
            node.eval()
        return node

    return jax.tree.map(switch, model, is_leaf=lambda x: _is_a(x, "equinox.Module", "flax.Module"))


def with_keys(model: Any, key: jax.Array) -> Any:
    """A copy of a pytree, in which each of NNX's random streams starts from a key of its own."""
    leaves, structure = jax.tree.flatten(model)
    for i in _positions_in(model, "flax.RngKey"):
        leaves[i] = jax.random.split(jax.random.fold_in(key, i), leaves[i].shape)
    return structure.unflatten(leaves)


def stream_positions(model: Any) -> set[int]:
    """The positions among a pytree's leaves of the keys and counters of NNX's random streams."""
    return _positions_in(model, "flax.RngKey", "flax.RngCount")


def statistics_positions(model: Any) -> set[int]:
    """The positions of running statistics among a pytree's leaves. They are not weights."""
    named = {i for i, path in enumerate(_paths(model)) if _STATISTIC_NAMES & set(path)}
    return named | _positions_in(model, *_STATISTIC_TYPES)


def check_untied(model: Any, name: str = "the model") -> None:
    """Raise if an NNX parameter occurs twice. As a pytree it would be two separate parameters."""
    nodes = jax.tree.leaves(model, is_leaf=lambda x: _is_a(x, "flax.Param"))
    parameters = [id(x) for x in nodes if _is_a(x, "flax.Param")]
    if len(set(parameters)) < len(parameters):
        raise ValueError(
            f"{name} holds one NNX parameter under two names, and they would be trained apart: "
            "keep it in one attribute, and read that in both places"
        )


def is_torch_module(model: Any) -> bool:
    return _is_a(model, "torch.Module")


def _is_a(node: Any, *kinds: str) -> bool:
    """`isinstance`, for classes such as "flax.Module" whose package need not be installed."""
    names = (f"{x.__module__.partition('.')[0]}.{x.__name__}" for x in type(node).__mro__)
    return any(name in kinds for name in names)


def _positions_in(tree: Any, *kinds: str) -> set[int]:
    """The positions of the leaves that are inside a node of one of these classes."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda x: _is_a(x, *kinds))
    marks = [_is_a(node, *kinds) for node in nodes for _ in jax.tree.leaves(node)]
    return {i for i, mark in enumerate(marks) if mark}


def _paths(tree: Any) -> list[tuple[str, ...]]:
    pairs = jax.tree.leaves_with_path(tree)
    return [tuple(jax.tree_util.keystr(x, simple=True, separator="/").split("/")) for x, _ in pairs]


def undrawn_array(draw: Callable[[Any], dict[str, Any]]) -> str | None:
    """The name of an array of `draw(seed)` that could hold a training: "" if unknown, or None."""
    doubted = repeated_arrays(*map(compiled(draw), _SEEDS))

    def are_made(names: list[str]) -> bool:
        """Whether they are computed from a fixed key or from typed numbers, as a ramp is."""

        def part(seed: Any) -> list:
            return list(map(draw(seed).get, names))

        live = trace(part, _SEEDS[0]).live()
        typed = all(_is_typed(np.asarray(x)) for x in live.numbers if not is_key(x))
        return (typed or live.is_random) and not closes_over_arrays(part)

    if doubted and not are_made(doubted):
        return next((name for name in doubted if not are_made([name])), "")
    return "" if closes_over_arrays(draw) else None


def repeated_arrays(first: dict, second: dict, centre: Collection = ()) -> list:
    """The names of the arrays that are the same in two draws of `init`, and could hold a training.

    Those that `centre` names are to be the mean of a prior. They alone must be constant, and if
    nothing is random, 0.
    """
    numbers = {name: np.asarray(x) for name, x in first.items() if not is_key(x)}
    same = {name: x for name, x in numbers.items() if np.array_equal(x, second[name])}
    # With nothing random in it, a model may hold its training in arrays of one entry.
    nothing_random = len(same) == len(numbers)

    def is_plain(name: Any, array: np.ndarray) -> bool:
        if name in centre:
            return not array.any() if nothing_random else is_constant(array)
        return _is_pattern(array) and not (nothing_random and array.size == 1 and not centre)

    return [name for name, array in same.items() if not is_plain(name, array)]


def closes_over_arrays(draw: Callable[[Any], Any]) -> bool:
    """Whether arrays that could hold a training reach `draw(seed)`, even if noise is added."""
    traced = trace(draw, _SEEDS[0])
    arrays = (np.asarray(x) for x in traced.live().constants if not is_key(x))
    hidden = traced.uses("pure_callback", "io_callback")
    return hidden or not all(_is_pattern(x) or _is_typed(x) for x in arrays)


def is_constant(array: np.ndarray) -> bool:
    return array.size == 0 or bool(np.all(array == array.flat[0]))


def _is_pattern(array: np.ndarray) -> bool:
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


def _is_typed(array: np.ndarray) -> bool:
    if array.size > _TYPED_ENTRIES:
        return False
    if array.dtype.kind in "biu" and array.ndim == 0:
        return True
    short = [float(f"{x:.{_TYPED_DIGITS}g}") for x in array.astype(np.float64).flat]
    return np.array_equal(np.array(short).astype(array.dtype), array.ravel())
