"""Bounds that hold with probability 1 - delta, computed from one data set.

An :class:`ObservedProblem` holds all that may depend on the sample. A bound's arguments hold all
that may not: :func:`fit` chooses them on a known law or on other data. `tighten` moves only the
couplings, which may depend on the sample. Theorem numbers are those of Chu and Raginsky (2023).
"""

from ..bounds import Row
from ._fit import fit, observe
from ._problem import ObservedProblem
from ._subgaussian import Decorrelation, RelativeEntropy, SingleDraw
from ._transductive import AudibertBousquet, Transductive

__all__ = [
    "AudibertBousquet",
    "Decorrelation",
    "ObservedProblem",
    "RelativeEntropy",
    "SingleDraw",
    "Transductive",
    "fit",
    "observe",
]

ROWS = (
    Row("Relative entropy", RelativeEntropy()),
    Row("Decorrelation (Theorem 6)", Decorrelation()),
    Row("Single draw", SingleDraw()),
    Row("Transductive (Theorem 7)", Transductive()),
    Row("Audibert-Bousquet", AudibertBousquet()),
)
