"""scipy.stats laws, and laws given by a cumulant generating function."""

import jax
import jax.numpy as jnp
import mpmath as mp
import numpy as np
import pytest
from scipy import stats

from jaxbounds import concentration as c
from tests.concentration.oracles import diameter, least, log_cosh

LINE = (-np.inf, np.inf)
N, DELTA = np.array([1, 40, 1e4, 1e8]), np.array([1e-9, 0.02, 0.5, 0.05])
BUDGETS = np.log(2 / DELTA) / N


def symmetrized(mgf):
    """K from a textbook MGF, with so many digits that cancelling does no harm."""

    @np.vectorize
    @mp.workdps(40)
    def at(t):
        return float(mp.log(mgf(mp.mpf(float(t))) * mgf(-mp.mpf(float(t)))))

    return at


def chernoff(mgf, most, width=np.inf):
    k = symmetrized(mgf)

    def radius(budget):
        def at(t):
            return (np.minimum(k(t), (t * width) ** 2 / 8) + budget) / t

        # The second form resolves a minimum that is close to a pole.
        near = least(lambda gap: at(most * (1 - gap)), 1e-9, 0.9, 10)
        return min(least(at, 1e-9 * most, most * (1 - 1e-9), 25), near)

    return np.array([radius(budget) for budget in BUDGETS])


def gamma_mgf(t):
    return (1 - t) ** -2.5


def poisson_mgf(t):
    return mp.exp(3 * mp.expm1(t))


