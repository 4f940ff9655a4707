"""Floating-point policy (margins, full-precision products, float64), and copies of pytrees."""

import contextlib
import decimal
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import Array


def current_device() -> Any:
    """The device that this thread computes on."""
    config: Any = jax.config
    chosen = config.jax_default_device
    return chosen if hasattr(chosen, "platform") else jax.local_devices(backend=chosen)[0]


def cpu_device() -> Any:
    """This host's CPU, or None if JAX_PLATFORMS leaves it out."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


def has_float64() -> bool:
    """Whether the current device computes in true float64. A TPU emulates it; Metal lacks it."""
    return current_device().platform.lower() in ("cpu", "gpu", "cuda", "rocm")


@contextlib.contextmanager
def float64() -> Iterator[None]:
    """Float64 for this thread, on the CPU if the device has none.

    Never open it under a caller's transform, and return NumPy from it.
    """
    with contextlib.ExitStack() as stack:
        stack.enter_context(jax.enable_x64(True))
        if not has_float64():
            if (cpu := cpu_device()) is None:
                name = current_device().platform
                raise ValueError(
                    f"results are computed in float64, which this {name} lacks, and JAX has no CPU "
                    f"back end: set JAX_PLATFORMS={name},cpu before importing JAX"
                )
            stack.enter_context(jax.default_device(cpu))
        yield


def working_dtype(tree: Any) -> Any:
    """The widest floating dtype in the tree that JAX's flags allow, and at least float32."""
    sizes = {leaf.dtype.itemsize for leaf in jax.tree.leaves(tree) if is_floating(leaf)}
    return jax.dtypes.canonicalize_dtype(np.float64 if max(sizes, default=8) == 8 else np.float32)


def eps(like: Any) -> float:
    return float(jnp.finfo(like.dtype).eps)


def tiny(like: Any) -> float:
    return float(jnp.finfo(like.dtype).tiny)


def round_up(value: Array, ulps: float = 32) -> Array:
    """`value` raised by the margin for a formula in which nothing cancels."""
    return value + ulps * eps(value) * jnp.abs(value)


def shown_above(value: float, digits: int) -> float:
    """`value` rounded up to so many significant digits, so that a printed bound is still true."""
    context = decimal.Context(prec=digits, rounding=decimal.ROUND_CEILING)
    return float(context.create_decimal(repr(float(value))))


def matmul(left: Array, right: Array) -> Array:
    """A product in the operands' own precision: a GPU's default, TF32, is outside the margins."""
    return jnp.matmul(left, right, precision=jax.lax.Precision.HIGHEST)


def is_floating(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | np.generic) and jnp.issubdtype(
        leaf.dtype, jnp.floating
    )


def is_key(leaf: Any) -> bool:
    """Whether it is an array of typed random keys, or the shape and dtype of one."""
    is_jax = isinstance(leaf, jax.Array | jax.ShapeDtypeStruct)
    return is_jax and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def holds_numbers(leaf: Any) -> bool:
    """Whether it is an array of real numbers or flags, or the shape and dtype of one."""
    is_array = isinstance(leaf, jax.Array | jax.ShapeDtypeStruct | np.ndarray | np.generic)
    return is_array and not is_key(leaf) and not jnp.issubdtype(leaf.dtype, jnp.complexfloating)


def cast(tree: Any, dtype: Any) -> Any:
    """The tree with its floating arrays as JAX arrays of `dtype`."""
    return jax.tree.map(lambda x: jnp.asarray(x, dtype=dtype) if is_floating(x) else x, tree)


def to_numpy(tree: Any) -> Any:
    """The tree with its JAX arrays on the host, where float64 survives leaving `float64()`."""

    def fetch(leaf: Any) -> Any:
        if not isinstance(leaf, jax.Array) or is_key(leaf):
            return leaf
        if not leaf.is_fully_addressable:
            return multihost_utils.process_allgather(leaf, tiled=True)
        return np.asarray(leaf)

    return jax.tree.map(fetch, tree)


def replace(module: Any, **fields: Any) -> Any:
    """A copy of a Module with other fields, made without its constructor's checks."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **fields)
    return copy
