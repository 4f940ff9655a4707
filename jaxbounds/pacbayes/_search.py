"""The search for a posterior: its stages, and the host's loop over the steps of each."""

import dataclasses
import itertools
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from .._core import (
    block_size,
    compiled,
    current_device,
    generator_for,
    place,
    progress_bar,
    seed_for,
    to_numpy,
)
from ..certificates import check_range
from . import _losses, _monte_carlo, _step
from ._coordinates import Coordinates, exact_kl
from ._eigenbasis import (
    along,
    better_axes,
    first_axes,
    times_to_turn,
    with_turned_inputs,
)
from ._examples import Examples
from ._gaussian import coordinates_of, law_of
from ._losses import range_of
from ._priors import Family, Priors, position_of
from ._step import Point, Settings, State, Tally, Task, noise_for, point_of, posterior_at
from ._structured_priors import Gains
from ._value import certified_value, fixed_nats

# The share of the steps that are dropped which earns a warning.
_MANY = 0.1


def _warn(message: str) -> None:
    frame, level, package = sys._getframe(), 1, str(Path(__file__).parent)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def dropped_steps(dropped: int, steps: int) -> None:
    if dropped > _MANY * steps:
        _warn(
            f"{dropped} of {steps} steps were dropped, because their objective or update was not "
            "finite. The certificate holds, but the posterior is poorly trained. If an array must "
            "stay positive, as a variance must, name it in Model(..., fixed=...); otherwise check "
            "the size of the features and the learning rate"
        )


def majority_class(examples: Examples, rows: np.ndarray, empirical_risk: float) -> None:
    """Warn if the model learnt next to nothing, and the features' sizes are a likely cause."""
    majority_error = 1 - np.bincount(examples.y[rows]).max() / len(rows)
    if examples.model.dtype != np.float32 or not 0 < 0.7 * majority_error <= empirical_risk:
        return
    x = examples.x.reshape(len(examples), -1)
    least, most = x.min(0).astype(np.float64), x.max(0).astype(np.float64)
    spreads, size = (most - least)[most > least], np.abs([least, most]).max()
    small = np.quantile(spreads, 0.25, method="lower") if len(spreads) else size
    if size > 100 * small:
        _warn(
            f"the model does little better than the majority class, and the features are of very "
            f"unlike size: some reach {size:.3g}, and others vary by {small:.3g}. Standardize "
            "them with known units, or with statistics of rows that are not certified"
        )


# An accelerator takes about as long over a wide step as over a narrow one.
_WIDER = 4
# A model that holds more numbers than this for one example, as a convolutional one does, has its
# steps halved on a CPU, at most twice, while the whole search would hold more than `_WORK`.
_COSTLY, _WORK = 2**14, 1.2e10
# The coordinates are in units of the prior's deviation, so one rate serves every model.
_RATE = 0.1


class Effort(NamedTuple):
    """The size of a search.

    Attributes:
        rate: The default optimizer's greatest learning rate.
        between_checks: How many steps the device may run before the host waits for it.
    """

    steps: int
    batch_size: int
    rate: float
    between_checks: int


def effort_for(n: int, footprint: int, steps: int | None, batch_size: int | None) -> Effort:
    """By default 160 passes: the noise left in the KL is then a steady share of it."""
    count, size = 40 * math.sqrt(n), min(max(64, 2 ** round(math.log2(4 * math.sqrt(n)))), 1024)
    if not (on_cpu := current_device().platform == "cpu"):
        count, size = count / _WIDER, min(size * _WIDER, block_size(footprint))
    elif footprint > _COSTLY:
        halvings = math.ceil(math.log2(count * size * footprint / _WORK))
        size //= 2 ** min(max(halvings, 0), 2)
    steps = max(300, round(count)) if steps is None else steps
    size = min(n, batch_size or size)
    # It follows the batch's noise, but a short run must still be able to move ten deviations.
    rate = max(_RATE * math.sqrt(size / 1024), 20 / max(steps, 100))
    return Effort(steps, size, rate, between_checks=1 if on_cpu else 64)


