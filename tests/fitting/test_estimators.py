"""scikit-learn estimators and plain fit functions as the learners of a TrainingProblem."""

import itertools
import threading

import jax
import jax.numpy as jnp
import joblib
import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from sklearn.compose import make_column_transformer
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, SGDClassifier
from sklearn.metrics import mean_squared_error
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier, ExtraTreeClassifier

import jaxbounds as jb

ROWS, N, RUNS = 60, 20, 16
RNG = np.random.default_rng(0)
X = RNG.normal(size=(ROWS, 3))
TARGETS = X[:, 0] + RNG.normal(size=ROWS)
Y = 1 * (TARGETS > 0)
NAMES = np.array(["no", "yes"])[Y]
TREE = DecisionTreeClassifier(random_state=0)
FITTED = DecisionTreeClassifier(random_state=0).fit(X, Y)


def problem_of(learner, data=(X, Y), n=N, **options):
    return jb.TrainingProblem(data, learner, n, **{"runs": RUNS} | options)


def gap_of(*arguments, **options):
    return problem_of(*arguments, **options).estimate_gap().value


def transport(problem):
    return jb.tighten(jb.Wasserstein(), problem, steps=0)


def nearest(x, y):
    return lambda rows: y[np.abs(rows[:, :1] - x[:, 0]).argmin(1)]


def mean(x, y):
    return lambda rows: np.full(len(rows), y.mean())


def squared(outputs, targets):
    return (outputs - targets) ** 2


def memorizer(overwrites=True):
    memory = {}

    def fit(x, y):
        for row, label in zip(x[:, 0], y, strict=True):
            memory[row] = label if overwrites else memory.get(row, label)
        return lambda rows: np.array([memory.get(row, 0) for row in rows[:, 0]])

    return fit


def test_every_bound_is_above_a_memorizers_exact_gap():
    x, y = X[:10], np.random.default_rng(1).integers(2, size=10)
    subsets = map(list, itertools.combinations(range(10), 4))
    exact = np.mean([(nearest(x[s], y[s])(x) != y).sum() / 6 for s in subsets])
    problem = problem_of(nearest, (x, y), 4, runs=600, delta=1e-3)
    estimate, table = problem.estimate_gap(), jb.compare(problem, steps=0)
    assert 0.4 < exact < 0.7 and abs(estimate.value - exact) < 3 * estimate.standard_error
    assert set(table) == {"Coupling", "Wasserstein", "Measured gap"}
    for label in table:
        assert table[label].kind == "confidence bound" and exact < table[label].value < exact + 0.1


def test_the_mean_has_its_known_risks():
    training, test = problem_of(mean, (X, TARGETS), 3, loss=squared, runs=2000).estimate_risks()
    variance = TARGETS.var(ddof=1)
    assert abs(training.value - variance * (1 - 1 / 3)) < 3 * training.standard_error
    assert abs(test.value - variance * (1 + 1 / 3)) < 3 * test.standard_error


@pytest.mark.parametrize(
    "data",
    [
        (X, NAMES),
        (X, Y > 0),
        (X, pd.Series(pd.Categorical(NAMES))),
        (X, Y[:, None]),
        [X.tolist(), NAMES.tolist()],
        (np.float32(X), np.float16(Y)),
        (pl.DataFrame(X), pl.Series(NAMES)),
    ],
)
def test_the_form_of_the_rows_changes_nothing(data):
    assert gap_of(TREE, data) == gap_of(TREE) > 0.2


def test_the_form_of_the_learner_changes_nothing():
    def tree(x, y):
        return DecisionTreeClassifier(random_state=0).fit(x, y)

    def overwriting(x, y):
        model, x[:], y[:] = tree(x, y), 0, 0
        return model

    learners = [FITTED, tree, overwriting, lambda a, b: tree(a, b).predict_proba]
    assert {gap_of(learner) for learner in learners} == {gap_of(TREE)}


def test_a_pipeline_reads_text_columns():
    columns = {"text": np.where(Y, "good film", "bad film").tolist(), "size": X[:, 1]}
    steps = make_column_transformer((CountVectorizer(), "text"), (StandardScaler(), ["size"]))
    for frame in (pd.DataFrame(columns), pl.DataFrame(columns)):
        risks = problem_of(make_pipeline(steps, TREE), (frame, Y), runs=2).estimate_risks()
        assert [risk.value for risk in risks] == [0, 0]


