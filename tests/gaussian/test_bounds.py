"""Each bound on a Gaussian problem against its definition, from covariances or by quadrature."""

import jax
import numpy as np
import pytest
from scipy import integrate, linalg, special, stats

import jaxbounds as jb
from jaxbounds.gaussian import LowerTailInformation
from jaxbounds.gaussian._form import mean_root

Gaussian = jb.GaussianProblem
ORLICZ = np.sqrt(8 / 3)
POINTS = np.linspace(-9, 9, 1201)
MASSES = stats.norm.pdf(POINTS) * (POINTS[1] - POINTS[0])


def shares(bound, problem, params):
    return jb.tighten(bound, problem, start=params, steps=0).shares()


def information(data, view):
    """I(data G; view G), for matrices that act on one standard normal vector G."""
    logs = [np.linalg.slogdet(x @ x.T)[1] for x in (data, view, np.vstack([data, view]))]
    return (logs[0] + logs[1] - logs[2]) / 2


def test_the_mean_reaches_its_target_by_search():
    problem = jb.examples.gaussian_mean(n=100)
    result = jb.tighten(jb.Chain(), problem)
    assert 2 < 100 * result.value < 3.8 < 4.8 < 100 * result.history[0]
    assert result.kind == "bound"
    assert result.shares()[0] > 0
    assert result.shares().sum() == pytest.approx(result.value)
    assert jb.tighten(jb.Chain(), problem.per_sample()).value == pytest.approx(0.02, rel=0.003)


@pytest.mark.parametrize("beta", [1e-3, 50, 1e4, np.inf])
@pytest.mark.parametrize("variance", [0, 1e-30, 1, 1e30])
def test_the_chain_stays_above_the_truth_in_any_unit(beta, variance):
    problem = jb.examples.gaussian_mean(100, variance=variance, beta=beta / (variance or 1))
    value, truth = jb.tighten(jb.Chain(), problem).value, problem.true_gap()
    assert truth <= value <= (1.001 if beta < 1 else 1.9) * truth


@pytest.mark.parametrize("noise", [0, 1e-4])
def test_the_chain_bounds_its_exact_edge_costs_and_its_tail(noise):
    n = 25
    steps, shrinkage, logit = np.array([1.0, 1.5, 2, 1, 2]), np.array([0.3, -0.2, 0.5, 0.1]), -2.0
    params = {"log_steps": np.log(steps)[:, None], "shrinkage": shrinkage[:, None]}
    problem = jb.examples.gaussian_mean(n, noise=noise)
    found = shares(jb.Chain(), problem, params | {"tail_logit": logit})[::-1]

    total = 1 / n + noise**2
    hidden = np.exp(-np.cumsum([0, *steps, *[-np.log(special.expit(logit))] * 14]))
    if noise:
        # One step to W itself is then finite, and here it is cheaper than the tail.
        hidden = np.append(hidden[:6], 0)
    gains = np.ones_like(hidden)
    gains[1:5] -= shrinkage * np.sqrt(hidden[1:5])
    exact = []
    for k in range(1, len(hidden)):
        coarse = np.sqrt(1 - hidden[k - 1]) * POINTS[:, None]
        fine = coarse + np.sqrt(hidden[k - 1] - hidden[k]) * POINTS
        # Given the finer level, the standardized sample mean is Gaussian with this variance.
        left = (noise**2 + hidden[k] / n) / total
        divergence = (left - 1 - np.log(left) + fine**2 / (n * total)) / 2
        distance = 2 * np.sqrt(total) * abs(gains[k] * fine - gains[k - 1] * coarse)
        exact.append(MASSES @ (distance * np.sqrt(2 * divergence / n)) @ MASSES)
    ratios = found / [*exact[:5], sum(exact[5:])]
    assert (ratios > 1).all()
    assert (ratios < [1.06] * 5 + [1.01 if noise else 1.3]).all()


def test_the_tail_alone_is_a_bound_in_float32():
    problem, bound = jb.examples.gaussian_mean(100), jb.Chain()
    start = bound.init(problem)
    for step, logit in [(-200.0, -1.0), (-200.0, 200.0), (200.0, -200.0)]:
        params = start | {"log_steps": start["log_steps"] + step, "tail_logit": np.float32(logit)}
        assert 0.04 < bound(problem, params) < np.inf


@pytest.mark.parametrize("sharp", [True, False])
def test_equation_16_matches_full_matrices_that_do_not_commute(sharp):
    random = np.random.default_rng(3)
    gain, factor, stretch = random.normal(size=(3, 2, 2))
    problem = Gaussian(gain, factor @ factor.T, stretch.T @ stretch, 7)
    steps = random.uniform(0.5, 2, (2, 2))
    params = {"log_steps": np.log(steps), "shrinkage": np.zeros((1, 2)), "tail_logit": 0.0}
    found = shares(jb.StochasticChain(2, sharp=sharp, relaxed=True), problem, params)

    data, noise, *fresh = np.eye(10).reshape(5, 2, 10)
    chain, inverse = [gain @ data + factor @ noise], np.linalg.inv(problem.axes)
    seen = np.vstack([np.ones(2), 1 - np.exp(-np.cumsum(steps, 0))[::-1]])
    for k in (0, 1):
        kept = seen[k + 1] / seen[k]
        blur = np.sqrt(seen[k + 1] * (1 - kept))
        chain.append(problem.axes * kept @ inverse @ chain[-1] + problem.axes * blur @ fresh[k])
    chain.append(0 * data if sharp else problem.axes @ fresh[2])
    for k in range(3):
        length = ORLICZ * np.linalg.norm(stretch @ (chain[k] - chain[k + 1])) / np.sqrt(7)
        known = information(data, chain[k])
        cost = np.sqrt(known + np.log(2)) if sharp else np.sqrt(2) * (np.sqrt(known) + 2)
        assert found[k] == pytest.approx(length * cost)


