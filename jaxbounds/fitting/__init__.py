"""Learners of any framework: fitting one on some rows, and what it holds of earlier fits."""

from ._held import HeldFits, check_refitted, fitted_states
from ._learner import (
    PAIRWISE,
    Classifier,
    Learner,
    Predictor,
    Unfitted,
    check_learner,
    check_predicts,
    classifier,
    copied,
    differ,
    fitted,
    frame_or_array,
    is_estimator,
    judge,
    lacks_rows,
    outputs_of,
    predict,
    quietly,
    read_learner,
    refuse_pairwise,
    row_blocks,
    seeded,
    with_targets,
)
