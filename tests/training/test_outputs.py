"""Learners that give their output in one call, against enumeration and closed forms."""

import dataclasses
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import integrate, optimize, special, stats

import jaxbounds as jb
from jaxbounds._core import one_trace
from jaxbounds.montecarlo import EPSILONS
from jaxbounds.training._forms import largest_gap
from jaxbounds.training._simulate import simulate
from tests.training.cases import agrees

TABLE = np.array([[0.0, 0.5, 1.0], [0.75, 0.0, 0.5], [1.0, 0.75, 0.25], [0.0, 0.5, 0.75]])
BOUNDS = [jb.Chain(), jb.Coupling(), jb.TotalVariation(), jb.MutualInformation()]


def on_table(table=TABLE, learner=None, **options):
    options = {"runs": 4000, "swaps": 8, "replace": True, "delta": None} | options
    return jb.TrainingProblem(table, learner or jb.learners.Gibbs(4.0), 3, **options)


def inverted(training, divergence):
    def excess(p):
        return special.rel_entr(p, training) + special.rel_entr(1 - p, 1 - training) - divergence

    return (1 if excess(1) <= 0 else optimize.brentq(excess, training, 1, xtol=1e-15)) - training


def each_swap(learner):
    for *sample, fresh, place in itertools.product(*[range(4)] * 4, range(3)):
        swapped = [fresh if i == place else z for i, z in enumerate(sample)]
        yield learner(TABLE[sample]), learner(TABLE[swapped]), TABLE[fresh]


@functools.cache
def all_swaps(learner):
    return np.array(list(each_swap(learner)))


def hockey_stick(learner, epsilon):
    p, q, loss = all_swaps(learner).swapaxes(0, 1)
    return (np.expm1(epsilon) * q * loss + np.maximum(p - np.exp(epsilon) * q, 0)).sum(1).mean()


def enumerated(learner):
    """The gap, and the weighted, coupled, total variation and information forms."""
    terms = []
    for p, q, loss in all_swaps(learner):
        # For laws on a line, the best coupling's E|f(W) - f(V)| is their Wasserstein distance.
        coupled = (stats.wasserstein_distance(loss, loss, p, q) + (p - q) @ loss) / 2
        weighted, variation = np.maximum(p - q, 0) @ loss, np.abs(p - q).sum() / 2
        terms.append([(p - q) @ loss, weighted, coupled, variation, q @ loss, stats.entropy(p, q)])
    *means, training, divergence = np.mean(terms, 0)
    return *means, inverted(training, divergence)


def erm(rows):
    best = rows.sum(0) == rows.sum(0).min()
    return best / best.sum()


@pytest.mark.parametrize(
    ("learner", "same"),
    [
        (jb.learners.Gibbs(4.0), lambda rows: special.softmax(-4 * rows.mean(0))),
        (jb.learners.ERM(), erm),
        # It depends on the order of its rows.
        (
            lambda key, rows: jax.nn.softmax(-3 * rows[0] - rows[2]),
            lambda rows: special.softmax(-3 * rows[0] - rows[2]),
        ),
    ],
)
@one_trace()
def test_every_form_matches_enumeration(learner, same):
    problem, (gap, *values) = on_table(learner=learner, runs=4000), enumerated(same)
    assert agrees(problem.estimate_gap(), gap)
    for bound, value in zip(BOUNDS, values, strict=True):
        assert agrees(jb.tighten(bound, problem), value) and value >= gap - 1e-12
    stick = jb.tighten(jb.HockeyStick(), problem)
    assert agrees(stick, hockey_stick(same, stick.params["epsilon"]))
    assert stick.value < 1.02 * min(hockey_stick(same, x) for x in np.linspace(0, 1, 11))


@one_trace()
def test_offsets_and_units_move_neither_ties_nor_values():
    def values(table):
        problem = on_table(table, jb.learners.ERM())
        return np.array([jb.tighten(bound, problem).value for bound in BOUNDS])

    expected = values(TABLE)
    for offset, unit, dtype in [(1e6, 1, np.float32), (1e12, 1, float), (0, 1e-30, float)]:
        moved = values((offset + unit * TABLE).astype(dtype))
        np.testing.assert_allclose(moved / unit, expected, rtol=1e-9)


def test_an_offset_survives_jit_in_float32_and_gradients_reach_beta():
    def value(problem):
        return jb.Chain()(problem)

    function = jax.jit(jax.value_and_grad(value))
    problem = on_table(1e9 + TABLE)
    found, grad = function(problem)
    gibbs = (lambda rows, b=b: special.softmax(-b * rows.mean(0)) for b in (4, 4.01))
    low, high = (enumerated(learner)[1] for learner in gibbs)
    assert found == pytest.approx(low, rel=0.03)
    assert grad.learner.beta == pytest.approx((high - low) / 0.01, rel=0.05)


def test_a_prior_is_matched_to_the_table_by_its_labels():
    prior = pd.Series([0.1, 0.2, 0.7], list("cab"))
    labelled = on_table(pd.DataFrame(TABLE, columns=list("abc")), jb.learners.Gibbs(4, prior=prior))
    assert labelled.learner.prior.tolist() == [0.2, 0.7, 0.1]


def test_a_divergence_has_no_confidence_bound_and_a_table_is_saved_whole(tmp_path):
    truth = enumerated(lambda rows: special.softmax(-4 * rows.mean(0)))[3]
    problem = on_table(delta=0.01)
    result = jb.tighten(jb.TotalVariation(), problem)
    assert truth < result.value < 1.06 * truth
    assert (result.kind, result.delta) == ("confidence bound", 0.01)
    for bound in (jb.MutualInformation(), jb.TotalVariation(smooth=True)):
        with pytest.raises(ValueError, match=r"no range limits a divergence.*delta=None"):
            jb.tighten(bound, problem)
    result.save(tmp_path / "result.npz")
    loaded = jb.load(tmp_path / "result.npz")
    assert loaded.verify() == result.value
    with pytest.raises(ValueError, match="witness"):
        dataclasses.replace(loaded, value=truth / 2).verify()


