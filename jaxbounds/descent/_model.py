"""A user's model, as the weights that are trained and the rest."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp

from .._core import (
    check_untied,
    in_evaluation_mode,
    statistics_positions,
    stream_positions,
    with_keys,
)


class Model:
    """Floating arrays are trained, except for running statistics.

    Attributes:
        weights: the first weights: the model, with None in place of all else.
        has_streams: whether it holds random streams of its own, as NNX's dropout does.
        fixed_arrays: how many other arrays it holds.
    """

    def __init__(self, first: Any) -> None:
        check_untied(first, "the model that init returns")
        leaves, self._structure = jax.tree.flatten(first := _as_arrays(first))
        statistics = statistics_positions(first)
        self._trained = [
            eqx.is_inexact_array(x) and i not in statistics for i, x in enumerate(leaves)
        ]
        self.weights, self.rest = self._kept(leaves, True), self._kept(leaves, False)
        streams = stream_positions(first)
        self.has_streams = bool(streams)
        self.fixed_arrays = sum(map(eqx.is_array, leaves)) - sum(self._trained) - len(streams)

    def _kept(self, leaves: list[Any], trained: bool) -> Any:
        pairs = zip(leaves, self._trained, strict=True)
        return self._structure.unflatten(x if flag == trained else None for x, flag in pairs)

    def weights_of(self, model: Any) -> Any:
        leaves = jax.tree.leaves(model)
        if len(leaves) != len(self._trained):
            raise ValueError("step must return weights of the structure that it was given")
        return self._kept(leaves, True)

    def training(self, weights: Any, key: jax.Array | None) -> Any:
        """The model in the mode that `init` gave it, with fresh random streams."""
        model = eqx.combine(weights, self.rest)
        return with_keys(model, key) if self.has_streams and key is not None else model

    def judged(self, weights: Any) -> Any:
        """The model with its dropout off."""
        return in_evaluation_mode(eqx.combine(weights, self.rest))

    def spread(self, scale: Any) -> Any:
        """`scale`, which has the model's structure or the start of it, for each trained array."""

        def fill(part: Any, weights: Any) -> Any:
            value = 1.0 if part is None else part
            return jax.tree.map(lambda w: jnp.broadcast_to(jnp.asarray(value), w.shape), weights)

        try:
            return jax.tree.map(fill, scale, self.weights, is_leaf=lambda x: x is None)
        except (TypeError, ValueError) as error:
            raise ValueError(
                "noise_scale must have the structure of the weights, with a number or an array "
                f"for each of their parts: {error!s:.300}"
            ) from None


def _as_arrays(weights: Any) -> Any:
    """Python floats are weights too, except in a module, where they are settings."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, eqx.Module):
            return jax.tree.map(lambda x: jnp.asarray(x) if eqx.is_array(x) else x, leaf)
        if isinstance(leaf, float):
            return jnp.asarray(leaf, float)
        return jnp.asarray(leaf) if eqx.is_array(leaf) else leaf

    return jax.tree.map(convert, weights, is_leaf=lambda x: isinstance(x, eqx.Module))
