"""A user's learner, in any framework: its rows, fitting it on some, and its predictor."""

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._core import Rows, as_numpy, check_finite, is_frame, is_torch_module, read64, take_rows
from ._held import HeldFits

_OUTPUT = "the predictor's output"

PAIRWISE = (
    "each row must have features of its own, since a fit may see only the rows that it is given: "
    "pass the features, and give the learner its kernel or metric as a function"
)
_TOO_FEW = (ArithmeticError, AssertionError, LookupError, RuntimeError, ValueError)
# Rows that a predictor gets at once. A kernel's memory grows with them.
_BLOCK = 4096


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
        outputs = outputs_of(self.model, x)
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


@dataclasses.dataclass(frozen=True)
class Unfitted:
    """In place of a predictor, where the learner cannot be fitted yet. It gets every row wrong."""

    error: Exception | None = None


class _WrongOutputError(ValueError):
    """A predictor's output that no further training rows would mend."""


@dataclasses.dataclass(frozen=True)
class Learner:
    """A seeded scikit-learn estimator or a function, and for regression its tolerance."""

    source: Any
    tolerance: float | None
    # Whether the user vouches for what it holds of an earlier training.
    pretrained: bool

    @property
    def is_estimator(self) -> bool:
        return is_estimator(self.source)

    @property
    def name(self) -> str:
        return getattr(self.source, "__name__", type(self.source).__name__)

    def fit(self, rows: Rows, check_held: bool = False) -> Predictor | Unfitted:
        """The predictor. Whether there is one depends on these rows alone.

        If `check_held`, it raises where the predictor is seen to use an earlier fit.
        """
        if not len(rows):
            return Unfitted()
        classes, first = np.unique(rows.y), np.arange(min(len(rows), 8))
        if self.tolerance is None and len(classes) == 1:
            return _constant(classes)
        source = _clone(self.source) if self.is_estimator else self.source
        held = HeldFits(source if check_held and not self.pretrained else None)
        try:
            check_predicts(model := fitted(source, rows))
            if self.tolerance is not None:
                predictor = Regressor(model, self.tolerance, rows.y[0])
            elif callable(model):
                predictor = _of_function(model, classes, take_rows(rows.x, first))
            else:
                predictor = _of_estimator(model, classes)
            # Some learners, such as nearest neighbours, fail only when they are used.
            predictor.outputs(take_rows(rows.x, first))
        except Exception as error:
            if lacks_rows(error):
                return Unfitted(error)
            raise
        held.check(model)
        return predictor


def read_learner(fit: Any, tolerance: Any, pretrained: bool) -> Learner:
    if tolerance is not None:
        tolerance = float(read64(tolerance, "tolerance", 0))
        if not 0 < tolerance < np.inf:
            raise ValueError(f"tolerance must be positive and finite, but is {tolerance}")
    kind = check_learner(fit, "fit")
    if tolerance is None and kind == "regressor":
        raise ValueError("a regressor needs tolerance=, the distance beyond which it is wrong")
    return Learner(seeded(fit, 0) if is_estimator(fit) else fit, tolerance, pretrained)


def is_estimator(learner: Any) -> bool:
    return hasattr(learner, "get_params")


def check_learner(fit: Any, name: str) -> str | None:
    """Raise unless it can be fitted on some rows. An estimator may say what kind it is."""
    if is_torch_module(fit):
        raise ValueError(
            f"{name} is a PyTorch module: pass a function fit(x, y) that seeds PyTorch, builds a "
            "new module, trains it on those NumPy arrays, and returns a function from rows to its "
            "scores. For a module that is already trained, see pacbayes.holdout"
        )
    if isinstance(fit, type) or not (callable(fit) or is_estimator(fit)):
        raise ValueError(
            f"{name} must be a scikit-learn estimator, such as SVC(), or a function fit(x, y) that "
            f"returns a function from rows to scores, but is {fit!r:.60}"
        )
    try:
        tags = fit.__sklearn_tags__()  # pyright: ignore
    except AttributeError:
        tags = None
    if tags and tags.input_tags.pairwise:
        raise ValueError(f"the estimator takes a precomputed matrix, but {PAIRWISE}")
    return tags.estimator_type if tags else getattr(fit, "_estimator_type", None)


def fitted(source: Any, rows: Rows) -> Any:
    """What a function returns on a copy of the rows, or an estimator, which is fitted in place."""
    model = (source.fit if is_estimator(source) else source)(copied(rows.x), rows.y.copy())
    return source if model is None and is_estimator(source) else model


def check_predicts(model: Any) -> None:
    if not (callable(model) or hasattr(model, "predict")):
        raise _WrongOutputError(
            f"fit must return a function of rows, but returned a {type(model).__name__}"
        )


def outputs_of(model: Any, x: Any) -> np.ndarray:
    return as_numpy((model if callable(model) else model.predict)(x), _OUTPUT)


def seeded(estimator: Any, seed: int | None) -> Any:
    """A clone, with this seed wherever it or a splitter in it has none."""
    estimator = _clone(estimator)
    settings = estimator.get_params()
    for value in settings.values():
        if hasattr(value, "get_n_splits") and getattr(value, "random_state", 0) is None:
            value.random_state = seed
    unseeded = [
        name
        for name, value in settings.items()
        if name.rpartition("__")[2] == "random_state" and value is None
    ]
    return estimator.set_params(**dict.fromkeys(unseeded, seed)) if unseeded else estimator


