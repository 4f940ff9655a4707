"""The interfaces of problems and bounds, and the declarations of the public bounds."""

from .._core import Figure, working_dtype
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
)
from ._chain import Chain, Levelled
from ._coupling import Coupling
from ._decorrelation import Decorrelation
from ._form import B_co, Form, P_co, Params, evaluate, form_of, initial, steps_within
from ._geodesic_chain import GeodesicChain
from ._given import call_family, check_logits, read_family
from ._information import HypothesisInformation, MutualInformation
from ._orlicz_chain import OrliczChain
from ._partition_chain import PartitionChain
from ._prior import WithPrior
from ._problem import Problem
from ._row import Row
from ._rows import ROWS
from ._stochastic_chain import StochasticChain
from ._wasserstein import Wasserstein

__all__ = [
    "ABSOLUTE_GAP",
    "EXPECTED_GAP",
    "INDEPENDENT_SAMPLES",
    "ROWS",
    "SUBGAUSSIAN_INCREMENTS",
    "SUBGAUSSIAN_LOSS",
    "B_co",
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
    "P_co",
    "Params",
    "PartitionChain",
    "Problem",
    "Row",
    "StochasticChain",
    "Wasserstein",
    "WithPrior",
    "applies_to",
    "bind",
    "call_family",
    "check_bound",
    "check_logits",
    "check_problem",
    "evaluate",
    "form_of",
    "initial",
    "read_family",
    "read_params",
    "steps_within",
    "working_dtype",
]
