"""Building a space, and refusing bad input."""

import equinox as eqx
import jax
import numpy as np
import pandas as pd
import pytest

import jaxbounds as jb
from jaxbounds.suprema import MetricChain, MetricSpace, Union, expected_supremum, monte_carlo
from jaxbounds.suprema._form import net_order

POINTS = np.array([[0, 0], [3, 4], [3, 0]])
METRIC = np.array([[0, 5, 3], [5, 0, 4], [3, 4, 0]])
STAR = [[0, 1, 1, 1], [1, 0, 2, 2], [1, 2, 0, 2], [1, 2, 2, 0]]


def test_distances_points_and_covariances_agree():
    given = [METRIC.tolist(), METRIC.astype("float32"), pd.DataFrame(METRIC)]
    spaces = [
        *map(MetricSpace, given),
        MetricSpace.from_points(POINTS + 1e12),
        MetricSpace.from_points(POINTS + 2**60),
        MetricSpace.from_points(np.c_[POINTS, np.full(3, 1e300)]),
        MetricSpace.from_covariance(POINTS @ POINTS.T),
    ]
    for space in spaces:
        assert space.metric.dtype == np.float64 and (space.metric >= METRIC).all()
        np.testing.assert_allclose(space.metric, METRIC, rtol=1e-14)
    np.testing.assert_allclose(spaces[-1].scales, [0, 5, 3])


def test_traced_points_in_a_small_unit():
    space = jax.jit(MetricSpace.from_points)(POINTS * 1e-30)
    np.testing.assert_allclose(space.metric, METRIC * 1e-30, rtol=1e-5)
    # A space of JAX arrays can be closed over, and a law traced.
    value = jax.jit(lambda law: Union(law=law)(space))
    assert value(np.array([0.5, 0.5, 0])) / 1e-30 == pytest.approx(2.5 * np.log(4) ** 0.5, rel=1e-4)
    assert value(np.array([0.5, 0.6, 0])) == np.inf


def test_no_bound_underflows_in_float32():
    @jax.jit
    def values(space, metric, points, covariance):
        made = MetricSpace(metric), MetricSpace.from_points(points)
        return [Union()(x) for x in (space, *made, MetricSpace.from_covariance(covariance))]

    space = MetricSpace(1e-40 * METRIC)
    *small, root = values(space, space.metric, 1e-40 * POINTS, 1e-40 * POINTS @ POINTS.T)
    # The two farthest points alone give a Gaussian process this E sup.
    truth = 5 / np.sqrt(2 * np.pi)
    assert min(map(float, [*small, Union()(space)])) >= 1e-40 * truth and root >= 1e-20 * truth


def test_a_law_is_matched_to_the_points_by_its_labels(tmp_path):
    names, other = ["a", "b", "c"], ["c", "a", "b"]
    law, metric = pd.Series([0.9, 0.1, 0], names), pd.DataFrame(METRIC, names, names)
    expected = float(Union(law=law.to_numpy())(MetricSpace(METRIC)))
    for space in [
        MetricSpace(metric[other]),
        MetricSpace(pd.DataFrame(METRIC, columns=names)),
        MetricSpace.from_points(pd.DataFrame(POINTS, names)),
    ]:
        assert Union(law=law[other])(space) == pytest.approx(expected)
    result = jb.tighten(Union(law=law[other]), space)
    result.save(tmp_path / "result")
    assert jb.load(tmp_path / "result").verify() == result.value == pytest.approx(expected, 1e-4)
    assert MetricSpace(metric, scales=law[other]).scales.tolist() == law.tolist()
    covariance = pd.DataFrame(POINTS @ POINTS.T, names, names)
    np.testing.assert_allclose(MetricSpace.from_covariance(covariance[other]).metric, METRIC)
    with pytest.raises(ValueError, match="labels of law"):
        Union(law=law.rename({"a": "z"}))(space)


def test_a_rounded_diagonal_is_ignored():
    space = MetricSpace(METRIC)
    assert Union()(eqx.tree_at(lambda x: x.metric, space, METRIC + 1e-9)) == Union()(space)


def test_nets_are_the_same_under_a_trace():
    angles = np.arange(24) * np.pi / 12
    metric = MetricSpace.from_points(np.c_[np.cos(angles), np.sin(angles)]).metric
    traced = jax.jit(net_order, static_argnums=1)(metric, 24)
    assert traced.tolist() == net_order(metric, 24).tolist()
    assert sorted(traced.tolist()) == list(range(24))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: expected_supremum(POINTS), "metric must be a square"),
        (lambda: expected_supremum(-METRIC), "metric must not be negative"),
        (lambda: expected_supremum(np.triu(METRIC)), "metric must be symmetric"),
        (lambda: expected_supremum(np.eye(3)), "metric must have a 0 diagonal"),
        (lambda: expected_supremum(METRIC * np.nan), "metric must be finite"),
        (lambda: expected_supremum(np.zeros((0, 0))), "metric is empty"),
        (lambda: expected_supremum(METRIC, p=0.5), "p must be finite and at least 1"),
        (lambda: expected_supremum(MetricSpace(METRIC), p=1), "p belongs to the space"),
        (lambda: expected_supremum(METRIC, law=[1, 1, 1]), "law must sum to 1"),
        (lambda: expected_supremum(METRIC, law=[1]), "law must have shape"),
        (lambda: jax.jit(expected_supremum)(METRIC), "use jb.search"),
        (lambda: MetricSpace(METRIC, scales=[1, 2]), "scales must have shape"),
        (lambda: MetricSpace(METRIC, p=2, gaussian=True), "leave p out"),
        (lambda: MetricSpace.from_points(np.zeros(10**6)), "1,000,000, and the limit is 5,000"),
        (lambda: MetricSpace.from_covariance([[1, 2], [2, 1]]), "positive semidefinite"),
        (lambda: MetricChain(0), "levels must be at least 1"),
        (lambda: monte_carlo(STAR), "not that of a Gaussian"),
        (lambda: monte_carlo(MetricSpace(METRIC)), "gaussian=True"),
        (lambda: monte_carlo(METRIC, delta=1), "delta must lie"),
        (lambda: monte_carlo(METRIC, key=0.5), "key must be"),
        (lambda: MetricSpace.from_covariance(1e9 + np.array([[1, 2], [2, 1]])), "semidefinite"),
        (lambda: monte_carlo(METRIC, draws=1), "draws must be at least 2"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
