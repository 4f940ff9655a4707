"""The steps of the search for a posterior: optax on the objective of `_aim`."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from .._core import place
from .._core.tracing import trace
from ..optimize import optax_step, scale_by_progress, transformation
from . import _losses
from ._aim import WARM_UP, Goal, first_aim, loss_at, next_aim, objective
from ._coordinates import Coordinates
from ._examples import Batch, Examples
from ._priors import STEP, PriorGrid
from ._sampler import Sampler, TracedModel

# The draws of the weights for each row of a batch.
DRAWS = 2
# Up to this many weights that must be drawn whole, the search too draws them for each example.
_FEW_WEIGHTS = 256
# How many places in the buffer a step's normals may start at.
_STARTS = 2**16
# The rate rises over the first of so many parts of the search, and then falls along a cosine.
_PARTS = 50
_RATES = optax.warmup_cosine_decay_schedule(0.0, -1.0, warmup_steps=1, decay_steps=_PARTS)
_ADAM = optax.chain(
    optax.clip_by_global_norm(10.0),
    optax.scale_by_adam(b2=0.99),
    scale_by_progress(lambda progress: _RATES(_PARTS * progress)),
)
# The share of the steps before the prior is moved onto its grid.
_FREE_PRIOR = 0.6
# The surrogate is nearly the log loss at this power, which fits a prior and starts the warm-up.
_POWER = 0.05


class NormalBuffer(NamedTuple):
    """Standard normal draws, from which a step takes the slice that begins at `start`.

    Steps share draws, which is harmless since they only guide the search. Making new ones for each
    step would take a fifth of its time.
    """

    normals: Any
    start: Any = None

    def moved(self, generator: np.random.Generator) -> "NormalBuffer":
        return self._replace(start=np.asarray(generator.integers(_STARTS), np.int32))


def normal_buffer(
    law: Coordinates, examples: Examples, rows: int, generator: np.random.Generator
) -> NormalBuffer:
    """A buffer for batches of so many rows. Its first part does not depend on the mesh."""
    shared, own = _count_normals(Sampler(examples.model, law, careful=False))
    count = _STARTS + DRAWS * (shared + (rows + -rows % examples.devices) * own)
    normals = np.random.default_rng(generator.integers(2**63)).standard_normal(count, np.float32)
    return NormalBuffer(place(normals, examples.mesh))


def _count_normals(sampler: Sampler) -> tuple[int, int]:
    """How many of a draw's normals serve all the rows, and how many each row has of its own."""
    # A kernel for each row would be slow.
    slow = sampler.whole > _FEW_WEIGHTS or sampler.model.trace.convolves
    return (sampler.whole, sampler.normals - sampler.whole) if slow else (0, sampler.normals)


def drawn_outputs(
    model: TracedModel, law: Coordinates, batch: Batch, buffer: NormalBuffer, probes: Any = None
) -> tuple[Any, dict[int, Any]]:
    """The outputs and the dense layers' inputs, each [rows, draws, ...]. See `Sampler`."""
    sampler, rows = Sampler(model, law, careful=False), len(batch.x)
    shared, own = _count_normals(sampler)
    count = DRAWS * (shared + rows * own)
    normals = jax.lax.dynamic_slice_in_dim(buffer.normals, buffer.start, count)
    common = normals[: DRAWS * shared].reshape(DRAWS, shared)
    by_row = normals[DRAWS * shared :].reshape(rows, DRAWS, own)
    whole, units = (common, by_row) if shared else jnp.split(by_row, [sampler.whole], axis=-1)
    if shared and model.trace.convolves:
        # A convolution's gradient is three times as slow when it is mapped over its filters.
        def one(i: int) -> Any:
            probe = jax.tree.map(lambda x: x[:, i], probes)
            each_row = jax.vmap(sampler, (None, 0, None, 0, 0, 0))
            return each_row(law, batch.x, whole[i], units[:, i], batch.rotated, probe)

        return jax.tree.map(lambda *x: jnp.stack(x, 1), *map(one, range(DRAWS)))
    each_draw = jax.vmap(sampler, (None, None, 0, 0, None, 0))
    each_row = jax.vmap(each_draw, (None, 0, None if shared else 0, 0, 0, 0))
    return each_row(law, batch.x, whole, units, batch.rotated, probes)


class Point(NamedTuple):
    """What the optimizer moves: a prior, and the posterior in that prior's units.

    Attributes:
        position: The prior's, in its `PriorGrid`.
        shifts: The posterior's means less the prior's, over the prior's deviations.
        spreads: The posterior's log deviations less the prior's.
    """

    position: Any
    shifts: tuple[Any, ...]
    spreads: tuple[Any, ...]

    @property
    def kl(self) -> Any:
        terms = zip(self.shifts, self.spreads, strict=True)
        return sum(jnp.sum(u**2 + jnp.expm1(2 * v) - 2 * v) for u, v in terms) / 2


def point_of(posterior: Coordinates, grid: PriorGrid, position: np.ndarray) -> Point:
    prior = grid.at(position, np)
    means = zip(posterior.means, prior.means, prior.log_stds, strict=True)
    widths = zip(posterior.log_stds, prior.log_stds, strict=True)
    return Point(
        position,
        tuple(np.asarray((mean - centre) * np.exp(-log_std)) for mean, centre, log_std in means),
        tuple(np.asarray(ours - theirs) for ours, theirs in widths),
    )


