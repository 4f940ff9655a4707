"""Generalization bounds for stable learners, whose loss need not be bounded."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from .._core import (
    Flag,
    Values,
    check_nonnegative,
    check_positive,
    compiled,
    is_traced,
    one_trace,
    or_inf,
    read,
    read64,
    require,
    round_up,
)
from ..measures import or_nan
from ._scipy import read_source
from ._sizes import (
    as_divisor,
    cast_sizes,
    common_dtype,
    pad_factor,
    read_budget,
    read_n,
    times,
    underflow_limit,
)
from ._source import (
    ChernoffTail,
    Increments,
    Independent,
    PowerTail,
    Tail,
    check_method,
    probability,
)

_CONSTANTS = ("train_lipschitz", "test_lipschitz", "train_offset", "test_offset")
_METHODS = ("test_point", "subgaussian", "chernoff")


class _Constants(NamedTuple):
    """The attributes of a `Stability` that have the same names."""

    n: Array
    train_lipschitz: Array
    test_lipschitz: Array
    train_offset: Array
    test_offset: Array
    gap_lipschitz: Array
    gap_offset: Array


class Stability(eqx.Module):
    """How far a learner's loss can move, and the bounds on its gap that follow.

    Moving one of the n iid training points by a distance d changes the loss at any test point by at
    most train_offset + train_lipschitz d. Moving the test point changes it by at most
    test_offset + test_lipschitz d. The gap is the risk minus the training loss. The learner is
    deterministic, or its loss is averaged over its randomness; it need not be symmetric. The
    constants are fixed before the data, so a penalty may be tuned on the bound, which uses none.
    Each `space` below is a space, a `Product` or a frozen scipy.stats law.

    Example:
        >>> c = jb.concentration
        >>> print(f"{c.Stability.sample_mean(n=100).radius(c.Gaussian(), delta=0.05):.2f}")
        0.75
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
        """One constant for training and test points: Kontorovich (2014), equation 24."""
        beta = _constant(beta, "beta")
        return cls(n=n, train_lipschitz=beta, test_lipschitz=beta)

    @classmethod
    def sample_mean(cls, *, n: ArrayLike, lipschitz: ArrayLike = 1.0) -> "Stability":
        """The sample mean w, under a loss that is a `lipschitz`-Lipschitz function of w - z."""
        lipschitz = _constant(lipschitz, "lipschitz")
        return cls(
            n=n, train_lipschitz=_quotient(lipschitz, read_n(n)[1]), test_lipschitz=lipschitz
        )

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
        penalty = or_nan(check_positive(penalty, "penalty"), penalty)
        ball = _quotient(bound, penalty)
        step, smooth = _quotient(ball, read_n(n)[1]), gradient_lipschitz is not None
        slope = _constant(gradient_lipschitz, "gradient_lipschitz") if smooth else 0.0
        return cls(
            n=n,
            train_lipschitz=_product(slope, step) if smooth else 0.0,
            train_offset=0.0 if smooth else 2 * _product(bound, step),
            test_lipschitz=test_lipschitz(ball) if callable(test_lipschitz) else test_lipschitz,
            test_offset=test_offset(ball) if callable(test_offset) else test_offset,
        )

    @property
    def gap_lipschitz(self) -> Values:
        """2 train_lipschitz + test_lipschitz / n.

        Moving a training point by d moves the gap by at most gap_offset + gap_lipschitz d. This is
        Kontorovich (2014), Lemma 3, with (2 + 1 / n) beta for its 3 beta.
        """
        return 2 * self.train_lipschitz + _quotient(self.test_lipschitz, self.n)

    @property
    def gap_offset(self) -> Values:
        """2 train_offset + test_offset / n."""
        return 2 * self.train_offset + _quotient(self.test_offset, self.n)

    @one_trace()
    def expected_gap(self, space: Any) -> Array:
        """A bound on abs(E gap), in place of Kontorovich (2014), Lemma 2, which is false.

        With m the mean distance, it is the smaller of train_offset + train_lipschitz m and
        test_offset + test_lipschitz m. On a space from samples it holds with that space's
        confidence.
        """
        space = _read_space(space)
        return _expected_gap(*self._cast(space, common_dtype(self, space)), self._valid())

    def radius(self, space: Any, *, delta: ArrayLike, method: str | None = None) -> Array:
        """A value that the gap exceeds with probability at most `delta`, which may be an array.

        With m the mean distance, a the smaller of the subgaussian diameter and half the metric
        diameter, and L = log(1 / delta), the methods are these. The default is the best.

        * "test_point": test_offset + test_lipschitz (m + a sqrt(2 L / n)). This is the repair of
          Kontorovich (2014), Theorem 2, and holds for any learner.
        * "subgaussian": expected_gap + (gap_offset / 2 + gap_lipschitz a) sqrt(2 n L).
        * "chernoff": the same from the exact log-MGF, which also covers sub-exponential data.
        * "gaussian", for Gaussian data only: the best of these with Gaussian concentration, in
          which a is the root of the covariance's largest eigenvalue.
        """
        space = _read_space(space)
        valid, budget = read_budget(delta, 1, space._spent())
        return self._bound(space, budget, read(delta, "delta"), valid, method, inverse=True)

    def tail_probability(self, space: Any, gap: ArrayLike, *, method: str | None = None) -> Array:
        """A bound on the probability of a gap above `gap`, which may be an array. See `radius`."""
        gap = read(gap, "gap")
        valid = check_nonnegative(gap, "gap")
        return self._bound(_read_space(space), gap, gap, valid, method, inverse=False)

    def _cast(self, space: Independent, dtype: Any) -> tuple[_Constants, Independent, float]:
        """The constants and the space in `dtype`, and the space's `underflow_limit`."""
        constants = _Constants(*(pad_factor(getattr(self, name)) for name in _Constants._fields))
        constants, cast = cast_sizes((constants, space._with_padded_factors()), dtype)
        return constants, cast, underflow_limit(space, dtype)

    def _valid(self) -> Flag:
        valid = read_n(self.n)[0]
        for name in _CONSTANTS:
            valid &= check_nonnegative(getattr(self, name), name)
        return valid

    @one_trace()
    def _bound(
        self, space: Any, given: Values, like: Values, valid: Flag, method: Any, inverse: bool
    ) -> Array:
        check_method(method, space, _METHODS)
        dtype = common_dtype(self, space, like)
        given = jnp.asarray(given, dtype)
        value, metric = _gap_bound(*self._cast(space, dtype), given, method, inverse)
        valid &= self._valid()
        valid &= require(metric, "the space's distances must obey the triangle inequality")
        return or_inf(valid, value)


