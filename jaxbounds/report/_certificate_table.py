"""Certificates of any kind, side by side."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from .._core import Figure
from ..pacbayes import Certificate, Compression, DrawnNetwork, HoldOut, RunCertificate
from ._formats import Grid, Shown, Typeset, cost_of_choosing, figure, plain, symbol

AnyCertificate = Certificate | Compression | DrawnNetwork | HoldOut | RunCertificate


class _Summary(NamedTuple):
    method: str
    covers: str
    rows: str


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class CertificateTable(Shown):
    """What :func:`compare_certificates` returns: a row for each certificate, in the order given.

    Attributes:
        certificates: each certificate, by its label.

    >>> table = jb.compare_certificates({"forest": jb.pacbayes.holdout(np.arange(1000) < 50)})
    >>> table.to_pandas().loc["forest", ["covers", "rows"]].tolist()
    ['fixed', '1000 held out']
    """

    certificates: dict[str, AnyCertificate]

    def to_pandas(self) -> Any:
        """A DataFrame with a row for each certificate, indexed by label. It needs pandas."""
        import pandas as pd

        numbers = ("value", "delta", "empirical_risk", "n")
        rows = {
            label: {name: getattr(cert, name) for name in numbers}
            | _summary(cert)._asdict()
            | {"predictor": cert.predictor, "loss": _loss(cert)}
            for label, cert in self.certificates.items()
        }
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("label")

    def _grid(self) -> Grid:
        certificates = self.certificates.values()
        losses = [_loss(cert) for cert in certificates]
        header = ["certificate", Typeset("risk <=", r"risk $\le$"), symbol("delta"), "empirical"]
        rows = [[*header, "predictor", "rows", "method", "loss"]]
        for (label, cert), loss in zip(self.certificates.items(), losses, strict=True):
            method, covers, used = _summary(cert)
            value = figure(Figure(cert.value, cert.kind))
            numbers = value, plain(cert.delta), plain(cert.empirical_risk, ".3g")
            rows.append([label, *numbers, covers, used, method, loss])
        notes = cost_of_choosing([cert.delta for cert in certificates], "certificates")
        if any(isinstance(cert, Certificate) for cert in certificates):
            notes.insert(0, "A random predictor draws its weights afresh for each prediction.")
        header, *rows = (row if len(set(losses)) > 1 else row[:-1] for row in rows)
        return Grid(header, [rows], (1, 2, 3), below=notes)


def compare_certificates(
    certificates: Mapping[str, AnyCertificate] | Sequence[AnyCertificate],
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
        if not isinstance(cert, AnyCertificate):
            raise ValueError(f"certificates[{label}] is a {type(cert).__name__}, no certificate")
    return CertificateTable(labelled)


def _summary(cert: AnyCertificate) -> _Summary:
    match cert:
        case HoldOut():
            return _Summary("hold-out", "fixed", f"{cert.n} held out")
        case Compression():
            return _Summary("compression", "fixed", f"{cert.n} training, {len(cert.picked)} picked")
        case RunCertificate():
            return _Summary("one run", "fixed", f"{cert.n} of {cert.rows} training")
        case DrawnNetwork():
            return _Summary("PAC-Bayes, one draw", "fixed", _summary(cert._certificate).rows)
    rows = f"{cert.n} training"
    if cert.holdout is not None and cert._evaluation is not None:
        rows += f", {len(cert._evaluation.certified_rows) - cert.n} for the prior"
    return _Summary("PAC-Bayes", "random", rows)


def _loss(cert: AnyCertificate) -> str:
    if isinstance(cert, Compression) and cert.tolerance is not None:
        return f"misses by over {cert.tolerance:g}"
    return "in [{:.10g}, {:.10g}]".format(*cert.loss_range)
