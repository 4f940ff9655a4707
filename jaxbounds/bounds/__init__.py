"""The interfaces of problems and bounds, and the declarations of the public bounds."""

from ._assumptions import INDEPENDENT_SAMPLES, SUBGAUSSIAN_INCREMENTS, SUBGAUSSIAN_LOSS
from ._bound import (
    ABSOLUTE_GAP,
    EXPECTED_GAP,
    Bound,
    BuiltIn,
    applies_to,
    bind,
    check_bound,
    check_problem,
    read_params,
    working_dtype,
)
from ._chain import Chain, Levelled
from ._coupling import Coupling
from ._decorrelation import Decorrelation
from ._form import Figure, Form, Params, evaluate, form_of, initial, steps_within
from ._geodesic_chain import GeodesicChain
from ._information import HypothesisInformation, MutualInformation
from ._orlicz_chain import OrliczChain
from ._partition_chain import PartitionChain
from ._problem import Problem
from ._row import Row
from ._stochastic_chain import StochasticChain
from ._wasserstein import Wasserstein

__all__ = [
    "ABSOLUTE_GAP",
    "EXPECTED_GAP",
    "INDEPENDENT_SAMPLES",
    "SUBGAUSSIAN_INCREMENTS",
    "SUBGAUSSIAN_LOSS",
    "Bound",
    "BuiltIn",
    "Chain",
    "Coupling",
    "Decorrelation",
    "Figure",
    "Form",
    "GeodesicChain",
    "HypothesisInformation",
    "Levelled",
    "MutualInformation",
    "OrliczChain",
    "Params",
    "PartitionChain",
    "Problem",
    "Row",
    "StochasticChain",
    "Wasserstein",
    "applies_to",
    "bind",
    "check_bound",
    "check_problem",
    "evaluate",
    "form_of",
    "initial",
    "read_params",
    "steps_within",
    "working_dtype",
]
