"""`SelfNormalizedChain` and `WeightInformation` on the weights of JAX learners."""

import dataclasses
import warnings

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure
from scipy import stats

import jaxbounds as jb
from jaxbounds._core import cast, float64, to_numpy
from jaxbounds.bounds import bind
from tests.training.test_transport import (
    ADVERSARY,
    ROWS,
    TABLES,
    TRAINED,
    N,
    X,
    Y,
    check_changed_global,
    check_refusals,
    check_saved,
    classification,
    clipped_square,
    coins,
    count_failures,
    exact_gap,
    is_above_gap,
    on_every_subset,
    perturbed,
    regression,
    report_of,
    ridge,
    slope_over_difference,
    tabled,
)

CHAIN, INFORMATION = jb.SelfNormalizedChain(), jb.WeightInformation()
CASES = [(CHAIN, "memorizer"), (CHAIN, "adversary"), (INFORMATION, "adversary")]
LOOKS = 200


@pytest.fixture(scope="module", params=CASES, ids=lambda x: f"{type(x[0]).__name__}-{x[1]}")
def enumerated(request):
    """A result, its learner's losses, and its terms on every subset as a function of parameters."""
    bound, table = request.param[0], TABLES[request.param[1]]
    result = jb.tighten(bound, tabled(table), steps=40)
    return result, np.float64(table), on_every_subset(result, table, LOOKS)


@pytest.fixture(scope="module")
def fitted():
    return jb.tighten(CHAIN, regression())


@pytest.fixture(scope="module")
def factored():
    """A result on 2,501 weights."""
    x = np.float32(np.random.default_rng(0).normal(size=(len(Y), 50)))

    def learner(key, rows):
        return {"matrix": rows[0].T @ (rows[0] * rows[1][:, None]) / 20, "bias": rows[1].mean()}

    def loss(model, row):
        return (row[0] @ model["matrix"] @ row[0] / 200 + model["bias"] - row[1]) ** 2

    problem = jb.TrainingProblem((x, Y), learner, 20, loss=loss, runs=32, delta=None)
    return jb.tighten(CHAIN, problem, steps=5)


def moved(params, seed, size):
    """Other parameters in the same frame, whose encoder and decoder are then still inverses."""
    return perturbed(params, seed, size) | {"frame": params["frame"]}


def looks_of(result):
    """The prior's axes as columns, and the precisions [level, axis] from the coarsest level on."""
    with float64():
        form = bind(result.bound, result.problem)
        params = cast(result.params, np.float64)
        form, params = form._at(params) if hasattr(form, "inner") else (form, params)
        points = np.eye(form.count + 1, form.count)

        @jax.jit
        def look(params, points):
            return form.looks(params).decode(points), form.looks(params).precisions

        points, precisions = to_numpy(look(params, points))
    return (points[:-1] - points[-1]).T, precisions


def exact_nats(result, weights):
    """Each level's mean of KL(N(weights, noise), N(mean, covariance + noise)), finest first."""
    (mean, covariance), (axes, precisions) = result.prior, looks_of(result)
    covariance = covariance if covariance.ndim == 2 else np.diag(covariance)
    np.testing.assert_allclose(axes @ axes.T, covariance, atol=1e-9)
    inverse, offsets, found = np.linalg.inv(axes), weights - mean, []
    for level in precisions[::-1]:
        # The noise's inverse, since on some axes the noise is all but infinite.
        sharpness = inverse.T * level @ inverse
        ratio = np.linalg.inv(np.eye(len(mean)) + covariance @ sharpness)
        distance = ((offsets @ (sharpness @ ratio)) * offsets).sum(1).mean()
        found.append((np.trace(ratio) - len(mean) - np.linalg.slogdet(ratio)[1] + distance) / 2)
    return np.array(found)


