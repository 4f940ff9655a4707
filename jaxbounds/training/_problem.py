"""A real learner on real data, bounded by pairs of runs that differ in one example."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from .._core import (
    Flag,
    Foreign,
    cast,
    flat_mesh,
    float64,
    names_of,
    read_count,
    read_delta,
    read_flag,
    read_range,
    refuse_above,
    refuse_memory,
    replace,
    seed_for,
    storable,
    to_numpy,
    under_trace,
)
from ..bounds import Coupling, Params, read_params
from ..descent import GradientDescent, Steering
from ..finite import RiskLearner
from ..montecarlo import (
    Estimate,
    Law,
    MonteCarloProblem,
    Opaque,
    Range,
    check_function,
    entries,
    estimate_of,
    origin_of,
)
from ..optimize import Result
from ._descending import DescentSetup
from ._direct import FunctionSetup, TableSetup, read_loss_rows, table_range
from ._setup import Setup, Sizes
from ._simulate import Job, bytes_for, simulate

# The runs of an estimate that is only for comparison, and the most swaps by default.
_FEW_RUNS, _MOST_SWAPS = 40, 64
# A run numbers its random words in 32 bits.
_LARGEST_N = 2**26
# What the terms and checks of a finished run take, with their copies.
_RUN_BYTES = 2**11


@storable("TrainingProblem")
class TrainingProblem(MonteCarloProblem):
    """A learner that is run on a sample, and again with one example swapped for a fresh one.

    The two runs share the learner's own randomness. P and Q are the laws of their outputs, and f
    is the loss on the fresh example. Then E gen = E <P - Q, f>, which gives five bounds::

        Coupling()           E gen    <=  E (f(W) - f(V))_+                W ~ P, V ~ Q, same noise
        Chain()              E gen    <=  E <(P - Q)_+, f - low>           the weighted form
        HockeyStick()        E gen    <=  (e^eps - 1) E training risk + E |(P - e^eps Q)_+|
        TotalVariation()     |E gen|  <=  (high - low) E TV(P, Q)
        MutualInformation()  kl(E risk, E training risk)  <=  E KL(P, Q)   solved for E risk

    :func:`tighten` gives the first four as confidence bounds over independent runs. For noisy
    gradient descent a twin is steered into the first run, by gains that it learns on runs that do
    not report. Finished runs are kept, so a further bound with the same key rarely trains again.
    ``bound(problem, params)`` is an estimate on fixed runs, and can be differentiated in whatever
    the learner closes over.

    Args:
        data: an array, or a tuple or dict of arrays, with a row for each example; pandas objects
            are matched by their index. Or a JAX function from a key to one example.
        learner: :class:`~jaxbounds.learners.GradientDescent`. Or ``Gibbs`` or ``ERM``, and then
            `data` is a table of losses [row, hypothesis]. Or a JAX function ``learner(key, rows)``
            that returns probabilities [W], a Gaussian as a pair (mean, covariance), or weights.
        n: the sample size. Each run trains on n distinct rows and swaps in rows from the rest, so
            the gap is that over random splits of your rows. It must leave a row out.
        loss: ``loss(weights, example)``, the number whose gap is bounded. With probabilities it
            is given a hypothesis' index; leave it out if each row of `data` is the W losses.
        loss_range: the least and the greatest loss. Every loss that is computed is checked against
            it. By default it is a stored table's own range. For estimates either end may be None;
            with no range at all the weighted form takes the loss to be nonnegative.
        runs: the independent samples that a result is reported on. By default 640 for gradient
            descent, 3200 for a function, and 640 to 6000 for a table.
        swaps: the swaps in each run. By default 3, or 16 for a table. If only one of `runs` and
            `swaps` is given, the other keeps about the default cost, with up to 64 swaps.
        delta: each bound holds with probability 1 - delta over the runs. It needs both ends of the
            range. None asks for estimates with standard errors, which can fall under the gap.
        replace: the rows are the law, and examples are drawn with replacement. A fresh example
            may then have been trained on, so this is not the gap on new data.
        returns: what a function returns: ``"probabilities"``, ``"gaussian"`` or ``"weights"``. By
            default it is what `loss` accepts. Without a loss, a vector is probabilities and a pair
            with a constant second entry is a Gaussian. Any doubt is refused.

    >>> table = 1 - np.eye(2)  # Two hypotheses, each wrong on one of two equally likely examples.
    >>> problem = jb.TrainingProblem(table, jb.learners.ERM(), 1, replace=True)
    >>> result = jb.tighten(jb.Chain(), problem)
    >>> print(f"{result.value:.1f} {result.kind}, gap {problem.estimate_gap().value:.1f}")
    0.5 confidence bound, gap 0.5
    """

    # None for a function, which is in `_function`.
    learner: GradientDescent | RiskLearner | None
    n: int = eqx.field(static=True)
    loss_range: Range | None = eqx.field(static=True)
    runs: int = eqx.field(static=True)
    swaps: int = eqx.field(static=True)
    delta: float | None = eqx.field(static=True)
    replace: bool = eqx.field(static=True)
    # A stored table of losses is part of the pytree. Any other law is kept from casts.
    _table: Law | None = eqx.field(repr=False)
    _source: Opaque | None = eqx.field(static=True, repr=False)
    # How many rows are stored, which a file keeps without them.
    _rows: int | None = eqx.field(static=True, repr=False)
    # The runs of the estimates that are only for comparison, if they are fewer than `runs`.
    _few_runs: int | None = eqx.field(static=True, repr=False)
    # These are as in `Setup`.
    _function: Opaque | None = eqx.field(static=True, repr=False)
    _loss_function: Opaque | None = eqx.field(static=True, repr=False)
    _returns: str = eqx.field(static=True, repr=False)
    _rows_are_losses: bool = eqx.field(static=True, repr=False)
    _wide: bool = eqx.field(static=True, repr=False)
    _sizes: tuple[int, ...] = eqx.field(static=True, repr=False)
    _convolves: bool = eqx.field(static=True, repr=False)
    _mesh: Mesh | None = eqx.field(static=True, repr=False)

    _own_rows: ClassVar = True

    def __init__(
        self,
        data: Any,
        learner: GradientDescent | RiskLearner | Callable[[Array, Any], Any],
        n: int,
        *,
        loss: Callable[[Any, Any], Any] | None = None,
        loss_range: tuple[float | None, float | None] | None = None,
        runs: int | None = None,
        swaps: int | None = None,
        delta: float | None = 0.05,
        replace: bool = False,
        returns: str | None = None,
    ) -> None:
        self.n, self._mesh = read_count(n, "n"), None
        self.delta = None if delta is None else read_delta(delta)
        if loss is not None:
            check_function(loss, "loss", "loss(weights, example)")
        self.learner = learner if isinstance(learner, GradientDescent | RiskLearner) else None
        if self.learner is not None and returns is not None:
            raise ValueError("returns describes a learner that is a function: leave it out")
        self._function = Opaque(learner) if self.learner is None else None
        self._loss_function = None if loss is None else Opaque(loss)
        self.loss_range = None if loss_range is None else read_range(loss_range, bounded=False)
        if isinstance(learner, RiskLearner):
            if loss is not None:
                raise ValueError("Gibbs and ERM read their losses from data: leave loss out")
            law, self.loss_range = read_loss_rows(data, self.loss_range)
            self.learner = learner._in_order_of(names_of(data, axis=1), "the columns of data")
        else:
            law = Law.of(data)
        stored = isinstance(learner, RiskLearner) and law.sampler is None
        self._table, self._source = (law, None) if stored else (None, Opaque(law))
        self._wide = stored or jnp.result_type(float) == np.float64
        self._rows = None if law.sampler else len(law)
        self.replace = read_flag(replace, "replace") or self._rows is None
        self._check_rows()

        self._returns, self._rows_are_losses, self._convolves = "weights", False, False
        self._sizes = (0, 0, entries(law.example()))
        bytes_for(self._setup, 1)
        refuse_above(self.n, _LARGEST_N, "the examples of a sample", "lower n")
        setup = self._setup.checked(law, returns)
        bytes_for(setup, 2)
        self._returns, self._rows_are_losses = setup.returns, setup.rows_are_losses
        self._sizes, self._convolves = tuple(setup.sizes), setup.convolves
        if self._function and self._rows_are_losses and law.rows is not None:
            self.loss_range = table_range(law.rows, self.loss_range)
        self.runs, self.swaps = _read_counts(runs, swaps, *setup.default_runs())
        refuse_memory(_RUN_BYTES * self.runs, "keeping each run", "lower runs", on_host=True)
        self._few_runs = _FEW_RUNS if runs is None else None

    def estimate_gap(
        self, *, key: Array | int = 0, runs: int | None = None, mesh: Mesh | None = None
    ) -> Estimate:
        """A Monte Carlo estimate of E gen, with its `value` and `standard_error`.

        Each run trains once, and is tested on examples that are not in its sample. `runs` is by
        default the problem's own.
        """
        return self._on(mesh)._gap(key, runs)

    def estimate_risks(
        self, *, key: Array | int = 0, runs: int | None = None, mesh: Mesh | None = None
    ) -> tuple[Estimate, Estimate]:
        """Estimates of the training risk and of the test risk, from the runs of `estimate_gap`.

        A small gap is of use only beside these: a model that learns nothing has none.
        """
        terms = self._on(mesh)._risk_terms(key, runs)
        training, test = (
            estimate_of(terms[name], f"the {name} risk", self._loss_width)
            for name in ("training", "test")
        )
        origin = origin_of(self.loss_range)
        return tuple(replace(x, value=origin + x.value) for x in (training, test))  # pyright: ignore[reportReturnType]

    def estimate_divergence(
        self, params: Any = None, *, key: Array | int = 0, mesh: Mesh | None = None
    ) -> Estimate:
        """A Monte Carlo estimate of E KL(P, Q), or for gradient descent of the twin's bound on it.

        `params` is a result, its parameters, or ``{"gains": [steps]}``. By default the gains are
        those that a search starts from.
        """
        self._valid()
        job, gains = self._on(mesh)._job, None
        if isinstance(self.learner, GradientDescent):
            Steering(self.learner).check_gains(gains := self.gains(params))
            if gains[-1] != 1:
                raise ValueError("params is a result of Coupling(), which has no divergence")
        trial, seed = job.setup.paired_trial(False), seed_for(key, "divergence")
        terms = simulate(job, trial, seed, gains=gains, needs=frozenset({"density"}))
        subject = "E KL(P, Q)" if gains is None else "the twin's bound on E KL(P, Q)"
        return estimate_of(terms["divergence"], subject)

    def gains(self, params: Any = None) -> np.ndarray:
        """The gains [steps] that steer the twin, for `params` as in :meth:`estimate_divergence`."""
        if not isinstance(self.learner, GradientDescent):
            raise ValueError("only a GradientDescent learner has gains")
        kind = "learnt"
        if isinstance(params, Result):
            if not gain_params(params.params):
                kind = "none" if isinstance(params.bound, Coupling) else "whole path"
            params = params.params
        with float64():
            steering = Steering(cast(self.learner, np.float64), kind)
            params = steering.first_params() if params is None else read_params(params)
            steering.check_params(params := cast(gain_params(params), np.float64))
            return to_numpy(steering.gains(params))

    def _risk_terms(self, key: Any, runs: Any = None, steps: int | None = None) -> dict[str, Any]:
        self._valid()
        job = self._job
        if not job.setup.has_loss:
            raise ValueError("the problem cannot estimate its gap or its risks: pass loss=")
        if under_trace(self):
            raise ValueError("estimate_gap and estimate_risks cannot run under jit, vmap or grad")
        runs = self.runs if runs is None else read_count(runs, "runs", 2)
        seed, label = seed_for(key, "report"), f"gap, {runs} runs"
        return simulate(job, job.setup.single_trial, seed, runs=runs, steps=steps, label=label)

    def _gap(self, key: Any, runs: Any = None, steps: int | None = None) -> Estimate:
        terms = self._risk_terms(key, runs, steps)
        return estimate_of(terms["test"] - terms["training"], "E gen", self._loss_width)

    def _risks(self, key: Any) -> tuple[Estimate, Estimate] | None:
        return self.estimate_risks(key=key) if self._setup.has_loss else None

    def _on(self, mesh: Any) -> Self:
        return self if mesh is None else self._sharded(mesh)

    @property
    def _setup(self) -> Setup:
        kind = DescentSetup if isinstance(self.learner, GradientDescent) else TableSetup
        return (FunctionSetup if self._function else kind)(
            self._function or self.learner,
            self.n,
            self._loss_function,
            self.loss_range,
            self.replace,
            self._wide,
            Sizes(*self._sizes),
            self._returns,
            self._rows_are_losses,
            self._convolves,
        )

    @property
    def _job(self) -> Job:
        law: Any = self._source.value if self._source else self._table
        return Job(self._setup, law, self.runs, self.swaps, self._mesh)

    @property
    def _loss_width(self) -> float:
        return self.loss_range[1] - self.loss_range[0] if self.loss_range else np.inf

    @property
    def _meaning(self) -> str:
        if not self.replace:
            return f"over random splits of {self._rows} rows with {self.n} to train on"
        return f"under the uniform law on {self._rows} rows" if self._rows else super()._meaning

    def _sharded(self, mesh: Mesh) -> Self:
        return replace(self, _mesh=flat_mesh(mesh))

    def _check_rows(self) -> None:
        law = self._source.value if self._source else self._table
        if self._rows is not None and (law is None or law.sampler or len(law) != self._rows):
            raise ValueError(f"the problem is about {self._rows} rows, and its data are others")
        if not self.replace and self.n >= (self._rows or 0):
            raise ValueError(
                f"n = {self.n} leaves none of the {self._rows} rows of data to test on: lower n. "
                "If the rows are all the outcomes of a law, pass replace=True. To certify a model "
                "that is trained on all your rows, see jb.pacbayes.certify_run"
            )

    def _valid(self) -> Flag:
        functions = getattr(self.learner, "_functions", None)
        code = self._source, self._function, self._loss_function, functions
        if any(isinstance(x, Foreign) for x in code):
            raise ValueError("a file cannot hold your data and learner: load it with like=problem")
        self._check_rows()
        return self._setup.valid()

    @staticmethod
    def _restore(fields: dict[str, Any], like: Any) -> dict[str, Any]:
        template = getattr(like, "problem", like)
        fields = fields | {"_mesh": None, "_convolves": getattr(template, "_convolves", False)}
        if not (isinstance(fields["_source"], Foreign) and isinstance(template, TrainingProblem)):
            return fields
        saved, given = (
            (
                type(x["learner"]),
                x["_loss_function"] is None,
                x["_returns"],
                x["_sizes"][2],
                x["_source"] is None,
            )
            for x in (fields, vars(template))
        )
        if saved != given or fields["_rows"] not in (None, template._rows):
            raise ValueError("like must be built from the data and the learner that were saved")
        fields.update({x: vars(template)[x] for x in ("_source", "_function", "_loss_function")})
        if isinstance(template.learner, GradientDescent):
            fields["learner"] = replace(fields["learner"], _functions=template.learner._functions)
        return fields


def gain_params(params: Params) -> Params:
    """The parameters less the epsilon of a hockey stick, which is chosen after the search."""
    if not isinstance(params, dict):
        return params
    return {name: x for name, x in params.items() if name != "epsilon"}


def _read_counts(runs: Any, swaps: Any, default_runs: int, default_swaps: int) -> tuple[int, int]:
    """The runs and the swaps. One that is left out keeps about the default cost."""
    trainings = default_runs * (default_swaps + 1)
    runs = None if runs is None else read_count(runs, "runs", 2)
    if swaps is None:
        swaps = np.clip(trainings // (runs or default_runs) - 1, default_swaps, _MOST_SWAPS)
    swaps = read_count(swaps, "swaps")
    return runs or int(np.clip(trainings // (swaps + 1), _FEW_RUNS, 2 * default_runs)), swaps
