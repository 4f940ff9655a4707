"""The chains on Gaussian problems: Markov chains of noisier copies of W, and the geodesic."""

import math
from typing import Any, ClassVar, Self, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core import eps, replace
from ..bounds import (
    B_co,
    Chain,
    Chained,
    Coupling,
    Form,
    GeodesicChain,
    Levelled,
    OrliczChain,
    Params,
    Settings,
    StochasticChain,
    Wasserstein,
    form_of,
    steps_within,
)
from ..measures import negligible, normalize, safe_divide, safe_sqrt
from ._form import DONSKER_VARADHAN, GaussianForm, Standard, edge_bound_of, mean_root, read_normal
from ._problem import GaussianProblem

_Bound = TypeVar("_Bound", bound=Levelled)


class _ChainForm(Chained, GaussianForm[B_co]):
    def given(self, logits: Any, normal: Any) -> Self:
        # A step between two laws that ignore the data has a mean gap of 0, so the value stays.
        return replace(self, fixed=read_normal(normal, len(self.problem.mean), definite=False))


@form_of(Chain, GaussianProblem)
@form_of(OrliczChain, GaussianProblem)
class _Markov(_ChainForm[_Bound]):
    """A Markov chain of Gaussian channels, which starts from W itself.

    Along each axis, Y_1, Y_2, ... are ever less noisy copies of W, and M_k = E[W | Y_k] is a
    martingale that leaves the variance exp(-u_k) unexplained. Level k of the chain is gain_k M_k.
    Past the last learnt level the unexplained variance falls geometrically, for ever. The bound
    sums those levels, which are its tail.
    """

    def init(self) -> Params:
        zeros = jnp.zeros((self.bound.levels, len(self.problem.signal)), self.problem.signal.dtype)
        # Each level halves the unexplained variance.
        return {
            "log_steps": zeros + math.log(math.log(2)),
            "shrinkage": zeros[1:],
            "tail_logit": zeros[0, 0],
        }

    def settings(self) -> Settings:
        steps = steps_within(self.bound.levels * self.problem.signal.size, 1000, 1e7, 300)
        return super().settings()._replace(steps=steps)

    def cost(self, variances: Array, information: Array, slopes: Array) -> Array:
        return edge_bound_of(self.bound).step(variances, information, slopes)

    def prior_variance(self) -> float:
        """That of the chain's end, in units of the marginal's."""
        return 0.0

    def shares(self, params: Params) -> Array:
        standard = self.standard()
        # The cap keeps each variance from underflowing; the tail takes over from there.
        cap = -math.log(negligible(standard.unit)) / 2
        depth = jnp.minimum(jnp.cumsum(jnp.exp(jnp.minimum(params["log_steps"], 6)), 0), cap)
        hidden, seen = jnp.exp(-depth), -jnp.expm1(-depth)
        before = _previous(depth)
        innovation, known = -jnp.exp(-before) * jnp.expm1(before - depth), -jnp.expm1(-before)

        # The finest level keeps the gain 1, which the tail goes on from.
        lost = jnp.concatenate([params["shrinkage"] * jnp.sqrt(hidden[:-1]), 0 * hidden[:1]])
        gain, rise = 1 - lost, _previous(lost) - lost
        variance = (gain**2 * innovation + rise**2 * known).at[0].add(self.prior_variance())
        slopes = (
            standard.informed * safe_divide((gain * innovation + rise * known) ** 2, variance) / 2
        )

        # The last row is the single step to W, which needs noise on every axis.
        finite, noisy = standard.with_noise()
        information = jnp.append(standard.information(seen, hidden), noisy.information(1, 0))
        variance = jnp.concatenate([variance, hidden[-1:]])
        slopes = jnp.concatenate([slopes, standard.informed * hidden[-1:] / 2])
        costs = self.cost(standard.weights * variance, information, slopes)
        tail = self._tail(standard, seen[-1], hidden[-1], params["tail_logit"])
        costs = costs.at[-1].set(jnp.where(finite & (costs[-1] < tail), costs[-1], tail))
        return self.rounded(standard.unit * costs[::-1])

    def _tail(self, standard: Standard, seen: Array, hidden: Array, logit: Array) -> Array:
        ratio, rest, log_ratio = _ratio_of(logit)
        length = safe_sqrt(rest * jnp.sum(standard.weights * hidden))
        information = standard.information(seen + rest * hidden, ratio * hidden)
        # Each axis' information is concave in the level's index, so its first slope bounds it.
        unseen = standard.informed * ratio * hidden
        growth = log_ratio * jnp.sum(unseen / (standard.noise**2 + unseen)) / 2
        return edge_bound_of(self.bound).series(length, log_ratio / 2, information, growth)

    def own_prior(self, params: Params) -> dict[str, Array]:
        return self.law(jnp.ones(())) if self.prior_variance() else self.point_prior()


@form_of(StochasticChain, GaussianProblem)
class _Stochastic(_Markov[StochasticChain]):
    def cost(self, variances: Array, information: Array, slopes: Array) -> Array:
        if self.bound.relaxed:
            return edge_bound_of(self.bound).relaxed(safe_sqrt(variances.sum(-1)), information)
        return super().cost(variances, information, slopes)

    def prior_variance(self) -> float:
        # As printed, the chain ends at an independent copy of W.
        return 0.0 if self.bound.sharp else 1.0


@form_of(Coupling, GaussianProblem)
class _OneStep(_ChainForm[Coupling]):
    def settings(self) -> Settings:
        return super().settings()._replace(solved=True)

    def shares(self, params: Params) -> Array:
        finite, noisy = self.standard().with_noise()
        cost = DONSKER_VARADHAN.step(noisy.weights, noisy.information(1, 0), noisy.informed / 2)
        return jnp.where(finite, self.rounded(noisy.unit * cost), jnp.inf)[None]

    def own_prior(self, params: Params) -> dict[str, Array]:
        return self.point_prior()


