import jax
import jax.numpy as jnp
import numpy as np
import ot
import pytest

from jaxbounds.measures import round_to_marginals
from jaxbounds.transport import entropic_coupling, optimal_coupling, scaled_coupling

CASES, ROWS, COLUMNS = 12, 7, 5
ZERO_MASSES, CONSTANT_COST, POINT_MASSES, TINY_MASSES = range(4)


def problems(dtype="float64"):
    rng = np.random.default_rng(0)
    source, target = rng.uniform(size=(CASES, ROWS)), rng.uniform(size=(CASES, COLUMNS))
    cost = rng.uniform(size=(CASES, ROWS, COLUMNS))
    source[ZERO_MASSES, :3], target[ZERO_MASSES, -1] = 0, 0
    cost[CONSTANT_COST] = 2
    source[POINT_MASSES, 1:], target[POINT_MASSES, :-1] = 0, 0
    source[TINY_MASSES, 0], target[TINY_MASSES, :2] = 1e-30, (1e-12, 1e-200)
    laws = (law / law.sum(1, keepdims=True) for law in (source, target))
    return tuple(array.astype(dtype) for array in (*laws, cost))


def assert_couples(plans, source, target):
    slack = 8 * np.finfo(plans.dtype).eps
    assert plans.dtype == source.dtype
    assert plans.min() >= 0
    np.testing.assert_allclose(plans.sum(2), source, rtol=0, atol=slack)
    np.testing.assert_allclose(plans.sum(1), target, rtol=0, atol=slack)
    assert not np.any(plans[source[:, :, None] * target[:, None, :] == 0] > 1e-29)


def test_rounding_mends_any_plan_and_keeps_a_coupling(dtype):
    source, target, plans = problems(dtype)
    plans[4], plans[5, 0], plans[6, 1, 1], plans[7, 2] = 0, np.nan, np.inf, -1
    plans[8] = source[8, :, None] * target[8]
    rounded = np.asarray(jax.jit(jax.vmap(round_to_marginals))(plans, source, target))
    assert_couples(rounded, source, target)
    np.testing.assert_allclose(rounded[8], plans[8], atol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("solve", [entropic_coupling, scaled_coupling])
def test_entropic_plans_and_their_gradients_match_pot(dtype, solve):
    source, target, cost = problems(dtype)

    def total_cost(source, target, log_kernel, cost):
        plan = solve(source, target, log_kernel)
        return jnp.sum(plan * cost), plan

    run = jax.jit(jax.vmap(jax.grad(total_cost, (0, 1, 2), has_aux=True)))
    gradients, plans = jax.device_get(run(source, target, -4 * cost, cost))
    assert_couples(plans, source, target)
    assert all(np.isfinite(gradient).all() for gradient in gradients)

    def reference(a, b, log_kernel):
        a, b = (law + 1e-30 for law in (a, b))
        return ot.sinkhorn(a / a.sum(), b / b.sum(), -log_kernel, 1.0, stopThr=1e-14)

    rng = np.random.default_rng(1)
    for i in range(CASES):
        point = [x.astype(float) for x in (source[i], target[i], -4 * cost[i])]
        np.testing.assert_allclose(
            plans[i], reference(*point), atol=1e-4 if dtype == "float32" else 1e-9
        )
        moves = [x * rng.normal(size=x.shape) for x in point]
        moves[:2] = [move - x * move.sum() for x, move in zip(point[:2], moves, strict=False)]
        up, down = (
            np.sum(cost[i] * reference(*(x + h * m for x, m in zip(point, moves, strict=True))))
            for h in (1e-5, -1e-5)
        )
        slope = sum(np.vdot(g[i], move) for g, move in zip(gradients, moves, strict=True))
        assert slope == pytest.approx((up - down) / 2e-5, abs=1e-3 if dtype == "float32" else 1e-6)

    # Far from convergence the plans are still couplings, with finite gradients.
    for log_kernel in (-1e4 * cost, 300 - 200 * cost, np.where(cost > 0.7, -np.inf, -cost)):
        gradients, plans = jax.device_get(run(source, target, log_kernel, cost))
        assert_couples(plans, source, target)
        assert all(np.isfinite(gradient).all() for gradient in gradients)


def test_optimal_coupling_costs_just_more_than_the_linear_program(dtype):
    source, target, cost = problems(dtype)
    run = jax.jit(jax.vmap(optimal_coupling))
    exact = np.array([ot.emd2(*case) for case in zip(*problems(), strict=True)])
    for unit, offset in [(1, 0), (1e-20, 0), (1e20, 0), (1, 100), (1, -5), (0, 0)]:
        plans = np.asarray(run(source, target, (unit * cost + offset).astype(dtype)))
        assert_couples(plans, source, target)
        excess = np.sum(plans * cost, axis=(1, 2)) / exact - 1
        assert excess.min() >= -1e-6
        assert unit == 0 or excess.max() <= 0.01


def test_optimal_coupling_has_finite_gradients_even_in_float32():
    def total_cost(source, target, cost):
        return jnp.sum(optimal_coupling(source, target, cost) * cost)

    gradients = jax.jit(jax.vmap(jax.grad(total_cost, (0, 1, 2))))(*problems("float32"))
    assert all(np.isfinite(gradient).all() for gradient in gradients)
