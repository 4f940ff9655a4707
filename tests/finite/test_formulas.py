"""Each bound on a finite problem against its formula, written out in NumPy."""

import functools
import itertools

import jax
import numpy as np
import ot
import pytest
from scipy.optimize import minimize, minimize_scalar
from scipy.special import logsumexp, rel_entr, softmax

import jaxbounds as jb
from tests.shared.finite import N, ordinary, with_zeros

pytestmark = pytest.mark.usefixtures("x64")

ORLICZ, LOG2 = np.sqrt(8 / 3), np.log(2)


def root_log(ratio):
    return np.sqrt(np.log1p(ratio))


def mean(problem, values):
    return np.tensordot(problem.weights, values, 1)


def mass_and_divergence(problem, masses):
    """The probability of each event, and D(P(S | event) || P(S))."""
    mass = mean(problem, masses)
    entropy = np.maximum(mean(problem, rel_entr(masses, mass + 1e-300)), 0)
    return mass, entropy / (mass + 1e-300)


def edge_bound(problem, plans):
    terms = (mass_and_divergence(problem, plan) for plan in plans)
    return sum(np.sum(m * problem.metric * np.sqrt(2 * d / problem.n)) for m, d in terms)


def information(problem, channel):
    return np.dot(*mass_and_divergence(problem, channel))


@functools.cache
def random_chain(levels):
    """Couplings of `ordinary` from its posterior to a prior, and a reference law for each."""
    rng, source, plans = np.random.default_rng(levels), ordinary().posterior, []
    for level in range(levels):
        size = source.shape[1]
        target = rng.dirichlet(np.ones(size), len(source) if level < levels - 1 else 1)
        target, cost = np.broadcast_to(target, source.shape), rng.random((size, size))
        solve = functools.partial(ot.sinkhorn, M=cost, reg=0.5, stopThr=1e-15, warn=False)
        plans.append([solve(a, b) for a, b in zip(source, target, strict=True)])
        source = target
    plans, tilt = np.array(plans), rng.normal(size=(levels, size, size))
    references = softmax(np.log(mean(ordinary(), plans.swapaxes(0, 1))) + tilt, (1, 2))
    return plans, references, {"couplings": plans, "log_reference": tilt}


def squares(problem, centred):
    """The mean square of each difference of losses, under the law and over each sample."""
    h = problem.loss[:, None] - problem.loss
    h = h - centred * (h @ problem.p_z)[..., None]
    return h**2 @ problem.p_z, np.einsum("uvz,sz->suv", h**2, problem.counts / N)


def test_mutual_information_bounds():
    problem = ordinary()
    mass, divergence = mass_and_divergence(problem, problem.posterior)
    expected = problem.scales.max() * np.sqrt(2 * mass @ divergence / N)
    assert jb.MutualInformation()(problem) == pytest.approx(expected, rel=1e-9)
    expected = mass @ (problem.scales * np.sqrt(2 * divergence / N))
    assert jb.HypothesisInformation()(problem) == pytest.approx(expected, rel=1e-9)


def test_absolute_hypothesis_information():
    problem = ordinary()

    def least(d):
        squared = minimize_scalar(lambda th: (2 * d - np.log(1 - th)) / th, bounds=(1e-9, 1 - 1e-9))
        return min(2 * (d + LOG2), squared.fun)

    mass, divergence = mass_and_divergence(problem, problem.posterior)
    expected = mass @ (problem.scales * np.sqrt(np.array([*map(least, divergence)]) / N))
    assert jb.HypothesisInformation(absolute=True)(problem) == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize("sharp", [True, False])
