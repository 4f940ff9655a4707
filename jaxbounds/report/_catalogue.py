"""Every bound that `compare` runs and the contract test covers. A new bound is one more row."""

from .. import circle, finite, gaussian, suprema, tails
from ..bounds import (
    Chain,
    Coupling,
    Decorrelation,
    GeodesicChain,
    HypothesisInformation,
    MutualInformation,
    OrliczChain,
    PartitionChain,
    Row,
    StochasticChain,
    Wasserstein,
)
from ..finite import SelfNormalizedChain, SymmetrizedChain, SymmetrizedCoupling

CATALOGUE: tuple[Row, ...] = (
    Row("Chain", Chain()),
    Row("Chain, per sample", Chain(), per_sample=True),
    Row("Coupling", Coupling()),
    Row("Self-normalized chain", SelfNormalizedChain(levels=2)),
    Row("Symmetrized coupling (Theorem 3)", SymmetrizedCoupling()),
    Row("Symmetrized chain (Theorem 4)", SymmetrizedChain(levels=2)),
    Row("Orlicz chain (Theorem 5)", OrliczChain(levels=2)),
    Row("Stochastic chain (Corollary 4)", StochasticChain()),
    Row("Geodesic chain (Corollary 5)", GeodesicChain(levels=2)),
    Row("Geodesic chain, optimal couplings", GeodesicChain(entropic=False)),
    Row("Hypothesis information", HypothesisInformation()),
    Row("Hypothesis information, per sample", HypothesisInformation(), per_sample=True),
    Row("Mutual information (Xu-Raginsky)", MutualInformation()),
    Row("Mutual information, per sample", MutualInformation(), per_sample=True),
    Row("Wasserstein", Wasserstein()),
    Row("Wasserstein, per sample", Wasserstein(), per_sample=True),
    Row("Partition chain", PartitionChain()),
    Row("Hypothesis information, absolute", HypothesisInformation(absolute=True)),
    Row("Decorrelation (Theorem 1)", Decorrelation()),
    Row("Decorrelation, relaxed (Corollary 1)", Decorrelation(relaxed=True)),
    *finite.ROWS,
    *gaussian.ROWS,
    *circle.ROWS,
    *tails.ROWS,
    *suprema.ROWS,
)
