"""Search, then certify."""

import math
import threading
from contextvars import ContextVar
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array

from .._core import cast, float64, is_traced, progress_bar, to_numpy
from ..bounds import Bound, Form, Params, Problem, bind, check_problem, read_params
from ._loop import State, begin, history_stride
from ._placement import Placement
from ._result import Result
from ._search import first_point, make_loop, read_key, run, search_length

# With more parameters than this a CPU searches in float32, which halves time and memory.
_MANY_PARAMETERS = 2**22
# Entries touched between two looks at the progress bar and at Ctrl-C.
_PIECE = 2**23
# Only the main thread sees Ctrl-C. It passes that on to a worker's search through this event.
STOP: ContextVar[threading.Event | None] = ContextVar("STOP", default=None)


def tighten(
    bound: Bound,
    problem: Problem,
    *,
    optimizer: optax.GradientTransformation | None = None,
    steps: int | None = None,
    start: Params | Result = None,
    key: Array | int | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
    dtype: DTypeLike | None = None,
) -> Result:
    """Minimize a bound over its parameters, and compute it again at the best point in float64.

    The search only proposes: a poor one costs tightness, never truth, and the result is never
    worse than the start. Ctrl-C ends the search and still returns a certified result.

    Args:
        bound: the bound, such as ``Chain()``.
        problem: the problem. It must be concrete; under a transform, use :func:`search`.
        optimizer: any optax optimizer, L-BFGS too. By default Adam, with a falling step size.
        steps: the most steps to take. By default up to a few thousand, fewer on large problems.
        start: parameters to start from in place of ``bound.init(problem)``, or a result to go on
            from.
        key: a JAX random key or a seed, for problems that are sampled.
        mesh: the devices over which to spread the scenarios.
        progress: whether to show a progress bar. By default one appears after five seconds.
        dtype: float32 or float64, for the search. By default float32 on an accelerator or with
            over four million parameters.

    >>> result = jb.tighten(jb.Chain(), jb.examples.finite("mode-erm").per_sample())
    >>> print(f"{result.value:.3f} {result.kind}")
    0.149 bound
    """
    check_problem(problem)
    if is_traced(bound, problem, start, key, jnp.zeros(())):
        raise ValueError("tighten cannot run under jit, vmap or grad: use jb.search there")
    problem, key = problem._for_certificate(), read_key(key)
    start = start.params if isinstance(start, Result) else start
    with float64():
        search_key, judge_key, certify_key = jax.random.split(key, 3)
        host = bind(bound, problem)
        if start is not None:
            start = to_numpy(read_params(start))
            host.check(start)
        placement = Placement(host, mesh)
        form = placement.form(np.float64)
        best = first_point(form) if start is None else placement.params(start, np.float64)
        length = search_length(host, best, steps, optimizer is None and start is None)
        dtype = _search_dtype(dtype, best)
        status, taken, history = "solved" if steps is None else "completed", 0, np.zeros(0)
        if length:
            others = _other_starts(form) if start is None else []
            searcher = _Searcher(form, optimizer, search_key, dtype)
            with progress_bar(length, type(bound).__name__, progress) as bar:
                found = searcher.explore([best, *others], length, bar)
            status, taken, history = searcher.status, searcher.taken, searcher.history
            best = _best_of(form, [best, *others, *found], judge_key)
        figure = form.certify(best, certify_key)
        return Result(
            bound=bound,
            problem=problem,
            params=placement.fetch(best),
            value=math.inf if math.isnan(figure.value) else figure.value,
            kind=figure.kind,
            standard_error=figure.standard_error,
            delta=figure.delta,
            target=bound.target,
            assumptions=form.assumptions or bound.assumptions,
            status=status,
            steps=taken,
            history=history,
            _key=certify_key,
        )


class _Searcher:
    """Runs the compiled loop in pieces, so that it can show progress and be interrupted."""

    def __init__(self, form: Form, optimizer: Any, key: Array, dtype: Any) -> None:
        self.form, self.optimizer, self.key, self.dtype = cast(form, dtype), optimizer, key, dtype
        self.status, self.taken, self.history = "completed", 0, np.zeros(0)
        self._state: State | None = None

    def explore(self, starts: list[Params], steps: int, bar: Any) -> list[Params]:
        """The points found by a short trial from each start, then a search from the best start."""
        found, values = [], []
        try:
            for start in starts if len(starts) > 1 else []:
                trial = self._descend(start, steps // 10 + 1, None)
                found.append(trial.best)
                values.append(float(trial.best_value))
            self._descend(starts[int(np.argmin(values)) if values else 0], steps, bar)
        except KeyboardInterrupt:
            self.status = "interrupted"
        return found if self._state is None else [*found, self._state.best]

    def _descend(self, start: Params, steps: int, bar: Any) -> State:
        # The pieces depend on sizes alone, since all hosts of a mesh must cut them alike.
        most = 20 if self.form.stochastic else 200
        piece = int(np.clip(_PIECE // _size((self.form, start)), 1, most))
        with jax.enable_x64(self.dtype == np.float64):
            loop = make_loop(self.form, self.optimizer, steps)
            state, step, spent = _begin(loop, cast(start, self.dtype)), 0, 0
            while spent <= steps:
                if (stop := STOP.get()) and stop.is_set():
                    raise KeyboardInterrupt
                state = run(loop, self.form, state, self.key, np.int32(step + piece))
                step, spent = int(state.step), int(state.spent)
                self._state, self.taken = state, step - 1
                points = self.taken // history_stride(steps) + 1
                self.history = np.asarray(state.history, np.float64)[:points]
                if bar is not None:
                    bar.set_postfix_str(f"{float(state.best_value):.6g}", refresh=False)
                    bar.update(min(spent, steps) - bar.n)
        self.status = "stalled" if self.taken + 1 < steps else "completed"
        return state


_begin: Any = eqx.filter_jit(begin)


@eqx.filter_jit
def _other_starts(form: Form) -> list[Params]:
    return form.starts()


def _best_of(form: Form, candidates: list[Params], key: Array) -> Params:
    values = [form.judge(cast(params, np.float64), key) for params in candidates]
    return cast(
        candidates[int(np.argmin(np.nan_to_num(values, nan=np.inf, posinf=np.inf)))], np.float64
    )


def _search_dtype(dtype: DTypeLike | None, params: Params) -> Any:
    if dtype is None:
        narrow = jax.default_backend() != "cpu" or _size(params) > _MANY_PARAMETERS
        return np.float32 if narrow else np.float64
    if dtype not in ("float32", "float64", np.float32, np.float64):
        raise ValueError(f"dtype must be float32 or float64, but is {dtype!r}")
    return np.dtype(dtype)


def _size(tree: Any) -> int:
    return sum(leaf.size for leaf in jax.tree.leaves(tree) if eqx.is_array(leaf))
