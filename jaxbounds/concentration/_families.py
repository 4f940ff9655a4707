"""Families on the line that are known through K(t) = log E cosh(t distance) = cgf(t) + cgf(-t).

Each writes K in a form that cannot cancel. `read_source` makes them from concrete, checked
parameters of SciPy's laws.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import Flag, Values, check_nonnegative, eps, round_up, tiny
from ._sizes import as_divisor, times
from ._source import ClosedForm, DistanceLaw
from ._standard import Bernoulli, pole

# The enclosure's grid of t, in units of 1 / width. Its excess is a quarter of its squared log-step.
_GRID = 1e-3, 1e9, 4096


class LineLaw(DistanceLaw):
    """A law whose diameters are finite only if it lies in an interval of known width."""

    def _width(self) -> Array | None:
        """The length of that interval, or None."""
        return None

    def _metric_diameter(self) -> Array:
        width = self._width()
        return jnp.full_like(self._unit(), jnp.inf) if width is None else width

    def _diameter(self, p: Array | int) -> Array:
        width = self._width()
        if width is None:
            return self._metric_diameter()
        unit, order = as_divisor(width), p if isinstance(p, int) else jnp.minimum(p, 2)
        fixed = jax.lax.stop_gradient(self)
        grid = jnp.geomspace(*_GRID, dtype=unit.dtype)
        values = jax.lax.map(lambda t: fixed._log_cosh(t / unit), grid, batch_size=256)
        upper, peak = jax.lax.stop_gradient(_enclose_ratio(grid, values, order))
        # By the envelope theorem, the derivatives are those of the ratio at its peak.
        smooth = (order * self._log_cosh(peak / unit) + tiny(unit)) ** (1 / order) / peak
        scale = round_up(upper ** (1 / order)) + (smooth - jax.lax.stop_gradient(smooth))
        # Hoeffding's lemma, for each of the two draws.
        scale = jnp.where(p == 2, jnp.fmin(scale, round_up(width / unit * 0.5**0.5, 4)), scale)
        return times(jnp.where(width == 0, 0, unit), jnp.where(p > 2, jnp.inf, scale))


def _enclose_ratio(grid: Array, values: Array, p: Array | int) -> tuple[Array, Array]:
    """A bound on sup p K(t) / t**p from bounds on K, for distances of at most 1; and its peak.

    Below the grid, (exp K - 1) / t**p increases. Between two points K lies under its chord, and
    past any point under a line of slope 1.
    """
    values = round_up(values, 256) + tiny(values) / eps(values)

    def under_line(start: Array, stop: Array | float, value: Array, slope: Array | float) -> Array:
        t = jnp.clip(p / (p - 1) * (start - value / slope), start, stop)
        return jnp.nan_to_num(p * (value + slope * (t - start)) / t**p, nan=jnp.inf, posinf=jnp.inf)

    slopes = jnp.maximum(jnp.diff(values) / jnp.diff(grid), tiny(grid))
    head = p * jnp.expm1(values[0]) / grid[0] ** p
    cells = jnp.append(head, under_line(grid[:-1], grid[1:], values[:-1], slopes))
    cells = jnp.where(values < jnp.inf, cells, jnp.inf)
    totals = jnp.maximum(jax.lax.cummax(cells), under_line(grid, jnp.inf, values, 1.0))
    covered = jnp.arange(len(grid)) <= jnp.argmin(totals)
    return totals.min(), grid[jnp.argmax(jnp.where(covered, values / grid**p, 0))]


# Terms of the beta law's series. The rest is bounded by a geometric series.
_TERMS = 1024


class _Family(ClosedForm, LineLaw):
    """`mean` bounds the mean distance, and 1 / `unit` is about the t at which K reaches 1."""

    mean: Values
    unit: Values

    def _valid(self) -> Flag:
        return check_nonnegative(self.mean, "mean") & check_nonnegative(self.unit, "unit")

    def _mean_distance(self) -> Array:
        return self.mean

    def _unit(self) -> Array:
        return self.unit


class Gamma(_Family):
    """K = -shape log(1 - (scale t)**2)."""

    shape: Values
    scale: Values

    def _log_cosh(self, lam: Array) -> Array:
        return self.shape * pole(lam * self.scale)


class Poisson(_Family):
    """K = 4 rate sinh(t / 2)**2, which outgrows every power of t."""

    rate: Values

    def _log_cosh(self, lam: Array) -> Array:
        return (2 * jnp.sqrt(self.rate) * jnp.sinh(lam / 2)) ** 2


class NegativeBinomial(_Family):
    """K = -count log(1 - (ratio sinh(t / 2))**2), where ratio = 2 sqrt(1 - p) / p."""

    count: Values
    ratio: Values

    def _log_cosh(self, lam: Array) -> Array:
        return self.count * pole(self.ratio * jnp.sinh(lam / 2))


class Gumbel(_Family):
    """A sum of `count` Gumbel variables: K = count log(y / sin y), at y = pi scale t."""

    count: Values
    scale: Values

    def _log_cosh(self, lam: Array) -> Array:
        y = jnp.minimum(math.pi * lam * self.scale, 4)
        # The series of 1 - sin(y) / y. It ends with a positive term, and so errs upwards.
        terms = [(-1) ** k / math.factorial(2 * k + 3) for k in range(14, -1, -1)]
        return self.count * pole(y * jnp.sqrt(jnp.polyval(jnp.array(terms, y.dtype), y**2)))


class Binomial(_Family):
    """A sum of `count` independent coins, whose K is `count` times one coin's."""

    count: Values
    coin: Bernoulli

    def _width(self) -> Array:
        return self.count * self.coin._law()._metric_diameter()

    def _log_cosh(self, lam: Array) -> Array:
        return self.count * (self.coin._law()._log_cosh(lam) + tiny(lam))

    def _diameter(self, p: Array | int) -> Array:
        return round_up(times(self.count ** (1 / p), self.coin._law()._diameter(p)))


