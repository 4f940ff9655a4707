"""Sampled Gaussian posteriors, seen from a learnt Gaussian reference.

In coordinates x where that reference is standard normal, level k of a chain is the hypothesis
x plus noise of variance v_k, shrunk by 1 / (1 + v_k). The noise grows from level to level, and the
last level is the reference's mean. The edge that leaves level k adds at most::

    E (s D / t + t E[d^2 | S] / (2 s)) / sqrt(n)

to the gap, where D is the divergence of the noisy posterior from the noisy reference, t is a free
slope, and s^2 is the mean of d^2 under the reference.

A singular posterior has an infinite D at v = 0. For a continuous loss the chain then starts at some
v_0 > 0, and the infinitely many levels below it, at v_0 q^j, are summed in closed form. They
all keep the reference of level 0, so that only the determinant in D grows.
"""

import math
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core import cast, eps, matmul, replace, round_up, working_dtype
from ..bounds import (
    SUBGAUSSIAN_LOSS,
    B_co,
    Bound,
    Params,
    Scope,
)
from ..gaussian import Normal, read_normal
from ..measures import safe_sqrt, unit_of
from ._form import SampledForm, log_slope, need, positive, tangent
from ._problem import SampledProblem

# q, and the least v_0: below that a factorization would see the covariance's rounding errors.
_TAIL_RATIO = 0.01
_LEAST_NOISE = 1e-7


class _Standardized(NamedTuple):
    """Posteriors in the reference's coordinates."""

    means: Array
    # [B, D], or [B, D, D].
    covariances: Array

    def divergence(self, noise: Array) -> Array:
        """Each posterior's divergence from the reference, after noise is added to both."""
        unit = 1 + noise
        if self.covariances.ndim == 2:
            variances = pivots = (self.covariances + noise) / unit
        else:
            noisy = (self.covariances + jnp.diag(noise)) / jnp.sqrt(jnp.outer(unit, unit))
            variances = jnp.diagonal(noisy, axis1=1, axis2=2)
            pivots = jnp.diagonal(jnp.linalg.cholesky(noisy), axis1=1, axis2=2) ** 2
        shifts, logs = self.means**2 / unit, jnp.log(pivots)
        margin = 16 * eps(logs) * (shifts + variances + jnp.abs(logs))
        return (shifts + variances - 1 - logs + margin).sum(1) / 2

    def mean_square(self, metric: Array) -> Array:
        """The mean of the squared norm of metric @ x under each posterior."""
        if metric.ndim == 1:
            return matmul(self.means**2 + self.covariances, metric**2)
        shifts = jnp.square(matmul(self.means, metric.T)).sum(1)
        if self.covariances.ndim == 2:
            return shifts + matmul(self.covariances, _column_squares(metric))
        return shifts + (self.covariances * matmul(metric.T, metric)).sum((1, 2))


