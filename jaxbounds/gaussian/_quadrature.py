"""The mean root of a Gaussian quadratic form, from above.

sqrt(q) is the integral over log t of (1 - exp(-t q)) / sqrt(4 pi t). By Poisson summation the
trapezoid rule on the whole line errs by at most 3.3e-7 of it, for every q. In place of
1 - exp(-t q), nodes below the table take t q and nodes above it 1. That gives a function
f(q) >= sqrt(q) whose Gaussian moments are closed forms.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import matmul, tiny
from ..measures import safe_divide, safe_sqrt

_STEP = 0.75
_NODES = np.exp(_STEP * np.arange(-12, 21))
_FACTOR = (1 + 1e-6) * _STEP / math.sqrt(4 * math.pi)
_BELOW = _FACTOR * math.sqrt(_NODES[0]) / math.expm1(_STEP / 2)
_ABOVE = _FACTOR / math.sqrt(_NODES[-1]) / math.expm1(_STEP / 2)


def mean_root(variances: Array, offset: Any = 0.0) -> tuple[Array, Array]:
    """E f(q) and each E f(q) (g_j^2 - 1), for q = offset + sum_j variances_j g_j^2.

    The g_j are independent and standard normal, and f(q) >= sqrt(q). Leading axes are batched.
    """
    nodes = jnp.asarray(_NODES, variances.dtype)
    weights = _FACTOR / jnp.sqrt(nodes)
    total = variances.sum(-1, keepdims=True) + offset
    total += jnp.where(total > 0, tiny(total), 0)
    parts = safe_divide(variances, total)
    rates = 2 * parts[..., None] * nodes
    log_laplace = -jnp.log1p(rates).sum(-2) / 2 - nodes * safe_divide(offset + 0 * total, total)
    mean = _BELOW + _ABOVE - matmul(jnp.expm1(log_laplace), weights)
    tilts = jnp.exp(log_laplace)[..., None, :] * rates / (1 + rates)
    excess = 2 * _BELOW * parts + matmul(tilts, weights)
    return safe_sqrt(total[..., 0]) * mean, safe_sqrt(total) * excess
