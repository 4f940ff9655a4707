"""Where the noise enters a step, and how a twin is pushed there.

A *twin* is a second run that shares the first run's noise but not all of its rows. At each step it
is *pushed* towards the first run by a share of their difference, which is called the step's *gain*.

A step has two halves. `propose` goes as far as it can without the noise. `settle` pushes the
proposal towards a goal, which is the first run's proposal, and adds the noise. The push u is known
before the noise xi is drawn, and the step adds <u, xi> + |u|^2 / 2 to the log ratio of the two
laws, with u in units of the noise.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array

from .._core import Values, compiled, is_traced, to_numpy
from .._core.tracing import Degree, trace
from ._batches import Batch
from ._steps import GradientStep, OwnStep, all_finite, apply_updates, keep_dtypes, widened

# Noise must be this many times the weights' rounding error for a push to be carried by it.
_ABOVE_ROUNDING = 8


class RunState(NamedTuple):
    """The weights and optimizer state of one run or twin, between two steps."""

    weights: Any
    # With a step of the user's own, that step's state.
    optimizer_state: Any
    # False once an objective or a gradient was NaN or inf.
    is_finite: Array
    # The step at which twins meet the run, if that can come before the last.
    meeting: Array | None = None


class Proposal(NamedTuple):
    """A step without its noise."""

    # What a twin is steered by: the new weights, the gradient or a `Goal`.
    point: Any
    is_finite: Array
    # Whatever `settle` needs besides.
    kept: Any


# The state after a step, and the step's two terms, <u, xi> and |u|^2 / 2.
Settled = tuple[RunState, Array]


def _terms(pushes: Any, normal: Any) -> Array:
    pairs = list(zip(jax.tree.leaves(pushes), jax.tree.leaves(normal), strict=True))
    along, squares = sum((u * xi).sum() for u, xi in pairs), sum((u**2).sum() for u, _ in pairs)
    return jnp.stack([along, squares / 2]).astype(float)


def _per_noise(push: Array, deviation: Array) -> Array:
    # No noise is harmless while there is no push. With one, it makes the terms infinite.
    return push / jnp.where((deviation > 0) | (push != 0), deviation, 1)


class WeightNoise:
    """Noise that is added to the weights after the step, with a scale for each weight or not."""

    meeting = None

    def __init__(self, rule: GradientStep | OwnStep, noise: Array, scale: Any) -> None:
        self._rule, self._noise, self._scale = rule, jnp.asarray(noise), scale

    def deviations(self, step: Any, weights: Any) -> Any:
        """The deviation of a step's noise in each weight, or less."""
        if self._scale is None:
            return jax.tree.map(lambda _: self._noise[step], weights)
        return jax.tree.map(lambda x: self._noise[step] * x, self._scale)

    def reach(self) -> Array:
        """About how far all the noise together moves a weight."""
        return jnp.linalg.norm(self._noise) * (1 if self._scale is None else largest(self._scale))

    def propose(self, state: RunState, batch: Batch) -> Proposal:
        moved, after, is_finite = self._rule(state.weights, state.optimizer_state, batch)
        return Proposal(moved, state.is_finite & is_finite, after)

    def settle(self, own: Proposal, goal: Any, gain: Array, step: Array, normal: Any) -> Settled:
        apart = jax.tree.map(jnp.subtract, *widened((goal, own.point)))
        ratio = _per_noise(gain, self._noise[step])
        pushes = jax.tree.map(lambda d: ratio * d, apart)
        if self._scale is not None:
            pushes = jax.tree.map(_per_noise, pushes, self._scale)
        weights = jax.tree.map(
            lambda x, d, deviation, xi: (x + (gain * d + deviation * xi)).astype(x.dtype),
            *(own.point, apart, self.deviations(step, apart), normal),
        )
        return RunState(weights, own.kept, own.is_finite), _terms(pushes, normal)


class _Held(NamedTuple):
    """What `settle` needs to take the optimizer's step, once the gradient has its noise."""

    weights: Any
    optimizer_state: Any
    grad: Any
    deviation: Array
    # The optimizer's update, and how far a unit of each entry of the gradient moves it.
    updates: Any = None
    slopes: Any = None


