"""`PartitionChain` on finite problems."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core import round_up
from ..bounds import Params, PartitionChain, form_of
from ..measures import information, safe_sqrt, traverse
from ._form import FiniteForm
from ._problem import FiniteProblem


@form_of(PartitionChain, FiniteProblem)
class _Finite(FiniteForm):
    shards: ClassVar = True

    def shares(self, params: Params) -> Array:
        (weights, posterior), metric = self.laws(), self.problem.metric
        reach = traverse(jax.lax.stop_gradient(metric))
        radii = metric.max(1).min() / 2.0 ** jnp.arange(self.bound.levels)[::-1]

        def coarsen(carry: tuple, radius: Array) -> tuple[tuple, Array]:
            law, net = carry
            coarser = reach > radius
            parents = jnp.argmin(jnp.where(coarser, metric, jnp.inf), 1)
            link = jnp.where(net & ~coarser, metric[jnp.arange(len(net)), parents], 0).max()
            parents = jnp.where(coarser, jnp.arange(len(net)), parents)
            share = link * safe_sqrt(2 * information(weights, law) / self.problem.n)
            return (jnp.zeros_like(law).at[:, parents].add(law), coarser), share

        return round_up(jax.lax.scan(coarsen, (posterior, reach > -1), radii)[1])

    def __call__(self, params: Params) -> Array:
        return self.shares(params).sum()

    def prior(self, params: Params) -> Array:
        metric = self.problem.metric
        return jax.nn.one_hot(jnp.argmin(metric.max(1)), len(metric), dtype=metric.dtype)
