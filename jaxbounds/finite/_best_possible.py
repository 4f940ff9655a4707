"""The lower limit of every bound that sees only a finite problem's channel and metric.

`best_possible` writes the worst process in variables Y[f, s], one for each edge f of a spanning
tree and each scenario s. A matrix B turns them into the increments over their distances. It then
maximizes a linear function of Y, where each row y of B Y must obey, at every slope t,

    ratio(y, t) = 2 log E exp(t (y - E y)) / t^2  <=  1,

which is a convex constraint. It is imposed on a grid of slopes, whose points move to the ratio's
peaks, by the method of multipliers with a barrier on them. Unlike an interior-point method, that
lets a Newton step cross the constraints, of which thousands may be nearly tight at once.

The solver certifies nothing: the scales of what it returns are enclosed afterwards. It is NumPy,
since the sizes differ for each problem and compiling would take longer than solving.
"""

import dataclasses
import os
from typing import ClassVar, NamedTuple

import numpy as np
import scipy

from .._core import (
    check_interrupt,
    float64,
    refuse_above,
    shown_above,
    storable,
    storage,
    under_trace,
)
from ..measures import normalize
from ._loss_table import table_scales
from ._problem import FiniteProblem

# Slopes of each sign, and the points of each one's cell at which a peak is looked for.
_SLOPES, _FINE = 12, 9
# The barrier's weight falls by this factor at each stage, until it costs under the tolerance.
# A few more stages then only move the slopes and the multipliers.
_SHRINK, _TOLERANCE, _MAX_MOVES = 5.0, 4e-4, 4
# The penalty on a violation, times the tree's edges: at first, and its growth at each stage.
_PENALTY, _GROWTH = 4.0, 2.5
_MAX_STAGES, _MAX_NEWTON, _MAX_CG = 24, 12, 200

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
    to about 1e5 scenarios times pairs, and minutes from about 4e5.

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

    variables = _maximize((pooled @ paths).T, rows, law)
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


class _Point(NamedTuple):
    variables: np.ndarray
    # 1 - ratio for each row and slope [E, T].
    slack: np.ndarray
    # The density [E, T, S] of each tilted law against the plain one, and its total [E, T].
    densities: np.ndarray
    totals: np.ndarray


class _Stage(NamedTuple):
    """The smooth, concave function that stands for the program in one stage.

    It is the objective plus, for each constraint, the least over m > 0 of::

        m slack + (m - estimate)^2 / (2 penalty) - barrier log m
    """

    estimates: np.ndarray
    penalty: float
    barrier: float

    def multipliers(self, slack: np.ndarray) -> np.ndarray:
        """The best m, which is the positive root of a quadratic."""
        half, product = (self.estimates - self.penalty * slack) / 2, self.penalty * self.barrier
        larger = np.abs(half) + np.sqrt(half**2 + product)
        return np.where(half > 0, larger, product / larger)

    def terms(self, slack: np.ndarray) -> float:
        m = self.multipliers(slack)
        moved = (m - self.estimates) ** 2 / (2 * self.penalty)
        return float(np.sum(m * slack + moved - self.barrier * np.log(m)))

    def stiffness(self, multipliers: np.ndarray) -> np.ndarray:
        """How fast each multiplier falls as its slack grows."""
        return 1 / (1 / self.penalty + self.barrier / multipliers**2)


