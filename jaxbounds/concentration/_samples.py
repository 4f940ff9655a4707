"""The subgaussian diameter from samples: an estimate, and a confidence bound."""

import dataclasses
import math

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._core import Flag, Values, check_delta, check_nonnegative, float64, read, require
from ._atoms import Atoms, from_distances
from ._diameters import orlicz_diameter
from ._finite import MAX_POINTS, FiniteSpace, Metric, distance_function, euclidean, read_points
from ._results import refuse_traces, shown
from ._source import Space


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

    >>> jb.concentration.plug_in_diameter([0, 1, 0, 1]).kind
    'estimate'
    """

    value: float
    kind: str
    p: float
    n: int
    delta: float | None = None
    space: Space | None = None

    def __repr__(self) -> str:
        name = "subgaussian diameter" if self.p == 2 else f"{self.p:g}-Orlicz diameter"
        if self.delta is None:
            return f"{name} about {self.value:.4g} from {self.n} samples (estimate, not a bound)"
        return (
            f"{name} <= {shown(self.value)} with probability 1 - {self.delta:g}, "
            f"from {self.n} samples ({self.kind})"
        )


def plug_in_diameter(
    samples: ArrayLike, *, metric: Metric | None = None, p: float = 2
) -> SampleDiameter:
    """The diameter of the samples' own law: an estimate, which is often too small.

    What the samples missed can make the truth any amount larger, so this bounds nothing but
    resampling from the same data.

    Args:
        samples: Shape [n] or [n, dimension], with at most 10,000 distinct rows.
        metric: A JAX function of two rows. The default is the Euclidean distance.
        p: The order of the Orlicz diameter; 2 for the subgaussian one.

    Example:
        >>> jb.concentration.plug_in_diameter(np.arange(10))
        subgaussian diameter about 4.062 from 10 samples (estimate, not a bound)
    """
    refuse_traces("plug_in_diameter", "FiniteSpace.from_points", samples, p)
    rows = read_points(samples, "samples")
    points, counts = np.unique(rows, axis=0, return_counts=True)
    if len(points) > MAX_POINTS:
        raise ValueError(f"samples has {len(points)} distinct rows, over the limit of {MAX_POINTS}")
    with float64():
        space = FiniteSpace.from_points(points, np.log(counts), metric=metric)
        return SampleDiameter(float(orlicz_diameter(space, p=p)), "estimate", float(p), len(rows))


def diameter_confidence_bound(
    samples: ArrayLike,
    *,
    metric_diameter: float,
    delta: float,
    metric: Metric | None = None,
    p: float = 2,
    key: jax.Array | None = None,
) -> SampleDiameter:
    """A diameter that is at least the true one with probability 1 - delta, from iid samples.

    The samples form k disjoint pairs, and a mass of sqrt(log(1 / delta) / (2 k)) moves from their
    smallest distances to `metric_diameter`. By the one-sided Dvoretzky-Kiefer-Wolfowitz inequality
    the result dominates the true law of the distance. An unbounded space has no such bound.

    Args:
        samples: Shape [n] or [n, dimension], with n >= 2.
        metric_diameter: A bound on every possible distance, known before the data.
        delta: The probability of failure. More than 1/2 gains nothing.
        metric: A JAX function of two rows. The default is the Euclidean distance.
        p: The order of the Orlicz diameter; 2 for the subgaussian one.
        key: Chooses the pairs; the default is one fixed shuffle. Do not keep the best of several.

    Example:
        >>> c = jb.concentration
        >>> found = c.diameter_confidence_bound(np.zeros(1000), metric_diameter=1, delta=0.05)
        >>> print(found.kind, f"{found.value:.3f}")
        confidence bound 0.374
    """
    arguments = samples, metric_diameter, delta, p, key
    refuse_traces("diameter_confidence_bound", "its result's space", *arguments)
    rows, delta = read_points(samples, "samples"), float(read(delta, "delta", ndim=0))
    most = float(read(metric_diameter, "metric_diameter", ndim=0))
    check_delta(delta)
    check_nonnegative(most, "metric_diameter")
    pairs = len(rows) // 2
    require(pairs > 0, "samples must have at least 2 rows")
    # Neighbours in a sorted table would be far closer than independent draws.
    seed = 0 if key is None else np.asarray(jax.random.key_data(key))
    order = np.random.default_rng(seed).permutation(len(rows))
    with float64():
        between = jax.jit(jax.vmap(distance_function(metric)) if metric else _euclidean_rows)
        distances = np.sort(np.asarray(between(*rows[order[: 2 * pairs].reshape(2, -1)]), float))
        check_nonnegative(distances, "metric's values")
        seen = max(distances[-1], 0 if metric else np.ptp(rows, axis=0).max())
        message = f"metric_diameter is {most:g}, but two samples are {seen:g} apart"
        require(seen <= most * (1 + 1e-6), message)
        moved = min(math.sqrt(-math.log(min(delta, 0.5)) / (2 * pairs)), 1)
        kept = np.clip(np.arange(1, pairs + 1) / pairs - moved, 0, 1 / pairs)
        with np.errstate(divide="ignore"):
            log_weights = np.log(np.append(kept, moved))
        space = _Dominating(np.append(distances, max(most, seen)), log_weights, delta)
        value = float(orlicz_diameter(space, p=p))
    return SampleDiameter(value, "confidence bound", float(p), len(rows), delta, space)


_euclidean_rows = jax.vmap(euclidean)


class _Dominating(Space):
    """A law of the distance that dominates an unknown space's, except with probability delta."""

    distances: Values
    log_weights: Values
    delta: float = eqx.field(static=True)

    def _valid(self) -> Flag:
        return check_nonnegative(self.distances, "distances") & jnp.all(self.log_weights <= 0)

    def _spent(self) -> float:
        return self.delta

    def _law(self) -> Atoms:
        return from_distances(self.distances, self.log_weights)
