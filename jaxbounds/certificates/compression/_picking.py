"""Pick-to-Learn: the rounds that pick rows, and the bound at each stop.

The bound needs that removing rows that were not picked changes no pick. So a round reads only the
rows picked so far and each other row's own content: never its place, n, or how many are wrong.
"""

import collections
import dataclasses
import hashlib
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.special

from ..._core import Rows, bisect
from ...fitting import Learner, Predictor, Unfitted, judge

# The worst rows teach most if the labels are clean. If not, they are the mislabelled ones.
WORST, NEAREST = "worst first", "nearest to right first"
# A learner that still fails on so many rows, and on ten for each class, is taken to be broken.
_ENOUGH = 1000
# The rounds after which a pass may stop early. The last comes at over a million rows.
STOPS = range(0, 396, 4)


def risk_bound(count: int, n: int, delta: float) -> float:
    """Campi and Garatti's bound for a compression of n rows to `count`, rounded up.

    It is the risk e at which delta P(B > count) = n e P(B = count), for B ~ Binomial(n, e).
    """
    if count >= n:
        return 1.0
    whole = math.lgamma(n + 1)
    ways = whole - math.lgamma(count + 1) - math.lgamma(n - count + 1)
    margin = 1e-9 + 1e-14 * whole

    def is_safe(risk: Any) -> Any:
        mass = ways + count * np.log(risk) + (n - count) * np.log1p(-risk)
        tail = scipy.special.betainc(count + 1, n - count, risk)
        return math.log(delta) + np.log(tail) >= np.log(n * risk) + mass + margin

    return float(bisect(is_safe, unsafe=count / n, safe=1.0))


def share_of_delta(order: str, rounds: int, ended: bool) -> float:
    """Half for the natural end of the first pass, and the rest evenly for all other stops."""
    if order not in (WORST, NEAREST) or not (ended or rounds in STOPS):
        raise ValueError(f"picking {order} for {rounds} rounds is no stop that delta pays for")
    return 1 / 2 if ended and order == WORST else 1 / (2 * (2 * len(STOPS) + 1))


def _quota(picked: int) -> int:
    """How many rows a round picks, if so many are wrong."""
    return 1 + picked // 32


@dataclasses.dataclass(frozen=True)
class Round:
    """The state after some rounds. A row is named by its rank in the order of content.

    Attributes:
        sizes: How many rows each round picked.
        picked: Those rows, in the order picked.
        wrong: For every row, whether the fit on the picked rows gets it wrong.
        margins: For every row that is wrong, by how much.
    """

    order: str
    sizes: tuple[int, ...]
    picked: np.ndarray
    predictor: Predictor | Unfitted
    wrong: np.ndarray
    margins: np.ndarray

    @property
    def left(self) -> np.ndarray:
        """The wrong rows that are not picked."""
        return np.setdiff1d(np.flatnonzero(self.wrong), self.picked, assume_unique=True)

    @property
    def priorities(self) -> np.ndarray:
        """The least goes first. A class that was never picked has -inf."""
        if self.order == WORST or isinstance(self.predictor, Unfitted):
            return self.margins
        return np.where(self.margins == -np.inf, -np.inf, np.abs(self.margins))

    def next_picks(self) -> np.ndarray:
        left = self.left
        first = np.argsort(self.priorities[left], kind="stable")[: _quota(len(self.picked))]
        # In the order of content, which the rounding of their margins cannot change.
        return np.sort(left[first])


