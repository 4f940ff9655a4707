"""Sampled Gaussian posteriors, beside closed forms."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

import jaxbounds as jb
from jaxbounds.bounds import bind

METRIC = np.array([[1.0, 0.5], [0.0, 2.0], [-0.3, 0.1]])
RNG = np.random.default_rng(0)
MEANS, ROOTS = RNG.normal(size=(16, 2)), RNG.normal(size=(16, 2, 2))
COVARIANCES = ROOTS @ ROOTS.swapaxes(1, 2)


def kl(mean, covariance, other_mean, other):
    ratio, shift = np.linalg.solve(other, covariance), mean - other_mean
    quadratic = np.trace(ratio) + shift @ np.linalg.solve(other, shift)
    return (quadratic - len(mean) - np.linalg.slogdet(ratio)[1]) / 2


@jax.jit
def pieces(form, params, posteriors):
    return form.terms(params, posteriors), form.frame(params), form.ceiling(params)[0]


def at_random_params(bound, problem):
    form = bind(bound, problem)
    rng, shapes = np.random.default_rng(1), eqx.filter_eval_shape(type(form).init, form)
    params = jax.tree.map(lambda x: 0.5 * rng.normal(size=x.shape), shapes)
    terms, (centre, root), ceiling = jax.tree.map(
        np.asarray, pieces(form, params, problem.source.rows)
    )
    centre = centre + problem._origin
    return params, terms, centre, root if root.ndim == 2 else np.diag(root), ceiling


@pytest.mark.parametrize("full", [True, False])
def test_the_chain_matches_the_joint_laws_of_its_edges(full, x64):
    covariances = COVARIANCES if full else COVARIANCES * np.eye(2)
    given = covariances if full else np.diagonal(covariances, axis1=1, axis2=2)
    problem = jb.SampledProblem.from_posteriors((MEANS, given), 9, metric=METRIC)
    params, terms, centre, root, _ = at_random_params(jb.Chain(levels=3), problem)
    noise = np.cumsum(np.exp(params["log_noise"]) * [[0], [1], [1]], 0)
    # The levels are linear maps of (W - centre, first noise, second noise).
    inverse, one, zero = np.linalg.inv(root), np.eye(2), np.zeros((2, 2))
    noisy = [np.hstack([inverse, one * (k > 0), one * (k > 1)]) for k in range(3)]
    levels = [root / (1 + v) @ y for v, y in zip(noise, noisy, strict=True)] + [0 * noisy[0]]

    def joint(covariance):
        fresh = np.diag(np.diff(noise, axis=0).ravel())
        return np.block([[covariance, zero, zero], [np.zeros((4, 2)), fresh]])

    for row, (mean, covariance) in enumerate(zip(MEANS, covariances, strict=True)):
        shift, law, usual = np.pad(mean - centre, (0, 4)), joint(covariance), joint(root @ root.T)
        for k, slope in enumerate(np.exp(params["log_slopes"])):
            edge = np.vstack(levels[k : k + 2]) if k < 2 else levels[k]
            step = METRIC @ (levels[k] - levels[k + 1])
            divergence = kl(edge @ shift, edge @ law @ edge.T, 0, edge @ usual @ edge.T)
            square = np.trace(step @ (law + np.outer(shift, shift)) @ step.T)
            size = np.sqrt(np.trace(step @ usual @ step.T))
            wanted = (size * divergence / slope + slope * square / (2 * size)) / 3
            assert terms[row, k] == pytest.approx(wanted, rel=1e-6)


def test_the_tail_covers_all_of_its_levels(x64):
    problem = jb.SampledProblem.from_posteriors((MEANS, 0), 1, metric=1, continuous=True)
    params, terms, centre, root, _ = at_random_params(jb.Chain(levels=1), problem)
    noise, (slope, last) = np.exp(params["log_noise"][0]) + 1e-7, np.exp(params["log_slopes"])
    costs, reference = np.diag(root) ** 2, np.diag(1 + noise)
    for term, x in zip(terms[:, 0], (MEANS - centre) / np.diag(root), strict=True):
        size = np.sqrt(costs @ (1 + noise))
        wanted = size * kl(x, np.diag(noise), 0, reference) / last
        wanted += last * (costs @ (x**2 + noise)) / (2 * size)
        slack = np.sqrt(costs @ noise) / slope * (noise / (1 + noise)).sum()
        for j in range(1, 40):
            divergence = kl(x, np.diag(noise * 0.01**j), 0, reference)
            wanted += np.sqrt(costs @ noise * 0.99 * 0.01 ** (j - 1)) * (
                divergence / slope + slope / 2
            )
        assert wanted < term < wanted + slack


def test_the_bounds_without_a_metric(x64):
    problem = jb.SampledProblem.from_posteriors((MEANS, COVARIANCES), 1, loss_range=(1, 3))
    log2, orlicz = np.log(2), np.sqrt(8 / 3)

    def root_of(value, params, shift=0):
        """The tangent to sqrt(2 (value + shift))."""
        slope = np.sqrt(np.exp(2 * params["log_slopes"]) + 2 * shift)
        return (value + shift) / slope + slope / 2

    cases = [
        (jb.Chain(), root_of),
        (jb.HypothesisInformation(absolute=True), lambda d, p: root_of(d, p, log2)),
        (jb.OrliczChain(), lambda d, p: orlicz * (root_of(d, p, log2) / np.sqrt(2) + 1)),
        (jb.Decorrelation(), lambda d, p: orlicz * (np.sqrt(d + log2) + 1)),
    ]
    for bound, formula in cases:
        params, terms, centre, root, ceiling = at_random_params(bound, problem)
        divergences = [kl(*x, centre, root @ root.T) for x in zip(MEANS, COVARIANCES, strict=True)]
        np.testing.assert_allclose(terms[:, 0], formula(np.array(divergences), params), rtol=1e-9)
        assert 2 < ceiling < np.inf


def test_a_deterministic_mean_finds_the_best_schedule():
    """The sample mean under squared loss: the gap is 2 / n."""

    def chain(logs):
        """In units of 1 / n, from the logs of the reference's variance and of the noise's steps."""
        reference, noise = np.exp(logs[0]), np.exp(logs[1:]).cumsum()
        gains, ratios = reference / (reference + noise), (1 + noise) / (reference + noise)
        divergences = (ratios - 1 - np.log(noise / (reference + noise))) / 2
        squares = np.diff(gains, append=0) ** 2 * (1 + noise)
        squares[:-1] += gains[1:] ** 2 * np.diff(noise)
        return 2 * np.sqrt(2 * divergences * squares).sum()

    # The first level stays at a noise so small that the levels below it do not matter.
    best = optimize.minimize(lambda x: chain(np.insert(x, 1, -40)), [0, -25, -18, -12, -7, -2]).fun
    problem = jb.SampledProblem(
        lambda key: jax.random.normal(key, (1,)) / 10,
        lambda mean: (mean, 0.0),
        n=100,
        metric=2.0,
        continuous=True,
        draws=100_000,
        batch_size=500,
        delta=None,
    )
    result = jb.tighten(jb.Chain(levels=4), problem, steps=500)
    assert result.standard_error < 1.2e-4
    assert abs(result.value - best / 100) < 3 * result.standard_error
    assert 0.02 < result.value < 0.048
    assert "continuous" in result.assumptions
    with pytest.raises(ValueError, match="singular covariance"):
        jb.tighten(
            jb.MutualInformation(),
            eqx.tree_at(lambda x: x.scales, problem, np.ones(()), is_leaf=lambda x: x is None),
        )


@pytest.mark.parametrize("unit", [1e-25, 1e20])
def test_a_rounded_singular_covariance_in_any_unit(unit):
    rng, line = np.random.default_rng(0), np.array([1.0, 0.3, -0.7])
    means = rng.normal(size=(64, 1)) * line
    covariances = np.float32(rng.uniform(1, 2, (64, 1, 1)) * np.outer(line, line))
    assert np.linalg.eigvalsh(np.float64(covariances)).min() < 0
    with pytest.raises(ValueError, match="row 0 of posteriors has a singular covariance"):
        jb.SampledProblem.from_posteriors((means, covariances), 1, metric=unit, delta=None)
    first, second = (
        jb.tighten(
            jb.Coupling(),
            jb.SampledProblem.from_posteriors(
                (means, covariances), 1, metric=x, continuous=True, delta=None
            ),
            steps=0,
        )
        for x in (1.0, unit)
    )
    assert 1 < first.value < 20 and jnp.isfinite(first.standard_error)
    assert second.value / unit == pytest.approx(first.value, rel=1e-3)
