"""The bounds on finite problems that use no metric."""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core import eps, matmul, round_up, tiny
from ..bounds import (
    B_co,
    Decorrelation,
    HypothesisInformation,
    MutualInformation,
    Params,
    Settings,
    form_of,
)
from ..measures import (
    absolute_divergence,
    donsker_varadhan,
    information,
    log_ratio,
    logits_of,
    mass_and_entropy,
    negligible,
    normalize,
    psi_terms,
    safe_divide,
    safe_log,
    safe_sqrt,
    summation_margin,
)
from ._form import FiniteForm
from ._problem import FiniteProblem

_GAP = 1e-8
_MAX_ITERATIONS = 200


class _ScaledForm(FiniteForm[B_co]):
    def __check_init__(self) -> None:
        self.scales()

    def scales(self) -> Array:
        return self.problem._need("scales")


@form_of(MutualInformation, FiniteProblem)
class _Mutual(_ScaledForm[MutualInformation]):
    def __call__(self, params: Params) -> Array:
        root = safe_sqrt(2 * information(*self.laws()) / self.problem.n)
        return round_up(self.scales().max() * root)


@form_of(HypothesisInformation, FiniteProblem)
class _PerHypothesis(_ScaledForm[HypothesisInformation]):
    def __call__(self, params: Params) -> Array:
        mass, entropy = mass_and_entropy(*self.laws())
        if self.bound.absolute:
            entropy = mass * absolute_divergence(safe_divide(entropy, mass))
        return round_up(donsker_varadhan(self.scales(), mass, entropy, self.problem.n).sum())


@form_of(Decorrelation, FiniteProblem)
class _Decorrelation(_ScaledForm[Decorrelation]):
    def settings(self) -> Settings:
        return super().settings()._replace(solved=True)

    def init(self) -> Params:
        weights, posterior = self.laws()
        relaxed = self.bound.relaxed
        prior = matmul(weights, posterior) if relaxed else best_prior(weights, posterior)[0]
        return {"prior_logits": logits_of(prior)}

    def __call__(self, params: Params) -> Array:
        weights, posterior = self.laws()
        log_prior = jax.nn.log_softmax(params["prior_logits"])
        if self.bound.relaxed:
            terms = posterior * (safe_log(posterior) - jnp.where(posterior > 0, log_prior, 0))
        else:
            terms = psi_terms(posterior, log_prior)
        rows = jnp.where(weights > 0, terms.sum(-1), 0)
        scale = self.scales().max()
        value = self.bound._combine(scale, self.problem.n, matmul(weights, rows))
        return round_up(value) * (1 + summation_margin(weights))


def best_prior(
    weights: Array, posterior: Array, groups: Array | None = None, count: int = 1
) -> tuple[Array, Array]:
    """The q that minimizes f(q) = E sqrt(log(1 + posterior / q)), and a bound on f(q) - min f.

    f is convex, so with slopes = -df/dq the excess is at most max(slopes) - <q, slopes>. The fixed
    point q ~ q * slopes makes the slopes equal. Each slope falls as a power of its own q, between
    0.8 and 1.5; dividing the step by the power that the last one showed halves the iterations.

    With `groups`, the scenarios fall into `count` groups, and each has its own q and its own law.
    """

    def mean(values: Array) -> Array:
        if groups is None:
            return matmul(weights, values)
        return jax.ops.segment_sum(weights[:, None] * values, groups, count)

    def slopes_at(prior: Array) -> Array:
        reference = prior if groups is None else prior[groups]
        total = posterior + reference
        # Where the sum rounds the posterior away, the log is still at least posterior / total.
        spread = jnp.sqrt(total * jnp.maximum(total * log_ratio(total, reference), posterior))
        return mean(posterior * posterior / (spread + tiny(spread))) / (2 * prior)

    def unsettled(state: tuple) -> Array:
        *_, gap, steps = state
        return (gap > max(_GAP, 32 * eps(weights))) & (steps < _MAX_ITERATIONS)

    def step(state: tuple) -> tuple:
        proposal, last, last_slopes, _, steps = state
        prior = normalize(proposal + 4 * negligible(weights))
        slopes = slopes_at(prior) + tiny(prior)
        power = jnp.log(slopes / last_slopes) / jnp.log(last / prior)
        power = jnp.where((power > 0.8) & (power < 1.5) & (steps > 0), power, 1)
        logs = jnp.log(slopes)
        moves = (logs - jnp.average(logs, -1, prior / power, keepdims=True)) / power
        gap = jnp.max(slopes.max(-1) - (prior * slopes).sum(-1))
        return prior * jnp.exp(moves), prior, slopes, gap, steps + 1

    marginal = mean(posterior)
    start = (marginal, marginal, marginal, jnp.array(jnp.inf, weights.dtype), 0)
    _, prior, _, gap, _ = jax.lax.while_loop(unsettled, step, start)
    return prior, gap
