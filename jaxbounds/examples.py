"""Named problems to try the bounds on."""

import itertools
import math
from functools import lru_cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike
from jaxtyping import Array

from ._core import check_nonnegative, compiled, float64, matmul, read, read_count
from .bounds import Problem
from .circle import CircleProblem
from .descent import GradientDescent
from .finite import ERM, FiniteProblem, Gibbs
from .gaussian import GaussianProblem
from .measures import scale_of
from .sampled import SampledProblem
from .training import TrainingProblem

__all__ = ["circle", "finite", "gaussian_mean", "langevin", "network", "stumps"]

FINITE_NAMES = ("mean-gibbs", "mean-erm", "threshold-erm", "mode-erm", "median-gibbs")


def finite(name: str, n: int | None = None) -> FiniteProblem:
    """A named finite problem, at its usual sample size unless `n` is given.

    =================  =======================================  ===============  ==
    name               hypotheses and loss                      learner          n
    =================  =======================================  ===============  ==
    ``mean-gibbs``     24 means of a coin, squared loss         Gibbs, beta 30   30
    ``mean-erm``       the same                                 ERM              30
    ``threshold-erm``  4 thresholds on 3 points, 0-1 loss       ERM              8
    ``mode-erm``       4 modes of a die, 0-1 loss               ERM              12
    ``median-gibbs``   16 medians of a die, absolute loss       Gibbs, beta 20   10
    =================  =======================================  ===============  ==

    >>> print(f"{jb.examples.finite('mode-erm').true_gap():.6f}")
    0.148967
    """
    faces = np.arange(4)
    match name:
        case "mean-gibbs" | "mean-erm":
            loss, p_z = (np.linspace(0, 1, 24)[:, None] - np.arange(2)) ** 2, [0.7, 0.3]
            usual, learner = 30, Gibbs(30) if name == "mean-gibbs" else ERM()
        case "threshold-erm":
            x, y = np.divmod(np.arange(6), 2)
            positive = np.array([0.2, 0.45, 0.8])[x]
            loss, p_z = (x >= faces[:, None]) != y, np.where(y, positive, 1 - positive) / 3
            usual, learner = 8, ERM()
        case "mode-erm":
            loss, p_z, usual, learner = 1 - np.eye(4), [0.3, 0.27, 0.23, 0.2], 12, ERM()
        case "median-gibbs":
            loss, p_z = abs(np.linspace(0, 3, 16)[:, None] - faces), [0.3, 0.25, 0.25, 0.2]
            usual, learner = 10, Gibbs(20)
        case _:
            raise ValueError(f"name must be one of {', '.join(FINITE_NAMES)}, but is {name!r}")
    return FiniteProblem.from_learner(loss, np.array(p_z), usual if n is None else n, learner)


def gaussian_mean(
    n: ArrayLike = 100,
    *,
    variance: ArrayLike = 1.0,
    beta: ArrayLike = math.inf,
    noise: ArrayLike = 0.0,
) -> GaussianProblem:
    """The mean of n Gaussian samples, under squared loss. E gen = 2 variance / n.

    With `beta` or `noise` the learner is random; see :meth:`GaussianProblem.mean_estimation`.

    >>> problem = jb.examples.gaussian_mean(n=100)
    >>> print(problem.true_gap(), problem.mutual_information())
    0.02 inf
    """
    check_nonnegative(read(variance, "variance", 0), "variance")
    return GaussianProblem.mean_estimation(variance, n, beta=beta, noise=noise)


def circle(epsilon: ArrayLike = 0.05) -> Problem:
    """The process X_t = <t, G> on the unit circle, with G standard normal in the plane.

    W is its maximizer with probability `epsilon`, and otherwise is uniform. Here E gen is
    E X_W = epsilon sqrt(pi / 2). The example is from Asadi, Abbe and Verdu (2018).

    >>> print(f"{jb.examples.circle(epsilon=0.05).true_gap():.5f}")
    0.06267
    """
    return CircleProblem(epsilon)


