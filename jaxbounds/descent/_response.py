"""How noise in the gradient passes through an optimizer, and whether a twin can be steered there.

A push on the gradient takes a twin to given weights, whatever the noise is, only if each weight's
step is affine in its own gradient, with a slope that ignores the data and is not 0.
"""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree

from .._core import Values, compiled, is_traced, to_numpy
from .._core.tracing import Degree, trace
from ._optimizers import keep_dtypes


class Response(NamedTuple):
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
    response = jax.lax.stop_gradient(compiled(lambda: _probe(optimizer, shapes, steps), runs=1)())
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
