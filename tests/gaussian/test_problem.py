"""Gaussian problems against simulation and plain matrix formulas."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import jaxbounds as jb

Gaussian = jb.GaussianProblem
RANDOM = np.random.default_rng(0)
DESIGN, WEIGHTS = RANDOM.normal(size=(6, 3)), np.array([1.0, -2.0, 0.5])
GAIN, FACTOR, STRETCH = RANDOM.normal(size=(3, 3, 3))
NOISE, METRIC = FACTOR @ FACTOR.T, STRETCH @ STRETCH.T


def covariances(problem):
    """Those of the posterior's mean, and of the posterior."""
    return [(problem.axes * x**2) @ problem.axes.T for x in (problem.signal, problem.noise)]


def assert_mean_is(samples, value):
    assert abs(samples.mean() - value) < 4 * samples.std() / len(samples) ** 0.5 < 0.05 * value


def test_regression_matches_a_simulated_gibbs_learner():
    problem = Gaussian.linear_regression(DESIGN, 2.0, weights=WEIGHTS, ridge=0.3, beta=4, noise=0.1)
    random, draws = np.random.default_rng(1), 200_000
    labels, fresh = DESIGN @ WEIGHTS + 2**0.5 * random.normal(size=(2, draws, 6))
    inverse = np.linalg.inv(DESIGN.T @ DESIGN / 6 + 0.3 * np.eye(3))
    learner, noise = inverse @ DESIGN.T / 6, inverse / 8 + 0.01 * np.eye(3)
    fits = (labels @ learner.T + random.multivariate_normal(np.zeros(3), noise, draws)) @ DESIGN.T
    assert_mean_is(np.mean((fits - fresh) ** 2 - (fits - labels) ** 2, 1), problem.true_gap())
    np.testing.assert_allclose(covariances(problem), [2 * learner @ learner.T, noise])
    np.testing.assert_allclose(problem.mean, learner @ DESIGN @ WEIGHTS)
    # The increment along an axis is Gaussian, so its scale is its standard deviation.
    increments = 2 * (labels - DESIGN @ WEIGHTS) @ DESIGN @ problem.axes / 6
    np.testing.assert_allclose(increments.std(0) * 6**0.5, problem.lengths, rtol=0.01)


def test_mean_estimation_matches_a_simulated_learner():
    problem = Gaussian.mean_estimation(NOISE, 5, mean=WEIGHTS, ridge=0.5, beta=2.0)
    random, draws = np.random.default_rng(2), 200_000
    samples = random.multivariate_normal(WEIGHTS, NOISE, (draws, 6))
    learnt = samples[:, :5].mean(1) / 1.5 + random.normal(size=(draws, 3)) / 6**0.5
    losses = np.sum((learnt[:, None] - samples) ** 2, -1)
    risks = np.sum((learnt - WEIGHTS) ** 2, -1) + np.trace(NOISE)
    assert_mean_is(risks - losses[:, :5].mean(1), problem.true_gap())
    assert problem.lower_scale == pytest.approx(losses[:, 5].std(), rel=0.01)

    joint = np.block([[NOISE / (5 * 1.5**2) + np.eye(3) / 6, NOISE / 7.5], [NOISE / 7.5, NOISE]])
    np.testing.assert_allclose(np.cov(np.hstack([learnt, samples[:, 0]]).T), joint, atol=0.02)
    logs = [np.linalg.slogdet(x)[1] for x in (joint[:3, :3], joint[3:, 3:], joint)]
    single = problem.per_sample()
    assert single.mutual_information() == pytest.approx((logs[0] + logs[1] - logs[2]) / 2)
    assert (single.n, single.true_gap()) == (1, problem.true_gap())


