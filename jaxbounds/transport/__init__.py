"""Couplings with exact marginals. This is the only package that imports ott."""

from ..measures import round_to_marginals
from ._plans import (
    as_masses,
    entropic_coupling,
    optimal_coupling,
    round_chain,
    scaled_coupling,
    sinkhorn_potentials,
    sinkhorn_scalings,
)
