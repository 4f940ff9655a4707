"""Models: a way to draw first weights, and a function of the weights and one example."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray

from ..._core import (
    compiled,
    is_floating,
    is_torch_module,
    read_count,
    read_key,
    refuse_memory,
    storable,
)
from ._convnet import ConvNet
from ._layout import Fixed, read_names


@dataclasses.dataclass(frozen=True)
class Model:
    """A model of your own, in any framework built on JAX.

    The prior is centred on ``init(key)``, which is never shown the data. Neither function may
    close over anything computed from the data, such as a feature's mean.

    Args:
        init: Maps a key to fresh parameters, which may be any pytree.
        apply: Maps the parameters and *one* example to its output. For the 0-1 loss that is one
            logit for each class, or a single logit for two classes.
        fixed: Arrays that are neither drawn nor trained: names that occur in their paths, such as
            ``"backbone"`` or ``["params/Dense_0"]``, or a function that tests a path. Like a prior,
            they must not have seen the certified rows, and the record lists that as assumed.
            Batch statistics, integers and keys are always fixed.

    Example:
        >>> linear = jb.pacbayes.Model(
        ...     init=lambda key: jax.random.normal(key, (3, 2)), apply=lambda w, x: x @ w
        ... )
        >>> linear.apply(linear.init(jax.random.key(0)), jnp.ones(3)).shape
        (2,)
    """

    init: Callable[[Any], Any]
    apply: Callable[[Any, Any], Any]
    _: dataclasses.KW_ONLY
    fixed: Fixed = None

    def __post_init__(self) -> None:
        if not (callable(self.init) and callable(self.apply)):
            raise ValueError("init and apply must be functions: init(key) and apply(params, x)")
        if not (self.fixed is None or callable(self.fixed)):
            object.__setattr__(self, "fixed", read_names(self.fixed))


@storable("pacbayes.MLP")
@dataclasses.dataclass(frozen=True)
class MLP:
    """A dense ReLU network. It flattens each example, so it takes images as they are.

    Args:
        sizes: The number of features, the hidden widths, and the number of outputs.

    Example:
        >>> model = jb.pacbayes.MLP((4, 8, 3))
        >>> model.apply(model.init(jax.random.key(0)), jnp.ones((2, 2))).shape
        (3,)
    """

    sizes: Sequence[int]

    def __post_init__(self) -> None:
        if np.ndim(self.sizes) != 1 or len(self.sizes) < 2:
            raise ValueError(f"sizes must list the inputs and the outputs, but is {self.sizes!r}")
        object.__setattr__(self, "sizes", tuple(read_count(s, "sizes") for s in self.sizes))

    def init(self, key: PRNGKeyArray) -> list[dict[str, Array]]:
        """Weights of variance 1 / inputs, and zero biases."""
        weights = sum(rows * units for rows, units in itertools.pairwise(self.sizes))
        refuse_memory(4 * weights, repr(self), "use narrower layers")
        return _init(tuple(self.sizes), read_key(key))

    @staticmethod
    def apply(params: list[dict[str, Array]], x: Array) -> Array:
        """The outputs for one example."""
        first = params[0]["weight"]
        if np.size(x) != len(first):
            raise ValueError(f"the MLP takes {len(first)} features, but x has {np.size(x)}")
        hidden = jnp.ravel(x).astype(first.dtype)
        for depth, layer in enumerate(params):
            hidden = (jax.nn.relu(hidden) if depth else hidden) @ layer["weight"] + layer["bias"]
        return hidden


@compiled
def _init(sizes: tuple[int, ...], key: PRNGKeyArray) -> list[dict[str, Array]]:
    shapes = list(itertools.pairwise(sizes))
    counts = [rows * units for rows, units in shapes]
    # One flat draw compiles several times faster than one for each layer.
    flat = jax.lax.optimization_barrier(jax.random.normal(key, (sum(counts),)))
    parts = jax.lax.split(flat, counts)
    return [
        {"weight": part.reshape(rows, units) * rows**-0.5, "bias": jnp.zeros(units)}
        for part, (rows, units) in zip(parts, shapes, strict=True)
    ]


# The models that a file can hold, since they have no code of the user's.
BuiltIn = MLP | ConvNet


def read_model(model: Any) -> Any:
    """An object with `init` and `apply`. A module that holds weights gets an `init` of those."""
    if is_torch_module(model):
        raise ValueError(
            "model is a PyTorch module, and this call needs one in JAX. Pass certify_compression a "
            "function fit(x, y) that builds and trains it, holdout its errors on unseen rows, or "
            "certify_counts the KL and the errors of a posterior that you trained"
        )
    if hasattr(model, "init_with_output"):
        raise ValueError(
            "a Flax module needs an example to initialize: pass "
            "Model(lambda key: module.init(key, jnp.zeros(shape)), module.apply)"
        )
    if isinstance(model, BuiltIn | Model):
        return model
    if hasattr(model, "init") and hasattr(model, "apply"):
        return Model(model.init, model.apply)
    if callable(model) and any(is_floating(leaf) for leaf in jax.tree.leaves(model)):
        return Model(lambda key: model, _call)
    raise ValueError(
        "model must be an MLP, a ConvNet, a Model(init, apply), or a module that holds its "
        f"weights, but is a {type(model).__name__}"
    )


def is_module(model: Any) -> bool:
    """Whether `read_model` made this of a module that holds its weights."""
    return model.apply is _call


def _call(module: Any, x: Array) -> Any:
    return module(x)
