import jax
import jax.numpy as jnp
import mpmath
import numpy as np
import pytest
from scipy import stats
from scipy.special import rel_entr

from jaxbounds import measures


def test_divergences_match_scipy_and_the_golden_formulas(x64):
    rng = np.random.default_rng(0)
    joint, channel = rng.dirichlet(np.ones(6)).reshape(2, 3), rng.dirichlet(np.ones(4), (2, 3))
    weights, rows, q = joint.ravel(), channel.reshape(6, 4), rng.dirichlet(np.ones(4), 2)
    given = np.einsum("zx,zxy->zy", joint, channel) / joint.sum(1, keepdims=True)
    noise = weights @ stats.entropy(rows, axis=1)
    information = stats.entropy(weights @ rows) - noise
    conditional = joint.sum(1) @ stats.entropy(given, axis=1) - noise
    cases = [
        (measures.kl_divergence, (rows, q[0]), rel_entr(rows, q[0]).sum(1)),
        (measures.entropy, (rows,), stats.entropy(rows, axis=1)),
        (measures.mutual_information, (weights, rows), information),
        (measures.conditional_mutual_information, (joint, channel), conditional),
        (
            measures.conditional_divergence,
            (weights, rows, q[0]),
            information + stats.entropy(weights @ rows, q[0]),
        ),
        (
            measures.conditional_divergence,
            (weights, rows, np.repeat(q, 3, 0)),
            conditional + joint.sum(1) @ stats.entropy(given, q, axis=1),
        ),
    ]
    found = jax.jit(lambda: [function(*arguments) for function, arguments, _ in cases])()
    for value, (_, _, expected) in zip(found, cases, strict=True):
        np.testing.assert_allclose(value, expected)


@pytest.mark.parametrize(
    "function", [measures.entropy, lambda law: measures.kl_divergence(law, jnp.full(4, 0.25))]
)
def test_zero_mass_has_a_finite_value_and_gradient(function, dtype):
    law = jnp.array([0, 0.4, 0.6, 0])
    value, gradient = jax.jit(jax.value_and_grad(function))(law)
    assert value == pytest.approx(
        float(jax.jit(lambda: function([0.0, 0.4, 0.6, 0.0]))()), rel=1e-6
    )
    assert np.isfinite(gradient).all()
    from_logits = jax.jit(jax.grad(lambda logits: function(jax.nn.softmax(logits))))
    assert np.isfinite(from_logits(jnp.log(law))).all()


def test_a_reference_that_misses_mass_gives_infinity():
    even, point = np.array([0.5, 0.5]), np.array([1.0, 0])
    assert jax.jit(measures.kl_divergence)(even, point) == np.inf
    assert jax.jit(measures.psi_divergence)(even, point) == np.inf
    assert jax.jit(measures.conditional_divergence)(point, np.eye(2), point) == 0


def test_nearly_equal_laws_keep_their_divergence_in_float32():
    law, reference = np.float32([0.5 + 2**-10, 0.5 - 2**-10]), np.float32([0.5, 0.5])
    exact = sum(mpmath.mpf(float(p)) * mpmath.log(2 * mpmath.mpf(float(p))) for p in law)
    assert measures.kl_divergence(law, reference) == pytest.approx(float(exact), rel=1e-3)


@pytest.mark.parametrize("law", [[0.5, 0.6], [-0.5, 1.5], [np.nan, 1]])
def test_a_bad_law_raises_or_is_infinite_under_a_trace(law):
    with pytest.raises(ValueError, match="law"):
        measures.kl_divergence(law, [0.5, 0.5])
    assert jax.jit(measures.kl_divergence)(np.array(law), np.full(2, 0.5)) == np.inf
