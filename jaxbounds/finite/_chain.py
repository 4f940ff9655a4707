"""`Chain` on finite problems."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core import matmul, round_up
from ..bounds import Chain, Params, form_of, steps_within
from ..measures import (
    clip_tilt,
    donsker_varadhan,
    initial_kernels,
    level_widths,
    log_kernels,
    logits_of,
    negligible,
    row_kernels,
    tilted_coupling,
)
from ..transport import sinkhorn_potentials
from ._chain_statistics import chain_statistics
from ._form import FiniteForm
from ._problem import FiniteProblem


@form_of(Chain, FiniteProblem)
class _Finite(FiniteForm):
    learning_rate: ClassVar = 0.05
    shards: ClassVar = True

    def init(self) -> Params:
        moves, marginal = self.bound.levels - 1, self.marginal()
        params = initial_kernels(self.problem.metric, marginal, level_widths(moves))
        tilts = (jnp.zeros_like(self.problem.posterior),) * moves
        if self.bound.sinkhorn:
            tilts = self._sinkhorn_tilts(params, marginal)
        return params | {"log_tilts": tilts, "prior_logits": logits_of(marginal + 1e-3)}

    def _sinkhorn_tilts(self, params: Params, marginal: Array) -> tuple[Array, ...]:
        """Tilts whose plans step along the mixtures of the posterior and the marginal."""
        posterior, tilts = self.laws()[1], []
        logs = jax.nn.log_softmax(log_kernels(params, self.problem.metric))
        for k, kernel in enumerate(logs):

            def potential(row: Array, k: int = k, kernel: Array = kernel) -> Array:
                source, target = (row + (marginal - row) * j / len(logs) for j in (k, k + 1))
                target = target + 1e-3 / len(target)
                g = sinkhorn_potentials(source, target / target.sum(), kernel, 30)[1]
                return clip_tilt(g - g @ target)

            tilts.append(jax.lax.map(potential, posterior, batch_size=1 + 2**20 // kernel.size))
        return tuple(tilts)

    def steps(self) -> int:
        return steps_within(self.bound.levels * self.problem.posterior.size, 3000, 2e9)

    def _kernels(self, params: Params) -> Array:
        return row_kernels(log_kernels(params, self.problem.metric))

    def shares(self, params: Params) -> Array:
        metric, n = self.problem.metric, self.problem.n
        edges, ends = chain_statistics(
            self.laws()[0], self.problem.posterior, self._kernels(params), params["log_tilts"]
        )
        moving = donsker_varadhan(metric, *edges, n).sum((1, 2))
        # Against an independent prior, the edges from u all have u's divergence.
        closing = donsker_varadhan(matmul(metric, self.prior(params)), *ends, n).sum()
        underflow = negligible(metric) * metric.max() / jnp.sqrt(n)
        return round_up(jnp.append(moving, closing + underflow))

    def __call__(self, params: Params) -> Array:
        return self.shares(params).sum()

    def couplings(self, params: Params) -> Array:
        self.refuse_dense(self.bound.levels, on_request=True)
        source, plans = self.laws()[1], []
        for kernel, log_tilt in zip(self._kernels(params), params["log_tilts"], strict=True):
            plans.append(tilted_coupling(source, kernel, log_tilt))
            source = plans[-1].sum(1)
        return jnp.stack([*plans, source[:, :, None] * self.prior(params)])
