"""Certificates as text and as HTML."""

import math
import textwrap
from typing import Any

from .._core import html_table, number, statement

Rows = list[tuple[str, str]]


def _headline(title: str, claim: Any) -> str:
    return f"{title}: {statement(claim, 'risk', _digits(claim))} ({claim.kind})"


def _digits(claim: Any) -> int:
    """Four, and as many more as an offset of the loss takes up."""
    low, high = claim.loss_range
    return min(17, 4 + int(math.log10(max(1.0, abs(low) / (high - low)))))


def _sample(claim: Any) -> Rows:
    (low, high), digits = claim.loss_range, _digits(claim)
    span = f"[{low:.{digits + 2}g}, {high:.{digits + 2}g}]"
    risk = f"{claim.empirical_risk:.{digits}g}, of a loss in {span}"
    return [("n", str(claim.n)), ("empirical risk", risk)]


def _choice(claim: Any) -> tuple[str, str]:
    return "choice of prior", f"{math.log(claim.prior_candidates):.3g} nats"


def _assumptions(claim: Any) -> Rows:
    return [("assumes", assumption) for assumption in claim.assumptions]


def of_certificate(cert: Any) -> tuple[str, Rows]:
    low, high = cert.loss_range
    # A source that adds nothing still shows the rounding margin.
    slack = {
        source: part if part > 1e-12 * (high - low) else 0 for source, part in cert.slack.items()
    }
    drawn_for = "example" if cert.group_size == 1 else f"group of {cert.group_size} examples"
    priors = cert._evaluation and cert._evaluation.priors
    rows = [
        ("predictor", cert.predictor),
        *_sample(cert),
        ("KL", f"{cert.kl:.5g} nats"),
        *([("prior", priors.structure)] if priors and priors.structure else []),
        _choice(cert),
        ("draws", f"{cert.draws} for each {drawn_for}, {cert.independent_draws} independent"),
        ("delta", " + ".join(f"{part:.4g} {source}" for source, part in cert.deltas.items())),
        ("slack", " + ".join(f"{part:.2g} {source}" for source, part in slack.items())),
        *_assumptions(cert),
    ]
    if cert.holdout is not None:
        holdout = cert.holdout
        verdict = ", which is better than this certificate" if holdout.value < cert.value else ""
        text = (
            f"the prior's mean network has risk <= {number(holdout, _digits(cert))}{verdict}. That "
            f"is a separate guarantee with its own delta of {holdout.delta:g}: taking the better "
            "of the two spends both deltas"
        )
        rows.append(("hold-out", text))
    if cert.interrupted:
        rows.append(("interrupted", "the bound holds; pass it as start= to certify to go on"))
    return _headline("Certificate", cert), rows


def of_network(network: Any) -> tuple[str, Rows]:
    ratio = (
        "log ratio",
        f"{network.log_ratio:.5g} nats, of the posterior's density to the prior's",
    )
    rows = [("predictor", network.predictor), *_sample(network), ratio, _choice(network)]
    return _headline("Certificate", network), rows + _assumptions(network)


def of_holdout(holdout: Any) -> tuple[str, Rows]:
    method = [("method", holdout.method)] if holdout.method else []
    return _headline("Hold-out bound", holdout), _sample(holdout) + method + _assumptions(holdout)


def of_compression(cert: Any) -> tuple[str, Rows]:
    count = len(cert.picked)
    picked = f"{count} rows, {cert.order}"
    if cert.stopped_early:
        picked += f"; {count - cert.fitted_on} of them were still wrong at an early stop"
    rows = [("predictor", cert.predictor), *_sample(cert), ("picked", picked)]
    if cert.tolerance is not None:
        rows.insert(1, ("risk", f"the chance of missing by more than {cert.tolerance:g}"))
    rows.append(("delta", f"{cert.stop_delta:.4g} for this stop, and the rest for the others"))
    if cert.interrupted:
        rows.append(("interrupted", "the bound holds; a whole run may give a lower one"))
    return _headline("Certificate", cert), rows + _assumptions(cert)


def as_text(headline: str, rows: Rows) -> str:
    lines = [
        textwrap.fill(text, 92, initial_indent=f"  {name:<17}", subsequent_indent=" " * 19)
        for name, text in rows
    ]
    return "\n".join([headline, *lines])


def as_html(headline: str, rows: Rows) -> str:
    return html_table(rows, caption=headline)
