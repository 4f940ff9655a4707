"""A learner that can be run on draws of its data, but not enumerated."""

from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jax.typing import ArrayLike
from jaxtyping import Array

from .._core import (
    Flag,
    Foreign,
    Values,
    block_size,
    compiled,
    compiled_fully,
    float64,
    is_traced,
    outside_mesh,
    place,
    read_count,
    read_delta,
    read_key,
    refuse_memory,
    replace,
    storable,
    storage,
    to_numpy,
    under_trace,
)
from ..finite import RiskLearner
from ..measures import row_hashes, share_rows
from ..montecarlo import (
    Estimate,
    Faults,
    MonteCarloProblem,
    Role,
    Stored,
    TracedSampler,
    estimate_of,
    in_blocks,
)
from ._inputs import (
    GapChecks,
    Layout,
    PosteriorChecks,
    align_learner,
    align_posteriors,
    centre_means,
    check_scales,
    read_gaps,
    read_scales,
    read_stored_posteriors,
    trace_learner,
)

Draws = TracedSampler | Stored
Checks = PosteriorChecks | GapChecks

# Ctrl-C is seen between blocks, and the time that a learner takes is not known.
_CPU_BATCHES, _MOST_BATCHES = 16, 256
_CPU_BYTES = 2**23
# The batches that choose a search's start, and those whose gaps the constructor checks.
PILOT_BATCHES = 4
# Stored gaps contradict a bound that is this many standard errors under their mean.
_ERRORS = 8
# What a draw's term takes, with the copies that its confidence bound makes.
_DRAW_BYTES = 64


class Block(NamedTuple):
    """Several batches of draws, which stay on the device."""

    # Arrays [batches, batch_size, ...]. Only the first `draws` draws are meant.
    values: Any
    draws: int

    def fetch(self, values: Any) -> Any:
        """Arrays with this block's two leading axes, on the host and with a row for each draw."""
        values = values if is_traced(values) else to_numpy(values)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[: self.draws], values)


