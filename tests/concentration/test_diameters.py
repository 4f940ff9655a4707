import jax
import numpy as np
import pytest
from scipy.special import log_softmax, softmax

from jaxbounds import concentration as c
from tests.concentration.oracles import diameter, least, log_cosh, random_space

POINTS = 10


def padded(distances, log_weights):
    """The same space with far points of no weight added, so that all cases share one shape."""
    extra = POINTS - len(distances)
    matrix = np.pad(distances, (0, extra), constant_values=1e6) * (1 - np.eye(POINTS))
    return matrix, np.pad(np.asarray(log_weights, float), (0, extra), constant_values=-np.inf)


def line(points, log_weights):
    points = np.asarray(points, float)
    return padded(np.abs(points[:, None] - points), log_weights)


def coin(p):
    return line([0, 1], [np.log1p(-p), np.log(p)])


def four_points(n):
    return line([-1, 1, -n, n], [-1, -1, -(n**2), -(n**2)])


def assert_just_above(found, truth, dtype):
    assert found.dtype == dtype
    assert truth <= float(found) <= truth * (1 + (2e-6 if dtype == "float64" else 5e-5))


# The suprema to 60 digits by mpmath, cut to 12.
@pytest.mark.parametrize(
    ("space", "p", "truth"),
    [
        (coin(0.5), 2, 0.707106781187),
        (coin(0.1), 2, 0.467499723615),
        (coin(1e-3), 2, 0.269039896532),
        (coin(1e-12), 2, 0.134519899690),
        ((1 - np.eye(10), np.zeros(10)), 2, 0.948683298051),
        (four_points(2), 2, 1.511474524782),
        (four_points(3), 2, 1.416109318551),
        (four_points(5), 2, 1.414213563014),
        (four_points(20), 2, 1.414213562373),
        (line([0, 1, 10, 40], [0, 0, -80, -1400]), 2, 0.783807410088),
        (coin(0.5), 1.5, 0.628263112797),
        (four_points(20), 1.5, 2.988367517357),
    ],
)
def test_reference_diameters(dtype, space, p, truth):
    assert_just_above(c.orlicz_diameter(*space, p=p), truth, dtype)


@pytest.mark.parametrize("p", [2, 1.9, 1.2])
def test_random_spaces_in_any_unit_and_lemma_1(dtype, p):
    rng = np.random.default_rng(0)
    for spread in np.geomspace(0.1, 300, 12):
        distances, logs = random_space(rng, POINTS, spread)
        distances *= 10.0 ** rng.integers(-20, 20)
        found = c.orlicz_diameter(distances, logs + 1e6, p=p)
        assert_just_above(found, diameter(distances, logs, p), dtype)
        assert p != 2 or found <= distances.max()


@pytest.mark.parametrize("count", [2, 3, 7, 10])
def test_equidistant_points_nearly_attain_lemma_1(dtype, count):
    found = c.subgaussian_diameter(*padded(1 - np.eye(count), np.zeros(count)))
    assert_just_above(found, np.sqrt(1 - 1 / count), dtype)


@pytest.mark.parametrize("steepness", [0, 1, 3])
def test_many_points_go_onto_a_grid_that_errs_upwards(dtype, steepness):
    # An odd count, with so few distinct points that the search for the truth is quick.
    places = 20 * np.sin(np.arange(7.0))
    logs, copies = -steepness * places**2, 41
    distances = np.abs(places[:, None] - places)
    found = c.subgaussian_diameter(np.tile(distances, (copies, copies)), np.tile(logs, copies))
    excess = float(found) / diameter(distances, logs) - 1
    assert 0 <= excess <= (1e-5 if dtype == "float64" else 1e-3)


def test_a_fine_gaussian_grid_whose_ratio_is_flat(dtype):
    places = np.linspace(-20, 20, 7 * 41)
    found = c.subgaussian_diameter(np.abs(places[:, None] - places), -(places**2))
    assert 1 <= float(found) <= 1 + (1e-5 if dtype == "float64" else 1e-3)


@pytest.mark.parametrize("p", [1.5, 2, 3])
def test_a_point_mass_has_diameter_zero(p):
    assert c.orlicz_diameter(*line([4], [0]), p=p) == 0
    assert c.orlicz_diameter(*line([4, 4, 4], [0, 1, 2]), p=p) == 0
    assert c.orlicz_diameter(c.Gaussian(0), p=p) == 0


