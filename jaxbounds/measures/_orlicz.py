"""The functions psi_p, their norm, and the decorrelation lemma."""

import math

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from .._core import (
    Flag,
    Values,
    bisect,
    check_finite,
    check_nonnegative,
    check_shape,
    compiled_fully,
    eps,
    implicit_root,
    or_inf,
    read,
    require,
    round_up,
    tiny,
    to_jax,
    working_dtype,
)
from ._inputs import in_one_order, read_laws
from ._points import raise_subnormal
from ._safe import log_ratio, safe_log, safe_power, safe_sqrt

# A variable of MGF scale s has psi_2 norm at most this times s, with equality for a Gaussian.
ORLICZ_PER_SCALE = math.sqrt(8 / 3)


def _read_order(p: ArrayLike) -> tuple[Flag, Values]:
    order = read(p, "p", 0)
    return check_finite(order, "p") & require(order >= 1, "p must be at least 1"), order


@jax.custom_jvp
def _log_one_plus_ratio(mass: Array, log_reference: Array) -> Array:
    """log(1 + mass / reference), from above; 0 where mass is 0. No ratio in it overflows.

    The masses are many and the references few, so only the latter meet XLA's slow functions.
    """
    reference, lift = _floored(log_reference, mass)
    # The sum drops the digits of a small mass. There log(1 + x) <= x is the closer limit.
    total = (mass + reference) * (1 + eps(reference))
    logs = jnp.minimum(log_ratio(total, reference), mass / reference)
    return jnp.where(mass > 0, logs + lift, 0)


@_log_one_plus_ratio.defjvp
def _log_one_plus_ratio_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    mass, log_reference = primals
    slope = jnp.where(mass > 0, 1 / (mass + _floored(log_reference, mass)[0]), 0)
    return _log_one_plus_ratio(*primals), slope * tangents[0] - slope * mass * tangents[1]


def _floored(log_reference: Array, mass: Array) -> tuple[Array, Array]:
    """The reference, raised so that it does not underflow, and how far its log was raised."""
    logs = jnp.asarray(log_reference, jnp.result_type(mass, log_reference))
    least = math.log(4 * tiny(logs))
    return jnp.exp(jnp.maximum(logs, least)), jnp.maximum(least - logs, 0)


def psi_terms(mass: Array, log_reference: Array) -> Array:
    """mass * psi_2^-1(mass / reference), the integrand of the decorrelation bounds."""
    return mass * safe_sqrt(_log_one_plus_ratio(mass, log_reference))


def psi(x: ArrayLike, p: ArrayLike = 2.0) -> Float[Array, "..."]:
    """psi_p(x) = exp(x^p) - 1, for x >= 0 and p >= 1.

    >>> print(f"{jb.measures.psi(1.0):.4f}")
    1.7183
    """
    (valid, order), points = _read_order(p), read(x, "x")
    valid &= require(points >= 0, "x must not be negative or NaN")
    points, order = to_jax(points, order)
    return or_inf(valid, jnp.expm1(safe_power(points, order)))


def psi_inverse(x: ArrayLike, p: ArrayLike = 2.0) -> Float[Array, "..."]:
    """The inverse of :func:`psi`: log(1 + x)^(1/p).

    >>> print(f"{jb.measures.psi_inverse(1.0):.4f}")
    0.8326
    """
    (valid, order), points = _read_order(p), read(x, "x")
    valid &= require(points >= 0, "x must not be negative or NaN")
    points, order = to_jax(points, order)
    return or_inf(valid, safe_power(jnp.log1p(points), 1 / order))


def orlicz_norm(values: ArrayLike, weights: ArrayLike, p: ArrayLike = 2.0) -> Float[Array, "..."]:
    """The least c with E psi_p(abs(X) / c) <= 1, from above. X is not centred.

    Args:
        values: the values of X, shape [..., Z].
        weights: their probabilities, shape [Z].
        p: the order, at least 1.

    >>> print(f"{jb.measures.orlicz_norm([-1, 1], [0.5, 0.5]):.4f}")
    1.2011
    """
    values, weights = in_one_order(values=(values, -1), weights=(weights, 0))
    (valid, order), points = _read_order(p), read(values, "values")
    masses = read(weights, "weights", 1)
    # A rare value can set the norm, so no positive weight may underflow to 0.
    least = 2 * float(jnp.finfo(working_dtype(masses)).tiny)
    also_valid, (law,) = read_laws(weights=raise_subnormal(masses, least))
    check_shape(points, (*points.shape[:-1], law.size), "values", "one for each weight")
    valid &= also_valid & check_finite(points, "values")
    points, law = to_jax(points, law)
    return or_inf(valid, _orlicz_norm(points, law, jnp.asarray(order, law.dtype)))


@compiled_fully
def _orlicz_norm(values: Array, weights: Array, p: Array) -> Array:
    sizes = jnp.where(weights > 0, jnp.abs(values), 0)
    unit = jax.lax.stop_gradient(sizes.max(-1, keepdims=True))
    powers = safe_power(sizes / jnp.where(unit > 0, unit, 1), p)
    log_weights = jnp.where(weights > 0, safe_log(weights), -jnp.inf)

    def excess(t: Array) -> Array:
        return jax.nn.logsumexp(t[..., None] * powers + log_weights, -1) - math.log(2)

    # t = (unit / c)^p lies between log 2 and log(2 / the least weight).
    low = jnp.full(powers.shape[:-1], math.log(2), powers.dtype)
    high = low - math.log(tiny(low))
    t = implicit_root(excess, bisect(lambda t: excess(t) <= 0, unsafe=high, safe=low))
    return round_up(unit[..., 0] * t ** (-1 / p))


