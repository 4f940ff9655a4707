"""A model as one vector of weights, and axes for that vector in which a Gaussian prior is diagonal.

Good axes make the runs uncorrelated, and the loss' sensitivities to them uncorrelated too. They
only propose: a chain is true for any encoder and decoder, whether or not they are inverses.
"""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array

from .._core import holds_numbers, is_key, key_like, matmul
from ..measures import or_one

# Up to so many weights, the prior has a full covariance.
DENSE = 2048
# With more, each array has a matrix for each of its axes, if that matrix is at most so many times
# as large as the array.
_FACTOR = 16
# No variance or sensitivity is taken to be under this share of the mean one.
_LEAST_VARIANCE, _LEAST_SENSITIVITY = 1e-8, 1e-4

Shapes = tuple[tuple[int, ...], ...]
# For each block of the vector, and each axis of that block: a matrix, or None for the identity.
Factors = tuple[tuple[Array | None, ...], ...]


def flattened(model: Any) -> Array:
    """All the real numbers of a model, its integers too, in the order of its leaves."""
    parts = [jnp.ravel(x).astype(float) for x in jax.tree.leaves(model) if holds_numbers(x)]
    return jnp.concatenate([jnp.zeros(0), *parts])


def unflattened(vector: Array, like: Any) -> Any:
    """A model with the shapes and dtypes of `like`, and with nothing in it but `vector`."""
    sizes = [x.size for x in jax.tree.leaves(like) if holds_numbers(x)]
    parts = iter(jax.lax.split(vector, sizes))

    def leaf(x: Any) -> Any:
        if is_key(x):
            return jnp.broadcast_to(key_like(), x.shape)
        if not isinstance(x, jax.ShapeDtypeStruct):
            return x
        part = next(parts).reshape(x.shape) if holds_numbers(x) else jnp.zeros(x.shape)
        part = part if jnp.issubdtype(x.dtype, jnp.inexact) else part.round()
        return part.astype(jax.dtypes.canonicalize_dtype(x.dtype))

    return jax.tree.map(leaf, like)


def blocks_of(like: Any) -> Shapes:
    shapes = tuple(x.shape for x in jax.tree.leaves(like) if holds_numbers(x) and x.size)
    count = sum(map(math.prod, shapes))
    return ((count,),) if count <= DENSE else shapes


def is_dense(shapes: Shapes) -> bool:
    return sum(map(math.prod, shapes)) <= DENSE


def _parts(vectors: Array, shapes: Shapes) -> list[Array]:
    parts = jax.lax.split(vectors, [*map(math.prod, shapes)], vectors.ndim - 1)
    return [x.reshape(-1, *shape) for x, shape in zip(parts, shapes, strict=True)]


def times(vectors: Array, factors: Factors, shapes: Shapes) -> Array:
    """Row vectors [..., D] times the block-diagonal matrix of the factors' Kronecker products."""
    found = []
    for part, matrices in zip(_parts(vectors, shapes), factors, strict=True):
        for axis, matrix in enumerate(matrices, 1):
            if matrix is not None:
                part = jnp.moveaxis(matmul(jnp.moveaxis(part, axis, -1), matrix), -1, axis)
        found.append(part.reshape(*vectors.shape[:-1], -1))
    return jnp.concatenate(found, -1)


def transposed(factors: Factors) -> Factors:
    return jax.tree.map(jnp.transpose, factors)


def rotation(gradients: Array, shapes: Shapes) -> Factors:
    """Orthogonal factors along whose axes the gradients [count, D] are least correlated."""

    def axes(part: Array, axis: int) -> Array | None:
        size = part.shape[axis]
        if size == 1 or not (is_dense(shapes) or size**2 <= _FACTOR * part[0].size):
            return None
        rows = jnp.moveaxis(part, axis, -1).reshape(-1, size)
        rows /= or_one(jnp.abs(rows).max())
        return jnp.linalg.eigh(matmul(rows.T, rows), symmetrize_input=False)[1]

    return tuple(
        tuple(axes(part, axis) for axis in range(1, part.ndim))
        for part in _parts(gradients, shapes)
    )


def _deviations(vectors: Array, least: float) -> Array:
    """The root mean square of each entry. No unit makes the squares overflow."""
    unit = or_one(jnp.abs(vectors).max())
    squares = ((vectors / unit) ** 2).mean(0)
    return unit * jnp.sqrt(squares + least * or_one(squares.mean()))


def sensitivities(gradients: Array, decoder: Factors, deviations: Any, shapes: Shapes) -> Array:
    """For each axis, the log of the variance in the loss that one standard deviation causes."""
    seen = _deviations(times(gradients, transposed(decoder), shapes), _LEAST_SENSITIVITY)
    return 2 * (jnp.log(seen) + jnp.log(deviations))


def fitted_frame(weights: Array, first: int, gradients: Array, shapes: Shapes) -> dict[str, Any]:
    """A Gaussian for the runs' weights. A full covariance is that of the `first` runs.

    The standard coordinates are (weights - mean) @ encoder / deviations.
    """
    # The mean of the differences keeps the digits that an offset would take.
    mean = weights[0] + (weights - weights[0]).mean(0)
    moved, encoder = weights - mean, rotation(gradients, shapes)
    decoder = transposed(encoder)
    if is_dense(shapes) and (axes := encoder[0][0]) is not None:
        # The runs' covariance nearly shares the gradients' axes. Fewer runs than weights show only
        # part of what is left, so their correlations along those axes are shrunk towards 0.
        seen = matmul(moved[:first], axes)
        scales, trust = _deviations(seen, _LEAST_VARIANCE), first / (first + len(axes) / 2)
        seen /= scales
        shrunk = trust * matmul(seen.T, seen) / first + (1 - trust) * jnp.eye(len(axes))
        root = jnp.linalg.cholesky(shrunk.astype(seen.dtype))
        whole = matmul(axes * scales, root)
        turn: Any = rotation(matmul(gradients, whole), shapes)[0][0]
        inverse = matmul(axes / scales, solve_triangular(root.T, turn))
        encoder, decoder, moved = ((inverse,),), ((matmul(whole, turn).T,),), moved[first:]
    deviations = _deviations(times(moved, encoder, shapes), _LEAST_VARIANCE)
    frame = {"mean": mean, "deviations": deviations, "encoder": encoder, "decoder": decoder}
    return frame | {"log_sensitivities": sensitivities(gradients, decoder, deviations, shapes)}


class FactoredCovariance(eqx.Module):
    """The covariance of a prior on too many weights for a matrix. It has ``@`` and `diagonal`."""

    _deviations: Any
    _decoder: Factors
    _shapes: Shapes = eqx.field(static=True)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self._deviations), len(self._deviations)

    def diagonal(self) -> Array:
        """Each weight's variance."""
        return times(self._deviations**2, jax.tree.map(np.square, self._decoder), self._shapes)

    def __matmul__(self, vectors: Any) -> Array:
        along = times(jnp.asarray(vectors, float).T, transposed(self._decoder), self._shapes)
        return times(along * self._deviations**2, self._decoder, self._shapes).T

    def __array__(self, *_: Any, **__: Any) -> np.ndarray:
        raise ValueError(
            "a factored covariance is too large to be a matrix: take its .diagonal(), or pass "
            "start=result to go on from that prior"
        )

    def __repr__(self) -> str:
        return f"<factored covariance of {len(self._deviations):,} weights>"
