"""A Gaussian prior that the user gives."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import Values, check_finite, is_traced, require
from ._axes import read_semidefinite


class Normal(NamedTuple):
    """A mean [D], and a covariance [D, D] or its diagonal [D]."""

    mean: Values
    covariance: Values

    def matrix(self) -> Array:
        return jnp.diag(self.covariance) if self.covariance.ndim == 1 else self.covariance

    def factor(self) -> Array:
        """The covariance's Cholesky factor, or its diagonal. It holds NaN if there is none."""
        if self.covariance.ndim == 2:
            return jnp.linalg.cholesky(self.covariance)
        return jnp.sqrt(jnp.where(self.covariance > 0, self.covariance, jnp.nan))


def read_normal(normal: tuple[Any, Any] | None, size: int, *, definite: bool) -> Normal:
    """The prior of `Bound.with_prior`, on a problem with `size` coordinates."""
    if normal is None:
        raise ValueError(
            "the hypotheses are continuous, so prior must be a Gaussian: give a dict with its "
            '"mean" and "covariance", or a family that returns one'
        )
    name, (mean, covariance) = "the prior's covariance", normal
    centre = mean + np.zeros(size, mean.dtype) if mean.ndim == 0 else mean
    if centre.shape != (size,) or covariance.shape not in ((), (size,), (size, size)):
        raise ValueError(
            f"prior must have a mean of shape ({size},) and a covariance of shape ({size},) or "
            f"({size}, {size}), or numbers for them, but has {mean.shape} and {covariance.shape}"
        )
    if covariance.ndim < 2:
        covariance = covariance + np.zeros(size, covariance.dtype)
    if not is_traced(normal):
        check_finite(centre, "the prior's mean")
        _check_covariance(np.asarray(covariance, np.float64), name, definite)
    return Normal(centre, covariance)


def _check_covariance(covariance: np.ndarray, name: str, definite: bool) -> None:
    check_finite(covariance, name)
    if covariance.ndim == 1:
        require(covariance >= 0, f"{name} must be positive semidefinite")
        regular = covariance.all()
    else:
        read_semidefinite(covariance, name, len(covariance))
        regular = np.linalg.slogdet(covariance)[0] > 0
    require(regular or not definite, f"{name} is singular, so the divergence from it is infinite")
