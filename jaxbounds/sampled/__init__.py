"""Learners that can only be sampled, and the bounds on them."""

# Importing a file registers its forms.
from . import _chains, _information
from ._problem import SampledProblem
