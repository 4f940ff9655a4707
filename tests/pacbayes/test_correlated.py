import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.stats

import jaxbounds as jb
from jaxbounds import pacbayes
from jaxbounds._core import one_trace
from jaxbounds.pacbayes import _eigenbasis, _step
from jaxbounds.pacbayes._gaussian import coordinates_of, law_of

RNG = np.random.default_rng(0)
# Eight equally likely cells with correlated features, whose labels are near coins.
CELLS, CHANCES = np.tri(8) - 0.3 * np.tri(8).T, np.linspace(0.3, 0.7, 8)
X = RNG.normal(size=(63, 8)) @ np.tri(8)
Y = X[:, 0] > X[:, 1]
# The shapes of test_devices.py, for a quick run of the `linear` model.
QUICK = {"steps": 30, "draws": 32}
FACTOR = RNG.normal(size=(8, 3))


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]).astype(float)


def support(covariance):
    """Orthonormal columns that span a covariance."""
    values, vectors = np.linalg.eigh(covariance)
    return vectors[:, values > 1e-13 * values[-1]]


def dense_kl(posterior, prior):
    basis = support(prior[1])
    shift = basis.T @ (posterior[0] - prior[0])
    ours, theirs = (basis.T @ covariance @ basis for _, covariance in (posterior, prior))
    ratio = np.linalg.solve(theirs, ours)
    distance = shift @ np.linalg.solve(theirs, shift)
    return (np.trace(ratio) - len(ratio) - np.linalg.slogdet(ratio)[1] + distance) / 2


def dense_log_density(moments, basis, point):
    law = scipy.stats.Covariance.from_cholesky(np.linalg.cholesky(basis.T @ moments[1] @ basis))
    return scipy.stats.multivariate_normal(basis.T @ moments[0], law).logpdf(basis.T @ point)


@pytest.fixture(scope="module")
def singular(linear):
    prior = pacbayes.CovariancePrior(FACTOR @ FACTOR.T)
    return pacbayes.certify(linear, X, Y, key=0, prior=prior, correlated=True, **QUICK)


@pytest.mark.parametrize("name", ["smooth", "singular"])
def test_the_kl_is_that_of_dense_matrices(name, request, dense):
    cert = request.getfixturevalue(name)
    mean, covariance = dense(cert.posterior)
    assert cert.kl == pytest.approx(dense_kl((mean, covariance), dense(cert.prior)), rel=1e-7)
    np.testing.assert_allclose(flat(cert.posterior.mean), mean, rtol=1e-3, atol=1e-5)
    np.testing.assert_allclose(
        np.exp(2 * flat(cert.posterior.log_std)), covariance.diagonal(), 1e-4
    )


def test_any_axes_are_charged_for_and_sampled_rightly(dense, x64):
    # An Equinox layout, outputs by inputs, under a prior with a deviation for each entry.
    model = pacbayes.Model(print, lambda p, x: p[0] @ x[:3] + p[1])
    means = [RNG.normal(size=shape) for shape in ((2, 3), 2)]
    even = pacbayes.Gaussian(means, std=1.0)
    law = coordinates_of(pacbayes.correlate(model, even, X, Y, key=0))
    law = jax.tree.map(lambda x: x + RNG.normal(0, 0.3, x.shape).astype(np.float32), law)
    posterior = law_of(law.on_host(np.float64))
    prior = pacbayes.Gaussian(means, std=[RNG.uniform(0.5, 2, x.shape) for x in means])

    @jax.jit
    def values(posterior, keys):
        draws = jax.vmap(posterior.sample)(keys)
        densities = jax.vmap(posterior.log_density)(draws)
        return posterior.kl(prior), prior.kl(posterior), draws, densities

    kl, reverse, draws, densities = values(posterior, jax.random.split(jax.random.key(0), 5000))
    ours, theirs = dense(posterior), dense(prior)
    assert (kl, reverse) == pytest.approx((dense_kl(ours, theirs), dense_kl(theirs, ours)), 1e-9)
    draws = np.hstack([np.reshape(x, (5000, -1)) for x in draws])
    np.testing.assert_allclose(
        densities, scipy.stats.multivariate_normal(*ours).logpdf(draws), 1e-9
    )
    white = np.linalg.solve(np.linalg.cholesky(ours[1]), (draws - ours[0]).T)
    assert np.abs(white @ white.T / 5000 - np.eye(8)).max() < 0.08


def test_a_prior_with_unlike_deviations_is_whitened_or_left_diagonal():
    model, x = pacbayes.Model(print, lambda w, x: x @ w), X[:, :3] * [1e15, 1, 1e-3]
    prior = pacbayes.Gaussian(np.zeros((3, 2)), std=np.outer([1e-15, 1, 1e3], [1, 5]))
    posterior = pacbayes.correlate(model, prior, x, Y, key=0)
    assert isinstance(posterior, pacbayes.CorrelatedGaussian) and 0 <= posterior.kl(prior) < 1e-3
    prior = pacbayes.Gaussian(np.zeros((3, 2)), std=1 + np.eye(3, 2))
    with pytest.warns(UserWarning, match="no product of input and output factors"):
        assert type(pacbayes.correlate(model, prior, X[:, :3], Y, key=0)) is pacbayes.Gaussian


