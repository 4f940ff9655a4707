"""Theorem 1's best prior at 2000 x 500, to a certified gap of 1e-8, beside SciPy's L-BFGS-B.

Run: python tests/benchmarks/prior.py
"""

import time

import jax
import numpy as np
from scipy.optimize import minimize
from scipy.special import softmax
from timing import compiled, random_problem, side_by_side

from jaxbounds.finite._information import best_prior

GAP = 1e-8


def lbfgs(weights, posterior, start):
    """Over logits, with exact gradients, until the same gap is certified."""
    seen = {"gap": np.inf, "calls": 0}

    def objective(logits):
        prior = softmax(logits)
        ratio = posterior / prior
        root = np.sqrt(np.log1p(ratio))
        slopes = weights @ (ratio * ratio / (2 * (1 + ratio) * root))
        seen.update(gap=min(seen["gap"], slopes.max() - prior @ slopes), calls=seen["calls"] + 1)
        return weights @ np.sum(posterior * root, 1), prior * (prior @ slopes - slopes)

    def stop(intermediate_result):
        if seen["gap"] <= GAP:
            raise StopIteration

    options, began = {"ftol": 0, "gtol": 0, "maxiter": 5000}, time.perf_counter()
    minimize(objective, start, jac=True, method="L-BFGS-B", callback=stop, options=options)
    return time.perf_counter() - began, seen["calls"], seen["gap"]


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    rng, process = np.random.default_rng(0), random_problem(2000, 500)
    cases = {
        "Gibbs posteriors": process.posterior,
        "Dirichlet posteriors": rng.dirichlet(np.full(500, 0.3), 2000),
    }
    for name, posterior in cases.items():
        fixed_point, compiling = compiled(best_prior, process.weights, posterior)
        (ours,) = side_by_side(fixed_point)
        print(f"{name}: {ours * 1e3:.0f} ms to {fixed_point()[1]:.0e}, compiling {compiling:.1f} s")
        starts = {"uniform": np.zeros(500), "the marginal": np.log(process.weights @ posterior)}
        for origin, start in starts.items():
            theirs, calls, gap = lbfgs(process.weights, posterior, start)
            print(
                f"  {theirs / ours:.0f} times faster than L-BFGS-B from {origin} "
                f"({theirs:.1f} s and {calls} evaluations to {gap:.0e})"
            )
