"""Derivatives of a minimum, taken at a fixed minimizer."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from ._inputs import is_traced
from ._precision import is_floating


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
