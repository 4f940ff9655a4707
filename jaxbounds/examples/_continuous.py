"""The literature's examples, whose mutual information is infinite."""

import math

from jax.typing import ArrayLike

from .._core import check_nonnegative, read
from ..bounds import Problem
from ..circle import CircleProblem
from ..gaussian import GaussianProblem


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
