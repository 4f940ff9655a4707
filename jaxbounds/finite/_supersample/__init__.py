"""Bounds that condition on a supersample: n pairs, from each of which a mask picks one sample."""

from ._decorrelation import ConditionalDecorrelation
from ._information import ConditionalHypothesisInformation, ConditionalMutualInformation
