"""Problems with finitely many data sets and hypotheses, and the bounds on them."""

# Importing a file registers its forms.
from . import (
    _chain,
    _coupling,
    _decorrelation,
    _geodesic_chain,
    _information,
    _orlicz_chain,
    _partition_chain,
    _stochastic_chain,
    _wasserstein,
)
from ._best_possible import BestPossible, best_possible
from ._form import MAX_DENSE
from ._learners import ERM, Gibbs, RiskLearner, comparable_losses
from ._problem import FiniteProblem
from ._rows import ROWS
from ._supersample import (
    ConditionalDecorrelation,
    ConditionalHypothesisInformation,
    ConditionalMutualInformation,
)
from ._symmetrized import SelfNormalizedChain, SymmetrizedChain, SymmetrizedCoupling
