"""The bounds on real learners: the digits, the breast cancer data, stumps, and MNIST.

Run: python tests/benchmarks/training.py [ROW ...]
     python tests/benchmarks/training.py mnist --mnist PATH.npz --runs 100 --steps 0
The file holds uint8 `x_train` and `y_train`.
"""

import argparse
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn import datasets

import jaxbounds as jb
from jaxbounds._core import seed_for
from jaxbounds.bounds import bind
from jaxbounds.montecarlo import estimate_of


def digits():
    images, labels = datasets.load_digits(return_X_y=True)
    return images / 16, labels


def cancer():
    features, labels = datasets.load_breast_cancer(return_X_y=True)
    features = (features - features.mean(0)) / features.std(0)
    return features / np.linalg.norm(features, axis=1, keepdims=True), labels


def mnist(path):
    with np.load(path) as file:
        return file["x_train"].reshape(-1, 784) / np.float32(255), file["y_train"].astype(int)


def problem_of(data, hidden, n, batch, steps, optimizer, decay, noise, **options):
    """A linear model that starts at 0, or a ReLU network. Two classes: one logit, and no bias."""
    classes = data[1].max() + 1
    model = jb.pacbayes.MLP((data[0].shape[1], *hidden, 1 if classes == 2 else classes))

    def init(key):
        return jax.tree.map(lambda x: x * bool(hidden), model.init(key))

    def logits(weights, x):
        if classes == 2:
            return jnp.pad(x @ weights[0]["weight"], (1, 0))
        return model.apply(weights, x)

    def objective(weights, example):
        x, y = example
        fit = optax.softmax_cross_entropy_with_integer_labels(logits(weights, x), y)
        return fit + decay / 2 * sum(jnp.sum(w**2) for w in jax.tree.leaves(weights))

    def loss(weights, example):
        return jnp.argmax(logits(weights, example[0])) != example[1]

    learner = jb.learners.GradientDescent(
        init, objective, optimizer=optimizer, steps=steps, batch_size=batch, noise=noise
    )
    return jb.TrainingProblem(data, learner, n, loss=loss, loss_range=(0, 1), **options)


def stumps(**options):
    """The learner of `jb.examples.stumps()`."""
    features, labels = datasets.load_breast_cancer(return_X_y=True)
    cuts = np.quantile(features, np.arange(1, 5) / 5, axis=0)
    above = (features[:, None] > cuts).reshape(len(labels), -1)
    table = np.hstack([above, ~above]) != labels[:, None]
    return jb.TrainingProblem(
        table, jb.learners.Gibbs(100.0), 200, replace=True, delta=None, **options
    )


ROWS = {
    "digits-linear": (digits, (), 1000, 50, 1000, optax.sgd(0.3), 0.01, 0.0245),
    "digits-network": (digits, (32,), 1000, 50, 1000, optax.sgd(0.2), 0.01, 0.0115),
    "digits-network-plain": (digits, (32,), 1000, 50, 1000, optax.sgd(0.2), 0.01, 0.0),
    "cancer": (cancer, (), 100, 10, 200, optax.sgd(0.5), 0.0, 0.0316),
    "cancer-full-batch": (cancer, (), 100, 100, 200, optax.sgd(0.5), 0.0, 0.0316),
    "mnist": (mnist, (32,), 10_000, 100, 2000, optax.sgd(0.1), 0.001, 0.0026),
}


def measure(problem, skip, steps):
    skip = [*skip, "Self-normalized chain", "Weight information"]  # See any_learner.py.
    rows = {row.label: row.bound for row in jb.training.ROWS if row.label not in skip}
    table = jb.compare(problem, rows, steps=steps, progress=False)
    print(table, flush=True)
    for label in ("Information", "Information, whole path"):
        if label in table:
            # These are the runs that the row reported on, so they are not made again.
            result = table[label]
            with jax.enable_x64(True):
                terms = bind(result.bound, problem).run(
                    result.params, seed_for(result._key, "report")
                )
            print(label, estimate_of(terms["divergence"], "its divergence"), result.params)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", default=[*list(ROWS)[:-1], "stumps"])
    parser.add_argument("--mnist")
    parser.add_argument("--runs", type=int)
    parser.add_argument("--swaps", type=int)
    parser.add_argument("--steps", type=int, help="of the search; 0 spreads evenly")
    parser.add_argument("--skip", nargs="*", default=[], help="labels to leave out")
    options = parser.parse_args()
    sizes = {"runs": options.runs, "swaps": options.swaps}
    for name in options.rows:
        start = time.process_time()
        if name == "stumps":
            problem = stumps(**sizes)
        else:
            load, *settings = ROWS[name]
            problem = problem_of(
                load(options.mnist) if load is mnist else load(), *settings, **sizes
            )
        print(f"\n{name}: {problem.runs} runs of {problem.swaps} swaps")
        measure(problem, options.skip, options.steps)
        print(f"{time.process_time() - start:.0f} CPU s", flush=True)


if __name__ == "__main__":
    main()
