"""Dividing a pytree of parameters into random arrays, fixed arrays and settings."""

import dataclasses
import enum
from collections.abc import Callable, Collection, Sequence
from typing import Any

import equinox as eqx
import jax
import numpy as np

from .._core import Values, is_floating, is_key

# Names of parts of the parameters, or a test of a path such as "params/Dense_0/kernel".
Fixed = str | Collection[str] | Callable[[str], bool] | None


class Slot(enum.Enum):
    RANDOM = enum.auto()
    FIXED = enum.auto()


@dataclasses.dataclass(frozen=True)
class Layout:
    """A pytree less its arrays. Being static, it lets plain `jax.jit` take any module."""

    structure: Any
    slots: tuple[Any, ...]

    def build(self, random: Sequence[Any], fixed: Sequence[Any]) -> Any:
        drawn, kept = iter(random), iter(fixed)
        leaves = [
            next(drawn) if slot is Slot.RANDOM else next(kept) if slot is Slot.FIXED else slot
            for slot in self.slots
        ]
        return jax.tree.unflatten(self.structure, leaves)

    def positions(self, kind: Slot) -> tuple[int, ...]:
        return tuple(i for i, slot in enumerate(self.slots) if slot is kind)

    @property
    def array_positions(self) -> tuple[int, ...]:
        """Those of the random arrays, and then of the fixed ones."""
        return self.positions(Slot.RANDOM) + self.positions(Slot.FIXED)

    def random_parts(self, tree: Any, name: str) -> list[Any]:
        try:
            parts = self.structure.flatten_up_to(tree)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must have the structure of the mean: {error}") from None
        return [parts[i] for i in self.positions(Slot.RANDOM)]


def known(layout: Any) -> Layout:
    if not isinstance(layout, Layout):
        raise ValueError("a file cannot hold your own model: load it with like=model")
    return layout


def take_apart(
    tree: Any, fixed: Collection[int]
) -> tuple[tuple[Values, ...], tuple[Values, ...], Layout]:
    """The floating arrays but those at the positions `fixed`, the other arrays, and the rest."""
    leaves, structure = jax.tree.flatten(tree)
    if not any(is_floating(leaf) for leaf in leaves):
        # Beside arrays a Python float is a setting, such as a dropout rate. Alone it is a weight.
        leaves = [np.asarray(leaf) if isinstance(leaf, float) else leaf for leaf in leaves]
    slots = [
        Slot.RANDOM if is_floating(x) and i not in fixed else Slot.FIXED if eqx.is_array(x) else x
        for i, x in enumerate(leaves)
    ]
    layout = Layout(structure, tuple(slots))
    random, kept = (tuple(leaves[i] for i in layout.positions(kind)) for kind in Slot)
    if not random:
        raise ValueError("the parameters must hold at least one floating-point array to draw")
    return random, kept, layout


def paths_of(tree: Any) -> list[str]:
    pairs = jax.tree.leaves_with_path(tree)
    return [jax.tree_util.keystr(path, simple=True, separator="/") for path, _ in pairs]


def named_positions(tree: Any, fixed: Fixed) -> set[int]:
    """The positions among the tree's leaves that the user's `fixed` picks."""
    if fixed is None:
        return set()
    paths = paths_of(tree)
    if callable(fixed):
        return {i for i, path in enumerate(paths) if fixed(path)}
    positions = set()
    for name in read_names(fixed):
        found = _holding(name, paths)
        if not found:
            raise ValueError(f"fixed names {name!r}, which is in none of the paths {paths!r:.400}")
        positions |= found
    return positions


def read_names(fixed: Any) -> tuple[str, ...]:
    names = (fixed,) if isinstance(fixed, str) else fixed
    if not isinstance(names, list | tuple | set | frozenset) or not all(
        isinstance(name, str) for name in names
    ):
        raise ValueError(
            f"fixed must be names of parameters or a function of a path, but is {fixed!r:.60}"
        )
    return tuple(names)


def _holding(name: str, paths: list[str]) -> set[int]:
    return {i for i, path in enumerate(paths) if f"/{name}/" in f"/{path}/"}


def as_numbers(array: Any) -> Values:
    return jax.random.key_data(array) if is_key(array) else array
