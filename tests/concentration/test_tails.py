import dataclasses
import functools

import jax
import numpy as np
import pytest
from scipy import stats
from scipy.special import softmax

import jaxbounds as jb
from jaxbounds import concentration as c
from tests._core.saved.make import tail_sources
from tests.concentration.oracles import (
    diameter,
    exact_tails,
    least,
    lipschitz_function,
    log_cosh,
    random_space,
)


def random_product(seed):
    """Three unlike spaces with two coordinates each, as the library's and as plain arrays."""
    rng = np.random.default_rng(seed)
    spaces = [random_space(rng, 3, rng.choice([0.1, 1, 4])) for _ in range(3)]
    constants = rng.uniform(0, 2, (3, 2))
    product = c.Product([c.FiniteSpace(*space) for space in spaces], constants)
    pairs = zip(spaces, constants, strict=True)
    return rng, product, [(k * distances, logs) for (distances, logs), row in pairs for k in row]


def test_every_method_holds_against_enumeration():
    worst = 0
    for seed in range(40):
        rng, product, coordinates = random_product(seed)
        values = lipschitz_function(rng, [distances for distances, _ in coordinates])
        masses = np.exp(sum(np.ix_(*(logs for _, logs in coordinates))))
        for deviation, truth in exact_tails(values, masses, 5):
            best = c.best_bound(product, deviation=deviation)
            assert truth <= min(best.by_method.values())
            worst = max(worst, truth / best.value)
    assert worst > 0.05


@pytest.mark.parametrize("seed", range(4))
def test_every_method_has_the_value_of_its_formula(seed):
    _, product, coordinates = random_product(seed)
    spans = np.array([distances.max() for distances, _ in coordinates])
    squares, powers = (np.array([diameter(*x, p) for x in coordinates]) for p in (2, 1.5))
    n, t = 7, 0.3 * spans.sum()

    def chernoff(lam):
        each = [np.minimum(log_cosh(lam, *x), (lam * x[0].max()) ** 2 / 8) for x in coordinates]
        return sum(each) - lam * t

    exponents = {
        "mcdiarmid": 2 * t**2 / np.sum(spans**2),
        "subgaussian": t**2 / (2 * np.sum(squares**2)),
        "minimum": t**2 / (2 * np.sum(np.minimum(squares, spans / 2) ** 2)),
        "orlicz": (t / np.linalg.norm(powers, 1.5)) ** 3 / 3,
        "chernoff": -least(chernoff, 1e-3, 1e3),
    }
    best = c.best_bound(product, n=n, deviation=3 * t, lipschitz=3)
    for method, exponent in exponents.items():
        expected = min(2 * np.exp(-n * exponent), 1)
        assert expected * (1 - 1e-9) <= best.by_method[method] <= expected * (1 + 1e-3)
    assert best.method == max(exponents, key=lambda method: round(exponents[method], 8))


def test_rare_events_have_a_tenth_of_mcdiarmids_radius():
    best = c.best_bound(c.Bernoulli(0.001), n=1000, delta=0.05, two_sided=False)
    figures = {name: round(best.by_method[name], 4) for name in ("mcdiarmid", "subgaussian")}
    assert figures == {"mcdiarmid": 0.0387, "subgaussian": 0.0208}
    assert (best.method, round(best.value, 4)) == ("chernoff", 0.0038)
    for p in (1e-9, 0.001, 0.1, 0.5, 0.999):
        for n, delta in [(1, 0.5), (30, 0.05), (1000, 1e-60), (10**6, 0.05)]:
            best = c.best_bound(c.Bernoulli(p), n=n, delta=delta, two_sided=False)
            assert stats.binom.sf(np.floor(n * (p + best.value)), n, p) <= delta


# Each with log E cosh(t distance) from the law's own MGF, and the largest t to try.
LAWS = [
    (c.Gaussian(2), lambda t: 4 * t**2, 1e3),
    (c.Exponential(2), lambda t: -np.log(1 - 2 * t) - np.log(1 + 2 * t), 0.5 - 1e-9),
    (c.Laplace(2), lambda t: -2 * np.log(1 - 4 * t**2), 0.5 - 1e-9),
    (c.Uniform(1, 3), lambda t: 2 * (t + np.log(-np.expm1(-2 * t) / (2 * t))), 1e9),
]


@pytest.mark.parametrize(
    ("space", "log_mgf", "most"), LAWS, ids=[type(x[0]).__name__ for x in LAWS]
)
def test_chernoff_radius_of_the_usual_laws_in_float32(space, log_mgf, most):
    n, delta = np.array([[1], [30], [10**5]]), np.array([0.5, 1e-3, 1e-60])
    radii = np.asarray(c.radius(space, n=n, delta=delta, method="chernoff"), float)
    for index, budget in np.ndenumerate(np.log(2 / delta) / n):
        truth = least(lambda t, budget=budget: (log_mgf(t) + budget) / t, 1e-3, most)
        assert truth * (1 - 1e-7) <= radii[index] <= truth * (1 + 1e-4)


