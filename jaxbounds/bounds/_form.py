"""A form: one bound's implementation for one kind of problem."""

from collections.abc import Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import Figure, compiled, eps, or_inf, tiny
from ._problem import Problem

if TYPE_CHECKING:
    from ._bound import Bound

Params = Any
B_co = TypeVar("B_co", bound="Bound", covariant=True)
P_co = TypeVar("P_co", bound=Problem, covariant=True)
_FormClass = TypeVar("_FormClass", bound=Callable[..., "Form"])
FORMS: dict[tuple[type, type], Callable[..., "Form"]] = {}


class Form(eqx.Module, Generic[B_co, P_co]):
    """A bound together with its problem.

    The constructor runs outside jit, on a concrete or a traced problem. It raises ValueError where
    the bound does not apply, and may prepare tables, which it keeps as array fields. Floating
    leaves are cast to the working dtype before any method runs. `judge` and `certify` are called
    on concrete float64 leaves; the other methods are traced.
    """

    bound: B_co
    problem: P_co

    # The peak step size of the default optimizer, Adam.
    learning_rate: ClassVar[float] = 0.1
    # An `optimize.Tuning` for that optimizer, or None for the usual one.
    tuning: ClassVar[Any] = None
    # Whether `objective` uses its key, so that single values cannot rank iterates.
    stochastic: ClassVar[bool] = False
    # Whether `init` is already the minimizer.
    solved: ClassVar[bool] = False
    # Whether it may be given `problem._sharded(mesh)` in place of the problem.
    shards: ClassVar[bool] = True
    # Whether its own margin covers terms that float32 flushes to 0.
    guards_underflow: ClassVar[bool] = False
    # When it holds, if that differs from what the bound says.
    assumptions: ClassVar[Any] = ""
    # Whether it bounds E gen from above only, and whether it reads the loss. None says nothing.
    one_sided: ClassVar[Any] = None
    reads_loss: ClassVar[Any] = None
    # For each parameter that has an axis of scenarios, that axis. None finds them by their shapes.
    scenario_axes: ClassVar[Any] = None
    # Parameters that are tuples of like arrays, and that `objective` also takes as one array.
    stacked: ClassVar[tuple[str, ...]] = ()

    def init(self) -> Params:
        return {}

    def __call__(self, params: Params) -> Array:
        """The bound, true for all `params`, with its rounding margin."""
        return self.shares(params).sum()

    def starts(self) -> list[Params]:
        """Other points than `init`, of its structure, that are worth a short trial."""
        return []

    def steps(self) -> int:
        """The default length of a search. It may depend on shapes only."""
        return 1000

    def piece(self) -> int | None:
        """The steps between two looks at progress and Ctrl-C, if sizes do not show their cost."""
        return None

    def padded_scenarios(self) -> int | None:
        """The count to which `problem._padded` fills the scenarios, so that sizes share code."""
        return None

    def memory(self, searching: bool) -> int:
        """About how many numbers are held at once, in a search or for one value. 0 if unknown."""
        return 0

    def search_id(self) -> Hashable:
        """Forms that give the same id, if not None, share one search within a public call."""
        return None

    def explain(self, params: Params) -> None:
        """Raise a ValueError if a fault, and not the formula, made a concrete value +inf."""

    def objective(self, params: Params, key: Array) -> Array:
        """What the search minimizes: the bound, or a stand-in of about the same value."""
        return self(params)

    def judge(self, params: Params, key: Array) -> float:
        """The value by which candidates are ranked."""
        return float(_evaluate_once(self, params))

    def certify(self, params: Params, key: Array) -> Figure:
        """The figure to report. `key` is independent of all that chose `params`."""
        return Figure(float(_evaluate_once(self, params)))

    def check(self, params: Params) -> None:
        """Raise unless `params` has the structure and shapes of `init`."""
        given, wanted = (
            jax.tree.map(np.shape, tree)
            for tree in (params, eqx.filter_eval_shape(type(self).init, self))
        )
        if given != wanted:
            raise ValueError(f"params must have the shapes of init, {wanted}, but has {given}")

    def given(self, logits: Any, normal: Any) -> "Form | None":
        """This form with a user's prior, which its parameters then leave out.

        The prior comes as logits or as a Gaussian's (mean, covariance), and the other is None. By
        default there is no such form, and the logits replace the parameter ``prior_logits``.
        """
        return None

    def prior(self, params: Params) -> Any:
        """The data-independent law that the bound ends at, or None."""
        return None

    def shares(self, params: Params) -> Array:
        """Each level's part of the value, from the posterior to the prior."""
        raise ValueError(f"{type(self.bound).__name__} has no levels")

    def couplings(self, params: Params) -> Array:
        raise ValueError(
            f"{type(self.bound).__name__} has no couplings on a {type(self.problem).__name__}"
        )


def form_of(bound: type, problem: type) -> Callable[[_FormClass], _FormClass]:
    """Register a form, or a function of the bound and the problem that returns one."""

    def register(form: _FormClass) -> _FormClass:
        FORMS[bound, problem] = form
        return form

    return register


def _evaluate(form: Form, params: Params) -> Array:
    form.check(params)
    value = jnp.asarray(form(params))
    if value.dtype == np.float32 and not form.guards_underflow:
        # Terms under the least normal number are flushed to 0. This covers 1 / eps of them.
        value += tiny(value) / eps(value)
    return or_inf(form.problem._valid(), value)


# A user may call a bound in a loop, while a search's end points are evaluated once each.
evaluate = compiled(_evaluate, runs=100)
_evaluate_once = compiled(_evaluate, runs=2)


@partial(compiled, runs=3)
def initial(form: Form) -> Params:
    # The start is a point to search from, so no gradient flows through its choice.
    arrays, rest = eqx.partition(form, eqx.is_array)
    return eqx.combine(jax.lax.stop_gradient(arrays), rest).init()


def steps_within(work: int, most: int, budget: float = 4e9, least: int = 100) -> int:
    """A search length that shrinks once `work` for each step would take it past the budget."""
    return int(max(least, min(most, budget / work)))
