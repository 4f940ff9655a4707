"""`PartitionChain` on finite problems."""

from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import round_up
from ..bounds import Params, PartitionChain, form_of
from ..measures import information, safe_sqrt, traverse
from ._form import FiniteForm
from ._problem import FiniteProblem


@form_of(PartitionChain, FiniteProblem)
class _Finite(FiniteForm[PartitionChain]):
    shards: ClassVar = True

    def memory(self, searching: bool) -> int:
        return 3 * self.problem.posterior.size + 2 * self.problem.metric.size + self.bound.levels

    def shares(self, params: Params) -> Array:
        (weights, posterior), metric = self.laws(), self.problem.metric
        reach = traverse(jax.lax.stop_gradient(metric))
        radii = metric.max(1).min() * 0.5 ** np.arange(self.bound.levels - 1.0, 0, -1)
        # Only the centre has an infinite reach, so the last net is one point however radii round.
        radii = jnp.append(radii, jnp.finfo(metric.dtype).max).astype(metric.dtype)

        def coarsen(carry: tuple, radius: Array) -> tuple[tuple, Array]:
            law, net = carry
            coarser = reach > radius
            parents = jnp.argmin(jnp.where(coarser, metric, jnp.inf), 1)
            link = jnp.where(net & ~coarser, metric[jnp.arange(len(net)), parents], 0).max()
            parents = jnp.where(coarser, jnp.arange(len(net)), parents)
            share = link * safe_sqrt(2 * information(weights, law) / self.problem.n)
            return (jnp.zeros_like(law).at[:, parents].add(law), coarser), share

        return round_up(jax.lax.scan(coarsen, (posterior, reach > -1), radii)[1])

    def prior(self, params: Params) -> Array:
        metric = self.problem.metric
        return jax.nn.one_hot(jnp.argmin(metric.max(1)), len(metric), dtype=metric.dtype)
