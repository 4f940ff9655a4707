"""What the forms on Gaussian problems share: standard units, a user's prior, an edge's bound."""

import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import Values, check_finite, is_traced, matmul, require, round_up, tiny
from ..bounds import (
    B_co,
    Bound,
    Form,
    GeodesicChain,
    HypothesisInformation,
    OrliczChain,
    Params,
    Scope,
    StochasticChain,
)
from ..measures import ORLICZ_PER_SCALE, negligible, safe_divide, safe_sqrt
from ._axes import read_semidefinite
from ._problem import GaussianProblem

_CONTINUOUS_INCREMENTS = (
    "Gaussian data; each difference of losses has its MGF scale; the gap is continuous in w"
)
_ONE_SAMPLE = "; gen is the mean of one term for each sample, the same function of w and the sample"
# The trapezoid rule of `mean_root`, and the totals of the nodes below and above its table.
_STEP = 0.75
_NODES = np.exp(_STEP * np.arange(-12, 21))
_FACTOR = (1 + 1e-6) * _STEP / math.sqrt(4 * math.pi)
_BELOW = _FACTOR * math.sqrt(_NODES[0]) / math.expm1(_STEP / 2)
_ABOVE = _FACTOR / math.sqrt(_NODES[-1]) / math.expm1(_STEP / 2)


class Normal(NamedTuple):
    """A mean [D], and a covariance [D, D] or its diagonal [D]."""

    mean: Values
    covariance: Values

    def matrix(self) -> Array:
        return jnp.diag(self.covariance) if self.covariance.ndim == 1 else self.covariance

    def factor(self) -> Array:
        """The covariance's Cholesky factor, or its diagonal. It holds NaN if there is none."""
        if self.covariance.ndim == 2:
            return jnp.linalg.cholesky(self.covariance)
        return jnp.sqrt(jnp.where(self.covariance > 0, self.covariance, jnp.nan))


def read_normal(normal: tuple[Any, Any] | None, size: int, *, definite: bool) -> Normal:
    """The prior of `Bound.with_prior`, on a problem with `size` coordinates."""
    if normal is None:
        raise ValueError(
            "the hypotheses are continuous, so prior must be a Gaussian: give a dict with its "
            '"mean" and "covariance", or a family that returns one'
        )
    name, (mean, covariance) = "the prior's covariance", normal
    centre = mean + np.zeros(size, mean.dtype) if mean.ndim == 0 else mean
    if centre.shape != (size,) or covariance.shape not in ((), (size,), (size, size)):
        raise ValueError(
            f"prior must have a mean of shape ({size},) and a covariance of shape ({size},) or "
            f"({size}, {size}), or numbers for them, but has {mean.shape} and {covariance.shape}"
        )
    if covariance.ndim < 2:
        covariance = covariance + np.zeros(size, covariance.dtype)
    if not is_traced(normal):
        check_finite(centre, "the prior's mean")
        _check_covariance(np.asarray(covariance, np.float64), name, definite)
    return Normal(centre, covariance)


def _check_covariance(covariance: np.ndarray, name: str, definite: bool) -> None:
    check_finite(covariance, name)
    if covariance.ndim == 1:
        require(covariance >= 0, f"{name} must be positive semidefinite")
        regular = covariance.all()
    else:
        read_semidefinite(covariance, name, len(covariance))
        regular = np.linalg.slogdet(covariance)[0] > 0
    require(regular or not definite, f"{name} is singular, so the divergence from it is infinite")


