"""Learners that see a sample only through the hypotheses' empirical risks."""

import abc

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from .._core import Values, check_finite, check_law, check_shape, is_traced, read64, storable
from ..measures import normalize, safe_log


class RiskLearner(eqx.Module):
    @abc.abstractmethod
    def _posterior(
        self, risks: Float[Array, "... W"], resolution: Float[Array, "... W"]
    ) -> Float[Array, "... W"]:
        """The law of the output. `resolution` is the rounding error of each risk."""


@storable("Gibbs")
class Gibbs(RiskLearner):
    """The posterior proportional to prior * exp(-beta * empirical risk).

    Args:
        beta: the inverse temperature. It multiplies the mean loss, not the sum.
        prior: a law over the hypotheses; uniform by default.

    >>> problem = jb.FiniteProblem.from_learner(1 - np.eye(2), [0.5, 0.5], 1, jb.learners.Gibbs(1))
    >>> problem.posterior.round(3).tolist()
    [[0.731, 0.269], [0.269, 0.731]]
    """

    beta: Values
    prior: Values | None

    def __init__(self, beta: ArrayLike, *, prior: ArrayLike | None = None) -> None:
        self.beta = read64(beta, "beta", 0)
        check_finite(self.beta, "beta")
        law = None if prior is None else read64(prior, "prior", 1)
        valid = law is None or check_law(law, "prior")
        self.prior = jnp.where(valid, law, jnp.nan) if law is not None and is_traced(law) else law

    def _posterior(self, risks: Array, resolution: Array) -> Array:
        logits = -self.beta * (risks - jax.lax.stop_gradient(risks.min(-1, keepdims=True)))
        if self.prior is not None:
            check_shape(self.prior, risks.shape[-1:], "prior", "an entry for each hypothesis")
            # Adding 0 * prior carries a NaN through.
            logits += jnp.where(self.prior == 0, -jnp.inf, safe_log(self.prior)) + 0 * self.prior
        return jax.nn.softmax(logits)


@storable("ERM")
class ERM(RiskLearner):
    """Empirical risk minimization. Risks that agree within rounding are ties, split evenly.

    >>> problem = jb.FiniteProblem.from_learner(1 - np.eye(2), [0.5, 0.5], 2, jb.learners.ERM())
    >>> problem.posterior.tolist()
    [[1.0, 0.0], [0.5, 0.5], [0.0, 1.0]]
    """

    def _posterior(self, risks: Array, resolution: Array) -> Array:
        best = risks - resolution <= (risks + resolution).min(-1, keepdims=True)
        return normalize(best.astype(risks.dtype))
