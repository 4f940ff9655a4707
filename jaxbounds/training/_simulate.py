"""Many independent runs: in blocks from the host, or as one differentiable function."""

import contextlib
import functools
import hashlib
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from .._core import (
    LOOP_TRIPS,
    block_size,
    cast,
    check_interrupt,
    compiled,
    current_device,
    one_trace,
    outside_mesh,
    place,
    refuse_memory,
    shared,
    to_numpy,
    tracing,
)
from ..descent import checkpointed_loop, is_stepwise, map_runs
from ..montecarlo import Faults, Law, even_part, in_blocks, refuse, remembered
from ._setup import OutsideSetup, Setup, Trial, TrialResult, find_faults

# Multiplications between two looks at Ctrl-C: a second or two on a CPU core.
PIECE = 2**33
# What a step costs however small it is, in multiplications.
STEP_OVERHEAD = 30_000
# How many times as long a convolution takes in a compiled loop on a CPU.
LOOP_COST = 8
# A block of swaps may outgrow the cache, since each block repeats the first run.
_SWAP_BYTES, _LEAST_SWAPS = 2**25, 7
# Batched gathers and products are slow on a CPU. So runs go one at a time once a step outweighs its
# overhead, and a run that of a call from the host.
_LARGE_STEP, _LONG_RUN = 4 * STEP_OVERHEAD, 2**25
# How many sets of runs a compiled block usually serves.
_USES = 3
# The least steps between two looks at a run whose steps are called from Python.
_STEPWISE_PIECE = 1000
# The bytes of random words, places and their sorting, for each example of a sample.
_DRAW_BYTES = 48


class Job(NamedTuple):
    """What is run: `runs` samples from the law, with `swaps` swaps in each."""

    setup: Setup
    law: Law
    runs: int
    swaps: int
    mesh: Mesh | None = None


class BlockSizes(NamedTuple):
    """How many runs, swaps of each, and steps go through at one time."""

    runs: int
    swaps: int
    steps: int


def bytes_for(setup: Setup, copies: int) -> int:
    """The memory of one run with its twins. A run that cannot fit is refused."""
    word, (held, _, example) = 8 if setup.wide else 4, setup.sizes
    needed = word * (copies * held + 2 * setup.n * example) + _DRAW_BYTES * setup.n
    what = f"one run on n = {setup.n:,} examples"
    refuse_memory(needed, what, "lower n or batch_size, or shrink the model")
    return needed


