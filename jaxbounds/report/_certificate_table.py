"""Certificates of any kind, side by side."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from .._core import Figure
from ..certificates import RiskRecord
from ._formats import Grid, Table, Typeset, cost_of_choosing, figure, plain, symbol


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class CertificateTable(Table):
    """What :func:`compare_certificates` returns: a row for each certificate, in the order given.

    Attributes:
        certificates: each certificate, by its label.

    >>> table = jb.compare_certificates({"forest": jb.pacbayes.holdout(np.arange(1000) < 50)})
    >>> table.to_pandas().loc["forest", ["covers", "rows"]].tolist()
    ['fixed', '1000 held out']
    """

    certificates: dict[str, RiskRecord]

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each certificate, indexed by label. It needs pandas."""
        import pandas as pd

        lines = [cert.to_pandas() for cert in self.certificates.values()]
        return pd.concat(lines).set_axis(pd.Index(list(self.certificates), name="label"))

    def _grid(self) -> Grid:
        certificates = self.certificates.values()
        losses = [cert._loss_text() for cert in certificates]
        header = ["certificate", Typeset("risk <=", r"risk $\le$"), symbol("delta"), "empirical"]
        rows = [[*header, "predictor", "rows", "method", "loss"]]
        for (label, cert), loss in zip(self.certificates.items(), losses, strict=True):
            method, covers, used = cert._summary()
            value = figure(Figure(cert.value, cert.kind))
            numbers = value, plain(cert.delta), plain(cert.empirical_risk, ".3g")
            rows.append([label, *numbers, covers, used, method, loss])
        notes = cost_of_choosing([cert.delta for cert in certificates], "certificates")
        if any(cert._summary().covers == "random" for cert in certificates):
            notes.insert(0, "A random predictor draws its weights afresh for each prediction.")
        header, *rows = (row if len(set(losses)) > 1 else row[:-1] for row in rows)
        return Grid(header, [rows], (1, 2, 3), below=notes)


def compare_certificates(
    certificates: Mapping[str, RiskRecord] | Sequence[RiskRecord],
) -> CertificateTable:
    """Set certificates side by side, as text, pandas and LaTeX.

    A row says whether its predictor is fixed or random, which rows it used, and its delta. Each
    bounds the risk of its own predictor, for its own loss and the law of its own rows. Each holds
    alone, so one that is chosen for its value holds only with the sum of all the deltas.

    Args:
        certificates: what `holdout`, `certify`, `Certificate.draw`, `certify_compression` or
            `certify_run` returned: a dict by label, or a list.

    >>> counted = jb.pacbayes.certify_counts(5000, n=1000, draws=100, kl=20.0, shared_draws=False)
    >>> held = jb.pacbayes.holdout(np.arange(500) < 25)
    >>> jb.compare_certificates({"forest": held, "net": counted})  # doctest: +ELLIPSIS
    certificate  risk <=  delta  empirical  predictor  rows           method
    forest       0.06914   0.05       0.05  fixed      500 held out   hold-out
    net           0.1207   0.05       0.05  random     1000 training  PAC-Bayes
    A random predictor draws its weights afresh for each prediction.
    Each delta is for one bound alone. All 2 certificates hold together with probability ...
    """
    if isinstance(certificates, Mapping):
        labelled = {str(label): cert for label, cert in certificates.items()}
    elif isinstance(certificates, list | tuple):
        labelled = {str(place): cert for place, cert in enumerate(certificates)}
    else:
        labelled = {}
    if not labelled or len(labelled) != len(certificates):
        raise ValueError("certificates must be a list of certificates, or a dict of them by label")
    for label, cert in labelled.items():
        if not isinstance(cert, RiskRecord):
            kind = type(cert).__name__
            raise ValueError(f"certificates[{label}] is a {kind}, not a certificate of a risk")
    return CertificateTable(labelled)
