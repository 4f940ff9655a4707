"""What a data set shows against independent rows: copies, and features scaled on those rows.

A certificate needs independent rows. Equal rows may be independent draws that agree by chance, or
copies of one draw. Nothing in the data tells the two apart, so the user must say.
"""

from typing import Any, Literal

import jax
import numpy as np

from .._core import column_names, refuse_memory

Copies = Literal["independent", "merge"] | None

# The share of the rows that may repeat an earlier one without a word from the user.
_FEW = 0.01
# Identifiers are left out only if so many columns remain, and are told only among so many rows.
_OTHER_COLUMNS, _LEAST_ROWS = 5, 20
_TARGETS = {"y", "label", "labels", "target", "targets"}
_ASSUMPTIONS = {
    "independent": "rows that are equal are independent draws, and no copies of one another",
    "merge": "rows that were equal were copies of one draw, and only the first was kept",
}


def rows_to_keep(n: int, features: list, index: Any, copies: Copies) -> np.ndarray:
    """The positions of the rows to certify, in order: all of them, unless `copies` is "merge".

    A row is a copy if it repeats an earlier one's `features`, which are arrays of n rows, or its
    label in a pandas `index`. The targets are no part of that: copies may have noisy ones.
    """
    if not (copies is None or (isinstance(copies, str) and copies in _ASSUMPTIONS)):
        raise ValueError(f'copies must be "independent" or "merge", but is {copies!r:.60}')
    if copies == "independent":
        return np.arange(n)
    size = sum(x.nbytes for x in features)
    refuse_memory(3 * size, "looking for copies of rows", "pass fewer rows", on_host=True)
    columns, without_ids = _without_identifiers([np.asarray(x).reshape(n, -1) for x in features])
    equal = _repeats(columns) if columns else np.zeros(n, bool)
    relabelled = np.zeros(n, bool) if index is None else index.duplicated()
    if copies == "merge":
        return np.flatnonzero(~(equal | relabelled))
    mend = (
        'copies="merge" to keep one of each if they come from oversampling, a join or repeated '
        "records"
    )
    if equal.sum() > _FEW * n:
        but = ", a column of identifiers aside," * without_ids
        raise ValueError(
            f"in their features{but} {equal.sum()} of the {n} rows are exact copies of "
            'others, and a certificate needs independent rows. Pass copies="independent" if they '
            f"are equal by chance, as with a few discrete features, or {mend}"
        )
    if (count := (equal | relabelled).sum()) > _FEW * n:
        raise ValueError(
            f"{count} of the {n} rows repeat the index of others, as copies do, and a certificate "
            "needs independent rows. Call reset_index(drop=True) if they are different draws, as "
            f"after a concat, or pass {mend}"
        )
    return np.arange(n)


def features_of(rows: Any, data: Any) -> list[np.ndarray]:
    """The features, as tables, of a pytree of `rows` that was read from `data`.

    An array or a column that is named as a target is left out. Rows do not otherwise say which
    part is one, so only what is narrow beside the rest is taken for it.
    """
    pairs, structure = jax.tree.flatten_with_path(rows)
    tables = [np.reshape(x, (len(x), -1)) for _, x in pairs]
    keys = [jax.tree_util.keystr(path[-1:], simple=True) for path, _ in pairs]
    names = map(column_names, structure.flatten_up_to(data))
    targets = [
        np.array([str(x).lower() in _TARGETS for x in columns or [key] * table.shape[1]])
        for key, columns, table in zip(keys, names, tables, strict=True)
    ]
    if any(x.any() for x in targets) and not all(x.all() for x in targets):
        return [
            table[:, ~mask] for table, mask in zip(tables, targets, strict=True) if not mask.all()
        ]
    if len(tables) == 1:
        return [tables[0][:, :-1]] if tables[0].shape[1] > _OTHER_COLUMNS else tables
    # Labels that are one-hot must not be all that remains.
    widths = [0 if _is_one_hot(x) else x.shape[1] for x in tables]
    if isinstance(rows, tuple | list):
        last, widest = tables[-1].shape[1], max(widths[:-1])
        is_real = bool(np.any(tables[np.argmax(widths[:-1])][:100] % 1.0))
        if widest > last or (widest == last and is_real):
            tables, widths = tables[:-1], widths[:-1]
    if sum(x for x in widths if x > 1) >= _OTHER_COLUMNS:
        return [x for x in tables if x.shape[1] > 1]
    return tables


