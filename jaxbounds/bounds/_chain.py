"""The chain bound, and its form on finite problems."""

from typing import ClassVar

import equinox as eqx

from .._core import read_count, storable
from ._assumptions import SUBGAUSSIAN_INCREMENTS
from ._bound import BuiltIn


class Levelled(BuiltIn):
    """A bound along `levels` couplings."""

    levels: eqx.AbstractVar[int]

    def __post_init__(self) -> None:
        self.levels = read_count(self.levels, "levels")


@storable("Chain")
class Chain(Levelled):
    """Chaining in the space of measures, with the Donsker-Varadhan inequality on each edge.

    Couplings F_1, ..., F_K lead from the posterior to a prior that ignores the data. An edge e is
    a level with a pair (u, v); m_e is its probability, and D_e = D(P(S | e) || P(S))::

        |E gen|  <=  sum_e m_e metric[u, v] sqrt(2 D_e / n)

    This is the sharp form of Theorems 4 and 5, and usually the tightest bound here. On a finite
    problem each level but the last moves from u to v in proportion to kernel[u, v] * tilt[s, v],
    and the last is independent. Time grows as S W^2 and memory as S W.

    Args:
        levels: the number of couplings, the closing one included.
        sinkhorn: start the tilts from Sinkhorn plans towards the marginal, not from 1.

    Parameters on a finite problem: ``prior_logits`` [W], ``log_widths`` [K - 1] (how coarse each
    level is, in units of the metric), ``log_kernels`` [K - 1, W, W], and ``log_tilts``, a tuple of
    K - 1 arrays [S, W].

    >>> problem = jb.examples.finite("mode-erm").per_sample()
    >>> print(f"{jb.tighten(jb.Chain(), problem).value / problem.true_gap():.2f}")
    1.00
    """

    levels: int = eqx.field(default=5, static=True)
    sinkhorn: bool = eqx.field(default=False, static=True, kw_only=True)

    assumptions: ClassVar = SUBGAUSSIAN_INCREMENTS
