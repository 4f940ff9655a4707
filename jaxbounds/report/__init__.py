"""Tables, plots and saved results."""

from ._catalogue import listed_for
from ._compare import compare, compare_rows
from ._load import load
from ._plot_curves import against_n, comparison, tails
from ._plot_results import coupling, history, prior, shares
from ._table import Comparison

__all__ = [
    "Comparison",
    "against_n",
    "compare",
    "compare_rows",
    "comparison",
    "coupling",
    "history",
    "listed_for",
    "load",
    "prior",
    "shares",
    "tails",
]
