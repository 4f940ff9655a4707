"""The interfaces of problems and bounds, and the declarations of the public bounds."""

from . import _prior  # It registers the form of `WithPrior`.
from ._abilities import Chained, HasStarts, couplings_of, prior_of, shares_of
from ._bind import applies_to, bind, check_report
from ._bound import Bound, BuiltIn, WithPrior, check_bound
from ._chain import Chain, Levelled
from ._coupling import Coupling
from ._declaration import (
    ABSOLUTE_GAP,
    EXPECTED_GAP,
    INDEPENDENT_SAMPLES,
    SUBGAUSSIAN_INCREMENTS,
    SUBGAUSSIAN_LOSS,
)
from ._decorrelation import Decorrelation
from ._form import (
    B_co,
    Drawn,
    Form,
    NoConfidenceError,
    P_co,
    Scope,
    evaluate,
    form_of,
    initial,
    judge,
)
from ._geodesic_chain import GeodesicChain
from ._given import call_family, check_logits, read_family
from ._information import HypothesisInformation, MutualInformation
from ._orlicz_chain import OrliczChain
from ._params import Params, check_shapes, read_params
from ._partition_chain import PartitionChain
from ._problem import Problem, check_problem
from ._row import Row
from ._rows import ROWS
from ._settings import Settings, steps_within
from ._stochastic_chain import StochasticChain
from ._wasserstein import Wasserstein
