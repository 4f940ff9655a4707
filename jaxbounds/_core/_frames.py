"""Data frames of any library, through narwhals."""

import sys
from typing import Any

import numpy as np


def is_frame(value: Any) -> bool:
    """Whether it is a data frame, such as pandas' or polars', or an Arrow table."""
    # Importing narwhals takes a while, and an array has no need of it.
    if not hasattr(type(value), "columns"):
        return False
    import narwhals as nw

    if is_pandas(value) or nw.dependencies.is_into_dataframe(value):
        return True
    if isinstance(nw.from_native(value, pass_through=True), nw.LazyFrame):
        raise ValueError(f"a {type(value).__name__} is lazy, and holds no rows: collect it first")
    return False


def is_pandas(value: Any) -> bool:
    """Whether it is a pandas object. Those alone have an index, and may repeat a column's name."""
    pandas = sys.modules.get("pandas")
    return pandas is not None and isinstance(value, pandas.DataFrame | pandas.Series)


def as_narwhals(frame: Any) -> Any:
    import narwhals as nw

    return nw.from_native(frame, eager_only=True)


def as_array(frame: Any) -> np.ndarray:
    """A frame's numbers, or else its entries as objects. Left alone, dates would become counts."""
    table = as_narwhals(frame)
    if all(map(is_numeric, table.schema.dtypes())):
        return table.to_numpy()
    return np.stack([np.fromiter(x.to_list(), object) for x in table.iter_columns()], 1)


def is_numeric(kind: Any) -> bool:
    """Whether NumPy has a dtype for a narwhals dtype's numbers."""
    return kind.is_integer() or kind.is_float() or kind.is_boolean()


def column_names(value: Any) -> list | None:
    """The names of a data frame's columns, and None for anything else."""
    if not is_frame(value):
        return None
    return value.columns.tolist() if is_pandas(value) else as_narwhals(value).columns


def take_along(frame: Any, positions: Any, axis: int) -> Any:
    """These rows or columns of a data frame, as a new one of the same library."""
    if is_pandas(frame):
        return frame.take(positions, axis=axis)
    table = as_narwhals(frame)
    return (table[:, list(map(int, positions))] if axis else table[positions]).to_native()
