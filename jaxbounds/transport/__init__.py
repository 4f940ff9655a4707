"""Couplings with exact marginals. This is the only package that imports ott."""

from ._chains import as_masses, mend_couplings
from ._rounding import round_to_marginals
from ._sinkhorn import (
    entropic_coupling,
    optimal_coupling,
    scaled_coupling,
    sinkhorn_potentials,
    sinkhorn_scalings,
)


# Only until sampled/ calls sinkhorn_scalings.
def _ott():
    return (lambda kernel_matrix, epsilon: kernel_matrix,)


def _iterate(kernel, source, target, start, iterations, logs):
    return sinkhorn_scalings(source, target, kernel, iterations, start[0])


__all__ = [
    "as_masses",
    "entropic_coupling",
    "mend_couplings",
    "optimal_coupling",
    "round_to_marginals",
    "scaled_coupling",
    "sinkhorn_potentials",
    "sinkhorn_scalings",
]
