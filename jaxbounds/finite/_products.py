"""Products of tall matrices [S, W], laid out for XLA's fast CPU kernel.

That kernel does not take a transposed left operand, and the one that does is over twice as slow.
Barriers make XLA copy the transpose, which costs far less, in place of folding or fusing it.
"""

from jax.lax import optimization_barrier
from jaxtyping import Array, Float

from .._core import current_device, matmul

# With fewer entries than this, compiling the copy takes longer than it saves.
_TALL = 2**14


def cross_product(left: Float[Array, "S U"], right: Float[Array, "S V"]) -> Float[Array, "U V"]:
    """left^T right."""
    if left.size < _TALL or current_device().platform != "cpu":
        return matmul(left.T, right)
    return matmul(optimization_barrier(optimization_barrier(left).T), right)