def _constant(value: Any, name: str) -> Values:
    constant = read64(value, name, ndim=0)
    return or_nan(check_nonnegative(constant, name), constant)


def _read_space(space: Any) -> Independent:
    space = read_source(space)
    if not isinstance(space, Independent):
        raise ValueError(f"space must give iid draws, as Gaussian() does: {type(space).__name__}")
    return space


def _product(left: Values, right: Values) -> Values:
    """The product of two concrete or traced constants, which underflow cannot lower."""
    if not is_traced(left, right):
        return np.maximum(left * right, np.finfo(float).tiny * ((left > 0) & (right > 0)))
    return times(*cast_sizes((pad_factor(left), pad_factor(right)), common_dtype(left, right)))


def _quotient(left: Values, right: Values) -> Values:
    """`left` over a positive `right`, as safe as `_product`."""
    if is_traced(left, right):
        return _product(left, 1 / right)
    return np.maximum(left / right, np.finfo(float).tiny * (left > 0))


def _biases(constants: _Constants, law: Increments) -> tuple[Array, Array]:
    """The bound from the test point alone, and the better of it and the exchange argument's."""
    # A weight made from its log is off by as many ulps as the log is large.
    mean = round_up(law._mean_distance(), 256)
    from_test = constants.test_offset + times(constants.test_lipschitz, mean)
    from_train = constants.train_offset + times(constants.train_lipschitz, mean)
    return from_test, jnp.minimum(from_test, from_train)


def _underflow_margin(constants: _Constants, space: Independent, underflow: float) -> Array:
    """What a bound can lack if the space's sizes read as 0 up to `underflow`."""
    slope = constants.test_lipschitz + 3 * constants.train_lipschitz * jnp.sqrt(constants.n)
    lost = times(jnp.asarray(underflow), space._magnification())
    return jax.lax.stop_gradient(times(lost, slope))


@compiled
def _expected_gap(
    constants: _Constants, space: Independent, underflow: float, valid: Flag
) -> Array:
    bias = round_up(_biases(constants, space._law())[1], 8)
    return or_inf(valid & space._valid(), bias + _underflow_margin(constants, space, underflow))


def _split_log_mgf(
    law: Increments, bounded: Array, slope: Array, guess: Array, lam: Array
) -> Array:
    """For a sum of a function of range 2 `bounded` and a `slope`-Lipschitz one, by Hoelder.

    Any positive `guess` at the law's scale gives valid exponents. The true scale gives the best
    subgaussian bound, in which the two scales add.
    """
    part = times(slope, guess)
    total = bounded + part
    share = part / jnp.where(total > 0, total, 1)
    lipschitz_part = times(share, law._log_mgf(lam * total / guess))
    return (lam * bounded) * (lam * total) / 2 + lipschitz_part


def _tails(constants: _Constants, law: Increments) -> dict[str, Tail]:
    n, scale = constants.n, law._scales(2)["minimum"]
    from_test, bias = _biases(constants, law)
    # In these units the gap moves as a mean of n terms does.
    bounded, slope = n * constants.gap_offset / 2, n * constants.gap_lipschitz
    guess = jnp.where(jnp.isinf(scale), law._mean_distance(), scale)
    guess = jnp.where(guess > 0, guess, as_divisor(guess))
    log_mgf = jax.tree_util.Partial(_split_log_mgf, law, bounded, slope, guess)
    root, test_scale = n**-0.5, times(constants.test_lipschitz, scale)
    return {
        "test_point": PowerTail(times(root, test_scale), shift=from_test),
        "subgaussian": PowerTail(times(root, bounded + times(slope, scale)), shift=bias),
        "chernoff": ChernoffTail(log_mgf, bounded + times(slope, law._unit()), n, bias),
    }


@compiled
def _gap_bound(
    constants: _Constants,
    space: Independent,
    underflow: float,
    given: Array,
    method: str | None,
    inverse: bool,
) -> tuple[Array, Flag]:
    """The probability for each gap, or the radius for each exponent; and `_is_metric`."""
    law, methods = space._law(), (method,) if method in _METHODS else _METHODS
    if space._has_gaussian() and method not in _METHODS:
        law = law._concentrated()
    tails, lost = _tails(constants, law), _underflow_margin(constants, space, underflow)

    def one(given: Array) -> Array:
        if inverse:
            return jnp.stack([tails[name].radius(given) for name in methods]).min() + lost
        exponent = jnp.stack([tails[name].exponent(given - lost) for name in methods]).max()
        return probability(exponent, 1, space._spent())

    values = jax.vmap(one)(given.ravel()).reshape(given.shape)
    return or_inf(space._valid(), values), space._is_metric()
