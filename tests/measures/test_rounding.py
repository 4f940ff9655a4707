from fractions import Fraction

import jax
import numpy as np
import pandas as pd
import pytest

import jaxbounds as jb


def test_plans_are_rounded_to_couplings_along_any_leading_axes(dtype):
    rng = np.random.default_rng(0)
    sources, target = rng.dirichlet(np.ones(3), 5), np.array([0.5, 0.5, 0, 0])
    plans = rng.random((5, 3, 4)) / 6
    plans[0], plans[1, 0] = np.outer(sources[0], target), (np.nan, np.inf, -1, 0)
    rounded, slack = np.asarray(jb.measures.round_plan(plans, sources, target)), np.finfo(dtype).eps
    assert rounded.dtype == dtype and rounded.min() >= 0
    np.testing.assert_allclose(rounded.sum(2), sources, atol=4 * slack)
    np.testing.assert_allclose(rounded.sum(1) - target, 0, atol=4 * slack)
    np.testing.assert_allclose(rounded[0], plans[0], atol=4 * slack)


def test_a_plan_with_bad_marginals_is_refused_or_infinite():
    with pytest.raises(ValueError, match="target must sum to 1"):
        jb.measures.round_plan(np.eye(2), [0.5, 0.5], [0.5, 0.6])
    with pytest.raises(ValueError, match="plan must have shape"):
        jb.measures.round_plan(np.eye(3), [0.5, 0.5], [0.5, 0.5])
    traced = jax.jit(jb.measures.round_plan)(np.eye(2), np.full(2, 0.5), np.full(2, 0.6))
    assert np.isposinf(traced).all()


def test_the_margin_covers_a_sum_that_cancels(dtype):
    terms = np.random.default_rng(0).normal(size=(50, 400)).astype(dtype)
    terms[:, -1] -= terms.sum(1)
    exact, size = (
        np.array([float(sum(map(Fraction, row.tolist()))) for row in terms]),
        abs(terms).sum(1),
    )
    raised = np.asarray(jb.measures.with_margin(terms.sum(1), size=size, terms=400))
    assert raised.dtype == dtype and np.any(terms.sum(1) < exact)
    assert np.all((exact < raised) & (raised < exact + 20 * np.finfo(dtype).eps * size))
    assert jb.measures.with_margin(np.nan) == np.inf and jb.measures.with_margin(-1.0) > -1


LAW = pd.Series([0.5, 0.3, 0.2], list("abc"))
OTHER, SIZES = pd.Series([0.1, 0.1, 0.8], LAW.index), pd.Series([1.0, 0.2, 0.5], LAW.index)
CHANNEL = pd.DataFrame([[0.7, 0.2, 0.1], [0.1, 0.1, 0.8], [0, 1, 0]], LAW.index, LAW.index)


@pytest.mark.parametrize(
    "function, arguments",
    [
        (jb.measures.kl_divergence, (LAW, OTHER)),
        (jb.measures.psi_divergence, (LAW, OTHER)),
        (jb.measures.mutual_information, (LAW, CHANNEL)),
        (jb.measures.conditional_divergence, (LAW, CHANNEL, OTHER)),
        (jb.measures.orlicz_norm, (SIZES, LAW)),
        (jb.measures.decorrelation, (LAW, OTHER, SIZES, SIZES / 2)),
        (jb.measures.round_plan, (CHANNEL / 3, LAW, OTHER)),
        (jb.pacbayes.kl_inverse, (LAW, SIZES)),
    ],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_arguments_are_matched_by_their_labels(function, arguments):
    expected = function(*(x.to_numpy() for x in arguments))
    shuffled = [x.iloc[np.roll(np.arange(3), k)] for k, x in enumerate(arguments)]
    np.testing.assert_allclose(function(*shuffled), expected, rtol=1e-6)
    with pytest.raises(ValueError, match="labels"):
        function(arguments[0], arguments[1].rename(index={"a": "z"}), *arguments[2:])
