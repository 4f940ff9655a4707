"""The one hash of what a jaxpr computes.

It reads the jaxpr itself. JAX's printed and lowered texts both leave out large constants, and
neither says which function a callback calls.
"""

import functools
import hashlib
import inspect
from collections.abc import Hashable
from typing import Any

import jax
import jax.core
import numpy as np
from jax.extend.core import JaxprEqn, Literal
from jax.extend.linear_util import WrappedFun

from .._precision import is_key, to_numpy
from ._jaxprs import CALLS, CUSTOM_CALLS, Body, apply, is_body, is_float, opened, shapes_of


class Fingerprint:
    """A hash of bodies and arrays. It holds for this process only.

    Numbers, shapes and wiring go into a digest. Primitives, and those of their parameters that are
    objects, are compared as JAX's own caches compare them.

    Args:
        rules: Whether the program may be differentiated or vmapped later, so that its custom rules
            are part of it.
    """

    def __init__(self, *, rules: bool = False) -> None:
        self._rules, self._hash, self._complete = rules, hashlib.sha256(), True
        self._objects: dict[Hashable, int] = {}
        # Each body and array that was read, kept so that no other object gets its identity.
        self._seen: dict[int, tuple[bytes, Any]] = {}

    @property
    def digest(self) -> bytes:
        """The hash of all that could be read."""
        return self._hash.digest()

    @property
    def key(self) -> Hashable | None:
        """Equal only for equal computations. None if a part is hidden, as a callback's code is."""
        return (self.digest, *self._objects) if self._complete else None

    def add(self, value: Any) -> "Fingerprint":
        if isinstance(value, str | int | float | complex | None):
            self._write(type(value).__name__, value)
        elif isinstance(value, jax.core.Tracer):
            self._complete = False
        elif is_body(value) or isinstance(value, jax.Array | np.ndarray | np.generic):
            self._add_once(value)
        elif isinstance(value, tuple | list) and type(value).__name__ != "PRNGImpl":
            self._write(type(value).__name__, len(value))
            for part in value:
                self.add(part)
        elif _is_code(value):
            self._complete = False
        elif type(value).__hash__ is not None:
            self._write(self._number(value))
        elif hasattr(value, "__array__"):
            self.add(np.asarray(value))
        else:
            self._complete = False
        return self

    def _write(self, *parts: Any) -> None:
        self._hash.update(repr(parts).encode())

    def _number(self, value: Any) -> int:
        return self._objects.setdefault((type(value), value), len(self._objects))

    def _add_once(self, value: Any) -> None:
        # Bodies are shared as JAX's caches happen to share them, so the hash must not show it.
        if id(value) not in self._seen:
            outer, self._hash = self._hash, hashlib.sha256()
            self._add_body(value) if is_body(value) else self._add_array(value)
            self._seen[id(value)], self._hash = (self._hash.digest(), value), outer
        self._write(self._seen[id(value)][0])

    def _add_array(self, array: Any) -> None:
        self._write(array.shape, self._number(array.dtype))
        if is_key(array):
            with jax.core.eval_context():
                array = jax.random.key_data(array)
        if array.dtype != jax.dtypes.float0:
            self._hash.update(np.ascontiguousarray(to_numpy(array)).reshape(-1).view(np.uint8).data)

    def _add_body(self, body: Body) -> None:
        jaxpr, constants = opened(body)
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        names = {id(x): place for place, x in enumerate(inputs)}
        self._write([self._number(x.aval) for x in inputs])
        self.add(list(constants))

        def add_atoms(atoms: Any) -> None:
            self._write([names.get(id(x)) for x in atoms])
            for literal in (x for x in atoms if isinstance(x, Literal)):
                self._write(self._number(literal.aval))
                self.add(literal.val)

        count = len(inputs)
        for eqn in jaxpr.eqns:
            add_atoms(eqn.invars)
            self._add_equation(eqn)
            for output in eqn.outvars:
                names[id(output)], count = count, count + 1
        add_atoms(jaxpr.outvars)

    def _add_equation(self, eqn: JaxprEqn) -> None:
        name = eqn.primitive.name
        # The context holds settings that change results, such as the layout of random bits.
        self._write(self._number(eqn.primitive), self._number(eqn.ctx), len(eqn.outvars))
        if name in CUSTOM_CALLS:
            self.add(list(filter(is_body, eqn.params.values())))
            if self._rules:
                self._add_derivative(eqn)
            return
        self._complete &= "callback" not in name
        for option, value in sorted(eqn.params.items()):
            if not (name in CALLS and option in ("name", "policy")):
                self._write(option)
                self.add(value)

    def _add_derivative(self, eqn: JaxprEqn) -> None:
        """A custom rule is a Python function, so the derivative that it gives is hashed."""
        places = [place for place, x in enumerate(eqn.invars) if is_float(x)]

        def floats(moving: list, operands: list) -> list:
            given = dict(zip(places, moving, strict=True))
            results = apply(eqn, [given.get(place, x) for place, x in enumerate(operands)])
            return [x for x, slot in zip(results, eqn.outvars, strict=True) if is_float(slot)]

        def derivative(operands: list, cotangents: list) -> Any:
            moving = [operands[place] for place in places]
            values, pull = jax.vjp(lambda x: floats(x, operands), moving)
            return values, pull(cotangents)

        self._complete &= eqn.primitive.name != "custom_vmap_call"
        shapes = shapes_of(eqn.invars), shapes_of(filter(is_float, eqn.outvars))
        try:
            traced = jax.make_jaxpr(derivative)(*shapes)
        except Exception:  # A user's rule may raise anything, and may never be needed.
            self._complete = False
            return
        inner = Fingerprint().add(traced).key
        self._complete &= inner is not None
        self._write(self._number(inner))


def _is_code(value: Any) -> bool:
    return inspect.isroutine(value) or isinstance(value, functools.partial | WrappedFun)