def exact_shares(result, table):
    """R and each level's share, where a row's loss is one of the weights, and so is Gaussian."""
    params, mean, (axes, precisions) = result.params, result.prior[0], looks_of(result)
    points = np.linalg.solve(axes, (table - mean).T).T
    # A level's network is mean + axes @ (scale * (precision * point + Brownian motion)).
    scales = np.exp(np.append(0, params["log_gains"]))[::-1, None] / (1 + precisions)
    scales, precisions = (np.pad(x, ((1, 0), (0, 0))) for x in (scales, precisions))
    centred, spreads = axes - axes.mean(0), []
    for k in range(len(scales) - 1, 0, -1):
        (a, b), (s, t) = scales[k - 1 : k + 1], precisions[k - 1 : k + 1]
        changes = ((b * t - a * s) * points) @ centred.T
        changes += (mean - mean.mean()) * (result.bound == INFORMATION)
        squares = changes**2 + centred**2 @ ((b - a) ** 2 * s + b**2 * (t - s))
        spreads.append(2 * squares.mean() + squares[TRAINED].mean())
    slopes = np.exp(params["log_slopes"]) / params["frame"]["unit"]
    levels = exact_nats(result, table) / (N * slopes) + slopes * np.array(spreads) / 6
    bias = ((scales[-1] * precisions[-1] - 1) * points) @ axes.T
    noise = np.sqrt(axes**2 @ (scales[-1] ** 2 * precisions[-1]))
    errors = 2 * noise * stats.norm.pdf(bias / noise) + bias * (
        2 * stats.norm.cdf(bias / noise) - 1
    )
    return np.append(errors[TRAINED].mean() + errors[~TRAINED].mean(), levels / (1 - N / ROWS))


def assert_means(found, exact):
    """`found` is [look, subset, ...]."""
    means = found.mean(1)
    errors = means.std(0, ddof=1) / np.sqrt(len(means))
    assert errors.sum() < 0.01 * exact.sum(), "the looks are too few to test anything"
    np.testing.assert_array_less(np.abs(means.mean(0) - exact), 4.5 * errors + 1e-6 * exact.sum())


def test_the_exact_mean_is_above_the_gap(enumerated):
    result, table, at = enumerated
    for seed, size in enumerate([0, *np.geomspace(0.01, 2, 15)]):
        found, constant = at(perturbed(result.params, seed, size))
        assert found["term"].mean() + constant >= exact_gap(table)


@pytest.mark.parametrize("size", [0, 0.3])
def test_the_nats_are_the_gaussian_divergence_from_the_prior(enumerated, size):
    result, table, at = enumerated
    result = dataclasses.replace(result, params=moved(result.params, 0, size))
    assert_means(at(result.params)[0]["nats"], exact_nats(result, table))


@pytest.mark.parametrize("size", [0, 0.3])
def test_the_terms_of_a_linear_loss_in_closed_form(enumerated, size):
    result, table, at = enumerated
    result = dataclasses.replace(result, params=moved(result.params, 0, size))
    found, constant = at(result.params)
    assert_means(found["shares"], exact_shares(result, table))
    np.testing.assert_allclose(found["term"] + constant, found["shares"].sum(-1), rtol=1e-9)


def test_the_result_reports_those_means(enumerated):
    result, table, _ = enumerated
    assert abs(result.value - exact_shares(result, table).sum()) < 4 * result.standard_error
    np.testing.assert_allclose(result.nats(), exact_nats(result, table), rtol=0.1, atol=0.3)


@pytest.mark.parametrize(("bound", "ranges"), [(CHAIN, 2), (INFORMATION, 1)], ids=repr)
def test_a_confidence_bound_cuts_each_looks_own_log_density(bound, ranges):
    """The ceiling holds for log r. It need not hold for its mean, which an estimate takes."""
    plain, sure = (tabled(ADVERSARY, loss_range=(0, 1), runs=4096, delta=x) for x in (None, 0.1))
    result = jb.tighten(bound, plain, steps=0)
    report = report_of(dataclasses.replace(result, problem=sure))[1]
    prices = result.params["frame"]["unit"] / np.exp(result.params["log_slopes"]) / N
    prices = prices[::-1] / (1 - N / ROWS)
    assert 0 <= report.ceiling - (ranges + prices.sum()) <= 1e-3

    # On an axis, log r is (2 x B(s) - B(s)^2) / (2 + 2 s), plus what the noise does not move.
    axes, precisions = looks_of(result)
    squares = (np.linalg.solve(axes, (ADVERSARY - result.prior[0]).T) ** 2).mean(1)
    common = np.minimum(precisions[:, None], precisions)
    factors = prices[:, None] / (1 + precisions)
    variance = (factors[:, None] * factors * (squares * common + common**2 / 2)).sum()
    noise = report.terms - report_of(result)[1].terms
    assert abs(noise.mean()) < 4 * np.sqrt(variance / len(noise))
    assert noise.var() == pytest.approx(variance, rel=0.15)


@pytest.mark.filterwarnings("ignore:no level comes near")
@pytest.mark.parametrize("chance", [0.5, 0.06], ids=["common", "rare"])
@pytest.mark.parametrize("bound", [CHAIN, INFORMATION], ids=repr)
def test_failures_on_a_known_gap(bound, chance):
    count_failures(bound, chance)


