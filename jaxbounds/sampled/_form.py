"""What the forms on sampled problems share: a bound that is the mean of one term for each draw."""

from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core import cast, replace, to_numpy
from ..bounds import SUBGAUSSIAN_INCREMENTS, Figure, Form, Params
from ._confidence import upper_confidence
from ._moments import Moments, moments_of
from ._posteriors import Posteriors, find_faults
from ._problem import SampledProblem
from ._sources import Role, Stored
from ._stream import take

# The draws that choose the start, those that rank candidates, and those of a plain call.
_PILOT_BATCHES = 4
_JUDGE_DRAWS = 1024
_CALL_DRAWS = 1024
# How often a search goes through stored rows, by default. More would fit their noise.
_PASSES = 64


class SampledForm(Form):
    """A bound of the shape E min(sum of `terms`, ceiling) + remainder."""

    # Posteriors of fitting draws, from which `init` is chosen.
    pilot: Posteriors = None

    stochastic: ClassVar = True

    def __init__(self, bound: Any, problem: SampledProblem) -> None:
        self.bound, self.problem, self.pilot = bound, problem, None
        self.refuse()
        count = _PILOT_BATCHES * problem.batch_size
        batches = problem._posteriors(Role.FIT, jax.random.key(0), count, self.allows_singular())
        self.pilot = jax.tree.map(lambda *x: jnp.concatenate(x), *(batch for batch, _ in batches))

    def refuse(self) -> None:
        """Raise ValueError if the problem lacks what the bound needs."""

    def increments(self) -> str:
        """The assumptions of a chain that may end at a loss of 0."""
        own = "" if self.problem.scales is None else ", as has each loss"
        return SUBGAUSSIAN_INCREMENTS + own

    def allows_singular(self) -> bool:
        return False

    def terms(self, params: Params, posteriors: Posteriors) -> Float[Array, "B K"]:
        """Each posterior's term at each level."""
        raise NotImplementedError

    def ceiling(self, params: Params) -> tuple[Array, Array]:
        """Where a draw's total may be cut off (+inf if nowhere), and what the cut costs."""
        raise NotImplementedError

    def usual_steps(self) -> int:
        return 500

    def steps(self) -> int:
        source, steps = self.problem.source, self.usual_steps()
        if isinstance(source, Stored):
            return min(steps, _PASSES * source.count(Role.FIT, 0) // self.problem.batch_size + 50)
        return steps

    def objective(self, params: Params, key: Array) -> Array:
        # The cut is left out: a draw above it would have no gradient to bring it down.
        numbers = self.problem.source.pick(key, self.problem.batch_size)
        return self.terms(params, self._fitting(key, numbers)).sum(1).mean()

    def __call__(self, params: Params) -> Array:
        return self.shares(params).sum()

    def shares(self, params: Params) -> Array:
        problem, size = self.problem, self.problem.batch_size
        count = problem.source.count(Role.FIT, min(problem.draws, _CALL_DRAWS))
        ceiling, remainder = self.ceiling(params)

        @jax.checkpoint
        def add(total: Array, first: Array) -> tuple[Array, None]:
            numbers = first + jnp.arange(size, dtype=jnp.int32)
            batch = self._fitting(jax.random.key(1), numbers)
            terms = self.terms(params, batch)
            over = (totals := terms.sum(1)) > ceiling
            terms *= (jnp.where(over, ceiling, 1) / jnp.where(over, totals, 1))[:, None]
            faults = find_faults(
                jax.lax.stop_gradient(batch), problem._layout, self.allows_singular()
            )
            terms = jnp.where(jnp.stack(list(faults.values())).any(0)[:, None], jnp.inf, terms)
            return total + jnp.where((numbers < count)[:, None], terms, 0).sum(0), None

        start = jnp.zeros(self.levels(), ceiling.dtype)
        total = jax.lax.scan(add, start, jnp.arange(0, count, size, dtype=jnp.int32))[0]
        return (total / count).at[-1].add(remainder)

    def levels(self) -> int:
        return getattr(self.bound, "levels", 1)

    def judge(self, params: Params, key: Array) -> float:
        return self._moments(params, Role.JUDGE, key)[0].mean

    def certify(self, params: Params, key: Array) -> Figure:
        self.check(params)
        found, ceiling, remainder = self._moments(params, Role.REPORT, key)
        delta = self.problem.delta
        if delta is None:
            return Figure(found.mean + remainder, "estimate", found.standard_error)
        pilot = self._moments(params, Role.JUDGE, key)[0]
        upper = upper_confidence(found, pilot, ceiling, delta)
        return Figure(upper + remainder, "confidence bound", delta=delta)

    def _fitting(self, key: Array, numbers: Array) -> Posteriors:
        batch = take(self.problem.source, Role.FIT, key, numbers, self.problem.mesh)
        return cast(batch, self.problem.n.dtype)

    def _moments(self, params: Params, role: Role, key: Array) -> tuple[Moments, float, float]:
        """The moments of the cut terms on the draws of a role, the ceiling and the remainder."""
        problem = self.problem
        wanted = problem.draws if role == Role.REPORT else min(problem.draws, _JUDGE_DRAWS)
        count = problem.source.count(role, wanted)
        # Without its source, one compilation serves all problems of the same shapes.
        bare = replace(self, problem=replace(problem, source=None, draws=0, delta=None))
        ceiling, remainder = _ceiling(bare, params)
        found = moments_of(
            to_numpy(_totals(bare, params, batch, ceiling))[:kept]
            for batch, kept in problem._posteriors(role, key, count, self.allows_singular())
        )
        return found, float(ceiling), float(remainder)


@eqx.filter_jit
def _ceiling(form: SampledForm, params: Params) -> tuple[Array, Array]:
    return form.ceiling(params)


@eqx.filter_jit
def _totals(form: SampledForm, params: Params, posteriors: Posteriors, ceiling: Array) -> Array:
    totals = form.terms(params, cast(posteriors, ceiling.dtype)).sum(1)
    return jnp.minimum(jnp.where(jnp.isnan(totals), jnp.inf, totals), ceiling)


def need(problem: SampledProblem, name: str) -> None:
    if getattr(problem, name) is None:
        option = "scales= or loss_range=" if name == "scales" else f"{name}="
        raise ValueError(f"the problem has no {name}: pass {option}")
