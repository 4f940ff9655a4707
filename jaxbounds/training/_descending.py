"""Gradient descent as the learner of a problem: its setup, and its kinds of trial."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core import Flag, check_nonnegative, check_positive, check_shape, key_like, replace
from ..descent import Run, RunState, StepRecord, dry_run
from ..measures import safe_sqrt
from ..montecarlo import Law, density_terms, one_number
from ._setup import Setup, Sizes, Trial, TrialResult, loss_checks, map_rows

# The reference gradient is exact up to this many rows, or this many batches' worth.
_REFERENCE_ROWS, _REFERENCE_BATCHES = 2048, 16


class _Carry(NamedTuple):
    """What a trial keeps between two steps."""

    # With a leading axis: the run itself, and then its twins.
    states: RunState
    # The epoch's order of the rows.
    order: Array
    # Each state's running sums of its two terms, and what their additions have lost to rounding.
    sums: Array
    lost: Array

    def after(self, states: RunState, order: Array, terms: Array) -> "_Carry":
        # Kahan's summation: a plain float32 sum over a million steps comes out too low.
        terms = terms + self.lost
        sums = self.sums + terms
        return _Carry(states, order, sums, jax.lax.stop_gradient(terms - (sums - self.sums)))


def _at(states: Any, index: int) -> Any:
    return jax.tree.map(lambda x: x[index], states)


def _stacked(*states: Any) -> Any:
    return jax.tree.map(lambda *x: jnp.stack(x), *states)


class _DescentTrial(Trial):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.run = Run(self.setup.learner, self.setup.n, self.learner_seeds)

    def begin(self, count: int) -> _Carry:
        zeros = jnp.zeros((count, 2))
        return _Carry(self.run.start(count), self.run.batches.start(), zeros, zeros)

    def loss(self, weights: Any, example: Any) -> Array:
        return self.setup.loss_of(self.run.model.inference_mode(weights), example)

    def losses(self, carry: _Carry, *groups: Any) -> list[Array]:
        """The run's own losses on each group of examples."""
        rows = jax.tree.map(lambda *x: jnp.concatenate(x), *groups)
        losses = jax.vmap(self.loss, (None, 0))(_at(carry.states.weights, 0), rows)
        return list(jax.lax.split(losses, [len(jax.tree.leaves(x)[0]) for x in groups]))

    def checks(self, carry: _Carry, steps: Any, meets: Any) -> dict[str, Array]:
        faults = self.run.faults(_at(carry.states, 0), carry.states, meets, self.sample, steps)
        return faults | {"overflow": ~jnp.isfinite(carry.sums).all()}


