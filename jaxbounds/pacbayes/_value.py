"""The value of a posterior's certificate, from its empirical risk and its KL."""

import math
from typing import Any

from .._core import read_count
from ..certificates import as_share, confidence_nats, in_units, invert

# Draws are cheap and examples are not, so the Monte Carlo estimate gets little of delta.
_MONTE_CARLO_SHARE = 0.1


def read_optional(value: Any, name: str, minimum: int = 1) -> int | None:
    return None if value is None else read_count(value, name, minimum)


def split_delta(delta: float) -> dict[str, float]:
    drawing = _MONTE_CARLO_SHARE * delta
    return {"sample": delta - drawing, "Monte Carlo": drawing}


def fixed_nats(n: int, candidates: int, delta: float) -> float:
    """What a certificate adds to the KL."""
    return confidence_nats(n, split_delta(delta)["sample"]) + math.log(candidates)


def certified_value(
    *,
    empirical_risk: float,
    loss_range: tuple[float, float],
    independent_draws: int,
    n: int,
    kl: float,
    prior_candidates: int,
    delta: float,
) -> tuple[float, dict[str, float]]:
    """The bound, and what each source adds to it in turn."""
    deltas = split_delta(delta)
    drawing = -math.log(deltas["Monte Carlo"]) / independent_draws
    risk = invert(as_share(empirical_risk, loss_range), drawing)
    terms = {
        "KL": kl,
        "confidence": confidence_nats(n, deltas["sample"]),
        "choice of prior": math.log(prior_candidates),
    }
    value, nats = in_units(risk, loss_range), 0.0
    slack = {"Monte Carlo": value - empirical_risk}
    for source, term in terms.items():
        nats += term
        before, value = value, in_units(invert(risk, nats / n), loss_range)
        slack[source] = value - before
    return value, slack
