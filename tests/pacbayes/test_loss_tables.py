import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.metrics import mutual_info_score
from sklearn.neighbors import NearestCentroid
from sklearn.tree import DecisionTreeClassifier

from jaxbounds import pacbayes

KEY = jax.random.key(0)


def test_estimates_match_their_formulas(inverse):
    rng = np.random.default_rng(0)
    masks, labels = rng.integers(2, size=(2, 40, 5)), rng.integers(3, size=(2, 40, 5, 2))
    labels[(masks[..., None] == np.arange(2)) & (rng.random(labels.shape) < 0.4)] = 0
    errors = 1 * (labels != 0)
    table = pacbayes.LossTable(3 * errors - 1, masks, predictions=labels, low=-1, high=2)
    found, train = pacbayes.estimate_gap(table, key=KEY), (table.training_loss + 1) / 3
    assert train == pytest.approx(np.where(masks, errors[..., 1], errors[..., 0]).mean())
    statistics = {
        "f-CMI": labels @ [1, 3],
        "e-CMI": errors @ [1, 2],
        "loss difference": errors @ [1, -1],
    }
    exact = {}
    for name, symbols in statistics.items():
        cells = itertools.product(range(2), range(5))
        nats = np.array([mutual_info_score(symbols[k, :, i], masks[k, :, i]) for k, i in cells])
        assert found.information[name] == pytest.approx(nats.mean())
        exact[f"{name}, square root"] = 3 * np.sqrt(2 * nats).mean()
        exact[f"{name}, binary kl"] = 3 * (min(2 * inverse(train, nats.mean()) - train, 1) - train)
    assert found.values == pytest.approx(exact) and found.value == min(found.values.values())


def test_every_form_holds_for_the_true_information():
    # A table with both masks equally often is a law in itself, whose information is known exactly.
    rng, masks = np.random.default_rng(0), np.arange(6)[:, None] % 2
    for case in range(200):
        losses = rng.random((6, 1, 2)) ** rng.uniform(0.2, 5, (6, 1, 2))
        losses[np.arange(6), 0, masks[:, 0]] *= (case % 4) / 3
        table = pacbayes.LossTable(losses.round() if case % 3 == 0 else losses, masks, high=1)
        found = pacbayes.estimate_gap(table, key=KEY, permutations=1)
        assert found.value >= table.test_loss - table.training_loss - 1e-12
        assert ("e-CMI, no training loss" in found.values) == (table.training_loss == 0)


def test_the_form_for_no_training_loss_is_tight():
    losses = [[[0, 1]], [[1, 0]]] + [[[0, 0]]] * 6
    found = pacbayes.estimate_gap(pacbayes.LossTable(losses, [[0], [1]] * 4), key=KEY)
    assert found.values["e-CMI, no training loss"] == pytest.approx(0.25) == found.test_loss


def test_no_information_is_called_an_estimate_with_its_bias_shown():
    rng = np.random.default_rng(0)
    table = pacbayes.LossTable(
        rng.integers(2, size=(30, 1000, 2)), rng.integers(2, size=(30, 1000))
    )
    found = pacbayes.estimate_gap(table, key=KEY)
    assert found.values["e-CMI, square root"] == pytest.approx(0.309, abs=0.015)
    assert found.permuted == pytest.approx(found.values, abs=0.015)
    assert found.kind == "estimate"
    for text in (str(found), found._repr_html_()):
        assert "not bounds" in text and "bias" in text


def test_runs_train_on_one_row_of_each_pair():
    calls = []

    def memorize(key, x, y):
        calls.append((tuple(jax.random.key_data(key).tolist()), x[:, 0]))
        np.testing.assert_array_equal(y, x[:, 0] + 1)
        return lambda rows: np.where(np.isin(rows[:, 0], x), rows[:, 0] + 1, 0)

    x, y = np.arange(50)[:, None], np.arange(50) + 1
    table = pacbayes.draw_loss_table(memorize, x, y, key=KEY, n=10, runs=8, supersamples=2)
    keys, rows = zip(*calls, strict=True)
    assert len(set(keys)) == 16 and set(np.ravel(rows[:8])) != set(np.ravel(rows[8:]))
    assert np.unique(rows[:8], return_counts=True)[1].tolist() == [4] * 20
    assert len(np.unique(table.masks[0], axis=0)) > 2
    assert (table.training_loss, table.test_loss) == (0, 1)
    found = pacbayes.estimate_gap(table, key=KEY)
    assert found.information == pytest.approx(dict.fromkeys(found.information, np.log(2)))
    assert found.value == pytest.approx(1) and max(found.permuted.values()) < 0.5


