"""Reading a user's optax optimizer."""

from typing import Any

import jax
import numpy as np
import optax

Optimizer = optax.GradientTransformation | optax.MultiSteps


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
