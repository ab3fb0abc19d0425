import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from estimators.samples import blobs, mixed
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import credalpc as cp
from credalpc.data import rows as rows_module
from credalpc.estimators.epsilon import best_epsilon, set_losses
from credalpc.formats.modelfile import read_model, write_model


def naive(**parameters):
    return cp.CredalClassifier(**{"structure": cp.NaiveBayes(), "random_state": 0, **parameters})


@pytest.fixture(scope="module")
def fitted():
    return cp.CredalClassifier(random_state=0).fit(*mixed(300))


@pytest.mark.filterwarnings("ignore")
def test_scikit_learn_checks():
    check_estimator(cp.CredalClassifier())


def test_the_answers_agree_with_each_other(fitted):
    X, y = mixed(200, seed=1)
    probabilities, bounds, sets = fitted.predict_proba(X), fitted.predict_bounds(X), fitted.predict_set(X)
    assert fitted.score(X, y) > 0.65
    assert_allclose(probabilities.sum(axis=1), 1)
    assert_array_equal(fitted.predict(X), fitted.classes_[probabilities.argmax(axis=1)])
    assert (bounds.lower <= probabilities + 1e-9).all() and (probabilities <= bounds.upper + 1e-9).all()
    assert sets[np.arange(200), probabilities.argmax(axis=1)].all()
    assert (sets <= fitted.predict_set(X, 0.5 + fitted.epsilon_ / 2)).all()
    robustness = fitted.robustness(X)
    clear = ~np.isclose(robustness, fitted.epsilon_, rtol=1e-3)
    assert_array_equal((sets.sum(axis=1) == 1)[clear], (robustness > fitted.epsilon_)[clear])


def test_it_says_what_it_chose(fitted):
    assert fitted.description_ and "\n" not in fitted.description_
    assert 0 <= fitted.epsilon_ < 1
    assert list(fitted.circuit_.variables) == [*fitted.feature_names_in_, "outcome"]
    assert fitted.target_ == "outcome"
    X, _ = mixed(20, seed=1)
    assert_allclose(fitted.circuit_.robustness(X, target=fitted.target_), fitted.robustness(X))


def test_the_decision_table(fitted):
    X, _ = mixed(200, seed=1)
    X.index += 1000
    X.loc[1003, "height"] = 1e6
    table = fitted.decide(X, 0.1)
    assert " ".join(table) == "prediction probability lower upper set robustness exact decision reason"
    assert table.index.equals(X.index)
    best = np.arange(200), fitted.predict_proba(X).argmax(axis=1)
    assert_array_equal(table.prediction, fitted.predict(X))
    assert_allclose(table.probability, fitted.predict_proba(X)[best])
    assert_allclose(table.lower, fitted.predict_bounds(X, 0.1).lower[best])
    assert_allclose(table.upper, fitted.predict_bounds(X, 0.1).upper[best])
    assert_allclose(table.robustness, fitted.robustness(X))
    assert table.set.tolist() == [tuple(fitted.classes_[flags]) for flags in fitted.predict_set(X, 0.1)]
    assert table.exact.drop(1003).all()
    assert set(table.reason) == {None, "ambiguous", "novel"} and table.reason[1003] == "novel"
    for row in table.itertuples():
        assert row.decision == (None if row.reason else row.prediction)
        assert row.reason == "novel" or (len(row.set) > 1) == (row.reason == "ambiguous")


def test_answers_do_not_depend_on_how_the_table_is_cut_or_held(fitted, monkeypatch):
    X, y = mixed(150, seed=1)
    whole = fitted.decide(X)
    pd.testing.assert_frame_equal(fitted.decide(X[7:8]), whole[7:8])
    pd.testing.assert_frame_equal(fitted.decide(pl.from_pandas(X)), whole)
    pd.testing.assert_frame_equal(fitted.decide(X.to_numpy()), whole)
    pd.testing.assert_frame_equal(fitted.decide(X.assign(outcome="?", other=y).iloc[:, ::-1]), whole)
    monkeypatch.setattr(rows_module, "_PAGE_CELLS", 100)
    pd.testing.assert_frame_equal(fitted.decide(X), whole)
    assert_array_equal(fitted.predict(X), whole.prediction)


def test_a_table_without_rows(fitted):
    X = mixed(5)[0][:0]
    assert fitted.decide(X).shape == (0, 9)
    assert fitted.predict_proba(X).shape == fitted.predict_set(X).shape == (0, 3)
    assert fitted.predict(X).shape == fitted.robustness(X).shape == fitted.novelty(X).shape == (0,)


