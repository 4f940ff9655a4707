"""Each bound's value, against its formula written out in plain loops."""

import itertools
import math

import jax
import numpy as np
import pytest
from scipy import integrate, optimize, special, stats

import jaxbounds as jb
from jaxbounds.suprema import BallChain, Dudley, MajorizingMeasure, MetricChain, MetricSpace, Union
from jaxbounds.suprema._chain import excess_of

pytestmark = pytest.mark.usefixtures("x64")

LINE = np.array([0, 0.01, 0.03, 2.97, 2.99, 3])
METRIC = abs(LINE - LINE[:, None])
MEASURE = np.array([0.5, 0.3, 0.1999, 1e-40, 1e-30, 1e-4])
LAW = np.array([0.1, 0.0, 0.25, 0.3, 0.2, 0.15])
PARAMS = {"measure_logits": np.log(MEASURE)}


def surprise(t, radius, metric=METRIC, measure=MEASURE):
    inside = metric[t] <= radius
    return math.log1p(measure[~inside].sum() / measure[inside].sum())


def integrals(p, measure=MEASURE):
    def of(t):
        def height(x):
            return surprise(t, x, measure=measure) ** (1 / p)

        return integrate.quad(height, 0, 3, points=METRIC[t])[0]

    return np.array([of(t) for t in range(6)])


def with_moment(cost, length, p):
    if p is not None:
        return cost + math.log(2) ** (1 / p) * length

    def at(theta):
        return math.sqrt(2 / theta) * (cost + math.sqrt(-math.log(1 - theta) / 2) * length)

    return optimize.minimize_scalar(at, bounds=(0, 1), options={"xatol": 1e-9}).fun


def largest(count, p):
    if count == 1:
        return 0
    return math.sqrt(2 * math.log(count)) if p is None else math.log(2 * count) ** (1 / p)


def gain(q, p, gaussian=False):
    """The most that a centred variable of scale 1 can average on an event of probability q."""
    if q == 0:
        return 0
    if gaussian:
        return stats.norm.pdf(stats.norm.ppf(q))
    if p is not None:
        return q * math.log(2 / q) ** (1 / p)

    def variance(s):
        return 2 * (math.log1p(q * math.expm1(s)) - s * q) / s**2

    found = optimize.minimize_scalar(lambda s: -variance(s), bounds=(-60, 61))
    return q * (1 - q) / math.sqrt(-found.fun)


@pytest.mark.parametrize(("p", "law"), [(1, LAW), (3.5, None), (None, LAW)])
def test_theorem_8_and_equation_19(p, law):
    order, space = p or 2, MetricSpace(METRIC, p=p)
    integral = integrals(order).max() if law is None else integrals(order) @ law
    constant = 4.8 * (1 + (2 ** (1 / order) - 1) / 3.8) / math.log(3.8)
    length = 1 + (1 + 1 / 3.8) / math.log(3.8)
    assert length < 1.95 and constant < (4.55 if p == 1 else 3.99)
    sharp = MajorizingMeasure(law=law)(space, PARAMS)
    assert sharp == pytest.approx(with_moment(constant * integral, 3 * length, p), rel=1e-7)
    printed = MajorizingMeasure(law=law, sharp=False)(space, PARAMS)
    to_orlicz = 1 if p else math.sqrt(8 / 3)
    assert printed == pytest.approx(to_orlicz * 4 * 2 ** (2 / order) * (6 + integral), rel=1e-9)
    assert sharp < printed


def test_the_measure_is_optimized():
    # For p = 1 the problem is convex, so SciPy's minimum is the minimum.
    def integral(logits):
        masses = special.softmax(logits)[np.argsort(METRIC)].cumsum(1)
        return -(np.diff(np.sort(METRIC)) * np.log(masses[:, :-1])).sum(1) @ LAW

    result = jb.tighten(MajorizingMeasure(law=LAW), MetricSpace(METRIC, p=1))
    best = optimize.minimize(integral, np.zeros(6)).fun
    assert integrals(1, result.prior) @ LAW == pytest.approx(best, rel=1e-4)
    assert result.target == "E X_tau" and result.prior.sum() == pytest.approx(1)


def ball_chains(metric, measure, p):
    """For every choice of radii, each point's cost and the total length."""
    top, *between, _ = np.unique(metric)[::-1]
    for count in range(len(between) + 1):
        for chosen in itertools.combinations(between, count):
            radii = np.array([top, *chosen, 0])
            lengths = np.minimum(top, radii[1:] + radii[:-1])
            h = np.array([[surprise(t, x, metric, measure) for x in radii] for t in range(6)])
            yield (h[:, 1:] + h[:, :-1]) ** (1 / p) @ lengths, lengths.sum()


