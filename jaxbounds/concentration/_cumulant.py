"""Laws on the line that are known through K(t) = log E cosh(t distance) = cgf(t) + cgf(-t)."""

from collections.abc import Callable
from typing import Any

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
    compiled,
    eps,
    is_floating,
    namespace,
    one_trace,
    read64,
    read_ends,
    require,
    round_up,
    shared,
    tiny,
)
from .._core.tracing import centred_with_error
from ..measures import safe_sqrt
from ._sizes import as_divisor, call_for_number, cast_sizes, common_dtype, times
from ._source import DistanceLaw, Space
from ._standard import width_between

# How far a function may be from the properties of a cgf, beyond its rounding errors.
_TOLERANCE = 1e-3
# One for each of the checks that `_inspect` makes.
_MESSAGES = (
    "cgf must be 0 at 0: it is the log of the moment generating function",
    "cgf must be finite near 0, but gives NaN or inf there",
    "cgf must be convex on its domain: check its signs, and the ends of the domain",
    "support is too short for this cgf",
)
# The enclosure's grid of t, in units of 1 / width. Its excess is a quarter of its squared log-step.
_GRID = 1e-3, 1e9, 4096


class CumulantLaw(Space):
    """A law on the line, given by its cumulant generating function cgf(t) = log E exp(t X).

    For two independent draws, log E cosh(t (X - X')) = cgf(t) + cgf(-t), which is all that the
    method "chernoff" needs. It is +inf unless both t and -t are in the domain. Terms that are a
    constant times t cancel in that sum, and are dropped before it is formed. A bound on the
    rounding error of the remaining operations is added, so a formula that cancels is less tight,
    most of all in float32, but not false. That bound is of first order, and takes special functions
    and functions with a custom derivative to be accurate to a few last digits.

    A function that is not 0 at 0, is not convex on its domain, or contradicts its support is
    refused. It is traced again at each call, so that a changed global counts: for many calls pass
    arrays, or use `jit`.

    The bounds are differentiable in the function's parameters: values that it closes over, or its
    floating leaves if it is an Equinox module or a ``jax.tree_util.Partial``.

    Args:
        cgf: A function of one number, written with `jax.numpy` and without loops.
        domain: The ends of the open interval on which it is finite. It must contain 0.
        support: The ends of an interval that holds X. Without a finite one every diameter is +inf,
            since no number of values of the function can prove it finite.

    Example:
        >>> c = jb.concentration
        >>> def inverse_gaussian(t):
        ...     return 1 - jnp.sqrt(1 - 2 * t)
        >>> law = c.CumulantLaw(inverse_gaussian, domain=(-np.inf, 0.5))
        >>> print(f"{c.radius(law, n=100, delta=0.05):.2f}")
        0.39
    """

    _function: "_StaticFunction" = eqx.field(static=True, repr=False)
    _parameters: list[Values] = eqx.field(repr=False)
    # One over the distance from 0 to the domain's nearer end. Rounding it up is safe.
    _inverse_reach: Values = eqx.field(repr=False)
    _width: Values | None = eqx.field(repr=False)

    def __init__(
        self,
        cgf: Callable[[Array], ArrayLike],
        domain: tuple[ArrayLike, ArrayLike],
        *,
        support: tuple[ArrayLike, ArrayLike] | None = None,
    ):
        if not callable(cgf):
            raise ValueError(f"cgf must be a function of one number, but is {cgf!r:.60}")
        leaves, structure = jax.tree.flatten(cgf)
        self._parameters = [read64(x, "cgf's parameters") for x in leaves if _is_parameter(x)]
        self._function = _StaticFunction(
            structure, [None if _is_parameter(x) else x for x in leaves]
        )
        low, high = read_ends(domain, "domain")
        xp = namespace(low, high)
        reach = xp.minimum(-low, high)
        valid = require(
            reach > 0,
            "domain must have 0 strictly inside: the bounds need a moment generating function on "
            "both sides of 0",
        )
        self._inverse_reach = xp.where(valid, 1 / reach, np.nan)
        width = None if support is None else _length(support)
        self._width = None if isinstance(width, np.floating) and width == np.inf else width
        self._valid()
        with one_trace():
            checks = _checks(cast_sizes(self, common_dtype(self)))
        for holds, message in zip(checks, _MESSAGES, strict=True):
            require(holds, message)

    def _valid(self) -> Flag:
        valid = check_nonnegative(self._inverse_reach, "domain")
        if self._width is None:
            return valid
        return valid & check_nonnegative(self._width, "the length of support")

    def _law(self) -> DistanceLaw:
        checks, anchor, unit, offset = jax.lax.stop_gradient(_inspect(jax.lax.stop_gradient(self)))
        return _AnchoredLaw(self, anchor, jnp.where(checks.all(), unit, jnp.nan), offset)

    def _inside(self, t: Array) -> Array:
        return round_up(t * self._inverse_reach, 4) < 1

    def _values(self, points: Array) -> tuple[Array, Array]:
        """The centred cgf at two points, and bounds on its errors there."""
        # A bound evaluates it in several places, which share one trace.
        evaluate, constants = shared(
            (self._function, points.dtype, *map(np.shape, self._parameters)),
            lambda: self._function.trace(self._parameters, points[0]),
        )
        return evaluate(constants, self._parameters, points)

    def _sum(self, t: Array, offset: Array) -> tuple[Array, Array]:
        """cgf(t) + cgf(-t), and a bound on its error if cgf(0) is `offset` from 0."""
        values, errors = self._values(jnp.stack([t, -t]))
        margin = errors.sum() + eps(t) * jnp.abs(values).sum() + 2 * offset + tiny(t)
        return values.sum(), jax.lax.stop_gradient(margin)


