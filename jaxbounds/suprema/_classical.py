"""The classical bounds: the union bound, Dudley's chain, and majorizing measures."""

import math
from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import Values, eps, matmul, namespace, storable
from ..bounds import B_co, BuiltIn, Params, Settings, form_of, steps_within
from ..measures import normalize, safe_divide, safe_log, safe_power
from ._form import INCREMENTS, SelectionBound, SpaceForm, net_order, positive_law, shortest_path
from ._space import SUPREMUM, MetricSpace

# The ratio of neighbouring radii in the proof. It about minimizes the constant for p = 2.
_RATIO = 3.8
# The radii that a chain of balls chooses from, in units of the diameter.
_GRID = np.linspace(0, 1, 33) ** 3
# A search smooths the largest value over the points, on this fraction of its size.
_SMOOTHING = 3e-3


@storable("UnionBound")
class Union(SelectionBound):
    """The union bound over the N distinct points::

        E sup X  <=  m(N) max_t s_t
        E X_tau  <=  sum_t law[t] s_t m(1 / law[t])

    Here m(N) is sqrt(2 log N) for MGF scales, and log(2 N)^(1/p) for Orlicz norms. The s_t are the
    distances from the best centre, or the space's `scales` if those do better. It has no
    parameters.

    Args:
        law: the law of a random point tau, which may depend on X in any way; shape [N].

    >>> print(f"{jb.suprema.Union()(jb.suprema.MetricSpace.from_points([-1, 0, 1])):.3f}")
    1.482
    """


@storable("Dudley")
class Dudley(BuiltIn):
    """Dudley's chaining bound, on the nets that take each next point farthest from the others.

    The first n points cover the space within r_n. With m as in :class:`Union`, for the best sizes
    1 = n_0 < n_1 < ... < n_K = N::

        E sup X  <=  sum_k r_(n_(k-1)) m(n_k - n_(k-1) + 1)

    It takes MGF scales or Orlicz norms, and has no parameters.

    Args:
        integral: give the entropy integral, which is never smaller: 4 times the integral of
            m(n(x)) over 0 < x < r_1 / 2, where n(x) is the least n with r_n <= x.

    >>> space = jb.suprema.MetricSpace.from_points([-1, 0, 1])
    >>> print(f"{jb.suprema.Dudley()(space):.3f}")
    1.482
    """

    integral: bool = eqx.field(default=False, static=True, kw_only=True)

    target: ClassVar = SUPREMUM
    assumptions: ClassVar = INCREMENTS


@storable("MajorizingMeasure")
class MajorizingMeasure(SelectionBound):
    """The Fernique-Talagrand bound, with explicit constants.

    This is Chu and Raginsky (2023), Theorem 8 and equation 19. For any law mu on the points, let
    J(t) be the integral of log(1 / mu(B(t, x)))^(1/p) over x > 0, which is a finite sum. With J the
    largest J(t), or its mean under `law`::

        E sup X, or E X_tau  <=  C_p J + 1.95 (log 2)^(1/p) diam,      C_1 < 4.55,  C_2 < 3.99

    That is for Orlicz norms. For MGF scales p = 2, and the bound is the least over 0 < theta < 1
    of sqrt(2 / theta) (C_2 J + 1.95 sqrt(-log(1 - theta) / 2) diam). The measure mu is the
    parameter, and a result's `prior`. It must not depend on X.

    Args:
        law: the law of a random point tau, which may depend on X in any way; shape [N].
        sharp: if false, the last line of that paper's proof, 4 * 2^(2/p) (J + 2 diam). MGF scales
            are then multiplied by sqrt(8/3), which makes them Orlicz norms.

    >>> space = jb.suprema.MetricSpace([[0, 1], [1, 0]], p=1)
    >>> print(f"{jb.suprema.MajorizingMeasure(sharp=False)(space):.2f}")
    43.09
    """

    sharp: bool = eqx.field(default=True, static=True, kw_only=True)


