"""Rows for a learner of any framework: numbers, text or a data frame, identified by content.

A NumPy array of numbers stays as it is, and one of objects becomes a list. A pandas frame becomes
a tuple of columns, and any other frame a dict that holds its Parquet file.
"""

import base64
import dataclasses
import datetime
import decimal
import fractions
import functools
import hashlib
import importlib
import numbers
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ..._core import (
    as_narwhals,
    as_numpy,
    check_finite,
    check_lengths,
    column_names,
    for_numpy,
    is_frame,
    is_numeric,
    is_pandas,
    paired,
    read64,
    refuse_rows,
    storage,
    take_along,
)

# New rows' types are read from so many of them. A learner may take any two of one kind as equal.
_TYPED_ROWS = 256
_KINDS = {
    "numbers": int | float | np.number | np.bool_,
    "text": str,
    "dates with times": datetime.datetime | np.datetime64,
    "dates": datetime.date,
    "durations": datetime.timedelta,
}


@dataclasses.dataclass(frozen=True)
class Rows:
    """Features, as a NumPy array or a data frame, and their labels or targets."""

    x: Any
    y: np.ndarray

    def __len__(self) -> int:
        return len(self.y)

    def take(self, positions: np.ndarray) -> "Rows":
        """A copy, so that a learner may overwrite it."""
        return Rows(take(self.x, positions), self.y[positions])

    @functools.cached_property
    def matrix(self) -> np.ndarray:
        """Each row's features as numbers, or else as numbers, text and None."""
        entries = _entries(self.x)
        return entries if entries.dtype.kind in "biuf" else _comparable(entries)

    @functools.cached_property
    def digests(self) -> np.ndarray:
        """A hash of each row's features, which no dtype or container changes."""
        digests = (hashlib.blake2b(_as_bytes(row), digest_size=8).digest() for row in self.matrix)
        return np.frombuffer(b"".join(digests), "<u8")

    def contents(self) -> list[tuple]:
        """For each row, a key that only its copies share."""
        targets = map(tuple, self.y.reshape(len(self), -1).tolist())
        return list(zip(self.digests.tolist(), targets, strict=True))


def take(x: Any, positions: np.ndarray) -> Any:
    """These rows of x. A pandas frame loses its index, which would tell a learner their places."""
    if not is_frame(x):
        return x[positions]
    rows = take_along(x, positions, 0)
    return rows.reset_index(drop=True) if is_pandas(rows) else rows


def copied(x: Any) -> Any:
    return take(x, np.arange(len(x)))


def read_features(x: Any, keep_frame: bool) -> Any:
    """NaN and text are left to the learner, which may impute or encode them."""
    refuse_rows(x, "x")
    x = x if keep_frame and is_frame(x) else as_numpy(x, "x")
    if not x.shape or len(x) == 0:
        raise ValueError(f"x must have a row for each example, but its shape is {x.shape}")
    return x


def read_like(x: Any, own: Any) -> Any:
    """New rows, as the learner was given `own`. Their columns must be in the same order already."""
    x = read_features(x, keep_frame=is_frame(own))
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
        x.to_numpy() if is_numeric(x.dtype) else x.to_list()
        for x in as_narwhals(frame).iter_columns()
    ]
    named = dict(zip(as_narwhals(own).columns, columns, strict=True))
    return nw.from_dict(named, backend=as_narwhals(own).implementation).to_native()


def _types(x: Any) -> list[set[str]]:
    """For each column, what its first entries are."""

    def name(entry: Any) -> str | None:
        if _is_missing(entry) or entry != entry:
            return None
        return next(
            (x for x, kind in _KINDS.items() if isinstance(entry, kind)), type(entry).__name__
        )

    first = _entries(take(x, np.arange(min(len(x), _TYPED_ROWS))))
    if first.dtype.kind in "biuf":
        return [{"numbers"}] * first.shape[1]
    return [{*filter(None, map(name, column))} for column in first.astype(object).T]


