"""A bound whose prior is the user's: a fixed law, or a family whose parameters are learnt."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import (
    Figure,
    Foreign,
    Values,
    cast,
    check_law,
    float64,
    is_floating,
    is_traced,
    namespace,
    read64,
    replace,
    storable,
    working_dtype,
)
from ._bound import Bound, BuiltIn, bind
from ._form import Form, Params, form_of
from ._problem import Problem

_LOGITS = "prior_logits"
_SETTINGS = (
    *("learning_rate", "stochastic", "shards", "assumptions", "one_sided", "reads_loss"),
    *("scenario_axes", "stacked"),
)


def prior_logits(family: Any) -> Array:
    """The logits that a family gives."""
    try:
        return jnp.asarray(family()) * 1.0
    except TypeError as error:
        raise ValueError(
            f"prior must return an array of logits when called with no arguments: {error}"
        ) from error


@storable("WithPrior")
class WithPrior(BuiltIn):
    """What `Bound.with_prior` returns. The bound's own attributes can be read from it."""

    bound: Bound
    # The fixed prior. Beside a family it is the law that was learnt, which only a file has.
    logits: Values | None
    # The family, or only its floating arrays if it was loaded without its code.
    family: Any

    def __init__(self, bound: Bound, prior: Any) -> None:
        self.bound = bound.bound if isinstance(bound, WithPrior) else bound
        self.logits, self.family = None, None
        if callable(prior):
            self.family = jax.tree.map(_as_parameter, prior)
            return
        law = read64(prior, "prior", 1)
        xp, valid = namespace(law), check_law(law, "prior")
        logits = xp.where(law > 0, xp.log(xp.where(law > 0, law, 1)), -xp.inf)
        self.logits = xp.where(valid, logits, xp.nan)

    @property
    def target(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.bound.target

    @property
    def assumptions(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return self.bound.assumptions

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name in ("bound", "logits", "family"):
            raise AttributeError(name)
        return getattr(self.bound, name)

    def __repr__(self) -> str:
        prior = "law" if self.family is None else type(self.family).__name__
        return f"{self.bound!r}.with_prior({prior})"

    def _name(self) -> str:
        return self.bound.name if isinstance(self.bound, Foreign) else self.bound._name()

    def _applies_to(self, problem: Problem) -> bool:
        return self.bound._applies_to(problem)

    def _logits(self, params: Params) -> Values:
        if not callable(self.family):
            return self.logits
        return prior_logits(eqx.combine(params["prior"], self.family))

    def _for_saving(self, params: Params) -> Bound:
        with float64():
            logits = cast(self, np.float64)._logits(cast(params, np.float64))
            return replace(self, logits=np.asarray(logits))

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
            filled = stored.fill(jax.tree.map(_as_parameter, family)) if given else None
            fields["family"] = filled or tuple(filter(is_floating, stored.arrays))
        return fields


def _as_parameter(leaf: Any) -> Any:
    return np.asarray(leaf) if isinstance(leaf, float) else leaf


@form_of(WithPrior, Problem)
class _Form(Form[WithPrior, Problem]):
    # The bound's own form, less its problem, which this one holds.
    emptied: Form
    shape: tuple[int, ...] = eqx.field(static=True)

    def __init__(self, bound: WithPrior, problem: Problem) -> None:
        if isinstance(bound.bound, Foreign):
            raise ValueError(f"a file cannot hold your {bound._name()}: load it with like=")
        inner = bind(bound.bound, problem)
        self.bound, self.problem, self.emptied = bound, inner.problem, replace(inner, problem=None)
        start = eqx.filter_eval_shape(lambda form: form.init(), inner)
        if not (isinstance(start, dict) and _LOGITS in start):
            raise ValueError(
                f"{bound._name()} has no prior over finitely many hypotheses on a "
                f"{type(problem).__name__}, so with_prior does not apply"
            )
        self.shape = start[_LOGITS].shape
        logits = bound._logits({"prior": self._learnt()})
        if logits.shape not in (self.shape, self.shape[-1:]):
            raise ValueError(
                f"prior must have shape {self.shape[-1:]} (an entry for each hypothesis), but has "
                f"{logits.shape}"
            )
        if not is_traced(logits) and not np.isfinite(np.asarray(logits).max()):
            raise ValueError("prior must give logits with no NaN or +inf, and not all -inf")

    @property
    def inner(self) -> Form:
        return replace(self.emptied, problem=self.problem)

    def __getattribute__(self, name: str) -> Any:
        if name in _SETTINGS:
            return getattr(self.emptied, name)
        return super().__getattribute__(name)

    def _learnt(self) -> Any:
        return eqx.filter(self.bound.family, is_floating)

    def _outer(self, params: Params) -> Params:
        kept = {name: value for name, value in params.items() if name != _LOGITS}
        return kept if self.bound.family is None else kept | {"prior": self._learnt()}

    def _inner(self, params: Params) -> Params:
        kept = {name: value for name, value in params.items() if name != "prior"}
        logits = jnp.broadcast_to(self.bound._logits(params), self.shape)
        dtype = working_dtype((self.problem, params))
        return kept | {_LOGITS: logits.astype(dtype)}

    def init(self) -> Params:
        return self._outer(self.inner.init())

    def starts(self) -> list[Params]:
        return [self._outer(start) for start in self.inner.starts()]

    def steps(self) -> int:
        return self.inner.steps()

    def padded_scenarios(self) -> int | None:
        return self.inner.padded_scenarios()

    def memory(self, searching: bool) -> int:
        return self.inner.memory(searching)

    def __call__(self, params: Params) -> Array:
        return self.inner(self._inner(params))

    def objective(self, params: Params, key: Array) -> Array:
        return self.inner.objective(self._inner(params), key)

    def judge(self, params: Params, key: Array) -> float:
        return self.inner.judge(self._inner(params), key)

    def certify(self, params: Params, key: Array) -> Figure:
        return self.inner.certify(self._inner(params), key)

    def prior(self, params: Params) -> Any:
        return self.inner.prior(self._inner(params))

    def shares(self, params: Params) -> Array:
        return self.inner.shares(self._inner(params))

    def couplings(self, params: Params) -> Array:
        return self.inner.couplings(self._inner(params))
