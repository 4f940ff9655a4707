"""Learners that can only be sampled, and the bounds on them."""

# Importing a file registers its forms.
from . import _chain, _coupling, _information, _markov
from ._problem import SampledProblem
