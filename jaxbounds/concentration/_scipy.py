"""SciPy's laws as spaces: the frozen ones, and the random variables of its newer kind.

`read_source` checks a law's parameters and returns one of the library's spaces, or one of the
families below. Each of those writes K(t) = log E cosh(t distance) in a form that cannot cancel.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import (
    EXACT_INTEGERS,
    Flag,
    Values,
    check_nonnegative,
    eps,
    read,
    refuse_above,
    round_up,
    tiny,
)
from ._cumulant import LineLaw
from ._finite import FiniteSpace
from ._sizes import times
from ._source import ClosedForm, Space
from ._standard import Bernoulli, Exponential, Gaussian, Laplace, Uniform, pole

# Terms of the beta law's series. The rest is bounded by a geometric series.
_TERMS = 1024
# The most values of a law that is taken as a finite space.
_MAX_VALUES = 4096
# Past this shape parameter SciPy's distribution functions lose the law beside its offset.
_LARGEST_SHAPE = 1e9
# Families with a tail heavier than exponential, whatever their parameters.
_HEAVY = (
    *("alpha", "betanbinom", "betaprime", "burr", "burr12", "cauchy", "f", "fisk", "foldcauchy"),
    *("gibrat", "halfcauchy", "invgamma", "invweibull", "johnsonsu", "landau", "levy", "levy_l"),
    *("loglaplace", "lognorm", "lomax", "ncf", "nct", "pareto", "skewcauchy", "t", "yulesimon"),
    "zipf",
)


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


def read_source(source: Any) -> Any:
    """The space of a scipy.stats law. Anything else is returned as it is."""
    if not any(cls.__module__.startswith("scipy.stats") for cls in type(source).__mro__):
        return source
    # It is slow to import, and whoever made the law has done so.
    from scipy import stats

    if hasattr(source, "iccdf"):
        source = _frozen(source, stats)
    if isinstance(source, type(stats.multivariate_normal())):
        return Gaussian(covariance=source.cov)
    family = getattr(source, "dist", source)
    if isinstance(family, stats.rv_discrete) and hasattr(family, "pk"):
        table: Any = family
        with np.errstate(divide="ignore"):
            return FiniteSpace.from_points(table.xk, np.log(table.pk))
    name = str(getattr(family, "name", None) or type(family).__name__)
    # A user's subclass may have any name.
    known = type(family) is type(getattr(stats, name, None))
    if known and name in _HEAVY:
        raise ValueError(
            f"scipy.stats.{name} has no moment generating function near 0, which every bound here "
            "needs: clip the data to an interval, and describe the clipped law"
        )
    if not known or name not in (*_FAMILIES, *_FINITE):
        raise ValueError(
            f"the family {name} is not known here: give its cumulant generating function to "
            f"CumulantLaw. The known families are {_known_families()}"
        )
    if family is source:
        raise ValueError(f"scipy.stats.{name} must be frozen: call it with its parameters")
    shapes, scale = _parameters(source, name)
    if name in _FINITE:
        return _finite_space(name, *_FINITE[name](*shapes))
    floats = [float(shape) for shape in shapes]
    return _FAMILIES[name](_ScipyLaw(family, floats, scale), *floats)


def _frozen(law: Any, stats: Any, scale: Any = 1.0) -> Any:
    """The frozen law of `scale` times one of SciPy's random variables, up to a shift and a sign."""
    name = type(law).__name__ if type(law).__module__.startswith("scipy.stats") else None
    if name == "ShiftedScaledDistribution":
        if np.ndim(law.loc) > 0 or not np.isfinite(law.loc):
            raise ValueError(f"the shift and the scale of {law} must be single finite numbers")
        return _frozen(law._dist, stats, scale * abs(law.scale))
    if name in ("Normal", "StandardNormal"):
        return stats.norm(law.mu, scale * law.sigma)
    if name == "Logistic":
        return stats.logistic(0, scale)
    if name == "Uniform":
        # SciPy has rounded each end to a float, which can move a large integer.
        far = np.maximum(abs(law.a), abs(law.b))
        return stats.uniform(0, scale * (law.b - law.a + np.spacing(far) * (far >= EXACT_INTEGERS)))
    if name == "Binomial":
        return stats.binom(law.n, law.p)
    # The class that `make_distribution` makes of a family calls that family's methods.
    for formula, options in (("_pdf_formula", {"scale": scale}), ("_pmf_formula", {})):
        family: Any = getattr(getattr(law, formula, None), "__self__", None)
        if name and isinstance(family, stats.rv_continuous | stats.rv_discrete):
            return family(**law._original_parameters, **options)
    raise ValueError(
        f"the random variable {law} is not known here: give its cumulant generating function to "
        "CumulantLaw. The known ones are Normal, Uniform, Logistic, Binomial, make_distribution of "
        f"one of {_known_families()}, and their shifts and multiples"
    )