def test_the_orlicz_bounds_match_their_one_dimensional_values():
    problem, informed = Gaussian([[1.0]], 1.0, 1.0), 0.5
    params = {"log_steps": [[6.0]], "shrinkage": None, "tail_logit": 0.0}
    divergence = (-np.log(1 - informed) - informed + informed * POINTS**2) / 2
    length = ORLICZ * np.sqrt(2) * abs(POINTS)
    bound = jb.OrliczChain(levels=1)
    params["shrinkage"] = bound.init(problem)["shrinkage"]
    exact = MASSES @ (length * (np.sqrt(divergence + np.log(2)) + 1))
    assert exact < jb.tighten(bound, problem, start=params, steps=0).value < 1.02 * exact
    exact = MASSES @ (length * np.sqrt(2 * divergence)) / ORLICZ
    assert exact < jb.Coupling()(problem) < 1.07 * exact


def geodesic_step(signal, noise, times, correlation):
    """The squared length and the information of one coupling, in one dimension."""
    marginal = np.hypot(signal, noise)
    means, deviations = (1 - times) * signal, (1 - times) * noise + times * marginal
    if correlation is None:
        correlation = means[1] * deviations[0] / (means[0] * deviations[1])
    noises = deviations[:, None] * np.array([[1, 0], [correlation, np.sqrt(1 - correlation**2)]])
    pair = np.hstack([means[:, None], noises])
    ratio = np.sum(linalg.solve_triangular(noises, means, lower=True) ** 2)
    return np.sum((pair[0] - pair[1]) ** 2), np.log1p(ratio) / 2


@pytest.mark.parametrize("noise", [0.0, 0.5])
def test_the_geodesic_chain_matches_its_entropic_couplings(noise):
    spans, strengths = np.array([0.1, 0.3, 0.6]), np.array([0.5, 1.0, 2.0])
    params = {"time_logits": np.log(spans), "log_strengths": np.log(strengths), "tail_logit": -1.0}
    found = shares(jb.GeodesicChain(), Gaussian([[2.0]], noise**2, 9.0, 4), params)

    def term(square, known):
        return ORLICZ * 1.5 * np.sqrt(square) * (np.sqrt(known + np.log(2)) + 1)

    times, relative = np.cumsum([0, *spans]), noise / np.hypot(2, noise)
    deviations = (1 - times) * relative + times
    for k in range(0 if noise else 1, 3):
        # Entropic transport between Gaussians: the covariance solves c^2 + e c = (s s')^2.
        strength, both = spans[k] * strengths[k], deviations[k] * deviations[k + 1]
        correlation = (np.hypot(both, strength / 2) - strength / 2) / both
        step = geodesic_step(2, noise, times[k : k + 2], correlation)
        assert found[k] == pytest.approx(term(*step))
    if not noise:
        times = 0.1 * special.expit(-1) ** np.arange(25)
        tail = sum(term(*geodesic_step(2, 0, times[[k + 1, k]], None)) for k in range(24))
        assert tail < found[0] < 1.02 * tail


def test_the_geodesic_tail_is_enclosed_when_only_some_axes_have_noise():
    params = {"time_logits": np.log([0.1, 0.3, 0.6]), "log_strengths": [0.0] * 3, "tail_logit": 0.0}
    found = shares(jb.GeodesicChain(), Gaussian(np.diag([2, 1]), [0, 0.25], 1), params)[0]
    times, tail = 0.1 / 2 ** np.arange(36), 0
    for k in range(35):
        steps = [geodesic_step(*axis, times[[k + 1, k]], None) for axis in [(2, 0), (1, 0.5)]]
        square, known = np.sum(steps, 0)
        tail += ORLICZ * np.sqrt(square) * (np.sqrt(known + np.log(2)) + 1)
    assert tail < found < 1.35 * tail


def test_corollary_5_is_infinite_as_printed_and_finite_with_entropic_couplings():
    printed = jb.GeodesicChain(entropic=False, sharp=False)
    assert printed(jb.examples.gaussian_mean(beta=50)) == np.inf
    assert printed(jb.examples.gaussian_mean(variance=0, beta=50)) < 1e-30
    result = jb.tighten(jb.GeodesicChain(), jb.examples.gaussian_mean())
    assert 0.02 < result.value < 0.14 < result.history[0]
    assert all(np.any(learnt != 0) for learnt in result.params.values())


