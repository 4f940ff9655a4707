import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp
from scipy.stats import binom

from jaxbounds.measures import enclose_mgf_scale, mgf_scale

ROWS, SYMBOLS = 24, 6


def searched_scale(values, weights):
    """From below: a dense grid of both signs, each of its local peaks refined by SciPy."""
    values, weights = np.asarray(values, float), np.asarray(weights, float)
    values, weights = values[weights > 0], weights[weights > 0] / weights.sum()
    span = np.ptp(values)
    x = (values - values[weights.argmax()]) / span
    x = x - weights @ x

    def ratio(t):
        return 2 * logsumexp(np.multiply.outer(t, x) + np.log(weights), axis=-1) / t**2

    best = weights @ x**2
    for grid in np.geomspace(1e-2, 1e4, 500) * np.array([[1], [-1]]):
        met = ratio(grid)
        i = np.clip(met.argmax(), 1, len(grid) - 2)
        ends = sorted(grid[[i - 1, i + 1]])
        best = max(best, -minimize_scalar(lambda t: -ratio(t), bounds=ends, method="bounded").fun)
    return span * np.sqrt(best)


@pytest.mark.parametrize("spread", [0.0, 1.0, 10.0, 25.0])
def test_scale_is_just_above_the_supremum(dtype, spread):
    rng = np.random.default_rng(0)
    values = (rng.normal(size=(ROWS, SYMBOLS)) ** 3).astype(dtype)
    weights = np.exp(-spread * rng.uniform(0, 3, SYMBOLS))
    weights = (weights / weights.sum()).astype(dtype)
    scales = mgf_scale(values, weights)
    excess = np.asarray(scales, float) / [searched_scale(row, weights) for row in values] - 1
    assert scales.dtype == dtype
    assert excess.min() >= 0
    assert excess.max() <= (1e-6 if dtype == "float64" else 5e-5)


@pytest.mark.parametrize("p", [0.5, 0.499, 0.1, 1e-12, 1e-200])
def test_bernoulli_has_the_kearns_saul_scale_in_any_unit(dtype, p):
    units = np.geomspace(1e-25, 1e25, ROWS) * (-1) ** np.arange(ROWS)
    values = units[:, None] * [1e6, 1e6 + 1, 1e9, -1e9, 0, 0]
    exact = 0.5 if p == 0.5 else np.sqrt((1 - 2 * p) / (2 * np.log((1 - p) / p)))
    scales = np.asarray(mgf_scale(values, [1 - p, p, 0, 0, 0, 0]), float)
    excess = scales / (exact * np.abs(values[:, 1] - values[:, 0])) - 1
    assert excess.min() >= 0
    assert excess.max() <= (1e-6 if dtype == "float64" else 5e-5)
    assert np.all(scales <= np.abs(units) * 0.500001)


def test_a_nearly_gaussian_law_whose_ratio_is_flat(x64):
    counts = np.arange(401)
    assert 10 <= mgf_scale(counts, binom.pmf(counts, 400, 0.5)) <= 10 * (1 + 1e-5)


def test_blocks_and_batch_axes_keep_rows_apart():
    units = np.arange(3 * 3001.0).reshape(3, 3001)
    scales = enclose_mgf_scale(units[..., None] * np.array([0, 1]), jnp.array([0.5, 0.5]))
    np.testing.assert_allclose(scales, units / 2, rtol=1e-6)
    assert scales[0, 0] == 0


def test_gradients_match_differences_and_are_finite_at_constants_and_zero_weights(x64):
    rng = np.random.default_rng(1)
    values = rng.normal(size=(ROWS, SYMBOLS))
    values[0], values[1] = 3.0, [1, -1, 0, 0, 0, 7]
    weights = np.array([0.2, 0.2, 0.3, 0.299, 0.001, 0])
    towards = rng.normal(size=values.shape), weights * rng.normal(size=SYMBOLS)
    towards[0][0] = 0
    total = jax.jit(jax.value_and_grad(lambda *law: enclose_mgf_scale(*law).sum(), (0, 1)))
    gradients = total(values, weights)[1]
    assert all(np.isfinite(gradient).all() for gradient in gradients)
    for keep in np.eye(2):
        moves = [k * t for k, t in zip(keep, towards, strict=True)]
        up, down = (total(values + h * moves[0], weights + h * moves[1])[0] for h in (1e-6, -1e-6))
        slope = sum(np.vdot(g, move) for g, move in zip(gradients, moves, strict=True))
        assert slope == pytest.approx(float(up - down) / 2e-6, rel=1e-5)


@pytest.mark.parametrize(
    ("values", "weights", "cause"),
    [
        ([0, np.nan], [0.5, 0.5], "finite"),
        ([0, 1], [0.5, 0.6], "sum to 1"),
        ([0, 1], [1.5, -0.5], "negative"),
        ([0, 1, 2], [0.5, 0.5], "shape"),
        (1.0, [1.0], "single number"),
    ],
)
def test_bad_input_raises(values, weights, cause):
    with pytest.raises(ValueError, match=cause):
        mgf_scale(values, weights)


def test_bad_traced_input_gives_infinity():
    scale = jax.jit(mgf_scale)
    assert scale(jnp.array([0, jnp.nan]), jnp.array([0.5, 0.5])) == np.inf
    assert scale(jnp.array([0, 1.0]), jnp.array([0.5, 0.6])) == np.inf


@pytest.mark.parametrize("spread", [0.0, 10.0, 200.0])
def test_numpy_encloses_the_supremum_too(spread):
    rng = np.random.default_rng(1)
    values = np.vstack([rng.normal(size=(8, SYMBOLS)) ** 3, np.full(SYMBOLS, 3.0)])
    weights = np.exp(-spread * rng.uniform(0, 3, SYMBOLS)) * (np.arange(SYMBOLS) > 0)
    scales = enclose_mgf_scale(values, weights / weights.sum())
    excess = scales[:-1] / [searched_scale(row, weights) for row in values[:-1]] - 1
    assert isinstance(scales, np.ndarray) and scales[-1] == 0
    assert 0 <= excess.min() <= excess.max() <= 1e-6


def test_labelled_values_and_weights_are_aligned(x64):
    pd = pytest.importorskip("pandas")
    values, weights = np.arange(ROWS * SYMBOLS).reshape(ROWS, -1) ** 2, np.arange(SYMBOLS) / 15
    found = mgf_scale(pd.DataFrame(values), pd.Series(weights)[::-1])
    np.testing.assert_array_equal(found, mgf_scale(values, weights))
