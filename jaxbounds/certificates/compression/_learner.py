"""A user's learner, in any framework: fitting it on picked rows, and the predictor that it gives.

The predictor must be a function of those rows alone, so the last part of this file looks for models
that the learner holds from an earlier fit.
"""

import collections
import contextlib
import dataclasses
import functools
import gc
import hashlib
import io
import pickle
import types
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from ..._core import Rows, as_numpy, is_torch_module, read64, take_rows
from ._rows import copied

_OUTPUT = "the predictor's output"

_PREDICTING = ("__call__", "predict", "predict_proba", "decision_function", "transform")
_METHODS = ("fit", *_PREDICTING)
# So many objects are looked at, the nearest first, and so many of any one container.
_OBJECTS, _ITEMS = 50_000, 1000
# What a fit sets in XGBoost and LightGBM, and in CatBoost. scikit-learn's names end in "_".
_BOOSTED = ("_Booster", "_learning_rate")
# A smaller model, such as a constant, may come out the same from other rows.
_LEAST_BYTES = 1000
# PyTorch counts the writes to a tensor. No initializer makes so many.
_WRITES = 16

PAIRWISE = (
    "each row must have features of its own, since a fit may see no row that was not picked: pass "
    "the features, and give the learner its kernel or metric as a function"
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
        return hasattr(self.source, "get_params")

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
            model = (source.fit if self.is_estimator else source)(copied(rows.x), rows.y.copy())
            # An estimator is fitted in place, whatever its method returns.
            model = source if model is None and self.is_estimator else model
            if not (callable(model) or hasattr(model, "predict")):
                raise _WrongOutputError(
                    f"fit must return a function of rows, but returned a {type(model).__name__}"
                )
            if self.tolerance is not None:
                predictor = Regressor(model, self.tolerance, rows.y[0])
            elif not callable(model):
                predictor = _of_estimator(model, classes)
            else:
                predictor = _of_function(model, classes, take_rows(rows.x, first))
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
    try:
        tags = fit.__sklearn_tags__()  # pyright: ignore
    except AttributeError:
        tags = None
    kind = tags.estimator_type if tags else getattr(fit, "_estimator_type", None)
    if tolerance is None and kind == "regressor":
        raise ValueError("a regressor needs tolerance=, the distance beyond which it is wrong")
    if tags and tags.input_tags.pairwise:
        raise ValueError(f"the estimator takes a precomputed matrix, but {PAIRWISE}")
    return Learner(_seeded(fit), tolerance, pretrained)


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
        [predictor.predict(take_rows(x, rows)) for rows in _blocks(np.arange(len(x)))]
    )


