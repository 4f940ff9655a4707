"""One bound on many problems."""

from collections.abc import Iterable
from typing import Any

from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array

from .._core import progress_bar, under_trace
from ..bounds import Bound, Params, Problem, check_bound
from ._descent import Outcome
from ._device import suitable_device
from ._optimizers import Optimizer
from ._result import Result
from ._shared_prior import SharedSearch, has_fixed_prior
from ._task import Options, Task, public_call


def sweep(
    bound: Bound,
    problems: Iterable[Problem],
    *,
    share_prior: bool = False,
    optimizer: Optimizer | None = None,
    steps: int | None = None,
    start: Params | Result | list[Result] = None,
    key: Array | int | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
    dtype: DTypeLike | None = None,
) -> list[Result]:
    """Tighten one bound on each of several problems, with one progress bar.

    Each result is the one that :func:`tighten` gives. Finite problems with the same hypotheses
    share compiled code, since their scenarios are padded to a few sizes. Ctrl-C ends the search,
    and the problems that were not reached are certified at their starts. Each confidence bound
    has its own delta, so all hold together only with the sum of their deltas.

    Args:
        bound: the bound, such as ``Chain()``.
        problems: the problems, such as one learner at several sample sizes.
        share_prior: learn one prior for all the problems, which must have the same hypotheses in
            the same order. One search then minimizes the mean of the bounds, and each result's
            history is that mean. The other parameters stay each problem's own. The shared ones are
            those named ``prior`` or ``prior_...``, so a family from ``with_prior`` is shared too.
            Problems made from stored rows must be independent, or be made from the same rows in
            the same order. Only posteriors that are copies of one another show otherwise.
        start: as in :func:`tighten`, for every problem; or a sweep's results, to go on from.
        optimizer, steps, key, mesh, progress, dtype: as in :func:`tighten`.

    >>> problems = [jb.examples.finite("mode-erm", n).per_sample() for n in (4, 8, 16)]
    >>> [f"{result.value:.2f}" for result in jb.sweep(jb.Chain(), problems)]
    ['0.28', '0.19', '0.13']
    """
    check_bound(bound)
    listed = _read_problems(problems)
    if under_trace(bound, listed, start, key):
        raise ValueError("sweep cannot run under jit, vmap or grad: vmap jb.search there")
    starts = _read_starts(start, len(listed))
    with (
        suitable_device([bound], listed, mesh, start),
        public_call(optimizer, steps, key, mesh, progress, dtype) as options,
    ):
        if share_prior and listed:
            tasks = [Task(bound, *pair, options) for pair in zip(listed, starts, strict=True)]
            if not has_fixed_prior(tasks[0]):
                search = SharedSearch(tasks)
                with progress_bar(search.length, bound._name(), progress) as bar:
                    return search.tighten(bar)
        with progress_bar(len(listed), bound._name(), progress) as bar:
            return _one_by_one(bound, listed, starts, options, bar)


def _one_by_one(bound: Bound, problems: list, starts: list, options: Options, bar: Any) -> list:
    results: list[Result] = []
    try:
        for problem, start in zip(problems, starts, strict=True):
            with suitable_device([bound], [problem], options.mesh, start):
                results.append(Task(bound, problem, start, options).tighten(None))
            bar.update()
            if results[-1].status == "interrupted":
                break
    except KeyboardInterrupt:
        pass
    for problem, start in list(zip(problems, starts, strict=True))[len(results) :]:
        task = Task(bound, problem, start, options)
        results.append(task.certify(task.first, Outcome(status="interrupted")))
    return results


def _read_problems(problems: Any) -> list[Problem]:
    listed = list(problems) if isinstance(problems, Iterable) else None
    if listed is None or not all(isinstance(problem, Problem) for problem in listed):
        raise ValueError(f"problems must be a list of jaxbounds problems, but is {problems!r:.60}")
    return listed


def _read_starts(start: Any, count: int) -> list:
    if not (isinstance(start, list | tuple) and start and isinstance(start[0], Result)):
        return [start] * count
    if len(start) != count:
        raise ValueError(f"start must have a result for each of {count} problems, not {len(start)}")
    return list(start)
