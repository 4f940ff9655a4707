"""Products of tall matrices [S, W], laid out for XLA's fast CPU kernel.

That kernel does not take a transposed left operand, and the one that does is over twice as slow.
Barriers make XLA copy the transpose, which costs far less, in place of folding or fusing it.
"""

import jax
from jax.lax import optimization_barrier
from jaxtyping import Array, Float

from .._core import matmul


def _transposed(matrix: Array) -> Array:
    return optimization_barrier(optimization_barrier(matrix).T)


@jax.custom_jvp
def cross_product(left: Float[Array, "S U"], right: Float[Array, "S V"]) -> Float[Array, "U V"]:
    """left^T right."""
    return matmul(_transposed(left), right)


# Transposed, these are products with a small matrix, which take the fast kernel as they are.
cross_product.defjvps(
    lambda slope, _, left, right: matmul(slope.T, right),
    lambda slope, _, left, right: matmul(left.T, slope),
)


@jax.custom_jvp
def tall_product(tall: Float[Array, "S U"], square: Float[Array, "U V"]) -> Float[Array, "S V"]:
    """The product, written so that its gradient in `square` is laid out as a cross product."""
    return matmul(tall, square)


tall_product.defjvps(
    lambda slope, _, tall, square: matmul(slope, square),
    lambda slope, _, tall, square: _transposed(matmul(_transposed(slope), tall.T)),
)
