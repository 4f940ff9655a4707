"""The parts of the contract that are not run for each row. See contract.py for the rest."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbounds as jb
from jaxbounds.report._catalogue import CATALOGUE
from tests.bounds.kinds import KINDS
from tests.shared.finite import ordinary


def test_every_row_is_covered():
    covered = [row.bound for kind in KINDS for row in kind.rows()]
    assert all(any(eqx.tree_equal(row.bound, bound) for bound in covered) for row in CATALOGUE)


@pytest.mark.parametrize("bound", [jb.Chain(levels=2), jb.Decorrelation()], ids=str)
def test_gradients_reach_the_learner_and_the_law(bound, x64):
    problem = ordinary()
    params = bound.init(problem)

    def value(beta, shift):
        p_z = problem.p_z + shift * jnp.array([1, -1, 0])
        made = jb.FiniteProblem.from_learner(problem.loss, p_z, 3, jb.learners.Gibbs(beta))
        return bound(made, params)

    function = jax.jit(jax.value_and_grad(value, (0, 1)))
    slopes = [(function(6 + a, b)[0] - function(6 - a, -b)[0]) / 2e-3 for a, b in 1e-3 * np.eye(2)]
    np.testing.assert_allclose(function(np.float64(6), np.float64(0))[1], slopes, rtol=2e-3)


def test_a_bound_never_sees_the_true_gap():
    problem = ordinary()
    spoilt = eqx.tree_at(lambda p: p.gaps, problem, np.full_like(problem.gaps, np.nan))
    assert jb.bounds.bind(jb.Chain(), problem).problem.gaps is None
    assert jb.MutualInformation()(spoilt) == jb.MutualInformation()(problem)
