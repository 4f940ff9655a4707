"""An upper confidence bound on the mean of independent terms that have a known maximum."""

import math

from ._moments import Moments

# Past this the stake gains little, and the price of the variance grows without limit.
_MAX_STAKE = 0.95


def upper_confidence(terms: Moments, pilot: Moments, ceiling: float, delta: float) -> float:
    """A number that is at least the terms' expectation with probability 1 - delta.

    For x >= -1 and a stake s in (0, 1), exp(s x - psi x^2) <= 1 + s x with psi = -log(1 - s) - s.
    Markov's inequality on the product over x = (c - term) / (ceiling - c) gives the bound. The
    centre c and the stake come from `pilot`, which must be independent of the terms.
    """
    room = ceiling - pilot.mean
    if not room > 0:
        return ceiling
    nats = -math.log(delta)
    spread = math.sqrt(terms.count * pilot.squares / pilot.count / (2 * nats)) / room
    stake = min(1 / (1 + spread), _MAX_STAKE)
    squares = terms.squares + terms.count * (terms.mean - pilot.mean) ** 2
    excess = room * nats + (-math.log1p(-stake) - stake) * squares / room
    return min(terms.mean + excess / (stake * terms.count), ceiling)
