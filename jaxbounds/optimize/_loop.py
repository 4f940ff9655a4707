"""The one optax loop. It is pure, and can be run in pieces.

Its `update` takes two extra arguments: the objective's `value`, and `progress`, the part of the
schedule that is used, from 0 to 1. Progress is given and not counted, so that a search can jump
ahead, and so that searches of any length share their compiled code.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Protocol, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from .._core import Values, is_floating, namespace, under_trace
from ..bounds import Form, Params, Settings, initial, read_params
from ._optimizers import transformation

# Up to this many parameters are held as one vector, so that an optimizer's step is compiled once
# and not for each array. For more, the copying would take longer than that saves.
_FEW = 2**18


def first_point(form: Form) -> Params:
    def is_read(node: Any) -> bool:
        return is_floating(node) or isinstance(node, eqx.Module)

    # A user's init may return plain numbers.
    return jax.tree.map(
        lambda x: x if is_read(x) else read_params(x), initial(form), is_leaf=is_read
    )


def is_whole(form: Form, start: Params) -> bool:
    """Whether the form takes `start` as it is. A dict that it does not take may be a part."""
    try:
        form.check(start)
    except ValueError:
        if not isinstance(start, dict):
            raise
        return False
    return True


def overlay(start: Params, defaults: Params) -> Params:
    """`start`, with the entries that its dicts leave out taken from `defaults`."""
    if not (isinstance(start, dict) and isinstance(defaults, dict)):
        return start
    if unknown := [name for name in start if name not in defaults]:
        raise ValueError(
            f"start has {unknown[0]!r}, which is not one of the bound's params: {list(defaults)}"
        )
    return {k: overlay(start[k], x) if k in start else x for k, x in defaults.items()}


def count(tree: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree) if eqx.is_array(leaf))


def _is_large_zero(arrays: tuple) -> bool:
    return count(arrays) > _FEW and not under_trace(arrays) and not any(x.any() for x in arrays)


class Layout(eqx.Module):
    """Turns parameters into the point that the optimizer moves, and back.

    The point has only the floating arrays. A user's optimizer sees them in their own structure,
    on which its masks and norms may depend. For the default one, the tuples that the form names
    are stacked, and few parameters are joined in one vector.
    """

    # The functions, sizes and integer arrays of modules among the parameters.
    rest: Any
    stacked: tuple[str, ...] = eqx.field(static=True)
    # Those of them that are large and start at 0, so that no copy of their start is needed.
    zeros: tuple[str, ...] = eqx.field(static=True)
    # The structure and the shapes of what is joined, if anything is.
    structure: Any = eqx.field(static=True)
    shapes: tuple | None = eqx.field(static=True)

    def __init__(
        self, params: Params, stacked: tuple[str, ...], *, rearrange: bool, join: bool
    ) -> None:
        arrays, rest = eqx.partition(params, is_floating)
        names = stacked if rearrange and isinstance(params, dict) else ()
        self.stacked = tuple(name for name in names if len(params.get(name, ())) > 0)
        self.zeros = tuple(name for name in self.stacked if _is_large_zero(params[name]))
        self.rest = rest | dict.fromkeys(self.stacked) if self.stacked else rest
        # Comparing a structure with None raises, and jit compares static fields.
        self.structure, self.shapes = jax.tree.structure(None), None
        if rearrange and join and count(arrays) <= _FEW:
            leaves, self.structure = jax.tree.flatten(jax.eval_shape(self._stack, arrays))
            self.shapes = tuple(leaf.shape for leaf in leaves)

    def point(self, params: Params) -> Any:
        arrays = self._stack(eqx.filter(params, is_floating))
        if self.shapes is None:
            return arrays
        return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(arrays)])

    def for_objective(self, point: Any) -> Params:
        """The parameters, with their tuples still stacked."""
        if self.shapes is not None:
            parts = namespace(point).split(point, np.cumsum([*map(math.prod, self.shapes)])[:-1])
            leaves = [part.reshape(shape) for part, shape in zip(parts, self.shapes, strict=True)]
            point = jax.tree.unflatten(self.structure, leaves)
        return eqx.combine(point, self.rest)

    def params(self, point: Any) -> Params:
        params = self.for_objective(point)
        return params | {k: tuple(params[k]) for k in self.stacked} if self.stacked else params

    def by_name(self, point: Any, values: Mapping[str, float], default: float) -> Any:
        """A tree like the point, with each named parameter's value for all of its entries."""

        def value(path: tuple, _: Any) -> float:
            names = (getattr(step, "key", "") for step in path)
            return next((values[name] for name in names if name in values), default)

        if self.shapes is None:
            return jax.tree.map_with_path(value, point)
        each = jax.tree.leaves(
            jax.tree.map_with_path(value, self.structure.unflatten(range(len(self.shapes))))
        )
        if len(set(each)) == 1:
            return each[0]
        parts = (
            jnp.full(math.prod(s), x, point.dtype) for x, s in zip(each, self.shapes, strict=True)
        )
        return jnp.concatenate(list(parts))

    def _stack(self, arrays: Any) -> Any:
        return arrays | {k: jnp.stack(arrays[k]) for k in self.stacked} if self.stacked else arrays


