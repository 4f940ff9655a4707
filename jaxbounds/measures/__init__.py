"""Divergences, Orlicz functions and MGF scales, with finite values and gradients at zero mass."""

from ._divergences import (
    absolute_divergence,
    conditional_divergence,
    conditional_mutual_information,
    donsker_varadhan,
    entropy,
    information,
    kl_divergence,
    kl_terms,
    mass_and_entropy,
    mutual_information,
    read_laws,
    summation_margin,
)
from ._enclosure import cumulants, enclose_scale
from ._kernels import (
    TILT_LIMIT,
    clip_tilt,
    initial_kernels,
    level_widths,
    log_kernels,
    logits_of,
    row_kernels,
    tilted_coupling,
    unit_of,
)
from ._kl_inverse import kl_inverse, unchecked_kl_inverse
from ._labels import in_one_order
from ._log_ratio import log_ratio
from ._mgf import enclose_mgf_scale, mgf_scale, scale_of
from ._nets import farthest_first, traverse
from ._orlicz import (
    ORLICZ_PER_SCALE,
    decorrelation,
    log_decorrelation,
    orlicz_norm,
    psi,
    psi_divergence,
    psi_divergence_bound,
    psi_inverse,
    psi_terms,
)
from ._points import (
    euclidean_distances,
    raise_subnormal,
    read_points,
    read_translated,
    rounded_columns,
)
from ._repeats import refuse_copies, row_hashes, share_rows
from ._rounding import round_plan, round_to_marginals, with_margin
from ._safe import negligible, normalize, safe_divide, safe_log, safe_power, safe_sqrt
from ._subgaussian_tails import decorrelation_tail, default_theta, kl_tail

# The public names. The other imports are for the rest of the library.
__all__ = [
    "conditional_divergence",
    "conditional_mutual_information",
    "decorrelation",
    "entropy",
    "kl_divergence",
    "log_decorrelation",
    "mgf_scale",
    "mutual_information",
    "orlicz_norm",
    "psi",
    "psi_divergence",
    "psi_divergence_bound",
    "psi_inverse",
    "round_plan",
    "with_margin",
]
