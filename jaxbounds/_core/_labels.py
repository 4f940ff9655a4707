"""Matching pandas objects by their labels. pandas is never imported."""

from typing import Any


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
    raise ValueError(
        f"the labels of {name}, {own.tolist()!r:.60}, do not match those of {other}, "
        f"{labels.tolist()!r:.60}: reindex it, or pass .to_numpy() to match by position"
    )


def _counts(labels: Any) -> bool:
    return (getattr(labels, "start", None), getattr(labels, "step", None)) == (0, 1)
