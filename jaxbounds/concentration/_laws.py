"""The usual laws, with the Euclidean distance. A location changes nothing, so none is asked for."""

import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from .._core import (
    Flag,
    Values,
    check_finite,
    check_nonnegative,
    check_shape,
    is_traced,
    namespace,
    read64,
    require,
    round_up,
)
from ..measures import safe_sqrt
from ._atoms import Atoms, from_pairs
from ._sizes import norm, times
from ._source import DistanceLaw, Space

_UNIFORM_CELLS = 1024


class _ScaleFamily(Space, DistanceLaw):
    """A law on an unbounded space that one scale fixes."""

    scale: Values

    def __init__(self, scale: ArrayLike = 1.0):
        self.scale = read64(scale, "scale", ndim=0)
        self._valid()

    def _valid(self) -> Flag:
        return check_nonnegative(self.scale, "scale")

    def _law(self) -> DistanceLaw:
        return self

    def _unit(self) -> Array:
        return self.scale

    def _infinite(self) -> Array:
        return jnp.where(self.scale == 0, jnp.zeros_like(self.scale), jnp.inf)

    def _metric_diameter(self) -> Array:
        return self._infinite()

    def _diameter(self, p: Array | int) -> Array:
        return self._infinite()


class Gaussian(_ScaleFamily):
    """A Gaussian law, whose subgaussian diameter is sqrt(2 trace covariance) (equation 9).

    Args:
        scale: The standard deviation, 1 by default; or one for each coordinate of a vector.
        covariance: The covariance matrix of a vector, in place of `scale`.

    Example:
        >>> space = jb.concentration.Gaussian(covariance=[[3, 1], [1, 5]])
        >>> print(f"{jb.concentration.subgaussian_diameter(space):.3f}")
        4.000
    """

    dimension: int = eqx.field(static=True)

    def __init__(self, scale: ArrayLike | None = None, *, covariance: ArrayLike | None = None):
        if covariance is not None:
            if scale is not None:
                raise ValueError("give scale or covariance, not both")
            valid, scales = _read_covariance(covariance)
        else:
            scales = read64(1.0 if scale is None else scale, "scale")
            if scales.ndim > 1:
                raise ValueError("scale must be a number or a vector: pass a matrix as covariance=")
            valid = check_nonnegative(scales, "scale")
        total = norm(scales) if is_traced(scales) else np.hypot.reduce(scales.ravel())
        self.scale, self.dimension = namespace(total).where(valid, total, np.nan), scales.size

    def _mean_distance(self) -> Array:
        # For a vector, the root mean square stands in.
        return self.scale * (2 / math.sqrt(math.pi) if self.dimension == 1 else math.sqrt(2))

    def _log_cosh(self, lam: Array) -> Array:
        return (lam * self.scale) ** 2

    def _diameter(self, p: Array | int) -> Array:
        return jnp.where(p == 2, round_up(math.sqrt(2) * self.scale, 8), self._infinite())


def _read_covariance(covariance: ArrayLike) -> tuple[Flag, Values]:
    matrix = read64(covariance, "covariance", ndim=2)
    check_shape(matrix, (len(matrix),) * 2, "covariance", "a square matrix")
    valid, xp = check_finite(matrix, "covariance"), namespace(matrix)
    slack = 1e-5 * xp.abs(matrix).max()
    valid &= require(xp.abs(matrix - matrix.T) <= slack, "covariance must be symmetric")
    spectrum = xp.linalg.eigvalsh(jax.lax.stop_gradient(matrix) if xp is jnp else matrix)
    valid &= require(spectrum >= -slack * len(matrix), "covariance must be positive semidefinite")
    variances = xp.diagonal(matrix)
    return valid, safe_sqrt(variances) if xp is jnp else np.sqrt(np.maximum(variances, 0))


class Exponential(_ScaleFamily):
    """The exponential law with mean `scale`. Its diameters are infinite; "chernoff" applies.

    >>> print(jb.concentration.subgaussian_diameter(jb.concentration.Exponential()))
    inf
    """

    def _mean_distance(self) -> Array:
        return self.scale

    def _log_cosh(self, lam: Array) -> Array:
        return _pole(lam * self.scale)


