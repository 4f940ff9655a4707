"""A problem with finitely many data sets and hypotheses."""

from typing import Any, Self

import equinox as eqx
import jax
import numpy as np
from jax.typing import ArrayLike

from .._core import (
    Columns,
    Flag,
    Labels,
    Values,
    check_distances,
    check_finite,
    check_law,
    check_nonnegative,
    check_positive,
    check_shape,
    eps,
    is_traced,
    names_of,
    namespace,
    read64,
    replace,
    require,
    storable,
    to_numpy,
)
from ..bounds import Problem
from ..measures import in_one_order, matrix_product, normalize, or_nan
from ._enumeration import Learner, enumerate_learner
from ._loss_table import (
    Contrasts,
    contrasts_of,
    restore_digits,
    stays_on_host,
    table_scales,
    widen_loss,
)

# The fraction of a scale by which rounded input may exceed it.
_SLACK = 1e-4


@storable("FiniteProblem")
class FiniteProblem(Problem):
    """A channel from S scenarios (data sets) to W hypotheses, and a subgaussian process on them.

    The process gen(w, S) is centred for each w, and for all real t::

        log E exp(t (gen(u, S) - gen(v, S)))  <=  t^2 metric[u, v]^2 / (2 n)

    For a learner, gen is the population risk minus the empirical risk; see :meth:`from_learner`.
    Data frames and pandas Series are matched by their labels, in the order of the first.

    Args:
        weights: the law of the scenario, shape [S].
        posterior: the law of the hypothesis in each scenario, shape [S, W].
        metric: the MGF scales of the differences, shape [W, W].
        n: the sample size.
        scales: the MGF scale of each hypothesis' own loss, shape [W] or one number. The bounds
            that use no metric need it.
        gaps: gen(w, s), indexed [scenario, hypothesis]. It serves :meth:`true_gap`, and no bound
            reads it. Gaps that are not centred, or that exceed the stated scales, are refused.

    Attributes:
        loss, p_z, counts: the table [hypothesis, sample], the law and the types [S, Z] of a
            problem that was built from a learner, else None.

    >>> posterior = [[0.9, 0.1, 0.0], [0.0, 0.2, 0.8]]  # [scenario, hypothesis]
    >>> problem = jb.FiniteProblem([0.5, 0.5], posterior, metric=1 - np.eye(3))
    >>> print(f"{jb.Chain(levels=1)(problem):.2f}")
    0.62
    """

    weights: Values
    posterior: Values
    metric: Values
    n: Values
    scales: Values | None
    gaps: Values | None
    loss: Values | None
    p_z: Values | None
    counts: Values | None
    # n again, as a shape: the bounds that enumerate supersamples need it under a trace.
    sample_size: int | None = eqx.field(static=True, repr=False)
    # The loss table's contrasts [3, W, Z], which keep their digits when jit narrows the leaves.
    _contrasts: Values | None = eqx.field(default=None, repr=False)
    _labels: Labels = eqx.field(default=None, static=True, repr=False)

    def __init__(
        self,
        weights: ArrayLike,
        posterior: ArrayLike,
        metric: ArrayLike,
        n: ArrayLike = 1,
        *,
        scales: ArrayLike | None = None,
        gaps: ArrayLike | None = None,
    ) -> None:
        weights, posterior, gaps = in_one_order(
            weights=(weights, 0), posterior=(posterior, 0), gaps=(gaps, 0)
        )
        posterior, metric, scales, gaps = in_one_order(
            posterior=(posterior, 1), metric=(metric, 0, 1), scales=(scales, 0), gaps=(gaps, 1)
        )
        self._labels = names_of(Columns(posterior), metric, Columns(metric), scales)
        law, channel = read64(weights, "weights", 1), read64(posterior, "posterior", 2)
        size = channel.shape[1]
        check_shape(channel, (law.size, size), "posterior", "a row for each weight")
        distances = read64(metric, "metric", 2)
        check_shape(distances, (size, size), "metric", "hypotheses by hypotheses")
        self.n = read64(n, "n", 0)
        valid = check_law(law, "weights") & check_law(channel, "posterior")
        valid &= check_distances(distances, "metric") & check_positive(self.n, "n")

        own = None if scales is None else read64(scales, "scales")
        if own is not None:
            own = own + np.zeros(size, own.dtype) if own.ndim == 0 else own
            check_shape(own, (size,), "scales", "one for each hypothesis")
            valid &= check_nonnegative(own, "scales")
        self.gaps = None if gaps is None else read64(gaps, "gaps", 2)
        if self.gaps is not None:
            check_shape(self.gaps, channel.shape, "gaps", "that of posterior")
            valid &= check_finite(self.gaps, "gaps")

        law = normalize(law)
        if self.gaps is not None and not is_traced((self.gaps, law, distances, own, self.n)):
            _check_gaps(*to_numpy((self.gaps * np.sqrt(self.n), law, distances, own)))
        self.weights = or_nan(valid, law)
        self.posterior, self.metric, self.scales = normalize(channel), distances, own
        self.loss = self.p_z = self.counts = self.sample_size = self._contrasts = None

    @classmethod
    def from_learner(
        cls,
        loss: ArrayLike,
        p_z: ArrayLike,
        n: int,
        learner: Learner,
        *,
        metric: ArrayLike | None = None,
        half_range: bool = False,
    ) -> "FiniteProblem":
        """The problem of a learner that is given n independent symbols, enumerated by types.

        Gradients flow to `loss`, `p_z` and the learner's parameters. At most 5 million types are
        enumerated, and at most 1e8 types times the larger of W and Z.

        If `loss` is a DataFrame, then `p_z`, `metric` and a Gibbs learner's prior are matched to
        it by their labels, where they have any. Beside a plain array they are read by position.
        An offset in a concrete table loses no accuracy, under `jit` either. A table that is itself
        an argument of `jit` has been rounded to float32 before this function sees it.

        Args:
            loss: the table of losses, indexed [hypothesis, sample]: shape [W, Z], with a column for
                each symbol that a sample may be. :class:`TrainingProblem` takes its transpose.
            p_z: the law of a symbol, shape [Z].
            n: the sample size, a concrete integer.
            learner: one of :mod:`jaxbounds.learners`, or a JAX function from the sample's counts
                (floats, shape [Z]) to probabilities [W]. It is called, not stored.
            metric: your own MGF scales of the differences, refused if they are under the
                table's. By default the least scales under `p_z` are used.
            half_range: use half of each range as its scale, which holds for every law.

        >>> loss = (np.linspace(0, 1, 24)[:, None] - np.arange(2)) ** 2  # [hypothesis, sample]
        >>> problem = jb.FiniteProblem.from_learner(loss, [0.7, 0.3], 30, jb.learners.Gibbs(30))
        >>> print(f"{problem.true_gap():.6f}")
        0.013055
        """
        fields = enumerate_learner(loss, p_z, n, learner, metric, half_range)
        return replace(object.__new__(cls), **fields)

    def true_gap(self, *, absolute: bool = False) -> Any:
        """The exact E gen(W, S), or with `absolute` the exact E abs(gen(W, S))."""
        gaps = self._need("gaps")
        xp = namespace(self)
        weights, posterior, gaps = (xp.asarray(x) for x in (self.weights, self.posterior, gaps))
        return xp.sum(weights * xp.sum(posterior * (xp.abs(gaps) if absolute else gaps), -1))

    def per_sample(self) -> "FiniteProblem":
        """The channel from one of the n samples to the hypothesis: n = 1, and the same E gen.

        A bound on its E gen is a bound on this problem's, and is usually much tighter.
        """
        xp = namespace(self)
        counts, p_z = (xp.asarray(self._need(name)) for name in ("counts", "p_z"))
        loss = self._loss_contrasts().over_symbols
        joint = matrix_product(
            (counts * xp.asarray(self.weights)[:, None]).T, xp.asarray(self.posterior)
        )
        # A symbol that is never seen gets the marginal.
        seen = joint.sum(1, keepdims=True) > np.finfo(joint.dtype).tiny ** 0.5
        return replace(
            self,
            weights=p_z + 0 * xp.sum(self.weights),  # An invalid problem stays invalid.
            posterior=normalize(xp.where(seen, joint, joint.sum(0))),
            n=xp.ones_like(self.n),
            gaps=matrix_product(loss, p_z) - loss.T,
            counts=xp.eye(len(p_z), dtype=p_z.dtype),
            sample_size=1,
        )

    @property
    def _loss_width(self) -> float:
        return np.inf if self.loss is None else float(np.ptp(self.loss))

    def _need(self, name: str) -> Values:
        """An optional field, or a ValueError that says how to supply it."""
        value = getattr(self, name)
        if value is None:
            option = f"pass {name}=, or " if name in ("scales", "gaps") else ""
            raise ValueError(f"the problem has no {name}: {option}build it with from_learner")
        return value

    def _loss_contrasts(self) -> Contrasts:
        """The loss table without its offsets. Bounds read these, never `loss`."""
        loss, marginal = self._need("loss"), matrix_product(self.weights, self.posterior)
        return restore_digits(loss, Contrasts(*self._need("_contrasts")), self.p_z, marginal)

    def _valid(self) -> Flag:
        valid = check_nonnegative(self.metric, "metric") & check_positive(self.n, "n")
        for name in ("weights", "posterior"):
            law = getattr(self, name)
            # Bounds renormalize, so a finite difference may step off the simplex.
            fits = (law.min() >= 0) & (abs(law.sum(-1) - 1) <= 1e-2)
            valid &= require(fits, f"{name} must hold probabilities that sum to 1")
        if self.scales is not None:
            valid &= check_nonnegative(self.scales, "scales")
        if self.loss is not None:
            valid &= check_finite(self.loss, "loss") & check_nonnegative(self.p_z, "p_z")
        return valid

    def _for_certificate(self) -> Self:
        wide = jax.tree.map(lambda x: np.asarray(x, np.float64), to_numpy(self))
        if all(leaf.dtype == np.float64 for leaf in jax.tree.leaves(self)):
            return wide
        wide._valid()
        fields = {}
        for name in ("weights", "posterior", "p_z"):
            if getattr(wide, name) is not None:
                fields[name] = normalize(getattr(wide, name))
        for name in ("metric", "scales"):
            if (scales := getattr(wide, name)) is not None:
                fields[name] = scales * (1 + 16 * eps(getattr(self, name)))
        if wide.loss is not None and eps(self.loss) > eps(wide.loss):
            fields |= widen_loss(wide.loss, to_numpy(self)._loss_contrasts())
        return replace(wide, **fields)

    def _scenarios(self) -> int:
        return len(self.weights)

    def _sharded(self, mesh: Any) -> Self:
        padded = self._padded(len(self.weights) + -len(self.weights) % mesh.size)
        return replace(padded, sample_size=self.sample_size)

    def _padded(self, scenarios: int) -> Self:
        extra = scenarios - len(self.weights)
        rows = {
            name: np.pad(table, ((0, extra), (0, 0)), "edge")
            for name in ("posterior", "gaps", "counts")
            if extra and (table := getattr(self, name)) is not None
        }
        # The scenarios are no longer the types of a sample size.
        return replace(self, weights=np.pad(self.weights, (0, extra)), sample_size=None, **rows)

    def _without_truth(self) -> Self:
        return replace(self, gaps=None)

    @staticmethod
    def _restore(fields: dict[str, Any], like: Any) -> dict[str, Any]:
        if fields["loss"] is not None:
            marginal = matrix_product(fields["weights"], fields["posterior"])
            fields["_contrasts"] = np.stack(contrasts_of(fields["loss"], fields["p_z"], marginal))
        return fields


