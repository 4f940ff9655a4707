"""Transport and the chain on weights, as multiples of the gap, and their time over training's.

Run: python tests/benchmarks/any_learner.py [transport] [chain] [bounded] [time]
     python tests/benchmarks/any_learner.py dense conv --mnist PATH.npz
The file holds uint8 `x_train` and `y_train`.
"""

import argparse
import resource
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.ensemble import ExtraTreesClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from timing import seconds

import jaxbounds as jb

ESTIMATORS = {
    "logistic": LogisticRegression(max_iter=200),
    "network": MLPClassifier(
        (16,), learning_rate_init=0.03, max_iter=40, alpha=0.1, random_state=0
    ),
    "trees": ExtraTreesClassifier(20, min_samples_leaf=3, random_state=0),
}


def log_loss(probabilities, labels):
    return -np.log(np.maximum(probabilities[np.arange(len(labels)), labels], 0.01))


def timed(run):
    start = time.perf_counter()
    return run(), time.perf_counter() - start


def transport(_):
    x, y = load_digits(return_X_y=True)
    x, rng = x / 16, np.random.default_rng(0)
    logs = {"loss": log_loss, "returns": "probabilities", "loss_range": (0, np.log(100))}
    warnings.simplefilter("ignore")
    print("learner, loss: gap; measured gap at 95%; Wasserstein at 95%; estimated; time over fits'")
    for name, estimator in ESTIMATORS.items():
        samples = (rng.permutation(len(y))[:400] for _ in range(1280))
        _, fits = timed(lambda: [clone(estimator).fit(x[s], y[s]) and 0 for s in samples])  # noqa: B023
        for loss, options in (("0-1", {}), ("log", logs)):
            problem = jb.TrainingProblem((x, y), estimator, 400, **options)
            table, whole = timed(lambda: jb.compare(problem, [jb.Wasserstein(), jb.MeasuredGap()]))  # noqa: B023
            gap, result = table.truth["E gen"], table["Wasserstein"]
            ratios = (
                np.array([table["MeasuredGap"].value, result.value, result.shares().sum()]) / gap
            )
            print(f"{name}, {loss}: {gap:.3f}; {ratios.round(2)}; {whole / fits:.2f}", flush=True)


def show(label, bound, problem, gap):
    result, whole = timed(lambda: jb.tighten(bound, problem))
    text = f"  {label}: {result.value / gap:.2f}, {result.kind}, in {whole:.1f} s"
    if not isinstance(bound, jb.Wasserstein | jb.MeasuredGap):
        text += f"; nats {result.nats().round()}; R is {result.shares()[0] / result.value:.1%}"
    print(text, flush=True)
    return result


def all_bounds(name, problem, isotropic=True):
    gap, training = timed(lambda: problem.estimate_gap(runs=2 * problem.runs).value)
    print(f"{name}: gap {gap:.4f}. Training {2 * problem.runs} runs takes {training:.1f} s")
    mean, covariance = show("chain", jb.SelfNormalizedChain(), problem, gap).prior
    show("one level", jb.WeightInformation(), problem, gap)
    if isotropic:
        prior = mean, covariance.diagonal().mean()
        show("chain, isotropic", jb.SelfNormalizedChain().with_prior(prior), problem, gap)
        show("one level, isotropic", jb.WeightInformation().with_prior(prior), problem, gap)
    show("Wasserstein", jb.Wasserstein(), problem, gap)
    show("measured gap", jb.MeasuredGap(), problem, gap)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"  {len(mean)} weights; peak {peak:.1f} GB")


def chain(_):
    for hidden in (0, 16):
        all_bounds(f"{hidden} units", jb.examples.network(hidden=hidden, most=None, delta=None))


def bounded(_):
    for hidden in (0, 16):
        all_bounds(f"{hidden} units, cut at log 100", jb.examples.network(hidden=hidden))


def times(_):
    """Each call compiles its own programs and makes its own runs: no two problems are alike."""
    for hidden in (0, 16):
        training = seconds(lambda: jb.examples.network(hidden=hidden).estimate_gap(runs=1280))  # noqa: B023
        for n, bound in ((401, jb.Wasserstein()), (402, jb.SelfNormalizedChain())):
            whole = seconds(lambda: jb.tighten(bound, jb.examples.network(n, hidden=hidden)))  # noqa: B023
            print(f"{hidden} units, {bound}: {whole / training:.2f} times {training:.1f} s")


def on_mnist(path, model, n, steps, runs):
    """The first 3 n images, Adam on batches of 100, and cross-entropy cut at log 100."""
    with np.load(path) as file:
        x, y = file["x_train"][: 3 * n].reshape(-1, 784), file["y_train"][: 3 * n]

    def entropy(weights, example):
        logits = model.apply(weights, example[0])
        return optax.softmax_cross_entropy_with_integer_labels(logits, example[1])

    learner = jb.learners.GradientDescent(
        lambda key: model.init(jax.random.key(0)),
        entropy,
        optimizer=optax.adamw(optax.cosine_decay_schedule(0.01, steps), weight_decay=0.1),
        steps=steps,
        batch_size=100,
    )
    return jb.TrainingProblem(
        (x / np.float32(255), y.astype(int)),
        learner,
        n,
        loss=lambda *given: jnp.clip(entropy(*given), 0, np.log(100)),
        loss_range=(0, np.log(100)),
        runs=runs,
    )


def dense(options):
    model = jb.pacbayes.MLP((784, 128, 10))
    all_bounds("784-128-10", on_mnist(options.mnist, model, 1000, 100, options.runs), False)


def conv(options):
    model = jb.pacbayes.ConvNet((28, 28, 1), 10, channels=(8, 16))
    all_bounds("convolutional", on_mnist(options.mnist, model, 1000, 100, options.runs), False)


JOBS = {job.__name__: job for job in (transport, chain, bounded, dense, conv)} | {"time": times}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=["transport", "chain", "bounded", "time"])
    parser.add_argument("--mnist")
    parser.add_argument("--runs", type=int, default=200, help="on MNIST")
    options = parser.parse_args()
    for job in options.jobs:
        JOBS[job](options)
