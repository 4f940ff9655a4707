"""The gains by which a twin is pushed towards its run, and their fitting."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from .._core import cast, check_interrupt, compiled, float64, progress_bar, to_numpy
from ..bounds import Params
from ..measures import safe_sqrt
from ..montecarlo import Words, entries, zero_if_finite
from ._run import Recipe, Run
from ._twins import Runner, follow, lead

KNOTS = 8


def even_gains(noise: Float[Array, " T"]) -> Float[Array, " T"]:
    """Each step's share of the variance still to come: 1 / (steps left) for constant noise.

    These gains remove a constant difference with the least divergence.
    """
    variance = (noise / jnp.where(noise.max() > 0, noise.max(), 1)) ** 2
    remaining = jnp.cumsum(variance[::-1])[::-1]
    # The floor keeps the quotient's derivative finite. It only lowers a gain.
    return variance / jnp.maximum(remaining, jnp.finfo(noise.dtype).tiny ** 0.5)


@functools.partial(compiled, runs=10)
def gains_of(params: Params, noise: Float[Array, " T"], steps: Any) -> Array:
    """The gains of a run that stops after `steps`, the last of them exactly 1, and then zeros."""
    total = len(noise)
    left = steps - jnp.arange(total)
    if "gains" in params:
        gains = params["gains"]
    else:
        # The knots are evenly spaced in log(steps left), from 2 steps to all of them.
        span = math.log(max(total, 3) / 2)
        place = (KNOTS - 1) * jnp.log(jnp.maximum(left, 2).astype(noise.dtype) / 2) / span
        below = jnp.clip(place.astype(jnp.int32), 0, KNOTS - 2)
        low, high = params["factors"][below], params["factors"][below + 1]
        factors = low + (place - below) * (high - low)
        gains = factors * even_gains(jnp.where(left > 0, noise, 0))
    return jnp.where(left > 1, gains, left == 1).astype(noise.dtype)


def check_params(params: Params, steps: int) -> None:
    shapes, allowed = jax.tree.map(np.shape, params), ({"factors": (KNOTS,)}, {"gains": (steps,)})
    if shapes not in allowed:
        raise ValueError(f"params must have the shapes {allowed[0]} or {allowed[1]}, not {shapes}")


def check_steering(gains: np.ndarray, noise: np.ndarray) -> None:
    """Raise unless each step that is steered has noise."""
    if not np.isfinite(gains).all():
        raise ValueError("params must be finite")
    silent = (gains != 0) & (noise == 0)
    if not silent.any():
        return
    if not noise.any():
        raise ValueError(
            "steering a twin needs noise, and the learner has none: give GradientDescent a "
            "noise, or use Coupling(), which covers plain SGD"
        )
    if silent[-1]:
        raise ValueError(
            "steering a twin needs noise at the last step, where the two runs must meet: end the "
            "schedule above 0, or use Coupling()"
        )
    raise ValueError(
        f"steering a twin needs noise at each step whose gain is not 0, and step {silent.argmax()} "
        "has none"
    )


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
