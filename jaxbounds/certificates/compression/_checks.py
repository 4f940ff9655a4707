"""Checking that a predictor is a fixed function of the picked rows, and of no others."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ._fitted import Classifier, Predictor
from ._held_fits import check_refitted, fitted_states
from ._learner import Unfitted, differ, lacks_rows
from ._picking import Picker, Round
from ._rows import Rows, copied, take

# The rows on which two fits are compared.
PROBES = 512
# A decoy is some rows with false labels: up to so many picked ones, or so many others.
_PICKED, _OTHERS = 256, 32
# The decoys from the rows of one class. Only a learner under suspicion is given them.
_ROUNDS = 12
# A predictor ignores its labels if it moves on under the first share of the rows that a constant
# would, or errs on under the second share of those that a constant does.
_MOVED, _WRONG = 0.1, 0.4


def refitted(picker: Picker, state: Round, passed: Round) -> Round:
    """The state from a second fit, once that is seen to equal the first and to have no past.

    `passed` is a state that has been through this. The costly tests for a past are repeated at
    the end of a pass, and whenever the number of picks has reached another power of 2.
    """
    first: Any = state.predictor
    x, probes = picker.rows.x, picker.positions[:PROBES]
    before = first.outputs(take(x, probes))
    again = picker.after(state.order, state.sizes, state.picked, wary=True)
    if (
        isinstance(again.predictor, Unfitted)
        or not np.array_equal(state.wrong, again.wrong)
        or differ(before, again.predictor.outputs(take(x, probes)), 1e-5)
    ):
        raise ValueError(
            f"the learner is not repeatable: two fits on the same {len(state.picked)} rows differ. "
            "Fix every seed inside it, start each fit afresh, and predict in evaluation mode"
        )
    _check_rows_alone(again.predictor, take(x, probes), before)
    alike = len(state.picked).bit_length() == len(passed.picked).bit_length()
    tested = alike and len(state.left) and getattr(passed.predictor, "model", None) is not None
    if first.model is not None and not tested:
        _check_no_past(picker, again)
    return again


def _check_rows_alone(predictor: Predictor, x: Any, outputs: np.ndarray) -> None:
    """Raise unless some rows of x, in small batches, get the `outputs` that all got together."""
    few = np.arange(len(x))[:32][::-1]
    batches = np.array_split(few, max(1, len(few) // 4))
    apart = np.concatenate([predictor.outputs(take(x, batch)) for batch in batches])
    # Rounding changes with the size of a batch, and may break a few ties the other way.
    if differ(outputs[few], apart, 1e-2, share=1 / 8):
        raise ValueError(
            "the predictor's score for a row depends on the other rows of its batch, as with "
            "batch normalization in training mode, or a scaler that is fitted at prediction"
        )


def _check_no_past(picker: Picker, state: Round) -> None:
    """Fit on rows with false labels. The learner must follow those, and then forget them."""
    learner, predictor = picker.learner, state.predictor
    assert not isinstance(predictor, Unfitted)
    unpicked = np.setdiff1d(np.arange(len(picker)), state.picked)
    probes = picker.training_rows(np.r_[state.picked[-PROBES:], unpicked[:PROBES]])
    outputs = predictor.outputs(copied(probes.x))
    states = {} if learner.pretrained else fitted_states(predictor.model)
    if (
        not learner.pretrained
        and len(unpicked)
        and _ignores_labels(picker, state, unpicked[:PROBES])
    ):
        raise ValueError(
            "the learner predicts much the same whatever labels it is given, so it holds an "
            "earlier training, which may have seen these rows. Start each fit afresh, or pass "
            "pretrained=True if it has not. For a fitted model, see pacbayes.holdout"
        )
    ranks = np.r_[state.picked[:_PICKED], unpicked[:_OTHERS]]
    other = learner.fit(_relabelled(picker, predictor, ranks))
    if states and not isinstance(other, Unfitted):
        check_refitted(states, other.model)
    last = learner.fit(picker.training_rows(state.picked))
    if isinstance(last, Unfitted) or differ(outputs, last.outputs(copied(probes.x)), 1e-5):
        raise ValueError(
            "the learner remembers earlier fits: after one on other rows, its fit on the picked "
            "rows differs. Start each fit afresh, with no warm start or model kept outside it"
        )


def _ignores_labels(picker: Picker, state: Round, unpicked: np.ndarray) -> bool:
    """Whether every decoy leaves the predictions on these rows as they were, or right."""
    predictor: Any = state.predictor
    learner, probes = picker.learner, picker.training_rows(unpicked)
    expected = predictor.predict(copied(probes.x))

    def is_ignored(decoy: Rows) -> bool:
        if isinstance(other := learner.fit(decoy), Unfitted):
            return False
        try:
            found = other.predict(copied(probes.x))
        except Exception as error:
            if lacks_rows(error):
                return False
            raise
        pairs = (expected, _MOVED), (probes.y, _WRONG)
        return any(_is_near(found, goal, share, learner.tolerance) for goal, share in pairs)

    picked = state.picked[:_PICKED]
    if not isinstance(predictor, Classifier):
        # The order of a few targets says too little to be followed.
        return is_ignored(_relabelled(picker, predictor, np.r_[picked, unpicked[:_OTHERS]]))
    return all(map(is_ignored, _decoys(picker, predictor, picked)))


def _decoys(picker: Picker, predictor: Classifier, picked: np.ndarray) -> Iterator[Rows]:
    yield _relabelled(picker, predictor, picked)
    # A rule such as a threshold finds its place again when the labels are only swapped. The rows
    # of one class cannot show it that place.
    labels = picker.rows.y[picker.positions]
    values, counts = np.unique(labels, return_counts=True)
    alike = np.flatnonzero(labels == values[counts.argmax()])
    for ranks in np.random.default_rng(0).choice(alike, (_ROUNDS, len(picked))):
        yield Rows(picker.training_rows(ranks).x, picker.training_rows(picked).y)


def _relabelled(picker: Picker, predictor: Predictor, ranks: np.ndarray) -> Rows:
    """The rows, each with the next class, or with their targets in the reverse order of size."""
    rows = picker.training_rows(ranks)
    if not isinstance(predictor, Classifier):
        places = rows.y.argsort(0).argsort(0)
        return Rows(rows.x, np.take_along_axis(np.sort(rows.y, 0)[::-1], places, 0))
    classes = predictor.classes
    return Rows(rows.x, classes[(np.searchsorted(classes, rows.y) + 1) % len(classes)])


def _is_near(found: np.ndarray, goal: np.ndarray, share: float, tolerance: float | None) -> bool:
    """Whether `found` misses the goal on under this share of the rows that a constant would."""
    if tolerance is None:
        constant = len(goal) - np.unique(goal, return_counts=True)[1].max()
        return bool((found != goal).sum() < share * constant)

    def missed(others: np.ndarray) -> int:
        return int((~(np.abs(others - goal) <= tolerance)).reshape(len(goal), -1).any(1).sum())

    return missed(found) < share * missed(np.median(goal, 0))
