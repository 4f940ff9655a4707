"""Metric probability spaces with finitely many points: the distances, and their law.

A user's metric need not ignore an offset, so none can be taken out for it. It is evaluated in
float64 instead, and points whose differences that dtype would lose are refused.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from .._core import (
    EXACT_INTEGERS,
    Flag,
    Values,
    aligned,
    check_distances,
    check_shape,
    compiled,
    compiled_fully,
    differences,
    eps,
    float64,
    is_traced,
    keeps_gaps,
    labels_of,
    namespace,
    read64,
    refuse_above,
    require,
    round_up,
    storable,
    tiny,
    working_dtype,
)
from .._core.tracing import eval_context, trace
from ..measures import (
    cumulants,
    enclose_scale,
    euclidean_distances,
    in_one_order,
    read_points,
    read_translated,
    rounded_columns,
)
from ._sizes import as_divisor, call_for_number, times
from ._source import DistanceLaw, Space

Metric = Callable[[Array, Array], Array]

MAX_POINTS = 10_000
# How far rounding may move a coordinate, as a fraction of that coordinate's spread.
_MAX_ROUNDING = 1e-5
# Integers this close together can be subtracted, squared and summed in int64.
_INTEGER_SPREAD = 2**24
# Stands for a log-weight of -inf. It is finite, which keeps gradients finite, and so errs upwards.
_LOG_ZERO = -1e30
# Cells of the grid, and distances summed at once. Rounding grows with the second.
_FLOAT32_GRID, _FLOAT64_GRID = (2**10, 2**11), (2**14, 2**18)


@storable("concentration.FiniteSpace")
class FiniteSpace(Space):
    """Finitely many points, given by their distances.

    Past 256 points in float64, and 64 in float32, the distances are moved onto a grid, in a way
    that can only raise a bound.

    Args:
        distances: A symmetric matrix with a zero diagonal. Distinct points may be at distance 0.
            Only `Stability` needs the triangle inequality. It checks that to a relative 1e-6, in
            cubic time, except on the Euclidean spaces of `from_points`.
        log_weights: The logs of the points' probabilities, up to a constant; -inf for none.
            The default is the uniform law. A Series is matched to a DataFrame by its labels.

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
        distances, log_weights = in_one_order(
            distances=(distances, 0, 1), log_weights=(log_weights, 0)
        )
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
            points: Shape [N] or [N, dimension]. Dates and durations are read in seconds.
            log_weights: As for the constructor.
            metric: A JAX function of two rows. The default is the Euclidean distance. Concrete
                points reach it in float64, so that time stamps and identifiers stay distinct.
                If it reads a traced value it runs in the ambient dtype. Points whose differences
                its dtype would lose are refused, or give +inf if they are traced.
        """
        count = len(read_points(points, "points"))
        refuse_above(count, MAX_POINTS, "the points", "merge close points, or take a sample")
        log_weights = aligned(log_weights, labels_of(points), "log_weights", "points")
        heaviest = None
        if log_weights is not None and not is_traced(log_weights):
            logs = read64(log_weights, "log_weights", 1)
            check_shape(logs, (count,), "log_weights", "one for each point")
            # A far point of no weight must not cost the others their digits.
            heaviest = int(logs.argmax())
        rows = read_metric_points(points, "points", metric, heaviest)
        return cls(distance_matrix(rows, metric), log_weights, _euclidean=metric is None)

    def _valid(self) -> Flag:
        logs = self.log_weights
        valid = check_distances(self.distances, "distances")
        valid &= require(logs < np.inf, "log_weights must not hold NaN or +inf")
        return valid & require(logs.max() > -np.inf, "log_weights must give some point a weight")

    def _is_metric(self) -> Flag:
        return self._euclidean or obeys_triangle(self.distances)

    def _law(self) -> "Atoms":
        return from_pairs(self.distances, self.log_weights)


def read_metric_points(
    points: Any, name: str, metric: Metric | None, origin: int | None = None
) -> Values:
    """The points, shape [N, dimension], in the form in which the metric gets them."""
    if metric is None:
        return read_translated(points, name, origin)
    if not callable(metric):
        raise ValueError(f"metric must be a JAX function of two rows, but is {metric!r:.60}")
    rows = read_points(points, name)
    if is_traced(rows):
        given = jnp.asarray(points).reshape(rows.shape)
        return jnp.where(jnp.all(rows.astype(given.dtype) == given), rows, jnp.nan)
    if not (columns := rounded_columns(points, rows)):
        return rows
    whole = np.all(rows % 1 == 0) and EXACT_INTEGERS <= np.abs(rows).max() < 2.0**63
    if whole and np.ptp(rows, axis=0).max() < _INTEGER_SPREAD:
        exact = (columns.get(j, column) for j, column in enumerate(rows.T))
        return np.stack([np.asarray(x, object).astype(np.int64) for x in exact], 1)
    for j, column in columns.items():
        require(keeps_gaps(column, rows[:, j], 0.9), _rounding_message(name, "float64"))
        _refuse_rounding(differences(column), rows[:, j] - rows[:, j].min(), name, "float64")
    return rows


def distance_matrix(rows: Values, metric: Metric | None) -> Values:
    if metric is None:
        return euclidean_distances(rows, rows)
    return _evaluate(_all_pairs, metric, rows)


def paired_distances(rows: np.ndarray, others: np.ndarray, metric: Metric | None) -> np.ndarray:
    """The distance from each row to the one in the same place of `others`."""
    if metric is None:
        return np.hypot.reduce(np.abs(rows - others), axis=1)
    return _evaluate(_in_pairs, metric, rows, others)


def obeys_triangle(distances: Values, slack: float = 1e-6, stride: int = 1) -> Flag:
    """Whether no detour is shorter by more than a share `slack`, through every `stride`th point."""

    def holds(row: Values) -> Flag:
        return namespace(distances).all(distances <= (row[:, None] + row) * (1 + slack))

    rows = distances[::stride]
    return jax.lax.map(holds, rows).all() if is_traced(distances) else all(map(holds, rows))


def _evaluate(apply: Callable[..., Array], metric: Metric, *rows: Values) -> Values:
    if is_traced(rows):
        # Rows that `read_metric_points` marked must not pass through a metric such as a != b.
        return jnp.where(jnp.isfinite(rows[0]).all(), apply(metric, *rows), jnp.nan)
    with float64():
        if _is_concrete_in_float64(metric, rows[0][:2]):
            # A caller's jit would otherwise stage the call, and narrow its result.
            with eval_context():
                return np.asarray(apply(metric, *rows), np.float64)
    dtype = working_dtype(())
    for table in rows:
        for column in table.T:
            _refuse_rounding(
                column, column.astype(dtype).astype(column.dtype), "points", dtype.name
            )
    return apply(metric, *(table.astype(dtype) for table in rows))


def _is_concrete_in_float64(metric: Metric, rows: np.ndarray) -> bool:
    """Whether the metric takes float64 rows, and reads nothing that a caller is tracing."""
    to_itself = jax.vmap(lambda x: call_for_number(metric, "metric", x, x))
    try:
        return not trace(to_itself, rows).closes_over_tracers
    except TypeError:
        return False


def _refuse_rounding(exact: np.ndarray, rounded: np.ndarray, name: str, dtype: str) -> None:
    moved, spread = np.abs(rounded - exact).max(), exact.max() - exact.min()
    # Distinct whole numbers may be labels, for which no difference is small.
    merged = np.all(exact % 1 == 0) and len(np.unique(rounded)) < len(np.unique(exact))
    require(not (merged or 0 < _MAX_ROUNDING * spread < moved), _rounding_message(name, dtype))


def _rounding_message(name: str, dtype: str) -> str:
    return (
        f"{name} lose their differences in {dtype}, in which this metric runs: subtract their "
        "offset, or replace identifiers by 0, 1, 2, ..."
    )


@compiled
def _all_pairs(metric: Metric, rows: Array) -> Array:
    from_one = jax.vmap(partial(call_for_number, metric, "metric"), (None, 0))
    return jax.lax.map(lambda x: from_one(x, rows), rows, batch_size=64)


@compiled
def _in_pairs(metric: Metric, rows: Array, others: Array) -> Array:
    return jax.vmap(partial(call_for_number, metric, "metric"))(rows, others)


@compiled_fully
def _enclose(atoms: Array, log_weights: Array, p: Array | int) -> Array:
    return enclose_scale(atoms, log_weights, p, symmetric=True)


class Atoms(DistanceLaw):
    """The distance is 2 unit atoms[k] with probability exp(log_weights[k]), and otherwise 0.

    The weights may be too small by the relative `error`. As log(1 + c x) <= c log(1 + x) for
    c >= 1, the same factor on the log-MGF covers that. The `mean` distance is kept apart, since
    a grid that raises E cosh can lower it.
    """

    atoms: Array
    log_weights: Array
    largest: Array
    mean: Array
    error: float = eqx.field(static=True, default=0.0)

    def _unit(self) -> Array:
        return self.largest

    def _metric_diameter(self) -> Array:
        return self.largest

    def _mean_distance(self) -> Array:
        return self.mean * (1 + self.error)

    def _log_cosh(self, lam: Array) -> Array:
        t = 2 * (lam * jax.lax.stop_gradient(self.largest))
        return cumulants(t, self.atoms, self.log_weights, symmetric=True).value * (1 + self.error)

    def _diameter(self, p: Array | int) -> Array:
        order = p if isinstance(p, int) else jnp.where(p > 2, 2, p)
        scale = _enclose(self.atoms, self.log_weights, order)
        scale = round_up(scale * (1 + self.error) ** (1 / p), 8)
        # The largest distance bounds it whatever the margins add. Above p = 2 it is infinite,
        # since the log-MGF is quadratic near 0.
        ratio = jnp.where(p == 2, jnp.fmin(2 * scale, 1), 2 * scale)
        diameter = times(as_divisor(self.largest), ratio)
        return jnp.where(self.largest == 0, 0, jnp.where(p > 2, jnp.inf, diameter))


def from_distances(distances: Array, log_weights: Array, cells: int | None = None) -> Atoms:
    """The law with these values, whose weights sum to at most 1. Many values go onto a grid."""
    live = log_weights > -jnp.inf
    distances = jnp.where(live, distances, 0).ravel()
    log_weights = jnp.maximum(log_weights, _LOG_ZERO).ravel()
    largest = distances.max()
    ratios = distances / as_divisor(largest)
    most, block = _FLOAT32_GRID if eps(ratios) > 1e-10 else _FLOAT64_GRID
    cells = min(cells or most, most)
    # The small term covers the weights that underflow.
    mean = (jnp.exp(log_weights) * ratios + tiny(ratios) * (largest > 0)).reshape(live.shape)
    mean = times(as_divisor(largest), mean.sum(-1).sum())
    if ratios.size <= 2 * cells:
        return Atoms(ratios / 2, log_weights, largest, mean)
    block = min(block, ratios.size)
    padding = (0, -ratios.size % block)
    ratios = jnp.pad(ratios, padding).reshape(-1, block)
    log_weights = jnp.pad(log_weights, padding, constant_values=_LOG_ZERO).reshape(-1, block)
    parts = jax.lax.map(
        lambda part: _split_onto_grid(part[0], part[1], cells), (ratios, log_weights)
    )
    lower, upper = jax.nn.logsumexp(parts, axis=0).T
    nodes = jnp.logaddexp(upper, jnp.append(lower[1:], _LOG_ZERO))
    nodes -= jax.lax.stop_gradient(jnp.maximum(jax.nn.logsumexp(nodes), 0))
    atoms = jnp.arange(1, cells + 1, dtype=ratios.dtype) / (2 * cells)
    return Atoms(atoms, nodes, largest, mean, block * eps(ratios))


def _split_onto_grid(ratios: Array, log_weights: Array, cells: int) -> Array:
    """The log-weights at both ends of each cell, after a split that keeps the mean square.

    cosh(lambda x) is convex in x**2, so the split raises E cosh for every lambda at once, by a
    term of second order in the cell's width, and by nothing at lambda -> 0.
    """
    # The cell and the share must come from one rounding of each ratio.
    position = jax.lax.optimization_barrier(ratios) * cells
    # A division by a constant becomes a product, which can leave the largest just above 1.
    position -= jax.lax.stop_gradient(jnp.maximum(position - cells, 0))
    floor = jnp.clip(jnp.floor(position), 0, cells - 1)
    cell = floor.astype(jnp.int32)
    share = (position - floor) * (position + floor) / (2 * floor + 1)
    # Each cell is summed beside its own heaviest weight, so that exp(-1400) survives.
    peak = jnp.full(cells, _LOG_ZERO, ratios.dtype).at[cell].max(jax.lax.stop_gradient(log_weights))
    mass = jnp.exp(log_weights - peak[cell])
    ends = [jnp.zeros_like(peak).at[cell].add(mass * part) for part in (1 - share, share)]
    # The small term covers what underflowed, and lets a gradient reach an empty end.
    return peak[:, None] + jnp.log(jnp.stack(ends, 1) + eps(peak) ** 2)


def from_pairs(distances: Array, log_weights: Array, cells: int | None = None) -> Atoms:
    """The law of the distance between two independent points of a finite space.

    Each pair counts once, for both its orders. To halve the work, the lower rows of the upper
    triangle are turned about and laid where the upper rows have room, left of the diagonal.
    """
    count = len(log_weights)
    half = (count + 1) // 2
    row, column = np.arange(half)[:, None], jnp.arange(count)

    def fold(matrix: Array) -> Array:
        return jnp.where(column > row, matrix[:half], matrix[::-1, ::-1][:half])

    live = log_weights > -jnp.inf
    log_weights = jnp.maximum(jax.nn.log_softmax(log_weights), _LOG_ZERO)
    # The middle row of an odd count would otherwise be laid beside itself.
    counted = (column > row) | ((column < row) & (2 * row + 1 < count))
    counted &= fold(live[:, None] & live)
    pairs = jnp.where(counted, fold(log_weights[:, None] + log_weights) + math.log(2), -jnp.inf)
    return from_distances(fold(jnp.maximum(distances, distances.T)), pairs, cells)
