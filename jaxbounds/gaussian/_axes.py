"""The axes along which a Gaussian posterior has independent coordinates."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import (
    Flag,
    Values,
    check_finite,
    eps,
    is_traced,
    matmul,
    namespace,
    read64,
    refuse_above,
    require,
    tiny,
)
from ..measures import matrix_product, or_one, root

# A problem holds a square matrix of axes, and finds it in cubic time.
MAX_DIMENSION = 8192


def eigenvalue_tolerance(like: Values) -> float:
    """The error allowed for an eigenvalue, as a fraction of the largest."""
    return 8 * len(like) * eps(like)


def eigh(matrix: Values) -> Any:
    """Rising eigenvalues and their vectors, with derivatives that stay finite at ties."""
    return _eigh(matrix) if is_traced(matrix) else np.linalg.eigh(matrix)


@jax.custom_jvp
def _eigh(matrix: Array) -> tuple[Array, Array]:
    values, vectors = jnp.linalg.eigh(matrix)
    return values, vectors


@_eigh.defjvp
def _eigh_jvp(primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    values, vectors = _eigh(*primals)
    change = matmul(vectors.T, matmul(tangents[0] + tangents[0].T, vectors)) / 2
    gaps = values - values[:, None]
    apart = jnp.abs(gaps) > eigenvalue_tolerance(values) * jnp.abs(values).max()
    rotation = change * jnp.where(apart, 1 / jnp.where(apart, gaps, 1), 0)
    return (values, vectors), (jnp.diagonal(change), matmul(vectors, rotation))


def read_vector(value: Any, name: str, size: int) -> Values:
    """One number for each coordinate, or one for all."""
    refuse_above(size, MAX_DIMENSION, "the hypothesis' coordinates", "project onto fewer")
    vector = read64(value, name)
    if vector.shape not in ((), (size,)):
        raise ValueError(f"{name} must be a number or have shape ({size},), but has {vector.shape}")
    return vector + np.zeros(size, vector.dtype)


def read_semidefinite(value: Any, name: str, size: int) -> tuple[Flag, Values]:
    """A positive semidefinite matrix, given in full, by its diagonal, or as a multiple of I."""
    matrix = read64(value, name)
    xp = namespace(matrix)
    if matrix.shape not in ((), (size,), (size, size)):
        wanted = f"a number, or have shape ({size},) or ({size}, {size})"
        raise ValueError(f"{name} must be {wanted}, but has {matrix.shape}")
    valid = check_finite(matrix, name)
    message = f"{name} must be positive semidefinite"
    if matrix.ndim < 2:
        return valid & require(matrix >= 0, message), matrix * np.eye(size, dtype=matrix.dtype)
    valid &= require(xp.diagonal(matrix) >= 0, message)
    units = _units(matrix)
    # The slack admits a singular matrix that was rounded to float32, in any units.
    scaled, slack = matrix / units / units[:, None], 1e-6 * size
    valid &= require(abs(scaled - scaled.T) <= slack, f"{name} must be symmetric")
    valid &= require(eigh(scaled)[0] >= -slack, message)
    return valid, (matrix + matrix.T) / 2


def check_squares(rows: Values, name: str) -> Flag:
    """Whether each row that is not 0 has squares that do not underflow."""
    sizes, least = abs(rows).max(1), (tiny(rows) / eps(rows)) ** 0.5
    return require((sizes == 0) | (sizes >= least), f"{name} is too small to square: rescale it")


def independent_axes(gain: Values, covariance: Values, metric: Values) -> dict[str, Values]:
    """Axes in which both gain gain^T and the covariance are diagonal, and the sizes along them.

    The rounding margin is on the safe side: it lowers the noise and lengthens the axes.
    """
    xp = namespace(gain, covariance, metric)
    total = matrix_product(gain, gain.T) + covariance
    units, small = _units(total), eigenvalue_tolerance(total)
    square = units * units[:, None]
    lost = xp.diag(xp.diagonal(metric) > 0).astype(total.dtype) * (len(total) * tiny(total))
    gain, covariance, metric = gain / units[:, None], covariance / square, metric * square + lost

    variances, basis = eigh(total / square)
    moves = variances > small * variances[-1]
    deviations = root(xp.where(moves, variances, 1))
    whiten, axes = basis / deviations, basis * deviations
    shares = _in_basis(whiten, matrix_product(gain, gain.T))
    shares = xp.where(moves & moves[:, None], shares, 0)
    rotation = _diagonalize(shares, moves, _in_basis(axes, metric))
    whiten, axes = matrix_product(whiten, rotation), matrix_product(axes, rotation)

    stretch = xp.sum(whiten**2, 0)
    error = small * variances[-1] * stretch
    signal = root(xp.sum(matrix_product(whiten.T, gain) ** 2, 1))
    noise = root(xp.diagonal(_in_basis(whiten, covariance)) - error)
    length = xp.diagonal(_in_basis(axes, metric)) + small * xp.trace(metric) * xp.sum(axes**2, 0)
    # Below this, a signal is the rounding error of an axis that the data do not move.
    floor = small * root(xp.sum(gain**2) * xp.where(moves, stretch, variances[-1] * stretch.max()))
    return {
        "axes": units[:, None] * axes,
        "signal": xp.where(signal > floor, signal, 0),
        "noise": noise,
        "lengths": root(length * (1 + error)),
    }


def _units(matrix: Values) -> Values:
    """Each coordinate's standard deviation, or 1 if it has none."""
    return root(or_one(matrix.diagonal()))


def _in_basis(basis: Values, matrix: Values) -> Values:
    return matrix_product(basis.T, matrix_product(matrix, basis))


def _diagonalize(shares: Values, moves: Values, metric: Values) -> Values:
    """Eigenvectors of `shares`. Where they tie they follow the metric, which is tighter."""
    xp = namespace(shares, metric)
    # The axes along which W is constant get a negative value, which keeps them apart.
    values, first = eigh(shares - xp.diag(~moves) * or_one(xp.trace(shares)))
    steps = xp.diff(values, prepend=values[:1]) > eigenvalue_tolerance(values) * abs(values).max()
    group = xp.cumsum(steps)
    metric = xp.where(group == group[:, None], _in_basis(first, metric), 0)
    apart = xp.diag(2 * group).astype(shares.dtype) + metric / or_one(xp.trace(metric))
    second = eigh(apart)[1]
    return matrix_product(first, xp.where(group == group[:, None], second, 0))
