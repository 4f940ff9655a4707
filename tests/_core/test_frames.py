"""A frame with no index is matched by its columns' names, as a pandas frame is."""

import datetime
import sys

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest

import jaxbounds as jb
from jaxbounds._core import aligned, labels_of, read
from jaxbounds.concentration._finite import read_metric_points

NAMES, ORDER = list("abc"), [2, 0, 1]
SHUFFLED = [NAMES[i] for i in ORDER]
LAW, LINE = np.array([0.6, 0.3, 0.1]), np.array([0.0, 1.0, 3.0])
METRIC = abs(LINE - LINE[:, None])
ROWS = np.random.default_rng(0).dirichlet([1, 1, 1], 16)
PRIOR = pd.Series(LAW, NAMES).iloc[ORDER]


def frame(table, names=NAMES):
    return pl.DataFrame(table, names, orient="row")


def moved(matrix):
    return frame(matrix[np.ix_(ORDER, ORDER)], SHUFFLED)


def test_columns_are_matched_by_name_and_default_names_by_position():
    assert labels_of(frame(ROWS)) is None and labels_of(frame(ROWS), -2) is None
    for names in (PRIOR.index, labels_of(moved(METRIC), 1)):
        assert aligned(frame(ROWS), names, "x", "y", -1).columns == SHUFFLED
        np.testing.assert_array_equal(aligned(pl.DataFrame(ROWS), names, "x", "y", 1), ROWS)
    with pytest.raises(ValueError, match="labels of x"):
        aligned(frame(ROWS, list("abd")), PRIOR.index, "x", "y", 1)


def test_the_rows_of_a_square_frame_move_with_its_columns():
    problem = jb.FiniteProblem(np.full(16, 1 / 16), frame(ROWS), moved(METRIC), scales=PRIOR)
    stored = jb.SampledProblem.from_posteriors(frame(ROWS), 5, metric=moved(METRIC), scales=PRIOR)
    for found in (problem, stored):
        assert (found.metric == METRIC).all() and (found.scales == LAW).all()
    assert problem._labels == tuple(NAMES)
    chain = jb.concentration.MarkovChain
    named = chain(frame(ROWS[:3]), PRIOR, distances=moved(METRIC))
    assert eqx.tree_equal(named, chain(ROWS[:3], LAW, distances=METRIC))


def test_a_square_frame_names_what_a_later_prior_is_matched_to():
    space, metric = jb.suprema.MetricSpace, moved(METRIC)
    bound = jb.tails.AudibertBousquet.from_metric(metric)
    for found in (space(metric), space.from_covariance(moved(np.diag(LAW))), bound):
        assert found._labels == tuple(SHUFFLED)
    learner, metric = jb.learners.Gibbs(0, prior=PRIOR), frame(METRIC)
    finite = jb.FiniteProblem.from_learner(np.zeros((3, 1)), [1], 1, learner, metric=metric)
    np.testing.assert_allclose(finite.posterior[0], LAW)
    matched = jb.sampled._inputs.align_learner(learner, metric, None)[0]
    np.testing.assert_allclose(matched.prior, LAW)
    training = jb.TrainingProblem(frame(ROWS), learner, 4)
    np.testing.assert_allclose(training.learner.prior, LAW)


def test_integers_beside_floats_keep_their_differences():
    points = pl.DataFrame({"time": [2**60, 2**60 + 3], "size": [0.0, 4.0]})
    assert jb.suprema.MetricSpace.from_points(points).metric[0, 1] == pytest.approx(5)
    assert np.ptp(read_metric_points(points, "points", jnp.subtract), axis=0).tolist() == [3, 4]


def test_matching_needs_no_pandas(monkeypatch):
    monkeypatch.setitem(sys.modules, "pandas", None)
    assert (jb.FiniteProblem([1], frame(ROWS[:1]), moved(METRIC)).metric == METRIC).all()


def test_dates_in_a_frame_are_read_in_seconds():
    columns = {"day": [datetime.date(1970, 1, 2), datetime.date(1970, 1, 3)], "size": [0.5, 1.0]}
    np.testing.assert_array_equal(read(pl.DataFrame(columns), "x"), [[86400, 0.5], [172800, 1]])
