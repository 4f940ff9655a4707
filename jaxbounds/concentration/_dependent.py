"""Dependent sequences: a finite Markov chain, and processes that a few numbers describe.

For a chain, tau[h, x, y] is the transport distance between the next h steps from x and from y. Each
bound on it is the cost of a coupling of the two futures, which stay together once they have met.
"""

import math
from functools import partial, reduce
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from .._core import (
    Flag,
    Values,
    aligned,
    check_distances,
    check_finite,
    check_law,
    check_nonnegative,
    check_shape,
    compiled,
    eps,
    labels_of,
    matmul,
    or_inf,
    read64,
    read_count,
    replace,
    require,
    round_up,
    storable,
    tiny,
)
from ..measures import in_one_order, normalize, safe_divide, safe_sqrt
from ._finite import from_pairs, obeys_triangle
from ._sizes import as_divisor, cast_sizes, common_dtype, norm, pad_factor, times
from ._source import PowerTail, Source, Tail, Tails
from ._transport import covering_plan, plan_cost

_MAX_STATES, _MAX_STATES_WITH_DISTANCES, _MAX_ENTRIES = 128, 40, 10**8
# Diameters under the cost distance + tau are found at horizons this far apart, on a grid this fine.
_LEVEL_RATIO, _CELLS = 1.25, 512
# Plans are solved afresh for this many steps, and after them whenever the count has doubled.
_FRESH_STEPS = 8
# The binary digits of the longest Gaussian AR(1) path.
_BITS = 53


class _TauBound(NamedTuple):
    """A coupling's cost over 0, 1, ..., H steps, and the probability of not having met after H."""

    costs: Array
    apart: Array

    def beyond(self, steps: Array) -> Array:
        """A bound on tau for any number of steps above H: those still apart start again."""
        horizon, again = len(self.costs) - 1, self.apart.max()
        rounds = jnp.ceil(jnp.maximum(steps - horizon, 0) / horizon)
        # The smaller of their number and the whole geometric series.
        rounds /= jnp.maximum(rounds * (1 - again), 1)
        return self.costs[-1] + self.apart * self.costs[-1].max() * rounds


