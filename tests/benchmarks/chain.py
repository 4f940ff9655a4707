"""Value and gradient of Chain(levels=3), beside one matrix product and the dense formula.

Run: python tests/benchmarks/chain.py
"""

import jax
import jax.numpy as jnp
import numpy as np
from timing import compiled, random_problem, side_by_side

import jaxbounds as jb
from jaxbounds.measures._couplings import log_kernels

BOUND = jb.Chain(levels=3)


def dense(params, problem):
    """The same bound from its [S, W, W] couplings."""

    def cost(plan):
        mass = jnp.tensordot(problem.weights, plan, 1)
        entropy = jnp.tensordot(problem.weights, plan * jnp.log(plan / mass), 1)
        return jnp.sum(problem.metric * jnp.sqrt(2 * mass * entropy / problem.n))

    source, total = problem.posterior, 0
    for logs, tilt in zip(log_kernels(params, problem.metric), params["log_tilts"], strict=True):
        plan = source[:, :, None] * jax.nn.softmax(logs + tilt[:, None, :])
        source, total = plan.sum(1), total + cost(plan)
    return total + cost(source[:, :, None] * jax.nn.softmax(params["prior_logits"]))


def measure(scenarios, size, with_dense):
    problem, rng = random_problem(scenarios, size), np.random.default_rng(0)
    params = jax.tree.map(lambda x: x + 0.1 * rng.normal(size=x.shape), BOUND.init(problem))
    chain, compiling = compiled(jax.value_and_grad(lambda x, p: BOUND(p, x)), params, problem)
    product, _ = compiled(jnp.matmul, problem.posterior, problem.metric)
    ours, one = side_by_side(chain, product, rounds=40)
    print(
        f"{scenarios} x {size}: {ours / one:.1f} products "
        f"({ours * 1e3:.1f} ms, one product {one * 1e3:.2f} ms, compiling {compiling:.1f} s)"
    )
    if with_dense:
        slow, compiling = compiled(jax.value_and_grad(dense), params, problem)
        np.testing.assert_allclose(chain()[0], slow()[0], rtol=1e-6)
        *ours, theirs = side_by_side(*[chain] * 20, slow, rounds=5)
        print(
            f"  {theirs / min(ours):.0f} times faster than the dense formula "
            f"({theirs:.2f} s, compiling {compiling:.1f} s)"
        )


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    measure(1024, 128, with_dense=True)
    measure(8192, 256, with_dense=False)
