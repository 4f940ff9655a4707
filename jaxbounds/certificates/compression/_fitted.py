"""One fitted predictor: what it predicts, which rows it gets wrong, and by how much."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from ..._core import as_numpy
from ._rows import Rows, copied

_OUTPUT = "the predictor's output"


class WrongOutputError(ValueError):
    """A predictor's output that no further training rows would mend."""


@dataclasses.dataclass(frozen=True)
class Classifier:
    """A rule that gives each row one of `classes`, the sorted labels that `model` was fitted on.

    Attributes:
        model: An estimator, a function from rows to scores, or None if there is one class.
        rule: An estimator's own `predict`, which need not follow its largest score.
    """

    model: Any
    classes: np.ndarray
    scores: Callable[[Any], np.ndarray]
    rule: Callable[[Any], Any] | None = None

    def predict(self, x: Any) -> np.ndarray:
        return self.classes[self.scores(x).argmax(1)] if self.rule is None else self.rule(x)

    def outputs(self, x: Any) -> np.ndarray:
        """Numbers that tell this predictor from another, [rows, ...]."""
        if self.rule is None:
            return self.scores(x)
        return np.c_[self.scores(copied(x)), _places(self.classes, self.rule(x))]

    def judge(self, rows: Rows, every: bool) -> tuple[np.ndarray, np.ndarray]:
        """Which rows are wrong, and their margins: the right class's score less the best other.

        The margin of a row that is right is needed only for `every`.
        """
        places, margins = _places(self.classes, rows.y), np.full(len(rows), np.inf)
        if self.rule is None:
            scores = self.scores(rows.x)
            return scores.argmax(1) != places, _margins(scores, places)
        wrong = self.rule(copied(rows.x)) != rows.y
        if len(scored := np.flatnonzero(wrong | every)):
            margins[scored] = _margins(self.scores(rows.take(scored).x), places[scored])
        return wrong, margins


@dataclasses.dataclass(frozen=True)
class Regressor:
    """A rule that is wrong where any entry of its output misses by more than `tolerance`."""

    model: Any
    tolerance: float
    # One of the targets, which gives their shape and their offset.
    target: np.ndarray

    def predict(self, x: Any) -> np.ndarray:
        outputs = as_numpy((self.model if callable(self.model) else self.model.predict)(x), _OUTPUT)
        if outputs.shape[:1] != (len(x),) or outputs.size != len(x) * self.target.size:
            raise _wrong_shape(f"an output of shape {self.target.shape}", x, outputs)
        return outputs.astype(np.float64).reshape(len(x), *self.target.shape)

    def outputs(self, x: Any) -> np.ndarray:
        return (self.predict(x) - self.target).reshape(len(x), -1)

    def judge(self, rows: Rows, every: bool) -> tuple[np.ndarray, np.ndarray]:
        misses = np.abs(self.predict(rows.x) - rows.y).reshape(len(rows), -1).max(1)
        margins = np.where(np.isnan(misses), -np.inf, self.tolerance - misses)
        return margins < 0, margins


Predictor = Classifier | Regressor


def constant(classes: np.ndarray) -> Classifier:
    return Classifier(None, classes, lambda x: np.zeros((len(x), 1)))


def of_estimator(model: Any, classes: np.ndarray) -> Classifier:
    """Its scores only rank the wrong rows, so those of an unexpected shape can be done without."""

    def rule(x: Any) -> np.ndarray:
        labels = as_numpy(model.predict(x), _OUTPUT)
        if labels.size != len(x):
            raise _wrong_shape("a label", x, labels)
        return labels.ravel()

    def scores(x: Any) -> np.ndarray:
        for method in ("decision_function", "predict_proba"):
            if hasattr(model, method):
                found = np.asarray(getattr(model, method)(x), np.float64)
                found = np.c_[np.zeros(len(x)), found] if found.ndim == 1 else found
                if found.shape[1] == len(classes):
                    return found
        return 1.0 * (rule(x)[:, None] == classes)

    return Classifier(model, classes, scores, rule)


def of_function(function: Callable[[Any], Any], classes: np.ndarray, seen: Any) -> Classifier:
    """What its output means is settled on `seen`, some of the rows that it was fitted on."""
    first = as_numpy(function(seen), _OUTPUT)
    gives_labels = first.size == len(seen) and np.isin(first, classes).all()
    if not gives_labels and (first.ndim != 2 or len(first) != len(seen) or first.shape[1] < 2):
        raise _wrong_shape("a label, or a score for each class,", seen, first)
    columns = np.arange(len(classes))
    if not gives_labels and (width := first.shape[1]) != len(classes):
        # A network has a column for each number from 0, whichever of them it was given.
        if classes.dtype.kind in "SU" or not 0 <= classes[0] <= classes[-1] < width:
            raise ValueError(
                f"the scores have {width} columns, but fit was given the classes "
                f"{classes.tolist()!r:.100}: return a column for each of those, sorted"
            )
        columns = classes.astype(int)

    def scores(x: Any) -> np.ndarray:
        found = as_numpy(function(x), _OUTPUT)
        if found.shape != (len(x), *first.shape[1:]):
            raise _wrong_shape(f"an output of shape {first.shape[1:]}", x, found)
        if gives_labels:
            return 1.0 * (found.reshape(-1, 1) == classes)
        found = found[:, columns].astype(np.float64)
        return np.where(np.isnan(found), -np.inf, found)

    return Classifier(function, classes, scores)


def _wrong_shape(wanted: str, x: Any, found: np.ndarray) -> WrongOutputError:
    return WrongOutputError(
        f"the predictor must return {wanted} for each of {len(x)} rows, but returned shape "
        f"{found.shape}"
    )


def _places(classes: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The place of each label among the classes, and -1 for any other."""
    places = np.searchsorted(classes, labels).clip(max=len(classes) - 1)
    return np.where(classes[places] == labels, places, -1)


def _margins(scores: np.ndarray, places: np.ndarray) -> np.ndarray:
    right = places[:, None] == np.arange(scores.shape[1])
    own, other = (np.where(kept, scores, -np.inf).max(1) for kept in (right, ~right))
    margins = own - other
    return np.where(np.isnan(margins), -np.inf, margins)
