"""Offsets in the calls that the contract does not make."""

import jax
import numpy as np
import pytest

import jaxbounds as jb

# [hypothesis, sample]. ERM on two tosses has a gap of 0.0075, and never picks the last hypothesis.
COIN = 0.03 * np.array([[0, 1], [1, 0], [0.75, 1]])


def view(table, learner=None):
    learner = learner or jb.learners.ERM()
    return jb.FiniteProblem.from_learner(table, [0.5, 0.5], 2, learner, half_range=True)


@pytest.mark.parametrize(
    "bound",
    [jb.ConditionalHypothesisInformation(), jb.SymmetrizedChain(levels=1, sharp=False)],
    ids=lambda bound: type(bound).__name__,
)
def test_a_per_sample_view_taken_under_jit_ignores_an_offset(bound):
    run = jax.jit(lambda problem: (bound(problem.per_sample()), problem.per_sample().true_gap()))
    (clean, _), (shifted, gap) = (run(view(offset + COIN)) for offset in (0, 1e6))
    assert gap == pytest.approx(0.0075, rel=1e-5)
    assert 0.0075 <= shifted == pytest.approx(float(clean), rel=1e-4) and clean < 0.2


def test_a_problem_built_under_a_transform_from_a_concrete_table_ignores_an_offset():
    def value(beta, offset):
        problem = view(offset + COIN, jb.learners.Gibbs(beta)).per_sample()
        return jb.ConditionalMutualInformation()(problem)

    both = jax.jit(lambda beta: [jax.value_and_grad(value)(beta, x) for x in (0, 1e6)])
    clean, shifted = both(50.0)
    assert 0 < min(clean) <= max(clean) < 0.2
    np.testing.assert_allclose(shifted, clean, rtol=1e-4)


def test_a_saved_problem_ignores_an_offset(tmp_path):
    bound = jb.ConditionalMutualInformation()
    clean = jb.tighten(bound, view(COIN).per_sample()).value
    jb.tighten(bound, view(1e6 + COIN).per_sample()).save(tmp_path / "result.npz")
    found = jax.jit(bound)(jb.load(tmp_path / "result.npz").problem)
    assert 0.0075 <= found == pytest.approx(clean, rel=1e-3) and clean < 0.03
