"""Bounds that form each sampled posterior's couplings in full.

The couplings come from a rule: steps by the learnt kernels, then a rounded Sinkhorn plan to the
prior.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core import matmul, refuse_above, round_up
from ..bounds import B_co, Coupling, OrliczChain, Params, form_of, steps_within
from ..finite import MAX_DENSE
from ..measures import (
    ORLICZ_PER_SCALE,
    initial_kernels,
    level_widths,
    log_kernels,
    normalize,
    psi_terms,
    row_kernels,
    summation_margin,
)
from ..transport import scaled_coupling
from ._edges import EdgeForm, Edges
from ._form import SampledForm
from ._gaussian_chain import gaussian_chain
from ._problem import SampledProblem
from ._tangents import log_slope, positive

_SINKHORN_STEPS = 10


class _Dense(EdgeForm[B_co]):
    def refuse(self) -> None:
        hint = "lower batch_size, or use Chain(), which does not form them"
        refuse_above(self._entries(), MAX_DENSE, "the entries of a batch's couplings", hint)

    def _entries(self) -> int:
        return self.levels() * self.problem.batch_size * self.problem._layout.size**2

    def usual_steps(self) -> int:
        return steps_within(self._entries(), 500, 2e8, 50)

    def init(self) -> Params:
        marginal = self.pilot_statistics()[0]
        params = initial_kernels(self.metric(), marginal, level_widths(self.levels()))
        return params | {
            **self.free_prior(marginal),
            "log_references": jnp.zeros_like(params["log_kernels"]),
        }

    def plans(self, params: Params, posteriors: Array) -> Float[Array, "B K W W"]:
        logs, prior = log_kernels(params, self.metric()), self.prior(params)

        def rule(source: Array) -> Array:
            plans = []
            for kernel in row_kernels(logs[:-1]):
                plans.append(source[:, None] * kernel)
                source = matmul(source, kernel)
            return jnp.stack([*plans, scaled_coupling(source, prior, logs[-1], _SINKHORN_STEPS)])

        return jax.vmap(rule)(normalize(posteriors))

    def references(self, params: Params) -> Float[Array, "K W W"]:
        # They follow the prior's own plans, so they keep up as the kernels are learnt.
        prior = self.prior(params)
        usual = self.plans(params, prior[None])[0] + 1e-7 * jnp.outer(prior, prior)
        return usual * positive(params["log_references"])


class _Coupling(_Dense[Coupling]):
    def init(self) -> Params:
        marginal, entropy = self.pilot_statistics()
        zeros = jnp.zeros((2, len(marginal)), marginal.dtype)
        return super().init() | {"log_slopes": zeros + log_slope(entropy.sum()) / 2}

    def _edges(self, params: Params) -> Edges:
        rows, columns = jnp.sqrt(positive(2 * params["log_slopes"]))
        return Edges(self.metric(), self.references(params)[0], jnp.outer(rows, columns))

    def terms(self, params: Params, posteriors: Array) -> Array:
        plans = self.plans(params, posteriors)[:, 0]
        return self._edges(params).terms(plans)[:, None] / jnp.sqrt(self.problem.n)

    def ceiling(self, params: Params) -> tuple[Array, Array]:
        return self.cut(matmul(self.metric(), self.prior(params)), [self._edges(params)])


class _Orlicz(_Dense[OrliczChain]):
    def _log_references(self, params: Params) -> Array:
        return jax.nn.log_softmax(jnp.log(self.references(params)), axis=(1, 2))

    def _lengths(self) -> Array:
        factor = ORLICZ_PER_SCALE * (1 if self.bound.sharp else math.sqrt(2))
        margin = 1 + summation_margin(self.metric().ravel())
        return margin * factor * self.metric() / jnp.sqrt(self.problem.n)

    def terms(self, params: Params, posteriors: Array) -> Array:
        logs = self._log_references(params)
        masses = psi_terms(self.plans(params, posteriors), logs) + jnp.exp(logs)
        return (masses * self._lengths()).sum((2, 3))

    def ceiling(self, params: Params) -> tuple[Array, Array]:
        # A level's term is largest with all of its mass on one edge.
        logs, lengths = self._log_references(params), self._lengths()
        largest = (psi_terms(jnp.ones_like(logs), logs) * lengths).max((1, 2))
        most = largest.sum() + jnp.sum(jnp.exp(logs) * lengths)
        return round_up(most, 1024), jnp.zeros_like(most)


@form_of(Coupling, SampledProblem)
def _coupling(bound: Any, problem: SampledProblem) -> SampledForm:
    return (gaussian_chain if problem._layout.gaussian else _Coupling)(bound, problem)


@form_of(OrliczChain, SampledProblem)
def _orlicz(bound: Any, problem: SampledProblem) -> SampledForm:
    return (gaussian_chain if problem._layout.gaussian else _Orlicz)(bound, problem)
