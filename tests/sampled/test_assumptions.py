"""Offsets, ranges, labels and changed code, each of which could give a false number."""

import threading

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.extend.random import define_prng_impl
from scipy import stats

import jaxbounds as jb
from jaxbounds._core import STOP

N, COIN = 12, 1 - np.eye(2)
BOUND = jb.MutualInformation()
ERM = jb.learners.ERM()


def coin_problem(table, learner=ERM, **options):
    """The losses of two hypotheses on a fair coin. All these problems share their compiled code."""

    def sample(key):
        return jnp.asarray(table)[jax.random.bernoulli(key, 0.5, (N,)) * 1]

    return jb.SampledProblem(sample, learner, N, draws=2000, **{"delta": None} | options)


def report(problem, key=0):
    return jb.tighten(BOUND, problem, steps=0, key=key)


@pytest.mark.parametrize("table", [np.float32(1e6 + COIN), np.int32(2**30 + COIN)], ids=["f", "i"])
def test_erm_keeps_differences_beside_an_offset(table):
    result = report(coin_problem(table, loss_range=(float(table.min()), float(table.max()))))
    information = (1 - stats.binom.pmf(N // 2, N, 0.5)) * np.log(2)
    assert result.value == pytest.approx(
        np.sqrt(information / 2 / N), abs=3 * result.standard_error
    )
    assert result.value > np.abs(np.arange(N + 1) / N - 0.5) @ stats.binom.pmf(range(N + 1), N, 0.5)


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (100 * COIN, {"loss_range": (0, 1), "delta": 0.05}, "outside loss_range"),
        (1e7 + 4 * COIN, {"loss_range": (1e7, 1e7 + 1)}, "outside loss_range"),
        (100 * COIN, {"scales": 0.5}, "far more than their scale"),
        (100 * COIN, {"scales": 50, "metric": COIN}, "far more than metric"),
    ],
)
def test_losses_that_contradict_what_was_stated_are_refused(table, options, message):
    with pytest.raises(ValueError, match=rf"draw \d+, .* {message}"):
        report(coin_problem(np.float32(table), **options))


def test_a_loss_that_was_rounded_past_its_range_is_taken():
    rounded = report(coin_problem(np.float32(100 + COIN / 10), loss_range=(100, 100.1)))
    plain = report(coin_problem(np.float32(COIN), loss_range=(0, 1)))
    assert rounded.value == pytest.approx(plain.value / 10)


def test_gaps_that_do_not_fit_in_the_range_are_refused():
    with pytest.raises(ValueError, match=r"gap of draw .* larger than loss_range"):
        coin_problem(
            100 * COIN,
            lambda losses: jax.nn.softmax(-losses.mean(0)),
            loss_range=(0, 1),
            gap=lambda losses, posterior: 50 - posterior @ losses.mean(0),
        )
    with pytest.raises(ValueError, match="row 2 of gaps is larger than loss_range"):
        jb.SampledProblem.from_posteriors(np.eye(16), 4, loss_range=(0, 1), gaps=np.arange(16))


def test_a_problem_sees_changed_code(dtype, compilations):
    settings = {"beta": 0.0, "columns": 2}

    def learner(losses):
        return jax.nn.softmax(-settings["beta"] * losses.mean(0)[: settings["columns"]])

    problem = coin_problem(COIN, learner, scales=0.5)
    with jax.enable_x64(False):
        params = {"prior_logits": np.zeros(2), "log_slopes": np.zeros(())}
        assert BOUND(problem, params) == pytest.approx(0.25 / np.sqrt(N), rel=1e-4)
        settings["beta"] = 50.0
        compilations.clear()
        assert float(BOUND(problem, params)) > 0.5 / np.sqrt(N)
        assert not compilations
        settings["columns"] = 1
        with pytest.raises(ValueError, match="changed its shape"):
            BOUND(problem, params)


def test_a_sample_size_that_a_loop_has_changed_is_refused():
    def learner(data):
        return data.mean(0), 0.01

    problems = [
        jb.SampledProblem(lambda key: jax.random.normal(key, (n, 1)), learner, n, loss_range=(0, 1))  # noqa: B023
        for n in (10, 1000)
    ]
    with pytest.raises(ValueError, match="bind the loop's variable"):
        report(problems[0])


def test_a_problem_that_is_built_again_compiles_nothing(compilations):
    first = report(coin_problem(np.float32(COIN), jb.learners.Gibbs(6), loss_range=(0, 1)))
    compilations.clear()
    second = report(coin_problem(np.float32(3 * COIN), jb.learners.Gibbs(2), loss_range=(0, 3)))
    assert not compilations and second.value == pytest.approx(3 * first.value)


