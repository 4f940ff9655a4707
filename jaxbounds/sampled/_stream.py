"""Reading a source in blocks of batches. The draws stay on the device."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from .._core import block_size, compiled, is_traced, place, to_numpy
from ..montecarlo import Faults, Role, Stored, TracedSampler, in_blocks
from ._posteriors import GapChecks, PosteriorChecks

Draws = TracedSampler | Stored
Checks = PosteriorChecks | GapChecks

# Ctrl-C is seen between blocks, and the time that a learner takes is not known.
_CPU_BATCHES, _MOST_BATCHES = 16, 256
_CPU_BYTES = 2**23


class Block(NamedTuple):
    # Arrays [batches, batch_size, ...]. Only the first `draws` draws are meant.
    values: Any
    draws: int

    def fetch(self, values: Any) -> Any:
        """Arrays with this block's two leading axes, on the host and with a row for each draw."""
        values = values if is_traced(values) else to_numpy(values)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: self.draws], values)


@compiled
def take(source: Draws, role: Array, key: Array, numbers: Array, mesh: Mesh | None) -> Any:
    """The numbered draws of a role, and their losses. One compilation serves all roles."""
    return source.take(role, key, numbers if mesh is None else place(numbers, mesh, True))


def over_batches(run: Callable[[Array], Any], count: Array, shape: tuple[int, ...]) -> Any:
    """`run(i)` for the batches of a block that hold its first `count` draws, and 0 for the rest."""
    (batches, size), once = shape[:2], jax.jit(run)
    one = jax.eval_shape(once, jnp.int32(0))
    zeros = jax.tree.map(lambda x: jnp.zeros((batches, *x.shape), x.dtype), one)

    def fill(i: Array, found: Any) -> Any:
        return jax.tree.map(lambda every, new: every.at[i].set(new), found, once(i))

    return jax.lax.fori_loop(jnp.int32(0), -(-count // size), fill, zeros)


def _draw(
    source: Draws, checks: Checks, key: Array, span: Any, shape: tuple, mesh: Mesh | None
) -> Any:
    # The loop has no fixed length, and so no gradient.
    source, checks = jax.lax.stop_gradient((source, checks))
    (role, first, count), size = span, shape[1]

    def batch(i: Array) -> Any:
        numbers = first + i * size + jnp.arange(size, dtype=jnp.int32)
        values, losses = take(source, role, key, numbers, mesh)
        return values, checks(values, losses)

    return over_batches(batch, count, shape)


def stream(
    source: Draws,
    checks: Checks,
    role: Role,
    key: Array,
    count: int,
    *,
    batch_size: int,
    mesh: Mesh | None,
    runs: float,
) -> Iterator[Block]:
    """The first `count` draws of a role. A block's batches are drawn one after another.

    A concrete draw that is wrong raises ValueError, which says how to get that draw again.
    """
    each = 8 * batch_size * (checks.layout.entries() if isinstance(checks, PosteriorChecks) else 1)
    batches = min(block_size(each, on_cpu=min(_CPU_BATCHES * each, _CPU_BYTES)), _MOST_BATCHES)
    if count > batches * batch_size and mesh is None:
        source, checks = place((source, checks), None)
    draw, size = compiled(_draw, runs=runs), batches * batch_size

    def block(first: int, tick: Callable[[], None]) -> tuple[Block, Faults]:
        tick()
        span = np.array([role, first, min(count - first, size)], np.int32)
        values, faults = draw(source, checks, key, span, (batches, batch_size), mesh)
        found = Block(values, int(span[2]))
        return found, found.fetch(faults)

    def name(number: int) -> str:
        return f"the {checks.name} of {source.describe(role, key, number)}"

    return in_blocks(block, count, size, name=name, label=f"{count} draws")
