"""The search for a bound's best parameters, and the certified result."""

from ._loop import minimize
from ._optimizers import optax_step, read_optimizer, scale_by_progress, transformation
from ._placement import suitable_device
from ._result import Result
from ._search import search
from ._sweep import sweep
from ._tighten import tighten
