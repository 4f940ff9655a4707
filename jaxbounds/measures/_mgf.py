"""The subgaussian scale of a variable with finitely many values."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float
from scipy.special import log_softmax

from .._core import (
    block_size,
    check_finite,
    check_law,
    check_shape,
    compiled,
    eps,
    namespace,
    or_inf,
    read,
    to_jax,
)
from ._enclosure import array_module, enclose_scale, fixed
from ._labels import in_one_order

# Rows that walk together wait for the slowest, so a CPU does best on small blocks.
_CPU_ROWS, _CPU_ENTRIES = 64, 2**13
# The bytes that an entry takes during the walk.
_ENTRY = 128


def mgf_scale(
    values: Float[ArrayLike, "... Z"], weights: Float[ArrayLike, " Z"]
) -> Float[Array, "..."]:
    """The least s for which a variable X with finitely many values is s-subgaussian::

        log E exp(t (X - E X)) <= t**2 s**2 / 2    for every real t.

    The supremum over t is enclosed from above, so the result is never too small. It is about 5e-7
    too large in float64 and 2e-5 in float32. It lies between the standard deviation and half the
    range, and is 0 for a constant. The law must be the true one: the scale of a sample bounds
    nothing. Gradients in both arguments hold the best t fixed; a symbol without weight gets 0.

    Args:
        values: The value of X at each symbol, along the last axis. Other axes are batch axes.
        weights: The probability of each symbol.

    Returns:
        One scale for each row of `values`; +inf where traced input is invalid.

    Example:
        >>> print(f"{jb.measures.mgf_scale([0, 1], [0.999, 0.001]):.4f}")
        0.2688
    """
    values, weights = in_one_order(values=(values, -1), weights=(weights, 0))
    table, law = read(values, "values"), read(weights, "weights", ndim=1)
    if table.ndim == 0:
        raise ValueError("values must have one entry for each symbol, but is a single number")
    check_shape(law, table.shape[-1:], "weights", "one for each symbol of values")
    valid = check_finite(table, "values") & check_law(law, "weights")
    # Before any cast to float32, which would lose a tiny weight or a small spread about an offset.
    table = namespace(table, law).asarray(table)
    table = table - table[..., namespace(law).argmax(law), None]
    return or_inf(valid, _scales(*to_jax(table, _log(law))))


def enclose_mgf_scale(
    values: Float[Array, "... Z"], weights: Float[Array, " Z"]
) -> Float[Array, "..."]:
    """`mgf_scale` without the checks. On NumPy arrays it works in NumPy, and compiles nothing."""
    if array_module(values, weights) is jnp:
        return _scales(*to_jax(values, _log(weights)))
    rows: Any = np.ascontiguousarray(values.reshape(-1, values.shape[-1]).T)
    return _scale(rows, log_softmax(_log(weights))[:, None]).reshape(values.shape[:-1])


def scale_of(values: Float[Array, " Z"], weights: Float[Array, " Z"]) -> Float[Array, ""]:
    """The scale of one variable, unchecked, for a caller that vmaps it over laws that sum to 1."""
    return _scale(jnp.asarray(values), _log(weights))


def _log(weights: Array) -> Array:
    xp = namespace(weights)
    return xp.where(weights > 0, xp.log(xp.where(weights > 0, weights, 1)), -xp.inf)


@partial(compiled, runs=30)
def _scales(values: Array, log_weights: Array) -> Array:
    log_weights = jax.nn.log_softmax(log_weights)
    rows = values.reshape(-1, values.shape[-1])
    count, symbols = rows.shape
    most = block_size(_ENTRY * symbols, on_cpu=_ENTRY * min(_CPU_ROWS * symbols, _CPU_ENTRIES))
    blocks = max(-(-count // most), 1)
    size = -(-count // blocks)
    rows = jnp.pad(rows, ((0, blocks * size - count), (0, 0))).reshape(blocks, size, symbols)
    # With few symbols, rows on the last axis are what lets the sums vectorize.
    axis = int(symbols < size)
    scale = jax.vmap(lambda row: _scale(row, log_weights), in_axes=axis)
    scales = jax.lax.map(scale, rows.swapaxes(1, 2) if axis else rows)
    return scales.ravel()[:count].reshape(values.shape[:-1])


def _scale(values: Array, log_weights: Array) -> Array:
    """The scale along the first axis."""
    xp, live = array_module(values, log_weights), log_weights > -jnp.inf
    # Measured from the heaviest value, the mean's rounding error is small beside the deviation.
    values = xp.where(live, values - values[xp.argmax(log_weights)], 0)
    span = fixed(values.max(0) - values.min(0))
    constant = span == 0
    atoms = values / xp.where(constant, 1, span)
    atoms = xp.where(live, atoms - xp.sum(xp.exp(log_weights) * atoms, 0), 0)
    scale = span * enclose_scale(atoms, log_weights)
    return xp.where(constant, 0, scale + 4 * eps(scale) * scale)