class Progress(NamedTuple):
    """Where a search stands. The family's centre has the posterior's axes."""

    point: Point
    family: Family
    interrupted: bool = False


class _Standing(NamedTuple):
    """A state with its family, so that Ctrl-C never leaves a point beside the axes of another."""

    state: State
    family: Family


Turn = Callable[[Progress], Progress]


@dataclasses.dataclass(frozen=True)
class Search:
    """The user's choices for a search, with None where the default applies."""

    examples: Examples
    key: Any
    optimizer: Any
    steps: int | None
    batch_size: int | None
    progress: bool | None

    def effort(self, n: int) -> Effort:
        return effort_for(n, self.examples.model.footprint, self.steps, self.batch_size)

    def run(
        self,
        name: str,
        start: Progress,
        rows: np.ndarray,
        fixed_nats: float | None,
        *,
        turn: Turn | None = None,
        warm_up: bool = False,
    ) -> Progress:
        """The last point. With no `fixed_nats` it only fits the means, as for a learnt prior.

        `turn` gives the posterior new axes.
        """
        effort = self.effort(len(rows))
        examples = dataclasses.replace(self.examples, model=self.examples.model.for_search)
        task = Task(examples.model, examples.loss, self.optimizer, fixed_nats is None)
        rate = 1.0 if self.optimizer else effort.rate
        numbers = Settings(effort.steps, rate, warm_up, len(rows), fixed_nats or 0.0)
        settings = place(jax.tree.map(np.float32, numbers), self.examples.mesh)
        generator = generator_for(self.key, name)
        descent = _Descent(task, settings, effort, examples, rows, generator)
        now, earlier, interrupted = _Standing(State(start.point), start.family), Tally(), False
        # A search may use TF32, since it only proposes a posterior.
        with (
            jax.default_matmul_precision("default"),
            progress_bar(effort.steps, name, self.progress) as bar,
        ):
            try:
                for count, standing in enumerate(descent.standings(now, turn)):
                    now = standing
                    # Reading an earlier tally lets the device work while the next batch is made.
                    if count % effort.between_checks == 0:
                        self._check(earlier)
                        earlier = now.state.tally
                    bar.update()
            except KeyboardInterrupt:
                interrupted = True
        tally = self._check(now.state.tally)
        dropped_steps(int(tally.dropped), int(tally.steps))
        return Progress(to_numpy(now.state.point), now.family, interrupted)

    def _check(self, tally: Tally) -> Tally:
        """Waits for the tally, and raises on a fault of the user's loss."""
        tally = to_numpy(tally)
        if self.examples.loss is None or tally.steps == 0:
            return tally
        if self.examples.exact_y is None:
            check_range(_losses.range_of(self.examples.loss), float(tally.least), float(tally.most))
        if tally.undefined:
            raise ValueError(
                "the loss or its surrogate is NaN where the model's outputs are finite: check "
                "that the labels count from 0, and that no log or root meets a negative number"
            )
        return tally


@dataclasses.dataclass(frozen=True)
class _Descent:
    """One search, as stretches of steps. Within a stretch the posterior keeps its axes."""

    task: Task
    settings: Settings
    effort: Effort
    examples: Examples
    rows: np.ndarray
    generator: np.random.Generator

    def standings(self, now: _Standing, turn: Turn | None) -> Iterator[_Standing]:
        """Where the search stands after each step."""
        steps, mesh = self.effort.steps, self.examples.mesh
        once = turn is None or self.task.remembers(now.state.point)
        times = (0.0,) if once else times_to_turn(now.family.centre)
        batches, noise = self._shuffled(), None
        advance = compiled(_step.step, runs=max(steps, 300))
        for first, last in itertools.pairwise(sorted({int(steps * x) for x in (*times, 1)})):
            state, family = now if turn is None else self._turned(now, turn)
            if first == 0:
                state = place(compiled(_step.first_state, runs=1)(self.task, state.point), mesh)
            examples = with_turned_inputs(family.centre, self.examples)
            centre, size = family.centre.merged(), self.effort.batch_size
            placed = place(dataclasses.replace(family, centre=centre), mesh)
            noise = noise or noise_for(centre, examples, size, self.generator)
            for rows in itertools.islice(batches, last - first):
                drawn = examples.batch(rows, size), noise.moved(self.generator)
                state = advance(self.task, self.settings, state, placed, *drawn)
                yield (now := _Standing(state, family))

    def _turned(self, now: _Standing, turn: Turn) -> _Standing:
        point, family, _ = turn(Progress(to_numpy(now.state.point), now.family))
        return _Standing(now.state._replace(point=place(point, self.examples.mesh)), family)

    def _shuffled(self) -> Iterator[np.ndarray]:
        size = self.effort.batch_size
        while True:
            order = self.generator.permutation(self.rows)
            for start in range(0, len(order) - size + 1, size):
                yield order[start : start + size]