@storable("concentration.MarkovChain")
class MarkovChain(Source):
    """n steps of a finite Markov chain, for `radius`, `tail_probability` and the rest.

    Let a_i be the largest subgaussian diameter of step i given the past, tau_i as in `tau`, and T
    the sum of the largest tau_i. For a statistic that is 1-Lipschitz in each step, "shifted" is
    2 exp(-max(t - T, 0)**2 / (2 sum a_i**2)): Kontorovich (2014), Theorem 3, repaired below its
    shift. The other methods have no shift, and are 2 exp(-t**2 / (2 sum s_i**2)) with these s_i:

    * "additive": a_i + max tau_i / 2.
    * "contraction": a_i (1 + max tau_i / distance).
    * "coupled": the largest subgaussian diameter of step i under the cost distance + tau_i.
    * "mcdiarmid": max(distance + tau_i) / 2.
    * "minimum": the least of these, for each step and each state before it.

    Deviations are from the statistic's mean under the initial law, not the stationary one.
    pandas arguments are matched by their labels, and the states take the order of `transition`.

    Args:
        transition: Row x is the law of the state after x. At most 128 states, or 40 with distances.
        initial: The law of the first step. By default the bounds hold for every one.
        distances: A metric on the states. The default is the discrete one.
        horizon: How many steps ahead tau is computed. Later ones are bounded by a geometric
            series, which is loose only if the chain has not mixed by then.

    Example:
        >>> chain = jb.concentration.MarkovChain([[0.75, 0.25], [0.25, 0.75]])
        >>> [round(tau, 3) for tau in chain.tau(4)[:, 0, 1].tolist()]
        [0.875, 0.75, 0.5, 0.0]
    """

    transition: Values
    initial: Values | None
    distances: Values | None
    horizon: int = eqx.field(static=True)

    _methods = ("shifted", "mcdiarmid", "additive", "contraction", "coupled", "minimum")
    _strongest = ("shifted", "minimum")

    def __init__(
        self,
        transition: ArrayLike,
        initial: ArrayLike | None = None,
        *,
        distances: ArrayLike | None = None,
        horizon: int = 1024,
    ):
        transition, initial, distances = in_one_order(
            transition=(transition, 0, 1), initial=(initial, 0), distances=(distances, 0, 1)
        )
        self.transition = read64(transition, "transition", ndim=2)
        self.initial = None if initial is None else read64(initial, "initial", ndim=1)
        self.distances = None if distances is None else read64(distances, "distances", ndim=2)
        self.horizon = read_count(horizon, "horizon")
        most = _MAX_STATES if distances is None else _MAX_STATES_WITH_DISTANCES
        if (states := len(self.transition)) > most:
            raise ValueError(f"transition has {states} states, over the limit of {most}")
        self._check_size(self.horizon, "horizon")
        self._valid()

    def tau(self, n: int) -> Float[Array, "n S S"]:
        """The mixing coefficients for a path of n steps, from above.

        Entry [i, x, y] is the transport distance between the rest of the path after step i, from x
        and from y. For the discrete metric it is exact: a sum of total variations. Otherwise it is
        the smaller of that sum times the diameter and the cost of chaining rounded Sinkhorn plans.
        """
        n = read_count(n, "n")
        self._check_size(n, "n")
        return _tau(cast_sizes(self, common_dtype(self)), n)

    def _check_size(self, steps: int, name: str) -> None:
        entries = steps * self.transition.size
        if entries > _MAX_ENTRIES:
            raise ValueError(f"{name} needs {entries} entries, over the limit of {_MAX_ENTRIES}")

    def _valid(self) -> Flag:
        square = (len(self.transition),) * 2
        check_shape(self.transition, square, "transition", "a square matrix")
        valid = check_law(self.transition, "transition")
        if self.initial is not None:
            check_shape(self.initial, square[:1], "initial", "one entry for each state")
            valid &= check_law(self.initial, "initial")
        if self.distances is not None:
            check_shape(self.distances, square, "distances", "a row for each state")
            valid &= check_distances(self.distances, "distances")
            message = "distances must obey the triangle inequality"
            valid &= require(obeys_triangle(self.distances), message)
        return valid

    def _couple(self, steps: int) -> tuple[Array, Array, list[_TauBound]]:
        """The unit of distance, and in that unit the distances and the couplings' bounds on tau."""
        distinct = 1 - jnp.eye(len(self.transition), dtype=self.transition.dtype)
        given = distinct * (1 if self.distances is None else self.distances)
        given = jnp.maximum(given, given.T)
        distances = given / as_divisor(given.max())
        transition = normalize(self.transition)
        found = [_maximal_coupling(transition, steps)]
        if self.distances is not None and len(transition) > 1:
            # The distances are at most 1 in value, but their largest still carries a gradient.
            maximal = found[0]._replace(costs=found[0].costs * distances.max())
            found = [maximal, _stepwise_coupling(transition, distances, steps)]
        return jax.lax.stop_gradient(given.max()), distances, found

    def _tails(self, p: Array | int) -> Tails:
        unit, distances, found = self._couple(self.horizon)
        tau = reduce(jnp.minimum, [coupling.costs for coupling in found])
        laws = self.transition
        if self.initial is not None:
            laws = jnp.concatenate([laws, self.initial[None]])
        scales = _step_scales(laws, distances, tau)
        states, h = len(self.transition), jnp.arange(self.horizon + 1)
        later = {name: each[:, :states].max(1) for name, each in scales.items()}
        first = {name: each[:, -1] for name, each in scales.items()}
        if self.initial is None:
            first = _scales_for_any_law(distances, tau)

        def at(n: Array) -> dict[str, Tail]:
            n = jax.lax.stop_gradient(jnp.ceil(n))
            far = reduce(jnp.minimum, [coupling.beyond(n - 1) for coupling in found])
            # Past the horizon, every cost is at most this multiple of the last one computed.
            growth = jnp.maximum(safe_divide(distances + far, distances + tau[-1]).max(), 1)
            last = jnp.minimum(n - 1, self.horizon).astype(h.dtype)
            rest = jnp.sqrt(jnp.maximum(n - 2 - self.horizon, 0))
            shift = jnp.sum(tau.max((1, 2)) * (h < n)) + far.max() * jnp.maximum(n - 1 - h[-1], 0)
            tails: dict[str, Tail] = {}
            for name in self._methods:
                grown = jnp.ones_like(growth) if name == "shifted" else growth
                ends = jnp.stack([first[name][last], times(rest, later[name][-1])])
                steps = jnp.append(jnp.where(h < n - 1, later[name], 0), times(grown, ends))
                moved = times(unit, shift / n) if name == "shifted" else 0.0
                tails[name] = PowerTail(times(unit, norm(steps) / n), shift=moved)
            return tails

        return at


