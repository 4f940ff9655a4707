import itertools

import jax
import numpy as np
import pytest
from scipy import stats
from scipy.special import expit

from jaxbounds import concentration as c
from tests.concentration.oracles import diameter, least, log_cosh, random_space

POINTS, GAPS = 3, 12
MOVES = list(itertools.permutations(range(POINTS), 2))


def types(n):
    """Every table of counts of n draws."""
    return np.array([(i, j, n - i - j) for i in range(n + 1) for j in range(n + 1 - i)])


def largest_changes(loss, n):
    """For each move of a point, the most that the loss changes: as a training and a test point."""
    rest, one = types(n - 1), np.eye(POINTS, dtype=int)
    tables = [loss(rest + one[z]) for z in range(POINTS)]
    train = [np.abs(tables[x] - tables[y]).max() for x, y in MOVES]
    test = [np.ptp(np.concatenate(tables)[:, [x, y]], axis=1).max() for x, y in MOVES]
    return np.array(train), np.array(test)


def assert_holds(stability, loss, distances, logs):
    """Checks the mean and the tail over all samples, and returns the worst truth over bound."""
    n, w, space = int(stability.n), np.exp(logs), c.FiniteSpace(distances, logs)
    counts = types(n)
    masses, gaps = stats.multinomial.pmf(counts, n, w), (loss(counts) * (w - counts / n)).sum(1)
    assert abs(masses @ gaps) <= stability.expected_gap(space) + 1e-15
    levels = np.quantile(np.abs(gaps), np.linspace(0, 1, GAPS), method="higher") * (1 - 1e-9)
    truth = (gaps > levels[:, None] + 1e-15) @ masses
    bounds = np.asarray(stability.tail_probability(space, levels))
    assert np.all(truth <= bounds * (1 + 1e-12))
    return (truth / bounds)[bounds < 1].max(initial=0)


@pytest.mark.parametrize("train_share", [0, 0.5, 1])
@pytest.mark.parametrize("test_share", [0, 0.5, 1])
def test_offsets_and_slopes_hold_against_enumeration(x64, train_share, test_share):
    rng, worst = np.random.default_rng(0), 0
    for n, spread, weight in itertools.product([1, 4, 40], [0.3, 2], [0.1, 3]):
        distances, logs = random_space(rng, POINTS, spread)
        mixing = weight * (rng.normal(size=(POINTS, POINTS)) - np.eye(POINTS))

        def loss(counts, n=n, mixing=mixing, distances=distances):
            return distances[0] + np.tanh(counts @ mixing / n)

        moved = np.array([distances[move] for move in MOVES])
        train, test = largest_changes(loss, n)
        u, m = train_share * train.max(), test_share * test.max()
        stability = c.Stability(
            n=n,
            train_offset=u,
            test_offset=m,
            train_lipschitz=((train - u) / moved).max(),
            test_lipschitz=((test - m) / moved).max(),
        )
        worst = max(worst, assert_holds(stability, loss, distances, logs))
    assert worst > 0.01


# Losses of w - z with gradients of at most 1, and the Lipschitz constants of those gradients.
LOSSES = {
    "absolute": (np.abs, np.sign, None),
    "hinge": (lambda r: np.maximum(r, 0), lambda r: r > 0, None),
    "logistic": (lambda r: np.logaddexp(0, r), expit, 0.25),
    "log cosh": (lambda r: np.logaddexp(r, -r), np.tanh, 1.0),
}


def ridge(counts, places, slope, penalty):
    low, high = np.full((2, len(counts), 1), [[[-1 / penalty]], [[1 / penalty]]])
    for _ in range(60):
        w = (low + high) / 2
        pull = np.sum(counts * slope(w - places), 1, keepdims=True) / counts[0].sum()
        rising = pull + penalty * w > 0
        low, high = np.where(rising, low, w), np.where(rising, w, high)
    return w


@pytest.mark.parametrize("name", LOSSES)
def test_the_constants_of_regularized_erm_hold_against_enumeration(x64, name):
    value, slope, smoothness = LOSSES[name]
    rng, nearest = np.random.default_rng(1), 0
    for n, penalty in itertools.product([3, 30], [0.2, 5]):
        places, logs = rng.normal(size=POINTS), np.log(rng.dirichlet(np.ones(POINTS)))
        distances = np.abs(places[:, None] - places)

        def loss(counts, places=places, penalty=penalty):
            return value(ridge(counts, places, slope, penalty) - places)

        stability = c.Stability.regularized_erm(
            n=n, penalty=penalty, gradient_bound=1, test_lipschitz=1, gradient_lipschitz=smoothness
        )
        moved = np.array([distances[move] for move in MOVES])
        allowed = stability.train_offset + stability.train_lipschitz * moved
        np.testing.assert_allclose(allowed, (smoothness * moved if smoothness else 2) / penalty / n)
        nearest = max(nearest, (largest_changes(loss, n)[0] / allowed).max())
        assert_holds(stability, loss, distances, logs)
    assert 0.3 < nearest <= 1 + 1e-9


def test_a_lipschitz_loss_alone_gives_no_slope_of_order_one_over_n():
    counts, step = np.array([[50, 1, 50]]), 1e-3
    before, after = (ridge(counts, np.array([-5, z, 5]), np.sign, 1.0) for z in (0, step))
    assert (after - before).item() / step == pytest.approx(1)


