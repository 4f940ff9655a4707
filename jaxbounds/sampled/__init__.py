"""Learners that can only be sampled, and the bounds on them."""

# Importing a file registers its forms.
from . import _chain, _coupling, _information, _markov  # noqa: F401
from ._confidence import upper_confidence
from ._jaxprs import equations
from ._moments import Estimate, Moments, moments_of
from ._problem import SampledProblem
from ._samplers import check_sampler

__all__ = [
    "Estimate",
    "Moments",
    "SampledProblem",
    "check_sampler",
    "equations",
    "moments_of",
    "upper_confidence",
]
