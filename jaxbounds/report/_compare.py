"""Running every bound that applies to a problem."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, cast

import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from .. import finite
from .._core import (
    PROGRESS,
    STOP,
    TooLargeError,
    flat_mesh,
    number,
    one_trace,
    outside_mesh,
    progress_bar,
    read_count,
    read_key,
    shared,
)
from .._core.tracing import with_settings
from ..bounds import NoConfidenceError, Problem, Row, bind, check_problem
from ..optimize import Result, suitable_device, tighten
from ._catalogue import Bounds, labelled_rows, listed_for, notes_of
from ._comparison import Comparison

# Compiling takes most of a row's time and one core, and releases Python's lock.
_THREADS = 2


def compare(
    problem: Problem,
    bounds: Bounds | None = None,
    *,
    extra: Bounds = (),
    steps: int | None = None,
    key: Array | int | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
    best_possible: bool = False,
) -> Comparison:
    """Tighten every bound that applies, and set each beside the truth that it bounds.

    A bound whose data is missing, whose assumption fails or whose size is past its limit is left
    out, with the reason. A row that lies under the truth is marked, with a warning. Ctrl-C returns
    the rows that can be reported at once. Each confidence bound has its own delta, and the table
    says what choosing among them costs. A row that has no confidence bound is shown as an estimate,
    apart from the bounds.

    Args:
        problem: the problem.
        bounds: the bounds to run in place of the built-in rows: a list, or a dict by label.
        extra: bounds to run as well, in the same form.
        steps, key, mesh, progress: as in :func:`tighten`.
        best_possible: show :func:`best_possible` beside the truth, on a finite problem.

    >>> print(jb.compare(jb.examples.finite("mode-erm"), [jb.MutualInformation()]))
    bound              bounds   value  ratio
    truth              E gen    0.149
    MutualInformation  E gen   0.2127   1.43
    """
    if isinstance(problem, list | tuple | dict):
        raise ValueError("compare takes one problem. For certificates, use compare_certificates")
    check_problem(problem)
    steps = None if steps is None else read_count(steps, "steps", 0)
    rows = listed_for(problem) if bounds is None else labelled_rows(bounds)
    rows += labelled_rows(extra)
    if len({row.label for row in rows}) < len(rows):
        raise ValueError("two bounds have the same label: pass a dict with a label for each")
    # The hosts of a mesh must keep one order.
    workers = _Workers((_THREADS if mesh is None else 1) if problem._threaded else 0)
    with suitable_device((row.bound for row in rows), [problem], mesh), one_trace():
        with outside_mesh():
            problem, key = problem._for_certificate(), read_key(key)
            least = finite.best_possible(cast(Any, problem)).value if best_possible else None
        per_sample = functools.partial(shared, object(), problem.per_sample)
        # Rows that run one at a time in this thread can show their own bars.
        options = {"steps": steps, "key": key, "progress": False if workers.count else progress}
        run = functools.partial(_run_row, problem, per_sample, mesh=mesh, **options)
        with progress_bar(len(rows), "compare", progress) as bar:
            found = workers.map(run, rows, bar.update)
        outcomes = {row.label: x or "interrupted" for row, x in zip(rows, found, strict=True)}
        results = {label: x for label, x in outcomes.items() if isinstance(x, Result)}
        # With the rows' own key, an estimate of the truth comes from the runs that they made.
        key = next((result._key for result in results.values()), key)
        targets = list(dict.fromkeys(result.target for result in results.values()))
        observe = functools.partial(_observe, problem, key, mesh, progress)
        risks, *truths = workers.map(observe, [None, *targets])
    shown = [row for row in rows if row.label in results]
    table = Comparison(
        results,
        {label: x for label, x in outcomes.items() if isinstance(x, str)},
        {target: x for target, x in zip(targets, truths, strict=True) if x is not None},
        best_possible=least,
        _resolution=_resolution(problem),
        _per_sample=tuple(row.label for row in shown if row.per_sample),
        _remarks=tuple(dict.fromkeys(note for row in shown for note in notes_of(row))),
        _heading=tuple(_heading(problem, risks)),
    )
    if table.under_truth:
        warnings.warn(table._warning(), stacklevel=2)
    return table


def _run_row(problem: Problem, per_sample: Callable, row: Row, **options: Any) -> Result | str:
    """The row's result, or the reason why it is left out."""
    try:
        seen = per_sample() if row.per_sample else problem
        bind(row.bound, seen)
    except ValueError as reason:
        return str(reason)
    try:
        try:
            return tighten(row.bound, seen, **options)
        except NoConfidenceError:
            return tighten(row.bound, seen._for_estimates(), **options)
    except TooLargeError as reason:
        return str(reason)


def _observe(problem: Problem, key: Any, mesh: Any, progress: Any, target: str | None) -> Any:
    """The truth of a target, or with no target the learner's risks. None if it is not known."""
    PROGRESS.set(progress)
    mesh = flat_mesh(mesh) if problem._monte_carlo else None
    with contextlib.suppress(ValueError):
        seen = problem if mesh is None else problem._sharded(mesh)
        return seen._risks(key) if target is None else seen._truth(target, key)


def _heading(problem: Problem, risks: Any) -> Iterator[str]:
    if problem._meaning:
        yield f"The gap {problem._meaning}."
    if risks is not None:
        training, test = (number(risk, 4) for risk in risks)
        yield f"Estimated training risk {training}, test risk {test}."


def _resolution(problem: Problem) -> float:
    """How far rounding may have moved an exact truth that is a sum of gaps of both signs."""
    gaps = getattr(problem, "gaps", None)
    return 1e-12 * float(np.abs(gaps).max()) if isinstance(gaps, np.ndarray) else 0.0


class _Workers:
    """Threads that compute with the caller's JAX settings, and are told of its Ctrl-C.

    With a count of 0 the caller's own thread does the work.
    """

    def __init__(self, count: int) -> None:
        self.count, self.stop = count, threading.Event()

    def map(self, job: Callable, items: list, done: Callable[[], Any] = lambda: None) -> list:
        """`job` of each item, or None for an item that Ctrl-C cut off."""
        if not self.count:
            return [self._here(job, item, done) for item in items]
        with ThreadPoolExecutor(self.count) as pool:
            futures = []
            try:
                for item in items:
                    futures.append(pool.submit(with_settings(self._do), job, item))
                for future in as_completed(futures):
                    future.result()
                    done()
            except BaseException as error:
                self.stop.set()
                pool.shutdown(cancel_futures=True)
                if not isinstance(error, KeyboardInterrupt):
                    raise
        found = [None if future.cancelled() else future.result() for future in futures]
        return found + [None] * (len(items) - len(found))

    def _here(self, job: Callable, item: Any, done: Callable[[], Any]) -> Any:
        if self.stop.is_set():
            return None
        found = with_settings(self._do)(job, item)
        done()
        return found

    def _do(self, job: Callable, item: Any) -> Any:
        STOP.set(self.stop)
        try:
            return job(item)
        except KeyboardInterrupt:
            self.stop.set()
