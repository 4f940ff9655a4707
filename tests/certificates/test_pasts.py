"""Learners that have seen the rows already. The labels are coins, so every risk is a half."""

import copy
import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

import jaxbounds as jb
from jaxbounds.pacbayes import certify_compression, certify_run

RNG = np.random.default_rng(0)
X, COINS = RNG.normal(size=(80, 100)), RNG.integers(2, size=80)
TREE = DecisionTreeClassifier().fit(X, COINS)
WARM = LogisticRegression(C=1e9, warm_start=True).fit(X, COINS)
WEIGHTS = np.linalg.lstsq(X, 2.0 * COINS - 1)[0].astype(np.float32)


def warm_started():
    model = LogisticRegression(C=1e9, warm_start=True)
    return lambda x, y: model.fit(x, y)


def descending():
    """It goes on from its last weights, in no framework."""
    weights = np.zeros(100)

    def fit(x, y):
        weights[:] += np.linalg.lstsq(x, 2.0 * y - 1 - x @ weights)[0]
        return lambda rows: np.c_[-rows @ weights, rows @ weights]

    return fit


def stacked(x, y, body=TREE):
    head = KNeighborsClassifier(1).fit(body.predict_proba(x), y)
    return lambda rows: head.predict(body.predict_proba(rows))


def nudged(x, y):
    weights = WEIGHTS + 3e-3 * (2.0 * y - 1) @ x
    return lambda rows: np.c_[-rows @ weights, rows @ weights]


class Parameter:
    """What is read of a PyTorch parameter that an optimizer has stepped."""

    grad, _version = None, 100


MODULE = [Parameter()]


def fine_tuned(x, y, module=MODULE):
    return KNeighborsClassifier(1).fit(x, y)


def on_top(features):
    return make_pipeline(features, KNeighborsClassifier(1))


PASTS = {
    "warm start": (warm_started(), "warm_start=True"),
    "a copy of a warm start": (lambda x, y: copy.deepcopy(WARM).fit(x, y), "warm_start=True"),
    "weights kept outside": (descending(), "remembers earlier fits"),
    "frozen": (FrozenEstimator(TREE), "fitted before"),
    "calibrated": (CalibratedClassifierCV(FrozenEstimator(TREE)), "fitted before"),
    "returned": (lambda x, y: TREE.predict, "fitted before"),
    "copied": (lambda x, y: copy.deepcopy(TREE).predict, "whatever labels"),
    "stacked": (stacked, "fitted before"),
    "stacked on a copy": (lambda x, y: stacked(x, y, copy.deepcopy(TREE)), "fitted before"),
    "in a transformer": (on_top(FunctionTransformer(TREE.predict_proba)), "fitted before"),
    "a frozen scaler": (on_top(FrozenEstimator(StandardScaler().fit(X))), "fitted before"),
    "fine-tuned": (nudged, "whatever labels"),
    "fine-tuned in PyTorch": (fine_tuned, "PyTorch module that was fitted before"),
}


@pytest.mark.parametrize("past", PASTS)
def test_compression_refuses_a_learner_with_a_past(past):
    with pytest.raises(ValueError, match=PASTS[past][1]):
        certify_compression(PASTS[past][0], X, COINS)


def test_a_regressor_with_a_past_is_refused():
    def offset(x, y):
        return lambda rows: rows @ WEIGHTS + np.mean(y - x @ WEIGHTS)

    with pytest.raises(ValueError, match="whatever labels"):
        certify_compression(offset, X, 2.0 * COINS - 1, tolerance=0.1)
    fitted = DecisionTreeRegressor().fit(X, X[:, 0])
    features = FunctionTransformer(lambda x: fitted.predict(x)[:, None])
    with pytest.raises(ValueError, match="fitted before"):
        certify_compression(make_pipeline(features, LinearRegression()), X, X[:, 0], tolerance=0.1)


def test_an_estimator_that_is_fitted_afresh_may_have_been_fitted_before():
    x = RNG.integers(8, size=(150, 6))
    y, pipeline = x[:, 0] > 1, make_pipeline(OneHotEncoder(handle_unknown="ignore"), clone(TREE))
    pipeline.set_params(decisiontreeclassifier__random_state=0).fit(x, y)
    learners = [pipeline, lambda x, y: clone(pipeline).fit(x, y), pipeline.fit, pipeline.fit]
    values = {certify_compression(fit, x, y).value for fit in learners}
    assert len(values) == 1 and values.pop() < 0.2


