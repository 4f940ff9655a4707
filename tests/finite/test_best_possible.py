import itertools

import equinox as eqx
import jax
import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import logsumexp

import jaxbounds as jb
from tests.shared.finite import ordinary, random_problems

SLOPES = np.geomspace(0.02, 20, 500) * np.array([[-1], [1]])


def ratios(problem, process, slopes):
    """2 log-MGF / t^2 of each increment over its allowed scale, at each slope t."""
    found, t = [], slopes.reshape(-1, 1)
    for u, v in itertools.combinations(range(process.shape[1]), 2):
        step, allowed = process[:, u] - process[:, v], problem.metric[u, v] / np.sqrt(problem.n)
        if allowed == 0:
            assert not step.any()
        else:
            found.append(2 * logsumexp(t * step / allowed, 1, b=problem.weights) / t[:, 0] ** 2)
    return np.ravel(found)


def test_the_process_is_feasible_and_attains_a_value_between_the_truth_and_a_chain():
    for problem in random_problems()[:16]:
        least, size = jb.best_possible(problem), problem.metric.max()
        np.testing.assert_allclose(problem.weights @ least.process, 0, atol=1e-12 * size)
        assert 0.999 < ratios(problem, least.process, SLOPES).max() <= 1
        attained = problem.weights @ (problem.posterior * least.process).sum(1)
        assert least.value <= attained + 1e-15 * size
        assert least.value == pytest.approx(attained, rel=1e-6)
        # The true gaps are one such process.
        assert least.value >= 0.999 * abs(problem.true_gap())
    assert jb.best_possible(ordinary()).value <= jax.jit(jb.Chain(levels=2))(ordinary())


def test_it_matches_a_general_solver():
    rng = np.random.default_rng(0)
    metric = [[0, 1, 0.6], [1, 0, 0.7], [0.6, 0.7, 0]]
    problem = jb.FiniteProblem([0.6, 0.25, 0.1, 0.05], rng.dirichlet(np.ones(3) / 2, 4), metric, 2)

    def centred(flat):
        process = np.pad(flat.reshape(4, 2), ((0, 0), (0, 1)))
        return process - problem.weights @ process

    found = minimize(
        lambda x: -problem.weights @ (problem.posterior * centred(x)).sum(1),
        np.zeros(8),
        constraints={
            "type": "ineq",
            "fun": lambda x: 1 - ratios(problem, centred(x), SLOPES[:, ::4]),
        },
        tol=1e-9,
    )
    assert 0.9993 * -found.fun <= jb.best_possible(problem).value <= -found.fun


@pytest.mark.parametrize("p", [0.3, 1e-3, 1e-12, 1e-40])
def test_a_rare_scenario_attains_the_scale_of_kearns_and_saul(p):
    problem = jb.FiniteProblem([1 - p, p], np.eye(2), 1 - np.eye(2), 4)
    scale = np.sqrt((1 - 2 * p) / (2 * np.log((1 - p) / p)))
    assert 0.9999 <= jb.best_possible(problem).value / (p * (1 - p) / (2 * scale)) <= 1


@pytest.mark.parametrize("name, reached", [("threshold-erm", 1.191), ("mode-erm", 1.263)])
def test_the_named_problems_reach_what_adam_found(name, reached):
    problem = jb.examples.finite(name)
    assert reached <= jb.best_possible(problem).value / problem.true_gap() <= 1.005 * reached


def test_only_the_channel_and_the_metric_matter_in_any_unit():
    problem = ordinary()
    value = jb.best_possible(problem).value
    spoilt = eqx.tree_at(lambda p: p.gaps, problem, np.full_like(problem.gaps, np.nan))
    assert jb.best_possible(spoilt).value == value
    for unit in (1e-60, 1e60):
        bare = jb.FiniteProblem(problem.weights, problem.posterior, unit * problem.metric, 12)
        assert jb.best_possible(bare).value / unit == pytest.approx(value / 2, rel=1e-3)


def test_nothing_can_be_gained_without_information_or_without_distance():
    blind = jb.FiniteProblem([0.3, 0.7], [[0.1, 0.9]] * 2, 1 - np.eye(2))
    twins = jb.FiniteProblem([0.3, 0.7], np.eye(2), np.zeros((2, 2)))
    for problem in (blind, twins, jb.FiniteProblem([1], [[1]], [[0]])):
        least = jb.best_possible(problem)
        assert least.value == 0 and least.process.shape == problem.posterior.shape


def test_it_prints_rounded_down_and_can_be_saved(tmp_path):
    assert repr(jb.BestPossible(0.12345678, np.zeros((1, 1)))).endswith(">= 0.123456>")
    least = jb.best_possible(ordinary())
    least.save(tmp_path / "least.npz")
    loaded = jb.load(tmp_path / "least.npz")
    assert loaded.value == least.value and np.array_equal(loaded.process, least.process)


def test_what_it_cannot_take_is_refused():
    with pytest.raises(ValueError, match="must be a FiniteProblem"):
        jb.best_possible(jb.examples.circle())
    with pytest.raises(ValueError, match="under jit"):
        jax.jit(jb.best_possible)(ordinary())
    laws = np.random.default_rng(0).dirichlet(np.ones(100), 400)
    with pytest.raises(ValueError, match="number 1,980,000, and the limit is 1,000,000"):
        jb.best_possible(jb.FiniteProblem(np.full(400, 1 / 400), laws, 1 - np.eye(100)))
