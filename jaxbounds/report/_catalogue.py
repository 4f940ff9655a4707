"""Every bound that `compare` runs and the contract test covers: a line for each kind of problem."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from .. import bounds, circle, finite, gaussian, suprema, tails, training
from ..bounds import Bound, Problem, Row, check_bound

Bounds = Mapping[str, Bound] | Iterable[Bound | Row]

# The rows that several kinds of problem share come first.
ROWS_BY_KIND = (
    bounds.ROWS,
    finite.ROWS,
    gaussian.ROWS,
    circle.ROWS,
    training.ROWS,
    tails.ROWS,
    suprema.ROWS,
)
CATALOGUE: tuple[Row, ...] = tuple(row for rows in ROWS_BY_KIND for row in rows)
_NUMBERED = re.compile(r"\((Theorem|Corollary|equation) \d")
_SOURCE = "Theorems, corollaries and equations are numbered as in Chu and Raginsky (2023)."


def listed_for(problem: Problem) -> list[Row]:
    has_view = type(problem).per_sample is not Problem.per_sample
    return [
        row
        for row in CATALOGUE
        if isinstance(problem, row.only)
        and not (problem._own_rows and object in row.only)
        and row.bound._applies_to(problem)
        and (has_view or not row.per_sample)
    ]


def notes_of(row: Row) -> list[str]:
    numbered = _NUMBERED.search(row.label) and any(row is own for own in CATALOGUE)
    return [note for note in (numbered and _SOURCE, row.note) if note]


def labelled_rows(given: Any) -> list[Row]:
    """A user's bounds as rows. Those that come without a label are labelled by their repr."""
    if isinstance(given, Mapping):
        rows = [Row(str(label), bound) for label, bound in given.items()]
    else:
        listed = given if isinstance(given, Iterable) else [given]
        rows = [x if isinstance(x, Row) else Row(_label(x), x) for x in listed]
    for row in rows:
        check_bound(row.bound)
    return rows


def _label(bound: Any) -> str:
    return " ".join(repr(bound).split()).removesuffix("()")
