"""Metric probability spaces with finitely many points."""

from collections.abc import Callable

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array
from scipy.spatial.distance import cdist

from .._core import (
    Flag,
    Values,
    check_distances,
    check_finite,
    check_shape,
    is_traced,
    namespace,
    read64,
    require,
)
from ..measures import safe_sqrt
from ._atoms import Atoms, from_pairs
from ._sizes import unit_of
from ._source import Space

MAX_POINTS = 10_000

Metric = Callable[[Array, Array], Array]


class FiniteSpace(Space):
    """Finitely many points, given by their distances.

    Args:
        distances: A symmetric matrix with a zero diagonal. Distinct points may be at distance 0.
            Only `Stability` needs the triangle inequality, and checks it.
        log_weights: The logs of the points' probabilities, up to a constant; -inf for none.
            The default is the uniform law.

    Example:
        >>> space = jb.concentration.FiniteSpace(1 - np.eye(10))
        >>> print(f"{jb.concentration.subgaussian_diameter(space):.3f}")
        0.949
    """

    distances: Values
    log_weights: Values
    _euclidean: bool = eqx.field(static=True, repr=False)

    def __init__(
        self,
        distances: ArrayLike,
        log_weights: ArrayLike | None = None,
        *,
        _euclidean: bool = False,
    ):
        self.distances = read64(distances, "distances", ndim=2)
        count = len(self.distances)
        logs = np.zeros(count) if log_weights is None else read64(log_weights, "log_weights", 1)
        check_shape(logs, (count,), "log_weights", "one for each point")
        self.log_weights, self._euclidean = logs, _euclidean
        self._valid()
        # Before any cast to float32, which would blur the differences beside a large constant.
        self.log_weights = logs if is_traced(logs) else logs - logs.max()

    @classmethod
    def from_points(
        cls,
        points: ArrayLike,
        log_weights: ArrayLike | None = None,
        *,
        metric: Metric | None = None,
    ) -> "FiniteSpace":
        """The space of at most 10,000 points, which are numbers or the rows of a matrix.

        Args:
            points: Shape [N] or [N, dimension].
            log_weights: As for the constructor.
            metric: A JAX function of two rows. The default is the Euclidean distance.
        """
        rows = read_points(points, "points")
        if len(rows) > MAX_POINTS:
            raise ValueError(f"points has {len(rows)} rows, over the limit of {MAX_POINTS}")
        if metric is not None:
            distances = _pairwise(metric, jnp.asarray(rows))
        elif is_traced(rows):
            distances = _pairwise(euclidean, rows)
        else:
            unit = np.ptp(rows, axis=0).max() or 1.0
            unit = 2.0 ** np.floor(np.log2(unit))
            distances = unit * cdist(rows / unit, rows / unit)
        return cls(distances, log_weights, _euclidean=metric is None)

    def _valid(self) -> Flag:
        logs = self.log_weights
        valid = check_distances(self.distances, "distances")
        valid &= require(logs < np.inf, "log_weights must not hold NaN or +inf")
        return valid & require(logs.max() > -np.inf, "log_weights must give some point a weight")

    def _is_metric(self) -> Flag:
        return self._euclidean or obeys_triangle(self.distances)

    def _law(self) -> Atoms:
        return from_pairs(self.distances, self.log_weights)


def read_points(points: ArrayLike, name: str) -> Values:
    rows = read64(points, name)
    if rows.ndim not in (1, 2):
        raise ValueError(f"{name} must have shape [N] or [N, dimension], but has {rows.shape}")
    check_finite(rows, name)
    return rows.reshape(len(rows), -1)


def euclidean(x: Array, y: Array) -> Array:
    unit = unit_of(jnp.abs(x - y).max())
    return unit * safe_sqrt(jnp.sum(((x - y) / unit) ** 2))


def distance_function(metric: Metric) -> Metric:
    """The user's metric as a scalar, also where it keeps the one axis of a number's row."""

    def scalar(x: Array, y: Array) -> Array:
        distance = jnp.asarray(metric(x, y))
        if distance.size != 1:
            raise ValueError(f"metric must return one number, but returns shape {distance.shape}")
        return distance.reshape(())

    return scalar


def _pairwise(metric: Metric, rows: Array) -> Array:
    row = jax.vmap(distance_function(metric), (None, 0))
    return jax.lax.map(lambda x: row(x, rows), rows, batch_size=64)


def obeys_triangle(distances: Values) -> Flag:
    """Whether no detour through a third point is shorter, beyond rounding."""

    def holds(row: Values) -> Flag:
        return namespace(distances).all(distances <= (row[:, None] + row) * (1 + 1e-6))

    return (
        jax.lax.map(holds, distances).all() if is_traced(distances) else all(map(holds, distances))
    )
