import jax
import numpy as np
import pandas as pd
import pytest

from jaxbounds._core import aligned, labels_of, read, read_key, seed_for


def test_a_seed_and_both_kinds_of_key_are_one_key():
    same = [7, np.int64(7), jax.random.key(7), jax.random.PRNGKey(7)]
    assert len({tuple(seed_for(key, "draws")) for key in same}) == 1
    assert tuple(seed_for(7, "draws")) != tuple(seed_for(7, "split"))


@pytest.mark.parametrize("key", [0.5, "0", [1, 2, 3], np.zeros((2, 2), np.uint32)])
def test_what_is_no_key_is_refused_by_name(key):
    with pytest.raises(ValueError, match="key must be one"):
        read_key(key)


def test_labels_are_aligned_or_refused():
    loss = pd.DataFrame(np.eye(2), columns=["a", "b"])
    columns = labels_of(loss, 1)
    assert aligned(pd.Series({"b": 0.9, "a": 0.1}), columns, "p", "loss").tolist() == [0.1, 0.9]
    assert aligned(pd.Series([0.9, 0.1]), columns, "p", "loss").tolist() == [0.9, 0.1]
    assert aligned(pd.Series({1: 0.9, 0: 0.1}), loss.index, "p", "loss").tolist() == [0.1, 0.9]
    with pytest.raises(ValueError, match="labels of p"):
        aligned(pd.Series({"b": 0.9, "c": 0.1}), columns, "p", "loss")


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        (np.ma.masked_equal([1.0, -999], -999), "masked"),
        ([np.ma.masked_equal([1.0, -999], -999)], "masked"),
        (pd.Series(pd.to_timedelta([1, None], unit="s")), "NaT"),
        (pd.DataFrame({"t": pd.to_datetime(["2020-01-01", None])}), "NaT"),
    ],
)
def test_missing_values_are_refused(value, cause):
    with pytest.raises(ValueError, match=cause):
        read(value, "x")
