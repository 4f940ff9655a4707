import functools

import jax
import numpy as np
import ot
import pytest
from scipy import stats

from jaxbounds import concentration as c
from tests.concentration.oracles import (
    diameter,
    exact_tails,
    lipschitz_function,
    random_space,
)

STATES, HORIZON = 5, 3
DISCRETE = 1 - np.eye(STATES)


def random_chain(seed):
    """Dense, sparse and sticky chains, of which every fifth never enters its last state."""
    rng = np.random.default_rng(seed)
    laws = rng.dirichlet(np.full(STATES, [0.2, 1, 10][seed % 3]), STATES + 1) + 1e-9
    laws[:STATES] += (seed % 4 == 0) * np.eye(STATES)
    laws[:, -1] *= seed % 5 != 0
    laws /= laws.sum(1, keepdims=True)
    return rng, laws[:STATES], laws[-1], random_space(rng, STATES)[0]


def path_law(first, transition, steps):
    return functools.reduce(lambda law, _: law[..., None] * transition, range(steps - 1), first)


def path_tau(transition, distances, steps):
    """tau from its definition, as a linear program over whole paths."""
    paths = np.indices((STATES,) * steps).reshape(steps, -1)
    cost = distances[paths[:, :, None], paths[:, None]].sum(0)
    laws = [path_law(row, transition, steps).ravel() for row in transition]
    return np.array([[ot.emd2(p, q, cost) for q in laws] for p in laws])


@pytest.mark.parametrize("seed", range(6))
def test_tau_against_transport_between_paths(seed):
    _, transition, _, distances = random_chain(seed)
    for metric, given in [(DISCRETE, None), (distances, distances)]:
        tau = np.asarray(c.MarkovChain(transition, distances=given).tau(4), float)
        truth = np.stack([*(path_tau(transition, metric, h) for h in (3, 2, 1)), 0 * metric])
        assert np.all(tau >= truth - 1e-12)
        assert np.all(tau <= truth + 1e-4 if given is None else tau <= 1.5 * truth + 1e-4)
        np.testing.assert_allclose(tau[2], truth[2], rtol=0.02, atol=1e-4)


def test_a_sum_of_one_step_distances_is_below_tau():
    def shortfall(seed):
        _, transition, _, distances = random_chain(seed)
        powers = transition, transition @ transition
        steps = sum(np.array([[ot.emd2(p, q, distances) for q in x] for p in x]) for x in powers)
        return (path_tau(transition, distances, 2) - steps).max()

    assert max(map(shortfall, range(6))) > 1e-3


def test_every_method_holds_against_enumeration():
    worst = 0
    for seed in range(24):
        rng, transition, initial, distances = random_chain(seed)
        chain = c.MarkovChain(transition, initial, distances=distances, horizon=HORIZON)
        n = 1 + seed % 7
        values = lipschitz_function(rng, [distances] * n) / n
        for deviation, truth in exact_tails(values, path_law(initial, transition, n), 4):
            bounds = c.best_bound(chain, n=n, deviation=deviation).by_method
            assert truth <= min(bounds.values()) + 1e-12
            worst = max(worst, truth / bounds["minimum"] * (bounds["minimum"] < 1))
    assert worst > 0.01


@pytest.mark.parametrize("seed", range(8))
def test_long_paths_far_past_the_horizon(seed):
    _, transition, initial, _ = random_chain(seed)
    n, states = 200, np.arange(STATES)
    # The joint law of the last state and the sum of the states so far.
    law = initial[:, None] * (np.arange(n * STATES) == states[:, None])
    for _ in range(n - 1):
        law = np.stack([np.roll(row, x) for x, row in enumerate(transition.T @ law)])
    line = np.abs(states[:, None] - states)
    chain = c.MarkovChain(transition, initial, distances=line, horizon=HORIZON)
    for deviation, truth in exact_tails(np.arange(n * STATES) / n, law.sum(0), 8):
        assert truth <= min(c.best_bound(chain, n=n, deviation=deviation).by_method.values())


