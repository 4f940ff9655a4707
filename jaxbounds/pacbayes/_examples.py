"""The user's data: checked once, kept on the host, and sent to the devices a batch at a time."""

import dataclasses
import hashlib
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .._core import is_traced, read
from ._draws import Sampler
from ._gaussian import Gaussian
from ._losses import BoundedLoss, as_logits, value

_INT32 = np.iinfo(np.int32)


class Batch(NamedTuple):
    """Rows of the data. Padding repeats a real row, with a share of 0."""

    x: Any
    y: Any
    rows: Any
    shares: Any


class Devices:
    """The default device, or all those of a mesh with the examples spread over them."""

    def __init__(self, mesh: Mesh | None):
        if mesh is not None and not isinstance(mesh, Mesh):
            raise ValueError(f"mesh must be a jax.sharding.Mesh, but is a {type(mesh).__name__}")
        # One automatic axis, whatever the names and kinds of the user's.
        self._mesh = None if mesh is None else Mesh(mesh.devices.reshape(-1), ("examples",))
        self.count = 1 if mesh is None else mesh.size

    def spread(self, tree: Any) -> Any:
        return self._put(tree, PartitionSpec("examples"))

    def copy(self, tree: Any) -> Any:
        return self._put(tree, PartitionSpec())

    def _put(self, tree: Any, spec: PartitionSpec) -> Any:
        if self._mesh is None:
            return jax.device_put(tree)
        sharding = NamedSharding(self._mesh, spec)

        def put(leaf: Any) -> Any:
            leaf = np.asarray(leaf)
            return jax.make_array_from_callback(leaf.shape, sharding, lambda index: leaf[index])

        return jax.tree.map(put, tree)


@dataclasses.dataclass(frozen=True)
class Examples:
    """Features in the dtype they came in, the dtype that the model takes, and targets."""

    x: np.ndarray
    dtype: Any
    y: np.ndarray
    sampler: Sampler
    devices: Devices

    def __len__(self) -> int:
        return len(self.x)

    def batch(self, rows: np.ndarray, size: int) -> Batch:
        """`rows`, padded to at least `size` and to a multiple of the number of devices."""
        size += -size % self.devices.count
        shares = (np.arange(size) < len(rows)).astype(np.float32) / len(rows)
        rows = np.pad(rows, (0, size - len(rows)), mode="edge")
        x = self.x[rows].astype(self.dtype, copy=False)
        return self.devices.spread(Batch(x, self.y[rows], rows.astype(np.uint32), shares))

    def fingerprint(self) -> str:
        """A digest of the values and their order, whatever their dtype."""
        digest = hashlib.sha256(str(len(self)).encode())
        for array in (self.x, self.y):
            for start in range(0, len(self), 1024):
                digest.update(np.ascontiguousarray(array[start : start + 1024], dtype="<f4").data)
        return digest.hexdigest()


def read_table(values: Any, name: str) -> np.ndarray:
    """Finite numbers with a row for each example. Integers stay as they are, to save memory."""
    if is_traced(values):
        raise ValueError(f"{name} must be concrete: this function cannot run under jit or vmap")
    try:
        array = np.asarray(values)
    except ValueError:
        array = read(values, name)
    if array.dtype.kind not in "biu" or array.size == 0:
        array = read(array, name)
    if array.ndim == 0:
        raise ValueError(f"{name} must have a row for each example, but is a single value")
    if not max(-float(array.min()), float(array.max())) <= float(np.finfo(np.float32).max):
        raise ValueError(f"{name} must be finite in float32, but holds NaN or inf")
    return array


def check_lengths(x: np.ndarray, y: np.ndarray) -> None:
    if len(x) != len(y):
        raise ValueError(f"x and y must have the same length, but have {len(x)} and {len(y)}")


def read_features(apply: Any, law: Gaussian, x: Any, mesh: Mesh | None = None) -> Examples:
    """Examples whose targets are all 0."""
    x = read_table(x, "x")
    dtype = np.float32
    try:
        sampler = Sampler(apply, law, jax.ShapeDtypeStruct(x.shape[1:], dtype))
    except (TypeError, ValueError, IndexError):
        # Integers are numbers, such as pixels, unless the model can take them only as indices.
        if not _fits_int32(x):
            raise
        dtype = np.int32
        sampler = Sampler(apply, law, jax.ShapeDtypeStruct(x.shape[1:], dtype))
    return Examples(x, dtype, np.zeros(len(x), np.int32), sampler, Devices(mesh))


def read_examples(
    apply: Any, law: Gaussian, loss: BoundedLoss | None, x: Any, y: Any, mesh: Mesh | None
) -> Examples:
    examples, y = read_features(apply, law, x, mesh), read_table(y, "y")
    check_lengths(examples.x, y)
    output = examples.sampler.output
    if loss is None:
        y = _read_labels(y, _count_classes(output))
    else:
        y = read_targets(y)
        target = jax.ShapeDtypeStruct(y.shape[1:], y.dtype)
        jax.eval_shape(lambda *pair: value(loss, *pair), output, target)
    return dataclasses.replace(examples, y=y)


def read_targets(y: np.ndarray) -> np.ndarray:
    return y.astype(np.int32 if _fits_int32(y) else np.float32)


def _fits_int32(array: np.ndarray) -> bool:
    whole = array.dtype.kind in "biu"
    return whole and _INT32.min <= int(array.min()) and int(array.max()) <= _INT32.max


def _count_classes(output: Any) -> int:
    if not isinstance(output, jax.ShapeDtypeStruct) or sum(n > 1 for n in output.shape) > 1:
        shapes = jax.tree.map(lambda leaf: leaf.shape, output)
        raise ValueError(f"for the 0-1 loss apply must return one vector of logits, not {shapes}")
    if output.dtype.kind in "biu":
        raise ValueError("for the 0-1 loss apply must return logits, but it returns a label")
    return jax.eval_shape(as_logits, output).size


def _read_labels(y: np.ndarray, classes: int) -> np.ndarray:
    if y.size != len(y):
        raise ValueError(
            f"y must hold one integer label for each example, but its shape is {y.shape}: "
            "take the argmax of one-hot rows, or pass loss= for other targets"
        )
    y = y.reshape(-1).astype(np.float64)
    wrong = (y < 0) | (y >= classes) | (y != np.round(y))
    if wrong.any():
        raise ValueError(
            f"y must hold labels from 0 to {classes - 1}, as the model has {classes} classes, "
            f"but holds {y[wrong][0]:g}"
        )
    return y.astype(np.int32)
