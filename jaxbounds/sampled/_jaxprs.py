"""Reading and rewriting the jaxpr of a user's function."""

import re
from collections.abc import Iterator
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import (
    ClosedJaxpr,  # pyright: ignore[reportPrivateImportUsage]
    Jaxpr,
    JaxprEqn,
    Literal,
)
from jax.sharding import NamedSharding

from .._core import is_traced, to_numpy


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """The equations of a program and of all the programs inside it."""
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in bodies(eqn):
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


def lift_numbers(jaxpr: Jaxpr) -> tuple[Jaxpr, np.ndarray]:
    """The program with its constants, then its floating literals, as its first arguments.

    The literals' values are returned too.
    """

    def is_number(atom: Any) -> bool:
        if not isinstance(atom, Literal) or np.ndim(atom.val):
            return False
        return np.asarray(atom.val).dtype.kind == "f" and bool(np.isfinite(atom.val))

    found: list[Any] = [atom for eqn in jaxpr.eqns for atom in eqn.invars if is_number(atom)]
    slots = jax.make_jaxpr(lambda *_: ())(*shapes_of(found)).jaxpr.invars
    unused = iter(slots)
    eqns = [
        eqn.replace(invars=[next(unused) if is_number(atom) else atom for atom in eqn.invars])
        for eqn in jaxpr.eqns
    ]
    values = np.array([float(atom.val) for atom in found])
    inputs = [*jaxpr.constvars, *slots, *jaxpr.invars]
    nameless = jaxpr.debug_info.with_unknown_names()
    return jaxpr.replace(constvars=[], invars=inputs, eqns=eqns, debug_info=nameless), values


def off_mesh(closed: ClosedJaxpr) -> ClosedJaxpr:
    """The trace with the arrays that it closes over taken off their mesh.

    An array that was made under `jax.set_mesh` has that mesh in its type, and so has all that is
    computed from it. Such a trace could not run on a search's own devices.
    """
    if not on_mesh(closed) or is_traced(closed.consts):
        return closed
    try:
        return _retraced(closed)
    except (TypeError, ValueError, AttributeError, AssertionError):
        # The function asks for shardings itself.
        return closed


def _retraced(value: Any) -> Any:
    if isinstance(value, NamedSharding):
        return None
    # In newer versions of JAX these two classes are one.
    if isinstance(value, ClosedJaxpr):
        return ClosedJaxpr(_traced_again(value.jaxpr), copies(to_numpy(list(value.consts))))
    return _traced_again(value) if isinstance(value, Jaxpr) else value


def _traced_again(jaxpr: Jaxpr) -> Jaxpr:
    eqns = [eqn.replace(params=jax.tree.map(_retraced, eqn.params)) for eqn in jaxpr.eqns]
    run, count = jaxpr.replace(eqns=eqns), len(jaxpr.constvars)
    traced = jax.make_jaxpr(lambda *xs: jax.core.eval_jaxpr(run, xs[:count], *xs[count:]))(
        *shapes_of([*jaxpr.constvars, *jaxpr.invars])
    ).jaxpr
    if traced.constvars:
        raise ValueError("tracing again found new constants")
    inputs = {"constvars": traced.invars[:count], "invars": traced.invars[count:]}
    return traced.replace(**inputs, debug_info=jaxpr.debug_info)


def on_mesh(closed: ClosedJaxpr) -> bool:
    return any(not jax.typeof(x).sharding.mesh.empty for x in _constants(closed))


def shapes_of(variables: Any) -> list:
    avals = (x.aval for x in variables)
    return [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in avals]


def copies(constants: Any) -> list:
    return [x if isinstance(x, jax.Array) else np.array(x) for x in constants]


def bodies(eqn: JaxprEqn) -> list:
    return [x for x in jax.tree.leaves(eqn.params) if isinstance(x, Jaxpr | ClosedJaxpr)]


def _constants(closed: ClosedJaxpr) -> list:
    inner = (body for eqn in equations(closed.jaxpr) for body in bodies(eqn))
    return [x for body in (closed, *inner) for x in getattr(body, "consts", ())]