@pytest.mark.parametrize("seed", [1, 2, 5])
def test_every_method_has_the_value_of_its_formula(seed):
    _, transition, initial, _ = random_chain(seed)
    n, t = HORIZON + 1, 2.5
    powers = [np.linalg.matrix_power(transition, k) for k in range(1, n)]
    taus = np.cumsum([0 * DISCRETE] + [np.abs(p[:, None] - p).sum(-1) / 2 for p in powers], 0)[::-1]
    steps = list(zip([initial[None]] + [transition] * (n - 1), taus, strict=True))

    def largest(cost, laws):
        with np.errstate(divide="ignore"):
            return max(diameter(cost, np.log(law)) for law in laws)

    plain = np.array([largest(DISCRETE, laws) for laws, _ in steps])
    most = taus.max((1, 2))
    scales = {
        "shifted": plain,
        "additive": plain + most / 2,
        "contraction": plain * (1 + most),
        "coupled": np.array([largest(DISCRETE + tau, laws) for laws, tau in steps]),
        "mcdiarmid": (1 + most) / 2,
    }
    chain = c.MarkovChain(transition, initial, distances=DISCRETE, horizon=HORIZON)
    found = c.best_bound(chain, n=n, deviation=t).by_method
    for name, scale in scales.items():
        excess = n * t - (name == "shifted") * most.sum()
        assert found[name] == pytest.approx(2 * np.exp(-(excess**2) / (2 * scale @ scale)), 1e-3, 0)
    assert found["minimum"] <= min(found[name] for name in scales if name != "shifted") * (1 + 1e-9)


def test_the_two_state_chain_where_theorem_3_is_vacuous():
    best = c.best_bound(c.MarkovChain([[0.75, 0.25], [0.25, 0.75]]), n=1000, delta=0.05)
    found = best.by_method
    assert round(found["shifted"], 2) == 1.05
    figures = [found[name] for name in ("additive", "contraction", "mcdiarmid")]
    assert figures == pytest.approx([0.0955, 0.1052, 0.0859], abs=1e-4)
    assert best.value <= 0.086


@pytest.mark.parametrize("transition", [[[1, 0], [0, 1]], [[0, 1], [1, 0]]])
def test_a_chain_that_never_mixes_gets_no_useful_radius(transition):
    # From a fair start, a path's agreement with one of the two possible paths is 0 or 1.
    for n in (1, 1000, 10**6):
        assert 0.5 <= c.best_bound(c.MarkovChain(transition), n=n, delta=0.05).value < 2


def test_theorem_3_is_false_below_its_shift():
    # A fair bit and its copy: their sum is always 1 away from its mean.
    diameters, tau = np.array([np.sqrt(0.5), 0]), np.array([1.0, 0])
    assert 2 * np.exp(-((0.1 - tau.sum()) ** 2) / (2 * diameters @ diameters)) < 0.89
    process = c.MixingProcess(diameters, tau)
    assert c.best_bound(process, deviation=0.1).by_method == {"shifted": 1, "additive": 1}
    far = c.best_bound(process, deviation=3).by_method
    assert far["shifted"] == pytest.approx(2 * np.exp(-(2**2) / (2 * 0.5)))
    assert far["additive"] == pytest.approx(2 * np.exp(-(3**2) / (2 * (np.sqrt(0.5) + 0.5) ** 2)))


@pytest.mark.parametrize("coefficient", [0, 0.5, -0.9, 0.999, 1, 1.01])
def test_gaussian_ar1_has_the_exact_scale_of_its_mean(dtype, coefficient):
    process = c.GaussianAR1(coefficient, 2, initial_scale=3)
    for n in (1, 2, 37, 1000):
        noise = np.append(np.full(n - 1, 2), 3)
        bound, exact = (
            np.linalg.norm(noise * np.cumsum(r ** np.arange(n))) / n
            for r in (abs(coefficient), coefficient)
        )
        expected = bound * np.sqrt(2 * np.log(40))
        found = float(c.radius(process, n=n, delta=0.05))
        assert exact * stats.norm.isf(0.025) <= expected <= found <= expected * 1.001
    if dtype == "float64":
        by_method = c.best_bound(process, n=n, delta=0.05).by_method
        assert by_method["contraction"] == pytest.approx(np.sqrt(2) * expected)


def test_the_sample_size_of_a_dependent_process_is_the_least():
    process = c.GaussianAR1(0.5)
    n = float(c.sample_size(process, 0.1, delta=0.05))
    assert c.radius(process, n=n - 2, delta=0.05) > 0.1 >= c.radius(process, n=n + 1, delta=0.05)


