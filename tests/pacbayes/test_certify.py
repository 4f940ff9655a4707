import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse
import scipy.stats

from jaxbounds import pacbayes
from jaxbounds.pacbayes import _examples, _search

KEY = jax.random.key(0)
CLIPPED = pacbayes.BoundedLoss(lambda out, y: jnp.minimum((out - y) ** 2, 4) - 1, low=-1, high=3)


def flat(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)]).astype(float)


def regression():
    x = np.random.default_rng(0).normal(size=(500, 8))
    return x, x[:, 0] - x[:, 1]


@pytest.mark.parametrize("name", ["data_free", "learnt"])
def test_the_record_adds_up(name, request, inverse, digits):
    cert = request.getfixturevalue(name)
    ratio = np.exp(flat(cert.posterior.log_std) - flat(cert.prior.log_std))
    shift = (flat(cert.posterior.mean) - flat(cert.prior.mean)) / np.exp(flat(cert.prior.log_std))
    assert cert.kl == pytest.approx(np.sum(ratio**2 + shift**2 - 1 - 2 * np.log(ratio)) / 2, 1e-9)
    assert cert.deltas == pytest.approx({"sample": 0.045, "Monte Carlo": 0.005})
    risk = inverse(cert.empirical_risk, np.log(1 / 0.005) / (4 * cert.n))
    nats = cert.kl + np.log(2 * np.sqrt(cert.n) * cert.prior_candidates / 0.045)
    assert 0 <= cert.value - inverse(risk, nats / cert.n) < 1e-11
    assert cert.empirical_risk + sum(cert.slack.values()) == pytest.approx(cert.value)
    assert cert.verify() == cert.verify(*digits) == cert.value
    assert type(cert.value) is float and cert.kind == "confidence bound" and not cert.interrupted


def test_the_certificate_is_informative_and_above_the_test_error(data_free, learnt, all_digits):
    x, y = (array[1200:] for array in all_digits)
    for cert, ceiling in ((data_free, 0.7), (learnt, 0.25)):
        error = np.mean(cert.predict(x, KEY) != y)
        assert error == pytest.approx(cert.empirical_risk, abs=0.06)
        assert error < cert.value < ceiling


def test_a_learnt_prior_takes_pixels_in_any_unit(certify, digits):
    x, y = digits
    assert certify((15 * x).astype(np.uint8), y, prior_fraction=0.5, steps=200).value < 0.25


def test_the_hold_out_bound_is_a_separate_binomial_tail(learnt, data_free, digits):
    x, y = (array[learnt._evaluation.certified_rows] for array in digits)
    first, second = learnt.prior.mean
    hidden = np.maximum(x @ first["weight"] + first["bias"], 0)
    errors = np.sum(np.argmax(hidden @ second["weight"] + second["bias"], 1) != y)
    holdout = learnt.holdout
    assert (holdout.n, holdout.delta, holdout.empirical_risk) == (600, 0.05, errors / 600)
    assert 0.05 - 1e-7 < scipy.stats.binom.cdf(errors, 600, holdout.value) <= 0.05
    assert data_free.holdout is None
    for value, better in ((1.0, True), (0.0, False)):
        cert = dataclasses.replace(learnt, value=value)
        for text in (" ".join(str(cert).split()), cert._repr_html_()):
            assert "separate guarantee with its own delta" in text
            assert ("better than this certificate" in text) == better


def test_the_printed_value_is_rounded_up(data_free):
    assert "risk <= 0.1235 " in str(dataclasses.replace(data_free, value=0.123401))


@pytest.mark.parametrize("fraction", [0.0, 0.5])
def test_random_labels_get_nothing_better_than_chance(certify, digits, fraction):
    labels = np.random.default_rng(0).integers(10, size=1200)
    assert certify(digits[0], labels, prior_fraction=fraction).value >= 0.9


