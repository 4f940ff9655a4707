"""A Gaussian process on the unit circle, and the bounds on it."""

# Importing a file registers its forms.
from ..bounds import Row
from . import _chain  # noqa: F401
from ._formulas import CircleFlow, DyadicArcs, RandomArcs
from ._problem import CircleProblem

ROWS = (
    Row("Dyadic chaining, published form", DyadicArcs()),
    Row("Stochastic chaining, published form", RandomArcs()),
    Row("Flow along the circle", CircleFlow()),
)

__all__ = ["ROWS", "CircleProblem"]