def test_the_mean_root_is_enclosed_closely(x64):
    variances = np.array([[1, 0, 0], [2, 2, 2], [5, 1e-6, 0]], float)
    mean, excess = jax.jit(mean_root)(variances)
    ellipse = np.sqrt(10 / np.pi) * special.ellipe(1 - 2e-7)
    exact = np.array([np.sqrt(2 / np.pi), np.sqrt(2) * stats.chi(3).mean(), ellipse])
    assert (exact < mean).all()
    np.testing.assert_allclose(mean, exact, rtol=1e-5)
    # The root is homogeneous of degree 1, so these sum to the mean.
    np.testing.assert_allclose(excess[:2], exact[:2, None] * [[1, 0, 0], [1 / 3] * 3], rtol=1e-3)


def test_the_bounds_without_a_metric_match_quadrature():
    problem = Gaussian([[2.0]], 1.0, 4.0, 9, mean=3, scale=0.6, lipschitz=0.5)
    assert jb.MutualInformation()(problem) == pytest.approx(0.2 * np.sqrt(np.log(5)), rel=1e-4)
    root = MASSES @ np.sqrt(np.log(5) - 0.8 + 0.8 * POINTS**2)
    assert jb.HypothesisInformation()(problem) == pytest.approx(0.2 * root, rel=1e-4)
    thetas = np.linspace(0.01, 0.99, 999)
    budget = min(np.log(5 * 4), np.min((np.log(5) - np.log1p(-thetas)) / thetas))
    absolute = jb.HypothesisInformation(absolute=True)(problem)
    assert absolute == pytest.approx(0.2 * np.sqrt(budget), rel=1e-4)

    def transport(x):
        return stats.wasserstein_distance(2 * x + POINTS, 5**0.5 * POINTS, MASSES, MASSES)

    exact = integrate.trapezoid(
        [transport(x) * stats.norm.pdf(x) for x in POINTS[::8]], POINTS[::8]
    )
    assert jb.Wasserstein()(problem) == pytest.approx(exact, rel=1e-3)

    far = {"prior_shifts": [0.5], "prior_log_variances": [-0.5]}
    result = jb.tighten(jb.Decorrelation(), problem, start=far)
    for prior in (jb.tighten(jb.Decorrelation(), problem, start=far, steps=0), result):
        law = stats.norm(prior.prior["mean"][0], np.sqrt(prior.prior["covariance"][0, 0]))
        log_ratio = stats.norm.logpdf(POINTS) - law.logpdf(3 + 2 * POINTS[:, None] + POINTS)
        exact = 0.2 * ORLICZ * (MASSES @ np.sqrt(np.logaddexp(0, log_ratio)) @ MASSES + 1)
        assert exact < prior.value < 1.09 * exact
    assert result.prior["mean"] == pytest.approx(3, abs=1e-2)


def test_compare_names_the_assumption_that_squared_loss_fails():
    bounds = {
        "lower tail": LowerTailInformation(),
        "information": jb.MutualInformation(),
        "Theorem 1": jb.Decorrelation(),
    }
    table = jb.compare(jb.examples.gaussian_mean(n=100), bounds)
    assert table["lower tail"].value == pytest.approx(1.01 * np.sqrt(2 * np.log(100 / 99)))
    assert set(table.omitted) == {"information", "Theorem 1"}
    assert "squared loss is not subgaussian" in str(table)


def test_a_singular_covariance_costs_what_its_support_does(tmp_path):
    result = jb.tighten(jb.Chain(), Gaussian.mean_estimation(np.full((3, 3), 1 / 3), 100))
    assert 0.0377 < result.value < 0.0379
    result.save(tmp_path / "result.npz")
    assert jb.load(tmp_path / "result.npz").verify() == result.value


def test_no_chain_goes_under_the_worst_linear_process():
    random = np.random.default_rng(4)
    for rank in (0, 1, 3):
        gain, factor, stretch = random.normal(size=(3, 3, 3))
        # Over the processes <stretch w, U G> with U orthogonal, the largest gap is a nuclear norm.
        worst = np.linalg.norm(stretch @ gain, "nuc")
        problem = Gaussian(gain, factor[:, :rank] @ factor[:, :rank].T, stretch.T @ stretch)
        assert worst < jb.tighten(jb.Chain(), problem).value < 2.3 * worst


def test_the_mean_length_allows_for_a_metric_that_mixes_the_axes():
    # The two axes differ in their noise, and the metric sees only their sum.
    signal, noise = np.array([1.0, 2.0]), np.array([2.0, 0.5])
    informed = signal**2 / (signal**2 + noise**2)
    w = POINTS[::4, None, None] * [1, 0] + POINTS[::4, None] * [0, 1]
    divergence = np.sum(informed * (w**2 - 1) - np.log1p(-informed), -1) / 2
    costs = abs(w @ np.hypot(signal, noise)) * np.sqrt(2 * divergence)
    exact = 16 * MASSES[::4] @ costs @ MASSES[::4]
    assert exact < jb.Coupling()(Gaussian(np.diag(signal), noise**2, np.ones((2, 2)))) < 1.2 * exact
