"""Learners that give their output in one call: Gibbs, ERM and users' functions."""

import abc
import math
from collections.abc import Callable
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import (
    LAW_TOLERANCE,
    as_key,
    check_finite,
    check_shape,
    compiled,
    eps,
    is_traced,
    read,
    replace,
    tracing,
)
from ..finite import comparable_losses
from ..montecarlo import (
    GAUSSIAN_DRAWS,
    LOSS_SLACK,
    OUTPUTS,
    Faults,
    Law,
    Opaque,
    Probabilities,
    Range,
    check_function,
    entries,
    excess,
    one_number,
    origin_of,
    take,
    with_example,
    words,
)
from ._setup import Setup, Sizes, Trial, TrialResult, loss_checks, map_rows

# A swap costs far less than a run here.
_SWAPS, _LEAST_RUNS, _MOST_RUNS = 16, 640, 6000
# The samples on which an output that could be weights or probabilities is looked at.
_TRIED = 4


class SwapTrial(Trial):
    """The learner's output on the sample, and on the sample after each swap."""

    # Whether it also has the test risk, and the terms that cost more than a pass over an output.
    all_terms = False

    def finish(self, carry: Any, steps: Any) -> TrialResult:
        setup, wanted = self.setup, slice(None if self.swapped else 1)

        def swapped(place: Array, example: Any) -> tuple[Any, Faults]:
            return setup.output(as_key(self.learner_seeds[0]), self.sample, place, example)

        given = _member((self.places, self.examples), wanted)
        outputs, faults = eqx.filter_vmap(swapped)(*given)
        first, checks = _member(outputs, 0), jax.tree.map(jnp.any, faults)

        def pair(twin: Any, example: Any, number: Array) -> tuple[dict[str, Array], Any]:
            key = as_key(words(self.draw_seed, 1, number))
            return first.pair(twin, setup.loss_at(example), key, self.all_terms)

        terms, read = {}, []
        if self.swapped:
            twins = _member((outputs, self.examples), slice(1, None))
            terms, *read = eqx.filter_vmap(pair, out_axes=eqx.if_array(-1))(*twins, self.swaps)
        if not setup.has_loss:
            return TrialResult(terms, checks)
        for name, rows in (("training", self.sample), ("test", self.unseen))[: 1 + self.all_terms]:
            risks, losses = self._risks(first, rows)
            terms[name], read = risks.mean(), [*read, losses]
        return TrialResult(terms, checks | loss_checks(*read))

    def _risks(self, output: Any, rows: Any) -> tuple[Array, Array]:
        def risk(example: Any, key: Array) -> tuple[Array, Array]:
            return output.risk(self.setup.loss_at(example), key)

        count = len(jax.tree.leaves(rows)[0])
        return jax.vmap(risk)(rows, as_key(words(self.draw_seed, 0, jnp.arange(count))))


class AllTermsTrial(SwapTrial):
    all_terms = True


class SingleOutputTrial(AllTermsTrial):
    swapped = False


class TableOutputTrial(SingleOutputTrial):
    def finish(self, carry: Any, steps: Any) -> TrialResult:
        setup, key = self.setup, as_key(self.draw_seed)
        given = self.sample, self.places[0], _member(self.examples, 0)
        output, faults = setup.output(as_key(self.learner_seeds[0]), *given)
        # One key gives one draw for all the rows.
        losses, read = map_rows(
            lambda x: output.risk(setup.loss_at(x), key), self.law.rows, setup.rows_at_once
        )
        checks = jax.tree.map(jnp.any, faults) | loss_checks(read)
        return self.table(losses, output.draw(key), checks)


