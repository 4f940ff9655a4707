"""The host's side of a search: batches, new axes, checks, progress and Ctrl-C."""

import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from ..._core import compiled, generator_for, place, progress_bar, to_numpy
from ...certificates import Inequality, check_range
from ..drawing._examples import Examples
from ..inputs import _losses
from ..laws._prior_grid import Family
from . import _step, _warnings
from ._effort import Effort, effort_for
from ._normal_stock import noise_for
from ._step import Point, Settings, State, Tally, Task
from ._turning import times_to_turn, with_turned_inputs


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

    apply: Any
    loss: _losses.BoundedLoss | None
    inequality: Inequality
    examples: Examples
    key: Any
    optimizer: Any
    steps: int | None
    batch_size: int | None
    progress: bool | None

    def effort(self, n: int) -> Effort:
        return effort_for(n, self.examples.sampler.trace.footprint, self.steps, self.batch_size)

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
        task = Task(self.apply, self.loss, self.optimizer, self.inequality, fixed_nats is None)
        rate = 1.0 if self.optimizer else effort.rate
        numbers = Settings(effort.steps, rate, warm_up, len(rows), fixed_nats or 0.0)
        settings = place(jax.tree.map(np.float32, numbers), self.examples.mesh)
        generator = generator_for(self.key, name)
        descent = _Descent(task, settings, effort, self.examples, rows, generator)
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
        _warnings.dropped_steps(int(tally.dropped), int(tally.steps))
        return Progress(to_numpy(now.state.point), now.family, interrupted)

    def _check(self, tally: Tally) -> Tally:
        """Waits for the tally, and raises on a fault of the user's loss."""
        tally = to_numpy(tally)
        if self.loss is None or tally.steps == 0:
            return tally
        if self.examples.exact_y is None:
            check_range(_losses.range_of(self.loss), float(tally.least), float(tally.most))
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
            examples = with_turned_inputs(self.task.apply, family.centre, self.examples)
            centre, size = family.centre.merged(), self.effort.batch_size
            placed = place(dataclasses.replace(family, centre=centre), mesh)
            noise = noise or noise_for(self.task.apply, centre, examples, size, self.generator)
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