class Beta(_Family):
    """The beta law on an interval of this `width`. With c = a + b, at a width of 1::

        E cosh(t distance) = 1F1(a; c; t) 1F1(a; c; -t) = sum_k g_0 ... g_(k-1) t**(2k) / k!
        g_k = (a + k) (b + k) / ((c + k) (c + 2k) (c + 2k + 1))

    Every term is positive. So K <= `curvature` t**2 too, where that is at least every geometric
    mean of g_0, ..., g_k.
    """

    width: Values
    # The logs of the coefficients of t**2, t**4, ..., and of a bound on the ratio of later ones.
    log_terms: Values
    log_ratio: Values
    curvature: Values

    def __init__(self, mean: Values, unit: Values, a: float, b: float, width: float):
        self.mean, self.unit, self.width = mean, unit, np.float64(width)
        a, b, c, k = min(a, b), max(a, b), a + b, np.arange(_TERMS, dtype=float)

        def log_factors(first: np.ndarray, last: np.ndarray) -> np.ndarray:
            """log g_k from above, for each run of k."""
            below = np.log([c + first, c + 2 * first, c + 2 * first + 1]).sum(0)
            return np.log(a + last) + np.log(b + last) - below + 1e-13

        self.log_terms = np.cumsum(log_factors(k, k) - np.log1p(k))
        self.log_ratio = np.log(max((a + _TERMS) / (1 + _TERMS), 1)) - 2 * np.log(c + 2 * _TERMS)
        edges = np.unique(np.floor(np.append(0, np.geomspace(1, 100 * (c + 1), 50_000))))
        sums = np.cumsum(np.diff(edges) * log_factors(edges[:-1], edges[1:] - 1))
        # Every g_k is at most 1 / (4 (c + k)), and at most 1 / (4 (c + 1)).
        curvature = max(np.exp(np.max(sums / edges[1:])), 1 / (4 * (c + edges[-1])))
        self.curvature = np.float64(min(curvature, 1 / (4 * (c + 1))) * (1 + 1e-9))

    def _width(self) -> Array:
        return self.width

    def _log_cosh(self, lam: Array) -> Array:
        t = lam * self.width + tiny(lam)
        powers = 2 * jnp.log(t) * jnp.arange(1, _TERMS + 1, dtype=t.dtype)
        logs = self.log_terms + powers + 4 * eps(t) * (jnp.abs(self.log_terms) + jnp.abs(powers))
        ratio = round_up(t * jnp.exp(self.log_ratio / 2), 64)
        # With the later terms, the last is at most 1 / (1 - ratio**2) times itself.
        logs = logs.at[-1].add(pole(jnp.minimum(ratio, 0.999)))
        series = jnp.where(ratio < 0.999, jax.nn.softplus(jax.nn.logsumexp(logs)), jnp.inf)
        return jnp.minimum(series + tiny(t), t * jnp.minimum(self.curvature * t, 1))
