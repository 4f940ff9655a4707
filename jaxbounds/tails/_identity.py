"""Which samples a bound's arguments were fitted on."""

import hashlib
from typing import Any

import numpy as np

from .._core import is_traced

# Whatever the law, an independent sample repeats a table of this entropy with a chance of e^-40.
_LEAST_ENTROPY = 40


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
