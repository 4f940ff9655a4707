"""Many runs of a trial as one function, which can be jitted and differentiated."""

import contextlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import cast
from ..descent import through_steps
from ._runs import Job, means, plan
from ._trial import Outcome, Trial


def differentiable(job: Job, trial: type[Trial], seed: Any, gains: Any) -> Outcome:
    """As `simulate`, under a trace. Its gradient's memory grows as the root of the steps."""
    runs, swaps = job.runs, job.swaps if trial.swapped else 1
    size = plan(job._replace(mesh=None), trial)
    rows, columns = -(-runs // size.runs), -(-swaps // size.swaps)
    outer = jnp.result_type(float)
    inner = outer if job.setup.wide else np.dtype(np.float32)
    setup, gains = cast((job.setup, gains), inner)

    def block(index: Array) -> Outcome:
        row, column = jnp.divmod(index, columns)
        numbers = column * size.swaps + jnp.arange(size.swaps, dtype=jnp.int32)

        def one(number: Array) -> Outcome:
            run = trial(setup, job.law, seed, number, numbers, gains)
            carry = through_steps(run.step, run.start(), setup.steps)
            return means(run.finish(carry, setup.steps), numbers < swaps, swaps)

        if size.runs == 1:
            return jax.tree.map(lambda x: x[None], one(row))
        return jax.vmap(one)(row * size.runs + jnp.arange(size.runs, dtype=jnp.int32))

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

    return Outcome(merged(found.terms, jnp.sum), merged(found.checks, jnp.max))
