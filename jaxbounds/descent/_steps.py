"""A learner's step before its noise: an optimizer's on a gradient, or the user's own."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import optax.contrib
from jaxtyping import Array

from .._core import (
    as_key,
    block_size,
    check_untied,
    in_evaluation_mode,
    shared,
    statistics_positions,
    stream_positions,
    with_keys,
)
from .._core.tracing import trace
from ..montecarlo import Words, entries, even_part, example_of, one_number, take, zero_if_finite
from ._batches import Batch

# The bytes of the examples' gradients that a CPU holds at one time.
_GRADIENT_BYTES = 2**22


class Model:
    """A user's model, split into the weights that are trained and the rest.

    Floating arrays are trained, except for running statistics.

    Attributes:
        weights: the first weights: the model, with None in place of all else.
        has_streams: whether it holds random streams of its own, as NNX's dropout does.
        fixed_arrays: how many other arrays it holds.
    """

    def __init__(self, first: Any) -> None:
        check_untied(first, "the model that init returns")
        leaves, self._structure = jax.tree.flatten(first := _as_arrays(first))
        statistics = statistics_positions(first)
        self._trained = [
            eqx.is_inexact_array(x) and i not in statistics for i, x in enumerate(leaves)
        ]
        self.weights, self.rest = self._kept(leaves, True), self._kept(leaves, False)
        streams = stream_positions(first)
        self.has_streams = bool(streams)
        self.fixed_arrays = sum(map(eqx.is_array, leaves)) - sum(self._trained) - len(streams)

    def _kept(self, leaves: list[Any], trained: bool) -> Any:
        pairs = zip(leaves, self._trained, strict=True)
        return self._structure.unflatten(x if flag == trained else None for x, flag in pairs)

    def weights_of(self, model: Any) -> Any:
        leaves = jax.tree.leaves(model)
        if len(leaves) != len(self._trained):
            raise ValueError("step must return weights of the structure that it was given")
        return self._kept(leaves, True)

    def training_mode(self, weights: Any, key: jax.Array | None) -> Any:
        """The model in the mode that `init` gave it, with fresh random streams."""
        model = eqx.combine(weights, self.rest)
        return with_keys(model, key) if self.has_streams and key is not None else model

    def inference_mode(self, weights: Any) -> Any:
        """The model with its dropout off."""
        return in_evaluation_mode(eqx.combine(weights, self.rest))

    def broadcast(self, scale: Any) -> Any:
        """`scale`, which has the model's structure or the start of it, for each trained array."""

        def fill(part: Any, weights: Any) -> Any:
            value = 1.0 if part is None else part
            return jax.tree.map(lambda w: jnp.broadcast_to(jnp.asarray(value), w.shape), weights)

        try:
            return jax.tree.map(fill, scale, self.weights, is_leaf=lambda x: x is None)
        except (TypeError, ValueError) as error:
            raise ValueError(
                "noise_scale must have the structure of the weights, with a number or an array "
                f"for each of their parts: {error!s:.300}"
            ) from None


