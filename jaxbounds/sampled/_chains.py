"""Chains on sampled posteriors over finitely many hypotheses.

`Chain` keeps each draw's couplings as factors. `Coupling` and `OrliczChain` form them in full.
`StochasticChain` and `PartitionChain` take steps that ignore the data.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core import matmul, refuse_above, round_up, tiny
from ..bounds import (
    B_co,
    Chain,
    Coupling,
    OrliczChain,
    Params,
    PartitionChain,
    Scope,
    StochasticChain,
    form_of,
    steps_within,
)
from ..finite import MAX_DENSE
from ..gaussian import DONSKER_VARADHAN
from ..measures import (
    ORLICZ_PER_SCALE,
    clip_tilt,
    initial_kernels,
    level_widths,
    log_kernels,
    normalize,
    psi_terms,
    safe_divide,
    safe_log,
    safe_sqrt,
    summation_margin,
    traverse,
    unit_of,
)
from ..transport import scaled_coupling, sinkhorn_scalings
from ._form import (
    Edges,
    FiniteForm,
    entropies,
    log_slope,
    positive,
    register,
    smoothed_law,
    tangent,
)
from ._gaussian import gaussian_chain
from ._problem import SampledProblem

# The steps at each level of `Chain`, and those of a dense plan that ends at the prior.
_SINKHORN_STEPS, _CLOSING_SINKHORN_STEPS = 2, 10
# The share of the reference that Sinkhorn's source is mixed with, which keeps tilts moderate.
_BLEND = 1e-3


class _Level(NamedTuple):
    """One level of `Chain`, whose plan for a draw is A[u] kernel[u, v] B[v].

    References and slopes factor likewise, so a term takes a few matrix products and no [B, W, W]
    array is formed.
    """

    kernel: Array
    # The reference law that the level starts from, and the power of Sinkhorn's scaling.
    start: Array
    strength: Array
    # The factors of the reference masses and of the slopes: [2, W], for rows and for columns.
    references: Array
    slopes: Array

    def edges(self, metric: Array) -> Edges:
        references = self.kernel * jnp.outer(self.references[0], self.references[1])
        return Edges(metric, references, jnp.outer(self.slopes[0], self.slopes[1]))

    def tilt(self, source: Array) -> Array:
        """The log of B for one draw."""
        source, target = source + _BLEND * self.start, matmul(self.start, self.kernel)
        columns = sinkhorn_scalings(source, target, self.kernel, _SINKHORN_STEPS, source)[1]
        return clip_tilt(self.strength * safe_log(columns))

    def move(self, sources: Array, metric: Array) -> tuple[Array, Array]:
        """The laws that the level ends at, and its terms."""
        columns = jnp.exp(jax.vmap(self.tilt)(sources))
        rows = sources / matmul(columns, self.kernel.T)
        row_logs = safe_log(rows) - jnp.log(self.references[0])
        column_logs = jnp.log(columns / self.references[1])
        left, right = rows / self.slopes[0], columns / self.slopes[1]
        cost = metric * self.kernel
        sent = matmul(jnp.stack([left, left * row_logs, rows * self.slopes[0]]), cost)
        mass, linear = (sent[0] * right).sum(1), (sent[2] * columns * self.slopes[1]).sum(1) / 2
        logs = ((sent[1] + sent[0] * column_logs) * right).sum(1)
        weights = self.references / self.slopes
        constant = matmul(matmul(weights[0], cost), weights[1])
        # The parts of kl cancel. No log that has any weight is much above 64 in size.
        margin = summation_margin(cost) * (64 * mass + constant + linear)
        entropy = jnp.maximum(logs - mass + constant, 0) + margin
        return matmul(rows, self.kernel) * columns, entropy + linear


class _Chain(FiniteForm[Chain]):
    """A reference law goes through the learnt kernels, and its flow gives the reference masses.

    A draw's law is sent, by a few Sinkhorn steps, towards where the reference goes. The plan's rows
    are then scaled to the law exactly, and the next level starts from wherever the plan arrives, so
    the chain is valid however far Sinkhorn is from converging. The last level moves what is left.
    """

    def scope(self) -> Scope:
        return super().scope()._replace(assumptions=self.chain_assumptions())

    def refuse(self) -> None:
        self.refuse_kernels(self.bound.levels)

    def default_steps(self) -> int:
        return steps_within(self.bound.levels * self.problem._layout.size**2, 1000, 1e8)

    def init(self) -> Params:
        marginal, entropy = self.pilot_statistics()
        moves, size = self.bound.levels - 1, len(marginal)
        slope, zeros = log_slope(entropy.sum()), jnp.zeros((moves, 2, size), marginal.dtype)
        return initial_kernels(self.metric(), marginal, jnp.geomspace(0.5, 1, moves)) | {
            **self.free_prior(marginal),
            "reference_logits": jnp.log(marginal),
            "strengths": zeros[:, 0, 0] + (0.5 if self.bound.sinkhorn else 0),
            "log_references": zeros,
            "log_slopes": zeros + slope / 2,
            "closing_log_references": jnp.zeros_like(marginal),
            "closing_log_slopes": jnp.zeros_like(marginal) + slope,
        }

    def _levels(self, params: Params) -> tuple[_Level, Edges]:
        """The moving levels, stacked, and the closing edges."""
        metric = self.metric()
        kernels = jax.nn.softmax(log_kernels(params, metric))
        # Every hypothesis stays within reach, so no reference mass underflows.
        kernels = normalize(kernels + 1e-9 / len(metric))
        end, starts = jax.lax.scan(
            lambda law, kernel: (matmul(law, kernel), law),
            smoothed_law(params["reference_logits"]),
            kernels,
        )
        references = positive(params["log_references"]).at[:, 0].multiply(starts)
        slopes = jnp.sqrt(positive(2 * params["log_slopes"]))
        levels = _Level(kernels, starts, params["strengths"], references, slopes)

        end = end * positive(params["closing_log_references"]) + tiny(end)
        slopes = positive(params["closing_log_slopes"])
        # The last level is independent, so the edges from one hypothesis share one term.
        reach = matmul(metric, self.prior(params))
        if (scales := self.problem.scales) is not None:
            # Ending at a loss of 0 serves as well as ending at a prior, and may be nearer.
            # A branch makes one choice for all hypotheses, however the comparison is rounded.
            nearer = jnp.sum(end * slopes * (scales - reach)) < 0
            reach = jax.lax.cond(nearer, lambda own, _: own, lambda _, far: far, scales, reach)
        return levels, Edges(reach, end, slopes)

    def terms(self, params: Params, posteriors: Array) -> Array:
        (levels, closing), metric = self._levels(params), self.metric()
        ends, moving = jax.lax.scan(
            lambda laws, level: level.move(laws, metric), normalize(posteriors), levels
        )
        return jnp.column_stack([moving.T, closing.terms(ends)]) / jnp.sqrt(self.problem.n)

    def ceiling(self, params: Params) -> tuple[Array, Array]:
        levels, closing = self._levels(params)
        moving = jax.vmap(lambda level: level.edges(self.metric()))(levels)
        return self.cut(closing.scales, [moving, closing])


class _Dense(FiniteForm[B_co]):
    """Steps by the learnt kernels, then a rounded Sinkhorn plan to the prior."""

    def refuse(self) -> None:
        hint = "lower batch_size, or use Chain(), which does not form them"
        refuse_above(self._entries(), MAX_DENSE, "the entries of a batch's couplings", hint)

    def _entries(self) -> int:
        return self.levels() * self.problem.batch_size * self.problem._layout.size**2

    def default_steps(self) -> int:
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

        def plans_from(source: Array) -> Array:
            plans = []
            for kernel in jax.nn.softmax(logs[:-1]):
                plans.append(source[:, None] * kernel)
                source = matmul(source, kernel)
            closing = scaled_coupling(source, prior, logs[-1], _CLOSING_SINKHORN_STEPS)
            return jnp.stack([*plans, closing])

        return jax.vmap(plans_from)(normalize(posteriors))

    def references(self, params: Params) -> Float[Array, "K W W"]:
        # They follow the prior's own plans, so they keep up as the kernels are learnt.
        prior = self.prior(params)
        reference = self.plans(params, prior[None])[0] + 1e-7 * jnp.outer(prior, prior)
        return reference * positive(params["log_references"])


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


class _Markov(FiniteForm[B_co]):
    """Steps that ignore the data: by learnt kernels, or along nets."""

    def ceiling(self, params: Params) -> tuple[Array, Array]:
        # The terms are convex in the posterior, so they are largest at a point mass.
        points = jnp.eye(self.problem._layout.size, dtype=self.problem.n.dtype)
        most = self.terms(params, points).sum(1).max()
        return round_up(most, 1024), jnp.zeros_like(most)


class _Stochastic(_Markov[StochasticChain]):
    def refuse(self) -> None:
        self.refuse_kernels(self.bound.levels)

    def default_steps(self) -> int:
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
        metric, edge = self.metric(), self.edge_bound()
        closing = jnp.broadcast_to(self.prior(params), (1, *metric.shape))
        kernels = jnp.concatenate([jax.nn.softmax(log_kernels(params, metric)), closing])
        lengths = metric / unit_of(metric)

        def move(carry: tuple, level: tuple) -> tuple[tuple, Array]:
            (laws, reference), (kernel, weights, slopes) = carry, level
            entropy = entropies(laws, reference * weights + tiny(reference))
            if self.bound.relaxed:
                squares = (kernel * lengths**2).sum(1)
                # Any positive size is valid, and the floor keeps the ratio finite.
                size = safe_sqrt(matmul(reference, squares)) + 1e-9
                ratio = safe_divide(matmul(laws, squares), size**2)
                cost = size * tangent(edge, entropy.sum(1), 1, ratio, slopes[0])
            else:
                cost = matmul(tangent(edge, entropy, laws, laws, slopes), (kernel * lengths).sum(1))
            return (matmul(laws, kernel), matmul(reference, kernel)), cost

        start = normalize(posteriors), smoothed_law(params["reference_logits"])
        free = positive(params["log_references"]), self.slopes(params)
        costs = jax.lax.scan(move, start, (kernels, *free))[1]
        return round_up(costs.T * unit_of(metric) / jnp.sqrt(self.problem.n))


@form_of(PartitionChain, SampledProblem)
class _Partition(_Markov[PartitionChain]):
    def refuse(self) -> None:
        if self.problem._layout.gaussian:
            name = type(self.bound).__name__
            raise ValueError(f"{name} needs finitely many hypotheses: use Chain() on Gaussians")
        self.refuse_kernels(1)

    def given(self, logits: Any, normal: Any) -> Any:
        raise ValueError("PartitionChain ends at its metric's centre, so with_prior does not apply")

    def default_steps(self) -> int:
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
        laws = jnp.vstack([smoothed_law(params["reference_logits"]), normalize(posteriors)])
        links, divergences = jax.lax.scan(coarsen, (laws, reach > -1), radii)[1]
        return links, divergences.T

    def terms(self, params: Params, posteriors: Array) -> Array:
        links, divergences = self._levels(params, posteriors)
        costs = tangent(DONSKER_VARADHAN, divergences, 1, 1, positive(params["log_slopes"]))
        return round_up(links * costs / jnp.sqrt(self.problem.n))

    def prior(self, params: Params) -> Array:
        metric = self.metric()
        return jax.nn.one_hot(jnp.argmin(metric.max(1)), len(metric), dtype=metric.dtype)


register(Chain, finite=_Chain, gaussian=gaussian_chain)
register(Coupling, finite=_Coupling, gaussian=gaussian_chain)
register(OrliczChain, finite=_Orlicz, gaussian=gaussian_chain)
register(StochasticChain, finite=_Stochastic, gaussian=gaussian_chain)