class DirectSetup(Setup):
    """A learner that gives its output in one call."""

    single_trial: ClassVar = SingleOutputTrial
    table_trial: ClassVar = TableOutputTrial

    @abc.abstractmethod
    def output(self, key: Array, sample: Any, place: Array, example: Any) -> tuple[Any, Faults]:
        """The output with `example` at `place` of the sample. A place of -1 swaps nothing."""

    @abc.abstractmethod
    def loss_at(self, example: Any) -> Callable | None:
        """The loss on an example, of weights or, given their number, of all the hypotheses."""


def _member(outputs: Any, index: Any) -> Any:
    return jax.tree.map(lambda x: x[index] if eqx.is_array(x) else x, outputs)


class TableSetup(DirectSetup):
    """An example is a row of losses, in the three parts that `read_loss_rows` gives."""

    def checked(self, law: Law, returns: str | None) -> Setup:
        count, prior = law.example()[0].shape[0], getattr(self.learner, "prior", None)
        if prior is not None:
            check_shape(prior, (count,), "prior", "an entry for each column of the table")
        sizes = Sizes(4 * count, 32 * count, self.sizes.example)
        return replace(self, sizes=sizes, returns="probabilities", rows_are_losses=True)

    def paired_trial(self, all_terms: bool) -> type[Trial]:
        return AllTermsTrial if all_terms else SwapTrial

    def default_runs(self) -> tuple[int, int]:
        return int(np.clip(2**28 // (_SWAPS * self.sizes.held), _LEAST_RUNS, _MOST_RUNS)), _SWAPS

    def output(self, key: Array, sample: Any, place: Array, example: Any) -> tuple[Any, Faults]:
        n, old = self.n, take(sample, place)
        risks, errors = (
            rows.mean(0) + jnp.where(place < 0, 0, new - gone) / n
            for rows, new, gone in zip(sample[:2], example[:2], old[:2], strict=True)
        )
        # The sums' own rounding includes that of the row which was taken out.
        size = jnp.abs(sample[0]).mean(0) + jnp.where(place < 0, 0, jnp.abs(example[0])) / n
        resolution = jax.lax.stop_gradient(errors + 8 * eps(risks) * size)
        return Probabilities.read(self.learner._posterior(risks, resolution))

    def loss_at(self, example: Any) -> Callable:
        return lambda count: example[0] + example[2]


def table_range(table: Any, stated: Range | None) -> Range | None:
    """The stated range, checked against a table, whose own extremes stand in for missing ends."""
    if is_traced(table):
        return stated
    least, greatest = float(table.min()), float(table.max())
    low, high = stated or (-math.inf, math.inf)
    low, high = (low if low > -math.inf else least), (high if high < math.inf else greatest)
    slack = LOSS_SLACK * abs(high - low)
    if least < low - slack or greatest > high + slack:
        raise ValueError(
            f"the table's losses run from {least:.10g} to {greatest:.10g}, outside loss_range "
            f"{stated}: widen the range"
        )
    return low, high


def read_loss_rows(data: Any, stated: Range | None) -> tuple[Law, Range | None]:
    """The law of a row of losses, and their range.

    A row is kept in three parts: the losses less what they share, their rounding errors, and the
    shared part less the origin. The learners read the first two, so no offset reaches their risks.
    """
    if not callable(data):
        table = read(data, "the table of losses in data", 2)
        check_finite(table, "the table of losses in data")
        loss_range = table_range(table, stated)
        return Law(_parts(table, loss_range)), loss_range

    shape = Law.of(data).example()
    if len(getattr(shape, "shape", ())) != 1:
        raise ValueError("for Gibbs or ERM the sampler must return one loss for each hypothesis")

    def sample(key: Array) -> tuple:
        row = jnp.asarray(data(key))
        if jnp.issubdtype(row.dtype, jnp.floating):
            return _parts(row, stated)
        least = row.astype(int).min()
        return *_parts(excess(row - least, None), None)[:2], excess(least, stated)

    return Law(None, Opaque(sample)), stated


def _parts(losses: Any, loss_range: Range | None) -> tuple:
    if is_traced(losses):
        own, errors = comparable_losses(losses, jnp.result_type(float))
        return own, errors, excess(losses.min(-1), loss_range) - own.min(-1)
    own, errors = comparable_losses(losses, np.float64)
    return own, errors, (np.float64(losses.min(-1)) - origin_of(loss_range)) - own.min(-1)


class FunctionSetup(DirectSetup):
    """Its `learner` is an `Opaque` that holds the function."""

    def checked(self, law: Law, returns: str | None) -> Setup:
        check_function(self.learner.value, "learner", "learner(key, rows), or built in")
        kind, is_table, held = _read_output(self.learner, self.n, law, self.loss, returns)
        sizes = Sizes(held, 8 * held, self.sizes.example)
        return replace(self, sizes=sizes, returns=kind, rows_are_losses=is_table)

    def paired_trial(self, all_terms: bool) -> type[Trial]:
        return AllTermsTrial

    def default_runs(self) -> tuple[int, int]:
        return 3200, 3

    def output(self, key: Array, sample: Any, place: Array, example: Any) -> tuple[Any, Faults]:
        rows = with_example(sample, jnp.arange(self.n) == place, example)
        return OUTPUTS[self.returns].read(self.learner.value(key, rows))

    def loss_at(self, example: Any) -> Callable | None:
        if not self.has_loss:
            return None
        if self.loss is None:
            return lambda count: excess(example, self.loss_range)

        return _for_output(self.returns, lambda weights: self.loss_of(weights, example))

    def model_like(self, law: Law) -> Any:
        def draw(key: Array, sample: Any) -> Any:
            return OUTPUTS[self.returns].read(self.learner.value(key, sample))[0].draw(key)

        return eqx.filter_eval_shape(draw, jax.random.key(0), _sample_like(law, self.n))


def _sample_like(law: Law, n: int) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((n, *x.shape), x.dtype), law.example())


def _for_output(kind: str, loss: Callable) -> Callable:
    """A loss of the weights, in the form that `loss_at` gives for this kind of output."""
    return (lambda count: jax.vmap(loss)(jnp.arange(count))) if kind == "probabilities" else loss


def _read_output(
    learner: Opaque, n: int, law: Law, loss: Any, returns: str | None
) -> tuple[str, bool, int]:
    """What a user's function returns, whether an example is its losses, and a call's entries."""
    if returns not in (None, *OUTPUTS):
        raise ValueError(f"returns must be one of {', '.join(OUTPUTS)}, but is {returns!r:.60}")
    key, example = jax.random.key(0), law.example()
    sample = _sample_like(law, n)
    seen = []

    def call(key: Array, sample: Any) -> Any:
        seen.append(learner.value(key, sample))
        return eqx.filter(seen[0], eqx.is_array)

    traced = tracing.trace(call, key, sample, name="learner(key, rows)")
    shapes, computed = traced.output, traced.entries
    if not jax.tree.leaves(shapes) and all(map(callable, seen)):
        raise ValueError("learner(key, rows) returns a function that holds no weights")
    is_vector = len(getattr(shapes, "shape", ())) == 1
    is_pair = type(seen[0]) is tuple and len(seen[0]) == 2

    def check(kind: str) -> None:
        def risk(key: Array, sample: Any, example: Any) -> Any:
            output = OUTPUTS[kind].read(learner.value(key, sample))[0]
            each = _for_output(kind, lambda weights: one_number(loss(weights, example), "loss"))
            return None if loss is None else output.risk(each, key)

        tracing.trace(risk, key, sample, example, name="loss")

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
    copies = 2 * GAUSSIAN_DRAWS if kind == "gaussian" else 8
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
    found = compiled(outputs)(jnp.asarray(bits))
    if is_traced(found) or found.shape[1] == 1:
        return False
    found = np.asarray(found, np.float64)
    return bool((found >= 0).all() and (np.abs(found.sum(1) - 1) <= LAW_TOLERANCE).all())
