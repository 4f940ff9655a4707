"""The interfaces of problems and bounds, and the declarations of the public bounds."""

from . import _prior  # It registers the form of `WithPrior`.
from ._bound import (
    Bound,
    BuiltIn,
    WithPrior,
    bind,
    call_family,
    check_bound,
    check_logits,
    read_family,
)
from ._built_in import (
    ROWS,
    Chain,
    Coupling,
    Decorrelation,
    GeodesicChain,
    HypothesisInformation,
    Levelled,
    MutualInformation,
    OrliczChain,
    PartitionChain,
    Row,
    SelfNormalizedChain,
    StochasticChain,
    Wasserstein,
)
from ._form import (
    ABSOLUTE_GAP,
    EXPECTED_GAP,
    INDEPENDENT_SAMPLES,
    SUBGAUSSIAN_INCREMENTS,
    SUBGAUSSIAN_LOSS,
    B_co,
    Chained,
    Form,
    MonteCarloForm,
    NoConfidenceError,
    P_co,
    Params,
    Scope,
    Settings,
    check_shapes,
    evaluate,
    form_of,
    initial,
    read_params,
    steps_within,
)
from ._problem import Problem, check_problem
