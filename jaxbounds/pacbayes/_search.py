"""The search for a posterior: a prior's structure, a learnt prior, and then the posterior.

Each stage is one descent, for which the host makes the batches, finds new axes and sees Ctrl-C.
The posterior may be anything. A certificate rests on two things here: the prior's mean is learnt on
held-out rows only, and every other choice of the prior is one that `Priors` counts.
"""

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
    LOOP_TRIPS,
    block_size,
    compiled,
    current_device,
    generator_for,
    place,
    progress_bar,
    to_numpy,
)
from ..certificates import Units, check_range
from . import _step
from ._aim import Goal
from ._coordinates import Coordinates, sides_of
from ._eigenbasis import along, better_axes, first_axes, times_to_rotate, with_rotated_inputs
from ._examples import Examples
from ._formulas import fixed_nats
from ._gaussian import coordinates_of, law_of
from ._losses import BoundedLoss, range_of
from ._priors import PriorGrid, Priors, position_of
from ._reference import first_index
from ._step import Point, Stage, State, Tally, point_of, posterior_at
from ._structured_priors import Spectrum
from ._unbounded import count_limits

# An accelerator takes about as long over a wide step as over a narrow one.
_WIDER = 4
# A model that holds more numbers than this for one example, as a convolutional one does, has its
# batches halved on a CPU, at most twice, while the whole search would hold more than `_WORK`.
_COSTLY, _WORK = 2**14, 1.2e10
# The coordinates are in units of the prior's deviation, so one rate serves every model.
_RATE = 0.1
# The steps that choose a prior's structure, as a share of those that train the posterior.
_STRUCTURE_STEPS = 0.2
# The most steps in one call to the device, and on a CPU the most bytes that they touch.
_MOST_AT_ONCE, _CALL = 32, 2**23
# The share of the steps that are dropped which earns a warning.
_MANY = 0.1


class Candidate(NamedTuple):
    """A posterior, the grid point of its prior, and that of any mixture or radius."""

    posterior: Coordinates
    indices: np.ndarray
    limit: int | None = None


class Plan(NamedTuple):
    """The priors, and what the search starts from.

    Attributes:
        first: A posterior to go on from.
        weights: The model's own random arrays, to centre the first posterior on.
        spectrum: The parameters of the prior's structure that are still to be chosen.
    """

    priors: Priors
    first: Candidate | None = None
    weights: Any = None
    spectrum: Spectrum | None = None


class _Iterate(NamedTuple):
    """A state with its grid, whose centre has the axes that the point is written in.

    They change together, so that Ctrl-C never leaves a point beside the axes of another.
    """

    state: State
    grid: PriorGrid

    @property
    def point(self) -> Point:
        return to_numpy(self.state.point)

    def on_grid(self) -> Candidate:
        indices = self.grid.snap(self.point.position, np).astype(int)
        point = self.point._replace(position=position_of(indices))
        index = self.state.aim and to_numpy(self.state.aim.settings.index)
        limit = None if index is None else round(float(index))
        return Candidate(posterior_at(point, self.grid, np), indices, limit)


