"""Noisy gradient descent: the learner, its runs, and the twins that are steered into them."""

from ._batches import OVERFLOW
from ._fitting import fit_gains, smooth_run, steered
from ._gains import KNOTS
from ._learner import GradientDescent
from ._one_data_set import (
    Omissions,
    Removals,
    Runner,
    first_model,
    read_rows,
    seeds_of,
    training_seeds,
)
from ._setup import Descending
from ._trials import Reference
from ._trying import check_first_weights, try_out

__all__ = [
    "KNOTS",
    "OVERFLOW",
    "Descending",
    "GradientDescent",
    "Omissions",
    "Reference",
    "Removals",
    "Runner",
    "check_first_weights",
    "first_model",
    "fit_gains",
    "read_rows",
    "seeds_of",
    "smooth_run",
    "steered",
    "training_seeds",
    "try_out",
]
