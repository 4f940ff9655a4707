"""A real learner on real data."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike
from jaxtyping import Array

from .._core import read_count
from ..descent import GradientDescent
from ..training import TrainingProblem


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
    try:
        from sklearn.datasets import load_digits
    except ImportError as error:
        raise ImportError("this example needs scikit-learn: install jaxbounds[examples]") from error
    images, labels = map(np.asarray, load_digits(return_X_y=True))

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
    # A constant last feature gives each class its bias.
    data = np.pad(images / 16, ((0, 0), (0, 1)), constant_values=1), labels
    options: dict[str, Any] = {"runs": runs, "swaps": swaps, "delta": delta, "replace": replace}
    return TrainingProblem(data, learner, n, loss=loss, loss_range=(0, 1), **options)
