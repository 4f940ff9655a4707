"""The two increment conditions, as one change-of-measure inequality.

Let Y be centred with scale 1, and g = Y / factor. Under either condition, for every c > 0::

    E exp((g - offset(c)) / slope(c))  <=  moment

With an Orlicz norm this is the tangent g <= slope |g|^p + offset at c, and the moment is 2. With an
MGF scale it is the definition, for p = 2, factor = sqrt 2 and a moment of 1.
"""

import dataclasses
import math

import jax.numpy as jnp
from jaxtyping import Array

from ..measures import safe_power


@dataclasses.dataclass(frozen=True)
class Increments:
    order: float
    factor: float
    log_moment: float
    words: str

    def tangent(self, c: Array) -> tuple[Array, Array]:
        """The slope and the offset."""
        return c ** (1 - self.order) / self.order, (1 - 1 / self.order) * c

    def mean_of_g(self, divergence: Array) -> Array:
        """The most that g can average under a law with this divergence from its own."""
        return safe_power(divergence + self.log_moment, 1 / self.order)

    def maximum(self, count: Array) -> Array:
        """The most that the largest of `count` variables of scale 1 can average."""
        return jnp.where(count > 1, self.factor * self.mean_of_g(jnp.log(count)), 0)


def increments_of(p: float | None) -> Increments:
    if p is None:
        words = "a centred process with log E exp(s (X_u - X_v)) <= s^2 metric[u, v]^2 / 2"
        return Increments(2.0, math.sqrt(2), 0.0, words)
    words = f"a centred process with E exp((|X_u - X_v| / metric[u, v])^{p:g}) <= 2"
    return Increments(p, 1.0, math.log(2), words)
