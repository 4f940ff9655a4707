"""ott-jax's Sinkhorn, followed by rounding. Each function makes one plan: vmap it for many.

The updates of ott's `Geometry` run a fixed number of times in a plain scan. ott's solver compiles
several times slower, has no forward mode, and checks a convergence that is not needed here: the
plan is rounded afterwards, so one that has not converged is still a coupling.
"""

import threading
import warnings
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core import matmul, tiny
from ..measures import negligible, round_to_marginals

# A pair with kernel 0 is put this far below the others, in logs, which keeps gradients finite.
_FORBIDDEN = 100.0
# ott's modules import each other, so two threads that begin at once can meet a half-made one.
_IMPORTING = threading.Lock()


@cache
def _geometry() -> Callable[..., Any]:
    # ott more than doubles jax's import time, so it is imported on first use.
    with _IMPORTING, warnings.catch_warnings(), jax.ensure_compile_time_eval():
        warnings.simplefilter("ignore", DeprecationWarning)
        from ott.geometry.geometry import Geometry

    class FixedGeometry(Geometry):
        # ott's product has the device's default precision, and first raises the kernel to a power.
        def apply_kernel(self, vec: Array, eps: Any = None, axis: int = 0) -> Array:
            return matmul(vec, self.kernel_matrix.T if axis else self.kernel_matrix)

    return partial(FixedGeometry, epsilon=1.0)


def _floored(law: Array) -> Array:
    # Sinkhorn divides by the masses or takes their logs. The rounding restores the zeros.
    return jnp.maximum(law, negligible(law) ** 0.5)


def _plan(f: Array, g: Array, log_kernel: Array) -> Array:
    # No entry exceeds 1, except by the rounding error of a huge kernel.
    return jnp.exp(jnp.minimum(f[:, None] + log_kernel + g, 1))


