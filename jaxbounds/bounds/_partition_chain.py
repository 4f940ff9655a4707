"""Chaining on nested partitions."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._precision import round_up
from ..measures._divergences import information
from ..measures._safe import safe_sqrt
from ..problems import FiniteProblem
from ..storage import storable
from ._chain import Levelled
from ._finite import SUBGAUSSIAN_INCREMENTS, FiniteForm
from ._form import Params, form_of


@storable("PartitionChain")
class PartitionChain(Levelled):
    """Chaining of mutual information, after Asadi, Abbe and Verdu::

        |E gen|  <=  sum_k link_k sqrt(2 I(W_k; S) / n)

    W_0 is W, and W_(k+1) is the point nearest to W_k in a net of twice the radius, down to a net
    of one point. link_k is the longest such step. The nets are chosen by farthest-point traversal
    of the metric. It has no parameters.

    Args:
        levels: the number of nets.

    >>> print(f"{jb.PartitionChain()(jb.examples.finite('mode-erm')):.2f}")
    0.31
    """

    levels: int = eqx.field(default=10, static=True)

    assumptions: ClassVar = SUBGAUSSIAN_INCREMENTS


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


def traverse(metric: Array) -> Array:
    """Each point's distance from those before it in a farthest-point order; inf for the first."""

    def add(_: int, carry: tuple[Array, Array]) -> tuple[Array, Array]:
        reach, distances = carry
        point = jnp.argmax(distances)
        nearer = jnp.minimum(distances, metric[point]).at[point].set(-1)
        return reach.at[point].set(distances[point]), nearer

    centre = jnp.argmin(metric.max(1))
    start = (jnp.full_like(metric[0], jnp.inf), metric[centre].at[centre].set(-1))
    return jax.lax.fori_loop(1, len(metric), add, start)[0]
