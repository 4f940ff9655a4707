"""Both forms of call go through one reader of rows."""

import jax
import numpy as np
import pandas as pd
import pytest

from jaxbounds._core import read_rows

NAMES = list("abcd")
X = pd.DataFrame({"u": [0.5, 1.5, 2.5, 3.5], "v": [4, 5, 6, 7]}, NAMES)
Y = pd.Series([0, 1, 2, 3], NAMES)


def labelled(x, y):
    rows = read_rows(x=x, y=y)
    return rows, (rows.x, rows.y)


def opaque(x, y):
    rows = read_rows(data=(x, y))
    return rows, rows.data


@pytest.mark.parametrize("read", [labelled, opaque])
def test_parts_are_matched_by_index_and_taken_together(read):
    rows, (x, y) = read(X, Y[::-1])
    assert (x == X.to_numpy()).all() and y.tolist() == [0, 1, 2, 3]
    assert len(rows) == 4 and rows.index.tolist() == NAMES
    assert list(rows.columns.values()) == [("u", "v"), None]
    taken = rows.take(np.array([3, 1]))
    x, y = taken.data or (taken.x, taken.y)
    assert x[:, 0].tolist() == [3.5, 1.5] and y.tolist() == [3, 1] and taken.index is None


@pytest.mark.parametrize("read", [labelled, opaque])
@pytest.mark.parametrize(
    ("x", "y", "cause"),
    [
        (X, Y[1:], "same length, but .* has 4 rows and .* has 3"),
        (X, Y.to_numpy()[1:], "same length"),
        (X, Y.set_axis(list("abce")), "do not match"),
        (X.mask(X > 6), Y, "must be finite"),
        (X, Y.astype("Int64").mask(Y > 2), "missing"),
        (X[:0], Y[:0], "empty"),
        (X, 1, "a single value"),
        ([[1, 2], [3]], [0, 1], "must all have the same length"),
    ],
)
def test_bad_rows_are_refused_with_the_cause(read, x, y, cause):
    with pytest.raises(ValueError, match=cause):
        read(x, y)


def test_traced_data_is_read_only_where_that_is_asked_for():
    assert jax.eval_shape(lambda x: read_rows(data=x, traced=True).data, np.ones(3)).shape == (3,)
    with pytest.raises(ValueError, match="must be concrete"):
        jax.eval_shape(lambda x: read_rows(data=x).data, np.ones(3))
