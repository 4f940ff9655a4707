"""Runs on one fixed data set, alone or with twins that leave out some of its rows.

The run has a program of its own, which leaves a trail for the twins' program to follow. So its
weights are the same to the last digit, with twins or without.
"""

import math
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import (
    LOOP_TRIPS,
    as_key,
    block_size,
    check_interrupt,
    compiled,
    is_traced,
    one_trace,
    outside_mesh,
    progress_bar,
    refuse_memory,
    seed_for,
    to_numpy,
    under_trace,
)
from ..montecarlo import Words, even_part, read_law, zero_if_finite
from ._batches import Batch
from ._checks import find_faults, is_stepwise, try_out
from ._run import Recipe, Run
from ._steering import Lane
from ._steps import Model

# The bytes of a trail and of a block of twins on a CPU, and the run's multiplications in one call.
_TRAIL_BYTES, _TWIN_BYTES, _PIECE = 2**22, 2**28, 2**30


class Omissions(NamedTuple):
    """Twins. Each leaves out the rows whose rank is at least its `low` and below its `high`."""

    low: Any
    high: Any
    # What a Poisson batch's divisor is multiplied by.
    share: Any
    # The index of each twin's gains.
    schedule: Any


class Removals(NamedTuple):
    """Twins. Each trains as shuffled epochs would on a data set that never held its row."""

    row: Any
    schedule: Any


class Trail(NamedTuple):
    """What a twin needs of one step of the run."""

    places: Array
    goal: Any
    normal: Any


def lead(run: Run, rows: Any, step: Array, lane: Lane, order: Array) -> tuple[Lane, Array, Trail]:
    """One step of the run."""
    order, places = run.next_places(step, order)
    own, normal = run.propose(lane, run.batch(step, rows, places)), run.noise(step)
    return run.unsteered(own, step, normal), order, Trail(places, own.point, normal)


def follow(
    run: Run, rows: Any, step: Array, carry: tuple, trail: Trail, twins: tuple
) -> tuple[tuple, Array]:
    """One step of each twin, and its two terms. `twins` holds the twins, the ranks and the gains.

    `carry` holds their lanes, and the order of the rows in their own epoch, if they have one.
    """
    (lanes, order), (each, ranks, gains) = carry, twins
    if isinstance(each, Removals):
        order, without = run.less_one(step, rows, order)
        own = each.row
    else:
        batch, own = run.batch(step, rows, trail.places), each
        ranks = jnp.take(ranks, trail.places, mode="clip")

        def without(twin: Omissions) -> Batch:
            return run.without(batch, (twin.low <= ranks) & (ranks < twin.high), twin.share)

    def one(lane: Lane, twin: Any, schedule: Array) -> tuple[Lane, Array]:
        gain, meets = gains[schedule, step], gains[schedule, -1] == 1
        proposal = run.propose(lane, without(twin))
        return run.steered(proposal, trail.goal, gain, meets, step, trail.normal)

    lanes, terms = jax.vmap(one)(lanes, own, each.schedule)
    return (lanes, order), terms


class _Shape(NamedTuple):
    """What is static in the programs. With a length of 1 they hold no loop."""

    n: int
    length: int
    branching: bool


def _steps(shape: _Shape, span: Array, step: Callable, carry: Any) -> tuple[Any, Any]:
    """As `lax.scan` over the steps of `span`, whose outputs are padded to the fixed length."""
    if shape.length == 1:
        carry, output = step(span[0], carry)
        return carry, jax.tree.map(lambda x: x[None], output)

    def body(number: Array, both: tuple) -> tuple:
        carry, output = step(number, both[0])
        return carry, jax.tree.map(lambda x, y: x.at[number - span[0]].set(y), both[1], output)

    shapes = jax.eval_shape(step, span[0], carry)[1]
    empty = jax.tree.map(lambda x: jnp.zeros((shape.length, *x.shape), x.dtype), shapes)
    return jax.lax.fori_loop(span[0], span[1], body, (carry, empty))


def _begin(run: Run, shape: _Shape, rows: Any, own: None) -> tuple:
    return run.start(), run.batches.start()


def _lead(run: Run, shape: _Shape, rows: Any, carry: tuple, span: Array) -> tuple:
    def step(number: Array, carry: tuple) -> tuple:
        lane, order, trail = lead(run, rows, number, *carry)
        return (lane, order), trail

    return _steps(shape, span, step, carry)


