"""A problem whose posterior is Gaussian, with a mean that is linear in Gaussian data."""

import math
from typing import Any, Self

import equinox as eqx
import jax
import numpy as np
from jax.typing import ArrayLike

from .._core import (
    Flag,
    Values,
    check_finite,
    check_nonnegative,
    check_positive,
    eps,
    namespace,
    read64,
    replace,
    require,
    storable,
    to_numpy,
)
from ..bounds import Problem
from ..measures import in_one_order, matrix_product, or_nan, or_one, root
from ._axes import (
    check_squares,
    eigenvalue_tolerance,
    eigh,
    independent_axes,
    read_semidefinite,
    read_vector,
)

# The optional constants, each with what to say when a bound lacks it.
_CONSTANTS = {
    "scale": "squared loss is not subgaussian; for a loss that is, pass scale=",
    "lipschitz": "squared loss is not Lipschitz; for a loss that is, pass lipschitz=",
    "lower_scale": "it is known for mean estimation only",
}


@storable("GaussianProblem")
class GaussianProblem(Problem):
    """A learner that draws W from N(mean + gain G, covariance), where the data G are N(0, I).

    The process gen(w, S) is centred and continuous in w, and for all real t::

        log E exp(t (gen(u, S) - gen(v, S)))  <=  t^2 (u - v)^T metric (u - v) / (2 n)

    :meth:`mean_estimation` and :meth:`linear_regression` work all this out for squared loss.
    Each square matrix may be singular, and may be given by its diagonal or as a multiple of I.
    pandas arguments are matched by their labels, in the order of the first.

    Args:
        gain: shape [D, M]. For data of covariance L L^T and a linear learner A, it is A L.
        covariance: of the posterior, shape [D, D]; 0 for a deterministic learner.
        metric: the quadratic form above, shape [D, D].
        n: the sample size.
        mean: E W, shape [D] or one number.
        scale: an MGF scale that the loss has at every w. The bounds that use no metric need it.
        lipschitz: an L such that, at every z, the loss changes by at most L times the distance
            in the metric. :class:`Wasserstein` needs it.
        gap: E gen, if you know it. No bound reads it, but :func:`tighten` refuses to report a
            value under it.
        exchangeable: a promise of two things, which :meth:`per_sample` needs. G is the
            standardized sum of n independent N(0, I) samples Z_i. And gen(w, S) is a mean of
            one-sample terms, (g(w, Z_1) + ... + g(w, Z_n)) / n, as it is for any loss of one
            sample. Without the second, a per-sample bound can be under the gap.

    Attributes:
        axes, signal, noise: W = mean + axes @ (signal * X + noise * N), where X (a function of
            the data) and N are independent and N(0, I).
        lengths: each axis' length in the metric.

    >>> problem = jb.GaussianProblem([[0.1]], covariance=0.01, metric=1.0, n=100, scale=0.5)
    >>> print(f"{problem.mutual_information():.4f} {jb.MutualInformation()(problem):.4f}")
    0.3466 0.0416
    """

    mean: Values
    axes: Values
    signal: Values
    noise: Values
    lengths: Values
    n: Values
    scale: Values | None
    lipschitz: Values | None
    # The subgaussian scale of the lower tail of loss(W, Z), for independent W and Z.
    lower_scale: Values | None = eqx.field(repr=False)
    gap: Values | None
    exchangeable: bool = eqx.field(static=True)

    def __init__(
        self,
        gain: ArrayLike,
        covariance: ArrayLike,
        metric: ArrayLike,
        n: ArrayLike = 1,
        *,
        mean: ArrayLike = 0.0,
        scale: ArrayLike | None = None,
        lipschitz: ArrayLike | None = None,
        gap: ArrayLike | None = None,
        exchangeable: bool = False,
    ) -> None:
        gain, covariance, metric, mean = in_one_order(
            gain=(gain, 0), covariance=(covariance, 0, 1), metric=(metric, 0, 1), mean=(mean, 0)
        )
        matrix, count = read64(gain, "gain", 2), read64(n, "n", 0)
        centre = read_vector(mean, "mean", len(matrix))
        noise_valid, noise = read_semidefinite(covariance, "covariance", len(matrix))
        valid, form = read_semidefinite(metric, "metric", len(matrix))
        valid &= noise_valid & check_finite(matrix, "gain") & check_squares(matrix, "gain")
        if exchangeable:
            valid &= require(count >= 1, "n must be at least 1")
        fields = independent_axes(matrix, noise, form)
        for name, value in {"scale": scale, "lipschitz": lipschitz, "gap": gap}.items():
            if value is not None:
                fields[name] = read64(value, name, 0)
                valid &= check_finite(fields[name], name)
        self._fill(valid, fields | {"mean": centre, "n": count, "exchangeable": bool(exchangeable)})

    def _fill(self, valid: Flag, fields: dict[str, Any]) -> Self:
        fields["n"] = or_nan(valid, fields["n"])
        arrays = jax.tree.map(lambda x: np.asarray(x) if isinstance(x, np.generic) else x, fields)
        vars(self).update(dict.fromkeys((*_CONSTANTS, "gap")) | {"exchangeable": False} | arrays)
        self._valid()
        return self

    @classmethod
    def mean_estimation(
        cls,
        covariance: ArrayLike,
        n: ArrayLike,
        *,
        mean: ArrayLike = 0.0,
        ridge: ArrayLike = 0.0,
        beta: ArrayLike = math.inf,
        noise: ArrayLike = 0.0,
    ) -> "GaussianProblem":
        """The loss is the squared distance from w to z, for n samples of N(mean, covariance).

        By default W is the sample mean. E gen = 2 trace(covariance) / (n (1 + ridge)).

        Args:
            covariance: of one sample: a number, a diagonal [D] or a matrix [D, D].
            n: the sample size.
            mean: of one sample, shape [D] or one number.
            ridge: the learner's objective is the empirical risk plus ridge times w^T w.
            beta: W is drawn in proportion to exp(-beta * objective). At inf it is the minimizer.
            noise: the standard deviation of Gaussian noise that is added to each coordinate.

        >>> print(f"{jb.GaussianProblem.mean_estimation([1, 4], 100, beta=50).true_gap():.2f}")
        0.10
        """
        covariance, mean = in_one_order(covariance=(covariance, 0, 1), mean=(mean, 0))
        given, count = read64(covariance, "covariance"), read64(n, "n", 0)
        size = len(given) if given.ndim else read64(mean, "mean").size
        centre = read_vector(mean, "mean", size)
        valid, matrix = read_semidefinite(given, "covariance", size)
        valid &= check_finite(centre, "mean") & check_finite(count, "n")
        valid &= require(count >= 1, "n must be at least 1")
        xp = namespace(matrix, count, centre, ridge, beta, noise)
        if given.ndim < 2:
            variances, axes = xp.diagonal(matrix), np.eye(size, dtype=matrix.dtype)
        else:
            variances, axes = eigh(matrix)
            error = eigenvalue_tolerance(variances) * variances[-1]
            # The axes that are kept are raised by enough to cover those that are dropped.
            variances = xp.where(variances > error, variances + size * error, 0)

        learner_valid, penalty, *randomness = _read_learner(ridge, beta, noise)
        inverse = 1 / (xp.ones_like(variances) + penalty)
        deviations = _deviations(inverse, *randomness)
        signal = root(variances) / root(count) * inverse
        # With W and Z independent, W - Z is Gaussian. The lower tail of its squared norm is
        # subgaussian, and the scale is the standard deviation.
        spread = signal**2 + deviations**2 + variances
        # 1 - inverse would lose a small ridge, which a large mean multiplies.
        bias = penalty * inverse * matrix_product(centre, axes)
        # In this unit the squared variances neither underflow nor overflow.
        unit = or_one(spread.max())
        squares = spread / unit * (2 * (spread / unit) + 4 * (bias / root(unit)) ** 2)
        fields = {
            "mean": centre * inverse,
            "axes": axes,
            "signal": signal,
            "noise": deviations,
            "lengths": 2 * root(variances),
            "n": count,
            "gap": 2 * xp.trace(matrix) * inverse[0] / count,
            "lower_scale": unit * root(xp.sum(squares)),
            "exchangeable": True,
        }
        return object.__new__(cls)._fill(valid & learner_valid, fields)

    @classmethod
    def linear_regression(
        cls,
        design: ArrayLike,
        variance: ArrayLike = 1.0,
        *,
        weights: ArrayLike = 0.0,
        ridge: ArrayLike = 0.0,
        beta: ArrayLike = math.inf,
        noise: ArrayLike = 0.0,
    ) -> "GaussianProblem":
        """Squared loss on a fixed design, with labels drawn from N(design @ weights, variance I).

        The risk is taken on fresh labels at the same rows. By default W is the least-squares fit.
        E gen = 2 variance trace(H) / n, with H the hat matrix.

        Args:
            design: shape [n, D]. With dependent columns it needs a positive ridge.
            variance: of each label.
            weights: the true weights, shape [D] or one number. They move only E W.
            ridge, beta, noise: as in :meth:`mean_estimation`.

        >>> design = np.vander(np.linspace(-1, 1, 50), 3)
        >>> print(f"{jb.GaussianProblem.linear_regression(design).true_gap():.2f}")
        0.12
        """
        design, weights = in_one_order(design=(design, 1), weights=(weights, 0))
        features, label_variance = read64(design, "design", 2), read64(variance, "variance", 0)
        n, size = features.shape
        truth = read_vector(weights, "weights", size)
        valid = check_finite(features, "design") & check_nonnegative(label_variance, "variance")
        valid &= check_finite(truth, "weights") & check_squares(features.reshape(1, -1), "design")
        xp = namespace(features, label_variance, truth, ridge, beta, noise)

        curvatures, axes = eigh(matrix_product(features.T, features) / n)
        error = eigenvalue_tolerance(curvatures) * curvatures[-1]
        spanned = np.arange(size) >= size - n
        message = "design has dependent columns, or nearly so: pass a larger ridge, or rescale them"
        learner_valid, penalty, *randomness = _read_learner(ridge, beta, noise)
        valid &= require(xp.where(spanned, curvatures, 0)[0] + penalty > error, message)
        exact = xp.where(spanned, xp.maximum(curvatures, 0), 0)
        # The gap grows with each curvature, so rounding raises them.
        curvatures = xp.where(spanned, exact + error, 0)

        inverse, fitted = 1 / (curvatures + penalty), exact / (exact + penalty)
        fields = {
            "mean": matrix_product(axes, fitted * matrix_product(truth, axes)),
            "axes": axes,
            # The roots come first, since a product of two variances can underflow.
            "signal": root(label_variance) / n**0.5 * (root(curvatures) * inverse),
            "noise": _deviations(inverse, *randomness),
            "lengths": 2 * root(label_variance) * root(curvatures),
            "n": np.array(n, label_variance.dtype),
            "gap": 2 * label_variance * xp.sum(fitted) / n,
        }
        return object.__new__(cls)._fill(valid & learner_valid, fields)

    def true_gap(self, *, absolute: bool = False) -> Any:
        """The exact E gen(W, S)."""
        if absolute:
            raise ValueError("a GaussianProblem does not know its E|gen|")
        if self.gap is None:
            raise ValueError("the problem has no gap: pass gap=")
        return self.gap + 0 * self.n  # An invalid problem gives NaN.

    def mutual_information(self) -> Any:
        """I(W; S) in nats. It is +inf if the data move W along an axis that has no noise."""
        xp = namespace(self)
        ratio = self.signal / xp.where(self.noise == 0, 1, self.noise)
        terms = xp.where((self.noise == 0) & (self.signal != 0), xp.inf, xp.log1p(ratio**2))
        return xp.where(self.n > 0, xp.sum(terms) / 2, xp.inf)

    def per_sample(self) -> "GaussianProblem":
        """The channel from one of the n samples to W: n = 1, and the same E gen.

        The other samples act as noise, so its information is finite, and its bounds are tighter.
        They hold only if gen is a mean of one-sample terms, and their `assumptions` say so.
        """
        if not self.exchangeable:
            raise ValueError(
                "the samples are not exchangeable, so there is no per-sample view: it needs "
                "exchangeable=True, and gen to be a mean of one-sample terms"
            )
        noise = root(self.noise**2 + self.signal**2 * (1 - 1 / self.n))
        one = namespace(self.n).asarray(0 * self.n + 1)
        return replace(self, signal=self.signal / root(self.n), noise=noise, n=one)

    def _least_gap(self) -> float:
        # The gap may have been rounded.
        return -math.inf if self.gap is None else float(self.gap - 1e-4 * abs(self.gap))

    def _need(self, name: str) -> Values:
        if getattr(self, name) is None:
            raise ValueError(_CONSTANTS[name])
        return getattr(self, name)

    def _valid(self) -> Flag:
        valid = check_positive(self.n, "n")
        for name in ("mean", "axes", "signal", "noise", "lengths"):
            valid &= check_finite(getattr(self, name), name)
        for name in _CONSTANTS:
            if getattr(self, name) is not None:
                valid &= check_nonnegative(getattr(self, name), name)
        return valid

    def _for_certificate(self) -> Self:
        wide = jax.tree.map(lambda x: np.asarray(x, np.float64), to_numpy(self))
        if all(leaf.dtype == np.float64 for leaf in jax.tree.leaves(self)):
            return wide
        margin = 16 * eps(np.float32(0))
        grown = {name: getattr(wide, name) for name in ("signal", "lengths", *_CONSTANTS)}
        grown = jax.tree.map(lambda x: np.asarray(x * (1 + margin)), grown)
        return replace(wide, **grown, noise=wide.noise * (1 - margin))

    def _without_truth(self) -> Self:
        return replace(self, gap=None)


def _read_learner(ridge: Any, beta: Any, noise: Any) -> tuple[Flag, Values, Values, Values]:
    ridge, beta = read64(ridge, "ridge", 0), read64(beta, "beta", 0)
    noise = read64(noise, "noise", 0)
    valid = check_nonnegative(ridge, "ridge") & check_nonnegative(noise, "noise")
    return valid & require(beta > 0, "beta must be positive"), ridge, beta, noise


def _deviations(inverse: Values, beta: Values, noise: Values) -> Values:
    """The posterior's standard deviation along each axis, from 1 / (curvature + ridge)."""
    return root(inverse / 2 * (1 / beta) + noise**2)
