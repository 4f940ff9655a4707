"""Bounds on the expected supremum of a centred process on a finite metric space."""

from ..bounds import Row
from ._best import expected_supremum, monte_carlo
from ._chain import MetricChain
from ._classical import BallChain, Dudley, MajorizingMeasure, Union
from ._gaussian import Estimate
from ._space import MetricSpace

ROWS = (
    Row("Metric chain", MetricChain()),
    Row("Ball chain", BallChain()),
    Row("Majorizing measure (equation 19)", MajorizingMeasure()),
    Row("Dudley's chain", Dudley()),
    Row("Dudley's integral", Dudley(integral=True)),
    Row("Union bound", Union()),
)

__all__ = [
    "BallChain",
    "Dudley",
    "Estimate",
    "MajorizingMeasure",
    "MetricChain",
    "MetricSpace",
    "Union",
    "expected_supremum",
    "monte_carlo",
]
