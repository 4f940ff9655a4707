"""The definitions again, in NumPy and SciPy, and random small spaces to try them on."""

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.spatial.distance import cdist
from scipy.special import log_softmax, logsumexp


def log_cosh(lam, distances, log_weights):
    """log E cosh(lam distance), as the softplus of log(E cosh - 1), in which nothing cancels."""
    logs = log_softmax(log_weights)
    pairs = logs[:, None] + logs
    apart = (distances > 0) & (pairs > -np.inf)
    x = np.multiply.outer(lam, distances[apart])
    terms = pairs[apart] + x + 2 * np.log(-np.expm1(-x)) - np.log(2)
    return np.logaddexp(0, logsumexp(terms, axis=-1)) if apart.any() else 0 * lam


def least(function, low, high, points=200):
    """A minimum from above: a geometric grid, with its four lowest dips refined."""
    grid = np.geomspace(low, high, points)
    met = function(grid)
    dips = 1 + np.flatnonzero((met[1:-1] <= met[:-2]) & (met[1:-1] <= met[2:]))
    refined = [
        minimize_scalar(function, bounds=grid[[i - 1, i + 1]], options={"xatol": 1e-7 * grid[i]})
        for i in sorted(dips, key=met.__getitem__)[:4]
    ]
    return min([met.min(), *(found.fun for found in refined)])


def diameter(distances, log_weights, p=2, points=200):
    """The Orlicz diameter, from below."""
    unit = distances.max()

    def ratio(lam):
        return -p * log_cosh(lam, distances / unit, log_weights) / lam**p

    return unit * (-least(ratio, 1e-4, 1e5, points)) ** (1 / p)


def random_space(rng, points, spread=1.0):
    places = rng.normal(size=(points, 2))
    return cdist(places, places), log_softmax(spread * rng.normal(size=points))


def lipschitz_function(rng, metrics):
    """A table that is 1-Lipschitz along axis i under metrics[i]: the least of 1 to 3 cones."""

    def cone():
        return sum(np.ix_(*(metric[rng.integers(len(metric))] for metric in metrics)))

    return np.min([cone() + rng.normal() for _ in range(rng.integers(1, 4))], axis=0)


def exact_tails(values, masses, count):
    """Some deviations from the mean that are attained, each with the chance of at least as much."""
    values, masses = values[masses > 0], masses[masses > 0]
    deviations = np.abs(values - masses @ values)
    chosen = np.quantile(deviations, np.linspace(0.3, 1, count), method="higher")
    return [(t, masses[deviations >= t].sum()) for t in chosen if t > 1e-9]
