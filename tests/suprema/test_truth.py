"""The bounds against processes whose expectations can be enumerated."""

import itertools

import jax
import numpy as np
import pytest
from scipy import optimize

import jaxbounds as jb
from jaxbounds.suprema import BallChain, Dudley, MajorizingMeasure, MetricChain, MetricSpace, Union

CASES, SIZE = 24, 5


def orlicz_norm(values, weights, p):
    top = abs(values).max()
    if top == 0:
        return 0.0

    def excess(scale):
        return weights @ np.exp((abs(values) / scale) ** p) - 2

    return optimize.brentq(excess, top / 20, 2 * top)


def process(seed, p):
    """A metric, the exact E sup, and the law and mean of a noisy argmax."""
    rng = np.random.default_rng(seed)
    if p is None:
        points = rng.normal(size=(SIZE, 1 + seed % 4)) * rng.random((SIZE, 1)) ** 3
        paths = np.array([*itertools.product([-1, 1], repeat=points.shape[1])]) @ points.T
        weights = np.full(len(paths), 1 / len(paths))
    else:
        weights = rng.dirichlet(np.full(SIZE, 2))
        paths = np.eye(SIZE) + rng.normal(size=(SIZE, SIZE)) * (seed % 3) / 2
        paths -= weights @ paths
    copies = np.arange(SIZE) if seed % 2 else np.array([0, 1, 0, 3, 1])
    paths = paths[:, copies]
    if p is None:
        metric = np.linalg.norm(points[copies, None] - points[copies], axis=-1)
    else:
        metric = np.array([[orlicz_norm(u - v, weights, p) for u in paths.T] for v in paths.T])
    choice = 0.9 * np.eye(SIZE)[paths.argmax(1)] + 0.1 * np.eye(SIZE)[seed % SIZE]
    return metric, weights @ paths.max(1), weights @ choice, weights @ (choice * paths).sum(1)


@pytest.mark.parametrize(("p", "selected"), [(None, False), (1.5, True)])
def test_no_bound_is_below_the_truth(p, selected):
    cases = [process(seed, p) for seed in range(CASES)]
    metrics, suprema, laws, means = map(np.array, zip(*cases, strict=True))

    def values(metric, law):
        space, law = MetricSpace(metric, p=p), law if selected else None
        chain = MetricChain(2, law=law)
        others = [Union(law=law), BallChain(law=law), MajorizingMeasure(law=law), Dudley()]
        params = None if selected else jb.search(chain, space, steps=150)
        return chain(space, params), *(bound(space) for bound in others)

    # The last cases are bad input, and a space of one repeated point.
    metrics = np.concatenate([metrics, [-metrics[0], np.nan * metrics[0], 0 * metrics[0]]])
    found = np.array(jax.jit(jax.vmap(values))(metrics, np.concatenate([laws, laws[:3]])))
    ratios = found[:, :CASES] / (means if selected else suprema)
    assert np.isfinite(ratios).all() and ratios.min() >= 1
    assert ratios[0].min() < (2.5 if selected else 1.01)
    assert (ratios[2] < ratios[3]).all()
    assert (found[:, CASES:] == [np.inf, np.inf, 0]).all()


def test_two_points_are_bounded_exactly(dtype):
    # The extremes are a random sign, and a standard normal.
    gaussian = dtype == "float64"
    truth = np.sqrt(2 / np.pi) if gaussian else 1
    for unit in (1e-30, 1, 1e30):
        space = MetricSpace.from_points([-unit, unit], gaussian=gaussian)
        assert truth <= float(MetricChain(1)(space)) / unit <= truth * 1.001


def test_the_gradient_in_the_points(x64):
    rng = np.random.default_rng(0)
    points, direction = rng.normal(size=(2, SIZE, 3))
    bound = MetricChain(2)
    params = {
        "log_widths": np.zeros(1),
        "log_kernels": (rng.normal(size=(SIZE, SIZE)),),
        "log_preferences": tuple(rng.normal(size=(2, SIZE))),
        "log_shifts": (rng.normal(size=SIZE),),
        "law_logits": rng.normal(size=SIZE),
    }

    @jax.jit
    @jax.value_and_grad
    def value(points):
        return bound(MetricSpace.from_points(points, gaussian=True), params)

    slope = (value(points + 1e-5 * direction)[0] - value(points - 1e-5 * direction)[0]) / 2e-5
    assert (np.asarray(value(points)[1]) * direction).sum() == pytest.approx(float(slope), rel=2e-3)
    assert np.isfinite(value(points[[0, 0, 1, 2, 1]])[1]).all()
