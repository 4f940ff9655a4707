"""A certificate as text and as HTML."""

import html
import math
import textwrap
from typing import Any

from .._core import shown_above


def _up(value: float) -> str:
    return f"{shown_above(value, 4):g}"


def _headline(cert: Any) -> str:
    chance = f"1 - {cert.delta:g}"
    return f"Certificate: risk <= {_up(cert.value)} with probability {chance} ({cert.kind})"


def _rows(cert: Any) -> list[tuple[str, str]]:
    low, high = cert.loss_range
    # A source that costs nothing still shows the rounding margin.
    slack = {
        source: part if part > 1e-12 * (high - low) else 0 for source, part in cert.slack.items()
    }
    rows = [
        ("predictor", cert.predictor),
        ("n", str(cert.n)),
        ("empirical risk", f"{cert.empirical_risk:.4g}, of a loss in [{low:g}, {high:g}]"),
        ("KL", f"{cert.kl:.5g} nats"),
        ("choice of prior", f"{math.log(cert.prior_candidates):.3g} nats"),
        ("draws", f"{cert.draws} for each example, {cert.independent_draws} independent"),
        ("delta", " + ".join(f"{part:.4g} {source}" for source, part in cert.deltas.items())),
        ("slack", " + ".join(f"{part:.2g} {source}" for source, part in slack.items())),
        *(("assumes", assumption) for assumption in cert.assumptions),
    ]
    if cert.holdout is not None:
        holdout = cert.holdout
        verdict = ", which is better than this certificate" if holdout.value < cert.value else ""
        text = (
            f"the prior's mean network has risk <= {_up(holdout.value)}{verdict}. That is a "
            f"separate guarantee with its own delta of {holdout.delta:g}: taking the better of "
            "the two spends both deltas"
        )
        rows.append(("hold-out", text))
    if cert.interrupted:
        rows.append(("interrupted", "the bound holds; pass it as start= to certify to go on"))
    return rows


def as_text(cert: Any) -> str:
    lines = [
        textwrap.fill(text, 92, initial_indent=f"  {name:<17}", subsequent_indent=" " * 19)
        for name, text in _rows(cert)
    ]
    return "\n".join([_headline(cert), *lines])


def as_html(cert: Any) -> str:
    return html_table(_headline(cert), _rows(cert))


def html_table(caption: str, rows: list[Any]) -> str:
    """A table whose first column heads the rows. Every cell is escaped."""

    def cell(tag: str, text: str) -> str:
        return f'<{tag} style="text-align:left">{html.escape(text)}</{tag}>'

    body = "".join(
        f"<tr>{cell('th', name)}{''.join(cell('td', text) for text in rest)}</tr>"
        for name, *rest in rows
    )
    return f"<table>{cell('caption', caption)}{body}</table>"
