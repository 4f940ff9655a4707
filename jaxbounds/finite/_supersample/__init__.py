"""Bounds that condition on a supersample: n pairs, from each of which a mask picks one sample."""

from ...bounds import Row
from ._decorrelation import ConditionalDecorrelation
from ._information import ConditionalHypothesisInformation, ConditionalMutualInformation

ROWS = (
    Row("Conditional mutual information", ConditionalMutualInformation()),
    Row("Conditional information per hypothesis", ConditionalHypothesisInformation()),
    Row(
        "Conditional information per hypothesis, per sample",
        ConditionalHypothesisInformation(),
        per_sample=True,
    ),
    Row("Conditional decorrelation (Theorem 2)", ConditionalDecorrelation()),
)

__all__ = [
    "ConditionalDecorrelation",
    "ConditionalHypothesisInformation",
    "ConditionalMutualInformation",
]
