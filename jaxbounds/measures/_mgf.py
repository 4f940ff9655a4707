"""The subgaussian scale of a variable with finitely many values."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Float

from .._core import check_finite, check_law, check_shape, namespace, or_inf, read, round_up, to_jax
from ._enclosure import enclose_scale

# Rows that walk together wait for the slowest, so a CPU does best on small blocks.
_CPU_ROWS, _CPU_ENTRIES = 64, 2**13
_ACCELERATOR_ENTRIES = 2**22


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
    table, law = read(values, "values"), read(weights, "weights", ndim=1)
    if table.ndim == 0:
        raise ValueError("values must have one entry for each symbol, but is a single number")
    check_shape(law, table.shape[-1:], "weights", "one for each symbol of values")
    valid = check_finite(table, "values") & check_law(law, "weights")
    # Before any cast to float32, which would lose a tiny weight or a small spread about an offset.
    table = namespace(table, law).asarray(table)
    table = table - table[..., namespace(law).argmax(law), None]
    return or_inf(valid, _scales(*to_jax(table, _log(law))))


@jax.jit
def enclose_mgf_scale(
    values: Float[Array, "... Z"], weights: Float[Array, " Z"]
) -> Float[Array, "..."]:
    """`mgf_scale` without the checks."""
    return _scales(*to_jax(values, _log(weights)))


def _log(weights: Array) -> Array:
    xp = namespace(weights)
    return xp.where(weights > 0, xp.log(xp.where(weights > 0, weights, 1)), -xp.inf)


@jax.jit
def _scales(values: Array, log_weights: Array) -> Array:
    log_weights = jax.nn.log_softmax(log_weights)
    rows = values.reshape(-1, values.shape[-1])
    count, symbols = rows.shape
    on_cpu = jax.default_backend() == "cpu"
    most = min(_CPU_ROWS, _CPU_ENTRIES // symbols) if on_cpu else _ACCELERATOR_ENTRIES // symbols
    blocks = max(-(-count // max(most, 1)), 1)
    size = -(-count // blocks)
    rows = jnp.pad(rows, ((0, blocks * size - count), (0, 0))).reshape(blocks, size, symbols)
    # With few symbols, rows on the last axis are what lets the sums vectorize.
    axis = int(symbols < size)
    scale = jax.vmap(lambda row: _scale(row, log_weights), in_axes=axis)
    scales = jax.lax.map(scale, rows.swapaxes(1, 2) if axis else rows)
    return scales.ravel()[:count].reshape(values.shape[:-1])


def _scale(values: Array, log_weights: Array) -> Array:
    live = log_weights > -jnp.inf
    # Measured from the heaviest value, the mean's rounding error is small beside the deviation.
    values = jnp.where(live, values - values[jnp.argmax(log_weights)], 0)
    span = jax.lax.stop_gradient(values.max() - values.min())
    constant = span == 0
    atoms = values / jnp.where(constant, 1, span)
    atoms = jnp.where(live, atoms - jnp.sum(jnp.exp(log_weights) * atoms), 0)
    return jnp.where(constant, 0, round_up(span * enclose_scale(atoms, log_weights), 4))
