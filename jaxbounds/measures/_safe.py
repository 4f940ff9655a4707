"""Elementary functions whose values and gradients stay finite at zero mass, and rounding margins.

A CPU reads a subnormal number, one under `tiny`, as 0. A GPU keeps it. So `x == 0` and
`x < tiny(x)` are one test on a CPU only, and a guard must use that of the function beside it.

The functions of `Values` keep concrete arrays in NumPy, so that a problem is built in float64.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from .._core import (
    Flag,
    Values,
    eps,
    is_traced,
    matmul,
    namespace,
    or_inf,
    read,
    read_count,
    round_up,
    tiny,
    to_jax,
)


def negligible(like: Array) -> float:
    """A mass so small that its square is about to underflow; derivatives treat it as 0."""
    return tiny(like) ** 0.5


def safe_log(x: Array) -> Array:
    """log x, and 0 at 0: for use beside a factor that vanishes there."""
    # The slope at a subnormal number would overflow.
    return jnp.log(jnp.where(x >= tiny(x), x, jax.lax.stop_gradient(jnp.where(x > 0, x, 1))))


@jax.custom_jvp
def safe_sqrt(x: Array) -> Array:
    """The root of max(x, 0), with slope 0 at 0. NaN stays NaN, so that it never reads as 0."""
    return jnp.sqrt(jnp.maximum(x, 0))


@safe_sqrt.defjvp
def _safe_sqrt_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    root = safe_sqrt(*primals)
    return root, tangents[0] * jnp.where(root > 0, 0.5 / jnp.where(root > 0, root, 1), 0)


def safe_power(x: Array, exponent: Array | float) -> Array:
    """max(x, 0) to a positive power, with slope 0 at 0."""
    return jnp.where(x <= 0, 0, jnp.where(x <= 0, 1, x) ** exponent)


@jax.custom_jvp
def safe_divide(top: Array, bottom: Array) -> Array:
    """top / bottom for bottom >= 0, and 0 where bottom is under `tiny`."""
    return jnp.where(bottom < tiny(bottom), 0, top / jnp.where(bottom < tiny(bottom), 1, bottom))


@safe_divide.defjvp
def _safe_divide_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    # The usual rule squares the denominator, which underflows long before the quotient does.
    ratio, bottom = safe_divide(*primals), primals[1]
    inverse = jnp.where(bottom < negligible(bottom), 0, 1 / jnp.maximum(bottom, negligible(bottom)))
    return ratio, (tangents[0] - ratio * tangents[1]) * inverse


def normalize(masses: Values) -> Values:
    """The masses divided by their sum along the last axis."""
    return masses / masses.sum(-1, keepdims=True)


def or_one(size: Values) -> Values:
    """A size to divide by: itself, or 1 where it is 0."""
    return namespace(size).where(size > 0, size, 1)


def unit_of(metric: Array) -> Array:
    """The largest distance, in units of which no square overflows. It is 1 if all are 0."""
    return jnp.where(metric.max() > tiny(metric), metric.max(), 1)


def root(x: Values) -> Values:
    """`safe_sqrt`, in NumPy if x is concrete."""
    return safe_sqrt(x) if is_traced(x) else np.sqrt(np.maximum(x, 0))


def matrix_product(left: Values, right: Values) -> Values:
    """`matmul`, in NumPy if both are concrete."""
    return matmul(left, right) if is_traced(left, right) else np.matmul(left, right)


def without_gradient(values: Values) -> Values:
    return jax.lax.stop_gradient(values) if isinstance(values, jax.Array) else values


def or_nan(valid: Flag, values: Values) -> Values:
    """The values, or NaN if traced input was bad. A problem that holds NaN has bounds of +inf."""
    return jnp.where(valid, values, jnp.nan) if is_traced(valid) else values


@jax.custom_jvp
@jax.jit
def log_ratio(x: Array, y: Array) -> Array:
    """log(x / y) for finite x and y >= tiny, and 0 for x < tiny: for use beside a factor of x.

    This is the inner loop of every divergence. On a CPU, XLA takes float64 logarithms one at a
    time, and its log1p is off by up to 120 eps. This series vectorizes, cannot overflow, and is
    within a few eps also where the ratio is near 1.
    """
    dtype = jnp.result_type(x, y)
    digits, integer = jnp.finfo(dtype).nmant, f"int{jnp.finfo(dtype).bits}"
    top, bottom, one = (
        jax.lax.bitcast_convert_type(jnp.asarray(value, dtype), integer) for value in (x, y, 1)
    )
    # A float's bits are nearly linear in its logarithm, so 2^power is within 1.51 of the ratio.
    power = (top - bottom + (1 << digits - 1)) >> digits
    shift = (bottom >> digits << digits) - one
    a = jax.lax.bitcast_convert_type(top - (power << digits) - shift, dtype)
    b = jax.lax.bitcast_convert_type(bottom - shift, dtype)
    # log(a / b) = 2 artanh(s), and s^2 < 2^-4.6.
    s = (a - b) / (a + b)
    series = 0.0
    for k in reversed(range(math.ceil(digits / 4.8))):
        series = series * (s * s) + 2 / (2 * k + 1)
    value = power.astype(jnp.int32).astype(dtype) * math.log(2) + s * series
    return jnp.where(x < tiny(value), 0, value + (_slope(x, value) - _slope(y, value)))


def _slope(x: Array, like: Array) -> Array:
    """0, with the slope of log x, and NaN where x is.

    A second derivative of a scan drops the custom rule below, and the bits have no slope.
    """
    held = jax.lax.stop_gradient(x)
    return (x - held) / jnp.maximum(held, tiny(like))


@log_ratio.defjvp
def _log_ratio_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    (x, y), value = primals, log_ratio(*primals)
    absent = x < tiny(value)
    return value, jnp.where(absent, 0, tangents[0] / jnp.where(absent, 1, x) - tangents[1] / y)


def summation_margin(terms: Array) -> float:
    """The relative error allowed for a sum over the first axis and the steps around it."""
    return _margin_for(terms.shape[0], eps(terms))


def _margin_for(count: int, resolution: float) -> float:
    return (8 + count**0.5 / 2) * resolution


def with_margin(value: ArrayLike, *, size: ArrayLike = 0.0, terms: int = 1) -> Float[Array, "..."]:
    """`value` raised by the library's margin for floating-point rounding, in its own dtype::

        value + eps (32 |value| + (8 + sqrt(terms) / 2) |size|)

    Where a difference goes under a root, apply it before the root. The margin is an allowance for
    typical rounding errors, not interval arithmetic. NaN becomes +inf.

    Args:
        value: the computed number.
        size: where terms cancel in `value`, the sum of their absolute values.
        terms: how many terms that sum has.

    >>> a, b = jnp.float32(1 + 1e-8), jnp.float32(1)
    >>> float(a - b), bool(jb.measures.with_margin(a - b, size=a + b) >= 1e-8)
    (0.0, True)
    """
    (number,), count = to_jax(read(value, "value")), read_count(terms, "terms")
    sizes = jnp.abs(jnp.asarray(read(size, "size"), number.dtype))
    return or_inf(True, round_up(number) + _margin_for(count, eps(number)) * sizes)