@dataclasses.dataclass
class Search:
    """The user's choices for a search, with None where the default applies."""

    examples: Examples
    key: Any
    delta: float
    optimizer: Any
    steps: int | None
    batch_size: int | None
    progress: bool | None
    interrupted: bool = False

    def size(self, n: int) -> tuple[int, int]:
        """The steps and the batch size for n rows.

        By default they make 160 passes: the noise left in the KL is then a steady share of it.
        """
        count, size = 40 * math.sqrt(n), min(max(64, 2 ** round(math.log2(4 * math.sqrt(n)))), 1024)
        footprint = self.examples.model.footprint
        if current_device().platform != "cpu":
            count, size = count / _WIDER, min(size * _WIDER, block_size(footprint))
        elif footprint > _COSTLY:
            halvings = math.ceil(math.log2(count * size * footprint / _WORK))
            size //= 2 ** min(max(halvings, 0), 2)
        steps = max(300, round(count)) if self.steps is None else self.steps
        return steps, min(n, self.batch_size or size)

    def limited(self, candidate: Candidate, rows: np.ndarray) -> Candidate:
        """The candidate with a mixture or a radius, if the loss needs one and it has none yet."""
        if candidate.limit is not None:
            return candidate
        return candidate._replace(limit=first_index(self.examples, candidate.posterior, rows))

    def stage(
        self, rows: np.ndarray, start: Candidate, priors: int | None, warm_up: bool = False
    ) -> Stage:
        """A descent on these rows: on their certificate with so many priors, or else their loss."""
        (steps, size), limit = self.size(len(rows)), self.limited(start, rows).limit
        examples, units = self.examples.at(limit), self.examples.units.take(rows)
        # It follows the batch's noise, but a short run must still be able to move ten deviations.
        rate = 1 if self.optimizer else max(_RATE * math.sqrt(size / 1024), 20 / max(steps, 100))
        n = [len(units.sizes(part)) for part in units.claimed()] or [len(units)]
        choices = (priors or 1) * len(n) * count_limits(examples.loss, limit)
        nats = [fixed_nats(count, choices, self.delta) for count in n]
        # Beside an offset, float32 shows only the loss's slope.
        blurred = isinstance(examples.loss, BoundedLoss) and examples.exact_y is not None
        bets = priors is not None and not (examples.are_coins or blurred)
        goal = Goal(examples.loss, bets, *(np.asarray(x, np.float32) for x in (n, nats, steps)))
        numbers = np.float32(rate), np.float32(warm_up)
        stage = Stage(examples.model.for_search, goal, self.optimizer, priors is None, *numbers)
        return place(stage, examples.mesh)

    def descend(
        self, name: str, stage: Stage, now: _Iterate, rows: np.ndarray, rotate: Any = None
    ) -> _Iterate:
        """The last iterate. `rotate(iterate, examples)` gives the posterior new axes."""
        iterates = self._iterates(stage, now, rows, rotate, generator_for(self.key, name))
        # The host waits for an accelerator only now and then.
        between_checks = 1 if current_device().platform == "cpu" else 64
        unchecked, earlier = between_checks, Tally()
        # A search may use TF32, since it only proposes a posterior.
        with (
            jax.default_matmul_precision(stage.model.precision),
            progress_bar(self.size(len(rows))[0], name, self.progress) as bar,
        ):
            try:
                for count, iterate in iterates:
                    now = iterate
                    # Reading an earlier tally lets the device work while the next batch is made.
                    if (unchecked := unchecked + count) >= between_checks:
                        self._check(earlier)
                        unchecked, earlier = 0, now.state.tally
                    bar.update(count)
            except KeyboardInterrupt:
                self.interrupted = True
        _warn_of_dropped_steps(self._check(now.state.tally))
        return now

    def _iterates(
        self,
        stage: Stage,
        now: _Iterate,
        rows: np.ndarray,
        rotate: Callable[[_Iterate, Examples], _Iterate] | None,
        generator: np.random.Generator,
    ) -> Iterator[tuple[int, _Iterate]]:
        """Each call's number of steps, and the iterate after it.

        Within a stretch of steps the posterior keeps its axes.
        """
        (steps, size), mesh = self.size(len(rows)), self.examples.mesh
        examples = dataclasses.replace(self.examples, model=stage.model, loss=stage.goal.loss)
        once = rotate is None or _step.keeps_point(self.optimizer, now.state.point)
        times = (0.0,) if once else times_to_rotate(now.grid.centre)
        batches, buffer = _batches(examples.units, rows, size, generator), None
        # A user's optimizer may change the dtypes of its state, which a compiled loop forbids.
        at_once = 1 if self.optimizer else _steps_at_once(examples, size, now.state.point)
        advance = compiled(_step.advance, runs=max(steps, 300) / (LOOP_TRIPS if at_once > 1 else 1))
        for first, last in itertools.pairwise(sorted({int(steps * x) for x in (*times, 1)})):
            state, grid = now if rotate is None else rotate(now, examples)
            if first == 0:
                state = compiled(_step.first_state)(self.optimizer, stage.goal, state.point)
                state = place(state, mesh)
            centre, stretch = grid.centre.merged(), with_rotated_inputs(grid.centre, examples)
            placed = place(dataclasses.replace(grid, centre=centre), mesh)
            buffer = buffer or _step.normal_buffer(centre, examples, size, generator)
            for done in range(first, last, at_once):
                count = min(at_once, last - done)
                drawn = [(*next(batches), buffer.moved(generator).start) for _ in range(count)]
                drawn += drawn[-1:] * (at_once - count)
                chosen, tags, starts = jax.tree.map(lambda *x: np.stack(x, -1).ravel(), *drawn)
                batch = stretch.batch(chosen, size, at_once, tags=tags)
                normals = buffer._replace(start=starts)
                state = advance(stage, state, placed, batch, normals, np.int32(count))
                yield count, (now := _Iterate(state, grid))

    def _check(self, tally: Tally) -> Tally:
        """Waits for the tally, and raises on a fault of the user's loss."""
        tally, loss = to_numpy(tally), self.examples.loss
        if loss is None or tally.steps == 0:
            return tally
        if isinstance(loss, BoundedLoss) and self.examples.exact_y is None:
            check_range(range_of(loss), float(tally.least), float(tally.most))
        if tally.undefined:
            raise ValueError(
                "the loss or its surrogate is NaN where the model's outputs are finite: check "
                "that the labels count from 0, and that no log or root meets a negative number"
            )
        return tally


