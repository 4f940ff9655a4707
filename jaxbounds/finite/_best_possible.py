"""The lower limit of every bound that sees only a finite problem's channel and metric."""

import dataclasses
import os
from typing import ClassVar

import numpy as np

from .._core import float64, refuse_above, shown_above, storable, storage, under_trace
from ..measures import normalize
from ._interior_point import maximize
from ._problem import FiniteProblem
from ._scales import table_scales

MAX_HYPOTHESES = 256
# Distinct scenarios times constrained pairs of hypotheses, and times all pairs.
MAX_INCREMENTS = 1_000_000
MAX_BLOCK_ENTRIES = 50_000_000


@storable("BestPossible")
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class BestPossible:
    """What :func:`best_possible` returns: a lower limit, with the process that attains it.

    Attributes:
        value: no bound on E gen from the problem's channel and metric is lower. A Python float.
        process: X[s, w], shape [S, W], in the units of gen. Each column has mean 0, each
            difference of two columns has an MGF scale of at most ``metric / sqrt(n)``, and
            E X[S, W] is `value`, but for a rounding margin.
        kind: ``"lower bound"``. `delta` and `standard_error` are None.

    >>> least = jb.best_possible(jb.FiniteProblem([0.5, 0.5], np.eye(2), 1 - np.eye(2)))
    >>> print(f"{least.value:.3f}", np.diff(least.process).round(3).tolist())
    0.500 [[-1.0], [1.0]]
    """

    value: float
    process: np.ndarray

    kind: ClassVar[str] = "lower bound"
    delta: ClassVar[None] = None
    standard_error: ClassVar[None] = None

    def save(self, path: str | os.PathLike) -> None:
        """Write the value and the process to one .npz, for :func:`load`."""
        storage.write(path, self)

    def __repr__(self) -> str:
        shown = 0.0 - shown_above(-self.value, 6)
        return f"<BestPossible: any bound on E gen from this channel and metric is >= {shown:.6g}>"


def best_possible(problem: FiniteProblem) -> BestPossible:
    """How low a bound on E gen could be, if it sees only the channel and the metric.

    Such a bound cannot tell the learner's gaps from any other centred process X[s, w] whose
    differences have MGF scales of at most ``metric / sqrt(n)``. So it is at least the largest
    E X[S, W] among them, which is a convex program. That covers :class:`Chain`, :class:`Coupling`
    and the other chains on the metric. It does not cover a bound that reads `scales` or the loss
    table, or one on ``problem.per_sample()``, which has a limit of its own.

    The value errs low, typically by under 0.1%: the process that is found is divided by its largest
    ratio of scale to metric, with the scales enclosed from above. The true gaps are never read.

    Scenarios with the same posterior count as one, and so do those too rare to matter. The limits
    are 256 hypotheses, 1e6 such scenarios times pairs of hypotheses (not counting a pair whose
    distance is the sum of two others), and 5e7 such scenarios times W squared. It takes seconds up
    to about 3e4 scenarios times pairs, and minutes from about 2e5.

    Args:
        problem: a concrete :class:`FiniteProblem`.

    >>> problem = jb.examples.finite("mode-erm")
    >>> print(f"{jb.best_possible(problem).value / problem.true_gap():.2f}")
    1.26
    """
    if not isinstance(problem, FiniteProblem):
        raise ValueError(f"problem must be a FiniteProblem, but is {problem!r:.60}")
    if under_trace(problem):
        raise ValueError("best_possible cannot run under jit, vmap or grad")
    refuse_above(len(problem.metric), MAX_HYPOTHESES, "the hypotheses", "use fewer of them")
    problem = problem._without_truth()._for_certificate()
    problem._valid()
    weights, posterior = normalize(problem.weights), normalize(problem.posterior)
    metric = np.minimum(problem.metric, problem.metric.T) / np.sqrt(problem.n)
    # For a centred X, E X[S, W] = sum(gains * X). Measured from one row, a small gain keeps its
    # digits.
    moved = posterior - posterior[weights.argmax()]
    gains = weights[:, None] * (moved - weights @ moved)
    paths = _tree_paths(metric, int(np.argmax(weights @ posterior)))
    if not np.any(gains @ paths):
        return BestPossible(0.0, np.zeros_like(posterior))

    groups = _pool(weights, moved, np.abs(gains @ paths).sum(1))
    law = np.bincount(groups, weights)
    pooled = np.stack([np.bincount(groups, column) for column in gains.T], 1)
    rows = _constraints(metric, paths)
    what, hint = "the distinct scenarios times", "use per_sample(), a smaller n or fewer hypotheses"
    refuse_above(len(law) * len(rows), MAX_INCREMENTS, f"{what} the pairs of hypotheses", hint)
    refuse_above(len(law) * metric.size, MAX_BLOCK_ENTRIES, f"{what} W squared", hint)

    variables = maximize((pooled @ paths).T, rows, law)
    process = _scaled_to_fit(_process(variables, paths, law), law, metric)
    terms = pooled * process
    value = terms.sum() - 1e-12 * np.abs(terms).sum()
    return BestPossible(max(float(value), 0.0), process[groups])