def test_transport_distance_and_total_variation_against_pot():
    rng = np.random.default_rng(0)
    for _ in range(10):
        (p, q), distances = rng.dirichlet(np.full(STATES, 0.5), 2), random_space(rng, STATES)[0]
        exact, variation = ot.emd2(p, q, distances), ot.emd2(p, q, DISCRETE)
        assert c.total_variation(p, q) == pytest.approx(variation, abs=1e-6)
        for transport, excess in [(c.transport_distance, 1e-6), (traced_transport, 0.01)]:
            assert exact <= float(transport(p, q, distances)) <= exact * (1 + excess)
            assert variation <= float(transport(p, q, DISCRETE)) <= variation + 1e-5


traced_transport = jax.jit(c.transport_distance)


@pytest.mark.parametrize("far", [1e6, 1e12])
@pytest.mark.parametrize("unit", [1, 1e-20, 1e20])
def test_the_margin_of_a_transport_distance_follows_the_mass_that_moves(far, unit):
    points = unit * np.array([0, 1, 2, 3, far])
    line = np.abs(points[:, None] - points)
    for p, q, truth in [
        ([0.4, 0.3, 0.1, 0.1, 0.1], [0.1, 0.1, 0.3, 0.4, 0.1], 1.1),
        ([0.5, 0.5, 0, 0, 0], [0, 0, 0.5, 0.5, 0], 2),
        ([0.5, 0.5, 0, 0, 0], [0, 0, 0.5, 0.5 - 1e-6, 1e-6], 2 + 1e-6 * (far - 3)),
        ([0.2] * 5, [0.2] * 5, 0),
    ]:
        arrays = np.array(p), np.array(q), line
        narrow = c.transport_distance(*(x.astype("float32") for x in arrays))
        for found in (c.transport_distance(*arrays), narrow, traced_transport(*arrays)):
            assert truth <= float(found) / unit <= truth * 1.001


@pytest.mark.parametrize("size", [3, 30])
def test_a_cost_that_is_no_metric_is_solved_or_refused(size):
    rng = np.random.default_rng(size)
    (p, q), points = rng.dirichlet(np.full(size, 3), 2), rng.normal(size=size)
    for cost in ((points[:, None] - points) ** 2, np.abs(points[:, None] - points) ** 1.1):
        assert 1 <= c.transport_distance(p, q, cost) / ot.emd2(p, q, cost) <= 1 + 1e-6
    if size == 3:
        assert traced_transport(p, q, cost) == np.inf
        many, flat = np.arange(401), np.full(401, 1 / 401)
        with pytest.raises(ValueError, match="triangle"):
            c.transport_distance(flat, flat, (many[:, None] - many) ** 2)


def test_transport_within_clusters_that_are_far_apart():
    points = np.array([0, 1, 2, 1e6, 1e6 + 1])
    p, q = [0.3, 0.1, 0.1, 0.4, 0.1], [0.1, 0.1, 0.3, 0.1, 0.4]
    line = np.abs(points[:, None] - points)
    assert 0.7 <= c.transport_distance(p, q, line) <= 0.70001
    assert traced_transport(np.array(p), np.array(q), line) >= 0.7


def test_laws_that_do_not_quite_sum_to_one_are_normalized():
    p, q = np.full(STATES, 0.2), np.full(STATES, 0.2) + 1e-5 * np.eye(STATES)[0]
    points = np.array([0, 1, 2, 3, 1e3])
    line = np.abs(points[:, None] - points)
    truth = np.abs(np.cumsum(p - q / q.sum()))[:-1] @ np.diff(points)
    assert truth <= c.transport_distance(p, q, line) <= truth * 1.0001
    assert truth <= traced_transport(p, q, line)


def test_a_far_state_that_is_never_entered_adds_nothing_to_tau():
    _, transition, _, _ = random_chain(5)
    points = np.array([0, 1, 2, 3, 1e6])
    line = np.abs(points[:, None] - points)
    truth = path_tau(transition, line, 3)
    tau = np.asarray(c.MarkovChain(transition, distances=line).tau(4))[0]
    assert np.all((truth <= tau) & (tau <= 1.5 * truth + 1e-4))
