"""Chains on sampled posteriors whose steps ignore the data: by learnt kernels, or along nets."""

from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core import matmul, round_up, tiny
from ..bounds import B_co, Params, PartitionChain, StochasticChain, form_of, steps_within
from ..gaussian import DONSKER_VARADHAN
from ..measures import (
    initial_kernels,
    level_widths,
    log_kernels,
    normalize,
    row_kernels,
    safe_divide,
    safe_sqrt,
    traverse,
    unit_of,
)
from ._edges import EdgeForm, entropies, law_of
from ._form import SampledForm
from ._gaussian_chain import gaussian_chain
from ._problem import SampledProblem
from ._tangents import log_slope, positive, slopes_of, stochastic_edge, tangent


class _Markov(EdgeForm[B_co]):
    def ceiling(self, params: Params) -> tuple[Array, Array]:
        # The terms are convex in the posterior, so they are largest at a point mass.
        points = jnp.eye(self.problem._layout.size, dtype=self.problem.n.dtype)
        most = self.terms(params, points).sum(1).max()
        return round_up(most, 1024), jnp.zeros_like(most)


class _Stochastic(_Markov[StochasticChain]):
    def refuse(self) -> None:
        self.refuse_kernels(self.bound.levels)

    def usual_steps(self) -> int:
        return steps_within(self.bound.levels * self.problem._layout.size**2, 500, 5e7)

    def init(self) -> Params:
        (marginal, entropy), levels = self.pilot_statistics(), self.bound.levels
        zeros = jnp.zeros((levels, len(marginal)), marginal.dtype)
        slopes = zeros[:, :1] if self.bound.relaxed else zeros
        return initial_kernels(self.metric(), marginal, level_widths(levels - 1)) | {
            **self.free_prior(marginal),
            "reference_logits": jnp.log(marginal),
            "log_references": zeros,
            "log_slopes": slopes + log_slope(entropy.sum()),
        }

    def terms(self, params: Params, posteriors: Array) -> Array:
        metric, edge = self.metric(), stochastic_edge(self.bound)
        closing = jnp.broadcast_to(self.prior(params), (1, *metric.shape))
        kernels = jnp.concatenate([row_kernels(log_kernels(params, metric)), closing])
        lengths = metric / unit_of(metric)

        def move(carry: tuple, level: tuple) -> tuple[tuple, Array]:
            (laws, usual), (kernel, weights, slopes) = carry, level
            entropy = entropies(laws, usual * weights + tiny(usual))
            if self.bound.relaxed:
                squares = (kernel * lengths**2).sum(1)
                # Any positive size is valid, and the floor keeps the ratio finite.
                size = safe_sqrt(matmul(usual, squares)) + 1e-9
                ratio = safe_divide(matmul(laws, squares), size**2)
                cost = size * tangent(edge, entropy.sum(1), 1, ratio, slopes[0])
            else:
                cost = matmul(tangent(edge, entropy, laws, laws, slopes), (kernel * lengths).sum(1))
            return (matmul(laws, kernel), matmul(usual, kernel)), cost

        start = normalize(posteriors), law_of(params["reference_logits"])
        free = positive(params["log_references"]), slopes_of(edge, params["log_slopes"])
        costs = jax.lax.scan(move, start, (kernels, *free))[1]
        return round_up(costs.T * unit_of(metric) / jnp.sqrt(self.problem.n))


@form_of(StochasticChain, SampledProblem)
def _stochastic(bound: Any, problem: SampledProblem) -> SampledForm:
    return (gaussian_chain if problem._layout.gaussian else _Stochastic)(bound, problem)


@form_of(PartitionChain, SampledProblem)
class _Partition(_Markov[PartitionChain]):
    def refuse(self) -> None:
        super().refuse()
        self.refuse_kernels(1)

    def given(self, logits: Any, normal: Any) -> Any:
        raise ValueError("PartitionChain ends at its metric's centre, so with_prior does not apply")

    def usual_steps(self) -> int:
        return steps_within(self.problem._layout.size**2, 300, 2e7)

    def init(self) -> Params:
        params = {"reference_logits": jnp.log(self.pilot_statistics()[0])}
        return params | {"log_slopes": log_slope(self._levels(params, self.pilot)[1].mean(0))}

    def _levels(self, params: Params, posteriors: Array) -> tuple[Array, Array]:
        """Each level's longest step [K], and each posterior's divergence there [B, K]."""
        metric = self.metric()
        reach, points = traverse(jax.lax.stop_gradient(metric)), jnp.arange(len(metric))
        radii = metric.max(1).min() / 2.0 ** jnp.arange(self.bound.levels)[::-1]

        def coarsen(carry: tuple, radius: Array) -> tuple[tuple, tuple]:
            (laws, net), coarser = carry, reach > radius
            parents = jnp.where(coarser, points, jnp.argmin(jnp.where(coarser, metric, jnp.inf), 1))
            link = jnp.where(net & ~coarser, metric[points, parents], 0).max()
            merged = jnp.zeros_like(laws).at[:, parents].add(laws)
            return (merged, coarser), (link, entropies(laws[1:], laws[0]).sum(1))

        # The reference law is merged along with the posteriors, as their first row.
        laws = jnp.vstack([law_of(params["reference_logits"]), normalize(posteriors)])
        links, divergences = jax.lax.scan(coarsen, (laws, reach > -1), radii)[1]
        return links, divergences.T

    def terms(self, params: Params, posteriors: Array) -> Array:
        links, divergences = self._levels(params, posteriors)
        costs = tangent(DONSKER_VARADHAN, divergences, 1, 1, positive(params["log_slopes"]))
        return round_up(links * costs / jnp.sqrt(self.problem.n))

    def prior(self, params: Params) -> Array:
        metric = self.metric()
        return jax.nn.one_hot(jnp.argmin(metric.max(1)), len(metric), dtype=metric.dtype)