def _check_gaps(
    gaps: np.ndarray, law: np.ndarray, metric: np.ndarray, scales: np.ndarray | None
) -> None:
    """Raise if the gaps [S, W], for n = 1, are not centred or exceed the metric or the scales.

    A small table's MGF scales are computed. For a large one, standard deviations stand in: no scale
    is under them.
    """
    gaps, law = gaps[law > 0], law[law > 0]
    means, sizes = law @ gaps, np.sqrt(law @ gaps**2)
    if np.any(off := np.abs(means) > _SLACK * sizes + 1e-12 * sizes.max()):
        raise ValueError(
            f"gaps must have mean 0 over the scenarios, as gen has for a fixed hypothesis, but "
            f"column {np.argmax(off)} does not: subtract each column's mean, or omit gaps"
        )
    if stays_on_host(gaps.T, law):
        own, pairs = table_scales(gaps.T, law, False)
    else:
        squares = sizes[:, None] ** 2 + sizes**2
        variances = (1 - 1e-10) * squares - 2 * (law * gaps.T) @ gaps
        own, pairs = sizes, np.sqrt(np.maximum(variances, 0))
    for name, given, least in (("metric", metric, pairs), ("scales", scales, own)):
        if given is not None and np.any(short := given < least * (1 - _SLACK) - 1e-6 * own.max()):
            place = tuple(np.argwhere(short)[0].tolist())
            raise ValueError(
                f"{name}{list(place)} is {given[place]:.6g}, but the gaps show an MGF scale of at "
                f"least {least[place]:.6g} there, so the bounds could be false: raise it"
            )
