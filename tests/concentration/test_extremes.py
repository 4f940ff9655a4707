"""Huge offsets, and products of traced numbers that underflow."""

import jax
import mpmath as mp
import numpy as np
import pytest
from scipy import special, stats

from jaxbounds import concentration as c


def law_of(source):
    return special.softmax(c.Product(source).spaces[0].log_weights[0])


@pytest.mark.parametrize("offset", [2**60, -(2**62), 2**53 - 7, np.uint64(2**63)])
def test_an_integer_law_ignores_its_offset(offset):
    plain = c.radius(stats.randint(0, 300), delta=0.05)
    values = offset + np.arange(300, dtype=np.asarray(offset).dtype)
    table = stats.rv_discrete(values=(values, np.full(300, 1 / 300)))
    for law in (stats.randint(offset, offset + 300), stats.randint(0, 300, loc=offset), table):
        assert 142 <= c.radius(law, delta=0.05) == plain
    assert c.Product(stats.Uniform(a=offset, b=offset + 3000)).spaces[0].width >= 3000


def test_a_far_point_of_no_weight_costs_no_digits():
    law = stats.rv_discrete(values=([0, 2**60, 2**60 + 100], [0, 0.5, 0.5]))
    assert c.Product(law).spaces[0].distances[0, 1, 2] == 100


@pytest.mark.parametrize(
    "law",
    [
        stats.betabinom(6, 0.5, 3),
        stats.boltzmann(0.7, 5),
        stats.hypergeom(12, 9, 7),
        stats.nhypergeom(12, 5, 3),
        stats.zipfian(1.5, 6),
    ],
)
def test_the_weights_of_a_finite_family(law):
    low, high = law.support()
    np.testing.assert_allclose(law_of(law), law.pmf(np.arange(low, high + 1)), rtol=1e-10)


@mp.workdps(60)
def test_huge_parameters_do_not_blur_a_finite_family():
    np.testing.assert_allclose(law_of(stats.betabinom(2, 1e18, 3e18)), [9 / 16, 6 / 16, 1 / 16])
    # How many of the 3 bad items are among the 5 that are not drawn.
    total = 2**60
    truth = [mp.binomial(3, k) * mp.binomial(total - 3, 5 - k) for k in range(4)]
    found = law_of(stats.hypergeom(total, total - 3, total - 5))
    np.testing.assert_allclose(found, [float(x / sum(truth)) for x in truth], rtol=1e-10)


def test_a_constant_that_underflows_still_counts_beside_huge_sizes():
    def bounds(small, large):
        wide, options = c.Gaussian(large), {"delta": 0.05, "method": "gaussian"}
        mean = c.Stability.sample_mean(n=10**6, lipschitz=small)
        erm = c.Stability.regularized_erm(
            n=10**6, penalty=1, gradient_bound=small, gradient_lipschitz=1, test_lipschitz=1
        )
        narrow = c.Gaussian(small / 10**6)
        return [
            mean.expected_gap(wide),
            erm.expected_gap(wide),
            c.Stability.total(small / 10**6, n=10).radius(wide, delta=0.05, method="test_point"),
            c.Stability.total(large, n=10).expected_gap(narrow),
            c.radius(wide, lipschitz=small / 10**6, **options),
            c.radius(c.Product(wide, small / 10**6), delta=0.05, method="minimum"),
            c.radius(c.Product(narrow, large), delta=0.05, method="minimum"),
        ]

    traced = np.array(jax.jit(bounds)(1e-33, 1e30))
    # Each is at least the mean distance of a Gaussian, times 1e-39.
    assert np.all((traced >= 2e-9 / np.sqrt(np.pi)) & (traced < 10))
    assert np.all(traced[[0, 1, 2, 4, 5]] < 1e-6)


def test_other_numbers_that_float32_loses():
    gap = jax.jit(c.Stability.expected_gap)(c.Stability.total(1e-50, n=1), c.Gaussian(1e30))
    assert gap >= 1e-20
    assert c.radius(c.Gaussian(1e30), n=1e40, delta=0.05) >= 1.96e10
    explosive = c.GaussianAR1(2, 0, initial_scale=1e-50)
    assert jax.jit(lambda x: c.radius(x, n=120, delta=0.05))(explosive) >= 1e-50 * 2**113
    rare = jax.jit(lambda p: c.subgaussian_diameter(c.Bernoulli(p)))(1e-40)
    with jax.enable_x64(True):
        assert float(rare) >= c.subgaussian_diameter(c.Bernoulli(1e-40))