def _maximize(gains: np.ndarray, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Y [F, S] that nearly maximizes sum(gains * Y), for B = `rows` and positive `weights` [S].

    Each row of `gains` sums to 0, and `rows` has full column rank.
    """
    program = _Program(gains / np.abs(gains).sum(), rows, weights)
    variables, count = np.zeros_like(gains), program.slopes.size
    stage = _Stage(np.full_like(program.slopes, 1 / count), _PENALTY / len(gains), 1 / count)
    best, most, value, settled = variables, 0.0, 0.0, 0
    for _ in range(_MAX_STAGES):
        point, barrier = program.at(variables), stage.barrier
        for _ in range(_MAX_NEWTON):
            check_interrupt()
            point, gain = program.newton_step(point, stage)
            if gain < max(0.05 * barrier * count**0.5, 0.02 * _TOLERANCE * value):
                break
        variables = point.variables
        value, ratio = float(np.vdot(program.gains, variables)), program.move_slopes(variables)
        if value / np.sqrt(ratio) > most:
            best, most = variables, value / np.sqrt(ratio)
        # The barrier lowers the optimum by at most its weight for each constraint.
        if barrier * count > _TOLERANCE * value:
            barrier /= _SHRINK
        elif (settled := settled + 1) > _MAX_MOVES or most > (1 - _TOLERANCE / 2) * value:
            break
        stage = _Stage(stage.multipliers(point.slack), _GROWTH * stage.penalty, barrier)
    return best


class _Program:
    def __init__(self, gains: np.ndarray, rows: np.ndarray, weights: np.ndarray) -> None:
        self.gains, self.rows, self.weights = gains, rows, weights
        # The ratio of an atom of probability p peaks near the slope sqrt(2 log(1 / p)).
        top = np.arcsinh(1 + 1.3 * np.sqrt(-2 * np.log(weights.min())))
        count = 2 * _SLOPES * _FINE
        fine = np.sinh(top * (2 * np.arange(count) + 1 - count) / count)
        self.cells = fine.reshape(-1, _FINE)
        self.slopes = np.tile(self.cells[:, _FINE // 2], (len(rows), 1))

    def at(self, variables: np.ndarray, slopes: np.ndarray | None = None) -> _Point:
        slopes, values = self.slopes if slopes is None else slopes, self._centred(variables)
        ends = np.where(slopes > 0, values.max(1, keepdims=True), values.min(1, keepdims=True))
        densities = values[:, None] - ends[..., None]
        densities *= slopes[..., None]
        totals = np.exp(densities, out=densities) @ self.weights
        slack = 1 - 2 * (slopes * ends + np.log(totals)) / slopes**2
        return _Point(variables, slack, densities, totals)

    def _centred(self, variables: np.ndarray) -> np.ndarray:
        return self.rows @ (variables - (variables @ self.weights)[:, None])

    def newton_step(self, point: _Point, stage: _Stage) -> tuple[_Point, float]:
        """The next point, and the gain that a full step predicted. It overwrites the densities."""
        # The tilted laws less the plain one.
        tilts, multipliers = point.densities, stage.multipliers(point.slack)
        tilts *= self.weights
        tilts /= point.totals[..., None]
        tilts -= self.weights
        ascent = self.gains - self.rows.T @ _vecmat(2 * multipliers / self.slopes, tilts)
        direction = self._direction(tilts, multipliers, stage.stiffness(multipliers), ascent)
        predicted, terms = float(np.vdot(ascent, direction)), stage.terms(point.slack)
        for size in 0.5 ** np.arange(40):
            moved = self.at(point.variables + size * direction)
            gain = size * np.vdot(self.gains, direction) + stage.terms(moved.slack) - terms
            if gain >= 0.1 * size * predicted:
                return moved, predicted
        return point, 0.0

    def _direction(
        self, tilts: np.ndarray, multipliers: np.ndarray, stiffness: np.ndarray, ascent: np.ndarray
    ) -> np.ndarray:
        """Newton's direction, by conjugate gradients.

        The Hessian is a block for each scenario, which is the preconditioner, plus a term of rank
        one for each constraint.
        """
        shape = ascent.shape
        diagonal = 2 * (_vecmat(multipliers, tilts) + multipliers.sum(1)[:, None] * self.weights)
        diagonal = np.maximum(diagonal, 0)
        rank_one = 4 * stiffness / self.slopes**2 - 2 * multipliers
        # A rare scenario has almost no curvature until it nears its limit. This bounds its step.
        damping = np.abs(ascent) / 4
        blocks = np.stack([(self.rows.T * column) @ self.rows for column in diagonal.T])
        index = np.arange(shape[0])
        blocks[:, index, index] += damping.T + 1e-12 * blocks[:, index, index] + 1e-100
        inverses = np.linalg.inv(blocks)

        def hessian(flat: np.ndarray) -> np.ndarray:
            change = self._centred(flat.reshape(shape))
            means = _matvec(tilts, change)
            pulled = diagonal * change + _vecmat(rank_one * means, tilts)
            pulled -= 2 * (multipliers * means).sum(1)[:, None] * self.weights
            return (self.rows.T @ pulled).ravel() + damping.ravel() * flat

        def precondition(flat: np.ndarray) -> np.ndarray:
            return _matvec(inverses, flat.reshape(shape).T).T.ravel()

        matrix, guess = (
            scipy.sparse.linalg.LinearOperator((ascent.size,) * 2, apply, dtype=float)  # pyright: ignore[reportCallIssue]
            for apply in (hessian, precondition)
        )
        solved = scipy.sparse.linalg.cg(matrix, ascent.ravel(), rtol=1e-2, maxiter=_MAX_CG, M=guess)
        return solved[0].reshape(shape)

    def move_slopes(self, variables: np.ndarray) -> float:
        """Moves each slope whose cell holds a peak towards it, and returns the largest ratio."""
        slack = np.stack([self.at(variables, slopes).slack for slopes in self.cells.T], -1)
        line = np.pad(slack.reshape(len(slack), -1), ((0, 0), (1, 1)), constant_values=np.inf)
        peaks = (line[:, 1:-1] <= np.minimum(line[:, :-2], line[:, 2:])).reshape(slack.shape)
        highest = np.where(peaks, slack, np.inf).argmin(-1)
        found = self.cells[np.arange(len(self.cells)), highest]
        # Half way, since a peak shifts when its constraint does.
        self.slopes = np.where(peaks.any(-1), (found + self.slopes) / 2, self.slopes)
        return 1 - slack.min()


def _matvec(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Each matrix times its vector."""
    return (matrices @ vectors[..., None])[..., 0]


def _vecmat(vectors: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """Each vector times its matrix."""
    return (vectors[:, None] @ matrices)[:, 0]