def test_random_labels_stay_at_chance_with_more_features_than_rows():
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(60, 144)), rng.integers(2, size=60)
    options = {"key": 0, "steps": 200, "draws": 4}
    assert pacbayes.certify(pacbayes.MLP((144, 1)), x, y, **options).value >= 0.5


def test_a_loss_of_your_own_is_certified_in_its_units(linear, inverse):
    x, y = regression()
    cert = pacbayes.certify(
        linear, x, y, key=KEY, loss=CLIPPED, steps=300, draws=4, correlated=False
    )
    variance = np.sum((cert.posterior.mean - [1, -1, 0, 0, 0, 0, 0, 0]) ** 2)
    unclipped_risk = variance + np.exp(2 * cert.posterior.log_std).sum() - 1
    assert cert.empirical_risk == pytest.approx(unclipped_risk, abs=0.02)
    assert unclipped_risk < cert.value < 0
    risk = inverse((cert.empirical_risk + 1) / 4, np.log(200) / 2000)
    nats = cert.kl + np.log(2 * np.sqrt(500) * 32 * 5 / 0.045)
    assert cert.value < 4 * inverse(risk, nats / 500) - 1
    assert np.corrcoef(cert.predict(x, KEY), y)[0, 1] > 0.95


def test_a_loss_outside_its_range_raises_at_once(linear):
    x, y = regression()
    loss = pacbayes.BoundedLoss(lambda out, y: jnp.log(y), high=1)
    law = pacbayes.Gaussian(np.zeros(8), std=1.0)
    with pytest.raises(ValueError, match="outside its stated range"):
        pacbayes.certify(linear, x, y, key=KEY, loss=loss, steps=10**9)
    for last in (3.0, 0.5, -1.0):
        y = np.append(np.full(499, 2.0), last)
        with pytest.raises(ValueError, match="outside its stated range"):
            pacbayes.certify_posterior(linear, law, x, y, prior=law, key=KEY, loss=loss, draws=1)


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda x, y: {"y": y % 9 + 2}, "9 values with 10 among"),
        (lambda x, y: {"y": y - np.arange(1200) % 2}, "11 values with -1 among"),
        (lambda x, y: {"y": y / 2}, "labels from 0 to 9"),
        (lambda x, y: {"y": np.where(y == 3, np.nan, y)}, "finite|missing"),
        (lambda x, y: {"y": pd.Series(y, dtype="Int64").mask(y == 3)}, "missing"),
        (lambda x, y: {"x": pd.DataFrame(x).astype("Int64").mask(x == 16)}, "missing"),
        (lambda x, y: {"x": pd.DataFrame(x).assign(zip="02139").iloc[:, 1:]}, "text"),
        (lambda x, y: {"x": scipy.sparse.csr_matrix(x)}, "toarray"),
        (lambda x, y: {"x": scipy.sparse.coo_array(x), "y": pd.Series(y)}, "toarray"),
        (lambda x, y: {"y": np.eye(10)[y]}, "one-hot"),
        (lambda x, y: {"y": (y % 3).astype(str)}, "model's 10 classes"),
        (lambda x, y: {"y": y[1:]}, "same length"),
        (lambda x, y: {"x": np.where(x == 16, np.nan, x)}, "x must be finite"),
        (lambda x, y: {"x": x * 1e40}, "x must be finite"),
        (lambda x, y: {"x": x[:, 1:]}, "64 features"),
        (lambda x, y: {"x": x[:0], "y": y[:0]}, "empty"),
        (lambda x, y: {"delta": 0}, "delta"),
        (lambda x, y: {"prior_fraction": 1}, "prior_fraction"),
        (lambda x, y: {"prior_fraction": 1e-6}, "prior_fraction"),
        (lambda x, y: {"draws": 0}, "draws"),
        (lambda x, y: {"key": 0.5}, "key"),
        (lambda x, y: {"correlated": "yes"}, "correlated"),
        (lambda x, y: {"x": np.ma.masked_equal(x, 16)}, "masked"),
        (lambda x, y: {"y": np.ma.masked_equal(y, 3)}, "masked"),
        (lambda x, y: {"x": np.where(x == 16, None, x.astype(int)).astype("M8[s]")}, "NaT"),
        (lambda x, y: {"y": np.where(y == 3, None, y.astype(str))}, "missing"),
        (lambda x, y: {"y": pd.Categorical(np.where(y == 3, None, y.astype(str)))}, "missing"),
        (lambda x, y: {"x": pd.DataFrame(x), "y": pd.Series(y, np.arange(1, 1201))}, "labels of y"),
        (lambda x, y: {"prior": pacbayes.SmoothPrior((7, 7))}, r"49 inputs.*\[64, 16\]"),
        (lambda x, y: {"prior": pacbayes.SmoothPrior((8, 8), layer=1)}, "dense layer 1"),
        (lambda x, y: {"loss": abs}, "range"),
        (lambda x, y: {"optimizer": optax.adam}, "optimizer"),
        (lambda x, y: {"prior": 1.0}, "prior must be"),
        (lambda x, y: {"start": 1.0}, "start"),
        (lambda x, y: {"mesh": jax.devices()}, "mesh"),
    ],
)
def test_bad_input_raises_before_training(certify, digits, change, message):
    x, y = digits
    with pytest.raises(ValueError, match=message):
        certify(**{"x": x, "y": y, "steps": 10**9} | change(x, y))


