"""A real learner on real data, bounded by running it many times."""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

from .._core import (
    Flag,
    Foreign,
    cast,
    flat_mesh,
    float64,
    holds_numbers,
    read_count,
    read_delta,
    read_flag,
    refuse_memory,
    replace,
    seed_for,
    shared,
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
    estimate_of,
)
from ..optimize import Result
from ._reading import Reading, Request, check_split, kind_of
from ._setup import OutsideSetup, Setup, Sizes
from ._simulate import Job, simulate
from ._stored import fits_on_reported

# The runs of an estimate that is only for comparison, and the most swaps by default.
_FEW_RUNS, _MOST_SWAPS = 40, 64
# What the terms and checks of a finished run take, with their copies.
_RUN_BYTES = 2**11


@storable("TrainingProblem")
class TrainingProblem(MonteCarloProblem):
    """A learner that is run on many random samples of your data.

    :func:`tighten` gives a confidence bound on its mean gap, over independent runs. Whatever it
    fits, it fits on other runs than those that report. These bounds need only the runs::

        MeasuredGap()          any learner    the gaps themselves
        Wasserstein()          any learner    the law of the losses on all the rows
        SelfNormalizedChain()  JAX weights    a chain of noisy networks, from a Gaussian prior

    The others also train a *twin*, with the same randomness and one example swapped for a fresh
    one. P and Q are the laws of the two outputs, and f is the loss on the fresh example. All but
    the first need a JAX learner::

        Coupling()           E gen    <=  E (f(W) - f(V))_+                W ~ P, V ~ Q, same noise
        Chain()              E gen    <=  E <(P - Q)_+, f - low>           the weighted form
        HockeyStick()        E gen    <=  (e^eps - 1) E training risk + E |(P - e^eps Q)_+|
        TotalVariation()     |E gen|  <=  (high - low) E TV(P, Q)
        MutualInformation()  kl(E risk, E training risk)  <=  E KL(P, Q)   solved for E risk

    For noisy gradient descent the twin is steered into the first run, by gains that are learnt. A
    JAX learner's finished runs are kept, so a further bound with the same key rarely trains again.
    ``bound(problem, params)`` is an estimate on fixed runs, and can be differentiated in whatever
    such a learner closes over. :meth:`from_losses` takes runs that were made elsewhere.

    Args:
        data: an array, or a tuple or dict of arrays, with a row for each example; pandas objects
            are matched by their index. Or a JAX function from a key to one example. For a learner
            outside JAX it is a pair (x, y). An estimator gets a data frame x as a data frame.
        learner: :class:`~jaxbounds.learners.GradientDescent`. Or ``Gibbs`` or ``ERM``, and then
            `data` is a table of losses [row, hypothesis]. Or a JAX function ``learner(key, rows)``
            that returns probabilities [W], a Gaussian as a pair (mean, covariance), or weights.
            Outside JAX: a scikit-learn estimator, which each run clones and seeds where it has no
            seed, or a function ``fit(x, y)`` of NumPy arrays that returns a predictor. That must be
            repeatable, and gets each run's seed if it has a parameter named `seed`. joblib runs
            those fits, as ``joblib.parallel_config`` says.
        n: the sample size. Each run trains on n distinct rows and swaps in rows from the rest, so
            the gap is that over random splits of your rows. It must leave a row out.
        loss: ``loss(weights, example)``, the number whose gap is bounded. With probabilities it
            is given a hypothesis' index; leave it out if each row of `data` is the W losses.
            Outside JAX it is ``loss(outputs, targets)`` or ``loss(model, x, y)``, which gets many
            rows and returns a number for each. By default it is then the 0-1 loss, with its range.
        loss_range: the least and the greatest loss. Every loss that is computed is checked against
            it. For Gibbs and ERM it is by default the table's own range. For estimates either end
            may be None; with no range at all the weighted form takes the loss to be nonnegative.
        runs: the independent samples that a result is reported on. By default 640, but 3200 for a
            JAX function, and 640 to 6000 for a table.
        swaps: the swaps in each run. By default 3, or 16 for a table. If only one of `runs` and
            `swaps` is given, the other keeps about the default cost, with up to 64 swaps. Outside
            JAX, `runs` leaves the swaps at 3.
        delta: each bound holds with probability 1 - delta over the runs. It needs both ends of the
            range. None asks for estimates with standard errors, which can fall under the gap.
        replace: the rows are the law, and examples are drawn with replacement. A fresh example
            may then have been trained on, so this is not the gap on new data.
        returns: what a function returns: ``"probabilities"``, ``"gaussian"`` or ``"weights"`` in
            JAX, and ``"predictor"`` outside it. By default it is what `loss` accepts. Without a
            loss, a vector is probabilities and a pair with a constant second entry is a Gaussian.
            Any doubt is refused. For an estimator, ``"probabilities"`` gives the loss those of
            `predict_proba`, with a column for each class of y, and each target's column.
        pretrained: your word that what a learner outside JAX holds of an earlier training, such as
            a frozen estimator, was made without these rows. Otherwise such a learner is refused.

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
    # The labels of the rows. A result keeps them itself.
    _index: Opaque | None = eqx.field(static=True, repr=False)

    _own_rows: ClassVar = True

    def __init__(
        self,
        data: Any,
        learner: Any,
        n: int,
        *,
        loss: Callable[[Any, Any], Any] | None = None,
        loss_range: tuple[float | None, float | None] | None = None,
        runs: int | None = None,
        swaps: int | None = None,
        delta: float | None = 0.05,
        replace: bool = False,
        returns: str | None = None,
        pretrained: bool = False,
    ) -> None:
        flags = read_flag(replace, "replace"), returns, read_flag(pretrained, "pretrained")
        request, delta = Request.of(n, loss_range, loss, *flags), _read_delta(delta)
        reading = request.read(data, learner)
        if swaps is None and isinstance(reading.setup, OutsideSetup):
            # Each swap is a whole fit, and a user who lowers runs wants fewer of those.
            swaps = reading.setup.default_runs()[1]
        counts = _read_counts(runs, swaps, *reading.setup.default_runs())
        refuse_memory(_RUN_BYTES * counts[0], "keeping each run", "lower runs", on_host=True)
        self._keep(reading, delta, *counts, _FEW_RUNS if runs is None else None)

    def _keep(
        self, reading: Reading, delta: float | None, runs: int, swaps: int, few_runs: int | None
    ) -> None:
        setup, law, rows, labels = reading
        is_function = isinstance(setup.learner, Opaque)
        is_table = not is_function and not isinstance(setup.learner, GradientDescent) and rows
        vars(self).update(
            learner=None if is_function else setup.learner,
            n=setup.n,
            loss_range=setup.loss_range,
            runs=runs,
            swaps=swaps,
            delta=delta,
            replace=setup.replace,
            _table=law if is_table else None,
            _source=None if is_table else Opaque(law),
            _rows=rows,
            _few_runs=few_runs,
            _function=setup.learner if is_function else None,
            _loss_function=setup.loss_function,
            _returns=setup.returns,
            _rows_are_losses=setup.rows_are_losses,
            _wide=setup.wide,
            _sizes=tuple(setup.sizes),
            _convolves=setup.convolves,
            _mesh=None,
            _index=None if labels is None else Opaque(labels),
        )

    @classmethod
    def from_losses(
        cls,
        table: Any,
        n: int,
        *,
        loss_range: tuple[float | None, float | None] | None = None,
        trained: Any = None,
        delta: float | None = 0.05,
    ) -> Self:
        """A problem from runs that any software has made, for :class:`Wasserstein`.

        Each run must have trained on its own uniformly random n of the rows, with a seed that is
        independent of that choice. Folds, stratified splits and bootstraps will not do, and no run
        may be dropped or moved for its outcome. Even runs fit the bound, and odd runs report it.

        Args:
            table: each run's loss on every row, [run, row]. A data frame's columns label the rows.
            n: how many rows each run trained on.
            loss_range, delta: as for the class. The range is never taken from the table.
            trained: which rows each run trained on: a mask like `table`, or positions [run, n].
                The subsets are then checked, and the problem has its gap and `MeasuredGap`.

        >>> rng = np.random.default_rng(0)
        >>> trained = rng.permuted(np.tile(np.arange(100) < 20, (2000, 1)), axis=1)
        >>> table = ~trained & (rng.random(trained.shape) < 0.3)  # Right on each row that it saw.
        >>> problem = jb.TrainingProblem.from_losses(table, 20, loss_range=(0, 1), trained=trained)
        >>> value = jb.tighten(jb.Wasserstein(), problem, steps=0).value
        >>> print(f"{value:.1f}, gap {problem.estimate_gap().value:.1f}")
        0.3, gap 0.3
        """
        problem, reading = object.__new__(cls), Request.of(n, loss_range).stored(table, trained)
        problem._keep(reading, _read_delta(delta), len(reading.law), 1, None)
        return problem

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
        origin = self._setup.origin(self._job.law)
        return tuple(replace(x, value=origin + x.value) for x in (training, test))  # pyright: ignore[reportReturnType]

    def estimate_divergence(
        self, params: Any = None, *, key: Array | int = 0, mesh: Mesh | None = None
    ) -> Estimate:
        """A Monte Carlo estimate of E KL(P, Q), or for gradient descent of the twin's bound on it.

        `params` is a result, its parameters, or ``{"gains": [steps]}``. By default the gains are
        those that a search starts from.
        """
        self._valid()
        self._check_has_law()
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
        self._check_has_risks()
        job = self._job
        if under_trace(self):
            raise ValueError("estimate_gap and estimate_risks cannot run under jit, vmap or grad")
        runs = self.runs if runs is None else read_count(runs, "runs", 2)
        seed, label = seed_for(key, "report"), f"gap, {runs} runs"
        return simulate(job, job.setup.single_trial, seed, runs=runs, steps=steps, label=label)

    def _gap(self, key: Any, runs: Any = None, steps: int | None = None) -> Estimate:
        terms = self._risk_terms(key, runs, steps)
        return estimate_of(terms["test"] - terms["training"], "E gen", self._loss_width)

    def _risks(self, key: Any) -> tuple[Estimate, Estimate] | None:
        return self.estimate_risks(key=key)

    def _check_has_loss(self) -> None:
        if not self._setup.has_loss:
            raise ValueError("this bound reads the loss, and the problem has none: pass loss=")

    def _check_has_risks(self) -> None:
        if not self._setup.has_loss:
            raise ValueError("the problem cannot estimate its gap or its risks: pass loss=")
        if self._returns == "losses" and "test" not in self._job.law.rows:
            raise ValueError("the gap needs the rows that each run trained on: pass trained=")

    def _check_has_law(self) -> None:
        if isinstance(self._setup, OutsideSetup):
            raise ValueError(
                "this needs the law of the learner's output, which only a JAX learner has. "
                "Wasserstein() takes any learner"
            )

    @property
    def _threaded(self) -> bool:
        # A user's fit may seed a global generator, and joblib's settings are a thread's own.
        return self._returns != "predictor"

    @property
    def _range_obstacle(self) -> str | None:
        bounded = math.isfinite(self._loss_width)
        return None if bounded else "the loss has no range: pass loss_range=(least, greatest)"

    @property
    def _model_like(self) -> Any:
        """The shapes of what the loss is given. It is None unless that is JAX weights."""

        def make() -> tuple[Any, Any]:
            with setup.flags():
                return setup.model_like(self._job.law), code

        setup = self._setup
        code = self._function or getattr(self.learner, "_functions", None), self._source
        return shared((Setup.model_like, *code, self.n), make)[0]

    @property
    def _weight_count(self) -> int:
        return sum(x.size for x in jax.tree.leaves(self._model_like) if holds_numbers(x))

    def _refuse_fit_from(self, other: Any, name: str) -> None:
        tables = [x._job.law for x in (other, self) if getattr(x, "_returns", "") == "losses"]
        if len(tables) == 2 and fits_on_reported(*tables):
            raise ValueError(
                f"{name} fits the bound on runs that also report it, since even runs fit and odd "
                f"runs report: keep each run in its place, or leave {name} out"
            )

    def _on(self, mesh: Any) -> Self:
        return self if mesh is None else self._sharded(mesh)

    @property
    def _setup(self) -> Setup:
        return kind_of(self.learner, self._returns)(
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
        law = self._job.law
        if law is None or getattr(law, "sampler", None):
            found = None
        elif self._returns == "losses":
            found = law.rows["losses"].shape[1] if len(law) == self.runs else None
        else:
            found = len(law)
        if self._rows not in (None, found):
            raise ValueError(f"the problem is about {self._rows} rows, and its data are others")
        if not self.replace:
            check_split(self.n, self._rows or 0)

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
        convolves = getattr(template, "_convolves", False)
        fields = fields | {"_mesh": None, "_index": None, "_convolves": convolves}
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
        for name in ("_source", "_index", "_function", "_loss_function"):
            fields[name] = vars(template)[name]
        if isinstance(template.learner, GradientDescent):
            fields["learner"] = replace(fields["learner"], _functions=template.learner._functions)
        return fields


def _read_delta(delta: Any) -> float | None:
    return None if delta is None else read_delta(delta)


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
