"""Tables, the curves that plots draw, and saved results."""

from ._catalogue import CATALOGUE, ROWS_BY_KIND, listed_for
from ._certificate_table import CertificateTable, compare_certificates
from ._compare import compare
from ._comparison import Comparison
from ._curves import Curve, Curves, SweepTable, over_truth, read_curves, tabulate
from ._load import load