class GradientNoise:
    """Noise that is added to the gradient, before any optimizer.

    Twins can only be made to meet by giving them the first run's gradient at every step.
    """

    meeting: Any = None

    def __init__(self, rule: GradientStep, deviations: Array, size: int) -> None:
        self._rule, self._deviations = rule, jnp.asarray(deviations)
        self._reach = jnp.linalg.norm(self._deviations) / size

    def deviations(self, step: Any, weights: Any) -> Any:
        return None

    def reach(self) -> Array:
        return self._reach

    def propose(self, state: RunState, batch: Batch) -> Proposal:
        value, grad = self._rule.gradient(state.weights, batch)
        deviation = self._deviations[batch.step] / batch.size
        kept = _Held(state.weights, state.optimizer_state, grad, deviation)
        return Proposal(grad, state.is_finite & all_finite((value, grad)), kept)

    def settle(self, own: Proposal, goal: Any, gain: Array, step: Array, normal: Any) -> Settled:
        pushes = jax.tree.map(lambda g, x: gain * (g - x), goal, own.point)
        # An optimizer may blow up a difference in the last digit, so a gain of 1 leaves none.
        pushed = jax.tree.map(
            lambda g, x, u: jnp.where(gain == 1, g, x + u), goal, own.point, pushes
        )
        return self._through_optimizer(own, pushed, pushes, normal)

    def _through_optimizer(self, own: Proposal, pushed: Any, pushes: Any, normal: Any) -> Settled:
        weights, state, _, deviation = own.kept[:4]
        # Rounding before the noise would let one row move the gradient by more than its clip.
        noisy = keep_dtypes(jax.tree.map(lambda g, xi: g + deviation * xi, pushed, normal), weights)
        terms = _terms(jax.tree.map(lambda u: u / deviation, pushes), normal)
        # The objective's value has no noise, so the optimizer is not given it.
        return RunState(*self._rule.update(weights, state, noisy), own.is_finite), terms


class Response(NamedTuple):
    """How noise on the gradient reaches the weights through an optimizer.

    A push on the gradient takes a twin to given weights, whatever the noise is, only if each
    weight's step is affine in its own gradient, with a slope that ignores the data and is not 0.
    """

    # For each step, how far a unit of noise moves a typical weight within that step, and the
    # weight that it moves least.
    slopes: Values
    least: Values
    # That move's share of the whole one, of which momentum delays the rest.
    immediate: Values


def response_of(optimizer: Any, shapes: Any, steps: int) -> Response | None:
    """None if twins cannot be steered. Where a trace hides that, the slopes are 0 instead."""
    # In half precision the rounding of a push would be as large as the push.
    if any(x.dtype.itemsize < 4 for x in jax.tree.leaves(shapes)):
        return None
    if not _is_affine(optimizer, shapes):
        return None
    response = jax.lax.stop_gradient(compiled(lambda: _probe(optimizer, shapes, steps))())
    if is_traced(response):
        return response
    return to_numpy(response) if response.slopes[-1] > 0 else None


def _is_affine(optimizer: Any, shapes: Any) -> bool:
    """In the gradient, the weights and the state together. Probing would miss a rare clip."""

    def varies(path: Any, leaf: Any) -> bool:
        setting = "hyperparams" in jax.tree_util.keystr(path)
        return jnp.issubdtype(leaf.dtype, jnp.floating) and not setting

    state = jax.eval_shape(optimizer.init, shapes)
    varying = jax.tree.map_with_path(varies, state)
    moving, settings = eqx.partition(state, varying)

    def update(inputs: tuple, settings: Any) -> tuple:
        grad, weights, moving = inputs
        updates, after = optimizer.update(grad, eqx.combine(moving, settings), weights)
        return updates, *eqx.partition(after, varying)

    inputs = (shapes, shapes, moving)
    flags = jax.tree.map(lambda _: True, inputs), jax.tree.map(lambda _: False, settings)
    degrees = trace(update, inputs, settings, name="optimizer").degrees(*flags)
    fixed = all(x == Degree.CONSTANT for x in jax.tree.leaves(degrees[2]))
    return fixed and Degree.OTHER not in jax.tree.leaves(degrees)


