"""The confidence bound on a diameter, and the band behind it."""

import itertools

import jax
import numpy as np
import pytest
from scipy import stats

from jaxbounds import concentration as c
from jaxbounds.concentration._diameters import upper_band
from tests.concentration.oracles import diameter, least

PAIR = 1 - np.eye(2)


def bound(samples, **options):
    return c.diameter_confidence_bound(samples, **{"metric_diameter": 1, "delta": 0.05} | options)


def chance_of_one(found):
    """The weight of the distance 1 in the law that stands in for the true one."""
    return np.exp(found.space.log_weights[found.space.distances == 1]).sum()


def test_equal_samples_get_a_clopper_pearson_limit():
    found = bound(np.zeros(1000))
    moved = chance_of_one(found)
    # Between the pointwise limit, which is false, and that of an even division of delta.
    assert 1 - 0.05 ** (1 / 500) < moved < 1 - (0.05 / 500) ** (1 / 500)
    squared = -least(lambda t: -2 * np.log1p(moved * (np.cosh(t) - 1)) / t**2, 0.01, 100)
    assert np.sqrt(squared) <= found.value <= np.sqrt(squared) * (1 + 2e-6)
    assert (found.kind, found.delta, found.standard_error) == ("confidence bound", 0.05, None)


@pytest.mark.parametrize("n", [2, 7, 40, 877, 10_000])
@pytest.mark.parametrize("delta", [0.9, 0.05, 1e-6])
def test_the_exact_chance_that_the_band_misses_a_coin(n, delta):
    ones = np.arange(n + 1)
    limits = upper_band(2 * ones * (n - ones) / (n * (n - 1)), n // 2, delta)
    for p in np.geomspace(1e-4, 0.5, 40):
        assert stats.binom.pmf(ones, n, p) @ (limits < 2 * p * (1 - p)) <= delta


@pytest.mark.parametrize("pairs", [1, 10, 300])
def test_the_band_holds_at_every_distance_at_once(pairs):
    # Independent uniform distances, which vary the most. Just below the j-th largest, j lie above.
    tails = np.sort(np.random.default_rng(0).random((4000, pairs)))
    limits = upper_band(np.arange(pairs) / pairs, pairs, 0.2)
    assert np.any(tails > limits, axis=1).mean() <= 0.2


def test_the_order_of_the_rows_and_the_form_of_the_key_change_nothing():
    rng = np.random.default_rng(0)
    for samples in (rng.random(877) < 0.5, rng.random(3000), rng.random((300, 2)) / 2):
        tables = samples, samples[np.argsort(samples.reshape(len(samples), -1)[:, 0])]
        keys = None, 0, jax.random.key(0), jax.random.PRNGKey(0)
        assert len({bound(x, key=key).value for x, key in zip(itertools.cycle(tables), keys)}) == 1
    with pytest.raises(ValueError, match="key must be"):
        bound(samples, key="0")


def test_sorted_tables_are_covered():
    rng = np.random.default_rng(0)
    for _ in range(60):
        assert np.sqrt(0.5) <= bound(np.sort(rng.random(877) < 0.5)).value <= 0.77
    for n in [300] * 20 + [3000] * 20:
        assert np.sqrt(1 / 6) <= bound(np.sort(rng.random(n))).value <= 0.55


@pytest.mark.parametrize("ones", [3, 10, 30])
def test_rare_events_beat_an_even_division_of_delta_among_the_pairs(ones):
    found, pairs = bound(np.arange(10_000) < ones), 5000
    even = stats.beta.isf(0.05 / pairs, ones + 1, pairs - ones)
    assert stats.beta.isf(0.05, ones + 1, pairs - ones) < chance_of_one(found) < even
    assert found.value > diameter(PAIR, np.log([ones, 10_000 - ones]))


@pytest.mark.parametrize("n", [100, 3000])
def test_stability_checks_the_triangle_inequality_on_the_samples(n):
    samples, learner = 1.7e9 + np.random.default_rng(0).random(n), c.Stability.sample_mean(n=10)
    plain, own = bound(samples), bound(samples, metric=lambda x, y: abs(x - y))
    assert own.value == plain.value
    assert learner.radius(own.space, delta=0.1, method="test_point") < np.inf
    squared = bound(samples, metric=lambda x, y: (x - y) ** 2)
    with pytest.raises(ValueError, match="triangle"):
        learner.radius(squared.space, delta=0.1, method="test_point")
