"""What is reported, beside the exact value of the same fitted bound."""

import gc

import equinox as eqx
import jax
import numpy as np
import pytest
from scipy import special, stats

import jaxbounds as jb
from jaxbounds._core import replace
from jaxbounds.bounds import bind
from jaxbounds.montecarlo import _running


@jax.jit
def _pieces(form, params, posteriors):
    levels, closing = form._levels(params)
    level = jax.tree.map(lambda x: x[0], levels)
    tilt, terms = jax.vmap(level.tilt)(posteriors), form.terms(params, posteriors)
    return level, closing, tilt, terms, form.ceiling(params)


@pytest.fixture(scope="module")
def enumerate_chain(exact, sampled):
    """Each scenario's term of a chain of two levels, from its couplings in full, and the cut."""

    def run(result):
        with jax.enable_x64(True):
            form, params = bind(result.bound, sampled), result.params
            pieces = jax.tree.map(np.asarray, _pieces(form, params, exact.posterior))
        level, closing, tilt, found, cut = pieces
        moves = level.kernel * np.exp(tilt)[:, None]
        plans = exact.posterior[:, :, None] * moves / moves.sum(2, keepdims=True)
        references, slopes = level.kernel * np.outer(*level.references), np.outer(*level.slopes)
        parts = special.kl_div(plans, references) / slopes + slopes * plans / 2
        source, terms = plans.sum(1), (exact.metric * parts).sum((1, 2))
        ends = exact.metric @ result.prior, exact.scales
        assert any(np.allclose(closing.scales, end, rtol=1e-12) for end in ends)
        parts = special.kl_div(source, closing.references) / closing.slopes
        terms += (parts + closing.slopes * source / 2) @ closing.scales
        np.testing.assert_allclose(found.sum(1), terms / np.sqrt(exact.n), rtol=1e-8)
        return terms / np.sqrt(exact.n), *cut

    return run


def fit_rows(exact, rows, key=0):
    scales = {"metric": exact.metric, "scales": exact.scales}
    problem = jb.SampledProblem.from_posteriors(rows, exact.n, delta=None, **scales)
    return jb.tighten(jb.Chain(levels=2), problem, steps=300, key=key)


@pytest.fixture(scope="module")
def fitted(exact, sampled):
    """A chain that was fitted on stored runs, reported on the sampler's draws."""
    start = fit_rows(exact, np.random.default_rng(0).choice(exact.posterior, 4000, p=exact.weights))
    return jb.tighten(start.bound, sampled, start=start, steps=0, key=1)


def test_the_estimate_agrees_with_the_exact_value(exact, fitted, enumerate_chain):
    terms, ceiling, remainder = enumerate_chain(fitted)
    mean = exact.weights @ np.minimum(terms, ceiling)
    error = np.sqrt(exact.weights @ (np.minimum(terms, ceiling) - mean) ** 2 / 20_000)
    assert fitted.kind == "estimate"
    assert abs(fitted.value - mean - remainder) < 3 * fitted.standard_error
    assert fitted.standard_error == pytest.approx(error, rel=0.05)
    assert exact.true_gap() < mean + remainder < 1.3 * exact.true_gap()


def test_a_fit_on_few_draws_does_not_bias_the_report(exact, enumerate_chain):
    scores, optimism = [], []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        rows = rng.choice(exact.posterior, 4000, p=exact.weights)
        # The rows that fit and judge are three draws, repeated.
        rows[::2] = np.resize(rows[:6:2], (2000, 5))
        result = fit_rows(exact, rows, seed)
        terms, ceiling, remainder = enumerate_chain(result)
        value = exact.weights @ np.minimum(terms, ceiling) + remainder
        seen = [abs(exact.posterior - row).sum(1).argmin() for row in rows[:6:2]]
        assert value > exact.true_gap()
        scores.append((result.value - value) / result.standard_error)
        optimism.append((terms[seen].mean() - value) / result.standard_error)
    assert min(scores) > -3 and abs(np.mean(scores)) < 3 / np.sqrt(12)
    # A report on the fitting draws would have failed.
    assert max(optimism) < -10


def test_the_odd_rows_report_and_never_fit(exact, enumerate_chain):
    scenarios = np.random.default_rng(0).choice(len(exact.weights), 4000, p=exact.weights)
    rows = exact.posterior[scenarios]
    first = fit_rows(exact, rows)
    terms, ceiling, remainder = enumerate_chain(first)
    terms = np.minimum(terms, ceiling)[scenarios[1::2]]
    assert first.value == pytest.approx(terms.mean() + remainder, rel=1e-9)
    assert first.standard_error == pytest.approx(stats.sem(terms))
    rows[1::2] = np.eye(5)[0]
    assert eqx.tree_equal(fit_rows(exact, rows).params, first.params)


def test_a_confidence_bound_is_just_above_the_exact_value(exact, sampled, fitted, enumerate_chain):
    result = jb.tighten(fitted.bound, replace(sampled, delta=0.001), start=fitted, steps=0, key=5)
    terms, ceiling, remainder = enumerate_chain(result)
    value = exact.weights @ np.minimum(terms, ceiling) + remainder
    assert (result.kind, result.delta) == ("confidence bound", 0.001)
    assert value < result.value < 1.05 * value


def test_memory_does_not_grow_with_the_draws(sampled, fitted, monkeypatch):
    held = []

    def watch():
        held.append(sum(x.nbytes for x in jax.live_arrays()))

    # It is called before each block.
    monkeypatch.setattr(_running, "check_interrupt", watch)
    peaks = []
    for draws in (20_000, 60_000):
        gc.collect()
        held.clear()
        jb.tighten(fitted.bound, replace(sampled, draws=draws), start=fitted, steps=0)
        assert len(held) >= draws // 1024
        peaks.append(max(held))
    assert peaks[1] <= peaks[0] + 4096


def test_the_gap_is_estimated(exact, sampled):
    found = sampled.estimate_gap(key=3)
    assert abs(found.value - exact.true_gap()) < 3 * found.standard_error < 0.05 * found.value


def test_a_result_is_saved_and_loaded(sampled, fitted, tmp_path):
    fitted.save(path := tmp_path / "result.npz")
    bare = jb.load(path)
    assert (bare.value, bare.standard_error) == (fitted.value, fitted.standard_error)
    with pytest.raises(ValueError, match="like="):
        bare.verify()
    assert jb.load(path, like=sampled).verify() == fitted.value
    with pytest.raises(ValueError, match="like must be built from the sample and learner"):
        jb.load(path, like=jb.SampledProblem.from_posteriors(np.eye(16), 8, scales=1))
