"""Transductive bounds: along any chain of couplings, or along nested partitions.

With h the difference of two hypotheses' losses, the edge between them carries the gap
mean_i (h(Z'_i) - h(Z_i)). Swapping Z_i with Z'_i only flips a sign, so given the unordered pairs
that gap has the MGF scale sqrt(sum_i (h(Z'_i) - h(Z_i))^2) / n: the edge's spread. Chu and
Raginsky's 2 d / sqrt(n) is never below it.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import (
    Columns,
    Flag,
    Values,
    check_distances,
    check_shape,
    eps,
    is_traced,
    names_of,
    namespace,
    read,
    read_count,
    refuse_above,
    replace,
    require,
    round_up,
    storable,
    tiny,
)
from ..bounds import Params, Settings, form_of, steps_within
from ..finite import MAX_DENSE
from ..measures import (
    as_masses,
    farthest_first,
    in_one_order,
    matrix_product,
    negligible,
    normalize,
    or_one,
    psi_terms,
    root,
    round_to_marginals,
    safe_divide,
    safe_log,
    safe_sqrt,
    summation_margin,
    unit_of,
    without_gradient,
)
from ..transport import entropic_coupling, sinkhorn_potentials
from ._base import ObservedBound, ObservedForm, as_rows, relative_entropy
from ._problem import TABLES, TRANSDUCTIVE_GAP, ObservedProblem, check_pairing

# The kernel is free, so it can take up the potentials: a few Sinkhorn steps keep it near feasible.
_ITERATIONS = 4
_PAIRS = "levels by pairs of hypotheses"


class TransductiveBound(ObservedBound):
    levels: int = eqx.field(default=None, static=True)
    level_weights: Values | None = eqx.field(default=None, kw_only=True)
    theta: Values | None = eqx.field(default=None, kw_only=True)
    sharp: bool = eqx.field(default=True, static=True, kw_only=True)
    paired: bool = eqx.field(default=True, static=True, kw_only=True)

    target: ClassVar = TRANSDUCTIVE_GAP
    assumptions: ClassVar = (
        "a sample and a ghost sample, all independent and of one law; "
        "the hypotheses and the bound's arguments were fixed before both"
    )

    def _samples(self, problem: ObservedProblem) -> tuple:
        return problem.losses, problem.ghost_losses

    def _read_levels(self, stack: Values | None, name: str, default: int) -> None:
        """Take the number of levels from whichever argument gives it, and check the others."""
        thetas = self.theta if getattr(self.theta, "ndim", 0) else None
        given = {name: stack, "level_weights": self.level_weights, "theta": thetas}
        given = {key: value for key, value in given.items() if value is not None}
        implied = next(map(len, given.values()), default)
        self.levels = read_count(implied if self.levels is None else self.levels, "levels")
        for key, value in given.items():
            shape = (self.levels, *(value.shape[1:] if key == name else ()))
            check_shape(value, shape, key, "an entry for each level")
        if isinstance(self.level_weights, np.ndarray) and not self.level_weights.all():
            raise ValueError("level_weights must be positive: drop the levels of weight 0")


_Bound = TypeVar("_Bound", bound=TransductiveBound, covariant=True)


class Spreads:
    """The edges' spreads, as distances between points, in the problem's precision."""

    def __init__(self, problem: ObservedProblem, paired: bool, xp: Any = None) -> None:
        losses, ghost = problem._contrasts()
        xp = xp or namespace(losses, ghost)
        both, n = xp.concatenate([losses, ghost], 1), losses.shape[1]
        # A unit keeps the squares in range.
        unit = or_one(without_gradient(abs(both).max()))
        both, self.unit = both / unit, unit / n
        self.points = both[:, n:] - both[:, :n] if paired else math.sqrt(2) * both
        # How far rounding may have moved each point.
        sizes = (both * both).sum(1)
        if both.dtype == np.float32:
            rest = xp.hstack([problem._dropped_from(name) for name in TABLES])
            dropped = xp.square(rest / unit).sum(1)
            sizes = sizes + dropped + dropped[0]
        self.errors = xp.asarray(8 * eps(both) * (self.unit * root(sizes)))
        if paired:
            self.errors += xp.where(check_pairing(losses, ghost), 0, np.nan).astype(both.dtype)

    def to(self, ends: Values) -> Values:
        """The spread of the edge from each hypothesis w to ends[w]."""
        differences = self.points - self.points[ends]
        spreads = self.unit * root((differences**2).sum(-1)) + self.errors + self.errors[ends]
        return spreads * (1 + summation_margin(differences.T)) * (ends != np.arange(len(ends)))

    def all_pairs(self) -> Values:
        size = len(self.points)
        refuse_above(size**2, MAX_DENSE, "the pairs of hypotheses", "use AudibertBousquet")
        gram = matrix_product(self.points, self.points.T)
        # The products cancel in a squared distance.
        norms = gram.diagonal() * (1 + 4 * summation_margin(self.points.T))
        lengths = self.unit * root(norms[:, None] + norms - 2 * gram)
        return (lengths + self.errors[:, None] + self.errors) * ~np.eye(size, dtype=bool)


class _TransductiveForm(ObservedForm[_Bound]):
    """A chain of levels, each of which has its share of delta."""

    # The spread of each edge, in a shape that broadcasts against the levels' masses.
    spreads: Values

    def edges(self, params: Params) -> tuple[Array, Array, Array]:
        """For each level and edge: the mass, the reference mass, and whether its ends differ."""
        raise NotImplementedError

    def printed(self, masses: Array, reference: Array, spreads: Array, delta: Array) -> Array:
        """What the printed formula has inside the sum over levels."""
        raise NotImplementedError

    def deltas(self) -> Array:
        return self.bound.delta * self.law("level_weights", self.bound.levels)

    def value(self, params: Params) -> Array:
        return self.shares(params).sum()

    def shares(self, params: Params) -> Array:
        masses, references, moves = self.edges(params)
        unit = jax.lax.stop_gradient(unit_of(self.spreads))
        spreads = jnp.broadcast_to(self.spreads / unit, masses.shape)
        deltas, levels = self.deltas(), self.bound.levels

        def term(masses: Array, reference: Array, spreads: Array, *rest: Array) -> Array:
            moves, delta, theta = rest
            known = reference >= tiny(reference)
            # No gap exceeds sqrt(n) spreads. That bounds the mass that the reference misses, and
            # the error of the marginals.
            stray = jnp.sum(jnp.where(known, 0, masses) * spreads)
            stray += 2 * summation_margin(self.posterior()) * spreads.max()
            masses = jnp.where(known, masses, 0)
            if self.bound.sharp:
                value = _sharp(masses * moves, reference * moves, spreads, delta, theta)
            else:
                value = math.sqrt(24) * self.printed(masses, reference, spreads, delta)
            return value * (1 + summation_margin(masses)) + stray * jnp.sqrt(self.problem.n)

        rows = (x.reshape(levels, -1) for x in (masses, references, spreads, moves))
        return round_up(unit * jax.vmap(term)(*rows, deltas, self.theta(deltas)), 128)

    def guess(self, name: str) -> Array:
        if name == "level_weights":
            return self.law(name, self.bound.levels)
        return self.theta(self.deltas()) if name == "theta" else self.posterior()


def _sharp(masses: Array, reference: Array, spreads: Array, delta: Array, theta: Array) -> Array:
    """Cauchy-Schwarz, then Donsker-Varadhan, on the part of a level that moves."""
    moved = masses.sum()
    law = safe_divide(masses, moved)
    divergence = relative_entropy(law, safe_divide(reference, reference.sum()))
    budget = divergence - jnp.log1p(-theta) / 2 - jnp.log(delta)
    return moved * safe_sqrt(jnp.sum(law * spreads**2)) * jnp.sqrt(2 * budget / theta)


@storable("tails.Transductive")
class Transductive(TransductiveBound):
    """Chu and Raginsky (2023), Theorem 7, on :meth:`ObservedProblem.transductive_gap`.

    Couplings F_1, ..., F_K lead from the posterior to the prior. F_k moves the mass m_k, and G_k
    and R_k are F_k and its reference, each conditioned on u != v. With h the difference of the
    losses of u and v, s(u, v)^2 = sum_i (h(Z'_i) - h(Z_i))^2 / n^2. With probability 1 - delta,
    for all posteriors and couplings at once::

        |gap|  <=  sum_k m_k sqrt(<G_k, s^2> (2 D(G_k || R_k) + c_k) / theta_k)
        c_k = 2 log(1 / (level_weights[k] delta)) - log(1 - theta_k)

    Mass on a pair that its reference leaves out adds sqrt(n) s, which holds always. The loss need
    not be bounded. The couplings may be tuned on the data; the arguments may not. The default
    references are uniform, and :func:`fit` finds far better ones. K W^2 may be 2e7 at most.

    Args:
        levels: the number K of couplings; by default that of `references`, else 1.
        delta: the probability of failure.
        prior: the law at which the chain ends, shape [W]; uniform by default.
        references: a law on pairs for each level, shape [K, W, W]. By default u is uniform, and
            so is v but at the last level, where it follows the prior.
        level_weights: each level's share of delta, shape [K]; equal by default.
        theta: a number in (0, 1), or one for each level. The default is the best for a divergence
            of log W.
        sharp: False gives the paper's formula, with its distance d and its constant 96.
        paired: False puts the paper's 2 d / sqrt(n) for s. For binary labels and the 0-1 loss that
            does not depend on the labels, so a ghost sample may have made-up ones. With True,
            tables whose columns visibly follow each other, as sorted ones do, are refused.

    Parameters: ``log_kernels`` [K, W, W]. From u, level k moves to v in proportion to the kernel;
    the last is scaled by Sinkhorn and rounded to end at the prior. Or pass a chain of your own as
    ``{"couplings": [K, W, W]}``, which is made valid first.

    >>> losses, ghost = np.random.default_rng(0).random((2, 3, 100))  # [hypothesis, sample]
    >>> problem = jb.tails.ObservedProblem([0.7, 0.2, 0.1], losses, ghost_losses=ghost)
    >>> print(f"{jb.tails.Transductive()(problem):.2f}")
    0.07
    """

    prior: Values | None = eqx.field(default=None, kw_only=True)
    references: Values | None = eqx.field(default=None, kw_only=True)

    _fixed: ClassVar = {"prior": 1, "references": 3, "level_weights": 1, "theta": None}

    def __post_init__(self) -> None:
        super().__post_init__()
        self._read_levels(self.references, "references", 1)

    def _reordered(self, order: np.ndarray) -> dict[str, Any]:
        fields, given = super()._reordered(order), self.references
        if given is not None:
            check_shape(given, (self.levels, len(order), len(order)), "references", _PAIRS)
            fields["references"] = given[:, order][:, :, order]
        return fields


@form_of(Transductive, ObservedProblem)
class _Chain(_TransductiveForm[Transductive]):
    def __init__(self, bound: Transductive, problem: ObservedProblem) -> None:
        ObservedForm.__init__(self, bound, problem)
        shape = (bound.levels, self.size, self.size)
        hint = "use fewer levels or hypotheses, or AudibertBousquet"
        refuse_above(bound.levels * self.size**2, MAX_DENSE, "the couplings' entries", hint)
        if bound.references is not None:
            check_shape(bound.references, shape, "references", _PAIRS)
        self.spreads = Spreads(problem, bound.sharp and bound.paired).all_pairs()

    def references(self) -> Array:
        if (given := self.bound.references) is not None:
            return normalize(as_rows(given)).reshape(given.shape)
        uniform = jnp.full((self.bound.levels, *self.spreads.shape), self.size**-2)
        return uniform.astype(self.spreads.dtype).at[-1].set(self.prior({}) / self.size)

    def init(self) -> Params:
        posterior, prior, levels = self.posterior(), self.prior({}), self.bound.levels
        squares = jnp.square(self.spreads / unit_of(self.spreads))
        typical = jnp.sum(posterior[:, None] * prior * squares) + 1e-6
        widths = typical * jnp.geomspace(1, 0.1, levels, dtype=squares.dtype)[::-1, None, None]
        references = self.references()
        # Staying adds nothing, whatever the reference says; at the last level it is preferred.
        stay = references.max(-1) * jnp.ones(levels, squares.dtype).at[-1].set(10)[:, None]
        kernels = jnp.where(jnp.eye(self.size, dtype=bool), stay[..., None], references)
        logs = jnp.log(kernels + negligible(kernels)) - 4 * jnp.log1p(squares / widths / 4)
        source, _ = self._open_levels(jax.nn.softmax(logs[:-1]))
        g = sinkhorn_potentials(source, prior, logs[-1], 100)[1]
        return {"log_kernels": logs.at[-1].add(g)}

    def settings(self) -> Settings:
        steps = steps_within((self.bound.levels + _ITERATIONS) * self.size**2, 1000, 1e8, 30)
        return super().settings()._replace(steps=steps)

    def check(self, params: Params) -> None:
        own = isinstance(params, dict) and set(params) == {"couplings"}
        super().check({"log_kernels": params["couplings"]} if own else params)

    def _open_levels(self, kernels: Array) -> tuple[Array, Array]:
        """Where the levels before the last lead, and their couplings."""

        def move(source: Array, kernel: Array) -> tuple[Array, Array]:
            plan = source[:, None] * kernel
            return plan.sum(0), plan

        return jax.lax.scan(move, self.posterior(), kernels)

    def couplings(self, params: Params) -> Array:
        prior = self.prior(params)
        if "couplings" in params:
            given = as_masses(params["couplings"])
            totals = given[:-1].sum(-1, keepdims=True)
            stay = jnp.eye(self.size, dtype=given.dtype)
            kernels = jnp.where(totals < tiny(totals), stay, safe_divide(given[:-1], totals))
            source, plans = self._open_levels(kernels)
            last = round_to_marginals(given[-1], source, prior)
        else:
            logs = jax.nn.log_softmax(params["log_kernels"])
            source, plans = self._open_levels(jnp.exp(logs[:-1]))
            start = jnp.log(source + negligible(source))[:, None] + logs[-1]
            last = entropic_coupling(source, prior, start, _ITERATIONS)
        return jnp.concatenate([plans, last[None]])

    def edges(self, params: Params) -> tuple[Array, Array, Array]:
        plans = self.couplings(params)
        moves = jnp.broadcast_to(~jnp.eye(self.size, dtype=bool), plans.shape)
        return plans, self.references(), moves

    def printed(self, masses: Array, reference: Array, spreads: Array, delta: Array) -> Array:
        confidence = jnp.sqrt(jnp.log(2.0) - jnp.log(delta))
        terms = psi_terms(masses, safe_log(reference)) + masses * confidence
        return safe_sqrt(jnp.sum(reference * spreads**2)) + jnp.sum(spreads * terms)


@storable("tails.AudibertBousquet")
class AudibertBousquet(TransductiveBound):
    """:class:`Transductive` along nested partitions, in time and memory linear in W.

    Each level moves all of a cell's mass to the representative of the next coarser cell, down to a
    single root. The gap is measured against that root, which is ``result.prior``. A level's
    reference is `reference`, moved in the same way. The bound has no parameters, and its arguments
    must not depend on the sample or the ghost sample.

    Args:
        levels: the number K of partitions; by default that of `representatives`, else 2.
        delta: the probability of failure.
        representatives: the index of each hypothesis' representative in each partition, from fine
            to coarse, shape [K, W]. The last row is the root throughout. By default the cells are
            runs of neighbouring indices; :meth:`from_metric` and :func:`fit` do better.
        reference: the law that the posterior's divergence is taken from, shape [W]; uniform by
            default.
        level_weights, theta, paired: as in :class:`Transductive`.
        sharp: False gives the formula that Chu and Raginsky (2023) derive from their Theorem 7.

    >>> losses, ghost = np.random.default_rng(0).random((2, 3, 100))  # [hypothesis, sample]
    >>> problem = jb.tails.ObservedProblem([0.7, 0.2, 0.1], losses, ghost_losses=ghost)
    >>> print(f"{jb.tails.AudibertBousquet(representatives=[[0, 0, 0]])(problem):.2f}")
    0.05
    """

    representatives: Values | None = eqx.field(default=None, kw_only=True)
    reference: Values | None = eqx.field(default=None, kw_only=True)

    _fixed: ClassVar = {"reference": 1, "level_weights": 1, "theta": None}
    _prior_name: ClassVar = "reference"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.representatives is not None:
            self.representatives = _read_representatives(self.representatives)
        self._read_levels(self.representatives, "representatives", 2)

    def _valid(self) -> Flag:
        # A file's table has not been through the constructor.
        if self.representatives is not None and not is_traced(self.representatives):
            _read_representatives(self.representatives)
        return super()._valid()

    def _reordered(self, order: np.ndarray) -> dict[str, Any]:
        fields, table = super()._reordered(order), self.representatives
        if table is not None:
            check_shape(table, (self.levels, len(order)), "representatives", "levels by hypotheses")
            fields["representatives"] = np.argsort(order).astype(np.int32)[table[:, order]]
        return fields

    @classmethod
    def from_metric(cls, metric: Any, levels: int = 2, **options: Any) -> Self:
        """The bound on nets of a metric [W, W] that was fixed before the data.

        The nets come from a farthest-point traversal that starts at the centre, and their sizes
        fall geometrically. `options` are those of the constructor.
        """
        (metric,) = in_one_order(metric=(metric, 0, 1))
        bound, distances = cls(levels, **options), read(metric, "metric", 2)
        if is_traced(distances):
            raise ValueError("metric must be concrete: build the bound outside the transform")
        check_distances(distances, "metric")
        nets = nested_nets(distances.__getitem__, distances.max(1).argmin(), bound.levels)
        labels = names_of(metric, Columns(metric)) or bound._labels
        return replace(bound._in_order_of(labels), representatives=nets, _labels=labels)


def _read_representatives(given: Any) -> np.ndarray:
    name, table = "representatives", read(given, "representatives", 2)
    if is_traced(table):
        raise ValueError(f"{name} must be concrete: build the bound outside the transform")
    size = table.shape[1]
    require(np.isin(table, np.arange(size)), f"{name} must hold indices from 0 to {size - 1}")
    table, finer = table.astype(np.int32), np.arange(size)
    for k, row in enumerate(table):
        require(row[row] == row, f"row {k} of {name} must map each representative to itself")
        require(row[finer] == row, f"row {k} of {name} must not split a cell of the row before")
        finer = row
    require(finer == finer[0], f"the last row of {name} must be one root: add such a row")
    return table


def nested_nets(distances_from: Callable[[Any], np.ndarray], first: Any, levels: int) -> np.ndarray:
    """Representatives [K, W] in nets of about W^((K - 1) / K), ..., W^(1 / K) points and 1."""
    size = len(distances_from(first))
    counts = [round(size ** (k / levels)) for k in range(levels)]
    centres = farthest_first(distances_from, first, counts[-1])[0]
    gaps, nearest, parents = np.full(size, np.inf), np.full(size, first, np.int32), []
    for count, centre in enumerate(centres, 1):
        row = distances_from(centre)
        nearest[row < gaps], gaps = centre, np.minimum(gaps, row)
        nearest[centre], gaps[centre] = centre, -1
        parents += [nearest.copy()] * counts.count(count)
    rows = [parents.pop()]
    while parents:
        rows.append(parents.pop()[rows[-1]])
    return np.stack(rows)


@form_of(AudibertBousquet, ObservedProblem)
class _Tree(_TransductiveForm[AudibertBousquet]):
    # The hypotheses, then their representatives at each level, [K + 1, W].
    stages: Values

    def __init__(self, bound: AudibertBousquet, problem: ObservedProblem) -> None:
        ObservedForm.__init__(self, bound, problem)
        indices, table = np.arange(self.size, dtype=np.int32), self.bound.representatives
        if table is None:
            table = nested_nets(lambda w: abs(indices - w), self.size // 2, bound.levels)
        check_shape(table, (bound.levels, self.size), "representatives", "levels by hypotheses")
        xp = namespace(problem, table)
        spreads = Spreads(problem, bound.sharp and bound.paired, xp)
        self.stages = xp.concatenate([indices[None], table])
        self.spreads = xp.stack([spreads.to(row) for row in table])

    def prior(self, params: Params) -> Array:
        return jax.nn.one_hot(self.stages[-1, 0], self.size, dtype=self.spreads.dtype)

    def edges(self, params: Params) -> tuple[Array, Array, Array]:
        # An edge is named by the representative that it leaves.
        def project(law: Array) -> Array:
            return jax.vmap(lambda row: jnp.zeros_like(law).at[row].add(law))(self.stages[:-1])

        moves = self.stages[1:] != self.stages[0]
        return project(self.posterior()), project(self.law("reference", self.size)), moves

    def printed(self, masses: Array, reference: Array, spreads: Array, delta: Array) -> Array:
        budget = relative_entropy(masses, reference) + jnp.log(2.0) + 1 - jnp.log(delta)
        own, other = (safe_sqrt(jnp.sum(law * spreads**2)) for law in (masses, reference))
        return other + own * jnp.sqrt(2 * budget)
