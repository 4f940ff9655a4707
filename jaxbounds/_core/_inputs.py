"""Reading and checking what users pass.

Concrete input that is wrong raises ValueError. Traced input cannot raise, so every check also
returns a flag, and `or_inf` turns a false flag into +inf, which is a true bound on anything.
"""

import numbers
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ._numbers import (
    EXACT_INTEGERS,
    as_floats,
    for_numpy,
    keeps_gaps,
    may_be_rounded,
    refuse_missing,
)
from ._precision import working_dtype

# A NumPy array where the input was concrete, a tracer where it was not.
Values = Any
# True where the input was concrete (it would have raised otherwise), else a traced boolean.
Flag = Any

# How far a law may be from summing to 1: wide enough for float32, too narrow for a typing error.
LAW_TOLERANCE = 2e-5


def is_traced(*trees: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def under_trace(*trees: Any) -> bool:
    """Whether a tree is traced, or a caller's jit is tracing this code. It compiles nothing."""
    return is_traced(*trees) or is_traced(jax.device_put(np.int32(0)))


def namespace(*trees: Any) -> Any:
    """NumPy for concrete arrays, which keeps them concrete in a caller's jit, else jax.numpy."""
    return jnp if is_traced(*trees) else np


def read(value: Any, name: str, ndim: int | None = None) -> Values:
    """`value` as a floating array: NumPy if concrete, with integers and lists as float64.

    Dates and durations are read in seconds.
    """
    xp = namespace(value)
    refuse_missing(value, name)
    try:
        array = xp.asarray(for_numpy(value))
        if value is None or array.dtype.kind == "c":
            raise TypeError(f"got {value!r:.60}")
        if array.dtype not in (np.float32, np.float64):
            array = as_floats(array) if xp is np else array.astype(float)
    except (OverflowError, TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of real numbers: {error}") from None
    if ndim is not None and array.ndim != ndim:
        wanted = "be a single number" if ndim == 0 else f"have {ndim} dimension(s)"
        raise ValueError(f"{name} must {wanted}, but its shape is {array.shape}")
    if array.size == 0:
        raise ValueError(f"{name} is empty: its shape is {array.shape}")
    return array


def read64(value: Any, name: str, ndim: int | None = None) -> Values:
    """As `read`, but a concrete value becomes a float64 copy, which is what a problem keeps."""
    array = read(value, name, ndim)
    if is_traced(array):
        return array
    array = np.array(array, dtype=np.float64)
    large = array.size > 1 and EXACT_INTEGERS <= max(array.max(), -array.min()) < np.inf
    if large and may_be_rounded(value, array):
        message = f"{name} holds integers whose differences float64 loses: subtract their offset"
        require(keeps_gaps(value, array), message)
    return array


def to_jax(*values: Any) -> tuple[Array, ...]:
    """The values in their common floating dtype. Scalars follow the arrays beside them."""
    typed = [v for v in values if isinstance(v, jax.Array) or np.ndim(v) > 0] or values
    dtype = working_dtype(typed)
    return tuple(jnp.asarray(v, dtype=dtype) for v in values)


def require(condition: Any, message: str) -> Flag:
    """Raise unless `condition` holds everywhere; under a trace, return whether it does."""
    if is_traced(condition):
        return jnp.all(condition)
    if not np.all(condition):
        raise ValueError(message)
    return True


def check_shape(array: Values, shape: tuple[int, ...], name: str, meaning: str) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape} ({meaning}), but has {array.shape}")


def check_finite(array: Values, name: str) -> Flag:
    return require(namespace(array).isfinite(array), f"{name} must be finite, but holds NaN or inf")


def check_nonnegative(array: Values, name: str) -> Flag:
    return check_finite(array, name) & require(array >= 0, f"{name} must not be negative")


def check_positive(array: Values, name: str) -> Flag:
    return check_finite(array, name) & require(array > 0, f"{name} must be positive")


def check_delta(delta: Values, name: str = "delta") -> Flag:
    return require((delta > 0) & (delta < 1), f"{name} must lie strictly between 0 and 1")


def read_delta(delta: Any, name: str = "delta") -> float:
    """A probability of failure that is fixed beforehand, and so cannot be traced."""
    if is_traced(delta):
        raise ValueError(f"{name} must be concrete: make it a static argument of jit")
    check_delta(level := read64(delta, name, 0), name)
    return float(level)


def read_ends(pair: Any, name: str = "loss_range") -> Values:
    """A range's two ends as an array, which may be traced. An end of None is infinite."""
    ends = list(pair) if isinstance(pair, tuple | list) or np.ndim(pair) == 1 else []
    if len(ends) != 2:
        raise ValueError(f"{name} must be a pair (low, high), but is {pair!r:.60}")
    filled = [far if end is None else end for end, far in zip(ends, (-np.inf, np.inf), strict=True)]
    return read64(filled, name, 1)


def check_ends(ends: Values, name: str = "loss_range", *, bounded: bool = True) -> Flag:
    """Whether a range is in order, and of finite length if it must be `bounded`."""
    low, high = ends
    shown = "" if is_traced(ends) else f", but is ({low:g}, {high:g})"
    ordered = (low <= high) & (low < np.inf) & (high > -np.inf)
    valid = require(ordered, f"{name} must be (low, high), with low <= high{shown}")
    with np.errstate(over="ignore"):
        return valid & require(not bounded or high - low < np.inf, f"{name} must be finite{shown}")


def read_range(
    pair: Any, name: str = "loss_range", *, bounded: bool = True, strict: bool = False
) -> tuple[float, float]:
    """A range that is fixed beforehand, and so cannot be traced. A `strict` one is no point."""
    if is_traced(pair):
        raise ValueError(f"{name} must be concrete: make it a static argument of jit")
    check_ends(ends := read_ends(pair, name), name, bounded=bounded)
    require(not strict or ends[0] < ends[1], f"in {name}, low must be less than high")
    return float(ends[0]), float(ends[1])


def check_law(law: Values, name: str) -> Flag:
    """Whether `law` is a probability vector along its last axis, within rounding."""
    valid = check_nonnegative(law, name)
    if is_traced(law):
        return valid & jnp.all(jnp.abs(law.sum(-1) - 1) <= LAW_TOLERANCE)
    totals = np.ravel(np.sum(law, axis=-1, dtype=np.float64))
    worst = int(np.argmax(np.abs(totals - 1)))
    where = f"row {worst} of {name}" if law.ndim > 1 else name
    message = f"{where} must sum to 1, but sums to {totals[worst]:.8g}: divide it by its sum"
    return require(abs(totals[worst] - 1) <= LAW_TOLERANCE, message)


def check_distances(distances: Values, name: str) -> Flag:
    """Whether a matrix is square, nonnegative, symmetric within rounding, and 0 on its diagonal."""
    if distances.ndim != 2 or distances.shape[0] != distances.shape[1]:
        raise ValueError(f"{name} must be a square matrix, but its shape is {distances.shape}")
    xp = namespace(distances)
    valid = check_nonnegative(distances, name)
    slack = 1e-6 * distances.max()
    valid &= require(xp.abs(distances - distances.T) <= slack, f"{name} must be symmetric")
    # Distances from a Gram matrix keep the root of a rounding error on their diagonal.
    return valid & require(xp.diagonal(distances) <= 1e3 * slack, f"{name} must have a 0 diagonal")


def read_count(value: Any, name: str, minimum: int = 1) -> int:
    """A whole number that fixes a shape or a loop, and so cannot be traced."""
    if is_traced(value):
        raise ValueError(f"{name} must be a concrete integer: make it a static argument of jit")
    number = np.asarray(value).item() if np.ndim(value) == 0 else None
    real: Any = number
    if isinstance(number, bool) or not isinstance(number, numbers.Real) or real % 1 != 0:
        raise ValueError(f"{name} must be an integer, but is {value!r}")
    if real < minimum:
        raise ValueError(f"{name} must be at least {minimum}, but is {value}")
    return int(real)


def read_flag(value: Any, name: str) -> bool:
    require(
        isinstance(value, bool | np.bool_), f"{name} must be True or False, but is {value!r:.60}"
    )
    return bool(value)


def or_inf(valid: Flag, value: Array) -> Array:
    """`value`, or +inf where the input was bad or the value is NaN."""
    return jnp.where(valid & ~jnp.isnan(value), value, jnp.inf)