def _tree_paths(metric: np.ndarray, root: int) -> np.ndarray:
    """The lengths [W, F] of the edges on each hypothesis' path in a minimum spanning tree.

    A process is a variable for each edge, summed along these paths, so the variables are of size 1
    however uneven the distances are. An edge too short to survive that sum is left out.
    """
    size = len(metric)
    paths, parents = np.zeros((size, size)), np.full(size, root)
    nearest = np.where(np.arange(size) == root, np.nan, metric[root])
    for _ in range(size - 1):
        child = np.nanargmin(nearest)
        paths[child] = paths[parents[child]]
        if nearest[child] > 1e-10 * paths[child].sum():
            paths[child, child] = nearest[child]
        nearest[child] = np.nan
        closer = metric[child] < nearest
        nearest[closer], parents[closer] = metric[child, closer], child
    return paths[:, paths.any(0)]


def _constraints(metric: np.ndarray, paths: np.ndarray) -> np.ndarray:
    """Each increment over its distance, in the tree's variables, less those that others imply."""
    paths, twins = np.unique(paths, axis=0, return_inverse=True)
    distances = np.full((len(paths),) * 2, np.inf)
    np.minimum.at(distances, np.ix_(twins.ravel(), twins.ravel()), metric)
    needed = np.triu(np.ones_like(distances, bool), 1)
    for legs in distances:
        # The MGF scale is a norm, so it obeys the triangle inequality.
        shorter = np.maximum.outer(legs, legs) < 0.999 * distances
        needed &= ~(shorter & (np.add.outer(legs, legs) <= (1 + 1e-5) * distances))
    return np.subtract(*(paths[ends] for ends in np.nonzero(needed))) / distances[needed, None]


def _pool(weights: np.ndarray, moved: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """A group for each scenario. Any grouping is valid, since the process is constant on each.

    By Jensen's inequality, pooling equal posteriors loses nothing. The scenarios that hold the last
    millionth of `sizes` form one more group.
    """
    fingerprints = np.einsum("sw,w->s", moved, np.random.default_rng(0).random(moved.shape[1]))
    groups = np.unique(fingerprints, return_inverse=True)[1]
    totals, masses = np.bincount(groups, sizes), np.bincount(groups, weights)
    order = np.argsort(totals)
    minor = order[np.cumsum(totals[order]) <= 1e-6 * totals.sum()]
    names = np.arange(len(totals))
    # A group of no weight, or next to none, would only widen the range of slopes.
    names[minor] = -1 if masses[minor].sum() > 1e-6 * masses.max() else masses.argmax()
    return np.unique(names[groups], return_inverse=True)[1]


def _process(variables: np.ndarray, paths: np.ndarray, law: np.ndarray) -> np.ndarray:
    # Twins get copies of one column, so that their difference is exactly 0.
    distinct, twins = np.unique(paths, axis=0, return_inverse=True)
    centred = variables - (variables @ law)[:, None]
    return (distinct @ centred).T[:, twins.ravel()]


def _scaled_to_fit(process: np.ndarray, law: np.ndarray, metric: np.ndarray) -> np.ndarray:
    """The process over its largest ratio of enclosed scale to metric, among all pairs."""
    with float64():
        scales = np.asarray(table_scales(process.T, law, False)[1])
    with np.errstate(divide="ignore"):
        ratio = np.max(scales[scales > 0] / metric[scales > 0], initial=0)
    # The last factor covers the rounding of this division in the closest pairs.
    return process / (ratio * (1 + 1e-5)) if ratio > 0 else 0 * process
