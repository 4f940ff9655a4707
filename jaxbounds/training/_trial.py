"""What one run computes, and what can go wrong in it."""

import math
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core import namespace
from ._data import Law
from ._losses import SLACK
from ._random import Words, below, words

if TYPE_CHECKING:
    from ._problem import TrainingProblem


class Outcome(NamedTuple):
    # Numbers whose means over swaps and runs are the bounds.
    terms: dict[str, Any]
    # Numbers whose largest values show a fault.
    checks: dict[str, Any]


class Trial:
    """One independent run. It is built under a trace, and its number gives all its randomness.

    A swap's place and example depend only on the seed and on the numbers of the run and the swap,
    so neither blocks nor a mesh change a result. The first run is the same in every kind of trial.
    """

    # Whether it has swaps, and so a term for each of them.
    swapped = True

    def __init__(
        self,
        problem: "TrainingProblem",
        law: Law,
        seed: Words,
        number: Array,
        swaps: Array,
        gains: Any,
    ) -> None:
        self.problem, self.law, self.swaps, self.gains = problem, law, swaps, gains
        # The numbers of a run's words are 4 i for seeds, 4 i + 1 for the sample, 4 i + 2 for the
        # other examples, and 4 i + 3 for the swaps' places.
        lanes = jnp.concatenate([swaps[:1], swaps])
        others = lanes if self.swapped else jnp.arange(self.others())
        parts = [4 * jnp.arange(4), 4 * jnp.arange(problem.n) + 1, 4 * others + 2, 4 * lanes + 3]
        bits = words(seed, number, jnp.concatenate(parts))
        seeds, sample, fresh, places = jax.lax.split(bits, [len(part) for part in parts])
        self.learner_seeds, self.draw_seed = seeds[:3], seeds[3]
        self.sample, self.examples = law.draw(sample), law.draw(fresh)
        # The first run is a swap that changes no place.
        self.places = below(places, problem.n).at[0].set(-1)
        self.prepare()

    def others(self) -> int:
        """How many fresh examples a trial without swaps has."""
        return self.problem.n

    def prepare(self) -> None:
        """Set up what the steps share."""

    def start(self) -> Any:
        return ()

    def step(self, step: Array, carry: Any) -> Any:
        return carry

    def finish(self, carry: Any, steps: Any) -> Outcome:
        raise NotImplementedError

    def two_samples(self) -> Any:
        """The sample, stacked with an independent one."""
        return jax.tree.map(lambda *x: jnp.stack(x), self.sample, self.examples)


def extremes(*losses: Array) -> dict[str, Array]:
    flat = jax.lax.stop_gradient(jnp.concatenate([x.ravel() for x in losses]))
    finite = jnp.isfinite(flat)
    flat = jnp.where(finite, flat, flat[0])
    return {"bad loss": ~finite.all(), "below": -flat.min(), "above": flat.max()}


def crossed_gap(risks: Array) -> Array:
    """An unbiased estimate of E gen from risks[a, b], that of sample a's output on sample b."""
    return ((risks[0, 1] - risks[1, 1]) + (risks[1, 0] - risks[0, 0])) / 2


def density_terms(log_ratio: Array, divergence: Array, loss: Array | None) -> dict[str, Array]:
    """The terms of one draw from P, at which log(dP / dQ), or a path's L, is `log_ratio`."""
    variation = -jnp.expm1(-jnp.maximum(log_ratio, 0))
    terms = {"variation": variation, "divergence": divergence, "log ratio": log_ratio}
    if loss is None:
        return terms
    return terms | {"weighted": variation * jnp.maximum(loss, 0), "loss": loss}


_HINT = "lower the step size, or look for a NaN in the objective"
_FAULTS = {
    "diverged": f"diverged: its weights or their gradient hold NaN or inf; {_HINT}",
    "exploded": "diverged: its objective grew a millionfold; lower the step size",
    "bad output": "has an output of the learner that holds NaN or inf",
    "no law": "has probabilities from the learner that are negative or do not sum to 1",
    "no covariance": "has a covariance from the learner that is not symmetric positive definite",
    "bad loss": "has a loss that is NaN or inf",
}
_DENSITY_FAULTS = {
    "singular": "has a Gaussian with a variance of 0, and so no density: use Coupling()",
    "noise lost": (
        "ends with noise that is lost in the rounding of its weights, so the twin cannot be "
        "steered: raise the last step's noise, take an offset out of the weights, lower the step "
        "size if the run diverged, or use Coupling()"
    ),
    "overflow": "has a divergence that overflows: raise the noise, or use Coupling()",
}


def find_faults(
    problem: "TrainingProblem", checks: dict[str, Any], needs: frozenset[str]
) -> dict[str, Any]:
    """For each way of being wrong, which runs are. `needs` may hold "density" and "floor"."""
    known = _FAULTS | (_DENSITY_FAULTS if "density" in needs else {})
    faults = {message: checks[name] > 0 for name, message in known.items() if name in checks}
    if "below" not in checks or (problem.loss_range is None and "floor" not in needs):
        return faults
    low, high = problem.loss_range or (0.0, math.inf)
    below, above, width = checks["below"], checks["above"], high - low
    slack = SLACK * (width if math.isfinite(width) else namespace(above).abs(above))
    if problem.loss_range is None:
        return faults | {"has a negative loss, {least}: pass loss_range=": below > slack}
    outside = f"outside loss_range ({low:.10g}, {high:.10g}): widen the range, or clip the loss"
    faults["has a loss of {greatest}, " + outside] = above > high - problem._origin + slack
    if math.isfinite(low):
        faults["has a loss of {least}, " + outside] = below > slack
    return faults


def raise_faults(
    problem: "TrainingProblem", checks: dict[str, Any], needs: frozenset[str], first: int = 0
) -> None:
    """Raise for the first fault in concrete runs, which are numbered from `first`."""
    for message, wrong in find_faults(problem, checks, needs).items():
        if wrong.any():
            run = int(wrong.argmax())
            if "below" in checks:
                least, greatest = -checks["below"][run], checks["above"][run]
                message = message.format(
                    least=f"{problem._origin + least:.8g}",
                    greatest=f"{problem._origin + greatest:.8g}",
                )
            raise ValueError(f"run {first + run} {message}")
