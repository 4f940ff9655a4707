"""The Gaussian process that has a given canonical metric, and its simulation."""

import dataclasses
import math

import numpy as np
from jaxtyping import Array

from .._core import Values, check_interrupt, generator_for, progress_bar, statement
from ..measures import or_one

DRAWS = 20_000
# Values of the process that are held at once.
_BLOCK = 2**21
# Eigenvalues below this fraction of the largest are not simulated.
_NEGLIGIBLE = 1e-13


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Estimate:
    """What :func:`monte_carlo` returns. Without a `delta` it falls short about half the time.

    Attributes:
        value: the estimate, or with a `delta` the confidence bound.
        mean: the estimate, which is an average over the simulated paths.
        standard_error: the standard error of that average.
        kind: ``"estimate"`` or ``"confidence bound"``.
        delta: the probability with which a confidence bound may fail, and otherwise None.
        draws: the number of simulated paths.
        law: how often each point was the highest, as a fraction; shape [N].

    >>> jb.suprema.monte_carlo([[0]])
    <Estimate: E sup is about 0 +/- 0 (20000 draws)>
    """

    value: float
    standard_error: float
    draws: int
    law: np.ndarray
    kind: str = "estimate"
    delta: float | None = None
    mean: float = math.nan

    def __repr__(self) -> str:
        return f"<Estimate: {statement(self, 'E sup', 5)} ({self.draws} draws)>"


def centred_gram(squares: Values) -> Values:
    """The covariance of a process less its average, from the variances of its increments."""
    means = squares.mean(0)
    return (means + means[:, None] - means.mean() - squares) / 2


def gram_of(metric: Values) -> Values:
    """`centred_gram` in units of the diameter."""
    return centred_gram((metric / or_one(metric.max())) ** 2)


def simulate(
    metric: np.ndarray,
    draws: int,
    key: Array,
    progress: bool | None = False,
    delta: float | None = None,
) -> Estimate:
    spectrum, axes = np.linalg.eigh(gram_of(metric))
    kept = spectrum > _NEGLIGIBLE * spectrum[-1]
    factor = (axes[:, kept] * np.sqrt(spectrum[kept])).T
    generator = generator_for(key, "supremum")
    halves, counts, block = np.empty(draws), np.zeros(len(metric)), _BLOCK // len(metric)
    with progress_bar(draws, "monte_carlo", progress) as bar:
        for start in range(0, draws, block):
            check_interrupt()
            paths = generator.standard_normal((min(block, draws - start), len(factor))) @ factor
            halves[start : start + block] = np.ptp(paths, axis=1) / 2
            counts += np.bincount(paths.argmax(1), minlength=len(metric))
            bar.update(len(paths))
    margin = 0 if delta is None else _margin(spectrum, draws, delta)
    return Estimate(
        value=float(metric.max() * (halves.mean() + margin)),
        mean=float(metric.max() * halves.mean()),
        standard_error=float(metric.max() * halves.std(ddof=1) / np.sqrt(draws)),
        kind="estimate" if delta is None else "confidence bound",
        delta=delta,
        draws=draws,
        law=counts / draws,
    )


def _margin(spectrum: np.ndarray, draws: int, delta: float) -> float:
    """How far the average can be below E sup, in units of the diameter."""
    size = len(spectrum)
    # The simulated increments' variances are too small by at most this, from the dropped
    # eigenvalues and from rounding. By the Sudakov-Fernique inequality, independent noise of half
    # this variance at each point would make up for it.
    missing = 2 * (_NEGLIGIBLE + 8 * size * np.finfo(float).eps) * spectrum[-1]
    # Dropping a negative eigenvalue lengthens them.
    diameter = math.sqrt(1 + missing + 2 * max(-spectrum[0], 0))
    deviation = diameter * math.sqrt(-math.log(delta) / (2 * draws))
    return deviation + math.sqrt(missing * math.log(size))
