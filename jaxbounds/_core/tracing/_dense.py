"""The dense layers in a model's trace on one example."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from ._jaxprs import CALLS, apply, interpret, shapes_of, size
from ._trace import Trace, trace

_PRODUCT_OPTIONS = {"dimension_numbers", "precision", "preferred_element_type", "out_sharding"}


@dataclasses.dataclass(frozen=True)
class Dense:
    """A float32 product of one vector with an array of weights that has no other use.

    Attributes:
        weight: The array's position among the random arrays.
        bias: That of an array whose only use is to be added to the product, if there is one.
        side: Which operand is the vector.
        order: The array's axes: those shared with the vector, the inputs, then the outputs.
        vector_order: The vector's axes, likewise.
        input_axes: How many axes are summed over.
        sizes: The numbers of separate products, of inputs and of outputs.
        shape: The product's shape.
        direct: Whether the vector is the same for every draw of the weights.
    """

    weight: int
    bias: int | None
    side: int
    order: tuple[int, ...]
    vector_order: tuple[int, ...]
    input_axes: int
    sizes: tuple[int, int, int]
    shape: tuple[int, ...]
    direct: bool


def dense_layers(traced: Trace, count: int) -> tuple[Trace, dict[int, Dense]]:
    """A trace of the same function, and its dense layers by the position of their equation.

    The function's first `count` arrays are the random ones.
    """
    try:
        if any(equation.primitive.name in CALLS for equation in traced.body.eqns):
            body, shapes = traced.body, shapes_of(traced.body.jaxpr.invars)
            traced = Trace(
                trace(lambda *x: interpret(body, x, _inline), *shapes).body, traced.output
            )
        return traced, _find_dense(traced.body.jaxpr, count)
    except (AttributeError, KeyError, TypeError, ValueError):
        # A form of jaxpr that is not known here. Drawing every weight is always right.
        return traced, {}


def _inline(position: int, equation: Any, operands: list) -> list:
    """The rule that writes the body of each nested `jit` or `checkpoint` in its place."""
    if equation.primitive.name in CALLS:
        return interpret(equation.params["jaxpr"], operands, _inline)
    return apply(equation, operands)


def _is_float32_product(equation: Any) -> bool:
    """Whether it is known to be an ordinary product. One in half precision has another law."""
    options, precision = equation.params, equation.params["precision"]
    full = [None, (jax.lax.Precision.HIGHEST,) * 2, jax.lax.DotAlgorithmPreset.F32_F32_F32]
    # Only a search, which need not be exact, asks for the device's quicker products.
    config: Any = jax.config
    full += [(jax.lax.Precision.DEFAULT,) * 2] * (config.jax_default_matmul_precision == "default")
    return (
        set(options) <= _PRODUCT_OPTIONS
        and precision in full
        and all(v.aval.dtype == np.float32 for v in (*equation.invars, *equation.outvars))
    )


def _find_dense(jaxpr: Any, count: int) -> dict[int, Dense]:
    users, random = collections.defaultdict(list), {id(v) for v in jaxpr.invars[:count]}
    for position, equation in enumerate(jaxpr.eqns):
        for variable in equation.invars:
            users[id(variable)].append(position)
        if any(id(v) in random for v in equation.invars) or equation.effects:
            random |= {id(v) for v in equation.outvars}
    returned = {id(variable) for variable in jaxpr.outvars}

    def only_user(variable: Any, *primitives: str) -> Any:
        positions = users[id(variable)]
        alone = len(positions) == 1 and id(variable) not in returned
        equation = jaxpr.eqns[positions[0]] if alone else None
        return equation if equation is not None and equation.primitive.name in primitives else None

    def reshaped(variable: Any) -> Any:
        """The same entries in the same order, after any changes of shape."""
        equation = only_user(variable, "reshape", "broadcast_in_dim")
        if equation is None or size(equation.outvars[0]) != size(variable):
            return variable
        axes = equation.params.get("dimensions") or equation.params.get("broadcast_dimensions", ())
        return reshaped(equation.outvars[0]) if list(axes) == sorted(axes) else variable

    def bias_of(product: Any) -> int | None:
        total = only_user(product, "add")
        for index, leaf in enumerate(map(reshaped, jaxpr.invars[:count] if total else [])):
            if only_user(leaf, "add") is total and leaf.aval.shape == product.aval.shape:
                return index
        return None

    layers: dict[int, Dense] = {}
    # Largest first: where two arrays of weights meet in one product, only one can be spared.
    for index in sorted(range(count), key=lambda i: -size(jaxpr.invars[i])):
        variable = jaxpr.invars[index]
        shape, order = variable.aval.shape, list(range(variable.aval.ndim))
        while (equation := only_user(variable, "transpose")) is not None:
            variable = equation.outvars[0]
            order = [order[axis] for axis in equation.params["permutation"]]
        equation = only_user(variable, "dot_general")
        if equation is None or users[id(variable)][0] in layers or size(variable) == 0:
            continue
        side = 1 if equation.invars[0] is variable else 0
        vector, (summed, shared) = equation.invars[side], equation.params["dimension_numbers"]
        ours = _grouped(len(order), shared[1 - side], summed[1 - side])
        theirs = _grouped(vector.aval.ndim, shared[side], summed[side])
        # A free axis on the other side would use each weight more than once.
        if all(vector.aval.shape[i] == 1 for i in theirs[2]) and _is_float32_product(equation):
            batch, inputs, outputs = (math.prod(shape[order[i]] for i in axes) for axes in ours)
            layers[users[id(variable)][0]] = Dense(
                weight=index,
                bias=bias_of(equation.outvars[0]),
                side=side,
                order=tuple(order[i] for axes in ours for i in axes),
                vector_order=tuple(i for axes in theirs for i in axes),
                input_axes=len(ours[1]),
                sizes=(batch, inputs, outputs),
                shape=equation.outvars[0].aval.shape,
                direct=id(vector) not in random,
            )
    return layers


def _grouped(ndim: int, shared: Sequence[int], summed: Sequence[int]) -> list[list[int]]:
    free = [axis for axis in range(ndim) if axis not in (*shared, *summed)]
    return [list(map(int, shared)), list(map(int, summed)), free]
