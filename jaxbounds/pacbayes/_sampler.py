"""A model's output under a fresh draw of its weights, drawing activations where that is exact.

If a Gaussian matrix is used once, in a product with one vector h, then the entries of that product
are independent Gaussians with means h @ mean and variances h^2 @ variance, so a draw costs one
number for each unit instead of one for each weight. For a matrix U C R^T that holds of C and the
vector h U, and R rotates the result. Such layers are found in the model's trace, whatever framework
wrote it. Every other array (a convolution, tied weights, a layer applied to each token, anything
inside a loop, a product in half precision) is drawn whole: drawing activations would be
wrong there, because the positions share one matrix.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import Values, current_device, is_traced, shared, tiny
from .._core.tracing import Dense, Trace, dense_layers, trace
from ..measures import safe_sqrt
from ._coordinates import Coordinates
from ._layout import Layout, known
from ._models import comparable

# How far a log deviation may lie under what the largest in its row and its column explain. Within
# this, a term of a variance that underflows in float32 is under 1e-20 of that variance.
_LOG_SPREAD = 20.0


@dataclasses.dataclass(frozen=True)
class TracedModel:
    """A model's `apply`, traced on one example. The checks, the search and the draws share it.

    The fields say what is traced. The trace itself is no field, so `compiled` knows a built-in
    model by its shapes alone. A user's model is traced anew in each public call.

    Attributes:
        shapes: Those of the random arrays, which are float32.
        fixed: The shape and the dtype of each fixed array.
        features: The shape of one example. `dtype` is the one that the model takes it in.
        precision: That of its products.
    """

    apply: Callable[[Any, Any], Any]
    layout: Layout
    shapes: tuple[tuple[int, ...], ...]
    fixed: tuple[tuple[tuple[int, ...], Any], ...]
    features: tuple[int, ...]
    dtype: np.dtype
    precision: str = "highest"

    def _forward(self, weights: Any, fixed: Any, x: Any) -> Any:
        return self.apply(self.layout.build(weights, fixed), x)

    @functools.cached_property
    def trace(self) -> Trace:
        """That of a function of the random arrays, the fixed arrays and one example."""
        weights = [jax.ShapeDtypeStruct(shape, np.float32) for shape in self.shapes]
        fixed = [jax.ShapeDtypeStruct(*each) for each in self.fixed]
        example = jax.ShapeDtypeStruct(self.features, self.dtype)
        with jax.default_matmul_precision(self.precision):
            return trace(self._forward, weights, fixed, example)

    @functools.cached_property
    def _inlined(self) -> tuple[Trace, dict[int, Dense]]:
        """The trace with its calls inlined, and its dense layers by their positions in that."""
        with jax.default_matmul_precision(self.precision):
            return dense_layers(self.trace, len(self.shapes))

    @functools.cached_property
    def footprint(self) -> int:
        """Roughly how many numbers the model holds for one example."""
        weights, fixed = [True] * len(self.shapes), [False] * len(self.fixed)
        return self._inlined[0].footprint_in(weights, fixed, True)

    @property
    def is_slow_in_loops(self) -> bool:
        """A CPU's convolutions are several times slower inside a compiled loop."""
        return self.trace.convolves and current_device().platform == "cpu"

    @functools.cached_property
    def for_search(self) -> "TracedModel":
        """The model with the device's quickest products. A trace fixes their precision."""
        return dataclasses.replace(self, precision="default")

    @property
    def layers_by_position(self) -> dict[int, Dense]:
        return self._inlined[1]

    @property
    def layers(self) -> list[Dense]:
        """The dense layers, in the order of use."""
        return [layer for _, layer in sorted(self.layers_by_position.items())]

    def __call__(self, weights: Any, fixed: Any, x: Any, override: Callable | None = None) -> Any:
        """`override(position, operands)` gives an equation's results, or None to run it."""
        inlined, layers = self._inlined
        if not layers:
            # That includes a trace whose form is not understood, and which may not replay.
            return self._forward(weights, fixed, x)
        return inlined(weights, fixed, x, override=override)

    def on_rows(self, weights: Any, fixed: Any, x: Any) -> Any:
        """The outputs of one network for the rows of `x`."""
        return jax.vmap(lambda row: self(weights, fixed, row))(x)