def _known_families() -> str:
    return ", ".join(sorted([*_FAMILIES, *_FINITE]))


def _parameters(law: Any, family: str) -> tuple[list[Fraction], float]:
    """The exact shape parameters, in scipy's order, and the scale."""
    shapes = (law.dist.shapes or "").replace(",", " ").split()
    given = dict(zip([*shapes, "loc", "scale"], law.args, strict=False)) | law.kwds
    for name, value in given.items():
        if np.ndim(value) > 0:
            raise ValueError(
                f"{name} of scipy.stats.{family} must be a single number: for independent "
                "coordinates, pass a list of laws to Product"
            )
    numbers = {name: float(read(value, name, ndim=0)) for name, value in given.items()}
    invalid = ValueError(f"scipy.stats.{family} is not a law at the parameters {numbers}")
    if not np.isfinite([*numbers.values()]).all() or numbers.get("scale", 1) <= 0:
        raise invalid
    exact = [Fraction(np.asarray(given[name]).item()) for name in shapes]
    if family == "randint":
        exact = [exact[0] % 1, exact[1] - exact[0]]
    if np.isnan(law.dist.support(*map(float, exact))).any():
        raise invalid
    return exact, numbers.get("scale", 1.0)


def _finite_space(family: str, count: Fraction, log_ratio: Callable[[int], float]) -> Space:
    what = f"the values of scipy.stats.{family}"
    refuse_above(int(count), _MAX_VALUES, what, "use CumulantLaw")
    log_weights = np.cumsum([0, *map(log_ratio, range(int(count) - 1))])
    return FiniteSpace.from_points(np.arange(len(log_weights)), log_weights)


class _ScipyLaw:
    """A family at its shape parameters, with no location, which could only lose digits."""

    def __init__(self, family: Any, shapes: list[float], scale: float):
        self.family, self.shapes, self.scale = family, shapes, scale

    def build(self, kind: Callable[..., Space], jump: float, *fields: Any) -> Space:
        """The space. `jump` is the size of a rare large value, in units of the scale."""
        with np.errstate(all="ignore"):
            mean, variance = self.family.stats(*self.shapes)
            if variance == 0 and hasattr(self.family, "pmf"):
                return Uniform(0, 0)
            if not 0 < variance < np.inf:
                raise ValueError(f"the variance of scipy.stats.{self.family.name} is out of range")
            distance = self._mean_distance(mean, math.sqrt(variance))
        sizes = self.scale * distance, self.scale * max(math.sqrt(variance), jump)
        return kind(*(x if isinstance(x, Space) else np.float64(x) for x in (*sizes, *fields)))

    def _mean_distance(self, mean: float, deviation: float) -> float:
        """2 times the integral of F (1 - F), from above. F is the distribution function."""
        if max(self.shapes, default=0) > _LARGEST_SHAPE:
            return math.sqrt(2) * deviation * (1 + 1e-9)
        grid = mean + deviation * np.sinh(np.linspace(-12, 12, 4097))
        lattice = hasattr(self.family, "pmf")
        grid = np.unique(np.floor(np.append(grid, mean + 1)) if lattice else grid)
        below, above = self.family.cdf(grid, *self.shapes), self.family.sf(grid, *self.shapes)
        # On the integers F is constant from each one up to the next.
        most = np.where(lattice & (np.diff(grid) == 1), below[:-1], below[1:])
        # The two tails are bounded by the Cauchy-Schwarz inequality.
        tails = deviation * (np.sqrt(below[0]) + np.sqrt(above[-1]))
        integral = 2 * (np.sum(most * above[:-1] * np.diff(grid)) + tails)
        return np.fmin(integral, math.sqrt(2) * deviation) * (1 + 1e-9)


