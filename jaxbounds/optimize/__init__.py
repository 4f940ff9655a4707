"""The search for a bound's best parameters, and the certified result."""

from ._loop import scale_by_progress
from ._optimizers import read_optimizer, transformation
from ._placement import suitable_device
from ._result import Result
from ._search import search
from ._sweep import sweep
from ._tighten import tighten
