"""A convolutional network whose first weights are a good prior for images."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from ..._core import compiled, read_count, read_key, refuse_memory, storable
from ...measures import safe_sqrt

# The most windows along a side of the image that the responses are pooled in.
_WINDOWS = 6
# A side of at least this many pixels has filters 5 wide at every other pixel, and any other has
# filters 3 wide at each.
_LONG = 16
# The size of the random part of a first filter, beside an edge detector of size 1.
_JITTER = 0.05


@storable("pacbayes.ConvNet")
@dataclasses.dataclass(frozen=True)
class ConvNet:
    """A small convolutional network, built to need little KL.

    The first layer's filters start as detectors of edges in evenly spread directions, so that a
    prior around them is already useful. They are trained like all other weights. After the ReLU, a
    channel keeps only what it has above twice the mean of the channels at that pixel. Any further
    layers have random 3 x 3 filters and a ReLU. The last responses and the image itself are
    averaged in at most 6 x 6 Gaussian windows, and a dense layer reads the averages' square roots.

    Args:
        shape: That of one image: (height, width, channels), or (height, width) for one channel.
            Flat rows of as many numbers are taken too.
        outputs: The number of outputs, which for the 0-1 loss is that of the classes.
        channels: The number of filters in each convolutional layer. The first needs at least 4.

    Example:
        >>> model = jb.pacbayes.ConvNet((8, 8, 1), 10)
        >>> model.apply(model.init(jax.random.key(0)), jnp.ones((8, 8))).shape
        (10,)
    """

    shape: Sequence[int]
    outputs: int
    _: dataclasses.KW_ONLY
    channels: Sequence[int] = (12,)

    def __post_init__(self) -> None:
        if np.shape(self.shape) not in ((2,), (3,)):
            raise ValueError(f"shape must be (height, width, channels), but is {self.shape!r}")
        shape = tuple(read_count(side, "shape") for side in (*self.shape, 1)[:3])
        if shape[0] <= 4 < shape[2] and shape[0] < shape[1]:
            raise ValueError(f"shape must have the channels last, but is {shape}: transpose x")
        if np.ndim(self.channels) != 1 or len(self.channels) == 0:
            raise ValueError(f"channels must list the layers' widths, but is {self.channels!r}")
        first, *rest = self.channels
        channels = (read_count(first, "channels[0]", 4), *(read_count(x, "channels") for x in rest))
        vars(self).update(shape=shape, outputs=read_count(self.outputs, "outputs"))
        vars(self).update(channels=channels)

    def init(self, key: PRNGKeyArray) -> dict[str, Any]:
        """The filters of each layer, [height, width, inputs, outputs], and the dense layer."""
        refuse_memory(4 * sum(map(math.prod, _shapes(self))), repr(self), "use fewer channels")
        return _init(self, read_key(key))

    def apply(self, params: dict[str, Any], x: Array) -> Array:
        """The outputs for one image."""
        shape, given = tuple(self.shape), np.shape(x)
        if given not in (shape, (math.prod(shape),), shape[:2] if shape[2] == 1 else shape):
            raise ValueError(f"the ConvNet takes images of shape {shape}, but x has {given}")
        first, *rest = params["filters"]
        pixels = jnp.reshape(x, (-1, shape[2])).astype(first.dtype)
        # As a product with the patches it is quick even with other filters for each image.
        patches = _patches(*shape[:2])
        places = patches.shape[:2]
        flat = pixels[patches.reshape(math.prod(places), -1)].reshape(math.prod(places), -1)
        hidden = jax.nn.relu(flat @ first.reshape(-1, first.shape[-1]))
        hidden = jax.nn.relu(hidden - 2 * hidden.mean(-1, keepdims=True))
        for filters in rest:
            image, layout = hidden.reshape(1, *places, -1), ("NHWC", "HWIO", "NHWC")
            found = jax.lax.conv_general_dilated(image, filters, (1, 1), "SAME", None, None, layout)
            hidden = jax.nn.relu(found).reshape(len(hidden), -1)
        colours = _pooled(pixels, shape[:2])
        features = [safe_sqrt(_pooled(hidden, places)), jnp.sign(colours) * safe_sqrt(abs(colours))]
        return jnp.concatenate([x.ravel() for x in features]) @ params["weight"] + params["bias"]


def _offsets(side: int) -> np.ndarray:
    return np.arange(-2, 3) if side >= _LONG else np.arange(-1, 2)


def _patches(height: int, width: int) -> np.ndarray:
    """The pixels under each filter, [rows, columns, filter's rows, filter's columns].

    Beyond the image its border repeats, so that an offset of the pixels makes no edge there.
    """
    rows, columns = (
        np.clip(np.arange(0, side, 1 + (side >= _LONG))[:, None] + _offsets(side), 0, side - 1)
        for side in (height, width)
    )
    return rows[:, None, :, None] * width + columns[:, None]


def _windows(side: int) -> np.ndarray:
    count = _count_windows(side)
    distances = (np.arange(side) + 0.5) * count / side - (np.arange(count)[:, None] + 0.5)
    weights = np.exp(-2 * distances**2) * (np.abs(distances) < 2)
    return (weights / weights.sum(1, keepdims=True)).astype(np.float32)


def _count_windows(side: int) -> int:
    return min(_WINDOWS, math.ceil(side / 2))


def _pooled(values: Array, places: tuple[int, ...]) -> Array:
    return jnp.matmul(np.kron(*map(_windows, places)), values)


def _shapes(model: ConvNet) -> list[tuple[int, ...]]:
    """Those of the filters, and then that of the dense layer's matrix."""
    (height, width, colours), channels = model.shape, model.channels
    first = (len(_offsets(height)), len(_offsets(width)), colours, channels[0])
    grids = (_patches(height, width).shape[:2], (height, width))
    windows = [math.prod(map(_count_windows, grid)) for grid in grids]
    rest = [(3, 3, *pair) for pair in itertools.pairwise(channels)]
    return [first, *rest, (windows[0] * channels[-1] + windows[1] * colours, model.outputs)]


@compiled
def _init(model: ConvNet, key: PRNGKeyArray) -> dict[str, Any]:
    shapes = _shapes(model)
    counts = [math.prod(shape) for shape in shapes]
    parts = jax.lax.split(jax.random.normal(key, (sum(counts),)), counts)
    first, *rest, weight = (
        part.reshape(shape) * math.prod(shape[:-1]) ** -0.5
        for part, shape in zip(parts, shapes, strict=True)
    )
    jitter = _JITTER * (first - first.mean((0, 1)))
    filters = [_edge_detectors(shapes[0]) + jitter, *rest]
    return {"filters": filters, "weight": weight, "bias": jnp.zeros(model.outputs)}


def _edge_detectors(shape: tuple[int, ...]) -> Array:
    """Derivatives of a Gaussian in evenly spread directions, alike in each colour, of norm 1."""
    # They are computed under the trace, so that a caller's init is seen to hold no array.
    rows, columns, _, filters = jnp.indices(shape, jnp.float32)
    rows, columns = rows - (shape[0] - 1) / 2, columns - (shape[1] - 1) / 2
    angles, window = 2 * math.pi * filters / shape[3], jnp.exp(-(rows**2 + columns**2) / 2)
    edges = (jnp.cos(angles) * rows + jnp.sin(angles) * columns) * window
    return edges / jnp.sqrt(jnp.sum(edges**2, (0, 1, 2)))