def test_probability_radius_and_sample_size_invert_each_other():
    space = c.Laplace()
    needed = c.best_bound(space, deviation=0.1, delta=0.05)
    assert (needed.quantity, needed.by_method["mcdiarmid"]) == ("n", np.inf)
    fewer, enough = (c.best_bound(space, n=needed.value + k, deviation=0.1) for k in (-1, 0))
    assert enough.value <= 0.05 < fewer.value
    assert c.best_bound(space, n=needed.value, delta=enough.value).value == pytest.approx(0.1)


def test_equation_21_for_gaussian_means():
    for deviation in (0, 0.3, 1, 100):
        found = float(c.tail_probability(c.Gaussian(), deviation, n=100, method="subgaussian"))
        expected = min(2 * np.exp(-100 * deviation**2 / 4), 1)
        assert found > 0 and expected <= found <= expected * 1.001 + 1e-37
    needed = c.sample_size(c.Gaussian(), 0.1, delta=0.05, method="subgaussian")
    assert needed == np.ceil(4 * np.log(40) / 0.1**2)


def test_gaussian_concentration_takes_the_widest_axis():
    def radius(deviation):
        return deviation * np.sqrt(2 * np.log(40) / 100)

    axes = stats.ortho_group.rvs(100, random_state=0)
    variances = np.geomspace(1e-3, 4, 100)
    covariance = (axes * variances) @ axes.T
    for space, widest, trace in [
        (c.Gaussian(np.ones(100)), 1, 100),
        (c.Gaussian(np.sqrt(variances)), 2, variances.sum()),
        (c.Gaussian(covariance=covariance), 2, variances.sum()),
        (stats.multivariate_normal(np.ones(100), covariance), 2, variances.sum()),
        (c.Gaussian(), 1, 1),
    ]:
        best = c.best_bound(space, n=100, delta=0.05)
        assert best.method == "gaussian" and best.value == pytest.approx(radius(widest), 1e-10)
        assert best.by_method["subgaussian"] == pytest.approx(radius(np.sqrt(2 * trace)))
        # The mean along the widest axis is normal.
        assert widest * stats.norm.isf(0.025) / 10 < radius(widest) <= best.value
    assert "gaussian" not in c.best_bound(c.Laplace(), n=100, delta=0.05).by_method

    run = jax.jit(
        jax.value_and_grad(lambda x: c.radius(c.Gaussian(covariance=x), n=100, delta=0.05))
    )
    value, slope = run(np.diag([1.0, 1, 4]))
    assert radius(2) <= value <= radius(2) * 1.0001 and run(-np.eye(3))[0] == np.inf
    np.testing.assert_allclose(slope, np.diag([0, 0, radius(2) / 8]), atol=1e-5)


def test_gaussian_concentration_in_a_product_with_other_laws():
    product = c.Product([c.Gaussian([3, 4]), stats.gamma(2, scale=0.5)], [[1, 2], 3])
    truth = least(
        lambda t: (40 * t**2 - 2 * np.log1p(-((1.5 * t) ** 2)) + np.log(40)) / t, 1e-3, 0.66
    )
    assert truth <= c.radius(product, delta=0.05) <= truth * 1.0001


def test_the_four_point_mean_is_weakly_difference_bounded_by_twice_the_printed_constants():
    for n in (2, 5, 20):
        points = np.array([-1.0, 1, -n, n])
        w = softmax(-(points**2))
        changes, masses = np.abs(points[:, None] - points) / n, np.outer(w, w)
        # The printed (1, 1 / n) fails twice: a change can pass 1, and often passes 1 / n.
        assert masses[changes > 1].sum() > 0 and masses[changes > 1 / n].sum() > 0.45
        assert changes.max() == 2 and masses[changes > 2 / n].sum() < 3 * np.exp(1 - n**2)


def test_a_tail_bound_is_saved_and_loaded(tmp_path):
    best = c.best_bound(c.Laplace(), n=100, delta=0.05)
    best.save(tmp_path / "tail")
    loaded = jb.load(tmp_path / "tail")
    assert loaded == best and repr(loaded) == repr(best) and loaded.by_method["minimum"] == np.inf
    assert "P(|f - E f| &gt; 0.5458" in loaded._repr_html_() and loaded.standard_error is None
    dataclasses.replace(best, value=0.1).save(tmp_path / "tail")
    with pytest.raises(ValueError, match="damaged"):
        jb.load(tmp_path / "tail")


