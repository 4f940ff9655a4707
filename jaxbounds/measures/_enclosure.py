"""An upper enclosure of sup p K(t) / |t|**p, for the log-MGF K of a centred law of range 1.

The search walks outwards from 0. It bounds K from above on a whole cell from the cell's two ends,
passes the cell if that bound is within a tolerance of the best value met, and shortens it if not.
What it returns is the largest of the cells' bounds, so a missed peak or a spent budget costs
tightness only. Three facts about a law of range 1 give those bounds:

* (log K'')'' <= 1/4, which bounds the curvature inside a cell from below;
* K'''' >= -2 K''**2 and K'' <= min(1/4, K''(0) exp|t|), for the cell that touches 0;
* |K'| is at most the farthest atom, for the cell that reaches infinity.
"""

import math
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core import eps, tiny

# A ratio that is flat, as a Gaussian's is, needs many cells. After the first count the tolerance
# eases once, and after the second it keeps widening, so that the walk ends before the last step.
_EAGER, _PATIENCE, _STEPS = 150, 2000, 2300
_TOLERANCE, _EASED = 1e-6, 1e-5
# Rounding margin on K and its curvature, in units of eps.
_ULPS = 64


class Cumulants(NamedTuple):
    """K and its first two derivatives at t."""

    t: Array
    value: Array
    slope: Array
    curvature: Array


def cumulants(t: Array, atoms: Array, log_weights: Array, symmetric: bool) -> Cumulants:
    """The log-MGF of centred atoms at t >= 0, or with `symmetric` of atoms times a fair sign.

    It sums exp(y) - 1 - y, whose terms are all positive, so nothing cancels near t = 0.
    """
    y = t * atoms
    # No shift until K is large beside it: it would cancel where one atom has nearly all the mass.
    shift = jax.lax.stop_gradient(jnp.maximum(jnp.max(log_weights + y) - 1, 0))
    flat = jnp.exp(log_weights) * jnp.exp(-shift)
    up = jnp.exp(log_weights + y - shift)
    near = jnp.abs(y) < (1.0 if eps(y) > 1e-10 else 0.125)
    z = jnp.where(near, y, 0)
    even = z * z * _series(z * z, first=2)
    odd = z * z * z * _series(z * z, first=3)
    if symmetric:
        down = jnp.exp(log_weights - y - shift)
        excess = jnp.where(near, flat * even, (up + down) / 2 - flat)
        moved = jnp.where(near, flat * (z + odd), (up - down) / 2)
        tilted = excess + flat
    else:
        excess = jnp.where(near, flat * (even + odd), up - flat * (1 + y))
        moved = excess + flat * y
        tilted = up
    excess = excess.sum()
    total = excess + jnp.exp(-shift)
    value = shift + jnp.log1p(excess + jnp.expm1(-shift))
    slope = jnp.sum(moved * atoms) / total
    return Cumulants(t, value, slope, jnp.sum(tilted * atoms * atoms) / total - slope * slope)


def _series(square: Array, first: int) -> Array:
    total = jnp.zeros_like(square)
    for order in range(first + 8, first - 1, -2):
        total = total * square + 1 / math.factorial(order)
    return total


def _ratio(value: Array, t: Array, p: Array | int) -> Array:
    # Two divisions, because t**2 can overflow where the quotient is in range.
    return p * (value / t) / (t if isinstance(p, int) else t ** (p - 1))


def _cell(left: Cumulants, right: Cumulants, p: Array | int) -> tuple[Array, Array]:
    """A bound on the ratio between two points, and where that bound peaks."""
    a, b, margin = left.t, right.t, _ULPS * eps(left.t)
    width = b - a
    ends = [jnp.maximum(k.curvature * (1 - margin) - margin * k.slope**2, 0) for k in (left, right)]
    bend = jnp.minimum(*ends) * jnp.exp(-(width**2) / 32) / 2
    low, rise = left.value * (1 + margin), (right.value - left.value) * (1 + margin) / width
    # K(t) <= low + rise (t - a) - bend (t - a)(b - t) = constant + linear t + bend t**2.
    constant, linear = low - rise * a + bend * a * b, rise - bend * (a + b)
    square = ((p - 1) * linear) ** 2 + 4 * (2 - p) * p * bend * constant
    peak = -2 * p * constant / ((p - 1) * linear + jnp.sqrt(jnp.maximum(square, 0)))
    t = jnp.clip(jnp.where((constant < 0) & (linear > 0), peak, a), a, b)
    inside = _ratio(low + (t - a) * (rise - bend * (b - t)), t, p)
    at_ends = jnp.maximum(_ratio(left.value, a, p), _ratio(right.value, b, p)) * (1 + margin)
    return jnp.maximum(inside, at_ends), t