def _clone(estimator: Any) -> Any:
    from sklearn.base import clone

    return clone(estimator)


def lacks_rows(error: Exception) -> bool:
    """Whether a learner may raise this for lack of rows. Any other error is a fault in its code."""
    # The errors of CatBoost and LightGBM derive from no built-in error but Exception.
    built_in = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
    own = isinstance(error, _WrongOutputError)
    return not own and (built_in is Exception or isinstance(error, _TOO_FEW))


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Fits on a few rows warn by the hundred, and a filter that raises would change the picks."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        yield


def predict(predictor: Predictor, x: Any) -> np.ndarray:
    return np.concatenate(
        [predictor.predict(take_rows(x, rows)) for rows in row_blocks(np.arange(len(x)))]
    )


def judge(
    predictor: Predictor, rows: Rows, order: np.ndarray, every: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Which of the rows, taken in this order, are wrong, and their margins."""
    try:
        outcomes = [predictor.judge(rows.take(block), every) for block in row_blocks(order)]
    except Exception as error:
        if not lacks_rows(error):
            raise
        # To count this as no fit would let a row that is never picked change the picks.
        raise ValueError(
            "the predictor must score rows that it was not fitted on (for scikit-learn's "
            f'encoders, pass handle_unknown="ignore"), but raised: {error}'
        ) from error
    wrong, margins = map(np.concatenate, zip(*outcomes, strict=True))
    return wrong, margins


def row_blocks(positions: np.ndarray) -> list[np.ndarray]:
    return np.array_split(positions, -(-len(positions) // _BLOCK))


def differ(ours: np.ndarray, theirs: np.ndarray, tolerance: float, share: float = 0.0) -> bool:
    """Whether more than a share of the rows differ, by more than that part of their spread."""
    if ours.shape != theirs.shape:
        return True
    finite = np.ma.masked_invalid(ours)
    spread = float(np.ma.filled(np.ma.ptp(finite, axis=0), 0).max())
    close = np.isclose(ours, theirs, rtol=1e-6, atol=tolerance * spread, equal_nan=True)
    return bool(np.mean(~close.all(1)) > share)


def _constant(classes: np.ndarray) -> Classifier:
    return Classifier(None, classes, lambda x: np.zeros((len(x), 1)))


def _of_estimator(model: Any, classes: np.ndarray) -> Classifier:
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


def _of_function(function: Callable[[Any], Any], classes: np.ndarray, seen: Any) -> Classifier:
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


def _wrong_shape(wanted: str, x: Any, found: np.ndarray) -> _WrongOutputError:
    return _WrongOutputError(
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


def frame_or_array(x: Any, name: str) -> Any:
    """NaN and text are left to the learner, which may impute or encode them."""
    return x if is_frame(x) else as_numpy(x, name)


def copied(x: Any) -> Any:
    return take_rows(x, np.arange(len(x)))


def with_targets(rows: Rows, regression: bool) -> Rows:
    """The rows, with y as targets in float64, or as one class label each."""
    if regression:
        check_finite(targets := read64(rows.y, "y"), "y")
    elif _has_several(rows.y):
        raise ValueError(
            "y has several labels for a row, and a certificate is about one. Take the argmax of "
            "one-hot rows, number each combination as a class, or pass tolerance=0.5 to count a "
            "row of 0s and 1s as wrong if any entry is"
        )
    elif (targets := class_labels(rows.y)) is None:
        raise ValueError(
            "y must hold one class label for each row, an integer or a string. For regression "
            "pass tolerance=, the distance from the target beyond which a prediction is wrong"
        )
    return dataclasses.replace(rows, y=targets)


def _has_several(y: np.ndarray) -> bool:
    kinds = list | tuple | set | np.ndarray
    return y.size != len(y) or (y.dtype == object and any(isinstance(x, kinds) for x in y.flat))


def class_labels(y: np.ndarray) -> np.ndarray | None:
    """One label for each row, or None if y holds targets of another kind."""
    if _has_several(y):
        return None
    labels = y.ravel().tolist() if y.dtype.kind in "OT" else []
    if len({isinstance(label, str) for label in labels}) > 1:
        raise ValueError("y has missing labels, or mixes names with numbers")
    y = np.array(labels) if labels else y.ravel()
    if y.dtype.kind == "f" and np.isnan(y).any():
        raise ValueError("y has missing labels: drop those rows")
    return y if y.dtype.kind in "biuSU" or (y.dtype.kind == "f" and not any(y % 1)) else None


def refuse_pairwise(matrix: np.ndarray) -> None:
    """Raise if each row's features are seen to be its distances to all the rows."""
    if matrix.dtype.kind in "iuf" and matrix.shape[0] == matrix.shape[1] > 3:
        corner = matrix[:256, :256]
        # One-hot rows make a symmetric matrix too.
        if np.allclose(corner, corner.T) and (corner != np.diag(corner.diagonal())).any():
            raise ValueError(f"x is a matrix of kernel values or distances, but {PAIRWISE}")
