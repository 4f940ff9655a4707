"""High-probability bounds on the posterior mean of |gen| for a subgaussian loss.

These are bare formulas: callers check the input and pass arrays of one dtype. Each holds with
probability 1 - delta for all posteriors at once, given a prior that was fixed before the data.
`scale` is the largest centred MGF scale of one hypothesis's loss.
"""

import jax.numpy as jnp
from jaxtyping import Array

from .._core import eps, round_up


def default_theta(delta: Array, expected_kl: Array | float = 0.0) -> Array:
    """The theta that is best for `kl_tail` if the KL turns out to be `expected_kl`.

    Theta is fixed before the data, so `expected_kl` is a guess, never the posterior's own KL.
    """
    # u = 1 / (1 - theta) solves u - 1 - log u = 2 budget. Any theta is valid, so a few steps do.
    budget = expected_kl - jnp.log(delta)
    u = 1 + 2 * budget + 2 * jnp.sqrt(budget)
    for _ in range(6):
        u = 1 + 2 * budget + jnp.log(u)
    return jnp.clip(1 - 1 / u, eps(u), 1 - eps(u))


def kl_tail(kl: Array, scale: Array, n: Array, delta: Array, theta: Array) -> Array:
    """scale sqrt(2 (kl - log(1 - theta) / 2 + log(1 / delta)) / (theta n)), for 0 < theta < 1.

    Theta may not be tuned on the data, unless a union bound covers the values tried.
    """
    budget = jnp.maximum(kl, 0) - jnp.log1p(-theta) / 2 - jnp.log(delta)
    # The wider margin is for XLA's log1p, which can be off by 120 eps.
    return round_up(scale * jnp.sqrt(2 * budget / (theta * n)), 128)


def decorrelation_tail(
    information: Array, scale: Array, n: Array, delta: Array, *, sharp: bool = True
) -> Array:
    """scale sqrt(C / n) (information + 1 + sqrt(log(2 / delta))).

    This is Chu and Raginsky (2023), Theorem 6.
    `information` is the posterior mean of sqrt(log(1 + posterior / prior)), or anything above it,
    such as sqrt(KL + log 2). C is 8/3, or the printed 24 if not `sharp`.
    """
    constant = 8 / 3 if sharp else 24.0
    confidence = jnp.sqrt(jnp.log(2.0) - jnp.log(delta))
    return round_up(scale * jnp.sqrt(constant / n) * (information + 1 + confidence))
