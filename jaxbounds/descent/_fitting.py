"""A run on one data set as a differentiable function, and gains that are fitted through it."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from .._core import cast, check_interrupt, compiled, float64, progress_bar, to_numpy
from ..measures import safe_sqrt
from ..montecarlo import Words, entries, zero_if_finite
from ._gains import KNOTS, check_steering, gains_of
from ._one_data_set import Runner, follow, lead
from ._recipe import Recipe
from ._run import Run

_OPTIMIZER = optax.adam(0.15)


def steered(learner: Recipe, factors: Array) -> Array:
    """Gains [schedule, step], from factors [schedule, knot] of even spreading."""
    noise, steps = jnp.asarray(learner._schedule), np.int32(learner.steps)
    if learner.whole_path:
        return jnp.ones((len(factors), steps), noise.dtype)
    return jax.vmap(lambda x: gains_of({"factors": x}, noise, steps))(factors)


def smooth_run(learner: Recipe, rows: Any, seeds: Words, twins: tuple) -> tuple:
    """The last model, and each twin's divergence, which is +inf where anything went wrong."""
    run, count = Run(learner, len(jax.tree.leaves(rows)[0]), seeds), len(twins[0].schedule)

    def step(number: Array, carry: tuple) -> tuple:
        lane, order, others, divergence = carry
        lane, order, trail = lead(run, rows, number, lane, order)
        others, terms = follow(run, rows, number, others, trail, twins)
        return lane, order, others, divergence + terms[:, 1]

    order = run.batches.start()
    first = run.start(), order, (run.start(count), order), jnp.zeros(count)
    lane, _, (lanes, _), divergence = through_steps(step, first, learner.steps)
    faults = [
        *run.faults(lane, rows, learner.steps).values(),
        run.unmet(lane.weights, lanes.weights),
        jnp.isnan(zero_if_finite([divergence, *((x.weights, x.health) for x in (lane, lanes))])),
    ]
    return run.model.judged(lane.weights), jnp.where(jnp.stack(faults).any(), jnp.inf, divergence)


def _improve(learner: Any, rows: Any, seeds: Any, twins: tuple, factors: Any, state: Any) -> tuple:
    def objective(factors: Array) -> Array:
        divergence = smooth_run(learner, rows, seeds, (*twins, steered(learner, factors)))[1]
        return safe_sqrt(divergence).mean()

    value, grad = jax.value_and_grad(objective)(factors)
    updates, state = _OPTIMIZER.update(grad, state)
    return value, optax.apply_updates(factors, updates), state


def fit_gains(
    runner: Runner, seeds: np.ndarray, twins: tuple, steps: int, progress: Any
) -> np.ndarray:
    """Gains [schedule, step] for these twins, after so many steps of search from even spreading.

    The noise of `seeds` must not be that of any run that reports.
    """
    learner = runner.learner
    best = factors = np.ones((twins[0].schedule.max() + 1, KNOTS), jnp.result_type(float))

    def gains_at(factors: np.ndarray) -> np.ndarray:
        with float64():
            return to_numpy(steered(cast(learner, np.float64), cast(factors, np.float64)))

    check_steering(gains_at(best)[0], to_numpy(learner._schedule))
    if steps and not learner.whole_path:
        runner.check_memory(len(twins[0].schedule), differentiated=True)
        least, state = np.inf, _OPTIMIZER.init(factors)
        improve = compiled(_improve, runs=steps + 1)
        with progress_bar(steps + 1, "learning the gains", progress) as bar:
            for _ in range(steps + 1):
                check_interrupt()
                value, *after = improve(learner, runner.rows, seeds, twins, factors, state)
                if not np.isfinite(value):
                    break
                least, best = (value, factors) if value < least else (least, best)
                factors, state = to_numpy(after)
                bar.update()
    return gains_at(best)


def through_steps(one_step: Callable[[Array, Any], Any], carry: Any, steps: int) -> Any:
    """All the steps, in segments of about their root, of which a gradient keeps only the starts."""
    if not entries(carry):
        return carry
    root = math.isqrt(steps)
    length = next((k for k in range(root, root // 2, -1) if steps % k == 0), root)

    def step(carry: Any, number: Array) -> tuple[Any, None]:
        after = one_step(jnp.minimum(number, steps - 1), carry)
        if steps % length:
            after = jax.tree.map(lambda *x: jnp.where(number < steps, *x), after, carry)
        return after, None

    @jax.checkpoint
    def segment(carry: Any, first: Array) -> tuple[Any, None]:
        return jax.lax.scan(step, carry, first + jnp.arange(length, dtype=jnp.int32))

    return jax.lax.scan(segment, carry, jnp.arange(0, steps, length, dtype=jnp.int32))[0]
