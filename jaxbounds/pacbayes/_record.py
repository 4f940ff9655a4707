"""The arithmetic of a certificate, in float64."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special

from .._core import float64
from ..measures import unchecked_kl_inverse
from ._gaussian import Gaussian, divergence

# Draws are cheap and examples are not, so the Monte Carlo estimate gets little of delta.
_MONTE_CARLO_SHARE = 0.1
# Covers the rounding of a few float64 sums, logs and quotients.
_MARGIN = 1 + 1e-13


def split_delta(delta: float) -> dict[str, float]:
    drawing = _MONTE_CARLO_SHARE * delta
    return {"sample": delta - drawing, "Monte Carlo": drawing}


def confidence_nats(n: int, delta: float) -> float:
    return math.log(2 * math.sqrt(n)) - math.log(delta)


def exact_kl(posterior: Gaussian, prior: Gaussian) -> float:
    """The KL in float64, whatever the dtype of the parameters."""
    posterior, prior = jax.tree.map(lambda leaf: np.asarray(leaf, np.float64), (posterior, prior))
    with np.errstate(over="ignore", invalid="ignore"):
        kl = float(divergence(posterior, prior, np))
    return math.inf if math.isnan(kl) else kl


def invert(q: float, budget: float) -> float:
    """The kl inverse of two numbers that have each been rounded a few times."""
    with float64():
        values = (jnp.asarray(np.float64(x)) for x in (min(q * _MARGIN, 1), budget * _MARGIN))
        return float(unchecked_kl_inverse(*values))


def _in_units(share: float, loss_range: tuple[float, float]) -> float:
    low, high = loss_range
    return min(high, low + (high - low) * share + (_MARGIN - 1) * abs(low))


def _as_share(risk: float, loss_range: tuple[float, float]) -> float:
    low, high = loss_range
    return (risk - low + (_MARGIN - 1) * abs(low)) / (high - low)


def certified_value(
    *,
    empirical_risk: float,
    loss_range: tuple[float, float],
    terms: int,
    n: int,
    kl: float,
    prior_candidates: int,
    delta: float,
) -> tuple[float, dict[str, float]]:
    """The bound, and what each source adds to it in turn. `terms` counts independent draws."""
    deltas = split_delta(delta)
    risk = invert(_as_share(empirical_risk, loss_range), -math.log(deltas["Monte Carlo"]) / terms)
    costs = {
        "KL": kl,
        "confidence": confidence_nats(n, deltas["sample"]),
        "choice of prior": math.log(prior_candidates),
    }
    value, nats = _in_units(risk, loss_range), 0.0
    slack = {"Monte Carlo": value - empirical_risk}
    for source, cost in costs.items():
        nats += cost
        before, value = value, _in_units(invert(risk, nats / n), loss_range)
        slack[source] = value - before
    return value, slack


def holdout_value(
    risk: float, loss_range: tuple[float, float], n: int, delta: float, zero_one: bool
) -> float:
    """The binomial tail bound for the 0-1 loss, and Hoeffding's kl bound for any other."""
    if not zero_one:
        return _in_units(invert(_as_share(risk, loss_range), -math.log(delta) / n), loss_range)
    errors = round(risk * n)
    if errors == n:
        return 1.0
    # The margin is for SciPy's root-finder.
    return min(1.0, float(scipy.special.betainccinv(errors + 1, n - errors, delta)) * (1 + 1e-9))
