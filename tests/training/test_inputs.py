"""Input as users have it gives the clean result, or a ValueError that names the cause."""

import json
import os
import subprocess
import sys

import equinox as eqx
import flax.linen
import flax.nnx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import scipy.sparse

import jaxbounds as jb
from tests.training import on_mesh
from tests.training.cases import SIGNS, descent, half_square, mean_problem

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(12, 2)), RNG.integers(2, size=12)
GIBBS = jb.learners.Gibbs(1.0)


def squared(weights, example):
    return (weights * example[0].sum() - example[1]) ** 2


def rows(data):
    return jb.TrainingProblem(data, descent(squared), 5)._job.law.rows


def test_lists_and_pandas_are_read_as_the_same_rows():
    shuffled = pd.Series(Y).sample(frac=1, random_state=0)
    for data in ((X.tolist(), Y.tolist()), [X, Y], (pd.DataFrame(X), shuffled), (jnp.array(X), Y)):
        for found, clean in zip(rows(data), (X.astype(np.float32), Y), strict=True):
            np.testing.assert_array_equal(found, clean)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ((X, Y[:-1]), r"same length, but data\[0\] has 12 rows and data\[1\] has 11"),
        (([[1.0, 2.0], [3.0]], [0, 1]), "rows of data.0. must all have the same length"),
        ((np.where(X > 1, np.nan, X), Y), "NaN"),
        ((np.ma.masked_greater(X, 1), Y), "masked"),
        ((scipy.sparse.csr_array(X), Y), "toarray"),
        ((X + 1.7e9, Y), "does not fit in float32"),
        ((X, Y + 2**40), "does not fit in int32"),
        ((pd.DataFrame(X), pd.Series(Y, np.arange(1, 13))), "labels"),
        ((X, Y.astype(str)), "real numbers"),
        ((X[:0], Y[:0]), "empty"),
        ((X, 1.0), "a row for each example"),
        (list(X), "rows or columns"),
        (lambda key: (RNG.normal(size=2), 1.0), "ignores its key"),
        (lambda key: (jax.random.normal(key, (2,)), RNG.integers(2)), "ignores its key"),
        (lambda key: (X[0], key), "ignores its key"),
        (lambda key: X[int(jax.random.randint(key, (), 0, 12))], "JAX function"),
    ],
)
def test_bad_data_are_refused(data, cause):
    with pytest.raises(ValueError, match=cause):
        rows(data)


def own(learner, **options):
    return jb.TrainingProblem(1 - np.eye(2), learner, 4, runs=2, swaps=2, replace=True, **options)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: mean_problem(noise=-0.1), "noise must not be negative"),
        (lambda: mean_problem(noise=[0.1, 0.2]), "each of the 40 steps"),
        (lambda: mean_problem(batch_size=51), "at most n = 50"),
        (lambda: mean_problem(optimizer=0.1), "optimizer must be like"),
        (lambda: mean_problem(optimizer=optax.lookahead(optax.sgd(0.1), 2, 0.5)), "lookahead"),
        (lambda: mean_problem(init=lambda key: jnp.zeros(2, int)), "floating-point weights"),
        (lambda: mean_problem(init=np.zeros(2)), "init must be a function"),
        (lambda: mean_problem(objective=lambda w, z: jnp.stack([w, z])), "one number"),
        (lambda: mean_problem(loss=lambda w, z: float(w)), "loss must be a JAX function"),
        (lambda: mean_problem(loss_range=(1, 0)), "low <= high"),
        (lambda: mean_problem(delta=1), "delta must lie"),
        (lambda: jb.TrainingProblem(SIGNS, descent(), 2), "none of the 2 rows.*replace=True"),
        (lambda: jb.TrainingProblem(jax.random.normal, descent(), 10**10), "needs about 5.. GB"),
        (lambda: mean_problem(loss=None).estimate_gap(), "pass loss="),
        (lambda: jb.Chain().init(mean_problem(loss=None)), "pass loss="),
        (lambda: jb.Chain().init(mean_problem(loss_range=(None, 1))), "bounded below"),
        (lambda: jb.TotalVariation().init(mean_problem(loss_range=None)), "bounded loss"),
        (lambda: jb.Chain().init(mean_problem(noise=np.arange(40.0)[::-1])), "last step"),
        (lambda: mean_problem(loss_range=(1e6, 1e6 + 0.03)).estimate_gap(), "tell the ends"),
        (lambda: mean_problem().gains({"gains": np.ones(3)}), "shapes"),
        (lambda: jb.WholePath(jb.Coupling()), "bound must be"),
        (lambda: jb.WholePath().init(own(GIBBS)), "must be GradientDescent"),
        (lambda: own(GIBBS, loss_range=(0, 0.5)), "outside loss_range"),
        (lambda: own(GIBBS, loss=half_square), "leave loss out"),
        (lambda: own(lambda key, rows: (rows[0], rows.mean())), "returns="),
        (lambda: own(lambda key, rows: rows.mean(0), loss=half_square), "returns="),
        (lambda: jb.tighten(jb.WholePath(), mean_problem(noise=[1e-50] + [0.1] * 39)), "overflows"),
        (lambda: own("Gibbs"), "learner must be a function"),
        (lambda: own(lambda k, r: (r[0], 1.0), loss=lambda w, z: w[0].sum()), "returns="),
        (
            lambda: jb.TrainingProblem(1e7 + 5.5 * np.eye(2), GIBBS, 2, loss_range=(1e7, 1e7 + 1)),
            "outside",
        ),
        (lambda: jb.tighten(jb.Chain(), own(lambda key, rows: rows[0] / 2)), "does not sum to 1"),
    ],
)
def test_bad_arguments_are_refused(build, cause):
    with pytest.raises(ValueError, match=cause):
        build()