@pytest.mark.parametrize("units", [np.ones(3), np.array([1e-12, 1, 1e9])])
def test_axes_rebuild_the_matrices_in_any_units(units):
    square = np.outer(units, units)
    problem = Gaussian(units[:, None] * GAIN, NOISE * square, METRIC / square)
    np.testing.assert_allclose(covariances(problem), [GAIN @ GAIN.T * square, NOISE * square])
    lengths = np.diag(problem.axes.T @ (METRIC / square) @ problem.axes)
    np.testing.assert_allclose(problem.lengths**2, lengths)
    information = np.log(np.linalg.det(GAIN @ GAIN.T + NOISE) / np.linalg.det(NOISE)) / 2
    assert information <= problem.mutual_information() == pytest.approx(information)


def test_tied_axes_follow_the_metric():
    problem = Gaussian(GAIN, 0, METRIC)
    gram = problem.axes.T @ METRIC @ problem.axes
    np.testing.assert_allclose(gram, np.diag(problem.lengths**2), atol=1e-9)


@pytest.mark.parametrize(
    ("gain", "covariance", "information"),
    [
        (GAIN[:, :2], GAIN[:, :2] @ GAIN[:, :2].T, np.log(2)),
        (GAIN, GAIN[:, :2] @ GAIN[:, :2].T, np.inf),
        ([[1, 0], [1, 1e-9]], np.ones((2, 2)), np.inf),
        ([[1], [0]], [1, 0], np.log(2) / 2),
        ([[1e-20]], 1, 5e-41),
        (np.zeros((2, 1)), 0, 0),
    ],
)
def test_singular_covariances_are_handled(gain, covariance, information):
    problem = Gaussian(gain, covariance, 1)
    assert problem.mutual_information() == pytest.approx(information, rel=1e-9, abs=0)


def test_a_singular_design_needs_a_ridge():
    wide = DESIGN.T
    with pytest.raises(ValueError, match=r"design has dependent columns.*ridge"):
        Gaussian.linear_regression(wide)
    assert Gaussian.linear_regression(wide, ridge=1e-9).true_gap() == pytest.approx(2)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Gaussian([1, 2], 1, 1), "gain must have 2"),
        (lambda: Gaussian(GAIN * np.nan, 1, 1), "gain must be finite"),
        (lambda: Gaussian(GAIN, -NOISE, 1), "covariance must be positive semidefinite"),
        (lambda: Gaussian(np.eye(2), 1, [[1, 2], [2, 1]]), "metric must be positive semidefinite"),
        (lambda: Gaussian(np.eye(2), [[1, 0.5], [0, 1]], 1), "covariance must be symmetric"),
        (lambda: Gaussian(GAIN, [1, 1], 1), "covariance must be a number, or have shape"),
        (lambda: Gaussian(GAIN, 1, 1, 0), "n must be positive"),
        (lambda: Gaussian(GAIN, 1, 1, scale=-1), "scale must not be negative"),
        (lambda: Gaussian(GAIN, 1, 1).true_gap(), "pass gap="),
        (lambda: Gaussian.mean_estimation(np.ones(10**5), 5), "8,?192"),
        (lambda: Gaussian.mean_estimation([1, 1], 5, mean=[0, 0, 0]), "mean must be a number"),
        (lambda: Gaussian.mean_estimation(1, 5, beta=0), "beta must be positive"),
        (lambda: Gaussian.linear_regression(DESIGN, ridge=-1), "ridge must not be negative"),
        (lambda: Gaussian.linear_regression(DESIGN).per_sample(), "not exchangeable"),
        (lambda: jb.examples.gaussian_mean(0), "n must be at least 1"),
        (lambda: jb.examples.gaussian_mean(variance=-1), "variance must not be negative"),
        (lambda: jb.examples.circle(1.5), "epsilon must lie"),
        (lambda: jb.examples.circle(np.nan), "epsilon must lie"),
    ],
)
def test_bad_input_is_named(build, message):
    with pytest.raises(ValueError, match=message):
        build()


def test_gradients_pass_through_the_axes(x64):
    def value(gain, covariance):
        return jb.Coupling()(Gaussian(gain, covariance, METRIC))

    slope = jax.jit(jax.grad(value))
    change = (value(GAIN + 1e-5 * STRETCH, NOISE) - value(GAIN - 1e-5 * STRETCH, NOISE)) / 2e-5
    assert jnp.vdot(slope(GAIN, NOISE), STRETCH) == pytest.approx(float(change), rel=1e-5)
    assert np.isfinite(slope(np.eye(3), np.eye(3))).all()


