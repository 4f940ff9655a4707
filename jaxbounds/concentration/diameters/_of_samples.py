"""The subgaussian diameter from samples: an estimate, and a confidence bound."""

import dataclasses
import hashlib
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from ..._core import (
    Flag,
    Values,
    check_nonnegative,
    float64,
    generator_for,
    one_trace,
    read,
    read_delta,
    read_key,
    refuse_above,
    require,
    statement,
)
from ...measures import refuse_copies
from .._arguments import refuse_traces
from .._source import Space
from ..laws._atoms import Atoms, from_distances
from ..laws._finite import MAX_POINTS, FiniteSpace
from ..laws._metrics import Metric, distance_matrix, obeys_triangle, paired_distances, read_rows
from ._band import upper_band
from ._of_laws import orlicz_diameter

# Up to this many distinct rows every pair is measured. Past it, so many random pairings are.
_ALL_PAIRS, _PAIRINGS = 2048, 4
# The number of values of the law that stands in for the true one.
_ATOMS = 2048
# The triangle inequality is tested on all triples of at most this many rows.
_TRIANGLE_ROWS = 256


@dataclasses.dataclass(frozen=True, repr=False)
class SampleDiameter:
    """A diameter found from samples.

    Attributes:
        value: The diameter.
        kind: "estimate" or "confidence bound".
        p: Its order; 2 for the subgaussian diameter.
        n: The number of samples.
        delta: The probability that a confidence bound is too small. None for an estimate.
        space: For a confidence bound, a space that `radius`, `Stability` and the rest take in place
            of the unknown one. They add `delta` to their own probability of failure, and what they
            return on it, an expected gap too, holds with probability 1 - `delta` over the samples.
        standard_error: Always None. The error of an estimate lies in what the samples missed.

    >>> jb.concentration.plug_in_diameter([0, 1, 0, 1]).kind
    'estimate'
    """

    value: float
    kind: str
    p: float
    n: int
    delta: float | None = None
    space: Space | None = None
    standard_error: float | None = None

    def __repr__(self) -> str:
        name = "subgaussian diameter" if self.p == 2 else f"{self.p:g}-Orlicz diameter"
        kind = "estimate, not a bound" if self.kind == "estimate" else self.kind
        return f"{statement(self, name, 4)}, from {self.n} samples ({kind})"


def plug_in_diameter(
    samples: ArrayLike, *, metric: Metric | None = None, p: float = 2
) -> SampleDiameter:
    """The diameter of the samples' own law: an estimate, which is often too small.

    What the samples missed can make the truth any amount larger, so this bounds nothing but
    resampling from the same data.

    Args:
        samples: Shape [n] or [n, dimension], with at most 10,000 distinct rows. Dates and durations
            are read in seconds.
        metric: A JAX function of two rows. The default is the Euclidean distance.
        p: The order of the Orlicz diameter; 2 for the subgaussian one.

    Example:
        >>> jb.concentration.plug_in_diameter(np.arange(10))
        subgaussian diameter is about 4.062, from 10 samples (estimate, not a bound)
    """
    refuse_traces("plug_in_diameter", "FiniteSpace.from_points", samples, p)
    rows = read_rows(samples, "samples", metric)
    points, counts = _distinct(rows)
    refuse_above(len(points), MAX_POINTS, "the distinct rows of samples", "pass fewer")
    space = FiniteSpace(distance_matrix(points, metric), np.log(counts))
    with float64():
        return SampleDiameter(float(orlicz_diameter(space, p=p)), "estimate", float(p), len(rows))


