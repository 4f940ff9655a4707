"""Which hypotheses a bound's arguments are about, and which samples they were fitted on."""

import hashlib
from typing import Any

import numpy as np

from .._core import is_traced, labels_of

Labels = tuple | None

# Whatever the law, an independent sample repeats a table of this entropy with a chance of e^-40.
_LEAST_ENTROPY = 40


def names_of(*values: Any) -> Labels:
    """The row labels of the first value that has any, as a tuple that a file can hold.

    Names are preferred to the 0, 1, 2, ... that pandas gives by default.
    """

    def plain(label: Any) -> Any:
        if isinstance(label, tuple):
            return tuple(map(plain, label))
        return label if isinstance(label, int | float | str) else str(label)

    found = [plain(tuple(x.tolist())) for x in map(labels_of, values) if x is not None]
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
    if len(own) != len(wanted) or any(_counts(a) and not isinstance(b[0], int) for a, b in pairs):
        return None
    raise ValueError(
        f"the labels of {name}, {list(own)!r:.60}, do not match those of {other}, "
        f"{list(wanted)!r:.60}: reindex it, or pass .to_numpy() to match by position"
    )


def fingerprint(table: Any) -> str | None:
    """A hash of concrete losses [W, n], in any order of the hypotheses.

    It is None if an independent sample could have the same losses by chance.
    """
    if table is None or is_traced(table):
        return None
    table = np.asarray(table, np.float64)
    counts = np.unique([hash(column.tobytes()) for column in table.T], return_counts=True)[1]
    if counts @ np.log(counts.sum() / counts) < _LEAST_ENTROPY:
        return None
    rows = sorted(hashlib.sha256(row.tobytes()).digest() for row in table)
    return hashlib.sha256(b"".join(rows)).hexdigest()[:32]


def _counts(labels: tuple) -> bool:
    return labels == tuple(range(len(labels)))
