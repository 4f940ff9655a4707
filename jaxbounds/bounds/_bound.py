"""The interface of a bound, the base of the built-in ones, and a bound with a user's prior."""

import abc
from collections.abc import Mapping
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core import (
    KINDS,
    LAW_TOLERANCE,
    Figure,
    Foreign,
    Labels,
    Values,
    cast,
    check_law,
    first_order,
    float64,
    holds_numbers,
    is_floating,
    is_traced,
    names_of,
    namespace,
    one_trace,
    read64,
    replace,
    storable,
    to_numpy,
    working_dtype,
)
from ..measures import in_one_order
from ._form import (
    Declaration,
    Form,
    MonteCarloForm,
    Params,
    built_in_form,
    evaluate,
    initial,
    read_params,
    registered,
)
from ._problem import Problem

# A Gaussian's mean and covariance.
Normal = tuple[Values, Values]


class Bound(Declaration):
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
                ``params["prior"]``. Where the posteriors are Gaussian, and on a
                :class:`TrainingProblem`, the law and what a family returns are a dict with a
                ``"mean"`` and a ``"covariance"``, or that pair.

        >>> bound = jb.Decorrelation().with_prior([0.4, 0.3, 0.2, 0.1])
        >>> jb.tighten(bound, jb.examples.finite("mode-erm")).prior.round(3).tolist()
        [0.4, 0.3, 0.2, 0.1]
        """
        return WithPrior(self, prior)

    def _is_own(self) -> bool:
        """Whether it is a user's bound, which needs no registered form."""
        return type(self).__call__ is not BuiltIn.__call__

    def _for_saving(self, params: Params) -> "Bound":
        """The bound as a file keeps it beside these parameters."""
        return self

    def _applies_to(self, problem: Problem) -> bool:
        return self._is_own() or registered(self, problem) is not None

    def __hash__(self) -> int:
        # jax.jit(bound) hashes the bound, and arrays among its fields have no hash.
        return hash(type(self))


class BuiltIn(Bound):
    """A bound that has one form for each kind of problem."""

    def init(self, problem: Problem) -> Params:
        """A pytree of parameters to start from."""
        form = built_in_form(self, problem)
        params = initial(cast(form, working_dtype(form)))
        # A form that needs no search starts at its minimizer.
        return first_order(params, form) if form.settings().solved else params

    @one_trace()
    def __call__(self, problem: Problem, params: Params = None) -> Float[Array, ""]:
        """The bound at `params`, by default at `init`. It is +inf where traced input is invalid."""
        params = read_params(self.init(problem) if params is None else params)
        form = built_in_form(self, problem)
        form, params = cast((form, params), working_dtype((form, params)))
        value = evaluate(form, params)
        # Looking at the value waits for the device, so only a form that can explain it does.
        if isinstance(form, MonteCarloForm) and not is_traced(value) and np.isinf(value):
            form.explain(params)
        return value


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
        self.logits, self.normal = (None, None) if callable(prior) else _read_prior(prior)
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


def check_bound(bound: Any) -> None:
    if not isinstance(bound, Bound):
        raise ValueError(f"bound must be a Bound, such as jb.Chain(), but is {bound!r:.60}")


def bind(bound: Bound, problem: Problem) -> Form:
    check_bound(bound)
    return _OwnForm(bound, problem) if bound._is_own() else built_in_form(bound, problem)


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


def _read_prior(prior: Any) -> tuple[Values | None, Normal | None]:
    """A fixed prior as logits, or as a Gaussian. A pair of numbers may be either, and is both."""
    normal = _read_normal(prior)
    if normal is not None and not _could_be_law(prior, normal):
        return None, normal
    law = read64(prior, "prior", 1)
    xp, valid = namespace(law), check_law(law, "prior")
    logits = xp.where(law > 0, xp.log(xp.where(law > 0, law, 1)), -xp.inf)
    return xp.where(valid, logits, xp.nan), normal


def read_family(family: Any) -> Any:
    """The family with its Python floats as arrays, so that they are learnt too."""
    return jax.tree.map(lambda x: np.asarray(x) if isinstance(x, float) else x, family)


def call_family(family: Any) -> tuple[Array | None, Normal | None]:
    """What a family gives now, as `_read_prior` would return it."""
    try:
        value = family()
        normal = _read_normal(value)
        is_logits = normal is None or (isinstance(value, tuple) and not any(map(np.ndim, normal)))
        return jnp.asarray(value) * 1.0 if is_logits else None, normal
    except TypeError as error:
        raise ValueError(
            f"prior must return an array of logits when called with no arguments: {error}"
        ) from error


def check_logits(logits: Values | None, size: int, shape: tuple[int, ...] = ()) -> Values:
    """The logits of a prior on `size` hypotheses. They may also have `shape`."""
    if logits is None:
        raise ValueError(
            "the hypotheses are finitely many, so prior must be a law over them, which sums to "
            "1, or a family that returns logits"
        )
    if logits.shape not in ((size,), shape or None):
        raise ValueError(
            f"prior must have shape {(size,)} (an entry for each hypothesis), but has "
            f"{logits.shape}"
        )
    if not is_traced(logits) and not np.isfinite(np.asarray(logits).max()):
        raise ValueError("prior must give logits with no NaN or +inf, and not all -inf")
    return logits


def _read_normal(prior: Any) -> Normal | None:
    if isinstance(prior, Mapping):
        if set(prior) != {"mean", "covariance"}:
            raise ValueError(f'a Gaussian prior has "mean" and "covariance", not {list(prior)}')
        prior = prior["mean"], prior["covariance"]
    if not (isinstance(prior, tuple) and len(prior) == 2):
        return None
    mean, covariance = in_one_order(mean=(_flat(prior[0]), 0), covariance=(_flat(prior[1]), 0, 1))
    return read64(mean, "the prior's mean"), read64(covariance, "the prior's covariance")


def _flat(part: Any) -> Any:
    """A model's pytree as one vector, in the order of its leaves. Anything else stays as it is."""
    leaves = jax.tree.leaves(part)
    arrays = list(filter(holds_numbers, leaves))
    # A list of numbers is a vector, and one of as many vectors as each has entries is a matrix.
    shapes = {np.shape(x) for x in leaves} if isinstance(part, list | tuple) else None
    if not arrays or hasattr(part, "__array__") or shapes in ({()}, {(len(leaves),)}):
        return part
    return namespace(arrays).concatenate([x.ravel() for x in arrays])


def _could_be_law(prior: Any, normal: Normal) -> bool:
    if isinstance(prior, Mapping) or any(x.ndim for x in normal):
        return False
    return is_traced(normal) or (min(normal) >= 0 and abs(sum(normal) - 1) <= LAW_TOLERANCE)
