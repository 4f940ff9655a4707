"""Twins of a small convolutional network, over the same number of plain jitted steps.

A plain step is one run's gradient step with its noise, called from Python. Each job is timed at two
lengths, and their difference leaves out what it does once, such as tracing and judging.

Run: python tests/benchmarks/convolutions.py
"""

import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree
from runs import NETWORKS, langevin

import jaxbounds as jb
from jaxbounds._core.tracing import _compiled

BATCH, TWINS, SHORT, LONG = 50, 3, 4, 24
RNG = np.random.default_rng(0)
DATA = RNG.random((400, 28, 28), np.float32), RNG.integers(10, size=400)
INIT, APPLY, _ = NETWORKS["convolutional"]


@jax.jit
def plain_step(weights, batch, key):
    def objective(weights):
        logits = jax.vmap(APPLY, (None, 0))(weights, batch[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch[1]).mean()

    flat, unravel = ravel_pytree(weights)
    flat -= 0.1 * ravel_pytree(jax.grad(objective)(weights))[0]
    return unravel(flat + 0.001 * jax.random.normal(key, flat.shape))


def plain(steps, key):
    weights, batch = INIT(jax.random.key(key)), [jnp.asarray(x[:BATCH]) for x in DATA]
    for _ in range(steps):
        weights = jax.block_until_ready(plain_step(weights, batch, jax.random.key(key)))


def problem(learner, loss, key):
    built = jb.TrainingProblem(DATA, learner, 200, runs=2, swaps=TWINS, delta=None)
    return built.estimate_divergence(key=key)


def certify(learner, loss, key):
    options = {"loss": loss, "loss_range": (0, 1), "certified": 100, "key": key}
    return jb.pacbayes.certify_run(learner, DATA, **options)


def leakage(learner, loss, key):
    return jb.leakage(learner, DATA, rows=range(TWINS), runs=1, key=key)


def of_learner(job):
    return lambda steps, key: job(*langevin("convolutional", steps, BATCH), key)


# Each job, and how many plain steps one of its steps stands for. Leakage adds a pilot run.
JOBS = {
    "plain": (plain, 1),
    "train": (of_learner(lambda learner, loss, key: learner.train(DATA, key=key)), 1),
    "certify_run": (of_learner(certify), 1 + TWINS),
    "leakage": (of_learner(leakage), 2 * (1 + TWINS)),
    "TrainingProblem": (of_learner(problem), 2 * (1 + TWINS)),
}


def seconds(job, steps, key):
    start = time.process_time()
    job(steps, key)
    return time.process_time() - start


if __name__ == "__main__":
    # Jobs as long as these would be compiled in a hurry, and real ones are not.
    _compiled._LEVELS = ()
    found = {}
    for name, (job, count) in JOBS.items():
        long = SHORT + 8 * (LONG - SHORT) // count
        short, full = np.min([[seconds(job, x, key) for x in (SHORT, long)] for key in range(3)], 0)
        found[name] = (full - short) / (long - SHORT) / count
        print(
            f"{name:16}{1e3 * found[name]:6.1f} ms {found[name] / found['plain']:5.2f}", flush=True
        )
