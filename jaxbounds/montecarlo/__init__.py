"""Running users' code many times: data, blocks, faults, outputs, estimates and confidence."""

from ._blocks import even_part, in_blocks
from ._code import Opaque, check_function, entries, one_number, zero_if_finite
from ._confidence import upper_mean, upper_mean_anytime
from ._data import read_law
from ._estimate import Estimate, estimate_of
from ._faults import (
    ASYMMETRY,
    LOSS_SLACK,
    NO_COVARIANCE,
    NOT_FINITE,
    OUTPUT_FAULTS,
    Faults,
    correlations_of,
    law_faults,
    refuse,
)
from ._form import MeanForm, Report
from ._law import Law, take, with_example
from ._losses import Range, excess, origin_of
from ._memory import remembered
from ._outputs import EPSILONS, GAUSSIAN_DRAWS, OUTPUTS, Probabilities, density_terms
from ._problem import MonteCarloProblem
from ._random import Words, below, shuffle, words
from ._samplers import check_sampler
from ._sources import Drawn, Role, Stored
