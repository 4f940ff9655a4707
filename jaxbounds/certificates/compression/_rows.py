"""Rows for a learner of any framework: numbers, text or a data frame, identified by content."""

import dataclasses
import datetime
import functools
import hashlib
import numbers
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
        return entries if entries.dtype.kind in "biuf" else _plain(entries)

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


def _plain(x: np.ndarray) -> np.ndarray:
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
