"""Named problems to try the bounds on."""

from ._continuous import circle, gaussian_mean
from ._finite import FINITE_NAMES, finite
from ._sampled import stumps
from ._training import langevin

# The public names. The other imports are for the rest of the library.
__all__ = ["circle", "finite", "gaussian_mean", "langevin", "stumps"]
