"""Corollary 5: a chain priced by its 2-Wasserstein steps."""

from typing import ClassVar

import equinox as eqx

from .._core import storable
from ._assumptions import SUBGAUSSIAN_INCREMENTS
from ._chain import Levelled


@storable("GeodesicChain")
class GeodesicChain(Levelled):
    """Corollary 5, in a form that holds for any chain of couplings F_k. With d = sqrt(8/3) metric::

        |E gen|  <=  n^(-1/2) sum_k E[ sqrt(<F_k, d^2> (D(F_k || E F_k) + log 2)) + <F_k, d> ]

    On a Gaussian problem the chain follows the 2-Wasserstein geodesic from the posterior to the
    marginal. A finite space has no geodesics, so there the chain is free.

    Args:
        levels: the number of couplings.
        sharp: False gives the paper's sqrt(2 / n) sum_k E[ sqrt(<F_k, d^2>) (sqrt(D) + 2) ].
        entropic: False takes optimal couplings, as the paper does. On a finite problem that is
            one coupling to the marginal, whatever `levels` is, and has no parameters. On a
            Gaussian problem whose posterior moves with the data it is +inf.

    Parameters on a finite problem: those of :class:`OrliczChain` without the reference.

    >>> print(f"{jb.GeodesicChain(entropic=False)(jb.examples.finite('mode-erm')):.1f}")
    0.6
    """

    levels: int = eqx.field(default=3, static=True)
    sharp: bool = eqx.field(default=True, static=True, kw_only=True)
    entropic: bool = eqx.field(default=True, static=True, kw_only=True)

    assumptions: ClassVar = SUBGAUSSIAN_INCREMENTS
