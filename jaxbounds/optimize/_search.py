"""The search alone, as a pure function."""

import numbers
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from .._core import cast, read_count
from ..bounds import Bound, Form, Params, Problem, bind, initial, read_params, working_dtype
from ._loop import Loop, State, advance, begin


def search(
    bound: Bound,
    problem: Problem,
    *,
    optimizer: optax.GradientTransformation | None = None,
    steps: int | None = None,
    start: Params = None,
    key: Array | int | None = None,
) -> Params:
    """The pure core of :func:`tighten`: the best parameters that one search meets.

    It can be jitted, and vmapped over a batch of problems. It works in its inputs' dtype and
    certifies nothing: ``bound(problem, params)`` gives the bound. No gradient flows through the
    search, so the gradient of that value is the one at fixed parameters, which at a minimum is
    the gradient of the tightened bound. The options are those of :func:`tighten`.

    >>> def tightened(beta):
    ...     learner, bound = jb.learners.Gibbs(beta), jb.Chain(levels=2)
    ...     problem = jb.FiniteProblem.from_learner(1 - np.eye(2), [0.5, 0.5], 1, learner)
    ...     return bound(problem, jb.search(bound, problem, steps=200))
    >>> [f"{value:.2f}" for value in jax.vmap(tightened)(jnp.array([0.5, 1.0]))]
    ['0.12', '0.23']
    """
    form = bind(bound, problem)
    given = None if start is None else read_params(start)
    form, given = cast((form, given), working_dtype((form, given)))
    form, given = jax.tree.map(
        lambda x: jax.lax.stop_gradient(x) if eqx.is_array(x) else x, (form, given)
    )
    params = first_point(form) if given is None else given
    form.check(params)
    length = search_length(form, params, steps, optimizer is None and start is None)
    if length == 0:
        return params
    loop = make_loop(form, optimizer, length)
    return run(loop, form, begin(loop, params), read_key(key), np.int32(length + 1)).best


def first_point(form: Form) -> Params:
    # A user's init may return plain numbers.
    return jax.tree.map(
        lambda x: x if isinstance(x, jax.Array) else jnp.asarray(x, working_dtype(form)),
        initial(form),
    )


def search_length(form: Form, params: Params, steps: int | None, by_default: bool) -> int:
    if steps is None:
        steps = 0 if form.solved and by_default else form.steps()
    return read_count(steps, "steps", 0) if jax.tree.leaves(params) else 0


def make_loop(form: Form, optimizer: Any, steps: int) -> Loop:
    if not (optimizer is None or isinstance(optimizer, optax.GradientTransformation)):
        raise ValueError(f"optimizer must be like optax.adam(0.1), but is {optimizer!r:.60}")
    return Loop(jnp.asarray(np.int32(steps)), optimizer, form.learning_rate, form.stochastic)


def read_key(key: Any) -> Array:
    if key is None or isinstance(key, numbers.Integral):
        return jax.random.key(int(key or 0))
    try:
        return jax.random.wrap_key_data(jax.random.key_data(key), impl=jax.random.key_impl(key))
    except TypeError:
        raise ValueError(f"key must be a JAX random key or a seed, but is {key!r:.60}") from None


@eqx.filter_jit
def run(loop: Loop, form: Form, state: State, key: Array, until: Any) -> State:
    return advance(loop, form.objective, state, key, until)
