"""A learner with a loss of each row, and the checks that its many fits are independent."""

import contextlib
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from .._core import Rows, as_numpy, read64, read_rows
from ._held import HeldFits, check_refitted, fitted_states
from ._learner import (
    check_learner,
    check_predicts,
    class_labels,
    differ,
    fitted,
    frame_or_array,
    is_estimator,
    outputs_of,
    refuse_pairwise,
    row_blocks,
    seeded,
)

# The most fits on false labels that may all leave a model as it was.
_DECOYS = 32
# Two fits are compared on so many rows of their sample, and on as many others.
_PROBES = 256
_LOSS_FORMS = (
    "loss(outputs, targets), of what the model predicts for some rows, or loss(model, x, y)"
)
_EACH_ROW = "must return a number for each row, and not their mean as scikit-learn's metrics do"


@dataclasses.dataclass(frozen=True, eq=False)
class Fit:
    """A user's estimator or function `fit(x, y)`, with its loss.

    Attributes:
        loss: None for the 0-1 loss.
        classes: those of all the rows, for the 0-1 loss or a loss of probabilities.
    """

    source: Any
    loss: Callable | None
    classes: np.ndarray | None
    pretrained: bool

    def model(self, sample: Rows, seed: int, check_held: bool = False) -> Any:
        source = seeded(self.source, seed) if is_estimator(self.source) else self.source
        held = HeldFits(source if check_held and not self.pretrained else None)
        if not is_estimator(source) and "seed" in parameters_of(source):
            model = fitted(lambda x, y: source(x, y, seed=seed), sample)
        else:
            model = fitted(source, sample)
        held.check(model)
        return model

    def losses(self, model: Any, sample: Rows, rows: Rows, places: np.ndarray) -> np.ndarray:
        """On the rows at these places, of a model that was fitted on `sample`."""
        blocks = (rows.take(block) for block in row_blocks(places))
        return np.concatenate([self._losses(model, sample, block) for block in blocks])

    def _losses(self, model: Any, sample: Rows, rows: Rows) -> np.ndarray:
        classes = self.classes
        if self.loss is None:
            return 1.0 * (_labels(model, rows.x, classes, sample.y) != rows.y)
        if classes is not None:
            # A sample may lack a class, and then its model has no column for it.
            laws = np.zeros((len(rows), len(classes)))
            laws[:, np.searchsorted(classes, model.classes_)] = model.predict_proba(rows.x)
            found = self.loss(laws, np.searchsorted(classes, rows.y))
        elif _arity(self.loss) == 3:
            found = self.loss(model, rows.x, rows.y)
        else:
            check_predicts(model)
            found = self.loss(outputs_of(model, rows.x), rows.y)
        found = read64(as_numpy(found, "what loss returns"), "what loss returns")
        if found.shape not in ((len(rows),), (len(rows), 1)):
            raise ValueError(f"loss {_EACH_ROW}, but returns {found.shape} for {len(rows)} rows")
        return np.ravel(found)


def _labels(model: Any, x: Any, classes: Any, seen: np.ndarray) -> np.ndarray:
    """What a model predicts, from labels or scores. It was fitted on the labels `seen`."""
    check_predicts(model)
    found = outputs_of(model, x)
    if found.shape in ((len(x),), (len(x), 1)):
        if set(found.ravel().tolist()) <= set(classes.tolist()):
            return found.ravel()
    elif found.ndim == 2 and len(found) == len(x) and not np.isnan(found).any():
        for columns in (classes, np.unique(seen)):
            if len(columns) == found.shape[1]:
                return columns[found.argmax(1)]
        # A network has a column for each number from 0, whichever of them it was given.
        if classes.dtype.kind not in "SU" and 0 <= classes[0] <= seen.max() < found.shape[1]:
            return found.argmax(1)
    raise ValueError(
        "for the 0-1 loss the predictor must give each row one of the labels in y, or a score for "
        f"each class, but returns {found.ravel()[:4]!r:.60} in the shape {found.shape}. For other "
        "outputs, pass loss="
    )


