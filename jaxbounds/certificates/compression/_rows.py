"""The features of picked rows, as a file holds them.

In a file every entry keeps its type. A NumPy array of numbers stays as it is, and one of objects
becomes a list. A pandas frame becomes a tuple of columns, and any other frame a dict that holds its
Parquet file.
"""

import base64
import datetime
import decimal
import fractions
import importlib
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ..._core import (
    as_narwhals,
    is_frame,
    is_pandas,
    storage,
)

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
