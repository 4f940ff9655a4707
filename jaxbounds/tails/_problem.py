"""The problem of a user with one data set, and the tests of its assumptions."""

import math
from typing import Any, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._core import (
    Flag,
    Labels,
    Values,
    check_ends,
    check_finite,
    check_law,
    check_nonnegative,
    check_positive,
    check_shape,
    eps,
    names_of,
    namespace,
    order_of,
    read,
    read64,
    read_ends,
    replace,
    require,
    storable,
    to_numpy,
)
from ..bounds import Problem
from ..measures import in_one_order, normalize, or_nan, or_one, refuse_copies

POSTERIOR_MEAN = "posterior mean |gen|"
ONE_DRAW = "|gen| of one draw"
TRANSDUCTIVE_GAP = "transductive gap"
TABLES = ("losses", "ghost_losses")
_HINTS = {
    "losses": "pass losses=",
    "ghost_losses": "pass ghost_losses=, the losses on a second sample",
    "scale": "pass scale= or loss_range=",
}
# The share of the range's length by which a computed loss may pass its ends.
_SLACK = 1e-4
# Data that meet an assumption fail its test with a chance of exp(-_NATS). A pass proves nothing.
_NATS = 20.0


@storable("tails.ObservedProblem")
class ObservedProblem(Problem):
    """One sample, and the posterior over W hypotheses that was learnt from it.

    The hypotheses and their order must have been fixed before the sample; the posterior may depend
    on it in any way. Priors are arguments of the bounds. pandas arguments are matched by the labels
    of the hypotheses, in the order of `losses`, and so is a bound's prior.

    Args:
        posterior: the law of the hypothesis, shape [W].
        losses: a table [hypothesis, sample], shape [W, n].
        n: the sample size, in place of `losses`. The subgaussian bounds need no more.
        ghost_losses: the losses on a second sample of the same law, also [hypothesis, sample],
            for the transductive bounds. Its columns are paired with those of `losses`, so neither
            may be sorted by its values.
        scale: an MGF scale of every hypothesis' centred loss, for the subgaussian bounds. It is
            known beforehand, never estimated from the sample. Losses that vary far more than it
            allows are refused.
        loss_range: in place of `scale`, a pair (low, high) that holds every possible loss.
        draw: the position in `posterior` of one hypothesis drawn from it, for :class:`SingleDraw`.

    >>> losses = [[0, 0, 1], [1, 0, 1]]  # [hypothesis, sample]
    >>> problem = jb.tails.ObservedProblem([0.8, 0.2], losses, loss_range=(0, 1))
    >>> print(f"{problem.empirical_risk():.2f} {problem.n:.0f} {problem.scale}")
    0.40 3 0.5
    """

    posterior: Values
    n: Values
    losses: Values | None
    ghost_losses: Values | None
    scale: Values | None
    draw: Values | None
    # What float32 drops from the losses and the ghost losses, [2, W, n]. It is read only where they
    # have been narrowed, as at the boundary of a jit, and so would lose a large offset's digits.
    _dropped: Values | None = eqx.field(default=None, repr=False)
    _labels: Labels = eqx.field(default=None, static=True, repr=False)
    # Whether `scale` is half the length of a `loss_range`.
    _has_range: bool = eqx.field(default=False, static=True, repr=False)

    def __init__(
        self,
        posterior: ArrayLike,
        losses: ArrayLike | None = None,
        *,
        n: ArrayLike | None = None,
        ghost_losses: ArrayLike | None = None,
        scale: ArrayLike | None = None,
        loss_range: Any = None,
        draw: ArrayLike | None = None,
    ) -> None:
        # A posterior may have been sorted by its values, so the losses give the order.
        own_order = names_of(posterior)
        losses, ghost_losses, posterior = in_one_order(
            losses=(losses, 0), ghost_losses=(ghost_losses, 0), posterior=(posterior, 0)
        )
        self._labels = names_of(losses, ghost_losses, posterior)
        law = read64(posterior, "posterior", 1)
        valid = check_law(law, "posterior")
        if (losses is None) == (n is None):
            raise ValueError("give either losses or n, the sample size")
        if losses is None and ghost_losses is not None:
            raise ValueError("ghost_losses needs losses: pass them in place of n")
        if scale is not None and loss_range is not None:
            raise ValueError("scale and loss_range exclude each other: give one of them")

        given = {"losses": losses, "ghost_losses": ghost_losses}
        tables = {name: read(x, name, 2) for name, x in given.items() if x is not None}
        size = tables["losses"].shape[1] if tables else n
        self.n = read64(size, "n", 0)
        valid &= check_positive(self.n, "n")
        for name, table in tables.items():
            shape = (law.size, tables["losses"].shape[1])
            check_shape(table, shape, name, "hypotheses by samples: [hypothesis, sample]")
            valid &= check_finite(table, name)
            refuse_copies(table.T, f"the samples in {name}")
        self.losses, self.ghost_losses = (
            None if table is None else read64(table, name) for name, table in given.items()
        )
        self._dropped = _float32_errors(self.losses, self.ghost_losses)

        self._has_range = loss_range is not None
        if loss_range is not None:
            inside, scale = _half_range(loss_range, tables)
            valid &= inside
        self.scale = None if scale is None else read64(scale, "scale", 0)
        if self.scale is not None:
            valid &= check_nonnegative(self.scale, "scale")
        if self.scale is not None and loss_range is None:
            for name, table in tables.items():
                valid &= _check_scale(table, self.scale, name)

        self.draw = None if draw is None else read64(draw, "draw", 0)
        if self.draw is not None:
            order = order_of(own_order, names_of(posterior), "posterior", "losses")
            chosen = ((np.arange(law.size) if order is None else order) == self.draw) & (law > 0)
            if order is not None:
                self.draw = namespace(chosen).asarray(chosen.argmax(), self.draw.dtype)
            message = "draw must be the index of a hypothesis to which posterior gives mass"
            valid &= require(chosen.any(), message)
        self.posterior = or_nan(valid, normalize(law))

    def empirical_risk(self) -> Any:
        """The posterior mean of the loss on the sample."""
        return (self.posterior * self._need("losses").mean(-1)).sum()

    def transductive_gap(self, prior: ArrayLike) -> Any:
        """The posterior's ghost risk less its empirical risk, minus the same for `prior`.

        This is what the transductive bounds bound, with ``result.prior`` for `prior`.
        """
        law = read64(prior, "prior", 1)
        check_shape(law, self.posterior.shape, "prior", "that of posterior")
        check_law(law, "prior")
        if (order := order_of(names_of(prior), self._labels, "prior", "posterior")) is not None:
            law = law[order]
        losses, ghost = self._contrasts()
        return ((self.posterior - normalize(law)) * (ghost - losses).mean(-1)).sum()

    def _from_range(self, target: str) -> float:
        # The transductive gap is a difference of two gaps.
        gaps = {POSTERIOR_MEAN: 1, ONE_DRAW: 1, TRANSDUCTIVE_GAP: 2}.get(target)
        return gaps * 2 * float(self._need("scale")) if gaps and self._has_range else np.inf

    def _contrasts(self) -> tuple[Values, Values]:
        """The losses and the ghost losses, less those of the first hypothesis."""

        def of(name: str) -> Values:
            table = self._need(name)
            table, rest = namespace(table).asarray(table), self._dropped_from(name)
            return (table - table[0]) + (rest - rest[0])

        ghost = of("ghost_losses")
        return of("losses"), ghost

    def _dropped_from(self, name: str) -> Values:
        """What must be added to a table to undo its narrowing to float32."""
        table, xp = self._need(name), namespace(self._need(name), self._dropped)
        if table.dtype != np.float32 or self._dropped is None:
            return np.zeros((len(table), 1), table.dtype)
        # The limit matters if the table was replaced, as by `tree_at`.
        most = eps(table) * xp.abs(jax.lax.stop_gradient(table) if xp is jnp else np.asarray(table))
        return xp.clip(xp.asarray(self._dropped)[TABLES.index(name)], -most, most)

    def _in_order_of(self, labels: Labels, other: str) -> Self:
        """The concrete problem with its hypotheses in another order."""
        if (order := order_of(self._labels, labels, "a sample", other)) is None:
            return self
        fields = {name: getattr(self, name) for name in ("posterior", *TABLES)}
        fields = jax.tree.map(lambda x: x[order], fields)
        dropped = _float32_errors(fields["losses"], fields["ghost_losses"])
        return replace(self, **fields, draw=None, _dropped=dropped, _labels=labels)

    def _need(self, name: str) -> Values:
        if getattr(self, name) is None:
            raise ValueError(f"the problem has no {name}: {_HINTS[name]}")
        return getattr(self, name)

    def _valid(self) -> Flag:
        # Bounds renormalize, so a finite difference may step off the simplex.
        fits = (self.posterior.min() >= 0) & (abs(self.posterior.sum() - 1) <= 1e-2)
        valid = require(fits, "posterior must hold probabilities that sum to 1")
        valid &= check_positive(self.n, "n")
        if self.scale is not None:
            valid &= check_nonnegative(self.scale, "scale")
        if self.draw is not None:
            inside = (self.draw > -0.5) & (self.draw < len(self.posterior) - 0.5)
            valid &= require(inside, "draw must be the index of a hypothesis")
        for name in TABLES:
            if (table := getattr(self, name)) is not None:
                valid &= check_finite(table, name)
                valid &= require(self.n < table.shape[1] + 0.5, f"n exceeds the samples in {name}")
        return valid

    def _for_certificate(self) -> Self:
        wide = jax.tree.map(lambda x: np.asarray(x, np.float64), to_numpy(self))
        if self.ghost_losses is not None:
            wide = replace(wide, **{x: getattr(wide, x) + self._dropped_from(x) for x in TABLES})
        if self.scale is None or self.scale.dtype == np.float64:
            return wide
        return replace(wide, scale=np.asarray(wide.scale * (1 + 16 * eps(self.scale))))

    @staticmethod
    def _restore(fields: dict[str, Any], like: Any) -> dict[str, Any]:
        return fields | {"_dropped": _float32_errors(fields["losses"], fields["ghost_losses"])}