def plan(job: Job, trial: type[Trial]) -> BlockSizes:
    setup, devices = job.setup, job.mesh.size if job.mesh else 1
    held = (8 if setup.wide else 4) * setup.sizes.held
    most = max(_LEAST_SWAPS, block_size(held, on_cpu=_SWAP_BYTES))
    swaps = even_part(job.swaps, most) if trial.swapped else 1
    copies = trial.copies(setup, swaps)
    needed = bytes_for(setup, copies)
    # Steps go over a block many times, so it should fit in the cache. A single call need not.
    fitting = block_size(needed) if setup.steps else block_size(needed, on_cpu=_SWAP_BYTES)
    step = copies * setup.sizes.work
    if trial is setup.table_trial:
        # Its last pass takes more rows at once than a sample has.
        rows = min(len(job.law), setup.rows_at_once) // setup.n + 1
        fitting = min(fitting, block_size(rows * held + 32 * len(job.law), on_cpu=2**27))
    if current_device().platform == "cpu" and step > _LARGE_STEP and step * setup.steps > _LONG_RUN:
        fitting = 1
    each = even_part(-(-job.runs // devices), fitting)
    steps = PIECE // (each * step + STEP_OVERHEAD)
    return BlockSizes(each * devices, swaps, max(1, steps))


def _for_runs(
    part: Callable,
    trial: type[Trial],
    setup: Setup,
    law: Law,
    gains: Any,
    seed: Array,
    numbers: tuple[Array, Array, Array],
    span: Array,
    carry: Any,
) -> Any:
    """The compiled program: one of the four parts below, for each of a block of runs.

    `numbers` holds the numbers of the block's runs and of its swaps, and the count of all swaps.
    """
    runs, swaps, count = numbers

    def one(number: Array, carry: Any) -> Any:
        return part(trial(setup, law, seed, number, swaps, gains), span, carry, count)

    return map_runs(one, runs, carry)


def _loop(run: Trial, span: Array, carry: Any, count: Array) -> tuple[Any, TrialResult]:
    """The carry after the steps of `span`, and its result. With no `carry` it starts afresh."""
    carry = jax.lax.fori_loop(span[0], span[1], run.step, run.start() if carry is None else carry)
    return carry, _finish(run, span[1], carry, count)


def _begin(run: Trial, span: Array, kept: None, count: Array) -> tuple:
    return (run.sample, run.examples), run.start()


def _one_step(run: Trial, step: Array, kept: tuple, count: Array) -> Any:
    # What the trial drew again is then unused, and the compiler drops it.
    (run.sample, run.examples), carry = kept
    return run.step(step, carry)


def _finish(run: Trial, steps: Any, carry: Any, count: Any) -> TrialResult:
    """The run's result, with this block's part of each term's mean over `count` swaps."""
    terms, checks = run.finish(carry, steps)
    means = {k: jnp.where(run.swaps < count, x, 0).sum(-1) / count for k, x in terms.items()}
    return TrialResult(means, {k: jnp.asarray(x, float) for k, x in checks.items()})


def _loop_in_python(passes: float, *given: Any) -> tuple[Any, TrialResult]:
    """As `_loop` on a block, with a call for each step. The carry keeps what was drawn."""
    *fixed, span, kept = given
    ends: Any = compiled(_for_runs, runs=passes)
    advance: Any = compiled(_for_runs, runs=passes * fixed[1].steps)
    drawn, carry = ends(_begin, *fixed, span, None) if kept is None else kept
    for step in range(*span):
        check_interrupt()
        carry = jax.block_until_ready(advance(_one_step, *fixed, np.int32(step), (drawn, carry)))
    return (drawn, carry), ends(_finish, *fixed, span[1], carry)


def identity(job: Job) -> Hashable:
    """Equal only for jobs whose runs are the same, whatever their number.

    It covers the data, and the user's code as it traces now. Code that hides its content, in a
    callback, is equal only to itself within one public call.
    """
    if isinstance(job.setup, OutsideSetup):
        return job.setup.identity()
    arrays, rest = eqx.partition((job.setup, job.law), eqx.is_array)

    def run(arrays: Any, seed: Array, numbers: tuple, span: Array, gains: Any) -> TrialResult:
        setup, law = eqx.combine(arrays, rest)
        trial = setup.paired_trial(True)
        return _for_runs(_loop, trial, setup, law, gains, seed, numbers, span, None)[1]

    def code() -> Hashable:
        one, gains = np.zeros(1, np.int32), np.zeros(job.setup.steps, np.float32)
        given = np.zeros(2, np.uint32), (one, one, one[0]), np.zeros(2, np.int32), gains
        with outside_mesh(), job.setup.flags():
            return tracing.trace(run, _narrowed(to_numpy(arrays)), *given).fingerprint() or object()

    values = tuple(map(_digest, jax.tree.leaves(arrays)))
    others, structure = jax.tree.flatten(rest)
    return values, shared((identity, values, *others, structure), code)


def _digest(array: Any) -> bytes:
    def make() -> tuple[bytes, Any]:
        # The entry holds the array, so that no other is given its identity.
        return hashlib.sha256(np.ascontiguousarray(to_numpy(array)).data).digest(), array

    return shared((_digest, id(array)), make)[0]


@one_trace()
def simulate(
    job: Job,
    trial: type[Trial],
    seed: np.ndarray,
    *,
    runs: int | None = None,
    first: int = 0,
    keep: bool = True,
    gains: Any = None,
    steps: int | None = None,
    needs: frozenset[str] = frozenset(),
    label: str = "runs",
) -> dict[str, np.ndarray]:
    """Each term's mean over the swaps, for each run, in float64. A faulty run raises ValueError.

    `runs` and `steps` are by default all of them, and the runs are numbered from `first`. Runs that
    are still kept are not made again. Without `keep`, they take no memory after the call.
    """
    setup, runs, steps = job.setup, runs or job.runs, steps or job.setup.steps
    numbers, outside = range(first, first + runs), isinstance(setup, OutsideSetup)
    steering = None if gains is None else np.asarray(gains, np.float64).tobytes()

    def make() -> TrialResult:
        with outside_mesh(), setup.flags():
            if isinstance(setup, OutsideSetup):
                blocks = list(setup.results(job.law, trial, seed, numbers, job.swaps, label))
            else:
                blocks = list(_blocks(job, trial, seed, numbers, gains, steps, needs, label))
        return jax.tree.map(lambda *x: np.concatenate(x), *blocks)

    def kept() -> TrialResult:
        first_runs = identity(job), seed.tobytes(), numbers, steps
        key = first_runs, trial, job.swaps, steering, job.mesh
        find = functools.partial(remembered, key, make, lambda _: not outside)
        # Every trial has the same first runs, so within a call any that tests them will do.
        result = shared(first_runs, find) if trial is setup.single_trial else find()
        if "test" in result.terms:
            shared(first_runs, lambda: result)
        return result

    result = kept() if keep else make()
    refuse(find_faults(setup.loss_range, result.checks, needs), lambda i: f"run {first + i}")
    return result.terms


def _blocks(
    job: Job,
    trial: type[Trial],
    seed: np.ndarray,
    wanted: range,
    gains: Any,
    steps: int,
    needs: frozenset[str],
    label: str,
) -> Iterator[TrialResult]:
    setup, mesh, swaps = job.setup, job.mesh, job.swaps if trial.swapped else 1
    # Fewer runs than the job's own use the same blocks, and so the same compiled code.
    runs, most = len(wanted), max(len(wanted), job.runs)
    size = plan(job._replace(runs=most), trial)
    if stepwise := is_stepwise(setup.convolves):
        # Such a piece looks for Ctrl-C itself, and each ends in a pass over the sample.
        size = size._replace(steps=max(size.steps, _STEPWISE_PIECE))
    fixed = place(_narrowed(to_numpy((setup, job.law, gains, seed))), mesh)
    pieces = [(t, min(t + size.steps, steps)) for t in range(0, max(steps, 1), size.steps)]
    calls = len(range(0, swaps, size.swaps)) * len(pieces)
    passes = _USES * calls * most / size.runs
    if stepwise:
        advance: Any = functools.partial(_loop_in_python, passes)
    else:
        trips = max(1, min(setup.steps, size.steps) / LOOP_TRIPS)
        advance = functools.partial(compiled(_for_runs, runs=passes * trips), _loop)

    def block(first: int, tick: Callable[[], None]) -> tuple[TrialResult, Faults]:
        numbers = place(wanted[first] + np.arange(size.runs, dtype=np.int32), mesh, True)
        merged: Any = None
        for swap in range(0, swaps, size.swaps):
            which = np.arange(swap, swap + size.swaps, dtype=np.int32), np.int32(swaps)
            carry = found = None
            for span in np.array(pieces, np.int32):
                tick()
                carry, found = advance(trial, *fixed, (numbers, *which), span, carry)
                found = jax.tree.map(lambda x: np.float64(x[: runs - first]), to_numpy(found))
                if np.any(found.checks.get("diverged", 0)):
                    return found, find_faults(None, found.checks, frozenset())
            merged = found if merged is None else _merge(merged, found)
        return merged, find_faults(setup.loss_range, merged.checks, needs)

    def name(place: int) -> str:
        return f"run {wanted[place]}"

    return in_blocks(block, runs, size.runs, name=name, label=label, parts=calls)


def _narrowed(tree: Any) -> Any:
    """Host arrays in the dtypes that JAX's flags allow now."""

    def narrow(leaf: Any) -> Any:
        if not eqx.is_array(leaf):
            return leaf
        return np.asarray(leaf, jax.dtypes.canonicalize_dtype(leaf.dtype))

    return jax.tree.map(narrow, tree)


def _merge(left: TrialResult, right: Any) -> TrialResult:
    terms = jax.tree.map(np.add, left.terms, right.terms)
    return TrialResult(terms, jax.tree.map(np.maximum, left.checks, right.checks))


def differentiable(job: Job, trial: type[Trial], seed: Any, gains: Any) -> TrialResult:
    """As `simulate`, under a trace. Its gradient's memory grows as the root of the steps."""
    runs, swaps = job.runs, job.swaps if trial.swapped else 1
    if isinstance(job.setup, OutsideSetup):
        with job.setup.flags() if job.setup.learner else contextlib.nullcontext():
            blocks = list(job.setup.results(job.law, trial, seed, range(runs), swaps, "runs"))
        return jax.tree.map(lambda *x: jnp.concatenate(x), *blocks)
    size = plan(job._replace(mesh=None), trial)
    rows, columns = -(-runs // size.runs), -(-swaps // size.swaps)
    outer = jnp.result_type(float)
    inner = outer if job.setup.wide else np.dtype(np.float32)
    setup, gains = cast((job.setup, gains), inner)

    def block(index: Array) -> TrialResult:
        row, column = jnp.divmod(index, columns)
        numbers = column * size.swaps + jnp.arange(size.swaps, dtype=jnp.int32)

        def one(number: Array) -> TrialResult:
            run = trial(setup, job.law, seed, number, numbers, gains)
            carry = checkpointed_loop(run.step, run.start(), setup.steps)
            return _finish(run, setup.steps, carry, swaps)

        return map_runs(one, row * size.runs + jnp.arange(size.runs, dtype=jnp.int32))

    # The user's code runs under the flag that the problem was built under.
    with contextlib.nullcontext() if inner == outer else jax.enable_x64(False):
        if rows * columns == 1:
            found = jax.tree.map(lambda x: x[None], block(jnp.int32(0)))
        else:
            found = jax.lax.map(jax.checkpoint(block), jnp.arange(rows * columns, dtype=jnp.int32))

    def merged(parts: dict[str, Array], merge: Any) -> dict[str, Array]:
        return {
            name: jax.lax.collapse(merge(x.reshape(rows, columns, *x.shape[1:]), 1), 0, 2)[:runs]
            for name, x in cast(parts, outer).items()
        }

    return TrialResult(merged(found.terms, jnp.sum), merged(found.checks, jnp.max))
