"""A user's function of a key as a program, which is compared by what it computes."""

import dataclasses
import hashlib
import os
import uuid
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.core
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr  # pyright: ignore[reportPrivateImportUsage]
from jaxtyping import Array

from .._core import is_traced, working_dtype
from ._jaxprs import (
    bodies,
    copies,
    equations,
    lift_numbers,
    off_mesh,
    on_mesh,
    same_arrays,
    shapes_of,
)

GENERATOR = "threefry2x32"

# JAX's derivative rules, and this library's, do not change while a process runs.
_KNOWN_CODE = tuple(
    folder + os.sep for folder in (*jax.__path__, os.path.dirname(os.path.dirname(__file__)))
)


@dataclasses.dataclass(frozen=True, init=False)
class Program:
    """A trace, less its arrays and floating numbers. Equal programs share their compiled code.

    The digest is the only field, so it alone is hashed and compared.
    """

    digest: bytes

    def __init__(self, digest: bytes | None, variants: dict[bool, Any], outputs: Any) -> None:
        vars(self).update(digest=digest or uuid.uuid4().bytes, variants=variants, outputs=outputs)

    def __call__(self, constants: list, numbers: list, key: Array) -> Any:
        variants, outputs = vars(self)["variants"], vars(self)["outputs"]
        # A trace in float32 runs in either precision.
        if not (_in_float64() or False in variants):
            raise ValueError("this problem's sample and learner can run in float64 only")
        jaxpr, own, place = variants[_in_float64() and True in variants]
        values = [*(constants if own is None else own), *jax.lax.stop_gradient(numbers[place])]
        typed = [
            x if x.dtype == slot.aval.dtype else x.astype(slot.aval.dtype)
            for x, slot in zip(values, jaxpr.invars[:-1], strict=True)
        ]
        return outputs.unflatten(jax.core.eval_jaxpr(jaxpr, [], *typed, key))


def trace(function: Callable[[Array], Any]) -> tuple[Program, list, list]:
    """The function as it is now, copies of the arrays that it closes over, and its numbers."""
    # JAX keeps a trace for as long as its function lives, and with it the dtype that each
    # closed-over NumPy array was given. So each trace is of a new function.
    closed, shapes = jax.make_jaxpr(lambda key: function(key), return_shape=True)(key_like())
    closed, narrow = off_mesh(ClosedJaxpr(closed.jaxpr, copies(closed.consts))), None
    if _in_float64() and not is_traced(closed.consts):
        # A trace in float64 cannot run in a float32 search, which takes a second one.
        with jax.enable_x64(False), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                narrow = off_mesh(jax.make_jaxpr(lambda key: function(key))(key_like()))
            except (TypeError, ValueError, OverflowError):
                narrow = None
    outputs, (jaxpr, values) = jax.tree.structure(shapes), lift_numbers(closed.jaxpr)
    # For each precision: the jaxpr, its constants if they are its own, and its place in `numbers`.
    variants: dict[bool, tuple] = {_in_float64(): (jaxpr, None, 0)}
    numbers = [values]
    # A program that is still tied to a mesh can be lowered only for that mesh's devices.
    comparable = not on_mesh(closed)
    if narrow is not None:
        shared = same_arrays(list(closed.consts), list(narrow.consts))
        second, values = lift_numbers(narrow.jaxpr)
        variants[False] = second, None if shared else copies(narrow.consts), 1
        numbers, comparable = [*numbers, values], comparable and shared
    digest = _digest(jaxpr, f"{outputs} {list(variants)}") if comparable else None
    return Program(digest, variants, outputs), list(closed.consts), numbers


def key_like(seed: Any = 0) -> Array:
    return jax.random.key(seed, impl=GENERATOR)


def _in_float64() -> bool:
    return working_dtype(()) == np.float64


def _digest(jaxpr: Jaxpr, outputs: str) -> bytes | None:
    """A hash of the lowered program, or None if that leaves out some of the user's code."""
    for eqn in equations(jaxpr):
        if "callback" in eqn.primitive.name:
            return None
        if eqn.primitive.name.startswith("custom_"):
            inner = (getattr(body, "jaxpr", body) for body in bodies(eqn))
            if not all(str(x.debug_info.func_filename).startswith(_KNOWN_CODE) for x in inner):
                return None

    def run(constants: list, key: Array) -> list:
        return jax.core.eval_jaxpr(jaxpr, [], *constants, key)

    shapes = shapes_of(jaxpr.invars[:-1])
    # With the unused arguments kept, the text shows which argument each operation reads.
    text = jax.jit(run, keep_unused=True).lower(shapes, key_like()).as_text()
    return hashlib.sha256(f"{outputs} {shapes} {text}".encode()).digest()
