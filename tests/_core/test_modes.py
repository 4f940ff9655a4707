"""A model in training mode is refused by name, in each framework."""

import equinox as eqx
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from jaxbounds._core import check_mode, check_untied, in_evaluation_mode, with_keys

KEY, X = jax.random.key(0), jnp.ones(3)


def call(model, x):
    return model(x)


def nnx_model(*layers):
    rngs = nnx.Rngs(0)
    kinds = {
        "norm": lambda: nnx.BatchNorm(3, rngs=rngs),
        "frozen": lambda: nnx.BatchNorm(3, use_running_average=True, rngs=rngs),
        "dropout": lambda: nnx.Dropout(0.5, rngs=rngs),
    }
    return nnx.Sequential(*(kinds[name]() for name in layers))


def linen_model(layer, **options):
    return lambda w, x: layer.apply(w, x, **options), layer.init(KEY, X)


def closed_over(layer):
    weights = layer.init(KEY, X)
    return lambda w, x: layer.apply(weights | w, x, mutable=True)[0], {"params": weights["params"]}


def equinox_norm():
    return eqx.nn.make_with_state(eqx.nn.BatchNorm)(3, "rows", mode="batch")


NORM = flax.linen.BatchNorm(use_running_average=False)
DROPOUT = flax.linen.Dropout(0.5, deterministic=False)
TRAINING = {
    "batch normalization": [
        lambda: (call, nnx_model("norm")),
        lambda: (call, nnx_model("frozen", "norm")),
        lambda: (lambda pair, x: pair[0](x, pair[1])[0], equinox_norm()),
        lambda: linen_model(NORM),
        lambda: (jax.jit(lambda w, x: NORM.apply(w, x, mutable=True)[0]), NORM.init(KEY, X)),
        lambda: closed_over(NORM),
        lambda: (jax.jit(closed_over(NORM)[0]), closed_over(NORM)[1]),
        lambda: (
            lambda model, x: model(x, use_running_average=False),
            nnx_model("frozen").layers[0],
        ),
        lambda: (lambda w, x: x - x.mean(), {"batch_stats": {"mean": X}}),
    ],
    "dropout": [
        lambda: (call, nnx_model("frozen", "dropout")),
        lambda: (call, eqx.nn.Dropout()),
        lambda: (lambda model, x: model(x, key=KEY), eqx.nn.Dropout()),
        lambda: linen_model(DROPOUT),
        lambda: linen_model(DROPOUT, rngs={"dropout": KEY}),
    ],
}


@pytest.mark.parametrize("cause", TRAINING)
def test_training_mode_is_refused(cause):
    for build in TRAINING[cause]:
        with pytest.raises(ValueError, match=f"{cause} in training mode"):
            check_mode(*build(), X)


def test_evaluation_mode_and_fixed_random_features_pass():
    model = nnx_model("norm", "dropout")
    check_mode(call, in_evaluation_mode(model), X)
    assert not model.layers[1].deterministic
    check_mode(lambda pair, x: pair[0](x, pair[1])[0], in_evaluation_mode(equinox_norm()), X)
    check_mode(*linen_model(flax.linen.BatchNorm(use_running_average=True)), X)
    check_mode(lambda w, x: w @ jax.random.normal(KEY, (3, 3)) @ x, X, X)


def test_an_unused_batch_normalization_passes():
    check_mode(lambda model, x: model.layers[0](x), nnx_model("frozen", "frozen"), X)
    check_mode(lambda pair, x: x, in_evaluation_mode(equinox_norm()), X)
    frozen = flax.linen.BatchNorm(use_running_average=True)
    check_mode(lambda w, x: x, frozen.init(KEY, X), X)
    check_mode(*closed_over(frozen), X)


def test_each_key_gives_each_stream_a_new_mask():
    model, x = nnx_model("dropout", "dropout"), jnp.ones(4000)
    first, second = (with_keys(model, jax.random.key(i))(x) > 0 for i in (1, 2))
    assert np.mean(first) == pytest.approx(1 / 4, abs=0.03)
    assert np.mean(first & second) == pytest.approx(1 / 16, abs=0.02)


def test_tied_parameters_are_refused():
    layer = nnx.Linear(3, 3, rngs=nnx.Rngs(0))
    check_untied(nnx.Sequential(layer))
    with pytest.raises(ValueError, match="two names"):
        check_untied(nnx.Sequential(layer, layer))
