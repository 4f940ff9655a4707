"""Putting the axes that several arguments share into one order."""

from typing import Any

from .._core import aligned, labels_of


def in_one_order(**named: tuple[Any, ...]) -> list[Any]:
    """The values of `name=(value, *axes)`, with those axes in the order of the first labels met.

    Values without labels are returned as they are, and labels that do not match are refused.
    """
    values, seen = [], []
    for name, (value, *axes) in named.items():
        for axis in axes:
            # Each earlier argument is consulted, since the first may only count 0, 1, 2, ...
            for other, labels in seen:
                value = aligned(value, labels, name, other, axis, square=len(axes) == 2)
            seen.append((name, labels_of(value, axis)))
        values.append(value)
    return values