@pytest.mark.parametrize(("p", "law"), [(1, LAW), (1.5, None)])
def test_the_ball_chain_takes_the_best_radii(p, law):
    line = np.array([0, 1, 3, 23, 25, 26])
    metric, measure = abs(line - line[:, None]).clip(0, 20), np.array([8, 1e-3, 1, 1e-4, 3, 5])
    values = [
        with_moment(costs.max() if law is None else costs @ law, length, p)
        for costs, length in ball_chains(metric, measure, p)
    ]
    value = BallChain(law=law)(MetricSpace(metric, p=p), {"measure_logits": np.log(measure)})
    assert value == pytest.approx(min(values), rel=1e-9)
    assert value < 0.9 * values[0]


@pytest.mark.parametrize("p", [None, 1.5])
def test_dudley(p):
    metric = MetricSpace.from_points(np.array([0, 0.011, 0.04, 2.9, 2.98, 3])).metric
    net = [metric.max(0).argmin()]
    while len(net) < 6:
        net.append(metric[net].min(0).argmax())
    radius = {n: metric[net[:n]].min(0).max() for n in range(1, 7)}
    sums = [
        sum(radius[a] * largest(b - a + 1, p) for a, b in itertools.pairwise([1, *sizes, 6]))
        for count in range(5)
        for sizes in itertools.combinations(range(2, 6), count)
    ]
    assert Dudley()(MetricSpace(metric, p=p)) == pytest.approx(min(sums))

    def height(x):
        return largest(min(n for n in radius if radius[n] <= x), p)

    integral = 4 * integrate.quad(height, 0, radius[1] / 2, points=[*radius.values()][1:])[0]
    assert Dudley(integral=True)(MetricSpace(metric, p=p)) == pytest.approx(integral)
    assert min(sums) < min(integral, sums[0])


def test_union():
    assert Union()(MetricSpace(METRIC, p=1)) == pytest.approx(2.97 * math.log(12))
    assert Union()(MetricSpace(METRIC, scales=1.5)) == pytest.approx(1.5 * largest(6, None))
    costs = [q * largest(1 / q, None) if q else 0 for q in LAW]
    assert Union(law=LAW)(MetricSpace(METRIC)) == pytest.approx((METRIC @ costs).min())


KINDS = [(None, False), (None, True), (1.5, False)]


@pytest.mark.parametrize(("p", "gaussian"), KINDS)
def test_the_gain_on_an_event_is_enclosed_from_above(p, gaussian):
    chances = np.array([0, 1e-9, 1e-3, 0.1, 0.3, 0.5, 0.77, 0.999])
    found = np.asarray(jax.jit(excess_of(p, gaussian).on_events)(chances))
    exact = np.array([gain(q, p, gaussian) for q in chances])
    assert (found >= exact * (1 - 1e-9)).all()
    np.testing.assert_allclose(found, exact, rtol=1e-3, atol=1e-15)


@pytest.mark.parametrize(("p", "gaussian"), KINDS)
def test_the_chain(p, gaussian):
    rng = np.random.default_rng(0)
    points = rng.normal(size=(6, 3))
    space = MetricSpace.from_points(points, p=p, gaussian=gaussian)
    params = {
        "log_widths": np.full(2, 30.0),
        "log_kernels": tuple(2 * rng.normal(size=(2, 6, 6))),
        "log_preferences": (np.zeros(6), np.zeros(6), rng.normal(size=6)),
        "log_shifts": tuple(rng.normal(size=(2, 6))),
    }
    last = np.tile(params["log_preferences"][-1], (6, 1))
    kernels = special.softmax([*params["log_kernels"], last], axis=-1)
    scales = (kernels * space.metric).sum(-1)
    if gaussian:
        scales = np.linalg.norm(points - kernels @ points, axis=-1)
    total = scales[0] @ [gain(q, p, gaussian) for q in LAW]
    for level, visits in [(1, kernels[0]), (2, kernels[0] @ kernels[1])]:
        for u in range(6):
            flow = visits[:, u] + np.exp(params["log_shifts"][level - 1][u]) * LAW @ visits[:, u]
            mass = LAW @ flow
            divergence = stats.entropy(LAW * flow, LAW + 1e-300)
            mean = (2 * divergence) ** 0.5 if p is None else (divergence + math.log(2)) ** (1 / p)
            total += scales[level, u] * mass * mean
    assert total <= MetricChain(3, law=LAW)(space, params) <= total * (1 + 1e-4)


def test_the_supremum_takes_the_worst_law():
    rng = np.random.default_rng(1)
    shifts, scales = rng.random(6), rng.random(6) + 0.2

    def mean(logits):
        law = special.softmax(logits)
        return law @ shifts + scales @ [gain(q, None, True) for q in law]

    worst = optimize.minimize(lambda x: -mean(x), np.zeros(6))
    value, law = jax.jit(excess_of(None, True).maximum)(shifts, scales, np.ones(6, bool))
    assert -worst.fun <= value <= -worst.fun * (1 + 1e-5)
    np.testing.assert_allclose(law, special.softmax(worst.x), atol=2e-3)