def test_the_default_is_the_best_of_the_three_formulas(x64):
    distances, logs = random_space(np.random.default_rng(2), POINTS, 4)
    w, span, n = np.exp(logs), distances.max(), 200
    mean, scale = w @ distances @ w, min(diameter(distances, logs), span / 2)
    winners = set()
    for u, b, m, slope in [(0, 1, 0.01, 1), (1e-4, 1e-4, 0.1, 1), (0.01, 1e-5, 3, 0.01)]:
        bias = min(u + b * mean, m + slope * mean)
        bounded, lipschitz = n * u + m / 2, 2 * n * b + slope
        total, eps = bounded + lipschitz * scale, np.linspace(0.01, 0.4, GAPS)
        gaps = bias + eps * total

        def chernoff(lam, t, share=bounded / total):
            k = np.minimum(log_cosh(lam, distances, logs), (lam * span) ** 2 / 8)
            return share * (lam * scale) ** 2 / 2 + (1 - share) * k - lam * scale * t

        exponents = [
            n * np.maximum(gaps - m - slope * mean, 0) ** 2 / (2 * (slope * scale) ** 2),
            n * eps**2 / 2,
            [-n * least(lambda lam, t=t: chernoff(lam, t), 1e-3, 1e3) for t in eps],
        ]
        stability = c.Stability(
            n=n, train_offset=u, train_lipschitz=b, test_offset=m, test_lipschitz=slope
        )
        found = stability.tail_probability(c.FiniteSpace(distances, logs), gaps)
        np.testing.assert_allclose(found, np.exp(-np.max(exponents, 0)), rtol=1e-3, atol=1e-300)
        winners |= set(np.argmax(exponents, 0))
    assert winners >= {0, 2}


def test_the_gaussian_mean_is_stable():
    stability, n = c.Stability.sample_mean(n=100), 100
    expected = 2 / (n * np.sqrt(np.pi)) + 6 * np.sqrt(np.log(20) / n)
    assert round(expected, 2) == 1.05
    found = stability.radius(c.Gaussian(), delta=0.05, method="subgaussian")
    assert expected <= found <= expected * (1 + 1e-4)
    # Gaussian concentration takes a factor of sqrt(2) off the scale.
    expected -= (6 - 3 * np.sqrt(2)) * np.sqrt(np.log(20) / n)
    assert expected <= stability.radius(stats.norm(7), delta=0.05) <= expected * (1 + 1e-4)
    sample = np.random.default_rng(0).normal(size=(2000, n))
    w = sample.mean(1)
    risk = 2 * stats.norm.pdf(w) + w * (2 * stats.norm.cdf(w) - 1)
    assert np.quantile(risk - np.abs(sample - w[:, None]).mean(1), 0.95) < expected


def test_lemma_2_and_theorem_2_are_false_as_printed(x64):
    # The learner returns its one training point, a fair bit, and its loss is 1 at any other.
    beta, squared, gap = 1, 1 / 2, 1 / 2
    assert gap > beta**2 * squared / 2
    assert gap > beta**2 * squared / 2 + 0.2 and np.exp(-(0.2**2) / (18 * beta**2 * squared)) < 1
    space = c.FiniteSpace(1 - np.eye(POINTS), [0, 0, -np.inf])
    stability = c.Stability.total(beta, n=1)
    assert gap <= stability.expected_gap(space) <= gap * (1 + 1e-12)
    levels = np.linspace(0, 2, GAPS)
    repaired = np.exp(-(np.maximum(levels - gap, 0) ** 2) / (2 * min(squared, 1 / 4)))
    np.testing.assert_allclose(stability.tail_probability(space, levels), repaired)


@pytest.mark.parametrize("n", [1, 2, 5])
def test_the_constant_of_lemma_3_is_attained(n):
    def gap(sample, beta=0.7, far=-100.0):
        return beta * (abs(sample.sum() + far) - np.abs(sample.sum() + sample).mean())

    slope = abs(gap(np.ones(n) + np.eye(n)[0]) - gap(np.ones(n)))
    assert c.Stability.total(0.7, n=n).gap_lipschitz == pytest.approx(slope)


def test_the_mean_distance_survives_a_far_point_among_many(dtype):
    points, logs = np.append(np.linspace(0, 1, 299), 1e5), np.append(np.zeros(299), -400)
    truth = np.abs(points[:-1, None] - points[:-1]).mean()
    found = c.Stability.total(1, n=1).expected_gap(c.FiniteSpace.from_points(points, logs))
    assert truth <= found <= truth * 1.001


def test_the_bound_is_differentiable_in_the_penalty(x64):
    def radius(penalty):
        stability = c.Stability.regularized_erm(
            n=1000, penalty=penalty, gradient_bound=1, test_lipschitz=lambda ball: ball
        )
        return stability.radius(c.Laplace(), delta=0.05)

    run = jax.jit(jax.value_and_grad(radius))
    # Every constant is in inverse proportion to the penalty, and so the bound is.
    value, slope = map(float, run(0.5))
    assert 0 < value < np.inf and slope == pytest.approx(-value / 0.5, rel=1e-6)
    assert run(0.0)[0] == run(-1.0)[0] == np.inf


def test_distances_must_be_a_metric(x64):
    squared = np.subtract.outer(*2 * [np.arange(POINTS)]) ** 2
    with pytest.raises(ValueError, match="triangle"):
        c.Stability.total(1, n=5).tail_probability(c.FiniteSpace(squared), np.ones(GAPS))
