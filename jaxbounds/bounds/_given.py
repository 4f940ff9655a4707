"""Reading the prior that a user gives: a law, a Gaussian, or a family that returns either."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import LAW_TOLERANCE, Values, check_law, is_traced, namespace, read64
from ..measures import in_one_order

# A Gaussian's mean and covariance.
Normal = tuple[Values, Values]


def read_prior(prior: Any) -> tuple[Values | None, Normal | None]:
    """A fixed prior as logits, or as a Gaussian. A pair of numbers may be either, and is both."""
    normal = _read_normal(prior)
    if normal is not None and not _could_be_law(prior, normal):
        return None, normal
    law = read64(prior, "prior", 1)
    xp, valid = namespace(law), check_law(law, "prior")
    logits = xp.where(law > 0, xp.log(xp.where(law > 0, law, 1)), -xp.inf)
    return xp.where(valid, logits, xp.nan), normal


def read_family(family: Any) -> Any:
    """The family with its Python floats as arrays, so that they are learnt too."""
    return jax.tree.map(lambda x: np.asarray(x) if isinstance(x, float) else x, family)


def call_family(family: Any) -> tuple[Array | None, Normal | None]:
    """What a family gives now, as `read_prior` would return it."""
    try:
        value = family()
        normal = _read_normal(value)
        is_logits = normal is None or (isinstance(value, tuple) and not any(map(np.ndim, normal)))
        return jnp.asarray(value) * 1.0 if is_logits else None, normal
    except TypeError as error:
        raise ValueError(
            f"prior must return an array of logits when called with no arguments: {error}"
        ) from error


def check_logits(logits: Values | None, size: int, shape: tuple[int, ...] = ()) -> Values:
    """The logits of a prior on `size` hypotheses. They may also have `shape`."""
    if logits is None:
        raise ValueError(
            "the hypotheses are finitely many, so prior must be a law over them, which sums to "
            "1, or a family that returns logits"
        )
    if logits.shape not in ((size,), shape or None):
        raise ValueError(
            f"prior must have shape {(size,)} (an entry for each hypothesis), but has "
            f"{logits.shape}"
        )
    if not is_traced(logits) and not np.isfinite(np.asarray(logits).max()):
        raise ValueError("prior must give logits with no NaN or +inf, and not all -inf")
    return logits


def _read_normal(prior: Any) -> Normal | None:
    if isinstance(prior, Mapping):
        if set(prior) != {"mean", "covariance"}:
            raise ValueError(f'a Gaussian prior has "mean" and "covariance", not {list(prior)}')
        prior = prior["mean"], prior["covariance"]
    if not (isinstance(prior, tuple) and len(prior) == 2):
        return None
    mean, covariance = in_one_order(mean=(prior[0], 0), covariance=(prior[1], 0, 1))
    return read64(mean, "the prior's mean"), read64(covariance, "the prior's covariance")


def _could_be_law(prior: Any, normal: Normal) -> bool:
    if isinstance(prior, Mapping) or any(x.ndim for x in normal):
        return False
    return is_traced(normal) or (min(normal) >= 0 and abs(sum(normal) - 1) <= LAW_TOLERANCE)
