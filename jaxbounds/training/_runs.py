"""Every row's loss in every run, and the forms that are fitted on some runs and report on others.

A run trains on a uniformly random n of the N stored rows. The runs that fit and those of a plain
call have fixed seeds. Those that report come from the caller's key, or are a stored table's own.
"""

import abc
import math
from collections.abc import Iterator
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import (
    cast,
    compiled,
    float64,
    or_inf,
    replace,
    round_up,
    seed_for,
    to_numpy,
    working_dtype,
)
from ..bounds import B_co, Params, Scope, Settings
from ..montecarlo import LOSS_SLACK, MeanForm, Words, even_part, take
from ._problem import TrainingProblem
from ._setup import CALL_SEED, FIT_SEED, is_faultless, map_rows
from ._simulate import differentiable, simulate

# Arrays with an entry for each run: "losses" [N], and where they are read, "trained" [N], which is
# 1 on the run's sample, "weights" [D] and "number".
Runs = dict[str, Any]

# The entries of the runs that are held at once: of those that report, and of those that fit.
_PART, _FITTING = 2**24, 2**25
# The runs that fit: at least so many, and at most so many by default and on request.
_LEAST_FITTING, _USUAL_FITTING, _MOST_FITTING = 16, 640, 4096


class RunsForm(MeanForm[B_co, TrainingProblem]):
    """A mean over runs of a term that reads all the rows.

    Three quarters of the runs that fit give the axes, which no optimizer moves. The search and
    all choices use the other quarter, so they see how those axes do on new runs.
    """

    fitting: Runs | None = eqx.field(default=None, kw_only=True)

    reads: ClassVar[tuple[str, ...]]

    def __check_init__(self) -> None:
        problem, name = self.problem, self.bound._name()
        if problem.replace:
            raise ValueError(
                f"{name} needs samples that are distinct rows of stored data: pass rows, and leave "
                "out replace=True. For a sampler, draw some thousands of examples as those rows"
            )
        problem._check_has_loss()

    @abc.abstractmethod
    def of_run(self, params: Params, run: Runs, seed: Words) -> dict[str, Array]:
        """One run's "term", whose mean bounds the gap, and whatever else the form reports.

        A "luck" has the mean 0, and must be added before the term is cut for a confidence bound.
        """

    @abc.abstractmethod
    def block(self) -> int:
        """How many runs `of_run` should take at once."""

    def constant(self, params: Params) -> Any:
        """What is added to the mean of the terms."""
        return 0.0

    @property
    def rows(self) -> int:
        return self.problem._rows or 0

    @property
    def width(self) -> float:
        """The most by which two of the losses that the runs accept can differ."""
        return self.problem._loss_width * (1 + 2 * LOSS_SLACK)

    @property
    def jump(self) -> float:
        """How far one flipped loss moves a run's gap."""
        n = self.problem.n
        return self.width / min(n, self.rows - n) if math.isfinite(self.width) else 0.0

    def scope(self) -> Scope:
        said = f"random splits of {self.rows} rows; one-sided, and it reads the loss"
        return Scope(self.bound.target, said, True, True)

    def obstacle(self) -> str | None:
        return self.problem._range_obstacle

    def settings(self) -> Settings:
        # The runs are spread over a mesh, and the search is not.
        return Settings(stochastic=True, fixed=("frame",), shards=False)

    def fitting_count(self) -> int:
        problem = self.problem
        wanted = min(problem.runs, _USUAL_FITTING if problem._few_runs else _MOST_FITTING)
        fitting = _FITTING // (2 * self.rows + problem._weight_count)
        return problem._setup.count(FIT_SEED, max(min(wanted, fitting), _LEAST_FITTING))

    def prepared(self, mesh: Any = None, *, pure: bool = False) -> Self:
        if pure:
            return replace(self, fitting=compiled(RunsForm.fitting_runs)(self))
        form = replace(self, problem=self.problem._on(mesh))
        parts = form._in_parts(FIT_SEED, self.fitting_count(), "to fit")
        return replace(form, fitting=jax.tree.map(lambda *x: np.concatenate(x), *parts))

    def fitting_runs(self) -> Runs:
        if self.fitting is not None:
            return self.fitting
        # A fault shows in the runs that give the value.
        runs = jax.lax.stop_gradient(self._traced(FIT_SEED, self.fitting_count())[0])
        return jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), runs)

    def axis_runs(self, runs: Runs) -> int:
        """How many of the first runs give the axes."""
        return 3 * len(runs["number"]) // 4

    def held_runs(self, most: int) -> Runs:
        runs = self.fitting_runs()
        return jax.tree.map(lambda x: x[self.axis_runs(runs) :][:most], runs)

    def batch(self, key: Array, size: int) -> Runs:
        """Some of the runs that gave no axes."""
        runs = self.fitting_runs()
        chosen = jax.random.randint(key, (size,), self.axis_runs(runs), len(runs["number"]))
        return take(runs, chosen) | {"number": jnp.arange(size, dtype=jnp.int32)}

    def __call__(self, params: Params) -> Array:
        problem = self.problem
        runs, valid = self._traced(CALL_SEED, problem._setup.count(CALL_SEED, problem.runs))
        term = jax.checkpoint(lambda run: self.of_run(params, run, jnp.asarray(CALL_SEED))["term"])
        terms = map_rows(term, runs, self.block())
        return or_inf(valid, round_up(terms.mean() + self.constant(params)))

    def explain(self, params: Params) -> None:
        with float64():
            for _ in self._in_parts(CALL_SEED, self.problem.runs, "to check"):
                pass

    def measured(self, params: Params, runs: Runs, seed: np.ndarray) -> dict[str, np.ndarray]:
        """`of_run` for each of these concrete runs."""
        # All calls have blocks of one size, and so share their compiled code.
        size = even_part(min(self.problem.runs, _USUAL_FITTING), self.block())
        count, runs, form = len(runs["number"]), to_numpy(runs), replace(self, fitting=None)
        each = compiled(_of_runs, runs=self.problem.runs / size)
        blocks = []
        for first in range(0, count, size):
            chosen = np.arange(first, first + size).clip(max=count - 1)
            blocks.append(each(form, params, {k: x[chosen] for k, x in runs.items()}, seed))
        return jax.tree.map(lambda *x: np.concatenate(x)[:count], *to_numpy(blocks))

    def reported(self, params: Params, key: Array) -> tuple[np.ndarray, dict[str, np.ndarray]]:
        """The terms of the runs that report, and the means of all else that `of_run` gives."""
        terms, sums = [], {}
        for runs in self._in_parts(seed_for(key, "report"), self.problem.runs, "to report"):
            found = self.measured(params, runs, seed_for(key, "looks"))
            terms.append(found.pop("term") + (found.pop("luck", 0) if self.delta else 0))
            sums = {name: sums.get(name, 0) + x.sum(0) for name, x in found.items()}
        terms = np.concatenate(terms)
        return terms, {name: x / len(terms) for name, x in sums.items()}

    def _traced(self, seed: np.ndarray, count: int) -> tuple[Runs, Any]:
        job = self.problem._job._replace(runs=count)
        found = differentiable(job, job.setup.table_trial, seed, None)
        valid = is_faultless(job.setup.loss_range, found.checks, frozenset())
        runs = cast({name: found.terms[name] for name in self.reads}, working_dtype(self))
        return runs | {"number": jnp.arange(count, dtype=jnp.int32)}, valid

    def _in_parts(self, seed: np.ndarray, count: int, purpose: str) -> Iterator[Runs]:
        job, entries = self.problem._job, 2 * self.rows + self.problem._weight_count
        count = job.setup.count(seed, count)
        size = even_part(count, max(1, _PART // entries))
        # One size of job gives one size of block, and so one compiled program.
        job = job._replace(runs=min(max(job.runs, size), max(1, _PART // entries)))
        for first in range(0, count, size):
            numbers = range(first, min(first + size, count))
            label = f"runs {first + 1} to {numbers.stop} of {count} {purpose}"
            options = {"runs": len(numbers), "first": first, "keep": size == count, "label": label}
            terms = simulate(job, job.setup.table_trial, seed, **options)
            yield {name: terms[name] for name in self.reads} | {
                "number": np.array(numbers, np.int32)
            }


def _of_runs(form: RunsForm, params: Params, runs: Runs, seed: Any) -> dict[str, Array]:
    return map_rows(lambda run: form.of_run(params, run, seed), runs, form.block())
