"""What the forms on sampled problems share: a bound that is the mean of one term for each draw.

A theorem bounds an edge by a root of means. A root is the least of its tangents, as
sqrt(2 a b) = min over t of a / t + t b / 2. With the slope t fixed in advance, the tangent is
linear in what a draw determines, so its mean is a plain expectation, and still a bound.

Among finitely many hypotheses, an edge of scale d that carries the mass F(S) adds at most::

    E d (kl(F, rho) / t + t F / 2) / sqrt(n),     kl(x, y) = x log(x / y) - x + y

to the gap, for any reference mass rho and slope t that ignore the data. The best are rho = E F and
t = sqrt(2 D), with D the edge's divergence, and they give the finite problems' d E F sqrt(2 D).
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core import (
    Values,
    cast,
    compiled,
    namespace,
    read_key,
    refuse_above,
    replace,
    round_up,
    to_numpy,
    working_dtype,
)
from ..bounds import (
    SUBGAUSSIAN_INCREMENTS,
    B_co,
    Chained,
    Params,
    Settings,
    check_logits,
    form_of,
)
from ..finite import MAX_DENSE
from ..gaussian import DONSKER_VARADHAN, EdgeBound, edge_bound_of
from ..measures import kl_terms, normalize, safe_divide, summation_margin
from ..montecarlo import MeanForm, Report, Role, Stored
from ._inputs import Posteriors
from ._problem import PILOT_BATCHES, Block, SampledProblem, over_batches, take

# The draws that rank candidates, and those of a plain call.
_VALIDATE_DRAWS = 1024
_CALL_DRAWS = 1024
# How often a search goes through stored rows, by default. More would fit their noise.
_PASSES = 64
# The mass that a reference spreads evenly, so that every divergence is finite.
_SPREAD = 1e-7
# A bound on the chance that any hypothesis' gap is past the ceiling.
_RARE = 1e-4
# Free logs are clipped here, so that nothing overflows in float32.
_LOG_LIMIT = 9.0


class SampledForm(Chained, MeanForm[B_co, SampledProblem]):
    """A bound of the shape E min(sum of `terms`, ceiling) + remainder."""

    # Posteriors of fitting draws, from which `init` is chosen.
    pilot: Posteriors = None
    # The user's prior, which the parameters then leave out.
    given_prior: Any = None

    learning_rate: ClassVar[float] = 0.1

    def __init__(self, bound: B_co, problem: SampledProblem) -> None:
        self.bound, self.problem, self.pilot, self.given_prior = bound, problem, None, None
        self.refuse()
        blocks = self._blocks(Role.FIT, read_key(0), PILOT_BATCHES * problem.batch_size)
        parts = [block.fetch(block.values) for block in blocks]
        self.pilot = jax.tree.map(lambda *x: namespace(x).concatenate(x), *parts)

    def refuse(self) -> None:
        """Raise ValueError if the problem lacks what the bound needs."""

    def chain_assumptions(self) -> str:
        """Those of a chain that may end at a loss of 0."""
        own = "" if self.problem.scales is None else ", as has each loss"
        return SUBGAUSSIAN_INCREMENTS + own

    def allows_singular(self) -> bool:
        return False

    def terms(self, params: Params, posteriors: Posteriors) -> Float[Array, "B K"]:
        """Each posterior's term at each level."""
        raise NotImplementedError

    def ceiling(self, params: Params) -> tuple[Array, Array]:
        """Where a draw's total may be cut off (+inf if nowhere), and the remainder for the cut."""
        raise NotImplementedError

    def edge_bound(self) -> EdgeBound:
        # Each is at least the sharp bound on every draw, so the same ceiling serves.
        bound: Any = self.bound
        return edge_bound_of(bound)

    def slopes(self, params: Params) -> Array:
        """Slopes of the shape that the best ones have, sqrt(2 D + 2 shift)."""
        return jnp.sqrt(positive(params["log_slopes"]) ** 2 + 2 * self.edge_bound().shift)

    def default_steps(self) -> int:
        return 500

    def settings(self) -> Settings:
        source, steps = self.problem.source, self.default_steps()
        if isinstance(source, Stored):
            steps = min(steps, _PASSES * source.count(Role.FIT, 0) // self.problem.batch_size + 50)
        return super().settings()._replace(steps=steps, learning_rate=self.learning_rate)

    def objective(self, params: Params, key: Array) -> Array:
        # The cut is left out: a draw above it would have no gradient to bring it down.
        numbers = self.problem.source.pick(key, self.problem.batch_size)
        return self.terms(params, self._fitting(key, numbers)[0]).sum(1).mean()

    def shares(self, params: Params) -> Array:
        size, count = self.problem.batch_size, self._call_draws()
        checks = self.problem._checks(self.allows_singular())
        ceiling, remainder = self.ceiling(params)

        @jax.checkpoint
        def add(total: Array, first: Array) -> tuple[Array, None]:
            numbers = first + jnp.arange(size, dtype=jnp.int32)
            batch, losses = self._fitting(read_key(1), numbers)
            totals = (terms := self.terms(params, batch)).sum(1)
            terms *= safe_divide(jnp.minimum(totals, ceiling), totals)[:, None]
            faults = checks(*jax.lax.stop_gradient((batch, losses)))
            terms = jnp.where(jnp.stack(list(faults.values())).any(0)[:, None], jnp.inf, terms)
            return total + jnp.where((numbers < count)[:, None], terms, 0).sum(0), None

        start = jnp.zeros(self.levels(), ceiling.dtype)
        total = jax.lax.scan(add, start, jnp.arange(0, count, size, dtype=jnp.int32))[0]
        return (total / count).at[-1].add(remainder)

    def explain(self, params: Params) -> None:
        for _ in self._blocks(Role.FIT, read_key(1), self._call_draws()):
            pass

    def levels(self) -> int:
        return getattr(self.bound, "levels", 1)

    def score(self, params: Params, key: Array) -> float:
        return float(self.report(params, key, pilot=True).terms.mean())

    def obstacle(self) -> str | None:
        if self.problem._layout.gaussian and self.problem.loss_range is None:
            return "a Gaussian's term has no range unless the loss has one: pass loss_range="
        return None

    def _call_draws(self) -> int:
        return self.problem.source.count(Role.FIT, min(self.problem.draws, _CALL_DRAWS))

    def _blocks(self, role: Role, key: Array, count: int) -> Iterator[Block]:
        problem, checks = self.problem, self.problem._checks(self.allows_singular())
        return problem._stream(problem.source, checks, role, key, count)

    def _fitting(self, key: Array, numbers: Array) -> tuple[Posteriors, Any]:
        problem = self.problem
        batch, losses = take(problem.source, jnp.int32(Role.FIT), key, numbers, problem.mesh)
        return cast(batch, problem.n.dtype), losses

    def report(self, params: Params, key: Array, pilot: bool = False) -> Report:
        self.check(params)
        problem, role = self.problem, Role.VALIDATE if pilot else Role.REPORT
        wanted = problem.draws if role == Role.REPORT else min(problem.draws, _VALIDATE_DRAWS)
        count = problem.source.count(role, wanted)
        # Without its source, one compilation serves all problems of the same shapes.
        bare = replace(self, pilot=None, problem=replace(problem, source=None, draws=0, delta=None))
        cut, run = [], compiled(_totals, runs=problem._runs)

        def totals(block: Block) -> np.ndarray:
            found, cut[:] = run(bare, params, block.values, np.int32(block.draws))
            # A copy frees the device's block.
            return np.array(block.fetch(found), np.float64)

        found = np.concatenate([*map(totals, self._blocks(role, key, count))])
        ceiling, remainder = map(float, to_numpy(cut))
        return Report(found, ceiling, min(float(found.max()), ceiling), remainder)


def _totals(form: SampledForm, params: Params, block: Posteriors, count: Values) -> tuple:
    """Each draw's total, cut off at the ceiling; and the ceiling with its remainder."""
    ceiling, remainder = form.ceiling(params)

    def batch(i: Array) -> Array:
        posteriors = cast(jax.tree.map(lambda x: x[i], block), ceiling.dtype)
        totals = form.terms(params, posteriors).sum(1)
        return jnp.minimum(jnp.where(jnp.isnan(totals), jnp.inf, totals), ceiling)

    return over_batches(batch, count, jax.tree.leaves(block)[0].shape), (ceiling, remainder)


def register(bound: type, *, finite: Callable, gaussian: Callable) -> None:
    """Give a bound its form for each of the two kinds of posterior."""

    @form_of(bound, SampledProblem)
    def form(bound: Any, problem: SampledProblem) -> SampledForm:
        return (gaussian if problem._layout.gaussian else finite)(bound, problem)


def need(problem: SampledProblem, name: str) -> Values:
    if getattr(problem, name) is None:
        option = "scales= or loss_range=" if name == "scales" else f"{name}="
        raise ValueError(f"the problem has no {name}: pass {option}")
    return getattr(problem, name)


def tangent(
    edge: EdgeBound, entropy: Array, mass: Array | float, square: Array | float, slope: Array
) -> Array:
    """The bound per unit of length, in units of 1 / sqrt(n).

    `entropy` is the kl of the edge's `mass` from its reference, and `square` is the mass times
    the squared length, in that unit.
    """
    root = ((entropy + edge.shift * mass) / slope + slope * square / 2) / math.sqrt(2)
    return edge.factor * (root + edge.constant * (mass + square) / 2)


def positive(logs: Array) -> Array:
    return jnp.exp(jnp.clip(logs, -_LOG_LIMIT, _LOG_LIMIT))


def log_slope(divergence: Array) -> Array:
    """The log of the best slope for a divergence."""
    return jnp.log(2 * jnp.maximum(divergence, 0) + math.exp(1 - 2 * _LOG_LIMIT)) / 2


class Edges(NamedTuple):
    """Arrays that broadcast against each other."""

    scales: Array
    references: Array
    slopes: Array

    def terms(
        self, masses: Float[Array, "B ..."], edge: EdgeBound = DONSKER_VARADHAN
    ) -> Float[Array, " B"]:
        entropy = entropies(masses, self.references)
        terms = self.scales * tangent(edge, entropy, masses, masses, self.slopes)
        return terms.reshape(len(masses), -1).sum(1)


class FiniteForm(SampledForm[B_co]):
    """A form for posteriors over finitely many hypotheses."""

    def refuse_kernels(self, count: int) -> None:
        hint = "use fewer levels, or HypothesisInformation(), which needs no kernel"
        refuse_above(count * self.problem._layout.size**2, MAX_DENSE, "the kernels' entries", hint)

    def pilot_statistics(self) -> tuple[Array, Array]:
        """The pilot's marginal, with a little mass spread evenly, and each mass's entropy."""
        rows, size = self.pilot.shape
        marginal = normalize(self.pilot.sum(0) + 1 / size / rows**0.5)
        return marginal, kl_terms(self.pilot, marginal).mean(0)

    def given(self, logits: Any, normal: Any) -> Self:
        size = self.problem._layout.size
        dtype = working_dtype(self.problem.n)
        law = jax.nn.softmax(check_logits(logits, size).astype(dtype))
        return replace(self, given_prior=normalize(jnp.maximum(law, _SPREAD / size)))

    def free_prior(self, marginal: Array) -> Params:
        """The prior's parameters, if it has any."""
        return {"prior_logits": jnp.log(marginal)} if self.given_prior is None else {}

    def prior(self, params: Params) -> Array:
        given = self.given_prior
        return smoothed_law(params["prior_logits"]) if given is None else given

    def metric(self) -> Array:
        if self.problem.metric is not None:
            return self.problem.metric
        scales = need(self.problem, "scales")
        return (scales[:, None] + scales) * (1 - jnp.eye(len(scales), dtype=scales.dtype))

    def cut(self, reach: Array, levels: Iterable[Edges]) -> tuple[Array, Array]:
        """The ceiling and the remainder of a chain whose end is within `reach` of each hypothesis.

        On a draw whose term is large, the largest of the hypotheses' gaps can take its place,
        with what the edges' references would have added there.
        """
        deviations = math.sqrt(2 * math.log(2 * len(reach) / _RARE))
        total = deviations * reach.max()
        for scales, references, slopes in levels:
            total += jnp.sum(scales * references * jnp.minimum(1 / slopes, deviations + slopes / 2))
        ceiling = round_up(total / jnp.sqrt(self.problem.n), 1024)
        return ceiling, ceiling * _RARE / deviations**2


def smoothed_law(logits: Array) -> Array:
    return (1 - _SPREAD) * jax.nn.softmax(logits) + _SPREAD / len(logits)


def entropies(masses: Float[Array, "B ..."], references: Array) -> Array:
    """Each kl(mass, reference), with the margin for rounding it and summing it."""
    entropy = kl_terms(masses, references)
    return entropy + summation_margin(masses[0].ravel()) * (entropy + masses)
