"""Noisy gradient descent: the learner, its runs, and the twins that are steered into them."""

from ._batches import OVERFLOW, Batch
from ._checks import check_first_weights, extremes, find_faults, is_stepwise, try_out
from ._gains import (
    KNOTS,
    check_params,
    check_steering,
    fit_gains,
    gains_of,
    smooth_run,
    steered,
    through_steps,
)
from ._learner import GradientDescent
from ._run import Run
from ._steering import Lane
from ._twins import Omissions, Removals, Runner, first_model, read_rows, seeds_of, training_seeds