def sinkhorn_potentials(
    source: Array,
    target: Array,
    log_kernel: Array,
    iterations: int,
    start: tuple[Array, Array] | None = None,
) -> tuple[Array, Array]:
    """f and g for which exp(f[u] + log_kernel[u, v] + g[v]) nearly has the two marginals."""
    geometry = _geometry()(cost_matrix=-log_kernel)
    log_source, log_target = jnp.log(_floored(source)), jnp.log(_floored(target))

    # Without the checkpoint, a gradient would keep two whole matrices for each step.
    @jax.checkpoint
    def step(potentials: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        f, g = potentials
        g = geometry.update_potential(f, g, log_target, axis=0)
        return (geometry.update_potential(f, g, log_source, axis=1), g), None

    dtype = jnp.result_type(source, target, log_kernel)
    start = start or (jnp.zeros_like(source, dtype), jnp.zeros_like(target, dtype))
    return jax.lax.scan(step, start, length=iterations)[0]


def sinkhorn_scalings(
    source: Array, target: Array, kernel: Array, iterations: int, rows: Array | None = None
) -> tuple[Array, Array]:
    """a and b for which a[u] kernel[u, v] b[v] nearly has the two marginals.

    Each step fits b and then a. `rows` is the first a, by default 1.
    """
    geometry = _geometry()(kernel_matrix=kernel)
    source, target = _floored(source), _floored(target)

    def step(scalings: tuple[Array, Array], _: None) -> tuple[tuple[Array, Array], None]:
        columns = geometry.update_scaling(scalings[0], target, axis=0)
        return (geometry.update_scaling(columns, source, axis=1), columns), None

    dtype = jnp.result_type(source, target, kernel)
    rows = jnp.ones_like(source, dtype) if rows is None else rows.astype(dtype)
    return jax.lax.scan(step, (rows, jnp.ones_like(target, dtype)), length=iterations)[0]


def entropic_coupling(
    source: Float[Array, " U"],
    target: Float[Array, " V"],
    log_kernel: Float[Array, "U V"],
    iterations: int = 50,
) -> Float[Array, "U V"]:
    """The coupling nearest in divergence to exp(log_kernel), solved in logs. Any kernel will do."""
    allowed = log_kernel > -jnp.inf
    least = jax.lax.stop_gradient(jnp.min(log_kernel, where=allowed, initial=0))
    log_kernel = jnp.where(allowed, log_kernel, least - _FORBIDDEN)
    f, g = sinkhorn_potentials(source, target, log_kernel, iterations)
    return round_to_marginals(_plan(f, g, log_kernel), source, target)


def floored_kernel(log_kernel: Float[Array, "U V"]) -> Float[Array, "U V"]:
    """The kernel over each row's peak, and at least exp(-88) in float64 or exp(-11) in float32.

    Sinkhorn's scalings and their gradients then cannot overflow.
    """
    peak = jax.lax.stop_gradient(log_kernel.max(1, keepdims=True))
    return jnp.exp(log_kernel - jnp.where(peak > -jnp.inf, peak, 0)) + tiny(log_kernel) ** 0.125


def scaled_coupling(
    source: Float[Array, " U"],
    target: Float[Array, " V"],
    log_kernel: Float[Array, "U V"],
    iterations: int = 50,
) -> Float[Array, "U V"]:
    """As `entropic_coupling`, by matrix products, which is much faster for a shared kernel.

    For a batch of different kernels on a CPU, `jax.lax.map` beats vmap: one kernel stays in the
    cache through all its iterations.
    """
    kernel = floored_kernel(log_kernel)
    rows, columns = sinkhorn_scalings(source, target, kernel, iterations)
    return round_to_marginals(rows[:, None] * kernel * columns, source, target)


def optimal_coupling(
    source: Float[Array, " U"],
    target: Float[Array, " V"],
    cost: Float[Array, "U V"],
    stages: int = 12,
    iterations: int = 30,
) -> Float[Array, "U V"]:
    """A coupling of nearly least cost; its cost is never below the transport distance.

    The regularization halves at each stage. A smaller one is not always better after rounding,
    so the cheapest of the stages' plans is returned.
    """
    plan = (source[:, None] * target).astype(jnp.result_type(source, target, cost))
    # A constant in a row or a column adds the same to every coupling, and would inflate the unit.
    cost = cost - jax.lax.stop_gradient(cost.min(1, keepdims=True))
    cost = cost - jax.lax.stop_gradient(cost.min(0))
    unit = jax.lax.stop_gradient(jnp.sum(plan * cost))
    unit = jnp.where(unit > tiny(unit), unit, 1)
    log_source, log_target = jnp.log(_floored(source)), jnp.log(_floored(target))

    def stage(carry: tuple, sharpness: Array) -> tuple[tuple, None]:
        f, g, best, least = carry
        log_kernel = -cost / unit * sharpness
        # One step in logs brings the scalings near 1. The rest are products, which are far faster.
        f, g = sinkhorn_potentials(source, target, log_kernel, 1, (f, g))
        f, g = f - log_source, g - log_target
        logs = jnp.minimum(f[:, None] + log_kernel + g, 1 - log_target)
        kernel = jnp.exp(logs) + negligible(logs) ** 0.5
        rows, columns = sinkhorn_scalings(source, target, kernel, iterations, _floored(source))
        f, g = f + jnp.log(rows), g + jnp.log(columns)
        plan = round_to_marginals(_plan(f, g, log_kernel), source, target)
        total = jnp.sum(plan * cost)
        # Potentials double with the sharpness; the part that only carries the mass does not.
        f, g = 2 * f - log_source, 2 * g - log_target
        return (f, g, jnp.where(total < least, plan, best), jnp.fmin(total, least)), None

    start = (jnp.zeros_like(plan[:, 0]), jnp.zeros_like(plan[0]), plan, jnp.sum(plan * cost))
    best = jax.lax.scan(stage, start, 2.0 ** jnp.arange(stages, dtype=plan.dtype))[0][2]
    # Two stages can tie in cost, and XLA need not then make the same choice for every entry.
    return round_to_marginals(best, source, target)
