"""A Gaussian process on the unit circle, and the bounds on it."""

from ..bounds import Row
from ._circle import CircleFlow, CircleProblem, DyadicArcs, RandomArcs

_RECALLED = (
    "The recalled formulas are those of Asadi, Abbe and Verdu (dyadic) and of Zhou, Tian and Liu "
    "(stochastic). They were not checked against the papers."
)

ROWS = (
    Row("Dyadic chaining, recalled formula", DyadicArcs(), note=_RECALLED),
    Row("Stochastic chaining, recalled formula", RandomArcs(), note=_RECALLED),
    Row("Flow along the circle", CircleFlow()),
)
