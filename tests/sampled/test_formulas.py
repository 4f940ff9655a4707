"""Each form on finitely many hypotheses, beside its formula on the enumerated problem."""

import equinox as eqx
import jax
import numpy as np
import pytest
from scipy import special

import jaxbounds as jb
from jaxbounds.bounds import bind
from jaxbounds.measures._couplings import log_kernels

pytestmark = pytest.mark.usefixtures("x64")
ORLICZ = np.sqrt(8 / 3)


def form_for(bound, sampled):
    return bind(bound, sampled)


def random_params(form):
    rng, shapes = np.random.default_rng(0), eqx.filter_eval_shape(type(form).init, form)
    return jax.tree.map(lambda x: 0.5 * rng.normal(size=x.shape), shapes)


@jax.jit
def totals_and_ceiling(form, params, posteriors):
    return form.terms(params, posteriors).sum(1), form.ceiling(params)[0]


def mean_term(form, params, exact):
    """The exact mean of the terms, which here are all under the ceiling."""
    totals, ceiling = totals_and_ceiling(form, params, exact.posterior)
    assert np.max(totals) <= ceiling < np.inf
    return exact.weights @ np.asarray(totals)


def statistics(exact, laws):
    """The marginal, and each hypothesis' divergence."""
    marginal = exact.weights @ laws
    return marginal, exact.weights @ special.rel_entr(laws, marginal) / marginal


def test_the_information_bounds_at_their_best_parameters(exact, sampled):
    marginal, divergences = statistics(exact, exact.posterior)
    information, prior = marginal @ divergences, {"prior_logits": np.log(marginal)}
    psi = exact.weights @ (exact.posterior * np.sqrt(np.log1p(exact.posterior / marginal))).sum(1)
    sigma, slopes = exact.scales.max(), {"log_slopes": np.log(2 * divergences) / 2}
    cases = [
        (
            jb.MutualInformation(),
            {"log_slopes": np.log(2 * information) / 2},
            sigma * np.sqrt(2 * information),
        ),
        (jb.HypothesisInformation(), slopes, marginal * exact.scales @ np.sqrt(2 * divergences)),
        (
            jb.HypothesisInformation(absolute=True),
            slopes,
            marginal * exact.scales @ np.sqrt(2 * (divergences + np.log(2))),
        ),
        (jb.Decorrelation(), {"log_tangent": np.array(1.0)}, ORLICZ * sigma * (psi + 1)),
        (
            jb.Decorrelation(relaxed=True, sharp=False),
            {"log_tangent": np.log(information)},
            sigma * np.sqrt(24 * (information + 4)),
        ),
    ]
    for bound, params, wanted in cases:
        found = mean_term(form_for(bound, sampled), prior | params, exact)
        assert found == pytest.approx(wanted / np.sqrt(exact.n), rel=1e-6), bound


@pytest.mark.parametrize(("sharp", "relaxed"), [(True, False), (False, True)])
def test_the_stochastic_chain_at_its_best_slopes(exact, sampled, sharp, relaxed):
    form = form_for(jb.StochasticChain(levels=2, sharp=sharp, relaxed=relaxed), sampled)
    params = random_params(form)
    kernels = jax.jit(lambda p: jax.nn.softmax(log_kernels(p, exact.metric)))(params)
    kernel = np.asarray(kernels)[0]
    steps = [
        (exact.posterior, kernel),
        (exact.posterior @ kernel, special.softmax(params["prior_logits"])),
    ]
    wanted, slopes = 0, []
    for laws, moves in steps:
        marginal, divergences = statistics(exact, laws)
        if relaxed:
            divergences = np.array([marginal @ divergences])
            length = np.sqrt(marginal @ (moves * exact.metric**2).sum(1))
            wanted += np.sqrt(2) * length * (np.sqrt(divergences[0]) + 2)
        else:
            wanted += marginal * (moves * exact.metric).sum(1) @ np.sqrt(divergences + np.log(2))
        slopes.append(np.log(2 * divergences) / 2)
    params |= {
        "reference_logits": np.log(exact.weights @ exact.posterior),
        "log_references": np.zeros((2, 5)),
        "log_slopes": np.array(slopes),
    }
    found = mean_term(form, params, exact)
    assert found == pytest.approx(ORLICZ * wanted / np.sqrt(exact.n), rel=1e-6)


def test_the_partition_chain_is_the_finite_one(exact, sampled):
    """The two break ties differently, so the points are spread until no two distances are equal."""
    points = np.array([0, 1.1, 2.3, 3.7, 5.4])
    metric = abs(points[:, None] - points).astype(exact.metric.dtype)
    exact, sampled = (eqx.tree_at(lambda p: p.metric, p, metric) for p in (exact, sampled))
    bound = jb.PartitionChain(levels=3)
    form = form_for(bound, sampled)
    params = {"reference_logits": np.log(exact.weights @ exact.posterior)}
    divergences = jax.jit(type(form)._levels)(form, params, exact.posterior)[1]
    params["log_slopes"] = np.log(2 * exact.weights @ np.asarray(divergences)) / 2
    assert mean_term(form, params, exact) == pytest.approx(float(bound(exact)), rel=1e-6)


@pytest.mark.parametrize("bound", [jb.Coupling(), jb.OrliczChain(levels=2)], ids=["one", "Orlicz"])
def test_a_rules_couplings_are_exact_and_give_its_terms(exact, sampled, bound):
    form = form_for(bound, sampled)
    params = random_params(form)

    @jax.jit
    def run(form, params, posteriors):
        plans, terms = form.plans(params, posteriors), form.terms(params, posteriors)
        return plans, form.references(params), form.prior(params), terms, form.ceiling(params)[0]

    plans, references, prior, terms, ceiling = map(np.asarray, run(form, params, exact.posterior))
    starts = np.concatenate([plans.sum(3), np.tile(prior, (len(plans), 1, 1))], 1)
    ends = np.concatenate([exact.posterior[:, None], plans.sum(2)], 1)
    assert plans.min() >= 0 and abs(starts - ends).max() < 1e-14
    if isinstance(bound, jb.Coupling):
        slopes = np.exp(params["log_slopes"][0][:, None] + params["log_slopes"][1])
        parts = special.kl_div(plans, references) / slopes + slopes * plans / 2
    else:
        references = references / references.sum((1, 2), keepdims=True)
        parts = ORLICZ * (plans * np.sqrt(np.log1p(plans / references)) + references)
    np.testing.assert_allclose(terms, (parts * exact.metric).sum((2, 3)) / np.sqrt(8), rtol=1e-10)
    assert exact.true_gap() < exact.weights @ terms.sum(1) < ceiling


def test_the_cut_is_valid_and_needed():
    """A learner that picks the largest of 64 normal gaps, under a prior that rules out 63."""
    gaps = np.random.default_rng(0).normal(size=(4000, 64))
    problem = jb.SampledProblem.from_posteriors(np.eye(64)[gaps.argmax(1)], 1, scales=1, delta=None)
    params = {"prior_logits": 30.0 * np.eye(64)[0], "log_slopes": np.log(2.0)}
    result = jb.tighten(jb.MutualInformation(), problem, start=params, steps=0)
    # Uncut, the terms would average 11.
    assert gaps.max(1).mean() < result.value < 6
