"""A learner that can be run on draws of its data, but not enumerated."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, Self

import equinox as eqx
import jax
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike
from jaxtyping import Array

from .._core import Flag, Foreign, Values, read_count, replace, storable, to_numpy
from ..bounds import Problem
from ..finite import RiskLearner
from ._inputs import check_process, read_delta, read_process, read_rows, trace_learner
from ._moments import Estimate, moments_of
from ._posteriors import NOT_FINITE, Layout, Posteriors, find_faults
from ._sources import Role, Stored
from ._stream import Source, stream


@storable("SampledProblem")
class SampledProblem(Problem):
    """A learner whose bounds are fitted on some draws of the data, and reported on fresh ones.

    Each bound is written as the mean of a term that one posterior determines. :func:`tighten`
    reports a Monte Carlo estimate of that mean with its standard error, or, given `delta`, an
    upper confidence bound on it. ``bound(problem, params)`` and ``result.shares()`` are
    estimates on fitting draws, so that no search can see a draw that reports.

    The scales are stated, never estimated. For one sample Z, all hypotheses u, v and all real t::

        log E exp(t (h - E h))  <=  t^2 d(u, v)^2 / 2,     h = loss(u, Z) - loss(v, Z)

    Args:
        sample: a JAX function from a key to a data set of n independent samples, as any pytree.
            A seed for the learner may be part of it.
        learner: a JAX function from a data set to a posterior: probabilities [W], or a Gaussian
            as a tuple (mean [D], covariance). The covariance is one variance, [D] or [D, D].
            Or one of :mod:`jaxbounds.learners`, and then `sample` returns the losses [n, W].
        n: the sample size.
        metric: d, as a matrix [W, W]. For Gaussian posteriors d(u, v) is the Euclidean norm of
            ``metric @ (u - v)``, with `metric` a matrix [R, D], its diagonal [D] or one number,
            such as the loss's Lipschitz constant. It must hold on all of R^D.
        scales: the MGF scale of a hypothesis' own loss: one number, or [W]. Without a metric,
            finitely many hypotheses are at distance ``scales[u] + scales[v]``.
        loss_range: the least and the greatest loss. `scales` defaults to half their difference.
        continuous: a promise that the loss is continuous in the hypothesis. :class:`Chain` then
            takes singular covariances, and so deterministic learners; otherwise they are refused.
        gap: a JAX function of a data set and its posterior: the posterior's mean of population
            risk minus empirical risk. Only :meth:`estimate_gap` reads it.
        draws: how many fresh data sets a result is reported on.
        batch_size: how many data sets exist at one time, and make one step of a search.
        delta: report a bound that holds with probability 1 - delta over the fresh draws.
            Gaussian posteriors need `loss_range` for it.

    >>> problem = jb.SampledProblem(
    ...     lambda key: jax.random.normal(key, (100, 1)),
    ...     lambda data: (data.mean(0), 0.01),
    ...     n=100, metric=2.0,  # The squared loss of a mean, whose gap is 0.02.
    ... )
    >>> result = jb.tighten(jb.Chain(levels=1), problem, steps=0)
    >>> print(f"{result.value:.2f} {result.kind}")
    0.02 estimate
    """

    source: Source = eqx.field(repr=False)
    gaps: Source | None = eqx.field(repr=False)
    n: Values
    metric: Values | None
    scales: Values | None
    loss_range: Values | None
    continuous: bool = eqx.field(static=True)
    draws: int = eqx.field(static=True)
    batch_size: int = eqx.field(static=True)
    delta: float | None = eqx.field(static=True)
    # A Layout, as the plain tuple that a file can hold.
    shape: tuple = eqx.field(static=True, repr=False)
    mesh: Mesh | None = eqx.field(static=True, repr=False)

    _monte_carlo: ClassVar = True

    def __init__(
        self,
        sample: Callable[[Array], Any],
        learner: Callable[[Any], Any] | RiskLearner,
        n: ArrayLike,
        *,
        metric: ArrayLike | None = None,
        scales: ArrayLike | None = None,
        loss_range: ArrayLike | tuple[float, float] | None = None,
        continuous: bool = False,
        gap: Callable[[Any, Any], Any] | None = None,
        draws: int = 10_000,
        batch_size: int = 64,
        delta: float | None = None,
    ) -> None:
        self.source, self.gaps, layout = trace_learner(sample, learner, gap, n)
        process = read_process(layout, n, metric, scales, loss_range)
        self.n, self.metric, self.scales, self.loss_range = process
        self.continuous, self.delta = bool(continuous), read_delta(delta, layout, loss_range)
        self.draws = read_count(draws, "draws", 8)
        self.batch_size = read_count(batch_size, "batch_size")
        self.shape, self.mesh = tuple(layout), None

    @classmethod
    def from_posteriors(
        cls,
        posteriors: ArrayLike | tuple[ArrayLike, ArrayLike],
        n: ArrayLike,
        *,
        metric: ArrayLike | None = None,
        scales: ArrayLike | None = None,
        loss_range: ArrayLike | tuple[float, float] | None = None,
        continuous: bool = False,
        gaps: ArrayLike | None = None,
        batch_size: int = 64,
        delta: float | None = None,
    ) -> "SampledProblem":
        """The problem of a learner that you ran yourself, on at least 16 independent data sets.

        The even rows fit a bound and the odd rows report it, whatever the key. So a result can be
        tightened further, also after more rows are appended, but not after they are reordered.
        ``bound(problem, params)`` reads the fitting rows, and is too low after a fit. The options
        not listed here are the constructor's.

        Args:
            posteriors: probabilities [R, W], or a tuple of means [R, D] and covariances: one
                variance, [R], [R, D] or [R, D, D].
            gaps: each run's population risk minus its empirical risk [R], averaged over its
                posterior. Only :meth:`estimate_gap` reads it.

        >>> runs = np.random.default_rng(0).dirichlet([1, 1, 1], 400)
        >>> jb.SampledProblem.from_posteriors(runs, n=50, loss_range=(0, 1)).draws
        200
        """
        source, known, layout = read_rows(posteriors, gaps, bool(continuous))
        process = read_process(layout, n, metric, scales, loss_range)
        return replace(
            object.__new__(cls),
            **dict(zip(("n", "metric", "scales", "loss_range"), process, strict=True)),
            source=source,
            gaps=known,
            continuous=bool(continuous),
            draws=source.count(Role.REPORT, 0),
            batch_size=read_count(batch_size, "batch_size"),
            delta=read_delta(delta, layout, loss_range),
            shape=tuple(layout),
            mesh=None,
        )

    def estimate_gap(self, *, key: Array | int = 0) -> Estimate:
        """A Monte Carlo estimate of E gen, with its `value` and `standard_error`."""
        self._valid()
        if self.gaps is None:
            option = "gaps" if isinstance(self.source, Stored) else "gap"
            raise ValueError(f"the problem cannot estimate its gap: pass {option}=")
        if isinstance(self.gaps, Stored):
            found = moments_of([self.gaps.rows])
        else:
            key = jax.random.key(key) if isinstance(key, int | np.integer) else key
            batches = stream(
                *(self.gaps, Role.REPORT, key, self.draws),
                batch_size=self.batch_size,
                mesh=self.mesh,
                faults=lambda values: {NOT_FINITE: ~np.isfinite(values)},
                name="gap",
            )
            found = moments_of(to_numpy(batch)[:kept] for batch, kept in batches)
        return Estimate(found.mean, found.standard_error)

    @property
    def _layout(self) -> Layout:
        return Layout(*self.shape)

    def _posteriors(
        self, role: Role, key: Array, count: int, allow_singular: bool
    ) -> Iterator[tuple[Posteriors, int]]:
        return stream(
            *(self.source, role, key, count),
            batch_size=self.batch_size,
            mesh=self.mesh,
            faults=lambda batch: find_faults(batch, self._layout, allow_singular),
            name="posterior",
        )

    def _truth(self, target: str, key: Any) -> tuple[float, float | None]:
        if target != "E gen":
            return super()._truth(target, key)
        estimate = self.estimate_gap(key=0 if key is None else key)
        return estimate.value, estimate.standard_error

    def _sharded(self, mesh: Mesh) -> Self:
        return replace(self, mesh=mesh, batch_size=-(-self.batch_size // mesh.size) * mesh.size)

    def _valid(self) -> Flag:
        if isinstance(self.source, Foreign):
            raise ValueError(
                "a file cannot hold your sample and learner: load it with like=problem"
            )
        return check_process(self._layout, self.n, self.metric, self.scales, self.loss_range)

    def _without_truth(self) -> Self:
        return replace(self, gaps=None)

    @staticmethod
    def _restore(fields: dict[str, Any], like: Any) -> dict[str, Any]:
        template = getattr(like, "problem", like)
        if isinstance(fields["source"], Foreign) and isinstance(template, SampledProblem):
            if isinstance(template.source, Stored) or template.shape[:3] != fields["shape"][:3]:
                raise ValueError("like must be built from the sample and learner that were saved")
            fields.update(source=fields["source"].fill(template.source), gaps=template.gaps)
        return fields
