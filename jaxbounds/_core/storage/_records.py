"""Objects to and from a JSON description and a table of arrays.

A stored class is found by the name it was given with `storable`, never imported, so a file cannot
run code. Those names and the classes' field names are the file format: a field may be added with
a default, and any other change needs a new format version and a migration.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from .._precision import to_numpy

_Class = TypeVar("_Class", bound=type)
_CLASSES: dict[str, type] = {}
_NAMES: dict[type, str] = {}


def storable(name: str) -> Callable[[_Class], _Class]:
    """Let a dataclass or Module be saved, field by field, under a name that is kept for good.

    Loading skips `__init__`. If the class defines `_restore(fields, like)` as a static method, the
    fields pass through it first: there it replaces each `Foreign` and checks what it relies on.
    A field named in the class's `_deferred` is a dict whose values each need their own `like`:
    `_restore` gets each as a function of it.
    """

    def register(cls: _Class) -> _Class:
        if name in _CLASSES:
            raise RuntimeError(f"the stored name {name!r} is taken")
        _CLASSES[name], _NAMES[cls] = cls, name
        return cls

    return register


@dataclasses.dataclass(frozen=True)
class Foreign:
    """What a file keeps of a user's function or model: its type's name and its arrays."""

    name: str
    arrays: list[np.ndarray]

    def fill(self, template: Any) -> Any:
        """`template` with the stored arrays in place of its own."""
        arrays, rest = eqx.partition(template, eqx.is_array)
        leaves, structure = jax.tree.flatten(arrays)
        if [x.shape for x in leaves] != [x.shape for x in self.arrays]:
            raise ValueError(f"like does not have the arrays of the {self.name} that was saved")
        return eqx.combine(jax.tree.unflatten(structure, self.arrays), rest)


def encode(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """The description of `value`. Its arrays are added to `arrays`."""
    if eqx.is_array(value):
        name = f"array{len(arrays)}"
        if jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
            arrays[name] = np.asarray(jax.random.key_data(value))
            return {"key": name, "generator": str(jax.random.key_impl(value))}
        array = arrays[name] = np.asarray(to_numpy(value))
        if array.dtype == object:
            raise ValueError("an array of Python objects cannot be saved: give it a NumPy dtype")
        if array.dtype.isbuiltin == 2:  # An .npz has no name for bfloat16 and its kin.
            arrays[name] = array.view(f"u{array.itemsize}")
            return {"array": name, "dtype": array.dtype.name}
        return {"array": name}
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if type(value) in (list, tuple):
        return {type(value).__name__: [encode(item, arrays) for item in value]}
    if type(value) is dict:
        return {"dict": [[encode(k, arrays), encode(v, arrays)] for k, v in value.items()]}
    if type(value) in _NAMES:
        fields = {f.name: encode(getattr(value, f.name), arrays) for f in dataclasses.fields(value)}
        return {"record": _NAMES[type(value)], "fields": fields}
    if isinstance(value, Foreign):
        return {"foreign": value.name, "arrays": [encode(x, arrays) for x in value.arrays]}
    leaves = [encode(leaf, arrays) for leaf in jax.tree.leaves(value) if eqx.is_array(leaf)]
    return {"foreign": type(value).__name__, "arrays": leaves}


def decode(node: Any, arrays: dict[str, np.ndarray], like: Any) -> Any:
    """The value that `encode` described."""

    def each(nodes: list) -> list:
        return [decode(item, arrays, like) for item in nodes]

    match node:
        case {"array": name, "dtype": dtype}:
            return arrays[name].view(jnp.dtype(dtype))
        case {"array": name}:
            # Where a file does not name the dtype, NumPy wrote bfloat16 as two raw bytes.
            return arrays[name].view(jnp.bfloat16) if arrays[name].dtype == "V2" else arrays[name]
        case {"key": name, "generator": generator}:
            return jax.random.wrap_key_data(jnp.asarray(arrays[name]), impl=generator)
        case {"list": items}:
            return each(items)
        case {"tuple": items}:
            return tuple(each(items))
        case {"dict": pairs}:
            return dict(each(pair) for pair in pairs)
        case {"foreign": name, "arrays": items}:
            return Foreign(name, each(items))
        case {"record": name, "fields": fields}:
            return _build(name, fields, arrays, like)
    return node


def _build(name: str, nodes: dict[str, Any], arrays: dict[str, np.ndarray], like: Any) -> Any:
    cls: Any = _CLASSES.get(name)
    if cls is None or not set(nodes) <= {f.name for f in dataclasses.fields(cls)}:
        raise ValueError(f"the file holds a {name!r} of a newer jaxbounds: upgrade to open it")
    fields = {
        field: {key: functools.partial(decode, item, arrays) for key, item in node["dict"]}
        if field in getattr(cls, "_deferred", ())
        else decode(node, arrays, like)
        for field, node in nodes.items()
    }
    if hasattr(cls, "_restore"):
        fields = cls._restore(fields, like)
    record = object.__new__(cls)
    for field in dataclasses.fields(cls):
        has_default = field.default is not dataclasses.MISSING
        value = fields.get(field.name, field.default) if has_default else fields[field.name]
        object.__setattr__(record, field.name, value)
    return record