def stumps(
    n: int = 200,
    beta: ArrayLike = 100.0,
    *,
    thresholds: int = 4,
    draws: int = 10_000,
    delta: float | None = 0.05,
) -> SampledProblem:
    """A Gibbs learner over decision stumps, on scikit-learn's breast cancer data.

    The law of a sample is uniform over the 569 patients, and the loss is 0-1. A stump compares one
    of the 30 features with one of its quantiles, in either direction. The law is known, so the
    metric and the scales are the least MGF scales under it. It needs scikit-learn.

    Args:
        n: the sample size.
        beta: the inverse temperature, which multiplies the empirical risk.
        thresholds: the quantiles of each feature. There are 60 stumps for each.
        draws, delta: as for :class:`~jaxbounds.SampledProblem`.

    >>> jb.examples.stumps().metric.shape
    (240, 240)
    """
    size, learner = read_count(n, "n"), Gibbs(beta)
    errors, scales, metric = _tables(read_count(thresholds, "thresholds"))
    patients = len(errors)

    def risks(key: Array) -> Array:
        chosen = jax.random.randint(key, (size,), 0, patients)
        return matmul(jnp.zeros(patients).at[chosen].add(1), jnp.asarray(errors)) / size

    return SampledProblem(
        risks,
        lambda seen: learner._posterior(seen, 0 * seen),
        size,
        metric=metric,
        scales=scales,
        gap=lambda seen, posterior: matmul(posterior, errors.mean(0) - seen),
        draws=draws,
        delta=delta,
    )