def _as_arrays(weights: Any) -> Any:
    """Python floats are weights too, except in a module, where they are settings."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, eqx.Module):
            return jax.tree.map(lambda x: jnp.asarray(x) if eqx.is_array(x) else x, leaf)
        if isinstance(leaf, float):
            return jnp.asarray(leaf, float)
        return jnp.asarray(leaf) if eqx.is_array(leaf) else leaf

    return jax.tree.map(convert, weights, is_leaf=lambda x: isinstance(x, eqx.Module))


_AS_FUNCTION = "so write that learner as a function of a key and the rows"
_PER_EXAMPLE = (
    "optimizer takes a gradient for each example, as optax's dpsgd and "
    "differentially_private_aggregate do, but it would be given their mean. For "
    "dpsgd(rate, l2_norm_clip, noise_multiplier, key, momentum), pass GradientDescent "
    "optimizer=optax.sgd(rate, momentum), clip=l2_norm_clip and noise_multiplier=noise_multiplier"
)
_REFUSED = {
    optax.contrib.DifferentiallyPrivateAggregateState: _PER_EXAMPLE,
    optax.LookaheadState: (
        "optimizer must not be optax.lookahead: its output is an average of the weights, "
        + _AS_FUNCTION
    ),
    optax.contrib.SAMState: (
        "optimizer must not be optax's sam, whose weights between two full steps are not its "
        "output: write the full step for GradientDescent.from_step"
    ),
    optax.contrib.ScheduleFreeState: (
        "optimizer must not be schedule-free: its output, schedule_free_eval_params, is an average "
        "of the weights, " + _AS_FUNCTION
    ),
}


def check_optimizer(optimizer: Any, weights: Any) -> None:
    """Raise unless it turns the mean gradient into a step, and its output is the last weights."""
    state = optimizer.init(weights)
    for kind, message in _REFUSED.items():
        nodes = jax.tree.leaves(state, is_leaf=lambda x, kind=kind: isinstance(x, kind))
        if any(isinstance(x, kind) for x in nodes):
            raise ValueError(message)
    # Momentum broadcasts an update back to the weights' shape, which hides a mean over the wrong
    # axis. But only an optimizer that takes that mean can remove a leading axis.
    stacked = jax.tree.map(lambda x: jax.ShapeDtypeStruct((7, *x.shape), x.dtype), weights)
    try:
        updates = jax.eval_shape(lambda grads: optimizer.update(grads, state, weights)[0], stacked)
    except Exception:
        return
    if _shapes(updates) == _shapes(weights):
        raise ValueError(_PER_EXAMPLE)


def apply_updates(weights: Any, updates: Any) -> Any:
    if _shapes(updates) != _shapes(weights):
        raise ValueError(
            f"optimizer must return updates of the weights' shapes, {_shapes(weights)!r:.200}, but "
            f"returns {_shapes(updates)!r:.200}"
        )
    return optax.apply_updates(weights, updates)


def _shapes(tree: Any) -> list[tuple[int, ...]]:
    return [jnp.shape(x) for x in jax.tree.leaves(tree)]


def keep_dtypes(new: Any, old: Any) -> Any:
    return jax.tree.map(lambda x, y: x.astype(y.dtype) if eqx.is_inexact_array(y) else x, new, old)


class Keyed:
    """A user's function, which gets a key if it asks for one.

    It asks by a parameter that is named `key`, or by one more positional parameter than `arity`.
    """

    def __init__(self, function: Callable, arity: int) -> None:
        self._function = function
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:
            parameters = []
        positional = [
            x for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)
        ]
        self._placed = sum(x.default is x.empty for x in positional) == arity + 1
        named = [x for x in parameters if x.name == "key" and x not in positional[:arity]]
        self.takes_key = self._placed or any(
            x.default is x.empty or x.default is None for x in named
        )

    def __call__(self, model: Model, weights: Any, *arguments: Any, seed: Words | None) -> Any:
        key = own = None if seed is None else as_key(seed)
        if key is not None and self.takes_key and model.has_streams:
            key, own = jax.random.split(key)
        return self.on_model(model.training_mode(weights, own), *arguments, key=key)

    def on_model(self, *arguments: Any, key: Array | None) -> Any:
        if self._placed:
            return self._function(*arguments, key)
        return self._function(*arguments, key=key) if self.takes_key else self._function(*arguments)


class _Traits(NamedTuple):
    """Whether an objective's backward pass is linear, and whether it holds a convolution."""

    linear: bool
    convolves: bool


def widened(tree: Any) -> Any:
    """The arrays in at least float32."""
    return jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, jnp.float32)), tree)


def all_finite(tree: Any) -> Array:
    return ~jnp.isnan(zero_if_finite(tree))


def _squared_norm(grad: Any) -> Any:
    return sum((x.astype(float) ** 2).sum() for x in jax.tree.leaves(grad))