@compiled
def _tau(chain: MarkovChain, n: int) -> Array:
    unit, _, found = chain._couple(max(n - 1, 1))
    tau = reduce(jnp.minimum, [coupling.costs for coupling in found])
    return or_inf(chain._valid(), times(unit, tau[:n][::-1]))


def _step_scales(laws: Array, distances: Array, tau: Array) -> dict[str, Array]:
    """Each method's scale for a step with h steps after it, [h, law of the step]."""
    horizon = len(tau) - 1
    powers = np.ceil(_LEVEL_RATIO ** np.arange(np.log(horizon) / np.log(_LEVEL_RATIO)))
    levels = np.unique([0, *np.minimum(powers, horizon), horizon]).astype(int)
    logs = jnp.where(laws > 0, jnp.log(jnp.where(laws > 0, laws, 1)), -jnp.inf)

    def sizes(cost: Array, log_weights: Array) -> tuple[Array, Array]:
        law = from_pairs(cost, log_weights, _CELLS)
        return law._diameter(2), law._metric_diameter()

    found = jax.lax.map(lambda t: jax.vmap(partial(sizes, distances + t))(logs), tau[levels])
    # The true tau grows with the horizon, so the next level up covers each step.
    coupled, span = (each[np.searchsorted(levels, np.arange(horizon + 1))] for each in found)
    scales = _scales_by_method(coupled[0], coupled, distances, tau)
    return scales | {"minimum": jnp.minimum(scales["minimum"], span / 2)}


def _scales_for_any_law(distances: Array, tau: Array) -> dict[str, Array]:
    """The scales with the metric diameter for the subgaussian one, which needs no law."""
    coupled = (distances + tau).max((1, 2))[:, None]
    return {
        name: s[:, 0] for name, s in _scales_by_method(coupled[0], coupled, distances, tau).items()
    }


def _scales_by_method(
    diameter: Array, coupled: Array, distances: Array, tau: Array
) -> dict[str, Array]:
    parted = (distances < tiny(distances)) & (tau > 0)
    stretch = jnp.where(parted, jnp.inf, safe_divide(tau, distances))
    scales = {
        "mcdiarmid": (distances + tau).max((1, 2))[:, None] / 2 + jnp.zeros_like(diameter),
        "additive": diameter + tau.max((1, 2))[:, None] / 2,
        # States at distance 0 can have different futures, so here inf times 0 is not 0.
        "contraction": jnp.where(
            jnp.isinf(stretch).any((1, 2))[:, None],
            jnp.inf,
            times(1 + stretch.max((1, 2))[:, None], diameter),
        ),
        "coupled": coupled,
    }
    shifted = jnp.broadcast_to(diameter, coupled.shape)
    return scales | {"minimum": reduce(jnp.minimum, scales.values()), "shifted": shifted}


def _maximal_coupling(transition: Array, steps: int) -> _TauBound:
    """The sum of TV(P**k[x], P**k[y]) over k, which is tau itself for the discrete metric."""
    distinct = 1 - jnp.eye(len(transition), dtype=transition.dtype)

    def step(state: tuple[Array, Array, Array], _: None) -> tuple[tuple, Array]:
        rows, total, _apart = state
        rows = matmul(transition, rows)
        # Only differences of rows matter. Without their common part, rounding decays as they do.
        rows -= rows[0]
        apart = jnp.abs(rows[:, None] - rows).sum(-1) / 2
        return (rows, total + apart, apart), total + apart

    start = 1 - distinct, jnp.zeros_like(distinct), distinct
    (_, _, apart), costs = jax.lax.scan(step, start, length=steps)
    # An error made at one step is in proportion to the distance there, and lasts as long as tau.
    memory = 1 + jax.lax.stop_gradient(costs.max((1, 2), keepdims=True))
    error = (16 + len(transition)) * eps(transition) * memory * distinct
    costs = jnp.concatenate([start[1][None], costs + error * memory])
    return _TauBound(costs, jnp.minimum(apart + error[-1], 1))


