"""A user's function of a key as a program, which is compared by what it computes."""

import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn
from jaxtyping import Array

from .._core import is_traced

GENERATOR = "threefry2x32"


def key_like(seed: Any = 0) -> Array:
    return jax.random.key(seed, impl=GENERATOR)


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """The equations of a program and of all the programs inside it."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in _bodies(eqn):
            yield from equations(getattr(inner, "jaxpr", inner))


def same_trace(first: ClosedJaxpr, second: ClosedJaxpr) -> bool:
    """Whether two traces hold the same operations and the same concrete numbers."""
    texts = {re.sub("0x[0-9a-f]+", "", str(closed.jaxpr)) for closed in (first, second)}
    return len(texts) == 1 and same_arrays(_constants(first), _constants(second))


def same_arrays(first: list, second: list) -> bool:
    """Whether two lists agree where they are concrete, in the dtypes of the second."""

    def same(a: Any, b: Any) -> bool:
        if a is b or is_traced(a, b):
            return True
        if any(jnp.issubdtype(x.dtype, jax.dtypes.prng_key) for x in (a, b)):
            with jax.ensure_compile_time_eval():
                return a.dtype == b.dtype and same(*map(jax.random.key_data, (a, b)))
        with np.errstate(all="ignore"):
            a, b = np.asarray(a).astype(b.dtype), np.asarray(b)
        return a.shape == b.shape and a.tobytes() == b.tobytes()

    return len(first) == len(second) and all(map(same, first, second))


def _bodies(eqn: JaxprEqn) -> list:
    return [x for x in jax.tree.leaves(eqn.params) if isinstance(x, Jaxpr | ClosedJaxpr)]


def _constants(closed: ClosedJaxpr) -> list:
    inner = (body for eqn in equations(closed.jaxpr) for body in _bodies(eqn))
    return [x for body in (closed, *inner) for x in getattr(body, "consts", ())]