# The steps that choose a prior's structure, as a share of those that train the posterior.
_STRUCTURE_STEPS = 0.2


class Candidate(NamedTuple):
    """A posterior, and the grid point of its prior."""

    posterior: Coordinates
    indices: np.ndarray


class Plan(NamedTuple):
    """The priors, and what the search starts from.

    Attributes:
        first: A posterior to go on from.
        weights: The model's own random arrays, to centre the first posterior on.
        gains: The parameters of the prior's structure that are still to be chosen.
    """

    priors: Priors
    first: Candidate | None = None
    weights: Any = None
    gains: Gains | None = None


def train(
    search: Search, plan: Plan, certified: np.ndarray, delta: float, correlated: bool
) -> tuple[Priors, list[Candidate], bool]:
    """The priors, the posteriors worth evaluating, and whether the user interrupted."""
    priors, first, pilot, interrupted = plan.priors, plan.first, None, False
    rows, held_out = np.flatnonzero(certified), np.flatnonzero(~certified)
    informed = priors.supplied or len(held_out) > 0
    if plan.gains is not None:
        seen = held_out if len(held_out) else rows
        priors, pilot, interrupted = _choose_structure(search, priors, plan.gains, seen, delta)
        priors = dataclasses.replace(priors, structures=1) if len(held_out) else priors
    if plan.weights is not None:
        first = Candidate(_around(coordinates_of(priors.centre), plan.weights), priors.origin)
    if not priors.fitted and not interrupted:
        priors, interrupted = _learn_prior(search, priors, held_out)
        first = pilot = None
    # The search is noisy and may end worse than it began, or than an informed prior as it stands.
    candidates = [] if first is None else [first]
    if informed:
        candidates.append(Candidate(priors.at(priors.narrowest), priors.narrowest))
    start = first or pilot or Candidate(priors.at(priors.origin), priors.origin)
    if interrupted:
        return priors, candidates or [start], True
    nats = fixed_nats(len(rows), priors.count, delta)
    warm_up = not informed and pilot is None
    last, interrupted = _train_posterior(search, priors, start, rows, nats, correlated, warm_up)
    return priors, [last, *candidates], interrupted


def _on_grid(found: Progress) -> Candidate:
    indices = found.family.snap(found.point.position, np).astype(int)
    point = found.point._replace(position=position_of(indices))
    return Candidate(posterior_at(point, found.family, np), indices)


def _choose_structure(
    search: Search, priors: Priors, gains: Gains, rows: np.ndarray, delta: float
) -> tuple[Priors, Candidate, bool]:
    """A short search with a diagonal posterior, in which the structure's parameters move too."""
    family, (low, high) = priors.family(), np.array(gains.grids, np.float32).T
    family = dataclasses.replace(
        family, low=np.append(family.low, low), high=np.append(family.high, high), structure=gains
    )
    priors = dataclasses.replace(priors, structures=math.prod(map(int, high - low + 1)))
    origin = np.zeros(len(family.low), np.float32)
    steps = math.ceil(_STRUCTURE_STEPS * search.effort(len(rows)).steps)
    # The user's optimizer may have a schedule for the full number of steps.
    short = dataclasses.replace(search, steps=steps, optimizer=None)
    start = Progress(point_of(family.at(origin, np), family, origin), family)
    nats = fixed_nats(len(rows), priors.count, delta)
    found = short.run("choosing the prior", start, rows, nats, warm_up=not priors.supplied)
    posterior, indices = _on_grid(found)
    position = position_of(indices)
    centre = gains.trimmed(gains(family.centre, position, np), position).on_host(np.float32)
    priors = dataclasses.replace(priors, centre=law_of(centre), structure=gains.describe(position))
    pilot = Candidate(gains.trimmed(posterior, position), indices[: -len(low)])
    return priors, pilot, found.interrupted