def test_theorem_1_and_corollary_1(sharp):
    problem, prior = ordinary(), np.array([0.1, 0.2, 0.3, 0.4])
    params, sigma = {"prior_logits": np.log(prior)}, problem.scales.max()
    factor = sigma * np.sqrt((8 / 3 if sharp else 12) / N)
    terms = problem.posterior * root_log(problem.posterior / prior)
    theorem = factor * (mean(problem, terms).sum() + 1)
    assert jb.Decorrelation(sharp=sharp)(problem, params) == pytest.approx(theorem, rel=1e-9)
    d = mean(problem, rel_entr(problem.posterior, prior)).sum()
    corollary = factor * (np.sqrt(d + LOG2) + 1) if sharp else sigma * np.sqrt(24 * (d + 4) / N)
    value = jb.Decorrelation(sharp=sharp, relaxed=True)(problem, params)
    assert value == pytest.approx(corollary, rel=1e-9)
    assert corollary >= theorem


@pytest.mark.parametrize("problem", [ordinary, with_zeros])
def test_the_best_prior_is_within_its_certified_gap(problem):
    problem = problem()

    def objective(prior):
        return mean(problem, problem.posterior * root_log(problem.posterior / prior)).sum()

    least = minimize(lambda x: objective(softmax(x)), np.zeros(4), tol=1e-12).fun
    prior = softmax(jb.Decorrelation().init(problem)["prior_logits"])
    assert objective(prior) <= least + 1e-8
    # The objective is convex, so its slopes bound how far it is above its minimum.
    ratio = problem.posterior / prior
    slopes = mean(problem, ratio**2 / (2 * (1 + ratio) * root_log(ratio) + 1e-300))
    assert slopes.max() - prior @ slopes <= 1e-8


@pytest.mark.parametrize("sharp", [True, False])
def test_theorem_3(sharp):
    """The sample and the ghost sample are enumerated as sequences."""
    problem, ((plan,), (reference,), params) = ordinary(), random_chain(1)
    h, total = problem.loss[:, None] - problem.loss, 0
    sequences = np.array([*itertools.product(range(3), repeat=N)])
    for sample, ghost in itertools.product(sequences, repeat=2):
        s = np.argmax((problem.counts == np.bincount(sample, minlength=3)).all(1))
        sigma = np.linalg.norm(h[..., ghost] - h[..., sample], axis=-1)
        fixed = np.sum(reference * sigma) if sharp else np.sqrt(np.sum(reference * sigma**2))
        moved = np.sum(plan[s] * sigma * root_log(plan[s] / reference))
        total += problem.p_z[[*sample, *ghost]].prod() * (moved + fixed)
    expected = np.sqrt(8 / 3 if sharp else 24) / N * total
    assert jb.SymmetrizedCoupling(sharp=sharp)(problem, params) == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("sharp", [True, False])
def test_corollary_3_is_theorem_4_with_one_level_and_is_above_theorem_3(sharp):
    problem, (_, _, params) = ordinary(), random_chain(1)
    corollary = jb.SymmetrizedChain(levels=1, sharp=sharp)(problem, params)
    assert corollary == pytest.approx(theorem_4(1, sharp), rel=1e-8)
    assert corollary >= jb.SymmetrizedCoupling(sharp=sharp)(problem, params)


def theorem_4(levels, sharp):
    problem, (plans, references, _) = ordinary(), random_chain(levels)
    law, sample = squares(problem, centred=sharp)
    moved = np.sqrt(law + sample) if sharp else np.sqrt(law) + np.sqrt(sample)
    fixed = np.sqrt((2 if sharp else 1) * law)
    total = sum(
        np.sum(mean(problem, plan * moved * root_log(plan / rho)) + rho * fixed)
        for plan, rho in zip(plans, references, strict=True)
    )
    return np.sqrt((8 / 3 if sharp else 48) / N) * total


@pytest.mark.parametrize("sharp", [True, False])
def test_theorem_4(sharp):
    value = jb.SymmetrizedChain(levels=2, sharp=sharp)(ordinary(), random_chain(2)[2])
    assert value == pytest.approx(theorem_4(2, sharp), rel=1e-8)


