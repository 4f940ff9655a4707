"""Labels, offsets, edited code, optimizers and warnings."""

import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import jaxbounds as jb
from jaxbounds import pacbayes

X = np.random.default_rng(0).normal(size=(63, 8))
Y = X[:, 0] > 0
QUICK = {"key": 0, "steps": 30, "draws": 32}
LAW = pacbayes.Gaussian(np.eye(8)[0], std=1e-5)


def evaluated(model, x=X, y=Y, **options):
    return pacbayes.certify_posterior(model, LAW, x, y, prior=LAW, key=0, draws=32, **options)


def test_an_edited_model_or_loss_is_traced_again():
    edited = types.SimpleNamespace(sign=1.0, level=0.25)
    model = pacbayes.Model(print, lambda w, x: edited.sign * (x @ w))
    loss = pacbayes.BoundedLoss(lambda out, y: edited.level + 0 * out, high=1)
    before = evaluated(model)
    assert before.empirical_risk == 0 and evaluated(model, loss=loss).empirical_risk == 0.25
    edited.sign, edited.level = -1.0, 0.75
    assert evaluated(model).empirical_risk == 1
    assert evaluated(model, loss=loss).empirical_risk == 0.75
    with pytest.raises(ValueError, match="empirical_risk"):
        before.verify(X, Y)


def test_a_call_traces_the_model_once_and_once_more_for_its_search(linear):
    traces = []
    model = pacbayes.Model(linear.init, lambda w, x: traces.append(x) or x @ w)
    cert = pacbayes.certify(model, X, Y, **QUICK)
    assert len(traces) == 2
    cert.verify(X, Y)
    assert len(traces) == 3


def test_labels_and_columns_are_read_by_name_and_given_back(linear, tmp_path):
    x, y = pd.DataFrame(X, columns=list("abcdefgh")), pd.Series(np.where(Y, "yes", "no"))
    evaluated(linear, x, y.sample(frac=1, random_state=0)).save(tmp_path / "cert.npz")
    cert, reordered = jb.load(tmp_path / "cert.npz", like=linear), x.iloc[:, ::-1]
    assert cert.empirical_risk == 0 and cert.verify(reordered, y) == cert.value
    assert cert.predict(reordered, 0).tolist() == cert.predict(X, 0).tolist() == y.tolist()
    assert "('no', 'yes')" in cert.assumptions[-1]
    with pytest.raises(ValueError, match="columns of x"):
        cert.predict(x.rename(columns={"a": "z"}), 0)
    numbered = pd.Categorical(np.where(Y, 10, 20), categories=[20, 10])
    np.testing.assert_array_equal(evaluated(linear, X, numbered).predict(X, 0), numbered)


@pytest.mark.parametrize("pair", [(1, 2), (-1, 1), (2**60, 2**60 + 1), ("02139", "2139")])
def test_any_two_labels_are_given_back(linear, pair, tmp_path):
    y = pd.Series(np.array(pair)[Y.astype(int)])
    evaluated(linear, y=y).save(tmp_path / "cert.npz")
    cert = jb.load(tmp_path / "cert.npz", like=linear)
    assert cert.predict(X, 0).tolist() == y.tolist() and cert.verify(X, y) == cert.value


def test_labels_from_zero_keep_their_meaning_when_a_class_is_missing():
    model = pacbayes.Model(print, lambda w, x: jnp.array([0, -9, 1]) * (x @ w) - jnp.eye(3)[1] * 99)
    cert = evaluated(model, y=2 * Y)
    assert cert.empirical_risk == 0 and cert.predict(X, 0).tolist() == (2 * Y).tolist()


def test_offsets_of_the_loss_and_the_targets_are_kept(linear):
    def value(offset, y_offset):
        def function(out, y):
            return offset + 0.03 * (y - y_offset)

        loss = pacbayes.BoundedLoss(function, low=offset, high=offset + 0.03)
        return evaluated(linear, y=y_offset + Y * 0.5, loss=loss).value - offset

    assert (value(1e6, 0), value(0, 1.7e9)) == pytest.approx((value(0, 0),) * 2, abs=1e-8)
    outside = pacbayes.BoundedLoss(lambda out, y: 1e7 + 4 + 0 * out, low=1e7, high=1e7 + 1)
    with pytest.raises(ValueError, match="outside its stated range"):
        evaluated(linear, loss=outside)