def _follow(run: Run, shape: _Shape, rows: Any, own: tuple, span: Array, twins: tuple) -> tuple:
    carry, trails = own

    def step(number: Array, carry: tuple) -> tuple:
        trail = jax.tree.map(lambda x: x[number - span[0]], trails)
        return follow(run, rows, number, carry, trail, twins)

    return _steps(shape, span, step, carry)


def _check(run: Run, shape: _Shape, rows: Any, own: tuple, steps: Array, steered: Array) -> dict:
    lane, lanes = own
    met = jax.tree.map(
        lambda v, w: jnp.where(steered.reshape(-1, *[1] * w.ndim), v, w),
        lanes.weights,
        lane.weights,
    )
    finite = zero_if_finite([(x.weights, x.health) for x in own])
    faults = run.faults(lane, rows, steps)
    return {"diverged": jnp.isnan(finite), **faults, "unmet": run.unmet(lane.weights, met)}


def _for_runs(
    part: Callable, learner: Any, shape: _Shape, seeds: Any, rows: Any, own: Any, *shared: Any
) -> Any:
    """A part of the work, for each of a block of runs. `own` has an axis of runs."""

    def one(seeds: Words, own: Any) -> Any:
        return part(Run(learner, shape.n, seeds, shape.branching), shape, rows, own, *shared)

    if len(seeds) > 1:
        return jax.vmap(one)(seeds, own)
    # An axis of length 1 would turn the matrix products into slower batched ones.
    return jax.tree.map(lambda x: x[None], one(*jax.tree.map(lambda x: x[0], (seeds, own))))


def _judged(learner: Any, seeds: Any, weights: Any) -> Any:
    return Model(learner._code.init(as_key(seeds[0]))).judged(weights)


class Ended(NamedTuple):
    """A block of runs with a block of twins, at its end."""

    # With an axis of runs, and for the twins an axis of twins after it.
    weights: Any
    twins: Any
    # The sums over the steps [run, twin] of <u, xi> and |u|^2 / 2, and of their sizes, in float64.
    along: np.ndarray
    divergence: np.ndarray
    size: np.ndarray

    @property
    def log_ratio(self) -> np.ndarray:
        """L, with a margin for the rounding of each step's sums over the weights."""
        return self.along + self.divergence + 64 * np.finfo(np.float32).eps * self.size


