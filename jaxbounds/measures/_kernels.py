"""The parameters that chains on finite problems share: kernels, their widths, and tilts."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from .._core import Values, matmul, tiny
from ._log_ratio import log_ratio
from ._safe import negligible, normalize

# Log tilts are clipped here, so that no scaling overflows in float32.
TILT_LIMIT = 20.0


def level_widths(count: int) -> np.ndarray:
    """Fractions of the posterior's spread, from fine to the whole of it."""
    return np.geomspace(1, 0.1, count)[::-1]


def initial_kernels(metric: Array, marginal: Array, fractions: Values) -> dict[str, Array]:
    """Gaussian kernels on the metric, each as wide as a fraction of the posterior's spread."""
    spread = jnp.sqrt(matmul(marginal, matmul(jnp.square(metric / unit_of(metric)), marginal)))
    spread = unit_of(metric) * jnp.where(spread > 1e-6, spread, 1)
    # Hypotheses that are never chosen stay reachable: they may be good stepping stones.
    preference = jnp.log(marginal + 1 / len(marginal))
    return {
        "log_widths": jnp.log(spread * fractions).astype(metric.dtype),
        "log_kernels": jnp.broadcast_to(preference, (len(fractions), *metric.shape)),
    }


def unit_of(metric: Array) -> Array:
    return jnp.where(metric.max() > tiny(metric), metric.max(), 1)


def log_kernels(params: dict[str, Array], metric: Array) -> Float[Array, "K W W"]:
    """Each level's free log kernel, less the squared distance in units of the level's width."""
    widths = jnp.exp(params["log_widths"])[:, None, None] + 1e-6 * unit_of(metric)
    squares = jnp.square(metric / widths)
    # Far pairs decay as a power, not as a Gaussian, so that their gradients do not vanish.
    return params["log_kernels"] - 4 * log_ratio(1 + squares / 4, jnp.ones((), squares.dtype))


def row_kernels(logs: Array) -> Float[Array, "K W W"]:
    return jax.nn.softmax(logs, -1)


def clip_tilt(log_tilt: Array) -> Array:
    # The gradient of jnp.clip settles ties by dividing, which doubles the cost of its loop.
    clipped = jnp.clip(jax.lax.stop_gradient(log_tilt), -TILT_LIMIT, TILT_LIMIT)
    return jnp.where(jnp.abs(log_tilt) > TILT_LIMIT, clipped, log_tilt)


def tilted_coupling(
    source: Float[Array, "S W"], kernel: Float[Array, "W W"], log_tilt: Float[Array, "S W"]
) -> Float[Array, "S W W"]:
    """From u, move to v with probability proportional to kernel[u, v] * tilt[s, v]."""
    return source[:, :, None] * normalize(kernel * jnp.exp(clip_tilt(log_tilt))[:, None, :])


def logits_of(law: Array) -> Array:
    """Finite logits, from which a search can still move a zero."""
    return jnp.log(law + negligible(law))
