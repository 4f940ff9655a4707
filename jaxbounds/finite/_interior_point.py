"""The largest linear function of some variables whose combinations are all 1-subgaussian.

Y[f, s] is variable f in scenario s. Each row y of B Y must obey, at every slope t,

    ratio(y, t) = 2 log E exp(t (y - E y)) / t^2  <=  1,

which is a convex constraint. A primal-dual interior-point method imposes it on a grid of slopes,
and the grid's points move to the ratio's peaks. Nothing here is certified: the caller encloses the
scales of what comes back. It is NumPy, since the sizes differ for each problem and compiling
would take longer than solving.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from .._core import check_interrupt

# Slopes of each sign, and the points of each one's cell at which a peak is looked for.
_SLOPES, _FINE = 16, 9
# The barrier's weight falls by this factor at each stage, until a stage gains under the tolerance.
# A few more stages then only move the slopes.
_SHRINK, _TOLERANCE, _MAX_MOVES = 3.0, 4e-4, 4
# The share of each constraint's slack that a step keeps. Near a constraint, steps become short.
_KEPT = 0.5
_MAX_STAGES, _MAX_NEWTON, _MAX_CG = 24, 25, 200


class _Point(NamedTuple):
    variables: np.ndarray
    # 1 - ratio for each row and slope [E, T], and the tilted laws less the plain one [E, T, S].
    slack: np.ndarray
    tilts: np.ndarray


def maximize(gains: np.ndarray, rows: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Y [F, S] that nearly maximizes sum(gains * Y), for B = `rows` and positive `weights` [S].

    Each row of `gains` sums to 0, and `rows` has full column rank.
    """
    program = _Program(gains / np.abs(gains).sum(), rows, weights)
    point = program.at(np.zeros_like(gains))
    barrier, value = 1 / point.slack.size, 0.0
    multipliers = np.full_like(point.slack, barrier)
    best, most, settled = point.variables, 0.0, 0
    for _ in range(_MAX_STAGES):
        before = float(np.vdot(program.gains, point.variables))
        for _ in range(_MAX_NEWTON):
            check_interrupt()
            point, multipliers, gain = program.newton_step(point, multipliers, barrier)
            if gain < max(0.02 * barrier * point.slack.size**0.5, 0.02 * _TOLERANCE * value):
                break
        value = float(np.vdot(program.gains, point.variables))
        point, ratio = program.with_slopes_at_peaks(point)
        if value / np.sqrt(ratio) > most:
            best, most = point.variables, value / np.sqrt(ratio)
        # The optimum exceeds a central point by at most the barrier's weight for each constraint.
        if min(value - before, barrier * point.slack.size) > _TOLERANCE * value and not settled:
            barrier /= _SHRINK
        elif (settled := settled + 1) > _MAX_MOVES or ratio < 1 + _TOLERANCE:
            break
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
        slopes = self.slopes if slopes is None else slopes
        tilts = slopes[..., None] * self._centred(variables)[:, None]
        tilts += np.log(self.weights)
        peak = tilts.max(-1, keepdims=True)
        tilts -= peak
        total = np.exp(tilts, out=tilts).sum(-1, keepdims=True)
        tilts /= total
        tilts -= self.weights
        return _Point(variables, 1 - 2 * (peak + np.log(total))[..., 0] / slopes**2, tilts)

    def _centred(self, variables: np.ndarray) -> np.ndarray:
        return self.rows @ (variables - (variables @ self.weights)[:, None])

    def newton_step(
        self, point: _Point, multipliers: np.ndarray, barrier: float
    ) -> tuple[_Point, np.ndarray, float]:
        """The next point, its multipliers, and the gain that a full step predicted."""
        central = barrier / point.slack
        ascent = self.gains - self.rows.T @ _mix(2 * central / self.slopes, point.tilts)
        direction = self._direction(point, multipliers, ascent)
        predicted = float(np.vdot(ascent, direction))
        rise = 2 / self.slopes * _means(point.tilts, self._centred(direction))
        # The ratio is convex, so a step that its linear part rules out need not be tried.
        size = 1 / max(1, (rise / point.slack).max() / (1 - _KEPT))
        for _ in range(40):
            moved = self.at(point.variables + size * direction)
            kept = moved.slack / point.slack
            if kept.min() > _KEPT / 2:
                gain = size * np.vdot(self.gains, direction) + barrier * np.log(kept).sum()
                if gain >= 0.05 * size * predicted:
                    break
            size /= 2
        else:
            return point, central, 0.0
        target = central + multipliers / point.slack * rise
        multipliers = multipliers + size * (target - multipliers)
        central = barrier / moved.slack
        return moved, np.clip(multipliers, central / 10, central * 10), predicted

    def _direction(self, point: _Point, multipliers: np.ndarray, ascent: np.ndarray) -> np.ndarray:
        """Newton's direction, by conjugate gradients.

        The Hessian is a block for each scenario, which is the preconditioner, plus a term of rank
        one for each constraint.
        """
        tilts, shape = point.tilts, ascent.shape
        diagonal = 2 * (_mix(multipliers, tilts) + multipliers.sum(1)[:, None] * self.weights)
        diagonal = np.maximum(diagonal, 0)
        rank_one = multipliers * (4 / (point.slack * self.slopes**2) - 2)
        # A rare scenario has almost no curvature until it nears its limit. This bounds its step.
        damping = np.abs(ascent) / 4
        blocks = np.stack([(self.rows.T * column) @ self.rows for column in diagonal.T])
        index = np.arange(shape[0])
        blocks[:, index, index] += damping.T + 1e-12 * blocks[:, index, index] + 1e-100
        inverses = np.linalg.inv(blocks)

        def hessian(flat: np.ndarray) -> np.ndarray:
            change = self._centred(flat.reshape(shape))
            means = _means(tilts, change)
            pulled = diagonal * change + _mix(rank_one * means, tilts)
            pulled -= 2 * (multipliers * means).sum(1)[:, None] * self.weights
            return (self.rows.T @ pulled).ravel() + damping.ravel() * flat

        def precondition(flat: np.ndarray) -> np.ndarray:
            return _means(inverses, flat.reshape(shape).T).T.ravel()

        matrix, guess = (
            LinearOperator((ascent.size,) * 2, apply, dtype=float)  # pyright: ignore[reportCallIssue]
            for apply in (hessian, precondition)
        )
        return cg(matrix, ascent.ravel(), rtol=1e-2, maxiter=_MAX_CG, M=guess)[0].reshape(shape)

    def with_slopes_at_peaks(self, point: _Point) -> tuple[_Point, float]:
        """Moves each slope whose cell holds a peak towards that peak.

        Returns the point, scaled down until it is feasible again, and its largest ratio before.
        """
        slack = np.stack([self.at(point.variables, slopes).slack for slopes in self.cells.T], -1)
        line = np.pad(slack.reshape(len(slack), -1), ((0, 0), (1, 1)), constant_values=np.inf)
        peaks = (line[:, 1:-1] <= np.minimum(line[:, :-2], line[:, 2:])).reshape(slack.shape)
        highest = np.where(peaks, slack, np.inf).argmin(-1)
        found = self.cells[np.arange(len(self.cells)), highest]
        # Half way, since a peak shifts when its constraint does.
        self.slopes = np.where(peaks.any(-1), (found + self.slopes) / 2, self.slopes)
        wanted = point.slack.min() / 2
        while (point := self.at(point.variables)).slack.min() < wanted:
            excess = (1 - point.slack.min()) / (1 - 2 * wanted)
            point = point._replace(variables=point.variables / np.sqrt(excess))
        return point, 1 - slack.min()


def _means(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Each matrix times its vector."""
    return (matrices @ vectors[..., None])[..., 0]


def _mix(vectors: np.ndarray, matrices: np.ndarray) -> np.ndarray:
    """Each vector times its matrix."""
    return (vectors[:, None] @ matrices)[:, 0]
