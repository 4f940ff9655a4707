"""The rows of the bounds that several kinds of problem share."""

from ._chain import Chain
from ._coupling import Coupling
from ._decorrelation import Decorrelation
from ._geodesic_chain import GeodesicChain
from ._information import HypothesisInformation, MutualInformation
from ._orlicz_chain import OrliczChain
from ._partition_chain import PartitionChain
from ._row import Row
from ._stochastic_chain import StochasticChain
from ._wasserstein import Wasserstein

ROWS = (
    Row("Chain", Chain(), short=True),
    Row("Chain, per sample", Chain(), per_sample=True, short=True),
    Row("Coupling", Coupling()),
    Row("Orlicz chain (Theorem 5)", OrliczChain(levels=2)),
    Row("Stochastic chain (Corollary 4)", StochasticChain()),
    Row("Geodesic chain (Corollary 5)", GeodesicChain(levels=2)),
    Row("Geodesic chain, optimal couplings", GeodesicChain(entropic=False)),
    Row("Hypothesis information", HypothesisInformation(), short=True),
    Row("Hypothesis information, per sample", HypothesisInformation(), per_sample=True, short=True),
    Row("Mutual information (Xu-Raginsky)", MutualInformation(), short=True),
    Row("Mutual information, per sample", MutualInformation(), per_sample=True, short=True),
    Row("Wasserstein", Wasserstein(), short=True),
    Row("Wasserstein, per sample", Wasserstein(), per_sample=True, short=True),
    Row("Partition chain", PartitionChain(), short=True),
    Row("Hypothesis information, absolute", HypothesisInformation(absolute=True), short=True),
    Row("Decorrelation (Theorem 1)", Decorrelation(), short=True),
    Row("Decorrelation, relaxed (Corollary 1)", Decorrelation(relaxed=True), short=True),
)