def read_rows(x: Any, y: Any, keep_frame: bool, regression: bool) -> Rows:
    y = as_numpy(paired(x, y), "y")
    x = read_features(x, keep_frame)
    if y.ndim == 0:
        raise ValueError("y must have a row for each example, but is a single value")
    check_lengths(x, y)
    if regression:
        y = read64(y, "y")
        check_finite(y, "y")
        return Rows(x, y)
    labels = y.ravel().tolist() if y.dtype.kind in "OT" else []
    if y.size != len(y) or any(isinstance(x, list | tuple | set | np.ndarray) for x in labels):
        raise ValueError(
            "y has several labels for a row, and a certificate is about one. Take the argmax of "
            "one-hot rows, number each combination as a class, or pass tolerance=0.5 to count a "
            "row of 0s and 1s as wrong if any entry is"
        )
    if len({isinstance(label, str) for label in labels}) > 1:
        raise ValueError("y has missing labels, or mixes names with numbers")
    y = np.array(labels) if labels else y.ravel()
    if y.dtype.kind == "f" and np.isnan(y).any():
        raise ValueError("y has missing labels: drop those rows")
    if y.dtype.kind not in "biufSU" or (y.dtype.kind == "f" and any(y % 1)):
        raise ValueError(
            "y must hold one class label for each row, an integer or a string. For regression "
            "pass tolerance=, the distance from the target beyond which a prediction is wrong"
        )
    return Rows(x, y)


def _entries(x: Any) -> np.ndarray:
    """The features as a matrix: of numbers if they all are, and otherwise as they are."""
    if is_pandas(x):
        numeric = all(isinstance(kind, np.dtype) and kind.kind in "biuf" for kind in x.dtypes)
        x = x.to_numpy(np.float64 if numeric else object)
    return for_numpy(x).reshape(len(x), -1)


def _is_missing(entry: Any) -> bool:
    return entry is None or type(entry).__name__ in ("NAType", "NaTType")


def _as_bytes(row: np.ndarray) -> bytes:
    if row.dtype == object and not all(isinstance(entry, int | float) for entry in row):
        return repr([x + 0.0 if isinstance(x, int | float) else x for x in row]).encode()
    # Adding 0 turns -0.0 into 0.0, and NaN has many bit patterns.
    floats = row.astype("<f8") + 0.0
    floats[np.isnan(floats)] = np.nan
    return floats.tobytes()


def _comparable(x: np.ndarray) -> np.ndarray:
    """Each entry as a number, a string or None, to compare rows by. No learner gets these."""

    def plain(entry: Any) -> Any:
        entry = entry.item() if isinstance(entry, np.generic) else entry
        if _is_missing(entry):
            return None
        if isinstance(entry, int | float | str):
            return entry
        spans = isinstance(entry, datetime.timedelta) or type(entry).__name__ in (
            "Period",
            "Interval",
        )
        if spans or isinstance(entry, numbers.Number | bytes) or hasattr(entry, "isoformat"):
            return str(entry)
        raise ValueError(f"x must hold numbers, text or dates, but holds a {type(entry).__name__}")

    return np.frompyfunc(plain, 1, 1)(x)


Packed = list | tuple | dict


def _pandas() -> Any:
    return importlib.import_module("pandas")


def _iso(entry: Any) -> tuple:
    return (entry.isoformat(),)


# By a type's name: the plain values that fix one of its instances, and what builds it from them.
_TYPES: dict[str, tuple[Callable, Callable]] = {
    "date": (_iso, datetime.date.fromisoformat),
    "time": (_iso, datetime.time.fromisoformat),
    "datetime": (_iso, datetime.datetime.fromisoformat),
    "timedelta": (lambda x: (x.days, x.seconds, x.microseconds), datetime.timedelta),
    "datetime64": (lambda x: (str(x),), np.datetime64),
    "timedelta64": (lambda x: (int(x.view("i8")), np.datetime_data(x.dtype)), np.timedelta64),
    "Decimal": (lambda x: (str(x),), decimal.Decimal),
    "Fraction": (lambda x: (str(x),), fractions.Fraction),
    "complex": (lambda x: (x.real, x.imag), complex),
    "bytes": (lambda x: (base64.b64encode(x).decode(),), base64.b64decode),
    "tuple": (tuple, lambda *x: x),
    "Timestamp": (_iso, lambda x: _pandas().Timestamp(x)),
    "Timedelta": (_iso, lambda x: _pandas().Timedelta(x)),
    "Period": (
        lambda x: (x.ordinal, x.freqstr),
        lambda count, unit: _pandas().Period(ordinal=count, freq=unit),
    ),
    "Interval": (lambda x: (x.left, x.right, x.closed), lambda *x: _pandas().Interval(*x)),
    "NAType": (lambda x: (), lambda: _pandas().NA),
    "NaTType": (lambda x: (), lambda: _pandas().NaT),
}


