"""Where picking may stop, what each stop certifies, and the search for the best."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import scipy.special

from ..._core import bisect
from ._checks import PROBES, refitted
from ._learner import Unfitted
from ._picking import NEAREST, WORST, Picker, Round
from ._rows import take

# The rounds after which a pass may stop early. The last comes at over a million rows.
_STOPS = range(0, 396, 4)
# Another stop must be under this share of the first pass's natural end to replace it. Only that end
# is sure to keep its picks when other rows are removed.
_FAVOUR = 0.8
# Past so many picks fits are slow, and a pass is given up once it has stopped gaining.
_LONG = 2000
# The rows, beside the latest picks, on which a record keeps its predictor's outputs.
_WITNESSES = 64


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
    if order not in (WORST, NEAREST) or not (ended or rounds in _STOPS):
        raise ValueError(f"picking {order} for {rounds} rounds is no stop that delta pays for")
    return 1 / 2 if ended and order == WORST else 1 / (2 * (2 * len(_STOPS) + 1))


@dataclasses.dataclass(frozen=True)
class Stop:
    """A state, its bound, and some rows with its predictor's outputs, by which that is known."""

    state: Round
    value: float
    witness: tuple[Any, np.ndarray] | None = None


def best_stop(picker: Picker, delta: float, bar: Any) -> tuple[Stop, bool]:
    """The best stop, and whether Ctrl-C cut the search short.

    The second pass runs only if the first had a lower bound before its end, as on noisy labels.
    """
    n, best = len(picker), Stop(next(picker.rounds(WORST)), 1.0)
    to_beat = 1.0
    try:
        for order in (WORST, NEAREST):
            favour = _FAVOUR if order == WORST else 1.0
            for state in _while_gaining(picker.rounds(order)):
                picked, left = len(state.picked), len(state.left)
                bar.set_postfix_str(f"{left} wrong, risk <= {best.value:.4f}", refresh=False)
                bar.update(sum(state.sizes[-1:]))
                if left and len(state.sizes) not in _STOPS:
                    continue
                share = share_of_delta(order, len(state.sizes), not left)
                value = risk_bound(picked + left, n, share * delta)
                # A run on the picked rows alone picks them all, and must report just that.
                if order == WORST and not left and (value <= best.value or picked == n):
                    return _checked(picker, state, value, best), False
                if (merit := value if left else favour * value) < to_beat:
                    best, to_beat = _checked(picker, state, value, best), merit
                # No later stop can win. A first pass that has picked a third goes on to its end.
                hope = favour * risk_bound(picked, n, share_of_delta(order, 0, True) * delta)
                if hope >= to_beat and (order != WORST or 3 * picked < n):
                    break
    except KeyboardInterrupt:
        return best, True
    return best, False


def _while_gaining(states: Iterator[Round]) -> Iterator[Round]:
    """Up to where the picks have grown fourfold since picked and wrong rows last fell by 1%."""
    least, then = math.inf, 0
    for state in states:
        yield state
        picked = len(state.picked)
        if (count := picked + len(state.left)) < 0.99 * least:
            least, then = count, picked
        if picked > max(_LONG, 4 * then):
            return


def _checked(picker: Picker, state: Round, value: float, best: Stop) -> Stop:
    """The stop, once its predictor is seen to be a function of the picked rows alone."""
    if isinstance(state.predictor, Unfitted):
        return Stop(state, value)
    x, again = picker.rows.x, refitted(picker, state, best.state)
    assert not isinstance(again.predictor, Unfitted)
    # The latest picks and the next lie where another predictor would differ first.
    ranks = np.r_[state.picked[-PROBES:], state.next_picks(), : min(len(picker), _WITNESSES)]
    rows = picker.positions[ranks]
    return Stop(again, value, (take(x, rows), again.predictor.outputs(take(x, rows))))
