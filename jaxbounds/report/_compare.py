"""Running every bound that applies to a problem."""

import contextlib
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

import jax
from jax.sharding import Mesh
from jaxtyping import Array

from .._core import progress_bar, read_count
from ..bounds import Bound, Problem, Row, applies_to, bind, check_bound, check_problem
from ..optimize import STOP, Result, read_key, tighten
from ._catalogue import CATALOGUE
from ._table import Comparison

Bounds = Mapping[str, Bound] | Iterable[Bound]


def compare(
    problem: Problem,
    bounds: Bounds | None = None,
    *,
    extra: Bounds = (),
    steps: int | None = None,
    key: Array | int | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> Comparison:
    """Tighten every bound that applies, and set each beside the truth that it bounds.

    A bound whose data is missing, whose assumption fails or whose size is past its limit is left
    out, with the reason. Ctrl-C returns the rows that were begun. Each confidence bound spends
    its own delta, so the least of several holds only with the sum of their deltas.

    Args:
        problem: the problem.
        bounds: the bounds to run in place of the built-in rows: a list, or a dict by label.
        extra: bounds to run as well, in the same form.
        steps, key, mesh, progress: as in :func:`tighten`.

    >>> print(jb.compare(jb.examples.finite("mode-erm"), [jb.MutualInformation()]))
    bound              bounds   value  ratio
    truth              E gen    0.149
    MutualInformation  E gen   0.2127   1.43
    """
    check_problem(problem)
    steps = None if steps is None else read_count(steps, "steps", 0)
    rows = [*(listed_for(problem) if bounds is None else _read_rows(bounds)), *_read_rows(extra)]
    if len({row.label for row in rows}) < len(rows):
        raise ValueError("two bounds have the same label: pass a dict with a label for each")
    return compare_rows(problem, rows, steps=steps, key=key, mesh=mesh, progress=progress)


def compare_rows(
    problem: Problem,
    rows: list[Row],
    *,
    steps: int | None = None,
    key: Array | int | None = None,
    mesh: Mesh | None = None,
    progress: bool | None = None,
) -> Comparison:
    problem, key = problem._for_certificate(), read_key(key)

    def run(row: Row) -> Result | str:
        try:
            seen = problem.per_sample() if row.per_sample else problem
            bind(row.bound, seen)
        except ValueError as reason:
            return str(reason)
        return tighten(row.bound, seen, steps=steps, key=key, mesh=mesh, progress=False)

    # Compiling takes most of the time and one core. The hosts of a mesh must keep one order.
    outcomes = _run_all(run, rows, 2 if mesh is None else 1, progress)
    results = {label: x for label, x in outcomes.items() if isinstance(x, Result)}
    truths = {}
    for target in dict.fromkeys(result.target for result in results.values()):
        with contextlib.suppress(ValueError):
            truths[target] = problem._truth(target, jax.random.fold_in(key, 1))
    omitted = {label: x for label, x in outcomes.items() if isinstance(x, str)}
    return Comparison(results, omitted, truths)


def listed_for(problem: Problem) -> list[Row]:
    has_view = type(problem).per_sample is not Problem.per_sample
    return [
        row
        for row in CATALOGUE
        if isinstance(problem, row.only)
        and applies_to(row.bound, problem)
        and (has_view or not row.per_sample)
    ]


def _read_rows(bounds: Any) -> list[Row]:
    if isinstance(bounds, Mapping):
        rows = [Row(str(label), bound) for label, bound in bounds.items()]
    else:
        rows = [Row(_name(b), b) for b in (bounds if isinstance(bounds, Iterable) else [bounds])]
    for row in rows:
        check_bound(row.bound)
    return rows


def _name(bound: Any) -> str:
    return " ".join(repr(bound).split()).removesuffix("()")


def _run_all(
    run: Callable[[Row], Result | str], rows: list[Row], workers: int, progress: bool | None
) -> dict[str, Result | str]:
    stop = threading.Event()
    with (
        ThreadPoolExecutor(workers, initializer=STOP.set, initargs=(stop,)) as pool,
        progress_bar(len(rows), "compare", progress) as bar,
    ):
        futures = {row.label: pool.submit(run, row) for row in rows}
        with contextlib.suppress(KeyboardInterrupt):
            for future in as_completed(futures.values()):
                if future.exception():
                    break
                bar.update()
        stop.set()
        pool.shutdown(cancel_futures=True)
    return {label: "interrupted" if f.cancelled() else f.result() for label, f in futures.items()}
