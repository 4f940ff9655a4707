"""All that reads, rewrites or hashes a jaxpr, and all else that uses JAX's unstable parts."""

from jax.core import eval_context
from jax.extend.random import threefry2x32_p

from ._captured import Program, capture
from ._compiled import PROGRAMS, compiled
from ._degrees import Degree
from ._dense import Dense, dense_layers
from ._effort import LOOP_TRIPS, compiler_options
from ._rounding import centred_with_error
from ._settings import full_precision, with_settings
from ._trace import Trace, trace
