"""The bounds on sampled posteriors that need no metric."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core import round_up
from ..bounds import B_co, Decorrelation, HypothesisInformation, MutualInformation, Params
from ..measures import ORLICZ_PER_SCALE, kl_terms, normalize, psi_terms, summation_margin
from ._form import Edges, FiniteForm, SampledForm, entropies, log_slope, need, positive, register
from ._gaussian import GaussianForm


class _ScaledForm(FiniteForm[B_co]):
    learning_rate: ClassVar = 0.05

    def refuse(self) -> None:
        need(self.problem, "scales")


class _Mutual(_ScaledForm[B_co]):
    """One edge from each hypothesis to a loss of 0, all with one scale and one slope."""

    def scales(self) -> Array:
        return jnp.full_like(scales := need(self.problem, "scales"), scales.max())

    def init(self) -> Params:
        marginal, entropy = self.from_prior()
        return self.free_prior(marginal) | {"log_slopes": log_slope(entropy.sum())}

    def from_prior(self) -> tuple[Array, Array]:
        """The pilot's marginal, and each mass's entropy relative to the first prior."""
        marginal, entropy = self.pilot_statistics()
        if self.given_prior is not None:
            entropy = kl_terms(self.pilot, self.given_prior).mean(0)
        return marginal, entropy

    def edges(self, params: Params) -> Edges:
        # With an absolute value the slopes are above 1, which the ceiling relies on.
        return Edges(self.scales(), self.prior(params), self.slopes(params))

    def terms(self, params: Params, posteriors: Array) -> Array:
        costs = self.edges(params).terms(normalize(posteriors), self.edge_bound())
        return costs[:, None] / jnp.sqrt(self.problem.n)

    def ceiling(self, params: Params) -> tuple[Array, Array]:
        return self.cut(self.scales(), [self.edges(params)])


class _PerHypothesis(_Mutual[HypothesisInformation]):
    def scales(self) -> Array:
        return need(self.problem, "scales")

    def init(self) -> Params:
        marginal, entropy = self.from_prior()
        # A hypothesis that the pilot has hardly seen starts from the common divergence.
        few = 4 / len(self.pilot)
        slopes = log_slope((entropy + few * entropy.sum()) / (marginal + few))
        return self.free_prior(marginal) | {"log_slopes": slopes}


class _Decorrelation(_ScaledForm[Decorrelation]):
    def init(self) -> Params:
        marginal = self.pilot_statistics()[0]
        mean = self._integrands(
            self.pilot, marginal if self.given_prior is None else self.given_prior
        ).mean()
        return self.free_prior(marginal) | {"log_tangent": jnp.log(mean + 1e-3)}

    def _integrands(self, posteriors: Array, prior: Array) -> Array:
        if self.bound.relaxed:
            return entropies(posteriors, prior).sum(-1)
        return psi_terms(posteriors, jnp.log(prior)).sum(-1)

    def terms(self, params: Params, posteriors: Array) -> Array:
        integrands = self._integrands(normalize(posteriors), self.prior(params))
        return _combined(self, params, integrands)[:, None]

    def ceiling(self, params: Params) -> tuple[Array, Array]:
        # The largest term is that of a point mass on the prior's least likely hypothesis.
        prior = self.prior(params)
        # The gradient of min is 0 / 0 where XLA computes the array twice and rounds it differently.
        surprise = jnp.log(1 + 1 / prior[jnp.argmin(prior)])
        most = _combined(self, params, surprise if self.bound.relaxed else jnp.sqrt(surprise))
        return round_up(most, 1024), jnp.zeros_like(most)


class _GaussianDecorrelation(GaussianForm[Decorrelation]):
    """Each draw's psi term is at most sqrt(D + log 2)."""

    def init(self) -> Params:
        params = self.reference()
        return params | {"log_tangent": jnp.log(self._integrands(params, self.pilot).mean() + 1e-3)}

    def _integrands(self, params: Params, posteriors: tuple) -> Array:
        divergence = self.divergence(params, posteriors)
        return divergence if self.bound.relaxed else jnp.sqrt(divergence + math.log(2))

    def terms(self, params: Params, posteriors: tuple) -> Array:
        return _combined(self, params, self._integrands(params, posteriors))[:, None]

    def ceiling(self, params: Params) -> tuple[Array, Array]:
        return self.cut(1, ORLICZ_PER_SCALE * need(self.problem, "scales"))


def _combined(form: SampledForm[Decorrelation], params: Params, integrands: Array) -> Array:
    """The bound is concave in the mean that it needs, so any tangent to it is a bound too."""
    scales, point = need(form.problem, "scales"), positive(params["log_tangent"])
    value, slope = jax.value_and_grad(form.bound._combine, 2)(scales.max(), form.problem.n, point)
    return (value + slope * (integrands - point)) * (1 + 4 * summation_margin(scales.ravel()))


register(MutualInformation, finite=_Mutual, gaussian=GaussianForm)
# Gaussian hypotheses share one slope, which by Jensen's inequality can only raise the bound.
register(HypothesisInformation, finite=_PerHypothesis, gaussian=GaussianForm)
register(Decorrelation, finite=_Decorrelation, gaussian=_GaussianDecorrelation)
