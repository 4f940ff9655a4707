"""The library's objects to and from the records of the schema.

A record's class is found by the name that it was given with `storable`, never imported, so a file
cannot run code.
"""

import dataclasses
import functools
from collections.abc import Callable
from types import NoneType, UnionType
from typing import Any, TypeVar, Union, get_args, get_origin

import equinox as eqx
import jax
import numpy as np

from ._content import DamageError, Foreign, Record, digest, map_items
from ._schema import SCHEMA

_Class = TypeVar("_Class", bound=type)
CLASSES: dict[str, type] = {}
# For each class: its record's name, and the attribute that holds each of the record's fields.
_RECORDS: dict[type, tuple[str, dict[str, str]]] = {}
# These are copied from a user's own bound, which may have None there.
_UNCHECKED = {("Result", "target"), ("Result", "assumptions")}


def storable(name: str, /, **attributes: str) -> Callable[[_Class], _Class]:
    """Let a dataclass or Module be saved as the schema's record `name`.

    A field of the record is held by the attribute of its name, with or without a leading
    underscore, or by the one that `attributes` gives for it. Other attributes are not saved.

    Loading skips `__init__`. If the class defines `_restore(fields, like)` as a static method, the
    attributes pass through it first: there it replaces each `Foreign`, checks what it relies on,
    and adds those that were not saved and have no default. An attribute named in the class's
    `_deferred` is a dict whose values each need their own `like`: `_restore` gets each as a
    function of it.

    A file that has None where an attribute's annotation has no place for it is damaged. So the
    annotation must allow None if any release saved that.
    """

    def register(cls: _Class) -> _Class:
        own = {field.name for field in dataclasses.fields(cls)}  # pyright: ignore[reportArgumentType]
        held = {x: attributes.get(x, x if x in own else f"_{x}") for x in SCHEMA[name].split()}
        if name in CLASSES or not set(held.values()) <= own:
            raise RuntimeError(f"{name!r} is taken, or {cls.__name__} lacks one of its fields")
        CLASSES[name], _RECORDS[cls] = cls, (name, held)
        return cls

    return register


def to_content(value: Any) -> Any:
    def convert(item: Any) -> Any:
        if eqx.is_array(item) or isinstance(item, bool | int | float | str | Foreign | None):
            return item
        if type(item) not in _RECORDS:
            return Foreign(type(item).__name__, [*filter(eqx.is_array, jax.tree.leaves(item))])
        name, held = _RECORDS[type(item)]
        return Record(name, {k: to_content(getattr(item, x)) for k, x in held.items()})

    return map_items(convert, value)


def digests(value: Any, fields: str) -> dict[str, str]:
    """A digest of each of these fields of an object's record. Saving and loading keep it."""
    held = _RECORDS[type(value)][1]
    return {name: digest(to_content(getattr(value, held[name]))) for name in fields.split()}


def from_content(content: Any, like: Any) -> Any:
    return map_items(lambda x: _build(x, like) if isinstance(x, Record) else x, content)


def _build(record: Record, like: Any) -> Any:
    cls: Any = CLASSES.get(record.name)
    if cls is None or not set(record.fields) <= set(held := _RECORDS[cls][1]):
        raise ValueError(
            f"the file holds a {record.name!r} of a newer jaxbounds: upgrade to open it"
        )
    stored = {attribute: record.fields[field] for field, attribute in held.items()}
    for field in dataclasses.fields(cls):
        checked = field.name in stored and (record.name, field.name) not in _UNCHECKED
        if checked and _has_stray_none(stored[field.name], field.type):
            raise DamageError(f"its {record.name} has a null in {field.name.lstrip('_')}")
    fields = {
        name: {key: functools.partial(from_content, item) for key, item in value.items()}
        if name in getattr(cls, "_deferred", ())
        else from_content(value, like)
        for name, value in stored.items()
    }
    if hasattr(cls, "_restore"):
        fields = cls._restore(fields, like)
    built = object.__new__(cls)
    for field in dataclasses.fields(cls):
        has_default = field.default is not dataclasses.MISSING
        value = fields.get(field.name, field.default) if has_default else fields[field.name]
        object.__setattr__(built, field.name, value)
    return built


def _has_stray_none(value: Any, annotation: Any) -> bool:
    """Whether `value` is or holds None where its annotation rules that out."""
    kind, parts = get_origin(annotation) or annotation, get_args(annotation)
    if kind in (Union, UnionType):
        return all(
            _has_stray_none(value, part) for part in parts if value is None or part is not NoneType
        )
    if value is None:
        # A user's flag may be None for False. An array that is lost shows when the file is decoded.
        return isinstance(kind, type) and kind not in (Any, object, NoneType, bool, np.ndarray)
    if isinstance(value, dict) and kind is dict and parts:
        return any(_has_stray_none(item, tuple[parts]) for item in value.items())
    if isinstance(value, tuple | list) and parts:
        each = parts if kind is tuple and ... not in parts else parts[:1] * len(value)
        return any(map(_has_stray_none, value, each))
    return False
