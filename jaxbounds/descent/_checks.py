"""What can go wrong in a run."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array

from .._core import is_traced, namespace
from ..montecarlo import LOSS_SLACK, OUTPUT_FAULTS, Faults, Range, origin_of

# The sentence for each check.
_FAULTS = {
    "diverged": (
        "diverged: its objective, gradient or weights hold NaN or inf; lower the step size, or "
        "look for a NaN in the objective, as from a label past the last class"
    ),
    "exploded": "diverged: its objective grew a millionfold; lower the step size",
    **{fault: f"has an output of the learner that {fault}" for fault in OUTPUT_FAULTS},
    "bad loss": "has a loss that is NaN or inf",
}
_DENSITY_FAULTS = {
    "singular": "has a Gaussian with a variance of 0, and so no density: use Coupling()",
    "noise lost": (
        "ends with noise that is lost in the rounding of its weights, so the twin cannot be "
        "steered: raise the last step's noise, take an offset out of the weights, or lower the "
        "step size if the run diverged. Only Coupling() steers no twin"
    ),
    "overflow": (
        "has a divergence that overflows: raise the noise, and let noise_scale be 0 only for "
        "weights that do not move. Only Coupling() steers no twin"
    ),
    "unmet": (
        "cannot be met by its twin, whose last push was lost in rounding: lower the step size, or "
        "use noise= in place of noise_multiplier"
    ),
}


def extremes(*losses: Array) -> dict[str, Array]:
    """The checks of losses that are measured from their range's origin."""
    flat = jax.lax.stop_gradient(jnp.concatenate([x.ravel() for x in losses]))
    finite = jnp.isfinite(flat)
    flat = jnp.where(finite, flat, flat[0])
    return {"bad loss": ~finite.all(), "below": -flat.min(), "above": flat.max()}


def find_faults(loss_range: Range | None, checks: dict[str, Any], needs: frozenset[str]) -> Faults:
    """For each way of being wrong, which runs are. `needs` may hold "density" and "floor"."""
    known = _FAULTS | (_DENSITY_FAULTS if "density" in needs else {})
    faults = {message: checks[name] > 0 for name, message in known.items() if name in checks}
    if "below" not in checks or (loss_range is None and "floor" not in needs):
        return faults
    (low, high), origin = loss_range or (0.0, math.inf), origin_of(loss_range)
    below, above, width = checks["below"], checks["above"], high - low
    slack = LOSS_SLACK * (width if math.isfinite(width) else namespace(above).abs(above))

    def fault(wrong: Any, losses: Any, rest: str) -> Faults:
        shown = losses.shape if is_traced(wrong) else f"{origin + losses[wrong.argmax()]:.8g}"
        return {f"has a loss of {shown}, {rest}": wrong}

    if loss_range is None:
        return faults | fault(below > slack, -below, "which is negative: pass loss_range=")
    hint = f"loss_range ({low:.10g}, {high:.10g}): widen the range, or clip the loss"
    faults |= fault(above > high - origin + slack, above, f"outside {hint}")
    if math.isfinite(low):
        faults |= fault(below > slack, -below, f"under {hint}")
    return faults