# The progress at which weight decay has fallen to 0.
_DECAYING = 0.7
# An array of the optimizer's state with more entries than this is kept in bfloat16.
_LARGE = 2**22


def default_optimizer(settings: Settings, layout: Layout, point: Any) -> Any:
    """Adam on the objective over its first value, with a step size that falls along a cosine."""
    rates = layout.by_name(point, settings.rates, 1.0)
    decays = layout.by_name(point, settings.decays, 0.0)
    strength = optax.linear_schedule(1.0, 0.0, _DECAYING)  # pyright: ignore[reportArgumentType]
    chain = optax.chain(
        _divide_by_first_value(),
        optax.scale_by_adam(b2=settings.b2, eps=1e-12),
        _decay_to_start(decays, strength, layout.zeros) if settings.decays else optax.identity(),
        optax.stateless(lambda updates, _: optax.tree.mul(rates, updates)),
        scale_by_progress(optax.cosine_decay_schedule(-settings.learning_rate, 1)),
    )
    return _with_narrow_state(chain)


def scale_by_progress(schedule: optax.Schedule) -> optax.GradientTransformationExtraArgs:
    """Multiplies the updates by the schedule at the extra argument `progress`."""

    def update(updates: Any, state: Any, params: Any = None, **extras: Any) -> tuple[Any, Any]:
        return optax.tree.scale(schedule(extras["progress"]), updates), state

    return optax.GradientTransformationExtraArgs(optax.init_empty_state, update)


def _divide_by_first_value() -> optax.GradientTransformationExtraArgs:
    """Divides the gradient by the first positive value, so that no unit of loss matters."""

    def init(params: Any) -> Any:
        return jnp.array(jnp.inf, optax.tree.dtype(params, "highest"))

    def update(updates: Any, state: Any, params: Any = None, **extras: Any) -> tuple[Any, Any]:
        unit = jnp.where(jnp.isfinite(state) | ~(extras["value"] > 0), state, extras["value"])
        # XLA would give each quotient an array of its own.
        return optax.tree.scale(1 / unit, updates), unit

    return optax.GradientTransformationExtraArgs(init, update)


def _decay_to_start(
    rates: Any, strength: optax.Schedule, zeros: tuple[str, ...]
) -> optax.GradientTransformationExtraArgs:
    """Weight decay towards the first parameters, which are its state. `zeros` start at 0."""

    def init(params: Any) -> Any:
        return params | {k: jnp.zeros((), params[k].dtype) for k in zeros} if zeros else params

    def update(updates: Any, state: Any, params: Any = None, **extras: Any) -> tuple[Any, Any]:
        pull = optax.tree.mul(rates, optax.tree.sub(params, state))
        return optax.tree.add_scale(updates, strength(extras["progress"]), pull), state

    return optax.GradientTransformationExtraArgs(init, update)


def _with_narrow_state(inner: Any) -> optax.GradientTransformationExtraArgs:
    """Keeps the large arrays of the state in bfloat16. They only steer, and need few digits."""

    def recast(state: Any, dtype: Any) -> Any:
        return jax.tree.map(lambda x: x.astype(dtype) if x.size > _LARGE else x, state)

    def update(updates: Any, state: Any, params: Any = None, **extras: Any) -> tuple[Any, Any]:
        wide = recast(state, optax.tree.dtype(params, "highest"))
        updates, state = inner.update(updates, wide, params, **extras)
        return updates, recast(state, jnp.bfloat16)

    return optax.GradientTransformationExtraArgs(
        lambda params: recast(inner.init(params), jnp.bfloat16), update
    )


# Points of the history that are kept.
_HISTORY = 256
# A search has stalled when a window of steps improves it by less than this fraction.
_TOLERANCE = 1e-5
_WINDOW = 100
# So many steps in which a user's optimizer only gathers gradients count as one of the window.
_IDLE = 100


def history_stride(steps: Any) -> Any:
    return steps // _HISTORY + 1


class Best(NamedTuple):
    """The best finite point so far, its value, and that value at evenly spaced steps."""

    point: Any
    value: Array
    history: Array

    @classmethod
    def first(cls, point: Any, dtype: Any) -> Self:
        return cls(point, jnp.array(jnp.inf, dtype), jnp.full(_HISTORY, jnp.nan, dtype))

    def after(self, point: Any, value: Array, slot: Array, *, noisy: bool) -> "Best":
        # Noisy values cannot rank iterates, so the last finite one stands as the best.
        better = jnp.isfinite(value) & (noisy | (value < self.value))
        point, value = optax.tree.where(better, (point, value), (self.point, self.value))
        return Best(point, value, jax.lax.dynamic_update_index_in_dim(self.history, value, slot, 0))


