"""`Wasserstein` and `MeasuredGap` on JAX learners, and the cases that the chains' tests share."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import ot
import pandas as pd
import pytest
from scipy import optimize, special, stats

import jaxbounds as jb
from jaxbounds._core import cast, float64, to_numpy
from jaxbounds.bounds import bind

TRANSPORT = jb.Wasserstein()

# Every subset of a few rows. Unequal sides tell n from N - n.
ROWS, N = 7, 3
TRAINED = np.array([np.isin(range(ROWS), x) for x in itertools.combinations(range(ROWS), N)])
SPLITS = np.where(TRAINED, -1 / N, 1 / (ROWS - N))

# The losses [subset, row] of two learners. The adversary's move together, favour the sample on
# some rows and not on others, and jump on one subset.
RNG = np.random.default_rng(0)
MEMORIZER = np.float32(~TRAINED * np.linspace(0.25, 1, ROWS))
ADVERSARY = SPLITS @ (np.eye(ROWS) + RNG.normal(size=(ROWS, 1)) * RNG.normal(size=ROWS))
ADVERSARY = np.float32(special.expit(3 * ADVERSARY + RNG.normal(size=ADVERSARY.shape) / 4))
ADVERSARY[0] = ~TRAINED[0]
TABLES = {"memorizer": MEMORIZER, "adversary": ADVERSARY}

X = np.float32(RNG.normal(size=(40, 3)) * [3, 1, 0.3])
Y = np.float32(X @ [0.3, 1, -1] + RNG.normal(size=40))

TRIALS, EACH, DELTA = 300, 10, 0.3


def own_entry(weights, row):
    return weights[row]


def tabled(table, **options):
    """A problem whose learner looks up its subset's losses, and returns them as its weights."""
    by_code = np.zeros((2**ROWS, ROWS), np.float32)
    by_code[TRAINED @ 2 ** np.arange(ROWS)] = table

    def learner(key, rows):
        return jnp.asarray(by_code)[(2**rows).sum()]

    options = {"loss": own_entry, "returns": "weights", "runs": 256, "delta": None} | options
    return jb.TrainingProblem(np.arange(ROWS), learner, N, **options)


def exact_gap(table):
    return (table * SPLITS).sum(1).mean()


def on_every_subset(result, table, repeats=1):
    """A function from parameters to what `of_run` gives [repeat, subset], and the constant."""
    runs = {"losses": table, "weights": table, "trained": TRAINED}
    runs = {name: np.tile(np.float64(x), (repeats, 1)) for name, x in runs.items()}
    runs["number"] = np.arange(repeats * len(table), dtype=np.int32)
    with float64():
        form = bind(result.bound, result.problem)

    @jax.jit
    def every(params, runs):
        found = jax.vmap(form.of_run, (None, 0, None))(params, runs, jnp.uint32([1, 2]))
        found = {name: x.reshape(repeats, -1, *x.shape[1:]) for name, x in found.items()}
        return found, form.constant(params)

    def at(params):
        with float64():
            return to_numpy(every(params, runs))

    return at


def perturbed(params, seed, size):
    rng = np.random.default_rng(seed)
    return jax.tree.map(lambda x: x + size * rng.normal(size=np.shape(x)), params)


def ridge(key, rows, penalty=1.0):
    x, y = rows
    return jnp.linalg.solve(x.T @ x + penalty * jnp.eye(x.shape[1]), x.T @ y)


def square(weights, row):
    return (row[0] @ weights - row[1]) ** 2


def clipped_square(weights, row):
    return jnp.minimum(square(weights, row), 8)


def wrong_sign(weights, row):
    return (row[0] @ weights > 0) != (row[1] > 0)


def regression(learner=ridge, **options):
    options = {"loss": clipped_square, "loss_range": (0, 8), "runs": 256, "delta": None} | options
    return jb.TrainingProblem((X, Y), learner, 20, **options)


def classification():
    learner = jb.learners.GradientDescent(
        lambda key: jnp.zeros(3), square, optimizer=optax.adam(0.1), steps=20
    )
    return regression(learner, loss=wrong_sign, loss_range=(0, 1))


def coins(**options):
    """It keeps the labels that it saw in integer leaves, and says 0 elsewhere. Its gap is 1/2."""

    def learner(key, rows):
        return {"labels": jnp.zeros(40, jnp.int32).at[rows[0]].set(rows[1])}

    def loss(model, row):
        return model["labels"][row[0]] != row[1]

    data = np.arange(40), np.random.default_rng(0).permutation(40) % 2
    options = {"loss": loss, "loss_range": (0, 1), "runs": 64, "delta": None} | options
    return jb.TrainingProblem(data, learner, 20, **options)


