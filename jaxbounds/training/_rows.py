"""The rows of `compare` on a training problem, and their curves over the steps."""

from typing import Any

import numpy as np

from .._core import Claim, cast, float64, one_trace, read_count
from ..bounds import (
    Bound,
    Chain,
    Coupling,
    MutualInformation,
    Row,
    SelfNormalizedChain,
    Wasserstein,
    bind,
)
from ..optimize import Result
from ._bounds import (
    GradientVariance,
    HockeyStick,
    MeasuredGap,
    TotalVariation,
    WeightInformation,
    WholePath,
)
from ._problem import TrainingProblem, gain_params

_READS = "Chain and Coupling read the loss on a fresh example, and bound E gen from above only."
_INFORMATION = "Hockey stick and information read only the training loss, and are one-sided too."
_BLIND = "Total variation and gradient variance bound |E gen| for every loss in the range."
_LOSSES = "Wasserstein reads the losses on all the rows, and not which of them a run trained on."
_WEIGHTS = "Self-normalized chain and weight information read the weights and the losses near them."
_MEASURED = "Measured gap is test loss less training loss. The other rows explain it."


def _row(label: str, bound: Bound, note: str, short: bool = True) -> Row:
    return Row(label, bound, only=(TrainingProblem,), short=short, note=note)


# Two rows run at a time, so neighbours are those that do not wait for each other's runs.
_TWINS = (
    _row("Chain", Chain(), _READS),
    _row("Coupling", Coupling(), _READS),
    _row("Total variation, whole path", WholePath(), _BLIND, short=False),
    _row("Gradient variance", GradientVariance(), _BLIND),
    _row("Information, whole path", WholePath(MutualInformation()), _INFORMATION),
    _row("Total variation", TotalVariation(), _BLIND),
    _row("Hockey stick", HockeyStick(), _INFORMATION),
    _row("Information", MutualInformation(), _INFORMATION),
)
ROWS = (
    *_TWINS,
    _row("Wasserstein", Wasserstein(), _LOSSES),
    _row("Measured gap", MeasuredGap(), _MEASURED),
    _row("Self-normalized chain", SelfNormalizedChain(), _WEIGHTS, short=False),
    _row("Weight information", WeightInformation(), _WEIGHTS, short=False),
)


_POINTS = 6


@one_trace()
def over_time(source: Any, steps: Any, key: Any) -> tuple[list[int], dict[str, list[Claim]]]:
    """The numbers of steps, and at each an estimate of every row that applies, and of the truth.

    `source` is a problem, or a result whose factors are reused as a function of the steps left.
    A shorter run is the start of the whole one, so all the points share their compiled code.
    """
    problem = source.problem if isinstance(source, Result) else source
    if not (isinstance(problem, TrainingProblem) and problem._setup.steps):
        raise ValueError("source must be a TrainingProblem of GradientDescent, or a result on one")
    problem._valid()
    if steps is None:
        steps = np.geomspace(
            max(1, problem._setup.steps / 100), problem._setup.steps, _POINTS
        ).round()
    stops = sorted({read_count(stop, "steps") for stop in np.ravel(steps)})
    if not stops or stops[-1] > problem._setup.steps:
        raise ValueError(
            f"steps must list numbers from 1 to {problem._setup.steps}, but is {stops}"
        )
    learnt = gain_params(getattr(source, "params", None))
    curves: dict[str, list[Claim]] = {}
    with float64():
        for row in _TWINS:
            try:
                form: Any = cast(bind(row.bound, problem), np.float64)
            except ValueError:
                continue
            params = cast(learnt, np.float64) if learnt and form.init() else form.init()
            reports = (form.report(params, key, steps=stop) for stop in stops)
            curves[row.label] = [form.figure(report, None) for report in reports]
    if problem._setup.has_loss:
        # The rows' own runs serve for it.
        curves = {"truth": [problem._gap(key, steps=stop) for stop in stops], **curves}
    if not curves:
        raise ValueError("no bound applies to the problem: compare(problem) gives the reasons")
    return stops, curves
