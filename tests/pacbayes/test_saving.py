import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxbounds as jb
from jaxbounds import pacbayes

KEY = jax.random.key(0)


def test_a_certificate_keeps_its_record_and_its_posterior(learnt, certify, digits, tmp_path):
    learnt.save(tmp_path / "cert.npz")
    loaded = jb.load(tmp_path / "cert.npz")
    assert str(loaded) == str(learnt) and loaded.holdout == learnt.holdout
    jax.tree.map(np.testing.assert_array_equal, loaded.posterior, learnt.posterior)
    assert loaded.verify() == loaded.verify(*digits) == loaded.value == learnt.value
    x = digits[0][:597]
    np.testing.assert_array_equal(loaded.predict(x, KEY), learnt.predict(x, KEY))
    ours, theirs = (certify(*digits, start=cert, steps=5) for cert in (loaded, learnt))
    assert ours.value == theirs.value


def test_like_supplies_your_model_and_your_loss(linear, tmp_path):
    loss = pacbayes.BoundedLoss(lambda out, y: jnp.tanh(out * y), low=-1, high=1)
    law, x, y = pacbayes.Gaussian(np.arange(8.0), std=1.0), np.eye(8), np.ones(8)
    cert = pacbayes.certify_posterior(linear, law, x, y, prior=law, key=KEY, loss=loss, draws=1)
    cert.save(tmp_path / "cert.npz")
    bare = jb.load(tmp_path / "cert.npz")
    assert bare.verify() == cert.value and str(bare) == str(cert)
    for use in (lambda: bare.predict(x, KEY), lambda: bare.posterior.mean):
        with pytest.raises(ValueError, match="like=model"):
            use()
    bare.save(tmp_path / "again.npz")
    with_model = jb.load(tmp_path / "again.npz", like=linear)
    np.testing.assert_array_equal(with_model.posterior.mean, np.arange(8))
    with pytest.raises(ValueError, match=r"like=\(model, loss\)"):
        with_model.verify(x, y)
    assert jb.load(tmp_path / "again.npz", like=(linear, loss)).verify(x, y) == cert.value
    for like in (pacbayes.MLP((64, 16, 10)), (linear, pacbayes.BoundedLoss(loss.function))):
        with pytest.raises(ValueError, match="like"):
            jb.load(tmp_path / "cert.npz", like=like)


def test_counts_are_saved(tmp_path):
    cert = pacbayes.certify_counts(3, n=100, draws=10, kl=np.inf, prior_candidates=160**161)
    cert.save(tmp_path / "cert.npz")
    assert vars(jb.load(tmp_path / "cert.npz")) == vars(cert) and cert.verify() == 1


def test_a_file_of_format_1_still_loads():
    # Saved from certify(MLP((2, 2)), x, y, key=key(0), prior_fraction=0.01, steps=300, draws=4).
    x = np.stack(np.divmod(np.arange(400), 20), axis=1) - 9.5
    cert = jb.load(Path(__file__).with_name("certificate_format_1.npz"))
    assert (cert.n, cert.draws, cert.holdout.n) == (396, 4, 396)
    assert cert.value == pytest.approx(0.081501, abs=1e-6)
    assert cert.verify() == pytest.approx(cert.value, rel=1e-12)
    assert cert.verify(x, x[:, 0] > 0) == pytest.approx(cert.value, abs=0.005)
    assert cert.posterior.mean[0]["weight"].shape == (2, 2)


def test_a_file_keeps_the_split_that_it_was_saved_with():
    # Saved by version 0.1.0, which drew batch statistics as weights.
    def init(key):
        return {"batch_stats": jnp.zeros(()), "w": jax.random.normal(key, (2,))}

    model = pacbayes.Model(init, lambda p, x: x @ p["w"] - p["batch_stats"])
    x = np.stack(np.divmod(np.arange(400), 20), axis=1) - 9.5
    cert = jb.load(Path(__file__).with_name("statistics_format_1.npz"), like=model)
    assert cert.posterior.log_std["batch_stats"] < 0 and cert.prior_candidates == 32**2
    assert cert.verify(x, x[:, 0] > 0) == pytest.approx(cert.value, abs=0.002)


@pytest.mark.parametrize(
    "name, change",
    [
        ("value", lambda cert: cert.value - 1e-4),
        ("value", lambda cert: np.nan),
        ("delta", lambda cert: 0.001),
        ("delta", lambda cert: 1.5),
        ("delta", lambda cert: 0.5),
        ("draws", lambda cert: 1000),
        ("empirical_risk", lambda cert: 0.01),
        ("slack", lambda cert: cert.slack | {"KL": 0.0}),
        ("assumptions", lambda cert: ()),
        ("kl", lambda cert: 1.0),
        ("n", lambda cert: 10**6),
        ("independent_draws", lambda cert: 10**9),
        ("prior_candidates", lambda cert: 1),
        ("loss_range", lambda cert: (0.0, 0.9)),
        ("predictor", lambda cert: "the mean network"),
        ("prior", lambda cert: cert.posterior),
    ],
)
def test_verify_raises_on_an_edited_record(data_free, name, change):
    with pytest.raises(ValueError, match=r"witness|delta|union bound"):
        dataclasses.replace(data_free, **{name: change(data_free)}).verify()


def test_verify_checks_the_hold_out_bound_and_the_draws(learnt, digits):
    holdout = dataclasses.replace(learnt.holdout, value=0.01)
    with pytest.raises(ValueError, match="witness"):
        dataclasses.replace(learnt, holdout=holdout).verify()
    with pytest.raises(ValueError, match="empirical_risk"):
        dataclasses.replace(learnt, empirical_risk=learnt.empirical_risk - 0.002).verify(*digits)