def _gamma(law: _ScipyLaw, shape: float, factor: float = 1) -> Space:
    return law.build(Gamma, factor, shape, factor * law.scale)


def _negative_binomial(law: _ScipyLaw, count: float, p: float, q: float) -> Space:
    return law.build(NegativeBinomial, 1 / p, count, 2 * math.sqrt(q) / p)


def _gumbel(law: _ScipyLaw, count: float = 1) -> Space:
    return law.build(Gumbel, 1, count, law.scale)


# Only the law of X - X' matters, so a sum or a difference of independent variables counts them.
_FAMILIES: dict[str, Callable[..., Space]] = {
    "norm": lambda law: Gaussian(law.scale),
    "uniform": lambda law: Uniform(0, law.scale),
    "laplace": lambda law: Laplace(law.scale),
    "expon": lambda law: Exponential(law.scale),
    "gamma": _gamma,
    "erlang": _gamma,
    "chi2": lambda law, df: _gamma(law, df / 2, 2),
    "beta": lambda law, a, b: law.build(Beta, 1 / (a + b + 1), a, b, law.scale),
    "gumbel_l": _gumbel,
    "gumbel_r": _gumbel,
    "logistic": lambda law: _gumbel(law, 2),
    "bernoulli": lambda law, p: Bernoulli(p),
    "binom": lambda law, n, p: law.build(Binomial, 1, n, Bernoulli(p)),
    "poisson": lambda law, rate: law.build(Poisson, 1, rate),
    "skellam": lambda law, first, second: law.build(Poisson, 1, first + second),
    "nbinom": lambda law, n, p: _negative_binomial(law, n, p, 1 - p),
    "geom": lambda law, p: _negative_binomial(law, 1, p, 1 - p),
    "planck": lambda law, rate: _negative_binomial(law, 1, -math.expm1(-rate), math.exp(-rate)),
    "dlaplace": lambda law, rate: _negative_binomial(law, 2, -math.expm1(-rate), math.exp(-rate)),
}


def _log(ratio: Fraction) -> float:
    return math.log(ratio.numerator) - math.log(ratio.denominator) if ratio else -math.inf


def _beta_binomial(n: Fraction, a: Fraction, b: Fraction) -> tuple[Fraction, Callable]:
    return n + 1, lambda k: _log((n - k) * (k + a) / ((k + 1) * (n - k - 1 + b)))


def _hypergeometric(total: Fraction, good: Fraction, drawn: Fraction) -> tuple[Fraction, Callable]:
    low = max(good + drawn - total, 0)

    def log_ratio(k: Fraction) -> float:
        return _log((good - k) * (drawn - k) / ((k + 1) * (total - good - drawn + k + 1)))

    return min(good, drawn) - low + 1, lambda k: log_ratio(low + k)


# Families on a run of integers: its length, and the log of the (k + 1)th probability over the kth.
# SciPy's own logs cancel beside a large parameter, and underflow at far values that still count.
_FINITE: dict[str, Callable[..., tuple[Fraction, Callable[[int], float]]]] = {
    "betabinom": _beta_binomial,
    "boltzmann": lambda rate, count: (count, lambda k: -float(rate)),
    "hypergeom": _hypergeometric,
    "nhypergeom": lambda total, good, r: _beta_binomial(good, r, total - good - r + 1),
    "randint": lambda low, high: (high - low, lambda k: 0.0),
    "zipfian": lambda power, count: (count, lambda k: -power * math.log1p(1 / (k + 1))),
}
