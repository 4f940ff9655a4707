"""Learners that give their output in one call, and their trials."""

import abc
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core import as_key
from ..descent import extremes
from ..montecarlo import Faults, words
from ._trial import Outcome, Setup, Trial


class Swaps(Trial):
    """The learner's output on the sample, and on the sample after each swap."""

    # Whether it also has the test risk, and the terms that cost more than a pass over an output.
    thorough = False

    def finish(self, carry: Any, steps: Any) -> Outcome:
        setup, lanes = self.setup, slice(None if self.swapped else 1)

        def swapped(place: Array, example: Any) -> tuple[Any, Faults]:
            return setup.output(as_key(self.learner_seeds[0]), self.sample, place, example)

        given = jax.tree.map(lambda x: x[lanes], (self.places, self.examples))
        outputs, faults = eqx.filter_vmap(swapped)(*given)
        first, checks = _member(outputs, 0), jax.tree.map(jnp.any, faults)

        def pair(twin: Any, example: Any, number: Array) -> tuple[dict[str, Array], Any]:
            key = as_key(words(self.draw_seed, 1, number))
            return first.pair(twin, setup.loss_at(example), key, self.thorough)

        terms, read = {}, []
        if self.swapped:
            twins = _member((outputs, self.examples), slice(1, None))
            terms, *read = eqx.filter_vmap(pair, out_axes=eqx.if_array(-1))(*twins, self.swaps)
        if not setup.has_loss:
            return Outcome(terms, checks)
        for name, rows in (("training", self.sample), ("test", self.unseen))[: 1 + self.thorough]:
            risks, losses = self._risks(first, rows)
            terms[name], read = risks.mean(), [*read, losses]
        return Outcome(terms, checks | extremes(*read))

    def _risks(self, output: Any, rows: Any) -> tuple[Array, Array]:
        def risk(example: Any, key: Array) -> tuple[Array, Array]:
            return output.risk(self.setup.loss_at(example), key)

        count = len(jax.tree.leaves(rows)[0])
        return jax.vmap(risk)(rows, as_key(words(self.draw_seed, 0, jnp.arange(count))))


class ThoroughSwaps(Swaps):
    thorough = True


class OneOutput(ThoroughSwaps):
    swapped = False


class Direct(Setup):
    alone: ClassVar = OneOutput

    @abc.abstractmethod
    def output(self, key: Array, sample: Any, place: Array, example: Any) -> tuple[Any, Faults]:
        """The output with `example` at `place` of the sample. A place of -1 swaps nothing."""

    @abc.abstractmethod
    def loss_at(self, example: Any) -> Callable | None:
        """The loss on an example, of weights or, given their number, of all the hypotheses."""


def _member(outputs: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: x[index] if eqx.is_array(x) else x, outputs)