@storable("SampledProblem")
class SampledProblem(MonteCarloProblem):
    """A learner whose bounds are fitted on some draws of the data, and reported on fresh ones.

    Each bound is written as the mean of a term that one posterior determines. :func:`tighten`
    reports an upper confidence bound on that mean. ``bound(problem, params)`` and
    ``result.shares()`` are estimates on fitting draws, so no search can see a draw that reports.

    The bounds see only the posterior that the learner returns. For SGD, Langevin dynamics and
    other learners with randomness of their own, use :class:`TrainingProblem`.

    The scales are stated, never estimated. For one sample Z, all hypotheses u, v and all real t::

        log E exp(t (h - E h))  <=  t^2 d(u, v)^2 / 2,     h = loss(u, Z) - loss(v, Z)

    Args:
        sample: a JAX function from a key to a data set of n independent samples, as any pytree.
            The data must be drawn from the key. A seed for the learner may be part of the data
            set, but the bounds then count what the posterior reveals of it as information.
            `sample`, `learner` and `gap` are traced again at each call, so a change to anything
            that they read changes the problem.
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
            A table of losses, or a gap, that does not fit in it is refused.
        continuous: a promise that the loss is continuous in the hypothesis. :class:`Chain` then
            takes singular covariances, and so deterministic learners; otherwise they are refused.
        gap: a JAX function of a data set and its posterior: the posterior's mean of population
            risk minus empirical risk. No bound reads it; see :meth:`estimate_gap`.
        draws: how many fresh data sets a result is reported on.
        batch_size: how many data sets exist at one time, and make one step of a search.
        delta: each bound holds with probability 1 - delta over the fresh draws. Gaussian
            posteriors need `loss_range` for it. None asks for estimates with standard errors.

    >>> problem = jb.SampledProblem(
    ...     lambda key: jax.random.normal(key, (100, 1)),
    ...     lambda data: (data.mean(0), 0.01),
    ...     n=100, metric=2.0,  # The squared loss of a mean, whose gap is 0.02.
    ...     delta=None,  # It has no range, and so no confidence bound.
    ... )
    >>> result = jb.tighten(jb.Chain(levels=1), problem, steps=0)
    >>> print(f"{result.value:.2f} {result.kind}")
    0.02 estimate
    """

    source: Draws = eqx.field(repr=False)
    gaps: Draws | None = eqx.field(repr=False)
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
    # What was subtracted from stored Gaussian means.
    _origin: Values | None = eqx.field(default=None, repr=False)

    _per_sample_hint: ClassVar = (
        ", since it cannot replace one sample of a data set. TrainingProblem can: see "
        "docs/training.md. It also keeps the learner's seed out of the data set, where a seed is "
        "charged as information"
    )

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
        delta: float | None = 0.05,
    ) -> None:
        learner, metric, scales = align_learner(learner, metric, scales)
        self.batch_size = read_count(batch_size, "batch_size")
        self.source, self.gaps, layout = trace_learner(sample, learner, gap, n, self.batch_size)
        stated = read_scales(layout, n, metric, scales, loss_range)
        self.n, self.metric, self.scales, self.loss_range = stated
        self.continuous, self.delta = bool(continuous), None if delta is None else read_delta(delta)
        self.draws = read_count(draws, "draws", 8)
        refuse_memory(_DRAW_BYTES * self.draws, "keeping each term", "lower draws", on_host=True)
        self.shape, self.mesh, self._origin = tuple(layout), None, None
        if self.gaps is not None and loss_range is not None and not under_trace(self.gaps, stated):
            # No bound reads the gaps, and they alone show the range of a learner's own losses.
            self._draw_gaps(self.gaps, Role.FIT, 0, PILOT_BATCHES * self.batch_size)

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
        delta: float | None = 0.05,
    ) -> "SampledProblem":
        """The problem of a learner that you ran yourself, on at least 16 independent data sets.

        The even rows fit a bound and the odd rows report it, whatever the key. So a result can be
        tightened further, also after more rows are appended, but not after they are reordered.
        ``bound(problem, params)`` reads the fitting rows, and is too low after a fit. The options
        not listed here are the constructor's. pandas arguments are matched to `posteriors` by their
        labels.

        Args:
            posteriors: probabilities [R, W], or a tuple of means [R, D] and covariances: one
                variance, [R], [R, D] or [R, D, D].
            gaps: each run's population risk minus its empirical risk [R], averaged over its
                posterior. No bound reads it.

        >>> runs = np.random.default_rng(0).dirichlet([1, 1, 1], 400)
        >>> jb.SampledProblem.from_posteriors(runs, n=50, loss_range=(0, 1)).draws
        200
        """
        posteriors, gaps, metric, scales = align_posteriors(posteriors, gaps, metric, scales)
        source, layout = read_stored_posteriors(posteriors, bool(continuous))
        source, origin = centre_means(source) if layout.gaussian else (source, None)
        n, metric, scales, loss_range = read_scales(layout, n, metric, scales, loss_range)
        return replace(
            object.__new__(cls),
            n=n,
            metric=metric,
            scales=scales,
            loss_range=loss_range,
            source=source,
            gaps=read_gaps(gaps, len(source), loss_range),
            continuous=bool(continuous),
            draws=source.count(Role.REPORT, 0),
            batch_size=read_count(batch_size, "batch_size"),
            delta=None if delta is None else read_delta(delta),
            shape=tuple(layout),
            mesh=None,
            _origin=origin,
        )

    def estimate_gap(self, *, key: Array | int = 0) -> Estimate:
        """A Monte Carlo estimate of E gen, with its `value` and `standard_error`."""
        self._valid()
        if self.gaps is None:
            option = "gaps" if isinstance(self.source, Stored) else "gap"
            raise ValueError(f"the problem cannot estimate its gap: pass {option}=")
        if isinstance(self.gaps, Stored):
            found = self.gaps.rows
        else:
            found = self._draw_gaps(self.gaps.now(), Role.REPORT, key, self.draws)
        return estimate_of(found, "E gen", self._loss_width)

    def _draw_gaps(self, gaps: Draws, role: Role, key: Array | int, count: int) -> np.ndarray:
        """The gaps of so many draws. Those that report must also be finite."""
        checks = GapChecks(self.loss_range, np.bool_(role == Role.REPORT))
        with outside_mesh(), float64():
            blocks = self._stream(gaps, checks, role, read_key(key), count)
            return np.concatenate([np.array(block.fetch(block.values)) for block in blocks])

    @property
    def _loss_width(self) -> float:
        return np.inf if self.loss_range is None else float(np.ptp(self.loss_range))

    @property
    def _layout(self) -> Layout:
        return Layout(*self.shape)

    @property
    def _runs(self) -> float:
        """For `compiled`: a result's batches, in the units of a loop of unknown length."""
        return max(1, self.draws / self.batch_size / 100)

    def _least_gap(self) -> float:
        if not isinstance(self.gaps, Stored):
            return -np.inf
        estimate = self.estimate_gap()
        return estimate.value - _ERRORS * estimate.standard_error

    def _refuse_fit_from(self, other: Any, name: str) -> None:
        stored = isinstance(self.source, Stored) and isinstance(getattr(other, "source", 0), Stored)
        if stored and share_rows(other._hashes(reporting=False), self._hashes(reporting=True)):
            raise ValueError(
                f"{name} fits the bound on rows of posteriors that also report it, since even rows "
                f"fit and odd rows report: keep each row in its place, or leave {name} out"
            )

    def _hashes(self, *, reporting: bool) -> np.ndarray:
        """Of the stored rows that report, or of the others."""
        rows = jax.tree.leaves(self.source)[0][int(reporting) :: 2]
        return row_hashes(rows if self._origin is None else rows + self._origin)

    def _checks(self, allow_singular: bool) -> PosteriorChecks:
        has_losses = not isinstance(self.source, Stored) and self.source.has_losses
        known = (self.metric, self.scales, self.loss_range) if has_losses else (None,) * 3
        return PosteriorChecks(self._layout, np.bool_(allow_singular), self.n, *known)

    def _stream(
        self, source: Draws, checks: Checks, role: Role, key: Array, count: int
    ) -> Iterator[Block]:
        """The first `count` draws of a role. A block's batches are drawn one after another.

        A concrete draw that is wrong raises ValueError, which says how to get that draw again.
        """
        batch_size, mesh = self.batch_size, self.mesh
        each = 8 * batch_size * (self._layout.entries() if checks.name == "posterior" else 1)
        batches = min(block_size(each, on_cpu=min(_CPU_BATCHES * each, _CPU_BYTES)), _MOST_BATCHES)
        if count > batches * batch_size and mesh is None:
            source, checks = place((source, checks), None)
        draw, size = compiled(_draw, runs=self._runs), batches * batch_size

        def block(first: int, tick: Callable[[], None]) -> tuple[Block, Faults]:
            tick()
            span = np.array([role, first, min(count - first, size)], np.int32)
            values, faults = draw(source, checks, key, span, (batches, batch_size), mesh)
            found = Block(values, int(span[2]))
            return found, found.fetch(faults)

        def name(number: int) -> str:
            return f"the {checks.name} of {source.describe(role, key, number)}"

        return in_blocks(block, count, size, name=name, label=f"{count} draws")

    def _entries(self) -> float:
        stored = isinstance(self.source, Stored)
        return self.batch_size * self._layout.size if stored else super()._entries()

    def _sharded(self, mesh: Mesh) -> Self:
        return replace(self, mesh=mesh, batch_size=-(-self.batch_size // mesh.size) * mesh.size)

    def _valid(self) -> Flag:
        if isinstance(self.source, Foreign):
            raise ValueError(
                "a file cannot hold your sample and learner: load it with like=problem"
            )
        if isinstance(self.source, Stored) and self.draws != self.source.count(Role.REPORT, 0):
            raise ValueError(f"draws is {self.draws}, but that is not half of the stored rows")
        return check_scales(self._layout, self.n, self.metric, self.scales, self.loss_range)

    def _for_certificate(self) -> Self:
        self._valid()
        return replace(self, source=self.source.now())

    def _without_truth(self) -> Self:
        return replace(self, source=self.source.now(), gaps=None)

    @staticmethod
    def _restore(fields: dict[str, Any], like: Any) -> dict[str, Any]:
        if None in fields["shape"]:
            raise storage.DamageError("its SampledProblem has a null in shape")
        template = getattr(like, "problem", like)
        if isinstance(fields["source"], Foreign) and isinstance(template, SampledProblem):
            if isinstance(template.source, Stored) or template.shape[:3] != fields["shape"][:3]:
                raise ValueError("like must be built from the sample and learner that were saved")
            fields.update(source=template.source, gaps=template.gaps)
        return fields | {"mesh": None}


@compiled_fully
def take(source: Draws, role: Array, key: Array, numbers: Array, mesh: Mesh | None) -> Any:
    """The numbered draws of a role, and their losses. One compilation serves all roles."""
    return source.take(role, key, numbers if mesh is None else place(numbers, mesh, True))


def over_batches(run: Callable[[Array], Any], count: Array, shape: tuple[int, ...]) -> Any:
    """`run(i)` for the batches of a block that hold its first `count` draws, and 0 for the rest."""
    (batches, size), once = shape[:2], jax.jit(run)
    one = jax.eval_shape(once, jnp.int32(0))
    zeros = jax.tree.map(lambda x: jnp.zeros((batches, *x.shape), x.dtype), one)

    def fill(i: Array, found: Any) -> Any:
        return jax.tree.map(lambda every, new: every.at[i].set(new), found, once(i))

    return jax.lax.fori_loop(jnp.int32(0), -(-count // size), fill, zeros)


def _draw(
    source: Draws, checks: Checks, key: Array, span: Any, shape: tuple, mesh: Mesh | None
) -> Any:
    # The loop has no fixed length, and so no gradient.
    source, checks = jax.lax.stop_gradient((source, checks))
    (role, first, count), size = span, shape[1]

    def batch(i: Array) -> Any:
        numbers = first + i * size + jnp.arange(size, dtype=jnp.int32)
        values, losses = take(source, role, key, numbers, mesh)
        return values, checks(values, losses)

    return over_batches(batch, count, shape)
