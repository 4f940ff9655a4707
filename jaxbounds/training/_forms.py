"""The bounds on a training problem, each as a function of the runs' terms."""

import math
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import (
    bisect,
    compiled,
    current_device,
    float64,
    namespace,
    or_inf,
    round_up,
    seed_for,
    to_numpy,
)
from ..bounds import (
    Bound,
    Chain,
    Coupling,
    MutualInformation,
    Params,
    Scope,
    Settings,
    bind,
    check_shapes,
    form_of,
)
from ..descent import GradientDescent, Steering, is_stepwise
from ..measures import safe_sqrt
from ..montecarlo import EPSILONS, MeanForm, Report, remembered
from ._bounds import (
    BOUNDED_LOSS,
    INDEPENDENT,
    GradientVariance,
    HockeyStick,
    MeasuredGap,
    TotalVariation,
    WholePath,
)
from ._descending import ReferenceTrial
from ._problem import TrainingProblem, gain_params
from ._setup import CALL_SEED, Trial, is_faultless
from ._simulate import (
    LOOP_COST,
    PIECE,
    STEP_OVERHEAD,
    Job,
    differentiable,
    identity,
    plan,
    simulate,
)

# A step of the search costs about this many plain runs with as many twins.
_GRADIENT_COST = 5
_MOST_STEPS = 150
# A search may always take this many multiplications.
_FREE_WORK = 2**35
# On an accelerator a step takes as long with many runs as with one, and as long as all the runs
# that report. So it takes a few steps, with up to so many runs in each.
_FEW_STEPS, _MANY_RUNS = 6, 32
_ON_THE_SAMPLE = (
    f"{INDEPENDENT}; a loss in the stated range; one-sided, and it reads the loss on the training "
    "sample only"
)

Terms = dict[str, Any]


