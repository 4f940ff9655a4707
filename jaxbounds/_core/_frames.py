"""Data frames of any library, through narwhals, and matching them by their labels."""

import re
import sys
from typing import Any, NamedTuple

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


# Labels that an object keeps, so that an argument that comes later can be matched to them.
Labels = tuple | None


class Columns(NamedTuple):
    """A value for `names_of` whose labels are those of its columns."""

    of: Any


def labels_of(value: Any, axis: int = 0) -> Any:
    """The labels along an axis: an Index for pandas, and a tuple for another frame's columns.

    Anything else has None, and so have the rows of a frame with no index.
    """
    if hasattr(value, "iloc"):
        return value.axes[axis] if -value.ndim <= axis < value.ndim else None
    if axis not in (1, -1) or (names := column_names(value)) is None:
        return None
    # polars' default names stand for pandas' 0, 1, 2, ...
    if all(re.fullmatch(r"column_(0|[1-9][0-9]*)", str(name)) for name in names):
        return tuple(int(name.removeprefix("column_")) for name in names)
    return tuple(names)


def aligned(
    value: Any, labels: Any, name: str, other: str, axis: int = 0, *, square: bool = False
) -> Any:
    """`value`, with an axis in the order of `labels`, which are those of the argument `other`.

    It is returned as it is unless both have labels. Different sets of labels are refused, except
    that 0, 1, 2, ... beside names counts as no labels. In a `square` matrix with no index, the rows
    move with the columns.
    """
    own = labels_of(value, axis)
    if own is None or labels is None:
        return value
    if isinstance(own, tuple) or isinstance(labels, tuple):
        order = order_of(_as_tuple(own), _as_tuple(labels), name, other)
    else:
        order = _pandas_order(own, labels, name, other)
    if order is None:
        return value
    if not isinstance(own, tuple):
        return value.take(order, axis=axis % value.ndim)
    value = take_along(value, order, 1)
    return take_along(value, order, 0) if square and len(value) == len(order) else value


def names_of(*values: Any, axis: int = 0) -> Labels:
    """The labels of the first value that has any, as a tuple that a file can hold.

    Names are preferred to the 0, 1, 2, ... that pandas gives by default.
    """
    indexes = (labels_of(x.of, 1) if isinstance(x, Columns) else labels_of(x, axis) for x in values)
    found = [_as_tuple(x) for x in indexes if x is not None]
    named = (x for x in found if x and not isinstance(x[0], int))
    return next(named, found[0] if found else None)


def order_of(own: Labels, wanted: Labels, name: str, other: str) -> np.ndarray | None:
    """The place in `own` of each of `wanted`, or None if the entries stay where they are."""
    if own is None or wanted is None or own == wanted:
        return None
    places = {label: place for place, label in enumerate(own)}
    if len(places) == len(own) == len(wanted) and set(own) == set(wanted):
        return np.array([places[label] for label in wanted])
    pairs = ((own, wanted), (wanted, own))
    if len(own) != len(wanted) or any(_numbered(a) and not isinstance(b[0], int) for a, b in pairs):
        return None
    raise _mismatch(list(own), list(wanted), name, other)


def _pandas_order(own: Any, wanted: Any, name: str, other: str) -> np.ndarray | None:
    """`order_of` for two Indexes, which pandas compares by their values, as with time zones."""
    if own.equals(wanted):
        return None
    if own.is_unique and wanted.is_unique and len(own) == len(wanted):
        order = own.get_indexer(wanted)
        if (order >= 0).all():
            return order
    if any(_counts(a) and b.dtype.kind not in "iu" for a, b in ((own, wanted), (wanted, own))):
        return None
    raise _mismatch(own.tolist(), wanted.tolist(), name, other)


def _as_tuple(labels: Any) -> tuple:
    def plain(label: Any) -> Any:
        if isinstance(label, tuple):
            return _as_tuple(label)
        return label if isinstance(label, int | float | str) else str(label)

    return tuple(map(plain, labels if isinstance(labels, tuple) else labels.tolist()))


def _mismatch(own: list, wanted: list, name: str, other: str) -> ValueError:
    return ValueError(
        f"the labels of {name}, {own!r:.60}, do not match those of {other}, {wanted!r:.60}: "
        "reindex it, or pass .to_numpy() to match by position"
    )


def _numbered(labels: tuple) -> bool:
    return labels == tuple(range(len(labels)))


def _counts(labels: Any) -> bool:
    return (getattr(labels, "start", None), getattr(labels, "step", None)) == (0, 1)
