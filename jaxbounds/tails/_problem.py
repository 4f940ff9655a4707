"""What a user with one data set has."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from .._core import (
    Flag,
    Values,
    check_finite,
    check_law,
    check_nonnegative,
    check_positive,
    check_shape,
    eps,
    is_traced,
    namespace,
    read,
    read64,
    replace,
    require,
    storable,
    to_numpy,
)
from ..bounds import Problem
from ..measures import normalize

_MENDS = {
    "losses": "pass losses=",
    "ghost_losses": "pass ghost_losses=, the losses on a second sample",
    "scale": "pass scale= or loss_range=",
}


@storable("tails.ObservedProblem")
class ObservedProblem(Problem):
    """One sample, and the posterior over W hypotheses that was learnt from it.

    The hypotheses must have been fixed before the sample; the posterior may depend on it in any
    way. Priors are arguments of the bounds.

    Args:
        posterior: the law of the hypothesis, shape [W].
        losses: each hypothesis' loss on each sample, shape [W, n].
        n: the sample size, in place of `losses`. The subgaussian bounds need no more.
        ghost_losses: the losses on a second sample of the same law, shape [W, n], for the
            transductive bounds. Its columns are paired with those of `losses`, so neither may be
            sorted by its values.
        scale: an MGF scale of every hypothesis' centred loss, for the subgaussian bounds. It is
            known beforehand, never estimated from the sample.
        loss_range: in place of `scale`, a pair (low, high) that holds every possible loss.
        draw: the index of one hypothesis drawn from the posterior, for :class:`SingleDraw`.

    >>> problem = jb.tails.ObservedProblem([0.8, 0.2], [[0, 0, 1], [1, 0, 1]], loss_range=(0, 1))
    >>> print(f"{problem.empirical_risk():.2f} {problem.n:.0f} {problem.scale}")
    0.40 3 0.5
    """

    posterior: Values
    n: Values
    losses: Values | None
    ghost_losses: Values | None
    scale: Values | None
    draw: Values | None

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
            check_shape(table, shape, name, "hypotheses by samples")
            valid &= check_finite(table, name)
        self.losses, self.ghost_losses = (
            read64(tables[name], name) if name in tables else None for name in given
        )

        if loss_range is not None:
            inside, scale = _half_range(loss_range, tables)
            valid &= inside
        self.scale = None if scale is None else read64(scale, "scale", 0)
        if self.scale is not None:
            valid &= check_nonnegative(self.scale, "scale")

        self.draw = None if draw is None else read64(draw, "draw", 0)
        if self.draw is not None:
            chosen = (np.arange(law.size) == self.draw) & (law > 0)
            message = "draw must be the index of a hypothesis to which posterior gives mass"
            valid &= require(chosen.any(), message)
        law = normalize(law)
        self.posterior = jnp.where(valid, law, jnp.nan) if is_traced(valid) else law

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
        gaps = (self._need("ghost_losses") - self.losses).mean(-1)
        return ((self.posterior - normalize(law)) * gaps).sum()

    def _need(self, name: str) -> Values:
        if getattr(self, name) is None:
            raise ValueError(f"the problem has no {name}: {_MENDS[name]}")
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
        for name in ("losses", "ghost_losses"):
            if (table := getattr(self, name)) is not None:
                valid &= check_finite(table, name)
        return valid

    def _for_certificate(self) -> Self:
        wide = jax.tree.map(lambda x: np.asarray(x, np.float64), to_numpy(self))
        if self.scale is None or self.scale.dtype == np.float64:
            return wide
        return replace(wide, scale=np.asarray(wide.scale * (1 + 16 * eps(self.scale))))


def _half_range(loss_range: Any, tables: dict[str, Values]) -> tuple[Flag, Values]:
    """Whether the losses lie in the range, and Hoeffding's scale for it."""
    ends = read64(loss_range, "loss_range", 1)
    check_shape(ends, (2,), "loss_range", "the least and the largest loss")
    valid = check_finite(ends, "loss_range")
    valid &= require(ends[0] <= ends[1], "loss_range must be (low, high), with low <= high")
    for name, table in tables.items():
        # A float32 loss at an end of the range may have been rounded past it.
        slack = 4 * np.finfo(np.float32).eps * namespace(ends).abs(ends).max()
        inside = (table.min() >= ends[0] - slack) & (table.max() <= ends[1] + slack)
        valid &= require(inside, f"{name} must lie in loss_range: widen the range")
    return valid, (ends[1] - ends[0]) / 2
