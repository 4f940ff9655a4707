"""The arithmetic of a certificate, in float64."""

import math
from typing import Any

from ..._core import read_count
from ._inequality import MARGIN, Inequality, invert

SAMPLE = "the examples are independent draws from the law that the risk is taken under"
PRETRAINED = "what the learner holds of an earlier training was made without these rows"
# Draws are cheap and examples are not, so the Monte Carlo estimate gets little of delta.
_MONTE_CARLO_SHARE = 0.1


def read_optional(value: Any, name: str, minimum: int = 1) -> int | None:
    return None if value is None else read_count(value, name, minimum)


def split_delta(delta: float) -> dict[str, float]:
    drawing = _MONTE_CARLO_SHARE * delta
    return {"sample": delta - drawing, "Monte Carlo": drawing}


def fixed_nats(inequality: Inequality, n: int, candidates: int, delta: float) -> float:
    """What a certificate adds to the KL."""
    return inequality.confidence_nats(n, split_delta(delta)["sample"]) + math.log(candidates)


def in_units(share: float, loss_range: tuple[float, float]) -> float:
    low, high = loss_range
    return min(high, low + (high - low) * share + _offset_margin(low))


def as_share(risk: float, loss_range: tuple[float, float]) -> float:
    low, high = loss_range
    return (risk - low + _offset_margin(low)) / (high - low)


def _offset_margin(low: float) -> float:
    return 4 * math.ulp(low) if low else 0.0


def certified_value(
    inequality: Inequality,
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
        "confidence": inequality.confidence_nats(n, deltas["sample"]),
        "choice of prior": math.log(prior_candidates),
    }
    value, nats = in_units(risk, loss_range), 0.0
    slack = {"Monte Carlo": value - empirical_risk}
    for source, term in terms.items():
        nats += term
        before, value = value, in_units(inequality.bound(risk, nats / n), loss_range)
        slack[source] = value - before
    return value, slack


def confirm(name: str, recorded: Any, found: Any, supported: Any) -> None:
    """Raise unless an entry of a record is `supported` by what its witness gives."""
    if not supported:
        raise ValueError(f"{name} is {recorded!r}, but its witness gives {found!r}")


def confirm_value(claim: Any, found: float, loss_range: tuple[float, float]) -> None:
    """Raise if a record claims less than `found`, by more than another machine's rounding."""
    confirm("kind", claim.kind, type(claim).kind, claim.kind == type(claim).kind)
    allowed = 1e-6 * (found - loss_range[0]) + (MARGIN - 1) * abs(found)
    confirm("value", claim.value, found, found <= claim.value + allowed)