class GradientStep:
    """An optimizer's step on a batch's mean gradient, with each example's gradient clipped or not.

    Given `typical_slots`, a batch that fits in so many slots skips the padding after them.
    """

    takes_masks = True

    def __init__(
        self, model: Model, objective: Keyed, optimizer: Any, clip: Any, typical_slots: int | None
    ) -> None:
        self._model, self._objective, self._optimizer = model, objective, optimizer
        self._clip, self._typical_slots = clip, typical_slots

    def start(self) -> Any:
        return self._optimizer.init(self._model.weights)

    def objective(self, weights: Any, example: Any, seed: Words | None) -> Array:
        value = one_number(self._objective(self._model, weights, example, seed=seed), "objective")
        if not jnp.issubdtype(value.dtype, jnp.floating):
            raise ValueError(f"objective must return a float to descend, but returns {value.dtype}")
        return value

    def values(self, weights: Any, batch: Batch) -> Array:
        return jax.vmap(self.objective, (None, 0, 0))(weights, batch.rows, batch.keys)

    def total(self, weights: Any, batch: Batch) -> Any:
        """The sum of the objective over the slots that count."""

        def gated(example: Any, seed: Words | None, counted: Array) -> Array:
            # A cotangent of 0 does not silence a rule that is not linear.
            own = jax.tree.map(lambda w: jnp.where(counted, w, jax.lax.stop_gradient(w)), weights)
            return self.objective(own, example, seed)

        def values(part: Batch) -> Array:
            if self._traits(part).linear:
                return self.values(weights, part)
            return jax.vmap(gated)(part.rows, part.keys, part.counted)

        return sum(jnp.where(x.counted, values(x), 0).sum() for x in batch.parts)

    def _traits(self, batch: Batch) -> _Traits:
        def read() -> _Traits:
            def slope(weights: Any, *example: Any) -> Any:
                return jax.jvp(lambda x: self.objective(x, *example), (weights,), (weights,))

            traced = trace(self.objective, *shapes)
            # A forward rule may hide a backward one.
            if traced.uses("custom_jvp_call") and not traced.has_custom_vjp:
                traced = trace(slope, *shapes)
            return _Traits(not traced.has_custom_vjp, traced.convolves)

        weights = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), self._model.weights
        )
        shapes = weights, *example_of((batch.rows, batch.keys))
        return shared((_Traits, self._objective, *jax.tree.leaves(shapes)), read)

    def gradients_held(self, batch: Batch) -> int:
        """How many examples' gradients a step forms at one time: 0 if it needs only their sum.

        Weighting an example's cotangent is not the same as weighting its finished gradient. That
        silences a row only if the backward pass is linear, and rounding can take it past a clip.
        """
        traits, count = self._traits(batch), len(batch.counted)
        if self._clip is None and traits.linear:
            return 0
        # On a CPU a convolution is slow inside a loop.
        if traits.convolves and self._clip is not None:
            return count
        fitting = block_size(4 * entries(self._model.weights), on_cpu=_GRADIENT_BYTES)
        return even_part(count, fitting)

    def gradient(self, weights: Any, batch: Batch) -> tuple[Array, Any]:
        """The objective's mean and its gradient. The mean is NaN if clipping would hide one.

        A clipped gradient has at least float32's precision, whatever the weights have.
        """

        def summed(batch: Batch) -> tuple[Array, Any]:
            if not self.gradients_held(batch):
                return jax.value_and_grad(self.total)(weights, batch)
            parts = [self._by_example(weights, part) for part in batch.parts]
            return jax.tree.map(lambda *x: sum(x), *parts)

        if self._typical_slots in (None, len(batch.counted)):
            value, grad = summed(batch)
        else:
            short = batch.first(self._typical_slots)
            value, grad = jax.lax.cond(
                batch.filled <= self._typical_slots, lambda: summed(short), lambda: summed(batch)
            )
        scaled = jax.tree.map(lambda g: (g * (1 / batch.divisor)).astype(g.dtype), grad)
        return value / batch.divisor, scaled

    def _clip_factors(self, squares: Array, batch: Batch) -> Array:
        """The factors that clip gradients of these squared norms. A slot that is left out has 0."""
        clip = jnp.asarray(self._clip)[batch.step] if jnp.ndim(self._clip) else self._clip
        return batch.counted * clip * jax.lax.rsqrt(jnp.maximum(squares, clip**2))

    def _by_example(self, weights: Any, batch: Batch) -> tuple[Array, Any]:
        """The sums of the objective and of each example's finished gradient, block by block."""

        def summed(part: Batch) -> tuple[Array, Any]:
            each = jax.vmap(jax.value_and_grad(self.objective), (None, 0, 0))
            # Without the barrier, the norm and the sum might round a gradient differently.
            values, grads = widened(
                jax.lax.optimization_barrier(each(weights, part.rows, part.keys))
            )
            total, factors = jnp.where(part.counted, values, 0).sum(), part.counted
            if self._clip is not None:
                squares = jnp.where(part.counted, jax.vmap(_squared_norm)(grads), 0)
                total, factors = total + zero_if_finite(squares), self._clip_factors(squares, part)
            return total, jax.tree.map(
                lambda g: jnp.tensordot(factors.astype(g.dtype), g, 1, precision="highest"), grads
            )

        def add(total: Any, slots: Array) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, total, summed(batch.at(slots))), None

        count, size = len(batch.counted), self.gradients_held(batch)
        if size == count:
            return summed(batch)
        blocks = jnp.arange(count + -count % size).reshape(-1, size)
        shapes = jax.eval_shape(lambda slots: summed(batch.at(slots)), blocks[0])
        return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, shapes), blocks)[0]

    def updates(self, weights: Any, state: Any, grad: Any, /, **options: Any) -> tuple[Any, Any]:
        updates, after = self._optimizer.update(grad, state, weights, **options)
        return updates, keep_dtypes(after, state)

    def update(self, weights: Any, state: Any, grad: Any, /, **options: Any) -> tuple[Any, Any]:
        updates, after = self.updates(weights, state, grad, **options)
        return apply_updates(weights, updates), after

    def __call__(self, weights: Any, state: Any, batch: Batch) -> tuple[Any, Any, Array]:
        """The weights and the state after the step, and whether all its numbers were finite."""
        value, grad = self.gradient(weights, batch)
        grad = keep_dtypes(grad, weights)

        def mean(weights: Any) -> Array:
            return self.total(weights, batch) / batch.divisor

        def update(slope: Any) -> tuple[Any, Any]:
            return self.update(weights, state, slope, value=value, grad=slope, value_fn=mean)

        # A NaN that reaches the weights stays in them, but an optimizer that tests its numbers may
        # drop one on the way.
        hidden = grad if trace(update, grad).tests_floats else ()
        return *update(grad), all_finite((value, hidden))


