"""The user's own prior on a Gaussian problem."""

import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxbounds as jb

GAIN, NOISE = np.array([[0.5, 0.2], [-0.1, 0.4]]), np.array([[1.0, 0.3], [0.3, 0.6]])
MEAN, MARGINAL = np.array([3.0, -1.0]), GAIN @ GAIN.T + NOISE
PROBLEM = jb.GaussianProblem(GAIN, NOISE, 1.0, 9, mean=MEAN, scale=0.6)
PRIOR = {"mean": np.array([2.0, 0.5]), "covariance": np.array([[2.0, -0.7], [-0.7, 1.0]])}


def test_decorrelation_from_a_full_prior_matches_its_formula():
    shift, covariance = PRIOR["mean"] - MEAN, PRIOR["covariance"]
    second = np.linalg.solve(covariance, MARGINAL + np.outer(shift, shift))
    divergence = (
        np.trace(second) - 2 + np.log(np.linalg.det(covariance @ np.linalg.inv(NOISE)))
    ) / 2
    # E r^(-1/2), by the Bhattacharyya coefficient of each posterior in a sample of them.
    shifts = np.random.default_rng(0).normal(size=(200_000, 2)) @ GAIN.T - shift
    both, sizes = NOISE + covariance, np.linalg.det(NOISE @ covariance) ** 0.25
    decay = np.exp(-(shifts @ np.linalg.inv(both) * shifts).sum(1) / 4).mean()
    overlap = sizes / np.sqrt(np.linalg.det(both / 2)) * decay
    result = jb.tighten(jb.Decorrelation().with_prior(PRIOR), PROBLEM)
    wanted = 0.2 * np.sqrt(8 / 3) * (np.sqrt(divergence + 0.805 * overlap) + 1)
    assert result.value == pytest.approx(wanted, rel=2e-4)
    np.testing.assert_array_equal(result.prior["covariance"], covariance)


def test_a_family_finds_the_marginal(tmp_path):
    def family(mean, factor):
        return {"mean": mean, "covariance": jnp.tril(factor) @ jnp.tril(factor).T}

    bound = jb.Decorrelation(relaxed=True).with_prior(Partial(family, MEAN + 0.5, np.eye(2)))
    jb.tighten(bound, PROBLEM).save(tmp_path / "result.npz")
    result = jb.load(tmp_path / "result.npz")
    np.testing.assert_allclose(result.prior["covariance"], MARGINAL, atol=1e-3)
    root = np.sqrt(PROBLEM.mutual_information() + np.log(2))
    assert result.verify() == pytest.approx(0.2 * np.sqrt(8 / 3) * (root + 1))


def test_a_chain_ends_at_any_prior_for_the_same_value():
    result = jb.tighten(jb.Coupling().with_prior((0.0, 1.0)), PROBLEM)
    assert result.value == pytest.approx(jb.tighten(jb.Coupling(), PROBLEM).value)
    np.testing.assert_array_equal(result.prior["covariance"], np.eye(2))
    for bound in (jb.Chain(), jb.StochasticChain(), jb.OrliczChain(), jb.GeodesicChain()):
        form = jb.bounds.bind(bound.with_prior(PRIOR), PROBLEM)
        np.testing.assert_array_equal(form.prior({})["mean"], PRIOR["mean"])


def test_a_bound_with_no_prior_to_choose_refuses_one():
    with pytest.raises(ValueError, match="with_prior does not apply"):
        jb.MutualInformation().with_prior(PRIOR)(PROBLEM)
