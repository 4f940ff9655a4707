"""A transductive bound along any chain of couplings.

With h the difference of two hypotheses' losses, the edge between them carries the gap
mean_i (h(Z'_i) - h(Z_i)). Swapping Z_i with Z'_i only flips a sign, so given the unordered pairs
that gap has the MGF scale sqrt(sum_i (h(Z'_i) - h(Z_i))^2) / n: the edge's spread. Chu and
Raginsky's 2 d / sqrt(n) is never below it.
"""

import math
from typing import Any, ClassVar, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import (
    Values,
    check_shape,
    eps,
    matmul,
    namespace,
    read_count,
    refuse_above,
    round_up,
    storable,
    tiny,
)
from ..bounds import Params, Settings, form_of, steps_within
from ..finite import MAX_DENSE
from ..measures import (
    as_masses,
    negligible,
    normalize,
    psi_terms,
    round_to_marginals,
    safe_divide,
    safe_log,
    safe_sqrt,
    summation_margin,
    unit_of,
)
from ..transport import entropic_coupling, sinkhorn_potentials
from ._base import ObservedBound, ObservedForm, as_rows, relative_entropy
from ._problem import TABLES, TRANSDUCTIVE_GAP, ObservedProblem, check_pairing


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
        self.xp = xp = xp or namespace(losses, ghost)
        both, n = xp.concatenate([losses, ghost], 1), losses.shape[1]
        # A unit keeps the squares in range.
        unit = abs(both).max()
        unit = xp.where(unit > 0, unit if xp is np else jax.lax.stop_gradient(unit), 1)
        both, self.unit = both / unit, unit / n
        self.points = both[:, n:] - both[:, :n] if paired else math.sqrt(2) * both
        # How far rounding may have moved each point.
        sizes = (both * both).sum(1)
        if both.dtype == np.float32:
            rest = xp.hstack([problem._dropped_from(name) for name in TABLES])
            dropped = xp.square(rest / unit).sum(1)
            sizes = sizes + dropped + dropped[0]
        self.errors = 8 * eps(both) * self._root(sizes)
        if paired:
            self.errors += xp.where(check_pairing(losses, ghost), 0, np.nan).astype(both.dtype)

    def _root(self, squares: Values) -> Values:
        root = safe_sqrt(squares) if self.xp is jnp else np.sqrt(squares.clip(0))
        return self.unit * root

    def to(self, ends: Values) -> Values:
        """The spread of the edge from each hypothesis w to ends[w]."""
        differences = self.points - self.points[ends]
        spreads = self._root((differences * differences).sum(-1)) + self.errors + self.errors[ends]
        return spreads * (1 + summation_margin(differences.T)) * (ends != np.arange(len(ends)))

    def all_pairs(self) -> Values:
        size = len(self.points)
        refuse_above(size**2, MAX_DENSE, "the pairs of hypotheses", "use AudibertBousquet")
        gram = (matmul if self.xp is jnp else np.matmul)(self.points, self.points.T)
        # The products cancel in a squared distance.
        norms = gram.diagonal() * (1 + 4 * summation_margin(self.points.T))
        spreads = self._root(norms[:, None] + norms - 2 * gram) + self.errors[:, None] + self.errors
        return spreads * ~np.eye(size, dtype=bool)


class TransductiveForm(ObservedForm[_Bound]):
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


# The kernel is free, so it can take up the potentials: a few Sinkhorn steps keep it near feasible.
_ITERATIONS = 4
_PAIRS = "levels by pairs of hypotheses"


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
class _Chain(TransductiveForm[Transductive]):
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
