import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest

from jaxbounds.pacbayes import kl_inverse


def exact_kl(q, p):
    q, p = mpmath.mpf(float(q)), mpmath.mpf(float(p))
    if p >= 1:
        return mpmath.inf
    first = q * mpmath.log(q / p) if q > 0 else 0
    return first + (1 - q) * (mpmath.log1p(-q) - mpmath.log1p(-p))


def test_never_below_the_root_and_close_to_it(dtype):
    rng = np.random.default_rng(0)
    small = 10 ** rng.uniform(-25, 0, 500)
    q = np.concatenate([rng.random(500), small, 1 - small**0.3, np.zeros(100)]).astype(dtype)
    budget = (10 ** np.concatenate([rng.uniform(-5, 1.5, 800), rng.uniform(-25, 2, 800)])).astype(
        dtype
    )
    rng.shuffle(budget)
    found = np.asarray(kl_inverse(q, budget))
    assert found.dtype == dtype
    lowered = found.astype(float) * (1 - 64 * float(np.finfo(dtype).eps)) - 1e-28
    with mpmath.workdps(80):
        for mean, nats, above, below in zip(q, budget, found, lowered, strict=True):
            assert above >= mean and exact_kl(mean, above) >= float(nats)
            assert below <= mean or exact_kl(mean, below) <= float(nats)


def test_edges(dtype):
    assert kl_inverse(1.0, 0.01) == 1
    assert 0.999995 < kl_inverse(0.999995, 0.01) <= 1
    assert 0 <= float(kl_inverse(0, 0.02)) + np.expm1(-0.02) < 1e-7
    assert kl_inverse(0.3, 1e6) == 1 and kl_inverse(0.3, np.inf) == 1
    assert 0.3 <= float(kl_inverse(0.3, 0)) < 0.30001


@pytest.mark.parametrize("q, budget", [(np.nan, 1), (0.1, -1e-3), (0.1, np.nan), (1.1, 1), (-1, 1)])
def test_bad_input_raises_or_is_infinite(q, budget):
    with pytest.raises(ValueError, match="must"):
        kl_inverse(q, budget)
    both = jax.jit(kl_inverse)(jnp.array([q, 0.1]), jnp.array([budget, 0.1]))
    assert both[0] == np.inf and both[1] < 1


def test_derivatives_match_differences(x64):
    def value(point):
        return kl_inverse(point[0], point[1])

    slope, curvature = jax.jit(jax.grad(value)), jax.jit(jax.hessian(value))
    for point in np.array([[0.1, 0.05], [0.001, 0.002], [0.7, 0.5]]):
        steps = 1e-7 * np.eye(2)
        for f, derivative in [(value, slope), (slope, curvature)]:
            differences = [(f(point + h) - f(point - h)) / 2e-7 for h in steps]
            np.testing.assert_allclose(derivative(point), differences, rtol=1e-5)


def test_gradients_are_finite_at_the_edges(dtype):
    q, budget = np.meshgrid([0, 1e-30, 0.5, 1], [0, 1e-30, 0.1, 1e6, np.inf])
    for slope in jax.jit(jax.grad(lambda *x: kl_inverse(*x).sum(), (0, 1)))(q, budget):
        assert np.all(np.isfinite(slope)) and np.all(slope >= 0)
