"""Matching pandas objects by their labels. pandas is never imported."""

from typing import Any

import numpy as np

# Labels that an object keeps, so that an argument that comes later can be matched to them.
Labels = tuple | None


def labels_of(value: Any, axis: int = 0) -> Any:
    """The labels along an axis of a Series or a DataFrame, and None for anything else."""
    axes = value.axes if hasattr(value, "iloc") else ()
    return axes[axis] if -len(axes) <= axis < len(axes) else None


def aligned(value: Any, labels: Any, name: str, other: str, axis: int = 0) -> Any:
    """`value`, with an axis in the order of `labels`, which are those of the argument `other`.

    It is returned as it is unless both have labels. Different sets of labels are refused, except
    that 0, 1, 2, ... beside names counts as no labels.
    """
    own = labels_of(value, axis)
    if own is None or labels is None or own.equals(labels):
        return value
    if own.is_unique and labels.is_unique and len(own) == len(labels):
        order = own.get_indexer(labels)
        if (order >= 0).all():
            return value.take(order, axis=axis % value.ndim)
    if any(_counts(a) and b.dtype.kind not in "iu" for a, b in ((own, labels), (labels, own))):
        return value
    raise _mismatch(own.tolist(), labels.tolist(), name, other)


def names_of(*values: Any, axis: int = 0) -> Labels:
    """The labels of the first value that has any, as a tuple that a file can hold.

    Names are preferred to the 0, 1, 2, ... that pandas gives by default.
    """

    def plain(label: Any) -> Any:
        if isinstance(label, tuple):
            return tuple(map(plain, label))
        return label if isinstance(label, int | float | str) else str(label)

    indexes = (labels_of(value, axis) for value in values)
    found = [plain(tuple(x.tolist())) for x in indexes if x is not None]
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


def _mismatch(own: list, wanted: list, name: str, other: str) -> ValueError:
    return ValueError(
        f"the labels of {name}, {own!r:.60}, do not match those of {other}, {wanted!r:.60}: "
        "reindex it, or pass .to_numpy() to match by position"
    )


def _numbered(labels: tuple) -> bool:
    return labels == tuple(range(len(labels)))


def _counts(labels: Any) -> bool:
    return (getattr(labels, "start", None), getattr(labels, "step", None)) == (0, 1)
