"""Copies of pytrees."""

from typing import Any


def replace(module: Any, **fields: Any) -> Any:
    """A copy of a Module with other fields, made without its constructor's checks."""
    copy = object.__new__(type(module))
    vars(copy).update(vars(module), **fields)
    return copy