def sometimes_memorizes(chance):
    """With this chance its loss is 1 on every row that it did not see. So that is its gap."""

    def learner(key, rows):
        return jnp.ones(ROWS).at[rows].set(0) * jax.random.bernoulli(key, chance)

    sizes = {"runs": TRIALS * EACH, "delta": DELTA, "loss_range": (0, 1)}
    return jb.TrainingProblem(
        np.arange(ROWS), learner, N, loss=own_entry, returns="weights", **sizes
    )


def report_of(result, params=None):
    """The result's form, and its report on new runs."""
    with float64():
        form = bind(result.bound, result.problem)
        return form, form.report(cast(params or result.params, np.float64), jax.random.key(1))


def count_failures(bound, chance):
    """Asserts that few of many confidence bounds from a few runs fail, and returns their number."""
    form, report = report_of(jb.tighten(bound, sometimes_memorizes(chance), steps=20))
    trials = report.terms.reshape(TRIALS, EACH)
    values = np.array([form.figure(report._replace(terms=x), DELTA).value for x in trials])
    failures = (values < chance).sum()
    assert failures <= stats.binom.ppf(0.999, TRIALS, DELTA)
    return failures


def is_above_gap(result):
    gap = result.problem.estimate_gap()
    return result.value >= gap.value - 3 * np.hypot(gap.standard_error, result.standard_error)


def slope_over_difference(bound, params):
    """The gradient in ridge's penalty, against finite differences."""

    def value(penalty):
        problem = regression(
            lambda key, rows: ridge(key, rows, penalty), loss=square, loss_range=None, runs=16
        )
        return bound(problem, params)

    with jax.enable_x64(True):
        both = jax.jit(jax.value_and_grad(value))
        (_, slope), (above, _), (below, _) = (both(2.0 + step) for step in (0, 1e-5, -1e-5))
        slope, difference = float(slope), float(above - below) / 2e-5
    assert abs(difference) > 1e-3
    return slope / difference


def check_saved(result, path):
    result.save(path)
    with pytest.raises(ValueError, match="like="):
        jb.load(path).verify()
    loaded = jb.load(path, like=result.problem)
    assert loaded.value == result.value
    assert loaded.verify() == pytest.approx(result.value, rel=1e-9)
    np.testing.assert_array_equal(loaded.shares(), result.shares())
    with pytest.raises(ValueError, match="value is"):
        dataclasses.replace(loaded, value=0.99 * result.value).verify()
    with pytest.raises(ValueError, match="other terms"):
        dataclasses.replace(loaded, value=result.value / 2, _terms=result._terms / 2).verify()
    return loaded


def check_changed_global(bound):
    setting = {"scale": 1.0}
    problem = regression(loss=lambda w, z: setting["scale"] * clipped_square(w, z))
    first = jb.tighten(bound, problem, steps=0)
    setting["scale"] = 0.5
    assert jb.tighten(bound, problem, steps=0).value == pytest.approx(first.value / 2, rel=1e-3)
    with pytest.raises(ValueError, match="other terms"):
        first.verify()


def check_refusals(bound):
    def mean(data, **options):
        return jb.TrainingProblem(
            data, lambda key, rows: rows.mean(), 5, loss=jnp.subtract, delta=None, **options
        )

    with pytest.raises(ValueError, match=r"sampler, draw .* rows"):
        jb.tighten(bound, mean(jax.random.normal))
    with pytest.raises(ValueError, match="leave out replace=True"):
        jb.tighten(bound, mean(Y, replace=True))
    with pytest.raises(ValueError, match="pass loss="):
        jb.tighten(bound, regression(loss=None, returns="weights"))
    for partial in (None, (0, None)):
        with pytest.raises(ValueError, match=r"loss_range=.*delta=None"):
            jb.tighten(bound, regression(loss_range=partial, delta=0.05))
    with pytest.raises(ValueError, match="outside loss_range"):
        jb.tighten(bound, regression(loss_range=(0, 4)))


@pytest.fixture(scope="module")
def enumerated():
    """For each learner its result, and its terms on every subset as a function of parameters."""
    results = {name: jb.tighten(TRANSPORT, tabled(table)) for name, table in TABLES.items()}
    return {name: (x, on_every_subset(x, TABLES[name])) for name, x in results.items()}


@pytest.fixture(scope="module")
def fitted():
    return jb.tighten(TRANSPORT, regression())


def exact_mean(at, params):
    found, constant = at(params)
    return found["term"].mean() + constant


