"""What a source of data tells the tail bounds: a bound on its log-MGF, and the tail that follows.

A tail has two methods. `exponent(t)` is an E with P(statistic > t) <= exp(-E), and `radius(E)`
is a t for a given E. Throughout, the statistic is 1/n-Lipschitz in each of n draws, as a mean is.
"""

import abc
from collections.abc import Callable
from typing import ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core import Flag, Values, eps, round_up, tiny
from ..measures import safe_divide, safe_power
from ._sizes import as_divisor, finite_part, times

# Errors in a scale, or in the argument of a log-MGF, amount to a change of unit.
_UNIT_ULPS = 64
# The value of a log-MGF, with XLA's log1p in it.
_MGF_ULPS = 192
# An exponent that no probability or sample size can tell from infinity.
_HUGE = 1e12
# Lambda is first sought on this grid of logs, in units of the space, and then by halving the step.
_GRID_POINTS, _GRID_STEP, _HALVINGS = 416, 0.125, 20


def _excess(deviation: Array, shift: Array | float, unit: Array, most: Array | float) -> Array:
    """(deviation - shift) / unit, from below, and within [0, most]."""
    margin = _UNIT_ULPS * eps(deviation)
    deviation = jnp.minimum(deviation, jnp.finfo(deviation.dtype).max)
    excess = jnp.maximum(deviation * (1 - margin) - shift * (1 + margin), 0)
    far = excess > unit * most
    return jnp.where(far, most, safe_divide(jnp.where(far, 0, excess), unit))


class PowerTail(NamedTuple):
    """The log-MGF is at most lambda shift + (scale lambda)**p / p."""

    scale: Array
    p: Array | int = 2
    shift: Array | float = 0.0

    def exponent(self, deviation: Array) -> Array:
        q = self.p / (self.p - 1)
        ratio = _excess(deviation, self.shift, finite_part(self.scale), _HUGE ** (1 / q))
        return jnp.where(jnp.isinf(self.scale), 0, safe_power(ratio, q) / q)

    def radius(self, exponent: Array) -> Array:
        q = self.p / (self.p - 1)
        radius = self.shift + times(self.scale, (q * exponent) ** (1 / q))
        return radius * (1 + _UNIT_ULPS * eps(radius))


class ChernoffTail(NamedTuple):
    """The statistic is at most shift plus a mean of n increments with log-MGFs below `log_mgf`.

    Every lambda gives a true bound, so the search for one is not differentiated. `log_mgf` is a
    pytree, and `unit` is the rough size of an increment, which is 0 only if they vanish.
    """

    log_mgf: Callable[[Array], Array]
    unit: Array
    n: Array
    shift: Array | float = 0.0

    def exponent(self, deviation: Array) -> Array:
        ratio = _excess(deviation, self.shift, jax.lax.stop_gradient(self.unit), _HUGE)
        least = self._minimize(lambda u, k, ratio: k - u * ratio, ratio)
        return self.n * jnp.maximum(-least, 0)

    def radius(self, exponent: Array) -> Array:
        least = self._minimize(lambda u, k, budget: (k + budget) / u, exponent / self.n)
        radius = self.shift + times(jax.lax.stop_gradient(self.unit), least)
        return radius * (1 + _UNIT_ULPS * eps(radius))

    def _minimize(self, objective: Callable[[Array, Array, Array], Array], given: Array) -> Array:
        unit = as_divisor(self.unit)
        log_mgf, fixed = jax.lax.stop_gradient((self.log_mgf, given))

        def score(u: Array, k: Array) -> Array:
            # A user's function may close over what is being differentiated.
            k = jax.lax.stop_gradient(k)
            return jnp.where(k < jnp.inf, objective(u, k, fixed), jnp.inf)

        # A minimum of two convex bounds is not convex, so a local search alone would not do.
        grid = jnp.exp(_GRID_STEP * (jnp.arange(_GRID_POINTS, dtype=unit.dtype) - _GRID_POINTS / 2))
        scores = score(grid, jax.lax.map(lambda u: log_mgf(u / unit), grid, batch_size=16))

        def halve(best: tuple[Array, Array], step: Array) -> tuple[tuple[Array, Array], None]:
            near = best[0] * jnp.exp(jnp.stack([-step, step]))
            met = score(near, jax.vmap(log_mgf)(near / unit))
            u = jnp.where(met[0] < met[1], near[0], near[1])
            u = jnp.where(met.min() < best[1], u, best[0])
            return (u, jnp.minimum(met.min(), best[1])), None

        steps = _GRID_STEP / 2 ** jnp.arange(1, _HALVINGS + 1, dtype=unit.dtype)
        u = jax.lax.scan(halve, (grid[jnp.argmin(scores)], scores.min()), steps)[0][0]
        # In a huge unit lambda can underflow, and the log-MGF at 0 would be too small.
        lam = jnp.maximum(u / unit, tiny(u))
        return objective(u, round_up(self.log_mgf(lam), _MGF_ULPS), given)


Tail = PowerTail | ChernoffTail


