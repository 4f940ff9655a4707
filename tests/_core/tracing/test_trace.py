from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jaxbounds._core import PROGRESS, compiled
from jaxbounds._core.tracing import Degree, trace, with_settings

X = np.float32([1, -2, 3])


@pytest.mark.parametrize(
    ("optimizer", "affine"),
    [
        (optax.sgd(optax.cosine_decay_schedule(0.1, 10), momentum=0.9, nesterov=True), True),
        (optax.chain(optax.add_decayed_weights(0.1), optax.ema(0.5), optax.sgd(0.1)), True),
        (optax.MultiSteps(optax.sgd(0.1), 2), True),
        (optax.adam(0.1), False),
        (optax.chain(optax.clip(1e30), optax.sgd(0.1)), False),
        (optax.chain(optax.clip_by_global_norm(1e30), optax.sgd(0.1)), False),
        (optax.sign_sgd(0.1), False),
        (optax.apply_if_finite(optax.sgd(0.1), 2), False),
        (optax.sgd(0.1, momentum=0.9, accumulator_dtype=jnp.bfloat16), False),
    ],
)
def test_which_optimizers_are_affine(optimizer, affine):
    arguments = (X, optimizer.init(X), X)
    moving = jax.tree.map(lambda x: jnp.issubdtype(x.dtype, jnp.floating), arguments)
    found = trace(optimizer.update, *arguments).degrees(*moving)
    assert (max(jax.tree.leaves(found)) == Degree.AFFINE) == affine


@pytest.mark.parametrize(
    ("function", "degree"),
    [
        (lambda x, c: jnp.exp(c), Degree.CONSTANT),
        (lambda x, c: (x @ jnp.sin(c) + 1) / c, Degree.AFFINE),
        (lambda x, c: jnp.where(c > 0, x, 0).at[0].add(x[1]), Degree.AFFINE),
        (lambda x, c: jax.lax.cond(c[0] > 0, lambda: x, lambda: c), Degree.AFFINE),
        (lambda x, c: jax.lax.cond(x[0] > 0, lambda: x, lambda: c), Degree.OTHER),
        (lambda x, c: c / x, Degree.OTHER),
        (lambda x, c: x * jax.lax.stop_gradient(x), Degree.OTHER),
        (lambda x, c: jax.nn.relu(x), Degree.OTHER),
        (lambda x, c: c[x.astype(int)], Degree.OTHER),
    ],
)
def test_degrees(function, degree):
    assert trace(function, X, X).degrees(True, False) == degree


def test_operations_are_found_inside_loops():
    def looped(step):
        return trace(lambda x: jax.lax.fori_loop(0, 2, lambda _, y: jax.jit(step)(y), x), X)

    smooth = looped(lambda x: jnp.convolve(x, x, "same"))
    noisy = looped(lambda x: x + jax.random.normal(jax.random.key(0)))
    assert [(t.convolves, t.is_random) for t in (smooth, noisy)] == [(True, False), (False, True)]


def test_a_failure_names_the_users_function():
    with pytest.raises(ValueError, match="loss must be a JAX function"):
        trace(np.sort, X, name="loss")
    with pytest.raises(ValueError, match=r"loss fails on its arguments.*KeyError"):
        trace(lambda row: row["y"], {"x": X}, name="loss")


@pytest.mark.parametrize(("asked", "used"), [(None, "HIGHEST"), ("tensorfloat32", "HIGH")])
def test_users_code_has_full_precision_unless_another_was_asked_for(asked, used):
    """A CPU ignores the precision, so it is read from what a GPU would be given."""

    @jax.jit
    def learner(x):
        return jax.lax.conv(x[None, None], x[None, None], (1,), "SAME")[0, 0] @ x

    with jax.default_matmul_precision(asked):
        for run in (compiled(learner), trace(learner, X)):
            text = str(jax.make_jaxpr(lambda x, run=run: run(x))(X))
            assert text.count(f"precision=(Precision.{used}, Precision.{used})") == 2


def test_a_worker_has_the_callers_settings_and_then_its_own_again():
    def settings():
        return jax.config.values, PROGRESS.get()

    token = PROGRESS.set(False)
    with (
        jax.enable_x64(True),
        jax.default_matmul_precision("bfloat16"),
        jax.numpy_rank_promotion("raise"),
        jax.default_device(jax.devices()[0]),
        jax.threefry_partitionable(False),
        jax.default_prng_impl("rbg"),
        jax.transfer_guard_host_to_device("log"),
        jax.disable_jit(),
    ):
        wanted, carried = settings(), with_settings(settings)
    PROGRESS.reset(token)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(carried).result() == wanted
        assert pool.submit(settings).result() == settings() != wanted