class _StaticFunction:
    """A user's function without its floating leaves. Equal ones share a batch in a `Product`."""

    def __init__(self, structure: Any, leaves: list):
        self.structure, self.leaves = structure, leaves

    def trace(self, parameters: list, t: Array) -> tuple[Callable, list]:
        """`centred_with_error` for a vector of t, and its constants."""

        def cgf(parameters: list, t: Array) -> Array:
            rest = iter(parameters)
            leaves = [next(rest) if leaf is None else leaf for leaf in self.leaves]
            return call_for_number(self.structure.unflatten(leaves), "cgf", t).astype(t.dtype)

        evaluate, constants = centred_with_error(cgf, parameters, t)
        return jax.jit(jax.vmap(evaluate, (None, None, 0))), constants

    def __hash__(self) -> int:
        return hash(tuple(map(id, self.leaves)))

    def __eq__(self, other: object) -> bool:
        same = isinstance(other, _StaticFunction) and self.structure == other.structure
        return same and all(a is b for a, b in zip(self.leaves, other.leaves, strict=True))  # pyright: ignore


def _length(support: Any) -> Values:
    # The ends as they were given keep digits that a common dtype would lose.
    ends = read_ends(support, "support")
    return width_between(*(ends[k] if end is None else end for k, end in enumerate(support)))


def _is_parameter(leaf: Any) -> bool:
    return isinstance(leaf, float) or is_floating(leaf)


@compiled
def _checks(law: CumulantLaw) -> tuple[Array, ...]:
    return tuple(_inspect(law)[0])


def _inspect(law: CumulantLaw) -> tuple[Array, Array, Array, Array]:
    """The checks of `_MESSAGES` and the fields of `_AnchoredLaw`, from K at powers of sqrt(2)."""
    dtype = law._inverse_reach.dtype
    most = 100 if dtype == np.float32 else 500
    grid = jnp.asarray(2.0 ** (np.arange(-2 * most, 2 * most) / 2), dtype)
    at_zero, error = (x[0] for x in law._values(jnp.zeros(2, dtype)))
    # Weights that do not quite sum to 1 show at 0. A formula may also be 0 / 0 there.
    offset = jnp.abs(jnp.nan_to_num(at_zero, posinf=0, neginf=0))
    values, errors = jax.vmap(law._sum, (0, None))(grid, offset)
    known = law._inside(grid) & jnp.isfinite(values + errors)
    lower, upper = jnp.where(known, values - errors, 0), jnp.where(known, values + errors, jnp.inf)
    # K is convex and 0 at 0, so K / t increases.
    convex = jnp.all(
        jax.lax.cummax(jnp.maximum(lower, 0) / grid) <= (1 + _TOLERANCE) * upper / grid
    )
    span = jnp.inf if law._width is None else law._width * grid
    fits = jnp.all(lower <= (1 + _TOLERANCE) * jnp.minimum(span, span**2 / 4))
    ratios = jnp.log(jnp.expm1(jnp.maximum(upper, tiny(grid)))) - 2 * jnp.log(grid)
    # Of the points that nearly tie, the last is the farthest from underflow.
    anchor = jnp.where(ratios <= ratios.min() + 64 * eps(grid), grid, 0).max()
    unit = 1 / jnp.where(upper <= 1, grid, anchor).max()
    checks = [jnp.fmax(offset - error, 0) <= _TOLERANCE, ratios.min() < jnp.inf, convex, fits]
    return jnp.stack(checks), anchor, unit, offset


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


class _AnchoredLaw(LineLaw):
    """Bounds on K(t) = cgf(t) + cgf(-t) that allow for rounding, which swamps K near t = 0.

    (exp K - 1) / t**2 increases, so its value at one point, the `anchor`, bounds it at every
    smaller t. The anchor is where that bound is least. The `unit` is NaN if the function failed a
    check, and `offset` is abs(cgf(0)).
    """

    law: CumulantLaw
    anchor: Array
    unit: Array
    offset: Array

    def _width(self) -> Array | None:
        return None if self.law._width is None else self.law._width + 0 * self.unit

    def _unit(self) -> Array:
        return self.unit

    def _upper(self, t: Array) -> Array:
        inside = self.law._inside(t)
        value, error = self.law._sum(jnp.where(t < self.anchor, self.anchor, t), self.offset)
        # Only an infinite bound is sure where the formula overflows.
        return jnp.where(inside & jnp.isfinite(value + error + self.unit), value + error, jnp.inf)

    def _log_cosh(self, lam: Array) -> Array:
        value, ratio = self._upper(lam), jnp.minimum(lam / self.anchor, 1)
        scaled = jnp.log1p(times(jnp.expm1(jnp.where(ratio < 1, value, 0)), ratio**2))
        return jnp.where(lam < 0.999 * self.anchor, scaled, value)

    def _mean_distance(self) -> Array:
        # The root mean square stands in.
        return safe_sqrt(2 * jnp.expm1(self._upper(self.anchor))) / self.anchor
