"""The bounds that use no metric, on a Gaussian problem."""

import math
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax.scipy.linalg import solve_triangular
from jaxtyping import Array

from .._core import eps, matmul, replace, storable
from ..bounds import (
    B_co,
    BuiltIn,
    Decorrelation,
    HypothesisInformation,
    MutualInformation,
    Params,
    Settings,
    form_of,
)
from ..measures import absolute_divergence, safe_sqrt
from ._form import GaussianForm, Normal, Standard, mean_root, read_normal
from ._problem import GaussianProblem

# log(1 + y) is at most this times the root of y.
_LOG_PER_ROOT = 0.805


@storable("LowerTailInformation")
class LowerTailInformation(BuiltIn):
    """Bu, Zou and Veeravalli's bound for Gaussian mean estimation::

        E gen  <=  sqrt(2 Var(loss(W', Z)) I(W; Z_1))

    W' is an independent copy of W. Squared loss is not subgaussian, but its lower tail is. The
    bound is proved in the manual. That it is exactly theirs is recalled, not checked.
    """

    assumptions: ClassVar = "independent Gaussian samples; squared loss"


class _InformationForm(GaussianForm[B_co]):
    """A bound that is +inf unless I(W; S) is finite."""

    assumptions: ClassVar = "Gaussian data; the loss has one MGF scale at every hypothesis"

    def __check_init__(self) -> None:
        self.scale()

    def scale(self) -> Array:
        return self.problem._need("scale")

    def value(self, standard: Standard, information: Array, params: Params) -> Array:
        raise NotImplementedError

    def __call__(self, params: Params) -> Array:
        finite, noisy = self.standard(chained=False).with_noise()
        value = self.value(noisy, noisy.information(1, 0), params)
        return jnp.where(finite, self.rounded(value), jnp.inf)


@form_of(MutualInformation, GaussianProblem)
class _Mutual(_InformationForm[B_co]):
    def value(self, standard: Standard, information: Array, params: Params) -> Array:
        return self.scale() * safe_sqrt(2 * information / self.problem.n)


@form_of(HypothesisInformation, GaussianProblem)
class _PerHypothesis(_InformationForm[HypothesisInformation]):
    def value(self, standard: Standard, information: Array, params: Params) -> Array:
        if self.bound.absolute:
            # The bound is concave in the divergence, so its mean may stand in.
            root = jnp.sqrt(absolute_divergence(information))
        else:
            least = information * (1 + 16 * eps(information)) - standard.informed.sum() / 2
            root = mean_root(standard.informed / 2, jnp.maximum(least, 0))[0]
            root = jnp.minimum(root, safe_sqrt(information))
        return self.scale() * jnp.sqrt(2 / self.problem.n) * root


@form_of(Decorrelation, GaussianProblem)
class _Decorrelation(_InformationForm[Decorrelation]):
    def given(self, logits: Any, normal: Any) -> Self:
        return replace(self, fixed=read_normal(normal, len(self.problem.mean), definite=True))

    def init(self) -> Params:
        zeros = jnp.zeros_like(self.problem.signal)
        return {} if self.fixed else {"prior_shifts": zeros, "prior_log_variances": zeros}

    def settings(self) -> Settings:
        return super().settings()._replace(steps=300, learning_rate=0.02)

    def value(self, standard: Standard, information: Array, params: Params) -> Array:
        if self.fixed is None:
            excess, overlap = _diagonal_prior_terms(standard, params)
        else:
            excess, overlap = _full_prior_terms(standard, *self._standardized(self.fixed))
        divergence = information + jnp.maximum(excess, 0)
        if not self.bound.relaxed:
            # E log(1 + r) = D + E log(1 + 1 / r), and E r^(-1/2) is a closed form.
            rest = jnp.minimum(math.log(2), _LOG_PER_ROOT * jnp.exp(overlap))
            divergence = jnp.sqrt(divergence + rest)
        return self.bound._combine(self.scale(), self.problem.n, divergence)

    def _standardized(self, prior: Normal) -> tuple[Array, Array]:
        """The prior's mean and a Cholesky factor, in coordinates where W is standard normal."""
        problem, factor = self.problem, Normal(prior.mean, prior.matrix()).factor()
        axes = problem.axes * jnp.hypot(problem.signal, problem.noise)
        # The coordinates may have any units, so each row is scaled before the solve.
        units = jnp.abs(axes).max(1, keepdims=True)
        both = jnp.column_stack([prior.mean - problem.mean, factor])
        both = jnp.linalg.solve(axes / units, both / units)
        return both[:, 0], jnp.linalg.cholesky(matmul(both[:, 1:], both[:, 1:].T))

    def own_prior(self, params: Params) -> dict[str, Array]:
        return self.law(jnp.exp(params["prior_log_variances"] / 2), params["prior_shifts"])


@form_of(LowerTailInformation, GaussianProblem)
class _LowerTail(_Mutual[LowerTailInformation]):
    assumptions: ClassVar = LowerTailInformation.assumptions

    def __init__(self, bound: LowerTailInformation, problem: GaussianProblem) -> None:
        problem._need("lower_scale")
        self.bound, self.problem, self.fixed = bound, problem.per_sample(), None

    def scale(self) -> Array:
        return self.problem._need("lower_scale")


def _diagonal_prior_terms(standard: Standard, params: Params) -> tuple[Array, Array]:
    """The marginal's divergence from a prior with independent axes, and log E r^(-1/2)."""
    shifts, logs = params["prior_shifts"] ** 2, params["prior_log_variances"]
    width = standard.noise**2 + jnp.exp(logs) + standard.informed / 2
    overlap = (jnp.log(2 * standard.noise / width) + logs / 2) / 2 - shifts / (4 * width)
    return jnp.sum(jnp.expm1(-logs) + logs + shifts * jnp.exp(-logs)) / 2, overlap.sum()


def _full_prior_terms(standard: Standard, shift: Array, factor: Array) -> tuple[Array, Array]:
    """The same for the prior N(shift, factor factor^T)."""
    size, logs = len(shift), jnp.log(jnp.diagonal(factor))
    both = jnp.column_stack([shift, jnp.eye(size, dtype=shift.dtype)])
    squares = jnp.square(solve_triangular(factor, both, lower=True)).sum()
    margin = 16 * eps(logs) * (squares + jnp.abs(logs).sum())
    width = matmul(factor, factor.T) + jnp.diag(standard.noise**2 + standard.informed / 2)
    root = jnp.linalg.cholesky(width)
    overlap = jnp.sum((jnp.log(2 * standard.noise) + logs) / 2 - jnp.log(jnp.diagonal(root)))
    overlap -= jnp.square(solve_triangular(root, shift, lower=True)).sum() / 4
    return (squares - size) / 2 + logs.sum() + margin, overlap