class Window(NamedTuple):
    """How much of the current window of steps is used, and the best value when it opened."""

    used: Array
    opening: Array

    @classmethod
    def first(cls, dtype: Any) -> Self:
        return cls(jnp.zeros((), jnp.int32), jnp.array(jnp.inf, dtype))

    def after(self, best: Array, idle: Any) -> tuple["Window", Array]:
        """The window one step on, and whether it has just closed on a stall."""
        used = self.used + jnp.where(idle, 1, _IDLE).astype(jnp.int32)
        closes = used >= _WINDOW * _IDLE
        stalled = closes & ~(self.opening - best > _TOLERANCE * jnp.abs(best))
        return Window(jnp.where(closes, 0, used), jnp.where(closes, best, self.opening)), stalled


class Motion(NamedTuple):
    """What the steps of a user's optimizer have done."""

    # Whether the last step moved the point, and whether it had a gradient but stayed.
    moved: Array
    idle: Array
    # Whether any move reached a finite value, and whether any gradient was not 0.
    arrived: Array
    sloped: Array

    @classmethod
    def first(cls) -> Self:
        return cls(*jnp.zeros(4, bool))

    def after(self, finite: Array, grad: Any, before: Any, point: Any) -> "Motion":
        moved, slope = finite & _any(jax.tree.map(jnp.not_equal, point, before)), _any(grad)
        arrived = self.arrived | (finite & self.moved)
        return Motion(moved, finite & slope & ~moved, arrived, self.sloped | slope)

    @property
    def stuck(self) -> bool:
        """Whether there was a slope and every step was dropped. It needs concrete values."""
        return bool(self.sloped and not self.arrived)


def _any(tree: Any) -> Array:
    return jnp.any(jnp.stack([jnp.any(leaf) for leaf in jax.tree.leaves(tree)]))


class Searched(Protocol):
    """The part of a form that a search needs. It is a pytree."""

    def objective(self, params: Params, key: Array) -> Array: ...

    def settings(self) -> Settings: ...


class Loop(eqx.Module):
    """How to search.

    After a stall the default optimizer's schedule jumps ahead by 20%, since a smaller step may
    still gain. With a user's optimizer a stall ends the search.
    """

    steps: Values
    layout: Layout
    # Only those that do not depend on the problem's size, so that sizes share compiled code.
    settings: Settings
    optimizer: optax.GradientTransformation | None = eqx.field(static=True)

    def rule(self, point: Any) -> Any:
        if self.optimizer is None:
            return default_optimizer(self.settings, self.layout, point)
        return transformation(self.optimizer, point)


class State(NamedTuple):
    point: Any
    optimizer: Any
    step: Array
    # How much of the schedule is used, in steps.
    spent: Array
    best: Best
    window: Window
    # None with the default optimizer.
    motion: Motion | None


def make_loop(
    form: Searched, params: Params, optimizer: Any, steps: int, join: bool = True
) -> Loop:
    settings = form.settings()._replace(steps=0, memory=0, piece=None, padded=None)
    layout = Layout(params, settings.stacked, rearrange=optimizer is None, join=join)
    return Loop(np.asarray(steps, np.int32), layout, settings, optimizer)


def begin(loop: Loop, params: Params) -> State:
    point = loop.layout.point(params)
    dtype, zero = jnp.result_type(*jax.tree.leaves(point)), jnp.zeros((), jnp.int32)
    motion = None if loop.optimizer is None else Motion.first()
    watch = Best.first(point, dtype), Window.first(dtype), motion
    return State(point, loop.rule(point).init(point), zero, zero, *watch)


def advance(state: State, loop: Loop, form: Searched, key: Array, until: Any) -> State:
    """The state at step `until`, or at the search's end if that comes first."""
    rule, noisy = loop.rule(state.point), loop.settings.stochastic
    stride = history_stride(loop.steps)
    jump = loop.steps // 5 if loop.optimizer is None else loop.steps

    def step(state: State) -> State:
        def value_of(point: Any) -> Array:
            drawn = jax.random.fold_in(key, state.step) if noisy else key
            return form.objective(loop.layout.for_objective(point), drawn)

        value, grad = jax.value_and_grad(value_of)(state.point)
        value = value.astype(state.best.value.dtype)
        grad = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), grad)
        extras = {"value": value, "grad": grad, "value_fn": value_of}
        if loop.optimizer is None:
            extras["progress"] = state.spent.astype(value.dtype) / (loop.steps + 1)
        updates, optimizer = rule.update(grad, state.optimizer, state.point, **extras)

        best = state.best.after(state.point, value, jax.lax.div(state.step, stride), noisy=noisy)
        # From a point that has no finite value the search goes back to the best one.
        finite = jnp.isfinite(value)
        point = optax.tree.where(finite, optax.apply_updates(state.point, updates), best.point)
        motion = state.motion and state.motion.after(finite, grad, state.point, point)
        window, stalled = state.window.after(best.value, motion.idle if motion else False)
        spent = state.spent + 1 + jnp.where(stalled & (not noisy), jump, 0)
        return State(point, optimizer, state.step + 1, spent, best, window, motion)

    return jax.lax.while_loop(lambda s: (s.step < until) & (s.spent <= loop.steps), step, state)
