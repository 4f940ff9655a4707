"""The interface of a bound, and the dispatch of the built-in ones."""

import abc
from typing import Any, ClassVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from .._core import cast, is_floating, is_traced, read
from ._form import FORMS, Figure, Form, Params, evaluate, initial
from ._problem import Problem

EXPECTED_GAP = "E gen"
ABSOLUTE_GAP = "E|gen|"


class Bound(eqx.Module):
    """A pure function of a problem and some free parameters, true for all of their values.

    To add a bound, subclass this, define `__call__`, and define `init` if it has parameters.
    :func:`tighten` and :func:`compare` then take it.

    Attributes:
        target: what is bounded, such as ``"E gen"`` or ``"E|gen|"``.
        assumptions: when it holds, in words.

    >>> bound, problem = jb.Chain(levels=2), jb.examples.finite("mean-gibbs")
    >>> bool(bound(problem, bound.init(problem)) > problem.true_gap())
    True
    """

    target: ClassVar[Any] = EXPECTED_GAP
    assumptions: ClassVar[Any] = ""

    def init(self, problem: Problem) -> Params:
        """A pytree of parameters to start from."""
        return {}

    @abc.abstractmethod
    def __call__(self, problem: Problem, params: Params) -> Float[Array, ""]:
        """The bound. It is +inf where traced input is invalid."""

    def __hash__(self) -> int:
        # jax.jit(bound) hashes the bound, and arrays among its fields have no hash.
        return hash(type(self))


class BuiltIn(Bound):
    """A bound that has one form for each kind of problem."""

    def init(self, problem: Problem) -> Params:
        """A pytree of parameters to start from."""
        form = _built_in_form(self, problem)
        return initial(cast(form, working_dtype(form)))

    def __call__(self, problem: Problem, params: Params = None) -> Float[Array, ""]:
        """The bound at `params`, by default at `init`. It is +inf where traced input is invalid."""
        params = read_params(self.init(problem) if params is None else params)
        form = _built_in_form(self, problem)
        return evaluate(*cast((form, params), working_dtype((form, params))))


class _OwnForm(Form):
    """A user's bound, behind the interface that `tighten` drives."""

    def init(self) -> Params:
        return self.bound.init(self.problem)

    def __call__(self, params: Params) -> Array:
        return self.bound(self.problem, params)

    def certify(self, params: Params, key: Array) -> Figure:
        value = super().certify(params, key).value
        return Figure(value, "estimate" if self.problem._monte_carlo else "bound")


def applies_to(bound: Bound, problem: Problem) -> bool:
    """Whether the bound is defined on this kind of problem."""
    return _is_own(bound) or _registered(bound, problem) is not None


def bind(bound: Bound, problem: Problem) -> Form:
    check_bound(bound)
    return _OwnForm(bound, problem) if _is_own(bound) else _built_in_form(bound, problem)


def check_bound(bound: Any) -> None:
    if not isinstance(bound, Bound):
        raise ValueError(f"bound must be a Bound, such as jb.Chain(), but is {bound!r:.60}")


def check_problem(problem: Any) -> None:
    if not isinstance(problem, Problem):
        raise ValueError(f"problem must be a jaxbounds problem, but is {problem!r:.60}")


def read_params(params: Params) -> Params:
    """The parameters with numbers and lists of numbers as arrays. NaN is refused."""

    def is_numbers(node: Any) -> bool:
        return isinstance(node, list) and not any(map(eqx.is_array, jax.tree.leaves(node)))

    def read_leaf(leaf: Any) -> Any:
        if is_traced(leaf) or (isinstance(leaf, jax.Array) and not leaf.is_fully_addressable):
            return leaf
        array = leaf if is_floating(leaf) else read(leaf, "params")
        if np.isnan(np.asarray(array)).any():
            raise ValueError("params must not hold NaN")
        return array

    return jax.tree.map(read_leaf, params, is_leaf=is_numbers)


def working_dtype(tree: Any) -> Any:
    """The widest floating dtype in the tree that JAX's flags allow."""
    dtypes = {leaf.dtype for leaf in jax.tree.leaves(tree) if is_floating(leaf)}
    return jax.dtypes.canonicalize_dtype(np.result_type(np.float32, *dtypes or [np.float64]))


def _is_own(bound: Bound) -> bool:
    return type(bound).__call__ is not BuiltIn.__call__


def _registered(bound: Bound, problem: Problem) -> Any:
    pairs = ((b, p) for b in type(bound).__mro__ for p in type(problem).__mro__)
    return next((FORMS[pair] for pair in pairs if pair in FORMS), None)


def _built_in_form(bound: Bound, problem: Problem) -> Form:
    check_problem(problem)
    form = _registered(bound, problem)
    if form is None:
        raise ValueError(f"{type(bound).__name__} is not defined on a {type(problem).__name__}")
    if not is_traced(problem):
        jax.tree.map(lambda x: np.asarray(x) if is_floating(x) else x, problem)._valid()
    return form(bound, problem._without_truth())