def parameters_of(function: Callable) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(function).parameters)
    except (TypeError, ValueError):
        return {}


def _arity(function: Callable) -> int:
    """How many positional arguments it needs. A function that does not say takes two."""
    parameters = parameters_of(function).values()
    return sum(x.kind < x.VAR_POSITIONAL and x.default is x.empty for x in parameters) or 2


def read_fit(
    data: Any, learner: Any, loss: Any, returns: str | None, pretrained: bool
) -> tuple[Rows, Fit]:
    """Copies of the rows and of any estimator, which the caller may go on to change."""
    kind, estimator = check_learner(learner, "learner"), is_estimator(learner)
    if not (isinstance(data, tuple | list) and len(data) == 2):
        raise ValueError(
            "for an estimator or a function fit(x, y), data must be a pair (x, y) of features and "
            "targets. For a sampler, draw some thousands of examples as those rows"
        )
    if data[1] is None:
        raise ValueError("y is None: for a learner that needs no targets, pass a column of zeros")
    rows = read_rows(x=data[0], y=data[1], read_x=frame_or_array if estimator else as_numpy)
    if isinstance(rows.x, np.ndarray) and rows.x.ndim == 2:
        refuse_pairwise(rows.x)
    if loss is not None and _arity(loss) not in (2, 3):
        raise ValueError(f"loss must be {_LOSS_FORMS}")
    if loss is not None and next(iter(parameters_of(loss)), "") == "y_true":
        raise ValueError(f"loss takes y_true first, but must be {_LOSS_FORMS}. It {_EACH_ROW}")
    has_laws = loss is not None and _arity(loss) == 2 and hasattr(learner, "predict_proba")
    if returns not in (None, "predictor", "probabilities" if has_laws else None):
        raise ValueError(
            'returns may only be "probabilities" here, for an estimator that has predict_proba, '
            "with a loss(probabilities, labels)"
        )
    rows = dataclasses.replace(rows.take(np.arange(len(rows))), indexes=rows.indexes)
    classes = None
    if loss is None or returns == "probabilities":
        if kind in ("regressor", "clusterer") or (labels := class_labels(rows.y)) is None:
            raise ValueError(
                "the 0-1 loss and probabilities need a classifier, and one class label for each "
                f"row. Otherwise pass a {_LOSS_FORMS}, which returns a number for each row"
            )
        rows, classes = dataclasses.replace(rows, y=labels), np.unique(labels)
    return rows, Fit(seeded(learner, None) if estimator else learner, loss, classes, pretrained)


def check_fit(fit: Fit, rows: Rows, n: int) -> float:
    """Raise if fits on n of the rows are seen not to be independent. Gives a least loss."""
    generator = np.random.default_rng(0)
    chosen, others = np.split(generator.permutation(len(rows)), [n])
    sample, probes = rows.take(chosen), np.r_[chosen[:_PROBES], others[:_PROBES]]
    # Rare labels come as often as common ones, so that a decoy differs from any sample.
    labels = rows.y.astype(str) if rows.y.dtype == object else rows.y
    pool = np.unique(labels, return_index=True)[1] if labels.size == len(rows) else len(rows)

    def losses(model: Any, places: np.ndarray, rows: Rows = rows) -> np.ndarray:
        try:
            return fit.losses(model, sample, rows, places)
        except (TypeError, IndexError, AttributeError) as error:
            raise ValueError(
                f"the model or its loss fails with {error!r:.200}. loss must be {_LOSS_FORMS}. "
                'For the outputs of predict_proba, pass returns="probabilities"'
            ) from error

    def decoy(places: np.ndarray, generator: np.random.Generator) -> tuple[Any, np.ndarray] | None:
        """A model of these rows under false labels, on which a learner need not work."""
        false = dataclasses.replace(rows.take(places), y=rows.y[generator.choice(pool, n)])
        with contextlib.suppress(Exception):
            model = fit.model(false, int(generator.integers(2**31)))
            return model, fit.losses(model, false, rows, probes)

    first = losses(model := fit.model(sample, 0, check_held=True), probes)
    if not np.isfinite(first).all():
        raise ValueError("the loss is NaN or inf on some rows")
    _check_batches(lambda *given: losses(model, *given), rows, probes, first)
    # A learner cannot have kept these rows and labels from an earlier call. One with no memory
    # passes whichever they are, and all else here is seeded, so none is refused by chance.
    fresh = np.random.default_rng()
    others = fresh.permutation(others)
    before = losses(model, watched := np.r_[chosen[:_PROBES], others[:_PROBES]])
    decoy(np.r_[others, chosen][:n], fresh)
    check_repeated(before, losses(fit.model(sample, 0, check_held=True), watched))
    if not fit.pretrained:
        decoys = (decoy(generator.permutation(len(rows))[:n], generator) for _ in range(_DECOYS))
        _check_no_past(model, first, filter(None, decoys), rows.take(probes))
    return float(first.min())


