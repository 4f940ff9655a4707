"""Learners of any framework: fitting one on some rows, and what it holds of earlier fits."""

from ._held import HeldFits, check_refitted, fitted_states
from ._learner import (
    Classifier,
    Learner,
    Predictor,
    Unfitted,
    copied,
    differ,
    frame_or_array,
    is_estimator,
    judge,
    lacks_rows,
    predict,
    quietly,
    read_learner,
    refuse_pairwise,
    with_targets,
)
from ._scoring import Fit, check_fit, check_repeated, parameters_of, read_fit