class Picker:
    """A learner and its rows, which it meets in the order of their content."""

    def __init__(self, learner: Learner, rows: Rows, kept: np.ndarray) -> None:
        self.learner, self.rows, self._digests = learner, rows, _digests(rows)
        keys = (*rows.y[kept].reshape(len(kept), -1).T, self._digests[kept])
        self.positions = kept[np.lexsort(keys)]

    def __len__(self) -> int:
        return len(self.positions)

    def training_rows(self, picked: np.ndarray) -> Rows:
        return self.rows.take(self.positions[picked])

    def ranks_of(self, picked: Rows) -> np.ndarray:
        """Where each of these rows is among the picker's, found by its content."""
        ranks = collections.defaultdict(collections.deque)
        contents = _contents(self._digests[self.positions], self.rows.y[self.positions])
        for rank, content in enumerate(contents):
            ranks[content].append(rank)
        try:
            return np.array(
                [ranks[x].popleft() for x in _contents(_digests(picked), picked.y)], int
            )
        except IndexError:
            message = "x and y lack some of the picked rows: they were not certified"
            raise ValueError(message) from None

    def after(
        self,
        order: str,
        sizes: tuple[int, ...],
        picked: np.ndarray,
        *,
        every: bool = False,
        check_held: bool = False,
    ) -> Round:
        """Fit on the picked rows, and judge all the rows."""
        training = self.training_rows(picked)
        predictor = self.learner.fit(training, check_held)
        if not isinstance(predictor, Unfitted):
            outcomes = judge(predictor, self.rows, self.positions, every)
            return Round(order, sizes, picked, predictor, *outcomes)
        # A learner often needs a few rows of each class, so the rarest among the picked go first.
        margins = np.zeros(len(self))
        if self.learner.tolerance is None:
            seen, labels = np.sort(training.y), self.rows.y[self.positions]
            margins += np.searchsorted(seen, labels, "right") - np.searchsorted(seen, labels)
        return Round(order, sizes, picked, predictor, np.ones(len(self), bool), margins)

    def rounds(self, order: str) -> Iterator[Round]:
        """Each state of one pass, up to its natural end, where no other row is wrong."""
        state = self.after(order, (), np.zeros(0, np.int64))
        while True:
            self._check_fitted(state)
            yield state
            if not len(picks := state.next_picks()):
                return
            state = self.after(order, (*state.sizes, len(picks)), np.append(state.picked, picks))

    def replay(self, order: str, sizes: tuple[int, ...], picked: np.ndarray, bar: Any) -> Round:
        """The last state, once each round is seen to pick the rows that a record lists.

        `picked` ends with the rows that were still wrong.
        """
        state = self.after(order, (), picked[:0], every=True)
        for size in sizes:
            start, end = len(state.picked), len(state.picked) + size
            _confirm_picks(state, state.next_picks(), picked[start:end])
            state = self.after(order, (*state.sizes, size), picked[:end], every=True)
            bar.update(size)
        _confirm_picks(state, state.left, picked[len(state.picked) :])
        return state

    def _check_fitted(self, state: Round) -> None:
        if isinstance(state.predictor, Unfitted) and (error := state.predictor.error):
            y, count = self.rows.y[self.positions[state.picked]], len(state.picked)
            classes = len(np.unique(y)) if self.learner.tolerance is None else 0
            if count >= min(len(self), max(_ENOUGH, 10 * classes)):
                raise ValueError(
                    f"the learner could not be fitted on {count} rows: {error}"
                ) from error


def _digests(rows: Rows) -> np.ndarray:
    """A hash of each row's features, which no dtype or container changes."""
    digests = (hashlib.blake2b(_as_bytes(row), digest_size=8).digest() for row in rows.features[0])
    return np.frombuffer(b"".join(digests), "<u8")


def _as_bytes(row: np.ndarray) -> bytes:
    if row.dtype == object and not all(isinstance(entry, int | float) for entry in row):
        return repr([x + 0.0 if isinstance(x, int | float) else x for x in row]).encode()
    # Adding 0 turns -0.0 into 0.0, and NaN has many bit patterns.
    floats = row.astype("<f8") + 0.0
    floats[np.isnan(floats)] = np.nan
    return floats.tobytes()


def _contents(digests: np.ndarray, y: np.ndarray) -> Iterator[tuple]:
    """For each row, a key that only its copies share."""
    return zip(digests.tolist(), map(tuple, y.reshape(len(y), -1).tolist()), strict=True)


def _confirm_picks(state: Round, found: np.ndarray, recorded: np.ndarray) -> None:
    """Raise unless the two agree, but for margins that rounding can move across 0 or each other."""
    if np.array_equal(found, recorded):
        return
    disputed, finite = np.setxor1d(found, recorded), np.isfinite(state.margins)
    blur = 1e-4 * np.abs(state.margins[finite]).max(initial=0)
    excused = np.abs(state.margins[disputed]) < blur
    if len(found) == len(recorded):
        last = state.priorities[found].max()
        excused |= np.abs(state.priorities[disputed] - last) < blur
    if isinstance(state.predictor, Unfitted) or not (len(disputed) and excused.all()):
        raise ValueError(
            f"after {len(state.sizes)} rounds the learner picks other rows than the record lists: "
            "the record was edited, or this is not the learner or the data that was certified"
        )
