"""Many runs of a trial, in blocks: from the host, or as one differentiable function."""

import contextlib
import hashlib
import math
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import (
    LOOP_TRIPS,
    block_size,
    cast,
    check_interrupt,
    compiled,
    float64,
    one_trace,
    outside_mesh,
    place,
    progress_bar,
    refuse_memory,
    replace,
    shared,
    to_numpy,
)
from ._code import entries
from ._data import Law
from ._paths import Reference, reference_size
from ._trial import Outcome, Trial, raise_faults

if TYPE_CHECKING:
    from ._problem import TrainingProblem

# Multiplications between two looks at Ctrl-C: a second or two on a CPU core.
PIECE = 2**33
# What a step costs however small it is, in multiplications.
STEP_OVERHEAD = 30_000
# A block of swaps may outgrow the cache, since each block repeats the first run.
_SWAP_BYTES, _LEAST_SWAPS = 2**25, 7
# How many sets of runs a compiled block usually serves.
_USES = 3


class Blocks(NamedTuple):
    """How many runs, swaps of each, and steps go through at one time."""

    runs: int
    swaps: int
    steps: int


def plan(problem: "TrainingProblem", trial: type[Trial], runs: int, swaps: int) -> Blocks:
    held, work, example = problem._sizes
    word, devices = 8 if problem._wide else 4, problem._mesh.size if problem._mesh else 1
    most = max(_LEAST_SWAPS, block_size(word * held, on_cpu=_SWAP_BYTES))
    swaps = _even_part(swaps, most) if trial.swapped else 1
    copies = swaps + 1
    if trial is Reference:
        size = getattr(problem.learner, "batch_size", None) or problem.n
        copies = 1 + reference_size(problem) // size
    needed = word * (copies * held + 2 * problem.n * example)
    refuse_memory(needed, "one run with its twins", "lower n or batch_size, or shrink the model")
    # Steps go over a block many times, so it should fit in the cache. A single call need not.
    fitting = block_size(needed) if problem._steps else block_size(needed, on_cpu=_SWAP_BYTES)
    each = _even_part(-(-runs // devices), fitting)
    return Blocks(each * devices, swaps, max(1, PIECE // (each * copies * work + STEP_OVERHEAD)))


def _even_part(count: int, most: int) -> int:
    return -(-count // -(-count // most))


def _means(outcome: Outcome, kept: Array, count: Any) -> Outcome:
    """One block's part of each term's mean over `count` swaps."""
    terms = {k: jnp.where(kept, x, 0).sum() / count for k, x in outcome.terms.items()}
    return Outcome(terms, {k: jnp.asarray(x, float) for k, x in outcome.checks.items()})


def _advance(
    trial: type[Trial],
    problem: "TrainingProblem",
    law: Law,
    gains: Any,
    seed: Array,
    numbers: tuple[Array, Array, Array],
    span: Array,
    carry: Any,
) -> tuple[Any, Outcome]:
    """A block, taken through the steps of `span`. With no `carry` it starts afresh."""
    runs, swaps, count = numbers

    def one(number: Array, carry: Any) -> tuple[Any, Outcome]:
        run = trial(problem, law, seed, number, swaps, gains)
        carry = run.start() if carry is None else carry
        carry = jax.lax.fori_loop(span[0], span[1], run.step, carry)
        return carry, _means(run.finish(carry, span[1]), swaps < count, count)

    if len(runs) > 1:
        return jax.vmap(one)(runs, carry)
    # An axis of length 1 would turn the matrix products into slower batched ones.
    found = one(runs[0], jax.tree.map(lambda x: x[0], carry))
    return jax.tree.map(lambda x: x[None], found)


def identity(problem: "TrainingProblem") -> Hashable:
    """Equal for copies of one concrete problem."""
    leaves, structure = jax.tree.flatten(to_numpy(problem))
    return structure, _digest(*leaves)


def _digest(*arrays: Any) -> bytes:
    parts = (np.asarray(x, np.float64).tobytes() for x in arrays if x is not None)
    return hashlib.sha256(b"".join(parts)).digest()


@one_trace()
def simulate(
    problem: "TrainingProblem",
    trial: type[Trial],
    seed: np.ndarray,
    runs: int,
    *,
    gains: Any = None,
    steps: int | None = None,
    needs: frozenset[str] = frozenset(),
    label: str = "runs",
) -> dict[str, np.ndarray]:
    """Each term's mean over the swaps, for each run, in float64. A faulty run raises ValueError.

    Within one public call, the same runs are made only once.
    """
    steps = problem._steps if steps is None else steps
    key = (simulate, identity(problem), trial, _digest(seed, gains), runs, steps)

    def make() -> Outcome:
        with outside_mesh(), float64() if problem._wide else jax.enable_x64(False):
            blocks = list(_blocks(problem, trial, seed, runs, gains, steps, needs, label))
        return jax.tree.map(lambda *x: np.concatenate(x), *blocks)

    outcome = shared(key, make)
    raise_faults(problem, outcome.checks, needs)
    return outcome.terms


def _blocks(
    problem: "TrainingProblem",
    trial: type[Trial],
    seed: np.ndarray,
    runs: int,
    gains: Any,
    steps: int,
    needs: frozenset[str],
    label: str,
) -> Iterator[Outcome]:
    mesh, swaps = problem._mesh, problem.swaps if trial.swapped else 1
    # Fewer runs than the problem's own use the same blocks, and so the same compiled code.
    size = plan(problem, trial, max(runs, problem.runs), swaps)
    bare = replace(problem, _table=None, _source=None, runs=0, swaps=0, delta=None, _mesh=None)
    fixed = place(_narrowed(to_numpy((bare, problem._law, gains, seed))), mesh)
    pieces = [(t, min(t + size.steps, steps)) for t in range(0, max(steps, 1), size.steps)]
    calls = len(range(0, swaps, size.swaps)) * len(pieces)
    total = calls * len(range(0, runs, size.runs))
    passes = _USES * calls * max(runs, problem.runs) / size.runs
    advance: Any = compiled(
        _advance, runs=passes * max(1, min(problem._steps, size.steps) / LOOP_TRIPS)
    )
    with progress_bar(total, label, None) as bar:
        for first in range(0, runs, size.runs):
            numbers = place(np.arange(first, first + size.runs, dtype=np.int32), mesh, True)
            kept, merged = slice(runs - first), None
            for swap in range(0, swaps, size.swaps):
                block = np.arange(swap, swap + size.swaps, dtype=np.int32), np.int32(swaps)
                carry = found = None
                for span in pieces:
                    check_interrupt()
                    span = np.array(span, np.int32)
                    carry, found = advance(trial, *fixed, (numbers, *block), span, carry)
                    found = jax.tree.map(lambda x, k=kept: np.float64(x[k]), to_numpy(found))
                    if np.any(found.checks.get("diverged", 0)):
                        raise_faults(problem, found.checks, frozenset(), first)
                    bar.update()
                merged = found if merged is None else _merge(merged, found)
            assert merged is not None
            raise_faults(problem, merged.checks, needs, first)
            yield merged


def _narrowed(tree: Any) -> Any:
    """Host arrays in the dtypes that JAX's flags allow now."""
    return jax.tree.map(lambda x: np.asarray(x, jax.dtypes.canonicalize_dtype(x.dtype)), tree)


def _merge(left: Outcome, right: Any) -> Outcome:
    terms = jax.tree.map(np.add, left.terms, right.terms)
    return Outcome(terms, jax.tree.map(np.maximum, left.checks, right.checks))


def differentiable(
    problem: "TrainingProblem", trial: type[Trial], seed: Any, runs: int, swaps: int, gains: Any
) -> Outcome:
    """As `simulate`, under a trace. Its gradient's memory grows as the root of the steps."""
    swaps = swaps if trial.swapped else 1
    size = plan(replace(problem, _mesh=None), trial, runs, swaps)
    rows, columns = -(-runs // size.runs), -(-swaps // size.swaps)
    outer = jnp.result_type(float)
    inner = outer if problem._wide else np.dtype(np.float32)
    problem, gains = cast((problem, gains), inner)

    def block(index: Array) -> Outcome:
        row, column = jnp.divmod(index, columns)
        numbers = column * size.swaps + jnp.arange(size.swaps, dtype=jnp.int32)

        def one(number: Array) -> Outcome:
            run = trial(problem, problem._law, seed, number, numbers, gains)
            carry = _through(run, problem._steps)
            return _means(run.finish(carry, problem._steps), numbers < swaps, swaps)

        if size.runs == 1:
            return jax.tree.map(lambda x: x[None], one(row))
        return jax.vmap(one)(row * size.runs + jnp.arange(size.runs, dtype=jnp.int32))

    # The user's code runs under the flag that the problem was built under.
    with contextlib.nullcontext() if inner == outer else jax.enable_x64(False):
        if rows * columns == 1:
            found = block(jnp.int32(0))
        else:
            found = jax.lax.map(jax.checkpoint(block), jnp.arange(rows * columns, dtype=jnp.int32))
    found = jax.tree.map(lambda x: x.reshape(rows, columns, size.runs).astype(outer), found)
    terms = {name: x.sum(1).ravel()[:runs] for name, x in found.terms.items()}
    return Outcome(terms, {name: x.max(1).ravel()[:runs] for name, x in found.checks.items()})


def _through(run: Trial, steps: int) -> Any:
    """All the steps, in segments of about their root, of which a gradient keeps only the starts."""
    carry = run.start()
    if not entries(carry):
        return carry
    root = math.isqrt(steps)
    length = next((k for k in range(root, root // 2, -1) if steps % k == 0), root)

    def step(carry: Any, number: Array) -> tuple[Any, None]:
        after = run.step(jnp.minimum(number, steps - 1), carry)
        if steps % length:
            after = jax.tree.map(lambda *x: jnp.where(number < steps, *x), after, carry)
        return after, None

    @jax.checkpoint
    def segment(carry: Any, first: Array) -> tuple[Any, None]:
        return jax.lax.scan(step, carry, first + jnp.arange(length, dtype=jnp.int32))

    return jax.lax.scan(segment, carry, jnp.arange(0, steps, length, dtype=jnp.int32))[0]