@pytest.mark.parametrize("sharp", [True, False])
def test_theorem_5(sharp):
    problem, (plans, references, params) = ordinary(), random_chain(2)
    total = sum(
        np.sum(ORLICZ * problem.metric * (mean(problem, plan * root_log(plan / rho)) + rho))
        for plan, rho in zip(plans, references, strict=True)
    )
    expected = np.sqrt((1 if sharp else 2) / N) * total
    assert jb.OrliczChain(2, sharp=sharp)(problem, params) == pytest.approx(expected, rel=1e-8)


@pytest.mark.parametrize("sharp", [True, False])
def test_corollary_4(sharp):
    problem = ordinary()
    result = jb.tighten(jb.StochasticChain(levels=2, sharp=sharp), problem, steps=0)
    d, first, second = ORLICZ * problem.metric, 0, 0
    for plan in result.couplings():
        mixed, (mass, divergence) = mean(problem, plan), mass_and_divergence(problem, plan.sum(2))
        root = np.sqrt(divergence + LOG2) if sharp else np.sqrt(divergence) + 1
        first += root @ (mixed * d).sum(1)
        root = np.sqrt(mass @ divergence + LOG2) if sharp else np.sqrt(mass @ divergence) + 2
        second += root * np.sqrt(np.sum(mixed * d**2))
    factor = np.sqrt((1 if sharp else 2) / N)
    assert result.value == pytest.approx(factor * first, rel=1e-7)
    relaxed = jb.StochasticChain(levels=2, sharp=sharp, relaxed=True)(problem, result.params)
    assert relaxed == pytest.approx(factor * second, rel=1e-7)
    assert second >= first


def corollary_5(problem, plans, sharp):
    d, total = ORLICZ * problem.metric, 0
    for plan in plans:
        divergence = np.maximum(rel_entr(plan, mean(problem, plan) + 1e-300).sum((1, 2)), 0)
        length = np.sqrt((plan * d**2).sum((1, 2)))
        if sharp:
            total += mean(problem, length * np.sqrt(divergence + LOG2) + (plan * d).sum((1, 2)))
        else:
            total += np.sqrt(2) * mean(problem, length * (np.sqrt(divergence) + 2))
    return total / np.sqrt(N)


@pytest.mark.parametrize("sharp", [True, False])
def test_corollary_5(sharp):
    problem, plans = ordinary(), random_chain(2)[0]
    value = jb.GeodesicChain(levels=2, sharp=sharp)(problem, {"couplings": plans})
    assert value == pytest.approx(corollary_5(problem, plans, sharp), rel=1e-8)
    assert value >= jb.OrliczChain(levels=2, sharp=sharp)(problem, {"couplings": plans})


def test_corollary_5_with_optimal_couplings():
    problem = ordinary()
    marginal = mean(problem, problem.posterior)
    plans = np.array([[ot.emd(row, marginal, problem.metric**2) for row in problem.posterior]])
    value = jax.jit(jb.GeodesicChain(entropic=False))(problem)
    assert value == pytest.approx(corollary_5(problem, plans, True), rel=5e-3)


def test_the_self_normalized_chain():
    problem, plans = ordinary(), random_chain(2)[0]
    expected, (law, sample) = 0, squares(problem, centred=True)
    for plan in plans:
        mass, divergence = mass_and_divergence(problem, plan)
        spread = mean(problem, plan * (2 * law + sample) / 3)
        expected += np.sqrt(2 * mass * divergence * spread / N).sum()
    value = jb.SelfNormalizedChain(levels=2)(problem, {"couplings": plans})
    assert value == pytest.approx(expected, rel=1e-8)


