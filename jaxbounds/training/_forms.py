"""The bounds on a training problem, each as a function of the runs' terms."""

import math
from typing import Any, ClassVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import compiled, namespace, seed_for
from ..bounds import Chain, Coupling, MutualInformation, Params, form_of
from ..measures import safe_sqrt
from ..montecarlo import EPSILONS, Report
from ._bounds import (
    BOUNDED_LOSS,
    INDEPENDENT,
    GradientVariance,
    HockeyStick,
    TotalVariation,
    WholePath,
)
from ._descending import Reference
from ._form import PairedForm, Terms
from ._inverse import largest_gap
from ._problem import TrainingProblem
from ._runs import Job
from ._trial import Trial

_ON_THE_SAMPLE = (
    f"{INDEPENDENT}; a loss in the stated range; one-sided, and it reads the loss on the training "
    "sample only"
)


@form_of(Chain, TrainingProblem)
class WeightedForm(PairedForm):
    reads: ClassVar = ("weighted",)
    needs: ClassVar = frozenset({"density", "floor"})
    needs_range: ClassVar = False
    one_sided: ClassVar = True
    reads_loss: ClassVar = True
    assumptions: ClassVar = (
        f"{INDEPENDENT}; a loss that is bounded below; one-sided, and it reads the loss"
    )


@form_of(Coupling, TrainingProblem)
class CoupledForm(PairedForm):
    reads: ClassVar = ("coupled",)
    needs: ClassVar = frozenset()
    needs_range: ClassVar = False
    thorough: ClassVar = True
    one_sided: ClassVar = True
    reads_loss: ClassVar = True
    assumptions: ClassVar = f"{INDEPENDENT}; one-sided, and it reads the loss"

    @property
    def steering(self) -> str:
        return "none"


@form_of(HockeyStick, TrainingProblem)
class HockeyStickForm(PairedForm):
    reads: ClassVar = ("stick", "training")
    thorough: ClassVar = True
    one_sided: ClassVar = True
    reads_loss: ClassVar = True
    assumptions: ClassVar = _ON_THE_SAMPLE

    def value(self, terms: Terms, params: Params) -> Any:
        each = self._each(terms)
        return each[..., _place(params)] if "epsilon" in params else each.min()

    def _each(self, terms: Terms) -> Any:
        """The value at each of `EPSILONS`, along the last axis."""
        factors = np.expm1(EPSILONS).astype(terms["stick"].dtype)
        return factors * terms["training"][..., None] + self.width * terms["stick"]

    def ceiling(self, params: Params) -> float:
        return self.width * math.exp(EPSILONS[_place(params)])

    def settle(self, params: Params, key: Array, steps: Any = None) -> Params:
        each = self._each(self.run(params, seed_for(key, "judge"), True, steps))
        # This is about what the confidence bound will add to each mean.
        rate = -math.log(self.delta or 1) / self.problem.runs
        added = each.std(0) * math.sqrt(rate) + self.width * np.exp(EPSILONS) * rate
        return params | {"epsilon": np.asarray(EPSILONS[np.argmin(each.mean(0) + added)])}

    def report(self, params: Params, key: Array, pilot: bool = False, steps: Any = None) -> Report:
        # The runs that report must not choose epsilon.
        params = params if "epsilon" in params else self.settle(params, key, steps)
        return super().report(params, key, pilot, steps)


def _place(params: Params) -> Any:
    """That of the nearest of `EPSILONS`."""
    xp = namespace(params)
    return xp.argmin(abs(EPSILONS - xp.asarray(params["epsilon"]).reshape(())))


class VariationForm(PairedForm):
    reads: ClassVar = ("variation",)
    one_sided: ClassVar = False
    reads_loss: ClassVar = False
    assumptions: ClassVar = f"{BOUNDED_LOSS}; two-sided, and it does not read the loss"

    def value(self, terms: Terms, params: Params) -> Any:
        return self.width * terms["variation"]


class PinskerForm(VariationForm):
    reads: ClassVar = ("divergence",)
    linear: ClassVar = False

    def value(self, terms: Terms, params: Params) -> Any:
        return self.width * safe_sqrt(terms["divergence"] / 2)


@form_of(TotalVariation, TrainingProblem)
def _variation_form(bound: Any, problem: TrainingProblem) -> PairedForm:
    smooth = getattr(bound, "bound", bound).smooth
    return (PinskerForm if smooth else VariationForm)(bound, problem)


@form_of(MutualInformation, TrainingProblem)
class InformationForm(PairedForm):
    reads: ClassVar = ("divergence", "training")
    linear: ClassVar = False
    one_sided: ClassVar = True
    reads_loss: ClassVar = True
    assumptions: ClassVar = _ON_THE_SAMPLE

    def value(self, terms: Terms, params: Params) -> Any:
        problem, divergence = self.problem, terms["divergence"]
        # A training risk of 0 would allow no gap at all, and the runs cannot show that it is 0.
        # So it is kept at least one error in all their examples away from each end.
        margin = max(1 / (problem.runs * problem.n + 2), float(jnp.finfo(divergence.dtype).eps))
        training = terms["training"] / (self.width or 1)
        gap = _largest_gap(jnp.clip(training, margin, 1 - margin), divergence)
        return self.width * jnp.where(jnp.isinf(divergence), 1 - training, gap)


_largest_gap = compiled(largest_gap, runs=10)


@form_of(GradientVariance, TrainingProblem)
class GradientVarianceForm(VariationForm):
    reads: ClassVar = ("information",)
    linear: ClassVar = False

    def job(self) -> Job:
        return self.problem._job._replace(runs=self.problem._few_runs or self.problem.runs)

    def trial(self) -> type[Trial]:
        return Reference

    def value(self, terms: Terms, params: Params) -> Any:
        return self.width * safe_sqrt(terms["information"] / (2 * self.problem.n))


@form_of(WholePath, TrainingProblem)
def _whole_path_form(bound: WholePath, problem: TrainingProblem) -> PairedForm:
    forms = {
        Chain: WeightedForm,
        HockeyStick: HockeyStickForm,
        MutualInformation: InformationForm,
        TotalVariation: _variation_form,
    }
    return next(form for kind, form in forms.items() if isinstance(bound.bound, kind))(
        bound, problem
    )