def _steps_at_once(examples: Examples, size: int, point: Point) -> int:
    """How many steps one call takes. A small one is quicker than the call that would start it."""
    if examples.model.is_slow_in_loops:
        return 1
    each, weights = examples.model.footprint + examples.x[0].size, sum(map(np.size, point.shifts))
    return min(block_size(4 * (size * each + weights), on_cpu=_CALL), _MOST_AT_ONCE)


def _batches(
    units: Units, rows: np.ndarray, size: int, generator: np.random.Generator
) -> Iterator[tuple[np.ndarray, np.ndarray | None]]:
    """Batches of rows, with the number of the part that each was drawn for if there are parts.

    Each part is as likely as any other, and within it each group.
    """
    units = units.take(rows)
    while units.groups is None and units.parts is None:
        order = generator.permutation(rows)
        for start in range(0, len(order) - size + 1, size):
            yield order[start : start + size], None
    parts = [generator.permutation(x) for x in units.claimed() or [np.arange(len(rows))]]
    members, ends = (
        rows[np.concatenate(parts)],
        np.cumsum(np.concatenate([*map(units.weights, parts)])),
    )
    tags = np.repeat(np.arange(len(parts)), [*map(len, parts)])
    while True:
        # One draw from each of equal stretches, so that the parts' counts hardly vary.
        points = (np.arange(size) + generator.random(size)) / size * ends[-1]
        drawn = np.searchsorted(ends, points).clip(max=len(ends) - 1)
        yield members[drawn], tags[drawn]


def train(
    search: Search, plan: Plan, certified: np.ndarray, correlated: bool
) -> tuple[Priors, list[Candidate]]:
    """The priors, and the posteriors that are worth evaluating."""
    # The pilot is the posterior of the short descent that chooses a prior's structure.
    priors, first, pilot = plan.priors, plan.first, None
    rows, held_out = np.flatnonzero(certified), np.flatnonzero(~certified)
    informed = priors.supplied or len(held_out) > 0
    if plan.spectrum is not None:
        seen = held_out if len(held_out) else rows
        priors, pilot = _choose_structure(search, priors, plan.spectrum, seen)
        priors = dataclasses.replace(priors, structures=1) if len(held_out) else priors
    if plan.weights is not None:
        first = Candidate(_around(coordinates_of(priors.centre), plan.weights), priors.origin)
    if not priors.fitted and not search.interrupted:
        priors, first, pilot = _learn_prior(search, priors, held_out), None, None
    # The search is noisy and may end worse than it began, or than an informed prior as it stands.
    candidates = [] if first is None else [first]
    if informed:
        candidates.append(Candidate(priors.at(priors.narrowest), priors.narrowest))
    start = first or pilot or _origin_of(priors)
    if search.interrupted:
        return priors, [search.limited(x, rows) for x in candidates or [start]]
    stage = search.stage(rows, start, priors.count, warm_up=not informed and pilot is None)
    last = _train_posterior(search, stage, priors.grid(), start, rows, correlated)
    return priors, [search.limited(x, rows) for x in (last, *candidates)]


def _origin_of(priors: Priors) -> Candidate:
    return Candidate(priors.at(priors.origin), priors.origin)


def _at_origin(grid: PriorGrid) -> _Iterate:
    """A posterior that equals the prior at the grid's origin."""
    origin = np.zeros(len(grid.low), np.float32)
    return _Iterate(State(point_of(grid.at(origin, np), grid, origin)), grid)


