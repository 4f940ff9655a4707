"""The labels of a space's points, kept so that a law that is given later can be matched to them."""

from typing import Any

import numpy as np

from .._core import labels_of

Labels = tuple[int | float | str, ...] | None


def read_labels(value: Any) -> Labels:
    """The labels of a pandas object's points, as plain values that a file can hold."""
    labels = labels_of(value)
    if labels is None:
        return None
    return tuple(x if type(x) in (int, float, str) else str(x) for x in labels.tolist())


def labels_of_square(matrix: Any) -> Labels:
    """Those of the rows, or of the columns if the rows are only numbered."""
    rows = read_labels(matrix)
    return read_labels(matrix.T) if rows is not None and _numbered(rows) else rows


def order_of(law: Labels, points: Labels) -> np.ndarray | slice:
    """The index that puts a law in the order of the points. The rules are those of `aligned`."""
    if law is None or points is None or law == points:
        return slice(None)
    places = {label: place for place, label in enumerate(law)}
    if len(places) == len(law) and places.keys() == set(points):
        return np.array([places[label] for label in points])
    if any(_numbered(a) and not isinstance(b[0], int) for a, b in ((law, points), (points, law))):
        return slice(None)
    raise ValueError(
        f"the labels of law, {list(law)!r:.60}, do not match those of the space, "
        f"{list(points)!r:.60}: reindex it, or pass .to_numpy() to match by position"
    )


def _numbered(labels: tuple) -> bool:
    return labels == tuple(range(len(labels)))
