"""Where a sampled problem's posteriors come from, and which of them may be used for what."""

import enum
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun  # pyright: ignore[reportPrivateImportUsage]
from jaxtyping import Array

from .._core import is_traced, replace, storable

_GENERATOR = "threefry2x32"
# It keeps the draws' keys apart from those that a caller splits off the same key.
_SALT = np.uint32(0x9E3779B9)


class Role(enum.IntEnum):
    """What a draw is for. Draws of different roles are independent, whatever their keys."""

    FIT = 0
    JUDGE = 1
    REPORT = 2


class Drawn(eqx.Module):
    """A function of a key, traced once.

    The trace fixes what the function closes over. A learner in float32 stays in float32 when its
    bound is computed in float64, and a global that changes later cannot change the problem.
    """

    constants: list[Any]
    jaxpr: Any = eqx.field(static=True, repr=False)
    outputs: Any = eqx.field(static=True, repr=False)
    # The function itself if it was traced in float64: that trace cannot run in a float32 search.
    wide: Callable | None = eqx.field(static=True, repr=False)

    def __init__(self, function: Callable[[Array], Any]) -> None:
        try:
            # JAX keeps a trace for as long as its function lives, and with it the dtype that each
            # closed-over NumPy array was given. A throwaway function lets `wide` be traced afresh.
            trace = jax.make_jaxpr(lambda key: function(key), return_shape=True)
            closed, shapes = trace(_key_like())
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError) as error:
            raise ValueError(
                "sample, learner and gap must be JAX functions that can be jitted: run other code "
                "yourself, and give its results to SampledProblem.from_posteriors"
            ) from error
        self.jaxpr, self.outputs = closed.jaxpr, jax.tree.structure(shapes)
        self.constants = [
            x if is_traced(x) or isinstance(x, jax.Array) else np.array(x) for x in closed.consts
        ]
        self.wide = function if _in_float64() else None

    def uses_key(self) -> bool:
        used = [*self.jaxpr.outvars, *(x for step in self.jaxpr.eqns for x in step.invars)]
        return any(x is self.jaxpr.invars[0] for x in used)

    def count(self, role: Role, wanted: int) -> int:
        return wanted

    def take(self, role: Array, key: Array, numbers: Array) -> Any:
        return jax.vmap(lambda number: self._run(_draw_key(role, key, number)))(numbers)

    def pick(self, key: Array, size: int) -> Array:
        return jnp.arange(size, dtype=jnp.int32)

    def describe(self, role: Role, key: Array, number: int) -> str:
        data = jax.random.key_data(_draw_key(int(role), key, number)).tolist()
        return f"draw {number}, from sample(jax.random.wrap_key_data(np.uint32({data}))),"

    def uncast(self) -> "Drawn":
        """The source with its constants in the dtypes that they were traced in."""
        if self.wide is not None and not _in_float64():
            return self
        constants = [
            x if x.dtype == slot.aval.dtype else x.astype(slot.aval.dtype)
            for x, slot in zip(self.constants, self.jaxpr.constvars, strict=True)
        ]
        return replace(self, constants=constants)

    def _run(self, key: Array) -> Any:
        if self.wide is not None and not _in_float64():
            return self.wide(key)
        closed = ClosedJaxpr(self.jaxpr, self.uncast().constants)
        return self.outputs.unflatten(jaxpr_as_fun(closed)(key))


@storable("StoredPosteriors")
class Stored(eqx.Module):
    """Rows that were computed elsewhere.

    A row's role follows from its number alone, so no later search, with any key or with more rows
    appended, fits on a row that reports. Odd rows report; of the even ones, every fourth judges.
    """

    rows: Any

    def __len__(self) -> int:
        return len(jax.tree.leaves(self.rows)[0])

    def count(self, role: Role, wanted: int) -> int:
        even = (len(self) + 1) // 2
        return (even - even // 4, even // 4, len(self) // 2)[role]

    def take(self, role: Array, key: Array, numbers: Array) -> Any:
        rows = jnp.stack([self._row(each, numbers) for each in Role])[role]
        return jax.tree.map(lambda x: jnp.asarray(x)[rows], self.rows)

    def pick(self, key: Array, size: int) -> Array:
        return jax.random.randint(key, (size,), 0, self.count(Role.FIT, 0), jnp.int32)

    def describe(self, role: Role, key: Array, number: int) -> str:
        return f"row {self._row(role, number)}"

    def _row(self, role: Role, number: Any) -> Any:
        number = number % self.count(role, 0)
        return (2 * (number + number // 3), 8 * number + 6, 2 * number + 1)[role]


def _in_float64() -> bool:
    return jnp.result_type(float) == np.float64


def _key_like() -> Array:
    return jax.random.key(0, impl=_GENERATOR)


def _draw_key(role: Any, key: Array, number: Any) -> Array:
    """A key that depends on a draw's number, not on its batch, of the one kind that a trace takes.

    Threefry's streams are independent for any two keys, so a role changes the key's bits. Hashing
    it in would take as long again to compile.
    """
    words = jax.random.key_data(key)[:2] ^ (jnp.asarray(role, jnp.uint32) + _SALT)
    return jax.random.fold_in(jax.random.wrap_key_data(words, impl=_GENERATOR), number)
