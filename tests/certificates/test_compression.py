import dataclasses
import itertools

import mpmath
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.stats
from scipy.spatial.distance import cdist
from sklearn.compose import make_column_transformer
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.naive_bayes import MultinomialNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier, ExtraTreeClassifier

import jaxbounds as jb
from jaxbounds.certificates.compression._picking import risk_bound, share_of_delta
from jaxbounds.pacbayes import certify_compression

RNG = np.random.default_rng(0)
X = RNG.normal(size=(600, 3))
Y = 1 * (X[:, 0] > 0) + (X[:, 0] > 1)
NOISY = np.where(RNG.random(600) < 0.1, (Y + 1) % 3, Y)


def ridge(x, y):
    def kernel(rows):
        return np.exp(-cdist(rows, x, "sqeuclidean") / 8)

    weights = np.linalg.solve(kernel(x) + 1e-3 * np.eye(len(x)), y[:, None] == np.unique(y))
    return lambda rows: kernel(rows) @ weights


def nearest(x, y):
    return lambda rows: y[cdist(rows, x, "sqeuclidean").argmin(1)]


@pytest.fixture(scope="module")
def clean():
    return certify_compression(ridge, X, Y)


@pytest.fixture(scope="module")
def noisy():
    return certify_compression(ridge, X, NOISY)


@pytest.mark.parametrize(
    "k, n, delta", [(0, 10, 0.05), (9, 10, 0.5), (263, 1000, 0.035), (5, 400, 1e-30)]
)
def test_the_bound_solves_the_papers_equation(k, n, delta):
    value = risk_bound(k, n, delta)
    with mpmath.workdps(40):
        rest = 1 - mpmath.mpf(value)
        total = sum(mpmath.binomial(m, k) / rest ** (n - m) for m in range(k, n))
        assert 1 <= delta / n * total / mpmath.binomial(n, k) < 1 + 1e-6
    assert k == 0 or scipy.stats.beta.sf(value, k, n - k + 1) < delta


def test_the_stops_divide_delta():
    assert risk_bound(1417, 60_000, 0.035) == pytest.approx(0.025859, abs=1e-6)
    total = 0.0
    for order in ("worst first", "nearest to right first"):
        total += share_of_delta(order, 7, True)
        for rounds in range(1000):
            try:
                total += share_of_delta(order, rounds, False)
            except ValueError:
                assert rounds % 4 or rounds > 300
    assert total == pytest.approx(1)


def threshold(x, y):
    edge = x[y].min()
    return lambda rows: np.c_[edge - rows, 0 * rows + 1e-300]


def interval(x, y):
    low, high = x[y].min(), x[y].max()
    return lambda rows: np.c_[np.maximum(low - rows, rows - high), 0 * rows + 1e-300]


@pytest.mark.parametrize(
    "fit, end, noise", [(threshold, 1, 0), (interval, 0.8, 0), (threshold, 1, 0.1)]
)
def test_a_known_risk_is_missed_no_more_often_than_delta(fit, end, noise):
    rng, grid, misses = np.random.default_rng(0), np.linspace(0, 1, 4001), []
    for _ in range(20 if noise else 80):
        x = rng.random(80)
        y = ((x >= 0.3) & (x <= end)) ^ (rng.random(80) < noise)
        cert = certify_compression(fit, x, y, delta=0.4)
        apart = np.mean(cert.predict(grid) != ((grid >= 0.3) & (grid <= end)))
        misses.append(noise + (1 - 2 * noise) * apart - cert.value)
    assert np.mean(np.array(misses) > 0) <= 0.4 and np.mean(misses) > -0.2


@pytest.mark.parametrize("fit", [nearest, DecisionTreeClassifier()])
def test_coin_labels_are_certified_no_better_than_a_coin(fit):
    assert certify_compression(fit, X[:100], RNG.integers(2, size=100)).value >= 0.5


def test_the_predictor_is_the_fit_on_the_picked_rows(clean):
    assert not clean.stopped_early and clean.stop_delta == 0.025
    assert clean.value == risk_bound(len(clean.picked), 600, 0.025) < 0.2
    scores = ridge(X[clean.picked], Y[clean.picked])(X)
    np.testing.assert_array_equal(clean.predict(X), scores.argmax(1))
    np.testing.assert_array_equal(clean.model(X), scores)
    assert set(np.flatnonzero(scores.argmax(1) != Y)) <= set(clean.picked)


@pytest.mark.parametrize("fit", [ridge, nearest])
def test_no_pick_depends_on_the_order_or_on_rows_not_picked(fit):
    # Whole numbers, so that many margins are tied and many rows are copies.
    x, options = np.round(2 * X), {"copies": "independent"}
    y = 1 * (x[:, 0] > 0) + (x[:, 0] > 2)
    picked = certify_compression(fit, x, y, **options).picked
    others = RNG.permutation(np.setdiff1d(np.arange(600), picked))
    for count in (len(others), 200, 0):
        rows = RNG.permutation(np.r_[picked, others[:count]])
        again = certify_compression(fit, x[rows], y[rows], **options).picked
        np.testing.assert_array_equal(x[rows[again]], x[picked])


