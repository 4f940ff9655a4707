"""Wasserstein over the truth: without shifts, as the library fits them, and by linear programs.

The last alternates exact transport plans with exact shifts, from many random starts.
Run: python tests/benchmarks/shifts.py
"""

import numpy as np
import ot
from scipy.optimize import linprog

import jaxbounds as jb
from jaxbounds.examples import FINITE_NAMES


def exact(problem, shifts):
    """The bound at these shifts, and its mixed plan."""
    table = problem.loss + shifts[:, None]
    cost, marginal = abs(table[:, None] - table).max(-1), problem.weights @ problem.posterior
    plans = np.array([ot.emd(row, marginal, cost) for row in problem.posterior])
    mixed = np.tensordot(problem.weights, plans, 1)
    return np.sum(mixed * cost), mixed


def best_shifts(problem, mixed):
    """The shifts that are best for a mixed plan, as the multipliers of a circulation."""
    (u, v), size = np.nonzero(np.triu(mixed + mixed.T, 1)), len(mixed)
    h, flows = problem.loss[u] - problem.loss[v], (mixed + mixed.T)[u, v]
    incidence = (np.eye(size)[u] - np.eye(size)[v]).T
    limits = np.column_stack([-flows, flows])
    found = linprog(-(h.max(1) + h.min(1)) / 2, A_eq=incidence, b_eq=np.zeros(size), bounds=limits)
    return found.eqlin.marginals


def alternated(problem, starts=8, rounds=4):
    rng, least = np.random.default_rng(0), np.inf
    for size in np.geomspace(0.01, 1, starts):
        shifts = size * rng.normal(size=len(problem.loss)) - problem.loss.mean(1)
        for _ in range(rounds):
            value, mixed = exact(problem, shifts)
            least, shifts = min(least, value), best_shifts(problem, mixed)
    return least


if __name__ == "__main__":
    problems = {name: jb.examples.finite(name) for name in FINITE_NAMES}
    for seed in range(4):
        rng = np.random.default_rng(seed)
        loss, p_z = rng.random((16, 4)) + rng.random((16, 1)) / 4, rng.dirichlet(np.full(4, 3))
        learner = jb.learners.ERM() if seed % 2 else jb.learners.Gibbs(10)
        problems[f"random {seed}"] = jb.FiniteProblem.from_learner(loss, p_z, 4, learner)
    print(
        "| Problem, per sample | No shifts | Wasserstein | Linear programs |\n|---|---:|---:|---:|"
    )
    for name, problem in problems.items():
        view = problem.per_sample()
        unshifted = exact(view, np.zeros(len(view.loss)))[0]
        values = unshifted, jb.tighten(jb.Wasserstein(), view).value, alternated(view)
        print("|", " | ".join([name, *(f"{x / view.true_gap():.4f}" for x in values)]), "|")
