"""One step of optax, with a user's optimizer or with the default one."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from ..bounds import Settings

Optimizer = optax.GradientTransformation | optax.MultiSteps

# The progress at which weight decay has fallen to 0.
_DECAYING = 0.7
# An array of the optimizer's state with more entries than this is kept in bfloat16.
_LARGE = 2**22


class Step(NamedTuple):
    """What an optimizer proposes at a point. The caller takes it, or drops it if not finite."""

    value: Array
    aux: Any
    gradient: Any
    updates: Any
    optimizer_state: Any


def optax_step(
    rule: Any,
    objective: Callable[[Any], tuple[Array, Any]],
    point: Any,
    state: Any,
    *,
    progress: Array | None = None,
    finite_gradient: bool = False,
) -> Step:
    """One step of `rule` on an objective that returns its value and anything else.

    `progress` is for the library's own rules: see `scale_by_progress`. With `finite_gradient`, the
    gradient's entries that are not finite count as 0.
    """
    (value, aux), gradient = jax.value_and_grad(objective, has_aux=True)(point)
    if finite_gradient:
        gradient = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), gradient)
    extras = {"value": value, "grad": gradient, "value_fn": lambda x: objective(x)[0]}
    if progress is not None:
        extras["progress"] = progress
    return Step(value, aux, gradient, *rule.update(gradient, state, point, **extras))


def read_optimizer(optimizer: Any) -> optax.GradientTransformation | None:
    # The gradient_transformation() of MultiSteps hides that it takes the value and other extras.
    owner = getattr(getattr(optimizer, "update", None), "__self__", None)
    if isinstance(owner, optax.MultiSteps):
        update: Any = owner.update
        return optax.GradientTransformationExtraArgs(owner.init, update)
    if not (optimizer is None or isinstance(optimizer, optax.GradientTransformation)):
        raise ValueError(f"optimizer must be like optax.adam(0.1), but is {optimizer!r:.60}")
    return optimizer


def transformation(optimizer: optax.GradientTransformation, params: Any) -> Any:
    """The optimizer as a loop calls it: on plain parameters, and with extra arguments."""
    extended = optax.with_extra_args_support(optimizer)
    rule = _with_slow_weights(extended) if _looks_ahead(optimizer, params) else extended

    def update(updates: Any, state: Any, params: Any = None, **extras: Any) -> tuple[Any, Any]:
        try:
            return rule.update(updates, state, params, **extras)
        except (AttributeError, TypeError, ValueError) as error:
            raise ValueError(
                "optimizer must work from the gradient, the parameters and the extra arguments "
                f"value, grad and value_fn, but it raised: {error}"
            ) from error

    return optax.GradientTransformationExtraArgs(rule.init, update)


def _looks_ahead(optimizer: optax.GradientTransformation, params: Any) -> bool:
    """Whether it is `optax.lookahead`, which works on pairs of fast and slow parameters."""

    def is_lookahead(node: Any) -> bool:
        return isinstance(node, optax.LookaheadState)

    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(np.shape(x), x.dtype), params)
    try:
        state = jax.eval_shape(lambda x: optimizer.init(optax.LookaheadParams(x, x)), like)
    except Exception:  # Any other optimizer may depend on the structure of its parameters.
        return False
    return any(map(is_lookahead, jax.tree.leaves(state, is_leaf=is_lookahead)))


def _with_slow_weights(lookahead: Any) -> optax.GradientTransformationExtraArgs:
    """The lookahead optimizer, with its slow parameters kept in its state."""

    def init(params: Any) -> Any:
        return params, lookahead.init(optax.LookaheadParams(params, params))

    def update(updates: Any, state: Any, params: Any = None, **extras: Any) -> tuple[Any, Any]:
        slow, inner = state
        both, inner = lookahead.update(
            updates, inner, optax.LookaheadParams(params, slow), **extras
        )
        return both.fast, (optax.apply_updates(slow, both.slow), inner)

    return optax.GradientTransformationExtraArgs(init, update)


def default_optimizer(settings: Settings, rates: Any, decays: Any, zeros: tuple[str, ...]) -> Any:
    """Adam on the objective over its first value, with a step size that falls along a cosine.

    `rates` and `decays` are those of the settings, for each entry of the point.
    """
    strength = optax.linear_schedule(1.0, 0.0, _DECAYING)  # pyright: ignore[reportArgumentType]
    chain = optax.chain(
        _divide_by_first_value(),
        optax.scale_by_adam(b2=settings.b2, eps=1e-12),
        _decay_to_start(decays, strength, zeros) if settings.decays else optax.identity(),
        optax.stateless(lambda updates, _: optax.tree.mul(rates, updates)),
        scale_by_progress(optax.cosine_decay_schedule(-settings.learning_rate, 1)),
    )
    return _with_narrow_state(chain)


def scale_by_progress(schedule: optax.Schedule) -> optax.GradientTransformationExtraArgs:
    """Multiplies the updates by the schedule at the extra argument `progress`, from 0 to 1.

    Progress is given and not counted, so that a search can jump ahead, and so that searches of any
    length share their compiled code.
    """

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