def test_gradients_match_the_envelope_formulas_and_bad_traced_input_gives_infinity(x64):
    rng = np.random.default_rng(1)
    good = [random_space(rng, 5, spread) for spread in (0, 1, 5, 30)]
    distances, logs = good[0]
    plain = [(0 * distances, logs), (distances, np.append(logs[1:], -np.inf))]
    bad = [(-distances, logs), (np.triu(distances), logs), (distances * np.nan, logs)]
    bad += [(distances, logs * np.nan), (distances, logs - np.inf)]
    run = jax.jit(jax.vmap(jax.value_and_grad(c.subgaussian_diameter, (0, 1))))
    values, slopes = jax.device_get(run(*map(np.stack, zip(*good, *plain, *bad, strict=True))))
    assert np.all(values[6:] == np.inf)
    assert all(np.isfinite(slope[:6]).all() for slope in slopes)
    for i, (distances, logs) in enumerate(good):
        grid = np.geomspace(1e-4, 1e3, 20_000) / distances.max()
        lam = grid[np.argmax(log_cosh(grid, distances, logs) / grid**2)]
        w, value = softmax(logs), values[i]
        pairs = np.outer(w, w) / np.exp(log_cosh(lam, distances, logs))
        by_distance = pairs * np.sinh(lam * distances) / (lam * value)
        by_weight = 2 * ((pairs * np.cosh(lam * distances)).sum(1) - w) / (lam**2 * value)
        np.testing.assert_allclose(slopes[0][i], by_distance, rtol=1e-2, atol=1e-4)
        np.testing.assert_allclose(slopes[1][i], by_weight, rtol=1e-2, atol=1e-4)


def test_closed_forms(dtype):
    assert_just_above(c.subgaussian_diameter(c.Gaussian(3)), 3 * np.sqrt(2), dtype)
    assert_just_above(c.subgaussian_diameter(c.Uniform(1, 2)), np.sqrt(1 / 6), dtype)
    for space in (c.Gaussian([3, 4]), c.Gaussian(covariance=[[9, 5], [5, 16]])):
        assert_just_above(c.subgaussian_diameter(space), np.sqrt(50), dtype)
    assert c.subgaussian_diameter(c.Laplace()) == c.subgaussian_diameter(c.Exponential()) == np.inf


def test_orlicz_diameter_of_the_uniform_law():
    def ratio(lam):
        return -1.5 * 2 * np.log(np.sinh(lam / 2) / (lam / 2)) / lam**1.5

    truth = 3 * (-least(ratio, 0.1, 100)) ** (1 / 1.5)
    assert_just_above(c.orlicz_diameter(c.Uniform(0, 3), p=1.5), truth, "float32")


def test_the_four_point_diameter_exceeds_the_printed_root_two(x64):
    for n in (2, 3, 5):
        distances, logs = four_points(n)
        w = softmax(logs)
        assert c.subgaussian_diameter(distances, logs) >= np.sqrt(w @ distances**2 @ w) > np.sqrt(2)


def test_equation_33_does_not_follow_from_a_finite_orlicz_norm(x64):
    # A random sign has every psi_p norm, but near 0 its log-MGF is quadratic, and beats any cube.
    sign, lam = line([-1, 1], [0, 0]), 1e-7
    assert all(np.log(np.cosh(lam)) > (a * lam) ** 3 / 3 for a in (1, 10, 100))
    assert c.orlicz_diameter(*sign, p=3) == np.inf
    # A Gaussian has a finite psi_1.5 norm, but far from 0 its log-MGF beats any power 1.5.
    assert all((a * 1e8) ** 1.5 / 1.5 < 1e8**2 / 2 for a in (1, 10, 100))
    assert c.orlicz_diameter(c.Gaussian(), p=1.5) == np.inf


def test_an_order_that_float32_cannot_tell_from_two():
    assert c.orlicz_diameter(*coin(0.5), p=2 + 1e-12) == np.inf


def test_the_plug_in_diameter_is_an_estimate_that_misses_rare_events():
    samples = np.repeat(np.arange(POINTS), np.arange(1, POINTS + 1))
    found = c.plug_in_diameter(samples)
    truth = diameter(*line(np.arange(POINTS), log_softmax(np.log(np.arange(1, POINTS + 1)))))
    assert found.value == pytest.approx(truth, rel=2e-6)
    assert found.kind == "estimate" and "not a bound" in repr(found)
    # One more point, too rare to be seen, changes the truth by any amount.
    assert c.subgaussian_diameter(*line([0, 1, 1e4], [0, 0, -30])) > 100 * found.value
