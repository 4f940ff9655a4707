"""The mean and spread of a stream of numbers, in constant memory."""

import dataclasses
import math
from collections.abc import Iterable

import numpy as np

from .._core import statement


@dataclasses.dataclass(frozen=True, repr=False)
class Estimate:
    """A Monte Carlo estimate of E gen."""

    value: float
    standard_error: float
    kind: str = "estimate"

    @property
    def delta(self) -> None:
        """An estimate holds with no stated probability."""

    def __repr__(self) -> str:
        return f"<Estimate: {statement(self, 'E gen')}>"


@dataclasses.dataclass(frozen=True)
class Moments:
    count: int
    mean: float
    # The sum of the squared distances from the mean.
    squares: float

    @property
    def standard_error(self) -> float:
        return math.sqrt(self.squares / max(self.count - 1, 1) / self.count)


def moments_of(batches: Iterable[np.ndarray]) -> Moments:
    """The moments of all the batches together. One value that is not finite makes them +inf."""
    count, mean, squares, finite = 0, 0.0, 0.0, True
    for batch in batches:
        values = np.asarray(batch, np.float64)
        count += len(values)
        finite &= bool(np.isfinite(values).all())
        if finite:
            step, share = float(values.mean()) - mean, len(values) / count
            squares += len(values) * (float(values.var()) + (1 - share) * step * step)
            mean += share * step
    return Moments(count, mean, squares) if finite else Moments(count, math.inf, math.inf)
