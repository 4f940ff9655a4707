"""The Gaussian process that has a given canonical metric, and its simulation."""

import dataclasses

import jax
import numpy as np
from jaxtyping import Array

from .._core import Values, namespace, progress_bar

DRAWS = 20_000
# Values of the process that are held at once.
_BLOCK = 2**21


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Estimate:
    """What :func:`monte_carlo` returns. It is not a bound: it falls short about half the time.

    Attributes:
        value: the mean of the simulated suprema.
        standard_error: the standard error of that mean.
        kind: always ``"estimate"``.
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

    def __repr__(self) -> str:
        figure = f"{self.value:.5g} +/- {self.standard_error:.2g}"
        return f"<Estimate: E sup is about {figure} ({self.draws} draws)>"


def gram_of(metric: Values) -> Values:
    """The covariance, in units of the diameter, of the Gaussian process less its average."""
    squares = (metric / namespace(metric).where(metric.max() > 0, metric.max(), 1)) ** 2
    means = squares.mean(0)
    return (means + means[:, None] - means.mean() - squares) / 2


def simulate(metric: np.ndarray, draws: int, key: Array, progress: bool | None = False) -> Estimate:
    # Taking the average off the process keeps E sup, and removes that much noise.
    spectrum, axes = np.linalg.eigh(gram_of(metric))
    kept = spectrum > 1e-13 * spectrum[-1]
    factor = (axes[:, kept] * np.sqrt(spectrum[kept])).T
    generator = np.random.default_rng(np.asarray(jax.random.key_data(key)))
    maxima, counts, block = np.empty(draws), np.zeros(len(metric)), _BLOCK // len(metric)
    with progress_bar(draws, "monte_carlo", progress) as bar:
        for start in range(0, draws, block):
            paths = generator.standard_normal((min(block, draws - start), len(factor))) @ factor
            maxima[start : start + block] = paths.max(1)
            counts += np.bincount(paths.argmax(1), minlength=len(metric))
            bar.update(len(paths))
    return Estimate(
        value=float(metric.max() * maxima.mean()),
        standard_error=float(metric.max() * maxima.std(ddof=1) / np.sqrt(draws)),
        draws=draws,
        law=counts / draws,
    )
