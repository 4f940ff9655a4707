import equinox as eqx
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxbounds as jb
from jaxbounds import pacbayes
from jaxbounds.pacbayes._gaussian import coordinates_of
from jaxbounds.pacbayes._priors import read_start
from jaxbounds.pacbayes._sampler import Sampler, trace_model

KEY = jax.random.key(0)
FLAX = flax.linen.Dense(2)
MODELS = {
    "plain": pacbayes.Model(
        lambda key: {"w": jax.random.normal(key, (3, 2))}, lambda p, x: x @ p["w"]
    ),
    "equinox": pacbayes.Model(
        lambda key: eqx.nn.MLP(3, 2, 4, 0, key=key), lambda module, x: module(x)
    ),
    "flax": pacbayes.Model(jax.jit(lambda key: FLAX.init(key, jnp.zeros(3))), FLAX.apply),
}
X = np.random.default_rng(0).normal(size=(500, 3)).astype(np.float32)
Y = (X[:, 0] > X[:, 1]).astype(int)


@pytest.mark.parametrize("name", MODELS)
def test_a_training_loop_of_your_own(name, tmp_path):
    model, optimizer = MODELS[name], optax.adam(0.03)
    prior = pacbayes.Gaussian(model.init(KEY), std=0.5)

    first = pacbayes.correlate(model, prior, X, Y, key=KEY) if name == "equinox" else prior

    def objective(posterior, key):
        weights = posterior.sample(key)
        chances = jax.nn.softmax(jax.vmap(lambda x: model.apply(weights, x))(X))
        return pacbayes.risk_bound(
            1 - chances[np.arange(500), Y].mean(), posterior.kl(prior), n=500
        )

    def step(state, key):
        updates, moments = optimizer.update(jax.grad(objective)(state[0], key), state[1])
        return (optax.apply_updates(state[0], updates), moments), None

    @jax.jit
    def train(key):
        return jax.lax.scan(step, (first, optimizer.init(first)), jax.random.split(key, 400))[0][0]

    cert = pacbayes.certify_posterior(model, train(KEY), X, Y, prior=prior, key=KEY, draws=8)
    assert cert.empirical_risk < cert.value < 0.3
    assert "the supplied prior is independent of the data" in cert.assumptions
    law = coordinates_of(prior)
    assert Sampler(trace_model(model.apply, law, (3,), np.float32), law).whole == 0
    cert.save(tmp_path / "cert.npz")
    assert jb.load(tmp_path / "cert.npz", like=model).verify(X, Y) == cert.value


def test_a_bare_flax_module_is_refused_with_a_hint():
    with pytest.raises(ValueError, match=r"Model\(lambda key: module.init"):
        pacbayes.certify(FLAX, X, Y, key=KEY)


class Lookup(eqx.Module):
    """A logit for each row number."""

    logits: jax.Array

    def __call__(self, row):
        return self.logits[row]


def test_a_module_that_memorized_its_labels_gets_no_free_certificate():
    rows, labels = np.arange(300), np.random.default_rng(0).integers(2, size=300)
    module = Lookup(np.float32(10 * labels - 5))
    disguised = pacbayes.Model(
        lambda key: (module, jax.random.normal(key, (2,))), lambda params, x: params[0](x)
    )
    for model in (module, pacbayes.Model(lambda key: module, Lookup.__call__), disguised):
        with pytest.raises(ValueError, match="may have seen the data"):
            pacbayes.certify(model, rows, labels, key=KEY)

    options = {"key": KEY, "steps": 50, "draws": 4}
    honest = pacbayes.Gaussian(Lookup(np.zeros(300, np.float32)), std=1.0)
    assert pacbayes.certify(module, rows, labels, prior=honest, **options).value >= 0.5

    # Nothing can detect a prior that has seen the data, so the record must say what it assumed.
    cheating = pacbayes.certify(
        module, rows, labels, prior=pacbayes.Gaussian(module, std=1.0), **options
    )
    assert cheating.value < 0.1 and "supplied prior is independent of the data" in str(cheating)


def test_labels_memorized_as_integers_are_not_free_either():
    class Table(eqx.Module):
        labels: jax.Array
        shift: jax.Array

        def __call__(self, row):
            return 100.0 * self.labels[row] - 50 + self.shift

    rows, module = np.arange(500), Table(Y, np.zeros(1, np.float32))
    with pytest.raises(ValueError, match="may have seen the data"):
        pacbayes.certify(module, rows, Y, key=KEY)
    prior = pacbayes.Gaussian(Table(0 * Y, module.shift), std=1.0)
    with pytest.raises(ValueError, match="integer array"):
        pacbayes.certify(module, rows, Y, key=KEY, prior=prior)