class Standard(NamedTuple):
    """W along its axes, scaled to unit variance: sqrt(informed) X + noise N on each."""

    # The share of each axis' variance that the data explain.
    informed: Array
    noise: Array
    # Each axis' part of the mean squared distance from W to E W. They sum to 1.
    weights: Array
    # The root of that mean squared distance, over the root of n.
    unit: Array

    def information(self, seen: Any, hidden: Any) -> Array:
        """I(Y; S), for a Y that explains the fraction `seen` = 1 - `hidden` of each axis."""
        rest = self.noise**2 + self.informed * hidden
        return jnp.log1p(self.informed * seen / rest).sum(-1) / 2

    def with_noise(self) -> tuple[Array, "Standard"]:
        """Whether I(W; S) is finite, and a stand-in that is safe to evaluate if it is not."""
        least, squares = negligible(self.noise), self.noise**2
        # XLA may round two uses of one comparison differently, so the two thresholds differ.
        stand_in = jnp.where(squares > least, self.noise, 1)
        return (squares > 2 * least).all(), self._replace(noise=stand_in)


class GaussianForm(Form[B_co, GaussianProblem]):
    # The user's prior.
    fixed: Normal | None = None

    assumptions: ClassVar[str] = _CONTINUOUS_INCREMENTS

    def scope(self) -> Scope:
        per_sample = self.problem.exchangeable and float(self.problem.n) == 1
        return Scope(self.bound.target, self.assumptions + (_ONE_SAMPLE if per_sample else ""))

    def prior(self, params: Params) -> dict[str, Array] | None:
        if self.fixed is None:
            return self.own_prior(params)
        return {"mean": self.fixed.mean, "covariance": self.fixed.matrix()}

    def own_prior(self, params: Params) -> dict[str, Array] | None:
        return None

    def standard(self, *, chained: bool = True) -> Standard:
        """The problem in standard units.

        A chain leaves alone the axes that the data do not move, and those that have no length
        add nothing to it. With `chained` neither kind has weight or information.
        """
        problem = self.problem
        matters = (problem.signal != 0) & ((problem.lengths != 0) | (not chained))
        signal, noise = jnp.where(matters, problem.signal, 0), jnp.where(matters, problem.noise, 1)
        deviation = jnp.hypot(signal, noise)
        spread = jnp.where(matters, deviation * jnp.abs(problem.lengths), 0)
        # Dividing by the largest keeps the squares within float32 in any unit of loss.
        largest = jax.lax.stop_gradient(spread.max())
        underflow = jnp.where(matters, tiny(spread), 0)
        squares = jnp.square(spread / jnp.where(largest > 0, largest, 1)) + underflow
        total = jnp.where(largest > 0, squares.sum(), 1)
        return Standard(
            # This is halved and divided by n before its root is taken, so its floor needs room.
            jnp.square(signal / deviation) + jnp.where(matters, negligible(spread), 0),
            jnp.abs(noise) / deviation,
            squares / total,
            largest * jnp.sqrt(total / problem.n),
        )

    def rounded(self, value: Array) -> Array:
        """`value` with its margin. No term cancels, but log1p and the sums over axes round."""
        return round_up(value, 64 + 4 * len(self.problem.signal) ** 0.5)

    def law(self, deviations: Array, shift: Any = 0.0) -> dict[str, Array]:
        """The Gaussian with these deviations and this shift, in standard units along each axis."""
        problem = self.problem
        axes = problem.axes * safe_sqrt(problem.signal**2 + problem.noise**2)
        factor = axes * deviations
        mean = problem.mean + jnp.sum(axes * shift, -1)
        return {"mean": mean, "covariance": matmul(factor, factor.T)}

    def point_prior(self) -> dict[str, Array]:
        """The point E W, but for the axes that a chain leaves alone."""
        return self.law(jnp.where(self.problem.signal == 0, 1, 0))


