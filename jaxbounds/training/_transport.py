"""`Wasserstein` on a training problem: transport from the law of a run's losses to its split.

With v a run's N losses, and g_z = -1 / n on its sample and 1 / (N - n) elsewhere, its gap is
<v, g>. For any fixed centre m and matrix L, and any s and shift that may depend on v::

    E gap  <=  E [ H(v - m - L s - shift) + |s|^2 / 2 ]  +  E |L' g|^2 / 2

H(a) is the most that <a, g> can be when each g_z takes either of its values. It pays for a part
of v row by row, and the two squares pay for the rest jointly. docs/proofs.md has the proof.
"""

import math
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import block_size, compiled, eps, matmul, round_up, tiny, to_numpy
from ..bounds import Params, Settings, Wasserstein, check_shapes, form_of
from ..measures import or_one
from ..montecarlo import Report, Words
from ._problem import TrainingProblem
from ._runs import Runs, RunsForm
from ._setup import FIT_SEED

# The most axes of L, and the most entries in all of them.
_AXES, _AXIS_ENTRIES = 192, 2**22
# A row's scale is at least this share of the mean one.
_LEAST_SPREAD = 0.02
# A search starts from the best of these. Each says how far the centre is from its best place row by
# row towards the median, and what share L has of its best size for Gaussian losses. The first
# nearly pays row by row, which is best for a 0-1 loss, and still has a slope in L.
_STARTS = (0.0, 0.03), (0.5, 0.5), (1.0, 0.8)
# The rounds, the penalty and the over-relaxation of the solver that splits a run's losses.
_ROUNDS, _PENALTY, _RELAXATION = 8, 3.0, 1.6
# The steps of a search, and the runs in each: so many, or fewer that hold about so many losses.
_STEPS, _BATCH, _BATCH_ENTRIES = 80, 32, 2**18


class _Plan(NamedTuple):
    """The centre, and L = sqrt(unit) diag(rows) axes diag(sizes), whose axes are orthonormal."""

    centre: Array
    unit: Array
    rows: Array
    axes: Array
    sizes: Array


