"""Relative entropy on finite spaces, the informations built from it, and the bounds that it gives.

`kl_tail` and `decorrelation_tail` bound the posterior mean of |gen| for a subgaussian loss. Each
holds with probability 1 - delta for all posteriors at once, given a prior that was fixed before the
data. `scale` is the largest centred MGF scale of one hypothesis' loss. They are bare formulas:
callers check the input and pass arrays of one dtype.
"""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from .._core import (
    Flag,
    bisect,
    check_shape,
    compiled_fully,
    eps,
    matmul,
    or_inf,
    read,
    require,
    round_up,
    tiny,
    to_jax,
)
from ._inputs import in_one_order, read_laws
from ._safe import (
    log_ratio,
    negligible,
    safe_divide,
    safe_log,
    safe_sqrt,
    summation_margin,
)


@jax.custom_jvp
def kl_terms(x: Array, y: Array) -> Array:
    """x log(x / y) - x + y, never negative, and +inf where x > 0 = y. Slopes are finite at 0."""
    # `log_ratio` reads the bits of normal numbers. Dividing by eps is exact, and makes all normal.
    scale = 1 / eps(y)
    terms = x * log_ratio(scale * x, jnp.maximum(scale * y, tiny(y))) - (x - y)
    return jnp.where((y <= 0) & (x > 0), jnp.inf, jnp.maximum(terms, 0))


@kl_terms.defjvp
def _kl_terms_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    x, y = primals
    slope_x = log_ratio(x, jnp.maximum(y, tiny(y)))
    slope_y = 1 - x / jnp.maximum(y, negligible(y))
    return kl_terms(x, y), slope_x * tangents[0] + slope_y * tangents[1]


def mass_and_entropy(weights: Array, masses: Array) -> tuple[Array, Array]:
    """m = E F and E kl(F, m) = m D(P(S | event) || P(S)), for the masses F[s, ...] of events.

    The entropy is raised by a rounding margin, so that a root of it is never too small.
    """
    flat = masses.reshape(masses.shape[0], -1)
    mean = matmul(weights, flat)
    # Any reference in place of the mean gives more, so the floor is on the safe side.
    reference = jax.lax.stop_gradient(mean) + tiny(mean)
    # E kl(F, m) = E kl(F, c) - kl(m, c) for any c. A constant c spares the gradient a pass over F.
    shift = kl_terms(mean, reference)
    entropy = matmul(weights, kl_terms(flat, reference)) - (shift - jax.lax.stop_gradient(shift))
    entropy += summation_margin(weights) * (entropy + mean)
    return mean.reshape(masses.shape[1:]), entropy.reshape(masses.shape[1:])


def information(weights: Array, channel: Array) -> Array:
    """The mutual information of unchecked arrays, with the rounding margin."""
    return mass_and_entropy(weights, channel)[1].sum()


def donsker_varadhan(scales: Array, mass: Array, entropy: Array, n: Array) -> Array:
    """Each event's share of the gap: mass * scale * sqrt(2 D / n), with D = entropy / mass."""
    return scales * safe_sqrt(mass) * safe_sqrt(2 * entropy / n)


def absolute_divergence(divergence: Array) -> Array:
    """What stands for D in sqrt(2 D) when the mean is of an absolute value."""
    # With x = theta / (1 - theta), the best x solves x - log(1 + x) = 2 D. Any x > 0 is valid.
    twice = 2 * jax.lax.stop_gradient(divergence) + eps(divergence)
    x = jnp.sqrt(2 * twice) + twice
    for _ in range(3):
        x -= (x - jnp.log1p(x) - twice) * (1 + x) / x
    squared = (divergence + jnp.log1p(x) / 2) * (1 + x) / x
    return jnp.minimum(divergence + math.log(2), squared)


