"""Couplings with exact marginals. This is the only package that imports ott."""

from ..measures import round_to_marginals
from ._chains import as_masses, round_chain
from ._sinkhorn import (
    entropic_coupling,
    optimal_coupling,
    scaled_coupling,
    sinkhorn_potentials,
    sinkhorn_scalings,
)
