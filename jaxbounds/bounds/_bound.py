"""The interface of a bound, and the dispatch of the built-in ones."""

import abc
import numbers
from typing import Any, ClassVar

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array, Float

from .._core import (
    KINDS,
    Figure,
    cast,
    first_order,
    is_floating,
    is_traced,
    one_trace,
    read,
    working_dtype,
)
from ._form import FORMS, Form, Params, evaluate, initial
from ._problem import Problem

EXPECTED_GAP = "E gen"
ABSOLUTE_GAP = "E|gen|"


class Bound(eqx.Module):
    """A pure function of a problem and some free parameters, true for all of their values.

    To add a bound, subclass this, define `__call__`, and define `init` if it has parameters.
    :func:`tighten` and :func:`compare` then take it. It is an Equinox module: a frozen dataclass
    whose annotated attributes are its arguments, and a pytree.

    Attributes:
        target: what is bounded, such as ``"E gen"`` or ``"E|gen|"``.
        assumptions: when it holds, in words.
        kind: ``"bound"``, ``"confidence bound"`` or ``"estimate"``. By default it is a confidence
            bound if `delta` is set, and else a bound.
        delta: the probability with which the bound may fail, or None. It may be a field.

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

    def with_prior(self, prior: Any) -> "Bound":
        """This bound with your prior, in place of its parameter ``prior_logits``.

        Args:
            prior: a law over the hypotheses, in their order, which stays fixed. Or a family: a
                pytree that can be called with no arguments and returns logits, such as an Equinox
                module or a ``jax.tree_util.Partial``. Its floating arrays are learnt, as
                ``params["prior"]``. Where the posteriors are Gaussian, the law and what a family
                returns are a dict with a ``"mean"`` and a ``"covariance"``, or that pair.

        >>> bound = jb.Decorrelation().with_prior([0.4, 0.3, 0.2, 0.1])
        >>> jb.tighten(bound, jb.examples.finite("mode-erm")).prior.round(3).tolist()
        [0.4, 0.3, 0.2, 0.1]
        """
        from ._prior import WithPrior  # It is a subclass of this class.

        return WithPrior(self, prior)

    def _name(self) -> str:
        return type(self).__name__

    def _for_saving(self, params: Params) -> "Bound":
        """The bound as a file keeps it beside these parameters."""
        return self

    def _applies_to(self, problem: Problem) -> bool:
        return _is_own(self) or _registered(self, problem) is not None

    def __hash__(self) -> int:
        # jax.jit(bound) hashes the bound, and arrays among its fields have no hash.
        return hash(type(self))


class BuiltIn(Bound):
    """A bound that has one form for each kind of problem."""

    def init(self, problem: Problem) -> Params:
        """A pytree of parameters to start from."""
        form = _built_in_form(self, problem)
        params = initial(cast(form, working_dtype(form)))
        # A form that needs no search starts at its minimizer.
        return first_order(params, form) if form.solved else params

    @one_trace()
    def __call__(self, problem: Problem, params: Params = None) -> Float[Array, ""]:
        """The bound at `params`, by default at `init`. It is +inf where traced input is invalid."""
        params = read_params(self.init(problem) if params is None else params)
        form = _built_in_form(self, problem)
        form, params = cast((form, params), working_dtype((form, params)))
        value = evaluate(form, params)
        # Looking at the value waits for the device, so only a form that can explain it does.
        if type(form).explain is not Form.explain and not is_traced(value) and np.isinf(value):
            form.explain(params)
        return value


class _OwnForm(Form[Bound, Problem]):
    """A user's bound, behind the interface that `tighten` drives."""

    def init(self) -> Params:
        return self.bound.init(self.problem)

    def __call__(self, params: Params) -> Array:
        return self.bound(self.problem, params)

    def certify(self, params: Params, key: Array) -> Figure:
        kind, delta = _stated_claim(self.bound)
        value = super().certify(params, key).value
        return Figure(value, "estimate" if self.problem._monte_carlo else kind, None, delta)

    def prior(self, params: Params) -> Any:
        logits = params.get("prior_logits") if isinstance(params, dict) else None
        return None if logits is None else jax.nn.softmax(logits)


def _stated_claim(bound: Bound) -> tuple[str, float | None]:
    # These are read by name, since a class attribute would stop a subclass's field of that name
    # from being required.
    delta: Any = getattr(bound, "delta", None)
    is_number = isinstance(delta, float) or (is_floating(delta) and np.ndim(delta) == 0)
    kind = getattr(bound, "kind", None)
    delta = float(delta) if is_number and 0 < delta < 1 else None
    # A field of either name that means something else states nothing.
    if not (isinstance(kind, str) and kind in KINDS):
        kind = "bound" if delta is None else "confidence bound"
    if kind == "confidence bound" and delta is None:
        raise ValueError(f"{bound._name()} is a confidence bound, so it needs a delta in (0, 1)")
    return kind, None if kind == "bound" else delta


def applies_to(bound: Bound, problem: Problem) -> bool:
    """Whether the bound is defined on this kind of problem."""
    return bound._applies_to(problem)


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
        leaves = jax.tree.leaves(node) if isinstance(node, list) else None
        return leaves is not None and all(isinstance(x, numbers.Number) for x in leaves)

    def read_leaf(leaf: Any) -> Any:
        if is_traced(leaf) or (isinstance(leaf, jax.Array) and not leaf.is_fully_addressable):
            return leaf
        if isinstance(leaf, eqx.Module):
            # A module's functions, sizes and integer arrays are part of its structure.
            return jax.tree.map(lambda x: read_leaf(x) if is_floating(x) else x, leaf)
        if callable(leaf):
            return leaf
        array = leaf if is_floating(leaf) else read(leaf, "params")
        if np.isnan(np.asarray(array)).any():
            raise ValueError("params must not hold NaN")
        return array

    return jax.tree.map(
        read_leaf, params, is_leaf=lambda x: is_numbers(x) or isinstance(x, eqx.Module)
    )


def _is_own(bound: Bound) -> bool:
    return type(bound).__call__ is not BuiltIn.__call__


def _registered(bound: Bound, problem: Problem) -> Any:
    pairs = ((b, p) for b in type(bound).__mro__ for p in type(problem).__mro__)
    return next((FORMS[pair] for pair in pairs if pair in FORMS), None)


def _built_in_form(bound: Bound, problem: Problem) -> Form:
    check_problem(problem)
    form = _registered(bound, problem)
    if form is None:
        raise ValueError(f"{bound._name()} is not defined on a {type(problem).__name__}")
    if not is_traced(problem):
        jax.tree.map(lambda x: np.asarray(x) if is_floating(x) else x, problem)._valid()
    return form(bound, problem._without_truth())
