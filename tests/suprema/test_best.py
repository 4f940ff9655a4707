"""`expected_supremum`, its witness, `compare` and the Monte Carlo estimate."""

import functools

import jax
import numpy as np
import pytest
from scipy import integrate, stats

import jaxbounds as jb
from jaxbounds.suprema import MetricChain, MetricSpace, Union, expected_supremum, monte_carlo

T = np.arange(64)
# The points, the reference E sup, and the ratio to reach.
REFERENCE = {
    "circle": (np.c_[np.cos(T * np.pi / 32), np.sin(T * np.pi / 32)], 1.255, 2.15),
    "brownian": (np.tri(64) / 8, 0.720, 1.85),
    "unit vectors": (np.eye(64), 2.345, 1.72),
    "shrinking vectors": (np.diag(np.log(T + 2) ** -0.5), 1.478, 1.55),
}


def metric_of(points):
    return MetricSpace.from_points(points).metric


@functools.cache
def best(name):
    return expected_supremum(metric_of(REFERENCE[name][0]))


@pytest.mark.parametrize("name", REFERENCE)
def test_the_reference_processes(name):
    _, truth, ratio = REFERENCE[name]
    assert truth < best(name).value <= ratio * truth
    assert (best(name).kind, best(name).target) == ("bound", "E sup")


def test_the_witness(tmp_path):
    result = best("circle")
    result.save(tmp_path / "circle.npz")
    assert jb.load(tmp_path / "circle.npz").verify() == result.value
    assert result.shares().sum() == pytest.approx(result.value)
    assert result.prior.shape == (64,) and result.prior.sum() == pytest.approx(1)


def test_repeated_points_in_any_unit_cost_nothing():
    # Two distinct points, at which the process may be a random sign.
    result = expected_supremum(metric_of(np.where(T < 60, 1e-200, -1e-200)))
    assert 1 <= result.value / 1e-200 <= 1.001


def test_a_single_point():
    assert expected_supremum([[0]]).value == expected_supremum(np.zeros((64, 64))).value == 0


def test_every_bound_is_zero_on_a_single_point():
    values = jax.jit(lambda space: [row.bound(space) for row in jb.suprema.ROWS])
    assert not np.any(values(MetricSpace([[0]])))


def test_compare():
    space = MetricSpace.from_covariance(np.eye(3))
    table = jb.compare(space, [Union(), Union(law=[0.5, 0.5])], key=1)
    assert table.truth["E sup"] == pytest.approx(1.5 / np.sqrt(np.pi), abs=0.02)
    assert table["Union"].value == pytest.approx(np.sqrt(2 * np.log(3)))
    assert "law must have shape (3,)" in str(table.omitted)
    table = jb.compare(MetricSpace(metric_of(REFERENCE["circle"][0])), steps=0)
    assert set(table) == {row.label for row in jb.suprema.ROWS} and not table.truth


def test_parameters_grow_linearly_past_the_centres():
    space = MetricSpace.from_points(np.random.default_rng(0).normal(size=(1000, 2)))
    shapes = jax.eval_shape(lambda: MetricChain().init(space))
    assert [x.shape for x in shapes["log_kernels"]] == [(1000, 256), (256, 128), (128, 64)]


def test_monte_carlo_against_quadrature():
    scales = np.log(T + 2) ** -0.5
    truth = integrate.quad(lambda x: 1 - stats.norm.cdf(x / scales).prod(), 0, 20)[0]
    space = MetricSpace.from_covariance(np.diag(scales**2))
    estimate = monte_carlo(space, draws=50_000, key=3)
    assert estimate.kind == "estimate" and abs(estimate.value - truth) < 4 * estimate.standard_error
    assert estimate.law.sum() == pytest.approx(1) and estimate.law.argmax() == 0


def test_monte_carlo_error_and_seed():
    # Half the range of a path is abs(G).
    estimate, again, other = (monte_carlo([[0, 2], [2, 0]], key=key) for key in (0, 0, 1))
    assert estimate.standard_error == pytest.approx(np.sqrt((1 - 2 / np.pi) / 20_000), rel=0.03)
    assert estimate.value == again.value != other.value


def test_the_confidence_bound_adds_the_gaussian_concentration_margin():
    metric = metric_of(REFERENCE["brownian"][0])
    # Spitzer's formula for the maximum of a random walk, here of 63 steps from the first point.
    truth = np.sum(T[1:] ** -0.5) / np.sqrt(2 * np.pi * 64)
    found = monte_carlo(metric, delta=1e-6)
    margin = metric.max() / 2 * np.sqrt(2 * np.log(1e6) / 20_000)
    assert margin <= found.value - found.mean <= margin * 1.001
    assert truth < found.value < truth + 0.025 and found.mean == monte_carlo(metric).value
    assert (found.kind, found.delta) == ("confidence bound", 1e-6)
    assert "with probability 1 - 1e-06" in repr(found)


def test_the_confidence_bound_covers_the_truth():
    space = MetricSpace([[0, 2], [2, 0]], gaussian=True)
    values = [monte_carlo(space, draws=5, key=key, delta=0.5).value for key in range(200)]
    assert 0 < np.mean(np.array(values) < np.sqrt(2 / np.pi)) <= 0.5