def test_noisy_labels_stop_early_and_count_the_wrong_rows(noisy):
    assert noisy.stopped_early and noisy.order == "nearest to right first"
    fitted, left = np.split(noisy.picked, [noisy.fitted_on])
    wrong = np.flatnonzero(ridge(X[fitted], NOISY[fitted])(X).argmax(1) != NOISY)
    assert set(left) == set(wrong) - set(fitted) and noisy.empirical_risk == len(wrong) / 600
    assert noisy.value == pytest.approx(risk_bound(len(noisy.picked), 600, 0.05 / 398))
    assert 0.1 < noisy.value < 0.45 and "still wrong" in str(noisy)
    assert noisy.verify() == noisy.verify(X[::-1], NOISY[::-1]) == noisy.value


def test_a_long_run_that_gains_nothing_is_given_up():
    sizes = []

    def stubborn(x, y):
        sizes.append(len(x))
        return lambda rows: np.c_[rows, -rows]

    cert = certify_compression(
        stubborn, RNG.normal(size=8000), RNG.integers(2, size=8000), pretrained=True
    )
    assert 0.5 < cert.value < 0.54 and max(sizes) < 2100


def test_a_copy_of_a_picked_row_is_another_row():
    x, y = np.repeat(X[:20], 30, axis=0), np.repeat(RNG.integers(2, size=20), 30)
    with pytest.raises(ValueError, match="exact copies"):
        certify_compression(nearest, x, y)
    merged = certify_compression(nearest, x, y, copies="merge")
    assert merged.n == 20 and merged.verify(x, y) == merged.value > 0.5
    # No predictor suits both labels of one point, so each of the rarer 10 counts.
    x, y = np.zeros((100, 1)), np.arange(100) < 10
    assert certify_compression(nearest, x, y, copies="independent").value > 0.1


@pytest.mark.parametrize(
    "estimator",
    [SVC(C=30), KNeighborsClassifier(5), make_pipeline(SimpleImputer(), ExtraTreeClassifier())],
)
def test_estimators_are_cloned_seeded_and_judged_by_their_own_rule(estimator):
    x, y = X[:200, :1], np.array([7, -1, 3])[Y[:200]]
    cert = certify_compression(estimator, x, y)
    assert not hasattr(estimator, "classes_") and cert.verify() == cert.value < 0.3
    np.testing.assert_array_equal(cert.predict(X[:, :1]), cert.model.predict(X[:, :1]))
    assert set(np.flatnonzero(cert.predict(x) != y)) <= set(cert.picked)


def test_input_as_users_have_it(clean):
    names, index = np.array(["a", "b", "c"]), [f"row {i}" for i in range(600)]
    frame, labels = pd.DataFrame(X, index, list("uvw")), pd.Series(names[Y], index)
    cert = certify_compression(ridge, frame, labels[::-1].astype("category"))
    assert cert.labels == tuple(index[i] for i in clean.picked) and clean.labels is None
    np.testing.assert_array_equal(cert.predict(frame[list("wuv")]), names[clean.predict(X)])
    for x, y in [(X.tolist(), (Y + 1).tolist()), (X, 2.0 * Y[:, None] - 1)]:
        np.testing.assert_array_equal(certify_compression(ridge, x, y).picked, clean.picked)


def test_scores_may_have_a_column_for_every_class(clean):
    def network(x, y):
        scores, columns = ridge(x, y), np.unique(y)
        return lambda rows: scores(rows) @ np.eye(5)[columns]

    np.testing.assert_array_equal(certify_compression(network, X, Y).picked, clean.picked)


def test_tables_and_text_reach_a_pipeline_and_a_file(tmp_path):
    kinds = RNG.choice(["02139", "b", "c"], 150)
    frame = pd.DataFrame({"kind": pd.Categorical(kinds), "size": X[:150, 0], "text": kinds})
    frame.loc[::7, "size"] = np.nan
    frame["when"] = pd.date_range("2020", periods=150, tz="UTC")

    def table(unknown):
        columns = (OneHotEncoder(handle_unknown=unknown), ["kind"]), (SimpleImputer(), ["size"])
        return make_pipeline(make_column_transformer(*columns), DecisionTreeClassifier())

    texts = [f"{kind}{kind} number{i}" for i, kind in enumerate(kinds)]
    words = make_pipeline(CountVectorizer(), MultinomialNB())
    for fit, x in [(table("ignore"), frame), (words, pd.Series(texts))]:
        cert = certify_compression(fit, x, kinds == "b")
        cert.save(tmp_path / "cert.npz")
        loaded = jb.load(tmp_path / "cert.npz", like=fit)
        np.testing.assert_array_equal(loaded.predict(x), cert.predict(x))
        assert loaded.verify(x, kinds == "b") == cert.value < 0.2
    with pytest.raises(ValueError, match="handle_unknown"):
        certify_compression(table("error"), frame, kinds == "b")


