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
    differences,
    eps,
    is_traced,
    namespace,
    read64,
    require,
    round_up,
    storable,
    tiny,
)
from ..measures import (
    in_one_order,
    or_one,
    raise_subnormal,
    root,
    safe_divide,
    without_gradient,
)
from ._finite import Atoms, from_pairs
from ._sizes import norm, times
from ._source import ClosedForm, Increments, PowerTail, Space, Tail

_UNIFORM_CELLS = 1024


class _ScaleFamily(ClosedForm):
    """A law on an unbounded space that one scale fixes."""

    scale: Values

    def __init__(self, scale: ArrayLike = 1.0):
        self.scale = read64(scale, "scale", ndim=0)
        self._valid()

    def _valid(self) -> Flag:
        return check_nonnegative(self.scale, "scale")

    def _unit(self) -> Array:
        return self.scale

    def _infinite(self) -> Array:
        return jnp.where(self.scale == 0, jnp.zeros_like(self.scale), jnp.inf)

    def _metric_diameter(self) -> Array:
        return self._infinite()

    def _diameter(self, p: Array | int) -> Array:
        return self._infinite()


@storable("concentration.Exponential")
class Exponential(_ScaleFamily):
    """The exponential law with mean `scale`. Its diameters are infinite; "chernoff" applies.

    >>> print(jb.concentration.subgaussian_diameter(jb.concentration.Exponential()))
    inf
    """

    def _mean_distance(self) -> Array:
        return self.scale

    def _log_cosh(self, lam: Array) -> Array:
        return pole(lam * self.scale)


@storable("concentration.Laplace")
class Laplace(_ScaleFamily):
    """The density exp(-abs(x) / scale) / (2 scale). Of the methods, only "chernoff" applies.

    >>> jb.concentration.best_bound(jb.concentration.Laplace(), n=100, delta=0.05).method
    'chernoff'
    """

    def _mean_distance(self) -> Array:
        return 1.5 * self.scale

    def _log_cosh(self, lam: Array) -> Array:
        return 2 * pole(lam * self.scale)


def pole(x: Array) -> Array:
    """-log(1 - x**2) for x >= 0, and +inf from 1 on."""
    # A clamp, since two uses of one comparison need not agree.
    inside = jnp.minimum(x, 1 - eps(x) / 2)
    return jnp.where(x < 1, tiny(x) - jnp.log1p(-(inside**2)), jnp.inf)


@storable("concentration.Uniform")
class Uniform(ClosedForm):
    """The uniform law on [low, high], whose subgaussian diameter is (high - low) / sqrt(6).

    >>> print(f"{jb.concentration.subgaussian_diameter(jb.concentration.Uniform()):.3f}")
    0.408
    """

    width: Values

    def __init__(self, low: ArrayLike = 0.0, high: ArrayLike = 1.0):
        self.width = width_between(low, high)
        self._valid()

    def _valid(self) -> Flag:
        return check_nonnegative(self.width, "high - low")

    def _unit(self) -> Array:
        return self.width

    def _metric_diameter(self) -> Array:
        return self.width

    def _mean_distance(self) -> Array:
        return self.width / 3

    def _log_cosh(self, lam: Array) -> Array:
        """2 log(sinh(x) / x) at x = lambda width / 2."""
        x = lam * self.width / 2
        small, large = jnp.minimum(x, 2) ** 2, jnp.maximum(x, 0.5)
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


def width_between(low: ArrayLike, high: ArrayLike) -> Values:
    """high - low, formed before either is rounded."""
    ends = [read64(low, "low", ndim=0), read64(high, "high", ndim=0)]
    if not is_traced(ends):
        return np.diff(differences([low, high]) if np.isfinite(ends).all() else ends)[0]
    dtype = jnp.result_type(*filter(is_traced, ends))

    def split(given: ArrayLike, end: Values) -> tuple[Values, Values]:
        if not is_traced(end):
            return end.astype(dtype), (end - end.astype(dtype)).astype(dtype)
        given = jnp.asarray(given)
        whole = jnp.issubdtype(given.dtype, jnp.integer)
        return end, (given - end.astype(given.dtype)).astype(dtype) if whole else 0

    (start, start_rest), (stop, stop_rest) = map(split, (low, high), ends)
    # The barrier keeps the compiler from adding a constant's two parts together again.
    return jax.lax.optimization_barrier(stop - start) + (stop_rest - start_rest)


@storable("concentration.Bernoulli")
class Bernoulli(Space):
    """The law on {0, 1} that gives 1 the probability `p`.

    It keeps the log-odds, so that neither a rare nor a nearly sure event is lost in float32.

    >>> print(f"{jb.concentration.subgaussian_diameter(jb.concentration.Bernoulli(0.5)):.3f}")
    0.707
    """

    log_odds: Values

    def __init__(self, p: ArrayLike):
        chance = read64(p, "p", ndim=0)
        chance = raise_subnormal(chance, tiny(chance)) if is_traced(chance) else chance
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


