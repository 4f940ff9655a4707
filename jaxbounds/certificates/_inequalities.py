"""The inequalities behind a certificate, in float64, and the range of a loss."""

import math

import jax.numpy as jnp
import numpy as np

from .._core import float64, outside_mesh
from ..measures import unchecked_kl_inverse

# Covers the rounding of a few float64 sums, logs and quotients.
MARGIN = 1 + 1e-13


def invert(q: float, budget: float) -> float:
    """The kl inverse of two numbers that have each been rounded a few times."""
    with outside_mesh(), float64():
        values = (jnp.asarray(np.float64(x)) for x in (min(q * MARGIN, 1), budget * MARGIN))
        return float(unchecked_kl_inverse(*values))


def confidence_nats(n: int, delta: float) -> float:
    """The last term of kl(empirical risk, risk) <= (KL + log(2 sqrt(n) / delta)) / n."""
    return math.log(2 * math.sqrt(n)) - math.log(delta)


def one_draw_bound(share: float, log_ratio: float, n: int, choices: int, delta: float) -> float:
    """That inequality for one draw of the weights, whose log density ratio replaces the KL.

    `share` and the result are risks on a scale of 0 to 1. A union bound covers so many `choices`.
    """
    nats = math.fsum([log_ratio, confidence_nats(n, delta), math.log(choices)])
    return invert(share, max(nats, 0) / n)


def in_units(share: float, loss_range: tuple[float, float]) -> float:
    low, high = loss_range
    return min(high, low + (high - low) * share + _offset_margin(low))


def as_share(risk: float, loss_range: tuple[float, float]) -> float:
    low, high = loss_range
    return (risk - low + _offset_margin(low)) / (high - low)


def _offset_margin(low: float) -> float:
    return 4 * math.ulp(low) if low else 0.0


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
