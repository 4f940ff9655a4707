"""What a privacy accountant says of DP-SGD, for every row of every data set."""

import functools
import importlib.util
import math
from typing import NamedTuple

import numpy as np

from ..descent import OVERFLOW, GradientDescent

# Under this multiplier the accountant's grid would be huge, and one step gives a row away.
_LEAST_MULTIPLIER = 0.1
# Over so many steps its composition takes minutes. A greater multiplier is rounded down to this.
_MOST_STEPS, _MOST_MULTIPLIER = 10**6, 1e6
# The points of one step's grid, and of the composition's. A coarser grid errs on the safe side.
_STEP_POINTS, _POINTS = 10**5, 2 * 10**6
# A schedule's multipliers are rounded down to so many levels.
_LEVELS = 16


class Accountant(NamedTuple):
    """The bounds of `dp_accounting`'s pessimistic privacy loss distribution. They always hold."""

    advantage: float
    true_positive_rate: float


def why_no_accountant(learner: GradientDescent) -> str | None:
    """None if the accountant applies and is installed."""
    if learner.noise_multiplier is None or learner.sampling != "poisson":
        return 'an accountant needs clip=, noise_multiplier= and sampling="poisson"'
    if np.min(learner.noise_multiplier) < _LEAST_MULTIPLIER:
        return f"no accountant is run for a noise_multiplier under {_LEAST_MULTIPLIER}"
    if learner.steps > _MOST_STEPS:
        return f"no accountant is run for more than {_MOST_STEPS:,} steps"
    if importlib.util.find_spec("dp_accounting") is None:
        return "for the accountant's figure, install jaxbounds[privacy]"
    return None


def account(learner: GradientDescent, n: int, false_positive_rate: float) -> Accountant:
    from dp_accounting.pld import privacy_loss_distribution

    assert learner.noise_multiplier is not None
    each = np.broadcast_to(learner.noise_multiplier, learner.steps)
    multipliers, counts = _levels(np.minimum(each, _MOST_MULTIPLIER))
    # A clipped gradient may pass its norm by rounding.
    multipliers, rate = multipliers * (1 - 1e-5), (learner.batch_size or n) / n
    # About the deviation of one step's privacy loss, which the grid should resolve, and its range.
    deviations = np.minimum(rate * np.sqrt(np.expm1(multipliers**-2)), 1 / multipliers)
    variance, reach = counts @ deviations**2, 10 / multipliers + multipliers**-2 / 2
    spans = np.logaddexp(0, math.log(rate) + reach) + np.minimum(reach, rate / (1.001 - rate))
    interval = max(
        math.sqrt(variance / learner.steps) / 50,
        spans.sum() / _STEP_POINTS,
        variance / spans.max() / _POINTS,
    )
    parts = (
        privacy_loss_distribution.from_gaussian_mechanism(
            multiplier,
            sampling_prob=rate,
            pessimistic_estimate=True,
            value_discretization_interval=interval,
        ).self_compose(count)
        for multiplier, count in zip(multipliers.tolist(), counts.tolist(), strict=True)
    )
    losses = functools.reduce(lambda first, second: first.compose(second), parts)
    epsilons = np.linspace(0, -math.log(false_positive_rate), 200)
    # The accountant's batches are never cut, and its transforms round.
    deltas = np.asarray(losses.get_delta_for_epsilon(epsilons.tolist())) + 2 * OVERFLOW + 1e-9
    rates = np.exp(epsilons) * (false_positive_rate + OVERFLOW) + deltas
    return Accountant(min(1.0, float(deltas[0])), min(1.0, float(rates.min())))


def _levels(multipliers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A few multipliers, and for each the number of steps that have it or a greater one."""
    levels = np.unique(multipliers)
    if len(levels) > _LEVELS:
        # The steps with the least noise leak most, so the levels lie closest there.
        ordered = np.sort(multipliers)
        weights = np.cumsum(ordered**-2)
        levels = np.unique(
            ordered[np.searchsorted(weights, np.arange(_LEVELS) * weights[-1] / _LEVELS)]
        )
    return levels, np.bincount(np.searchsorted(levels, multipliers, "right") - 1)