def _is_one_hot(table: np.ndarray) -> bool:
    return bool(np.isin(table[:100], (0, 1)).all() and (table[:100].sum(1) == 1).all())


def _without_identifiers(tables: list[np.ndarray]) -> tuple[list[np.ndarray], bool]:
    """The tables less their columns of all-distinct integers or text, and whether any went."""
    marks = [_identifiers(x) for x in tables]
    if not any(x.any() for x in marks) or sum((~x).sum() for x in marks) < _OTHER_COLUMNS:
        return tables, False
    return [x[:, ~mark] for x, mark in zip(tables, marks, strict=True)], True


def _identifiers(table: np.ndarray) -> np.ndarray:
    def counts(column: np.ndarray) -> bool:
        entries = column.tolist()
        whole = all(x.is_integer() for x in entries if isinstance(x, float))
        return whole and len(set(entries)) == len(entries)

    marks = np.full(table.shape[1], len(table) >= _LEAST_ROWS)
    if table.dtype.kind in "biuf":
        # The first rows rule most columns out, all at one time.
        first = np.sort(table[:512], axis=0)
        marks &= (first[1:] != first[:-1]).all(0) & (np.floor(1.0 * first) == first).all(0)
    for i in np.flatnonzero(marks):
        marks[i] = counts(table[:512, i]) and counts(table[:, i])
    return marks


def _repeats(tables: list[np.ndarray]) -> np.ndarray:
    """Which rows equal an earlier one in all the tables."""
    if len(tables) > 1:
        tables = [np.stack([np.unique(_as_bytes(x), return_inverse=True)[1] for x in tables], 1)]
    repeats = np.ones(len(tables[0]), bool)
    repeats[np.unique(_as_bytes(tables[0]), return_index=True)[1]] = False
    return repeats


def copies_assumptions(copies: Copies) -> tuple[str, ...]:
    """What a record must list as assumed."""
    return () if copies is None else (_ASSUMPTIONS[copies],)


def _as_bytes(rows: np.ndarray) -> np.ndarray:
    """One sortable value for each row, equal where the rows are."""
    if rows.size == 0:
        return np.zeros(len(rows))
    if rows.dtype.kind in "OT":
        return np.array([repr(row) for row in rows.tolist()], dtype=object)
    if rows.dtype.kind == "f":
        rows = rows + 0  # Turns -0.0 into 0.0.
    rows = np.ascontiguousarray(rows)
    return rows.view(f"V{rows[0].nbytes}")[:, 0]


# Among fewer rows a mean and a variance may be met by design or by chance.
_LEAST_SCALED_ROWS = 30
# So many columns of each table are looked at.
_COLUMNS = 64
# Independent rows miss the true mean and variance by about 1 / sqrt(n). This is a share of that.
_CLOSE = 1e-3


def check_unscaled(features: list) -> None:
    """Raise if columns have a mean of exactly 0 and a variance of exactly 1."""
    for table in map(np.asarray, features):
        table = table.reshape(n := len(table), -1)
        if table.dtype == object:
            table = table[:, [all(isinstance(x, float) for x in column) for column in table.T]]
        if table.dtype.kind not in "fO" or n < _LEAST_SCALED_ROWS or not table.size:
            continue
        columns = table[:, :: -(-table.shape[1] // _COLUMNS)].astype(np.float64)
        close = _CLOSE / n**0.5
        with np.errstate(all="ignore"):
            centred = columns[:, np.abs(columns.mean(0)) < close]
        squares = np.square(centred).sum(0)
        unit = np.minimum(np.abs(squares / n - 1), np.abs(squares / (n - 1) - 1)) < close
        # Equally many signs of each kind have those moments too.
        if (unit & (np.abs(centred) != 1).any(0)).any():
            raise ValueError(
                f"the features have a mean of exactly 0 and a variance of exactly 1 on these {n} "
                "rows, so their scaler has seen the rows, which are then not independent. Scale "
                "by constants that you fix, or by the statistics of rows that you do not certify. "
                "For certify_compression, put the scaler inside the pipeline"
            )
