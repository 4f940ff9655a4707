"""The largest mean that a centred variable Y of scale 1 can have on an event.

Let phi(q) be the most that E[Y; A] can be on an event of probability q. It is concave, and
E (Y - x)_+ is at most the convex function e(x) = max_q phi(q) - q x::

    Gaussian       phi(q) = the normal density at its q-quantile
    MGF scale      phi(q) = q (1 - q) sqrt(2 log((1 - q) / q) / (1 - 2q))
    Orlicz norm    phi(q) = q log(2 / q)^(1/p)

The second is attained by a Y with two values (the Kearns-Saul scale). A chord lies above a convex
function, so a table of e that is read linearly errs on the safe side.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy.special import expit, ndtr

from .._core import eps

_CHORDS = 4096
# The table covers the probabilities down to exp(-_DEPTH).
_DEPTH = 40


@dataclasses.dataclass(frozen=True)
class Excess:
    """Bounds on e at even levels. `chances` are minus the slopes before, between and after."""

    levels: np.ndarray
    values: np.ndarray
    chances: np.ndarray

    def on_events(self, chances: Array) -> Array:
        """phi at each of the probabilities, from above. Any level x gives e(x) + q x."""
        levels, values, slopes = self._tables(chances)
        at = jnp.searchsorted(-slopes[1:-1], -jax.lax.stop_gradient(chances))
        margin = 4 * eps(chances) * (values[at] + chances * jnp.abs(levels[at]))
        return values[at] + chances * levels[at] + margin

    def maximum(self, shifts: Array, scales: Array, counted: Array) -> tuple[Array, Array]:
        """A bound on E max_t (shifts[t] + scales[t] Y_t) over the counted t, and the worst law.

        For any level, the maximum is at most that level plus the sum of the excesses over it. At
        the best level their chances sum to 1.
        """
        levels, values, slopes = self._tables(scales)
        low, high = float(self.levels[0]), float(self.levels[-1])

        def excesses(level: Array, shifts: Array, scales: Array) -> tuple[Array, Array]:
            x = jax.lax.stop_gradient((level - shifts) / scales)
            chord = jnp.floor(jnp.clip((x - low) * (_CHORDS / (high - low)), -1, _CHORDS))
            chord = chord.astype(int) + 1
            # From the chord's right end, so that both terms are positive.
            end, chances = jnp.minimum(chord, _CHORDS), jnp.where(counted, slopes[chord], 0)
            terms = scales * values[end] + chances * (scales * levels[end] + shifts - level)
            return chances, jnp.where(counted, terms, 0)

        fixed = jax.lax.stop_gradient((shifts, scales))

        def halve(_: int, bracket: Array) -> Array:
            is_high = excesses(bracket.mean(), *fixed)[0].sum() < 1
            return bracket.at[is_high.astype(int)].set(bracket.mean())

        reach = jnp.array([[low], [high]], scales.dtype)
        bracket = jnp.where(counted, fixed[0] + reach * fixed[1], -jnp.inf).max(1)
        bracket = jax.lax.fori_loop(0, 24, halve, bracket)
        # The total chance jumps past 1 in the bracket. The mixture of its ends that has a total of
        # exactly 1 has the gradient of the minimum, even where one small scale makes the jump.
        chances, terms = jax.vmap(excesses, (0, None, None))(bracket, shifts, scales)
        over, under = chances.sum(1)
        weight = jnp.clip((1 - under) / jnp.maximum(over - under, eps(scales)), 0, 1)
        weights = jnp.stack([weight, 1 - weight])
        # A rounding error in x acts as one in that point's shift.
        margin = 16 * eps(scales) * (fixed[0].max() + (high - low + 1) * fixed[1].max())
        value = (weights * (bracket + terms.sum(1))).sum() + margin
        return value, (weights[:, None] * chances).sum(0)

    def _tables(self, like: Array) -> tuple[Array, ...]:
        return tuple(jnp.asarray(x, like.dtype) for x in (self.levels, self.values, self.chances))


@functools.lru_cache(maxsize=32)
def excess_of(p: float | None, gaussian: bool) -> Excess:
    # Points of the curve, where x = phi'(q) and e = phi(q) - q x.
    z = np.linspace(-_DEPTH, _DEPTH, 16 * _CHORDS)
    if gaussian:
        x = z * np.sqrt(2 / _DEPTH)
        e = np.exp(-(x**2) / 2) / np.sqrt(2 * np.pi) - x * ndtr(-x)
    elif p is None:
        q, span = expit(-z), np.sqrt(2 * z / np.tanh(z / 2))
        x = span * (np.tanh(z / 2) - (1 / z - 1 / np.sinh(z)) / 2)
        e = q * (expit(z) * span - x)
    else:
        depth = np.log(2) + (z + _DEPTH) / 2
        slope = depth ** (1 / p - 1) / p
        x, e = depth ** (1 / p) - slope, 2 * np.exp(-depth) * slope
    levels = np.linspace(x[0], x[-1] + 1e-6, _CHORDS + 1)
    values = np.interp(levels, x, e) * (1 + 1e-12)
    # Past its ends, e falls no faster than the level rises, and never grows.
    return Excess(levels, values, np.r_[1, -np.diff(values) / np.diff(levels), 0])
