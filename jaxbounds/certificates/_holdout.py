"""Bounds on the risk of any fixed predictor, from its losses on rows that it never saw."""

import dataclasses
import math
from typing import Any, ClassVar

import numpy as np

from .._core import (
    check_finite,
    read64,
    read_delta,
    read_range,
    read_rows,
    storable,
)
from ..montecarlo import upper_mean, upper_mean_anytime
from ._independence import Copies, copies_assumptions, independent_rows
from ._inequalities import MARGIN, check_range, in_units
from ._record import SAMPLE, Lines, RiskRecord, Summary

BINOMIAL, GAFFKE, ANYTIME = "binomial tail", "Gaffke's bound", "betting, at all n at once"


@storable("pacbayes.HoldOut")
@dataclasses.dataclass(frozen=True, repr=False, kw_only=True)
class HoldOut(RiskRecord):
    """With probability at least 1 - delta, a fixed predictor's risk is at most ``value``.

    `holdout` returns one. A certificate with a learnt prior holds one too, for that prior's mean
    network. That is a separate guarantee, and whoever picks the better of the two spends both
    deltas.

    Attributes:
        value: The bound, in the units of the loss.
        kind: Always "confidence bound".
        empirical_risk: The predictor's mean loss on rows that it never saw.
        n: Their number.
        delta: The probability that this bound fails.
        method: The inequality that was used.
        loss_range: The least and the greatest loss.
        copies: What rows with one label were said to be.
        assumptions: What the library could not check.

    Example:
        >>> bound = jb.pacbayes.holdout(np.arange(1000) < 50)
        >>> bound.kind, bound.method, bound.n, bound.verify() == bound.value
        ('confidence bound', 'binomial tail', 1000, True)
    """

    method: str
    # The distinct losses on a scale of 0 to 1, and how often each was seen.
    _seen: Any = dataclasses.field(compare=False)
    copies: Copies = None
    _title: ClassVar[str] = "Hold-out bound"

    @property
    def predictor(self) -> str:
        """Which predictor it is for."""
        return "the fixed predictor that gave these losses"

    @property
    def assumptions(self) -> tuple[str, ...]:
        ceiling = f"the loss is at most {self.loss_range[1]:.15g} on every example"
        return (
            SAMPLE,
            "the predictor was chosen without these rows",
            ceiling,
            *copies_assumptions(self.copies),
        )

    def verify(self, losses: Any = None) -> float:
        """The value, computed again from the tally of the losses that the record keeps.

        Given the ``losses``, in any order, it also checks that they give the record's figures.

        Raises:
            ValueError: If the record claims more than its witness shows.
        """
        value = super().verify()
        if losses is not None:
            (low, high), anytime = self.loss_range, self.method == ANYTIME
            again = holdout(
                losses, delta=self.delta, low=low, high=high, anytime=anytime, copies=self.copies
            )
            self._confirm("n", again.n)
            self._confirm_risk(again.empirical_risk)
            self._confirm_value(again.value, low)
        return value

    def _verified_value(self) -> float:
        span, (shares, counts) = self.loss_range, self._seen
        self._confirm("n", round(counts.sum()), abs(self.n - counts.sum()) < 1e-3)
        self._confirm_risk(in_units(float(shares @ counts) / self.n, span))
        self._confirm("method", GAFFKE, self.method != BINOMIAL or _two_valued(shares))
        found = in_units(_bound(self.method, shares, counts, self.delta), span)
        self._confirm_value(found, span[0])
        return max(found, self.value)

    def _confirm_risk(self, found: float) -> None:
        low, high = self.loss_range
        allowed = 1e-9 * (high - low) + 8 * math.ulp(low)
        self._confirm("empirical_risk", found, abs(found - self.empirical_risk) <= allowed)

    def _summary(self) -> Summary:
        return Summary("hold-out", "fixed", f"{self.n} held out")

    def _lines(self) -> Lines:
        method = [("method", self.method)] if self.method else []
        return [("n", str(self.n)), self._risk_line(), *method]


