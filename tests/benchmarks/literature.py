"""The literature's examples, as multiples of the truth: python tests/benchmarks/literature.py"""

import numpy as np

import jaxbounds as jb

CIRCLE_ROWS = (
    "Dyadic chaining, recalled formula",
    "Stochastic chaining, recalled formula",
    "Partition chain",
    "Chain",
    "Flow along the circle",
)


def show(label, *cells):
    cells = (cell if isinstance(cell, str) else f"{cell:.3f}" for cell in cells)
    print(label, *cells, sep=" | ", flush=True)


def ratio(bound, problem, **options):
    return jb.tighten(bound, problem, progress=False, **options).value / problem.true_gap()


def circle():
    show("circle, 1 / epsilon", *CIRCLE_ROWS)
    for inverse in (20, 50, 100, 200, 400):
        table = jb.compare(jb.examples.circle(1 / inverse), progress=False)
        show(inverse, *(table[label].value / table.truth["E gen"] for label in CIRCLE_ROWS))


def gaussian_mean():
    print("\nGaussian mean, n = 100 (double a ratio for units of variance / n)")
    problem, precisions = jb.examples.gaussian_mean(100), 2.0 ** np.arange(-60, 120)
    # Each level halves the variance of the added noise, and adds its root mean square length.
    squares = -np.diff(1 / (1 + precisions))
    show("Dyadic noise, by formula", np.sqrt(squares * np.log1p(precisions[1:])).sum())
    show("Chain, at its start", ratio(jb.Chain(), problem, steps=0))
    for label, result in jb.compare(problem, progress=False).items():
        show(label, result.value / problem.true_gap())


def dimensions():
    design, variances = np.random.default_rng(0).normal(size=(200, 10)), 1 / np.arange(1, 11)
    gaussian = jb.GaussianProblem
    problems = {
        "mean, variances 1 / j": gaussian.mean_estimation(variances, 100),
        "the same, per sample": gaussian.mean_estimation(variances, 100).per_sample(),
        "least squares, 200 rows": gaussian.linear_regression(design),
        "Gibbs regression, beta 100": gaussian.linear_regression(design, beta=100),
    }
    bounds = (jb.Chain(), jb.Coupling(), jb.StochasticChain(), jb.GeodesicChain())
    show("\n10 dimensions", *(type(bound).__name__ for bound in bounds))
    for label, problem in problems.items():
        show(label, *(ratio(bound, problem) for bound in bounds))


if __name__ == "__main__":
    circle()
    gaussian_mean()
    dimensions()
