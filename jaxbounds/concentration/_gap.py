"""The mean and the tails of a stable learner's gap, from its constants."""

from functools import partial
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core import Flag, or_inf, round_up
from ._sizes import times, unit_of
from ._source import Increments, Independent
from ._tails import ChernoffTail, PowerTail, Tail, probability

if TYPE_CHECKING:
    from ._stability import Stability


def _biases(stability: "Stability", law: Increments) -> tuple[Array, Array]:
    """The bound from the test point alone, and the better of it and the exchange argument's."""
    # A weight made from its log is off by as many ulps as the log is large.
    mean = round_up(law._mean_distance(), 256)
    from_test = stability.test_offset + stability.test_lipschitz * mean
    from_train = stability.train_offset + stability.train_lipschitz * mean
    return from_test, jnp.minimum(from_test, from_train)


@jax.jit
def bias_bound(stability: "Stability", space: Independent) -> Array:
    bias = round_up(_biases(stability, space._law())[1], 8)
    return or_inf(stability._valid() & space._valid(), bias)


def _split_log_mgf(
    law: Increments, bounded: Array, slope: Array, guess: Array, lam: Array
) -> Array:
    """For a sum of a function of range 2 `bounded` and a `slope`-Lipschitz one, by Hoelder.

    Any positive `guess` at the law's scale gives valid exponents. The true scale gives the best
    subgaussian bound, in which the two scales add.
    """
    total = bounded + slope * guess
    share = jnp.where(total > 0, slope * guess / jnp.where(total > 0, total, 1), 0)
    lipschitz_part = times(share, law._log_mgf(lam * total / guess))
    return (lam * bounded) * (lam * total) / 2 + lipschitz_part


def _tails(stability: "Stability", law: Increments) -> dict[str, Tail]:
    n, scale = stability.n, law._scales(2)["minimum"]
    from_test, bias = _biases(stability, law)
    # In these units the gap moves as a mean of n terms does.
    bounded, slope = n * stability.gap_offset / 2, n * stability.gap_lipschitz
    guess = jnp.where(jnp.isinf(scale), law._mean_distance(), scale)
    guess = jnp.where(guess > 0, guess, unit_of(guess))
    log_mgf = jax.tree_util.Partial(_split_log_mgf, law, bounded, slope, guess)
    root = n**-0.5
    return {
        "test_point": PowerTail(times(root * stability.test_lipschitz, scale), shift=from_test),
        "subgaussian": PowerTail(root * bounded + times(root * slope, scale), shift=bias),
        "chernoff": ChernoffTail(log_mgf, bounded + slope * law._unit(), n, bias),
    }


@partial(jax.jit, static_argnames=("methods", "inverse"))
def gap_bound(
    stability: "Stability",
    space: Independent,
    given: Array,
    methods: tuple[str, ...],
    inverse: bool,
) -> tuple[Array, Flag]:
    """The best probability for each gap, or radius for each exponent; and `_is_metric`."""
    tails = _tails(stability, space._law())

    def one(given: Array) -> Array:
        if inverse:
            return jnp.stack([tails[name].radius(given) for name in methods]).min()
        exponent = jnp.stack([tails[name].exponent(given) for name in methods]).max()
        return probability(exponent, 1, space._spent())

    values = jax.vmap(one)(given.ravel()).reshape(given.shape)
    return or_inf(stability._valid() & space._valid(), values), space._is_metric()