def test_the_kind_of_output_follows_the_loss():
    def kind(learner, loss=None):
        return own(learner, loss=loss)._returns

    assert kind(lambda key, rows: (rows[0], jnp.eye(2))) == "gaussian"
    assert kind(lambda key, rows: (rows[0], rows.mean()), half_square) == "gaussian"
    assert kind(lambda key, rows: (rows[0], 1.0), lambda w, z: w[0] @ z + w[1]) == "weights"
    assert kind(lambda key, rows: rows.sum(0), half_square) == "weights"
    assert kind(lambda key, rows: rows[0], lambda index, row: row[index]) == "probabilities"


# The rows are arguments of the compiled code, so these cases share one program.
def touchy(weights, example):
    return example[0] * half_square(weights, example[1])


def touchy_loss(weights, example):
    return jnp.log(example[2]) + 0 * weights


@pytest.mark.parametrize(
    ("row", "loss_range", "cause"),
    [
        ((1e4, 1, 2), (0, 4), "run 0 diverged: .* hold NaN or inf"),
        ((9, 1, 2), (0, 4), "run 0 diverged: its objective grew"),
        ((1, 1, -1), (0, 4), "a loss that is NaN"),
        ((1, 1, np.exp(5)), (0, 4), r"a loss of (5|4.99).*outside loss_range \(0, 4\)"),
        ((1, 1, 0.5), (0, 4), "a loss of -0.693"),
        ((1, 1, 0.5), None, "which is negative"),
        ((1, 1e6, 2), (0, 4), "noise that is lost in the rounding"),
    ],
)
def test_a_faulty_run_is_never_dropped(row, loss_range, cause):
    problem = mean_problem(np.array([row, row], float), touchy_loss, loss_range, objective=touchy)
    with pytest.raises(ValueError, match=cause):
        jb.tighten(jb.Chain(), problem, steps=0)


def test_a_nan_that_the_optimizer_hides_is_found_by_a_plain_call():
    optimizer = optax.chain(optax.zero_nans(), optax.sgd(0.1))
    problem = mean_problem(objective=lambda w, z: jnp.sqrt(z) * w, optimizer=optimizer, steps=2)
    with pytest.raises(ValueError, match="diverged"):
        jb.TotalVariation()(problem)


def test_a_changed_global_is_seen_and_an_offset_in_the_loss_is_not():
    state = {"unit": 1.0, "offset": 0}

    def loss(weights, example):
        return state["offset"] + (state["unit"] * (weights * example < 0)).astype(int)

    problem = mean_problem(loss=loss)
    first = jb.tighten(jb.Chain(), problem, steps=0).value
    state.update(unit=3.0)
    assert jb.tighten(jb.Chain(), problem, steps=0).value == pytest.approx(3 * first)
    state.update(offset=10**8)
    moved = mean_problem(loss=loss, loss_range=(10**8, 10**8 + 3))
    assert jb.tighten(jb.Chain(), moved, steps=0).value == pytest.approx(3 * first) != 0


LINEN = flax.linen.Dense(1, kernel_init=flax.linen.initializers.zeros)


def equinox(key):
    layer = eqx.nn.Sequential([eqx.nn.Linear(2, 1, key=key), eqx.nn.Lambda(jnp.ravel)])
    return jax.tree.map(lambda x: 0 * x if eqx.is_array(x) else x, layer)


def nnx(key):
    return flax.nnx.Linear(2, 1, kernel_init=flax.linen.initializers.zeros, rngs=flax.nnx.Rngs(key))


def test_any_pytree_of_weights_trains_alike():
    def divergence(init, apply, optimizer):
        def objective(weights, example):
            return half_square(apply(weights, example["x"]), example["y"])

        learner = descent(objective, init=init, optimizer=optimizer, steps=1, noise=lambda t: 0.1)
        problem = jb.TrainingProblem({"x": X, "y": Y}, learner, 5, runs=2, swaps=8)
        return problem.estimate_divergence().value

    sgd = optax.sgd(0.1)
    plain = divergence(lambda key: (np.zeros(2), 0.0), lambda w, x: w[0] @ x + w[1], sgd)
    assert plain > 0.01
    for model in (
        (equinox, lambda model, x: model(x), optax.MultiSteps(sgd, 1)),
        (lambda key: LINEN.init(key, jnp.zeros(2)), LINEN.apply, sgd),
        (nnx, lambda model, x: model(x), sgd),
    ):
        assert divergence(*model) == pytest.approx(plain, rel=1e-5)


def test_float64_is_kept_where_the_problem_is_built_with_it(x64):
    far = mean_problem(SIGNS + 1.7e9, None, init=lambda key: 1.7e9).estimate_divergence()
    with jax.enable_x64(False):
        near = mean_problem().estimate_divergence()
    assert far.value == pytest.approx(near.value, rel=1e-3)


def test_three_devices_give_the_single_device_value():
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "3"}
    command = [sys.executable, on_mesh.__file__]
    found = json.loads(subprocess.check_output(command, env=environment, timeout=600))
    assert found["devices"] == 3
    assert found["value"] == pytest.approx(on_mesh.value(), rel=1e-5)
