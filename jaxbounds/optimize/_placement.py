"""Choosing a device, and moving a form and its parameters there with the scenarios padded."""

import contextlib
from collections.abc import Callable, Iterable
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh

from .._core import cpu_device, current_device, is_floating, place, replace, to_numpy
from ..bounds import Bound, Form, Params, Problem, bind

# Up to this many entries of a problem, times a chain's levels, a step takes a CPU about as long as
# an accelerator takes to launch its kernels, and the CPU compiles several times as fast.
_SMALL = 2**16
# A bound with fewer levels, or none, counts as having so many.
_LEVELS = 4


class Placement:
    """Moves a form and its parameters from the host to the devices, and parameters back.

    The scenarios are padded with ones of no weight: to one of a few sizes, so that problems share
    compiled code, and on a mesh until the devices divide them. The padding never leaves this class.
    """

    def __init__(self, form: Form, mesh: Mesh | None = None, *, pad: bool = True) -> None:
        settings = form.settings()
        self.mesh = mesh if settings.shards else None
        self._form = form
        if pad and settings.padded:
            self._form = replace(form, problem=form.problem._padded(settings.padded))
        if self.mesh is not None:
            self._form = bind(form.bound, self._form.problem._sharded(self.mesh))
        self._given, self._rows = form.problem._scenarios(), self._form.problem._scenarios()
        self._named = settings.scenario_axes
        self._axes = None
        if self._named is None and self._rows != self._given:
            shapes = [eqx.filter_eval_shape(type(f).init, f) for f in (form, self._form)]
            self._axes = jax.tree.map(_changed_axis, *shapes)

    def form(self, dtype: Any) -> Form:
        return self._put(self._form, dtype)

    def params(self, params: Params, dtype: Any) -> Params:
        def pad(leaf: np.ndarray, axis: int) -> np.ndarray:
            extra = self._rows - self._given
            return np.pad(leaf, [(0, extra * (i == axis)) for i in range(leaf.ndim)])

        return self._put(self._along_scenarios(pad, params), dtype)

    def fetch(self, params: Params) -> Params:
        """The parameters in NumPy float64."""
        cut = self._along_scenarios(
            lambda x, axis: x.take(range(self._given), axis), to_numpy(params)
        )
        return jax.tree.map(lambda x: _widened(x) if is_floating(x) else x, cut)

    def _along_scenarios(self, change: Callable, params: Params) -> Params:
        def apply(axis: int, part: Any) -> Any:
            return part if axis < 0 else jax.tree.map(lambda x: change(x, axis), part)

        if self._rows == self._given:
            return params
        if self._named is None:
            return jax.tree.map(apply, self._axes, params)
        return {name: apply(self._named.get(name, -1), part) for name, part in params.items()}

    def _put(self, tree: Any, dtype: Any) -> Any:
        def put(leaf: Any) -> Any:
            if not is_floating(leaf):
                return leaf
            if not (isinstance(leaf, jax.Array) and leaf.dtype == dtype and self.mesh is None):
                # Casting on the host compiles nothing. What overflows only spoils a search.
                with np.errstate(over="ignore"):
                    leaf = np.asarray(to_numpy(leaf), dtype)
            return place(leaf, self.mesh, split=self._rows > 0 and leaf.shape[:1] == (self._rows,))

        return jax.tree.map(put, tree)


def _widened(leaf: np.ndarray) -> np.ndarray:
    # Fresh zeros take no memory until they are written to, and most large starts are zeros.
    return np.asarray(leaf, np.float64) if leaf.any() else np.zeros(leaf.shape)


def _changed_axis(before: Any, after: Any) -> int:
    shapes = (getattr(leaf, "shape", ()) for leaf in (before, after))
    return next((i for i, (a, b) in enumerate(zip(*shapes, strict=True)) if a != b), -1)


def suitable_device(
    bounds: Iterable[Bound], problems: list[Problem], mesh: Any, given: Any = None
) -> contextlib.AbstractContextManager:
    """Computes where the user placed the work, or else on the CPU if all problems are small.

    The user places it by a mesh, by `jax.default_device`, or by committing an array of the bounds,
    the problems or `given` to a device.
    """
    config: Any = jax.config
    has_mesh = mesh is not None or not jax.sharding.get_abstract_mesh().empty
    if has_mesh or config.jax_default_device is not None:
        return contextlib.nullcontext()
    leaves = jax.tree.leaves((bounds := list(bounds), problems, given))
    placed = {d for x in leaves if isinstance(x, jax.Array) and x.committed for d in x.devices()}
    if placed:
        return jax.default_device(*placed) if len(placed) == 1 else contextlib.nullcontext()
    stated = (getattr(bound, "levels", 0) for bound in bounds)
    levels = max([_LEVELS, *(x for x in stated if isinstance(x, int))])
    small = all(levels * problem._entries() <= _SMALL for problem in problems)
    if small and current_device().platform != "cpu" and (cpu := cpu_device()) is not None:
        return jax.default_device(cpu)
    return contextlib.nullcontext()
