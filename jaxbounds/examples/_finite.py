"""Small finite problems whose gap is known exactly."""

import numpy as np

from ..finite import ERM, FiniteProblem, Gibbs

FINITE_NAMES = ("mean-gibbs", "mean-erm", "threshold-erm", "mode-erm", "median-gibbs")


def finite(name: str, n: int | None = None) -> FiniteProblem:
    """A named finite problem, at its usual sample size unless `n` is given.

    =================  =======================================  ===============  ==
    name               hypotheses and loss                      learner          n
    =================  =======================================  ===============  ==
    ``mean-gibbs``     24 means of a coin, squared loss         Gibbs, beta 30   30
    ``mean-erm``       the same                                 ERM              30
    ``threshold-erm``  4 thresholds on 3 points, 0-1 loss       ERM              8
    ``mode-erm``       4 modes of a die, 0-1 loss               ERM              12
    ``median-gibbs``   16 medians of a die, absolute loss       Gibbs, beta 20   10
    =================  =======================================  ===============  ==

    >>> print(f"{jb.examples.finite('mode-erm').true_gap():.6f}")
    0.148967
    """
    faces = np.arange(4)
    match name:
        case "mean-gibbs" | "mean-erm":
            loss, p_z = (np.linspace(0, 1, 24)[:, None] - np.arange(2)) ** 2, [0.7, 0.3]
            usual, learner = 30, Gibbs(30) if name == "mean-gibbs" else ERM()
        case "threshold-erm":
            x, y = np.divmod(np.arange(6), 2)
            positive = np.array([0.2, 0.45, 0.8])[x]
            loss, p_z = (x >= faces[:, None]) != y, np.where(y, positive, 1 - positive) / 3
            usual, learner = 8, ERM()
        case "mode-erm":
            loss, p_z, usual, learner = 1 - np.eye(4), [0.3, 0.27, 0.23, 0.2], 12, ERM()
        case "median-gibbs":
            loss, p_z = abs(np.linspace(0, 3, 16)[:, None] - faces), [0.3, 0.25, 0.25, 0.2]
            usual, learner = 10, Gibbs(20)
        case _:
            raise ValueError(f"name must be one of {', '.join(FINITE_NAMES)}, but is {name!r}")
    return FiniteProblem.from_learner(loss, np.array(p_z), usual if n is None else n, learner)