def _read_channel(weights: ArrayLike, **channels: ArrayLike) -> tuple[Flag, tuple[Array, ...]]:
    """The law of X, then laws of Y: each is one law, or has a row for each value of X."""
    rows = {name: (value, -2) for name, value in channels.items()}
    weights, *ordered = in_one_order(weights=(weights, 0), **rows)
    valid, law = read_laws(weights=read(weights, "weights", 1))
    also_valid, arrays = read_laws(**dict(zip(channels, ordered, strict=True)))
    return valid & also_valid, to_jax(*law, *arrays)


def kl_divergence(law: ArrayLike, reference: ArrayLike) -> Float[Array, "..."]:
    """D(law || reference) in nats, along the last axis; +inf where `reference` misses some mass.

    >>> print(f"{jb.measures.kl_divergence([0, 0.4, 0.6, 0], [0.25] * 4):.4f}")
    0.7133
    """
    law, reference = in_one_order(law=(law, -2), reference=(reference, -2))
    valid, (p, q) = read_laws(law=law, reference=reference)
    check_shape(q, (*q.shape[:-1], p.shape[-1]), "reference", "one entry for each of law's")
    return or_inf(valid, kl_terms(p, q).sum(-1))


def entropy(law: ArrayLike) -> Float[Array, "..."]:
    """Shannon entropy in nats, along the last axis.

    >>> print(f"{jb.measures.entropy([0, 0.4, 0.6, 0]):.4f}")
    0.6730
    """
    valid, (p,) = read_laws(law=law)
    return or_inf(valid, jnp.sum(p * -safe_log(p), -1))


def conditional_divergence(
    weights: ArrayLike, channel: ArrayLike, reference: ArrayLike
) -> Float[Array, ""]:
    """D(channel || reference | weights), the mean over x of D(channel[x] || reference[x]).

    Args:
        weights: the law of X, shape [X].
        channel: the law of Y given X, shape [X, Y].
        reference: another channel [X, Y], or one law [Y].

    >>> print(f"{jb.measures.conditional_divergence([0.5, 0.5], np.eye(2), [0.5, 0.5]):.4f}")
    0.6931
    """
    valid, (w, p, q) = _read_channel(weights, channel=channel, reference=reference)
    check_shape(p, (w.size, p.shape[-1]), "channel", "a row for each weight")
    check_shape(q, p.shape[-q.ndim :], "reference", "that of channel, or of one row")
    divergences = kl_terms(p, q).sum(-1)
    return or_inf(valid, jnp.sum(w * jnp.where((w == 0) & jnp.isinf(divergences), 0, divergences)))


def mutual_information(weights: ArrayLike, channel: ArrayLike) -> Float[Array, ""]:
    """I(X; Y) in nats, for X with law `weights` [X] and Y with law `channel` [X, Y] given X.

    >>> print(f"{jb.measures.mutual_information([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]]):.4f}")
    0.3681
    """
    valid, (w, p) = _read_channel(weights, channel=channel)
    check_shape(p, (w.size, p.shape[-1]), "channel", "a row for each weight")
    return or_inf(valid, _mutual_information(w, p))


def conditional_mutual_information(weights: ArrayLike, channel: ArrayLike) -> Float[Array, ""]:
    """I(X; Y | Z) in nats.

    Args:
        weights: the joint law of Z and X, shape [Z, X].
        channel: the law of Y given both, shape [Z, X, Y].

    >>> parity = [[[1, 0], [0, 1]], [[0, 1], [1, 0]]]
    >>> print(f"{jb.measures.conditional_mutual_information(np.full((2, 2), 0.25), parity):.4f}")
    0.6931
    """
    joint = read(weights, "weights", 2)
    valid, (w, p) = _read_channel(joint.ravel(), channel=channel)
    check_shape(p, (*joint.shape, p.shape[-1]), "channel", "a row for each weight")
    w = w.reshape(joint.shape)
    given = safe_divide(w, w.sum(1, keepdims=True))
    return or_inf(valid, jnp.sum(w.sum(1) * jax.vmap(_mutual_information)(given, p)))


def _mutual_information(weights: Array, channel: Array) -> Array:
    marginal = matmul(weights, channel) + tiny(channel)
    return matmul(weights, kl_terms(channel, marginal).sum(-1))