@one_trace()
def diameter_confidence_bound(
    samples: ArrayLike,
    *,
    metric_diameter: float,
    delta: float,
    metric: Metric | None = None,
    p: float = 2,
    key: Any = None,
) -> SampleDiameter:
    """A diameter that is at least the true one with probability 1 - delta, from iid samples.

    It counts how many pairs of samples are more than x apart, and bounds the true probability of
    that for every x at once. Part of delta goes to a Clopper-Pearson band, which is narrow for rare
    distances, and the rest to the Dvoretzky-Kiefer-Wolfowitz inequality, which is narrower for
    common ones. The order of the rows has no effect. An unbounded space has no such bound.

    Args:
        samples: Shape [n] or [n, dimension], with n >= 2. Dates and durations are read in seconds.
        metric_diameter: A bound on every possible distance, known before the data.
        delta: The probability of failure.
        metric: A JAX function of two rows. The default is the Euclidean distance. `Stability`
            refuses the result's space if the triangle inequality fails among 256 of the rows.
        p: The order of the Orlicz diameter; 2 for the subgaussian one.
        key: A JAX random key or a seed. With more than 2048 distinct rows the pairs are drawn at
            random, from the key and a hash of the rows. The confidence covers that draw too, so do
            not keep the best of several keys.

    Example:
        >>> c = jb.concentration
        >>> found = c.diameter_confidence_bound(np.zeros(1000), metric_diameter=1, delta=0.05)
        >>> print(found.kind, f"{found.value:.3f}")
        confidence bound 0.317
    """
    arguments = samples, metric_diameter, delta, p, key
    refuse_traces("diameter_confidence_bound", "its result's space", *arguments)
    rows, delta = read_rows(samples, "samples", metric), read_delta(delta)
    most = float(read(metric_diameter, "metric_diameter", ndim=0))
    check_nonnegative(most, "metric_diameter")
    require(len(rows) > 1, "samples must have at least 2 rows")
    refuse_copies(rows, "samples")
    points, counts = _distinct(rows)
    # One shuffle for all tables would pair a sorted table the same way whatever was drawn.
    digest = hashlib.sha256(points.tobytes() + counts.tobytes()).hexdigest()
    generator = generator_for(read_key(key), f"pairs {digest}")
    distances, weights, longest = _measure_pairs(points, counts, metric, generator)
    check_nonnegative(distances, "metric's values")
    seen = max(distances.max(), 0 if metric else np.ptp(points, axis=0).max())
    message = f"metric_diameter is {most:g}, but two samples are {seen:g} apart"
    require(seen <= most * (1 + 1e-6), message)
    atoms, above = _summarize(distances, weights)
    masses = -np.diff(upper_band(above, len(rows) // 2, delta), prepend=1, append=0)
    with np.errstate(divide="ignore"):
        log_weights = np.log(masses)
    obeys = metric is None or _obeys_triangle(points, longest, metric, generator)
    space = _Dominating(np.append(atoms, max(most, seen)), log_weights, delta, obeys)
    with float64():
        value = float(orlicz_diameter(space, p=p))
    return SampleDiameter(value, "confidence bound", float(p), len(rows), delta, space)


def _distinct(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The distinct rows, in an order that is not the table's, and the count of each."""
    width = rows.shape[1]
    # As single items of raw bytes, rows sort several times faster.
    items = np.ascontiguousarray(rows).view(f"V{rows.itemsize * width}") if width > 1 else rows
    points, counts = np.unique(items, return_counts=True)
    return points.view(rows.dtype).reshape(-1, width), counts


def _measure_pairs(
    points: np.ndarray, counts: np.ndarray, metric: Metric | None, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Distances, how many pairs of samples have each, and the ends of the longest."""
    if len(points) <= _ALL_PAIRS:
        matrix = distance_matrix(points, metric)
        ends = np.array(np.unravel_index(matrix.argmax(), matrix.shape))
        weights = np.outer(counts, counts) - np.diag(counts)
        return np.maximum(matrix, matrix.T).ravel(), weights.ravel(), ends
    samples = np.repeat(np.arange(len(points)), counts)
    used = len(samples) // 2 * 2
    pairings = [generator.permutation(samples)[:used].reshape(2, -1) for _ in range(_PAIRINGS)]
    distances = np.concatenate(
        [paired_distances(points[a], points[b], metric) for a, b in pairings]
    )
    return distances, np.ones_like(distances), np.hstack(pairings)[:, distances.argmax()]


def _summarize(distances: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The largest distance in each cell of a grid, and the fraction of the pairs above it."""
    cells = np.ceil(distances / (distances.max() or 1) * (_ATOMS - 2)).astype(int)
    atoms = np.zeros(_ATOMS - 1)
    np.maximum.at(atoms, cells, distances)
    masses = np.bincount(cells, weights, minlength=_ATOMS)
    return np.maximum.accumulate(atoms), np.cumsum(masses[:0:-1])[::-1] / masses.sum()


def _obeys_triangle(
    points: np.ndarray, longest: np.ndarray, metric: Metric, generator: np.random.Generator
) -> bool:
    if len(points) > _TRIANGLE_ROWS:
        points = points[np.append(longest, generator.permutation(len(points)))[:_TRIANGLE_ROWS]]
    return obeys_triangle(distance_matrix(points, metric))


class _Dominating(Space):
    """A law of the distance that dominates an unknown space's, except with probability delta."""

    distances: Values
    log_weights: Values
    delta: float = eqx.field(static=True)
    obeys_triangle: bool = eqx.field(static=True)

    def _valid(self) -> Flag:
        return check_nonnegative(self.distances, "distances") & jnp.all(self.log_weights <= 0)

    def _is_metric(self) -> Flag:
        return self.obeys_triangle

    def _spent(self) -> float:
        return self.delta

    def _law(self) -> Atoms:
        return from_distances(self.distances, self.log_weights)
