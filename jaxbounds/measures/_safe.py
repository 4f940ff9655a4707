"""Elementary functions whose values and gradients stay finite at zero mass.

A CPU reads a subnormal number, one under `tiny`, as 0. A GPU keeps it. So `x == 0` and
`x < tiny(x)` are one test on a CPU only, and a guard must use that of the function beside it.

On a CPU, XLA takes float64 logarithms one at a time, and its log1p is off by up to 120 eps. This
series vectorizes, cannot overflow, and is within a few eps also where the ratio is near 1.
"""

import math

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core import Values, tiny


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


@jax.custom_jvp
@jax.jit
def log_ratio(x: Array, y: Array) -> Array:
    """log(x / y) for finite x and y >= tiny, and 0 for x < tiny: for use beside a factor of x."""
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
