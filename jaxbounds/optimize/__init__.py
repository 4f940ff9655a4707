"""The search for a bound's best parameters, and the certified result."""

from ._result import Result
from ._search import read_key, search
from ._tighten import STOP, tighten

__all__ = ["STOP", "Result", "read_key", "search", "tighten"]