@pytest.mark.parametrize("full", [False, True])
@one_trace()
def test_a_gaussian_whose_spread_depends_on_the_data(full):
    # The second coordinate follows the first and adds nothing, whatever the data.
    def learner(key, rows):
        variance = 1 + rows[0]
        if not full:
            return rows / 2, variance
        return jnp.full(2, rows[0] / 2), variance + jnp.diag(jnp.array([0.0, 1.0]))

    def loss(weights, example):
        return (weights[0] - example) ** 2

    options = {"runs": 2000, "swaps": 4, "returns": "gaussian", "replace": True, "delta": None}
    problem = jb.TrainingProblem([0.0, 1.0], learner, 1, loss=loss, **options)
    laws, grid = [stats.norm(0, 1), stats.norm(0.5, 2**0.5)], np.linspace(-12, 12, 20_001)
    weighted, divergence = 0, 0
    for seen, fresh in ((0, 1), (1, 0)):
        p, q = laws[seen].pdf(grid), laws[fresh].pdf(grid)
        weighted += integrate.trapezoid(np.maximum(p - q, 0) * (grid - fresh) ** 2, grid) / 4
        divergence += integrate.trapezoid(special.rel_entr(p, q), grid) / 4
    assert agrees(jb.tighten(jb.Chain(), problem), weighted)
    assert agrees(problem.estimate_divergence(), divergence)
    normal = stats.norm.pdf(grid)
    apart = [(grid - z) ** 2 - (0.5 + 2**0.5 * grid - z) ** 2 for z in (0, 1)]
    coupled = integrate.trapezoid(
        normal * (np.maximum(-apart[0], 0) + np.maximum(apart[1], 0)), grid
    )
    assert agrees(jb.tighten(jb.Coupling(), problem), coupled / 4)
    terms = simulate(problem._job, problem._setup.paired_trial(True), np.uint32([0, 1]))
    p, q = (law.pdf(grid) for law in laws)
    surplus = (np.maximum(a - np.exp(EPSILONS[20]) * b, 0) for a, b in ((p, q), (q, p)))
    assert agrees(terms["stick"][:, 20], integrate.trapezoid(sum(surplus), grid) / 4)


@one_trace()
def test_fixed_weights_from_a_sampler_are_not_charged_for_their_seed():
    def problem(pull):
        def learner(key, rows):
            return {"w": pull * rows.mean() + jax.random.normal(key), "name": "mean"}

        def loss(weights, example):
            return (weights["w"] - example) ** 2

        options = {"runs": 4000, "swaps": 8, "delta": None}
        return jb.TrainingProblem(jax.random.normal, learner, 10, loss=loss, **options)

    rng = np.random.default_rng(0)
    old, fresh, rest, seed = rng.normal(size=(4, 10**6))
    weights = (old + 3 * rest) / 10 + seed
    apart = (weights - fresh) ** 2 - (weights + (fresh - old) / 10 - fresh) ** 2
    learns, ignores = problem(np.ones(1).sum()), problem(0.0)
    assert agrees(jb.tighten(jb.Coupling(), learns), np.maximum(apart, 0).mean())
    assert agrees(learns.estimate_gap(), 2 / 10)
    assert jb.tighten(jb.Coupling(), ignores).value == jb.tighten(jb.Chain(), ignores).value == 0


def test_the_information_form_is_inverted_in_its_first_argument(x64):
    function = jax.jit(jax.value_and_grad(largest_gap, (0, 1)))
    for training, divergence in [(0.02, 0.05), (0.5, 1e-6), (0.9, 0.01), (0.3, 5.0), (1e-6, 0.2)]:
        value, slopes = function(training, divergence)
        assert value == pytest.approx(inverted(training, divergence), rel=1e-9)
        for slope, step in zip(slopes, 1e-5 * np.diag([training, divergence]), strict=True):
            ahead, behind = (inverted(*([training, divergence] + s * step)) for s in (1, -1))
            assert slope == pytest.approx((ahead - behind) / (2 * step.sum()), rel=1e-3, abs=1e-8)
    assert function(0.3, 0.0)[0] == 0


def test_a_training_risk_that_was_never_seen_is_not_taken_for_zero():
    # One hypothesis is never wrong, and the learner all but ignores the others.
    table = np.array([[0, 0, 1], [0, 0, 0], [0, 0, 0], [0, 0, 0.0]])
    assert jb.tighten(jb.MutualInformation(), on_table(table, jb.learners.ERM())).value > 0


def test_a_full_covariance_needs_a_mean_whose_order_is_known():
    def problem(pack):
        def learner(key, rows):
            return pack(rows.mean(), 0.0), jnp.diag(jnp.array([0.25, 100.0]))

        options = {"runs": 2000, "swaps": 4, "returns": "gaussian"}
        return jb.TrainingProblem(jax.random.normal, jax.jit(learner), 2, **options)

    for pack in (lambda w, b: {"w": w, "b": b}, lambda w, b: ({"layer": {"w": w, "b": b}},)):
        with pytest.raises(ValueError, match="in what order"):
            problem(pack)
    # A swap moves the mean by half a difference of two normals.
    divergence = problem(lambda w, b: ({"w": w}, {"b": b})).estimate_divergence()
    assert agrees(divergence, 0.5 / (2 * 0.25)) and "E KL(P, Q) is about" in repr(divergence)
