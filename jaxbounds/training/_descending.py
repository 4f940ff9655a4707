"""Gradient descent as the learner of a problem: its trials, and the gains that steer its twins."""

from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import (
    Flag,
    check_nonnegative,
    check_positive,
    check_shape,
    is_traced,
    replace,
    to_numpy,
)
from ..bounds import Params
from ..descent import (
    KNOTS,
    Batch,
    Lane,
    Run,
    check_params,
    check_steering,
    extremes,
    gains_of,
    is_stepwise,
    try_out,
)
from ..measures import safe_sqrt
from ..montecarlo import Law, density_terms, excess, one_number, zero_if_finite
from ._setup import Outcome, Setup, Sizes, Trial

# The reference gradient is exact up to this many rows, or this many batches' worth.
_REFERENCE_ROWS, _REFERENCE_BATCHES = 2048, 16


class Carry(NamedTuple):
    """The lanes have a leading axis, with the first run at 0."""

    lanes: Lane
    order: Array
    # Each lane's running sums of its two terms, and what their additions have lost to rounding.
    sums: Array
    lost: Array

    def after(self, lanes: Lane, order: Array, terms: Array) -> "Carry":
        # Kahan's summation: a plain float32 sum over a million steps comes out too low.
        terms = terms + self.lost
        sums = self.sums + terms
        return Carry(lanes, order, sums, jax.lax.stop_gradient(terms - (sums - self.sums)))


class _Path(Trial):
    def prepare(self) -> None:
        self.run = Run(self.setup.learner, self.setup.n, self.learner_seeds)

    def begin(self, lanes: int) -> Carry:
        zeros = jnp.zeros((lanes, 2))
        return Carry(self.run.start(lanes), self.run.batches.start(), zeros, zeros)

    def next_batch(self, step: Array, carry: Carry) -> tuple[Array, Array, Batch]:
        order, places = self.run.next_places(step, carry.order)
        return order, places, self.run.batch(step, self.sample, places)

    def loss(self, weights: Any, example: Any) -> Array:
        value = self.setup.loss(self.run.model.judged(weights), example)
        return excess(one_number(value, "loss"), self.setup.loss_range)

    def losses(self, carry: Carry, *groups: Any) -> list[Array]:
        """The first run's losses on each group of examples."""
        rows = jax.tree.map(lambda *x: jnp.concatenate(x), *groups)
        losses = jax.vmap(self.loss, (None, 0))(_lane(carry.lanes.weights, 0), rows)
        return list(jax.lax.split(losses, [len(jax.tree.leaves(x)[0]) for x in groups]))

    def checks(self, carry: Carry, steps: Any) -> dict[str, Array]:
        lanes = carry.lanes
        return self.run.faults(_lane(lanes, 0), self.sample, steps) | {
            "diverged": jnp.isnan(zero_if_finite((lanes.weights, lanes.health))),
            "overflow": ~jnp.isfinite(carry.sums).all(),
        }


def _lane(lanes: Any, index: int) -> Any:
    return jax.tree.map(lambda x: x[index], lanes)


def _stacked(*lanes: Any) -> Any:
    return jax.tree.map(lambda *x: jnp.stack(x), *lanes)


class Twins(_Path):
    """A run, and a twin for each swap that has the same noise and is steered by the gains."""

    def prepare(self) -> None:
        super().prepare()
        self.meets = (self.gains == 1).any()

    def start(self) -> Carry:
        return self.begin(len(self.places))

    def step(self, step: Array, carry: Carry) -> Carry:
        run, (order, places, batch) = self.run, self.next_batch(step, carry)

        def propose(lane: Lane, place: Array, example: Any) -> Any:
            return run.propose(lane, run.swapped(batch, places == place, example))

        own = jax.vmap(propose)(carry.lanes, self.places, self.examples)
        shared = _lane(own.point, 0), self.gains[step], self.meets, step, run.noise(step)
        lanes, terms = jax.vmap(lambda x: run.steered(x, *shared))(own)
        return carry.after(lanes, order, terms)

    def finish(self, carry: Carry, steps: Any) -> Outcome:
        (along, divergence), weights = carry.sums[1:].T, carry.lanes.weights
        terms, checks, unseen = {"root": safe_sqrt(divergence)}, self.checks(carry, steps), None
        checks["unmet"] = (self.gains[steps - 1] == 1) & self.run.unmet(_lane(weights, 0), weights)
        if self.setup.loss is not None:
            unseen, training, test = self.losses(carry, self.examples, self.sample, self.unseen)
            unseen, seen = unseen[1:], jax.vmap(self.loss)(weights, self.examples)[1:]
            # Two products may round differently, so a twin that equals the run is given its loss.
            parts = [(x[:1] != x[1:]).reshape(len(seen), -1) for x in jax.tree.leaves(weights)]
            differs = jnp.stack([x.any(1) for x in parts]).any(0)
            terms["coupled"] = jnp.where(differs, jnp.maximum(unseen - seen, 0), 0)
            terms["training"], terms["test"] = training.mean(), test.mean()
            checks |= extremes(unseen, seen, training, test)
        return Outcome(terms | density_terms(along + divergence, divergence, unseen), checks)