def trace_model(apply: Callable, law: Coordinates, features: tuple, dtype: Any) -> TracedModel:
    """`apply` for the law's parameters and one example. It raises if `apply` fails on them."""
    apply, fixed = comparable(apply), tuple((x.shape, x.dtype) for x in law.fixed)
    inputs = (tuple(law.shapes), fixed, features, np.dtype(dtype))
    # The entry holds `apply`, so that its identity is given to no other function.
    key = (TracedModel, id(apply), jax.tree.structure(law), inputs)
    model = shared(key, lambda: TracedModel(apply, known(law.layout), *inputs))
    _ = model.trace
    return model


class Sampler:
    """Draws the output of a model for one example, under a law with the shapes of `law`.

    `uneven` lists the arrays whose deviations are too far apart to be summed in float32. It is
    found from a concrete law, and must be passed on with a traced one. They are drawn whole, so
    rows that must share one network list every array there. The search is not `careful`: it saves
    the time that guarding against overflow takes.

    Attributes:
        layers: The dense layers whose activations are drawn, by the position of their equation.
        whole: How many weights each draw samples one by one.
        normals: How many Gaussian numbers each draw takes.
        footprint: Roughly how many numbers each draw holds in memory.
    """

    def __init__(
        self,
        model: TracedModel,
        law: Coordinates,
        uneven: tuple[int, ...] = (),
        careful: bool = True,
    ):
        self.model, self._careful = model, careful
        found = {at: x for at, x in model.layers_by_position.items() if _fits(x, law)}
        if careful and not uneven and not is_traced(law.log_stds):
            uneven = tuple(layer.weight for layer in found.values() if _is_uneven(layer, law))
        self.uneven = uneven
        self.layers = {at: layer for at, layer in found.items() if layer.weight not in uneven}
        self._biases = {x.weight: x.bias for x in self.layers.values() if _joins_bias(x, law)}
        spared = {layer.weight for layer in self.layers.values()} | set(self._biases.values())
        self._whole = {i: x.shape for i, x in enumerate(law.means) if i not in spared}
        self._units = {x.weight: (x.sizes[0] * x.sizes[2],) for x in self.layers.values()}
        self.whole = sum(map(math.prod, self._whole.values()))
        self.normals = self.whole + sum(map(math.prod, self._units.values()))
        drawn = sum(math.prod(law.shapes[i]) for i in self._whole)
        self.footprint = 1 + self.normals + drawn + model.footprint

    def __call__(
        self,
        law: Coordinates,
        x: Array,
        whole: Array,
        units: Array,
        rotated: Mapping[int, Array] | None = None,
        probes: Mapping[int, Array] | None = None,
    ) -> tuple[Any, dict[int, Array]]:
        """One draw, from standard normals for the `whole` weights and for the dense `units`.

        `law` is `merged`. The second result holds each dense layer's inputs along its axes, and
        `rotated` may give those that are known. `probes` are added to the layers' outputs, before
        those are rotated, so that a derivative can be taken there.
        """
        points, seen = list(law.means), dict(rotated or {})
        for i, noise in zip(self._whole, _cut(whole, self._whole.values()), strict=True):
            points[i] = points[i] + jnp.exp(law.log_stds[i]) * noise
        noises = dict(zip(self._units, _cut(units, self._units.values()), strict=True))

        def product(position: int, operands: list) -> list | None:
            if (layer := self.layers.get(position)) is None:
                return None
            i, axes = layer.weight, law.axes[layer.weight]
            vector = jnp.transpose(operands[layer.side], layer.vector_order).ravel()
            if i not in seen:
                seen[i] = vector if axes is None or axes.inputs is None else vector @ axes.inputs
            found = self._activations(layer, law, seen[i], noises[i]) + (probes or {}).get(i, 0)
            if axes is not None and axes.outputs is not None:
                found = found @ axes.outputs.T
            if axes is not None and axes.origin is not None:
                found = found + vector @ axes.origin
            return [found.reshape(layer.shape)]

        return self.model(law.weights(points, jnp), law.fixed, x, product), seen

    def _activations(self, layer: Dense, law: Coordinates, inputs: Array, noise: Array) -> Array:
        mean, log_std = (_matrices(layer, law, x) for x in (law.means, law.log_stds))
        inputs, bias = inputs.reshape(len(mean), -1), self._biases.get(layer.weight)
        if self._careful:
            # Each input is scaled by its own deviations, and only then by the largest result. So
            # no unit of a feature, a weight or an output leaves float32 on being squared.
            rows, columns, rest = _factor(log_std, jnp)
            scaled = inputs * jnp.exp(rows)
            size = jnp.clip(jnp.max(jnp.abs(scaled), 1, keepdims=True), 4 * tiny(scaled), 1e37)
            ratios = jax.lax.optimization_barrier(scaled / size)
            std = (
                safe_sqrt(_times(ratios**2, jnp.exp(2 * rest))) * (size * jnp.exp(columns)).ravel()
            )
            if bias is not None:
                std = jnp.hypot(std, jnp.exp(law.log_stds[bias]).ravel())
        else:
            extra = 0 if bias is None else jnp.exp(2 * law.log_stds[bias]).ravel()
            std = safe_sqrt(_times(inputs**2, jnp.exp(2 * log_std)) + extra)
        return _times(inputs, mean) + std * noise


