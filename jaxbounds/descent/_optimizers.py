"""Which optax optimizers can be run as optax means them."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
import optax.contrib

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
