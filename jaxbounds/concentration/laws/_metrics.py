"""Distances between points, under the Euclidean metric or a user's.

A user's metric need not ignore an offset, so none can be taken out for it. It is evaluated in
float64 instead, and points that the dtype at hand would blur are refused.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from ..._core import (
    EXACT_INTEGERS,
    Flag,
    Values,
    compiled,
    differences,
    float64,
    is_traced,
    keeps_gaps,
    namespace,
    require,
    working_dtype,
)
from ..._core.tracing import eval_context, trace
from ...measures import euclidean_distances, read_points, read_translated, rounded_columns

Metric = Callable[[Array, Array], Array]

# How far rounding may move a coordinate, as a fraction of that coordinate's spread.
_BLUR = 1e-5
# Integers this close together can be subtracted, squared and summed in int64.
_INTEGER_SPREAD = 2**24


def read_rows(points: Any, name: str, metric: Metric | None, origin: int | None = None) -> Values:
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
        require(keeps_gaps(column, rows[:, j], 0.9), _blur_message(name, "float64"))
        _refuse_blur(differences(column), rows[:, j] - rows[:, j].min(), name, "float64")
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
        # Rows that `read_rows` marked must not pass through a metric such as a != b.
        return jnp.where(jnp.isfinite(rows[0]).all(), apply(metric, *rows), jnp.nan)
    with float64():
        if _is_concrete_in_float64(metric, rows[0][:2]):
            # A caller's jit would otherwise stage the call, and narrow its result.
            with eval_context():
                return np.asarray(apply(metric, *rows), np.float64)
    dtype = working_dtype(())
    for table in rows:
        for column in table.T:
            _refuse_blur(column, column.astype(dtype).astype(column.dtype), "points", dtype.name)
    return apply(metric, *(table.astype(dtype) for table in rows))


def _is_concrete_in_float64(metric: Metric, rows: np.ndarray) -> bool:
    """Whether the metric takes float64 rows, and reads nothing that a caller is tracing."""
    try:
        return not trace(jax.vmap(lambda x: _distance(metric, x, x)), rows).closes_over_tracers
    except TypeError:
        return False


def _refuse_blur(exact: np.ndarray, rounded: np.ndarray, name: str, dtype: str) -> None:
    moved, spread = np.abs(rounded - exact).max(), exact.max() - exact.min()
    # Distinct whole numbers may be labels, for which no difference is small.
    merged = np.all(exact % 1 == 0) and len(np.unique(rounded)) < len(np.unique(exact))
    require(not (merged or 0 < _BLUR * spread < moved), _blur_message(name, dtype))


def _blur_message(name: str, dtype: str) -> str:
    return (
        f"{name} lose their differences in {dtype}, in which this metric runs: subtract their "
        "offset, or replace identifiers by 0, 1, 2, ..."
    )


def _distance(metric: Metric, x: Array, y: Array) -> Array:
    """The user's metric as a scalar, also where it keeps the one axis of a number's row."""
    try:
        with jax.default_matmul_precision("highest"):
            distance = jnp.asarray(metric(x, y))
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise ValueError("metric must be written with jax.numpy, as for jit") from error
    if distance.size != 1:
        raise ValueError(f"metric must return one number, but returns shape {distance.shape}")
    return distance.reshape(())


@partial(compiled, runs=3)
def _all_pairs(metric: Metric, rows: Array) -> Array:
    def from_one(x: Array) -> Array:
        return jax.vmap(lambda y: _distance(metric, x, y))(rows)

    return jax.lax.map(from_one, rows, batch_size=64)


@partial(compiled, runs=3)
def _in_pairs(metric: Metric, rows: Array, others: Array) -> Array:
    return jax.vmap(lambda x, y: _distance(metric, x, y))(rows, others)
