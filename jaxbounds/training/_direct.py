"""Trials of learners that give their output in one call: Gibbs, ERM, and a user's function."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import LAW_TOLERANCE, as_key, compiled, eps, is_traced
from ..finite import RiskLearner
from ._code import Opaque, entries, one_number, trace
from ._data import Law, take, with_example
from ._losses import excess
from ._outputs import DRAWS, OUTPUTS
from ._random import words
from ._trial import Outcome, Trial, crossed_gap, extremes

# The samples on which an output that could be weights or probabilities is looked at.
_TRIED = 4


class _Direct(Trial):
    def prepare(self) -> None:
        self.learner: Any = self.problem.learner or self.problem._function
        self.on_table = isinstance(self.learner, RiskLearner)

    def output(self, sample: Any) -> tuple[Any, dict[str, Array]]:
        if self.on_table:
            return self.on_swapped_table(sample, jnp.int32(-1), take(sample, 0))
        key = as_key(self.learner_seeds[0])
        return OUTPUTS[self.problem._returns].read(self.learner.value(key, sample))

    def on_swapped_table(self, sample: Any, place: Array, example: Any) -> tuple[Any, dict]:
        """The output after a swap, from the sample's means. A place of -1 swaps nothing."""
        n, old = self.problem.n, take(sample, place)
        risks, errors = (
            rows.mean(0) + jnp.where(place < 0, 0, new - gone) / n
            for rows, new, gone in zip(sample[:2], example[:2], old[:2], strict=True)
        )
        # The sums' own rounding includes that of the row which was taken out.
        size = jnp.abs(sample[0]).mean(0) + jnp.where(place < 0, 0, jnp.abs(example[0])) / n
        resolution = jax.lax.stop_gradient(errors + 8 * eps(risks) * size)
        return OUTPUTS["probabilities"].read(self.learner._posterior(risks, resolution))

    def loss_at(self, example: Any) -> Callable | None:
        """The loss on an example, of weights or, given their number, of all the hypotheses."""
        problem = self.problem
        if self.on_table:
            return lambda count: example[0] + example[2]
        if not problem._has_loss:
            return None
        if problem._loss_function is None:
            return lambda count: excess(example, problem.loss_range)

        def loss(weights: Any) -> Array:
            return excess(one_number(problem._loss(weights, example), "loss"), problem.loss_range)

        if problem._returns == "probabilities":
            return lambda count: jax.vmap(loss)(jnp.arange(count))
        return loss

    def risks(self, output: Any, sample: Any) -> tuple[Array, Array]:
        def risk(example: Any, key: Array) -> tuple[Array, Array]:
            return output.risk(self.loss_at(example), key)

        return jax.vmap(risk)(sample, as_key(words(self.draw_seed, 0, jnp.arange(self.problem.n))))


def _member(outputs: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: x[index] if eqx.is_array(x) else x, outputs)


class Swaps(_Direct):
    """The learner's output on the sample, and on the sample after each swap."""

    coupled = False

    def finish(self, carry: Any, steps: Any) -> Outcome:
        n, sample, places, examples = self.problem.n, self.sample, self.places, self.examples

        def swapped(place: Array, example: Any) -> tuple[Any, dict[str, Array]]:
            if self.on_table:
                return self.on_swapped_table(sample, place, example)
            return self.output(with_example(sample, jnp.arange(n) == place, example))

        outputs, checks = eqx.filter_vmap(swapped)(places, examples)
        first, checks = _member(outputs, 0), jax.tree.map(jnp.any, checks)

        def pair(twin: Any, example: Any, number: Array) -> tuple[dict[str, Array], Any]:
            key = as_key(words(self.draw_seed, 1, number))
            return first.pair(twin, self.loss_at(example), key, self.coupled)

        twins = _member((outputs, examples), slice(1, None))
        terms, losses = eqx.filter_vmap(pair)(*twins, self.swaps)
        if losses is not None:
            risks, training = self.risks(first, sample)
            terms["training"], checks = risks.mean(), checks | extremes(losses, training)
        return Outcome(terms, checks)


class CoupledSwaps(Swaps):
    """With the coupled term of finitely many hypotheses too, which needs a sort for each swap."""

    coupled = True