def _stepwise_coupling(transition: Array, distances: Array, steps: int) -> _TauBound:
    """B[h](x, y) = the cost of a plan from P[x] to P[y] under distances + B[h - 1].

    Any plan will do, so one is kept while the costs change little.
    """
    count = len(transition)
    first, second = np.triu_indices(count, 1)
    pair = np.zeros((count, count), int)
    pair[first, second] = pair[second, first] = 1 + np.arange(len(first))

    gaps = transition[first] - transition[second]
    # The rows were cast, and divided by their sums.
    errors = (2 + count) * eps(gaps) / 2 * (transition[first] + transition[second])

    def solve(cost: Array, _: Array) -> Array:
        return jax.vmap(covering_plan, (0, 0, None))(gaps, errors, cost)

    def mean(plans: Array, cost: Array) -> Array:
        return jnp.pad(plan_cost(plans, cost), (1, 0))[pair]

    def step(state: tuple[Array, Array, Array], fresh: Array) -> tuple[tuple, Array]:
        plans, total, apart = state
        plans = jax.lax.cond(fresh, solve, lambda _, kept: kept, distances + total, plans)
        total = mean(plans, distances + total)
        return (plans, total, jnp.minimum(mean(plans, apart), 1)), total

    h, zero = np.arange(1, steps + 1), jnp.zeros_like(distances)
    start = jnp.zeros((len(first), count, count), zero.dtype), zero, zero + (pair > 0)
    fresh = (h <= _FRESH_STEPS) | (h & (h - 1) == 0)
    (_, _, apart), costs = jax.lax.scan(jax.checkpoint(step), start, fresh)
    return _TauBound(jnp.concatenate([zero[None], costs]), apart)


@storable("concentration.MixingProcess")
class MixingProcess(Source):
    """Any dependent sequence, given by the inputs of Kontorovich (2014), Theorem 3.

    As for a `Product`, one draw is the whole sequence, and n counts independent copies of it. For a
    statistic that is 1-Lipschitz in each step, with T = sum(tau), the methods are:

    * "shifted": 2 exp(-max(t - T, 0)**2 / (2 sum diameters**2)), which is that theorem, repaired.
    * "additive": 2 exp(-t**2 / (2 sum (diameters + tau / 2)**2)), useful even if T is O(n).

    Args:
        diameters: For each step, its largest subgaussian diameter given the past.
        tau: For each step, the largest transport distance between the futures of two of its values.

    Example:
        >>> process = jb.concentration.MixingProcess([0.6] * 100, tau=[1] * 99 + [0])
        >>> print(f"{jb.concentration.radius(process, delta=0.05):.1f}")
        29.8
    """

    diameters: Values
    tau: Values

    _methods = _strongest = ("shifted", "additive")

    def __init__(self, diameters: ArrayLike, tau: ArrayLike):
        tau = aligned(tau, labels_of(diameters), "tau", "diameters")
        self.diameters, self.tau = read64(diameters, "diameters", 1), read64(tau, "tau", 1)
        check_shape(self.tau, self.diameters.shape, "tau", "one for each of diameters")
        self._valid()

    def _valid(self) -> Flag:
        return check_nonnegative(self.diameters, "diameters") & check_nonnegative(self.tau, "tau")

    def _tails(self, p: Array | int) -> Tails:
        return lambda n: {
            "shifted": PowerTail(times(norm(self.diameters), n**-0.5), shift=self.tau.sum()),
            "additive": PowerTail(times(norm(self.diameters + self.tau / 2), n**-0.5)),
        }