class GaussianForm(SampledForm[B_co]):
    """One edge from the hypothesis to a loss of 0."""

    learning_rate: ClassVar = 0.05

    def refuse(self) -> None:
        need(self.problem, "scales")

    def given(self, logits: Any, normal: Any) -> Self:
        prior = read_normal(normal, self.problem._layout.size, definite=True)
        if self.problem._layout.full_covariance:
            prior = Normal(prior.mean, prior.matrix())
        return replace(self, given_prior=cast(prior, working_dtype(self.problem.n)))

    def init(self) -> Params:
        params = self.reference()
        return params | {"log_slopes": log_slope(self.divergence(params, self.pilot).mean())[None]}

    def divergence(self, params: Params, posteriors: tuple) -> Array:
        return self.standardize(params, posteriors).divergence(jnp.zeros_like(posteriors[0][0]))

    def terms(self, params: Params, posteriors: tuple) -> Array:
        divergences = self.divergence(params, posteriors)[:, None]
        costs = tangent(self.edge_bound(), divergences, 1, 1, self.slopes(params))
        return round_up(need(self.problem, "scales") * costs / jnp.sqrt(self.problem.n))

    def ceiling(self, params: Params) -> tuple[Array, Array]:
        return self.cut(1, need(self.problem, "scales") / self.slopes(params))

    def prior(self, params: Params) -> tuple[Array, Array]:
        if self.given_prior is not None:
            return tuple(self.given_prior)
        mean, root = self.frame(params)
        return self.origin() + mean, root**2 if root.ndim == 1 else matmul(root, root.T)

    def cut(self, ranges: int, additions: Array) -> tuple[Array, Array]:
        """The most that a draw's gap can be, with what the references add on such a draw."""
        extra, ends = additions.sum() / jnp.sqrt(self.problem.n), self.problem.loss_range
        # Float32 may have rounded the ends of a range that is far from 0.
        most = jnp.inf if ends is None else ranges * (jnp.ptp(ends) + eps(ends) * abs(ends).sum())
        return most + round_up(extra, 1024), jnp.zeros_like(extra)

    def origin(self) -> Any:
        """The point from which the posteriors' means are measured."""
        return 0 if self.problem._origin is None else self.problem._origin

    def reference(self) -> Params:
        """The pilot's moments as a fixed frame, so that the parameters that move have no unit."""
        if self.given_prior is not None:
            return {}
        means, covariances = self.pilot
        (rows, size), middle = means.shape, means[0] + (means - means[0]).mean(0)
        full = covariances.ndim == 3
        within = covariances.mean(0)
        variances = jnp.square(means - middle).mean(0) + (jnp.diag(within) if full else within)
        # A coordinate that never moves takes its unit from the others.
        unit = jnp.sqrt(jnp.where(variances > 0, variances, 1e-12 * variances.max() + 1e-30))
        # A search in float32 keeps this centre exactly. The shift makes up for its rounding.
        centre = _as_float32(self.origin() + middle)
        rest = (middle - (centre - self.origin())) / unit
        params = {"centre": centre, "basis": unit, "shift": rest, "log_deviations": 0 * unit}
        if not full:
            return params
        scaled, shrinkage = (means - middle) / unit, size / (size + rows)
        between = matmul(scaled.T, scaled) / rows
        between = (1 - shrinkage) * between + shrinkage * jnp.diag(jnp.diag(between))
        total = between + within / jnp.outer(unit, unit) + 1e-5 * jnp.eye(size, dtype=unit.dtype)
        basis = self._along_metric_axes(unit[:, None] * jnp.linalg.cholesky(total))
        shift = jnp.linalg.solve(basis / unit[:, None], rest)
        return params | {"basis": basis, "shift": shift, "shear": jnp.zeros_like(basis)}

    def _along_metric_axes(self, root: Array) -> Array:
        """A root of the same covariance along the metric's axes, each with its own noise."""
        if self.problem.metric is None or root.ndim == 1:
            return root
        lengths = jax.lax.stop_gradient(self.metric_in(root)[0])
        return matmul(root, jnp.linalg.eigh(matmul(lengths.T, lengths))[1])

    def frame(self, params: Params) -> tuple[Array, Array]:
        """The reference's mean less the origin, and a root of its covariance or of its diagonal."""
        if self.given_prior is not None:
            return self.given_prior.mean - self.origin(), self._along_metric_axes(
                self.given_prior.factor()
            )
        centre, basis = jax.lax.stop_gradient((params["centre"], params["basis"]))
        centre, deviations = centre - self.origin(), positive(params["log_deviations"])
        if basis.ndim == 1:
            return centre + basis * params["shift"], basis * deviations
        shear = jnp.tril(params["shear"], -1) / math.sqrt(len(basis))
        root = (basis + matmul(basis, shear)) * deviations
        return centre + matmul(basis, params["shift"]), root

    def standardize(self, params: Params, posteriors: tuple) -> _Standardized:
        (means, covariances), (mean, root) = posteriors, self.frame(params)
        if root.ndim == 1:
            return _Standardized((means - mean) / root, covariances / root / root)
        if covariances.ndim == 2:
            covariances = jax.vmap(jnp.diag)(covariances)
        elif self.allows_singular():
            covariances = _semidefinite(covariances)
        inverse = jnp.linalg.inv(root)
        covariances = matmul(matmul(inverse, covariances), inverse.T)
        return _Standardized(matmul(means - mean, inverse.T), covariances)

    def metric_in(self, root: Array) -> tuple[Array, Array]:
        """The metric on standard coordinates, in a unit at which its squares cannot underflow."""
        metric = need(self.problem, "metric")
        if root.ndim == 1:
            metric = metric * root
        else:
            metric = metric[:, None] * root if metric.ndim == 1 else matmul(metric, root)
        unit = jax.lax.stop_gradient(unit_of(jnp.abs(metric)))
        return metric / unit, unit


def _as_float32(values: Array) -> Array:
    """The values with float32's 23 binary places, in their own dtype."""
    return jax.lax.reduce_precision(values, jnp.finfo(values.dtype).nexp, 23)


def _semidefinite(covariances: Array) -> Array:
    """Covariances [B, D, D], with diagonals raised past any rounding to negative eigenvalues."""
    fixed = jax.lax.stop_gradient(covariances)
    variances = jnp.diagonal(fixed, axis1=1, axis2=2)
    deviations = jnp.sqrt(jnp.where(variances > 0, variances, 1))
    least = jnp.linalg.eigvalsh(fixed / deviations[:, :, None] / deviations[:, None])[:, :1]
    return covariances + jax.vmap(jnp.diag)(jnp.maximum(-least, 0) * variances)


def _column_squares(metric: Array) -> Array:
    return metric**2 if metric.ndim == 1 else (metric**2).sum(0)


class _Steps(NamedTuple):
    noise: Array
    # Each edge's E[d^2 | x] / s^2 is the squared norm of moves @ x, plus what the noise adds.
    moves: Array
    added: Array
    # Each edge's s, after the sum of the tail's if there is a tail.
    sizes: Array