class _ToMarginal(GaussianForm[B_co]):
    def own_prior(self, params: Params) -> dict[str, Array]:
        return self.law(jnp.ones(()))


class _Optimal(Chained, _ToMarginal[GeodesicChain]):
    """An optimal pair lies on a line that moves with the data, so it determines the data."""

    def settings(self) -> Settings:
        return super().settings()._replace(solved=True)

    def shares(self, params: Params) -> Array:
        unit = self.standard().unit
        return jnp.full(self.bound.levels, jnp.where(unit > 0, jnp.inf, 0), unit.dtype)


class _Entropic(_ToMarginal[GeodesicChain], _ChainForm[GeodesicChain]):
    """Entropic couplings along the geodesic from the posterior to the marginal.

    In standard units it runs from N(a X, c^2) to N(0, 1) through N((1 - t) a X, (c + t (1 - c))^2).
    """

    def init(self) -> Params:
        zeros = jnp.zeros(self.bound.levels, self.problem.signal.dtype)
        return {"time_logits": zeros, "log_strengths": zeros, "tail_logit": zeros[0]}

    def shares(self, params: Params) -> Array:
        standard = self.standard()
        spans = normalize(jax.nn.softmax(params["time_logits"]) + eps(standard.unit))
        strengths = spans * jnp.exp(jnp.clip(params["log_strengths"], -20, 20))
        left = jnp.append(jnp.cumsum(spans[::-1])[::-1], 0)[:, None]
        times = jnp.append(0, jnp.cumsum(spans))[:, None]

        # The first coupling starts at the posterior, and is finite only if that has noise.
        finite, noisy = standard.with_noise()
        deviations = (standard.noise * left + times).at[0].set(noisy.noise)
        near, far = deviations[:-1], deviations[1:]
        # Entropic transport correlates the two noises by k, with k / (1 - k^2) = stiffness.
        stiffness = standard.weights * near * far / strengths[:, None]
        slack = 2 / (1 + jnp.hypot(1, 2 * stiffness))
        closeness = 1 + stiffness * slack
        squares = (
            spans[:, None] ** 2 * _squared_distances(standard) + 2 * near * far * slack / closeness
        )
        ratio = (spans[:, None] / (near * far)) ** 2 / slack
        ratio += 2 * left[:-1] * left[1:] / (near * far * closeness)
        information = jnp.log1p(standard.informed * ratio).sum(-1) / 2
        lengths = safe_sqrt((standard.weights * squares).sum(-1))
        costs = edge_bound_of(self.bound).relaxed(lengths, information)

        tail = self._tail(standard, spans[0], left[1, 0], params["tail_logit"])
        costs = costs.at[0].set(jnp.where(finite & (costs[0] < tail), costs[0], tail))
        return self.rounded(standard.unit * costs)

    def _tail(self, standard: Standard, time: Array, left: Array, logit: Array) -> Array:
        """The way from `time` back to 0, by Markov couplings at times that fall geometrically."""
        ratio, rest, log_ratio = _ratio_of(logit)
        span, inner = time * rest, time * ratio
        odds = inner / (left + span)
        # A step's squared length has a part that falls as the ratio squared, and a part that
        # falls as the ratio.
        fast = span * jnp.sum(standard.weights * (span * _squared_distances(standard) + 2 * odds))
        slow = 2 * span * jnp.sum(standard.weights * standard.noise)
        blur = standard.noise + inner
        information = jnp.log1p(standard.informed / blur**2).sum() / 2
        growth = log_ratio * jnp.sum(jnp.where(standard.informed > 0, inner / blur, 0))
        lengths = safe_sqrt(jnp.stack([fast, slow]))
        log_ratios = jnp.stack([log_ratio, log_ratio / 2])
        return edge_bound_of(self.bound).series(lengths, log_ratios, information, growth).sum()


@form_of(GeodesicChain, GaussianProblem)
def _geodesic(bound: GeodesicChain, problem: GaussianProblem) -> Form:
    return (_Entropic if bound.entropic else _Optimal)(bound, problem)


@form_of(Wasserstein, GaussianProblem)
class _Transport(Chained, _ToMarginal[Wasserstein]):
    assumptions: ClassVar = "Gaussian data; the loss is Lipschitz in the metric"

    def __check_init__(self) -> None:
        self.problem._need("lipschitz")

    def shares(self, params: Params) -> Array:
        standard = self.standard()
        # The mean length of the plan that is optimal for the squared distance.
        length = mean_root(standard.weights * _squared_distances(standard))[0]
        scale = self.problem._need("lipschitz") * standard.unit * jnp.sqrt(self.problem.n)
        return self.rounded(scale * length)[None]


def _squared_distances(standard: Standard) -> Array:
    """Each axis' E W_2(posterior, marginal)^2 = a^2 + (1 - c)^2, without cancellation."""
    return 2 * standard.informed / (1 + standard.noise)


def _previous(levels: Array) -> Array:
    return jnp.concatenate([jnp.zeros_like(levels[:1]), levels[:-1]])


def _ratio_of(logit: Array) -> tuple[Array, Array, Array]:
    """A ratio q in (0, 1), with 1 - q and -log q."""
    logit = jnp.clip(logit, jnp.log(eps(logit)), 8)
    return jax.nn.sigmoid(logit), jax.nn.sigmoid(-logit), jax.nn.softplus(-logit)