def _float32_errors(losses: Values | None, ghost_losses: Values | None) -> Values | None:
    def of(table: Values) -> Values:
        xp = namespace(table)
        if table.dtype == np.float32:
            return xp.zeros_like(table)
        if xp is jnp:
            table = jax.lax.stop_gradient(table)
            return (table - jax.lax.reduce_precision(table, 11, 23)).astype(np.float32)
        held = np.where(abs(table) < 1e38, table, 0)
        return (held - held.astype(np.float32)).astype(np.float32)

    if ghost_losses is None:
        return None
    return namespace(losses, ghost_losses).stack([of(losses), of(ghost_losses)])


def _half_range(loss_range: Any, tables: dict[str, Values]) -> tuple[Flag, Values]:
    """Whether the losses lie in the range, and Hoeffding's scale for it."""
    ends = read_ends(loss_range)
    valid, (low, high) = check_ends(ends), ends
    slack, length = _SLACK * (high - low), high - low
    for name, table in tables.items():
        # Rounding keeps order, so a loss in the range is within its rounded ends.
        with np.errstate(over="ignore"):
            first, last = (end.astype(table.dtype) for end in (low - slack, high + slack))
        least, greatest = table.min(), table.max()
        message = f"{name} must lie in loss_range: widen the range"
        valid &= require((least >= first) & (greatest <= last), message)
        # The scale covers whatever this tolerance lets through.
        xp = namespace(table, ends)
        length = length + xp.where(least < low, low - least, 0)
        length = length + xp.where(greatest > high, greatest - high, 0)
    return valid, length / 2