@storable("BallChain")
class BallChain(SelectionBound):
    """The chain that proves :class:`MajorizingMeasure`, before an integral replaces its sum.

    For any law mu and radii diam = e_0 > ... > e_K = 0, with h_k(t) = log(1 / mu(B(t, e_k)))::

        E X_tau  <=  E sum_k min(diam, e_k + e_(k-1)) ((h_k + h_(k-1))(tau)^(1/p) + (log 2)^(1/p))

    For E sup X, the worst point stands for tau. That is for Orlicz norms; MGF scales are treated
    as in :class:`MajorizingMeasure`. The radii are a shortest path among 33 of the distances. The
    measure mu is the parameter, and a result's `prior`.

    Args:
        law: the law of a random point tau, which may depend on X in any way; shape [N].

    >>> print(f"{jb.suprema.BallChain()(jb.suprema.MetricSpace([[0, 1], [1, 0]], p=1)):.3f}")
    1.386
    """


@form_of(Union, MetricSpace)
class _Union(SpaceForm[Union]):
    # A row for each centre: the scales of X_t less the process there.
    lengths: Values
    scales: Values | None

    def __init__(self, bound: Union, problem: MetricSpace) -> None:
        super().__init__(bound, problem)
        self.lengths = self.scaled(problem.metric)
        self.scales = None if problem.scales is None else self.scaled(problem.scales)

    def __call__(self, params: Params) -> Array:
        rows = self.lengths if self.scales is None else jnp.vstack([self.lengths, self.scales])
        if self.given_law is not None:
            law, increments = self.law(), self.increments
            means = increments.mean_of_g((self.size + 8) * eps(law) - safe_log(law))
            return self.in_units(increments.factor * matmul(rows, law * means).min())
        count = self.distinct().sum().astype(rows.dtype)
        return self.in_units(rows.max(1).min() * self.increments.maximum(count))


@form_of(Dudley, MetricSpace)
class _Dudley(SpaceForm[Dudley]):
    # A row for each point, in the nets' order.
    lengths: Values

    def __init__(self, bound: Dudley, problem: MetricSpace) -> None:
        super().__init__(bound, problem)
        self.lengths = self.scaled(problem.metric)[net_order(problem.metric, self.size)]

    def __call__(self, params: Params) -> Array:
        def cover(nearest: Array, row: Array) -> tuple[Array, Array]:
            nearest = jnp.minimum(nearest, row)
            return nearest, nearest.max()

        radii = jax.lax.scan(cover, self.lengths[0], self.lengths)[1]
        nodes = jnp.arange(self.size)
        maxima = self.increments.maximum(nodes.astype(radii.dtype) + 1)
        if self.bound.integral:
            ends = jnp.minimum(radii, radii[0] / 2)
            return self.in_units(4 * matmul(ends[:-1] - ends[1:], maxima[1:]))
        path = shortest_path(radii * maxima[abs(nodes[:, None] - nodes)])
        return self.in_units(matmul(radii[path[:-1]], maxima[jnp.diff(path)]))


class _Majorizing(SpaceForm[B_co]):
    """Both bounds are a cost for each point, and a length that multiplies the log-moment."""

    def parts(self, measure: Array) -> tuple[Array, Array]:
        raise NotImplementedError

    def init(self) -> Params:
        # The reciprocal of a ball's count gives each cluster of that size the same mass.
        metric = self.problem.metric
        radii = self.diameter * jnp.array([0, 1 / 16, 1 / 4, 1 / 2], metric.dtype)
        counts = (metric <= radii[:, None, None]).sum(-1).astype(metric.dtype)
        measure = normalize(1 / counts).mean(0)
        if self.given_law is not None:
            measure = 0.1 * measure + 0.9 * self.law()
        return {"measure_logits": jnp.log(measure)}

    def settings(self) -> Settings:
        steps = steps_within(self.size * (self.size + 500), 500, budget=1e8, least=20)
        return super().settings()._replace(steps=steps)

    def prior(self, params: Params) -> Array:
        return positive_law(params["measure_logits"])

    def __call__(self, params: Params) -> Array:
        costs, length = self.parts(self.prior(params))
        return self.in_units(self.total(self.selected(costs), length))

    def objective(self, params: Params, key: Array) -> Array:
        if self.given_law is not None:
            return self(params)
        costs, length = self.parts(self.prior(params))
        width = _SMOOTHING * jax.lax.stop_gradient(costs.max() + 1e-3)
        return self.in_units(self.total(width * jax.nn.logsumexp(costs / width), length))

    def selected(self, costs: Array) -> Array:
        """The worst over the last axis, which is the points', or the mean under the law."""
        return costs.max(-1) if self.given_law is None else matmul(costs, self.law())

    def total(self, cost: Array, length: Array) -> Array:
        if self.problem.p is not None:
            return cost + math.log(2) ** (1 / self.problem.p) * length
        # With c = -log(1 - theta) / 2, the best c solves exp(2c) - 1 = 2 sqrt(c) (ratio + sqrt c).
        # Any c > 0 is valid.
        ratio = jax.lax.stop_gradient(safe_divide(cost, length)) + 1e-6
        c = jnp.log1p(ratio ** (2 / 3))
        for _ in range(6):
            c = jnp.log1p(2 * jnp.sqrt(c) * ratio + 2 * c) / 2
        return jnp.sqrt(-2 / jnp.expm1(-2 * c)) * (cost + jnp.sqrt(c) * length)


