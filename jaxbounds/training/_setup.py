"""What is trained, and what one run of it computes."""

import abc
import math
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core import Flag, float64
from ..bounds import Params, check_shapes
from ..montecarlo import Law, Opaque, Range, Words, below, words

# A run's risk is taken on n fresh examples, and on at least so many.
_LEAST_TESTS = 64


class Outcome(NamedTuple):
    # Numbers whose means over swaps and runs are the bounds. Swaps are along the last axis.
    terms: dict[str, Any]
    # Numbers whose largest values show a fault.
    checks: dict[str, Any]


class Sizes(NamedTuple):
    # The entries that one run holds, the multiplications in one step, and an example's entries.
    held: int
    work: int
    example: int


class Setup(eqx.Module):
    """A learner with its loss and its sample size. Each kind of learner has a subclass.

    The defaults are those of a learner that gives its output in one call, and so has no twin to
    steer. `steering` is "none", "learnt" or "whole path".
    """

    learner: Any
    n: int = eqx.field(static=True)
    loss_function: Opaque | None = eqx.field(static=True, default=None)
    loss_range: Range | None = eqx.field(static=True, default=None)
    # Whether a sample's examples are independent, and not distinct rows.
    replace: bool = eqx.field(static=True, default=True)
    # Whether it runs with float64 enabled.
    wide: bool = eqx.field(static=True, default=False)
    sizes: Sizes = eqx.field(static=True, default=Sizes(0, 0, 0))
    # The kind of its output, and whether an example is the losses of all the hypotheses.
    returns: str = eqx.field(static=True, default="weights")
    rows_are_losses: bool = eqx.field(static=True, default=False)

    # The trial of one run with no twin.
    alone: ClassVar[type["Trial"]]

    @abc.abstractmethod
    def tried(self, law: Law, returns: str | None) -> "Setup":
        """This with its sizes and its kind of output. It raises unless the parts fit together."""

    @abc.abstractmethod
    def paired(self, thorough: bool) -> type["Trial"]:
        """The trial of a run with its swaps. Unless `thorough`, it may leave out costly terms."""

    @abc.abstractmethod
    def usual(self) -> tuple[int, int]:
        """The default runs, and swaps in each."""

    @property
    def steps(self) -> int:
        return 0

    @property
    def loss(self) -> Any:
        return self.loss_function and self.loss_function.value

    @property
    def has_loss(self) -> bool:
        return self.loss_function is not None or self.rows_are_losses

    @property
    def width(self) -> float:
        return self.loss_range[1] - self.loss_range[0] if self.loss_range else math.inf

    @property
    def whole_path(self) -> bool:
        """Whether its twins can only be steered with gains of 1."""
        return False

    def flags(self) -> Any:
        """The context of the flags that the problem was built under, for all of the user's code."""
        return float64() if self.wide else jax.enable_x64(False)

    def stepwise(self, law: Law) -> bool:
        """Whether its steps are much faster outside a compiled loop."""
        return False

    def valid(self) -> Flag:
        """Checks the learner's leaves again, as `Problem._valid` does."""
        return True

    def check_steering(self, steering: str) -> None:
        """Raise ValueError if its twins cannot be steered in this way."""
        if steering == "whole path":
            raise ValueError("this bound follows a path, so the learner must be GradientDescent")

    def first_params(self, steering: str) -> Params:
        return {}

    def check_params(self, steering: str, params: Params) -> None:
        check_shapes(params, {})

    def gains(self, steering: str, params: Params, steps: int | None = None) -> Any:
        """The gains of a run that stops after `steps`, or None."""
        return None

    def check_gains(self, gains: Any) -> Flag:
        """Whether the gains are allowed. Concrete ones that are not raise ValueError."""
        return True


class Trial:
    """One independent run. It is built under a trace, and its number gives all its randomness.

    A swap's place and example depend only on the seed and on the numbers of the run and the swap,
    so neither blocks nor a mesh change a result. The first run is the same in every kind of trial.
    """

    # Whether it has swaps, and so a term for each of them.
    swapped = True

    def __init__(
        self, setup: Any, law: Law, seed: Words, number: Array, swaps: Array, gains: Any
    ) -> None:
        self.setup, self.law, self.swaps, self.gains = setup, law, swaps, gains
        self.draw(seed, number)
        self.prepare()

    @classmethod
    def tests(cls, setup: Any) -> int:
        """The most examples that `unseen` holds."""
        return max(setup.n, _LEAST_TESTS)

    @classmethod
    def copies(cls, setup: Any, swaps: int) -> int:
        """How many plain runs it costs as much as."""
        return 1 + swaps * cls.swapped

    def draw(self, seed: Words, number: Array) -> None:
        """Set the sample, the swaps' examples and places, and `unseen`, which the sample is not."""
        n, replace = self.setup.n, self.setup.replace
        # The numbers of a run's words are 4 i for seeds, 4 i + 1 for the sample, 4 i + 2 for the
        # other examples, and 4 i + 3 for the swaps' places. Saved results rely on them.
        lanes = jnp.concatenate([self.swaps[:1], self.swaps])
        own, others = jnp.arange(self.law.words_for(n, replace)), jnp.arange(self.tests(self.setup))
        parts = [4 * jnp.arange(4), 4 * own + 1, 4 * lanes + 2, 4 * others + 2, 4 * lanes + 3]
        bits = words(seed, number, jnp.concatenate(parts))
        seeds, sample, swapped, unseen, places = jax.lax.split(bits, [len(x) for x in parts])
        self.learner_seeds, self.draw_seed = seeds[:3], seeds[3]
        self.sample, fresh = self.law.sample(sample, n, replace)
        self.examples, self.unseen = fresh.draw(swapped), fresh.survey(unseen)
        # The first run is a swap that changes no place.
        self.places = below(places, n).at[0].set(-1)

    def prepare(self) -> None:
        """Set up what the steps share."""

    def start(self) -> Any:
        return ()

    def step(self, step: Array, carry: Any) -> Any:
        return carry

    def finish(self, carry: Any, steps: Any) -> Outcome:
        raise NotImplementedError