def test_saving_and_pickling_change_nothing(fitted, tmp_path):
    X, _ = mixed(50, seed=1)
    fitted.save(tmp_path / "model")
    for other in cp.load(tmp_path / "model"), pickle.loads(pickle.dumps(fitted)):
        pd.testing.assert_frame_equal(other.decide(X), fitted.decide(X), check_exact=True)
        assert_array_equal(other.novelty(X), fitted.novelty(X))
        assert (other.description_, other.columns_) == (fitted.description_, fitted.columns_)
        assert repr(other) == repr(fitted)


@pytest.mark.parametrize(
    "parameters",
    [
        {"structure": cp.PerClass(cp.LearnSPN(min_rows=40)), "epsilon": cp.Coverage(0.8, per_class=True)},
        {"costs": {(0, 1): 4}, "imprecision": "dirichlet", "leaves": True, "categorical_features": []},
        {"imprecision": cp.TotalVariation(0.5), "novelty_threshold": None},
    ],
)
def test_a_loaded_model_keeps_its_parameters(parameters, tmp_path):
    X, y = blobs(200)
    model = naive(**parameters).fit(X, y)
    model.save(tmp_path / "model")
    loaded = cp.load(tmp_path / "model")
    assert repr(loaded) == repr(model)
    pd.testing.assert_frame_equal(loaded.decide(X), model.decide(X))
    pd.testing.assert_frame_equal(clone(loaded).fit(X, y).decide(X), model.decide(X))


@pytest.mark.parametrize(
    "change",
    [
        {"classes": np.array([0, 1])},
        {"epsilon": 1.5},
        {"epsilon": np.zeros(7)},
        {"costs": np.ones((2, 2))},
        {"columns": []},
        {"structure": ["load", {"path": "elsewhere"}]},
        {"parameters": {"imprecision": ["value", "other"]}},
    ],
    ids=str,
)
def test_a_header_that_contradicts_the_circuit_is_refused(change, tmp_path):
    naive().fit(*blobs(60)).save(tmp_path / "model")
    file = read_model(tmp_path / "model")
    write_model(tmp_path / "model", file.kind, file.layouts, file.header | change, file.arrays)
    with pytest.raises(cp.ModelFileError):
        cp.load(tmp_path / "model")


@pytest.mark.parametrize(
    "labels",
    [[1, "1", "b"], pd.date_range("2020", periods=3, tz="UTC"), pd.interval_range(0, 3), [b"a", b"b", b"c"]],
)
def test_labels_of_any_type_are_predicted_scored_and_saved(labels, tmp_path):
    X, codes = blobs(60, spread=20)
    y = [labels[code] for code in codes]
    naive().fit(X, y).save(tmp_path / "model")
    loaded = cp.load(tmp_path / "model")
    assert loaded.predict(X).tolist() == y
    assert loaded.score(X, y) == 1


def test_everything_follows_the_costs():
    X, y = blobs(1500, classes=2, spread=1.0)
    costs = {(1, 0): 5}
    plain, costly = naive().fit(X, y), naive(costs=costs).fit(X, y)
    risk = costly.predict_proba(X)[:, 1]
    assert_array_equal(costly.predict(X), risk > 1 / 6)
    assert cp.metrics.mean_cost(y, costly.predict(X), costs) < 0.8 * cp.metrics.mean_cost(
        y, plain.predict(X), costs
    )
    assert risk[costly.robustness(X).argmin()] == pytest.approx(1 / 6, abs=0.01)
    deferred = risk[costly.predict_set(X).all(axis=1)]
    assert 0.03 < deferred.min() < 1 / 6 < deferred.max() < 0.45


def test_the_automatic_epsilon_is_near_the_best_for_new_rows():
    model = naive().fit(*blobs(2000))
    X, y = blobs(4000, seed=1)
    scores = [cp.metrics.u65(y, model.predict_set(X, epsilon)) for epsilon in np.linspace(0, 0.5, 26)]
    assert scores[0] + 0.005 < cp.metrics.u65(y, model.predict_set(X)) > max(scores) - 0.01


def test_the_loss_behind_the_automatic_epsilon_is_u65():
    rng = np.random.default_rng(0)
    entry, truth = rng.random((40, 4)), rng.integers(4, size=40)
    entry -= entry.min(axis=1, keepdims=True)
    levels, losses = set_losses(entry, truth, None)
    loss = losses[np.arange(40), (levels <= 0.3).sum(axis=1) - 1].mean()
    assert 1 - loss == pytest.approx(cp.metrics.u65(truth, entry <= 0.3))
    assert 0 < best_epsilon(entry, entry.argmin(axis=1), None) < levels[:, 1].min()


