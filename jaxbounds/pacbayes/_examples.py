"""The user's data: checked against the model and the loss, and sent to the devices in batches."""

import dataclasses
import hashlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.experimental import checkify
from jax.sharding import Mesh

from .._core import (
    check_traced_mode,
    compiled,
    current_device,
    flat_mesh,
    memory,
    named_classes,
    naming_the_mode,
    place,
    read_labels,
    read_rows,
)
from ..certificates import Copies, independent_rows
from ._coordinates import Coordinates
from ._losses import BoundedLoss, as_logits, needs_float64, value, values
from ._sampler import TracedModel, trace_model

# The deviations of the random weights that a model with one output is tried with.
_SCALES = (1.0, 0.1, 0.01, 10.0, 1000.0)
# The rows that a model is tried on before any training.
_TRIAL_ROWS = 16


class Batch(NamedTuple):
    """Rows of the data. Padding repeats a real row, with a share of 0.

    If the data is `resident` on the device, `x` and `y` are all of it until they are `gathered`.
    """

    x: Any
    y: Any
    rows: Any
    shares: Any
    rotated: dict[int, Any]
    resident: bool = False

    def gathered(self) -> "Batch":
        if not self.resident:
            return self
        return self._replace(x=self.x[self.rows], y=self.y[self.rows], resident=False)


class Labels(NamedTuple):
    """The names of the classes and of the columns of x and y, each None where there are none."""

    classes: tuple | None = None
    x_columns: tuple | None = None
    y_columns: tuple | None = None


