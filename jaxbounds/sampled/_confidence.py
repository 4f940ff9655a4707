"""An upper confidence bound on the mean of independent terms that have a known maximum."""

import math

from ._moments import Moments

# Larger betting fractions barely tighten the bound, and the variance's factor grows without limit.
_MAX_FRACTION = 0.95


def upper_confidence(terms: Moments, pilot: Moments, ceiling: float, delta: float) -> float:
    """A number that is at least the terms' expectation with probability 1 - delta.

    For x >= -1 and a betting fraction s in (0, 1), exp(s x - psi x^2) <= 1 + s x, where psi is
    -log(1 - s) - s. Markov's inequality on the product over x = (c - term) / (ceiling - c) gives
    the bound. s and the centre c come from `pilot`, which must be independent of the terms.
    """
    room = ceiling - pilot.mean
    if not room > 0:
        return ceiling
    nats = -math.log(delta)
    spread = math.sqrt(terms.count * pilot.squares / pilot.count / (2 * nats)) / room
    fraction = min(1 / (1 + spread), _MAX_FRACTION)
    squares = terms.squares + terms.count * (terms.mean - pilot.mean) ** 2
    excess = room * nats + (-math.log1p(-fraction) - fraction) * squares / room
    return min(terms.mean + excess / (fraction * terms.count), ceiling)
