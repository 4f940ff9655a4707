"""A function as it is now, traced on shapes, and what can be read from that trace."""

import dataclasses
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.core
import numpy as np
from jax.extend.core import Literal
from jax.interpreters.partial_eval import dce_jaxpr

from .._inputs import is_traced
from .._precision import current_device
from ._degrees import Degree, degrees
from ._fingerprint import Fingerprint
from ._jaxprs import (
    Body,
    all_constants,
    apply,
    bodies,
    detached,
    equations,
    inline,
    interpret,
    is_float,
    opened,
    shapes_of,
    size,
    without_constants,
)
from ._meshes import off_mesh
from ._settings import full_precision

# Gives the results of the equation at some position from its operands, or None to run it as it is.
Override = Callable[[int, list], Sequence[Any] | None]
# Parts of the names of the operations that carry a backward rule, over JAX's versions.
_BACKWARD_RULES = ("custom_vjp", "custom_lin", "custom_transpose", "linear_call", "hi_primitive")


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Trace:
    """The operations of a function, with copies of the arrays that it closes over.

    Attributes:
        body: The jaxpr. Only this folder reads it.
        output: The shapes that the function returns, as its pytree.
    """

    body: Body
    output: Any

    def __call__(self, *arguments: Any, override: Override | None = None) -> Any:
        def rule(position: int, eqn: Any, operands: list) -> Sequence:
            return (override and override(position, operands)) or apply(eqn, operands)

        results = interpret(self.body, jax.tree.leaves(arguments), rule)
        return jax.tree.structure(self.output).unflatten(results)

    def inlined(self) -> "Trace":
        """The same, with the body of each nested `jit` or `checkpoint` written in its place."""
        shapes = shapes_of(self.body.jaxpr.invars)
        return Trace(trace(lambda *x: interpret(self.body, x, inline), *shapes).body, self.output)

    def off_mesh(self) -> "Trace":
        """The same, free of the mesh under which the arrays that it closes over were made."""
        return Trace(off_mesh(self.body), self.output)

    def fingerprint(self, *values: Any) -> Hashable | None:
        """A key that is equal, within one process, only for traces that compute the same values.

        It covers every constant, the kind of device, and the pytrees of arrays in `values`. It is
        None where a callback or a tracer hides the content.
        """
        trees = jax.tree.structure(self.output), jax.tree.flatten(values)
        return Fingerprint().add([self.body, trees, current_device().platform]).key

    def differs_from(self, other: "Trace") -> bool:
        """Whether two traces are seen to hold different operations or numbers."""
        return Fingerprint().add(self.body).digest != Fingerprint().add(other.body).digest

    def uses(self, *primitives: str) -> bool:
        """Whether it holds one of these operations, inside calls, loops and branches too."""
        return any(eqn.primitive.name in primitives for eqn in equations(self.body))

    @property
    def convolves(self) -> bool:
        return self.uses("conv_general_dilated")

    @property
    def is_random(self) -> bool:
        return self.uses("random_bits", "random_gamma", "threefry2x32", "rng_bit_generator")

    @property
    def has_custom_vjp(self) -> bool:
        """Whether it holds a backward rule of the user's, which need not be linear."""
        names = {eqn.primitive.name for eqn in equations(self.body)}
        return any(part in name for name in names for part in _BACKWARD_RULES)

    @property
    def tests_floats(self) -> bool:
        """Whether it turns a float into a flag or an integer."""
        return any(
            any(map(is_float, eqn.invars)) and eqn.outvars and not any(map(is_float, eqn.outvars))
            for eqn in equations(self.body)
        )

    @property
    def reads_arguments(self) -> bool:
        """Whether any operation reads an argument, even one whose result is dropped."""
        inputs = set(map(id, self.body.jaxpr.invars))
        return any(id(x) in inputs for eqn in self.body.eqns for x in eqn.invars)

    @property
    def constants(self) -> list:
        """The arrays that it closes over, outside any `jit` of its own."""
        return [x if isinstance(x, jax.Array) else np.asarray(x) for x in self.body.consts]

    @property
    def closes_over_tracers(self) -> bool:
        return is_traced(self.body.consts)

    @property
    def entries(self) -> int:
        """How many numbers it computes on the way, outside its calls, loops and branches."""
        return sum(size(x) for eqn in self.body.eqns for x in eqn.outvars)

    @property
    def footprint(self) -> int:
        """Roughly how many numbers it holds, inside calls, loops and branches too."""
        # A transpose is folded into the product that follows it.
        kept = (eqn for eqn in equations(self.body) if eqn.primitive.name != "transpose")
        return sum(size(x) for eqn in kept for x in eqn.outvars)

    def live(self) -> "Live":
        """The part of it that reaches the output."""
        jaxpr, constants = without_constants(self.body), opened(self.body)[1]
        kept, used = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
        closed_over = [*itertools.compress(constants, used), *all_constants(kept)]
        return Live(list(used[len(constants) :]), closed_over, kept)

    def degrees(self, *moving: Any) -> Any:
        """The `Degree` of each output, as its pytree, in the inputs that move.

        `moving` is the arguments with True or False for each leaf. The coefficients of an affine
        output may depend on the other inputs. A loop over anything that moves gives OTHER.
        """
        given = [Degree(int(flag)) for flag in jax.tree.leaves(moving)]
        return jax.tree.structure(self.output).unflatten(degrees(self.body, given))


class Live(NamedTuple):
    """What reaches a trace's output."""

    # Whether each leaf of the arguments does.
    arguments: list[bool]
    # The arrays that the function closes over, inside its own jitted calls too.
    constants: list
    jaxpr: Any

    @property
    def numbers(self) -> list:
        """The single numbers that it holds."""
        atoms = (*self.jaxpr.outvars, *(x for eqn in equations(self.jaxpr) for x in eqn.invars))
        held = (*self.constants, *(x.val for x in atoms if isinstance(x, Literal)))
        return [x for x in held if np.ndim(x) == 0]

    @property
    def is_random(self) -> bool:
        return Trace(self.jaxpr, None).is_random

    def calls(self, name: str) -> bool:
        """Whether the result of a jitted function of this name does."""
        return any(eqn.params.get("name") == name for eqn in equations(self.jaxpr))

    def sums_within(self, function: str) -> bool:
        """Whether a sum does that was taken inside a Python function of this qualified name."""

        def sums(eqn: Any) -> bool:
            inner = (x for body in bodies(eqn) for x in equations(body))
            return any(x.primitive.name == "reduce_sum" for x in (eqn, *inner))

        stacks = (eqn.source_info.traceback for eqn in equations(self.jaxpr) if sums(eqn))
        return any(frame.function_name == function for x in stacks if x for frame in x.frames)


def trace(function: Callable, *arguments: Any, name: str | None = None) -> Trace:
    """`function` at full precision, on pytrees of arrays, tracers or `jax.ShapeDtypeStruct`.

    Given the `name` by which a user knows it, its failures become ValueErrors that name it.
    """
    try:
        with full_precision():
            # JAX keeps a trace for as long as its function lives. A new one sees today's globals.
            body, output = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*arguments)
    except (TypeError, IndexError, KeyError, AttributeError) as error:
        if name is None:
            raise
        if isinstance(error, jax.errors.JAXTypeError | jax.errors.JAXIndexError):
            reason = str(error).partition("\n")[0]
            message = f"must be a JAX function that can be jitted: {reason}"
        else:
            message = f"fails on its arguments: {error!r:.300}"
        raise ValueError(f"{name} {message}") from error
    return Trace(detached(body), output)
