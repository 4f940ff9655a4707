"""What each kind of learner must provide: its `Setup`, and the `Trial`s that make one run of it."""

import abc
import math
from collections.abc import Callable, Hashable, Iterator
from typing import Any, ClassVar, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import Flag, float64, is_traced, namespace
from ..descent import RUN_FAULTS, STEERING_FAULTS
from ..montecarlo import (
    LOSS_SLACK,
    OUTPUT_FAULTS,
    Faults,
    Law,
    Opaque,
    Range,
    Words,
    below,
    even_part,
    excess,
    one_number,
    origin_of,
    words,
)
from ._frame import flattened

# The runs of a plain call, and those that a bound is fitted on. Neither ever report.
CALL_SEED, FIT_SEED = np.array([[0x7A11, 0], [0xF17, 0]], np.uint32)
# A model takes at least so many rows at once, if it is evaluated on all of them.
_ROWS_AT_ONCE = 2048
# A run's risk is taken on n fresh examples, and on at least so many.
_LEAST_TESTS = 64

# The message for each check of a `TrialResult`. Only some bounds need the outputs' densities.
_FAULTS = {
    **RUN_FAULTS,
    **{fault: f"has an output of the learner that {fault}" for fault in OUTPUT_FAULTS},
    "bad loss": "has a loss that is NaN or inf",
}
_DENSITY_FAULTS = {
    "singular": "has a Gaussian with a variance of 0, and so no density: use Coupling()",
    **STEERING_FAULTS,
}


class TrialResult(NamedTuple):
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
    """A learner with its loss and its sample size: all that a compiled run depends on but the data.

    Each kind of learner has a subclass. The defaults are those of a learner that gives its output
    in one call, and so has no steps, and no twin to steer.
    """

    learner: Any
    n: int = eqx.field(static=True)
    loss_function: Opaque | None = eqx.field(static=True)
    loss_range: Range | None = eqx.field(static=True)
    # Whether a sample's examples are independent, and not distinct rows.
    replace: bool = eqx.field(static=True)
    # Whether it runs with float64 enabled.
    wide: bool = eqx.field(static=True)
    sizes: Sizes = eqx.field(static=True)
    # The kind of its output, and whether an example is the losses of all the hypotheses.
    returns: str = eqx.field(static=True)
    rows_are_losses: bool = eqx.field(static=True)
    # Whether its steps hold a convolution.
    convolves: bool = eqx.field(static=True)

    # The trials of one run with no swaps: for its risks, and for its loss on every stored row.
    single_trial: ClassVar[type["Trial"]]
    table_trial: ClassVar[type["Trial"]]

    @abc.abstractmethod
    def checked(self, law: Law, returns: str | None) -> "Setup":
        """This with its sizes and its kind of output. It raises unless the parts fit together."""

    @abc.abstractmethod
    def paired_trial(self, all_terms: bool) -> type["Trial"]:
        """The trial of a run with its swaps. Unless `all_terms`, it may leave out costly ones."""

    @abc.abstractmethod
    def default_runs(self) -> tuple[int, int]:
        """The default number of runs, and of swaps in each."""

    @property
    def steps(self) -> int:
        return 0

    @property
    def loss(self) -> Any:
        return self.loss_function and self.loss_function.value

    @property
    def has_loss(self) -> bool:
        return self.loss_function is not None or self.rows_are_losses

    def flags(self) -> Any:
        """The context of the flags that the problem was built under, for all of the user's code."""
        return float64() if self.wide else jax.enable_x64(False)

    def valid(self) -> Flag:
        """Checks the learner's leaves again, as `Problem._valid` does."""
        return True

    def origin(self, law: Any) -> float:
        """What the trials take off each loss."""
        return origin_of(self.loss_range)

    def count(self, seed: Any, wanted: int) -> int:
        """How many of the runs that are wanted from a seed there can be."""
        return wanted

    @property
    def rows_at_once(self) -> int:
        return max(2 * self.n, _ROWS_AT_ONCE)

    def model_like(self, law: Law) -> Any:
        """The shapes of the learner's weights, or None if it has none."""

    def model_of(self, weights: Any) -> Any:
        """What the loss is given for these weights. It adds nothing that a sample could change."""
        return weights

    def loss_of(self, model: Any, example: Any) -> Array:
        return excess(one_number(self.loss(model, example), "loss"), self.loss_range)

    @property
    def objective_of(self) -> Callable[[Any, Any], Array] | None:
        """What training descends, as a function of a model and an example, if that is known."""


class OutsideSetup(Setup):
    """A learner whose runs are not JAX programs. It gives no weights, and no law of its output."""

    @abc.abstractmethod
    def identity(self) -> Hashable:
        """Equal only for setups whose runs are the same."""

    @abc.abstractmethod
    def results(
        self, law: Any, trial: type["Trial"], seed: Any, numbers: range, swaps: int, label: str
    ) -> Iterator[TrialResult]:
        """The runs with these numbers, in blocks. Each term is a mean over the swaps."""

    def checked(self, law: Law, returns: str | None) -> Setup:
        return self

    def default_runs(self) -> tuple[int, int]:
        return 640, 3

    @property
    def has_loss(self) -> bool:
        return True

    def checks(self, least: Any, most: Any, origin: Any) -> dict[str, Any]:
        """As `loss_checks`, from each run's extreme losses less `origin`."""
        xp, shift = namespace(least, origin), origin - origin_of(self.loss_range)
        finite = xp.isfinite(least + most + shift)
        return {"bad loss": ~finite, "below": -(least + shift), "above": most + shift}


