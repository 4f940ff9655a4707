"""How far a Lipschitz statistic strays from its mean, also where distances are unbounded.

After Kontorovich, "Concentration in unbounded metric spaces and algorithmic stability" (2014).
"""

from ._cumulant import CumulantLaw
from ._dependent import GaussianAR1, MarkovChain, MixingProcess
from ._deviation import TailBound, best_bound, radius, sample_size, tail_probability
from ._diameters import (
    SampleDiameter,
    diameter_confidence_bound,
    orlicz_diameter,
    plug_in_diameter,
    subgaussian_diameter,
)
from ._finite import FiniteSpace
from ._product import Product
from ._stability import Stability
from ._standard import Bernoulli, Exponential, Gaussian, Laplace, Uniform
from ._transport import total_variation, transport_distance

__all__ = [
    "Bernoulli",
    "CumulantLaw",
    "Exponential",
    "FiniteSpace",
    "Gaussian",
    "GaussianAR1",
    "Laplace",
    "MarkovChain",
    "MixingProcess",
    "Product",
    "SampleDiameter",
    "Stability",
    "TailBound",
    "Uniform",
    "best_bound",
    "diameter_confidence_bound",
    "orlicz_diameter",
    "plug_in_diameter",
    "radius",
    "sample_size",
    "subgaussian_diameter",
    "tail_probability",
    "total_variation",
    "transport_distance",
]
