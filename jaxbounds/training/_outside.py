"""Learners outside JAX: one of any framework, which joblib fits, and a table made elsewhere."""

import dataclasses
import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from .._core import Rows, as_numpy, read_rows, shared, tracing
from ..fitting import (
    HeldFits,
    check_learner,
    check_predicts,
    check_refitted,
    classifier,
    differ,
    fitted,
    fitted_states,
    frame_or_array,
    is_estimator,
    outputs_of,
    quietly,
    refuse_pairwise,
    row_blocks,
    seeded,
    with_targets,
)
from ..montecarlo import Range, in_blocks, origin_of
from ._setup import FIT_SEED, OutsideSetup, Trial, TrialResult, find_faults

# The fits that each of joblib's workers gets between two looks at the progress bar.
_FITS = 16
# The most fits on false labels that may all leave a learner's predictions as they were.
_DECOYS = 12
_LOSS_FORMS = (
    "loss(outputs, targets), of what the model predicts for some rows, or loss(model, x, y)"
)


class _FirstFit(Trial):
    swapped = False


class _AllLosses(_FirstFit):
    """It keeps each row's loss."""


class _TwinFits(Trial):
    """A fit, and one more for each swap."""


@dataclasses.dataclass(frozen=True, eq=False)
class Fit:
    """A user's estimator or function `fit(x, y)`, with its loss.

    Attributes:
        loss: None for the 0-1 loss.
        classes: those of all the rows, if the loss is given their probabilities.
        origin: what is taken off each loss, so that float32 keeps the rest.
    """

    source: Any
    loss: Callable | None
    classes: np.ndarray | None
    pretrained: bool
    origin: float = 0.0

    def model(self, rows: Rows, seed: int, check_held: bool = False) -> Any:
        source = seeded(self.source, seed) if is_estimator(self.source) else self.source
        held = HeldFits(source if check_held and not self.pretrained else None)
        if not is_estimator(source) and "seed" in _parameters(source):
            model = fitted(lambda x, y: source(x, y, seed=seed), rows)
        else:
            model = fitted(source, rows)
        held.check(model)
        return model

    def losses(self, model: Any, sample: Rows, rows: Rows, places: np.ndarray) -> np.ndarray:
        """On the rows at these places, of a model that was fitted on `sample`."""
        if self.loss is None or _arity(self.loss) == 2:
            check_predicts(model)
        rule = classifier(model, sample) if self.loss is None else model
        return np.concatenate([self._losses(rule, rows.take(x)) for x in row_blocks(places)])

    def _losses(self, model: Any, rows: Rows) -> np.ndarray:
        if self.loss is None:
            return 1.0 * (model.predict(rows.x) != rows.y)
        if _arity(self.loss) == 3:
            found = self.loss(model, rows.x, rows.y)
        elif self.classes is None:
            found = self.loss(outputs_of(model, rows.x), rows.y)
        else:
            # A sample may lack a class, and then its model has no column for it.
            laws = np.zeros((len(rows), len(self.classes)))
            laws[:, np.searchsorted(self.classes, model.classes_)] = model.predict_proba(rows.x)
            found = self.loss(laws, np.searchsorted(self.classes, rows.y))
        found = as_numpy(found, "what loss returns")
        if found.shape not in ((len(rows),), (len(rows), 1)):
            raise ValueError(
                f"loss must return a number for each of the {len(rows)} rows that it is given, and "
                f"not their mean, but returns the shape {found.shape}"
            )
        return found.astype(np.float64).ravel()


def _parameters(function: Callable) -> dict[str, inspect.Parameter]:
    try:
        return dict(inspect.signature(function).parameters)
    except ValueError:
        return {}


def _arity(function: Callable) -> int:
    """How many positional arguments it needs. A function that does not say takes two."""
    parameters = _parameters(function).values()
    return sum(x.kind < x.VAR_POSITIONAL and x.default is x.empty for x in parameters) or 2


def may_be_fit(data: Any, learner: Any) -> bool:
    """Whether what fails as a JAX function of a key and rows could be a function of x and y."""
    if not (callable(learner) and isinstance(data, tuple | list) and len(data) == 2):
        return False
    first = next(iter(_parameters(learner)), "").lower()
    return not any(word in first for word in ("key", "rng"))


