"""`GeodesicChain` on finite problems."""

import math

import jax.numpy as jnp
from jaxtyping import Array

from .._core import tiny
from ..bounds import Form, GeodesicChain, Params, form_of
from ..measures import ORLICZ_PER_SCALE, kl_terms, safe_sqrt, summation_margin, unit_of
from ._dense import DenseForm
from ._problem import FiniteProblem
from ._wasserstein import OptimalPlans


class _Free(DenseForm[GeodesicChain]):
    def level_costs(self, plans: Array, params: Params) -> Array:
        unit = unit_of(self.problem.metric)
        metric = self.problem.metric / unit
        divergence = kl_terms(plans, self.mean(plans)[:, None] + tiny(plans)).sum((2, 3))
        divergence += summation_margin(self.problem.weights)
        length = safe_sqrt(jnp.sum(plans * metric**2, (2, 3)))
        if self.bound.sharp:
            costs = length * jnp.sqrt(divergence + math.log(2)) + jnp.sum(plans * metric, (2, 3))
        else:
            costs = math.sqrt(2) * length * (jnp.sqrt(divergence) + 2)
        return ORLICZ_PER_SCALE * unit / jnp.sqrt(self.problem.n) * self.mean(costs)


class _Optimal(OptimalPlans[GeodesicChain], _Free):
    def best_plans(self) -> Array:
        return self.plans_under(jnp.square(self.problem.metric / unit_of(self.problem.metric)))


@form_of(GeodesicChain, FiniteProblem)
def _finite(bound: GeodesicChain, problem: FiniteProblem) -> Form:
    return (_Free if bound.entropic else _Optimal)(bound, problem)