def _check_scale(table: Values, scale: Values, name: str) -> Flag:
    """Whether every hypothesis' losses could have this MGF scale.

    With that scale, the variance of n losses exceeds v scale**2 with a chance of at most
    exp(-n (v - 1 - log v) / 2), as it does for Gaussians.
    """
    hypotheses, n = table.shape
    exponent = (_NATS + math.log(hypotheses)) / n
    most = math.sqrt(1 + 2 * math.sqrt(exponent) + 2 * exponent)
    centred, unit = _centred(table)
    deviation = unit * (centred**2).mean(1).max() ** 0.5
    return require(
        deviation <= most * scale,
        f"{name} vary too much for this scale, which must be at least each hypothesis' standard "
        "deviation: pass a larger one, or loss_range=",
    )


def check_pairing(losses: Values, ghost: Values) -> Flag:
    """Whether the columns of the two tables are no more alike than chance makes them.

    The limit is Bernstein's, for the sum of the columns' inner products under a random pairing.
    """
    (left, _), (right, _), n = _centred(losses), _centred(ghost), losses.shape[1]
    first, second = (left**2).sum(0), (right**2).sum(0)
    deviation = (first.sum() * second.sum() / max(n - 1, 1)) ** 0.5
    largest = (first.max() * second.max()) ** 0.5
    return require(
        (left * right).sum() <= math.sqrt(2 * _NATS) * deviation + 2 * _NATS / 3 * largest,
        "the columns of ghost_losses follow those of losses, as if both were sorted or one were a "
        "copy: shuffle the columns of an independent ghost sample, or pass paired=False",
    )


def _centred(table: Values) -> tuple[Values, Values]:
    """Each row less its mean, in a unit that keeps the squares in range; and that unit."""
    # This makes a constant row exactly 0.
    table = table - table[:, :1]
    unit = abs(table).max()
    table = table / or_one(unit)
    return table - table.mean(1, keepdims=True), unit