# Each with its MGF, less any location, and the largest t to try.
FAMILIES = {
    "gamma": (stats.gamma(2.5, loc=1e18), gamma_mgf, 1),
    "chi2": (stats.chi2(df=3, scale=1e-9), lambda t: (1 - 2e-9 * t) ** -1.5, 5e8),
    "expon": (stats.expon(5, 2), lambda t: 1 / (1 - 2 * t), 0.5),
    "laplace": (stats.laplace(5, 2), lambda t: 1 / (1 - 4 * t**2), 0.5),
    "poisson": (stats.poisson(3, loc=7), poisson_mgf, 20),
    "rare poisson": (stats.poisson(1e-12), lambda t: mp.exp(1e-12 * mp.expm1(t)), 50),
    "skellam": (stats.skellam(1, 2), lambda t: mp.exp(mp.expm1(t) + 2 * mp.expm1(-t)), 20),
    "nbinom": (stats.nbinom(4, 0.25), lambda t: (4 - 3 * mp.exp(t)) ** -4, -np.log(0.75)),
    "geom": (stats.geom(0.5), lambda t: 1 / (2 - mp.exp(t)), np.log(2)),
    "planck": (stats.planck(2), lambda t: mp.expm1(-2) / mp.expm1(t - 2), 2),
    "dlaplace": (stats.dlaplace(2), lambda t: (mp.cosh(2) - 1) / (mp.cosh(2) - mp.cosh(t)), 2),
    "gumbel": (stats.gumbel_l(0, 2), lambda t: mp.gamma(1 + 2 * t), 0.5),
    "logistic": (stats.logistic(), lambda t: mp.beta(1 - t, 1 + t), 1),
    "binom": (stats.binom(20, 0.125), lambda t: (1 + mp.expm1(t) / 8) ** 20, 100),
    "beta": (stats.beta(2, 5, scale=3), lambda t: mp.hyp1f1(2, 7, 3 * t), 100),
    "skewed beta": (stats.beta(0.01, 300), lambda t: mp.hyp1f1(0.01, 300 + mp.mpf(0.01), t), 2e3),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_the_chernoff_radius_of_each_family_in_float32(name):
    law, mgf, most = FAMILIES[name]
    low, high = law.support()
    truth = chernoff(mgf, most, high - low)
    found = np.asarray(c.radius(law, n=N, delta=DELTA, method="chernoff"), float)
    np.testing.assert_array_less(truth, found)
    np.testing.assert_allclose(found, truth, rtol=1e-4)


@pytest.mark.parametrize(
    ("law", "total"),
    [
        (stats.gamma(0.1, scale=3), lambda n: stats.gamma(0.1 * n, scale=3)),
        (stats.chi2(1), stats.chi2),
        (stats.poisson(0.01), lambda n: stats.poisson(0.01 * n)),
        (stats.nbinom(0.5, 0.01), lambda n: stats.nbinom(0.5 * n, 0.01)),
        (stats.binom(1000, 0.999), lambda n: stats.binom(1000 * n, 0.999)),
    ],
)
def test_the_radius_holds_for_the_exact_law_of_a_sum(law, total):
    radii = np.asarray(c.radius(law, n=N, delta=DELTA, method="chernoff"), float)
    sums, centres = total(N), N * law.mean()
    assert np.all(sums.sf(centres + N * radii) + sums.cdf(centres - N * radii) <= DELTA)


def test_families_with_a_space_of_their_own():
    points = np.arange(3)
    weights = stats.hypergeom(9, 4, 2).pmf(points)
    for law, space in [
        (stats.norm(1e18, 3), c.Gaussian(3)),
        (stats.uniform(1e18, 2), c.Uniform(0, 2)),
        (stats.bernoulli(0.1), c.Bernoulli(0.1)),
        (stats.poisson(0), c.Uniform(0, 0)),
        (stats.hypergeom(9, 4, 2), c.FiniteSpace.from_points(points, np.log(weights))),
        (
            stats.rv_discrete(values=(points, weights)),
            c.FiniteSpace.from_points(points, np.log(weights)),
        ),
        (stats.Normal(mu=1, sigma=3), c.Gaussian(3)),
        (1e18 - 2 * stats.Normal(mu=1, sigma=3), c.Gaussian(6)),
        ((stats.Uniform(a=1, b=4) + 7) / 2, c.Uniform(0, 1.5)),
        (stats.Logistic(), stats.logistic()),
        (-3 * (2 * stats.Logistic() + 1), stats.logistic(0, 6)),
        (stats.Binomial(n=9, p=0.25), stats.binom(9, 0.25)),
        (2 * stats.make_distribution(stats.gamma)(a=3) + 1, stats.gamma(3, scale=2)),
        (stats.make_distribution(stats.poisson)(mu=3), stats.poisson(3)),
    ]:
        jax.tree.map(np.testing.assert_allclose, c.Product(law), c.Product(space))


def test_a_diameter_is_finite_only_where_that_is_proved(x64):
    def truth(mgf, most, p=2):
        k = symmetrized(mgf)
        return (-least(lambda t: -p * k(t) / t**p, 1e-6 * most, most, 30)) ** (1 / p)

    for name in ("binom", "beta", "skewed beta"):
        law, mgf, most = FAMILIES[name]
        assert 1 <= c.subgaussian_diameter(law) / truth(mgf, most) <= 1.0001
    law, mgf, most = FAMILIES["beta"]
    assert 1 <= c.orlicz_diameter(law, p=1.5) / truth(mgf, most, 1.5) <= 1.0001
    assert c.orlicz_diameter(law, p=3) == np.inf
    # The first peaks far past the terms that are summed. The second peaks at 0.
    far = truth(lambda t: mp.hyp1f1(2, 3002, t, maxterms=10**5), 1e4)
    assert 1 <= c.subgaussian_diameter(stats.beta(2, 3000)) / far <= 1.005
    law = stats.beta(1e6, 1e6)
    assert 1 <= c.subgaussian_diameter(law) / np.sqrt(2 * law.var()) <= 1.0001
    for name in ("poisson", "gamma", "geom"):
        assert c.subgaussian_diameter(FAMILIES[name][0]) == np.inf


@pytest.mark.parametrize(
    ("law", "mean"),
    [
        (stats.gamma(1, scale=2), 2),
        (stats.gamma(0.5), 2 / np.pi),
        (stats.geom(0.25), 2 * 0.75 / (0.25 * 1.75)),
        (stats.binom(1, 0.001), 2 * 0.001 * 0.999),
        (stats.beta(1, 1), 1 / 3),
    ],
)
def test_the_mean_distance_of_a_family(law, mean):
    assert mean <= c.Stability.total(1, n=1).expected_gap(law) <= mean * 1.02


@pytest.mark.parametrize(
    ("cgf", "domain", "mgf", "most", "excess"),
    [
        # A mean far above the deviation, in a term of its own; and a domain that is one-sided.
        (jax.jit(lambda t: 1e9 * t - 2.5 * jnp.log(1 - t)), (-np.inf, 1), gamma_mgf, 1, 0.01),
        # The value does not show how much has cancelled.
        (lambda t: 3 * (jnp.exp(t) - 1 - t), LINE, poisson_mgf, 20, 0.01),
        # 0 / 0 at 0, and a mean that cannot be taken out.
        (
            lambda t: jnp.log((jnp.exp(4 * t) - jnp.exp(3 * t)) / t),
            LINE,
            lambda t: mp.expm1(t) / t,
            1e3,
            0.3,
        ),
    ],
)
def test_a_cgf_that_cancels_is_still_a_bound_in_float32(cgf, domain, mgf, most, excess):
    truth, law = chernoff(mgf, most), c.CumulantLaw(cgf, domain)
    found = np.asarray(c.radius(law, n=N, delta=DELTA, method="chernoff"), float)
    np.testing.assert_array_less(truth, found)
    np.testing.assert_array_less(found[1:], truth[1:] * (1 + excess))


def test_a_cgf_in_float64_with_a_support_and_a_global_that_changes():
    points, logs = np.array([0.0, 1, 3]), np.log([0.9, 0.09, 0.01])
    distances, budget = abs(points[:, None] - points), np.log(40) / 50

    def cgf(t):
        return jax.nn.logsumexp(logs + t * points)

    def radius(t):
        return (np.minimum(log_cosh(t, distances, logs), (3 * t) ** 2 / 8) + budget) / t

    law = c.CumulantLaw(cgf, LINE, support=(0, 3))
    for weights in ([0.9, 0.09, 0.01], [0.2, 0.5, 0.3]):
        logs[:] = np.log(weights)
        found = c.best_bound(law, n=50, delta=0.05).by_method
        subgaussian, root = diameter(distances, logs), np.sqrt(2 * budget)
        expected = {
            "mcdiarmid": 1.5 * root,
            "subgaussian": subgaussian * root,
            "minimum": min(1.5, subgaussian) * root,
            "orlicz": diameter(distances, logs, 1.5) * (3 * budget) ** (1 / 3),
            "chernoff": least(radius, 1e-3, 1e2),
        }
        assert found == pytest.approx(expected, 1e-4)


def test_a_cgf_is_differentiable_in_its_parameters():
    @jax.jit
    @jax.value_and_grad
    def radius(parameters):
        shape, scale = parameters
        cgf = jax.tree_util.Partial(lambda a, t: -a * jnp.log1p(-scale * t), shape)
        return c.radius(
            c.CumulantLaw(cgf, (-np.inf, 1 / scale)), n=40, delta=0.02, method="chernoff"
        )

    def truth(shape):
        return least(lambda t: (BUDGETS[1] - shape * np.log1p(-(t**2))) / t, 1e-3, 0.999)

    value, slopes = radius(np.array([2.5, 2]))
    assert value == pytest.approx(2 * truth(2.5), 1e-4)
    expected = [(truth(2.501) - truth(2.499)) / 0.001, truth(2.5)]
    np.testing.assert_allclose(slopes, expected, rtol=2e-3)
    for bad in ([-1.0, 2], [1.0, -2], [np.nan, 2]):
        assert radius(np.array(bad))[0] == np.inf


def test_a_cgf_whose_slope_vanishes_where_it_cancels_is_not_taken_for_zero(dtype):
    # The difference of two Poisson variables. The two exponentials round to one number near 0.
    law = c.CumulantLaw(lambda t: (jnp.exp(t / 2) - jnp.exp(-t / 2)) ** 2, LINE)
    gap = c.Stability.total(1.0, n=1).expected_gap(law)
    assert gap == pytest.approx(2, 0.03) and gap >= 2  # the root mean square distance


def test_far_values_of_a_finite_family_keep_their_weight():
    values = np.arange(420)
    expected = float(c.subgaussian_diameter(c.FiniteSpace.from_points(values, -3.0 * values)))
    assert c.subgaussian_diameter(stats.boltzmann(3, 420)) == pytest.approx(expected, 1e-5)


class Own(type(stats.norm)):
    """A user's family, which may be anything, under a known name."""


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: stats.cauchy(), "cauchy has no moment generating function"),
        (lambda: stats.t(30), "t has no moment generating function"),
        (lambda: stats.lognorm(1), "lognorm has no moment generating function"),
        (lambda: stats.weibull_min(2), "weibull_min is not known"),
        (lambda: Own(name="norm")(), "norm is not known"),
        (lambda: stats.exp(stats.Normal()), "not known.*Logistic"),
        (lambda: 2 * stats.abs(stats.Normal()), "not known"),
        (lambda: stats.Mixture([stats.Normal(), stats.Normal() + 9]), "not known"),
        (lambda: stats.make_distribution(stats.t)(df=3) + 1, "t has no moment"),
        (lambda: stats.Normal() * np.array([1, 2]), "single"),
        (lambda: stats.gamma, "must be frozen"),
        (lambda: stats.gamma(-1), "gamma is not a law"),
        (lambda: stats.norm(0, -1), "norm is not a law"),
        (lambda: stats.gamma([1, 2]), "single number"),
        (lambda: stats.randint(0, 10**6), "limit"),
        (lambda: c.CumulantLaw(jnp.expm1, (-np.inf, 0)), "0 strictly inside"),
        (lambda: c.CumulantLaw(jnp.expm1, 1), "domain must be a pair"),
        (lambda: c.CumulantLaw(np.expm1, LINE), "jax.numpy"),
        (lambda: c.CumulantLaw(lambda t: jax.lax.fori_loop(0, 2, lambda _, x: x, t), LINE), "loop"),
        (lambda: c.CumulantLaw(jnp.exp, LINE), "0 at 0"),
        (lambda: c.CumulantLaw(lambda t: t / (1 - t), LINE), "convex on its domain"),
        (lambda: c.CumulantLaw(jnp.expm1, LINE, support=(0, 100)), "support is too short"),
    ],
)
def test_a_law_that_gives_no_bound_is_refused_by_name(call, cause):
    with pytest.raises(ValueError, match=cause):
        c.radius(call(), delta=0.05)