def kl_inverse(q: ArrayLike, budget: ArrayLike) -> Array:
    """The largest p with kl(q, p) <= budget, elementwise.

    ::

        kl(q, p) = q log(q / p) + (1 - q) log((1 - q) / (1 - p))

    The value is never below the root, and above it by less than 64 eps of its size plus 1e-28, in
    float32 as in float64. Gradients are implicit. Where the true slope is infinite (at q = 0, or
    at a budget of 0) they are large and finite.

    Args:
        q: An empirical mean, in [0, 1].
        budget: A divergence in nats, from 0 to +inf. It broadcasts against ``q``.

    Returns:
        A number in [q, 1]; under a trace, +inf wherever the input is bad.

    Raises:
        ValueError: If concrete input is NaN or out of range.

    Example:
        >>> print(f"{jb.pacbayes.kl_inverse(0.0, 0.02):.6f}")  # 1 - exp(-0.02)
        0.019801
    """
    q, budget = in_one_order(q=(q, -1), budget=(budget, -1))
    q, budget = in_one_order(q=(q, -2), budget=(budget, -2))
    mean, nats = read(q, "q"), read(budget, "budget")
    in_range, nonnegative = (mean >= 0) & (mean <= 1), nats >= 0
    require(in_range, "q must lie in [0, 1], and not be NaN")
    require(nonnegative, "budget must not be negative or NaN")
    return or_inf(in_range & nonnegative, unchecked_kl_inverse(*to_jax(mean, nats)))


@compiled_fully
def unchecked_kl_inverse(q: Array, budget: Array) -> Array:
    """`kl_inverse` for arrays of one dtype that are known to be in range. NaN stays NaN."""
    return _inverse(*jnp.broadcast_arrays(q, budget))


@jax.custom_jvp
def _inverse(q: Array, budget: Array) -> Array:
    q, step = _solve(q, budget)
    # The two terms of kl cancel, with an error of a few eps times the step. The slope of kl is
    # step / (p (1 - p)), so that moves the root by a few eps times p, which this margin covers.
    return jnp.minimum(round_up(q + step), 1)


def _log_complement(x: Array) -> Array:
    """log(1 - x). XLA's float64 log1p is off by up to 120 eps between -0.42 and -0.29."""
    return jnp.where(x < 0.25, jnp.log1p(-x), jnp.log(1 - x))


def _solve(q: Array, budget: Array) -> tuple[Array, Array]:
    """q, and the upper end of a bracket around p - q."""
    # The root rises with both arguments, so lifting them clear of underflow is safe.
    floor = tiny(q) / eps(q)
    q, budget = jnp.maximum(q, floor), jnp.maximum(budget, floor)
    rest = 1 - q

    def beyond(step: Array) -> Array:
        # At rest = 0 this is NaN, which keeps the upper end.
        return -q * jnp.log1p(step / q) - rest * _log_complement(step / rest) > budget

    # From kl >= step^2 / (2 p). It is within a small factor of p, so the accuracy is relative.
    high = jnp.minimum(rest, jnp.sqrt(2 * q) * jnp.sqrt(budget) + 2 * budget)
    return q, bisect(beyond, unsafe=0.0, safe=high, steps=jnp.finfo(q.dtype).nmant + 4)


@_inverse.defjvp
def _inverse_jvp(
    primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    value = _inverse(*primals)
    q, step = _solve(*jax.lax.stop_gradient(primals))
    # The bracket gives p - q without cancellation; the zero terms carry higher derivatives.
    moved = primals[0] - jax.lax.stop_gradient(primals[0])
    q, step = q + moved, step + (value - jax.lax.stop_gradient(value)) - moved
    step = jnp.maximum(step, eps(q) * q)
    inside = 1 - q - step > 0
    rest = jnp.where(inside, 1 - q - step, 1)
    by_budget = jnp.where(inside, (q + step) / step * rest, 0)
    by_q = by_budget * (jnp.log1p(step / q) + jnp.log1p(step / rest))
    return value, by_q * tangents[0] + by_budget * tangents[1]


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
