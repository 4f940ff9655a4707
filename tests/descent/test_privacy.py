"""What DP-SGD's figures rest on: the clip, the neighbour, the schedules and a secret key."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from dp_accounting.pld import privacy_loss_distribution
from scipy import stats
from tqdm import tqdm

import jaxbounds as jb
from jaxbounds._core import one_trace, read_key
from jaxbounds.certificates._accountant import account
from jaxbounds.descent import WithoutRows, _driver, _steps, seeds_of
from jaxbounds.pacbayes import certify_run
from tests.training.cases import descent

RNG = np.random.default_rng(0)


def with_rule(rule):
    """The identity, with this function of its cotangent as its backward pass."""
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, cotangent: (rule(cotangent),))
    return identity


def hidden(rule):
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(lambda x, tangent: jax.jvp(with_rule(rule), x, tangent))
    return identity


def summed(objective, rows, dtype=jnp.float32, **options):
    """The sum of the rows' gradients at 0, as the optimizer is given it."""
    first = jnp.zeros(rows.shape[1], dtype)
    options = {"optimizer": optax.sgd(1.0), "steps": 1, "noise": 0, "clip": 1.0} | options
    learner = descent(objective, init=lambda key: first, **options)
    return -len(rows) * np.asarray(learner.train(rows), np.float64)


@pytest.mark.parametrize("wrap", [with_rule, hidden])
def test_a_rule_that_clips_its_cotangent_does_not_undo_the_clip(wrap):
    identity = wrap(lambda g: jnp.clip(g, -10, 10))
    found = summed(lambda w, z: identity(w) @ z, np.array([[3000.0, 0], [0, 0.5]]))
    np.testing.assert_allclose(found, [1, 0.5], rtol=1e-6)


def test_half_precision_inside_the_objective_keeps_to_the_clip(monkeypatch):
    def objective(w, z):
        return (w.astype(jnp.float16) @ z.astype(jnp.float16)).astype(jnp.float32)

    # Three blocks, of which the last has padding. In float16 the factor of 4e-8 would be 6e-8.
    monkeypatch.setattr(_steps, "_GRADIENT_BYTES", 24)
    found = summed(objective, np.tile([[3e4, 4e4]], (7, 1)), clip=2e-3)
    np.testing.assert_allclose(found, 7 * 2e-3 * np.array([0.6, 0.8]), rtol=1e-6)


def test_terms_that_cancel_keep_to_the_clip():
    pairs = 1e5 + RNG.normal(size=(8192, 2)).astype(np.float32)
    found = summed(lambda w, z: w[0] * z[0] - w[0] * z[1], pairs)[0]
    assert found == pytest.approx(np.clip(pairs[:, 0] - pairs[:, 1], -1, 1).sum(), abs=1e-3)


def test_a_difference_under_the_weights_rounding_is_paid_for():
    # The row moves each weight by a fifth of a rounding, and the noise by ten.
    options = {"noise": 0, "clip": 1.0, "noise_multiplier": 0.5, "steps": 1}
    learner = descent(
        lambda w, z: -w.sum() * z,
        init=lambda key: jnp.full(10_000, 150.0),
        **{"optimizer": optax.sgd(1e-3), **options},
    )
    leak = jb.leakage(learner, [0.0, 0.0, 1.0], rows=[2], runs=400)
    assert leak.estimate[0] == pytest.approx(2 * stats.norm.cdf(1) - 1, abs=0.06)
    assert "the number of rows is taken to be public" in leak.neighbour


@one_trace()
def test_half_precision_weights_get_their_noise_before_any_rounding():
    # The sum is 4096 + 15.5 or 4096 + 16.5, which bfloat16 would round 32 apart.
    options = {"optimizer": optax.sgd(1.0), "steps": 1, "clip": 1.0, "noise_multiplier": 8.0}
    learner = descent(
        lambda w, z: w * z.astype(w.dtype), init=lambda key: jnp.bfloat16(0), noise=0, **options
    )
    rows = np.r_[np.ones(4111), 0.5, np.zeros(4080)]
    above = [
        np.mean([float(learner.train(np.r_[rows[:-1], z], key=i)) < -0.501 for i in range(60)])
        for z in (0, 1)
    ]
    assert 0.3 < above[0] <= above[1] < above[0] + 0.15


@pytest.mark.parametrize("options", [{}, {"clip": 5.0}, {"optimizer": optax.lbfgs()}])
@one_trace()
def test_a_rule_that_adds_to_its_cotangent_shows_the_twin_no_certified_row(options):
    adding = with_rule(lambda g: g + 1)
    learner = descent(lambda w, z: adding((w - z) ** 2), steps=3, batch_size=8, **options)
    given = {"loss": lambda w, z: w > z, "loss_range": (0, 1), "certified": 10}
    first = certify_run(learner, rows := np.linspace(0, 1, 20), **given)
    rows[first.certified_rows] += 3
    assert certify_run(learner, rows, **given).holdout_weights == first.holdout_weights


