import numpy as np
import pytest
from scipy import stats

from jaxbounds.montecarlo import estimate_of
from jaxbounds.montecarlo._confidence import betting_bound


@pytest.mark.parametrize(("offset", "unit"), [(0, 1), (1e4, 1), (0, 1e-200)])
def test_an_estimate_has_scipys_error_in_any_unit(offset, unit):
    values = np.random.default_rng(0).normal(size=1000)
    found = estimate_of(offset + unit * values, "the mean")
    assert (found.value - offset) / unit == pytest.approx(values.mean())
    assert found.standard_error / unit == pytest.approx(stats.sem(values))
    assert repr(found).startswith("<Estimate: the mean is about")


@pytest.mark.parametrize("terms", [np.zeros(40), 3 + 1e-7 * np.arange(40) / 40])
def test_terms_that_show_no_event_never_claim_an_error_of_zero(terms):
    assert estimate_of(terms, "").standard_error == np.inf
    assert estimate_of(terms, "", 4).standard_error == 0.1


@pytest.mark.parametrize("count", [4, 50, 1000])
def test_the_betting_bound_covers(count):
    """Exactly, on terms that are 0 or the ceiling: a rare large term defeats an error bar."""
    hits, means = np.arange(count + 1), np.geomspace(1e-4, 0.99, 200)[:, None]
    for pilot in np.array([[0.0, 0.0], [0.0, 0.1], [0.0, 1.0], [1.0, 1.0]]):
        uppers = np.array([betting_bound(np.arange(count) < k, pilot, 1.0, 0.05) for k in hits])
        misses = (stats.binom.pmf(hits, count, means) * (uppers < means)).sum(1)
        assert misses.max() <= 0.05
        if count == 1000 and not pilot.any():
            assert misses.max() > 0.03
