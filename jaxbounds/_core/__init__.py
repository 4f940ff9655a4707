"""One of each: input and key reader, dtype rule, compiled code, mesh, limit, display, storage."""

from . import storage, tracing
from ._claims import KINDS, Claim, Figure, number, statement
from ._derivatives import first_order
from ._first_weights import closes_over_arrays, is_constant, is_pattern, undrawn_array
from ._frames import (
    as_narwhals,
    column_names,
    is_frame,
    is_numeric,
    is_pandas,
    take_along,
)
from ._html import html_table
from ._inputs import (
    LAW_TOLERANCE,
    Flag,
    Values,
    check_delta,
    check_distances,
    check_ends,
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
    read_delta,
    read_ends,
    read_flag,
    read_range,
    require,
    to_jax,
    under_trace,
)
from ._keys import GENERATOR, as_key, generator_for, key_like, read_key, seed_for
from ._labels import Columns, Labels, aligned, labels_of, names_of, order_of
from ._limits import TooLargeError, block_size, refuse_above, refuse_memory, refuse_rows
from ._memory import memory
from ._mesh import flat_mesh, outside_mesh, place
from ._modes import (
    check_mode,
    check_untied,
    in_evaluation_mode,
    is_torch_module,
    naming_the_mode,
    statistics_positions,
    stream_positions,
    with_keys,
)
from ._numbers import (
    EXACT_INTEGERS,
    differences,
    for_numpy,
    keeps_gaps,
    may_be_rounded,
    refuse_missing,
)
from ._precision import (
    cast,
    cpu_device,
    current_device,
    eps,
    float64,
    has_float64,
    is_floating,
    matmul,
    round_up,
    shown_above,
    tiny,
    to_numpy,
    working_dtype,
)
from ._progress import PROGRESS, progress_bar
from ._roots import bisect, implicit_root
from ._rows import (
    as_numpy,
    check_lengths,
    columns_of,
    common_index,
    encoded,
    fits_int32,
    in_columns,
    named_classes,
    narrowed,
    paired,
    read_labels,
    read_table,
)
from ._scope import STOP, check_interrupt, one_trace, shared
from ._trees import replace
from .storage import Foreign, storable
from .tracing import LOOP_TRIPS, compiled