def _psi_mean(law: Array, reference: Array, f: Array | float, p: Array) -> Array:
    terms = f * law * safe_power(_log_one_plus_ratio(law, safe_log(reference)), 1 / p)
    return jnp.where((law > 0) & (reference <= 0), jnp.inf, terms).sum(-1)


def psi_divergence(law: ArrayLike, reference: ArrayLike, p: ArrayLike = 2.0) -> Float[Array, "..."]:
    """The mean under `law` of psi_p^-1(law / reference), along the last axis.

    >>> print(f"{jb.measures.psi_divergence([1, 0], [0.5, 0.5]):.4f}")
    1.0481
    """
    law, reference = in_one_order(law=(law, -2), reference=(reference, -2))
    (valid, order), (also_valid, (mu, nu)) = _read_order(p), read_laws(law=law, reference=reference)
    check_shape(nu, (*nu.shape[:-1], mu.shape[-1]), "reference", "one entry for each of law's")
    return or_inf(valid & also_valid, _psi_mean(mu, nu, 1.0, jnp.asarray(order, mu.dtype)))


def psi_divergence_bound(
    kl: ArrayLike, p: ArrayLike = 2.0, *, sharp: bool = True
) -> Float[Array, "..."]:
    """A bound on :func:`psi_divergence` from the relative entropy: (kl + log 2)^(1/p).

    `sharp=False` gives (kl + 1)^(1/p), as in Chu and Raginsky (2023), Proposition 1.

    >>> print(f"{jb.measures.psi_divergence_bound(np.log(2)):.4f}")
    1.1774
    """
    (valid, order), divergence = _read_order(p), read(kl, "kl")
    valid &= require(divergence >= -1e-6, "kl must not be negative or NaN")
    divergence, order = to_jax(divergence, order)
    total = jnp.maximum(divergence, 0) + (math.log(2) if sharp else 1)
    return or_inf(valid, round_up(total ** (1 / order)))


def _read_lemma(
    law: ArrayLike, reference: ArrayLike, f: ArrayLike, g: ArrayLike, p: ArrayLike
) -> tuple[Flag, tuple[Array, ...]]:
    valid, order = _read_order(p)
    law, reference, f, g = in_one_order(law=(law, 0), reference=(reference, 0), f=(f, 0), g=(g, 0))
    also_valid, (mu, nu) = read_laws(law=read(law, "law", 1), reference=reference)
    named = {"reference": nu, "f": read(f, "f"), "g": read(g, "g")}
    for name, array in named.items():
        if array.ndim > 0:
            check_shape(array, mu.shape, name, "that of law")
    valid &= also_valid & check_nonnegative(named["f"], "f") & check_nonnegative(named["g"], "g")
    return valid, to_jax(mu, *named.values(), order)


def decorrelation(
    law: ArrayLike,
    reference: ArrayLike,
    f: ArrayLike,
    g: ArrayLike,
    p: ArrayLike = 2.0,
    *,
    sharp: bool = True,
) -> Float[Array, ""]:
    """The decorrelation lemma of Chu and Raginsky (2023), Lemma 1, equation 4.

    For f, g >= 0 and r = law / reference, with <m, f> the mean of f under m::

        <law, f g>  <=  <law, f psi_p^-1(r)> + <reference, f psi_p(g)>

    `sharp=False` multiplies the first term by 2^(1/p), as in the paper.

    >>> print(f"{jb.measures.decorrelation([1, 0], [0.5, 0.5], 1, [1, 0]):.4f}")
    1.9073
    """
    valid, (mu, nu, f, g, p) = _read_lemma(law, reference, f, g, p)
    tail = jnp.expm1(safe_power(jnp.where((nu > 0) & (f > 0), g, 0), p))
    factor = 1 if sharp else 2 ** (1 / p)
    return or_inf(valid, round_up(factor * _psi_mean(mu, nu, f, p) + jnp.sum(nu * tail * f)))


def log_decorrelation(
    law: ArrayLike,
    reference: ArrayLike,
    f: ArrayLike,
    g: ArrayLike,
    p: ArrayLike = 2.0,
    *,
    sharp: bool = True,
) -> Float[Array, ""]:
    """The form of :func:`decorrelation` for tails: Chu and Raginsky (2023), equation 5.

    With r = law / reference, L = (log <reference, exp g^p>)^(1/p) and
    T = <law, f psi_p^-1(r)> + <law, f> L, the paper's inequality (`sharp=False`) is::

        <law, f g>  <=  4^(1/p) T + 2^(1/p) sqrt(<reference, f^2>)

    The sharp form is the smaller of that and T + max f.

    >>> print(f"{jb.measures.log_decorrelation([1, 0], [0.5, 0.5], 1, [1, 0]):.4f}")
    2.8356
    """
    valid, (mu, nu, f, g, p) = _read_lemma(law, reference, f, g, p)
    log_moment = jax.nn.logsumexp(jnp.where(nu > 0, safe_power(g, p) + safe_log(nu), -jnp.inf))
    main = _psi_mean(mu, nu, f, p) + jnp.sum(mu * f) * safe_power(log_moment, 1 / p)
    value = 4 ** (1 / p) * main + 2 ** (1 / p) * safe_sqrt(jnp.sum(nu * f**2))
    if sharp:
        value = jnp.minimum(value, main + jnp.max(jnp.where(nu > 0, f, 0)))
    return or_inf(valid, round_up(value))
