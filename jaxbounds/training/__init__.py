"""Real learners, bounded by pairs of runs that differ in one example."""

# Importing the file registers its forms.
from . import _forms  # noqa: F401
from ._bounds import GradientVariance, HockeyStick, TotalVariation, WholePath
from ._over_time import over_time
from ._problem import TrainingProblem
from ._rows import ROWS
from .descent import (
    KNOTS,
    GradientDescent,
    Omissions,
    Runner,
    check_first_weights,
    first_model,
    fit_gains,
    read_rows,
    seeds_of,
    smooth_run,
    steered,
    training_seeds,
    try_out,
)
from .membership import Leakage, leakage

__all__ = [
    "KNOTS",
    "ROWS",
    "GradientDescent",
    "GradientVariance",
    "HockeyStick",
    "Leakage",
    "Omissions",
    "Runner",
    "TotalVariation",
    "TrainingProblem",
    "WholePath",
    "check_first_weights",
    "first_model",
    "fit_gains",
    "leakage",
    "over_time",
    "read_rows",
    "seeds_of",
    "smooth_run",
    "steered",
    "training_seeds",
    "try_out",
]