def test_a_learner_from_another_framework(digits):
    def labels(key, x, y):
        return NearestCentroid().fit(x + 1e-9 * np.arange(len(x))[:, None], y).predict

    def scores(key, x, y):
        predict = labels(key, x, y)
        return lambda x: np.eye(10)[predict(x)]

    x, y = digits
    table = pacbayes.draw_loss_table(labels, pd.DataFrame(x), pd.Series(y), key=KEY, n=100)
    same = pacbayes.draw_loss_table(scores, x, y.astype(np.uint8), key=KEY, n=100)
    np.testing.assert_array_equal(table.predictions, same.predictions)
    found = pacbayes.estimate_gap(table, key=KEY)
    assert 0 < table.test_loss - table.training_loss <= found.value < 0.3
    assert found.information["f-CMI"] >= found.information["e-CMI"]
    assert all(found.permuted[name] < value for name, value in found.values.items())


def test_a_loss_of_your_own():
    def mean(key, x, y):
        return lambda rows: np.full(len(rows), y.mean())

    y = np.random.default_rng(0).choice([-1.0, 1.0], size=10_000)
    loss, options = pacbayes.BoundedLoss(lambda a, b: (a - b) ** 2, high=4), {"key": KEY, "n": 4}
    table = pacbayes.draw_loss_table(mean, y, y, loss=loss, runs=10, supersamples=100, **options)
    # The gap of a sample mean is twice the variance over n.
    assert table.test_loss - table.training_loss == pytest.approx(0.5, abs=0.08)
    found = pacbayes.estimate_gap(table, key=KEY)
    assert found.gap.value == pytest.approx(table.test_loss - table.training_loss)
    assert abs(found.gap.value - 0.5) < 3 * found.gap.standard_error < 0.15
    assert "f-CMI" not in found.information
    unstated = pacbayes.BoundedLoss(lambda a, b: jnp.abs(a - b) / 3)
    with pytest.raises(ValueError, match="need a stated range"):
        pacbayes.draw_loss_table(mean, y, y, loss=unstated, **options)
    narrow = pacbayes.BoundedLoss(lambda a, b: 2 + jnp.abs(a - b), high=1)
    with pytest.raises(ValueError, match="outside its stated range"):
        pacbayes.draw_loss_table(mean, y, y, loss=narrow, **options)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"n": 6}, "needs 12 rows"),
        ({"runs": 1}, "runs"),
        ({"y": np.zeros(9)}, "same length"),
        ({"y": np.full(10, 0.5)}, "integer label"),
        ({"x": np.full(10, np.nan)}, "finite"),
        ({"train": lambda *_: None}, "return a function"),
        ({"train": lambda *_: lambda x: x[1:]}, "each of 10 rows"),
        ({"train": lambda *_: lambda x: x + 0.5}, "integer labels"),
        ({"train": lambda *_: lambda x: x + np.nan}, "finite"),
    ],
)
def test_bad_runs_raise(change, message):
    good = {"train": lambda *_: lambda x: x, "x": np.zeros(10), "y": np.zeros(10), "key": KEY}
    with pytest.raises(ValueError, match=message):
        pacbayes.draw_loss_table(**good | change)


@pytest.mark.parametrize(
    "change, message",
    [
        ({"losses": np.zeros((4, 3))}, "losses must have shape"),
        ({"losses": np.full((4, 3, 2), np.nan)}, "range"),
        ({"losses": np.full((4, 3, 2), 2), "high": 1}, "outside its stated range"),
        ({"losses": np.full((4, 3, 2), 0.5)}, "need a stated range"),
        ({"losses": np.zeros((1, 3, 2)), "masks": np.zeros((1, 3))}, "2 runs"),
        ({"masks": -np.ones((4, 3))}, "0 and 1"),
        ({"masks": np.zeros((3, 4))}, "masks must have shape"),
        ({"predictions": np.full((4, 3, 2), 0.5)}, "integer labels"),
    ],
)
def test_bad_tables_raise(change, message):
    with pytest.raises(ValueError, match=message):
        pacbayes.LossTable(
            **{"losses": np.zeros((4, 3, 2), bool), "masks": np.zeros((4, 3))} | change
        )


