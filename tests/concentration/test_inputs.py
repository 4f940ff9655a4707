import jax
import numpy as np
import pandas as pd
import pytest

from jaxbounds import concentration as c

PAIR, FLIP, LAW = [[0, 1], [1, 0]], [[0.75, 0.25], [0.25, 0.75]], [0.5, 0.5]
STABLE = c.Stability.sample_mean(n=10)


@pytest.mark.parametrize(
    "call",
    [
        c.subgaussian_diameter,
        c.FiniteSpace,
        lambda distances: c.MarkovChain(FLIP, distances=distances),
        lambda distances: c.transport_distance(LAW, LAW, distances),
    ],
)
@pytest.mark.parametrize(
    ("distances", "cause"),
    [
        ([[0, -1], [-1, 0]], "negative"),
        ([[0, 1], [2, 0]], "symmetric"),
        ([[0, np.nan], [np.nan, 0]], "finite"),
        ([[1, 1], [1, 1]], "diagonal"),
        ([0, 1], "dimension"),
    ],
)
def test_bad_distances_raise(call, distances, cause):
    with pytest.raises(ValueError, match=f"distances.*{cause}"):
        call(distances)


@pytest.mark.parametrize(
    "call",
    [
        lambda delta: c.radius(c.Gaussian(), delta=delta),
        lambda delta: c.sample_size(c.Gaussian(), 0.1, delta=delta),
        lambda delta: c.best_bound(c.Gaussian(), delta=delta),
        lambda delta: STABLE.radius(c.Gaussian(), delta=delta),
        lambda delta: c.diameter_confidence_bound([0, 1], metric_diameter=1, delta=delta),
    ],
)
@pytest.mark.parametrize("delta", [0, 1, -0.1, 5, np.nan])
def test_bad_delta_raises(call, delta):
    with pytest.raises(ValueError, match="delta must"):
        call(delta)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: c.MarkovChain([[0.5, 0.5], [0.5, 0.6]]), "row 1 of transition must sum to 1"),
        (lambda: c.MarkovChain(FLIP, [0.5, 0.6]), "initial must sum to 1"),
        (lambda: c.MarkovChain(np.eye(129)), "limit"),
        (lambda: c.MarkovChain(FLIP).tau(10**9), "limit"),
        (lambda: c.MarkovChain(np.eye(3), distances=[[0, 1, 4], [1, 0, 1], [4, 1, 0]]), "triangle"),
        (lambda: c.FiniteSpace(PAIR, [0, np.nan]), "log_weights"),
        (lambda: c.FiniteSpace(PAIR, [-np.inf, -np.inf]), "log_weights"),
        (lambda: c.FiniteSpace(PAIR, [0, 0, 0]), "log_weights must have shape"),
        (lambda: c.FiniteSpace.from_points(np.arange(10_001)), "limit"),
        (lambda: c.orlicz_diameter(PAIR, p=1), "p must be above 1"),
        (lambda: c.subgaussian_diameter(c.Product(c.Gaussian())), "each space"),
        (lambda: c.Bernoulli(1.5), "p must"),
        (lambda: c.Laplace(-1), "scale"),
        (lambda: c.Uniform(1, 0), "high - low"),
        (lambda: c.Gaussian(covariance=[[1, 2], [2, 1]]), "semidefinite"),
        (lambda: c.GaussianAR1(1), "initial_scale"),
        (lambda: c.MixingProcess([1, 1], [0]), "tau"),
        (lambda: c.Product([c.Gaussian()], [1, 2]), "lipschitz"),
        (lambda: c.radius(PAIR, delta=0.1), "source"),
        (lambda: c.radius(c.Gaussian(), delta=0.1, method="best"), "method"),
        (lambda: c.radius(c.Gaussian(), delta=0.1, n=2.5), "whole"),
        (lambda: c.radius(c.Gaussian(), delta=0.1, n=None), "n must"),
        (lambda: c.radius(c.Gaussian(), delta=[0.1, 0.2], n=[1, 2, 3]), "broadcast"),
        (lambda: c.tail_probability(c.Gaussian(), -1), "deviation"),
        (lambda: c.best_bound(c.Gaussian(), n=10), "two of"),
        (lambda: jax.jit(lambda d: c.best_bound(c.Gaussian(), delta=d))(0.1), "use radius"),
        (lambda: c.diameter_confidence_bound([0, 3], metric_diameter=1, delta=0.1), "apart"),
        (lambda: c.plug_in_diameter(np.ma.masked_less([0, 1], 1)), "masked"),
        (lambda: c.plug_in_diameter(pd.to_datetime(["2020", None])), "NaT"),
        (
            lambda: c.plug_in_diameter([0, 1], metric=lambda a, b: np.linalg.norm(a - b)),
            "jax.numpy",
        ),
        (lambda: c.plug_in_diameter([0, 1], metric="cityblock"), "metric must be a JAX"),
        (
            lambda: c.total_variation(pd.Series(LAW, ["a", "b"]), pd.Series(LAW, ["a", "c"])),
            "labels",
        ),
        (lambda: c.radius(c.Laplace(), delta=0.1, method="gaussian"), "method"),
        (lambda: c.Stability.total(-1, n=10), "beta"),
        (lambda: STABLE.radius(c.MarkovChain(FLIP), delta=0.1), "iid"),
    ],
)
def test_other_bad_input_raises(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_bad_traced_options_give_infinity():
    def radius(delta, n, lipschitz):
        return c.radius(c.Gaussian(), delta=delta, n=n, lipschitz=lipschitz, method="minimum")

    cases = np.array([[0.1, 5, 1], [0, 5, 1], [1, 5, 1], [np.nan, 5, 1], [0.1, 0, 1], [0.1, 5, -1]])
    radii = np.asarray(jax.jit(jax.vmap(radius))(*cases.T))
    assert np.isfinite(radii[0]) and np.all(radii[1:] == np.inf)


@pytest.mark.parametrize("form", [np.ndarray.tolist, pd.DataFrame, np.float32, jax.numpy.asarray])
def test_any_form_of_input_gives_the_same_diameter(form):
    points = np.arange(10)[:, None] ** 2
    distances = np.abs(points - points.T)
    expected = c.subgaussian_diameter(distances.astype(float))
    assert c.subgaussian_diameter(form(distances)) == expected
    np.testing.assert_array_equal(c.FiniteSpace.from_points(form(points)).distances, distances)


def test_points_under_the_users_metric():
    points = np.random.default_rng(0).normal(size=(10, 3))
    space = c.FiniteSpace.from_points(points, metric=lambda x, y: abs(x - y).sum())
    np.testing.assert_allclose(space.distances, np.abs(points[:, None] - points).sum(-1), 1e-5)


def manhattan(x, y):
    return abs(x - y).sum()


STEPS = np.array([0, 30, 60])
GAPS = np.abs(STEPS[:, None] - STEPS)


@pytest.mark.parametrize(
    "points",
    [
        1.7e9 + STEPS,
        20_000_001 + STEPS,
        1_700_000_000_000_000_001 + STEPS,
        (1_700_000_000_000_000_001 + STEPS).tolist(),
        [float(2**60), 2**60 + 30, 2**60 + 60],
        *(pd.to_datetime(1_700_000_000 + STEPS, unit="s").as_unit(x) for x in ("s", "us", "ns")),
        pd.DataFrame({"time": 1_700_000_000_000_000_001 + STEPS, "constant": 2.0}),
    ],
)
def test_an_offset_changes_no_distance(points):
    for metric, expected in [
        (None, GAPS),
        (manhattan, GAPS),
        (lambda a, b: (a != b).any(), GAPS > 0),
    ]:
        space = c.FiniteSpace.from_points(points, metric=metric)
        np.testing.assert_array_equal(space.distances, expected)


def test_times_keep_differences_that_float64_cannot_hold_beside_the_date():
    stamps = pd.to_datetime(1_700_000_000_000_000_001 + STEPS)
    table = pd.DataFrame({"time": stamps, "constant": 2.0})
    for points in (stamps, stamps.tz_localize("UTC"), list(stamps), table):
        np.testing.assert_allclose(c.FiniteSpace.from_points(points).distances, GAPS * 1e-9)
    assert c.Uniform(stamps[0], stamps[1]).width == 30e-9
    with pytest.raises(ValueError, match="lose their differences"):
        c.FiniteSpace.from_points(stamps, metric=manhattan)


def test_an_offset_under_a_trace_is_kept_refused_or_gives_infinity():
    def diameter(points, metric=None):
        space = c.FiniteSpace.from_points(points, metric=metric)
        return c.radius(space, delta=2 * np.exp(-2), method="mcdiarmid")

    times, ids = 1.7e9 + STEPS, 2_000_000_001 + STEPS
    assert jax.jit(lambda: diameter(times, manhattan))() == pytest.approx(60, 1e-4)
    assert jax.jit(diameter)(ids) == pytest.approx(60, 1e-4)
    assert jax.jit(lambda x: diameter(x, lambda a, b: a != b))(ids) == np.inf
    slope = jax.jit(jax.grad(lambda w, x: diameter(x, lambda a, b: w * abs(a - b))))(2.0, STEPS)
    assert slope == pytest.approx(60, 1e-4)
    with pytest.raises(ValueError, match="lose their differences in float32"):
        jax.jit(lambda w: diameter(times, lambda a, b: w * abs(a - b)))(2.0)
    with pytest.raises(ValueError, match="lose their differences in float64"):
        diameter([0, 2**60, 2**60 + 1], manhattan)
    assert c.Uniform(2**60, 2**60 + 30).width == 30
    assert jax.jit(lambda low: c.Uniform(low, 1.7e9 + 30).width)(1.7e9) == 30
    assert jax.jit(lambda x: c.Uniform(x[0], x[1]).width)(ids) == 30


def test_a_metric_that_reads_a_global_is_never_stale():
    weight = [1.0]

    def metric(x, y):
        return weight[0] * manhattan(x, y)

    for weight[0] in (1.0, 5.0):
        space = c.FiniteSpace.from_points(STEPS, metric=metric)
        np.testing.assert_array_equal(space.distances, weight[0] * GAPS)


def test_no_bound_underflows_in_float32():
    def bounds(scale, lipschitz):
        space, stability = c.Gaussian(scale), c.Stability.sample_mean(n=1, lipschitz=lipschitz)
        radius = c.radius(space, delta=0.05, lipschitz=lipschitz)
        chance = c.tail_probability(space, scale * lipschitz, lipschitz=lipschitz)
        return radius, stability.expected_gap(space), c.subgaussian_diameter(space), chance

    for run in (bounds, jax.jit(bounds)):
        for unit, lipschitz in [(1e-25, 1e-25), (1e-40, 1.0), (1e-50, 1.0), (1e20, 1e-40)]:
            radius, gap, diameter, chance = map(float, run(unit, lipschitz))
            assert min(radius, gap) >= unit * lipschitz and diameter >= unit and chance > 0.3
    diameter = jax.jit(lambda x: c.subgaussian_diameter(c.Gaussian(covariance=x)))
    assert diameter(1e-40 * np.eye(2)) >= 2e-20


def test_pandas_arguments_are_matched_by_their_labels():
    names, other = ["a", "b", "c"], ["c", "a", "b"]
    law = pd.Series([0.7, 0.2, 0.1], names)
    distances = pd.DataFrame([[0, 1, 5], [1, 0, 4], [5, 4, 0]], names, names)
    transition = pd.DataFrame([[0.5, 0.5, 0], [0.1, 0.2, 0.7], [0, 0, 1]], names, names)
    covariance = pd.DataFrame([[3, 1, 0], [1, 2, 0], [0, 0, 1]], names, names)
    points, logs = pd.Series([0, 1, 5], names), np.log(law)
    for make, arguments in [
        (c.FiniteSpace, (distances, logs)),
        (c.FiniteSpace.from_points, (points, logs)),
        (c.MixingProcess, (points, law)),
        (lambda x: c.Gaussian(covariance=x), (covariance,)),
        (lambda x, y, z: c.MarkovChain(x, y, distances=z), (transition, law, distances)),
        (c.total_variation, (transition, transition)),
        (lambda x, y, z: c.transport_distance(y, z, x), (distances, law, transition.loc["b"])),
        (lambda x, y: c.radius(c.Gaussian(), n=x, delta=y), (points + 1, law)),
    ]:
        first, *rest = arguments
        keeps = first.ndim == 1 or make is c.total_variation
        found = make(first if keeps else first[other], *(x.loc[other] for x in rest))
        jax.tree.map(np.testing.assert_allclose, found, make(*(x.to_numpy() for x in arguments)))