@pytest.mark.quick
@pytest.mark.parametrize("replacement", [True, False])
@pytest.mark.parametrize(
    "rows",
    [[0, 1] * 4, [0, 0.1, 0.3, 0.4, 0.7, 0.8, 1, 50], [0] * 199 + [1000]],
    ids=["coin", "one large", "one rare and large"],
)
def test_the_variance_lemma_by_enumeration(rows, replacement):
    rows = (np.mean(rows) - rows) / np.std(rows)  # So V is 1.
    t = np.geomspace(1e-3, 30, 30)
    t = np.concatenate([-t, t])[:, None]

    def largest_log_mean(n, share):
        """Over t, when V_S has this share of the variance term and V has the rest."""
        if replacement:
            drawn = np.array(list(itertools.product(rows, repeat=n)))
        else:
            drawn = np.array(list(itertools.combinations(rows, n)))
        variance = 1 - share + share * np.mean(drawn**2, 1)
        exponents = t * drawn.sum(1) - t**2 * n * variance / 2
        return logsumexp(exponents, 1, b=1 / len(drawn)).max()

    most = 2 if len(rows) > 8 else 4 if replacement else len(rows)
    assert all(largest_log_mean(n, 1 / 3) <= 1e-12 for n in range(1, most + 1))
    if np.ptp(abs(rows)) > 1:
        # On skewed rows the check is sharp enough to refuse either variance alone.
        assert min(largest_log_mean(1, 0), largest_log_mean(1, 1)) > 1e-3


def test_the_self_normalized_chain_is_near_the_truth_on_mean_gibbs():
    problem = jb.examples.finite("mean-gibbs")
    assert 1 <= jb.tighten(jb.SelfNormalizedChain(), problem).value / problem.true_gap() <= 1.035


@pytest.mark.parametrize(
    "bound", [jb.SelfNormalizedChain(1), jb.SymmetrizedChain(1), jb.SymmetrizedCoupling()], ids=str
)
def test_the_losses_of_a_symbol_that_never_occurs_change_nothing(bound):
    def learner(counts):
        return jax.nn.softmax(counts[:2] / 50)

    with jax.enable_x64(False):
        plain, huge = (
            jb.FiniteProblem.from_learner([[0, 1, loss], [1, 0, 0]], [0.5, 0.5, 0], N, learner)
            for loss in (0, 1e25)
        )
        value, expected = float(bound(huge)), float(bound(plain))
    assert abs(huge.true_gap()) <= value == pytest.approx(expected, rel=1e-4)


def test_the_coupling_bound():
    plans = random_chain(1)[0]
    value = jb.Coupling()(ordinary(), {"couplings": plans})
    assert value == pytest.approx(edge_bound(ordinary(), plans), rel=1e-8)


@pytest.mark.parametrize("bound", [jb.Chain(2), jb.Chain(2, sinkhorn=True), jb.Coupling()], ids=str)
@pytest.mark.parametrize("problem", [ordinary, with_zeros])
def test_the_couplings_are_exact_and_witness_the_value(bound, problem):
    problem = problem()
    result = jb.tighten(bound, problem, steps=500)
    plans = result.couplings()
    assert plans.dtype == np.float64 and plans.min() >= 0
    laws = [problem.posterior, *plans.sum(2)]
    np.testing.assert_allclose(plans.sum(3), laws[:-1], rtol=0, atol=1e-10)
    np.testing.assert_allclose(laws[-1] - result.prior, 0, atol=1e-10)
    assert result.value * (1 - 1e-5) <= edge_bound(problem, plans) <= result.value
    assert result.shares().sum() == pytest.approx(result.value)


def test_the_coupling_bound_is_zero_for_a_learner_that_ignores_the_data():
    problem = ordinary()
    blind = jb.FiniteProblem.from_learner(
        problem.loss, problem.p_z, N, jb.learners.Gibbs(0.0, prior=[0.1, 0.2, 0.3, 0.4])
    )
    diagonal = {"couplings": np.broadcast_to(np.diag(blind.posterior[0]), (1, 10, 4, 4))}
    for bound in (jb.SymmetrizedCoupling(), jb.SymmetrizedCoupling(sharp=False), jb.Coupling()):
        # Rounding the plan may leave an eps off the diagonal, and the printed form takes its root.
        assert 0 <= bound(blind, diagonal) < (1e-12 if getattr(bound, "sharp", True) else 1e-7)
    assert jb.tighten(jb.Coupling(), blind).value < 1e-7


