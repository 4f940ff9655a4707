"""Roots and minimizers: the one bisection, and their derivatives."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from ._inputs import Values, is_traced
from ._precision import is_floating


def bisect(
    is_safe: Callable[[Values], Any],
    *,
    unsafe: Values,
    safe: Values,
    steps: int = 64,
    middle: Callable[[Values, Values], Values] = lambda unsafe, safe: (unsafe + safe) / 2,
) -> Values:
    """The last point at which `is_safe` held, or `safe` if it never did, elementwise.

    Either end may be the greater, and neither is tested. Write `is_safe` so that NaN fails it. If
    an end is a JAX array this is a loop that can be jitted. Otherwise it runs in NumPy, and stops
    once no bracket can shrink. It has no derivative: `implicit_root` gives one.
    """
    on_device = isinstance(unsafe, jax.Array) or isinstance(safe, jax.Array)
    xp: Any = jnp if on_device else np

    def halve(_: int, ends: tuple[Values, Values]) -> tuple[Values, Values]:
        point = middle(*ends)
        passed = is_safe(point)
        return xp.where(passed, ends[0], point), xp.where(passed, point, ends[1])

    dtype = xp.result_type(unsafe, safe, float)
    ends = tuple(xp.asarray(end, dtype) for end in xp.broadcast_arrays(unsafe, safe))
    if on_device:
        return jax.lax.stop_gradient(jax.lax.fori_loop(0, steps, halve, ends)[1])
    for step in range(steps):
        point = middle(*ends)
        if np.all((point == ends[0]) | (point == ends[1])):
            break
        ends = halve(step, ends)
    return ends[1][()]


def implicit_root(excess: Callable[[Values], Values], root: Values) -> Values:
    """`root`, with the derivatives that `excess(root) = 0` implies for what `excess` closes over.

    `excess` is elementwise and increasing. Where it is flat the derivatives are merely finite.
    """

    def divide(linear: Callable[[Values], Values], change: Values) -> Values:
        slope = linear(jnp.ones_like(change))
        return change / jnp.where(slope > 0, slope, 1)

    return jax.lax.custom_root(excess, jax.lax.stop_gradient(root), lambda _, x: x, divide)


def first_order(minimizer: Any, inputs: Any) -> Any:
    """The minimizer, as a constant for first derivatives in `inputs`. Second derivatives raise.

    By the envelope theorem the gradient of a minimum is the gradient at a fixed minimizer. Its
    second derivatives also depend on how the minimizer moves, which is not computed.
    """
    arrays, rest = eqx.partition(minimizer, is_floating)
    moving = [x for x in jax.tree.leaves(inputs) if is_floating(x) and is_traced(x)]
    if not (jax.tree.leaves(arrays) and is_traced(arrays, moving)):
        return minimizer
    return eqx.combine(_held(arrays, moving), rest)


@jax.custom_jvp
def _held(minimizer: Any, inputs: Any) -> Any:
    return minimizer


@_held.defjvp
def _held_jvp(primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    minimizer = _held_once(*primals)
    return minimizer, jax.tree.map(jnp.zeros_like, minimizer)


@jax.custom_jvp
def _held_once(minimizer: Any, inputs: Any) -> Any:
    return minimizer


@_held_once.defjvp
def _held_once_jvp(primals: tuple, tangents: tuple) -> tuple[Any, Any]:
    raise ValueError(
        "second derivatives through a search are not defined, since they would ignore how the "
        "best parameters move: take finite differences of jax.grad, or, to hold them fixed, "
        "find them outside the function that you differentiate"
    )