def test_every_spelling_of_the_data_gives_the_same_certificate(certify, digits):
    x, y = digits
    clean = certify(x, y, steps=10).value
    for pair in (
        (x.astype(np.uint8), y.astype(np.uint8)),
        (x.astype(np.float16), y.astype(np.uint64)[:, None]),
        (x.tolist(), y.astype(float)),
        (jnp.asarray(x), y.astype(np.int8)),
        (pd.DataFrame(x), pd.Series(y, dtype="category")[::-1]),
        (x, y.astype(str)),
        (x, y + 1),
        (x, 3.0 * y - 7),
        (x, y + 2**60),
        (x, pd.Categorical.from_codes(y, list("jihgfedcba"))),
        (pd.DataFrame(x).astype("Int64"), pd.Series(y, dtype="Int16")),
    ):
        assert certify(*pair, steps=10).value == clean
    assert certify(x, y, steps=10, key=0).value == clean
    images = x.astype(np.uint8).reshape(-1, 8, 8)
    assert certify(images, y, steps=0).value == certify(x, y, steps=0).value
    with jax.enable_x64(True):
        assert certify(x, y, steps=10).value == clean


@pytest.mark.parametrize("by", [None, np.arange(500) % 3])
def test_steps_in_one_call_are_those_of_a_call_each(by, monkeypatch):
    x, y = regression()

    def means():
        # The last call of each stretch is not full.
        cert = pacbayes.certify(pacbayes.MLP((8, 2)), x, y > 0, key=0, steps=75, draws=1, by=by)
        return flat(cert.posterior.mean)

    together = means()
    monkeypatch.setattr(_search, "_MOST_AT_ONCE", 1)
    np.testing.assert_allclose(together, means(), atol=1e-3)
    assert np.abs(together).max() > 0.1


def test_an_optimizer_may_change_the_dtype_of_its_state():
    x, y = regression()

    def value(dtype):
        def update(gradient, total, params=None):
            return optax.tree.scale(-0.5 / (1 + total), gradient), total + 0.5

        rule = optax.GradientTransformation(lambda params: jnp.zeros((), dtype), update)
        options = {"key": 0, "steps": 5, "draws": 1, "correlated": False, "optimizer": rule}
        return pacbayes.certify(pacbayes.MLP((8, 2)), x, y > 0, **options).value

    assert value(jnp.int32) == pytest.approx(value(jnp.float32))


