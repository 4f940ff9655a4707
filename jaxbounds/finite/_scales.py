"""The MGF scales of a loss table's rows and of their differences."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core import eps, round_up
from ..measures import enclose_mgf_scale

# Entries of the table of differences that exist at one time.
_BLOCK = 2**16


@partial(jax.jit, static_argnames="half_range")
def table_scales(
    loss: Float[Array, "W Z"], law: Float[Array, " Z"], half_range: bool
) -> tuple[Float[Array, " W"], Float[Array, "W W"]]:
    """The scale of each hypothesis' loss, and the metric: the scale of each pair's difference."""
    # A hypothesis' own scale is its distance from one whose loss is 0.
    table = jnp.concatenate([loss, jnp.zeros_like(loss[:1])])
    size, symbols = table.shape
    count = size * (size - 1) // 2
    blocks = -(-count * symbols // _BLOCK)
    rows = -(-count // blocks)
    first, second = jnp.triu_indices(size, 1)

    @jax.checkpoint
    def block(pairs: Array) -> Array:
        differences = table[pairs[0]] - table[pairs[1]]
        if half_range:
            scales = round_up(jnp.ptp(differences, axis=-1) / 2, 2)
        else:
            differences = jnp.where(law > 0, differences, 0)
            scales = enclose_mgf_scale(differences, law)
        # Each difference is rounded once, and the scale moves by no more than its values do.
        return scales + eps(loss) * jnp.abs(differences).max(-1)

    pairs = jnp.pad(jnp.stack([first, second]), ((0, 0), (0, blocks * rows - count)))
    scales = jax.lax.map(block, pairs.reshape(2, blocks, rows).swapaxes(0, 1)).ravel()[:count]
    upper = jnp.zeros((size, size), loss.dtype).at[first, second].set(scales)
    return upper[:-1, -1], (upper + upper.T)[:-1, :-1]


def describe_shortfall(given: np.ndarray, least: np.ndarray) -> str:
    u, v = np.unravel_index(np.argmax(least - given), given.shape)
    return f"metric[{u}, {v}] is {given[u, v]:.6g}, under the table's MGF scale {least[u, v]:.6g}"
