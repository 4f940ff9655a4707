"""Noisy gradient descent: the learner, its runs, and the twins that are steered into them."""

from ._batches import OVERFLOW, Batch
from ._checks import extremes, find_faults
from ._fitting import fit_gains, smooth_run, steered, through_steps
from ._gains import KNOTS, check_params, check_steering, gains_of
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
from ._run import Run
from ._steering import Lane
from ._trying import check_first_weights, is_stepwise, try_out