def test_dirichlet_imprecision_shrinks_with_more_rows():
    X, _ = blobs(20, seed=1)
    few, many = (
        naive(imprecision="dirichlet", epsilon=0.5).fit(*blobs(n)).predict_bounds(X) for n in (30, 3000)
    )
    assert (many.upper - many.lower).mean() < (few.upper - few.lower).mean() / 10


def test_imprecise_leaves_lower_the_robustness():
    X, y = blobs(100)
    assert (naive(leaves=True).fit(X, y).robustness(X) < naive().fit(X, y).robustness(X)).all()


def test_a_local_set_of_ones_own(tmp_path):
    class Anything(cp.LocalSet):
        def minimize(self, values, weights):
            return np.eye(values.shape[1])[values.argmin(axis=1)]

    X, y = blobs(40)
    own, built_in = naive(imprecision=Anything()).fit(X, y), naive().fit(X, y)
    assert_allclose(own.robustness(X), built_in.robustness(X), rtol=1e-3)
    with pytest.raises(cp.ModelFileError, match="Anything"):
        own.save(tmp_path / "model")


def test_soft_evidence_lies_between_exact_and_missing():
    X, y = blobs(200)
    model = naive().fit(X, y)
    missing = np.column_stack([np.full(200, np.nan), X[:, 1:]])
    assert_allclose(model.predict_proba(X, soft={0: cp.Window(1e-5)}), model.predict_proba(X), atol=1e-6)
    wide = {"x0": cp.Window(1e3)}
    assert_array_equal(model.predict(X, soft=wide), model.predict(missing))
    assert_array_equal(model.predict_set(X, soft=wide), model.predict_set(missing))
    assert_allclose(model.robustness(X, soft=wide), model.robustness(missing), rtol=1e-3)
    assert_allclose(model.predict_bounds(X, soft=wide).lower, model.predict_bounds(missing).lower, atol=1e-6)
    assert_allclose(model.decide(X, soft=wide).probability, model.decide(missing).probability)
    with pytest.raises(ValueError, match="'height'"):
        model.predict(X, soft={"height": cp.Window(1)})


def test_a_trainer_gets_the_circuit_and_the_rows():
    class Trainer:
        def train(self, circuit, data, rng):
            return cp.Circuit(cp.NaiveBayes().build(data, rng), data.variables)

    X, y = blobs(200)
    trained = naive(structure=cp.GaussianMixture(), training=Trainer()).fit(X, y)
    assert_allclose(trained.predict_proba(X), naive().fit(X, y).predict_proba(X))


def test_progress_is_reported():
    calls = []
    naive().fit(*blobs(100), progress=lambda *call: calls.append(call))
    assert calls and all(0 <= done <= total for _, done, total in calls)


def test_scorers_and_decide_reach_through_wrappers():
    X, y = blobs(150)
    pipeline = make_pipeline(StandardScaler(), "passthrough", naive())
    search = GridSearchCV(
        pipeline, {"credalclassifier__epsilon": [0.1, 1.0]}, scoring=cp.metrics.scorer("u65"), cv=2
    )
    scores = cross_validate(search, X, y, cv=2, scoring=cp.metrics.scorers(), error_score="raise")
    assert (scores["test_coverage"] > scores["test_u65"]).all() and (scores["test_u65"] > 0.6).all()
    inner = search.fit(X, y).best_estimator_
    assert inner[-1].epsilon_ == 0.1
    assert cp.metrics.scorer("neg_set_size")(search, X, y) < -1
    for model in search, FrozenEstimator(search), make_pipeline(FrozenEstimator(inner)):
        pd.testing.assert_frame_equal(cp.decide(model, X), inner[-1].decide(inner[0].transform(X)))
    with pytest.raises(ValueError, match="StandardScaler has no decide"):
        cp.decide(StandardScaler(), X)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("structure", "forest"),
        ("structure", cp.NaiveBayes),
        ("training", "em"),
        ("imprecision", "total"),
        ("epsilon", 1.5),
        ("epsilon", np.nan),
        ("epsilon", "best"),
        ("costs", [[0, 1], [1, 0]]),
        ("costs", {(0, 9): 1}),
        ("categorical_features", ["height"]),
        ("n_jobs", 0),
        ("leaves", "yes"),
        ("novelty_threshold", -1),
    ],
)
def test_a_bad_parameter_is_named_and_leaves_no_model(name, value):
    X, y = blobs(20)
    model = naive().fit(X, y).set_params(**{name: value})
    with pytest.raises(ValueError, match=name):
        model.fit(X, y)
    with pytest.raises(NotFittedError):
        model.predict(X)
