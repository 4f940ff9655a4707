"""What counts as a number, and its exact value.

A time is a number of seconds, since 1970 for a date, whatever unit NumPy or pandas stores it in.
Text is never a number, and neither is a missing value. pandas is never imported.
"""

import datetime
from fractions import Fraction
from typing import Any

import jax
import numpy as np
from scipy import sparse

from ._frames import as_array, is_frame, is_pandas

# Float64 holds every integer below this.
EXACT_INTEGERS = 2.0**53
_TIMES = (datetime.date, datetime.timedelta, np.datetime64, np.timedelta64)
_SECONDS = {"W": 604_800, "D": 86_400, "h": 3600, "m": 60, "s": 1} | {
    f"{prefix}s": Fraction(1, 1000**k) for k, prefix in enumerate("munpfa", 1)
}


def refuse_missing(value: Any, name: str) -> None:
    """Raise on what NumPy would convert wrongly: masked entries, NA, NaT and sparse matrices."""
    for leaf in jax.tree.leaves(value):
        if isinstance(leaf, float | int):
            continue
        if sparse.issparse(leaf):
            raise ValueError(f"{name} is a sparse matrix: pass its .toarray()")
        if np.ma.is_masked(leaf):
            raise ValueError(f"{name} has masked entries: drop or fill them")
        if _has_gaps(leaf):
            raise ValueError(f"{name} has a missing value (NA, NaT or None): drop or fill it")


def for_numpy(value: Any) -> Any:
    """`value` as NumPy reads it rightly: a tensor of any device and dtype, or any data frame."""
    if is_frame(value) and not is_pandas(value):
        return as_array(value)
    if not hasattr(value, "detach"):
        return value
    tensor = value.detach().cpu()
    return tensor.float() if "bfloat" in str(getattr(tensor, "dtype", "")) else tensor


def _has_gaps(leaf: Any) -> bool:
    kind = getattr(getattr(leaf, "dtype", None), "kind", "")
    if hasattr(leaf, "isna"):
        absent = np.asarray(leaf.isna())
        return bool(absent.any()) and _any_missing(np.asarray(leaf.astype(object))[absent])
    if kind in ("m", "M"):
        return bool(np.isnat(leaf).any())
    return _any_missing(np.ravel(leaf) if kind == "O" else [leaf])


def _any_missing(entries: Any) -> bool:
    return any(kind.__name__ in ("NAType", "NaTType", "NoneType") for kind in {*map(type, entries)})


def as_floats(array: np.ndarray) -> np.ndarray:
    """The array in float64. A TypeError says why it holds no real numbers."""
    if array.dtype.kind in "mM":
        ticks, unit = _ticks(array)
        whole, rest = np.divmod(ticks, unit.denominator)
        return np.asarray((whole + rest / unit.denominator) * unit.numerator)
    kinds = {*map(type, array.flat)} if array.dtype == object else {array.dtype.type}
    if any(issubclass(kind, str | bytes) for kind in kinds):
        text = next((x for x in array.ravel().tolist() if isinstance(x, str | bytes)), "")
        raise TypeError(f"it holds text, such as {text!r:.60}: encode it, or convert it to numbers")
    if array.dtype == object and _any_missing(array.flat):
        raise TypeError("it has a missing value (NA, NaT or None)")
    if any(issubclass(kind, complex | np.complexfloating) for kind in kinds):
        raise TypeError("it holds complex numbers")
    if any(issubclass(kind, _TIMES) for kind in kinds):
        array = np.vectorize(_exact, [object])(array)
    return array.astype(np.float64)


def differences(value: Any, origin: int | None = None) -> np.ndarray:
    """Finite, concrete numbers less the one at `origin`, or the least, rounded only at the end."""
    counts, unit = _counts(value)
    start = counts.min() if origin is None else counts[origin]
    with np.errstate(over="ignore"):
        return 2 * _halves(counts - start, unit)


def keeps_gaps(value: Any, floats: np.ndarray, tolerance: float = 1e-9) -> bool:
    """Whether `floats`, which are `value` in float64, keep its differences to a relative error."""
    counts, unit = _counts(value)
    distinct, places = np.unique(counts, return_index=True)
    kept = np.diff(floats.ravel()[places] / 2)
    return np.allclose(kept, _halves(np.diff(distinct), unit), rtol=tolerance, atol=0)


def _halves(counts: np.ndarray, unit: Fraction) -> np.ndarray:
    # Half the difference of two floats cannot overflow.
    return np.array(counts * unit.numerator / (2 * unit.denominator), np.float64)


def _counts(value: Any) -> tuple[np.ndarray, Fraction]:
    """The numbers as exact multiples of a unit."""
    array = np.asarray(value)
    if array.dtype.kind in "mM":
        ticks, unit = _ticks(array)
        return ticks.astype(object), unit
    if array.dtype.kind in "iu":
        return array.astype(object), Fraction(1)
    # From `value` again, since integers beside floats were rounded just now.
    entries = np.asarray(value.astype(object) if hasattr(value, "iloc") else value, object)
    return np.vectorize(_exact, [object])(entries), Fraction(1)


def may_be_rounded(value: Any, floats: np.ndarray) -> bool:
    """Whether `floats`, which are `value` in float64, may have lost some of its differences."""
    dtype = np.asarray(value).dtype
    if dtype.kind in "mMO" or dtype.itemsize > 8:
        return True
    stored = {getattr(x, "kind", "") for x in np.ravel(getattr(value, "dtypes", ()))}
    floating = stored == {"f"} or (hasattr(value, "dtype") and dtype.kind not in "iu")
    return not floating and bool(np.abs(floats).max() >= EXACT_INTEGERS)


def _ticks(times: np.ndarray) -> tuple[np.ndarray, Fraction]:
    """The times as integers, and the seconds in one."""
    if np.isnat(times).any():
        raise TypeError("it has a missing value (NaT)")
    if times.dtype.kind == "M" and np.datetime_data(times.dtype)[0] in ("Y", "M"):
        times = times.astype("datetime64[D]")
    unit, count = np.datetime_data(times.dtype)
    if unit not in _SECONDS:
        raise TypeError(f"{times.dtype} is no fixed number of seconds")
    return times.astype(np.int64), Fraction(count * _SECONDS[unit])


def _exact(entry: Any) -> Any:
    if isinstance(entry, _TIMES):
        if hasattr(entry, "to_numpy"):
            entry = entry.to_numpy()  # pyright: ignore
        elif isinstance(entry, datetime.datetime) and entry.tzinfo is not None:
            entry = entry.astimezone(datetime.UTC).replace(tzinfo=None)
        span = isinstance(entry, datetime.timedelta | np.timedelta64)
        ticks, unit = _ticks(np.asarray(entry, "timedelta64" if span else "datetime64"))
        return int(ticks) * unit
    entry = entry.item() if isinstance(entry, jax.Array | np.ndarray | np.generic) else entry
    return Fraction(*entry.as_integer_ratio()) if abs(entry) < np.inf else entry
