"""How hard XLA should optimize a program.

On a CPU, optimizing takes four fifths of the time to compile, and makes a small program run about
three times as fast. A program that will do little work is therefore built without it.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.extend.core import Jaxpr

from ._precision import current_device

# The trips that a while loop is taken to make.
LOOP_TRIPS = 100
# Entries that the average equation computes, over all runs, up to which a program is not optimized.
# Optimizing starts to save time at about four times this.
_LITTLE = 500_000
_UNOPTIMIZED = {
    "xla_backend_optimization_level": 0,
    # The older code generator, in one module, is quicker and takes fewer memory maps.
    "xla_cpu_use_fusion_emitters": False,
    "xla_cpu_parallel_codegen_split_count": 1,
}


def count_equations(jaxpr: Jaxpr) -> int:
    return sum(1 + sum(map(count_equations, _bodies(eqn))) for eqn in jaxpr.eqns)


def count_entries(jaxpr: Jaxpr) -> int:
    """The entries that one run computes, in all equations together."""
    total = 0
    for eqn in jaxpr.eqns:
        trips = LOOP_TRIPS if eqn.primitive.name == "while" else eqn.params.get("length", 1)
        shapes = (getattr(x.aval, "shape", ()) for x in (*eqn.invars[:1], *eqn.outvars))
        inner = trips * sum(map(count_entries, _bodies(eqn)))
        total += inner or max(map(math.prod, shapes), default=1)
    return total


def compiler_options(entries_per_equation: float) -> dict[str, Any] | None:
    """The options for a program that will do so much work. None stands for XLA's defaults."""
    if entries_per_equation > _LITTLE or current_device().platform != "cpu":
        return None
    return _supported() or None


def _bodies(eqn: Any) -> Iterator[Jaxpr]:
    inner = (getattr(x, "jaxpr", x) for x in jax.tree.leaves(eqn.params))
    return (x for x in inner if isinstance(x, Jaxpr))


@functools.cache
def _supported() -> dict[str, Any]:
    """Those of the options that this version of XLA knows."""

    def accepts(options: dict[str, Any]) -> bool:
        try:
            jax.jit(lambda x: x).lower(np.float32(0)).compile(options)
        except jax.errors.JaxRuntimeError:
            return False
        return True

    if accepts(_UNOPTIMIZED):
        return _UNOPTIMIZED
    return {name: value for name, value in _UNOPTIMIZED.items() if accepts({name: value})}
