"""The form of a bound whose prior is the user's: a fixed law, or a family that is learnt."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array

from .._core import Figure, Foreign, is_floating, order_of, replace, working_dtype
from ._bound import WithPrior, bind, check_logits
from ._form import (
    Form,
    MonteCarloForm,
    Params,
    Scope,
    Settings,
    form_of,
)
from ._problem import Problem

_LOGITS = "prior_logits"


@form_of(WithPrior, Problem)
def _form_with_prior(bound: WithPrior, problem: Problem) -> Form:
    if isinstance(bound.bound, Foreign):
        raise ValueError(f"a file cannot hold your {bound._name()}: load it with like=")
    order = order_of(bound._labels, getattr(problem, "_labels", None), "prior", "the problem")
    if order is not None and bound.logits is not None:
        bound = replace(bound, logits=bound.logits[order], _labels=None)
    inner = bind(bound.bound, problem)
    form: Any = _MonteCarloPriorForm if isinstance(inner, MonteCarloForm) else _PriorForm
    return form(bound, problem, inner)


class _PriorForm(Form[WithPrior, Problem]):
    # The bound's own form, less its problem, which this one holds.
    emptied: Form
    # That of its parameter `prior_logits`, or None if it takes a prior through `given`.
    shape: tuple[int, ...] | None = eqx.field(static=True)

    def __init__(self, bound: WithPrior, problem: Problem, inner: Form) -> None:
        self.bound, self.problem, self.emptied = bound, inner.problem, replace(inner, problem=None)
        self.shape, (logits, normal) = None, bound._prior({"prior": self._learnt()})
        if inner.given(logits, normal) is not None:
            return
        start = eqx.filter_eval_shape(lambda form: form.init(), inner)
        if not (isinstance(start, dict) and _LOGITS in start):
            raise ValueError(
                f"{bound._name()} has no prior to choose on a {type(problem).__name__}, so "
                "with_prior does not apply"
            )
        self.shape = shape = start[_LOGITS].shape
        check_logits(logits, shape[-1], shape)

    @property
    def inner(self) -> Form:
        return replace(self.emptied, problem=self.problem)

    def _learnt(self) -> Any:
        return eqx.filter(self.bound.family, is_floating)

    def _outer(self, params: Params) -> Params:
        kept = {name: value for name, value in params.items() if name != _LOGITS}
        return kept if self.bound.family is None else kept | {"prior": self._learnt()}

    def _at(self, params: Params) -> tuple[Form, Params]:
        """The bound's own form with the prior at `params`, and that form's parameters."""
        kept = {name: value for name, value in params.items() if name != "prior"}
        logits, normal = self.bound._prior(params)
        if self.shape is None:
            return self.inner.given(logits, normal) or self.inner, kept
        logits = jnp.broadcast_to(check_logits(logits, self.shape[-1], self.shape), self.shape)
        return self.inner, kept | {_LOGITS: logits.astype(working_dtype((self.problem, params)))}

    def init(self) -> Params:
        return self._outer(self._at(self._outer({}))[0].init())

    def starts(self) -> list[Params]:
        return list(map(self._outer, self._at(self._outer({}))[0].starts()))

    def check_report(self) -> None:
        self.inner.check_report()

    def scope(self) -> Scope:
        return self.inner.scope()

    def settings(self) -> Settings:
        # A start that is best among all priors says nothing of a family's parameters.
        return self.inner.settings()._replace(solved=False)

    def __call__(self, params: Params) -> Array:
        form, own = self._at(params)
        return form(own)

    def objective(self, params: Params, key: Array) -> Array:
        form, own = self._at(params)
        return form.objective(own, key)

    def certify(self, params: Params, key: Array) -> Figure:
        form, own = self._at(params)
        return form.certify(own, key)

    def score(self, params: Params, key: Array) -> float:
        form, own = self._at(params)
        return form.score(own, key)

    def prior(self, params: Params) -> Any:
        form, own = self._at(params)
        return form.prior(own)

    def shares(self, params: Params) -> Array:
        form, own = self._at(params)
        return form.shares(own)

    def couplings(self, params: Params) -> Array:
        form, own = self._at(params)
        return form.couplings(own)


class _MonteCarloPriorForm(_PriorForm, MonteCarloForm[WithPrior, Problem]):
    def prepared(self, mesh: Any = None, *, pure: bool = False) -> Form:
        inner = self.inner.prepared(mesh, pure=pure)
        return replace(self, problem=inner.problem, emptied=replace(inner, problem=None))

    def settle(self, params: Params, key: Array) -> Params:
        form: Any
        form, own = self._at(params)
        return params | {k: x for k, x in form.settle(own, key).items() if k != _LOGITS}

    def explain(self, params: Params) -> None:
        form: Any = self.inner
        form.explain(self._at(params)[1])

    def recheck(self, params: Params, key: Array, claimed: Figure) -> Figure:
        form: Any
        form, own = self._at(params)
        return form.recheck(own, key, claimed)