@pytest.fixture
def interrupt(monkeypatch):
    """Presses Ctrl-C once, when the given number of batches has gone by."""

    def after(batches):
        original, count = _examples.Examples.batch, itertools.count()

        def batch(examples, rows, *shape, **options):
            # A search asks for several at once, [rows, steps], and fills up with its last one.
            steps = np.unique(rows.reshape(shape), axis=1).shape[1] if len(shape) == 2 else 1
            if batches in [next(count) for _ in range(steps)]:
                raise KeyboardInterrupt
            return original(examples, rows, *shape, **options)

        monkeypatch.setattr(_examples.Examples, "batch", batch)

    return after


@pytest.mark.parametrize(
    "fraction, batches, more", [(0.0, 150, 250), (0.0, 400, 10), (0.5, 20, 100), (0.5, 450, 10)]
)
def test_an_interrupted_run_is_certified_and_can_go_on(
    certify, digits, interrupt, fraction, batches, more
):
    interrupt(batches)
    cut = certify(*digits, prior_fraction=fraction)
    assert cut.interrupted and "interrupted" in str(cut)
    assert cut.verify(*digits) == cut.value < 1
    resumed = certify(*digits, start=cut, steps=more)
    assert not resumed.interrupted and resumed.n == cut.n
    assert resumed.value < min(cut.value + 0.01, 0.7)


def test_an_interrupted_run_keeps_its_best_posterior(
    certify, digits, data_free, interrupt, wild_optimizer
):
    interrupt(40)
    cert = certify(*digits, start=data_free, optimizer=wild_optimizer)
    assert cert.interrupted and cert.kl == data_free.kl
    # The draws are new, since the choice of the posterior may have seen the old ones.
    assert 0 < abs(cert.value - data_free.value) < 0.03


def test_a_model_too_large_for_memory_is_refused_with_its_size(digits):
    with pytest.raises(ValueError, match=r"MLP.* needs about 3.6e\+04 GB"):
        pacbayes.certify(pacbayes.MLP((64, 3 * 10**6, 3 * 10**6, 10)), *digits, key=0)


def test_going_on_needs_the_same_data(certify, digits, learnt):
    with pytest.raises(ValueError, match="data of this certificate"):
        certify(digits[0][::-1], digits[1][::-1], start=learnt)
    with pytest.raises(ValueError, match="start fixes the priors"):
        certify(*digits, start=learnt, prior_fraction=0.2)


@pytest.mark.parametrize("shared, terms", [(True, 50), (False, 50_000)])
def test_counts_from_another_framework(inverse, shared, terms):
    options = {"n": 1000, "draws": 50, "kl": 30.0, "shared_draws": shared, "prior_candidates": 7}
    cert = pacbayes.certify_counts(5000, **options)
    exact = inverse(inverse(0.1, np.log(200) / terms), (30 + np.log(14 * 1000**0.5 / 0.045)) / 1000)
    assert 0 <= cert.value - exact < 1e-11 and cert.independent_draws == terms
    assert any("one of 7" in line for line in cert.assumptions)
    assert pacbayes.certify_counts(50_000, **options).value == 1
    assert pacbayes.certify_counts(0, **options | {"kl": np.inf}).value == 1
    for errors, kl in ((50_001, 1.0), (-1, 1.0), (np.nan, 1.0), (5, np.nan), (5, -1.0)):
        with pytest.raises(ValueError, match="must"):
            pacbayes.certify_counts(errors, **options | {"kl": kl})
    with pytest.raises(ValueError, match="no model"):
        cert.predict([[0.0]], KEY)


def test_a_rate_is_not_taken_for_a_count():
    options = {"n": 10_000, "draws": 1000, "kl": 10}
    for errors, more in ((0.3, {}), (0.3, {"high": 1}), (2.5, {"low": -1, "high": 4})):
        with pytest.raises(ValueError, match="looks like a rate"):
            pacbayes.certify_counts(errors, **options, **more)
    with pytest.raises(ValueError, match="state the range"):
        pacbayes.certify_counts(30.5, **options)
    assert pacbayes.certify_counts(3e6 + 0.5, high=1, **options).value > 0.3
