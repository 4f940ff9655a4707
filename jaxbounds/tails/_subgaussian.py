"""Tail bounds on |gen| for a subgaussian loss."""

from typing import ClassVar, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core import Values, eps, round_up, storable, tiny
from ..bounds import Params, form_of
from ..measures import decorrelation_tail, kl_tail, psi_terms, safe_log, safe_sqrt, summation_margin
from ._base import ObservedBound, ObservedForm, relative_entropy
from ._problem import ONE_DRAW, POSTERIOR_MEAN, ObservedProblem


class _SubgaussianBound(ObservedBound):
    prior: Values | None = eqx.field(default=None, kw_only=True)

    assumptions: ClassVar = (
        "independent samples; each hypothesis' loss has the MGF scale; "
        "the hypotheses and the bound's arguments were fixed before the sample"
    )


@storable("tails.RelativeEntropy")
class RelativeEntropy(_SubgaussianBound):
    """The sharp form of Chu and Raginsky (2023), Theorem 6.

    With probability 1 - delta, for all posteriors P at once::

        <P, |gen|>  <=  scale sqrt((2 D(P || Q) - log(1 - theta) + 2 log(1 / delta)) / (theta n))

    It has no parameters, and its arguments must not depend on the sample.

    Args:
        delta: the probability of failure.
        prior: the law Q, shape [W]; uniform by default.
        theta: a number in (0, 1). The default is the best for a divergence of log W.

    >>> problem = jb.tails.ObservedProblem([0.8, 0.2], n=1000, loss_range=(0, 1))
    >>> result = jb.tighten(jb.tails.RelativeEntropy(delta=0.01), problem)
    >>> print(f"{result.value:.4f}", result.kind, result.delta)
    0.0574 confidence bound 0.01
    """

    theta: Values | None = eqx.field(default=None, kw_only=True)

    target: ClassVar = POSTERIOR_MEAN
    _fixed: ClassVar = {"prior": 1, "theta": 0}


@storable("tails.Decorrelation")
class Decorrelation(_SubgaussianBound):
    """Chu and Raginsky (2023), Theorem 6.

    With probability 1 - delta, for all posteriors P at once, with r = dP / dQ::

        <P, |gen|>  <=  scale sqrt(8 / (3 n)) (<P, sqrt(log(1 + r))> + 1 + sqrt(log(2 / delta)))

    :class:`RelativeEntropy` is smaller, unless a little of the posterior lies where the prior has
    very little. It has no parameters, and its arguments must not depend on the sample.

    Args:
        delta: the probability of failure.
        prior: the law Q, shape [W]; uniform by default.
        sharp: False gives the paper's constant, 24 for 8/3.

    >>> problem = jb.tails.ObservedProblem([0.8, 0.2], n=1000, loss_range=(0, 1))
    >>> print(f"{jb.tails.Decorrelation(delta=0.01)(problem):.3f}")
    0.108
    """

    sharp: bool = eqx.field(default=True, static=True, kw_only=True)

    target: ClassVar = POSTERIOR_MEAN
    _fixed: ClassVar = {"prior": 1}


@storable("tails.SingleDraw")
class SingleDraw(_SubgaussianBound):
    """Chu and Raginsky (2023), Section 7.

    With probability 1 - delta over the sample and one draw W from the posterior::

        |gen(W, S)|  <=  scale sqrt(max(0, 2 log(r / delta) - log(1 - theta)) / (theta n))

    Here r = posterior[W] / prior[W], for the problem's `draw`. That must be the first and only
    draw. A problem without one gets the largest value that a draw could give. The bound has no
    parameters, and its arguments must not depend on the sample.

    Args:
        delta: the probability of failure.
        prior: shape [W]; uniform by default.
        theta: a number in (0, 1). The default is the best for log r = log W.
        sharp: False gives the paper's scale sqrt(6 / n) (sqrt(log(1 + r)) + sqrt(log(1 / delta))).

    >>> problem = jb.tails.ObservedProblem([0.8, 0.2], n=1000, loss_range=(0, 1), draw=1)
    >>> print(f"{jb.tails.SingleDraw(delta=0.01)(problem):.3f}")
    0.052
    """

    theta: Values | None = eqx.field(default=None, kw_only=True)
    sharp: bool = eqx.field(default=True, static=True, kw_only=True)

    target: ClassVar = ONE_DRAW
    _fixed: ClassVar = {"prior": 1, "theta": 0}


_Bound = TypeVar("_Bound", bound=_SubgaussianBound, covariant=True)


class _Subgaussian(ObservedForm[_Bound]):
    def __check_init__(self) -> None:
        self.scale()

    def scale(self) -> Array:
        return self.problem._need("scale")

    def log_prior(self) -> Array:
        """-inf where the prior misses some of the posterior."""
        prior = self.prior({})
        missed = (prior < tiny(prior)) & (self.posterior() > 0)
        return jnp.where(missed, -jnp.inf, safe_log(prior))


@form_of(RelativeEntropy, ObservedProblem)
class _RelativeEntropy(_Subgaussian[RelativeEntropy]):
    def value(self, params: Params) -> Array:
        divergence, delta = relative_entropy(self.posterior(), self.prior(params)), self.bound.delta
        return kl_tail(divergence, self.scale(), self.problem.n, delta, self.theta(delta))


@form_of(Decorrelation, ObservedProblem)
class _Decorrelation(_Subgaussian[Decorrelation]):
    def value(self, params: Params) -> Array:
        terms, problem = psi_terms(self.posterior(), self.log_prior()), self.problem
        mean = terms.sum() * (1 + summation_margin(terms))
        return decorrelation_tail(
            mean, self.scale(), problem.n, self.bound.delta, sharp=self.bound.sharp
        )


@form_of(SingleDraw, ObservedProblem)
class _SingleDraw(_Subgaussian[SingleDraw]):
    def _each_draw(self) -> Array:
        posterior, delta = self.posterior(), self.bound.delta
        logs = jnp.log(jnp.maximum(posterior, tiny(posterior))), self.log_prior()
        # The logs cancel each other, and log delta too.
        size = 1 + jnp.abs(logs[0]) + jnp.abs(logs[1]) - jnp.log(delta)
        log_ratio = logs[0] - logs[1] + (summation_margin(posterior) + 128 * eps(size)) * size
        if self.bound.sharp:
            theta = self.theta(delta)
            root = safe_sqrt((2 * (log_ratio - jnp.log(delta)) - jnp.log1p(-theta)) / theta)
        else:
            root = jnp.sqrt(6) * (safe_sqrt(jax.nn.softplus(log_ratio)) + jnp.sqrt(-jnp.log(delta)))
        return round_up(self.scale() * root / jnp.sqrt(self.problem.n))

    def value(self, params: Params) -> Array:
        if self.problem.draw is None:
            return self._each_draw().max()
        return self._each_draw()[jnp.round(self.problem.draw).astype(jnp.int32)]

    def mean_value(self, params: Params) -> Array:
        return jnp.sum(self.posterior() * self._each_draw())