def _around(centre: Coordinates, weights: Any) -> Coordinates:
    """The centre's deviations around the nearest weights that the prior allows."""
    pairs = zip(weights, centre.axes, strict=True)
    means = [x if axes is None else axes.project(x.astype(float), np)[0] for x, axes in pairs]
    return centre.replace(means=means).on_host(np.float32)


def _learn_prior(search: Search, priors: Priors, rows: np.ndarray) -> tuple[Priors, bool]:
    family = priors.family()
    start = Progress(point_of(family.centre, family, position_of(priors.origin)), family)
    found = search.run("learning the prior", start, rows, None)
    centre = family.centre.replace(means=posterior_at(found.point, family, np).means)
    fitted = dataclasses.replace(priors, centre=law_of(centre), fitted=not found.interrupted)
    return fitted, found.interrupted


def _train_posterior(
    search: Search,
    priors: Priors,
    start: Candidate,
    rows: np.ndarray,
    nats: float,
    correlated: bool,
    warm_up: bool,
) -> tuple[Candidate, bool]:
    plain, generator = priors.family(), generator_for(search.key, "turning")

    def onto(axes: Any, posterior: Coordinates, position: np.ndarray) -> Progress:
        family = dataclasses.replace(plain, centre=along(plain.centre, axes))
        return Progress(point_of(along(posterior, axes), family, position), family)

    def turn(now: Progress) -> Progress:
        posterior = posterior_at(now.point, now.family, np)
        examples = dataclasses.replace(search.examples, model=search.examples.model.for_search)
        axes = better_axes(posterior, examples, rows, generator)
        return onto(axes, posterior, now.point.position)

    axes = start.posterior.axes
    if _is_turned(axes, plain.centre.axes):
        correlated = True
    elif correlated:
        axes, _ = first_axes(plain.centre, search.examples.model.layers)
        correlated = _is_turned(axes, plain.centre.axes)
    first = onto(axes, start.posterior, position_of(start.indices))
    turning = turn if correlated else None
    found = search.run("training", first, rows, nats, turn=turning, warm_up=warm_up)
    return _on_grid(found), found.interrupted


def _is_turned(axes: Any, plain: Any) -> bool:
    def sides(each: Any) -> list:
        return [getattr(x, side, None) for x in each for side in ("inputs", "outputs")]

    return not all(map(np.array_equal, sides(axes), sides(plain)))


def best(
    search: Search,
    priors: Priors,
    candidates: list[Candidate],
    rows: np.ndarray,
    delta: float,
    draws: int | None,
) -> Candidate:
    """The candidate that looks best on draws of its own, which the certificate will not use."""
    if len(candidates) == 1:
        return candidates[0]
    kls = [exact_kl(posterior, priors.at(indices)) for posterior, indices in candidates]
    nats = kls[0] + fixed_nats(len(rows), priors.count, delta)
    plan = _monte_carlo.plan_draws(
        search.examples.model, candidates[0].posterior, len(rows), nats, delta, draws
    )
    plan = plan._replace(each=min(4, plan.each))
    seed, values = seed_for(search.key, "choosing"), []
    for (posterior, _), kl in zip(candidates, kls, strict=True):
        task = (posterior, search.examples, rows, seed)
        value, _ = certified_value(
            empirical_risk=_monte_carlo.mean_loss(*task, draws=plan, progress=search.progress),
            loss_range=range_of(search.examples.loss),
            independent_draws=plan.independent(len(rows)),
            n=len(rows),
            kl=kl,
            prior_candidates=priors.count,
            delta=delta,
        )
        values.append(value)
    return candidates[int(np.argmin(values))]
