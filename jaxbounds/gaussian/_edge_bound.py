"""A theorem's bound on one Gaussian step, and on a geometric series of them."""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from ..measures import ORLICZ_PER_SCALE, safe_sqrt
from ._quadrature import mean_root


class EdgeBound(NamedTuple):
    """An edge of length d and divergence D adds factor E d (sqrt(D + shift) + constant)."""

    factor: float
    shift: float = 0.0
    constant: float = 0.0

    def relaxed(self, length: Array, information: Array) -> Array:
        """The bound by Cauchy-Schwarz, from the root of E d^2 and from E D."""
        return self.factor * length * (safe_sqrt(information + self.shift) + self.constant)

    def step(self, variances: Array, information: Array, slopes: Array) -> Array:
        """The bound where d^2 = sum_j variances_j g_j^2, and E[D | g] = E D + slopes (g^2 - 1).

        Cauchy-Schwarz is applied in two ways, and the smaller result is kept. A metric that mixes
        the axes gives no more: flipping an axis' sign changes neither the law nor D, and the root
        is concave, so the cross terms may be averaged out under it.
        """
        mean, excess = mean_root(variances)
        level = information + self.shift
        plain = safe_sqrt(variances.sum(-1)) * safe_sqrt(level)
        tilted = safe_sqrt(mean) * safe_sqrt(mean * level + jnp.sum(slopes * excess, -1))
        return self.factor * (jnp.minimum(plain, tilted) + self.constant * mean)

    def series(self, length: Array, log_ratio: Any, information: Array, growth: Array) -> Array:
        """All steps i = 0, 1, ..., if each is exp(-log_ratio) times as long as the one before it.

        Step i has information at most `information` + i `growth`. The root is concave, so the
        mean i may stand for all.
        """
        mean_index = 1 / jnp.expm1(log_ratio)
        return self.relaxed(length * (1 + mean_index), information + growth * mean_index)


DONSKER_VARADHAN = EdgeBound(math.sqrt(2))


def orlicz_edge(sharp: bool, shift: float, constant: float) -> EdgeBound:
    """The bound under the psi_2 metric, with the printed extra sqrt(2) unless it is sharp."""
    return EdgeBound(ORLICZ_PER_SCALE * (1 if sharp else math.sqrt(2)), shift, constant)