def test_regression_bounds_the_chance_of_missing_by_more():
    rng = np.random.default_rng(1)
    x = rng.normal(size=(20_500, 2))
    y = 1e9 + x @ [[1, 2], [3, -1]] + rng.uniform(-1, 1, x.shape)
    cert = certify_compression(LinearRegression(), x[:500], y[:500], tolerance=1.3)
    missed = np.mean(np.abs(cert.predict(x[500:]) - y[500:]).max(1) > 1.3)
    assert missed < cert.verify() == cert.value < 0.1 and "more than 1.3" in str(cert)


@pytest.mark.parametrize("calls", [0, 20])
def test_ctrl_c_returns_the_best_stop_so_far(calls, clean):
    counter, shared = itertools.count(), {}

    def in_place(x, y):
        if next(counter) == calls:
            raise KeyboardInterrupt
        shared["model"] = ridge(x, y)
        return lambda rows: shared["model"](rows)

    cert = certify_compression(in_place, X, Y)
    assert cert.interrupted and "interrupted" in str(cert)
    if calls:
        assert set(np.flatnonzero(cert.predict(X) != Y)) <= set(cert.picked)
        assert clean.value < cert.value < 0.5
    else:
        assert cert.value == 1
        with pytest.raises(ValueError, match="no predictor"):
            cert.predict(X)
    assert cert.verify(X, Y) == cert.value


def test_a_saved_certificate_verifies_and_an_edited_one_does_not(clean, noisy, tmp_path):
    clean.save(tmp_path / "cert.npz")
    loaded, bare = jb.load(tmp_path / "cert.npz", like=ridge), jb.load(tmp_path / "cert.npz")
    assert str(loaded) == str(clean) and loaded.verify() == bare.verify() == clean.value
    np.testing.assert_array_equal(loaded.predict(X), clean.predict(X))
    with pytest.raises(ValueError, match="like=fit"):
        bare.predict(X)
    with pytest.raises(ValueError, match="not give the predictor"):
        jb.load(tmp_path / "cert.npz", like=nearest).predict(X)
    for edit in ({"value": 0.01}, {"n": 6000}, {"delta": 0.001}, {"picked": clean.picked[1:]}):
        with pytest.raises(ValueError, match="witness"):
            dataclasses.replace(loaded, **edit).verify()
    with pytest.raises(ValueError, match="picks other rows"):
        dataclasses.replace(loaded, _x=loaded._x[::-1], _y=loaded._y[::-1]).verify()
    value = risk_bound(len(noisy.picked) - 5, 600, noisy.stop_delta)
    cut = {name: getattr(noisy, name)[:-5] for name in ("picked", "_x", "_y")}
    with pytest.raises(ValueError, match="picks other rows"):
        dataclasses.replace(noisy, value=value, **cut).verify(X, NOISY)
    with pytest.raises(ValueError, match="lack some"):
        clean.verify(X + 1, Y)


def test_a_rule_that_differs_on_few_rows_is_another_rule(tmp_path):
    x = np.random.default_rng(0).random(40_000)

    def cut(shift):
        def fit(x, y):
            edge = (x[y].min() + x[~y].max()) / 2 + shift()
            return lambda rows: rows > edge

        return fit

    turns = itertools.cycle([0, 1e-4])
    with pytest.raises(ValueError, match="not repeatable"):
        certify_compression(cut(lambda: next(turns)), x, x > 0.3)
    cert = certify_compression(cut(lambda: 0), x, x > 0.3)
    cert.save(tmp_path / "cert.npz")
    with pytest.raises(ValueError, match="not give the predictor"):
        jb.load(tmp_path / "cert.npz", like=cut(lambda: 0.01)).predict(x)
    with pytest.raises(ValueError, match="picks other rows"):
        jb.load(tmp_path / "cert.npz", like=cut(lambda: 1e-3)).verify(x, x > 0.3)


def unseeded(x, y):
    return ridge(x + 0.1 * RNG.normal(size=x.shape), y)


def centring(x, y):
    scores = ridge(x, y)
    return lambda rows: scores(rows - rows.mean(0))


@pytest.mark.parametrize(
    "change, message",
    [
        ({"fit": unseeded}, "not repeatable"),
        ({"fit": centring}, "other rows of its batch"),
        ({"fit": SVC}, "such as SVC"),
        ({"fit": LinearRegression()}, "needs tolerance"),
        ({"fit": LogisticRegression(C=-1)}, "not be fitted on 60 rows.*'C' parameter"),
        ({"fit": lambda x, y: None}, "must return a function"),
        ({"fit": lambda x, y: lambda rows: rows[:, 0]}, "a score for each class"),
        ({"y": X[:60, 0]}, "pass tolerance="),
        ({"y": np.r_[np.nan, Y[:59]]}, "missing"),
        ({"y": pd.Series([None, *"a" * 59])}, "missing"),
        ({"y": Y}, "same length"),
        ({"x": scipy.sparse.csr_array(X[:60])}, "toarray"),
        ({"x": [{}] * 60}, "holds a dict"),
        ({"tolerance": 0}, "positive"),
        ({"delta": 0}, "delta"),
    ],
)
def test_bad_input_names_the_cause(change, message):
    with pytest.raises(ValueError, match=message):
        certify_compression(**{"fit": ridge, "x": X[:60], "y": Y[:60]} | change)
