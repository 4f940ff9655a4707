"""Convolutions, layers applied to each token, and groups of examples that share a draw."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.ndimage
import scipy.stats

import jaxbounds as jb
from jaxbounds import pacbayes
from jaxbounds._core import one_trace
from jaxbounds.pacbayes import _monte_carlo

CONVNET = pacbayes.ConvNet((8, 8, 1), 10)
OPTIONS = {"key": 0, "steps": 200, "draws": 4}


@pytest.fixture(scope="module")
def convolved(digits):
    return pacbayes.certify(CONVNET, digits[0].reshape(-1, 8, 8), digits[1], **OPTIONS)


def test_a_convnet_is_certified_above_its_test_error_and_restored(convolved, all_digits, tmp_path):
    x, y = all_digits[0].reshape(-1, 8, 8), all_digits[1]
    convolved.save(tmp_path / "cert.npz")
    loaded = jb.load(tmp_path / "cert.npz")
    assert str(loaded) == str(convolved) and "ConvNet(shape=(8, 8, 1)" in loaded.predictor
    assert loaded.verify(x[:1200], y[:1200]) == convolved.value
    assert np.mean(loaded.predict(x[1200:], 0) != y[1200:]) < convolved.value < 0.45
    assert isinstance(loaded.posterior, pacbayes.CorrelatedGaussian)


def test_coin_labels_get_a_convnet_nothing_better_than_chance(digits):
    coins = np.random.default_rng(0).integers(2, size=1200)
    cert = pacbayes.certify(CONVNET, digits[0].reshape(-1, 8, 8), coins, **OPTIONS)
    assert cert.value >= 0.5


def test_a_convnet_is_the_network_that_it_describes():
    model = pacbayes.ConvNet((17, 6, 3), 2, channels=(5, 4))
    params = jax.tree.map(np.asarray, model.init(jax.random.key(0)))
    image = np.random.default_rng(0).normal(size=(17, 6, 3)).astype(np.float32)

    def layer(x, filters, mode):
        pairs = np.moveaxis(filters, (3, 2), (0, 1))
        each = [
            sum(scipy.ndimage.correlate(x[..., i], f, mode=mode) for i, f in enumerate(unit))
            for unit in pairs
        ]
        return np.maximum(np.stack(each, -1), 0)

    def roots(x):
        for axis, side in enumerate(x.shape[:2]):
            count = min(6, -(-side // 2))
            far = (np.arange(side) + 0.5) * count / side - np.arange(count)[:, None] - 0.5
            weights = scipy.stats.truncnorm(-4, 4, scale=0.5).pdf(far) * (abs(far) < 2)
            x = np.moveaxis(np.tensordot(weights / weights.sum(1)[:, None], x, (1, axis)), 0, axis)
        return np.ravel(np.sign(x) * np.sqrt(abs(x)))

    hidden = layer(image, params["filters"][0], "nearest")[::2]
    hidden = np.maximum(hidden - 2 * hidden.mean(-1, keepdims=True), 0)
    features = np.append(roots(layer(hidden, params["filters"][1], "constant")), roots(image))
    found = jax.jit(model.apply)(params, image.ravel())
    np.testing.assert_allclose(found, features @ params["weight"], atol=1e-4)
    with pytest.raises(ValueError, match="images of shape"):
        model.apply(params, image.T)
    with pytest.raises(ValueError, match="channels last"):
        pacbayes.ConvNet((3, 32, 32), 10)


def test_a_convolution_of_your_own_is_trained_and_drawn_whole():
    def init(key):
        kernel, head = jnp.split(jax.random.normal(key, (9,)), [3])
        return kernel, head

    model = pacbayes.Model(init, lambda p, x: jnp.tanh(jnp.convolve(x, p[0], "valid")) @ p[1])
    x = np.random.default_rng(0).normal(size=(400, 8)).astype(np.float32)
    cert = pacbayes.certify(model, x, x[:, 3] > 0, key=0, steps=300, draws=70)

    @jax.jit
    @jax.vmap
    def error(key):
        weights = cert.posterior.sample(key)
        return jnp.mean((jax.vmap(model.apply, (None, 0))(weights, x) > 0) != (x[:, 3] > 0))

    errors = error(jax.random.split(jax.random.key(1), 1000))
    assert (
        cert.empirical_risk == pytest.approx(float(errors.mean()), abs=0.01) and cert.value < 0.35
    )


@one_trace()
def test_groups_share_a_draw_and_count_once(monkeypatch, inverse, tmp_path):
    # With nothing affordable, the 300 weights of this layer for two tokens are drawn for a group.
    monkeypatch.setattr(_monte_carlo, "_AFFORDABLE", 1)
    model = pacbayes.Model(lambda key: jnp.zeros((100, 3)), lambda w, x: jnp.sum(x @ w))
    law, x = pacbayes.Gaussian(np.zeros((100, 3)), std=1.0), np.ones((100, 2, 100))

    def certified(seed, **options):
        key, options = np.array([0, seed], np.uint32), options | {"copies": "independent"}
        return pacbayes.certify_posterior(
            model, law, x, np.ones(100), prior=law, key=key, draws=35, **options
        )

    cert = certified(0)
    size = cert.group_size
    assert 1 < size < 100 and 100 % size and cert.independent_draws == 3500 // size
    risk = inverse(cert.empirical_risk, np.log(200) / (3500 // size))
    assert cert.value == pytest.approx(inverse(risk, np.log(20 / 0.045) / 100))
    assert certified(0, batch_size=size).value == cert.value and f"group of {size}" in str(cert)
    # The rows are equal, so a group errs as one, and the groups' sizes give the variance.
    deviation = np.sqrt((100 // size * size**2 + (100 % size) ** 2) / 4 / 35) / 100
    scores = (np.array([certified(seed).empirical_risk for seed in range(40)]) - 0.5) / deviation
    assert abs(scores.mean()) < 0.5 and 0.7 < scores.std() < 1.3
    cert.save(tmp_path / "cert.npz")
    monkeypatch.undo()
    assert jb.load(tmp_path / "cert.npz", like=model).verify(x, np.ones(100)) == cert.value
    for edit in ({"group_size": 1}, {"independent_draws": 3500}):
        with pytest.raises(ValueError, match="independent_draws"):
            dataclasses.replace(cert, **edit).verify()