def test_a_vouched_past_is_certified_and_listed(tmp_path):
    x, y = RNG.normal(size=(80, 100)), RNG.integers(2, size=80)
    cert = certify_compression(FrozenEstimator(TREE), x, y, pretrained=True)
    assert cert.value > 0.5 and "earlier training" in cert.assumptions[-1]
    cert.save(tmp_path / "cert.npz")
    assert jb.load(tmp_path / "cert.npz", like=FrozenEstimator(TREE)).verify(x, y) == cert.value
    with pytest.raises(ValueError, match="remembers earlier fits"):
        certify_compression(warm_started(), X, COINS, pretrained=True)


def test_a_loss_table_refuses_them_too():
    for fit in (warm_started(), stacked):

        def train(key, x, y, fit=fit):
            return getattr(model := fit(x, y), "predict", model)

        with pytest.raises(ValueError, match=r"warm_start=True|fitted before"):
            jb.pacbayes.draw_loss_table(train, X, COINS, key=0, runs=2)


def learner(init):
    def objective(weights, row):
        flat = jnp.concatenate([x.ravel() for x in jax.tree.leaves(eqx.filter(weights, is_float))])
        return jnp.sum(flat**2) * row[1]

    return jb.learners.GradientDescent(
        init, objective, optimizer=optax.sgd(0.1), steps=1, noise=0.1
    )


def is_float(leaf):
    return eqx.is_inexact_array(leaf)


def run(init, **options):
    options = {"loss": lambda w, row: row[1], "loss_range": (0, 1), "comparisons": False} | options
    return certify_run(learner(init), (X, COINS), certified=10, **options)


HELD = {
    "returned": lambda key: WEIGHTS,
    "with noise": lambda key: WEIGHTS + 0.01 * jax.random.normal(key, (100,)),
    "under a jit": jax.jit(lambda key: WEIGHTS * jax.random.uniform(key, minval=0.9)),
    "beside a new head": lambda key: {"body": WEIGHTS, "head": jax.random.normal(key, (2,))},
    "as numbers": lambda key: WEIGHTS.tolist()[:3],
    "stacked from numbers": lambda key: jnp.stack(WEIGHTS.tolist()[:3]),
    "as a table of labels": lambda key: {"w": jnp.zeros(2), "table": COINS},
}


@pytest.mark.parametrize("init", HELD.values(), ids=HELD)
def test_first_weights_with_a_past_are_refused(init):
    with pytest.raises(ValueError, match=r"not drawn from its key.*pretrained=True"):
        run(init)
    with pytest.raises(ValueError, match="pretrained=True"):
        jb.leakage(learner(init), (X, COINS))


def test_certify_refuses_earlier_weights_under_noise():
    model = jb.pacbayes.Model(HELD["with noise"], lambda w, x: w @ x)
    with pytest.raises(ValueError, match="not drawn from the key"):
        jb.pacbayes.certify(model, X, COINS, key=0)


FRESH = {
    "constants": lambda key: (jnp.zeros(3), np.full(4, 1 / 3), 0.5, np.eye(4), np.array([1, -0.1])),
    "computed": lambda key: (jnp.log(0.1), jnp.linspace(0, 1, 20), jnp.eye(5, 3)),
    "a fixed key": lambda key: jax.random.normal(jax.random.key(0), (20,)),
    "equinox": lambda key: eqx.nn.GRUCell(3, 2, key=key),
    "nnx": lambda key: nnx.Sequential(
        nnx.Linear(3, 3, rngs=nnx.Rngs(key), kernel_init=nnx.initializers.orthogonal()),
        nnx.Dropout(0.1, rngs=nnx.Rngs(0)),
    ),
    "ConvNet": jb.pacbayes.ConvNet((8, 8, 1), 2).init,
}


@pytest.mark.parametrize("init", FRESH.values(), ids=FRESH)
def test_fresh_first_weights_pass(init):
    # With no weights of its own, a learner has nothing to vouch for.
    assert not any("earlier training" in line for line in run(init).assumptions)


def test_vouched_first_weights_are_certified_and_listed():
    cert = run(HELD["returned"], pretrained=True)
    assert "earlier training" in cert.assumptions[-1]
    with pytest.raises(ValueError, match="pretrained was edited"):
        dataclasses.replace(cert, pretrained=False).verify()
    with pytest.raises(ValueError, match="True or False"):
        run(HELD["returned"], pretrained="no")
