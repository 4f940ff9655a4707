"""Tables of losses that were made elsewhere, and the checks of their subsets."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from matplotlib.figure import Figure
from sklearn.model_selection import KFold, LeaveOneOut, RepeatedKFold, ShuffleSplit

import jaxbounds as jb

RUNS, ROWS, N = 200, 40, 10
LABELS = [f"row {i}" for i in range(ROWS)]


def subsets(runs=RUNS, rows=ROWS, n=N, seed=0):
    return np.random.default_rng(seed).permuted(np.tile(np.arange(rows) < n, (runs, 1)), axis=1)


def masks(splitter, rows):
    return np.array([np.isin(range(rows), train) for train, _ in splitter.split(range(rows))])


TRAINED = subsets()
PLACES = np.nonzero(TRAINED)[1].reshape(RUNS, N)
# A row's loss is 0 if it was trained on. Otherwise its mean rises from 0 to 1 / 2 over the rows.
TABLE = ~TRAINED * np.random.default_rng(1).random((RUNS, ROWS)) * np.linspace(0, 1, ROWS)
GAP = 0.25


def problem_of(table=TABLE, n=N, **options):
    return jb.TrainingProblem.from_losses(table, n, **{"loss_range": (0, 1)} | options)


def transport(problem, **options):
    return jb.tighten(jb.Wasserstein(), problem, steps=0, **options)


def test_the_bounds_are_near_a_known_gap():
    table = jb.compare(problem_of(trained=TRAINED), steps=0)
    assert set(table) == {"Wasserstein", "Measured gap"}
    assert all(GAP < table[label].value < GAP + 0.05 for label in table)
    shares = table["Wasserstein"].shares()
    np.testing.assert_allclose(ROWS * shares, np.linspace(0, 0.5, ROWS), atol=0.15)


@pytest.mark.parametrize(
    "trained",
    [
        TRAINED,
        1.0 * TRAINED,
        PLACES,
        PLACES.tolist(),
        list(np.uint8(PLACES)),
        pd.DataFrame(TRAINED, columns=LABELS).iloc[::-1, ::-1],
        pl.DataFrame(TRAINED, LABELS)[LABELS[::-1]],
    ],
)
def test_the_risks_are_the_tables_own(trained):
    problem = problem_of(pd.DataFrame(TABLE, columns=LABELS), trained=trained)
    risks = [risk.value for risk in problem.estimate_risks()]
    assert risks == pytest.approx([0, TABLE[~TRAINED].mean()])


def test_a_plain_call_is_on_runs_that_did_not_fit_it():
    # Each run's gap is 1, and only a centre that has seen a run can put its term far below that.
    problem = problem_of(~subsets(6, 400, 200), 200)
    assert jb.Wasserstein()(problem) > 0.85 and transport(problem).value == pytest.approx(1)


def test_only_even_runs_fit():
    changed = TABLE.copy()
    changed[1::2] /= 2
    ours, theirs = (transport(problem_of(table)) for table in (TABLE, changed))
    np.testing.assert_equal(ours.params, theirs.params)
    assert theirs.value < ours.value


@pytest.mark.parametrize("loss_range", [None, (0, None), (1e9, 1e9 + 1)])
def test_an_offset_changes_nothing(loss_range):
    plain = problem_of(delta=None)
    moved = problem_of(TABLE + 1e9, loss_range=loss_range, delta=None, trained=TRAINED)
    assert transport(moved).value == pytest.approx(transport(plain).value, rel=1e-5)
    assert jb.MeasuredGap()(moved) == pytest.approx(TABLE[~TRAINED].mean(), rel=1e-4)
    assert moved.estimate_risks()[0].value == 1e9


def test_a_saved_result_needs_nothing_else(tmp_path):
    result = transport(problem_of(pd.DataFrame(TABLE, columns=LABELS), trained=TRAINED))
    result.save(path := tmp_path / "result.npz")
    loaded = jb.load(path)
    assert loaded.verify() == result.value and list(loaded.shares().index) == LABELS
    assert loaded.problem.estimate_gap().value == pytest.approx(TABLE[~TRAINED].mean())


def test_a_start_must_not_have_fitted_on_runs_that_report():
    first = transport(problem_of())
    assert transport(problem_of(), start=first).value == first.value
    for table in (np.roll(TABLE, 1, 0), TABLE[1:9], np.r_[TABLE[:1], TABLE[:-1]]):
        with pytest.raises(ValueError, match="also report"):
            transport(problem_of(table), start=first)


@pytest.mark.parametrize("runs", [6, 30, 1500])
@pytest.mark.parametrize(("rows", "n"), [(2, 1), (4, 1), (4, 2), (9, 8), (500, 1), (500, 400)])
def test_uniform_subsets_are_taken(runs, rows, n):
    for seed in range(3):
        trained = subsets(runs, rows, n, seed)
        assert problem_of(~trained, n, trained=trained).estimate_gap().value == 1


def test_shuffle_split_is_taken():
    trained = masks(ShuffleSplit(50, train_size=N, random_state=0), ROWS)
    assert problem_of(~trained, trained=trained).runs == 50


def with_first_row_always():
    return np.c_[np.ones(RUNS, bool), subsets(rows=ROWS - 1, n=N - 1)]


@pytest.mark.parametrize(
    "trained",
    [
        masks(KFold(6), 60),
        masks(KFold(10, shuffle=True, random_state=0), 2000),
        masks(RepeatedKFold(n_splits=5, n_repeats=20, random_state=0), 20),
        masks(RepeatedKFold(n_splits=2, n_repeats=3, random_state=0), 100),
        masks(LeaveOneOut(), 50),
        np.array([np.roll(np.arange(400) < 100, 7 * i) for i in range(30)]),
        with_first_row_always(),
        np.tile(subsets(5, 100, 50), (2, 1)),
        np.tile(subsets(1100), (2, 1))[:1200],
    ],
)
def test_other_subsets_are_refused(trained):
    with pytest.raises(ValueError, match="afresh"):
        problem_of(~trained, trained[0].sum(), trained=trained)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trained": TRAINED, "n": N + 1}, "trained on 10 rows"),
        ({"trained": ~TRAINED}, "trained on 30 rows"),
        ({"trained": [PLACES[0, 1:], *PLACES[1:]]}, "run 0 trained on 9 rows"),
        ({"trained": np.random.default_rng(0).integers(ROWS, size=(RUNS, N))}, "bootstrap"),
        ({"trained": PLACES + 1}, "positions from 0"),
        ({"trained": 2 * TRAINED}, "only True and False"),
        ({"trained": TRAINED, "table": TABLE.T}, "trained must be a mask"),
        ({"trained": PLACES, "table": pd.DataFrame(TABLE).iloc[:, ::-1]}, "pass a mask"),
        ({"table": np.where(TRAINED, np.nan, TABLE)}, "every row"),
        ({"table": TABLE[:5]}, "at least 6 runs"),
        ({"n": ROWS}, "more than n"),
        ({"table": 2 * TABLE}, "outside loss_range"),
        ({"table": np.tile(TABLE[0], (RUNS, 1))}, "same losses"),
        ({"table": np.repeat(TABLE, 2, 0)}, "exact copies"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(ValueError, match=message):
        problem_of(**options)


def test_what_a_table_lacks_is_named():
    with pytest.raises(ValueError, match="pass trained="):
        problem_of().estimate_gap()
    with pytest.raises(ValueError, match="no twins"):
        jb.tighten(jb.Coupling(), problem_of())
    with pytest.raises(ValueError, match="pass loss_range="):
        transport(problem_of(loss_range=None))
    with pytest.raises(ValueError, match="at most 200"):
        problem_of(trained=TRAINED).estimate_gap(runs=RUNS + 1)


def test_the_plot_names_the_rows_that_carry_most():
    result = transport(problem_of(pd.DataFrame(TABLE, columns=LABELS)))
    ax, largest = jb.plot.shares(result, ax=Figure().subplots()), result.shares().nlargest(30)
    assert [label.get_text() for label in ax.get_xticklabels()] == list(largest.index)
    np.testing.assert_allclose([bar.get_height() for bar in ax.patches], largest)
    fraction = ax.figure.axes[1].lines[0].get_ydata()[-1]
    assert fraction == pytest.approx(largest.sum() / result.shares().sum())


@pytest.mark.parametrize("offset", [1.1e16, -3.3e17, 7.7e18])
def test_a_far_centre_does_not_round_the_ceiling_away(offset):
    frame = transport(problem_of()).params["frame"]
    far = dict.fromkeys(["low", "middle"], np.full(ROWS, offset) * (1 + 1e-13))
    assert transport(problem_of(), start={"frame": frame | far}).value >= GAP
