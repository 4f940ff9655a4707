"""Generalization bounds for stable learners, whose loss need not be bounded."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from .._core import (
    Flag,
    Values,
    check_nonnegative,
    check_positive,
    namespace,
    or_inf,
    read,
    read64,
    require,
)
from ._deviation import read_budget, read_n
from ._gap import bias_bound, gap_bound
from ._sizes import cast_sizes, common_dtype
from ._source import Independent

_METHODS = ("test_point", "subgaussian", "chernoff")
_CONSTANTS = ("train_lipschitz", "test_lipschitz", "train_offset", "test_offset")


class Stability(eqx.Module):
    """How far a learner's loss can move, and the bounds on its gap that follow.

    Moving one of the n iid training points by a distance d changes the loss at any test point by at
    most train_offset + train_lipschitz d. Moving the test point changes it by at most
    test_offset + test_lipschitz d. The gap is the risk minus the training loss. The learner is
    deterministic, or its loss is averaged over its randomness; it need not be symmetric. The
    constants are fixed before the data, so a penalty may be tuned on the bound, which uses none.

    Example:
        >>> c = jb.concentration
        >>> print(f"{c.Stability.sample_mean(n=100).radius(c.Gaussian(), delta=0.05):.2f}")
        1.05
    """

    n: Values
    train_lipschitz: Values
    test_lipschitz: Values
    train_offset: Values
    test_offset: Values

    def __init__(
        self,
        *,
        n: ArrayLike,
        train_lipschitz: ArrayLike,
        test_lipschitz: ArrayLike,
        train_offset: ArrayLike = 0.0,
        test_offset: ArrayLike = 0.0,
    ):
        self.n = read64(n, "n", ndim=0)
        values = train_lipschitz, test_lipschitz, train_offset, test_offset
        for name, value in zip(_CONSTANTS, values, strict=True):
            setattr(self, name, read64(value, name, ndim=0))
        self._valid()

    @classmethod
    def total(cls, beta: ArrayLike, *, n: ArrayLike) -> "Stability":
        """Total Lipschitz stability (equation 24): one constant for training and test points."""
        beta = _constant(beta, "beta")
        return cls(n=n, train_lipschitz=beta, test_lipschitz=beta)

    @classmethod
    def sample_mean(cls, *, n: ArrayLike, lipschitz: ArrayLike = 1.0) -> "Stability":
        """The sample mean w, under a loss that is a `lipschitz`-Lipschitz function of w - z."""
        lipschitz = _constant(lipschitz, "lipschitz")
        return cls(n=n, train_lipschitz=lipschitz / read_n(n)[1], test_lipschitz=lipschitz)

    @classmethod
    def regularized_erm(
        cls,
        *,
        n: ArrayLike,
        penalty: ArrayLike,
        gradient_bound: ArrayLike,
        test_lipschitz: ArrayLike | Callable[[Any], ArrayLike],
        test_offset: ArrayLike | Callable[[Any], ArrayLike] = 0.0,
        gradient_lipschitz: ArrayLike | None = None,
    ) -> "Stability":
        """The minimizer of the mean of a convex loss plus penalty norm(w)**2 / 2.

        Args:
            n: The number of training points.
            penalty: The weight of the penalty.
            gradient_bound: G, the loss's Lipschitz constant in w. The learner's w lies in the ball
                of radius G / penalty, and train_offset is 2 G**2 / (penalty n).
            test_lipschitz: Its value for every w in that ball, or a function of the radius.
            test_offset: Likewise.
            gradient_lipschitz: H, if the loss's gradient in w is H-Lipschitz in the data point.
                Then train_lipschitz = G H / (penalty n) replaces train_offset. The hinge and the
                absolute loss have no such H.
        """
        penalty, bound = read64(penalty, "penalty", 0), _constant(gradient_bound, "gradient_bound")
        penalty = namespace(penalty).where(check_positive(penalty, "penalty"), penalty, np.nan)
        ball = bound / penalty
        step, smooth = ball / read_n(n)[1], gradient_lipschitz is not None
        slope = _constant(gradient_lipschitz, "gradient_lipschitz") if smooth else 0.0
        return cls(
            n=n,
            train_lipschitz=slope * step,
            train_offset=0.0 if smooth else 2 * bound * step,
            test_lipschitz=test_lipschitz(ball) if callable(test_lipschitz) else test_lipschitz,
            test_offset=test_offset(ball) if callable(test_offset) else test_offset,
        )

    @property
    def gap_lipschitz(self) -> Values:
        """2 train_lipschitz + test_lipschitz / n: Lemma 3, with (2 + 1 / n) beta for its 3 beta.

        Moving a training point by d moves the gap by at most gap_offset + gap_lipschitz d.
        """
        return 2 * self.train_lipschitz + self.test_lipschitz / self.n

    @property
    def gap_offset(self) -> Values:
        """2 train_offset + test_offset / n."""
        return 2 * self.train_offset + self.test_offset / self.n

    def expected_gap(self, space: Independent) -> Array:
        """A bound on abs(E gap), in place of Lemma 2, which is false as printed.

        With m the mean distance, it is the smaller of train_offset + train_lipschitz m and
        test_offset + test_lipschitz m. On a space from samples it holds with that space's
        confidence.
        """
        dtype = common_dtype(self, _read_space(space))
        return bias_bound(*cast_sizes((self, space), dtype))

    def radius(self, space: Independent, *, delta: ArrayLike, method: str | None = None) -> Array:
        """A value that the gap exceeds with probability at most `delta`, which may be an array.

        With m the mean distance, a the smaller of the subgaussian diameter and half the metric
        diameter, and L = log(1 / delta), the methods are these. The default is the best.

        * "test_point": test_offset + test_lipschitz (m + a sqrt(2 L / n)). This is the repair of
          Theorem 2, and holds for any learner.
        * "subgaussian": expected_gap + (gap_offset / 2 + gap_lipschitz a) sqrt(2 n L).
        * "chernoff": the same from the exact log-MGF, which also covers sub-exponential data.
        """
        valid, budget = read_budget(delta, 1, _read_space(space)._spent())
        return self._bound(space, budget, read(delta, "delta"), valid, method, inverse=True)

    def tail_probability(
        self, space: Independent, gap: ArrayLike, *, method: str | None = None
    ) -> Array:
        """A bound on the probability of a gap above `gap`, which may be an array. See `radius`."""
        gap = read(gap, "gap")
        valid = check_nonnegative(gap, "gap")
        return self._bound(_read_space(space), gap, gap, valid, method, inverse=False)

    def _valid(self) -> Flag:
        valid = read_n(self.n)[0]
        for name in _CONSTANTS:
            valid &= check_nonnegative(getattr(self, name), name)
        return valid

    def _bound(
        self, space: Any, given: Values, like: Values, valid: Flag, method: Any, inverse: bool
    ) -> Array:
        if method is not None and method not in _METHODS:
            raise ValueError(f"method must be one of {_METHODS}, but is {method!r}")
        dtype, methods = common_dtype(self, space, like), (method,) if method else _METHODS
        stability, space = cast_sizes((self, space), dtype)
        value, metric = gap_bound(stability, space, jnp.asarray(given, dtype), methods, inverse)
        valid &= require(metric, "the space's distances must obey the triangle inequality")
        return or_inf(valid, value)


def _constant(value: Any, name: str) -> Values:
    constant = read64(value, name, ndim=0)
    return namespace(constant).where(check_nonnegative(constant, name), constant, np.nan)


def _read_space(space: Any) -> Independent:
    if not isinstance(space, Independent):
        raise ValueError(f"space must give iid draws, as Gaussian() does: {type(space).__name__}")
    return space