def packed(x: Any) -> Any:
    """The features in a file's form. It raises unless they come back from that as they are."""
    if isinstance(x, Packed):
        return x
    found = _pack(x)
    try:
        same = repr(_contents(unpacked(found))) == repr(_contents(x))
    except (TypeError, ValueError):
        same = False
    if not same:
        raise ValueError(
            "a file cannot hold the picked rows exactly, so it would load another predictor: give "
            "the columns of x plain types, such as numbers, text or dates, and certify again"
        )
    return found


def check_packed(*features: Any) -> None:
    """Raise if a file has a null in place of features, or of a part of one of their columns."""
    for x in features:
        columns = x if isinstance(x, tuple) else [x.values() if isinstance(x, dict) else [x]]
        if any(column is None or any(part is None for part in column) for column in columns):
            raise storage.DamageError("its picked rows have a null for a column")


def unpacked(x: Any) -> Any:
    if isinstance(x, list):
        return _each(_built, np.array(x, object))
    if isinstance(x, dict):
        import narwhals as nw

        with tempfile.TemporaryDirectory() as folder:
            (path := Path(folder, "rows.parquet")).write_bytes(x["parquet"].tobytes())
            return nw.read_parquet(str(path), backend=x["library"]).to_native()
    if not isinstance(x, tuple):
        return x
    pd, columns = _pandas(), []
    for name, kind, values in x:
        if isinstance(kind, tuple):
            kind = pd.CategoricalDtype(list(unpacked(kind[0])), kind[1])
        columns.append(pd.Series(unpacked(values), name=_built(name), dtype=kind))
    return pd.concat(columns, axis=1)


def _pack(x: Any) -> Any:
    if not is_frame(x):
        return _each(_plain, x).tolist() if x.dtype.kind in "OT" else x
    if not is_pandas(x):
        with tempfile.TemporaryDirectory() as folder:
            (frame := as_narwhals(x)).write_parquet(path := Path(folder, "rows.parquet"))
            return {"library": str(frame.implementation), "parquet": np.fromfile(path, np.uint8)}
    columns = []
    for name, column in x.items():
        kind: Any = str(column.dtype)
        if kind == "category":
            kind = _pack(_values(column.dtype.categories)), bool(column.dtype.ordered)
        columns.append((_plain(name), kind, _pack(_values(column))))
    return tuple(columns)


def _contents(x: Any) -> Any:
    """All that a learner could tell features apart by."""
    if not is_frame(x):
        return _each(_plain, x).tolist() if x.dtype.kind in "OT" else None
    if is_pandas(x):
        return [(name, str(column.dtype), _contents(_values(column))) for name, column in x.items()]
    return as_narwhals(x).schema, as_narwhals(x).rows()


def _values(column: Any) -> np.ndarray:
    """A pandas column. NumPy would round the integers of one that has gaps."""
    return column.to_numpy(None if isinstance(column.dtype, np.dtype) else object)


def _each(function: Callable, entries: np.ndarray) -> np.ndarray:
    return np.frompyfunc(function, 1, 1)(entries)


def _plain(entry: Any) -> Any:
    """The entry if JSON has its type, and otherwise a dict from that type's name to its parts."""
    if isinstance(entry, np.generic) and entry.dtype.kind not in "mM":
        entry = entry.item()
    if entry is None or isinstance(entry, int | float | str):
        return entry
    if (name := type(entry).__name__) not in _TYPES:
        raise ValueError(f"a file cannot hold the {name} in x: convert it, and certify again")
    return {name: list(map(_plain, _TYPES[name][0](entry)))}


def _built(entry: Any) -> Any:
    if not isinstance(entry, dict):
        return entry
    ((name, parts),) = entry.items()
    return _TYPES[name][1](*map(_built, parts))