def test_the_noise_does_not_depend_on_the_size_of_the_last_batch():
    options = {"noise": 0, "clip": 1.0, "noise_multiplier": 2.0, "steps": 2, "batch_size": 8}
    learner = descent(lambda w, z: 0 * w.sum(), init=lambda key: jnp.zeros(4000), **options)
    weights = learner.train(np.arange(9), key=0)
    np.testing.assert_array_equal(weights, learner.train(np.arange(13), key=0))
    assert weights.std() == pytest.approx(0.3 * 2 / 8 * 2**0.5, rel=0.05)


def shuffled_runs(rows, size, steps, step, runs=100_000):
    """Shuffled epochs in NumPy, with a noise of 0.4 after each step."""
    weights, batches = np.zeros(runs), -(-len(rows) // size)
    order = np.tile(rows, (runs, 1))
    for t in range(steps):
        order = order if t % batches or batches == 1 else RNG.permuted(order, axis=1)
        weights = step(weights, order[:, t % batches * size :][:, :size])
        weights = weights + 0.4 * RNG.normal(size=runs)
    return weights


def own_step(w, batch):
    return (w + batch[..., 0] + batch.sum(-1)) / 2


NEIGHBOURS = {
    "an epoch loses a batch": (5, 2, "gradient"),
    "the last batch shrinks": (5, 3, "private"),
    "two batches become one": (5, 4, "gradient"),
    "a step of your own": (5, 3, "own"),
    "a step of your own on all the rows": (5, 5, "own"),
}


@pytest.mark.parametrize("case", NEIGHBOURS)
def test_the_twin_of_leakage_is_real_training_on_the_other_rows(case):
    n, size, kind = NEIGHBOURS[case]
    rows, options = np.float32([2, -1, 0.5, 0, 1]), {"steps": 4, "batch_size": size}
    learner, step = {
        "gradient": lambda: (
            descent(optimizer=optax.sgd(0.5), noise=0.4, **options),
            lambda w, batch: (w + batch.mean(1)) / 2,
        ),
        "private": lambda: (
            descent(optimizer=optax.sgd(0.5), noise=0, clip=24.0, noise_multiplier=0.1, **options),
            lambda w, batch: w - (w[:, None] - batch).sum(1) / 6,
        ),
        "own": lambda: (
            jb.learners.GradientDescent.from_step(lambda key: 0.0, own_step, noise=0.4, **options),
            own_step,
        ),
    }[kind]()

    # With gains of 0 the twins are not steered.
    given = seeds_of(0, runs=20_000), WithoutRows(np.array([0, n - 1])), np.zeros((1, 4))
    weights, twins, _ = _driver._Runner(learner, rows).one_block(*given, tqdm(disable=True))
    for found, kept in zip([weights, *twins.T], [rows, rows[1:], rows[:4]], strict=True):
        assert stats.ks_2samp(found, shuffled_runs(kept, size, 4, step)).statistic < 0.016


def test_a_short_last_batch_that_gives_a_row_away_is_counted():
    # No row's value matters. The second step is 1 with three rows, and 2 with only two.
    learner = jb.learners.GradientDescent.from_step(
        lambda key: 0.0, lambda w, batch: w + len(batch), steps=2, batch_size=2, noise=0.5
    )
    leak = jb.leakage(learner, np.zeros(3), rows=[0], runs=2000)
    assert leak.advantage[0] > 2 * stats.norm.cdf(1 / 0.5 / 2**0.5 / 2) - 1
    assert "public" not in repr(leak)


@one_trace()
def test_dp_sgd_without_a_key_has_secret_noise():
    private, rows = descent(noise=0, clip=1.0, noise_multiplier=1.0, steps=3), np.linspace(0, 1, 40)
    given = {"loss": lambda w, z: w > z, "loss_range": (0, 1), "comparisons": False}
    found = [private.train(rows), private.train(rows), private.train(rows, key=0)]
    found += [certify_run(private, rows, **given).weights for _ in range(2)]
    assert len(set(map(float, found))) == 5
    assert certify_run(private, rows, key=0, **given).weights == found[2]
    assert descent(steps=3).train(rows) == descent(steps=3).train(rows, key=0)


def test_a_seed_keeps_all_its_bits():
    def words(seed):
        return tuple(jax.random.key_data(read_key(seed)).tolist())

    seeds = [5, 2**32 + 5, np.int64(2**33 + 5), np.uint64(2**63 + 5), 2**64 + 5, 2**127 + 5]
    assert len({*map(words, [*seeds, 5 - 2**32, -(2**64) - 5])}) == 8
    for seed in (0, 5, -1, 2**32 - 1):
        assert read_key(seed) == jax.random.key(seed)
    with jax.enable_x64(True):
        wide = jax.random.key(2**40 + 5)
    assert read_key(2**40 + 5) == wide


def test_schedules_of_the_clip_and_the_multiplier_act_at_their_steps():
    options = {"noise": 0, "steps": 3, "optimizer": optax.sgd(1.0)}
    learner = descent(
        lambda w, z: -100 * w[0],
        init=lambda key: jnp.zeros(4000),
        **{"clip": lambda t: 2.0**t, "noise_multiplier": [3e-3, 2e-3, 1e-3], **options},
    )
    weights = learner.train([0.0], key=0)
    assert weights[0] == pytest.approx(7, abs=0.03)
    assert weights[1:].std() == pytest.approx(1e-3 * np.linalg.norm([3, 4, 4]), rel=0.05)
    with pytest.raises(ValueError, match="at every step, noise_multiplier must be positive"):
        descent(clip=1.0, noise_multiplier=[1, 0, 1], **options)


def poisson(multiplier, steps, batch_size):
    options = {"noise": 0, "clip": 1.0, "sampling": "poisson", "optimizer": optax.adam(0.1)}
    return descent(noise_multiplier=multiplier, steps=steps, batch_size=batch_size, **options)


def test_the_accountant_rounds_a_schedule_down():
    multipliers = np.linspace(20, 8, 200)
    exact = 2 * stats.norm.cdf(np.linalg.norm(1 / multipliers) / 2) - 1
    assert exact < account(poisson(multipliers, 200, 10), 10, 0.01).advantage < 1.03 * exact


def test_the_accountants_grid_has_a_cap(monkeypatch):
    build, sizes = privacy_loss_distribution.from_gaussian_mechanism, []

    def watched(*given, **options):
        sizes.append((losses := build(*given, **options))._pmf_remove.size)
        return losses

    monkeypatch.setattr(privacy_loss_distribution, "from_gaussian_mechanism", watched)
    found = account(poisson(0.6, 1000, 1), 60_000, 0.01)
    # One step's exact advantage, and the sum of all the steps' own.
    one = (2 * stats.norm.cdf(0.5 / 0.6) - 1) / 60_000
    assert max(sizes) < 2e5 and one < found.advantage < 1000 * one


@pytest.mark.parametrize("momentum", [{}, {"momentum": 0.9, "nesterov": True}])
def test_a_step_size_that_decays_to_nothing_is_certified(momentum):
    x = RNG.normal(size=(4000, 3)).astype(np.float32)
    rate = optax.cosine_decay_schedule(0.1 if momentum else 0.5, 200)
    learner = jb.learners.GradientDescent(
        lambda key: jnp.zeros(3),
        lambda w, row: optax.sigmoid_binary_cross_entropy(w @ row[0], row[1]),
        **{"optimizer": optax.sgd(rate, **momentum), "steps": 200, "batch_size": 128},
        **{"clip": 1.0, "noise_multiplier": 1.0, "sampling": "poisson"},
    )
    given = {"loss": lambda w, row: (w @ row[0] > 0) != row[1], "loss_range": (0, 1), "key": 0}
    cert = certify_run(learner, (x, x[:, 0] > 0), certified=1000, **given)
    assert cert.steered and cert.value < cert.whole_path / 2


def test_twins_that_meet_early_cost_what_the_closed_form_does():
    # The last three steps move nothing but for rounding, so the output is the first step's.
    rates, rows = np.array([1.0, 1e-9, 1e-9, 1e-9]), np.array([3.0, 3.5, 2.5, 3.0])
    options = {"noise": 0, "steps": 4, "clip": 10.0, "noise_multiplier": 0.2}
    learner = descent(optimizer=optax.sgd(lambda t: jnp.asarray(rates)[t]), **options)
    leak = jb.leakage(learner, rows, rows=[1], runs=2000)
    least = 2 * stats.norm.cdf(3.5 / 2 / 2) - 1
    assert leak.steered and least < leak.advantage[0] and leak.estimate[0] < least + 0.15


def test_users_code_is_traced_under_the_flags_that_it_runs_under():
    seen = set()

    def objective(w, z):
        seen.add(jax.config.jax_enable_x64)
        return jax.lax.conv_general_dilated(z[None, None], w, (1,), "VALID").sum() ** 2

    learner = descent(objective, init=lambda key: jax.random.normal(key, (1, 1, 2)), steps=2)
    options = {"loss": lambda w, z: objective(w, z) > 1, "loss_range": (0, 1), "runs": 2}
    problem = jb.TrainingProblem(RNG.normal(size=(9, 3)), learner, 4, swaps=1, **options)
    assert jb.tighten(jb.TotalVariation(), problem, steps=1).verify() <= 1 and seen == {False}