@dataclasses.dataclass(frozen=True)
class Examples:
    """Features in the dtype they came in, targets, and the model and loss they were read for.

    Attributes:
        exact_y: The targets as they came in, if the loss must be taken in float64.
        rotated: The inputs of dense layers along their axes, where no draw changes them.
        resident: Copies of x and y on the devices, or None if batches are sent from the host.
    """

    x: np.ndarray
    y: np.ndarray
    model: TracedModel
    mesh: Mesh | None
    loss: BoundedLoss | None = None
    labels: Labels = dataclasses.field(default_factory=Labels)
    exact_y: np.ndarray | None = None
    rotated: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    resident: tuple[Any, Any] | None = None

    def __len__(self) -> int:
        return len(self.x)

    @property
    def devices(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    def batch(self, rows: np.ndarray, *shape: int) -> Batch:
        """`rows`, padded to fill `shape`, whose first axis grows to divide among the devices."""
        shape = (shape[0] + -shape[0] % self.devices, *shape[1:])
        size = int(np.prod(shape))
        shares = (np.arange(size) < len(rows)).astype(np.float32).reshape(shape) / len(rows)
        rows = np.append(rows, np.full(size - len(rows), rows[-1])).astype(np.uint32).reshape(shape)
        if self.resident is not None:
            rows, shares = self._split((rows, shares))
            return Batch(*self.resident, rows, shares, {}, resident=True)
        x = self.x[rows].astype(self.model.dtype, copy=False)
        rotated = {leaf: inputs[rows] for leaf, inputs in self.rotated.items()}
        return self._split(Batch(x, self.y[rows], rows, shares, rotated))

    def _split(self, arrays: Any) -> Any:
        return arrays if self.mesh is None else place(arrays, self.mesh, split=True)

    def on_accelerator(self) -> "Examples":
        """With the data on the device, if that is an accelerator with room for it."""
        room = min(memory()) / 8
        if current_device().platform == "cpu" or 4 * (self.x.size + self.y.size) > room:
            return self
        arrays = self.x.astype(self.model.dtype, copy=False), self.y
        return dataclasses.replace(self, resident=place(arrays, self.mesh))

    def fingerprint(self) -> str:
        """A digest of the values and their order, whatever their dtype."""
        digest = hashlib.sha256(str(len(self)).encode())
        for array in (self.x, self.y):
            for start in range(0, len(self), 1024):
                digest.update(np.ascontiguousarray(array[start : start + 1024], dtype="<f4").data)
        return digest.hexdigest()


def unlabelled(apply: Any, law: Coordinates, x: np.ndarray, mesh: Mesh | None = None) -> Examples:
    """Examples whose targets are all 0, from features that were read."""
    mesh = flat_mesh(mesh)
    try:
        model = trace_model(apply, law, x.shape[1:], np.float32)
    except (TypeError, ValueError, IndexError):
        # Integers are numbers, such as pixels, unless the model can take them only as indices.
        if not _fits_int32(x):
            raise
        model = trace_model(apply, law, x.shape[1:], np.int32)
    return Examples(x, np.zeros(len(x), np.int32), model, mesh)


def read_examples(
    apply: Any,
    law: Coordinates,
    loss: BoundedLoss | None,
    x: Any,
    y: Any,
    mesh: Mesh | None,
    copies: Copies,
    labels: Labels | None = None,
) -> Examples:
    """The examples that `copies` keeps, read by `labels` if a certificate has fixed those."""
    first = labels is None
    columns = None if first else {"x": labels.x_columns, "y": labels.y_columns}
    rows = read_rows(x=x, y=y, columns=columns)
    with naming_the_mode():
        examples = unlabelled(apply, law, rows.x, mesh)
    output, exact = examples.model.trace.output, None
    count = _count_classes(output) if loss is None else None
    if first:
        classes = named_classes(rows.y, rows.categories, count)
        labels = Labels(classes, rows.columns["x"], None if loss is None else rows.columns["y"])
    y = read_labels(rows.y, labels.classes, count)
    if loss is not None:
        exact = y if needs_float64(loss, y) else None
        y = y.astype(np.int32 if _fits_int32(y) else np.float32)
        target = jax.ShapeDtypeStruct(y.shape[1:], y.dtype)
        jax.eval_shape(lambda *pair: value(loss, *pair), output, target)
    examples = dataclasses.replace(examples, y=y, loss=loss, labels=labels, exact_y=exact)
    if first:
        check_model(law, examples)
    kept = independent_rows(rows, copies, check_scaling=first)
    if len(kept) == len(rows):
        return examples
    exact = None if exact is None else exact[kept]
    return dataclasses.replace(examples, x=rows.x[kept], y=y[kept], exact_y=exact)


def _fits_int32(array: np.ndarray) -> bool:
    return array.dtype.kind in "biu" and -(2**31) <= int(array.min()) <= int(array.max()) < 2**31


def check_model(law: Coordinates, examples: Examples) -> None:
    """Raise if the model or the loss would run, but not as the user means it."""
    model, loss, output = examples.model, examples.loss, examples.model.trace.output
    parameters = law.parameters(law.weights(law.means, np))
    check_traced_mode(model.trace, parameters, model.layout.array_positions)
    rows = np.linspace(0, len(examples) - 1, _TRIAL_ROWS).astype(int)
    if loss is None and output.size == 1:
        _check_single_logit(model, law, examples.x[rows].astype(model.dtype))
    if loss is not None and examples.y.dtype.kind == "i":
        _check_indices(loss, output, examples.y)
    if loss is not None and not loss.is_stated:
        _check_zero_one(loss, output, examples.y[rows])


def _count_classes(output: Any) -> int:
    if not isinstance(output, jax.ShapeDtypeStruct) or sum(n > 1 for n in output.shape) > 1:
        shapes = jax.tree.map(lambda leaf: leaf.shape, output)
        raise ValueError(f"for the 0-1 loss apply must return one vector of logits, not {shapes}")
    if output.dtype.kind in "biu":
        raise ValueError("for the 0-1 loss apply must return logits, but it returns a label")
    return jax.eval_shape(as_logits, output).size


def _check_single_logit(model: TracedModel, law: Coordinates, x: np.ndarray) -> None:
    """Raise if a model's one output keeps its sign whatever the weights, as a probability does."""
    seen = np.zeros(0)
    for weights in _trial_weights(law):
        found = np.asarray(compiled(TracedModel.on_rows)(model, weights, law.fixed, x), float)
        seen = np.append(seen, found[~np.isnan(found)])
        if (seen < 0).any() and (seen > 0).any():
            return
    # A step from 0 to 1 is cut rightly.
    if not np.isin(seen, (0, 1)).all():
        raise ValueError(
            f"the model's one output is never {'negative' if seen.max() > 0 else 'positive'}, as "
            "after a sigmoid, but it is read as a logit and cut at 0: leave out the last sigmoid, "
            "or subtract your threshold from the output"
        )


def _trial_weights(law: Coordinates) -> Iterator[list[np.ndarray]]:
    generator = np.random.default_rng(0)
    yield law.weights(law.means, np)
    for scale in _SCALES * 2:
        drawn = [scale * generator.standard_normal(shape, np.float32) for shape in law.shapes]
        yield [np.asarray(x, np.float32) for x in drawn]
        yield [np.asarray(-x, np.float32) for x in drawn]


def _check_zero_one(loss: BoundedLoss, output: Any, targets: np.ndarray) -> None:
    """Raise if a loss with no stated range is other than 0 or 1 at some random outputs."""
    generator = np.random.default_rng(0)

    def trial(leaf: Any) -> np.ndarray:
        shape = (len(targets), *leaf.shape)
        return np.stack([x * generator.normal(size=shape) for x in _SCALES], 1).astype(leaf.dtype)

    found = np.asarray(compiled(values)(loss, jax.tree.map(trial, output), targets))
    if not np.isin(found, (0, 1)).all():
        raise ValueError(
            "the loss takes values other than 0 and 1, so its range must be stated: pass "
            "BoundedLoss(function, high=...), with high=1 if it never exceeds 1"
        )


def _check_indices(loss: BoundedLoss, output: Any, targets: np.ndarray) -> None:
    """Raise if the loss indexes past an array's end with a whole target. JAX would clamp that."""
    zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), output)
    for target in (np.asarray(targets.min(0)), np.asarray(targets.max(0))):
        if compiled(_index_error)(loss, zeros, target).get() is not None:
            raise ValueError(
                f"the loss reads outside an array for the label {target.tolist()!r:.60}: a loss of "
                "your own gets the labels as they are, so number the classes from 0"
            )


def _index_error(loss: BoundedLoss, output: Any, target: Any) -> Any:
    return checkify.checkify(loss.function, checkify.index_checks)(output, target)[0]
