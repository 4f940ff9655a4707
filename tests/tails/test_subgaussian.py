import math

import jax
import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp
from scipy.stats import binom, entropy

import jaxbounds as jb
from jaxbounds.tails import Decorrelation, ObservedProblem, RelativeEntropy, SingleDraw

POSTERIOR, PRIOR = np.array([0.7, 0.29, 0.01]), np.array([0.2, 0.3, 0.5])
RATIO, N, SCALE, DELTA = POSTERIOR / PRIOR, 50, 1.5, 0.02
FIXED = {"prior": PRIOR, "delta": DELTA}

pytestmark = pytest.mark.usefixtures("x64")


def observed(posterior=POSTERIOR, **options):
    return ObservedProblem(posterior, n=N, scale=SCALE, **options)


def sharp_formula(divergence, theta):
    budget = divergence - math.log(1 - theta) / 2 + math.log(1 / DELTA)
    return SCALE * math.sqrt(2 * max(budget, 0) / (theta * N))


@pytest.mark.parametrize(("sharp", "constant"), [(True, 8 / 3), (False, 24)])
def test_theorem_6_matches_its_formula(sharp, constant):
    inner = POSTERIOR @ np.sqrt(np.log1p(RATIO)) + 1 + math.sqrt(math.log(2 / DELTA))
    expected = math.sqrt(constant * SCALE**2 / N) * inner
    assert Decorrelation(sharp=sharp, **FIXED)(observed()) == pytest.approx(expected, rel=1e-12)


def test_relative_entropy_matches_its_formula(dtype):
    expected = sharp_formula(entropy(POSTERIOR, PRIOR), 0.3)
    assert expected <= float(RelativeEntropy(theta=0.3, **FIXED)(observed())) <= expected * 1.0001


def test_default_theta_is_the_best_for_a_point_mass_under_the_default_prior():
    best = minimize_scalar(lambda theta: sharp_formula(math.log(3), theta), bounds=(0.01, 0.999))
    assert RelativeEntropy(delta=DELTA)(observed([0, 1, 0])) == pytest.approx(best.fun, rel=1e-6)


def test_single_draw_matches_its_formulas():
    sharp, printed = SingleDraw(theta=0.8, **FIXED), SingleDraw(sharp=False, **FIXED)
    for draw, ratio in enumerate(RATIO):
        problem = observed(draw=draw)
        assert sharp(problem) == pytest.approx(sharp_formula(math.log(ratio), 0.8), rel=1e-11)
        inner = math.sqrt(math.log1p(ratio)) + math.sqrt(math.log(1 / DELTA))
        assert printed(problem) == pytest.approx(SCALE * math.sqrt(6 / N) * inner, rel=1e-11)
    assert sharp(observed()) == pytest.approx(float(sharp(observed(draw=0))))


def test_the_exponential_moment_of_section_7_is_not_at_most_1():
    # One hypothesis and one fair coin: gen^2 = sigma^2, so the moment is exp(1/6).
    coin = jb.FiniteProblem.from_learner(
        [[0, 1]], [0.5, 0.5], 1, jb.learners.ERM(), half_range=True
    )
    moment = coin.weights @ np.exp(coin.gaps[:, 0] ** 2 / (6 * coin.scales[0] ** 2))
    assert moment == pytest.approx(math.exp(1 / 6)) and moment > 1
    # The repaired bound, sqrt(3/2), is approached as the mean of n coins becomes Gaussian.
    heads = np.arange(2001)
    moment = binom.pmf(heads, 2000, 0.5) @ np.exp(2000 * (heads / 2000 - 0.5) ** 2 / 1.5)
    assert math.sqrt(1.5) - 1e-3 < moment <= math.sqrt(1.5)


