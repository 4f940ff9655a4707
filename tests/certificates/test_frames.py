"""`predict` is the certified predictor, whatever the frame and whatever its columns hold."""

import datetime
import decimal
import fractions

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import BaseEstimator
from sklearn.compose import make_column_transformer
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder
from sklearn.svm import SVC
from sklearn.tree import DecisionTreeClassifier

import jaxbounds as jb
from jaxbounds.pacbayes import certify_compression

RNG = np.random.default_rng(0)
X, CODES = RNG.normal(size=(150, 2)), RNG.integers(4, size=150)
Y, ODD = X[:, 0] > 0, CODES % 2 == 1
DAY = datetime.datetime(2020, 1, 1, tzinfo=datetime.UTC)


class Lookup(BaseEstimator):
    """It knows an entry only by the same type and value."""

    def fit(self, x, y):
        self.kind_, self.table_ = type(x), dict(zip(self.keys(x), y, strict=True))
        return self

    def predict(self, x):
        assert type(x) is self.kind_
        return np.array([self.table_.get(key, False) for key in self.keys(x)])

    def keys(self, x):
        column = x[:, 0] if isinstance(x, np.ndarray) else x["code"]
        return [(type(entry), entry) for entry in column]


def objects(make):
    return [make(int(code)) for code in CODES]


OBJECTS = {
    "date": objects(lambda i: datetime.date(2020, 1, 1 + i)),
    "time": objects(datetime.time),
    "datetime": objects(lambda i: DAY + datetime.timedelta(microseconds=i)),
    "timedelta": objects(lambda i: datetime.timedelta(microseconds=i)),
    "Decimal": objects(lambda i: decimal.Decimal(i) / 10),
    "bytes": objects(lambda i: bytes([200 + i, 0])),
}
PANDAS = {
    **{name: pd.Series(column, dtype=object) for name, column in OBJECTS.items()},
    "Fraction": objects(lambda i: fractions.Fraction(i, 3)),
    "Period": pd.period_range("2020", periods=4, freq="Q")[CODES],
    "cut": pd.cut(CODES, 4),
    "zoned": pd.date_range("2020", periods=4, freq="ns", tz="Europe/Paris")[CODES],
    "categories of dates": pd.Categorical(OBJECTS["date"]),
    "gaps": pd.array([None, 2**60, 2**60 + 1, 1], "Int64")[CODES],
}
FRAMES = {
    **{name: pd.DataFrame({"code": x, "other": X[:, 0]}) for name, x in PANDAS.items()},
    **{f"polars {k}": pl.DataFrame({"code": x, "other": X[:, 0]}) for k, x in OBJECTS.items()},
    "polars Enum": pl.DataFrame(
        {"code": pl.Series(CODES.astype(str), dtype=pl.Enum(list("3210"))), "other": X[:, 0]}
    ),
    "array": np.c_[np.array(OBJECTS["date"]), X],
}


@pytest.mark.parametrize("x", FRAMES.values(), ids=FRAMES)
def test_entries_keep_their_types_in_memory_and_in_a_file(x, tmp_path):
    cert = certify_compression(Lookup(), x, ODD)
    cert.save(tmp_path / "cert.npz")
    jb.load(tmp_path / "cert.npz").save(tmp_path / "again.npz")
    for each in (cert, jb.load(tmp_path / "again.npz", like=Lookup())):
        assert each.verify() == each.verify(x, ODD) == cert.value < 0.1
        np.testing.assert_array_equal(each.predict(x), ODD)
        assert each.model.kind_ is type(x)


def test_a_column_of_another_type_is_refused_and_another_library_is_converted():
    encoder = make_column_transformer((OneHotEncoder(handle_unknown="ignore"), ["code"]))
    cert = certify_compression(
        make_pipeline(encoder, DecisionTreeClassifier()), FRAMES["date"], ODD
    )
    np.testing.assert_array_equal(cert.predict(FRAMES["polars date"][:, ::-1]), ODD)
    with pytest.raises(ValueError, match=r"'code' of x holds text, but .* fitted on dates"):
        cert.predict(FRAMES["date"].astype({"code": str}))