def _probe(optimizer: Any, shapes: Any, steps: int) -> Response:
    """The response of an affine optimizer, from all its steps under a constant gradient of 1."""
    zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
    flat, unravel = ravel_pytree(zeros)
    ones = jnp.ones_like(flat)
    uneven = jax.random.uniform(jax.random.key(0), flat.shape, flat.dtype, 1, 2)

    def step(carry: tuple, _: None) -> tuple:
        def update(grad: Any) -> tuple:
            updates, after = optimizer.update(unravel(grad), state, zeros)
            return ravel_pytree(updates)[0], keep_dtypes(after, state)

        state, moved = carry
        updates, along, after = jax.linearize(update, ones, has_aux=True)
        slopes, moved = along(ones), moved | (updates != 0)
        mixes = jnp.abs(along(uneven) - uneven * slopes) > 1e-5 * jnp.abs(slopes)
        # A weight that was moved and is now frozen keeps its difference, so no twin could meet.
        stuck = slopes.any() & (moved & (slopes == 0)).any()
        least = jnp.where(slopes != 0, jnp.abs(slopes), jnp.abs(slopes).max()).min()
        sizes = [jnp.sqrt(jnp.mean(x**2)) for x in (slopes, updates)]
        return (after, moved | (slopes != 0)), (*sizes, least, mixes.any() | stuck)

    first = optimizer.init(zeros), flat != 0
    slopes, moves, least, wrong = jax.lax.scan(step, first, length=steps)[1]
    immediate = slopes.sum() / jnp.maximum(moves.sum(), slopes.sum())
    return Response(jnp.where(wrong.any(), 0, slopes), least, immediate)


class Goal(NamedTuple):
    """The run's weights before a step, and their update without noise. A sum would round that."""

    weights: Any
    updates: Any
    meeting: Array


class AffineGradientNoise(GradientNoise):
    """Noise on the gradient before an affine optimizer, through which the weights can be steered.

    A step size that decays takes the noise in the weights down to their rounding, where no push
    could close a difference. So twins meet at the last step whose noise is well above it, and from
    then on they are given the run's updates.
    """

    def __init__(
        self, rule: GradientStep, deviations: Array, size: int, response: Response
    ) -> None:
        super().__init__(rule, deviations, size)
        each = self._deviations / size
        self._least = each * jnp.asarray(response.least)
        # The most noise of any later step.
        self._later = jax.lax.cummax(
            jax.lax.stop_gradient(jnp.append(self._least[1:], 0)), reverse=True
        )
        self._delayed, self.meeting = 1 - response.immediate, jnp.int32(len(each) - 1)
        self._reach = jnp.linalg.norm(each * response.slopes) / response.immediate

    def deviations(self, step: Any, weights: Any) -> Any:
        return jax.tree.map(lambda _: self._least[step], weights)

    def propose(self, state: RunState, batch: Batch) -> Proposal:
        grad, is_finite, kept = super().propose(state, batch)
        ones = jax.tree.map(jnp.ones_like, grad)
        updates, slopes = jax.jvp(lambda x: self._rule.updates(*state[:2], x)[0], (grad,), (ones,))
        kept = kept._replace(updates=updates, slopes=slopes)
        moved = jax.lax.stop_gradient(apply_updates(state.weights, updates))
        rounding = largest(jax.tree.map(lambda w: jnp.finfo(w.dtype).eps * w, moved))
        assert state.meeting is not None
        now = (self._later[batch.step] < _ABOVE_ROUNDING * rounding) & (batch.step < state.meeting)
        meeting = jnp.where(now, jnp.asarray(batch.step, jnp.int32), state.meeting)
        return Proposal(Goal(state.weights, updates, meeting), is_finite, kept)

    def settle(self, own: Proposal, goal: Any, gain: Array, step: Array, normal: Any) -> Settled:
        held = own.kept
        # Momentum repeats a push in later steps, so a small gain is cut. A gain of 1 stays 1.
        gain = gain * (1 - self._delayed * jnp.clip(1 - gain, 0, 1))

        def push(
            weight: Array, update: Array, ours: Array, own_update: Array, slope: Array
        ) -> Array:
            apart = jnp.where(step > goal.meeting, 0, weight - ours) + (update - own_update)
            return jnp.where(slope != 0, gain * apart / jnp.where(slope != 0, slope, 1), 0)

        pushes = jax.tree.map(push, *goal[:2], held.weights, held.updates, held.slopes)
        pushed = jax.tree.map(jnp.add, held.grad, pushes)
        state, terms = self._through_optimizer(own, pushed, pushes, normal)
        return state._replace(meeting=goal.meeting), terms


def largest(tree: Any) -> Array:
    return jnp.stack([jnp.abs(x).max(initial=0) for x in jax.tree.leaves(tree)]).max()