@pytest.mark.filterwarnings("error::UserWarning")
def test_by_default_a_layer_is_correlated_if_it_can_be_and_else_diagonal(linear, monkeypatch):
    def kind(model, **options):
        cert = pacbayes.certify(model, X, Y, key=0, **QUICK, **options)
        assert cert.verify() == cert.value < 1
        return type(cert.posterior)

    assert kind(linear) is pacbayes.CorrelatedGaussian
    assert kind(pacbayes.Model(linear.init, lambda w, x: jnp.sum(w * x))) is pacbayes.Gaussian
    monkeypatch.setattr(_eigenbasis, "_WIDEST", 7)
    assert kind(linear) is pacbayes.Gaussian


def test_axes_stay_as_they_are_under_an_optimizer_that_keeps_the_point():
    point = _step.Point(np.zeros(1, np.float32), (np.zeros(3, np.float32),), ())
    slow = optax.lookahead(optax.sgd(1.0), 3, 0.5)
    found = [_step.keeps_point(x, point) for x in (None, optax.adam(1.0), slow)]
    assert found == [False, False, True]


def test_a_covariance_is_the_priors_and_the_posterior_keeps_to_it(singular, dense):
    ratio = dense(singular.prior)[1] / (FACTOR @ FACTOR.T)
    np.testing.assert_allclose(ratio, ratio[0, 0], rtol=1e-4)
    assert "the supplied covariance is independent of the data" in singular.assumptions
    density = jax.jit(lambda weights: singular.posterior.log_density(weights))
    assert np.isfinite(density(singular.posterior.mean))
    assert density(singular.posterior.mean + 0.1 * np.eye(8)[0]) == -np.inf
    with pytest.raises(ValueError, match="same structured prior"):
        singular.posterior.kl(pacbayes.Gaussian(np.zeros(8), std=1.0))


@pytest.mark.filterwarnings("ignore:.*unlike size")
def test_a_covariance_is_read_by_its_labels_and_in_any_units(linear, dense):
    units, names = np.array([1e9, 1, 1, 1e-6, 1, 1, 1, 1]), list("abcdefgh")
    covariance = (FACTOR @ FACTOR.T + np.eye(8)) / np.outer(units, units)
    table = pd.DataFrame(covariance, names, names).iloc[::-1, np.roll(range(8), 3)]
    x, prior = pd.DataFrame(X * units, columns=names), pacbayes.CovariancePrior(table)
    cert = pacbayes.certify(linear, x, Y, key=0, prior=prior, steps=0, draws=32)
    np.testing.assert_allclose(
        dense(cert.prior)[1] / covariance, dense(cert.prior)[1][1, 1] / covariance[1, 1], 1e-4
    )


@pytest.mark.parametrize(
    "matrix",
    [np.ones((2, 3)), np.tri(3), -np.eye(2), np.zeros((2, 2)), [[1, 2], [2, 1]], [[np.nan]]],
)
def test_a_bad_covariance_is_refused(matrix):
    with pytest.raises(ValueError, match="covariance must"):
        pacbayes.CovariancePrior(matrix)


def test_trained_weights_start_from_their_projection():
    trained, origin = np.float32(4 * (np.eye(8)[0] - np.eye(8)[1])), np.full(8, 0.01, np.float32)
    model, around = pacbayes.Model(lambda key: trained, jnp.dot), pacbayes.Gaussian(origin, std=1.0)
    with pytest.raises(ValueError, match="may have seen the data"):
        pacbayes.certify(model, X, Y, key=0, prior=pacbayes.SmoothPrior(8))
    factor = np.eye(8)[:, :2]
    prior = pacbayes.CovariancePrior(factor @ factor.T, around=around)
    cert = pacbayes.certify(model, X, Y, key=0, prior=prior, steps=0, draws=32)
    np.testing.assert_allclose(cert.posterior.mean, [4, -4, *origin[2:]], rtol=1e-5)
    np.testing.assert_array_equal(cert.prior.mean, origin)
    assert cert.empirical_risk < 0.3 and "supplied prior is independent" in str(cert)


def test_a_smooth_prior_has_its_stated_spectrum_and_is_charged_for(smooth, data_free, dense):
    covariance = dense(smooth.prior)[1][16 : 16 + 64 * 16 : 16, 16 : 16 + 64 * 16 : 16]
    i, j = np.indices((8, 8)).reshape(2, -1)
    cosines = np.cos(np.pi * np.outer(i + 0.5, i) / 8) * np.cos(np.pi * np.outer(j + 0.5, j) / 8)
    cosines /= np.linalg.norm(cosines, axis=0)
    spectrum, f = cosines.T @ covariance @ cosines, np.hypot(i, j)
    assert np.abs(spectrum - np.diag(spectrum.diagonal())).max() < 1e-6 * spectrum.max()
    kept = spectrum.diagonal() > 1e-6 * spectrum.max()
    terms = np.stack([-((np.pi * f / 8) ** 2) / 2, np.log1p(f), 1 + 0 * f], 1)[kept]
    (square, slope, _), residual, *_ = np.linalg.lstsq(terms, np.log(spectrum.diagonal()[kept]) / 2)
    steps = np.array([np.log(square) / 2 / 0.15, slope / 0.2])
    assert residual < 1e-8 and np.abs(steps - steps.round()).max() < 1e-2
    assert smooth.prior_candidates == 31 * 16 * data_free.prior_candidates
    assert smooth.value < data_free.value - 0.05