class Runner:
    """A learner on one data set. It lasts for one public call."""

    def __init__(self, learner: Recipe, rows: Any, loss: Any = None) -> None:
        self.learner, self.n = learner, len(jax.tree.leaves(rows)[0])
        example = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), rows)
        self.cost = try_out(learner, self.n, example, loss)
        self._stepwise = is_stepwise(learner, self.n, example)
        self._word = jnp.result_type(float).itemsize
        self._bytes = self._word * self.cost.held
        self.check_memory(0)
        self.rows = jax.device_put(rows)

    def check_memory(self, twins: int, differentiated: bool = False) -> None:
        """Raise unless a run fits with so many twins, and with what its gradient would keep."""
        weights, steps = self.cost.weights, self.learner.steps
        # Beside a step's own arrays there are the weights before it, its goal and its noise.
        needed = (1 + twins) * (self._bytes + 3 * self._word * weights)
        if differentiated:
            needed += (1 + twins) * 2 * math.isqrt(steps) * self._word * weights
        what = f"a run of {weights:,} weights" + f" with {twins} twins" * (twins > 0)
        hint = "lower batch_size, or shrink the model" + ", or pass gain_steps=0" * differentiated
        refuse_memory(needed, what, hint)

    def blocks(self, runs: int, twins: int) -> tuple[int, int]:
        """How many runs, and twins of each, go through at one time."""
        twins = even_part(twins, block_size(self._bytes, on_cpu=_TWIN_BYTES))
        return even_part(runs, block_size((twins + 1) * self._bytes)), twins

    def go(self, seeds: np.ndarray, twins: tuple | None, bar: Any, repeats: int = 1) -> Ended:
        """A block of runs, by their seeds [run, 3, 2]. `repeats` is how many such blocks there are.

        `twins` holds their `Omissions` or `Removals`, each row's rank, and gains [schedule, step].
        """
        steps, cost, count = self.learner.steps, self.cost, len(twins[0].schedule) if twins else 0
        fitting = block_size(3 * self._word * cost.weights * len(seeds), on_cpu=_TRAIL_BYTES)
        length = min(steps, fitting, max(1, _PIECE // (cost.work * len(seeds))))
        shape = _Shape(
            self.n, 1 if self._stepwise else length, len(seeds) == 1 and not self._stepwise
        )
        learner, seeds, twins = jax.device_put((self.learner, seeds, twins))

        def call(part: Callable, trips: float, *arguments: Any) -> Any:
            program = compiled(_for_runs, runs=repeats * trips)
            return program(part, learner, shape, seeds, self.rows, *arguments)

        trips = steps if shape.length == 1 else steps / LOOP_TRIPS
        carry = call(_begin, 1, None)
        lanes = jax.tree.map(lambda x: jnp.repeat(x[:, None], count, 1), carry[0])
        order = carry[1] if twins and isinstance(twins[0], Removals) else None
        sums = np.zeros((3, len(seeds), count))
        for first in range(0, steps, shape.length):
            check_interrupt()
            span = np.array([first, min(first + shape.length, steps)], np.int32)
            carry, trails = call(_lead, trips, carry, span)
            if twins:
                (lanes, order), terms = call(_follow, trips, ((lanes, order), trails), span, twins)
                terms = np.asarray(terms, np.float64)
                with np.errstate(invalid="ignore"):
                    sums += [*np.moveaxis(terms.sum(1), -1, 0), np.abs(terms).sum((1, -1))]
            _refuse({"diverged": np.isnan(carry[0].health)})
            bar.update(int(span[1]) - first)
        steered = twins[2][twins[0].schedule, -1] == 1 if twins else np.zeros(0, bool)
        faults = call(_check, 1, (carry[0], lanes), np.int32(steps), steered)
        _refuse(faults | {"overflow": ~np.isfinite(sums)}, twins is not None)
        return Ended(carry[0].weights, lanes.weights, *sums)

    def model(self, seeds: np.ndarray, weights: Any) -> Any:
        """The whole model at these weights, in evaluation mode."""
        return compiled(_judged, runs=1)(self.learner, seeds, weights)


def _refuse(checks: dict[str, Any], steered: bool = False) -> None:
    needs = frozenset({"density"} if steered else ())
    for message, wrong in find_faults(None, to_numpy(checks), needs).items():
        if wrong.any():
            raise ValueError(f"the run {message}")


def first_model(learner: Recipe) -> Any:
    """A model of the structure that `train` returns."""
    model = Model(learner._code.init(jax.random.key(0)))
    return model.judged(model.weights)


def read_rows(data: Any) -> Any:
    if is_traced(data):
        raise ValueError("data must be concrete: this function cannot run under jit, vmap or grad")
    if callable(data):
        raise ValueError("data must hold arrays with a row for each example, but is a function")
    return read_law(data).rows


def seeds_of(key: Any, purpose: str = "train", runs: int = 1) -> np.ndarray:
    """The seeds [run, 3, 2] of independent runs. More runs leave the earlier ones as they are."""
    return np.random.SeedSequence(seed_for(key, purpose)).generate_state(6 * runs).reshape(-1, 3, 2)


def training_seeds(learner: Recipe, key: Any) -> np.ndarray:
    """The seeds [1, 3, 2] of the run whose weights are returned."""
    if key is None and learner.noise_multiplier is not None:
        # They come from no key, so nothing else that a call draws or keeps can lead back to them.
        return np.frombuffer(secrets.token_bytes(24), np.uint32).reshape(1, 3, 2)
    return seeds_of(key)


@one_trace()
def train(learner: Recipe, data: Any, key: Any, progress: bool | None) -> Any:
    if under_trace(learner):
        raise ValueError("train cannot run under jit, vmap or grad")
    with outside_mesh(), progress_bar(learner.steps, "training", progress) as bar:
        runner, seeds = Runner(learner, read_rows(data)), training_seeds(learner, key)
        weights = runner.go(seeds, None, bar).weights
        return runner.model(seeds[0], jax.tree.map(lambda x: x[0], weights))
