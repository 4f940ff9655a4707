"""Copies of rows are refused, and the repeats of discrete data are not."""

import numpy as np
import pytest

import jaxbounds as jb
from jaxbounds.measures import refuse_copies, row_hashes, share_rows

ROWS = np.random.default_rng(0).dirichlet([1, 1, 1], 200)


@pytest.mark.parametrize(
    "read",
    [
        lambda rows: jb.tails.ObservedProblem([1, 0, 0], rows.T, loss_range=(0, 1)),
        lambda rows: jb.SampledProblem.from_posteriors(rows, 5, loss_range=(0, 1)),
        lambda rows: jb.SampledProblem.from_posteriors((rows, 1.0), 5, loss_range=(0, 1)),
        lambda rows: jb.concentration.diameter_confidence_bound(rows, metric_diameter=2, delta=0.1),
    ],
)
def test_a_table_that_was_repeated_is_refused(read):
    with pytest.raises(ValueError, match="sets of 3 exact copies"):
        read(np.random.default_rng(0).permutation(np.tile(ROWS, (3, 1))))


@pytest.mark.parametrize("atoms", [2, 70, 1000, 30_000])
@pytest.mark.parametrize("sizes", [(1000, 1000), (100, 20_000)])
def test_independent_draws_of_a_discrete_law_pass(atoms, sizes):
    rng = np.random.default_rng(0)
    for _ in range(10):
        first, second = (rng.integers(atoms, size=size) for size in sizes)
        refuse_copies(first, "rows")
        assert not share_rows(row_hashes(first), row_hashes(second))


def test_shared_rows_count_from_a_chance_of_e_to_the_minus_40():
    # 2^-58 < e^-40 < 2^-57.
    hashes = row_hashes(ROWS)
    assert share_rows(hashes[:100], hashes[42:]) and not share_rows(hashes[:100], hashes[43:])