def judge(
    predictor: Predictor, rows: Rows, order: np.ndarray, every: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Which of the rows, taken in this order, are wrong, and their margins."""
    try:
        outcomes = [predictor.judge(rows.take(block), every) for block in _blocks(order)]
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


def _blocks(positions: np.ndarray) -> list[np.ndarray]:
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


class HeldFits:
    """The fitted estimators and trained PyTorch parameters that a learner can reach.

    It reaches them by its attributes, its closures and the globals that it names.
    """

    def __init__(self, learner: Any) -> None:
        self._learner, nodes = learner, list(_reachable(learner, _METHODS))
        self._held = {id(x): (x, learnt) for x in nodes if (learnt := _learnt(x))}
        self._trained = {id(x): (x, x._version) for x in nodes if _is_trained(x)}

    def check(self, predictor: Any) -> None:
        """Raise if one carries over into `predictor`, which the learner has just returned."""
        if not (self._held or self._trained):
            return
        used = (x for x in _reachable(predictor, _PREDICTING) if id(x) in self._held)
        kept = [x for x in used if list(map(id, _learnt(x))) == list(map(id, self._held[id(x)][1]))]
        for estimator, _ in self._held.values():
            if getattr(estimator, "warm_start", False):
                raise ValueError(
                    f"the learner holds a {type(estimator).__name__} with warm_start=True, so each "
                    "fit goes on from the rows of earlier ones: turn that off, or build the "
                    "estimator inside the fit"
                )
        if kept:
            raise _held(f"the predictor uses a {type(kept[0]).__name__}")
        # A module is fine-tuned as a copy, which has no trace of where it came from.
        still = (x for x in _reachable(self._learner, _METHODS) if id(x) in self._trained)
        if any(x._version == self._trained[id(x)][1] for x in still):
            raise _held("the learner holds a PyTorch module")


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        # A tree's nodes are records, whose padding differs from one copy to the next.
        if isinstance(value, np.ndarray) and value.dtype.names:
            return list, ([value[name].copy() for name in value.dtype.names],)
        return NotImplemented


def fitted_states(predictor: Any) -> dict[bytes, str]:
    """For each fitted model inside a predictor: a digest of all that it holds, and its type."""
    states = {}
    for node in _reachable(predictor, _PREDICTING):
        name = type(node).__name__
        if name == "Booster" or (hasattr(type(node), "predict") and _learnt(node)):
            # What cannot be pickled is not compared.
            with contextlib.suppress(Exception):
                _Pickler(state := io.BytesIO()).dump(node)
                if state.tell() > _LEAST_BYTES:
                    states[hashlib.sha256(state.getbuffer()).digest()] = name
    return states


def check_refitted(states: dict[bytes, str], predictor: Any) -> None:
    """Raise if a predictor from other rows and labels has one of these models, even as a copy."""
    for digest in fitted_states(predictor).keys() & states.keys():
        raise _held(f"the predictor uses a {states[digest]}")


def _held(what: str) -> ValueError:
    return ValueError(
        f"{what} that was fitted before, and so may have seen these rows. Fit it inside the "
        "learner, or pass pretrained=True if it was fitted without them. For a fitted model, see "
        "pacbayes.holdout"
    )


def _is_trained(node: Any) -> bool:
    is_parameter = type(node).__name__ == "Parameter" and hasattr(node, "_version")
    return is_parameter and (node.grad is not None or node._version > _WRITES)


def _learnt(node: Any) -> list:
    """What a fit has stored in an estimator, as objects that the next fit would replace."""
    if isinstance(node, type) or not hasattr(type(node), "fit"):
        return []
    return [
        value
        for name, value in getattr(node, "__dict__", {}).items()
        if (name in _BOOSTED or (name.endswith("_") and name != "feature_names_in_"))
        # A count or a name is the same object after any fit.
        and not (name.startswith("__") or isinstance(value, int | str | tuple | type | None))
    ]


def _reachable(root: Any, methods: tuple[str, ...]) -> Iterator[Any]:
    seen, waiting = {id(root): root}, collections.deque([root])
    while waiting:
        yield (node := waiting.popleft())
        for part in _parts(node, methods):
            if id(part) not in seen and len(seen) < _OBJECTS:
                waiting.append(seen.setdefault(id(part), part))


def _parts(node: Any, methods: tuple[str, ...]) -> Iterable[Any]:
    match node:
        case type() | types.ModuleType():
            return ()
        case dict():
            return list(node.values())[:_ITEMS]
        case list() | tuple():
            return node[:_ITEMS]
        case functools.partial():
            return node.func, node.args, node.keywords
        case types.MethodType():
            return node.__func__, node.__self__, getattr(node.__self__, "__dict__", None)
        case types.FunctionType():
            named = [node.__globals__.get(name) for name in _names(node.__code__)]
            return *named, *(node.__closure__ or ()), node.__defaults__, node.__kwdefaults__
        case types.CellType():
            return gc.get_referents(node)
    # Only what could be part of a model is opened. A logger or a stream leads to everything else.
    own = [getattr(type(node), name) for name in methods if hasattr(type(node), name)]
    is_record = dataclasses.is_dataclass(node) or isinstance(node, types.SimpleNamespace)
    runs = callable(node) or any(hasattr(type(node), x) for x in ("fit", "predict", "transform"))
    return (*own, getattr(node, "__dict__", None)) if runs or is_record else ()


def _names(code: types.CodeType) -> list[str]:
    inner = (x for x in code.co_consts if isinstance(x, types.CodeType))
    return [*code.co_names, *(name for x in inner for name in _names(x))]