class OneRun(_Path):
    """A run with no twin, for its risks."""

    swapped = False

    def start(self) -> Carry:
        return self.begin(1)

    def step(self, step: Array, carry: Carry) -> Carry:
        run, (order, _, batch) = self.run, self.next_batch(step, carry)
        lane = run.unsteered(run.propose(_lane(carry.lanes, 0), batch), step, run.noise(step))
        return carry._replace(lanes=_stacked(lane), order=order)

    def finish(self, carry: Carry, steps: Any) -> Outcome:
        training, test = self.losses(carry, self.sample, self.unseen)
        terms = {"training": training.mean(), "test": test.mean()}
        return Outcome(terms, self.checks(carry, steps) | extremes(training, test))


class Reference(_Path):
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

    def start(self) -> Carry:
        return self.begin(2)

    def step(self, step: Array, carry: Carry) -> Carry:
        run, (order, _, batch) = self.run, self.next_batch(step, carry)
        own, normal = run.propose(_lane(carry.lanes, 0), batch), run.noise(step)
        expected = run.propose(_lane(carry.lanes, 1), run.on_all(step, batch, self.unseen))
        twin, terms = run.steering.settle(expected, own.point, jnp.ones(()), step, normal)
        lane = run.unsteered(own, step, normal)
        return carry.after(_stacked(lane, twin), order, jnp.stack([0 * terms, terms]))

    def finish(self, carry: Carry, steps: Any) -> Outcome:
        checks, weights = self.checks(carry, steps), carry.lanes.weights
        checks["unmet"] = self.run.unmet(_lane(weights, 0), weights)
        if self.setup.loss is not None:
            checks |= extremes(*self.losses(carry, self.sample))
        return Outcome({"information": carry.sums[1, 1]}, checks)


class Descending(Setup):
    """Its `learner` is a `GradientDescent`."""

    alone: ClassVar = OneRun

    def tried(self, law: Law, returns: str | None) -> Setup:
        cost = try_out(self.learner, self.n, law.example(), self.loss)
        return replace(self, sizes=Sizes(cost.held, cost.work, self.sizes.example))

    def paired(self, thorough: bool) -> type[Trial]:
        return Twins

    def usual(self) -> tuple[int, int]:
        return 640, 3

    @property
    def steps(self) -> int:
        return self.learner.steps

    @property
    def whole_path(self) -> bool:
        return self.learner.whole_path

    def stepwise(self, law: Law) -> bool:
        with self.flags():
            return is_stepwise(self.learner, self.n, law.example())

    def _learns(self, steering: str) -> bool:
        return steering == "learnt" and not self.whole_path

    def valid(self) -> Flag:
        check_shape(self.learner.noise, (self.steps,), "noise", "one for each step")
        valid = check_nonnegative(self.learner.noise, "noise")
        for name in ("clip", "noise_multiplier"):
            if (value := getattr(self.learner, name)) is not None:
                valid &= check_positive(value, name)
        return valid

    def check_steering(self, steering: str) -> None:
        last = np.arange(self.steps) == self.steps - 1
        if steering != "none" and not is_traced(self.learner._schedule):
            self.check_gains(last | (steering == "whole path"))

    def first_params(self, steering: str) -> Params:
        factors = jnp.ones(KNOTS, self.learner.noise.dtype)
        return {"factors": factors} if self._learns(steering) else {}

    def check_params(self, steering: str, params: Params) -> None:
        if self._learns(steering):
            check_params(params, self.steps)
        else:
            super().check_params(steering, params)

    def gains(self, steering: str, params: Params, steps: int | None = None) -> Any:
        noise = jnp.asarray(self.learner._schedule)
        if self._learns(steering):
            return gains_of(params, noise, np.int32(steps or self.steps))
        return (jnp.arange(self.steps) < (steps or self.steps)) * jnp.full_like(
            noise, steering != "none"
        )

    def check_gains(self, gains: Any) -> Flag:
        noise = self.learner._schedule
        if is_traced(gains, noise):
            return ((gains == 0) | (noise > 0)).all()
        check_steering(*to_numpy((gains, noise)))
        return True