class _Split(NamedTuple):
    """A run's own randomness: the learner's seed, and an order whose first n rows it trains on."""

    seed: int
    order: np.ndarray
    generator: np.random.Generator

    @classmethod
    def of(cls, seed: np.ndarray, number: int, count: int) -> "_Split":
        generator = np.random.default_rng([*seed.tolist(), number])
        return cls(int(generator.integers(2**31)), generator.permutation(count), generator)


def _run(fit: Fit, rows: Rows, n: int, seed: np.ndarray, number: int, swaps: int) -> tuple:
    """One run's terms, and the least and the greatest loss that it saw."""
    own, order, generator = _Split.of(seed, number, len(rows))

    def losses_after(chosen: np.ndarray, places: np.ndarray) -> np.ndarray:
        sample = rows.take(chosen)
        return fit.losses(fit.model(sample, own), sample, rows, places) - fit.origin

    try:
        with quietly():
            losses, seen = losses_after(order[:n], np.arange(len(rows))), []
            fresh = generator.choice(order[n:], swaps)
            for place, row in zip(generator.integers(n, size=swaps), fresh, strict=True):
                swapped = np.where(np.arange(n) == place, row, order[:n])
                # Many predictors drop the axis of a batch of one row.
                seen.append(losses_after(swapped, np.array([row, order[0]]))[0])
    except Exception as error:
        raise ValueError(f"run {number} fails in the learner or its loss: {error!r}") from error
    terms = {"training": losses[order[:n]].mean(), "test": losses[order[n:]].mean()}
    if swaps:
        terms["coupled"] = np.maximum(losses[fresh] - seen, 0).mean()
    return terms, losses, np.min(every := np.append(losses, seen)), np.max(every)


class FitSetup(OutsideSetup):
    """Its `learner` is an `Opaque` that holds a `Fit`, and its law is the `Rows`."""

    single_trial: ClassVar = _FirstFit
    table_trial: ClassVar = _AllLosses

    def paired_trial(self, all_terms: bool) -> type[Trial]:
        return _TwinFits

    def origin(self, law: Any) -> float:
        return self.learner.value.origin

    def identity(self) -> Any:
        # Python code cannot be compared, so its runs are shared only within one public call.
        return shared((FitSetup, self.learner), object)

    def results(
        self, law: Any, trial: type[Trial], seed: Any, numbers: range, swaps: int, label: str
    ) -> Iterator[TrialResult]:
        import joblib

        fit, swaps = self.learner.value, swaps * trial.swapped
        size = _FITS * joblib.effective_n_jobs(None)

        def block(first: int, tick: Callable[[], None]) -> tuple[TrialResult, Any]:
            tick()
            run = joblib.delayed(_run)
            found: Any = parallel(
                run(fit, law, self.n, seed, number, swaps) for number in numbers[first:][:size]
            )
            terms, losses, least, most = jax.tree.map(lambda *x: np.stack(x), *found)
            checks = self.checks(least, most, fit.origin)
            terms |= {"losses": losses} if trial is _AllLosses else {}
            return TrialResult(terms, checks), find_faults(self.loss_range, checks, frozenset())

        def name(place: int) -> str:
            return f"run {numbers[place]}"

        # The user's own JAX code runs at once, also if a caller is tracing this.
        with tracing.eval_context(), quietly(), joblib.Parallel() as parallel:
            shared((check_fit, self.learner), lambda: check_fit(fit, law, self.n))
            return iter(list(in_blocks(block, len(numbers), size, name=name, label=label)))


def read_fit(
    data: Any, learner: Any, loss: Any, returns: str | None, pretrained: bool
) -> tuple[Rows, Fit]:
    kind = check_learner(learner, "learner")
    if not (isinstance(data, tuple | list) and len(data) == 2):
        raise ValueError(
            "for an estimator or a function fit(x, y), data must be a pair (x, y) of features and "
            "targets. For a sampler, draw some thousands of examples as those rows"
        )
    read_x = frame_or_array if is_estimator(learner) else as_numpy
    rows = read_rows(x=data[0], y=data[1], read_x=read_x)
    if isinstance(rows.x, np.ndarray) and rows.x.ndim == 2:
        refuse_pairwise(rows.x)
    if loss is not None and _arity(loss) not in (2, 3):
        raise ValueError(f"loss must be {_LOSS_FORMS}")
    if returns not in (None, "predictor") and not (
        returns == "probabilities"
        and loss
        and _arity(loss) == 2
        and hasattr(learner, "predict_proba")
    ):
        raise ValueError(
            'returns may only be "probabilities" here, for an estimator that has predict_proba, '
            "with a loss(probabilities, labels)"
        )
    if loss is None or returns == "probabilities":
        try:
            labelled = kind != "regressor" and with_targets(rows, False)
        except ValueError as error:
            if "missing" in str(error):
                raise
            labelled = False
        if labelled is False:
            raise ValueError(
                "the 0-1 loss and probabilities need a classifier, and one class label for each "
                f"row. Otherwise pass a {_LOSS_FORMS}, which returns a number for each row"
            )
        rows = labelled
    # The caller may go on to change the arrays, or the estimator's settings.
    rows = dataclasses.replace(rows.take(np.arange(len(rows))), indexes=rows.indexes)
    source = seeded(learner, None) if is_estimator(learner) else learner
    classes = np.unique(rows.y) if returns == "probabilities" else None
    return rows, Fit(source, loss, classes, pretrained)


