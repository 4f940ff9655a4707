import math

import numpy as np
import pandas as pd
import pytest
from jax.tree_util import Partial
from scipy.optimize import minimize
from scipy.special import expit, rel_entr, softmax

import jaxbounds as jb
from jaxbounds import tails

pytestmark = pytest.mark.usefixtures("x64")


@pytest.fixture(scope="module")
def law():
    loss = (np.linspace(0, 1, 4)[:, None] - np.arange(2)) ** 2
    return jb.FiniteProblem.from_learner(
        loss, [0.8, 0.2], 10, jb.learners.Gibbs(9), half_range=True
    )


def test_observe_follows_the_law(law):
    samples = [tails.observe(law, key=seed) for seed in range(300)]
    gaps = [s.posterior @ (s.ghost_losses - s.losses).mean(1) for s in samples]
    assert abs(np.mean(gaps) - law.true_gap()) < 3 * np.std(gaps) / math.sqrt(300)
    for sample in samples[:5]:
        np.testing.assert_allclose(sample.posterior, softmax(-9 * sample.losses.mean(1)))


def test_fit_on_a_law_minimizes_the_mean_bound():
    law = jb.examples.finite("mode-erm")

    def mean(prior, theta):
        budgets = 2 * rel_entr(law.posterior, prior).sum(1) - np.log(1 - theta) + 2 * np.log(100)
        return law.weights @ np.sqrt(budgets / theta)

    bound = tails.fit(tails.RelativeEntropy(delta=0.01), law)
    best = minimize(lambda x: mean(softmax(x[1:]), expit(x[0])), np.zeros(5))
    assert mean(bound.prior, bound.theta) == pytest.approx(best.fun, rel=1e-6)


def test_fit_keeps_what_was_given_and_allows_for_what_it_did_not_see():
    pilot = tails.ObservedProblem([1, 0, 0, 0], n=5)
    bound = tails.fit(tails.SingleDraw(theta=0.5, delta=0.2), [pilot] * 3)
    assert (bound.theta, bound.delta) == (0.5, 0.2)
    np.testing.assert_allclose(bound.prior, [13 / 16, 1 / 16, 1 / 16, 1 / 16], atol=1e-4)


@pytest.mark.parametrize("bound", [tails.Transductive(2), tails.AudibertBousquet()], ids=repr)
def test_a_transductive_fit_gains_on_fresh_samples(law, bound):
    fitted = tails.fit(bound, law, draws=16, steps=100)
    fresh = [tails.observe(law, key=seed) for seed in range(20)]
    before, after = (np.array([b(sample) for sample in fresh]) for b in (bound, fitted))
    assert after.mean() < 0.8 * before.mean()
    end = fitted.prior if hasattr(fitted, "prior") else np.eye(4)[fitted.representatives[-1, 0]]
    assert np.mean(np.abs([sample.transductive_gap(end) for sample in fresh]) > after) <= 0.05


def test_a_family_is_learnt_by_fit_and_never_by_tighten(tmp_path):
    law = jb.examples.finite("mode-erm")
    family = Partial(lambda slope: slope * np.arange(4), 0.0)
    bound, sample = tails.RelativeEntropy(theta=0.5).with_prior(family), tails.observe(law, key=0)
    np.testing.assert_array_equal(jb.tighten(bound, sample).prior, np.full(4, 0.25))

    def mean(slope):
        divergences = rel_entr(law.posterior, softmax(slope * np.arange(4))).sum(1)
        return law.weights @ np.sqrt(2 * divergences + np.log(2) + 2 * np.log(20))

    fitted, best = tails.fit(bound, law), minimize(mean, 0.0).x.item()
    assert fitted.family.args[0] == pytest.approx(best, abs=1e-3)
    jb.tighten(fitted, sample).save(tmp_path / "result.npz")
    wanted = softmax(fitted.family.args[0] * np.arange(4))
    np.testing.assert_allclose(jb.load(tmp_path / "result.npz").prior, wanted)


def test_a_fit_follows_labels_and_refuses_the_sample_that_it_saw():
    rng, law = np.random.default_rng(0), pd.Series([1.0, 0, 0, 0], list("abcd"))
    tables = [pd.DataFrame(table, law.index) for table in rng.random((4, 4, 30))]
    *pilots, fresh = (
        tails.ObservedProblem(law, table.iloc[rng.permutation(4)], scale=1) for table in tables
    )
    bound = tails.fit(tails.SingleDraw(theta=0.5, delta=0.2), pilots)
    prior = dict(zip(fresh._labels, jb.tighten(bound, fresh).prior, strict=True))
    assert prior["a"] == pytest.approx(13 / 16, abs=1e-4)
    with pytest.raises(ValueError, match="fitted on this very sample"):
        jb.tighten(bound, tails.ObservedProblem(law, tables[1], scale=1))


def test_a_fit_refuses_a_sample_that_overlaps_its_own():
    law, bound = pd.Series([1.0, 0, 0, 0], list("abcd")), tails.SingleDraw(theta=0.5, delta=0.2)
    table = pd.DataFrame(np.random.default_rng(0).random((4, 2000)), law.index)

    def part(start, stop, step=1):
        return tails.ObservedProblem(law, table.iloc[::step, start:stop], scale=1, draw=0)

    fitted = tails.fit(bound, [part(0, 400), part(400, 700), part(700, 1000)])
    assert fitted(part(1000, 2000)) < bound(part(1000, 2000))
    for seen in (part(0, 2000), part(800, 2000), part(100, 300, -1)):
        with pytest.raises(ValueError, match="overlaps this sample"):
            fitted(seen)


def test_a_fit_refuses_its_own_problem_but_not_an_equal_posterior():
    pilot, fresh = (tails.ObservedProblem([1, 0, 0, 0], n=5, scale=1, draw=0) for _ in range(2))
    fitted = tails.fit(tails.SingleDraw(theta=0.5, delta=0.2), [pilot] * 3)
    assert np.isfinite(fitted(fresh))
    for call in (fitted, lambda problem: jb.tighten(fitted, problem)):
        with pytest.raises(ValueError, match="fitted on this very sample"):
            call(pilot)