def test_shares_and_nats_follow_the_levels_and_a_chain_beats_one_level(fitted):
    one = jb.tighten(jb.SelfNormalizedChain(levels=1), fitted.problem)
    information = jb.tighten(INFORMATION, fitted.problem)
    for result, levels in ((fitted, 3), (one, 1), (information, 1)):
        shares, nats = result.shares(), result.nats()
        assert (shares.shape, nats.shape) == ((levels + 1,), (levels,))
        assert shares.sum() == pytest.approx(result.value, rel=1e-9)
        assert 0 < shares[0] < 0.05 * result.value
        assert (np.diff(nats) < 0).all()
        assert is_above_gap(result)
    assert fitted.value < one.value < information.value


def test_a_fitted_prior_beats_an_isotropic_one(fitted):
    mean, covariance = fitted.prior
    isotropic = CHAIN.with_prior((mean, np.trace(covariance) / len(mean)))
    assert fitted.value < 0.95 * jb.tighten(isotropic, fitted.problem).value


def test_a_results_prior_can_be_given_back(fitted):
    result = jb.tighten(CHAIN.with_prior(fitted.prior), fitted.problem)
    jax.tree.map(np.testing.assert_array_equal, result.prior, fitted.prior)
    assert result.value == pytest.approx(fitted.value, rel=0.15)


def test_all_spellings_of_a_fixed_prior_agree():
    def learner(key, rows):
        weights = ridge(key, rows)
        return {"first": weights[0], "rest": weights[1:]}

    problem = regression(
        learner, loss=lambda w, z: clipped_square(jnp.append(w["first"], w["rest"]), z)
    )
    mean = np.full(3, 0.5)
    priors = [
        (0.5, 2.0),
        {"mean": mean, "covariance": np.full(3, 2.0)},
        (mean, 2 * np.eye(3)),
        ({"first": mean[0], "rest": mean[1:]}, 2.0),
    ]
    results = [jb.tighten(CHAIN.with_prior(prior), problem, steps=0) for prior in priors]
    for result in results:
        np.testing.assert_array_equal(result.prior[0], mean)
        assert result.value == pytest.approx(results[0].value, rel=1e-6)
    with pytest.raises(ValueError, match=r"mean of shape \(3,\)"):
        jb.tighten(CHAIN.with_prior((np.zeros(2), 1.0)), problem)
    with pytest.raises(ValueError, match="singular"):
        jb.tighten(CHAIN.with_prior((mean, np.ones((3, 3)))), problem)


@pytest.mark.parametrize("matrix", [False, True])
def test_the_nats_from_a_fixed_prior(matrix):
    variances = np.linspace(0.05, 0.3, ROWS)
    covariance = np.diag(variances) + 0.05 * matrix
    prior = np.linspace(0.3, 0.7, ROWS), covariance if matrix else variances
    result = jb.tighten(CHAIN.with_prior(prior), tabled(ADVERSARY), steps=0)
    np.testing.assert_allclose(result.nats(), exact_nats(result, ADVERSARY), rtol=0.05, atol=0.3)


class Isotropic(eqx.Module):
    mean: jax.Array
    log_variance: jax.Array

    def __call__(self):
        return {"mean": self.mean, "covariance": jnp.exp(self.log_variance)}


def test_a_family_is_learnt_and_saved(fitted, tmp_path):
    bound = CHAIN.with_prior(Isotropic(jnp.zeros(3), jnp.zeros(())))
    result = jb.tighten(bound, fitted.problem)
    assert result.value < 0.5 * jb.tighten(bound, fitted.problem, steps=0).value
    assert is_above_gap(result)
    (mean, variances), learnt = result.prior, result.params["prior"]
    np.testing.assert_allclose(mean, learnt.mean)
    np.testing.assert_allclose(variances, np.exp(learnt.log_variance))
    assert np.linalg.norm(mean - fitted.prior[0]) < np.linalg.norm(fitted.prior[0]) / 2
    check_saved(result, tmp_path / "result.npz")


def test_a_factored_prior_is_the_covariance_of_the_looks(factored):
    mean, covariance = factored.prior
    assert mean.shape == (2501,)
    assert covariance.shape == (2501, 2501)
    assert is_above_gap(factored)
    assert factored.shares()[0] < 0.05 * factored.value
    places = [0, 1, 77, 2500]
    units = np.eye(2501)[:, places]
    columns, axes = np.asarray(covariance @ units), looks_of(factored)[0]
    np.testing.assert_allclose(columns, axes @ axes[places].T, atol=1e-4 * columns.max())
    np.testing.assert_allclose(covariance @ units[:, 2], columns[:, 2], atol=1e-4 * columns.max())
    np.testing.assert_allclose(covariance.diagonal(), (axes**2).sum(1), rtol=1e-4)


