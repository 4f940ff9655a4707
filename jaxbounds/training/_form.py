"""What the forms on a training problem share: their runs, and the search for gains."""

import math
from collections.abc import Callable, Hashable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import current_device, float64, or_inf, round_up, seed_for, to_numpy
from ..bounds import Bound, Params, Scope, Settings
from ..descent import find_faults
from ..montecarlo import MeanForm, Report, remembered
from ._bounds import INDEPENDENT, GradientVariance, WholePath
from ._differentiable import differentiable
from ._problem import TrainingProblem, gain_params
from ._runs import PIECE, STEP_OVERHEAD, Job, identity, plan, simulate
from ._trial import Trial

# The runs of a plain call. A search may see them, so they never report.
_CALL_SEED = np.array([0x7A11, 0], np.uint32)
# A step of the search costs about this many plain runs with as many twins.
_GRADIENT_COST = 5
# And this many times more if the runs that report are spared a slow compiled loop.
_LOOP_COST = 8
_MOST_STEPS = 150
# A search may always take this many multiplications.
_FREE_WORK = 2**35
# On an accelerator a step takes as long with many runs as with one, and as long as all the runs
# that report. So it takes a few steps, with up to so many runs in each.
_FEW_STEPS, _MANY_RUNS = 6, 32

Terms = dict[str, Any]


class PairedForm(MeanForm[Bound, TrainingProblem]):
    """A function of the means, over independent runs, of the terms that `reads` names."""

    reads: ClassVar[tuple[str, ...]]
    assumptions: ClassVar[str]
    one_sided: ClassVar[bool]
    reads_loss: ClassVar[bool]
    # What the runs must have beyond finite numbers: see `find_faults`.
    needs: ClassVar = frozenset({"density"})
    # Whether the value is linear in bounded terms, so that a confidence bound applies.
    linear: ClassVar = True
    needs_range: ClassVar = True
    # Whether it reads a term that a trial may leave out for its cost.
    thorough: ClassVar = False

    def __check_init__(self) -> None:
        setup = self.problem._setup
        if self.reads_loss and not setup.has_loss:
            raise ValueError("this bound reads the loss, and the problem has none: pass loss=")
        if self.needs_range and not math.isfinite(setup.width):
            raise ValueError("this bound needs a bounded loss: pass loss_range=(least, greatest)")
        if "floor" in self.needs and setup.loss_range and setup.loss_range[0] == -math.inf:
            raise ValueError("this bound needs a loss that is bounded below: see loss_range")
        setup.check_steering(self.steering)

    @property
    def steering(self) -> str:
        asked = isinstance(self.bound, WholePath | GradientVariance)
        return "whole path" if asked or self.problem._setup.whole_path else "learnt"

    @property
    def width(self) -> float:
        return self.problem._setup.width

    def value(self, terms: Terms, params: Params) -> Any:
        """The value at the terms' means. That of a linear form also takes each run's own terms."""
        return terms[self.reads[0]]

    def ceiling(self, params: Params) -> float:
        """The most that a linear form's value can be on one run."""
        return self.width

    def job(self) -> Job:
        return self.problem._job

    def trial(self) -> type[Trial]:
        return self.problem._setup.paired(self.thorough)

    def gains(self, params: Params, steps: int | None = None) -> Any:
        return self.problem._setup.gains(self.steering, gain_params(params), steps)

    def scope(self) -> Scope:
        problem = self.problem
        samples = INDEPENDENT if problem.replace else f"random splits of {problem._rows} rows"
        assumptions = self.assumptions.replace(INDEPENDENT, samples)
        if problem._setup.whole_path and self.steering != "none":
            assumptions += (
                "; it bounds the whole path, as no twin can be steered through this optimizer"
            )
        return Scope(self.bound.target, assumptions, self.one_sided, self.reads_loss)

    def obstacle(self) -> str | None:
        if not self.linear:
            return "no range limits a divergence: HockeyStick() and TotalVariation() have one"
        if not math.isfinite(self.width):
            return "the loss has no range: pass loss_range=(least, greatest)"
        return None

    def init(self) -> Params:
        return self.problem._setup.first_params(self.steering)

    def check(self, params: Params) -> None:
        self.problem._setup.check_params(self.steering, gain_params(params))

    def settle(self, params: Params, key: Array) -> Params:
        return gain_params(params)

    def __call__(self, params: Params) -> Array:
        setup, gains = self.problem._setup, self.gains(params)
        found = differentiable(self.job(), self.trial(), _CALL_SEED, gains)
        valid = setup.check_gains(gains)
        for wrong in find_faults(setup.loss_range, found.checks, self.needs).values():
            valid &= ~wrong.any()
        means = {name: found.terms[name].mean(0) for name in self.reads}
        return or_inf(valid, round_up(self.value(means, params)))

    def explain(self, params: Params) -> None:
        with float64():
            self.run(params, _CALL_SEED)

    def run(self, params: Params, seed: np.ndarray, few: bool = False, steps: Any = None) -> Terms:
        """The terms of all the runs or of a few, which stop after `steps`."""
        self.check(params)
        job, gains = self.job(), to_numpy(self.gains(params, steps))
        job.setup.check_gains(gains)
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

    def judge(self, params: Params, key: Array) -> float:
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
        job, usual = self.job(), super().settings()
        if self.steering != "learnt" or not job.setup.steps:
            return usual._replace(steps=0)
        step = _GRADIENT_COST * _work(self._searched())
        step *= _LOOP_COST if job.setup.stepwise(job.law) else 1
        # The search takes at most about a quarter as long as the runs that report.
        steps = min(_MOST_STEPS, max(_FREE_WORK, _work(job) // 4) // step)
        if current_device().platform != "cpu":
            steps = _FEW_STEPS
        piece = int(np.clip(PIECE // step, 1, 20))
        return usual._replace(steps=steps, piece=piece, learning_rate=0.15)

    def searched(self, options: Hashable, search: Callable[[], Any]) -> Any:
        job = self._searched()
        key = identity(job), job.runs, job.swaps, options
        return remembered(key, search, keep=lambda found: found.status != "interrupted")


def _work(job: Job) -> int:
    return job.runs * job.setup.steps * ((job.swaps + 1) * job.setup.sizes.work + STEP_OVERHEAD)
