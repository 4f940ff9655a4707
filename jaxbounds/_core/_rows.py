"""Reading features, targets and class labels as users have them."""

from typing import Any

import numpy as np

from ._devices import refuse_rows
from ._frames import aligned, column_names, is_pandas, labels_of, order_of, take_along
from ._inputs import for_numpy, is_traced, read, refuse_missing

_INT32 = np.iinfo(np.int32)
_MISSING = "y has missing labels: drop those rows"


def as_numpy(values: Any, name: str) -> np.ndarray:
    if is_traced(values):
        raise ValueError(f"{name} must be concrete: this function cannot run under jit or vmap")
    refuse_rows(values, name)
    values = for_numpy(values)
    # A long list of numbers has no mask, and is slow to walk through.
    rows = values if isinstance(values, list | tuple) else [values]
    refuse_missing([row for row in rows if not isinstance(row, list | str)], name)
    try:
        return np.asarray(values)
    except ValueError:
        return read(values, name)


def read_table(values: Any, name: str) -> np.ndarray:
    """Finite numbers with a row for each example. Integers stay as they are, to save memory."""
    array = as_numpy(values, name)
    if array.dtype.kind not in "biu" or array.size == 0:
        array = read(array, name)
    if array.ndim == 0:
        raise ValueError(f"{name} must have a row for each example, but is a single value")
    if not max(-float(array.min()), float(array.max())) <= float(np.finfo(np.float32).max):
        raise ValueError(f"{name} must be finite in float32, but holds NaN or inf")
    return array


def paired(x: Any, y: Any) -> Any:
    """`y` in the order of the rows of `x`, where both have an index."""
    if labels_of(x) is not None and labels_of(y) is not None:
        check_lengths(x, y)
    return aligned(y, labels_of(x), "y", "x")


def check_lengths(x: Any, y: Any) -> None:
    if len(x) != len(y):
        raise ValueError(f"x and y must have the same length, but have {len(x)} and {len(y)}")


def common_index(*parts: Any) -> Any:
    """The pandas index of rows whose parts are matched already: one that repeats, if any does."""
    indexes = [labels for labels in map(labels_of, parts) if labels is not None]
    return min(indexes, key=lambda labels: labels.is_unique, default=None)


def columns_of(table: Any) -> tuple | None:
    """A data frame's column labels, in a form that a file can hold."""
    names = column_names(table)
    return None if names is None else tuple(map(_plain, names))


def in_columns(table: Any, columns: tuple | None, name: str) -> Any:
    """The table with its columns in this order, where both have labels."""
    own, what = columns_of(table), f"the columns of {name}"
    if own and columns and len(own) != len(columns):
        raise ValueError(
            f"{what}, {list(own)!r:.60}, do not match those of the data certified, "
            f"{list(columns)!r:.60}"
        )
    order = order_of(own, columns, what, "the data certified")
    return table if order is None else take_along(table, order, 1)


def _plain(label: Any) -> Any:
    return label if isinstance(label, bool | int | float | str) else str(label)


def fits_int32(array: np.ndarray) -> bool:
    whole = array.dtype.kind in "biu"
    return whole and _INT32.min <= int(array.min()) and int(array.max()) <= _INT32.max


def narrowed(targets: np.ndarray) -> np.ndarray:
    return targets.astype(np.int32 if fits_int32(targets) else np.float32)


def named_classes(y: Any, count: int | None = None) -> tuple | None:
    """The classes that the labels name, in order, or None if each label is its class's position.

    Numbers are positions, unless they are `count` distinct integers that do not count from 0. A
    Categorical gives its categories, unless they already number `count` classes from 0.
    """
    if is_pandas(y) and y.ndim == 2 and y.shape[1] == 1:
        y = y.iloc[:, 0]
    categories: Any = getattr(getattr(y, "dtype", None), "categories", None)
    # The categories of other libraries are no pandas Index, and their labels are read as text.
    if not hasattr(categories, "tolist"):
        labels = as_numpy(y, "y")
        names = labels.ravel().tolist() if labels.dtype.kind in "OSTU" else []
        if not any(isinstance(name, str | bytes) for name in names):
            return None if count is None else _numbered_classes(labels, count)
        if not all(isinstance(name, str | bytes) for name in names):
            raise ValueError(f"{_MISSING}, and do not mix names with numbers")
        return tuple(sorted(set(map(_text, names))))
    numeric = categories.dtype.kind in "biuf"
    if numeric and (count is None or set(as_numpy(y, "y").tolist()) <= set(range(count))):
        return None
    present = set(map(_text, as_numpy(y, "y").tolist()))
    classes = tuple(map(_text, categories.tolist()))
    # Filtering a table leaves its unused categories behind.
    return classes if len(classes) == count else tuple(c for c in classes if c in present)


def _numbered_classes(labels: np.ndarray, count: int) -> tuple | None:
    values = np.unique(read_table(labels, "y") if labels.dtype.kind not in "iu" else labels)
    whole = len(values) == count and np.all(values == np.round(values))
    if not whole or (values[0] == 0 and values[-1] == count - 1):
        return None
    return tuple(int(value) for value in values.tolist())


def _text(label: Any) -> Any:
    return label.decode() if isinstance(label, bytes) else _plain(label)


def encoded(labels: Any, classes: tuple, name: str) -> np.ndarray:
    """The position of each label among the classes."""
    labels, positions = as_numpy(labels, name), {label: i for i, label in enumerate(classes)}
    try:
        codes = [positions[_text(label)] for label in labels.ravel().tolist()]
    except KeyError as error:
        label = error.args[0]
        message = f"{name} holds {label!r}, which is none of the classes {classes!r:.200}"
        raise ValueError(_MISSING if label != label or label == "<NA>" else message) from None
    return np.reshape(np.array(codes, np.int32), labels.shape)


def read_labels(y: Any, count: int, classes: tuple | None) -> np.ndarray:
    """Class numbers for a model with `count` classes."""
    y = read_table(y if classes is None else encoded(y, classes, "y"), "y")
    if y.size != len(y):
        raise ValueError(
            f"y must hold one integer label for each example, but its shape is {y.shape}: "
            "take the argmax of one-hot rows, or pass loss= for other targets"
        )
    if classes is not None and len(classes) != count:
        raise ValueError(
            f"y must have the model's {count} classes, but has {len(classes)}, {classes!r:.200}: "
            "change the model's outputs, or pass a pandas Categorical that lists every class"
        )
    y = y.reshape(-1).astype(np.float64)
    wrong = (y < 0) | (y >= count) | (y != np.round(y))
    if wrong.any():
        raise ValueError(
            f"y must hold labels from 0 to {count - 1}, or {count} distinct integers, as the model "
            f"has {count} classes, but holds {len(np.unique(y))} values with {y[wrong][0]:g} among "
            "them: change the model's outputs, or pass a pandas Categorical that lists every class"
        )
    return y.astype(np.int32)
