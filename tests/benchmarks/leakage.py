"""What DP-SGD leaks about 20 of 1000 digits, beside an accountant and a likelihood-ratio attack.

The attack has shadow runs with all the rows and without each one, written here in plain JAX. Its
statistic is the row's own logit margin, it fits a normal law to each side on half of the runs, and
it is scored on the other half.

Run: python tests/benchmarks/leakage.py [shadow runs]
"""

import sys
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import stats
from sklearn.datasets import load_digits

import jaxbounds as jb

N, ROWS, STEPS, BATCH, RATE, DECAY = 1000, 20, 1000, 50, 0.5, 0.01
IMAGES, LABELS = load_digits(return_X_y=True)
ORDER = np.random.default_rng(0).permutation(len(LABELS))
X = np.float32(np.pad(IMAGES / 16, ((0, 0), (0, 1)), constant_values=1))[ORDER]
Y = np.int32(LABELS)[ORDER]

LEARNER = jb.learners.GradientDescent(
    lambda key: jnp.zeros((10, 65)),
    lambda w, row: optax.softmax_cross_entropy_with_integer_labels(w @ row[0], row[1]),
    optimizer=optax.chain(optax.add_decayed_weights(DECAY), optax.sgd(RATE)),
    steps=STEPS,
    batch_size=BATCH,
    sampling="poisson",
    clip=1.0,
    noise_multiplier=1.0,
)


@jax.jit
def shadow_margins(key):
    """The margins [side, row] of one run with all the rows, and of one without each."""
    x, y, left_out = jnp.asarray(X[:N]), jax.nn.one_hot(Y[:N], 10), jnp.arange(-1, ROWS)

    def step(weights, key):
        keys = jax.random.split(key)
        rows = jnp.nonzero(jax.random.bernoulli(keys[0], BATCH / N, (N,)), size=96, fill_value=N)[0]
        errors = jax.nn.softmax(jnp.einsum("bd,mcd->mbc", x[rows], weights)) - y[rows]
        norms = jnp.linalg.norm(errors, axis=-1) * jnp.linalg.norm(x[rows], axis=-1)
        shares = ((rows < N) & (rows != left_out[:, None])) / jnp.maximum(norms, 1)
        total = jnp.einsum("mbc,bd->mcd", errors * shares[..., None], x[rows])
        grad = (total + jax.random.normal(keys[1], (10, 65))) / BATCH
        return weights - RATE * (grad + DECAY * weights), None

    weights = jax.lax.scan(step, jnp.zeros((ROWS + 1, 10, 65)), jax.random.split(key, STEPS))[0]
    logits = jnp.stack([x[:ROWS] @ weights[0].T, jnp.einsum("mcd,md->mc", weights[1:], x[:ROWS])])
    return (logits * y[:ROWS]).sum(-1) - jax.nn.logsumexp(logits, -1, b=1 - y[:ROWS])


def attack(runs):
    """Each row's advantage."""
    margins = np.stack([shadow_margins(key) for key in jax.random.split(jax.random.key(1), runs)])
    fitted, scored = np.split(margins, 2)
    inside, outside = (stats.norm(fitted[:, i].mean(0), fitted.std(0).mean(0)) for i in (0, 1))
    guesses = (inside.logpdf(scored) > outside.logpdf(scored)).mean(0)
    return guesses[0] - guesses[1]


if __name__ == "__main__":
    weights = LEARNER.train((X[:N], Y[:N]), key=0)
    print(f"test error {np.mean((X[N:] @ weights.T).argmax(1) != Y[N:]):.3f}")
    start = time.process_time()
    leak = jb.leakage(LEARNER, (X[:N], Y[:N]), rows=range(ROWS), runs=200, key=0)
    print(leak, f"{time.process_time() - start:.0f} processor seconds", sep="\n")
    print(f"mean estimate {leak.estimate.mean():.3f}", flush=True)
    found = attack(int(sys.argv[1]) if len(sys.argv) > 1 else 400)
    print(f"attack: mean advantage {found.mean():.3f}, greatest {found.max():.3f}")
    print(f"its greatest share of a row's bound: {(found / leak.advantage).max():.2f}")
    print(f"rank correlation with the bounds: {stats.spearmanr(found, leak.advantage)[0]:.2f}")
