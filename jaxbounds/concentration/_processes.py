"""Dependent sequences that a few numbers describe."""

import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array

from .._core import (
    Flag,
    Values,
    aligned,
    check_finite,
    check_nonnegative,
    check_shape,
    labels_of,
    read64,
    replace,
    require,
    round_up,
    storable,
)
from ..measures import safe_sqrt
from ._sizes import norm, pad_factor, times
from ._source import PowerTail, Source, Tail, Tails

_BITS = 53


@storable("concentration.MixingProcess")
class MixingProcess(Source):
    """Any dependent sequence, given by the inputs of Kontorovich (2014), Theorem 3.

    As for a `Product`, one draw is the whole sequence, and n counts independent copies of it. For a
    statistic that is 1-Lipschitz in each step, with T = sum(tau), the methods are:

    * "shifted": 2 exp(-max(t - T, 0)**2 / (2 sum diameters**2)), which is that theorem, repaired.
    * "additive": 2 exp(-t**2 / (2 sum (diameters + tau / 2)**2)), useful even if T is O(n).

    Args:
        diameters: For each step, its largest subgaussian diameter given the past.
        tau: For each step, the largest transport distance between the futures of two of its values.

    Example:
        >>> process = jb.concentration.MixingProcess([0.6] * 100, tau=[1] * 99 + [0])
        >>> print(f"{jb.concentration.radius(process, delta=0.05):.1f}")
        29.8
    """

    diameters: Values
    tau: Values

    _methods = _strongest = ("shifted", "additive")

    def __init__(self, diameters: ArrayLike, tau: ArrayLike):
        tau = aligned(tau, labels_of(diameters), "tau", "diameters")
        self.diameters, self.tau = read64(diameters, "diameters", 1), read64(tau, "tau", 1)
        check_shape(self.tau, self.diameters.shape, "tau", "one for each of diameters")
        self._valid()

    def _valid(self) -> Flag:
        return check_nonnegative(self.diameters, "diameters") & check_nonnegative(self.tau, "tau")

    def _tails(self, p: Array | int) -> Tails:
        return lambda n: {
            "shifted": PowerTail(times(norm(self.diameters), n**-0.5), shift=self.tau.sum()),
            "additive": PowerTail(times(norm(self.diameters + self.tau / 2), n**-0.5)),
        }


@storable("concentration.GaussianAR1")
class GaussianAR1(Source):
    """n steps of X[i + 1] = coefficient X[i] + noise, with Gaussian noise.

    Its tau is infinite, so Kontorovich (2014), Theorem 3 says nothing. But each step brings two
    paths closer by r = abs(coefficient). For a statistic that is 1-Lipschitz in each step, that
    gives 2 exp(-t**2 / (2 sum s_i**2)), where s_i is (1 + r + ... + r**(n - i)) times a size of
    step i given the past:

    * "contraction": its subgaussian diameter.
    * "gaussian": its standard deviation, which is smaller by sqrt(2). For the mean, and a
      coefficient that is not negative, this is the exact scale.

    Args:
        coefficient: The weight of the last value.
        scale: The standard deviation of the noise.
        initial_scale: That of the first step. The default is the stationary one, which needs
            abs(coefficient) < 1.

    Example:
        >>> c = jb.concentration
        >>> print(f"{c.radius(c.GaussianAR1(0.5), n=1000, delta=0.05):.3f}")
        0.172
    """

    coefficient: Values
    scale: Values
    initial_scale: Values | None

    _methods = _strongest = ("contraction",)

    def __init__(
        self,
        coefficient: ArrayLike,
        scale: ArrayLike = 1.0,
        *,
        initial_scale: ArrayLike | None = None,
    ):
        self.coefficient = read64(coefficient, "coefficient", ndim=0)
        self.scale = read64(scale, "scale", ndim=0)
        given = initial_scale is not None
        self.initial_scale = read64(initial_scale, "initial_scale", ndim=0) if given else None
        self._valid()

    def _valid(self) -> Flag:
        valid = check_finite(self.coefficient, "coefficient")
        valid &= check_nonnegative(self.scale, "scale")
        if self.initial_scale is not None:
            return valid & check_nonnegative(self.initial_scale, "initial_scale")
        message = "coefficient must lie strictly between -1 and 1, or else give initial_scale"
        return valid & require(abs(self.coefficient) < 1, message)

    def _has_gaussian(self) -> bool:
        return True

    def _with_padded_factors(self) -> Self:
        scale, initial = jax.tree.map(pad_factor, (self.scale, self.initial_scale))
        return replace(self, scale=scale, initial_scale=initial)

    def _tails(self, p: Array | int) -> Tails:
        # The error of a power grows with its exponent, so the margin goes on the base.
        rate = round_up(jnp.abs(self.coefficient), 2)
        initial = self.initial_scale
        if initial is None:
            initial = self.scale / safe_sqrt((1 - rate) * (1 + rate))

        def at(n: Array) -> dict[str, Tail]:
            n = jax.lax.stop_gradient(jnp.ceil(n))
            last, squares = _geometric_sums(rate, n - 1)
            sizes = times(jnp.stack([initial, self.scale]), jnp.stack([1 + rate * last, squares]))
            scale = jnp.where(n < 2.0**_BITS, times(1 / n, norm(sizes)), jnp.inf)
            return {"contraction": PowerTail(math.sqrt(2) * scale), "gaussian": PowerTail(scale)}

        return at


def _geometric_sums(rate: Array, count: Array) -> tuple[Array, Array]:
    """g[count] and the norm of g[1..count], where g[k] = 1 + rate + ... + rate**(k - 1).

    The closed form cancels near rate 1, so runs of terms are joined along the binary digits of the
    count instead, by g[a + k] = g[a] + rate**a g[k], in which all is positive.
    """

    def join(left: Array, right: Array) -> Array:
        (length, power, g, total, squares), (more, factor, tail, sums, tails) = left, right
        squares += more * g**2 + 2 * g * power * sums + power**2 * tails
        total += more * g + power * sums
        return jnp.stack([length + more, power * factor, g + power * tail, total, squares])

    one = jnp.ones(5, rate.dtype).at[1].set(rate)

    def digit(run: Array, place: Array) -> tuple[Array, None]:
        run = join(run, run)
        return jnp.where(jnp.floor(count / place) % 2 == 1, join(run, one), run), None

    places = jnp.asarray(2.0 ** np.arange(_BITS)[::-1], rate.dtype)
    run = jax.lax.scan(digit, jnp.zeros_like(one).at[1].set(1), places)[0]
    return run[2], safe_sqrt(run[4])
