"""Spreading a problem's scenarios, and the parameters that belong to them, over a mesh."""

from typing import Any

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from .._core import cast, is_floating, to_numpy
from ..bounds import Form, Params, bind


class Placement:
    """Moves a form and its parameters from the host to the devices, and parameters back.

    On a mesh the scenarios are padded with ones of no weight, until the devices divide them.
    The padding never leaves this class.
    """

    def __init__(self, form: Form, mesh: Mesh | None) -> None:
        if not (mesh is None or isinstance(mesh, Mesh)):
            raise ValueError(f"mesh must be a jax.sharding.Mesh, but is {mesh!r:.60}")
        self._form, self._mesh, self._padding = form, None, None
        if mesh is None or not form.shards:
            return
        # One automatic axis, whatever the user's mesh has, lets the compiler place the rest.
        self._mesh = Mesh(mesh.devices.ravel(), ("scenarios",))
        self._form = bind(form.bound, form.problem._sharded(self._mesh))
        self._rows = self._form.problem._scenarios()
        self._padding = self._rows - form.problem._scenarios()
        shapes = [eqx.filter_eval_shape(type(f).init, f) for f in (form, self._form)]
        self._padded = jax.tree.map(lambda a, b: np.shape(a) != np.shape(b), *shapes)

    def form(self, dtype: Any) -> Form:
        return self._put(self._form, dtype)

    def params(self, params: Params, dtype: Any) -> Params:
        def pad(leaf: np.ndarray) -> np.ndarray:
            return np.pad(leaf, [(0, self._padding or 0)] + [(0, 0)] * (leaf.ndim - 1))

        return self._put(self._on_padded(pad, params), dtype)

    def fetch(self, params: Params) -> Params:
        params = self._on_padded(lambda leaf: leaf[: -(self._padding or 0)], to_numpy(params))
        return jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), params)

    def _on_padded(self, change: Any, params: Params) -> Params:
        if not self._padding:
            return params
        return jax.tree.map(lambda x, padded: change(x) if padded else x, params, self._padded)

    def _put(self, tree: Any, dtype: Any) -> Any:
        mesh = self._mesh
        if mesh is None:
            return cast(tree, dtype)

        def put(leaf: Any) -> Any:
            if not is_floating(leaf):
                return leaf
            spec = PartitionSpec("scenarios" if leaf.shape[:1] == (self._rows,) else None)
            sharding = NamedSharding(mesh, spec if leaf.ndim else PartitionSpec())
            return jax.make_array_from_callback(
                leaf.shape, sharding, lambda index: np.asarray(leaf[index], dtype)
            )

        return jax.tree.map(put, tree)
