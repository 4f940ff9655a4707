"""Loss tables: the losses of many training runs on both halves of a supersample.

Labels here are integers. Where the user's are names, `names` lists them, and a label is a place in
that list. A run has `seen` some of the labels, and `every` holds all those of the data.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jaxtyping import PRNGKeyArray

from .._core import (
    as_key,
    as_numpy,
    check_shape,
    column_names,
    encoded,
    generator_for,
    is_traced,
    named_classes,
    one_trace,
    outside_mesh,
    progress_bar,
    read64,
    read_count,
    read_flag,
    read_labels,
    read_rows,
    read_table,
    refuse_memory,
    require,
)
from ..certificates import are_booleans, check_range, stated_range
from ..fitting import HeldFits
from . import _losses
from ._losses import BoundedLoss

_OUTPUT = "the predictor's output"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LossTable:
    """The losses of training runs on supersamples: n pairs of examples, one of each trained on.

    `draw_loss_table` makes one; build it yourself from runs made elsewhere. Each run's mask must be
    n fair coins, independent of the data. For a single supersample you may leave out the first
    axis of every array.

    Args:
        losses: Shape [supersamples, runs, n, 2]: each run's loss on both examples of each pair.
            A run is a hypothesis, so the order is [hypothesis, row], not [row, hypothesis].
        masks: Shape [supersamples, runs, n]: which of the two, 0 or 1, the run was trained on.
        predictions: The predicted labels, shaped as ``losses``. Only f-CMI needs them.
        rows: Shape [supersamples, n, 2]: the position of each example in your data, if known.
        labels: Their pandas labels, shaped as ``rows``; by default the positions.
        low: The least value that the loss can take.
        high: The greatest. It must be stated unless the losses are booleans, or 0 and 1 with both
            seen.

    Example:
        >>> losses = [[[0, 1]], [[0, 0]], [[0, 1]], [[0, 1]]]  # 4 runs on 1 pair
        >>> table = jb.pacbayes.LossTable(losses, masks=[[0], [1], [0], [1]])
        >>> table.training_loss, table.test_loss
        (0.25, 0.5)
    """

    losses: Any
    masks: Any
    _: dataclasses.KW_ONLY
    predictions: Any = None
    rows: Any = None
    labels: Any = None
    low: float = 0.0
    high: Any = None

    def __post_init__(self) -> None:
        if is_traced(self.losses, self.masks, self.predictions):
            raise ValueError("a loss table must be concrete: it cannot be built under jit or vmap")
        losses, masks = read64(self.losses, "losses"), read64(self.masks, "masks")
        if losses.ndim not in (3, 4) or losses.shape[-1] != 2:
            raise ValueError(
                f"losses must have shape [supersamples, runs, n, 2], but has {losses.shape}"
            )
        check_shape(masks, losses.shape[:-1], "masks", "one for each pair of losses")
        require(losses.shape[-3] > 1, "losses must hold at least 2 runs on each supersample")
        require((masks == 0) | (masks == 1), "masks must hold only 0 and 1")
        low, high = stated_range(losses, self.low, self.high, are_booleans(self.losses))
        shape, labels = (-1, *losses.shape[-3:]), None
        if self.predictions is not None:
            labels = read64(self.predictions, "predictions")
            check_shape(labels, losses.shape, "predictions", "that of losses")
            labels = _whole(labels, "predictions must be integer labels").reshape(shape)
        rows = _of_pairs(self.rows, "rows", losses.shape)
        clean = {
            "rows": rows,
            "labels": rows
            if self.labels is None
            else _of_pairs(self.labels, "labels", losses.shape),
            "losses": np.clip(losses, low, high).reshape(shape),
            "masks": masks.astype(np.int8).reshape(shape[:-1]),
            "predictions": labels,
            "low": low,
            "high": high,
        }
        for name, value in clean.items():
            object.__setattr__(self, name, value)

    @property
    def training_loss(self) -> float:
        """The mean loss on the examples that a run was trained on."""
        return float(np.take_along_axis(self.losses, self.masks[..., None], -1).mean())

    @property
    def test_loss(self) -> float:
        """The mean loss on the others."""
        return float(np.take_along_axis(self.losses, 1 - self.masks[..., None], -1).mean())

    def __repr__(self) -> str:
        return "LossTable(supersamples={}, runs={}, n={})".format(*self.masks.shape)


def draw_loss_table(
    train: Callable[[PRNGKeyArray, Any, Any], Callable[[Any], Any]],
    x: Any,
    y: Any,
    *,
    key: PRNGKeyArray | int,
    n: int | None = None,
    runs: int = 30,
    supersamples: int = 1,
    loss: BoundedLoss | None = None,
    pretrained: bool = False,
    progress: bool | None = None,
) -> LossTable:
    """Call your training function ``supersamples * runs`` times, and tabulate its losses.

    A supersample is 2 n rows, drawn without replacement and paired. A run trains on one row of each
    pair, picked by a fair coin, and is evaluated on both. Across the runs, each row of a pair is
    picked equally often, as nearly as their number allows. The table keeps the rows' positions as
    ``rows``, and their pandas labels as ``labels``.

    Args:
        train: ``train(key, x, y)`` gets a fresh JAX key and n rows as NumPy arrays, and returns a
            function of a batch of features. For the 0-1 loss that returns a label, or a vector of
            scores, for each row. Scores have a column for each class in the y that ``train`` was
            given, sorted, as in scikit-learn, or one for every class. It may use any framework, and
            must keep nothing between calls.
        x: The features, with a row for each of the i.i.d. examples.
        y: Labels (integers or strings), or the targets of ``loss``. If both x and y have an index,
            they are matched by it.
        key: The source of the supersamples, the masks and the runs' keys.
        n: The size of a training set; by default half the rows.
        runs: Runs on each supersample. The estimates' bias falls as they grow.
        supersamples: Their number.
        loss: A `BoundedLoss`; by default the 0-1 loss, for which the predictions are kept too.
        pretrained: Your word that a fitted estimator which the predictors use was fitted without
            these rows. Otherwise it is refused, and so is one that is warm-started.
        progress: Whether to show a bar; by default only after five seconds.

    Example:
        >>> def majority(key, x, y):
        ...     return lambda x: np.full(len(x), y.mean() > 0.5)
        >>> x, y = np.zeros((20, 1)), np.arange(20) % 2
        >>> jb.pacbayes.draw_loss_table(majority, x, y, key=jax.random.key(0))
        LossTable(supersamples=1, runs=30, n=10)
    """
    if not callable(train):
        raise ValueError("train must be a function: train(key, x, y) returns a predictor")
    loss, pretrained = _losses.read_loss(loss), read_flag(pretrained, "pretrained")
    data = read_rows(x=x, y=y)
    classes = named_classes(data.y, data.categories)
    x, y = data.x, read_labels(data.y, classes)
    n = max(1, len(x) // 2) if n is None else read_count(n, "n")
    require(2 * n <= len(x), f"n = {n} needs {2 * n} rows, but x has {len(x)}")
    runs, supersamples = read_count(runs, "runs", 2), read_count(supersamples, "supersamples")
    if loss is None:
        message = "y must hold one integer label for each example: pass loss= for other targets"
        require(y.size == len(y), message)
        y = _whole(y.reshape(-1), message)
    given, every = data.y.reshape(y.shape) if classes else y, np.unique(y)
    # Two streams, so that a key gives the same supersamples for any number of runs.
    pairing, generator = generator_for(key, "supersamples"), generator_for(key, "runs")
    refuse_memory(96 * supersamples * runs * n, "the loss table", "use fewer runs", on_host=True)
    pairs = np.stack([pairing.choice(len(x), 2 * n, replace=False) for _ in range(supersamples)])
    turns = np.arange(runs)[:, None] + generator.integers(2, size=(supersamples, 1, n))
    masks = generator.permuted(turns % 2, axis=1)
    losses, labels = np.zeros((*masks.shape, 2)), np.zeros((*masks.shape, 2), np.int64)
    with one_trace(), progress_bar(supersamples * runs, "training", progress) as bar:
        for index, rows in enumerate(pairs):
            for run, mask in enumerate(masks[index]):
                chosen = rows[2 * np.arange(n) + mask]
                seed = generator.integers(2**32, size=2, dtype=np.uint32)
                # By the second run, a learner that keeps its fits holds one.
                held = HeldFits(train if (index, run) == (0, 1) and not pretrained else None)
                held.check(predictor := train(as_key(seed), x[chosen], given[chosen]))
                outputs = _predict(predictor, x[rows])
                if loss is None:
                    found = _predicted_labels(outputs, 2 * n, np.unique(y[chosen]), every, classes)
                    labels[index, run] = found.reshape(n, 2)
                    losses[index, run] = labels[index, run] != y[rows].reshape(n, 2)
                else:
                    outputs = _for_loss(outputs, y[chosen], every, classes)
                    losses[index, run] = _evaluate(loss, outputs, y[rows]).reshape(n, 2)
                bar.update()
    low, high = _losses.range_of(loss)
    pairs = pairs.reshape(supersamples, n, 2)
    return LossTable(
        losses,
        masks,
        predictions=None if loss else labels,
        rows=pairs,
        labels=None if data.index is None else data.index.to_numpy()[pairs],
        low=low,
        high=high if loss is None or loss.is_stated else None,
    )


def _of_pairs(labels: Any, name: str, shape: tuple[int, ...]) -> np.ndarray | None:
    """A label for each example of a table of losses with this shape, [supersamples, n, 2]."""
    if labels is None:
        return None
    labels = np.array(labels)
    check_shape(labels, (*shape[:-3], *shape[-2:]), name, "that of losses, without the runs")
    return labels.reshape(-1, *shape[-2:])


def _predict(predictor: Any, x: np.ndarray) -> Any:
    if not callable(predictor):
        raise ValueError(
            f"train must return a function of features, but returned a {type(predictor).__name__}"
        )
    return predictor(x)


def _evaluate(loss: BoundedLoss, outputs: Any, y: np.ndarray) -> np.ndarray:
    if not isinstance(outputs, dict | tuple):
        outputs = read_table(outputs, _OUTPUT)
    if any(np.shape(leaf)[:1] != y.shape[:1] for leaf in jax.tree.leaves(outputs)):
        raise ValueError(f"the predictor must return an output for each of {len(y)} rows")
    outputs = jax.tree.map(lambda leaf: np.asarray(leaf)[:, None], outputs)
    with outside_mesh():
        values = _losses.in_float64(loss, outputs, y)[:, 0]
    check_range((loss.low, loss.high), values.min(), values.max())
    return values


def _whole(array: np.ndarray, message: str) -> np.ndarray:
    require(np.isfinite(array) & (array == np.round(array.astype(np.float64))), message)
    return array.astype(np.int64)


def _predicted_labels(
    outputs: Any, count: int, seen: np.ndarray, every: np.ndarray, names: tuple | None
) -> np.ndarray:
    """A label for each of `count` rows, from a predictor that was trained on the classes `seen`."""
    headings, given = column_names(outputs), as_numpy(outputs, _OUTPUT)
    if given.shape[:1] != (count,) or given.ndim > 2:
        raise ValueError(
            f"the predictor must return a label or a vector of scores for each of {count} rows, "
            f"but returned shape {given.shape}"
        )
    if names and named_classes(given):
        return encoded(given, names, _OUTPUT).ravel()
    if given.size > count:
        # The log of a probability of 0 is a score too.
        scores = read_table(np.where(given == -np.inf, -3e38, given), _OUTPUT)
        return _columns(scores.shape[1], headings, seen, every, names)[scores.argmax(1)]
    given = read_table(given, _OUTPUT)
    if len(seen) == 1 and given.ndim == 2 and given.dtype.kind == "f" and np.ptp(given) == 0:
        # The one column of a fit that saw one class.
        return np.full(count, seen[0])
    labels = _whole(given, "the predictor must return integer labels: threshold a single score")
    if names:
        unclear = not np.array_equal(_sorted(seen, names), np.arange(len(names)))
    else:
        foreign = every[0] != 0 and not np.isin(labels, every).all()
        unclear = foreign and labels.min() >= 0 and labels.max() < len(seen)
    if unclear:
        raise ValueError(
            "the predictor seems to return the numbers of columns, where y holds "
            f"{names or every.tolist()!r:.100}: return the labels themselves, or all the scores"
        )
    return labels.ravel()


def _for_loss(outputs: Any, trained_on: np.ndarray, every: np.ndarray, names: tuple | None) -> Any:
    """Outputs for a user's loss, which may look a label up among their columns."""
    labelled = trained_on.dtype.kind in "biu" and trained_on.size == len(trained_on)
    if not labelled or isinstance(outputs, dict | tuple) or np.ndim(outputs) != 2:
        return outputs
    seen, width = np.unique(trained_on), np.shape(outputs)[1]
    if width == len(seen) < len(every) and (width > 1 or names):
        raise ValueError(
            f"a run saw only {width} of the {len(every)} classes, and its scores have no column "
            "for the others, so the loss would read the wrong one: return a column for every class"
        )
    if not names or width != len(names):
        return outputs
    columns = _columns(width, column_names(outputs), seen, every, names)
    return as_numpy(outputs, _OUTPUT)[:, np.argsort(columns)]


def _columns(
    width: int, headings: Any, seen: np.ndarray, every: np.ndarray, names: tuple | None
) -> np.ndarray:
    """The label of each column."""
    if headings is not None and set(headings) <= set(names or every.tolist()):
        return encoded(headings, names, _OUTPUT) if names else np.asarray(headings, np.int64)
    for labels in (seen, every):
        if width == len(labels):
            return _sorted(labels, names)
    if not names and every[0] >= 0 and every[-1] < width:
        return np.arange(width)
    raise ValueError(
        f"the predictor's scores have {width} columns, but it was trained on {len(seen)} of the "
        f"classes {names or every.tolist()!r:.100}: return a column for each, sorted, or labels"
    )


def _sorted(labels: np.ndarray, names: tuple | None) -> np.ndarray:
    """The labels in the order of their names, which a pandas Categorical need not follow."""
    return labels if names is None else labels[np.argsort([names[label] for label in labels])]
