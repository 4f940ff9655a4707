"""What the transductive bounds share: the spread of an edge, and the bound on a level.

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
    tiny,
)
from ..bounds import Params
from ..finite import MAX_DENSE
from ..measures import safe_divide, safe_sqrt, summation_margin, unit_of
from ._base import TailBound, TailForm, relative_entropy
from ._evidence import check_pairing
from ._problem import TABLES, TRANSDUCTIVE_GAP, ObservedProblem


class TransductiveBound(TailBound):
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

    def _settle_levels(self, stack: Values | None, name: str, default: int) -> None:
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


class Points:
    """The hypotheses as points whose distances are the spreads, in the problem's precision."""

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
            rest = xp.hstack([problem._restored(name) for name in TABLES])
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


class LevelledForm(TailForm[_Bound]):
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
