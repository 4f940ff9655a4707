"""`StochasticChain` on finite problems."""

import math
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from .._core import matmul, round_up
from ..bounds import Params, StochasticChain, form_of, steps_within
from ..measures import (
    ORLICZ_PER_SCALE,
    initial_kernels,
    level_widths,
    log_kernels,
    logits_of,
    mass_and_entropy,
    negligible,
    row_kernels,
    safe_sqrt,
    unit_of,
)
from ._form import FiniteForm
from ._problem import FiniteProblem


@form_of(StochasticChain, FiniteProblem)
class _Finite(FiniteForm):
    shards: ClassVar = True

    def init(self) -> Params:
        marginal, widths = self.marginal(), level_widths(self.bound.levels - 1)
        params = initial_kernels(self.problem.metric, marginal, widths)
        return params | {"prior_logits": logits_of(marginal + 1e-3)}

    def steps(self) -> int:
        return steps_within(self.bound.levels * self.problem.posterior.size, 1000, 5e8)

    def _steps(self, params: Params) -> list[tuple[Array, Array]]:
        """The law that each level starts from, and its transition matrix."""
        metric = self.problem.metric
        closing = jnp.broadcast_to(self.prior(params), metric.shape)
        source, steps = self.laws()[1], []
        for kernel in [*row_kernels(log_kernels(params, metric)), closing]:
            steps.append((source, kernel))
            source = matmul(source, kernel)
        return steps

    def shares(self, params: Params) -> Array:
        unit, sharp = unit_of(self.problem.metric), self.bound.sharp
        metric, costs = self.problem.metric / unit, []
        for source, kernel in self._steps(params):
            mass, entropy = mass_and_entropy(self.laws()[0], source)
            if self.bound.relaxed:
                length = safe_sqrt(jnp.sum(mass[:, None] * kernel * metric**2))
                mass, entropy = 1.0, entropy.sum()
            else:
                length = safe_sqrt(mass) * jnp.sum(kernel * metric, 1)
            if sharp:
                root = safe_sqrt(entropy + math.log(2) * mass)
            else:
                root = safe_sqrt(entropy) + (2 if self.bound.relaxed else safe_sqrt(mass))
            costs.append(jnp.sum(length * root) + negligible(metric) * metric.max())
        factor = ORLICZ_PER_SCALE * unit * jnp.sqrt((1 if sharp else 2) / self.problem.n)
        return round_up(factor * jnp.stack(costs))

    def __call__(self, params: Params) -> Array:
        return self.shares(params).sum()

    def couplings(self, params: Params) -> Array:
        self.refuse_dense(self.bound.levels, on_request=True)
        return jnp.stack([source[:, :, None] * kernel for source, kernel in self._steps(params)])
