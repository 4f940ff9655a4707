"""`OrliczChain` on finite problems."""

from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from ..bounds import OrliczChain, Params, form_of
from ..measures import ORLICZ_PER_SCALE, psi_terms
from ._dense import DenseForm
from ._problem import FiniteProblem


@form_of(OrliczChain, FiniteProblem)
class _Finite(DenseForm[OrliczChain]):
    referenced: ClassVar = True

    def level_costs(self, plans: Array, params: Params) -> Array:
        reference = self.log_reference(plans, params)
        masses = self.mean(psi_terms(plans, reference[:, None])) + jnp.exp(reference)
        factor = ORLICZ_PER_SCALE * jnp.sqrt((1 if self.bound.sharp else 2) / self.problem.n)
        return factor * jnp.sum(masses * self.problem.metric, (1, 2))
