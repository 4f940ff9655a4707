"""The union bound and Dudley's bound, for comparison."""

from typing import ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core import Values, eps, matmul, storable
from ..bounds import BuiltIn, Params, form_of
from ..measures import safe_log
from ._base import INCREMENTS, Selecting, SpaceForm
from ._nets import net_order, shortest_path
from ._space import SUPREMUM, MetricSpace


@storable("UnionBound")
class Union(Selecting):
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