def optimal_transport(losses, splits):
    """The most that E <losses, splits> can be, over the couplings of two uniform laws."""
    gains = np.float64(losses) @ splits.T
    return -ot.emd2(ot.unif(len(losses)), ot.unif(len(splits)), -gains)


def plan_of(result, params):
    """The centre, and the matrix L."""
    with float64():
        plan = to_numpy(bind(TRANSPORT, result.problem).plan(params))
    return plan.centre, np.sqrt(plan.unit) * plan.rows[:, None] * plan.axes * plan.sizes


def by_row(moved):
    return np.maximum(-moved / N, moved / (ROWS - N))


@pytest.mark.parametrize("name", TABLES)
def test_the_exact_mean_is_above_the_optimal_transport_and_so_the_gap(enumerated, name):
    (result, at), table = enumerated[name], TABLES[name]
    least = optimal_transport(table, SPLITS)
    assert least >= exact_gap(table) - 1e-12 > 0.1
    assert least <= exact_mean(at, result.params) <= 1.25 * least
    for seed, size in enumerate(np.geomspace(1e-3, 3, 60)):
        assert exact_mean(at, perturbed(result.params, seed, size)) >= least


@pytest.mark.parametrize("name", TABLES)
def test_the_estimate_is_that_of_the_exact_mean(enumerated, name):
    result, at = enumerated[name]
    assert result.kind == "estimate"
    assert abs(result.value - exact_mean(at, result.params)) < 4 * result.standard_error


