"""The confidence bound by which a result of format 1, which holds no terms, is verified."""

import math

import numpy as np

# The variance's factor grows without limit as the betting fraction nears 1.
_MAX_FRACTION = 0.95


def betting_bound(terms: np.ndarray, pilot: np.ndarray, ceiling: float, delta: float) -> float:
    """A number that is at least the terms' expectation with probability 1 - delta.

    For x >= -1 and a betting fraction s in (0, 1), exp(s x - psi x^2) <= 1 + s x, where psi is
    -log(1 - s) - s. Markov's inequality on the product over x = (c - term) / (ceiling - c) gives
    the bound. s and the centre c come from `pilot`, which must be independent of the terms.
    """
    count, centre = len(terms), float(pilot.mean())
    room = ceiling - centre
    if not room > 0:
        return ceiling
    nats = -math.log(delta)
    spread = math.sqrt(count * pilot.var() / (2 * nats)) / room
    fraction = min(1 / (1 + spread), _MAX_FRACTION)
    squares = np.square(terms - centre).sum()
    excess = room * nats + (-math.log1p(-fraction) - fraction) * squares / room
    return min(float(terms.mean() + excess / (fraction * count)), ceiling)
