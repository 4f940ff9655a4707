"""Reading, casting and multiplying sizes, so that underflow cannot lower a bound.

A size is a number in [0, inf], such as a distance, a scale or a Lipschitz constant. The gradients
of this arithmetic stay finite beside 0 and inf.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import (
    Flag,
    Values,
    check_delta,
    check_finite,
    is_traced,
    namespace,
    read,
    read64,
    require,
    tiny,
)
from ..measures import raise_subnormal, safe_power


def finite_part(size: Array) -> Array:
    return jnp.where(jnp.isinf(size), 0, size)


def times(left: Array, right: Array) -> Array:
    """The product, which cannot underflow. 0 inf is 0, for a coordinate that is ignored."""
    infinite = (jnp.isinf(left) & (right != 0)) | (jnp.isinf(right) & (left != 0))
    product = finite_part(left) * finite_part(right)
    product += jnp.where((left > 0) & (right > 0), tiny(product), 0)
    return jnp.where(infinite, jnp.inf, product)


def as_divisor(size: Array) -> Array:
    """A constant to divide by: the size itself, or 1 for 0."""
    return jax.lax.stop_gradient(jnp.where(size > 0, size, 1))


def norm(sizes: Array, p: Array | int = 2) -> Array:
    """The p-norm of all entries, in any unit."""
    finite = finite_part(sizes)
    unit = as_divisor(finite.max())
    total = unit * safe_power(safe_power(finite / unit, p).sum(), 1 / p)
    return jnp.where(jnp.isinf(sizes).any(), jnp.inf, total)


def common_dtype(*trees: Any) -> Any:
    """The dtype to compute in. Concrete scalars follow the arrays beside them."""
    typed = [x for x in jax.tree.leaves(trees) if is_traced(x) or np.ndim(x) > 0]
    return jnp.result_type(*typed, 0.0)


def _least_size(dtype: Any) -> float:
    """The size below which a rounding error would underflow."""
    return float(jnp.finfo(dtype).tiny / jnp.finfo(dtype).eps)


def underflow_limit(tree: Any, dtype: Any) -> float:
    """How large a size in the tree can be if it reads as 0.

    A concrete one is exactly 0. A traced one may have underflowed before it came here.
    """
    traced = [leaf.dtype for leaf in jax.tree.leaves(tree) if is_traced(leaf)]
    return max(map(_least_size, [dtype, *traced])) if traced else 0.0


def pad_factor(constant: Values) -> Values:
    """A constant that will multiply a size. A traced one is raised by what underflow can take."""
    return constant + 2 * tiny(constant) if is_traced(constant) else constant


def cast_sizes(tree: Any, dtype: Any) -> Any:
    """The tree in `dtype`. A positive size that the cast would flush to 0 is raised instead."""
    least = _least_size(dtype)

    def convert(leaf: Any) -> Array:
        if is_traced(leaf):
            normal = max(tiny(leaf), float(jnp.finfo(dtype).tiny))
            return raise_subnormal(leaf, normal).astype(dtype)
        leaf, most = np.asarray(leaf), jnp.finfo(dtype).max
        if np.any((leaf > 0) & (leaf < least)):
            leaf = np.where(leaf > 0, np.maximum(leaf, least), leaf)
        # A log-weight that became -inf would delete its point.
        if leaf.min() < -most:
            leaf = np.where(np.isfinite(leaf), np.maximum(leaf, -most / 4), leaf)
        with np.errstate(over="ignore"):
            return jnp.asarray(leaf.astype(dtype, copy=False))

    return jax.tree.map(convert, tree)


def read_n(n: Any) -> tuple[Flag, Values]:
    count = read(n, "n")
    valid = check_finite(count, "n") & require(count >= 1, "n must be at least 1")
    if namespace(count) is np:
        require(count % 1 == 0, "n must be a whole number")
    return valid, count


def read_budget(delta: Any, sides: int, spent: float) -> tuple[Flag, Values]:
    """The exponent that a tail must reach. Logs come first: a cast would lose 1e-60."""
    delta = read64(delta, "delta")
    message = f"delta must exceed the {spent:g} that the space's own confidence bound has spent"
    valid = check_delta(delta) & require(delta > spent, message)
    return valid, math.log(sides) - namespace(delta).log(delta - spent)


def read_order(p: Any, dtype: Any) -> tuple[Flag, Array | None]:
    """The Orlicz order, with None for a concrete 2, which has a faster formula."""
    order = read(p, "p", ndim=0)
    valid = check_finite(order, "p") & require(order > 1, "p must be above 1")
    if is_traced(order):
        return valid, jnp.asarray(order, dtype)
    if order == 2:
        return valid, None
    # Diameters jump to infinity at 2, so the cast must not land on it; nor on 1.
    near = np.asarray(order, dtype)
    if near in (1, 2):
        near = np.nextafter(near, near + np.sign(order - near).astype(dtype))
    return valid, jnp.asarray(near, dtype)


def refuse_traces(function: str, instead: str, *arguments: Any) -> None:
    if is_traced(arguments):
        raise ValueError(f"{function} returns Python floats: under jit, vmap or grad use {instead}")


def call_for_number(function: Callable[..., Any], name: str, *arguments: Array) -> Array:
    """The one number that a user's function returns, even in an array of shape [1]."""
    try:
        with jax.default_matmul_precision("highest"):
            value = jnp.asarray(function(*arguments))
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise ValueError(f"{name} must be written with jax.numpy, as for jit") from error
    if value.size != 1 or jnp.iscomplexobj(value):
        raise ValueError(f"{name} must return one real number, but returns {jax.typeof(value)}")
    return value.reshape(())
