"""The bounds that use no metric, on a Gaussian problem."""

import math
from typing import ClassVar

import jax.numpy as jnp
from jaxtyping import Array

from .._core import eps, storable
from ..bounds import (
    Bound,
    BuiltIn,
    Decorrelation,
    HypothesisInformation,
    MutualInformation,
    Params,
    form_of,
)
from ..measures import absolute_divergence, safe_sqrt
from ._form import GaussianForm, Standard
from ._problem import GaussianProblem
from ._quadrature import mean_root

# log(1 + y) is at most this times the root of y.
_LOG_PER_ROOT = 0.805


@storable("LowerTailInformation")
class LowerTailInformation(BuiltIn):
    """Bu, Zou and Veeravalli's bound for Gaussian mean estimation::

        E gen  <=  sqrt(2 Var(loss(W', Z)) I(W; Z_1))

    W' is an independent copy of W. Squared loss is not subgaussian, but its lower tail is.
    """

    assumptions: ClassVar = "independent Gaussian samples; squared loss"


class _Informed(GaussianForm):
    """A bound that is +inf unless I(W; S) is finite."""

    assumptions: ClassVar = "Gaussian data; the loss has one MGF scale at every hypothesis"

    def __init__(self, bound: Bound, problem: GaussianProblem) -> None:
        if problem.scale is None:
            raise ValueError("squared loss is not subgaussian; for a loss that is, pass scale=")
        self.bound, self.problem = bound, problem

    def value(self, standard: Standard, information: Array, params: Params) -> Array:
        raise NotImplementedError

    def __call__(self, params: Params) -> Array:
        finite, noisy = self.standard(chained=False).noisy()
        value = self.value(noisy, noisy.information(1, 0), params)
        return jnp.where(finite, self.rounded(value), jnp.inf)


@form_of(MutualInformation, GaussianProblem)
class _Mutual(_Informed):
    def value(self, standard: Standard, information: Array, params: Params) -> Array:
        return self.problem.scale * safe_sqrt(2 * information / self.problem.n)


@form_of(HypothesisInformation, GaussianProblem)
class _PerHypothesis(_Informed):
    def value(self, standard: Standard, information: Array, params: Params) -> Array:
        if self.bound.absolute:
            # The bound is concave in the divergence, so its mean may stand in.
            root = jnp.sqrt(absolute_divergence(information))
        else:
            least = information * (1 + 16 * eps(information)) - standard.informed.sum() / 2
            root = mean_root(standard.informed / 2, jnp.maximum(least, 0))[0]
            root = jnp.minimum(root, safe_sqrt(information))
        return self.problem.scale * jnp.sqrt(2 / self.problem.n) * root


@form_of(Decorrelation, GaussianProblem)
class _Decorrelation(_Informed):
    learning_rate: ClassVar = 0.02

    def init(self) -> Params:
        zeros = jnp.zeros_like(self.problem.signal)
        return {"prior_shifts": zeros, "prior_log_variances": zeros}

    def steps(self) -> int:
        return 300

    def value(self, standard: Standard, information: Array, params: Params) -> Array:
        shifts, logs = params["prior_shifts"] ** 2, params["prior_log_variances"]
        divergence = information + jnp.sum(jnp.expm1(-logs) + logs + shifts * jnp.exp(-logs)) / 2
        if not self.bound.relaxed:
            # E log(1 + r) = D + E log(1 + 1 / r), and E r^(-1/2) is a closed form.
            width = standard.noise**2 + jnp.exp(logs) + standard.informed / 2
            overlap = (jnp.log(2 * standard.noise / width) + logs / 2) / 2 - shifts / (4 * width)
            rest = jnp.minimum(math.log(2), _LOG_PER_ROOT * jnp.exp(overlap.sum()))
            divergence = jnp.sqrt(divergence + rest)
        return self.bound._combine(self.problem.scale, self.problem.n, divergence)

    def prior(self, params: Params) -> dict[str, Array]:
        return self.law(jnp.exp(params["prior_log_variances"] / 2), params["prior_shifts"])


@form_of(LowerTailInformation, GaussianProblem)
class _LowerTail(_Informed):
    assumptions: ClassVar = ""

    def __init__(self, bound: Bound, problem: GaussianProblem) -> None:
        if problem.lower_scale is None:
            raise ValueError("it is known for mean estimation only")
        self.bound, self.problem = bound, problem.per_sample()

    def value(self, standard: Standard, information: Array, params: Params) -> Array:
        return self.problem.lower_scale * safe_sqrt(2 * information)
