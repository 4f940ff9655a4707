"""What a certificate is, and the certificates that need no posterior."""

from ._certify_run import certify_run, run_objective
from ._holdout import HoldOut, are_booleans, from_excess, holdout, stated_range
from ._independence import Copies, copies_assumptions, independent_rows
from ._inequalities import as_share, check_range, confidence_nats, in_units, invert, one_draw_bound
from ._leakage import Leakage, leakage
from ._record import SAMPLE, Lines, RiskRecord, Summary, are_given, confirm
from ._run_record import RunCertificate
from .compression._compress import certify_compression
from .compression._compression import Compression
