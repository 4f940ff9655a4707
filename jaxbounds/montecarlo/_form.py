"""Problems that can only be sampled, and forms whose value is a mean over independent runs."""

import abc
import dataclasses
import math
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import numpy as np
from jaxtyping import Array

from .._core import Figure, replace, storage
from ..bounds import EXPECTED_GAP, B_co, MonteCarloForm, NoConfidenceError, P_co, Params, Problem
from ._confidence import Estimate, betting_bound, estimate_of, standard_error, upper_mean

# The share by which a mean of float32 runs may differ on another machine.
_DRIFT = 2e-3
# A result without terms cannot show a flipped loss, so at most this share of it is put down to one.
_UNSEEN_FLIP = 0.05


class MonteCarloProblem(Problem):
    """Its bounds hold with probability 1 - `delta`, or are estimates if that is None."""

    delta: eqx.AbstractVar[float | None]

    _monte_carlo: ClassVar = True

    @abc.abstractmethod
    def estimate_gap(self, *, key: Array | int = 0) -> Estimate: ...

    @property
    def _meaning(self) -> str:
        return "under the law of the data"

    def _for_estimates(self) -> Self:
        return replace(self, delta=None)

    def _truth(self, target: str, key: Any) -> tuple[float, float | None]:
        if target != EXPECTED_GAP:
            return super()._truth(target, key)
        estimate = self.estimate_gap(key=key)
        return estimate.value, estimate.standard_error


class Report(NamedTuple):
    """The value is the expectation of the terms plus the remainder, and at most `cap`."""

    terms: np.ndarray
    # No term can be larger. It may be +inf.
    ceiling: float
    # The most by which a loss that flips on another machine moves one term.
    jump: float
    remainder: float = 0.0
    cap: float = math.inf
    # As in `Figure`.
    parts: dict | None = None


class MeanForm(MonteCarloForm[B_co, P_co]):
    """Its problem has a `delta`, which is None if estimates are asked for."""

    @abc.abstractmethod
    def report(self, params: Params, key: Array, pilot: bool = False) -> Report:
        """The runs that report, or with `pilot` a few that are independent of them."""

    @abc.abstractmethod
    def obstacle(self) -> str | None:
        """Why the form has no confidence bound, and what would give it one; None if it has one."""

    @property
    def delta(self) -> float | None:
        problem: Any = self.problem
        return problem.delta

    def check_report(self) -> None:
        if self.delta is not None and (obstacle := self.obstacle()):
            raise NoConfidenceError(
                f"{self.bound._name()} has no confidence bound here, since {obstacle}. For an "
                "estimate, which can fall under the gap, build the problem with delta=None"
            )

    def certify(self, params: Params, key: Array) -> Figure:
        return self.figure(self.report(params, key), None if self.obstacle() else self.delta)

    def figure(self, report: Report, delta: float | None) -> Figure:
        terms, ceiling, _, remainder, cap, parts = report
        witness = {"terms": terms, "parts": parts}
        if delta is None:
            mean = estimate_of(terms, "", ceiling)
            return Figure(mean.value + remainder, "estimate", mean.standard_error, **witness)
        # The ceiling is a valid term for any run, also for one that has no number.
        known = ceiling < math.inf
        upper = upper_mean(np.fmin(terms, ceiling), ceiling, delta) if known else math.inf
        upper = min(upper + remainder, cap)
        return Figure(upper, "confidence bound", delta=delta, **witness)

    def recheck(self, params: Params, key: Array, claimed: Figure) -> Figure:
        """The figure of the claim's own terms, once the runs have given nearly those again."""
        report, delta = self.report(params, key), None if self.obstacle() else self.delta
        if claimed.terms is None:
            raise ValueError(
                "terms is None, but a value from random draws needs them as its witness"
            )
        if isinstance(claimed.terms, str) and claimed.terms == storage.BETTING:
            return self._without_terms(params, key, claimed, report, delta)
        _check_repeated(claimed.terms, report)
        return self.figure(report._replace(terms=claimed.terms), delta)

    def _without_terms(
        self, params: Params, key: Array, claimed: Figure, report: Report, delta: float | None
    ) -> Figure:
        """As `recheck`, for a result that holds only its value, and was reported with a pilot."""
        terms, ceiling, jump, remainder, *_ = report
        if delta is None:
            found = Figure(terms.mean() + remainder, "estimate", standard_error(terms))
        else:
            upper = betting_bound(terms, self.report(params, key, True).terms, ceiling, delta)
            found = Figure(upper + remainder, "confidence bound", delta=delta)
        size, counts = abs(found.value), terms / (jump or 1)
        flips = 2 * jump / len(terms) if np.allclose(counts, counts.round(), 0, 1e-4) else 0
        slack = _DRIFT * size + min(flips, _UNSEEN_FLIP * size)
        for name in ("value", "standard_error"):
            stated, shown = getattr(claimed, name), getattr(found, name)
            if isinstance(stated, float) and shown is not None and abs(stated - shown) <= slack:
                found = dataclasses.replace(found, **{name: stated})
        return found


def _check_repeated(stated: Any, report: Report) -> None:
    """Raise unless the terms differ as those of two machines do, and not as other runs would."""
    terms, count = report.terms, len(report.terms)
    if not (isinstance(stated, np.ndarray) and stated.shape == terms.shape):
        raise ValueError(f"the result is from {np.size(stated)} runs, but its problem has {count}")
    if np.array_equal(stated, terms) or terms.max() == stated.max() == math.inf:
        return
    moved = terms - stated
    # A few losses in a thousand runs may lie within rounding of a threshold.
    slack = _DRIFT * np.abs(terms).mean() + (1.5 + count / 500) * report.jump / count
    # Other runs would move each term by more than its spread.
    alike = np.abs(moved).mean() <= slack + np.abs(terms - terms.mean()).mean() / 2
    # Rounding that training has magnified has no direction.
    scatter = min(3 * standard_error(moved), standard_error(terms) / 4)
    if not (alike and abs(moved.mean()) <= max(slack, scatter)):
        raise ValueError(
            f"the result's runs have terms of mean {stated.mean():.6g}, but its witness gives "
            f"other terms, of mean {terms.mean():.6g}: the data, the learner or a setting differs "
            "from that which was saved, or the training is so chaotic that only the machine that "
            "ran it can repeat it"
        )