class TwinTrial(_DescentTrial):
    """A run, and a twin for each swap that has the same noise and is steered by the gains."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.meets = (self.gains == 1).any()

    def start(self) -> _Carry:
        return self.begin(len(self.places))

    def step(self, step: Array, carry: _Carry) -> _Carry:
        run = self.run
        order, places, batch = run.next_batch(step, self.sample, carry.order)

        def propose(state: RunState, place: Array, example: Any) -> Any:
            return run.propose(state, run.swapped(batch, places == place, example))

        own = jax.vmap(propose)(carry.states, self.places, self.examples)
        record, gain = StepRecord(places, _at(own.point, 0), run.normal(step)), self.gains[step]
        states, terms = jax.vmap(lambda x: run.steer(x, step, record, gain, self.meets))(own)
        return carry.after(states, order, terms)

    def finish(self, carry: _Carry, steps: Any) -> TrialResult:
        (along, divergence), weights = carry.sums[1:].T, carry.states.weights
        terms, unseen = {"root": safe_sqrt(divergence)}, None
        checks = self.checks(carry, steps, self.gains[steps - 1] == 1)
        if self.setup.loss is not None:
            unseen, training, test = self.losses(carry, self.examples, self.sample, self.unseen)
            unseen, seen = unseen[1:], jax.vmap(self.loss)(weights, self.examples)[1:]
            # Two products may round differently, so a twin that equals the run is given its loss.
            parts = [(x[:1] != x[1:]).reshape(len(seen), -1) for x in jax.tree.leaves(weights)]
            differs = jnp.stack([x.any(1) for x in parts]).any(0)
            terms["coupled"] = jnp.where(differs, jnp.maximum(unseen - seen, 0), 0)
            terms["training"], terms["test"] = training.mean(), test.mean()
            checks |= loss_checks(unseen, seen, training, test)
        return TrialResult(terms | density_terms(along + divergence, divergence, unseen), checks)


class SingleRunTrial(_DescentTrial):
    """A run with no twin, for its risks."""

    swapped = False

    def start(self) -> _Carry:
        return self.begin(1)

    def step(self, step: Array, carry: _Carry) -> _Carry:
        state, order, _ = self.run.advance(step, self.sample, _at(carry.states, 0), carry.order)
        return carry._replace(states=_stacked(state), order=order)

    def finish(self, carry: _Carry, steps: Any) -> TrialResult:
        training, test = self.losses(carry, self.sample, self.unseen)
        terms = {"training": training.mean(), "test": test.mean()}
        return TrialResult(terms, self.checks(carry, steps, False) | loss_checks(training, test))


class TableRunTrial(SingleRunTrial):
    def finish(self, carry: _Carry, steps: Any) -> TrialResult:
        weights = _at(carry.states.weights, 0)
        losses = map_rows(lambda x: self.loss(weights, x), self.law.rows, self.setup.rows_at_once)
        return self.table(losses, weights, self.checks(carry, steps, False) | loss_checks(losses))


class ReferenceTrial(_DescentTrial):
    """A run, beside the step that the unseen examples' gradient would take from each of its points.

    That is a twin with gains of 1. Its optimizer has a state of its own, fed by its own gradients.
    """

    swapped = False

    @classmethod
    def tests(cls, setup: Any) -> int:
        return max(_REFERENCE_ROWS, _REFERENCE_BATCHES * (setup.learner.batch_size or setup.n))

    @classmethod
    def copies(cls, setup: Any, swaps: int) -> int:
        return 1 + cls.tests(setup) // (setup.learner.batch_size or setup.n)

    def start(self) -> _Carry:
        return self.begin(2)

    def step(self, step: Array, carry: _Carry) -> _Carry:
        run = self.run
        state, order, record = run.advance(step, self.sample, _at(carry.states, 0), carry.order)
        batch = run.batch_of_all(run.batch(step, self.sample, record.places), self.unseen)
        expected = run.propose(_at(carry.states, 1), batch)
        twin, terms = run.steer(expected, step, record, jnp.ones(()), False)
        return carry.after(_stacked(state, twin), order, jnp.stack([0 * terms, terms]))

    def finish(self, carry: _Carry, steps: Any) -> TrialResult:
        checks = self.checks(carry, steps, True)
        if self.setup.loss is not None:
            checks |= loss_checks(*self.losses(carry, self.sample))
        return TrialResult({"information": carry.sums[1, 1]}, checks)


class DescentSetup(Setup):
    """Its `learner` is a `GradientDescent`."""

    single_trial: ClassVar = SingleRunTrial
    table_trial: ClassVar = TableRunTrial

    def checked(self, law: Law, returns: str | None) -> Setup:
        cost = dry_run(self.learner, self.n, law.example(), self.loss)
        sizes = Sizes(cost.held, cost.work, self.sizes.example)
        return replace(self, sizes=sizes, convolves=cost.convolves)

    def paired_trial(self, all_terms: bool) -> type[Trial]:
        return TwinTrial

    def default_runs(self) -> tuple[int, int]:
        return 640, 3

    @property
    def steps(self) -> int:
        return self.learner.steps

    def model_like(self, law: Law) -> Any:
        return eqx.filter_eval_shape(lambda: self._any_run().weights)

    def model_of(self, weights: Any) -> Any:
        return self._any_run().model.inference_mode(weights)

    def _any_run(self) -> Run:
        return Run(self.learner, self.n, jnp.zeros((3, 2), jnp.uint32))

    @property
    def objective_of(self) -> Callable[[Any, Any], Array] | None:
        code = self.learner._code

        def objective(model: Any, example: Any) -> Array:
            return one_number(code.function.on_model(model, example, key=key_like()), "objective")

        return None if code.optimizer is None else objective

    def valid(self) -> Flag:
        check_shape(self.learner.noise, (self.steps,), "noise", "one for each step")
        valid = check_nonnegative(self.learner.noise, "noise")
        for name in ("clip", "noise_multiplier"):
            if (value := getattr(self.learner, name)) is not None:
                valid &= check_positive(value, name)
        return valid
