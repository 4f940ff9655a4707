"""ott-jax's Sinkhorn, followed by rounding. Each function makes one plan: vmap it for many.

ott's steps run a fixed number of times in a plain scan. Its own loop compiles several times slower,
has no forward mode, and checks a convergence that is not needed here: a solve that has not
converged costs tightness only, since the plan is rounded after it.
"""

import threading
import warnings
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from .._core import matmul, tiny
from ..measures import negligible
from ._rounding import round_to_marginals

# A pair with kernel 0 is put this far below the others, in logs, which keeps gradients finite.
_FORBIDDEN = 100.0
# ott's modules import each other, so two threads that begin at once can meet a half-made one.
_IMPORTING = threading.Lock()


@cache
def _ott() -> tuple[Any, Any, Any]:
    # ott more than doubles jax's import time, so it is imported on first use.
    with _IMPORTING, warnings.catch_warnings(), jax.ensure_compile_time_eval():
        warnings.simplefilter("ignore", DeprecationWarning)
        from ott.geometry.geometry import Geometry
        from ott.problems.linear.linear_problem import LinearProblem
        from ott.solvers.linear import sinkhorn

    class FixedGeometry(Geometry):
        # The regularization never changes, and ott would raise the kernel to the power 1 each step.
        def apply_kernel(self, vec: Array, eps: Any = None, axis: int = 0) -> Array:
            return matmul(self.kernel_matrix, vec) if axis else matmul(vec, self.kernel_matrix)

    return FixedGeometry, LinearProblem, sinkhorn


def _floored(law: Array) -> Array:
    # Sinkhorn divides by the masses or takes their logs. The rounding restores the zeros.
    return jnp.maximum(law, negligible(law) ** 0.5)


def _iterate(
    geometry: Any, source: Array, target: Array, start: tuple, iterations: int, logs: bool
) -> tuple[Array, Array]:
    _, linear_problem, sinkhorn = _ott()
    problem = linear_problem(geometry, a=_floored(source), b=_floored(target))
    solver = sinkhorn.Sinkhorn(lse_mode=logs)

    def step(potentials: tuple, _: None) -> tuple[tuple, None]:
        update = solver.lse_step if logs else solver.kernel_step
        return update(problem, sinkhorn.SinkhornState(potentials), 0).potentials, None

    # In logs, a gradient would otherwise keep two whole matrices for each step.
    return jax.lax.scan(jax.checkpoint(step) if logs else step, start, length=iterations)[0]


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
    geometry = _ott()[0](cost_matrix=-log_kernel, epsilon=1.0)
    dtype = jnp.result_type(source, target, log_kernel)
    start = start or (jnp.zeros_like(source, dtype), jnp.zeros_like(target, dtype))
    return _iterate(geometry, source, target, start, iterations, logs=True)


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


def scaled_coupling(
    source: Float[Array, " U"],
    target: Float[Array, " V"],
    log_kernel: Float[Array, "U V"],
    iterations: int = 50,
) -> Float[Array, "U V"]:
    """As `entropic_coupling`, by matrix products, which is much faster for a shared kernel.

    The kernel is floored, at about exp(-88) of each row's peak in float64 and exp(-11) in float32,
    so that the scalings and their gradients cannot overflow. For a batch of different kernels on a
    CPU, `jax.lax.map` beats vmap: one kernel stays in the cache through all its iterations.
    """
    peak = jax.lax.stop_gradient(log_kernel.max(1, keepdims=True))
    kernel = jnp.exp(log_kernel - jnp.where(peak > -jnp.inf, peak, 0)) + tiny(log_kernel) ** 0.125
    geometry = _ott()[0](kernel_matrix=kernel, epsilon=1.0)
    dtype = jnp.result_type(source, target, kernel)
    start = (jnp.ones_like(source, dtype), jnp.ones_like(target, dtype))
    rows, columns = _iterate(geometry, source, target, start, iterations, logs=False)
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
    # What a whole row or column costs is paid by every coupling, and would blur the scale.
    cost = cost - jax.lax.stop_gradient(cost.min(1, keepdims=True))
    cost = cost - jax.lax.stop_gradient(cost.min(0))
    unit = jax.lax.stop_gradient(jnp.sum(plan * cost))
    unit = jnp.where(unit > tiny(unit), unit, 1)

    def stage(carry: tuple, sharpness: Array) -> tuple[tuple, None]:
        f, g, best = carry
        log_kernel = -cost / unit * sharpness
        f, g = sinkhorn_potentials(source, target, log_kernel, iterations, (f, g))
        plan = round_to_marginals(_plan(f, g, log_kernel), source, target)
        best = jnp.where(jnp.sum(plan * cost) < jnp.sum(best * cost), plan, best)
        # Potentials double with the sharpness; the part that only carries the mass does not.
        log_source, log_target = jnp.log(_floored(source)), jnp.log(_floored(target))
        return (2 * f - log_source, 2 * g - log_target, best), None

    start = (jnp.zeros_like(plan[:, 0]), jnp.zeros_like(plan[0]), plan)
    return jax.lax.scan(stage, start, 2.0 ** jnp.arange(stages, dtype=plan.dtype))[0][2]
