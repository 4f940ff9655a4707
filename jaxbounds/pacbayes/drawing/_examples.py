"""The user's data: checked once, and handed to the devices a batch at a time."""

import dataclasses
import hashlib
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from ..._core import (
    check_lengths,
    check_mode,
    columns_of,
    common_index,
    current_device,
    encoded,
    fits_int32,
    flat_mesh,
    in_columns,
    memory,
    named_classes,
    naming_the_mode,
    narrowed,
    paired,
    place,
    read_labels,
    read_table,
)
from ...certificates import Copies, check_unscaled, rows_to_keep
from ..inputs._losses import BoundedLoss, as_logits, needs_float64, value
from ..laws._coordinates import Coordinates
from . import _checks
from ._sampler import Sampler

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
    turned: dict[int, Any]
    resident: bool = False

    def gathered(self) -> "Batch":
        if not self.resident:
            return self
        return self._replace(x=self.x[self.rows], y=self.y[self.rows], resident=False)

    @property
    def example(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.x.shape[1:], self.x.dtype)


class Labels(NamedTuple):
    """The names of the classes and of the columns of x and y, each None where there are none."""

    classes: tuple | None = None
    x_columns: tuple | None = None
    y_columns: tuple | None = None


@dataclasses.dataclass(frozen=True)
class Examples:
    """Features in the dtype they came in, the dtype that the model takes, and targets.

    Attributes:
        exact_y: The targets as they came in, if the loss must be taken in float64.
        index: Their pandas index, or None.
        turned: The inputs of dense layers along their axes, where no draw changes them.
        resident: Copies of x and y on the devices, or None if batches are sent from the host.
    """

    x: np.ndarray
    dtype: Any
    y: np.ndarray
    sampler: Sampler
    mesh: Mesh | None
    labels: Labels = dataclasses.field(default_factory=Labels)
    exact_y: np.ndarray | None = None
    index: Any = None
    turned: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)
    resident: tuple[Any, Any] | None = None

    def __len__(self) -> int:
        return len(self.x)

    @property
    def example(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.x.shape[1:], self.dtype)

    @property
    def devices(self) -> int:
        return 1 if self.mesh is None else self.mesh.size

    def batch(self, rows: np.ndarray, *shape: int) -> Batch:
        """`rows`, padded to fill `shape`, whose first axis grows to divide among the devices."""
        shape = (shape[0] + -shape[0] % self.devices, *shape[1:])
        size = int(np.prod(shape))
        shares = (np.arange(size) < len(rows)).astype(np.float32).reshape(shape) / len(rows)
        rows = np.concatenate([rows, np.full(size - len(rows), rows[-1])]).reshape(shape)
        batch = Batch(None, None, rows.astype(np.uint32), shares, {})
        if self.resident is None:
            turned = {leaf: inputs[rows] for leaf, inputs in self.turned.items()}
            x = self.x[rows].astype(self.dtype, copy=False)
            batch = batch._replace(x=x, y=self.y[rows], turned=turned)
        batch = batch if self.mesh is None else place(batch, self.mesh, split=True)
        if self.resident is None:
            return batch
        return batch._replace(x=self.resident[0], y=self.resident[1], resident=True)

    def on_accelerator(self) -> "Examples":
        """With the data on the device, if that is an accelerator with room for it."""
        room = min(memory()) / 8
        if current_device().platform == "cpu" or 4 * (self.x.size + self.y.size) > room:
            return self
        arrays = self.x.astype(self.dtype, copy=False), self.y
        return dataclasses.replace(self, resident=place(arrays, self.mesh))

    def without_copies(self, copies: Copies) -> "Examples":
        """The rows that the rule on copies keeps."""
        exact = self.exact_y
        kept = rows_to_keep(len(self), [self.x], self.index, copies)
        if len(kept) == len(self):
            return self
        exact = None if exact is None else exact[kept]
        return dataclasses.replace(self, x=self.x[kept], y=self.y[kept], exact_y=exact, index=None)

    def fingerprint(self) -> str:
        """A digest of the values and their order, whatever their dtype."""
        digest = hashlib.sha256(str(len(self)).encode())
        for array in (self.x, self.y):
            for start in range(0, len(self), 1024):
                digest.update(np.ascontiguousarray(array[start : start + 1024], dtype="<f4").data)
        return digest.hexdigest()


