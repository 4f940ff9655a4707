"""Audibert and Bousquet's case of the transductive bound: a chain along nested partitions."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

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
    is_traced,
    names_of,
    namespace,
    read,
    replace,
    require,
    storable,
)
from ..bounds import Params, form_of
from ..measures import farthest_first, in_one_order, safe_sqrt
from ._base import ObservedForm, relative_entropy
from ._problem import ObservedProblem
from ._transductive import Spreads, TransductiveBound, TransductiveForm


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


def nested_nets(distances_from: Callable[[Any], np.ndarray], root: Any, levels: int) -> np.ndarray:
    """Representatives [K, W] in nets of about W^((K - 1) / K), ..., W^(1 / K) points and 1."""
    size = len(distances_from(root))
    counts = [round(size ** (k / levels)) for k in range(levels)]
    centres = farthest_first(distances_from, root, counts[-1])[0]
    gaps, nearest, parents = np.full(size, np.inf), np.full(size, root, np.int32), []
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
class _Tree(TransductiveForm[AudibertBousquet]):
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