@pytest.mark.parametrize(
    "index",
    [
        pd.date_range("2020", periods=ROWS),
        pd.MultiIndex.from_product([range(ROWS // 2), ["a", "b"]]),
    ],
)
def test_rows_are_matched_and_reported_by_label(index, tmp_path):
    shuffled = pd.Series(Y, index).sample(frac=1, random_state=0)
    result = transport(problem_of(nearest, (pd.DataFrame(X, index), shuffled)))
    result.save(tmp_path / "result.npz")
    shares = result.shares()
    assert shares.index.equals(index)
    assert jb.load(tmp_path / "result.npz", like=result.problem).shares().equals(shares)
    np.testing.assert_array_equal(shares, transport(problem_of(nearest)).shares())


def test_a_prediction_of_a_class_that_the_sample_lacks_counts():
    def two_scores(x, y):
        return lambda rows: np.tile([0.0, 1.0], (len(rows), 1))

    for learner in (two_scores, lambda x, y: lambda rows: np.ones(len(rows), int)):
        training, test = problem_of(learner, n=1).estimate_risks()
        assert (training.value + (ROWS - 1) * test.value) / ROWS == pytest.approx(np.mean(Y == 0))


def test_probabilities_have_a_column_for_a_class_that_the_sample_lacks():
    def loss(laws, labels):
        return 1 - laws[np.arange(len(labels)), labels]

    labels = np.where(np.arange(ROWS) == 0, "a rare one", NAMES)
    # A full tree is sure of each row, so this is its 0-1 loss.
    assert gap_of(TREE, (X, labels), loss=loss, returns="probabilities") == gap_of(
        TREE, (X, labels)
    )


def test_a_loss_may_take_the_model():
    def loss(model, x, y):
        return (model - y) ** 2

    found = gap_of(lambda x, y: y.mean(), (X, TARGETS), loss=loss)
    assert found == pytest.approx(gap_of(mean, (X, TARGETS), loss=squared))


@pytest.mark.parametrize("loss_range", [None, (0, None), (1e9, 1e9 + 1)])
def test_an_offset_changes_nothing(loss_range):
    plain = problem_of(nearest, delta=None)
    moved = problem_of(nearest, loss=lambda a, b: 1e9 + (a != b), loss_range=loss_range, delta=None)
    assert transport(moved).value == pytest.approx(transport(plain).value)
    assert jb.MeasuredGap()(moved) == pytest.approx(float(jb.MeasuredGap()(plain)), rel=1e-5)
    assert moved.estimate_risks()[1].value - 1e9 == pytest.approx(plain.estimate_risks()[1].value)


def test_no_runs_outlive_a_change_to_the_loss():
    scale = 1
    problem = problem_of(nearest, loss=lambda a, b: scale * (a != b), delta=None)
    before = transport(problem).value, problem.estimate_gap().value
    scale = 2
    assert (transport(problem).value / 2, problem.estimate_gap().value / 2) == pytest.approx(before)


def test_each_run_has_its_own_seed():
    seeds = []

    def fit(x, y, seed):
        seeds.append(seed)
        return nearest(x, y)

    problem = problem_of(fit)
    seeds.clear()
    problem.estimate_gap()
    assert len(set(seeds)) > RUNS
    assert gap_of(ExtraTreeClassifier()) == gap_of(ExtraTreeClassifier())


def test_a_fit_in_jax_runs_under_jit():
    def fit(x, y):
        level = float(jnp.mean(y))
        return lambda rows: jnp.full(len(rows), level)

    found = jax.jit(jb.MeasuredGap())(problem_of(fit, (X, TARGETS), loss=squared))
    wanted = jb.MeasuredGap()(problem_of(mean, (X, TARGETS), loss=squared))
    assert found == pytest.approx(float(wanted), rel=1e-4)


@pytest.mark.parametrize("backend", ["threading", "loky"])
def test_workers_give_the_same_runs_under_the_callers_settings(backend):
    steps = StandardScaler(), make_column_transformer(("passthrough", ["x0"])), TREE
    with sklearn.config_context(transform_output="pandas"):
        problem = problem_of(make_pipeline(*steps), runs=4)
        alone = problem.estimate_gap().value
        with joblib.parallel_config(backend, n_jobs=2):
            assert problem.estimate_gap().value == alone == gap_of(TREE, (X[:, :1], Y), runs=4)


def test_threads_that_share_a_model_are_refused():
    held, both = [None], threading.Barrier(2)

    def fit(x, y):
        held[0] = nearest(x, y)
        if threading.current_thread() is not threading.main_thread():
            both.wait(60)
        model = held[0]
        if threading.current_thread() is not threading.main_thread():
            both.wait(60)
        return model

    problem = problem_of(fit)
    with joblib.parallel_config("threading", n_jobs=2), pytest.raises(ValueError, match="Threads"):
        problem.estimate_gap()


def test_ctrl_c_keeps_the_rows_that_are_done():
    left = np.inf

    def fit(x, y):
        nonlocal left
        if (left := left - 1) < 0:
            raise KeyboardInterrupt
        return nearest(x, y)

    problem = problem_of(fit)
    left = 2 * RUNS
    assert list(jb.compare(problem, {"a": jb.MeasuredGap(), "b": jb.Coupling()})) == ["a"]


def test_a_saved_result_verifies_only_with_its_learner(tmp_path):
    labels = [f"row {i}" for i in range(ROWS)]
    problem = problem_of(nearest, (pd.DataFrame(X, labels), Y))
    (result := transport(problem)).save(path := tmp_path / "result.npz")
    assert jb.load(path, like=problem).verify() == result.value
    assert jb.load(path).shares().equals(result.shares())
    with pytest.raises(ValueError, match="like=problem"):
        jb.load(path).verify()
    with pytest.raises(ValueError, match="differs"):
        jb.load(path, like=problem_of(DummyClassifier())).verify()


WARM = SGDClassifier(warm_start=True, random_state=0)


def unseeded(x, y):
    level = RNG.normal()
    return lambda rows: level * rows[:, 0]


@pytest.mark.parametrize(
    ("learner", "options", "message"),
    [
        (FrozenEstimator(FITTED), {}, "pretrained=True"),
        (lambda x, y: FITTED.predict, {}, "pretrained=True"),
        (lambda x, y: lambda rows: 1 * (rows[:, 0] > 0), {}, "pretrained=True"),
        (lambda x, y: WARM.fit(x, y), {}, "warm_start"),
        (unseeded, {"loss": lambda a, b: 1e9 + squared(a, b)}, "not repeatable"),
        (lambda x, y: lambda rows: rows[:, 0] - rows[:, 0].mean(), {"loss": squared}, "batch"),
        (lambda x, y: lambda rows: 2 * nearest(x, y)(rows) - 1, {}, "one of the labels"),
        (lambda x, y: None, {}, "must return a function"),
        (LinearRegression(), {}, "need a classifier"),
        (TREE, {"data": (X, TARGETS)}, "need a classifier"),
        (TREE, {"data": (X, np.where(Y, 1, np.nan))}, "missing labels"),
        (TREE, {"loss": lambda a, b: np.mean(a != b)}, "not their mean"),
        (TREE, {"loss": mean_squared_error}, "y_true first"),
        (TREE, {"returns": "probabilities"}, "with a loss"),
        (TREE, {"replace": True}, "replace=True"),
        (TREE, {"n": ROWS}, "lower n"),
        (TREE, {"data": jax.random.normal}, "For a sampler"),
        (nearest, {"data": jax.random.normal}, "For a sampler"),
    ],
)
def test_refusals(learner, options, message):
    with pytest.raises(ValueError, match=message):
        problem_of(learner, **options)


def test_a_loss_outside_its_range_is_refused():
    with pytest.raises(ValueError, match="outside loss_range"):
        gap_of(mean, (X, TARGETS), loss=squared, loss_range=(0, 1))


def test_a_vouched_model_is_taken():
    assert gap_of(FrozenEstimator(FITTED), pretrained=True) == 0


@pytest.mark.parametrize("overwrites", [True, False])
@pytest.mark.parametrize("rows", [ROWS, 20_000])
def test_a_memory_is_refused_each_time(overwrites, rows):
    fit, data = memorizer(overwrites), (np.arange(rows)[:, None], np.arange(rows) % 2)
    for _ in range(6):
        with pytest.raises(ValueError, match="afresh"):
            problem_of(fit, data, 50)


def test_a_memory_that_only_the_runs_fill_is_refused():
    fits = 0

    def fit(x, y):
        nonlocal fits
        fits += 1
        return nearest(x, y) if fits < 100 else nearest(X, Y)

    with pytest.raises(ValueError, match="remembers"):
        gap_of(fit, runs=200)


def sign(x, y):
    flipped = np.mean((x[:, 0] > 0) == y) < 0.5
    return lambda rows: 1 * ((rows[:, 0] > 0) != flipped)


WIDE = np.float32(RNG.normal(size=(ROWS, 37)))


@pytest.mark.parametrize(
    ("learner", "options"),
    [
        *((RandomForestClassifier(5, random_state=0), {"n": n}) for n in (1, 2, 4)),
        (DummyClassifier(strategy="constant", constant=1), {}),
        (sign, {"data": (X, 1 * (X[:, 0] > 0)), "n": 3}),
        (nearest, {"loss": lambda a, b: 0 * a}),
        (LinearRegression(), {"data": (WIDE, WIDE.sum(1)), "n": 50, "loss": squared}),
        (StandardScaler(), {"loss": lambda model, x, y: model.transform(x)[:, 0] ** 2}),
    ],
)
def test_honest_learners_are_taken(learner, options):
    for _ in range(2):
        assert problem_of(learner, **options).n == options.get("n", N)


def test_a_jax_learner_keeps_its_own_message():
    with pytest.raises(ValueError, match="can be jitted") as caught:
        problem_of(lambda _, rows: np.asarray(rows[0]).mean(0))
    assert "fit(x, y)" not in str(caught.value)