class TwoSamples(_Direct):
    """The outputs on two independent samples. Each sample tests the other's output."""

    swapped = False

    def finish(self, carry: Any, steps: Any) -> Outcome:
        samples = self.two_samples()
        outputs, checks = eqx.filter_vmap(self.output)(samples)

        def on_both(output: Any) -> tuple[Array, Array]:
            return jax.vmap(functools.partial(self.risks, output))(samples)

        risks, losses = eqx.filter_vmap(on_both)(outputs)
        checks = jax.tree.map(jnp.any, checks) | extremes(losses)
        return Outcome({"gap": crossed_gap(risks).mean()}, checks)


def try_out(
    learner: Opaque, n: int, law: Law, loss: Any, returns: str | None
) -> tuple[str, bool, int]:
    """What a user's function returns, whether an example is its losses, and a call's entries."""
    if returns not in (None, *OUTPUTS):
        raise ValueError(f"returns must be one of {', '.join(OUTPUTS)}, but is {returns!r:.60}")
    key, example = jax.random.key(0), law.example()
    sample = jax.tree.map(lambda x: jax.ShapeDtypeStruct((n, *x.shape), x.dtype), example)
    seen = []

    def call(key: Array, sample: Any) -> Any:
        seen.append(learner.value(key, sample))
        return eqx.filter(seen[0], eqx.is_array)

    shapes, computed = trace(call, "learner(key, rows)", key, sample)
    is_vector = len(getattr(shapes, "shape", ())) == 1
    is_pair = type(seen[0]) is tuple and len(seen[0]) == 2

    def check(kind: str) -> None:
        def judged(key: Array, sample: Any, example: Any) -> Any:
            output = OUTPUTS[kind].read(learner.value(key, sample))[0]

            def of(weights: Any) -> Array:
                return one_number(loss(weights, example), "loss")

            each = (
                (lambda count: jax.vmap(of)(jnp.arange(count))) if kind == "probabilities" else of
            )
            return None if loss is None else output.risk(each, key)

        trace(judged, "loss", key, sample, example)

    if returns is not None:
        kinds = [returns]
    elif loss is None:
        kinds = ["probabilities" if is_vector else "gaussian" if is_pair else "weights"]
    else:
        kinds = ["gaussian"] * is_pair + ["weights"] + ["probabilities"] * is_vector
    kind, *others = _those_that_fit(kinds, check)
    # Reading the output as another kind would bound another learner, so a doubt is refused.
    if returns is None and kind == "gaussian":
        unsure = others if loss is not None else _second_entry_varies(learner, key, sample)
        if unsure:
            raise ValueError(
                "the learner returns a pair, which could be (mean, covariance) or two arrays of "
                'weights: pass returns="gaussian" or returns="weights"'
            )
    if others == ["probabilities"] and _gives_laws(learner, n, law):
        raise ValueError(
            "the learner's output sums to 1, and loss takes both it and an index: pass "
            'returns="probabilities" or returns="weights"'
        )
    is_table = kind == "probabilities" and getattr(example, "shape", None) == shapes.shape
    copies = 2 * DRAWS if kind == "gaussian" else 8
    return kind, is_table and loss is None, computed + entries(sample) + copies * entries(shapes)


def _those_that_fit(kinds: list[str], check: Callable[[str], None]) -> list[str]:
    fitting, errors = [], []
    for kind in kinds:
        try:
            check(kind)
            fitting.append(kind)
        except ValueError as error:
            errors.append(error)
    if not fitting:
        raise errors[0]
    return fitting


def _second_entry_varies(learner: Opaque, *arguments: Any) -> bool:
    """vmap refuses to leave an output unbatched if it was computed from a batched argument."""
    pairs = jax.tree.map(lambda x: jax.ShapeDtypeStruct((2, *x.shape), x.dtype), arguments)
    try:
        jax.eval_shape(jax.vmap(lambda *x: learner.value(*x)[1], out_axes=None), *pairs)
    except ValueError:
        return True
    return False


def _gives_laws(learner: Opaque, n: int, law: Law) -> bool:
    """Whether the output is a probability vector of several entries on each of a few samples."""

    def outputs(bits: Array) -> Array:
        return jax.lax.map(lambda x: learner.value(as_key(x[0]), law.draw(x[1:])), bits)

    bits = np.random.default_rng(0).integers(2**32, size=(_TRIED, n + 1, 2), dtype=np.uint32)
    found = compiled(outputs, runs=1)(jnp.asarray(bits))
    if is_traced(found) or found.shape[1] == 1:
        return False
    found = np.asarray(found, np.float64)
    return bool((found >= 0).all() and (np.abs(found.sum(1) - 1) <= LAW_TOLERANCE).all())
