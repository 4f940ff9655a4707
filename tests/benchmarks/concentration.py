"""Radii beside exact quantiles, and from samples: python tests/benchmarks/concentration.py"""

import numpy as np
from scipy import optimize, stats

from jaxbounds import concentration as c

N, DELTA = 40, 0.02


def laws():
    print(f"law | radius at n = {N}, delta = {DELTA} | exact, for the mean | ratio")
    for name, law, total in [
        ("norm()", stats.norm(), stats.norm(0, N**0.5)),
        ("gamma(2.5)", stats.gamma(2.5), stats.gamma(2.5 * N)),
        ("poisson(3)", stats.poisson(3), stats.poisson(3 * N)),
        ("binom(20, 0.1)", stats.binom(20, 0.1), stats.binom(20 * N, 0.1)),
        ("nbinom(4, 0.25)", stats.nbinom(4, 0.25), stats.nbinom(4 * N, 0.25)),
    ]:

        def excess(t, total=total):
            return total.sf(total.mean() + N * t) + total.cdf(total.mean() - N * t) - DELTA

        radius, exact = float(c.radius(law, n=N, delta=DELTA)), optimize.bisect(excess, 0, 100)
        print(f"{name} | {radius:.3f} | {exact:.3f} | {radius / exact:.2f}")


def from_samples(size=10_000):
    print(
        f"{size} samples, delta = 0.025 | radius at n = {size}, delta = 0.05 | with the law known"
    )
    for name, samples, law in [
        ("10 ones", np.arange(size) < 10, c.Bernoulli(10 / size)),
        ("half ones", np.arange(size) % 2, c.Bernoulli(0.5)),
        ("uniform", np.random.default_rng(0).random(size), c.Uniform()),
    ]:
        space = c.diameter_confidence_bound(samples, metric_diameter=1, delta=0.025).space
        radii = (c.radius(x, n=size, delta=0.05, method="chernoff") for x in (space, law))
        print(name, *(f"{float(radius):.4f}" for radius in radii), sep=" | ")


if __name__ == "__main__":
    laws()
    from_samples()
