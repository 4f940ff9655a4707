"""One of each: input reader, dtype rule, size limits, progress and storage."""

from . import storage
from ._inputs import (
    LAW_TOLERANCE,
    Flag,
    Values,
    check_delta,
    check_distances,
    check_finite,
    check_law,
    check_nonnegative,
    check_positive,
    check_shape,
    is_traced,
    namespace,
    or_inf,
    read,
    read64,
    read_count,
    require,
    to_jax,
)
from ._limits import refuse_above
from ._precision import (
    cast,
    eps,
    float64,
    is_floating,
    matmul,
    round_up,
    shown_above,
    tiny,
    to_numpy,
)
from ._progress import progress_bar
from ._trees import replace
from .storage import Foreign, storable

__all__ = [
    "LAW_TOLERANCE",
    "Flag",
    "Foreign",
    "Values",
    "cast",
    "check_delta",
    "check_distances",
    "check_finite",
    "check_law",
    "check_nonnegative",
    "check_positive",
    "check_shape",
    "eps",
    "float64",
    "is_floating",
    "is_traced",
    "matmul",
    "namespace",
    "or_inf",
    "progress_bar",
    "read",
    "read64",
    "read_count",
    "refuse_above",
    "replace",
    "require",
    "round_up",
    "shown_above",
    "storable",
    "storage",
    "tiny",
    "to_jax",
    "to_numpy",
]
