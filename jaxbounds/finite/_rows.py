"""The rows of the bounds that only finite problems have."""

from ..bounds import Row
from ._supersample import (
    ConditionalDecorrelation,
    ConditionalHypothesisInformation,
    ConditionalMutualInformation,
)
from ._symmetrized import SelfNormalizedChain, SymmetrizedChain, SymmetrizedCoupling

ROWS = (
    Row("Self-normalized chain", SelfNormalizedChain(levels=2)),
    Row("Symmetrized coupling (Theorem 3)", SymmetrizedCoupling()),
    Row("Symmetrized chain (Theorem 4)", SymmetrizedChain(levels=2)),
    Row("Conditional mutual information", ConditionalMutualInformation()),
    Row("Conditional information per hypothesis", ConditionalHypothesisInformation()),
    Row(
        "Conditional information per hypothesis, per sample",
        ConditionalHypothesisInformation(),
        per_sample=True,
    ),
    Row("Conditional decorrelation (Theorem 2)", ConditionalDecorrelation()),
)