def saved_and_loaded(best, folder):
    best.save(folder / "tail")
    return jb.load(folder / "tail")


def test_a_file_verifies_by_its_own_source(tmp_path):
    for source in (c.Laplace(), random_product(0)[1]):
        best = c.best_bound(source, n=7, deviation=2, lipschitz=0.5, p=1.7)
        assert saved_and_loaded(best, tmp_path).verify() == best.verify() == best.value < 1


def test_a_file_keeps_each_kind_of_source_whole(tmp_path):
    best = c.best_bound(c.Laplace(), n=100, delta=0.05)
    for source in tail_sources().values():
        kept = saved_and_loaded(dataclasses.replace(best, _source=source), tmp_path)._source
        jax.tree.map(np.testing.assert_array_equal, kept, source)


def test_a_source_that_a_file_cannot_hold_is_passed_again(tmp_path):
    best = c.best_bound(stats.gamma(2), n=100, delta=0.05)
    loaded = saved_and_loaded(best, tmp_path)
    assert loaded.verify(stats.gamma(2)) == best.verify() == best.value
    with pytest.raises(ValueError, match=r"verify\(source\)"):
        loaded.verify()
    with pytest.raises(ValueError, match="witness gives"):
        loaded.verify(stats.gamma(3))
    best.save(path := tmp_path / "gamma.npz")
    assert jb.load(path, like=stats.gamma(2)).verify() == best.value


@pytest.mark.parametrize("quantity", ["deviation", "delta", "n"])
def test_a_record_that_claims_more_does_not_verify(quantity):
    given = {"deviation": 0.5, "delta": 0.05, "n": 100}
    del given[quantity]
    best = c.best_bound(c.Laplace(), **given)
    edits = [{name: getattr(best, name) / 2} for name in ("value", "deviation", "delta")]
    edits += [{"n": best.n // 2}, {"method": "subgaussian"}]
    edits += [{"by_method": best.by_method | {"minimum": best.value}}, {"kind": "estimate"}]
    for edit in edits:
        with pytest.raises(ValueError, match="witness gives"):
            dataclasses.replace(best, **edit).verify()
    weaker = dataclasses.replace(best, value=2 * best.value, **{quantity: 2 * best.value})
    assert weaker.verify() == best.value


def test_the_printed_mcdiarmid_line_fails_on_four_points(x64):
    points = np.array([-1.0, 1, -2, 2])
    w = np.exp(-(points**2)) / np.exp(-(points**2)).sum()
    truth = np.outer(w, w)[np.abs(points[:, None] + points) / 2 > 0.99].sum()
    assert truth == pytest.approx(0.5) and truth > 2 * np.exp(-2 * 0.99**2)
    space, deviations = c.FiniteSpace.from_points(points, -(points**2)), np.array([0.99, 1.9])
    repaired = c.tail_probability(space, deviations, n=2, method="mcdiarmid")
    np.testing.assert_allclose(repaired, np.minimum(2 * np.exp(-(deviations**2) / (2 * 2)), 1))


def test_an_ignored_coordinate_costs_nothing_and_gradients_flow():
    def radius(scale, constants):
        product = c.Product([c.Gaussian(scale), c.Laplace(), c.Uniform()], constants)
        return c.radius(product, delta=0.05, method="minimum")

    run = jax.jit(jax.value_and_grad(radius, (0, 1)))
    value, (by_scale, by_constants) = jax.device_get(run(2.0, np.array([0.5, 0, 3])))
    variance = 2 * (0.5 * 2) ** 2 + 3**2 / 6
    assert value == pytest.approx(np.sqrt(2 * variance * np.log(40)), rel=1e-4)
    assert by_scale == pytest.approx(value / variance, rel=1e-4)
    assert by_constants[2] == pytest.approx(value / variance / 2, rel=1e-4)
    assert np.isfinite(by_constants).all()
    for scale, constants in [(2.0, [1.0, 1, 1]), (-2.0, [1.0, 0, 1]), (2.0, [-1.0, 0, 1])]:
        assert run(scale, np.array(constants))[0] == np.inf


def test_a_space_from_samples_spends_its_own_delta():
    found = c.diameter_confidence_bound(np.zeros(1000), metric_diameter=1, delta=0.05)
    radius = functools.partial(c.radius, found.space, n=100, method="mcdiarmid")
    assert radius(delta=0.06) == pytest.approx(np.sqrt(np.log(2 / 0.01) / 200), rel=1e-4)
    with pytest.raises(ValueError, match="spent"):
        radius(delta=0.05)
    twice = c.Product([found.space, found.space])
    assert c.tail_probability(twice, 100, method="mcdiarmid") == pytest.approx(0.05, rel=1e-4)