def test_a_factored_prior_can_be_given_back_or_is_refused_with_what_to_pass(factored):
    try:
        result = jb.tighten(CHAIN.with_prior(factored.prior), factored.problem, steps=0)
    except ValueError as error:
        refusal = str(error)
    else:
        assert result.value < 2 * factored.value
        return
    assert "start=" in refusal or "diagonal()" in refusal


def test_the_zero_one_loss_of_plain_adam():
    result = jb.tighten(CHAIN, classification(), steps=20)
    assert is_above_gap(result)
    assert result.value < 1
    assert result.shares()[0] < 0.05 * result.value


def test_integer_leaves_that_memorize_coins_hold_nats():
    result = jb.tighten(CHAIN, coins(runs=32), steps=0)
    assert result.prior[0].shape == (40,)
    assert result.value > 0.5
    # The weights say which of the 20 ones were trained on.
    assert result.nats()[0] > 19 * np.log(2)


def test_a_level_that_rarely_changes_a_loss_does_not_blow_the_bound_up():
    """The few runs that choose a slope may see no change, and then one that reports does."""
    first = jb.tighten(CHAIN, coins(runs=32), steps=0)
    for finer in np.arange(0, 3, 0.25):
        start = first.params | {"log_noise": first.params["log_noise"] - finer}
        result = jb.tighten(CHAIN, first.problem, start=start, steps=0)
        # The best slopes give this much at the largest variance that the range allows.
        most = np.sqrt(2 * result.nats() / 20).sum() / (1 - 20 / 40)
        assert result.shares()[1:].sum() < most


def test_a_gaussian_output_is_followed_through_its_draw(fitted):
    problem = regression(lambda key, rows: (ridge(key, rows), 0.01), returns="gaussian")
    result = jb.tighten(CHAIN, problem, steps=20)
    assert is_above_gap(result)
    assert result.shares()[0] < 0.05 * result.value
    assert np.trace(result.prior[1]) > np.trace(fitted.prior[1]) / 2


def test_the_gains_do_not_keep_the_last_step_large(fitted):
    start = fitted.params | {"log_gains": np.full(2, -0.2)}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        result = jb.tighten(CHAIN, fitted.problem, start=start, steps=0)
    assert result.shares()[0] < 0.05 * result.value
    assert result.value < 1.5 * fitted.value


def test_a_search_from_a_wide_prior_ends_no_worse_than_it_starts(fitted):
    bound = CHAIN.with_prior((0.0, 1e4))
    first, last = (jb.tighten(bound, fitted.problem, steps=steps) for steps in (0, None))
    assert last.value < 1.1 * first.value


def test_the_gradient_in_a_number_that_the_learner_closes_over(fitted):
    assert slope_over_difference(CHAIN, fitted.params) == pytest.approx(1, abs=1e-3)


def test_a_confidence_bound_is_saved_and_verified(fitted, tmp_path):
    result = jb.tighten(CHAIN, regression(delta=0.05), start=fitted, steps=0)
    assert (result.kind, result.delta, result.one_sided) == ("confidence bound", 0.05, True)
    assert result.value > result.shares().sum()
    loaded = check_saved(result, tmp_path / "result.npz")
    np.testing.assert_array_equal(loaded.nats(), result.nats())
    jax.tree.map(np.testing.assert_array_equal, loaded.prior, result.prior)


def test_a_changed_global_is_seen():
    check_changed_global(CHAIN)


@pytest.mark.parametrize("bound", [CHAIN, INFORMATION], ids=repr)
def test_what_it_cannot_take_is_refused(bound):
    check_refusals(bound)
    with pytest.raises(ValueError, match=r"Wasserstein\(\) takes any learner"):
        jb.tighten(bound, jb.TrainingProblem(np.abs(X), jb.learners.Gibbs(1.0), 20))


def test_the_plot_shows_each_levels_share_and_nats(fitted):
    ax = jb.plot.shares(fitted, ax=Figure().subplots())
    np.testing.assert_allclose([bar.get_height() for bar in ax.patches], fitted.shares())
    np.testing.assert_allclose(ax.figure.axes[1].lines[0].get_ydata(), fitted.nats())


def test_compare_sets_the_measured_gap_beside_the_rest():
    table = jb.compare(regression(delta=0.05), steps=0)
    rows = ["Measured gap", "Wasserstein", "Self-normalized chain", "Weight information"]
    assert [label for label in table if label in rows] == rows
    assert table["Measured gap"].kind == "confidence bound" and not table.under_truth