def gaussian_chain(bound: Any, problem: SampledProblem) -> SampledForm:
    return (_OneEdge if problem.metric is None else _NoisyChain)(bound, problem)


class _OneEdge(GaussianForm[Bound]):
    """Without a metric a short step adds as much as a long one, so the chain takes only one."""

    def scope(self) -> Scope:
        return super().scope()._replace(assumptions=SUBGAUSSIAN_LOSS)

    def levels(self) -> int:
        return 1


class _NoisyChain(GaussianForm[Bound]):
    """The chain of ever noisier hypotheses that the top of this file describes."""

    learning_rate: ClassVar = 0.1

    def scope(self) -> Scope:
        extra = "; the loss is continuous in the hypothesis" if self.problem.continuous else ""
        return super().scope()._replace(assumptions=self.chain_assumptions() + extra)

    def refuse(self) -> None:
        """The metric is there, and the scales are optional."""

    def allows_singular(self) -> bool:
        return self.problem.continuous

    def default_steps(self) -> int:
        return 1000

    def init(self) -> Params:
        params, levels = self.reference(), self.levels()
        zeros = jnp.zeros((levels, self.problem._layout.size), self.problem.n.dtype)
        halvings = jnp.arange(levels, 0, -1, dtype=zeros.dtype)
        params |= {"log_noise": zeros - 12 * halvings[:, None] / max(levels, 4)}
        standard = self.standardize(params, self.pilot)
        divergences = jax.vmap(standard.divergence)(self._noise(params)).mean(1)
        return params | {"log_slopes": log_slope(self._with_tail(divergences))}

    def terms(self, params: Params, posteriors: tuple) -> Array:
        standard, steps = self.standardize(params, posteriors), self._steps(params)
        divergences = self._with_tail(jax.vmap(standard.divergence)(steps.noise))
        ratios = jax.vmap(standard.mean_square)(steps.moves) + steps.added[:, None]
        if self.problem.continuous:
            ratios = jnp.concatenate([jnp.ones_like(ratios[:1]), ratios])
        edge, slopes = self.edge_bound(), self.slopes(params)[:, None]
        terms = steps.sizes[:, None] * tangent(edge, divergences, 1, ratios, slopes)
        if self.problem.continuous:
            terms = terms[1:].at[0].add(terms[0])
        return round_up(terms.T / jnp.sqrt(self.problem.n), 256)

    def ceiling(self, params: Params) -> tuple[Array, Array]:
        return self.cut(2, self._steps(params).sizes / self.slopes(params))

    def _noise(self, params: Params) -> Array:
        """The variance that has been added by each level, [K, D]."""
        steps = jnp.exp(jnp.clip(params["log_noise"], -30, 15))
        first = steps[0] + _LEAST_NOISE if self.problem.continuous else 0
        return jnp.cumsum(steps.at[0].set(first), 0)

    def _with_tail(self, divergences: Array) -> Array:
        """The levels' divergences, after the tail's mean one if there is a tail."""
        if not self.problem.continuous:
            return divergences
        # Each level of the tail has at most this much more divergence than the one above it.
        growth = self.problem._layout.size * -math.log(_TAIL_RATIO) / 2
        return jnp.concatenate([divergences[:1] + growth / (1 - _TAIL_RATIO**0.5), divergences])

    def _steps(self, params: Params) -> _Steps:
        noise, (metric, unit) = self._noise(params), self.metric_in(self.frame(params)[1])
        gains = jnp.pad(1 / (1 + noise[1:]), ((1, 1), (0, 0)), constant_values=((1, 0), (0, 0)))
        drops, costs = gains[:-1] - gains[1:], _column_squares(metric)
        fresh = gains[1:] ** 2 * jnp.diff(noise, axis=0, append=noise[-1:])
        added = matmul(drops**2 * noise + fresh, costs)
        lengths = safe_sqrt(added + matmul(drops**2, costs))
        # Any positive s is valid, and the floor keeps the ratios finite.
        drops, added = drops / (lengths[:, None] + 1e-9), added / (lengths + 1e-9) ** 2
        sizes = jnp.where(costs.sum() > 0, unit * (lengths + 1e-9), 0)
        if (scale := self.problem.scales) is not None:
            # The last edge may end at a loss of 0, and then its scale is the same on every draw.
            # A branch makes one choice for the three, however the comparison is rounded.
            own = sizes.at[-1].set(scale), added.at[-1].set(1), drops.at[-1].set(0)
            far = sizes, added, drops
            sizes, added, drops = jax.lax.cond(scale < sizes[-1], lambda: own, lambda: far)
        if self.problem.continuous:
            first = unit * safe_sqrt(matmul(noise[:1], costs) * (1 - _TAIL_RATIO))
            sizes = jnp.concatenate([first / (1 - _TAIL_RATIO**0.5), sizes])
        return _Steps(noise, jax.vmap(lambda drop: metric * drop)(drops), added, sizes)
