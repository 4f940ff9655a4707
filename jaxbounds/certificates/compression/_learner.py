"""Running a user's learner on picked rows, and checking that it is a fixed function of them."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..._core import is_torch_module, read64
from . import _fitted
from ._fitted import Predictor, Regressor, WrongOutputError
from ._held_fits import HeldFits
from ._rows import Rows, copied, take

PAIRWISE = (
    "each row must have features of its own, since a fit may see no row that was not picked: pass "
    "the features, and give the learner its kernel or metric as a function"
)
_TOO_FEW = (ArithmeticError, AssertionError, LookupError, RuntimeError, ValueError)
# Rows that a predictor gets at once. A kernel's memory grows with them.
_BLOCK = 4096


@dataclasses.dataclass(frozen=True)
class Unfitted:
    """In place of a predictor, where the learner cannot be fitted yet. It gets every row wrong."""

    error: Exception | None = None


@dataclasses.dataclass(frozen=True)
class Learner:
    """A seeded scikit-learn estimator or a function, and for regression its tolerance."""

    source: Any
    tolerance: float | None
    # Whether the user vouches for what it holds of an earlier training.
    pretrained: bool

    @property
    def is_estimator(self) -> bool:
        return hasattr(self.source, "get_params")

    @property
    def name(self) -> str:
        return getattr(self.source, "__name__", type(self.source).__name__)

    def fit(self, rows: Rows, wary: bool = False) -> Predictor | Unfitted:
        """The predictor. Whether there is one depends on these rows alone.

        If `wary`, it raises where the predictor is seen to use an earlier fit.
        """
        if not len(rows):
            return Unfitted()
        classes, first = np.unique(rows.y), np.arange(min(len(rows), 8))
        if self.tolerance is None and len(classes) == 1:
            return _fitted.constant(classes)
        source = _clone(self.source) if self.is_estimator else self.source
        held = HeldFits(source if wary and not self.pretrained else None)
        try:
            model = (source.fit if self.is_estimator else source)(copied(rows.x), rows.y.copy())
            # An estimator is fitted in place, whatever its method returns.
            model = source if model is None and self.is_estimator else model
            if not (callable(model) or hasattr(model, "predict")):
                raise WrongOutputError(
                    f"fit must return a function of rows, but returned a {type(model).__name__}"
                )
            if self.tolerance is not None:
                predictor = Regressor(model, self.tolerance, rows.y[0])
            elif not callable(model):
                predictor = _fitted.of_estimator(model, classes)
            else:
                predictor = _fitted.of_function(model, classes, take(rows.x, first))
            # Some learners, such as nearest neighbours, fail only when they are used.
            predictor.outputs(take(rows.x, first))
        except Exception as error:
            if lacks_rows(error):
                return Unfitted(error)
            raise
        held.check(model)
        return predictor


def lacks_rows(error: Exception) -> bool:
    """Whether a learner may raise this for lack of rows. Any other error is a fault in its code."""
    # The errors of CatBoost and LightGBM derive from no built-in error but Exception.
    built_in = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
    own = isinstance(error, WrongOutputError)
    return not own and (built_in is Exception or isinstance(error, _TOO_FEW))


def read_learner(fit: Any, tolerance: Any, pretrained: bool) -> Learner:
    if tolerance is not None:
        tolerance = float(read64(tolerance, "tolerance", 0))
        if not 0 < tolerance < np.inf:
            raise ValueError(f"tolerance must be positive and finite, but is {tolerance}")
    if is_torch_module(fit):
        raise ValueError(
            "fit is a PyTorch module: pass a function fit(x, y) that seeds PyTorch, builds a new "
            "module, trains it on those NumPy arrays, and returns a function from rows to its "
            "scores. For a module that is already trained, see pacbayes.holdout"
        )
    if isinstance(fit, type) or not (callable(fit) or hasattr(fit, "get_params")):
        raise ValueError(
            "fit must be a scikit-learn estimator, such as SVC(), or a function fit(x, y) that "
            f"returns a function from rows to scores, but is {fit!r:.60}"
        )
    if not hasattr(fit, "get_params"):
        return Learner(fit, tolerance, pretrained)
    tags = _tags(fit)
    kind = tags.estimator_type if tags else getattr(fit, "_estimator_type", None)
    if tolerance is None and kind == "regressor":
        raise ValueError("a regressor needs tolerance=, the distance beyond which it is wrong")
    if tags and tags.input_tags.pairwise:
        raise ValueError(f"the estimator takes a precomputed matrix, but {PAIRWISE}")
    return Learner(_seeded(fit), tolerance, pretrained)


def _tags(estimator: Any) -> Any:
    """scikit-learn's tags, or None for an estimator that has none."""
    try:
        return estimator.__sklearn_tags__()
    except AttributeError:
        return None


def _seeded(estimator: Any) -> Any:
    """A clone, with a seed wherever it or a splitter in it has none."""
    estimator = _clone(estimator)
    settings = estimator.get_params()
    for value in settings.values():
        if hasattr(value, "get_n_splits") and getattr(value, "random_state", 0) is None:
            value.random_state = 0
    unseeded = [
        name
        for name, value in settings.items()
        if name.rpartition("__")[2] == "random_state" and value is None
    ]
    return estimator.set_params(**dict.fromkeys(unseeded, 0)) if unseeded else estimator


def _clone(estimator: Any) -> Any:
    from sklearn.base import clone

    return clone(estimator)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Fits on a few rows warn by the hundred, and a filter that raises would change the picks."""
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        yield


def _blocks(positions: np.ndarray) -> list[np.ndarray]:
    return np.array_split(positions, -(-len(positions) // _BLOCK))


def predict(predictor: Predictor, x: Any) -> np.ndarray:
    return np.concatenate([predictor.predict(take(x, rows)) for rows in _blocks(np.arange(len(x)))])


def judge(
    predictor: Predictor, rows: Rows, order: np.ndarray, every: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Which of the rows, taken in this order, are wrong, and their margins."""
    try:
        judged = [predictor.judge(rows.take(block), every) for block in _blocks(order)]
    except Exception as error:
        if not lacks_rows(error):
            raise
        # To count this as no fit would let a row that is never picked change the picks.
        raise ValueError(
            "the predictor must score rows that it was not fitted on (for scikit-learn's "
            f'encoders, pass handle_unknown="ignore"), but raised: {error}'
        ) from error
    wrong, margins = map(np.concatenate, zip(*judged, strict=True))
    return wrong, margins


def differ(ours: np.ndarray, theirs: np.ndarray, tolerance: float, share: float = 0.0) -> bool:
    """Whether more than a share of the rows differ, by more than that part of their spread."""
    if ours.shape != theirs.shape:
        return True
    finite = np.ma.masked_invalid(ours)
    spread = float(np.ma.filled(np.ma.ptp(finite, axis=0), 0).max())
    close = np.isclose(ours, theirs, rtol=1e-6, atol=tolerance * spread, equal_nan=True)
    return bool(np.mean(~close.all(1)) > share)
