"""The gains by which a twin is pushed towards the first run."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core import compiled
from ..bounds import Params

KNOTS = 8


def even_gains(noise: Float[Array, " T"]) -> Float[Array, " T"]:
    """Each step's share of the variance still to come: 1 / (steps left) for constant noise.

    These gains remove a constant difference with the least divergence.
    """
    variance = (noise / jnp.where(noise.max() > 0, noise.max(), 1)) ** 2
    remaining = jnp.cumsum(variance[::-1])[::-1]
    # The floor keeps the quotient's derivative finite. It only lowers a gain.
    return variance / jnp.maximum(remaining, jnp.finfo(noise.dtype).tiny ** 0.5)


@functools.partial(compiled, runs=10)
def gains_of(params: Params, noise: Float[Array, " T"], steps: Any) -> Array:
    """The gains of a run that stops after `steps`, the last of them exactly 1, and then zeros."""
    total = len(noise)
    left = steps - jnp.arange(total)
    if "gains" in params:
        gains = params["gains"]
    else:
        # The knots are evenly spaced in log(steps left), from 2 steps to all of them.
        span = math.log(max(total, 3) / 2)
        place = (KNOTS - 1) * jnp.log(jnp.maximum(left, 2).astype(noise.dtype) / 2) / span
        below = jnp.clip(place.astype(jnp.int32), 0, KNOTS - 2)
        low, high = params["factors"][below], params["factors"][below + 1]
        factors = low + (place - below) * (high - low)
        gains = factors * even_gains(jnp.where(left > 0, noise, 0))
    return jnp.where(left > 1, gains, left == 1).astype(noise.dtype)


def check_params(params: Params, steps: int) -> None:
    shapes, allowed = jax.tree.map(np.shape, params), ({"factors": (KNOTS,)}, {"gains": (steps,)})
    if shapes not in allowed:
        raise ValueError(f"params must have the shapes {allowed[0]} or {allowed[1]}, not {shapes}")


def check_steering(gains: np.ndarray, noise: np.ndarray) -> None:
    """Raise unless each step that is steered has noise."""
    if not np.isfinite(gains).all():
        raise ValueError("params must be finite")
    silent = (gains != 0) & (noise == 0)
    if not silent.any():
        return
    if not noise.any():
        raise ValueError(
            "steering a twin needs noise, and the learner has none: give GradientDescent a "
            "noise, or use Coupling(), which covers plain SGD"
        )
    if silent[-1]:
        raise ValueError(
            "steering a twin needs noise at the last step, where the two runs must meet: end the "
            "schedule above 0, or use Coupling()"
        )
    raise ValueError(
        f"steering a twin needs noise at each step whose gain is not 0, and step {silent.argmax()} "
        "has none"
    )
