"""Chaining on nested partitions."""

from typing import ClassVar

import equinox as eqx

from .._core import storable
from ._assumptions import SUBGAUSSIAN_INCREMENTS
from ._chain import Levelled


@storable("PartitionChain")
class PartitionChain(Levelled):
    """Chaining of mutual information, after Asadi, Abbe and Verdu::

        |E gen|  <=  sum_k link_k sqrt(2 I(W_k; S) / n)

    W_0 is W, and W_(k+1) is the point nearest to W_k in a net of twice the radius, down to a net
    of one point. link_k is the longest such step. The nets are chosen by farthest-point traversal
    of the metric. It has no parameters.

    Args:
        levels: the number of nets.

    >>> print(f"{jb.PartitionChain()(jb.examples.finite('mode-erm')):.2f}")
    0.31
    """

    levels: int = eqx.field(default=10, static=True)

    assumptions: ClassVar = SUBGAUSSIAN_INCREMENTS