def posterior_at(point: Point, grid: PriorGrid, xp: Any) -> Coordinates:
    prior = grid.at(point.position, xp)
    means = zip(prior.means, prior.log_stds, point.shifts, strict=True)
    return prior.replace(
        means=[xp.asarray(centre + xp.exp(log_std) * shift) for centre, log_std, shift in means],
        log_stds=[xp.asarray(a + b) for a, b in zip(prior.log_stds, point.spreads, strict=True)],
    )


class Stage(NamedTuple):
    """What the steps of one descent share. Its numbers are arrays, so that descents share code.

    Attributes:
        means_only: Whether it fits the means to the loss, as for a learnt prior.
        rate: A factor on the optimizer's updates.
        warms_up: Whether it starts with the log loss and with little weight on the KL.
    """

    model: TracedModel
    goal: Goal
    optimizer: Any
    means_only: bool
    rate: Any
    warms_up: Any


class Tally(NamedTuple):
    """What the steps so far have met.

    Attributes:
        dropped: How many were not finite, and changed nothing.
        least: The least loss. `most` is the greatest.
        undefined: Whether the surrogate loss was NaN at finite outputs.
    """

    steps: Any = np.int32(0)
    dropped: Any = np.int32(0)
    least: Any = np.float32(np.inf)
    most: Any = np.float32(-np.inf)
    undefined: Any = np.False_


class State(NamedTuple):
    point: Point
    optimizer_state: Any = None
    aim: Any = None
    tally: Tally = Tally()


def first_state(optimizer: Any, goal: Goal, point: Point) -> State:
    return State(point, transformation(optimizer or _ADAM, point).init(point), first_aim(goal))


def keeps_point(optimizer: Any, point: Point) -> bool:
    """Whether the optimizer's state holds a copy of the point, which new axes would make wrong."""
    init = optimizer and transformation(optimizer, point).init
    return bool(init) and any(trace(init, point).live().arguments)


def advance(
    stage: Stage, state: State, grid: PriorGrid, batches: Batch, buffer: NormalBuffer, count: Any
) -> State:
    """The state after the first `count` of the batches [rows, steps], each with its own start."""
    batches, starts = batches.gathered(), buffer.start

    def take(index: Any, state: State) -> State:
        batch = jax.tree.map(lambda x: x[:, index], batches._replace(resident=None))
        batch = batch._replace(shares=batch.shares * len(starts))
        return _step(stage, state, grid, batch, buffer._replace(start=starts[index]))

    return take(0, state) if len(starts) == 1 else jax.lax.fori_loop(0, count, take, state)


def _step(stage: Stage, state: State, grid: PriorGrid, batch: Batch, buffer: NormalBuffer) -> State:
    point, goal, aim = state.point, stage.goal, state.aim
    done = state.tally.steps / goal.steps
    warmth = jnp.where(stage.warms_up, done / WARM_UP, 1)
    power = _POWER if stage.means_only else jnp.clip(warmth, _POWER, 1)

    def value_at(point: Point) -> tuple[Any, Any]:
        if stage.means_only:
            point = jax.lax.stop_gradient(point)._replace(shifts=point.shifts)
        drawn, _ = drawn_outputs(stage.model, posterior_at(point, grid, jnp), batch, buffer)
        kl = None if stage.means_only else point.kl
        value, surrogate = objective(goal, aim, drawn, batch, kl, power, warmth < 1)
        return value, (drawn, surrogate, kl)

    rule = transformation(stage.optimizer or _ADAM, point)
    progress = None if stage.optimizer else (state.tally.steps + 1) / (goal.steps + 1)
    value, (drawn, surrogate, kl), _, updates, moments = optax_step(
        rule, value_at, point, state.optimizer_state, progress=progress
    )
    moved = optax.tree.add_scale(point, stage.rate, updates)
    # One bad batch must not poison the run.
    finite = jnp.isfinite(value + moved.kl) & ~jnp.isnan(moved.position).any()
    position = _next_position(point.position, moved.position, grid, done)
    moved = moved._replace(position=point.position if stage.means_only else position)
    point, moments = optax.tree.where(finite, (moved, moments), (point, state.optimizer_state))
    losses = _losses.values(loss_at(goal, aim.settings), drawn, batch.y)
    moved_aim = next_aim(goal, aim, drawn, losses, batch, kl, power, state.tally.steps)
    return State(point, moments, moved_aim, _counted(state.tally, finite, losses, drawn, surrogate))


def _next_position(old: Any, new: Any, grid: PriorGrid, done: Any) -> Any:
    free = jnp.clip(new, STEP * grid.low, STEP * grid.high)
    return jnp.where(done >= _FREE_PRIOR, STEP * grid.snap(old, jnp), free)


def _counted(tally: Tally, finite: Any, losses: Any, outputs: Any, surrogate: Any) -> Tally:
    ordinary = jnp.stack([jnp.isfinite(x).all() for x in jax.tree.leaves(outputs)]).all()
    return Tally(
        steps=tally.steps + 1,
        dropped=tally.dropped + ~finite,
        least=jnp.minimum(tally.least, losses.min()),
        most=jnp.maximum(tally.most, losses.max()),
        undefined=tally.undefined | (ordinary & jnp.isnan(surrogate)),
    )