def with_origin(fit: Fit, rows: Rows, n: int, loss_range: Range | None) -> Fit:
    """The fit, once it is checked, with the low end of the range or a least loss as its origin."""
    with tracing.eval_context(), quietly():
        least = float(check_fit(fit, rows, n).min())
    bounded = loss_range is not None and math.isfinite(loss_range[0])
    return dataclasses.replace(fit, origin=origin_of(loss_range) if bounded else least)


def check_fit(fit: Fit, rows: Rows, n: int) -> np.ndarray:
    """One run's losses on some rows. It raises if runs are seen not to be independent.

    A fit must give the same model again after one on false labels, and must follow those.
    """
    seed, order, _ = _Split.of(FIT_SEED, 0, len(rows))
    sample, probes = rows.take(order[:n]), np.r_[order[: min(n, 256)], order[n:][:256]]

    def losses(model: Any, places: np.ndarray = probes) -> np.ndarray:
        try:
            return fit.losses(model, sample, rows, places)[:, None]
        except (TypeError, IndexError, AttributeError) as error:
            raise ValueError(
                f"the model or its loss fails with {error!r:.200}. loss must be {_LOSS_FORMS}. "
                'For the outputs of predict_proba, pass returns="probabilities"'
            ) from error

    first = losses(model := fit.model(sample, seed, check_held=True))
    if not np.isfinite(first).all():
        raise ValueError("run 0 has a loss that is NaN or inf")
    few = np.arange(len(probes))[:: max(1, len(probes) // 16)][::-1]
    apart = [losses(model, probes[x]) for x in np.array_split(few, max(1, len(few) // 4))]
    if differ(first[few], np.concatenate(apart), 1e-2, share=1 / 8):
        raise ValueError(
            "the loss of a row depends on the other rows of its batch, or on chance, as with batch "
            "normalization or dropout in training mode, or a scaler that is fitted at prediction"
        )
    _check_no_past(fit, rows, n, model, first, losses)
    if differ(first, losses(fit.model(sample, seed)), 1e-3, share=0.002):
        raise ValueError(
            "the learner is not repeatable, or remembers earlier fits: two fits on the same rows "
            "differ. Start each fit afresh. Fix every seed inside it, or give it a parameter named "
            "seed, which gets a new integer in each run"
        )
    return first


def _check_no_past(
    fit: Fit, rows: Rows, n: int, model: Any, first: np.ndarray, losses: Callable
) -> None:
    """Fit on other rows with shuffled targets, until that is seen to change the model."""
    # These decoys are new at each call, so a learner cannot have kept them from the last one.
    generator, states = np.random.default_rng(), {} if fit.pretrained else fitted_states(model)
    for _ in range(_DECOYS):
        decoy = rows.take(generator.permutation(len(rows))[:n])
        decoy = dataclasses.replace(decoy, y=generator.permutation(decoy.y))
        try:
            found = losses(other := fit.model(decoy, int(generator.integers(2**31))))
        except Exception:
            # A learner need not work on false labels.
            return
        if fit.pretrained or differ(first, found, 1e-6):
            return check_refitted(states, other)
    if callable(model) or hasattr(model, "predict"):
        outputs = outputs_of(model, rows.take(np.arange(len(rows))[:256]).x)
        if (outputs != outputs[0]).any():
            raise ValueError(
                "the learner has the same losses whatever rows and labels it is given, so it holds "
                "an earlier training, which may have seen these rows. Start each fit afresh, or "
                "pass pretrained=True if it has not. For a fitted model, see pacbayes.holdout"
            )