def _head(variance: Array, right: Cumulants, p: Array | int) -> Array:
    """A bound on the ratio between 0 and a point."""
    b = right.t
    most = jnp.minimum((variance + tiny(b)) * jnp.exp(b), 0.25)
    rise, bulge = _ratio(right.value, b, 2) - variance, (most * b) ** 2 / 6 + tiny(b)
    u = jnp.clip(0.5 + rise / (2 * bulge), 0, 1)
    bound = jnp.minimum(variance + u * (rise + bulge * (1 - u)), most) * (1 + _ULPS * eps(b))
    return bound if isinstance(p, int) else bound * p / 2 * b ** (2 - p)


def _tail(left: Cumulants, reach: Array, p: Array | int) -> Array:
    """A bound on the ratio from a point to infinity."""
    low = left.value * (1 + _ULPS * eps(reach))
    reach = reach + tiny(reach) ** 0.5
    t = jnp.maximum(p / (p - 1) * (left.t - low / reach), left.t)
    return jnp.where(left.t > 0, _ratio(low + reach * (t - left.t), t, p), jnp.inf)


class _Walk(NamedTuple):
    left: Cumulants
    width: Array
    sign: Array
    sides: Array
    best: Array
    best_t: Array
    upper: Array
    steps: Array


def _enclose(
    atoms: Array, log_weights: Array, p: Array | int, symmetric: bool
) -> tuple[Array, Array]:
    """The enclosure, and the signed t at which the ratio is largest."""
    zero = jnp.zeros((), atoms.dtype)
    tolerance = max(_TOLERANCE, 4 * _ULPS * eps(atoms))
    variance = jnp.sum(jnp.exp(log_weights) * atoms * atoms)
    origin = Cumulants(zero, zero, zero, variance)
    highest, lowest = atoms.max(), -atoms.min()

    def step(walk: _Walk) -> _Walk:
        a = walk.left.t
        right = cumulants(a + walk.width, walk.sign * atoms, log_weights, symmetric)
        met = _ratio(right.value, right.t, p)
        best = jnp.maximum(walk.best, met)
        slack = jnp.where(walk.steps < _EAGER, tolerance, max(tolerance, _EASED))
        slack *= jnp.exp(0.1 * jnp.maximum(walk.steps - _PATIENCE, 0))
        level = jnp.maximum(best * (1 + slack), walk.upper)
        bound, peak = _cell(walk.left, right, p)
        bound = jnp.where(a > 0, bound, _head(variance, right, p))
        passed = bound <= level
        left = jax.tree.map(lambda new, old: jnp.where(passed, new, old), right, walk.left)
        shorter = jnp.clip(peak - a, walk.width / 4, walk.width * 0.7)
        # Where the ratio is flat, a cell's excess over its ends grows like its width**4.
        ends = jnp.maximum(met, jnp.where(a > 0, _ratio(walk.left.value, a, p), bound))
        room = jnp.where(bound > ends, (level - ends) / (bound - ends), jnp.inf)
        longer = walk.width * jnp.clip(0.95 * jnp.sqrt(jnp.sqrt(room)), 1, 2)
        rest = _tail(left, jnp.where(walk.sign > 0, highest, lowest), p)
        done = rest <= level
        upper = jnp.maximum(jnp.where(passed, bound, 0), jnp.where(done, rest, 0))
        return _Walk(
            left=jax.tree.map(lambda new, old: jnp.where(done, new, old), origin, left),
            width=jnp.where(done, 1, jnp.where(passed, longer, shorter)),
            sign=jnp.where(done, -walk.sign, walk.sign),
            sides=walk.sides - done,
            best=best,
            best_t=jnp.where(met > walk.best, walk.sign * right.t, walk.best_t),
            upper=jnp.maximum(walk.upper, upper),
            steps=walk.steps + 1,
        )

    # The first probe goes where the most telling atom alone would put the peak.
    surprise = 0.7 - log_weights
    guesses = jnp.abs(atoms) / surprise ** ((p - 1) / p)
    first = jnp.argmax(guesses)
    start = _Walk(
        left=origin,
        width=p / (p - 1) * (surprise[first] - 0.35) / jnp.abs(atoms[first]),
        sign=jnp.sign(atoms[first]),
        sides=jnp.where(jnp.maximum(highest, lowest) > 0, 1 if symmetric else 2, zero),
        best=jnp.where(p == 2, variance, 0),
        best_t=zero,
        upper=zero,
        steps=zero,
    )
    walk = jax.lax.while_loop(lambda w: (w.sides > 0) & (w.steps < _STEPS), step, start)

    # Newton's steps fix the peak to full precision, which makes the value smooth in the law.
    def polish(_: int, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        t, best, best_t = state
        t = jnp.abs(t) if symmetric else t
        k = cumulants(jnp.abs(t), jnp.sign(t) * atoms, log_weights, symmetric)
        met, moved = _ratio(k.value, k.t, p), k.t * k.slope
        bend = k.t * (k.t * k.curvature) - 2 * p * moved + p * (p + 1) * k.value
        after = jnp.where(bend < 0, t * (1 - (moved - p * k.value) / bend), t)
        return after, jnp.fmax(best, met), jnp.where(met > best, t, best_t)

    t = jnp.where(walk.best_t == 0, eps(atoms) ** 0.2, walk.best_t)
    _, best, best_t = jax.lax.fori_loop(0, 3, polish, (t, walk.best, walk.best_t))
    upper = jnp.maximum(walk.upper, best * (1 + tolerance))
    return jnp.where(walk.sides > 0, jnp.inf, upper), best_t


def enclose_scale(
    atoms: Array, log_weights: Array, p: Array | int = 2, *, symmetric: bool = False
) -> Array:
    """The least a with K(t) <= (a |t|)**p / p for all t, from above, for 1 < p <= 2.

    The weights sum to 1, and an atom without weight is 0. The atoms have mean 0 and range 1, or
    with `symmetric` lie in [0, 1/2], reach 1/2, and get a fair sign. The integer p = 2 avoids
    powers. Derivatives are those of the ratio at its peak, by the envelope theorem.
    """
    fixed = jax.lax.stop_gradient((atoms, log_weights))
    upper, t = _enclose(*fixed, p if isinstance(p, int) else jax.lax.stop_gradient(p), symmetric)
    # Hoeffding's lemma holds whatever the walk found.
    upper = jnp.where(p == 2, jnp.fmin(upper, 0.25), upper)
    scale = jax.lax.stop_gradient(upper ** (1 / p))
    return scale + _slope_only(symmetric, atoms, log_weights, None if isinstance(p, int) else p, t)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _slope_only(symmetric: bool, atoms: Array, weights: Array, p: Array | None, t: Array) -> Array:
    """0, with the derivatives of the scale that t alone gives. A plain call compiles nothing."""
    return jnp.zeros_like(t)


@_slope_only.defjvp
def _slope_only_jvp(symmetric: bool, primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    t = jax.lax.stop_gradient(primals[-1])
    size = jnp.maximum(jnp.abs(t), eps(t))

    def change(atoms: Array, log_weights: Array, order: Array | None) -> Array:
        p = 2 if order is None else order
        at_peak = cumulants(size, jnp.where(t < 0, -atoms, atoms), log_weights, symmetric).value
        smooth = jnp.maximum(_ratio(at_peak, size, p), tiny(t)) ** (1 / p)
        return smooth - jax.lax.stop_gradient(smooth)

    return jax.jvp(change, primals[:-1], tangents[:-1])
