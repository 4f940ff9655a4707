"""The steps of a learner before its noise: an optimizer's on a gradient, or the user's own."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core import as_key, block_size, shared
from .._core.tracing import trace
from ..montecarlo import Words, entries, even_part, one_number, take, zero_if_finite
from ._batches import Batch
from ._model import Model
from ._optimizers import apply_updates, keep_dtypes

# The bytes of the examples' gradients that a CPU holds at one time.
_GRADIENT_BYTES = 2**22


class Keyed:
    """A user's function, which gets a key if it asks for one.

    It asks by a parameter that is named `key`, or by one more positional parameter than `usual`.
    """

    def __init__(self, function: Callable, usual: int) -> None:
        self._function = function
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:
            parameters = []
        positional = [
            x for x in parameters if x.kind in (x.POSITIONAL_ONLY, x.POSITIONAL_OR_KEYWORD)
        ]
        self._placed = sum(x.default is x.empty for x in positional) == usual + 1
        named = [x for x in parameters if x.name == "key" and x not in positional[:usual]]
        self.takes_key = self._placed or any(
            x.default is x.empty or x.default is None for x in named
        )

    def __call__(self, model: Model, weights: Any, *arguments: Any, seed: Words | None) -> Any:
        key = own = None if seed is None else as_key(seed)
        if key is not None and self.takes_key and model.has_streams:
            key, own = jax.random.split(key)
        return self.on_model(model.training(weights, own), *arguments, key=key)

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


def _square(grad: Any) -> Any:
    return sum((x.astype(float) ** 2).sum() for x in jax.tree.leaves(grad))


class GradientStep:
    """An optimizer's step on a batch's mean gradient, with each example's gradient clipped or not.

    `usual` is a number of slots that few batches pass. Given that, the others skip their padding.
    """

    takes_masks = True

    def __init__(
        self, model: Model, objective: Keyed, optimizer: Any, clip: Any, usual: int | None
    ) -> None:
        self._model, self.function, self._clip, self._usual = model, objective, clip, usual
        self.optimizer = optimizer

    def start(self) -> Any:
        return self.optimizer.init(self._model.weights)

    def objective(self, weights: Any, example: Any, seed: Words | None) -> Array:
        return one_number(self.function(self._model, weights, example, seed=seed), "objective")

    def values(self, weights: Any, batch: Batch) -> Array:
        return jax.vmap(self.objective, (None, 0, 0))(weights, batch.rows, batch.keys)

    def total(self, weights: Any, batch: Batch) -> Any:
        def gated(example: Any, seed: Words | None, counted: Array) -> Array:
            # A cotangent of 0 does not silence a rule that is not linear.
            own = jax.tree.map(lambda w: jnp.where(counted, w, jax.lax.stop_gradient(w)), weights)
            return self.objective(own, example, seed)

        def values(part: Batch) -> Array:
            if self._traits(weights, part).linear:
                return self.values(weights, part)
            return jax.vmap(gated)(part.rows, part.keys, part.counted)

        return sum(jnp.where(x.counted, values(x), 0).sum() for x in batch.parts)

    def _traits(self, weights: Any, batch: Batch) -> _Traits:
        def read() -> _Traits:
            def slope(weights: Any, *example: Any) -> Any:
                return jax.jvp(lambda x: self.objective(x, *example), (weights,), (weights,))

            traced = trace(self.objective, *shapes)
            # A forward rule may hide a backward one.
            if traced.uses("custom_jvp_call") and not traced.has_custom_vjp:
                traced = trace(slope, *shapes)
            return _Traits(not traced.has_custom_vjp, traced.convolves)

        def shape(skipped: int) -> Callable:
            return lambda x: jax.ShapeDtypeStruct(x.shape[skipped:], x.dtype)

        shapes = jax.tree.map(shape(0), weights), *jax.tree.map(shape(1), (batch.rows, batch.keys))
        return shared((_Traits, self.function, *jax.tree.leaves(shapes)), read)

    def gradients_held(self, weights: Any, batch: Batch) -> int:
        """How many examples' gradients a step forms at one time: 0 if it needs only their sum.

        Weighting an example's cotangent is not the same as weighting its finished gradient. That
        silences a row only if the backward pass is linear, and rounding can take it past a clip.
        """
        traits, count = self._traits(weights, batch), len(batch.counted)
        if self._clip is None and traits.linear:
            return 0
        # On a CPU a convolution is slow inside a loop.
        if traits.convolves and self._clip is not None:
            return count
        return even_part(count, block_size(4 * entries(weights), on_cpu=_GRADIENT_BYTES))

    def gradient(self, weights: Any, batch: Batch) -> tuple[Array, Any]:
        """The objective's mean and its gradient. The mean is NaN if clipping would hide one.

        A clipped gradient has at least float32's precision, whatever the weights have.
        """

        def summed(batch: Batch) -> tuple[Array, Any]:
            if not self.gradients_held(weights, batch):
                return jax.value_and_grad(self.total)(weights, batch)
            return jax.tree.map(lambda *x: sum(x), *(self._apart(weights, x) for x in batch.parts))

        if self._usual is None or self._usual == len(batch.counted):
            value, grad = summed(batch)
        else:
            short = batch.first(self._usual)
            value, grad = jax.lax.cond(
                batch.filled <= self._usual, lambda: summed(short), lambda: summed(batch)
            )
        scaled = jax.tree.map(lambda g: (g * (1 / batch.divisor)).astype(g.dtype), grad)
        return value / batch.divisor, scaled

    def _factors(self, squares: Array, batch: Batch) -> Array:
        """What clips gradients of these squared norms, and drops those that do not count."""
        clip = jnp.asarray(self._clip)[batch.step] if jnp.ndim(self._clip) else self._clip
        return batch.counted * clip * jax.lax.rsqrt(jnp.maximum(squares, clip**2))

    def _apart(self, weights: Any, batch: Batch) -> tuple[Array, Any]:
        """The sums of the objective and of each example's finished gradient, block by block."""

        def summed(part: Batch) -> tuple[Array, Any]:
            each = jax.vmap(jax.value_and_grad(self.objective), (None, 0, 0))
            # Without the barrier, the norm and the sum might round a gradient differently.
            values, grads = widened(
                jax.lax.optimization_barrier(each(weights, part.rows, part.keys))
            )
            total, factors = jnp.where(part.counted, values, 0).sum(), part.counted
            if self._clip is not None:
                squares = jnp.where(part.counted, jax.vmap(_square)(grads), 0)
                total, factors = total + zero_if_finite(squares), self._factors(squares, part)
            return total, jax.tree.map(
                lambda g: jnp.tensordot(factors.astype(g.dtype), g, 1, precision="highest"), grads
            )

        def add(total: Any, slots: Array) -> tuple[Any, None]:
            return jax.tree.map(jnp.add, total, summed(batch.at(slots))), None

        count, size = len(batch.counted), self.gradients_held(weights, batch)
        if size == count:
            return summed(batch)
        blocks = jnp.arange(count + -count % size).reshape(-1, size)
        shapes = jax.eval_shape(lambda slots: summed(batch.at(slots)), blocks[0])
        return jax.lax.scan(add, jax.tree.map(jnp.zeros_like, shapes), blocks)[0]

    def updates(self, weights: Any, state: Any, grad: Any, /, **options: Any) -> tuple[Any, Any]:
        updates, after = self.optimizer.update(grad, state, weights, **options)
        return updates, keep_dtypes(after, state)

    def update(self, weights: Any, state: Any, grad: Any, /, **options: Any) -> tuple[Any, Any]:
        updates, after = self.updates(weights, state, grad, **options)
        return apply_updates(weights, updates), after

    def __call__(self, weights: Any, state: Any, batch: Batch) -> tuple[Any, Any, Array]:
        """The weights and the state after the step, and 0, or NaN if a NaN may have been hidden."""
        value, grad = self.gradient(weights, batch)
        grad = keep_dtypes(grad, weights)

        def mean(weights: Any) -> Array:
            return self.total(weights, batch) / batch.divisor

        def update(slope: Any) -> tuple[Any, Any]:
            return self.update(weights, state, slope, value=value, grad=slope, value_fn=mean)

        # A NaN that reaches the weights stays in them, but an optimizer that tests its numbers may
        # drop one on the way.
        hidden = grad if trace(update, grad).tests_floats else ()
        return *update(grad), zero_if_finite((value, hidden))


class OwnStep:
    """The user's step. It takes no mask, so a row that is left out is replaced by another."""

    takes_masks = False

    def __init__(self, model: Model, step: Keyed, state: Callable | None) -> None:
        self._model, self.function, self._state = model, step, state
        self.has_state = state is not None

    def start(self) -> Any:
        if self._state is None:
            return ()
        return jax.tree.map(
            jnp.asarray, self._state(self._model.training(self._model.weights, None))
        )

    def on_rows(self, weights: Any, state: Any, rows: Any, seed: Words | None) -> tuple[Any, Any]:
        if self._state is None:
            moved, after = self.function(self._model, weights, rows, seed=seed), ()
        else:
            found = self.function(self._model, weights, state, rows, seed=seed)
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
        return moved, after, jnp.zeros(())
