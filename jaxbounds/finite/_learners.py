"""Learners that see a sample only through the hypotheses' empirical risks."""

import abc
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._core import (
    Labels,
    Values,
    check_finite,
    check_law,
    check_shape,
    eps,
    names_of,
    namespace,
    order_of,
    read64,
    replace,
    storable,
)
from ..measures import normalize, or_nan, without_gradient


def comparable_losses(losses: Values, dtype: Any = None) -> tuple[Values, Values]:
    """Losses [sample, hypothesis], less what all hypotheses share, and the rounding error of each.

    The means of the two over a sample are the arguments of a learner's `_posterior`. Pass the
    losses in the dtype that they came in. The results have `dtype`, by default the same, and
    concrete losses stay in NumPy.
    """
    xp, given = namespace(losses), eps(losses)
    dtype = np.dtype(dtype or losses.dtype)
    losses = xp.asarray(losses, max(losses.dtype, dtype, key=lambda each: each.itemsize))
    # The point of the losses' range that is nearest 0: subtracting it makes no entry larger.
    shared = xp.clip(0, losses.min(-1, keepdims=True), losses.max(-1, keepdims=True))
    excess = losses - without_gradient(shared)
    # A table written in decimals is off by eps times its size. That counts only up to a multiple
    # of the excess, so that a large offset cannot turn exact differences into ties.
    written = 4 * given * xp.minimum(xp.abs(losses), 16 * xp.abs(excess))
    errors = written + 4 * float(np.finfo(dtype).eps) * xp.abs(excess)
    return excess.astype(dtype), without_gradient(errors).astype(dtype)


class RiskLearner(eqx.Module):
    @abc.abstractmethod
    def _posterior(self, risks: Values, resolution: Values) -> Values:
        """The law [..., W] of the output, in NumPy if nothing is traced.

        `resolution` is the rounding error of each risk; see `comparable_losses`.
        """

    def _in_order_of(self, labels: Labels, other: str) -> Self:
        """The learner for hypotheses with `labels` (or None), those of the argument `other`."""
        return self


@storable("Gibbs")
class Gibbs(RiskLearner):
    """The posterior proportional to prior * exp(-beta * empirical risk).

    Args:
        beta: the inverse temperature. It multiplies the mean loss, not the sum.
        prior: a law over the hypotheses; uniform by default. A pandas Series is matched to a
            DataFrame of losses by its labels.

    >>> loss = [[0, 1], [0.5, 0.5], [1, 0]]  # [hypothesis, sample]
    >>> problem = jb.FiniteProblem.from_learner(loss, [0.7, 0.3], 1, jb.learners.Gibbs(1))
    >>> problem.posterior.round(2).tolist()
    [[0.51, 0.31, 0.19], [0.19, 0.31, 0.51]]
    """

    beta: Values
    prior: Values | None
    # The labels of a prior that was a pandas Series.
    _labels: Labels = eqx.field(default=None, static=True, repr=False)

    def __init__(self, beta: ArrayLike, *, prior: ArrayLike | None = None) -> None:
        self.beta = read64(beta, "beta", 0)
        check_finite(self.beta, "beta")
        law = None if prior is None else read64(prior, "prior", 1)
        self.prior = None if law is None else or_nan(check_law(law, "prior"), law)
        self._labels = names_of(prior)

    def _in_order_of(self, labels: Labels, other: str) -> Self:
        order = order_of(self._labels, labels, "prior", other)
        prior: Any = self.prior
        return self if order is None else replace(self, prior=prior[order], _labels=labels)

    def _posterior(self, risks: Values, resolution: Values) -> Values:
        xp = namespace(self, risks)
        excess = xp.asarray(risks - without_gradient(risks.min(-1, keepdims=True)))
        logits = -xp.asarray(self.beta) * excess
        if self.prior is not None:
            check_shape(self.prior, risks.shape[-1:], "prior", "an entry for each hypothesis")
            own = namespace(self.prior)
            logs = own.log(own.where(self.prior == 0, 1, self.prior))
            logits = logits + own.where(self.prior == 0, -own.inf, logs)
        if xp is jnp:
            return jax.nn.softmax(logits)
        return normalize(np.exp(logits - logits.max(-1, keepdims=True)))


@storable("ERM")
class ERM(RiskLearner):
    """Empirical risk minimization. Risks that agree within rounding are ties, split evenly.

    The tolerance follows the differences between the hypotheses' losses, not their size: it is at
    most 70 ``eps`` of the table's dtype times the excess over the least loss on each sample.

    >>> loss = [[0, 1], [1, 0], [1, 0.5]]  # [hypothesis, sample]
    >>> jb.FiniteProblem.from_learner(loss, [0.7, 0.3], 2, jb.learners.ERM()).posterior.tolist()
    [[1.0, 0.0, 0.0], [0.5, 0.5, 0.0], [0.0, 1.0, 0.0]]
    """

    def _posterior(self, risks: Values, resolution: Values) -> Values:
        best = risks - resolution <= (risks + resolution).min(-1, keepdims=True)
        return normalize(best.astype(risks.dtype))
