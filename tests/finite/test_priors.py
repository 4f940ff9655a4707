"""`with_prior` on each finite bound that has a prior."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import softmax

import jaxbounds as jb
from jaxbounds.bounds import bind
from tests.shared.finite import ordinary

pytestmark = pytest.mark.usefixtures("x64")

LAW, WITH_ZERO = np.array([0.1, 0.2, 0.3, 0.4]), np.array([0.5, 0.2, 0.3, 0])
COUPLED = [
    jb.Chain(levels=2),
    jb.Coupling(),
    jb.OrliczChain(levels=1),
    jb.StochasticChain(levels=2),
    jb.GeodesicChain(levels=1),
    jb.SelfNormalizedChain(levels=1),
    jb.SymmetrizedChain(levels=1),
    jb.SymmetrizedCoupling(),
]
DIRECT = [jb.Decorrelation(), jb.Decorrelation(relaxed=True), jb.ConditionalDecorrelation()]


@pytest.mark.parametrize("bound", COUPLED, ids=lambda bound: type(bound).__name__)
def test_a_chain_ends_at_a_fixed_prior_even_one_with_a_zero(bound):
    @jax.jit
    def run(law, problem):
        form = bind(bound.with_prior(law), problem)
        params = form.init()
        return form(params), form.couplings(params)[-1].sum(1)

    for law in (LAW, WITH_ZERO):
        value, ends = run(law, ordinary())
        np.testing.assert_allclose(ends - law, 0, atol=1e-14)
        assert ordinary().true_gap() <= value < np.inf


@pytest.mark.parametrize("bound", DIRECT, ids=str)
def test_a_fixed_prior_is_the_bound_at_those_logits_and_is_infinite_if_it_misses(bound):
    logits = np.broadcast_to(np.log(LAW), np.shape(bound.init(ordinary())["prior_logits"]))
    result = jb.tighten(bound.with_prior(LAW), ordinary())
    assert result.value == pytest.approx(float(bound(ordinary(), {"prior_logits": logits})))
    np.testing.assert_allclose(result.prior - LAW, 0, atol=1e-14)
    assert jb.tighten(bound.with_prior(WITH_ZERO), ordinary()).value == np.inf


def test_a_family_is_learnt_for_all_supersamples_at_once():
    bound, places = jb.ConditionalDecorrelation(), np.arange(4.0)
    family = jax.tree_util.Partial(lambda slope: slope * jnp.arange(4), 1.0)
    best = minimize_scalar(
        lambda x: float(bound(ordinary(), {"prior_logits": np.tile(x * places, (56, 1))}))
    )
    result = jb.tighten(bound.with_prior(family), ordinary())
    assert result.value == pytest.approx(best.fun, rel=1e-6)
    np.testing.assert_allclose(result.prior - softmax(best.x * places), 0, atol=2e-3)


@pytest.mark.parametrize(
    "bound",
    [
        jb.MutualInformation(),
        jb.Wasserstein(),
        jb.PartitionChain(),
        jb.GeodesicChain(entropic=False),
        jb.ConditionalMutualInformation(),
        jb.ConditionalDecorrelation(relaxed=True),
    ],
    ids=lambda bound: type(bound).__name__,
)
def test_a_bound_without_a_free_prior_refuses_one(bound):
    with pytest.raises(ValueError, match="with_prior does not apply"):
        bound.with_prior(LAW)(ordinary())


def test_a_labelled_prior_is_matched_to_the_table(tmp_path):
    loss = pd.DataFrame(np.random.default_rng(0).random((4, 2)), index=list("abcd"))
    problem = jb.FiniteProblem.from_learner(loss, [0.6, 0.4], 3, jb.learners.Gibbs(5.0))
    law = pd.Series(LAW, loss.index)
    result = jb.tighten(jb.Decorrelation().with_prior(law[::-1]), problem.per_sample())
    np.testing.assert_allclose(result.prior, LAW)
    result.save(tmp_path / "labelled.npz")
    assert jb.load(tmp_path / "labelled.npz").verify() == result.value
    with pytest.raises(ValueError, match="labels of prior"):
        jb.Decorrelation().with_prior(law.rename({"a": "e"}))(problem)
    other = jb.FiniteProblem.from_learner(loss[::-1], [0.6, 0.4], 3, jb.learners.Gibbs(5.0))
    with pytest.raises(ValueError, match="labels differ"):
        jb.sweep(jb.Decorrelation(), [problem, other], share_prior=True)
