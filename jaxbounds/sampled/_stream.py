"""Reading a source one batch at a time."""

from collections.abc import Callable, Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from .._core import is_traced, to_numpy
from ._posteriors import Faults, first_fault
from ._sources import Drawn, Role, Stored

Source = Drawn | Stored


@eqx.filter_jit
def _take(source: Source, role: Array, key: Array, numbers: Array, mesh: Mesh | None) -> Any:
    if mesh is not None:
        spread = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        numbers = jax.lax.with_sharding_constraint(numbers, spread)
    return source.take(role, key, numbers)


def take(source: Source, role: Role, key: Array, numbers: Array, mesh: Mesh | None) -> Any:
    """The numbered draws of a role. One compilation serves all roles."""
    return _take(source, jnp.int32(role), key, numbers, mesh)


def stream(
    source: Source,
    role: Role,
    key: Array,
    count: int,
    *,
    batch_size: int,
    mesh: Mesh | None,
    faults: Callable[[Any], Faults],
    name: str,
) -> Iterator[tuple[Any, int]]:
    """Whole batches, each with how many of its members belong to the first `count` draws.

    A concrete draw that is wrong raises ValueError, which says how to get that draw again.
    """
    # One compilation then serves the problem in any working dtype.
    source = source.uncast() if isinstance(source, Drawn) else source
    for first in range(0, count, batch_size):
        numbers = np.arange(first, first + batch_size, dtype=np.int32)
        batch, kept = take(source, role, key, jnp.asarray(numbers), mesh), count - first
        if not is_traced(batch):
            found = first_fault(faults(jax.tree.map(lambda x, k=kept: x[:k], to_numpy(batch))))
            if found is not None:
                draw = source.describe(role, key, first + found[0])
                raise ValueError(f"the {name} of {draw} {found[1]}")
        yield batch, min(kept, batch_size)