def holdout(
    losses: Any,
    *,
    delta: float = 0.05,
    low: float = 0.0,
    high: float | None = None,
    anytime: bool = False,
    zero_one: bool | None = None,
    copies: Copies = None,
) -> HoldOut:
    """Bound the risk of any predictor, from its losses on i.i.d. rows that it has never seen.

    For a 0-1 loss with k errors the bound is the largest p with P(Binomial(n, p) <= k) >= delta,
    which cannot be improved. For any other loss it is Gaffke's bound, the 1 - delta quantile of::

        weight_0 high + weight_1 loss_1 + ... + weight_n loss_n

    for random weights that are uniform on the simplex. That is the same number on a 0-1 loss,
    shrinks with the variance of the losses, and does not depend on their order. It is computed,
    not sampled. To choose among k predictors on the same rows, pass ``delta / k``.

    Args:
        losses: One for each row, such as ``model.predict(x) != y``: an array, a list, a pandas
            Series or a PyTorch tensor.
        delta: The probability that the bound fails.
        low: The least value that the loss can take, on any example.
        high: The greatest. No sample shows how large a rare loss can be, so it must be stated
            unless the losses are booleans, or 0 and 1 with both seen. Clip a loss that has none.
        anytime: Whether the bounds for all n hold at once, so that you may watch a stream of
            losses and stop when you like. That is a betting bound, and wider.
        zero_one: True checks that every loss is ``low`` or ``high``. The bound holds either way.
        copies: Needed if over 1% of a Series' index repeats: "independent" if the rows are
            different draws, or "merge" to keep the first of each.

    Example:
        >>> errors = np.arange(1000) < 50
        >>> print(f"{jb.pacbayes.holdout(errors, delta=0.05).value:.4f}")
        0.0629
    """
    delta, rows = read_delta(delta), read_rows(losses=losses)
    values = read64(rows.losses, "losses")
    if values.size != len(values):
        raise ValueError(f"losses must hold one number for each row, but has shape {values.shape}")
    check_finite(values, "losses")
    low, high = stated_range(values, low, high, bool(zero_one) or are_booleans(rows.losses))
    if copies is not None or rows.index is not None:
        values = values[independent_rows(rows, copies)]
    excess = np.clip(values.ravel() - low, 0, high - low)
    found = from_excess(excess, (low, high), delta, anytime, zero_one)
    return dataclasses.replace(found, copies=copies)


def are_booleans(losses: Any) -> bool:
    array = np.asarray(losses)
    kinds = {*map(type, array.flat)} if array.dtype == object else {array.dtype.type}
    return kinds <= {bool, np.bool_}


def stated_range(losses: np.ndarray, low: Any, high: Any, zero_one: bool) -> tuple[float, float]:
    """The range of a loss, which only the 0-1 loss may leave unsaid. `zero_one` if it is known."""
    if high is None and not _two_valued(losses):
        raise ValueError(
            "losses other than 0 and 1 need a stated range: pass high=, the greatest value that "
            "the loss can take on any example (high=1 for a loss in [0, 1]). A loss with no "
            "greatest value, such as the log loss, must be clipped first"
        )
    if high is None and not zero_one and losses.min() == losses.max():
        raise ValueError(
            f"every loss is {losses.min():g}, which does not show how large the loss can be: pass "
            "high=, the greatest value that it can take on any example (high=1 for the 0-1 loss), "
            "or pass the errors as booleans"
        )
    loss_range = read_range(
        (low, 1.0 if high is None else high), "the range of the loss", strict=True
    )
    check_range(loss_range, losses.min(), losses.max())
    return loss_range


def from_excess(
    excess: np.ndarray,
    loss_range: tuple[float, float],
    delta: float,
    anytime: bool = False,
    zero_one: bool | None = None,
) -> HoldOut:
    """The bound, from each row's loss above the least possible."""
    low, high = loss_range
    shares, counts = np.unique(excess / (high - low), return_counts=True)
    if zero_one and not _two_valued(shares):
        raise ValueError(f"zero_one is True, but some losses lie between {low:g} and {high:g}")
    method = ANYTIME if anytime else BINOMIAL if _two_valued(shares) else GAFFKE
    value = in_units(_bound(method, shares, counts, delta), loss_range)
    risk = low + math.fsum(excess) / len(excess)
    return HoldOut(
        value=value,
        delta=delta,
        n=len(excess),
        empirical_risk=risk,
        loss_range=loss_range,
        method=method,
        _seen=(shares, counts),
    )


def _two_valued(shares: np.ndarray) -> bool:
    return bool(np.isin(shares, (0, 1)).all())


def _bound(method: str, shares: np.ndarray, counts: Any, delta: float) -> float:
    bound = upper_mean_anytime if method == ANYTIME else upper_mean
    # The factor covers the rounding of the shares.
    return bound(shares, 1.0, delta, counts) * MARGIN