def test_new_rows_get_the_float_widths_and_the_categories_that_were_fitted():
    for frame in (pd.DataFrame, pl.DataFrame):
        cert = certify_compression(
            Lookup(), frame({"code": np.float32(CODES / 10), "a": X[:, 0]}), ODD
        )
        np.testing.assert_array_equal(cert.predict(frame({"code": CODES / 10, "a": X[:, 0]})), ODD)
    codes = FunctionTransformer(lambda x: x["code"].cat.codes.to_frame())
    x = pd.DataFrame({"code": CODES, "other": X[:, 0]})
    fit = make_pipeline(codes, DecisionTreeClassifier())
    cert = certify_compression(fit, x.astype({"code": "category"}), ODD)
    assert cert.predict(x[ODD].astype({"code": "category"})).all()


def tree(x, y):
    assert type(x) is np.ndarray
    return DecisionTreeClassifier(random_state=0).fit(x, y)


@pytest.mark.parametrize("fit", [DecisionTreeClassifier(), tree])
def test_the_columns_of_a_polars_frame_are_matched_by_name(fit):
    frame, names = pl.DataFrame(X, ["a", "b"]), np.where(Y, "yes", "no")
    cert = certify_compression(fit, frame, pl.Series(names, dtype=pl.Categorical))
    np.testing.assert_array_equal(cert.picked, certify_compression(fit, X, names).picked)
    for x in (frame["b", "a"], pd.DataFrame(X[:, ::-1], columns=["b", "a"])):
        np.testing.assert_array_equal(cert.predict(x), cert.predict(X))
        assert cert.verify(x, names) == cert.value
    for x in (frame.rename({"a": "c"}), frame.with_columns(c=1)):
        with pytest.raises(ValueError, match="do not match"):
            cert.predict(x)
    with pytest.raises(ValueError, match="collect it first"):
        cert.predict(frame.lazy())


def test_certify_matches_them_too():
    frame, labels = pl.DataFrame(X, ["a", "b"]), np.where(Y, "yes", "no")
    labels = pl.Series(labels, dtype=pl.Enum(["yes", "no"]))
    cert = jb.pacbayes.certify(jb.pacbayes.MLP((2, 2)), frame, labels, key=0, steps=60, draws=2)
    np.testing.assert_array_equal(cert.predict(frame["b", "a"], 0), cert.predict(X, 0))
    assert np.mean(cert.predict(frame, 0) != labels.to_numpy()) < cert.value


class BoostingError(Exception):
    pass


class Untagged:
    """An estimator that is no scikit-learn class, and has its own error for too few rows."""

    def get_params(self, deep=True):
        return {}

    def fit(self, x, y):
        if len(x) < 6:
            raise BoostingError
        self.predict = tree(x, y).predict


def test_estimators_as_other_libraries_write_them():
    assert certify_compression(Untagged(), X, Y).value < 0.4
    search = GridSearchCV(
        DecisionTreeClassifier(), {"max_depth": [1, 2]}, cv=KFold(2, shuffle=True)
    )
    cert = certify_compression(search, X[:50, :1], Y[:50])
    assert cert.verify() == cert.value and search.cv.random_state is None


class Module:
    __module__ = "torch.nn.modules.module"

    def __call__(self, x):
        return x


@pytest.mark.parametrize(
    "fit, x, y, message",
    [
        (SVC(kernel="precomputed"), X @ X.T, Y, "precomputed"),
        (make_pipeline(KNeighborsClassifier(metric="precomputed")), X @ X.T, Y, "precomputed"),
        (lambda x, y: SVC(kernel="precomputed").fit(x, y), X @ X.T, Y, "kernel values"),
        (tree, X, np.c_[Y, ODD], "several labels"),
        (tree, X, pd.Series([[0, 1], [1]] * 75), "several labels"),
        (Module(), X, Y, "PyTorch module: pass a function"),
    ],
)
def test_what_compression_cannot_take_is_named(fit, x, y, message):
    with pytest.raises(ValueError, match=message):
        certify_compression(fit, x, y)


def test_certify_says_what_to_pass_for_a_pytorch_module():
    with pytest.raises(ValueError, match=r"PyTorch module.*certify_compression"):
        jb.pacbayes.certify(Module(), X, Y, key=0)