def test_channels_are_not_smoothed_and_large_images_keep_few_cosines():
    for shape, constant in (((6, 6, 3), 3), ((3, 6, 6), 3), ((4, 4), 1), ((40, 40), 1)):
        prior = pacbayes.SmoothPrior(shape)
        basis = prior._factor(None).subspace
        np.testing.assert_allclose(basis.T @ basis, np.eye(min(1024, math.prod(shape))), atol=1e-9)
        assert np.sum(prior._spectrum(0).radians == 0) == constant


def test_a_correlated_certificate_is_saved_and_goes_on(smooth, certify, digits, tmp_path):
    smooth.save(tmp_path / "cert.npz")
    loaded = jb.load(tmp_path / "cert.npz")
    assert str(loaded) == str(smooth) and loaded.verify(*digits) == smooth.value
    np.testing.assert_array_equal(
        loaded.predict(digits[0][:597], 0), smooth.predict(digits[0][:597], 0)
    )
    more = certify(*digits, start=loaded, steps=100)
    assert more.prior_candidates == smooth.prior_candidates
    assert more.verify() == more.value < smooth.value + 0.02


def test_an_optimizer_cannot_move_the_axes(singular):
    assert [x.shape for x in jax.tree.leaves(singular.posterior)] == [(3, 1), (3, 1)]
    moved = optax.apply_updates(singular.posterior, singular.posterior)
    assert jax.tree.structure(moved) == jax.tree.structure(singular.posterior)


def test_one_network_has_the_stated_bound(smooth, digits, dense, inverse, tmp_path):
    one = smooth.draw(*digits, key=3, delta=0.01)
    first, second = one.weights
    hidden = np.maximum(digits[0] @ first["weight"] + first["bias"], 0)
    labels = np.argmax(hidden @ second["weight"] + second["bias"], 1)
    assert one.empirical_risk == np.mean(labels != digits[1])
    ours, theirs = dense(smooth.posterior), dense(smooth.prior)
    basis = support(theirs[1])
    densities = [dense_log_density(x, basis, flat(one.weights)) for x in (ours, theirs)]
    assert one.log_ratio == pytest.approx(densities[0] - densities[1], abs=0.01)
    nats = one.log_ratio + np.log(2 * np.sqrt(1200) * smooth.prior_candidates / 0.01)
    assert 0 <= one.value - inverse(one.empirical_risk, nats / 1200) < 1e-11
    one.save(tmp_path / "one.npz")
    loaded = jb.load(tmp_path / "one.npz")
    assert loaded.verify() == loaded.verify(*digits) == one.value and str(loaded) == str(one)
    np.testing.assert_array_equal(loaded.predict(digits[0]), labels)
    moved = tuple(x + np.float32(1e-3) for x in one._weights)
    for change in ({"value": 0.1}, {"delta": 1e-9}, {"log_ratio": 0.0}, {"_weights": moved}):
        with pytest.raises(ValueError, match=r"witness|drawn"):
            dataclasses.replace(one, **change).verify()
    with pytest.raises(ValueError, match="data of this certificate"):
        smooth.draw(digits[0][::-1], digits[1][::-1], key=3)


@pytest.mark.parametrize(
    "options, repeats",
    [
        ({"correlated": False}, 50),
        ({"correlated": True, "prior": pacbayes.CovariancePrior(CELLS.T @ CELLS)}, 25),
    ],
)
@one_trace()
def test_failures_are_no_more_frequent_than_delta(linear, dense, options, repeats):
    def risk(says_one):
        return np.mean(CHANCES * (1 - says_one) + (1 - CHANCES) * says_one)

    features, found = CELLS if options else np.eye(8), []
    for seed in range(repeats):
        rng = np.random.default_rng(seed)
        cells = rng.integers(8, size=63)
        x, y = features[cells], rng.random(63) < CHANCES[cells]
        cert = pacbayes.certify(
            linear, x, y, key=seed, delta=0.2, copies="independent", **QUICK, **options
        )
        one, (mean, covariance) = cert.draw(x, y, key=seed), dense(cert.posterior)
        margins = features @ mean / np.sqrt(np.diag(features @ covariance @ features.T))
        true = risk(scipy.stats.norm.cdf(margins))
        found.append([true > cert.value, risk(features @ one.weights > 0) > one.value])
        found[-1].append(true > cert.empirical_risk)
        assert cert.value < 0.85
    random, fixed, optimistic = np.mean(found, 0)
    assert random <= 0.2 and fixed <= 0.2 and optimistic > 0.7
