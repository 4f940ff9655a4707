"""A bound whose prior is the user's: a fixed law, or a family whose parameters are learnt."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import (
    Figure,
    Foreign,
    Labels,
    Values,
    cast,
    float64,
    is_floating,
    names_of,
    order_of,
    replace,
    storable,
    to_numpy,
    working_dtype,
)
from ._bound import Bound, BuiltIn, bind
from ._form import Form, Params, form_of
from ._given import Normal, call_family, check_logits, read_family, read_prior
from ._problem import Problem

_LOGITS = "prior_logits"
_SETTINGS = (
    *("learning_rate", "stochastic", "shards", "assumptions", "one_sided", "reads_loss"),
    *("scenario_axes", "stacked", "tuning"),
)


@storable("WithPrior")
class WithPrior(BuiltIn):
    """What `Bound.with_prior` returns. The bound's own attributes can be read from it."""

    bound: Bound
    # The fixed prior. Beside a family it is the law that was learnt, which only a file has.
    logits: Values | None
    # The family, or only its floating arrays if it was loaded without its code.
    family: Any
    # A Gaussian prior, in place of `logits`.
    normal: Normal | None = None
    _labels: Labels = eqx.field(default=None, static=True)

    def __init__(self, bound: Bound, prior: Any) -> None:
        self.bound = bound.bound if isinstance(bound, WithPrior) else bound
        self.family = read_family(prior) if callable(prior) else None
        self.logits, self.normal = (None, None) if callable(prior) else read_prior(prior)
        self._labels = names_of(prior)

    @property
    def target(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.bound.target

    @property
    def assumptions(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.bound.assumptions

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("bound", "logits", "family", "normal"):
            raise AttributeError(name)
        return getattr(self.bound, name)

    def __repr__(self) -> str:
        prior = "law" if self.family is None else type(self.family).__name__
        return f"{self.bound!r}.with_prior({prior})"

    def _name(self) -> str:
        return self.bound.name if isinstance(self.bound, Foreign) else self.bound._name()

    def _applies_to(self, problem: Problem) -> bool:
        return self.bound._applies_to(problem)

    def _prior(self, params: Params) -> tuple[Values | None, Normal | None]:
        if not callable(self.family):
            return self.logits, self.normal
        return call_family(eqx.combine(params["prior"], self.family))

    def _for_saving(self, params: Params) -> Bound:
        with float64():
            logits, normal = to_numpy(cast(self, np.float64)._prior(cast(params, np.float64)))
            return replace(self, logits=logits, normal=normal)

    @staticmethod
    def _restore(fields: dict[str, Any], like: Any) -> dict[str, Any]:
        template = like if isinstance(like, Bound) else getattr(like, "bound", like)
        own, family = template, template
        if isinstance(template, WithPrior):
            own, family = template.bound, template.family
        if isinstance(fields["bound"], Foreign) and isinstance(own, Bound):
            fields["bound"] = fields["bound"].fill(own)
        if isinstance(stored := fields["family"], Foreign):
            given = callable(family) and not isinstance(family, Bound)
            filled = stored.fill(read_family(family)) if given else None
            fields["family"] = filled or tuple(filter(is_floating, stored.arrays))
        return fields


@form_of(WithPrior, Problem)
class _Form(Form[WithPrior, Problem]):
    # The bound's own form, less its problem, which this one holds.
    emptied: Form
    # That of its parameter `prior_logits`, or None if it takes a prior through `Form.given`.
    shape: tuple[int, ...] | None = eqx.field(static=True)

    def __init__(self, bound: WithPrior, problem: Problem) -> None:
        if isinstance(bound.bound, Foreign):
            raise ValueError(f"a file cannot hold your {bound._name()}: load it with like=")
        order = order_of(bound._labels, getattr(problem, "_labels", None), "prior", "the problem")
        if order is not None and bound.logits is not None:
            bound = replace(bound, logits=bound.logits[order], _labels=None)
        inner = bind(bound.bound, problem)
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

    def __getattribute__(self, name: str) -> Any:
        if name in _SETTINGS:
            return getattr(self.inner, name)
        return super().__getattribute__(name)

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

    def _ask(self, name: str, params: Params, *others: Any) -> Any:
        form, own = self._at(params)
        return getattr(form, name)(own, *others)

    def init(self) -> Params:
        return self._outer(self._at(self._outer({}))[0].init())

    def starts(self) -> list[Params]:
        return [self._outer(start) for start in self._at(self._outer({}))[0].starts()]

    def steps(self) -> int:
        return self.inner.steps()

    def padded_scenarios(self) -> int | None:
        return self.inner.padded_scenarios()

    def memory(self, searching: bool) -> int:
        return self.inner.memory(searching)

    def __call__(self, params: Params) -> Array:
        return self._ask("__call__", params)

    def objective(self, params: Params, key: Array) -> Array:
        return self._ask("objective", params, key)

    def judge(self, params: Params, key: Array) -> float:
        return self._ask("judge", params, key)

    def certify(self, params: Params, key: Array) -> Figure:
        return self._ask("certify", params, key)

    def prior(self, params: Params) -> Any:
        return self._ask("prior", params)

    def shares(self, params: Params) -> Array:
        return self._ask("shares", params)

    def couplings(self, params: Params) -> Array:
        return self._ask("couplings", params)