def test_a_changed_derivative_rule_makes_another_program():
    def program(slope):
        same = jax.custom_jvp(lambda x: x)
        same.defjvp(lambda x, dx: (x[0], slope * dx[0]))
        return coin_problem(COIN, lambda x: jax.nn.softmax(same(x[0])), scales=1).source.program

    assert program(1.0) != program(2.0)


def test_a_key_of_one_word_is_taken():
    def seed(value):
        return jnp.asarray(value, jnp.uint32)[None]

    def split(key, shape):
        return key * 69069 + jnp.arange(np.prod(shape), dtype=jnp.uint32).reshape(*shape, 1)

    def bits(key, width, shape):
        return split(key, shape)[..., 0].astype(f"uint{width}")

    kind = define_prng_impl(
        key_shape=(1,), seed=seed, split=split, random_bits=bits, fold_in=lambda key, x: key + x
    )
    problem = coin_problem(np.float32(COIN), loss_range=(0, 1))
    found, usual = report(problem, jax.random.key(1, impl=kind)), report(problem)
    assert found.value == pytest.approx(usual.value, abs=5 * usual.standard_error)


def test_a_problem_is_built_and_used_inside_set_mesh():
    def problem():
        return coin_problem(jnp.float32(COIN), scales=0.5, gap=lambda x, law: 0.5 - law @ x.mean(0))

    outside = problem()
    with jax.set_mesh(mesh := jax.make_mesh((1,), ("x",))):
        inside = problem()
        gap = inside.estimate_gap()
        value = jb.tighten(BOUND, inside, steps=0, mesh=mesh).value
    assert (gap, value) == (outside.estimate_gap(), pytest.approx(report(outside).value))
    assert report(inside).value == pytest.approx(value)
    assert gap.delta is None and "E gen is about 0.11" in repr(gap)


def test_reporting_draws_stop_at_ctrl_c():
    result, stop = report(coin_problem(np.float32(COIN), loss_range=(0, 1))), threading.Event()
    stop.set()
    token = STOP.set(stop)
    with pytest.raises(KeyboardInterrupt):
        result.verify()
    STOP.reset(token)


def test_per_sample_points_to_the_training_problem():
    with pytest.raises(ValueError, match=r"TrainingProblem.*seed is charged as information"):
        jb.SampledProblem.from_posteriors(np.eye(16), 4, scales=1).per_sample()


@pytest.mark.parametrize("offset", [0, 1.7e9])
def test_gaussian_means_keep_their_differences_in_float32(offset):
    means = np.random.default_rng(0).normal(size=(64, 1)) / 10
    ends = (offset, offset + 1)
    problem = jb.SampledProblem.from_posteriors((offset + means, 0.01), 50, loss_range=ends)
    # The rows that a plain call reads, beside the start that 256 draws of them give.
    fitting = np.delete(means[::2], np.s_[3::4])
    wanted = 0.5 * np.sqrt(np.log1p(fitting.var() / 0.01) / 50)
    for value in (BOUND(problem), _jitted(problem)):
        assert value == pytest.approx(wanted, rel=2e-3)
    assert report(problem).prior[0] - offset == pytest.approx(fitting.mean(), abs=2e-3)


_jitted = jax.jit(BOUND)


def test_labels_are_matched():
    rng, names = np.random.default_rng(0), ["a", "b", "c"]
    rows, gaps = (
        pd.DataFrame(rng.dirichlet([1, 1, 1], 16), columns=names),
        pd.Series(rng.random(16)),
    )
    scales = pd.Series([1.0, 2, 3], names)
    metric = pd.DataFrame([[0, 1, 2], [1, 0, 3], [2, 3, 0]], names, names)
    shuffled = {"metric": metric.iloc[[2, 0, 1], ::-1], "scales": scales[::-1]}
    problem = jb.SampledProblem.from_posteriors(rows, 4, gaps=gaps[::-1], **shuffled)
    for found, wanted in [(problem.metric, metric), (problem.scales, scales)]:
        np.testing.assert_array_equal(found, wanted)
    np.testing.assert_array_equal(problem.gaps.rows, gaps)

    variances = pd.DataFrame(rng.random((16, 3)), columns=names)
    pair = (rows, variances.iloc[::-1, ::-1])
    problem = jb.SampledProblem.from_posteriors(pair, 4, metric=scales[::-1])
    np.testing.assert_array_equal(problem.source.rows[1], variances)
    np.testing.assert_array_equal(problem.metric, scales)
    with pytest.raises(ValueError, match="labels of scales"):
        jb.SampledProblem.from_posteriors(rows, 4, scales=scales.rename({"a": "z"}))
    problem = coin_problem(COIN, metric=metric.iloc[:2, 1::-1], scales=scales[1::-1])
    assert (problem.metric.tolist(), problem.scales.tolist()) == (COIN.tolist(), [1, 2])
