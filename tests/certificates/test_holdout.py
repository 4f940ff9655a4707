import bisect
import dataclasses

import mpmath
import numpy as np
import pandas as pd
import pytest
import scipy.stats

import jaxbounds as jb
from jaxbounds.pacbayes import holdout

RNG = np.random.default_rng(0)
ERRORS = np.arange(1000) < 50


class Tensor:
    """The part of a PyTorch tensor with a gradient that is used."""

    def detach(self):
        return self

    def cpu(self):
        return ERRORS.astype(np.float32)


class HalfTensor(Tensor):
    """NumPy cannot read it as it is."""

    dtype = "torch.bfloat16"

    def cpu(self):
        return self

    def float(self):
        return super().cpu()


def test_a_zero_one_loss_gets_the_binomial_tail():
    bound = holdout(ERRORS)
    assert 0.05 - 1e-7 < scipy.stats.binom.cdf(50, 1000, bound.value) <= 0.05
    assert "risk <= 0.06287 with probability 1 - 0.05" in str(bound)
    for losses in (
        ERRORS.tolist(),
        HalfTensor(),
        1.0 * ERRORS[:, None],
        pd.Series(ERRORS, dtype="boolean"),
        Tensor(),
    ):
        assert holdout(losses) == bound
    shifted = holdout(1e9 + 3 * ERRORS, low=1e9, high=1e9 + 3)
    assert 0 <= shifted.value - (1e9 + 3 * bound.value) < 1e-5
    assert holdout([False] * 20).value == pytest.approx(1 - 0.05 ** (1 / 20))
    assert holdout([True] * 2).value == holdout([1, 1], high=1, anytime=True).value == 1
    assert holdout(ERRORS, zero_one=False).value == bound.value


@pytest.mark.parametrize(
    "errors, n, delta",
    [(999, 70081, 0.05), (999, 250_000, 0.01), (3, 10**6, 0.5), (40, 300, 1e-200), (9, 10, 0.99)],
)
def test_the_binomial_tail_is_delta_at_the_bound(errors, n, delta):
    bound = holdout(np.arange(n) < errors, delta=delta)
    with mpmath.workdps(40):
        p = mpmath.mpf(bound.value)
        tail = sum(mpmath.binomial(n, k) * p**k * (1 - p) ** (n - k) for k in range(errors + 1))
    assert (1 - 1e-7) * delta < tail <= delta
    with pytest.raises(ValueError, match="witness"):
        dataclasses.replace(bound, value=0.99 * bound.value).verify()


@pytest.mark.parametrize("n", [300, 3000])
def test_other_losses_gain_from_a_small_variance_in_any_order(n, inverse):
    losses = RNG.beta(6, 24, n)
    bound, nats = holdout(losses, high=1), np.log(2 / 0.05)
    bernstein = np.sqrt(2 * losses.var(ddof=1) * nats / n) + 7 * nats / (3 * (n - 1))
    assert losses.mean() < bound.value < losses.mean() + bernstein
    normal = 1.645 * losses.std() / np.sqrt(n)
    assert normal < bound.value - losses.mean() < normal + 3 / n
    assert bound.value < inverse(losses.mean(), np.log(20) / n)
    assert holdout(np.sort(losses), high=1).value == bound.value
    assert holdout(5 * losses - 2, low=-2, high=3).value == pytest.approx(5 * bound.value - 2)


def test_the_anytime_bound_may_be_watched():
    sizes, chance, delta = np.unique(np.geomspace(1, 3000, 30).astype(int)), 0.3, 0.2

    def ever_missed(anytime):
        """The exact chance that the bound is under the risk at one of the sizes."""
        alive, before = np.ones(1), 0
        for n in sizes:
            alive = np.convolve(
                alive, scipy.stats.binom.pmf(np.arange(n - before + 1), n - before, chance)
            )

            def holds(k, n=n):
                return holdout(np.arange(n) < k, delta=delta, anytime=anytime).value >= chance

            alive[: bisect.bisect(range(n), False, key=holds)], before = 0, n
        return 1 - alive.sum()

    assert 0.02 < ever_missed(True) <= delta < ever_missed(False)


def test_a_hold_out_bound_is_saved_and_verified(tmp_path):
    bound = holdout(RNG.random(50), high=1, anytime=True)
    bound.save(tmp_path / "bound.npz")
    loaded = jb.load(tmp_path / "bound.npz")
    assert loaded == bound and loaded.verify() == bound.value
    edits = {"value": 0.5, "delta": 0.001, "n": 500, "empirical_risk": 0.1}
    for name, value in (edits | {"method": "binomial tail"}).items():
        with pytest.raises(ValueError, match="witness"):
            dataclasses.replace(bound, **{name: value}).verify()


@pytest.mark.parametrize(
    "losses, options, message",
    [
        ([], {}, "empty"),
        (0.5, {}, "a single value"),
        (np.zeros((4, 4)), {}, "one number for each row"),
        (pd.Series([True, pd.NA], dtype="boolean"), {}, "missing"),
        (pd.Series(["0", "1"]), {}, "text"),
        ([0, np.nan], {}, "finite"),
        (np.ma.masked_equal([0, 1], 1), {}, "masked"),
        ([0, 1.5], {"high": 1}, "outside its stated range"),
        ([0, 0.01], {}, "need a stated range"),
        ([0, 0.01], {"low": 0, "anytime": True}, "need a stated range"),
        ([1e7 + 4], {"low": 1e7, "high": 1e7 + 1}, "outside its stated range"),
        ([0, 0.5], {"zero_one": True, "high": 1}, "lie between"),
        ([0, 1], {"delta": 1}, "delta"),
    ],
)
def test_bad_losses_raise(losses, options, message):
    with pytest.raises(ValueError, match=message):
        holdout(losses, **options)


@pytest.mark.parametrize("losses", [np.zeros(100), [0] * 100, np.ones(100, np.float16)])
def test_equal_losses_do_not_show_their_range(losses):
    # A loss that is 10 with a chance of 0.01 gives only zeros in a third of such samples.
    with pytest.raises(ValueError, match="pass high="):
        jb.pacbayes.holdout(losses)
    with pytest.raises(ValueError, match="pass high="):
        jb.pacbayes.LossTable(np.reshape(losses, (2, 25, 2)), np.zeros((2, 25)))
    assert jb.pacbayes.holdout(losses, high=10).value > 0.1
    errors = np.asarray(losses, bool)
    values = [jb.pacbayes.holdout(x).value for x in (errors, errors.astype(object))]
    assert values == [jb.pacbayes.holdout(losses, zero_one=True).value] * 2


def test_it_verifies_against_its_losses():
    losses = np.linspace(1, 2, 50)
    bound = holdout(losses, low=1, high=3)
    assert bound.verify(losses[::-1].tolist()) == bound.value
    assert bound.to_pandas().loc[0, ["value", "n"]].tolist() == [bound.value, 50]
    # The last has the same mean, and more variance.
    for other in (losses[1:], losses + 0.01, 1.0 + (np.arange(50) < 25)):
        with pytest.raises(ValueError, match="witness"):
            bound.verify(other)