def log_tail_of_mean(lattice, law, n, level):
    """log P(|mean| > level) for n copies of a symmetric law on a lattice, by a tilted FFT."""
    step, size = lattice[1] - lattice[0], 2**17
    tilt = level / (law @ lattice**2)
    log_mgf = logsumexp(tilt * lattice, b=law)
    tilted = np.zeros(size)
    tilted[np.round(lattice / step).astype(int)] = law * np.exp(tilt * lattice - log_mgf)
    sums = np.fft.irfft(np.fft.rfft(tilted) ** n)
    # The tilted sum lies within a few thousand steps of the level, so nothing wraps around.
    above = int(n * level / step) + 1 + np.arange(size // 4)
    return math.log(2) + n * log_mgf + logsumexp(-tilt * step * above, b=sums[above % size])


def test_a_tail_scale_is_not_enough_for_the_single_draw_bound():
    # The widest symmetric law on this lattice with P(|X| >= u) <= 2 exp(-u^2 / 2).
    sizes, n, log_delta = 0.05 * np.arange(200), 20_000, -625
    masses = -np.diff(np.minimum(1, 2 * np.exp(-(sizes**2) / 2)), append=0)
    lattice, law = np.r_[-sizes[:0:-1], sizes], np.r_[masses[:0:-1], masses] / 2

    def log_failure(scale):
        bound = SingleDraw(delta=math.exp(log_delta), sharp=False)
        return log_tail_of_mean(
            lattice, law, n, float(bound(ObservedProblem([1], n=n, scale=scale)))
        )

    assert log_delta < log_failure(1) == pytest.approx(-615.9, abs=0.05)
    # The MGF scale of this law is its standard deviation.
    deviation, slopes = math.sqrt(law @ lattice**2), np.geomspace(0.01, 20, 50)
    assert (logsumexp(np.outer(slopes, lattice), 1, law) <= (deviation * slopes) ** 2 / 2).all()
    assert log_failure(deviation) < log_delta


@jax.jit
def values_on_every_sample(bound, posteriors, scale):
    def value(posterior, draw):
        return bound(ObservedProblem(posterior, n=40, scale=scale, draw=draw))

    return jax.vmap(jax.vmap(value, (None, 0)), (0, None))(posteriors, np.arange(3.0))


@pytest.mark.parametrize(
    ("kind", "options", "least"),
    [
        (RelativeEntropy, {}, 0.05),
        (SingleDraw, {}, 0.05),
        (SingleDraw, {"sharp": False}, 0),
        (Decorrelation, {}, 0),
    ],
)
def test_failure_probability_is_at_most_delta(kind, options, least):
    worst, heads = 0, np.arange(41)
    for seed in range(30):
        rng = np.random.default_rng(seed)
        loss, bias, delta = rng.random((3, 2)), rng.uniform(0.2, 0.8), rng.uniform(0.01, 0.9)
        gaps = np.abs(np.outer(heads / 40 - bias, loss[:, 1] - loss[:, 0]))
        prior = rng.dirichlet(np.ones(3))
        # The posterior leans towards the hypotheses that generalize worst.
        posteriors = prior * np.exp(rng.uniform(0, 100) * gaps)
        posteriors /= posteriors.sum(1, keepdims=True)
        bound = kind(prior=prior, delta=delta, **options)
        values = np.asarray(values_on_every_sample(bound, posteriors, np.ptp(loss, 1).max() / 2))
        assert np.isfinite(values).all()
        left = gaps if kind is SingleDraw else (posteriors * gaps).sum(1, keepdims=True)
        failure = binom.pmf(heads, 40, bias) @ (posteriors * (left > values)).sum(1)
        worst = max(worst, failure / delta)
    # The sharp forms do fail at times, so this test would notice a wrong constant.
    assert least <= worst <= 1


@pytest.mark.parametrize("kind", [RelativeEntropy, Decorrelation, SingleDraw])
def test_a_prior_may_have_zeros(kind):
    bound = kind(prior=[0.5, 0.5, 0])
    assert bound(observed()) == np.inf
    assert 0 < bound(observed([0.5, 0.5, 0])) < np.inf


def test_tighten_reports_a_confidence_bound_and_moves_nothing(tmp_path):
    bound = RelativeEntropy(theta=0.3, **FIXED)
    jb.tighten(bound, observed(), steps=100).save(tmp_path / "result.npz")
    result = jb.load(tmp_path / "result.npz")
    assert (result.kind, result.delta, result.params) == ("confidence bound", DELTA, {})
    assert result.verify() == pytest.approx(sharp_formula(entropy(POSTERIOR, PRIOR), 0.3))
    np.testing.assert_allclose(result.prior, PRIOR)


def test_bad_traced_arguments_give_inf():
    def value(delta, theta, prior):
        return SingleDraw(delta=delta, theta=theta, prior=prior)(observed())

    cases = [(0.1, 0.5, PRIOR), (1.5, 0.5, PRIOR), (0.1, -0.5, PRIOR), (0.1, 0.5, 2 * PRIOR)]
    values = jax.jit(jax.vmap(value))(*map(np.array, zip(*cases, strict=True)))
    assert np.isfinite(values[0]) and np.isposinf(values[1:]).all()