@pytest.mark.parametrize("name", TABLES)
def test_without_a_joint_part_it_is_each_rows_exact_transport_less_a_shift(enumerated, name):
    (result, at), table = enumerated[name], np.float64(TABLES[name])
    exact = [optimal_transport(table[:, [z]], SPLITS[:, [z]]) for z in range(ROWS)]
    quantiles = np.sort(table, 0)[len(table) * N // ROWS]
    params = result.params | {"frame": result.params["frame"] | {"low": quantiles}}
    params |= {x: 0 * params[x] for x in ("centring", "shifts", "sizes")}
    found, constant = at(params)
    # A run may also take one shift off all its losses, which can only lower its term.
    unshifted = by_row(table - quantiles).sum(1)
    assert unshifted.mean() == pytest.approx(sum(exact))
    assert constant == 0
    assert (found["term"][0] <= unshifted * (1 + 1e-9)).all()
    moved = table - quantiles
    best = by_row(moved[:, None] - moved[:, :, None]).sum(2).min(1)
    assert (found["term"][0] >= best).all()
    if name == "memorizer":
        assert found["term"].mean() == pytest.approx(exact_gap(table), rel=1e-9)


def test_the_constant_is_half_the_mean_square_of_the_splits_along_the_axes(enumerated):
    result, at = enumerated["adversary"]
    for seed, size in enumerate([0, 0.1, 1]):
        params = perturbed(result.params, seed, size)
        joint = plan_of(result, params)[1]
        assert at(params)[1] == pytest.approx(((SPLITS @ joint) ** 2).sum(1).mean() / 2, rel=1e-9)


def test_a_term_is_near_the_best_split_and_never_under_it(enumerated):
    """By duality the best is the most of <v - m, g> - |L' g|^2 / 2, over the splits' hull."""
    result, at = enumerated["adversary"]
    centre, joint = plan_of(result, result.params)
    assert at(result.params)[1] > 0.01 * result.value

    def best(moved):
        return -optimize.minimize(
            lambda g: (((g @ joint) ** 2).sum() / 2 - moved @ g, joint @ (g @ joint) - moved),
            np.zeros(ROWS),
            jac=True,
            bounds=[(-1 / N, 1 / (ROWS - N))] * ROWS,
            constraints={"type": "eq", "fun": np.sum},
            tol=1e-12,
        ).fun

    least, terms = np.array([*map(best, ADVERSARY - centre)]), at(result.params)[0]["term"][0]
    assert (terms >= least - 1e-9).all()
    assert terms.mean() <= 1.1 * least.mean()


def test_the_ceiling_is_the_most_that_any_losses_and_split_can_give(enumerated):
    result = enumerated["adversary"][0]
    result = dataclasses.replace(result, problem=tabled(ADVERSARY, loss_range=(0, 1)))
    params = perturbed(result.params, 0, 0.3)
    corners = np.array([*itertools.product([0, 1], repeat=ROWS)])
    most = ((corners - plan_of(result, params)[0]) @ SPLITS.T).max()
    assert most <= report_of(result, params)[1].ceiling <= most + 1e-3


@pytest.mark.parametrize("bound", [TRANSPORT, jb.MeasuredGap()], ids=repr)
def test_failures_on_a_known_gap(bound):
    # Both are tight here, so a count of none would show that the trials test nothing.
    assert count_failures(bound, 0.5) > 0


@pytest.mark.parametrize("bound", [TRANSPORT, jb.MeasuredGap()], ids=repr)
def test_failures_with_a_rare_large_loss(bound):
    # Over half of the trials see no loss at all.
    count_failures(bound, 0.06)


def test_the_measured_gap_of_a_coin_is_the_binomial_bound():
    result = jb.tighten(jb.MeasuredGap(), sometimes_memorizes(0.5))
    ones = round(result._terms.sum())
    assert stats.binomtest(ones, TRIALS * EACH).pvalue > 1e-3
    exact = stats.beta.ppf(1 - DELTA, ones + 1, TRIALS * EACH - ones)
    assert (result.kind, result.delta) == ("confidence bound", DELTA)
    assert exact <= result.value <= exact * (1 + 1e-3)


def test_the_shares_add_up_to_the_estimate_and_lie_under_the_confidence_bound(fitted):
    assert fitted.shares().shape == (len(X),)
    assert fitted.shares().sum() == pytest.approx(fitted.value, rel=1e-9)
    assert is_above_gap(fitted)
    sure = jb.tighten(TRANSPORT, regression(delta=0.05), start=fitted, steps=0)
    assert (sure.kind, sure.delta, sure.one_sided) == ("confidence bound", 0.05, True)
    assert sure.shares().sum() == pytest.approx(fitted.value, rel=1e-9)
    assert fitted.value < sure.value < 2 * fitted.value


def test_the_search_gains_where_the_losses_move_together(fitted):
    assert fitted.value < 0.9 * jb.tighten(TRANSPORT, fitted.problem, steps=0).value


def test_the_one_row_that_is_memorized_has_the_largest_share_under_its_label(tmp_path):
    def learner(key, rows):
        return jnp.ones(ROWS).at[4].set(1.0 - (rows == 4).any()) + jax.random.uniform(key) / 10

    data = pd.Series([2, 4, 0, 1, 6, 5, 3], list("abcdefg"))
    options = {"loss": own_entry, "returns": "weights", "runs": 256, "delta": None}
    result = jb.tighten(TRANSPORT, jb.TrainingProblem(data, learner, N, **options))
    shares = result.shares()
    assert list(shares.index) == list(data.index)
    assert shares.idxmax() == "b"
    assert shares["b"] == pytest.approx(1 / ROWS, rel=0.25)
    pd.testing.assert_series_equal(check_saved(result, tmp_path / "result.npz").shares(), shares)


def test_the_zero_one_loss_of_plain_adam():
    assert is_above_gap(jb.tighten(TRANSPORT, classification(), steps=20))


def test_it_is_tight_for_integer_leaves_that_memorize_coins():
    result = jb.tighten(TRANSPORT, coins(), steps=20)
    assert abs(result.value - 0.5) < 4 * result.standard_error < 0.1


def test_a_gaussian_output_pays_for_its_noise(fitted):
    problem = regression(lambda key, rows: (ridge(key, rows), 0.01), returns="gaussian")
    result = jb.tighten(TRANSPORT, problem)
    assert is_above_gap(result)
    assert result.value > fitted.value


def test_gibbs_is_above_its_exact_optimal_transport():
    table = np.random.default_rng(1).uniform(size=(ROWS, 4))
    losses = special.softmax(-20 * TRAINED @ table / N, 1) @ table.T
    problem = jb.TrainingProblem(table, jb.learners.Gibbs(20.0), N, runs=256, delta=None)
    result, least = jb.tighten(TRANSPORT, problem), optimal_transport(losses, SPLITS)
    assert least - 4 * result.standard_error < result.value < 1.5 * least


def test_the_gradient_in_a_number_that_the_learner_closes_over(fitted):
    assert slope_over_difference(TRANSPORT, fitted.params) == pytest.approx(1, abs=0.02)


def test_a_confidence_bound_is_saved_and_verified(fitted, tmp_path):
    result = jb.tighten(TRANSPORT, regression(delta=0.05), start=fitted, steps=0)
    check_saved(result, tmp_path / "result.npz")


def test_a_changed_global_is_seen():
    check_changed_global(TRANSPORT)


def test_what_it_cannot_take_is_refused():
    check_refusals(TRANSPORT)
    with pytest.raises(ValueError, match="no prior"):
        jb.tighten(TRANSPORT.with_prior((0.0, 2.0)), regression())
    with pytest.raises(ValueError, match=r"loss_range=.*delta=None"):
        jb.tighten(jb.MeasuredGap(), regression(loss_range=None, delta=0.05))