class Laplace(_ScaleFamily):
    """The density exp(-abs(x) / scale) / (2 scale). Of the methods, only "chernoff" applies.

    >>> jb.concentration.best_bound(jb.concentration.Laplace(), n=100, delta=0.05).method
    'chernoff'
    """

    def _mean_distance(self) -> Array:
        return 1.5 * self.scale

    def _log_cosh(self, lam: Array) -> Array:
        return 2 * _pole(lam * self.scale)


def _pole(x: Array) -> Array:
    return jnp.where(x < 1, -jnp.log1p(-(jnp.where(x < 1, x, 0) ** 2)), jnp.inf)


class Uniform(Space, DistanceLaw):
    """The uniform law on [low, high], whose subgaussian diameter is (high - low) / sqrt(6).

    >>> print(f"{jb.concentration.subgaussian_diameter(jb.concentration.Uniform()):.3f}")
    0.408
    """

    width: Values

    def __init__(self, low: ArrayLike = 0.0, high: ArrayLike = 1.0):
        self.width = read64(high, "high", ndim=0) - read64(low, "low", ndim=0)
        self._valid()

    def _valid(self) -> Flag:
        return check_nonnegative(self.width, "high - low")

    def _law(self) -> DistanceLaw:
        return self

    def _unit(self) -> Array:
        return self.width

    def _metric_diameter(self) -> Array:
        return self.width

    def _mean_distance(self) -> Array:
        return self.width / 3

    def _log_cosh(self, lam: Array) -> Array:
        """2 log(sinh(x) / x) at x = lambda width / 2."""
        x = lam * self.width / 2
        small, large = jnp.where(x < 1, x, 0) ** 2, jnp.where(x < 1, 1, x)
        series = sum(small**k / float(math.factorial(2 * k + 1)) for k in range(9, 0, -1))
        far = large + jnp.log(-jnp.expm1(-2 * large) / (2 * large))
        return 2 * jnp.where(x < 1, jnp.log1p(series), far)

    def _diameter(self, p: Array | int) -> Array:
        subgaussian = round_up(self.width / math.sqrt(6), 8)
        if isinstance(p, int):
            return subgaussian
        # The distance has the density 2 (1 - r). Splitting it between the nodes of a grid, with
        # its mean kept, can only raise E cosh.
        step = 1 / _UNIFORM_CELLS
        nodes = step * np.arange(1, _UNIFORM_CELLS + 1)
        weights = np.append(2 * step * (1 - nodes[:-1]), step**2 / 3)
        atoms, logs = (jnp.asarray(x, self.width.dtype) for x in (nodes / 2, np.log(weights)))
        one = jnp.ones_like(self.width)
        orlicz = Atoms(atoms, logs, one, one / 3)._diameter(p)
        return jnp.where(p == 2, subgaussian, times(self.width, orlicz))


class Bernoulli(Space):
    """The law on {0, 1} that gives 1 the probability `p`.

    It keeps the log-odds, so that neither a rare nor a nearly sure event is lost in float32.

    >>> print(f"{jb.concentration.subgaussian_diameter(jb.concentration.Bernoulli(0.5)):.3f}")
    0.707
    """

    log_odds: Values

    def __init__(self, p: ArrayLike):
        chance = read64(p, "p", ndim=0)
        valid = require((chance >= 0) & (chance <= 1), "p must lie between 0 and 1")
        xp, sure = namespace(chance), (chance <= 0) | (chance >= 1)
        inner = xp.where(sure, 0.5, chance)
        odds = xp.where(chance <= 0, -np.inf, np.inf)
        odds = xp.where(sure, odds, xp.log(inner) - xp.log(1 - inner))
        self.log_odds = xp.where(valid, odds, np.nan)

    def _valid(self) -> Flag:
        return ~jnp.isnan(self.log_odds)

    def _law(self) -> Atoms:
        dtype = self.log_odds.dtype
        # Swapping 0 and 1 changes no distance.
        log_weights = jnp.stack([jnp.zeros((), dtype), -jnp.abs(self.log_odds)])
        return from_pairs(1 - jnp.eye(2, dtype=dtype), log_weights)