def check_repeated(first: np.ndarray, again: np.ndarray) -> None:
    """Raise unless two fits on the same rows, with the same seed, have the same losses."""
    if _differ(first, again, 1e-3, share=0.002):
        raise ValueError(
            "the learner is not repeatable, or remembers earlier fits: two fits on the same rows "
            "differ. Start each fit afresh. Fix every seed inside it, or give it a parameter named "
            "seed, which gets a new integer in each run. Threads must not share a generator"
        )


def _differ(ours: np.ndarray, theirs: np.ndarray, tolerance: float, share: float = 0.0) -> bool:
    return differ(ours[:, None] - ours.min(), theirs[:, None] - ours.min(), tolerance, share)


def _check_batches(losses: Callable, rows: Rows, probes: np.ndarray, first: np.ndarray) -> None:
    few = np.arange(len(probes))[:: max(1, len(probes) // 16)][::-1]
    apart = np.concatenate([losses(probes[x]) for x in np.array_split(few, max(1, len(few) // 4))])
    # An exact fit's losses are all rounding. Those on other rows' targets show the loss's scale.
    slack = 1e-2 * np.ptp(first[few])
    with contextlib.suppress(Exception):
        wrong = losses(probes, dataclasses.replace(rows, y=np.roll(rows.y, 1, 0)))
        slack += 1e-5 * np.ptp(wrong[np.isfinite(wrong)])
    if np.mean(np.abs(apart - first[few]) <= slack) < 7 / 8:
        raise ValueError(
            "the loss of a row depends on the other rows of its batch, or on chance, as with batch "
            "normalization or dropout in training mode, or a scaler that is fitted at prediction"
        )


def _check_no_past(model: Any, first: np.ndarray, decoys: Any, probes: Rows) -> None:
    """Raise if the model, or one inside it, stays the same through all the decoys."""
    states, moved, other = fitted_states(model), False, None
    for other, losses in decoys:
        moved = moved or _differ(first, losses, 1e-6)
        # A small tree of a forest may come out the same a few times.
        states = states and {x: name for x, name in fitted_states(other).items() if x in states}
        if moved and not states:
            return
    if moved:
        return check_refitted(states, other)
    try:
        ours, theirs = (
            outputs_of(x, probes.take(np.arange(len(probes))).x) for x in (model, other)
        )
    except Exception:
        return
    if np.array_equal(ours, theirs) and (ours != ours[:1]).any():
        raise ValueError(
            "the learner predicts the same whatever rows and labels it is given, so it holds an "
            "earlier training, which may have seen these rows. Start each fit afresh, or pass "
            "pretrained=True if it has not. For a fitted model, see pacbayes.holdout"
        )