def test_trained_arrays_beside_random_ones_are_refused_unless_they_are_named():
    def model(array, **options):
        def init(key):
            return {"batch_stats" if array.dtype == np.float32 else "held": array, "b": draw(key)}

        return pacbayes.Model(init, lambda params, x: x @ params["b"], **options)

    draw = jax.jit(lambda key: jax.random.normal(key, (3,)))
    for array in (np.int8([90, -90, 1]), np.float32([0.3, 0.1, 2]), Y > 0):
        with pytest.raises(ValueError, match=r"\((held|batch_stats)\), so they may have seen"):
            pacbayes.certify(model(array), X, Y, key=KEY)
    for array in (np.arange(5), np.tri(4, dtype=bool), np.ones(3, np.float32)):
        assert read_start(model(array), None, KEY).weights is None
    for fixed in ("held", ["held"], lambda path: path == "held"):
        centre = read_start(model(np.float16([3, 1]), fixed=fixed), None, KEY).centre
        assert [x.shape for x in centre.means + centre.fixed] == [(3,), (2,)]
    with pytest.raises(ValueError, match=r"'hel', which is in none of the paths \['b', 'held'"):
        pacbayes.certify(model(np.int8([90, -90]), fixed="hel"), X, Y, key=KEY)


class Linen(flax.linen.Module):
    @flax.linen.compact
    def __call__(self, x):
        x = flax.linen.BatchNorm(use_running_average=True)(flax.linen.Dense(2)(x))
        return flax.linen.Dropout(0.5, deterministic=True)(x)


class Nnx(nnx.Module):
    def __init__(self, key, training=False):
        rngs = nnx.Rngs(key)
        self.dense, self.dropout = nnx.Linear(3, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)
        self.norm = nnx.BatchNorm(2, rngs=rngs)
        self.train() if training else self.eval()

    def __call__(self, x):
        return self.dropout(self.norm(self.dense(x)))


def equinox_init(key):
    norm = eqx.nn.BatchNorm(2, "rows", mode="batch")
    layers = eqx.nn.Sequential([eqx.nn.Linear(3, 2, key=key), norm, eqx.nn.Dropout()])
    module, state = eqx.nn.make_with_state(lambda: layers)()
    return eqx.nn.inference_mode(module), state


NORMALIZED = {
    "linen": pacbayes.Model(
        jax.jit(lambda key: Linen().init(key, jnp.zeros(3))), jax.jit(Linen().apply)
    ),
    "nnx": pacbayes.Model(Nnx, lambda module, x: module(x)),
    "equinox": pacbayes.Model(equinox_init, lambda pair, x: pair[0](x, pair[1])[0]),
}


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("name", NORMALIZED)
def test_normalization_and_dropout(name, tmp_path):
    model, options = NORMALIZED[name], {"steps": 200, "draws": 8, "correlated": name == "linen"}
    cert = pacbayes.certify(model, X, Y, key=KEY, **options)
    assert cert.value < 0.25 and any("fixed arrays" in line for line in cert.assumptions)
    assert sum(x.size for x in coordinates_of(cert.posterior).means) == 12
    cert.save(tmp_path / "cert.npz")
    assert jb.load(tmp_path / "cert.npz", like=model).verify() == cert.value


class Training(flax.linen.Module):
    dropout: bool

    @flax.linen.compact
    def __call__(self, x):
        x = flax.linen.Dense(2)(x)
        if self.dropout:
            return flax.linen.Dropout(0.5, deterministic=False)(x)
        return flax.linen.BatchNorm(use_running_average=False)(x)


def linen_in_training(dropout):
    module = Training(dropout)
    return pacbayes.Model(lambda key: module.init(key, jnp.zeros(3)), module.apply)


@pytest.mark.parametrize(
    "model",
    [
        pacbayes.Model(lambda key: Nnx(key, training=True), lambda module, x: module(x)),
        linen_in_training(True),
        linen_in_training(False),
        pacbayes.Model(
            lambda key: eqx.nn.inference_mode(equinox_init(key), False),
            NORMALIZED["equinox"].apply,
        ),
    ],
)
def test_a_model_in_training_mode_is_refused(model):
    law = pacbayes.Gaussian(model.init(KEY), std=1.0)
    with pytest.raises(ValueError, match="in training mode"):
        pacbayes.certify(model, X, Y, key=KEY)
    with pytest.raises(ValueError, match="in training mode"):
        pacbayes.certify_posterior(model, law, X, Y, prior=law, key=KEY)
