"""Shared data and certificates. Tests that reuse their shapes compile nothing new."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import scipy.linalg
from sklearn.datasets import load_digits

from jaxbounds import pacbayes
from jaxbounds.pacbayes._gaussian import coordinates_of


@pytest.fixture(scope="session")
def all_digits():
    x, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    return x[order], y[order]


@pytest.fixture(scope="session")
def digits(all_digits):
    """1200 images with whole pixel values from 0 to 16, and their labels."""
    return tuple(array[:1200] for array in all_digits)


@pytest.fixture(scope="session")
def certify():
    """`certify` for a small MLP on the digits, with a diagonal posterior."""
    model = pacbayes.MLP((64, 16, 10))
    options = {"key": jax.random.key(0), "steps": 400, "draws": 4, "correlated": False}
    return functools.partial(pacbayes.certify, model, **options)


@pytest.fixture(scope="session")
def data_free(certify, digits):
    return certify(*digits)


@pytest.fixture(scope="session")
def learnt(certify, digits):
    return certify(*digits, prior_fraction=0.5)


@pytest.fixture(scope="session")
def smooth(certify, digits):
    return certify(*digits, correlated=True, prior=pacbayes.SmoothPrior((8, 8)))


@pytest.fixture(scope="session")
def dense():
    """A law's mean and covariance over all its weights, by Kronecker products."""

    def moments(law):
        law, blocks = coordinates_of(law), []
        for mean, axes in zip(law.means, law.axes, strict=True):
            block = np.eye(mean.size)
            if axes is not None:
                left, right = (
                    np.eye(size) if side is None else side.astype(float)
                    for side, size in zip((axes.inputs, axes.outputs), mean.shape, strict=True)
                )
                left = left if axes.subspace is None else axes.subspace @ left
                places = np.arange(np.prod(axes.shape)).reshape(axes.shape).transpose(axes.order)
                block = np.kron(left, right)[np.argsort(places.ravel())]
            blocks.append(block)
        matrix = scipy.linalg.block_diag(*blocks)
        mean, log_std = (
            np.concatenate([np.ravel(x) for x in part]).astype(float)
            for part in (law.means, law.log_stds)
        )
        return matrix @ mean, matrix * np.exp(2 * log_std) @ matrix.T

    return moments


@pytest.fixture(scope="session")
def linear():
    """One logit, w @ x, for 8 features."""
    return pacbayes.Model(lambda key: jax.random.normal(key, (8,)), lambda w, x: x @ w)


@pytest.fixture(scope="session")
def wild_optimizer():
    """It throws two of the MLP's four prior scales and a shrinkage off their grids."""

    def update(gradient, state, params=None):
        still = jax.tree.map(jnp.zeros_like, gradient)
        return still._replace(position=jnp.array([1e3, -1e3, 0.05, -0.05, 1e3, -1.0])), state

    return optax.GradientTransformation(lambda _: (), update)
