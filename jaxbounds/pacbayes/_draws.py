"""A model's output under a fresh draw of its weights, drawing activations where that is exact.

If a Gaussian matrix is used once, in a product with one vector h, then the entries of that product
are independent Gaussians with means h @ mean and variances h^2 @ variance, so a draw costs one
number for each unit instead of one for each weight. Such layers are found in the model's trace,
whatever framework wrote it. Every other array (a convolution, tied weights, a layer applied to
each token, anything inside a loop or a nested jit) is drawn whole.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core
from jaxtyping import Array

from .._core import tiny
from ..measures import safe_sqrt
from ._gaussian import Gaussian


@dataclasses.dataclass(frozen=True)
class _Dense:
    """A product whose operand number `side` is the leaf `weight`, after `transposes`."""

    side: int
    weight: int
    transposes: tuple[tuple[int, ...], ...]
    bias: int | None


class Sampler:
    """Draws the output of `apply` for one example, under a law with the shapes of `law`.

    The search is not `careful`: it saves the time that guarding against overflow takes.

    Attributes:
        whole: How many weights each draw samples one by one.
        normals: How many Gaussian numbers each draw takes.
        footprint: Roughly how many numbers each draw holds in memory.
        convolves: Whether there is a convolution, which is slow with a kernel for each example.
        output: The shapes of the output.
    """

    def __init__(
        self, apply: Callable[[Any, Any], Any], law: Gaussian, example: Any, careful: bool = True
    ):
        def forward(means: Any, log_stds: Any, fixed: Any, x: Any) -> Any:
            # The deviations are unused here: they are inputs for the rewritten products.
            return apply(law._layout.build(means, fixed), x)

        count = len(law._means)
        arguments = (law._means, law._log_stds, law._fixed, example)
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arguments)
        traced, self.output = jax.make_jaxpr(forward, return_shape=True)(*shapes)
        jaxpr = traced.jaxpr
        layers = _find_dense(jaxpr, count)
        equations, log_stds, noises = list(jaxpr.eqns), jaxpr.invars[count:], []
        for position, layer in layers.items():
            equations[position], noise = _noisy(equations[position], layer, log_stds, careful)
            noises.append(noise)
        rewritten = jaxpr.replace(
            eqns=equations,
            invars=[*jaxpr.invars, *noises],
            debug_info=jaxpr.debug_info.with_unknown_names(),
        )
        closed = core.ClosedJaxpr(rewritten, traced.consts)  # pyright: ignore[reportPrivateImportUsage]
        self._run = core.jaxpr_as_fun(closed)
        spared = {i for layer in layers.values() for i in (layer.weight, layer.bias)}
        self._whole = {i: x.shape for i, x in enumerate(law._means) if i not in spared}
        self._units = [noise.aval.shape for noise in noises]
        self.whole = sum(map(math.prod, self._whole.values()))
        self.normals = self.whole + sum(map(math.prod, self._units))
        self.convolves = any(e.primitive.name == "conv_general_dilated" for e in jaxpr.eqns)
        # Arrays made from dense weights alone are shared by all draws.
        self.footprint = self.normals + sum(
            _size(v) for e in jaxpr.eqns if e.primitive.name != "transpose" for v in e.outvars
        )

    def __call__(self, law: Gaussian, x: Array, whole: Array, units: Array) -> Any:
        """One draw, from standard normals for the `whole` weights and for the dense `units`."""
        weights = list(law._means)
        for i, noise in zip(self._whole, _cut(whole, self._whole.values()), strict=True):
            weights[i] = weights[i] + jnp.exp(law._log_stds[i]) * noise
        outputs = self._run(*weights, *law._log_stds, *law._fixed, x, *_cut(units, self._units))
        return jax.tree.unflatten(jax.tree.structure(self.output), outputs)


def _cut(vector: Array, shapes: Collection[tuple[int, ...]]) -> list[Array]:
    parts = jax.lax.split(vector, [math.prod(shape) for shape in shapes]) if shapes else []
    return [part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)]


def _size(variable: Any) -> int:
    return math.prod(getattr(variable.aval, "shape", ()))


def _find_dense(jaxpr: Any, count: int) -> dict[int, _Dense]:
    """The equations, by position, whose activations may be drawn in place of their weights."""
    users = collections.defaultdict(list)
    for position, equation in enumerate(jaxpr.eqns):
        for variable in equation.invars:
            users[id(variable)].append(position)
    returned = {id(variable) for variable in jaxpr.outvars}

    def only_user(variable: Any, primitive: str) -> Any:
        positions = users[id(variable)]
        alone = len(positions) == 1 and id(variable) not in returned
        equation = jaxpr.eqns[positions[0]] if alone else None
        return equation if equation is not None and equation.primitive.name == primitive else None

    def bias_of(product: Any) -> int | None:
        total = only_user(product, "add")
        for index, leaf in enumerate(jaxpr.invars[:count] if total is not None else []):
            if only_user(leaf, "add") is total and leaf.aval.shape == product.aval.shape:
                return index
        return None

    layers: dict[int, _Dense] = {}
    # Largest first: where two arrays of weights meet in one product, only one can be spared.
    for index in sorted(range(count), key=lambda i: -_size(jaxpr.invars[i])):
        variable, transposes = jaxpr.invars[index], ()
        while (equation := only_user(variable, "transpose")) is not None:
            variable = equation.outvars[0]
            transposes += (tuple(equation.params["permutation"]),)
        equation = only_user(variable, "dot_general")
        if equation is None or users[id(variable)][0] in layers:
            continue
        side = 0 if equation.invars[0] is variable else 1
        other, product = equation.invars[1 - side].aval, equation.outvars[0]
        contracted, batched = (axes[1 - side] for axes in equation.params["dimension_numbers"])
        # A free axis on the other side would use each weight more than once.
        reused = any(n > 1 for i, n in enumerate(other.shape) if i not in (*contracted, *batched))
        if not reused and product.aval.dtype == variable.aval.dtype:
            layers[users[id(variable)][0]] = _Dense(side, index, transposes, bias_of(product))
    return layers


def _noisy(equation: Any, layer: _Dense, log_stds: Any, careful: bool) -> tuple[Any, Any]:
    """`equation` with the layer's noise added, and the new variable that holds its normals."""

    def noisy(noise: Array, left: Array, right: Array, log_std: Array, *bias: Array) -> Array:
        product = functools.partial(equation.primitive.bind, **equation.params)
        hidden = (right, left)[layer.side].astype(log_std.dtype)
        for permutation in layer.transposes:
            log_std = jnp.transpose(log_std, permutation)
        log_unit, factor = 0.0, 1.0
        if careful:
            # Scaled before squaring, so that no unit of the inputs or weights leaves float32.
            size, top = jnp.maximum(jnp.max(jnp.abs(hidden)), tiny(hidden) * 4), jnp.max(log_std)
            hidden, log_std, top = hidden / size, log_std - top, top + jnp.log(size)
            log_unit = functools.reduce(jnp.maximum, map(jnp.max, bias), top)
            factor = jnp.exp(2 * (top - log_unit))
        squares = [jnp.exp(2 * log_std), hidden**2]
        variance = factor * product(*(squares[::-1] if layer.side else squares))
        variance += sum(jnp.exp(2 * (log_bias_std - log_unit)) for log_bias_std in bias)
        return product(left, right) + safe_sqrt(variance) * jnp.exp(log_unit) * noise

    variables = [
        *equation.invars,
        *(log_stds[i] for i in (layer.weight, layer.bias) if i is not None),
    ]
    shapes = [
        jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in equation.outvars + variables
    ]
    (call,) = jax.make_jaxpr(jax.jit(noisy))(*shapes).jaxpr.eqns
    noise = call.invars[0]
    return call.replace(invars=[noise, *variables], outvars=equation.outvars), noise
