import jax
import mpmath
import numpy as np
import pytest
from scipy.optimize import brentq
from scipy.special import rel_entr

from jaxbounds import measures

pytestmark = pytest.mark.usefixtures("x64")
orders = pytest.mark.parametrize("p", [1.0, 1.5, 2.0, 4.0])
psi_divergence = jax.jit(measures.psi_divergence)


def instances(count=400):
    """Laws, references, and f, g >= 0 over several orders of magnitude."""
    rng = np.random.default_rng(0)
    law, reference = rng.dirichlet(np.full(5, 0.3), (2, count)) * (1 - 5e-12) + 1e-12
    f, g = rng.random((2, count, 5)) * 10 ** rng.uniform(-2, 0.5, (2, count, 1))
    return law, reference, f, g


@orders
def test_psi_and_its_inverse(p):
    x = np.geomspace(1e-6, 3, 200)
    np.testing.assert_allclose(measures.psi(x, p), np.expm1(x**p), rtol=1e-12)
    np.testing.assert_allclose(measures.psi_inverse(measures.psi(x, p), p), x, rtol=1e-12)


@orders
def test_proposition_a2(p):
    x, slack = np.geomspace(1e-6, 5, 200), 1 + 1e-12
    psi, inverse = (lambda y: measures.psi(y, p)), (lambda y: measures.psi_inverse(y, p))
    assert np.all(psi(x / 2 ** (1 / p)) ** 2 <= slack * psi(x))
    assert np.all(x * psi(x / 4 ** (1 / p)) <= slack * 2 ** (1 / p) * psi(x / 2 ** (1 / p)))
    for q in (1, 1.5, 7):
        assert np.all(inverse(x**q) <= slack * q ** (1 / p) * inverse(x))
    assert np.all(inverse(np.exp(5 * x)) <= (5 * x) ** (1 / p) + 1)


@pytest.mark.parametrize("r", [2, 3.8, 10])
def test_proposition_a3(r):
    """On the step functions psi^-1(1 / the mass of a ball) to which the paper applies it."""
    rng, radii = np.random.default_rng(0), float(r) ** -np.arange(60)
    for _ in range(50):
        edges = np.append(0, np.sort(10 ** rng.uniform(-4, 0, 5)))
        steps = np.asarray(measures.psi_inverse(1 / np.cumsum(rng.dirichlet(np.ones(6)))))
        terms = radii * steps[np.searchsorted(edges, radii, "right") - 1]
        whole, head = (steps @ np.diff(np.minimum([*edges, 1], top)) for top in (1, 1 / r))
        assert (
            terms[1:].sum() <= r / (r - 1) * head * (1 + 1e-12) <= r * whole <= r**2 * terms.sum()
        )


@orders
def test_proposition_1(p):
    law, reference, _, _ = instances()
    kl = rel_entr(law, reference).sum(1)
    left, same = psi_divergence(law, reference, p), psi_divergence(law, law, p)
    np.testing.assert_allclose(left, np.sum(law * np.log1p(law / reference) ** (1 / p), 1))
    sharp, printed = (measures.psi_divergence_bound(kl, p, sharp=s) for s in (True, False))
    np.testing.assert_allclose(sharp, (kl + np.log(2)) ** (1 / p))
    np.testing.assert_allclose(printed, (kl + 1) ** (1 / p))
    assert np.all(left <= sharp)
    np.testing.assert_allclose(same, np.log(2) ** (1 / p), rtol=1e-6)


@jax.jit
def lemma(*arguments):
    return [
        jax.vmap(lambda *x, form=form, s=s: form(*x, arguments[4], sharp=s))(*arguments[:4])
        for form in (measures.decorrelation, measures.log_decorrelation)
        for s in (True, False)
    ]


@orders
def test_the_decorrelation_lemma(p):
    law, reference, f, g = instances()
    main = np.sum(law * f * np.log1p(law / reference) ** (1 / p), 1)
    tail = np.sum(reference * f * np.expm1(g**p), 1)
    logs = main + (law * f).sum(1) * np.log1p(np.sum(reference * np.expm1(g**p), 1)) ** (1 / p)
    printed = 4 ** (1 / p) * logs + 2 ** (1 / p) * np.sqrt(np.sum(reference * f**2, 1))
    expected = [main + tail, 2 ** (1 / p) * main + tail, np.minimum(printed, logs + f.max(1))]
    values = np.array(lemma(law, reference, f, g, p))
    np.testing.assert_allclose(values, [*expected, printed], rtol=1e-4)
    assert np.all(values >= np.sum(law * f * g, 1))


@orders
def test_the_orlicz_norm_is_the_root_from_above(p):
    rng = np.random.default_rng(1)
    values, weights = rng.normal(size=(6, 4)) * 1e3, rng.dirichlet(np.full(4, 0.3))
    for row, norm in zip(abs(values), measures.orlicz_norm(values, weights, p), strict=True):
        low, high = row.max() / 300 ** (1 / p), 2 * row.max()
        root = brentq(lambda c, row=row: weights @ np.exp((row / c) ** p) - 2, low, high)
        assert root <= norm <= root * (1 + 1e-12)


def test_the_orlicz_norm_is_differentiable_and_zero_at_zero():
    values, weights = np.array([1.0, -2, 5]), np.array([0.5, 0.5, 0])
    run = jax.jit(jax.value_and_grad(measures.orlicz_norm))
    norm, gradient = run(values, weights)
    assert gradient @ values == pytest.approx(float(norm))
    assert run(0 * values, weights)[0] == 0


def test_an_order_under_one_is_refused():
    with pytest.raises(ValueError, match="p must be at least 1"):
        measures.psi(1.0, 0.5)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_decorrelation_integrand_errs_high_and_has_its_slopes(dtype):
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    depth, eps = -np.log(info.tiny), float(info.eps)
    # Ratios near 1 and far from it on both sides, and references that underflow.
    logs = -depth * np.r_[rng.random(300) / 3, rng.uniform(1, 3, 50)]
    near = np.exp(np.minimum(logs[:150] + rng.uniform(-depth / 4, 3, 150) * rng.random(150), 0))
    masses, logs = dtype(np.r_[near, np.exp(-depth * rng.random(200) / 3)]), dtype(logs)
    found, slopes = jax.vmap(jax.value_and_grad(measures.psi_terms, (0, 1)))(masses, logs)
    for i, (mass, log) in enumerate(zip(masses.tolist(), logs.tolist(), strict=True)):
        with mpmath.workdps(40):
            ratio = mass / mpmath.exp(log)
            root = mpmath.sqrt(mpmath.log1p(ratio))
            pull = ratio / (1 + ratio) / (2 * root)
        assert 1 - 4 * eps <= float(found[i]) / (mass * root) <= 1 + eps**0.5
        exact = [float(root + pull), float(-mass * pull)]
        assert [float(x[i]) for x in slopes] == pytest.approx(exact, rel=2 * eps**0.5, abs=0)
    ends = measures.psi_terms(dtype([0, 0, 1, 1]), dtype([0, -np.inf, -np.inf, np.nan]))
    np.testing.assert_array_equal(ends, [0, 0, np.inf, np.nan])
