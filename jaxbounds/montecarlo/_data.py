"""Reading a user's data, which are rows or a sampler, as the law of one example."""

import numbers
from typing import Any

import jax
import numpy as np

from .._core import aligned, for_numpy, is_traced, labels_of, read, refuse_missing, refuse_rows
from .._core.tracing import trace
from ._code import Opaque
from ._law import Law
from ._samplers import check_sampler

# Narrowing a column to float32 may move its values by this share of their spread.
_NARROWING = 0.01
# A label that NumPy draws can agree in two traces by chance, so a sampler is checked this often.
_CHECKS = 8


def read_law(data: Any) -> Law:
    """The law, in the dtypes that JAX's flags allow now."""
    if callable(data):
        _check_sampler(data)
        return Law(None, Opaque(data))
    found, structure = jax.tree.flatten_with_path(data, is_leaf=_is_numbers)
    if not found:
        raise ValueError("data must hold arrays with a row for each example, or be a sampler")
    if isinstance(data, list) and len(found) > 1 and len({np.shape(x) for _, x in found}) == 1:
        raise ValueError(
            "data is a list of arrays of one shape, which could be rows or columns: pass "
            "np.stack(data) for rows, or a tuple for columns"
        )
    columns = {f"data{jax.tree_util.keystr(path)}": leaf for path, leaf in found}
    for name, column in columns.items():
        refuse_rows(column, name)
        refuse_missing(column, name)
    leader = next((name for name, x in columns.items() if labels_of(x) is not None), "")
    labels = labels_of(columns.get(leader))
    lengths = {name: len(x) for name, x in columns.items() if getattr(x, "ndim", 0) > 0}
    _check_lengths(lengths)
    arrays = {k: _read_column(aligned(x, labels, k, leader), k) for k, x in columns.items()}
    _check_lengths({name: len(x) for name, x in arrays.items()})
    return Law(jax.tree.unflatten(structure, list(arrays.values())))


def _is_numbers(node: Any) -> bool:
    def plain(item: Any) -> bool:
        if isinstance(item, list):
            return all(map(plain, item))
        return isinstance(item, numbers.Number | np.generic | str)

    return isinstance(node, list) and plain(node)


def _check_lengths(lengths: dict[str, int]) -> None:
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise ValueError(f"the arrays in data must have the same length, but {listed} rows")


def _read_column(column: Any, name: str) -> Any:
    if is_traced(column):
        return column
    try:
        array = np.asarray(for_numpy(column))
    except ValueError:
        raise ValueError(f"the rows of {name} must all have the same length") from None
    if array.dtype.kind not in "biu" or array.size == 0:
        array = read(array.astype(np.float32) if array.dtype.itemsize == 2 else array, name)
        if not np.isfinite(array).all():
            raise ValueError(f"{name} must be finite, but holds NaN or inf")
    if array.ndim == 0:
        raise ValueError(f"{name} must have a row for each example, but is a single value")
    with np.errstate(over="ignore"):
        kept = np.array(array, jax.dtypes.canonicalize_dtype(array.dtype))
    if kept.dtype != array.dtype and _is_damaged(array, kept):
        raise ValueError(
            f"{name} does not fit in {kept.dtype}, which would merge or change its values: "
            "subtract its offset or change its unit, or build the problem with jax_enable_x64"
        )
    return kept


def _is_damaged(array: np.ndarray, kept: np.ndarray) -> bool:
    if array.dtype.kind != "f":
        return not np.array_equal(array, kept)
    spread, moved = np.ptp(array, axis=0), np.abs(array - kept).max(0)
    # A spread near float64's own rounding is that of a constant column.
    varies = spread > 1e-14 * np.abs(array[0])
    return bool(np.isinf(moved).any() or (varies & (moved > _NARROWING * spread)).any())


def _check_sampler(sampler: Any) -> None:
    shapes = trace(sampler, jax.random.key(0), name="the sampler in data").output
    if not jax.tree.leaves(shapes):
        raise ValueError("the sampler in data must return one example, but returns no array")
    for _ in range(_CHECKS):
        check_sampler(sampler, name="the sampler in data")