def test_wasserstein_is_the_transport_distance_after_the_best_shifts():
    """With three hypotheses, a grid over two shifts finds the least distance."""

    def exact(problem, shifts):
        table = problem.loss + np.array(shifts)[:, None]
        cost, marginal = abs(table[:, None] - table).max(-1), mean(problem, problem.posterior)
        return mean(problem, np.array([ot.emd2(row, marginal, cost) for row in problem.posterior]))

    gains = []
    for seed in range(3):
        loss = np.random.default_rng(seed).random((3, 3)) + np.array([[0], [0.3], [0.1]])
        problem = jb.FiniteProblem.from_learner(loss, [0.5, 0.3, 0.2], 1, jb.learners.Gibbs(3))
        grid = itertools.product(np.linspace(-1, 1, 9), repeat=2)
        start = min(grid, key=lambda c: exact(problem, [0, *c]))
        least = minimize(lambda c: exact(problem, [0, *c]), start, method="Nelder-Mead").fun  # noqa: B023
        result, unshifted = jb.tighten(jb.Wasserstein(), problem), exact(problem, [0, 0, 0])
        assert 0.9995 * least <= result.value <= 1.002 * min(least, unshifted)
        gains.append(unshifted / result.value)
    assert max(gains) > 1.2
    plans = result.couplings()
    np.testing.assert_allclose(plans[0].sum(2), problem.posterior, atol=1e-14)
    np.testing.assert_allclose(plans[0].sum(1) - result.prior, 0, atol=1e-14)
    assert jb.Wasserstein()(problem, {"couplings": plans}) == pytest.approx(result.value, rel=1e-4)


def test_the_partition_chain_on_two_clusters():
    """The net is {0, 2}: one level joins the clusters' members, and the last joins the two."""
    metric = np.array([[0, 1, 8, 8], [1, 0, 9, 9], [8, 9, 0, 1], [8, 9, 1, 0]])
    source = ordinary()
    problem = jb.FiniteProblem(source.weights, source.posterior, metric, N)
    fine = information(problem, problem.posterior)
    coarse = information(problem, problem.posterior.reshape(-1, 2, 2).sum(2))
    expected = np.sqrt(2 * fine / N) + 8 * np.sqrt(2 * coarse / N)
    assert jb.PartitionChain()(problem) == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("noise", [0, 1e-13, -1e-13])
def test_the_partition_chain_steps_to_the_likelier_of_two_nearest_points(noise):
    """Point 1 is midway between 0 and 2. Joining it to 2 leaves one point, and no information."""
    points = np.array([0, 1 + noise, 2, 4])
    posterior = np.array([[0, 1, 0, 0], [0, 0, 1, 0]])
    problem = jb.FiniteProblem([0.5, 0.5], posterior, abs(points[:, None] - points), N)
    assert jb.PartitionChain()(problem) == pytest.approx(np.sqrt(2 * np.log(2) / N), rel=1e-5)


@pytest.mark.parametrize(
    "name, whole, per_sample, wasserstein",
    [("mean-erm", 12.865, 6.439, 1.000), ("median-gibbs", 2.606, 2.033, 1.000)],
)
def test_the_textbook_bounds_on_named_problems(name, whole, per_sample, wasserstein):
    problem = jb.examples.finite(name)
    view, bound = problem.per_sample(), jb.MutualInformation()
    run = jax.jit(lambda problem, view: [bound(problem), bound(view), jb.Wasserstein()(view)])
    ratios = np.array(run(problem, view)) / problem.true_gap()
    np.testing.assert_allclose(ratios, [whole, per_sample, wasserstein], atol=1e-3)