@lru_cache(maxsize=2)
def _tables(thresholds: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each stump's loss on each patient [Z, W], the stumps' scales, and their metric."""
    features, labels = _data_set("load_breast_cancer")
    cuts = np.quantile(features, np.arange(1, thresholds + 1) / (thresholds + 1), axis=0)
    above = (features[:, None] > cuts).reshape(len(labels), -1)
    errors = (np.hstack([above, ~above]) != labels[:, None]).astype(float)

    # A stump's own scale is its distance from one that never errs.
    table = np.pad(errors, ((0, 0), (0, 1)))
    worse = table.T @ (1 - table)
    # A difference of two losses is 1, -1 or 0, so two counts give its law. Many pairs share them.
    counts = np.sort(np.stack([worse, worse.T], -1)).reshape(-1, 2)
    counts, pairs = np.unique(counts, axis=0, return_inverse=True)
    laws = np.column_stack([counts, len(labels) - counts.sum(1)]) / len(labels)
    with float64():
        distances = np.asarray(_difference_scales(jnp.asarray(laws)))[pairs].reshape(worse.shape)
    return errors, distances[:-1, -1], distances[:-1, :-1]


@compiled
def _difference_scales(laws: Array) -> Array:
    values = jnp.array([1, -1, 0], laws.dtype)
    blocks = jnp.pad(laws, ((0, -len(laws) % 64), (0, 0)), "edge").reshape(-1, 64, 3)
    return jax.lax.map(jax.vmap(lambda law: scale_of(values, law)), blocks).ravel()


def langevin(
    n: int = 1000,
    *,
    steps: int = 1000,
    batch_size: int | None = 50,
    rate: ArrayLike = 0.3,
    decay: ArrayLike = 0.01,
    noise: Any = 0.0245,
    runs: int | None = None,
    swaps: int | None = None,
    delta: float | None = 0.05,
    replace: bool = False,
) -> TrainingProblem:
    """A linear classifier of scikit-learn's handwritten digits, trained by Langevin dynamics.

    A sample is n of the 1797 images, with pixels in [0, 1], and the rest are fresh. The weights
    start at 0. The objective is cross-entropy plus ``decay / 2`` times the squared weights, and the
    loss is 0-1. It needs scikit-learn.

    Args:
        n: the sample size.
        steps, batch_size, noise: as for :class:`~jaxbounds.learners.GradientDescent`. A batch is
            at most the whole sample.
        rate: the step size of SGD.
        decay: the weight decay.
        runs, swaps, delta, replace: as for :class:`~jaxbounds.TrainingProblem`.

    >>> problem = jb.examples.langevin()
    >>> problem.n, problem.learner.steps
    (1000, 1000)
    """

    def objective(weights: Array, example: tuple[Array, Array]) -> Array:
        fit = optax.softmax_cross_entropy_with_integer_labels(weights @ example[0], example[1])
        return fit + decay / 2 * jnp.sum(weights**2)  # pyright: ignore[reportOperatorIssue]

    def loss(weights: Array, example: tuple[Array, Array]) -> Array:
        return jnp.argmax(weights @ example[0]) != example[1]

    learner = GradientDescent(
        lambda key: jnp.zeros((10, 65)),
        objective,
        optimizer=optax.sgd(rate),  # pyright: ignore[reportArgumentType]
        steps=steps,
        batch_size=batch_size and min(read_count(batch_size, "batch_size"), read_count(n, "n")),
        noise=noise,
    )
    options: dict[str, Any] = {"runs": runs, "swaps": swaps, "delta": delta, "replace": replace}
    return TrainingProblem(_digits(), learner, n, loss=loss, loss_range=(0, 1), **options)


def network(
    n: int = 400,
    *,
    hidden: int = 16,
    decay: ArrayLike = 0.005,
    most: float | None = math.log(100),
    runs: int | None = None,
    delta: float | None = 0.05,
) -> TrainingProblem:
    """A small network for scikit-learn's handwritten digits, trained by Adam with no noise.

    A sample is n of the 1797 images. Every run starts from the same weights, and takes 80 steps on
    its whole sample, at a rate that falls from 0.1 along a cosine. The objective is cross-entropy
    plus ``decay / 2`` times the squared weights. It needs scikit-learn.

    Args:
        n: the sample size.
        hidden: the number of tanh units. With 0 the model is linear.
        decay: the weight decay.
        most: the loss is the cross-entropy, cut at this value. None leaves it with no upper end.
        runs, delta: as for :class:`~jaxbounds.TrainingProblem`.

    >>> jb.examples.network().loss_range[1] == np.log(100).item()
    True
    """
    sizes = (65, hidden, 10) if read_count(hidden, "hidden", 0) else (65, 10)
    rng = np.random.default_rng(0)
    first = [rng.normal(size=(a, b)) / math.sqrt(a) for a, b in itertools.pairwise(sizes)]

    def entropy(weights: list[Array], example: tuple[Array, Array]) -> Array:
        logits = example[0] @ weights[0]
        logits = jnp.tanh(logits) @ weights[1] if hidden else logits
        return jnp.asarray(optax.softmax_cross_entropy_with_integer_labels(logits, example[1]))

    def objective(weights: list[Array], example: tuple[Array, Array]) -> Array:
        return entropy(weights, example) + decay / 2 * sum(jnp.sum(w**2) for w in weights)  # pyright: ignore[reportOperatorIssue]

    def loss(weights: list[Array], example: tuple[Array, Array]) -> Array:
        return jnp.clip(entropy(weights, example), 0, most)

    # eps_root keeps the gradient in `decay` finite where a pixel is always blank.
    optimizer = optax.adam(optax.cosine_decay_schedule(0.1, 80), eps_root=1e-16)
    learner = GradientDescent(lambda key: first, objective, optimizer=optimizer, steps=80)
    options: dict[str, Any] = {"loss_range": (0, most), "runs": runs, "delta": delta}
    return TrainingProblem(_digits(), learner, n, loss=loss, **options)


def _digits() -> tuple[np.ndarray, np.ndarray]:
    """Pixels in [0, 1], with a constant last feature that gives each unit its bias."""
    images, labels = _data_set("load_digits")
    return np.pad(images / 16, ((0, 0), (0, 1)), constant_values=1), labels


def _data_set(loader: str) -> tuple[np.ndarray, np.ndarray]:
    """The features and the labels of one of the data sets that come with scikit-learn."""
    try:
        import sklearn.datasets
    except ImportError as error:
        raise ImportError("this example needs scikit-learn: install jaxbounds[examples]") from error
    return getattr(sklearn.datasets, loader)(return_X_y=True)