class OwnStep:
    """The user's step. It takes no mask, so a row that is left out is replaced by another."""

    takes_masks = False

    def __init__(self, model: Model, step: Keyed, state: Callable | None) -> None:
        self._model, self._step, self._state = model, step, state

    def start(self) -> Any:
        if self._state is None:
            return ()
        return jax.tree.map(
            jnp.asarray, self._state(self._model.training_mode(self._model.weights, None))
        )

    def on_rows(self, weights: Any, state: Any, rows: Any, seed: Words | None) -> tuple[Any, Any]:
        if self._state is None:
            moved, after = self._step(self._model, weights, rows, seed=seed), ()
        else:
            found = self._step(self._model, weights, state, rows, seed=seed)
            if not (isinstance(found, tuple | list) and len(found) == 2):
                raise ValueError("with state=, step must return a pair: the weights and the state")
            moved, after = found
        found = self._model.weights_of(moved), jax.tree.map(jnp.asarray, after)
        shapes = [jax.tree.map(jnp.shape, x) for x in (found, (weights, state))]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"step must keep the shapes of the weights and the state, {shapes[1]!r:.200}, but "
                f"returns {shapes[0]!r:.200}"
            )
        return keep_dtypes(found, (weights, state))

    def __call__(self, weights: Any, state: Any, batch: Batch) -> tuple[Any, Any, Array]:
        counted, slots = batch.counted, len(batch.counted)
        kept, count = jnp.nonzero(counted, size=slots)[0], counted.sum()
        # The rows that count stand in for the others in turn.
        stand_ins = kept[(jnp.cumsum(~counted) - 1) % jnp.maximum(count, 1)]
        rows = take(batch.rows, jnp.where(counted, jnp.arange(slots), stand_ins))
        seed = None if batch.keys is None else batch.keys[0]

        def on_first(size: int) -> Callable:
            return lambda: self.on_rows(
                weights, state, jax.tree.map(lambda x: x[:size], rows), seed
            )

        if batch.short:
            moved = jax.lax.cond(batch.filled == slots, on_first(slots), on_first(batch.short))
        else:
            moved = on_first(slots)()
        moved, after = jax.tree.map(lambda *x: jnp.where(count > 0, *x), moved, (weights, state))
        return moved, after, jnp.bool_(True)