class Trial:
    """One independent run. It is built under a trace, and its number gives all its randomness.

    A *swap* replaces one example of the sample by a fresh one. Its place and example depend only on
    the seed and on the numbers of the run and the swap, so neither blocks nor a mesh change a
    result. The run on the sample itself is the same in every kind of trial.

    Attributes:
        sample, chosen: the n examples that are trained on, and their places if they are distinct
            stored rows.
        places, examples: where each swap puts which example. The first of them changes nothing.
        unseen: fresh examples, for the test risk.
    """

    # Whether it has swaps, and so a term for each of them.
    swapped = True

    def __init__(
        self, setup: Any, law: Law, seed: Words, number: Array, swaps: Array, gains: Any
    ) -> None:
        self.setup, self.law, self.swaps, self.gains, n = setup, law, swaps, gains, setup.n
        # The numbers of a run's words are 4 i for seeds, 4 i + 1 for the sample, 4 i + 2 for the
        # other examples, and 4 i + 3 for the swaps' places. Saved results rely on them.
        # The seeds are four, and 16 is for the looks of a chain.
        swaps = jnp.concatenate([swaps[:1], swaps])
        tests = self.tests(setup) if law.sampler else min(self.tests(setup), len(law))
        own, others = jnp.arange(law.words_for(n, setup.replace)), jnp.arange(tests)
        parts = [4 * jnp.arange(4), 4 * own + 1, 4 * swaps + 2, 4 * others + 2, 4 * swaps + 3]
        bits = words(seed, number, jnp.concatenate(parts))
        seeds, sample, swapped, unseen, places = jax.lax.split(bits, [len(x) for x in parts])
        self.learner_seeds, self.draw_seed = seeds[:3], seeds[3]
        self.sample, self.chosen, fresh = law.sample(sample, n, setup.replace)
        self.examples, self.unseen = fresh.draw(swapped), fresh.survey(unseen)
        self.places = below(places, n).at[0].set(-1)

    @classmethod
    def tests(cls, setup: Any) -> int:
        """The most examples that `unseen` holds."""
        return max(setup.n, _LEAST_TESTS)

    @classmethod
    def copies(cls, setup: Any, swaps: int) -> int:
        """How many plain runs it costs as much as."""
        return 1 + swaps * cls.swapped

    def start(self) -> Any:
        return ()

    def step(self, step: Array, carry: Any) -> Any:
        return carry

    def finish(self, carry: Any, steps: Any) -> TrialResult:
        raise NotImplementedError

    def table(self, losses: Array, weights: Any, checks: dict[str, Any]) -> TrialResult:
        """The result of a `table_trial`, from its losses on all the rows."""
        trained = jnp.zeros(len(losses)).at[self.chosen].set(1)
        terms = {"losses": losses, "trained": trained, "weights": flattened(weights)}
        return TrialResult({name: x[:, None] for name, x in terms.items()}, checks)


def map_rows(function: Callable, rows: Any, most: int) -> Any:
    """`jax.vmap` over the rows, at most so many at a time."""
    count = len(jax.tree.leaves(rows)[0])
    if most > 1 and count <= most:
        return jax.vmap(function)(rows)
    return jax.lax.map(function, rows, batch_size=None if most == 1 else even_part(count, most))


def loss_checks(*losses: Array) -> dict[str, Array]:
    """The checks of losses that are measured from their range's origin."""
    flat = jax.lax.stop_gradient(jnp.concatenate([x.ravel() for x in losses]))
    finite = jnp.isfinite(flat)
    flat = jnp.where(finite, flat, flat[0])
    return {"bad loss": ~finite.all(), "below": -flat.min(), "above": flat.max()}


def find_faults(loss_range: Range | None, checks: dict[str, Any], needs: frozenset[str]) -> Faults:
    """For each way of being wrong, which runs are. `needs` may hold "density" and "floor"."""
    known = _FAULTS | (_DENSITY_FAULTS if "density" in needs else {})
    faults = {message: checks[name] > 0 for name, message in known.items() if name in checks}
    if "below" not in checks or (loss_range is None and "floor" not in needs):
        return faults
    (low, high), origin = loss_range or (0.0, math.inf), origin_of(loss_range)
    under, above, width = checks["below"], checks["above"], high - low
    slack = LOSS_SLACK * (width if math.isfinite(width) else namespace(above).abs(above))

    def fault(wrong: Any, losses: Any, rest: str) -> Faults:
        shown = losses.shape if is_traced(wrong) else f"{origin + losses[wrong.argmax()]:.8g}"
        return {f"has a loss of {shown}, {rest}": wrong}

    if loss_range is None:
        return faults | fault(under > slack, -under, "which is negative: pass loss_range=")
    hint = f"loss_range ({low:.10g}, {high:.10g}): widen the range, or clip the loss"
    faults |= fault(above > high - origin + slack, above, f"outside {hint}")
    if math.isfinite(low):
        faults |= fault(under > slack, -under, f"under {hint}")
    return faults


def is_faultless(loss_range: Range | None, checks: dict[str, Any], needs: frozenset[str]) -> Flag:
    """Whether no run has a fault, for traced checks, which cannot raise."""
    valid: Any = True
    for wrong in find_faults(loss_range, checks, needs).values():
        valid &= ~wrong.any()
    return valid
