"""Which class each column of a trained predictor's scores stands for.

Labels here are integers. Where the user's are names, `names` lists them, and a label is a place in
that list.
"""

from typing import Any

import numpy as np

from ..._core import as_numpy, column_names, encoded, named_classes, read_table, require

_OUTPUT = "the predictor's output"


def whole(array: np.ndarray, message: str) -> np.ndarray:
    require(np.isfinite(array) & (array == np.round(array.astype(np.float64))), message)
    return array.astype(np.int64)


def predicted_labels(
    outputs: Any, count: int, seen: np.ndarray, every: np.ndarray, names: tuple | None
) -> np.ndarray:
    """A label for each of `count` rows, from a predictor that was trained on the classes `seen`."""
    headings, given = column_names(outputs), as_numpy(outputs, _OUTPUT)
    if given.shape[:1] != (count,) or given.ndim > 2:
        raise ValueError(
            f"the predictor must return a label or a vector of scores for each of {count} rows, "
            f"but returned shape {given.shape}"
        )
    if names and named_classes(given):
        return encoded(given, names, _OUTPUT).ravel()
    if given.size > count:
        # The log of a probability of 0 is a score too.
        scores = read_table(np.where(given == -np.inf, -3e38, given), _OUTPUT)
        return _columns(scores.shape[1], headings, seen, every, names)[scores.argmax(1)]
    given = read_table(given, _OUTPUT)
    if len(seen) == 1 and given.ndim == 2 and given.dtype.kind == "f" and np.ptp(given) == 0:
        # The one column of a fit that saw one class.
        return np.full(count, seen[0])
    labels = whole(given, "the predictor must return integer labels: threshold a single score")
    if names:
        unclear = not np.array_equal(_sorted(seen, names), np.arange(len(names)))
    else:
        foreign = every[0] != 0 and not np.isin(labels, every).all()
        unclear = foreign and labels.min() >= 0 and labels.max() < len(seen)
    if unclear:
        raise ValueError(
            "the predictor seems to return the numbers of columns, where y holds "
            f"{names or every.tolist()!r:.100}: return the labels themselves, or all the scores"
        )
    return labels.ravel()


def for_loss(outputs: Any, trained_on: np.ndarray, every: np.ndarray, names: tuple | None) -> Any:
    """Outputs for a user's loss, which may look a label up among their columns."""
    labelled = trained_on.dtype.kind in "biu" and trained_on.size == len(trained_on)
    if not labelled or isinstance(outputs, dict | tuple) or np.ndim(outputs) != 2:
        return outputs
    seen, width = np.unique(trained_on), np.shape(outputs)[1]
    if width == len(seen) < len(every) and (width > 1 or names):
        raise ValueError(
            f"a run saw only {width} of the {len(every)} classes, and its scores have no column "
            "for the others, so the loss would read the wrong one: return a column for every class"
        )
    if not names or width != len(names):
        return outputs
    columns = _columns(width, column_names(outputs), seen, every, names)
    return as_numpy(outputs, _OUTPUT)[:, np.argsort(columns)]


def _columns(
    width: int, headings: Any, seen: np.ndarray, every: np.ndarray, names: tuple | None
) -> np.ndarray:
    """The label of each column."""
    if headings is not None and set(headings) <= set(names or every.tolist()):
        return encoded(headings, names, _OUTPUT) if names else np.asarray(headings, np.int64)
    for labels in (seen, every):
        if width == len(labels):
            return _sorted(labels, names)
    if not names and every[0] >= 0 and every[-1] < width:
        return np.arange(width)
    raise ValueError(
        f"the predictor's scores have {width} columns, but it was trained on {len(seen)} of the "
        f"classes {names or every.tolist()!r:.100}: return a column for each, sorted, or labels"
    )


def _sorted(labels: np.ndarray, names: tuple | None) -> np.ndarray:
    """The labels in the order of their names, which a pandas Categorical need not follow."""
    return labels if names is None else labels[np.argsort([names[label] for label in labels])]