def mean_root(variances: Array, offset: Any = 0.0) -> tuple[Array, Array]:
    """E f(q) and each E f(q) (g_j^2 - 1), for q = offset + sum_j variances_j g_j^2.

    The g_j are independent and standard normal, and f(q) >= sqrt(q). Leading axes are batched.

    sqrt(q) is the integral over log t of (1 - exp(-t q)) / sqrt(4 pi t). By Poisson summation the
    trapezoid rule on the whole line errs by at most 3.3e-7 of it, for every q. In place of
    1 - exp(-t q), nodes below the table take t q and nodes above it 1. That gives a function f
    whose Gaussian moments are closed forms.
    """
    nodes = jnp.asarray(_NODES, variances.dtype)
    weights = _FACTOR / jnp.sqrt(nodes)
    total = variances.sum(-1, keepdims=True) + offset
    total += jnp.where(total > 0, tiny(total), 0)
    parts = safe_divide(variances, total)
    rates = 2 * parts[..., None] * nodes
    log_laplace = -jnp.log1p(rates).sum(-2) / 2 - nodes * safe_divide(offset + 0 * total, total)
    mean = _BELOW + _ABOVE - matmul(jnp.expm1(log_laplace), weights)
    tilts = jnp.exp(log_laplace)[..., None, :] * rates / (1 + rates)
    excess = 2 * _BELOW * parts + matmul(tilts, weights)
    return safe_sqrt(total[..., 0]) * mean, safe_sqrt(total) * excess


class EdgeBound(NamedTuple):
    """An edge of length d and divergence D adds factor E d (sqrt(D + shift) + constant)."""

    factor: float
    shift: float = 0.0
    constant: float = 0.0

    def relaxed(self, length: Array, information: Array) -> Array:
        """The bound by Cauchy-Schwarz, from the root of E d^2 and from E D."""
        return self.factor * length * (safe_sqrt(information + self.shift) + self.constant)

    def step(self, variances: Array, information: Array, slopes: Array) -> Array:
        """The bound where d^2 = sum_j variances_j g_j^2, and E[D | g] = E D + slopes (g^2 - 1).

        Cauchy-Schwarz is applied in two ways, and the smaller result is kept. A metric that mixes
        the axes gives no more: flipping an axis' sign changes neither the law nor D, and the root
        is concave, so the cross terms may be averaged out under it.
        """
        mean, excess = mean_root(variances)
        level = information + self.shift
        plain = safe_sqrt(variances.sum(-1)) * safe_sqrt(level)
        tilted = safe_sqrt(mean) * safe_sqrt(mean * level + jnp.sum(slopes * excess, -1))
        return self.factor * (jnp.minimum(plain, tilted) + self.constant * mean)

    def series(self, length: Array, log_ratio: Any, information: Array, growth: Array) -> Array:
        """All steps i = 0, 1, ..., if each is exp(-log_ratio) times as long as the one before it.

        Step i has information at most `information` + i `growth`. The root is concave, so the
        mean i may stand for all.
        """
        mean_index = 1 / jnp.expm1(log_ratio)
        return self.relaxed(length * (1 + mean_index), information + growth * mean_index)


DONSKER_VARADHAN = EdgeBound(math.sqrt(2))


def edge_bound_of(bound: Bound) -> EdgeBound:
    """How the bound's theorem bounds one edge. None is below Donsker-Varadhan's."""
    if isinstance(bound, StochasticChain):
        shift, constant = (math.log(2), 0) if bound.sharp else (0, 2 if bound.relaxed else 1)
    elif isinstance(bound, GeodesicChain):
        shift, constant = (math.log(2), 1) if bound.sharp else (0, 2)
    elif isinstance(bound, OrliczChain):
        # The reference is the pair's own law, and sqrt(D + log 2) bounds each edge's psi term.
        shift, constant = math.log(2), 1
    elif isinstance(bound, HypothesisInformation) and bound.absolute:
        # An absolute value at most doubles the moment generating function.
        return DONSKER_VARADHAN._replace(shift=math.log(2))
    else:
        return DONSKER_VARADHAN
    # These use the psi_2 metric, and as printed they have an extra sqrt(2).
    return EdgeBound(ORLICZ_PER_SCALE * (1 if bound.sharp else math.sqrt(2)), shift, constant)