def test_bfloat16_parameters_are_certified_and_saved(tmp_path):
    def init(key):
        return {"w": jnp.zeros(8, jnp.bfloat16), "running_var": jnp.ones((), jnp.bfloat16)}

    model = pacbayes.Model(init, lambda p, x: x @ p["w"] / p["running_var"])
    law = pacbayes.Gaussian(init(0), std=1.0)
    cert = pacbayes.certify_posterior(model, law, X, Y, prior=law, key=0, draws=1)
    cert.save(tmp_path / "cert.npz")
    loaded = jb.load(tmp_path / "cert.npz", like=model)
    assert loaded.verify() == cert.value
    assert loaded.posterior.mean["running_var"].dtype == jnp.bfloat16


def test_optimizers_that_wrap_others_are_taken(linear):
    fast = optax.lookahead(optax.sgd(2.0), 3, 0.5)
    for optimizer in (optax.MultiSteps(optax.sgd(2.0), 2), fast):
        assert pacbayes.certify(linear, X, Y, optimizer=optimizer, **QUICK).empirical_risk < 0.3


def test_dropped_steps_are_reported():
    model = pacbayes.Model(lambda key: jnp.zeros(8), lambda w, x: x @ jnp.sqrt(w))
    with pytest.warns(UserWarning, match="30 of 30 steps were dropped") as caught:
        pacbayes.certify(model, X, Y, **QUICK)
    assert caught[0].filename == __file__


def test_copies_of_rows_are_refused_merged_or_vouched_for(linear, tmp_path):
    rows = np.arange(126) % 63
    for x in (X, X > 0):
        with pytest.raises(ValueError, match=r"of the 126 rows are exact copies.*copies="):
            pacbayes.certify(linear, x[rows], Y[rows], key=0)
    with pytest.raises(ValueError, match="copies must be"):
        evaluated(linear, copies=True)
    merged = pacbayes.certify(linear, X[rows], Y[rows], copies="merge", **QUICK)
    assert merged.value == pacbayes.certify(linear, X, Y, **QUICK).value and merged.n == 63
    merged.save(tmp_path / "cert.npz")
    loaded = jb.load(tmp_path / "cert.npz", like=linear)
    assert loaded.verify(X[rows], Y[rows]) == merged.value and "only the first" in str(loaded)
    assert pacbayes.certify(linear, X[rows], Y[rows], start=loaded, **QUICK).n == 63
    vouched = evaluated(linear, X[rows % 9][:63], Y[rows % 9][:63], copies="independent")
    assert vouched.n == 63 and "rows that are equal are independent" in str(vouched)


@pytest.mark.parametrize("last", [jax.nn.sigmoid, jax.nn.log_sigmoid, lambda z: jnp.clip(z, 0, 1)])
def test_a_model_that_ends_in_a_probability_is_refused(linear, last):
    model = pacbayes.Model(linear.init, lambda w, x: last(x @ w))
    with pytest.raises(ValueError, match="sigmoid"):
        pacbayes.certify(model, X, Y, key=0)


def test_a_logit_that_starts_with_one_sign_is_taken():
    assert evaluated(pacbayes.Model(print, lambda w, x: x @ w + 50)).empirical_risk == 1 - Y.mean()


def test_a_real_valued_loss_needs_its_range(linear):
    log_loss = pacbayes.BoundedLoss(lambda out, y: jax.nn.softplus((1 - 2.0 * y) * out) / 100)
    with pytest.raises(ValueError, match="range must be stated"):
        evaluated(linear, loss=log_loss)


def test_labels_outside_a_loss_of_your_own_are_refused():
    def wrong(out, y):
        return out.argmax() != y

    model, labels = pacbayes.MLP((8, 3)), 1 + np.arange(63) % 3
    clamped = pacbayes.BoundedLoss(lambda out, y: 1 - jax.nn.softmax(out)[y])
    with pytest.raises(ValueError, match="outside an array for the label 3"):
        pacbayes.certify(model, X, labels, loss=clamped, **QUICK)
    entropy = optax.softmax_cross_entropy_with_integer_labels
    with pytest.raises(ValueError, match="surrogate is NaN"):
        pacbayes.certify(
            model, X, labels, loss=pacbayes.BoundedLoss(wrong, surrogate=entropy), **QUICK
        )


def test_features_of_unlike_size_are_reported_when_nothing_is_learnt(linear):
    with pytest.warns(UserWarning, match="very unlike size"):
        pacbayes.certify(linear, X * [1, 1e6, 1, 1, 1, 1, 1, 1], Y, **QUICK)