@storable("concentration.GaussianAR1")
class GaussianAR1(Source):
    """n steps of X[i + 1] = coefficient X[i] + noise, with Gaussian noise.

    Its tau is infinite, so Kontorovich (2014), Theorem 3 says nothing. But each step brings two
    paths closer by r = abs(coefficient). For a statistic that is 1-Lipschitz in each step, that
    gives 2 exp(-t**2 / (2 sum s_i**2)), where s_i is (1 + r + ... + r**(n - i)) times a size of
    step i given the past:

    * "contraction": its subgaussian diameter.
    * "gaussian": its standard deviation, which is smaller by sqrt(2). For the mean, and a
      coefficient that is not negative, this is the exact scale.

    Args:
        coefficient: The weight of the last value.
        scale: The standard deviation of the noise.
        initial_scale: That of the first step. The default is the stationary one, which needs
            abs(coefficient) < 1.

    Example:
        >>> c = jb.concentration
        >>> print(f"{c.radius(c.GaussianAR1(0.5), n=1000, delta=0.05):.3f}")
        0.172
    """

    coefficient: Values
    scale: Values
    initial_scale: Values | None

    _methods = _strongest = ("contraction",)

    def __init__(
        self,
        coefficient: ArrayLike,
        scale: ArrayLike = 1.0,
        *,
        initial_scale: ArrayLike | None = None,
    ):
        self.coefficient = read64(coefficient, "coefficient", ndim=0)
        self.scale = read64(scale, "scale", ndim=0)
        given = initial_scale is not None
        self.initial_scale = read64(initial_scale, "initial_scale", ndim=0) if given else None
        self._valid()

    def _valid(self) -> Flag:
        valid = check_finite(self.coefficient, "coefficient")
        valid &= check_nonnegative(self.scale, "scale")
        if self.initial_scale is not None:
            return valid & check_nonnegative(self.initial_scale, "initial_scale")
        message = "coefficient must lie strictly between -1 and 1, or else give initial_scale"
        return valid & require(abs(self.coefficient) < 1, message)

    def _has_gaussian(self) -> bool:
        return True

    def _with_padded_factors(self) -> Self:
        scale, initial = jax.tree.map(pad_factor, (self.scale, self.initial_scale))
        return replace(self, scale=scale, initial_scale=initial)

    def _tails(self, p: Array | int) -> Tails:
        # The error of a power grows with its exponent, so the margin goes on the base.
        rate = round_up(jnp.abs(self.coefficient), 2)
        initial = self.initial_scale
        if initial is None:
            initial = self.scale / safe_sqrt((1 - rate) * (1 + rate))

        def at(n: Array) -> dict[str, Tail]:
            n = jax.lax.stop_gradient(jnp.ceil(n))
            last, squares = _geometric_sums(rate, n - 1)
            sizes = times(jnp.stack([initial, self.scale]), jnp.stack([1 + rate * last, squares]))
            scale = jnp.where(n < 2.0**_BITS, times(1 / n, norm(sizes)), jnp.inf)
            return {"contraction": PowerTail(math.sqrt(2) * scale), "gaussian": PowerTail(scale)}

        return at


def _geometric_sums(rate: Array, count: Array) -> tuple[Array, Array]:
    """g[count] and the norm of g[1..count], where g[k] = 1 + rate + ... + rate**(k - 1).

    The closed form cancels near rate 1, so runs of terms are joined along the binary digits of the
    count instead, by g[a + k] = g[a] + rate**a g[k], in which all is positive.
    """

    def join(left: Array, right: Array) -> Array:
        (length, power, g, total, squares), (more, factor, tail, sums, tails) = left, right
        squares += more * g**2 + 2 * g * power * sums + power**2 * tails
        total += more * g + power * sums
        return jnp.stack([length + more, power * factor, g + power * tail, total, squares])

    one = jnp.ones(5, rate.dtype).at[1].set(rate)

    def digit(run: Array, place: Array) -> tuple[Array, None]:
        run = join(run, run)
        return jnp.where(jnp.floor(count / place) % 2 == 1, join(run, one), run), None

    places = jnp.asarray(2.0 ** np.arange(_BITS)[::-1], rate.dtype)
    run = jax.lax.scan(digit, jnp.zeros_like(one).at[1].set(1), places)[0]
    return run[2], safe_sqrt(run[4])
