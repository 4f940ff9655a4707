"""What the bounds on a metric space share: the condition on increments, units, and nets."""

import dataclasses
import math
from typing import Any, ClassVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from .._core import (
    Labels,
    Values,
    check_law,
    check_shape,
    is_traced,
    names_of,
    namespace,
    or_inf,
    order_of,
    read64,
    replace,
    round_up,
    tiny,
)
from ..bounds import B_co, BuiltIn, Form, Params, Scope, Settings
from ..measures import farthest_first, negligible, normalize, or_one, safe_power
from ._space import SUPREMUM, MetricSpace

INCREMENTS = "a centred process whose increments obey the space's condition"


@dataclasses.dataclass(frozen=True)
class Increments:
    """The two conditions on increments, as one change-of-measure inequality.

    Let Y be centred with scale 1, and g = Y / factor. Under either condition, for every c > 0::

        E exp((g - offset(c)) / slope(c))  <=  moment

    With an Orlicz norm this is the tangent g <= slope |g|^p + offset at c, and the moment is 2.
    With an MGF scale it is the definition, for p = 2, factor = sqrt 2 and a moment of 1.
    """

    order: float
    factor: float
    log_moment: float
    assumptions: str

    def tangent(self, c: Array) -> tuple[Array, Array]:
        """The slope and the offset."""
        return c ** (1 - self.order) / self.order, (1 - 1 / self.order) * c

    def mean_of_g(self, divergence: Array) -> Array:
        """The most that g can average under a law with this divergence from its own."""
        return safe_power(divergence + self.log_moment, 1 / self.order)

    def maximum(self, count: Array) -> Array:
        """The most that the largest of `count` variables of scale 1 can average."""
        return jnp.where(count > 1, self.factor * self.mean_of_g(jnp.log(count)), 0)


def increments_of(p: float | None) -> Increments:
    if p is None:
        assumptions = "a centred process with log E exp(s (X_u - X_v)) <= s^2 metric[u, v]^2 / 2"
        return Increments(2.0, math.sqrt(2), 0.0, assumptions)
    assumptions = f"a centred process with E exp((|X_u - X_v| / metric[u, v])^{p:g}) <= 2"
    return Increments(p, 1.0, math.log(2), assumptions)


class SelectionBound(BuiltIn):
    """A bound on E sup X, or with `law` on E X_tau for every random point tau of that law."""

    # An array, or None. It is read from any array-like.
    law: Any = eqx.field(default=None, kw_only=True)
    _labels: Labels = eqx.field(default=None, static=True, init=False, repr=False)

    assumptions: ClassVar = INCREMENTS

    def __post_init__(self) -> None:
        self._labels = names_of(self.law)
        if self.law is not None:
            self.law = read64(self.law, "law", 1)
            check_law(self.law, "law")

    @property
    def target(self) -> str:  # pyright: ignore[reportIncompatibleVariableOverride]
        return SUPREMUM if self.law is None else "E X_tau"


class SpaceForm(Form[B_co, MetricSpace]):
    """A form that works in units of the diameter, where no square overflows."""

    diameter: Values
    # Whether any two points differ. It is settled before a cast can flush a distance to 0.
    has_extent: Values
    # For each point, the first at distance 0 from it. The process agrees on the two.
    first_copies: Values

    guards_underflow: ClassVar = True

    def __init__(self, bound: Any, problem: MetricSpace) -> None:
        # Without the labels, spaces of one size share their compiled code.
        self.bound, self.problem = bound, replace(problem, _labels=None)
        if self.given_law is not None:
            check_shape(bound.law, (self.size,), "law", "one probability for each point")
            order = order_of(bound._labels, problem._labels, "law", "the space")
            law = bound.law if order is None else bound.law[order]
            self.bound = replace(bound, law=law, _labels=None)
        self.diameter = problem.metric.max()
        self.has_extent = self.diameter > 0
        self.first_copies = namespace(problem.metric).argmax(problem.metric == 0, axis=1)

    @property
    def size(self) -> int:
        return len(self.problem.metric)

    @property
    def increments(self) -> Increments:
        return increments_of(self.problem.p)

    def settings(self) -> Settings:
        return super().settings()._replace(shards=False)

    def scope(self) -> Scope:
        return super().scope()._replace(assumptions=self.increments.assumptions)

    @property
    def given_law(self) -> Any:
        return getattr(self.bound, "law", None)

    def law(self) -> Array:
        """The law of tau, with the mass of each repeated point on its first copy."""
        return normalize(jnp.zeros_like(self.given_law).at[self.first_copies].add(self.given_law))

    def distinct(self) -> Array:
        return self.first_copies == jnp.arange(self.size)

    def scaled(self, lengths: Values) -> Values:
        """Lengths in units of the diameter. It is for constructors, which see them uncast."""
        return lengths / or_one(self.diameter)

    def in_units(self, value: Array) -> Array:
        """A value for a diameter of 1, in the metric's units, with a margin for sums of N terms."""
        lawful = self.given_law is None or check_law(self.given_law, "law")
        value = round_up(jnp.maximum(self.diameter, tiny(value)) * value, 32 + 2 * self.size)
        return or_inf(lawful, jnp.where(self.has_extent, jnp.maximum(value, tiny(value)), 0))


def positive_law(logits: Params) -> Array:
    """The softmax, with no mass so small that its log is infinite."""
    return normalize(jax.nn.softmax(logits) + negligible(logits))


def net_order(metric: Values, count: int) -> Values:
    """The centre, then each time the point that is farthest from those before it."""
    # Ties must break alike in both dtypes, since parameters are laid out in this order.
    xp = namespace(metric)
    metric = jax.lax.stop_gradient(metric) if is_traced(metric) else metric
    narrow = xp.ldexp(metric, -xp.frexp(metric.max())[1]).astype("float32")
    return farthest_first(lambda point: narrow[point], xp.argmin(narrow.max(0)), count)[0]


def shortest_path(costs: Float[Array, "K K"]) -> Int[Array, " K"]:
    """The cheapest rising path from node 0 to node K - 1, padded in front with node 0.

    The step from i to j > i costs costs[j, i]. Whatever the costs are, the result is a path.
    """
    nodes = jnp.arange(len(costs))

    def reach(totals: Array, step: tuple[Array, Array]) -> tuple[Array, Array]:
        node, row = step
        offers = jnp.where(nodes < node, totals + row, jnp.inf)
        return totals.at[node].set(jnp.where(node > 0, offers.min(), 0)), jnp.argmin(offers)

    costs = jax.lax.stop_gradient(costs)
    before = jax.lax.scan(reach, jnp.zeros_like(costs[0]), (nodes, costs))[1]
    return jax.lax.scan(lambda at, _: (before[at], at), nodes[-1], nodes, reverse=True)[1]
