"""The search alone, as a pure function."""

import dataclasses
import warnings
from typing import Any

import equinox as eqx
import jax
import numpy as np
from jaxtyping import Array

from .._core import (
    LOOP_TRIPS,
    block_size,
    cast,
    check_interrupt,
    compiled,
    current_device,
    first_order,
    is_floating,
    one_trace,
    read_count,
    read_key,
    to_numpy,
    working_dtype,
)
from ..bounds import Bound, Form, Params, Problem, bind, read_params
from ._loop import (
    Loop,
    Searched,
    State,
    advance,
    begin,
    count,
    first_point,
    history_stride,
    is_whole,
    make_loop,
    overlay,
)
from ._optimizers import Optimizer, read_optimizer


@one_trace()
def search(
    bound: Bound,
    problem: Problem,
    *,
    optimizer: Optimizer | None = None,
    steps: int | None = None,
    start: Params = None,
    key: Array | int | None = None,
) -> Params:
    """The pure core of :func:`tighten`: the best parameters that one search meets.

    It can be jitted, and vmapped over a batch of problems. It works in its inputs' dtype and
    certifies nothing: ``bound(problem, params)`` gives the bound. No gradient flows through the
    search, so the gradient of that value is the one at fixed parameters, which at a minimum is
    the gradient of the tightened bound. That does not hold for second derivatives, so they raise
    ValueError. The options are those of :func:`tighten`.

    >>> def tightened(beta):
    ...     loss = np.array([[0, 1], [1, 0], [0.6, 0.6]])  # [hypothesis, sample]
    ...     problem = jb.FiniteProblem.from_learner(loss, [0.5, 0.5], 1, jb.learners.Gibbs(beta))
    ...     bound = jb.Chain(levels=2)
    ...     return bound(problem, jb.search(bound, problem, steps=200))
    >>> [f"{value:.2f}" for value in jax.vmap(tightened)(jnp.array([0.5, 1.0]))]
    ['0.08', '0.17']
    """
    moving, own = bind(bound, problem), read_optimizer(optimizer)
    given = None if start is None else read_params(start)
    dtype = working_dtype((moving, given))
    form, params = jax.tree.map(
        lambda x: jax.lax.stop_gradient(x) if is_floating(x) else x, cast((moving, given), dtype)
    )
    whole = start is not None and is_whole(form, params)
    if not whole:
        params = cast(overlay(params, first_point(form)) if params else first_point(form), dtype)
        form.check(params)
    length = search_length(form, params, steps, own is None and start is None)
    if length == 0:
        # A form that needs no search starts at its minimizer.
        return first_order(params, moving) if form.settings().solved and not whole else params
    run = compiled(_whole_search, runs=expected_runs(form, length))
    return first_order(
        run(make_loop(form, params, own, length), form, params, read_key(key)), moving
    )


def search_length(form: Form, params: Params, steps: int | None, by_default: bool) -> int:
    if steps is None:
        settings = form.settings()
        steps = 0 if settings.solved and by_default else settings.steps
    steps = read_count(steps, "steps", 0)
    # The loop counts in 32 bits, and its schedule may jump past the end.
    return min(steps, 2**30 - 2**8) if jax.tree.leaves(eqx.filter(params, is_floating)) else 0


def expected_runs(form: Searched, steps: int) -> float:
    """The `runs` of a loop. A short search shares the code of a default one."""
    return max(steps, form.settings().steps) / LOOP_TRIPS


def _whole_search(loop: Loop, form: Form, params: Params, key: Any) -> Params:
    state = advance(begin(loop, params), loop, form, key, loop.steps + np.int32(1))
    return loop.layout.params(state.best.point)


# Entries touched on a CPU between two looks at the progress bar and at Ctrl-C.
_PIECE = 2**23
# An accelerator is idle during each look, so it takes at least so many steps between them.
_LEAST_ON_ACCELERATOR = 16
# With more parameters than this, each piece overwrites the state of the one before.
_IN_PLACE = 2**20


@dataclasses.dataclass
class Outcome:
    """What a search found, the main descent's point last, and how that descent went."""

    found: list[Params] = dataclasses.field(default_factory=list)
    status: str = "completed"
    steps: int = 0
    history: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))


class Descent:
    """One search. Its form and starts are on the devices, and the points that it finds are not."""

    def __init__(self, form: Searched, optimizer: Any, key: Array, steps: int, join: bool) -> None:
        self._form, self._optimizer, self._key = form, optimizer, key
        self._steps, self._join = steps, join
        self._last: tuple[Loop, State] | None = None

    def explore(self, starts: list, bar: Any) -> Outcome:
        """A short trial from each start, then a search from the best start.

        Each start is a function that gives its parameters, so that a device holds one at a time.
        """
        found, values, interrupted = [], [], False
        try:
            for start in starts if len(starts) > 1 else []:
                values.append(self._descend(start, self._steps // 10 + 1, None))
                found += self._outcome().found
            self._descend(starts[int(np.argmin(values)) if values else 0], self._steps, bar)
            self._warn_if_stuck()
        except KeyboardInterrupt:
            interrupted = True
        last, self._last = self._outcome(), None
        status = "interrupted" if interrupted else last.status
        return dataclasses.replace(last, found=found + last.found, status=status)

    def _descend(self, start: Any, steps: int, bar: Any) -> float:
        self._last, params = None, start()
        loop = make_loop(self._form, params, self._optimizer, steps, self._join)
        piece, state = self._piece(params), _begin(loop, params)
        runs, large = expected_runs(self._form, self._steps), count(params) > _IN_PLACE
        run = compiled(advance, runs=runs, donate=large)
        del params
        step, spent, value = 0, 0, np.inf
        while spent <= steps:
            check_interrupt()
            state, before = run(state, loop, self._form, self._key, np.int32(step + piece)), spent
            self._last = loop, state
            step, spent, value = to_numpy((state.step, state.spent, state.best.value))
            if bar is not None:
                bar.set_postfix_str(f"{value:.6g}", refresh=False)
                bar.update(int(min(spent, steps) - before))
        return float(value)

    def _piece(self, params: Params) -> int:
        # The pieces depend on sizes alone, since all hosts of a mesh must cut them alike.
        fitting = block_size(8 * count((self._form, params)), on_cpu=8 * _PIECE)
        least = 1 if current_device().platform == "cpu" else _LEAST_ON_ACCELERATOR
        settings = self._form.settings()
        return settings.piece or min(max(fitting, least), 20 if settings.stochastic else 200)

    def _outcome(self) -> Outcome:
        # Ctrl-C may come after a state was given up and before the next one is held.
        if self._last is None or self._last[1].step.is_deleted():
            return Outcome()
        loop, state = self._last
        best, step, layout = to_numpy((state.best, state.step, loop.layout))
        # The last step only evaluates the point that the one before it reached.
        taken, steps = int(step) - 1, int(loop.steps)
        history = np.asarray(best.history, np.float64)[: taken // history_stride(steps) + 1]
        status = "stalled" if taken + 1 < steps or self._stuck() else "completed"
        return Outcome([layout.params(best.point)], status, taken, history)

    def _stuck(self) -> bool:
        motion = self._last and self._last[1].motion
        return bool(motion and to_numpy(motion).stuck)

    def _warn_if_stuck(self) -> None:
        if self._stuck():
            warnings.warn(
                "every step of the optimizer was dropped: it did not move the parameters, or moved "
                "them to where the bound is not finite. The result is the bound at the start. "
                "Check its learning rate, and that steps covers its first update",
                RuntimeWarning,
                stacklevel=2,
            )


_begin = compiled(begin, runs=3)