class PairedForm(MeanForm[Bound, TrainingProblem]):
    """A function of the means, over independent runs, of the terms that `reads` names."""

    reads: ClassVar[tuple[str, ...]]
    assumptions: ClassVar[str]
    # A form that reads the loss bounds E gen from above only. The others bound |E gen|.
    reads_loss: ClassVar = True
    # What the runs must have beyond finite numbers: see `find_faults`.
    needs: ClassVar = frozenset({"density"})
    # Whether the value is linear in bounded terms, so that a confidence bound applies.
    linear: ClassVar = True
    needs_range: ClassVar = True
    # Whether it reads a term that a trial may leave out for its cost.
    all_terms: ClassVar = False

    def __check_init__(self) -> None:
        setup = self.problem._setup
        self.trial()
        if "density" in self.needs:
            self.problem._check_has_law()
        if self.reads_loss:
            self.problem._check_has_loss()
        if self.needs_range and not math.isfinite(self.width):
            raise ValueError("this bound needs a bounded loss: pass loss_range=(least, greatest)")
        if "floor" in self.needs and setup.loss_range and setup.loss_range[0] == -math.inf:
            raise ValueError("this bound needs a loss that is bounded below: see loss_range")
        if self.steering:
            self.steering.check_noise()
        elif isinstance(self.bound, WholePath | GradientVariance):
            raise ValueError("this bound follows a path, so the learner must be GradientDescent")

    @property
    def steering(self) -> Steering | None:
        """What gives the twins their gains, if the learner is gradient descent."""
        if not isinstance(learner := self.problem.learner, GradientDescent):
            return None
        if isinstance(self.bound, WholePath | GradientVariance):
            return Steering(learner, "whole path")
        return Steering(learner, "none" if isinstance(self.bound, Coupling) else "learnt")

    @property
    def width(self) -> float:
        return self.problem._loss_width

    def value(self, terms: Terms, params: Params) -> Any:
        """The value at the terms' means. That of a linear form also takes each run's own terms."""
        return terms[self.reads[0]]

    def ceiling(self, params: Params) -> float:
        """The most that a linear form's value can be on one run."""
        return self.width

    def job(self) -> Job:
        return self.problem._job

    def trial(self) -> type[Trial]:
        return self.problem._setup.paired_trial(self.all_terms)

    def gains(self, params: Params, steps: int | None = None) -> Any:
        return self.steering and self.steering.gains(gain_params(params), steps)

    def scope(self) -> Scope:
        problem = self.problem
        samples = INDEPENDENT if problem.replace else f"random splits of {problem._rows} rows"
        assumptions = self.assumptions.replace(INDEPENDENT, samples)
        if getattr(problem.learner, "whole_path", False) and not isinstance(self.bound, Coupling):
            assumptions += (
                "; it bounds the whole path, as no twin can be steered through this optimizer"
            )
        return Scope(self.bound.target, assumptions, self.reads_loss, self.reads_loss)

    def obstacle(self) -> str | None:
        if not self.linear:
            return "no range limits a divergence: HockeyStick() and TotalVariation() have one"
        return self.problem._range_obstacle

    def init(self) -> Params:
        return self.steering.first_params() if self.steering else {}

    def check(self, params: Params) -> None:
        if self.steering:
            return self.steering.check_params(gain_params(params))
        check_shapes(gain_params(params), {})

    def settle(self, params: Params, key: Array) -> Params:
        return gain_params(params)

    def __call__(self, params: Params) -> Array:
        setup, gains = self.problem._setup, self.gains(params)
        found = differentiable(self.job(), self.trial(), CALL_SEED, gains)
        valid = not self.steering or self.steering.check_gains(gains)
        valid &= is_faultless(setup.loss_range, found.checks, self.needs)
        means = {name: found.terms[name].mean(0) for name in self.reads}
        return or_inf(valid, round_up(self.value(means, params)))

    def explain(self, params: Params) -> None:
        with float64():
            self.run(params, CALL_SEED)

    def run(self, params: Params, seed: np.ndarray, few: bool = False, steps: Any = None) -> Terms:
        """The terms of all the runs or of a few, which stop after `steps`."""
        self.check(params)
        job, gains = self.job(), to_numpy(self.gains(params, steps))
        if self.steering:
            self.steering.check_gains(gains)
        runs = max(2, job.runs // 16) if few else job.runs
        if isinstance(self.bound, WholePath) and not self.linear:
            runs = min(runs, self.problem._few_runs or runs)
        options = {"needs": self.needs, "label": f"{self.bound._name()}, {runs} runs"}
        return simulate(job, self.trial(), seed, runs=runs, gains=gains, steps=steps, **options)

    def report(self, params: Params, key: Array, pilot: bool = False, steps: Any = None) -> Report:
        terms = self.run(params, seed_for(key, "pilot" if pilot else "report"), pilot, steps)
        found = np.asarray(self.value(terms, params)) if self.linear else self._linearized(terms)
        flip = self.width / self.problem.swaps
        jump = min(flip, found.max()) or (flip if math.isfinite(flip) else 0)
        return Report(found, self.ceiling(params), jump, cap=self.width)

    def _linearized(self, terms: Terms) -> np.ndarray:
        """Terms whose mean is the value, and whose spread is that of its linear part."""
        means = {name: jnp.asarray(terms[name].mean()) for name in self.reads}
        value, slopes = to_numpy(jax.value_and_grad(self.value)(means, {}))
        found = np.full(len(terms[self.reads[0]]), value)
        for name in self.reads:
            if np.isfinite(value) and slopes[name] != 0:
                found += slopes[name] * (terms[name] - terms[name].mean())
        return found

    def objective(self, params: Params, key: Array) -> Array:
        if not gain_params(params):
            return self(params)
        # The mean root of the path's divergence is smooth, and for small divergences it is close
        # to sqrt(pi) times the total variation. The same gains then serve every form.
        seed = jnp.resize(jax.random.key_data(key), (2,))
        found = differentiable(self._searched(), self.trial(), seed, self.gains(params))
        return found.terms["root"].mean() / math.sqrt(math.pi)

    def score(self, params: Params, key: Array) -> float:
        if not gain_params(params):
            return 0.0
        return float(self.run(params, seed_for(key, "judge"), few=True)["root"].mean())

    def _searched(self) -> Job:
        """The runs of one step of the search. It has more twins where they cost little."""
        job = self.job()
        swaps = int(np.clip(STEP_OVERHEAD // job.setup.sizes.work, 8, 64))
        job = job._replace(runs=1, swaps=swaps, mesh=None)
        if current_device().platform == "cpu":
            return job
        # A gradient holds many states of each run.
        kept = 2 * math.isqrt(job.setup.steps) + 1
        fitting = plan(job._replace(runs=_MANY_RUNS * kept), self.trial()).runs
        return job._replace(runs=max(1, fitting // kept))

    def settings(self) -> Settings:
        job, defaults = self.job(), super().settings()
        if not (self.steering and self.steering.kind == "learnt"):
            return defaults._replace(steps=0)
        step = _GRADIENT_COST * _work(self._searched())
        step *= LOOP_COST if is_stepwise(job.setup.convolves) else 1
        # The search takes at most about a quarter as long as the runs that report.
        steps = min(_MOST_STEPS, max(_FREE_WORK, _work(job) // 4) // step)
        if current_device().platform != "cpu":
            steps = _FEW_STEPS
        piece = int(np.clip(PIECE // step, 1, 20))
        return defaults._replace(steps=steps, block_length=piece, learning_rate=0.15)

    def searched(self, options: Hashable, search: Callable[[], Any]) -> Any:
        job = self._searched()
        key = identity(job), job.runs, job.swaps, options
        return remembered(key, search, keep=lambda found: found.status != "interrupted")


def _work(job: Job) -> int:
    return job.runs * job.setup.steps * ((job.swaps + 1) * job.setup.sizes.work + STEP_OVERHEAD)


@form_of(Chain, TrainingProblem)
class WeightedForm(PairedForm):
    reads: ClassVar = ("weighted",)
    needs: ClassVar = frozenset({"density", "floor"})
    needs_range: ClassVar = False
    assumptions: ClassVar = (
        f"{INDEPENDENT}; a loss that is bounded below; one-sided, and it reads the loss"
    )


@form_of(Coupling, TrainingProblem)
class CoupledForm(PairedForm):
    reads: ClassVar = ("coupled",)
    needs: ClassVar = frozenset()
    needs_range: ClassVar = False
    all_terms: ClassVar = True
    assumptions: ClassVar = f"{INDEPENDENT}; one-sided, and it reads the loss"


@form_of(MeasuredGap, TrainingProblem)
class MeasuredForm(CoupledForm):
    reads: ClassVar = ("test", "training")

    def __check_init__(self) -> None:
        self.problem._check_has_risks()

    @property
    def steering(self) -> None:
        return None

    def trial(self) -> type[Trial]:
        return self.problem._setup.single_trial

    def value(self, terms: Terms, params: Params) -> Any:
        return terms["test"] - terms["training"]

    def report(self, params: Params, key: Array, pilot: bool = False, steps: Any = None) -> Report:
        found = self.value(self.run(params, seed_for(key, "report")), params)
        jump = self.width / min(self.problem.n, 64) if math.isfinite(self.width) else 0.0
        return Report(found, self.width, jump, cap=self.width)


@form_of(HockeyStick, TrainingProblem)
class HockeyStickForm(PairedForm):
    reads: ClassVar = ("stick", "training")
    all_terms: ClassVar = True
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
    return (PinskerForm if bound.smooth else VariationForm)(bound, problem)


@form_of(MutualInformation, TrainingProblem)
class InformationForm(PairedForm):
    reads: ClassVar = ("divergence", "training")
    linear: ClassVar = False
    assumptions: ClassVar = _ON_THE_SAMPLE

    def value(self, terms: Terms, params: Params) -> Any:
        problem, divergence = self.problem, terms["divergence"]
        # A training risk of 0 would allow no gap at all, and the runs cannot show that it is 0.
        # So it is kept at least one error in all their examples away from each end.
        margin = max(1 / (problem.runs * problem.n + 2), float(jnp.finfo(divergence.dtype).eps))
        training = terms["training"] / (self.width or 1)
        gap = compiled(largest_gap)(jnp.clip(training, margin, 1 - margin), divergence)
        return self.width * jnp.where(jnp.isinf(divergence), 1 - training, gap)


def largest_gap(training: Array, divergence: Array) -> Array:
    """The largest p - q with kl(p, q) <= divergence, for q = `training` strictly inside (0, 1).

    The unknown is the first argument of kl, where `kl_inverse` solves for the second.
    Gradients are implicit.
    """
    q, budget = jax.lax.stop_gradient((training, divergence))
    # Pinsker's inequality gives the upper end.
    high = jnp.minimum(1 - q, jnp.sqrt(budget / 2))
    gap = bisect(lambda x: _kl(x, q) > budget, unsafe=jnp.zeros_like(high), safe=high, steps=80)
    inside = (gap > 0) & (gap < 1 - q)
    point = jnp.where(inside, gap, (1 - q) / 2)
    # This is 0 in value, and carries the derivatives in q and in the divergence.
    residual = jnp.where(inside, divergence, 0) - _kl(point, training)
    slope = jnp.log1p(point / q) - jnp.log1p(-point / (1 - q))
    moved = gap + (residual - jax.lax.stop_gradient(residual)) / slope
    return round_up(jnp.where(inside, moved, jnp.where(gap > 0, 1 - training, gap)))


def _kl(gap: Array, q: Array) -> Array:
    rest = 1 - q - gap
    return (q + gap) * jnp.log1p(gap / q) + jnp.where(rest > 0, rest * jnp.log1p(-gap / (1 - q)), 0)


@form_of(GradientVariance, TrainingProblem)
class GradientVarianceForm(VariationForm):
    reads: ClassVar = ("information",)
    linear: ClassVar = False

    def job(self) -> Job:
        return self.problem._job._replace(runs=self.problem._few_runs or self.problem.runs)

    def trial(self) -> type[Trial]:
        return ReferenceTrial

    def value(self, terms: Terms, params: Params) -> Any:
        return self.width * safe_sqrt(terms["information"] / (2 * self.problem.n))


@form_of(WholePath, TrainingProblem)
def _whole_path_form(bound: WholePath, problem: TrainingProblem) -> PairedForm:
    return type(bind(bound.bound, problem))(bound, problem)  # pyright: ignore[reportReturnType]
