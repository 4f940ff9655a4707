"""A user's function of a key as a program, which is compared by what it computes."""

import dataclasses
import hashlib
import os
import re
import uuid
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.core
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn
from jax.sharding import NamedSharding
from jaxtyping import Array

from .._core import is_traced, to_numpy, working_dtype

GENERATOR = "threefry2x32"

# JAX's derivative rules, and this library's, do not change while a process runs.
_KNOWN_CODE = tuple(
    folder + os.sep for folder in (*jax.__path__, os.path.dirname(os.path.dirname(__file__)))
)


@dataclasses.dataclass(frozen=True, init=False)
class Program:
    """A trace, less the arrays that it closed over. Equal programs share their compiled code.

    The digest is the only field, so it alone is hashed and compared.
    """

    digest: bytes

    def __init__(self, closed: ClosedJaxpr, outputs: Any, narrow: ClosedJaxpr | None) -> None:
        shares = narrow is None or same_arrays(closed.consts, narrow.consts)
        # A program that is still tied to a mesh can be lowered only for that mesh's devices.
        on_mesh = _on_mesh(closed)
        digest = _digest(closed.jaxpr, str(outputs)) if shares and not on_mesh else None
        vars(self).update(
            digest=digest or uuid.uuid4().bytes,
            _jaxpr=closed.jaxpr,
            _outputs=outputs,
            _wide=_in_float64(),
            # A trace in float64 cannot run in a float32 search, which takes this second one.
            _narrow=narrow and (narrow.jaxpr, None if shares else _copies(narrow.consts)),
        )

    def __call__(self, constants: list, key: Array) -> Any:
        parts = vars(self)
        jaxpr, own = parts["_jaxpr"], None
        if parts["_wide"] and not _in_float64():
            if parts["_narrow"] is None:
                raise ValueError("this problem's sample and learner can run in float64 only")
            jaxpr, own = parts["_narrow"]
        typed = [
            x if x.dtype == slot.aval.dtype else x.astype(slot.aval.dtype)
            for x, slot in zip(own or constants, jaxpr.constvars, strict=True)
        ]
        return parts["_outputs"].unflatten(jax.core.eval_jaxpr(jaxpr, typed, key))


def trace(function: Callable[[Array], Any]) -> tuple[Program, list]:
    """The function as it is now, and copies of the arrays that it closes over."""
    # JAX keeps a trace for as long as its function lives, and with it the dtype that each
    # closed-over NumPy array was given. So each trace is of a new function.
    closed, shapes = jax.make_jaxpr(lambda key: function(key), return_shape=True)(key_like())
    closed, narrow = off_mesh(ClosedJaxpr(closed.jaxpr, _copies(closed.consts))), None
    if _in_float64() and not is_traced(closed.consts):
        with jax.enable_x64(False), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            try:
                narrow = off_mesh(jax.make_jaxpr(lambda key: function(key))(key_like()))
            except (TypeError, ValueError, OverflowError):
                narrow = None
    return Program(closed, jax.tree.structure(shapes), narrow), list(closed.consts)


def off_mesh(closed: ClosedJaxpr) -> ClosedJaxpr:
    """The trace with the arrays that it closes over taken off their mesh.

    An array that was made under `jax.set_mesh` has that mesh in its type, and so has all that is
    computed from it. Such a trace could not run on a search's own devices.
    """
    if not _on_mesh(closed) or is_traced(closed.consts):
        return closed
    try:
        return _retraced(closed)
    except (TypeError, ValueError, AttributeError, AssertionError):
        # The function asks for shardings itself.
        return closed


def _retraced(value: Any) -> Any:
    if isinstance(value, NamedSharding):
        return None
    if isinstance(value, ClosedJaxpr):
        plain = _retraced(value.jaxpr)
        return ClosedJaxpr(plain, _copies(to_numpy(list(value.consts))))
    if not isinstance(value, Jaxpr):
        return value
    eqns = [eqn.replace(params=jax.tree.map(_retraced, eqn.params)) for eqn in value.eqns]
    run, count = value.replace(eqns=eqns), len(value.constvars)
    traced = jax.make_jaxpr(lambda *xs: jax.core.eval_jaxpr(run, xs[:count], *xs[count:]))(
        *_shapes([*value.constvars, *value.invars])
    ).jaxpr
    if traced.constvars:
        raise ValueError("tracing again found new constants")
    inputs = {"constvars": traced.invars[:count], "invars": traced.invars[count:]}
    return traced.replace(**inputs, debug_info=value.debug_info)


def _on_mesh(closed: ClosedJaxpr) -> bool:
    return any(not jax.typeof(x).sharding.mesh.empty for x in _constants(closed))


def _shapes(variables: Any) -> list:
    avals = (x.aval for x in variables)
    return [jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type) for x in avals]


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


def _in_float64() -> bool:
    return working_dtype(()) == np.float64


def _copies(constants: Any) -> list:
    return [x if isinstance(x, jax.Array) else np.array(x) for x in constants]


def _digest(jaxpr: Jaxpr, outputs: str) -> bytes | None:
    """A hash of the lowered program, or None if that leaves out some of the user's code."""
    for eqn in equations(jaxpr):
        if "callback" in eqn.primitive.name:
            return None
        if eqn.primitive.name.startswith("custom_"):
            bodies = (getattr(body, "jaxpr", body) for body in _bodies(eqn))
            if not all(str(x.debug_info.func_filename).startswith(_KNOWN_CODE) for x in bodies):
                return None

    def run(constants: list, key: Array) -> list:
        return jax.core.eval_jaxpr(jaxpr, constants, key)

    shapes = _shapes(jaxpr.constvars)
    # With the unused arguments kept, the text shows which argument each operation reads.
    text = jax.jit(run, keep_unused=True).lower(shapes, key_like()).as_text()
    return hashlib.sha256(f"{outputs} {_in_float64()} {shapes} {text}".encode()).digest()


def _bodies(eqn: JaxprEqn) -> list:
    return [x for x in jax.tree.leaves(eqn.params) if isinstance(x, Jaxpr | ClosedJaxpr)]


def _constants(closed: ClosedJaxpr) -> list:
    inner = (body for eqn in equations(closed.jaxpr) for body in _bodies(eqn))
    return [x for body in (closed, *inner) for x in getattr(body, "consts", ())]
