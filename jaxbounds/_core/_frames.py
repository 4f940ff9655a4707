"""Data frames of any library, through narwhals: matching them by labels, and converting them.

pandas is never imported.
"""

import datetime
import numbers
import re
import sys
from typing import Any, NamedTuple

import numpy as np

# Labels that an object keeps, so that an argument that comes later can be matched to them.
Labels = tuple | None

# New rows' types are read from so many of them. A learner may take any two of one kind as equal.
_TYPED_ROWS = 256
_KINDS = {
    "numbers": int | float | np.number | np.bool_,
    "text": str,
    "dates with times": datetime.datetime | np.datetime64,
    "dates": datetime.date,
    "durations": datetime.timedelta,
}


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


def for_numpy(value: Any) -> Any:
    """`value` as NumPy reads it rightly: a tensor of any device and dtype, or any data frame."""
    if is_frame(value) and not is_pandas(value):
        table = as_narwhals(value)
        if all(map(_is_numeric, table.schema.dtypes())):
            return table.to_numpy()
        # Left to the frame's own conversion, dates would become counts.
        return np.stack([np.fromiter(x.to_list(), object) for x in table.iter_columns()], 1)
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach().cpu()
    return tensor.float() if "bfloat" in str(getattr(tensor, "dtype", "")) else tensor


def _is_numeric(kind: Any) -> bool:
    """Whether NumPy has a dtype for a narwhals dtype's numbers."""
    return kind.is_integer() or kind.is_float() or kind.is_boolean()


def is_missing_type(kind: type) -> bool:
    """Whether it is the type of None, or of pandas' NA or NaT."""
    return kind.__name__ in ("NAType", "NaTType", "NoneType")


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


def take_rows(x: Any, positions: np.ndarray) -> Any:
    """A copy of these rows, without a pandas index, which would tell a learner their places."""
    if not is_frame(x):
        return x[positions]
    rows = take_along(x, positions, 0)
    return rows.reset_index(drop=True) if is_pandas(rows) else rows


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


def in_form_of(x: Any, own: Any) -> Any:
    """New rows with the library and dtypes of `own`, whose order of columns they must have."""
    if x.shape[1:] != own.shape[1:]:
        raise ValueError(f"x must have rows of shape {own.shape[1:]}, but its shape is {x.shape}")
    same_library = is_pandas(x) if is_pandas(own) else isinstance(x, type(own))
    if is_frame(x) and not same_library:
        x = _converted(x, own)
    for column, (ours, theirs) in enumerate(zip(_types(own), _types(x), strict=True)):
        if ours and theirs and ours.isdisjoint(theirs):
            name = (column_names(own) or range(column + 1))[column]
            raise ValueError(
                f"column {name!r} of x holds {min(theirs)}, but the predictor was fitted on "
                f"{min(ours)} there: convert the column, as with astype(str) for text"
            )
    return _in_dtypes(x, own)


def _in_dtypes(x: Any, own: Any) -> Any:
    """With the float widths and the categories of `own`, by which an encoder knows a value."""
    if not is_frame(own) or not is_frame(x):
        floats = not is_frame(own) and x.dtype.kind == own.dtype.kind == "f"
        return x.astype(own.dtype, copy=False) if floats else x
    if not is_pandas(own):
        import narwhals as nw

        frame, kinds = as_narwhals(x), as_narwhals(own).schema.dtypes()
        casts = [
            nw.col(name).cast(kind)
            for (name, given), kind in zip(frame.schema.items(), kinds, strict=True)
            if given != kind and (kind == nw.Enum or (kind.is_float() and given.is_float()))
        ]
        return frame.with_columns(casts).to_native() if casts else x
    x = x.copy(deep=False)
    for place, (kind, given) in enumerate(zip(own.dtypes, x.dtypes, strict=True)):
        if hasattr(kind, "categories"):
            column = x.iloc[:, place].astype("category").cat
            unseen = column.categories.difference(kind.categories, sort=False)
            every = kind.categories.append(unseen) if len(unseen) else kind.categories
            x.isetitem(place, column.set_categories(every, ordered=kind.ordered))
        elif kind != given and kind.kind == given.kind == "f":
            x.isetitem(place, x.iloc[:, place].astype(kind))
    return x


def _converted(frame: Any, own: Any) -> Any:
    """The frame in the library of `own`."""
    import narwhals as nw

    columns = [
        x.to_numpy() if _is_numeric(x.dtype) else x.to_list()
        for x in as_narwhals(frame).iter_columns()
    ]
    named = dict(zip(as_narwhals(own).columns, columns, strict=True))
    return nw.from_dict(named, backend=as_narwhals(own).implementation).to_native()


def _types(x: Any) -> list[set[str]]:
    """For each column, what its first entries are."""

    def name(entry: Any) -> str | None:
        if is_missing_type(type(entry)) or entry != entry:
            return None
        return next(
            (x for x, kind in _KINDS.items() if isinstance(entry, kind)), type(entry).__name__
        )

    first = _entries(take_rows(x, np.arange(min(len(x), _TYPED_ROWS))))
    if first.dtype.kind in "biuf":
        return [{"numbers"}] * first.shape[1]
    return [{*filter(None, map(name, column))} for column in first.astype(object).T]


def _entries(x: Any) -> np.ndarray:
    """The features as a matrix: of numbers if they all are, and otherwise as they are."""
    if is_pandas(x):
        numeric = all(isinstance(kind, np.dtype) and kind.kind in "biuf" for kind in x.dtypes)
        x = x.to_numpy(np.float64 if numeric else object)
    return for_numpy(x).reshape(len(x), -1)


def comparable_entries(x: Any) -> np.ndarray:
    """A matrix with each entry as a number, a string or None, to compare rows by."""

    def plain(entry: Any) -> Any:
        entry = entry.item() if isinstance(entry, np.generic) else entry
        if is_missing_type(kind := type(entry)):
            return None
        if isinstance(entry, int | float | str):
            return entry
        is_span = isinstance(entry, datetime.timedelta) or kind.__name__ in ("Period", "Interval")
        if is_span or isinstance(entry, numbers.Number | bytes) or hasattr(entry, "isoformat"):
            return str(entry)
        raise ValueError(f"x must hold numbers, text or dates, but holds a {kind.__name__}")

    entries = _entries(x)
    return entries if entries.dtype.kind in "biuf" else np.frompyfunc(plain, 1, 1)(entries)