@form_of(Wasserstein, TrainingProblem)
class TransportForm(RunsForm[Wasserstein]):
    reads: ClassVar = ("losses",)

    @property
    def ends(self) -> tuple[float, float]:
        """The two values of g_z."""
        return -1 / self.problem.n, 1 / (self.rows - self.problem.n)

    @property
    def variance(self) -> float:
        """The variance of g along any direction whose entries add up to 0."""
        return -math.prod(self.ends) * self.rows / (self.rows - 1)

    def block(self) -> int:
        return block_size(8 * self.rows, on_cpu=2**21)

    def given(self, logits: Any, normal: Any) -> None:
        raise ValueError("Wasserstein has no prior to choose, so with_prior does not apply")

    def init(self) -> Params:
        runs = self.fitting_runs()
        losses, first = runs["losses"], self.axis_runs(runs)
        ranked = jnp.sort(losses[:first], 0)
        # Row by row, the best centre is the quantile at the share of the rows that is trained on.
        low, middle = ranked[first * self.problem.n // self.rows], ranked[first // 2]
        unit = or_one(jnp.abs(losses - middle).mean())
        moved = (losses - middle) / unit
        moved -= moved[:first].mean(0)
        spreads = moved.std(0) + _LEAST_SPREAD
        # The best L L' is near the root of the losses' covariance.
        rows = jnp.sqrt(spreads)
        flat = 1 / rows / jnp.linalg.norm(1 / rows)
        moved = moved / rows - jnp.outer(matmul(moved / rows, flat), flat)
        count = max(1, min(_AXES, _AXIS_ENTRIES // self.rows, first // 2, self.rows - 1))
        axes = jnp.linalg.svd(moved[:first], full_matrices=False)[2][:count].T
        seen, lengths = (matmul(moved[first:], axes) ** 2).mean(0), matmul(spreads, axes**2)
        sizes = (seen / lengths / self.variance) ** 0.25
        frame = {"low": low, "middle": middle, "unit": unit, "spreads": spreads}
        params = {"frame": frame | {"axes": axes, "sizes": sizes}}
        params |= dict.fromkeys(["shifts", "log_rows"], jnp.zeros_like(low))
        held = {"losses": losses[first:][: 2 * self._batch]}

        def start(pair: Array) -> Params:
            return params | {"centring": pair[0], "sizes": jnp.full_like(sizes, pair[1])}

        starts = jnp.asarray(_STARTS, sizes.dtype)
        return start(starts[jax.lax.map(lambda x: self._mean(start(x), held), starts).argmin()])

    def check(self, params: Params) -> None:
        sizes = np.shape(params.get("sizes", [0])) if isinstance(params, dict) else (1,)
        rows, sizes = (self.rows,), sizes[:1] or (1,)
        frame = dict.fromkeys(["low", "middle", "spreads"], rows)
        frame |= {"unit": (), "axes": rows + sizes, "sizes": sizes}
        own = {"centring": (), "shifts": rows, "log_rows": rows, "sizes": sizes}
        check_shapes(params, {"frame": frame} | own)

    def plan(self, params: Params) -> _Plan:
        frame = params["frame"]
        unit, spreads = jnp.abs(frame["unit"]), jnp.abs(frame["spreads"])
        centre = frame["low"] + params["centring"] * (frame["middle"] - frame["low"])
        rows = jnp.sqrt(spreads) * jnp.exp(params["log_rows"])
        sizes = frame["sizes"] * params["sizes"]
        return _Plan(centre + unit * spreads * params["shifts"], unit, rows, frame["axes"], sizes)

    def of_run(self, params: Params, run: Runs, seed: Words) -> dict[str, Array]:
        plan, (low, high) = self.plan(params), self.ends
        moved = (run["losses"] - plan.centre) / plan.unit
        common, shift = self._split(moved, plan)
        joint = plan.rows * matmul(plan.axes, plan.sizes * common)
        whole, rest = (jnp.maximum(low * x, high * x) for x in (moved, moved - joint - shift))
        squares = (common**2).sum() / 2
        splits = rest.sum() + squares < whole.sum()
        # A row's part of the joint term follows how far that term moves its loss.
        sizes = (joint / plan.rows) ** 2
        shares = jnp.where(splits, rest + squares * sizes / or_one(sizes.sum()), whole)
        term = jnp.where(splits, rest.sum() + squares, whole.sum())
        # The split may cancel most of each entry, and an entry may underflow.
        term += 64 * eps(term) * whole.sum() + tiny(term) / eps(term) * self.rows
        return {"term": round_up(plan.unit * term, 1024), "shares": plan.unit * shares}

    def _split(self, moved: Array, plan: _Plan) -> tuple[Array, Array]:
        """Nearly the best s and shift, by the alternating direction method of multipliers."""
        (rows, axes, sizes), penalty = plan[2:], _PENALTY * math.sqrt(self.variance)
        slopes, level = penalty * sizes / (1 + penalty * sizes**2), (1 / rows**2).sum()
        # The rounds would take out a large shift only slowly.
        first = (moved / rows**2).sum() / level
        target = (moved - first) / rows
        # Each run gets a copy, so that a batch's gradient is added up once and not in every round.
        rows += jax.lax.stop_gradient(0 * target)

        def advance(_: Any, state: tuple) -> tuple:
            point, (low, high) = state[0], (end / penalty * rows for end in self.ends)
            # The gradient of jnp.clip divides to settle ties, which is slow.
            dual = jnp.where(point < low, low, jnp.where(point > high, high, point))
            goal = target - point + 2 * dual
            shift = (goal / rows).sum() / level
            common = slopes * matmul(goal - shift / rows, axes)
            left = target - matmul(axes, sizes * common) - shift / rows
            return point + _RELAXATION * (left + dual - point), common, shift

        found = jax.lax.fori_loop(0, _ROUNDS, advance, (target, 0 * sizes, 0 * level))[1:]
        common, shift = (jnp.where(jnp.isfinite(x), x, 0) for x in found)
        return common, first + shift

    def _constants(self, params: Params) -> Array:
        """Each row's part of E |L' g|^2 / 2."""
        plan = self.plan(params)
        columns = plan.rows[:, None] * plan.axes
        return (
            plan.unit * self.variance / 2 * matmul((columns - columns.mean(0)) ** 2, plan.sizes**2)
        )

    def constant(self, params: Params) -> Array:
        return round_up(self._constants(params).sum(), 1024)

    def _limits(self, params: Params) -> tuple[Array, Array, Array]:
        """The most that <v - m, g> can be, the constant, and each row's part of that."""
        centre, n = jnp.sort(self.plan(params).centre), self.problem.n
        # From the entry between them the two means have opposite signs, so nothing cancels.
        centre -= centre[-n]
        ceiling = round_up(self.width + (centre[-n:].mean() - centre[:-n].mean()), 1024)
        return ceiling, self.constant(params), self._constants(params)

    @property
    def _batch(self) -> int:
        return min(_BATCH, _BATCH_ENTRIES // self.rows + 2)

    def _mean(self, params: Params, runs: Runs) -> Array:
        found = jax.vmap(self.of_run, (None, 0, None))(params, runs, jnp.asarray(FIT_SEED))
        return found["term"].mean() + self.constant(params)

    def objective(self, params: Params, key: Array) -> Array:
        return self._mean(params, self.batch(key, self._batch))

    def score(self, params: Params, key: Array) -> float:
        terms = self.measured(params, self.held_runs(self.problem.runs), FIT_SEED)["term"]
        ceiling, constant, _ = to_numpy(compiled(TransportForm._limits)(self, params))
        # This is about what the ceiling will add to a confidence bound.
        added = 0 if self.delta is None else -math.log(self.delta) * ceiling / self.problem.runs
        return float(terms.mean() + constant + added)

    def report(self, params: Params, key: Array, pilot: bool = False) -> Report:
        terms, means = self.reported(params, key)
        ceiling, constant, constants = to_numpy(compiled(TransportForm._limits)(self, params))
        labels = self.problem._index and self.problem._index.value
        parts = {"shares": means["shares"] + constants, "labels": labels}
        return Report(
            terms, float(ceiling), self.jump, float(constant), self.problem._loss_width, parts
        )

    def settings(self) -> Settings:
        rates = {"centring": 1.0, "shifts": 0.03, "log_rows": 0.1, "sizes": 0.5}
        return super().settings()._replace(steps=_STEPS, rates=rates, narrow=True)