def test_string_labels_are_matched_by_the_index(digits):
    def train(key, x, y):
        return lambda rows: y[np.argmax(2 * rows @ x.T - np.sum(x**2, axis=1), axis=1)]

    x, y = digits
    named = pd.Series(np.array(list("abcdefghij"))[y])[::-1]
    options = {"key": 0, "n": 30, "runs": 2}
    ours = pacbayes.draw_loss_table(train, pd.DataFrame(x), named, **options)
    np.testing.assert_array_equal(
        ours.losses, pacbayes.draw_loss_table(train, x, y, **options).losses
    )


def tree(method):
    return lambda key, x, y: getattr(DecisionTreeClassifier(random_state=0).fit(x, y), method)


@pytest.mark.parametrize("n", [2, 20])
@pytest.mark.parametrize(
    "names",
    [[1, 2], [-1, 1], [0, 1, 2], [0, 2, 7], [1.0, 2.0, 3.0], ["b", "a", "c"], [False, True]],
)
def test_scores_are_read_by_the_classes_that_the_run_saw(names, n):
    rng = np.random.default_rng(0)
    x, y = rng.normal(size=(40, 2)), rng.choice(names, 40)
    for labels in (y, pd.Series(pd.Categorical(y, categories=names))):
        scored, named = (
            pacbayes.draw_loss_table(tree(method), x, labels, key=0, n=n, runs=6)
            for method in ("predict_proba", "predict")
        )
        assert scored.training_loss == 0
        np.testing.assert_array_equal(scored.predictions, named.predictions)


@pytest.mark.parametrize("first, width", [(0, 3), (1, 3), (1, 4), (0, 5)])
def test_scores_may_have_a_column_for_every_class(first, width):
    y = first + np.arange(30) % 3
    columns = y - first if width == 3 else y
    table = pacbayes.draw_loss_table(
        lambda *_: lambda x: np.eye(width)[x], columns, y, key=0, n=2, runs=6
    )
    assert table.test_loss == table.training_loss == 0


def test_scores_whose_classes_are_unclear_are_refused():
    x, y = np.arange(30.0)[:, None], np.arange(30) % 3
    with pytest.raises(ValueError, match="4 columns"):
        pacbayes.draw_loss_table(lambda *_: lambda x: np.ones((len(x), 4)), x, 10 * y, key=0)
    with pytest.raises(ValueError, match="numbers of columns"):
        pacbayes.draw_loss_table(lambda *_: lambda x: x[:, 0] > 9, x, 2 * (y > 0) - 1, key=0)
    missed = pacbayes.BoundedLoss(lambda chances, y: 1 - chances[y], high=1)
    with pytest.raises(ValueError, match="only 2 of the 3 classes"):
        pacbayes.draw_loss_table(tree("predict_proba"), x, y, key=0, n=3, loss=missed)
    ordered = pd.Series(pd.Categorical.from_codes(y, ["low", "middle", "high"]))
    table = pacbayes.draw_loss_table(tree("predict_proba"), x, ordered, key=0, runs=2, loss=missed)
    assert table.training_loss == 0


def test_a_table_keeps_its_rows_and_their_labels():
    x = pd.DataFrame({"place": np.arange(30)}, index=[f"row {i}" for i in range(30)])
    y = pd.Series(np.arange(30) % 3, x.index)
    table = pacbayes.draw_loss_table(
        lambda *_: lambda x: x[:, 0], x, y[::-1], key=0, n=5, runs=4, supersamples=3
    )
    np.testing.assert_array_equal(table.predictions[:, 0], table.rows)
    np.testing.assert_array_equal(table.losses[:, 0], table.rows > 2)
    assert table.labels[2, 4, 1] == f"row {table.rows[2, 4, 1]}"
    with pytest.raises(ValueError, match="rows must have shape"):
        pacbayes.LossTable(table.losses, table.masks, rows=table.rows[:, 1:])


@pytest.mark.parametrize(
    "change, message",
    [
        ({"x": scipy.sparse.csr_array(np.eye(10))}, "toarray"),
        ({"x": pd.DataFrame({"zip": ["02139"] * 10})}, "text"),
        ({"y": pd.Series([pd.NA, *range(9)], dtype="Int64")}, "missing"),
        ({"y": pd.Series([pd.NA, *"abcdefghi"], dtype="string")}, "missing"),
        ({"runs": 10**12}, "loss table"),
    ],
)
def test_input_that_cannot_be_used_names_the_cause(change, message):
    good = {"train": tree("predict"), "x": np.eye(10), "y": np.arange(10), "key": 0}
    with pytest.raises(ValueError, match=message):
        pacbayes.draw_loss_table(**good | change)