def _log_inverse_masses(shells: Array) -> Array:
    """-log of each ball's mass, from the masses of a point's shells, without the last ball."""
    # From the mass outside, since a root would magnify the rounding of a mass near 1.
    outside = jax.lax.cumsum(shells[:, 1:], axis=1, reverse=True)
    return jnp.log1p(safe_divide(outside, jnp.cumsum(shells[:, :-1], axis=1)))


@form_of(MajorizingMeasure, MetricSpace)
class _Integral(_Majorizing[MajorizingMeasure]):
    # For each point, all points from the nearest, and the gaps between their distances.
    order: Values
    gaps: Values

    def __init__(self, bound: MajorizingMeasure, problem: MetricSpace) -> None:
        SpaceForm.__init__(self, bound, problem)
        xp, metric = namespace(problem.metric), self.scaled(problem.metric)
        self.order = xp.argsort(metric, axis=1).astype("int32")
        self.gaps = xp.diff(xp.take_along_axis(metric, self.order, axis=1), axis=1)

    def parts(self, measure: Array) -> tuple[Array, Array]:
        heights = safe_power(_log_inverse_masses(measure[self.order]), 1 / self.increments.order)
        return (self.gaps * heights).sum(1), jnp.ones((), measure.dtype)

    def total(self, cost: Array, length: Array) -> Array:
        root_of_two = 2 ** (1 / self.increments.order)
        if not self.bound.sharp:
            to_orlicz = math.sqrt(8 / 3) if self.problem.p is None else 1
            return to_orlicz * 4 * root_of_two**2 * (cost + 2 * length)
        constant = (1 + _RATIO) * (1 + (root_of_two - 1) / _RATIO) / math.log(_RATIO)
        return super().total(constant * cost, (1 + (1 + 1 / _RATIO) / math.log(_RATIO)) * length)


@form_of(BallChain, MetricSpace)
class _Balls(_Majorizing[BallChain]):
    lengths: Values
    # The first radius of the grid that reaches from one point to another.
    shells: Values

    def __init__(self, bound: BallChain, problem: MetricSpace) -> None:
        SpaceForm.__init__(self, bound, problem)
        self.lengths = self.scaled(problem.metric)
        self.shells = namespace(self.lengths).searchsorted(_GRID[:-1], self.lengths).astype("int32")

    def starts(self) -> list[Params]:
        # The radii follow the measure, so a search may miss the one that suits a single level.
        metric = self.problem.metric
        return [{"measure_logits": -jnp.log((metric == 0).sum(1).astype(metric.dtype))}]

    def parts(self, measure: Array) -> tuple[Array, Array]:
        empty = jnp.zeros(len(_GRID), measure.dtype)
        # Each radius shrinks to the largest distance within it, which keeps its balls.
        radii = jax.lax.cummax(empty.at[self.shells].max(self.lengths))
        masses = jax.vmap(lambda shells: empty.at[shells].add(measure))(self.shells)
        logs = jnp.pad(_log_inverse_masses(masses), ((0, 0), (0, 1))).T

        def step(inner: Array, outer: Array) -> tuple[Array, Array]:
            length = jnp.where(inner < outer, jnp.minimum(radii[inner] + radii[outer], 1), 0)
            heights = safe_power(logs[inner] + logs[outer], 1 / self.increments.order)
            return length[..., None] * heights, length

        nodes = jnp.arange(len(_GRID))
        costs, lengths = step(nodes, nodes[:, None])
        # For MGF scales this weight stands in for the one that the path's own theta will give.
        weight = math.log(2) ** (1 / self.problem.p) if self.problem.p else 1
        path = shortest_path(self.selected(costs) + weight * lengths)
        costs, lengths = step(path[:-1], path[1:])
        return costs.sum(0), lengths.sum()