def test_traced_input_matches_concrete_input_or_gives_inf():
    def value(ridge):
        return jb.Coupling()(Gaussian.linear_regression(DESIGN, ridge=ridge, beta=5.0))

    good, negative, missing = jax.jit(jax.vmap(value))(jnp.array([0.3, -0.1, np.nan]))
    assert good == pytest.approx(float(value(0.3)), rel=1e-4)
    assert negative == missing == np.inf


def test_a_per_sample_result_states_what_it_assumes():
    problem = Gaussian([[1.0]], 1.0, 1.0, 10, exchangeable=True)
    whole, single = (jb.tighten(jb.Coupling(), x) for x in (problem, problem.per_sample()))
    assert "one term for each sample" in single.assumptions
    assert "one term for each sample" not in whole.assumptions


def test_a_bound_under_the_gap_that_was_given_is_refused():
    def viewed(gap):
        return Gaussian([[1.0]], 1.0, 1.0, 10, gap=gap, exchangeable=True).per_sample()

    value = jb.tighten(jb.Coupling(), viewed(None)).value
    assert jb.tighten(jb.Coupling(), viewed(value)).value == value
    with pytest.raises(ValueError, match=r"an assumption is false .*one term for each sample"):
        jb.tighten(jb.Coupling(), viewed(1.01 * value))


def test_the_lower_scale_keeps_small_units_and_a_small_ridge_in_float32():
    scale = jax.jit(lambda v, m, r: Gaussian.mean_estimation(v, 1, mean=m, ridge=r).lower_scale)
    # W - Z is N(-bias, 2 variance), whose square has the variance 8 variance (variance + bias^2).
    assert scale(1e-25, 0.0, 0.0) == pytest.approx(np.sqrt(8) * 1e-25, rel=1e-5, abs=0)
    assert scale(1.0, 1e12, 1e-9) == pytest.approx(np.sqrt(8) * 1e3, rel=1e-5)


def test_labels_are_matched():
    names, order = ["a", "b", "c"], [2, 0, 1]
    noise, metric = (pd.DataFrame(x, names, names).iloc[order, ::-1] for x in (NOISE, METRIC))
    weights, design = pd.Series(WEIGHTS, names)[::-1], pd.DataFrame(DESIGN, columns=names)
    for found, wanted in [
        (
            Gaussian(pd.DataFrame(GAIN, names), noise, metric, mean=weights),
            Gaussian(GAIN, NOISE, METRIC, mean=WEIGHTS),
        ),
        (
            Gaussian.mean_estimation(noise.sort_index(), 5, mean=weights, ridge=1),
            Gaussian.mean_estimation(NOISE, 5, mean=WEIGHTS, ridge=1),
        ),
        (
            Gaussian.linear_regression(design, weights=weights),
            Gaussian.linear_regression(DESIGN, weights=WEIGHTS),
        ),
    ]:
        jax.tree.map(np.testing.assert_allclose, found, wanted)
    with pytest.raises(ValueError, match="labels of weights"):
        Gaussian.linear_regression(design, weights=weights.rename({"a": "z"}))


def test_traced_products_that_underflow_give_no_false_bound():
    def values(unit):
        design = unit * np.vander(np.linspace(-1, 1, 1000), 2)
        regression = jb.GaussianProblem.linear_regression(design, 1e-6, beta=1e9)
        tiny_gain = jb.GaussianProblem(unit * 1e-10 * jnp.ones((1, 1)), 0.0, 1e30)
        return jb.Coupling()(regression), jb.Coupling()(tiny_gain)

    regression, tiny_gain = jax.jit(values)(1e-15)
    assert 2 * 1e-6 * 2 / 1000 <= regression < 1e-7 and tiny_gain >= 1e-10
