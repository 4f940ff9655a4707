"""Tables, plots and saved results."""

from ._catalogue import listed_for
from ._certificate_table import CertificateTable, compare_certificates
from ._compare import compare, compare_rows
from ._load import load
from ._plot_curves import against_n, comparison, tails
from ._plot_leakage import leakage
from ._plot_results import coupling, history, prior, shares
from ._plot_training import against_steps, gains
from ._sweep_table import SweepTable, tabulate
from ._table import Comparison
