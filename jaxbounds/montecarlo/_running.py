"""Running a user's functions in blocks: what they return, their faults, and finished runs."""

import copy
import math
import threading
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

import cachetools
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import (
    LAW_TOLERANCE,
    Values,
    check_interrupt,
    eps,
    is_traced,
    namespace,
    progress_bar,
    shared,
)

Range = tuple[float, float]

# For each way of being wrong, which members of a batch are. The first that applies is reported.
Faults = dict[str, Values]

NOT_FINITE = "holds NaN or inf"
_NEGATIVE = "holds a negative probability"
_NO_LAW = "does not sum to 1"
NO_COVARIANCE = "has a covariance that is not symmetric and positive semidefinite"
NO_ROOT = "has a covariance that is not positive definite"
OUTPUT_FAULTS = (NOT_FINITE, _NEGATIVE, _NO_LAW, NO_COVARIANCE, NO_ROOT)
# Entries of a correlation matrix may be this far off: an inverse in float32 is not symmetric.
ASYMMETRY = 1e-3
# The share of its range by which a computed loss may pass an end, as rounding does.
LOSS_SLACK = 1e-6

_Found = TypeVar("_Found")

_Value = TypeVar("_Value")
# The bytes in all, and what an entry's key and containers count as.
_MOST_BYTES, _LEAST_BYTES = 2**26, 2**16


class Opaque:
    """A value that pytrees do not look into, so that no transform or cast reaches its arrays."""

    def __init__(self, value: Any) -> None:
        self.value = value


def check_function(function: Any, name: str, call: str) -> None:
    if not callable(function) or isinstance(function, type):
        raise ValueError(f"{name} must be a function, {call}, but is {function!r:.60}")


def entries(tree: Any) -> int:
    return sum(math.prod(x.shape) for x in jax.tree.leaves(tree) if hasattr(x, "shape"))


def one_number(value: Any, name: str) -> Array:
    shapes = jax.tree.map(jnp.shape, value)
    if isinstance(value, tuple | list | dict | None) or jnp.size(value) != 1:
        raise ValueError(f"{name} must return one number for one example, but returns {shapes}")
    return jnp.reshape(value, ())


def zero_if_finite(tree: Any) -> Array:
    """0, or NaN if an entry is NaN or inf."""
    parts = [(0 * x).sum() for x in jax.tree.leaves(jax.lax.stop_gradient(tree))]
    return jnp.asarray(sum(parts), float)


def origin_of(loss_range: Range | None) -> float:
    return loss_range[0] if loss_range and math.isfinite(loss_range[0]) else 0.0


def excess(losses: Any, loss_range: Range | None) -> Array:
    """The losses less the range's origin, as floats, with no digit lost to a large origin."""
    losses, origin = jnp.asarray(losses), origin_of(loss_range)
    if loss_range and jnp.issubdtype(losses.dtype, jnp.floating):
        spacing = eps(losses) * 2.0 ** (math.frexp(origin)[1] - 1)
        if origin and 0 < loss_range[1] - origin < spacing:
            raise ValueError(
                f"the loss is {losses.dtype}, which cannot tell the ends of loss_range apart: "
                f"subtract {origin:.10g} from the loss and from its range"
            )
    if jnp.issubdtype(losses.dtype, jnp.signedinteger) and abs(origin) < 2**31:
        losses, origin = losses - np.int32(origin), origin - int(origin)
    losses = losses.astype(jnp.result_type(float))
    leading = float(np.asarray(origin, losses.dtype))
    if leading == origin:
        return losses - leading
    # The barrier stops the compiler from adding the two parts first.
    return jax.lax.optimization_barrier(losses - leading) - (origin - leading)


def law_faults(laws: Values) -> Faults:
    """Those of probabilities along the last axis."""
    return {
        NOT_FINITE: ~namespace(laws).isfinite(laws).all(-1),
        _NEGATIVE: (laws < 0).any(-1),
        _NO_LAW: abs(laws.sum(-1) - 1) > LAW_TOLERANCE,
    }


def correlations_of(covariances: Values) -> tuple[Values, Values]:
    """The correlations along the last two axes, and whether they are too far from symmetric.

    They have no unit, so a coordinate that is merely small does not look singular.
    """
    xp = namespace(covariances)
    variances = xp.diagonal(covariances, axis1=-2, axis2=-1)
    deviations = xp.sqrt(xp.where(variances > 0, variances, 1))
    correlations = covariances / deviations[..., :, None] / deviations[..., None, :]
    return correlations, abs(correlations - correlations.swapaxes(-1, -2)).max((-1, -2)) > ASYMMETRY


def refuse(faults: Faults, name: Callable[[int], str]) -> None:
    """Raise for the first member of a concrete batch that is wrong, calling it by its `name`."""
    if not faults or is_traced(faults):
        return
    wrong = np.argwhere(np.stack(list(faults.values()), 1))
    if len(wrong):
        member, fault = wrong[0]
        raise ValueError(f"{name(int(member))} {list(faults)[fault]}")


def in_blocks(
    run: Callable[[int, Callable[[], None]], tuple[_Found, Faults]],
    count: int,
    size: int,
    *,
    name: Callable[[int], str],
    label: str,
    parts: int = 1,
) -> Iterator[_Found]:
    """What `run(first, tick)` finds on each block of `size` among `count` numbered runs.

    `run` calls `tick` before each of its `parts` pieces of work. The first fault that it returns
    raises a ValueError, which starts with the `name` of that run's number.
    """
    firsts = range(0, count, size)
    with progress_bar(parts * len(firsts), label, None) as bar:

        def tick() -> None:
            check_interrupt()
            bar.update()

        for first in firsts:
            found, faults = run(first, tick)
            refuse(faults, lambda member, first=first: name(first + member))
            yield found


def even_part(count: int, most: int) -> int:
    """The size of the fewest equal blocks, of at most `most`, that hold `count`."""
    return -(-count // -(-count // most))


def _size(value: Any) -> int:
    return _LEAST_BYTES + sum(getattr(leaf, "nbytes", 0) for leaf in jax.tree.leaves(value))


KEPT: cachetools.LRUCache = cachetools.LRUCache(_MOST_BYTES, _size)
_LOCK = threading.Lock()


def remembered(
    key: Hashable, make: Callable[[], _Value], keep: Callable[[_Value], bool] = lambda _: True
) -> _Value:
    """A copy of `make()`, which is called once in a public call, and not again while it is kept."""

    def find() -> _Value:
        with _LOCK:
            if key in KEPT:
                return KEPT[key]
        value = make()
        if keep(value) and _size(value) <= _MOST_BYTES:
            with _LOCK:
                KEPT[key] = value
        return value

    return copy.deepcopy(shared((remembered, key), find))
