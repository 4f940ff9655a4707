"""Models that a user's learner holds from an earlier fit, and that may have seen the rows."""

import collections
import contextlib
import dataclasses
import functools
import gc
import hashlib
import io
import pickle
import types
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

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
        is_model = name == "Booster" or (hasattr(type(node), "predict") and _learnt(node))
        # A tree of one leaf is a constant.
        if is_model and getattr(getattr(node, "tree_", None), "node_count", None) != 1:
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