def _times(vectors: Array, matrices: Array) -> Array:
    if len(matrices) == 1:
        return vectors[0] @ matrices[0]
    return jnp.einsum("bi,bio->bo", vectors, matrices).ravel()


def _matrices(layer: Dense, law: Coordinates, leaves: tuple[Values, ...]) -> Values:
    """The layer's leaf, as [products, inputs, outputs]."""
    leaf, plain = leaves[layer.weight], law.axes[layer.weight] is None
    return leaf.transpose(layer.order).reshape(layer.sizes) if plain else leaf[None]


def _factor(log_std: Values, xp: Any) -> tuple[Values, Values, Values]:
    """A term for each input, one for each output, and the rest. The last two are at most 0."""
    rows = xp.max(log_std, 2, keepdims=True)
    columns = xp.max(log_std - rows, 1, keepdims=True)
    return rows[..., 0], columns[:, 0], log_std - rows - columns


def _is_uneven(layer: Dense, law: Coordinates) -> bool:
    _, columns, rest = _factor(np.asarray(_matrices(layer, law, law.log_stds), np.float32), np)
    return not (rest.min() >= -_LOG_SPREAD and columns.min() >= -3 * _LOG_SPREAD)


def _fits(layer: Dense, law: Coordinates) -> bool:
    """Whether the array's axes, if it has any, are those of the product that the model takes."""
    axes = law.axes[layer.weight]
    return axes is None or (
        layer.sizes[0] == 1 and (axes.order, axes.input_axes) == (layer.order, layer.input_axes)
    )


def _joins_bias(layer: Dense, law: Coordinates) -> bool:
    """Whether the bias is independent along the layer's output axes, so that one draw serves."""
    if layer.bias is None:
        return False
    ours, theirs = law.axes[layer.weight], law.axes[layer.bias]
    if theirs is None:
        return ours is None or ours.outputs is None
    return theirs.partner == layer.weight


def _cut(vector: Array, shapes: Collection[tuple[int, ...]]) -> list[Array]:
    parts = jax.lax.split(vector, [math.prod(shape) for shape in shapes]) if shapes else []
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]
