"""Rounding on the safe side: a plan to its marginals, and a value upwards."""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

from .._core import check_shape, compiled, eps, or_inf, read, read_count, round_up, to_jax
from ._divergences import margin_for, read_laws
from ._labels import in_one_order
from ._safe import safe_divide


def round_plan(plan: ArrayLike, source: ArrayLike, target: ArrayLike) -> Float[Array, "... U V"]:
    """A coupling of two laws that is close to `plan`, such as an unfinished Sinkhorn plan.

    Rows and columns that hold too much are scaled down, and what is then missing is coupled
    independently (Altschuler, Weed and Rigollet, 2017). The marginals are then right to a few
    ``eps``. A coupling is left as it is, and entries that are negative or not finite count as 0.
    Leading axes broadcast. Where a traced law is invalid, every entry is +inf.

    Args:
        plan: shape [..., U, V].
        source: the law of the rows, shape [..., U].
        target: the law of the columns, shape [..., V].

    >>> np.asarray(jb.measures.round_plan(np.eye(2) / 2, [0.5, 0.5], [0.25, 0.75])).tolist()
    [[0.25, 0.25], [0.0, 0.5]]
    """
    plan, source = in_one_order(plan=(plan, -2), source=(source, -1))
    plan, target = in_one_order(plan=(plan, -1), target=(target, -1))
    masses = read(plan, "plan")
    (valid, (rows,)), (lawful, (columns,)) = read_laws(source=source), read_laws(target=target)
    shape = (*masses.shape[:-2], rows.shape[-1], columns.shape[-1])
    check_shape(masses, shape, "plan", "source by target")
    return or_inf(valid & lawful, _round_batch(*to_jax(masses, rows, columns)))


@compiled
def _round_batch(plans: Array, sources: Array, targets: Array) -> Array:
    return jnp.vectorize(round_to_marginals, signature="(u,v),(u),(v)->(u,v)")(
        plans, sources, targets
    )


def round_to_marginals(
    plan: Float[Array, "U V"], source: Float[Array, " U"], target: Float[Array, " V"]
) -> Float[Array, "U V"]:
    """`round_plan` without its checks, for one plan and any two marginals of equal totals."""
    plan = jnp.where(jnp.isfinite(plan) & (plan > 0), plan, 0)
    plan = plan * _shrinkage(plan.sum(1), source)[:, None]
    plan = plan * _shrinkage(plan.sum(0), target)
    unsent = jnp.maximum(source - plan.sum(1), 0)
    unfilled = jnp.maximum(target - plan.sum(0), 0)
    return plan + unsent[:, None] * safe_divide(unfilled, unfilled.sum())


def _shrinkage(held: Array, allowed: Array) -> Array:
    # No comparison: XLA may compute a sum twice with different rounding, and near a coupling two
    # uses of `held > allowed` then disagree. This quotient is continuous, so rounding stays small.
    return safe_divide(allowed, jnp.maximum(held, allowed))


def with_margin(value: ArrayLike, *, size: ArrayLike = 0.0, terms: int = 1) -> Float[Array, "..."]:
    """`value` raised by the library's margin for floating-point rounding, in its own dtype::

        value + eps (32 |value| + (8 + sqrt(terms) / 2) |size|)

    Where a difference goes under a root, apply it before the root. The margin is an allowance for
    typical rounding errors, not interval arithmetic. NaN becomes +inf.

    Args:
        value: the computed number.
        size: where terms cancel in `value`, the sum of their absolute values.
        terms: how many terms that sum has.

    >>> a, b = jnp.float32(1 + 1e-8), jnp.float32(1)
    >>> float(a - b), bool(jb.measures.with_margin(a - b, size=a + b) >= 1e-8)
    (0.0, True)
    """
    (number,), count = to_jax(read(value, "value")), read_count(terms, "terms")
    sizes = jnp.abs(jnp.asarray(read(size, "size"), number.dtype))
    return or_inf(True, round_up(number) + margin_for(count, eps(number)) * sizes)
