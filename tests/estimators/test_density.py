import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from estimators.samples import mixed
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.utils.estimator_checks import check_estimator

import credalpc as cp
from credalpc.data.filling import Filling, fill
from credalpc.data.rows import Rows
from credalpc.estimators import imputation
from credalpc.queries.likelihood import log_likelihood

METHODS = ["mean", "most_probable", "sample"]


def line(rows, seed=0):
    """y is about twice x, and the word is the sign of x."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=rows) + rng.choice([-4, 4], rows)
    return pd.DataFrame(
        {"x": x, "y": 2 * x + rng.normal(0, 0.2, rows), "word": np.where(x > 0, "up", "down")}
    )


@pytest.fixture(scope="module")
def on_line():
    return cp.CircuitDensity(cp.GaussianMixture(components=2, ridge=1e-5), random_state=0).fit(line(1000))


@pytest.fixture(scope="module")
def on_mixed():
    return cp.CircuitDensity(random_state=0).fit(mixed(300)[0])


@pytest.mark.filterwarnings("ignore")
def test_scikit_learn_checks():
    check_estimator(cp.CircuitDensity())


def test_scores_are_those_of_the_circuit_and_near_the_truth(on_line):
    X = line(2000, 1)
    assert_array_equal(on_line.score_samples(X), on_line.circuit_.log_likelihood(X))
    assert on_line.score(X) == pytest.approx(-np.log(2 * np.pi * np.e * 0.2) - np.log(2), abs=0.25)


def test_samples_look_like_the_training_rows(on_line):
    drawn = on_line.sample(4000)
    assert list(drawn) == ["x", "y", "word"]
    assert (drawn.y - 2 * drawn.x).std() < 0.5
    assert ((drawn.x > 0) == (drawn.word == "up")).mean() > 0.98
    pd.testing.assert_frame_equal(on_line.sample(5), on_line.sample(5))
    assert not on_line.sample(5, random_state=1).equals(on_line.sample(5))


def test_samples_keep_each_kind_of_column(on_mixed):
    drawn = on_mixed.sample(50)
    assert [dtype.kind for dtype in drawn.dtypes] == ["f", "O", "b", "M", "i"]
    assert np.isfinite(on_mixed.score_samples(drawn)).all()
    assert on_mixed.sample(0).shape == (0, 5)


def test_an_array_gives_arrays_as_wide_as_it_was():
    X = np.column_stack([np.arange(20) / 3, np.full(20, np.nan), np.tile([10, 20], 10)])
    model = cp.CircuitDensity(cp.NaiveBayes(), categorical_features=[2], random_state=0).fit(X)
    drawn = model.sample(30)
    assert np.isnan(drawn[:, 1]).all() and set(drawn[:, 2]) == {10, 20}
    assert_allclose(model.impute([[np.nan, np.nan, 20]]), [[X[:, 0].mean(), np.nan, 20]])


@pytest.mark.parametrize("method", METHODS)
def test_imputation_uses_the_rest_of_the_row(on_line, method):
    X = line(200, 1)
    filled = on_line.impute(X.assign(y=np.nan, word=None), method)
    assert (filled.y - X.y).abs().mean() < 0.5
    assert (filled.word == X.word).mean() > 0.97
    assert_array_equal(filled.x, X.x)


@pytest.mark.parametrize("method", METHODS)
def test_a_pandas_frame_comes_back_with_its_index_types_and_other_cells(on_mixed, method):
    X = mixed(60, 1)[0].iloc[::-1, ::-1].assign(note="kept")
    before = X.copy()
    filled = on_mixed.impute(X, method)
    assert not filled.isna().any(axis=None)
    pd.testing.assert_frame_equal(filled.mask(X.isna()), X)
    pd.testing.assert_frame_equal(X, before)


@pytest.mark.parametrize(
    "convert",
    [
        pl.from_pandas,
        pa.table,
        np.asarray,
        lambda frame: frame.to_dict("list"),
        lambda frame: frame.to_dict("records"),
    ],
)
def test_other_tables_come_back_as_what_they_were(on_mixed, convert):
    X = mixed(60, 1)[0].astype({"grade": float})
    filled = on_mixed.impute(convert(X))
    assert type(filled) is type(convert(X))
    assert_allclose(on_mixed.score_samples(filled), on_mixed.score_samples(on_mixed.impute(X)))


@pytest.mark.parametrize("convert", [lambda frame: frame, pl.from_pandas])
def test_filling_keeps_zones_and_durations_and_widens_whole_numbers(convert):
    noon = pd.Timestamp("2020-01-01 12:00", tz="UTC")
    frame = pd.DataFrame(
        {
            "at": pd.Series([noon, None]).dt.tz_convert("Asia/Tokyo"),
            "day": pd.Series([noon.tz_localize(None), None], dtype="datetime64[s]"),
            "took": pd.to_timedelta([5, None], "s"),
            "count": pd.array([1, None], dtype="Int64"),
            "word": pd.Categorical(["a", None]),
            "none": [None, None],
        }
    )
    moment = np.datetime64("2020-01-01T12:00:00.000000")
    values = [[moment], [moment], [90.0], [2.5], np.array(["b"], dtype=object), np.array(["c"], dtype=object)]
    filled = fill(
        convert(frame), [Filling(at, np.array([1]), np.array(cells)) for at, cells in enumerate(values)]
    )
    expected = [noon, noon.tz_localize(None), pd.Timedelta(90, "s"), 2.5, "b", "c"]
    assert [filled[name][1] for name in frame] == expected


def test_an_unknown_category_is_kept_and_ignored_in_imputation(on_line):
    with pytest.warns(cp.UnseenCategoryWarning, match="treated as missing"):
        filled = on_line.impute(pd.DataFrame({"x": [4.0], "y": [np.nan], "word": ["left"]}))
    assert filled.word[0] == "left" and filled.y[0] == pytest.approx(8, abs=0.2)


def test_saving_and_pickling_change_nothing(on_mixed, tmp_path):
    X = mixed(40, 1)[0]
    on_mixed.save(tmp_path / "model")
    for other in cp.load(tmp_path / "model"), pickle.loads(pickle.dumps(on_mixed)):
        assert_array_equal(other.score_samples(X), on_mixed.score_samples(X))
        pd.testing.assert_frame_equal(other.sample(9), on_mixed.sample(9))


def test_mistakes(on_line):
    with pytest.raises(ValueError, match="method must be"):
        on_line.impute(line(3), "median")
    with pytest.raises(ValueError, match="n must be"):
        on_line.sample(-1)
    with pytest.raises(ValueError, match="name a structure"):
        cp.CircuitDensity(training=cp.Adam()).fit(line(3))
    with pytest.raises(cp.DataError, match="nothing to learn"):
        cp.CircuitDensity().fit([[np.nan]])


def test_whole_numbers_days_and_constants_stay_so(tmp_path):
    rng = np.random.default_rng(0)
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(50, size=200), "D")
    X = pd.DataFrame(
        {"count": rng.poisson(1, 200), "change": rng.integers(-3, 4, 200), "day": days, "g": 9.81}
    )
    cp.CircuitDensity(cp.NaiveBayes(), random_state=0).fit(X.assign(x=rng.normal(size=200))).save(
        tmp_path / "m"
    )
    model = cp.load(tmp_path / "m")
    drawn = model.sample(500)
    assert [dtype.kind for dtype in drawn.dtypes] == ["i", "i", "M", "f", "f"]
    assert drawn["count"].min() == 0 > drawn.change.min()
    for rows in (drawn, *(model.impute(drawn.mask(np.eye(500, 5, dtype=bool)), way) for way in METHODS)):
        assert (rows[["count", "change"]] % 1 == 0).all(axis=None) and (rows.x % 1 != 0).all()
        assert (rows.day == rows.day.dt.normalize()).all() and (rows.g == 9.81).all()


@pytest.mark.parametrize(
    ("structure", "numbers"),
    [
        (cp.LearnSPN(min_rows=40), 6),
        (cp.ChowLiu(), 6),
        (cp.RatSPN(1, 2, 3, layer="tucker"), 6),
        (cp.Blend([cp.HCLT(3), cp.RatSPN(2, 1, 2, leaves="binomial")]), 0),
        (cp.Forest(5), 6),
        (cp.GaussianMixture(3), 9),
        (cp.Blend([cp.LearnSPN(), cp.Forest(3), cp.GaussianMixture(2, heavy_tails=True)]), 6),
    ],
    ids=repr,
)
def test_all_columns_at_once_equal_a_query_for_each(structure, numbers, monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(300, 1)) + rng.normal(size=(300, 12))
    X[:, numbers:] = np.digitize(X[:, numbers:], [-0.7, 0.4])
    model = cp.CircuitDensity(structure, categorical_features=list(range(numbers, 12)), random_state=0).fit(X)
    X[:20, :numbers] *= 300
    X[rng.random(X.shape) < 0.3] = np.nan
    monkeypatch.setattr(imputation, "_PASSES_COST", -np.inf)
    together = model.impute(X)
    monkeypatch.setattr(imputation, "_PASSES_COST", np.inf)
    assert_allclose(together, model.impute(X), atol=1e-7)


def test_a_forest_guesses_its_class_and_its_features_as_queries_do(monkeypatch):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200, 1)) + rng.normal(size=(200, 4))
    X[:, 2], X[:, 3] = X[:, 2] > 0, np.digitize(X[:, 3], [-1.2, -0.2, 0.5, 1])
    y = np.digitize(X[:, 0] + rng.normal(size=200), [-1, 1])
    layout = (
        cp.CredalClassifier(cp.Forest(4), random_state=0, categorical_features=[2, 3])
        .fit(X, y)
        .circuit_.layout
    )
    values = np.where(rng.random((200, 5)) < 0.4, np.nan, np.column_stack([X, y]))
    logs = log_likelihood(layout, Rows.of(values), 1)
    monkeypatch.setattr(imputation, "_PASSES_COST", np.inf)
    asked = imputation.best_guesses(layout, values, logs, 1)
    monkeypatch.setattr(imputation, "_PASSES_COST", -np.inf)
    monkeypatch.delattr(imputation, "_column")
    assert_allclose(imputation.best_guesses(layout, values, logs, 1), asked, atol=1e-9)


def test_a_pixel_that_was_never_observed_is_still_drawn_and_filled():
    images = np.random.default_rng(0).normal(size=(40, 2, 2))
    images[:, 0, 0] = np.nan
    model = cp.CircuitDensity(cp.QuadTree(units=2), random_state=0).fit(images)
    assert np.isfinite(model.impute(images)).all() and len(np.unique(model.sample(5)[:, 0, 0])) == 5