def _choose_structure(
    search: Search, priors: Priors, spectrum: Spectrum, rows: np.ndarray
) -> tuple[Priors, Candidate]:
    """A short descent with a diagonal posterior, in which the structure's parameters move too."""
    grid, (low, high) = priors.grid(), np.array(spectrum.ranges, np.float32).T
    grid = dataclasses.replace(
        grid, low=np.append(grid.low, low), high=np.append(grid.high, high), structure=spectrum
    )
    priors = dataclasses.replace(priors, structures=math.prod(map(int, high - low + 1)))
    steps = math.ceil(_STRUCTURE_STEPS * search.size(len(rows))[0])
    # The user's optimizer may have a schedule for the full number of steps.
    short = dataclasses.replace(search, steps=steps, optimizer=None)
    stage = short.stage(rows, _origin_of(priors), priors.count, warm_up=not priors.supplied)
    found = short.descend("choosing the prior", stage, _at_origin(grid), rows)
    search.interrupted = short.interrupted
    posterior, indices, _ = found.on_grid()
    position = position_of(indices)
    centre = spectrum.trimmed(spectrum(grid.centre, position, np), position).on_host(np.float32)
    structure = spectrum.describe(position)
    priors = dataclasses.replace(priors, centre=law_of(centre), structure=structure)
    return priors, Candidate(spectrum.trimmed(posterior, position), indices[: -len(low)])


def _around(centre: Coordinates, weights: Any) -> Coordinates:
    """The centre's deviations around the nearest weights that the prior allows."""
    pairs = zip(weights, centre.axes, strict=True)
    means = [x if axes is None else axes.project(x.astype(float), np)[0] for x, axes in pairs]
    return centre.replace(means=means).on_host(np.float32)


def _learn_prior(search: Search, priors: Priors, rows: np.ndarray) -> Priors:
    grid, stage = priors.grid(), search.stage(rows, _origin_of(priors), None)
    found = search.descend("learning the prior", stage, _at_origin(grid), rows)
    centre = grid.centre.replace(means=posterior_at(found.point, grid, np).means)
    return dataclasses.replace(priors, centre=law_of(centre), fitted=not search.interrupted)


def _train_posterior(
    search: Search,
    stage: Stage,
    plain: PriorGrid,
    start: Candidate,
    rows: np.ndarray,
    correlated: bool,
) -> Candidate:
    generator = generator_for(search.key, "turning")

    def onto(axes: Any, posterior: Coordinates, position: np.ndarray) -> tuple[Point, PriorGrid]:
        grid = dataclasses.replace(plain, centre=along(plain.centre, axes))
        return point_of(along(posterior, axes), grid, position), grid

    def rotate(now: _Iterate, examples: Examples) -> _Iterate:
        posterior = posterior_at(now.point, now.grid, np)
        axes = better_axes(posterior, examples, rows, generator, math.prod(search.size(len(rows))))
        point, grid = onto(axes, posterior, now.point.position)
        return _Iterate(now.state._replace(point=place(point, examples.mesh)), grid)

    axes = start.posterior.axes
    if correlated and not _is_rotated(axes, plain.centre.axes):
        axes, _ = first_axes(plain.centre, search.examples.model.layers)
    point, grid = onto(axes, start.posterior, position_of(start.indices))
    rotation = rotate if _is_rotated(axes, plain.centre.axes) else None
    return search.descend("training", stage, _Iterate(State(point), grid), rows, rotation).on_grid()


def _is_rotated(axes: Any, plain: Any) -> bool:
    ours, theirs = ([side for x in each for side in sides_of(x)] for each in (axes, plain))
    return not all(map(np.array_equal, ours, theirs))


def _warn_of_dropped_steps(tally: Tally) -> None:
    if tally.dropped > _MANY * tally.steps:
        _warn(
            f"{tally.dropped} of {tally.steps} steps were dropped, because their objective or "
            "update was not finite. The certificate holds, but the posterior is poorly trained. If "
            "an array must stay positive, as a variance must, name it in Model(..., fixed=...); "
            "otherwise check the size of the features and the learning rate"
        )


def warn_of_majority_class(examples: Examples, rows: np.ndarray, empirical_risk: float) -> None:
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


def _warn(message: str) -> None:
    """Warn at the line of the user's call."""
    frame, level, package = sys._getframe(), 1, str(Path(__file__).parent)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(package):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)
