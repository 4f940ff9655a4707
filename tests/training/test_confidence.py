"""Confidence bounds, counted against known gaps; the runs that they share; and their files."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import special, stats

import jaxbounds as jb
from jaxbounds._core import one_trace, replace
from jaxbounds.montecarlo import _running
from jaxbounds.training import _simulate
from tests.training.cases import agrees, descent

FORMS = [jb.Coupling(), jb.Chain(), jb.HockeyStick(), jb.TotalVariation()]
ROWS, N, KEYS, DELTA = 100, 50, 30, 0.2


def memorizer(ones, **options):
    """It repeats the labels that it saw, and says 0 elsewhere. Its gap is the share of ones."""

    def learner(key, rows):
        return jnp.zeros(ROWS).at[rows[0]].set(rows[1])

    data = np.arange(ROWS), 1.0 * (np.arange(ROWS) < ones)
    options = {"loss_range": (0, 1), "runs": 60, "swaps": 1, "delta": DELTA} | options
    return jb.TrainingProblem(data, learner, N, loss=lambda w, z: w[z[0]] != z[1], **options)


def signs(rate=0.5, threshold=0.0, **options):
    """Two noisy steps end at the mean of three of eight signs, and predict another of them."""
    learner = descent(lambda w, z: -w * z, optimizer=optax.sgd(rate), steps=2, noise=0.5)
    options = {"loss_range": (0, 1), "runs": 200, "swaps": 2, "delta": DELTA} | options
    data = np.repeat([-1.0, 1.0], 4)
    return jb.TrainingProblem(data, learner, 3, loss=lambda w, z: w * z < threshold, **options)


def risks_of_signs():
    ones = np.arange(4)
    says_one = stats.norm.cdf((2 * ones - 3) / 3 / np.sqrt(0.5))
    wrong = [
        says_one * (1 - share) + (1 - says_one) * share for share in (ones / 3, (4 - ones) / 5)
    ]
    return wrong @ stats.hypergeom.pmf(ones, 8, 4, 3)


TABLE = np.random.default_rng(0).uniform(size=(7, 3))


def gap_of_table():
    def gap(chosen):
        seen, rest = TABLE[list(chosen)], np.delete(TABLE, chosen, 0)
        return special.softmax(-20 * seen.mean(0)) @ (rest.mean(0) - seen.mean(0))

    return np.mean([gap(chosen) for chosen in itertools.combinations(range(7), 3)])


@pytest.mark.parametrize(
    ("build", "gap", "within"),
    [
        (lambda: memorizer(50), 0.5, 1.2),
        (lambda: memorizer(3), 0.03, 2.5),
        (signs, np.diff(risks_of_signs())[0], 1.3),
        (
            lambda: jb.TrainingProblem(
                TABLE, jb.learners.Gibbs(20.0), 3, runs=200, swaps=2, delta=DELTA
            ),
            gap_of_table(),
            1.5,
        ),
    ],
    ids=["coin labels", "a rare event", "descent", "a table"],
)
@one_trace()
def test_no_form_fails_more_often_than_delta(build, gap, within):
    problem = build()
    values = np.array(
        [[jb.tighten(x, problem, steps=0, key=key).value for x in FORMS] for key in range(KEYS)]
    )
    assert (values < gap).sum(0).max() <= stats.binom.isf(0.02, KEYS, DELTA)
    assert values[:, 0].mean() < within * gap
    assert agrees(problem.estimate_gap(runs=4000), gap)


def test_a_result_says_which_gap_it_bounds():
    split, law = (jb.tighten(jb.Coupling(), memorizer(50, replace=x)) for x in (False, True))
    assert "probability 1 - 0.2, over random splits of 100 rows" in repr(split)
    assert "under the uniform law on 100 rows" in repr(law)
    assert agrees(law.problem.estimate_gap(), 0.5 * (1 - 1 / ROWS) ** N)


@one_trace()
def test_both_risks_are_estimated_in_the_units_of_the_loss():
    for found, exact in zip(signs().estimate_risks(runs=4000), risks_of_signs(), strict=True):
        assert agrees(found, exact)
    training, test = jb.TrainingProblem(100 + TABLE, jb.learners.Gibbs(0.0), 3).estimate_risks()
    assert [training.value, test.value] == pytest.approx([100 + TABLE.mean()] * 2, abs=0.01)
    assert "the training risk is about 100" in repr(training)


@one_trace()
def test_estimates_come_only_when_asked_and_never_with_an_error_of_zero():
    with pytest.raises(ValueError, match=r"pass loss_range=.*delta=None"):
        jb.tighten(jb.Chain(), memorizer(0, loss_range=None))
    for ends, error in (((0, 1), 1 / 60), (None, np.inf)):
        result = jb.tighten(jb.Chain(), memorizer(0, loss_range=ends, delta=None))
        assert (result.kind, result.value, result.standard_error) == ("estimate", 0, error)


def test_the_default_counts_suit_a_confidence_bound():
    def counts(**given):
        problem = signs(**{"runs": None, "swaps": None} | given)
        return problem.runs, problem.swaps

    assert [counts(), counts(runs=8), counts(swaps=1)] == [(640, 3), (8, 64), (1280, 1)]


def test_runs_are_shared_across_calls_and_are_never_stale(monkeypatch):
    made, blocks, state = [], _simulate._blocks, {"shift": np.zeros(2000, np.float32)}
    monkeypatch.setattr(_simulate, "_blocks", lambda *x: made.append(len(x[3])) or blocks(*x))
    monkeypatch.setattr(_running, "KEPT", type(_running.KEPT)(2**18, _running._size))

    def loss(weights, example):
        return weights + jnp.asarray(state["shift"])[example.astype(int)] < example

    def build(data=(0.0, 1.0, 0.0, 1.0)):
        options = {"loss": loss, "loss_range": (0, 1), "runs": 64, "swaps": 1}
        return jb.TrainingProblem(np.array(data), lambda key, rows: rows.mean(), 2, **options)

    first = [jb.tighten(bound, build()).value for bound in FORMS]
    assert made == [64, 4]
    state["shift"][1] = 9
    assert jb.tighten(jb.Chain(), build()).value < first[1] / 2
    jb.tighten(jb.Chain(), build((0.0, 1.0, 1.0, 1.0)))
    jb.tighten(jb.Chain(), build(), key=1)
    assert made == [64, 4, 64, 64, 64] and len(_running.KEPT) < 4


def test_a_search_is_shared_across_calls(monkeypatch):
    first = jb.tighten(jb.Chain(), signs(), steps=3)
    factors = first.params["factors"].copy()
    first.params["factors"][:] = 0
    monkeypatch.setattr(jb.optimize._tighten.Tightening, "_search", lambda *_: pytest.fail("again"))
    monkeypatch.setattr(_simulate, "_blocks", None)
    again = jb.tighten(jb.HockeyStick(), signs(), steps=3)
    np.testing.assert_array_equal(again.params["factors"], factors)


@one_trace()
def test_another_machines_rounding_verifies_and_an_edit_does_not(tmp_path):
    problem, drifted = signs(), signs(0.5003, 0.006)
    for bound in FORMS:
        result = jb.tighten(bound, problem, steps=0)
        result.save(tmp_path / "result.npz")
        # These runs differ by 6e-4 of their weights, and a few of their losses flip.
        elsewhere = jb.load(tmp_path / "result.npz", like=drifted)
        assert jb.tighten(bound, drifted, steps=0).value != result.value
        assert elsewhere.verify() == result.value
        edits = [
            {"value": 0.9999 * result.value},
            {"delta": 0.1},
            {"_terms": 0.9 * result._terms, "value": 0.9 * result.value},
            {"_terms": None},
            {"_key": jax.random.key(7)},
            {"problem": replace(problem, runs=199)},
            {"problem": replace(problem, delta=0.1), "delta": 0.1},
        ]
        for edit in edits:
            with pytest.raises(ValueError, match=r"witness|from 200 runs"):
                dataclasses.replace(result, **edit).verify()