def probability(exponent: Array, sides: int, spent: float) -> Array:
    """sides exp(-exponent) + spent, at most 1, and never rounded to 0."""
    return jnp.minimum(round_up(sides * jnp.exp(-exponent) + spent, 8) + sides * tiny(exponent), 1)


Tails = Callable[[Array], dict[str, Tail]]


class Source(eqx.Module):
    """Where the draws come from."""

    # Simplest first, which is how ties are broken. No method beats all of the `_strongest`.
    _methods: ClassVar[tuple[str, ...]]
    _strongest: ClassVar[tuple[str, ...]]

    @abc.abstractmethod
    def _valid(self) -> Flag:
        """The constructor's checks again: a transform or an optimizer makes one without it."""

    @abc.abstractmethod
    def _tails(self, p: Array | int) -> Tails:
        """Each method's tail as a cheap function of n. What is not used is never compiled."""

    def _has_gaussian(self) -> bool:
        """Whether it has the method "gaussian" too, which no other then beats."""
        return False

    def _spent(self) -> float:
        """The probability that this description of the data is wrong."""
        return 0.0

    def _with_padded_factors(self) -> Self:
        """The source with `pad_factor` applied to each number that multiplies a size."""
        return self

    def _magnification(self) -> Values:
        """The most by which those numbers multiply a size that underflow has hidden."""
        return 1.0


class Increments(eqx.Module):
    """Bounds on the log-MGF of a centred 1-Lipschitz function of one draw."""

    @abc.abstractmethod
    def _scales(self, p: Array | int) -> dict[str, Array]:
        """For each method an a with log-MGF <= (a lambda)**2 / 2, or with power p for "orlicz"."""

    @abc.abstractmethod
    def _log_mgf(self, lam: Array) -> Array:
        """The best bound at one lambda >= 0."""

    @abc.abstractmethod
    def _mean_distance(self) -> Array: ...

    @abc.abstractmethod
    def _unit(self) -> Array:
        """A finite size of the space, which is 0 only for a point mass."""

    def _concentrated(self) -> "Increments":
        """The same, with Gaussian concentration for every Gaussian coordinate."""
        return self


class DistanceLaw(Increments):
    """The law of the distance between two independent draws, which is all that the bounds use."""

    @abc.abstractmethod
    def _metric_diameter(self) -> Array: ...

    @abc.abstractmethod
    def _diameter(self, p: Array | int) -> Array:
        """The Orlicz diameter, from above. The integer p = 2 avoids powers."""

    @abc.abstractmethod
    def _log_cosh(self, lam: Array) -> Array:
        """log E cosh(lambda distance), or more."""

    def _scales(self, p: Array | int) -> dict[str, Array]:
        half, subgaussian = self._metric_diameter() / 2, self._diameter(2)
        return {
            "mcdiarmid": half,
            "subgaussian": subgaussian,
            "orlicz": subgaussian if isinstance(p, int) else self._diameter(p),
            "minimum": jnp.minimum(half, subgaussian),
        }

    def _log_mgf(self, lam: Array) -> Array:
        diameter = self._metric_diameter()
        hoeffding, exact = (lam * finite_part(diameter)) ** 2 / 8, self._log_cosh(lam)
        return jnp.where(jnp.isfinite(diameter) & (hoeffding < exact), hoeffding, exact)


class Independent(Source):
    """A source of independent draws."""

    _methods = ("mcdiarmid", "subgaussian", "minimum", "orlicz", "chernoff")
    _strongest = ("minimum", "chernoff")

    @abc.abstractmethod
    def _law(self) -> Increments: ...

    def _is_metric(self) -> Flag:
        """Whether the triangle inequality holds. Few bounds need it, and it is slow to test."""
        return True

    def _tails(self, p: Array | int) -> Tails:
        law = self._law()
        scales = law._scales(p)

        def at(n: Array) -> dict[str, Tail]:
            tails: dict[str, Tail] = {"chernoff": ChernoffTail(law._log_mgf, law._unit(), n)}
            for name, scale in scales.items():
                power = p if name == "orlicz" else 2
                tails[name] = PowerTail(times(scale, n ** (1 / power - 1)), power)
            if self._has_gaussian():
                tails["gaussian"] = self._gaussian_tail(law._concentrated(), n)
            return tails

        return at

    def _gaussian_tail(self, law: Increments, n: Array) -> Tail:
        return ChernoffTail(law._log_mgf, law._unit(), n)


class Space(Independent):
    """A metric probability space."""

    @abc.abstractmethod
    def _law(self) -> DistanceLaw: ...


class ClosedForm(Space, DistanceLaw):
    """A space that has formulas for the law of its own distance."""

    def _law(self) -> DistanceLaw:
        return self


def check_method(method: str | None, source: Source, methods: tuple[str, ...]) -> None:
    """Raise unless `method` is None, one of `methods`, or "gaussian" on a source that has it."""
    known = methods + ("gaussian",) * source._has_gaussian()
    if method is not None and method not in known:
        raise ValueError(f"method must be one of {known}, but is {method!r}")
