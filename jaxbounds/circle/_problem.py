"""A Gaussian process on the unit circle, and a choice that sometimes is its maximizer."""

import math
from typing import Any, Self

import numpy as np
from jax.typing import ArrayLike

from .._core import Flag, Values, read64, replace, require, storable, to_numpy
from ..bounds import Problem


@storable("CircleProblem")
class CircleProblem(Problem):
    """X_t = <t, G> for unit vectors t, with G standard normal in the plane, and gen(w, G) = X_w.

    W is the maximizer with probability `epsilon`, and otherwise is uniform.
    """

    epsilon: Values

    def __init__(self, epsilon: ArrayLike) -> None:
        self.epsilon = read64(epsilon, "epsilon", 0)
        self._valid()

    def true_gap(self, *, absolute: bool = False) -> Any:
        """The exact E X_W, or with `absolute` the exact E abs(X_W)."""
        blind = math.sqrt(2 / math.pi) if absolute else 0
        return self.epsilon * math.sqrt(math.pi / 2) + (1 - self.epsilon) * blind

    def _valid(self) -> Flag:
        return require((self.epsilon >= 0) & (self.epsilon <= 1), "epsilon must lie in [0, 1]")

    def _for_certificate(self) -> Self:
        return replace(self, epsilon=np.asarray(to_numpy(self.epsilon), np.float64))