@storable("concentration.Gaussian")
class Gaussian(_ScaleFamily):
    """A Gaussian law, whose subgaussian diameter is sqrt(2 trace covariance).

    That is Kontorovich (2014), equation 9. The method "gaussian" does better: its scale is the root
    of the covariance's largest eigenvalue, whatever the dimension.

    Args:
        scale: The standard deviation, 1 by default; or one for each coordinate of a vector.
        covariance: The covariance matrix of a vector, in place of `scale`.

    Example:
        >>> space = jb.concentration.Gaussian(covariance=[[3, 1], [1, 5]])
        >>> print(f"{jb.concentration.subgaussian_diameter(space):.3f}")
        4.000
    """

    dimension: int = eqx.field(static=True)
    # For a vector, the deviation along its widest axis as a fraction of `scale`.
    _widest: Values | None = eqx.field(repr=False)

    def __init__(self, scale: ArrayLike | None = None, *, covariance: ArrayLike | None = None):
        if covariance is not None:
            if scale is not None:
                raise ValueError("give scale or covariance, not both")
            valid, scales, widest = _read_covariance(covariance)
        else:
            scales = read64(1.0 if scale is None else scale, "scale")
            if scales.ndim > 1:
                raise ValueError("scale must be a number or a vector: pass a matrix as covariance=")
            valid, widest = check_nonnegative(scales, "scale"), scales.max()
        total = norm(scales) if is_traced(scales) else np.hypot.reduce(scales.ravel())
        self.scale, self.dimension = namespace(total).where(valid, total, np.nan), scales.size
        share = safe_divide(widest, total) if is_traced(total) else widest / (total or 1)
        self._widest = share if scales.size > 1 else None

    def _has_gaussian(self) -> bool:
        return True

    def _concentrated(self) -> Increments:
        share = 1 if self._widest is None else round_up(self._widest, 8 + self.dimension**0.5)
        # No axis is narrower than the average one.
        share = jnp.where(share < self.dimension**-0.5, 1, share).astype(self.scale.dtype)
        return _Concentrated(times(self.scale, share), self._mean_distance())

    def _gaussian_tail(self, law: Increments, n: Array) -> Tail:
        return PowerTail(times(law._unit(), n**-0.5))

    def _mean_distance(self) -> Array:
        # For a vector, the root mean square stands in.
        return self.scale * (2 / math.sqrt(math.pi) if self.dimension == 1 else math.sqrt(2))

    def _log_cosh(self, lam: Array) -> Array:
        return (lam * self.scale) ** 2

    def _diameter(self, p: Array | int) -> Array:
        return jnp.where(p == 2, round_up(math.sqrt(2) * self.scale, 8), self._infinite())


class _Concentrated(Increments):
    """A 1-Lipschitz function of a Gaussian vector has the MGF scale of the vector's widest axis."""

    widest: Array
    mean: Array

    def _scales(self, p: Array | int) -> dict[str, Array]:
        infinite = times(self.widest, jnp.full_like(self.widest, jnp.inf))
        others = {"mcdiarmid": infinite, "orlicz": jnp.where(p == 2, self.widest, infinite)}
        return others | {"subgaussian": self.widest, "minimum": self.widest}

    def _log_mgf(self, lam: Array) -> Array:
        return (lam * self.widest) ** 2 / 2

    def _mean_distance(self) -> Array:
        return self.mean

    def _unit(self) -> Array:
        return self.widest


def _read_covariance(covariance: ArrayLike) -> tuple[Flag, Values, Values]:
    """Whether it is valid, each coordinate's deviation, and that along the widest axis."""
    matrix = read64(in_one_order(covariance=(covariance, 0, 1))[0], "covariance", ndim=2)
    check_shape(matrix, (len(matrix),) * 2, "covariance", "a square matrix")
    valid, xp = check_finite(matrix, "covariance"), namespace(matrix)
    slack = 1e-5 * xp.abs(matrix).max()
    valid &= require(xp.abs(matrix - matrix.T) <= slack, "covariance must be symmetric")
    if xp is jnp:
        # A traced variance may have underflowed, though its root would not.
        matrix += 2 * len(matrix) * tiny(matrix) * jnp.eye(len(matrix), dtype=matrix.dtype)
    unit = or_one(without_gradient(xp.abs(matrix).max()))
    spectrum = xp.linalg.eigvalsh((matrix / unit + matrix.T / unit) / 2)
    valid &= require(spectrum >= -1e-5 * len(matrix), "covariance must be positive semidefinite")
    widest = root(spectrum[-1] * (1 + 2 * len(matrix) * eps(matrix))) * root(unit)
    return valid, root(xp.diagonal(matrix)), widest
