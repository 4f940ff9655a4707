"""Frozen scipy.stats laws as spaces."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .._core import read, refuse_above
from ._families import Beta, Binomial, Gamma, Gumbel, NegativeBinomial, Poisson
from ._finite import FiniteSpace
from ._laws import Bernoulli, Exponential, Gaussian, Laplace, Uniform
from ._source import Space

# The most values of a law that is taken as a finite space.
_MAX_VALUES = 4096
# Families on finitely many integers, which need no formula.
_FINITE = ("betabinom", "boltzmann", "hypergeom", "nhypergeom", "randint", "zipfian")
# For these scipy takes the log of a probability, which underflows at far values that still count.
_LOG_WEIGHTS: dict[str, Callable[..., np.ndarray]] = {
    "boltzmann": lambda values, rate, _: -rate * values,
    "zipfian": lambda values, power, _: -power * np.log(values),
}
# Families with a tail heavier than exponential, whatever their parameters.
_HEAVY = (
    *("alpha", "betanbinom", "betaprime", "burr", "burr12", "cauchy", "f", "fisk", "foldcauchy"),
    *("gibrat", "halfcauchy", "invgamma", "invweibull", "johnsonsu", "landau", "levy", "levy_l"),
    *("loglaplace", "lognorm", "lomax", "ncf", "nct", "pareto", "skewcauchy", "t", "yulesimon"),
    "zipf",
)


def read_source(source: Any) -> Any:
    """The space of a scipy.stats law. Anything else is returned as it is."""
    if not any(cls.__module__.startswith("scipy.stats") for cls in type(source).__mro__):
        return source
    # It is slow to import, and whoever made the law has done so.
    from scipy import stats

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
            f"CumulantLaw. The known families are {', '.join(sorted([*_FAMILIES, *_FINITE]))}"
        )
    if family is source:
        raise ValueError(f"scipy.stats.{name} must be frozen: call it with its parameters")
    shapes, scale = _parameters(source, name)
    law = _Standard(family, shapes, scale)
    return law.finite() if name in _FINITE else _FAMILIES[name](law, *shapes)


def _frozen(law: Any, stats: Any) -> Any:
    """The frozen law for one of scipy's classes of random variables."""
    name = type(law).__name__
    if name in ("Normal", "StandardNormal"):
        return stats.norm(law.mu, law.sigma)
    if name == "Uniform":
        return stats.uniform(law.a, law.b - law.a)
    return stats.binom(law.n, law.p) if name == "Binomial" else law


def _parameters(law: Any, family: str) -> tuple[list[float], float]:
    """The shape parameters, in scipy's order, and the scale."""
    shapes = (law.dist.shapes or "").replace(",", " ").split()
    given = dict(zip([*shapes, "loc", "scale"], law.args, strict=False)) | law.kwds
    for name, value in given.items():
        if np.ndim(value) > 0:
            raise ValueError(
                f"{name} of scipy.stats.{family} must be a single number: for independent "
                "coordinates, pass a list of laws to Product"
            )
    numbers = {name: float(read(value, name, ndim=0)) for name, value in given.items()}
    if not np.isfinite([*numbers.values()]).all() or np.isnan(law.support()).any():
        raise ValueError(f"scipy.stats.{family} is not a law at the parameters {numbers}")
    return [numbers[name] for name in shapes], numbers.get("scale", 1.0)


class _Standard:
    """A family at its shape parameters, with no location, which could only lose digits."""

    def __init__(self, family: Any, shapes: list[float], scale: float):
        self.family, self.shapes, self.scale = family, shapes, scale

    def finite(self) -> Space:
        low, high = self.family.support(*self.shapes)
        what = f"the values of scipy.stats.{self.family.name}"
        refuse_above(int(high - low + 1), _MAX_VALUES, what, "use CumulantLaw")
        values = np.arange(low, high + 1)
        log_weights = _LOG_WEIGHTS.get(self.family.name) or self.family.logpmf
        return FiniteSpace.from_points(values, log_weights(values, *self.shapes))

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


def _gamma(law: _Standard, shape: float, factor: float = 1) -> Space:
    return law.build(Gamma, factor, shape, factor * law.scale)


def _negative_binomial(law: _Standard, count: float, p: float, q: float) -> Space:
    return law.build(NegativeBinomial, 1 / p, count, 2 * math.sqrt(q) / p)


def _gumbel(law: _Standard, count: float = 1) -> Space:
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
