"""The inequality behind a certificate. The search and the record know only these three methods."""

import dataclasses
import math
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from .._core import float64, outside_mesh, read_count
from ..measures import unchecked_kl_inverse

# Covers the rounding of a few float64 sums, logs and quotients.
MARGIN = 1 + 1e-13


class Inequality(Protocol):
    """A bound on a risk in [0, 1] from the empirical risk and a number of nats for each example.

    The nats are the KL, or the log density ratio of one draw, plus the log of the number of priors
    and `confidence_nats`.
    """

    def confidence_nats(self, n: int, delta: float) -> float: ...

    def bound(self, risk: float, budget: float) -> float:
        """The bound, rounded up."""
        ...

    def risk_weight(self, risk: Array, budget: Array) -> Array:
        """The bound's slope in the risk over its slope in the budget, which guides the search."""
        ...


@dataclasses.dataclass(frozen=True)
class PacBayesKl:
    """kl(empirical risk, risk) <= (KL + log(2 sqrt(n) / delta)) / n, as in `risk_bound`."""

    def confidence_nats(self, n: int, delta: float) -> float:
        return math.log(2 * math.sqrt(n)) - math.log(delta)

    def bound(self, risk: float, budget: float) -> float:
        return invert(risk, budget)

    def risk_weight(self, risk: Array, budget: Array) -> Array:
        # Past 2 nats for each example the bound is nearly 1, and the KL would count for nothing.
        bound = jnp.minimum(unchecked_kl_inverse(risk, jnp.minimum(budget, 2)), 0.999)
        return jax.scipy.special.logit(bound) - jax.scipy.special.logit(risk)


DEFAULT: Inequality = PacBayesKl()


def invert(q: float, budget: float) -> float:
    """The kl inverse of two numbers that have each been rounded a few times."""
    with outside_mesh(), float64():
        values = (jnp.asarray(np.float64(x)) for x in (min(q * MARGIN, 1), budget * MARGIN))
        return float(unchecked_kl_inverse(*values))


SAMPLE = "the examples are independent draws from the law that the risk is taken under"
PRETRAINED = "what the learner holds of an earlier training was made without these rows"
# Draws are cheap and examples are not, so the Monte Carlo estimate gets little of delta.
_MONTE_CARLO_SHARE = 0.1


def check_range(loss_range: tuple[float, float], least: float, most: float) -> None:
    low, high = loss_range
    size = max(abs(low), abs(high))
    # A float32 loss may stray by its rounding, but never by more than a little of the range.
    slack = min(
        4 * float(np.finfo(np.float32).eps) * size, 1e-5 * (high - low) + 4 * math.ulp(size)
    )
    if not low - slack <= least <= most <= high + slack:
        seen = most if least >= low - slack else least
        raise ValueError(
            f"the loss took the value {seen:.9g}, outside its stated range "
            f"[{low:.9g}, {high:.9g}]: clip it, or state a range that holds"
        )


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