def read_features(apply: Any, law: Coordinates, x: Any, mesh: Mesh | None = None) -> Examples:
    """Examples whose targets are all 0."""
    mesh, x, dtype = flat_mesh(mesh), read_table(x, "x"), np.float32
    try:
        sampler = Sampler(apply, law, jax.ShapeDtypeStruct(x.shape[1:], dtype))
    except (TypeError, ValueError, IndexError):
        # Integers are numbers, such as pixels, unless the model can take them only as indices.
        if not fits_int32(x):
            raise
        dtype = np.int32
        sampler = Sampler(apply, law, jax.ShapeDtypeStruct(x.shape[1:], dtype))
    return Examples(x, dtype, np.zeros(len(x), np.int32), sampler, mesh)


def read_examples(
    apply: Any,
    law: Coordinates,
    loss: BoundedLoss | None,
    x: Any,
    y: Any,
    mesh: Mesh | None,
    labels: Labels | None = None,
) -> Examples:
    """The examples, read by `labels` if a certificate has already fixed those."""
    y = paired(x, y)
    index = common_index(x, y)
    if labels is not None:
        x = in_columns(x, labels.x_columns, "x")
        y = in_columns(y, labels.y_columns, "y")
    with naming_the_mode():
        examples = read_features(apply, law, x, mesh)
    output, exact = examples.sampler.trace.output, None
    count = _count_classes(output) if loss is None else None
    first = labels is None
    if first:
        columns = None if loss is None else columns_of(y)
        labels = Labels(named_classes(y, count), columns_of(x), columns)
    if count is not None:
        y = read_labels(y, count, labels.classes)
    else:
        y = read_table(encoded(y, labels.classes, "y") if labels.classes else y, "y")
        y, exact = narrowed(y), y if needs_float64(loss, y) else None
        target = jax.ShapeDtypeStruct(y.shape[1:], y.dtype)
        jax.eval_shape(lambda *pair: value(loss, *pair), output, target)
    check_lengths(examples.x, y)
    examples = dataclasses.replace(examples, y=y, labels=labels, exact_y=exact, index=index)
    if first:
        check_unscaled([examples.x])
        check_model(apply, law, loss, examples)
    return examples


def check_model(apply: Any, law: Coordinates, loss: BoundedLoss | None, examples: Examples) -> None:
    """Raise if the model or the loss would run, but not as the user means it."""
    output = examples.sampler.trace.output
    check_mode(apply, law.parameters(law.weights(law.means, np)), examples.example)
    rows = np.linspace(0, len(examples) - 1, _TRIAL_ROWS).astype(int)
    if loss is None and output.size == 1:
        _checks.check_single_logit(apply, law, examples.x[rows].astype(examples.dtype))
    if loss is not None and examples.y.dtype.kind == "i":
        _checks.check_indices(loss, output, examples.y)
    if loss is not None and not loss.is_stated:
        _checks.check_zero_one(loss, output, examples.y[rows])


def _count_classes(output: Any) -> int:
    if not isinstance(output, jax.ShapeDtypeStruct) or sum(n > 1 for n in output.shape) > 1:
        shapes = jax.tree.map(lambda leaf: leaf.shape, output)
        raise ValueError(f"for the 0-1 loss apply must return one vector of logits, not {shapes}")
    if output.dtype.kind in "biu":
        raise ValueError("for the 0-1 loss apply must return logits, but it returns a label")
    return jax.eval_shape(as_logits, output).size
