"""The search for a bound's best parameters, and the certified result."""

from ._adam import scale_by_progress
from ._device import suitable_device
from ._optimizers import read_optimizer, transformation
from ._result import Result
from ._search import search
from ._sweep import sweep
from ._tighten import tighten
