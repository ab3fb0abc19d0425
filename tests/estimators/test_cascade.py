import numpy as np
import polars as pl
import pytest
from estimators.samples import blobs, mixed
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, RidgeClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils.estimator_checks import check_estimator

import credalpc as cp


def naive(epsilon=0.3):
    return cp.CredalClassifier(cp.NaiveBayes(), epsilon=epsilon, random_state=0)


@pytest.mark.filterwarnings("ignore")
def test_scikit_learn_checks():
    check_estimator(cp.Cascade([naive(), DecisionTreeClassifier(random_state=0)]))


def test_each_row_is_answered_by_the_first_stage_robust_enough():
    X, y = blobs(300)
    second = make_pipeline(StandardScaler(), naive().set_params(structure=cp.GaussianMixture(components=1)))
    cascade = cp.Cascade([naive(), second, LogisticRegression()], [0.5, 0.2]).fit(X, y)
    first, second, _ = cascade.stages_
    passed = [
        (first.robustness(X) > 0.5) & ~first.is_novel(X),
        (cp.decide(second, X).robustness > 0.2) & (cp.decide(second, X).reason != "novel"),
        np.ones(300, dtype=bool),
    ]
    stage = np.argmax(passed, axis=0)
    assert set(stage) == {0, 1, 2}
    assert_array_equal(cascade.answered_by(X), stage)
    assert_array_equal(cascade.predict(X), np.choose(stage, [model.predict(X) for model in cascade.stages_]))
    probabilities = np.array([model.predict_proba(X) for model in cascade.stages_])
    assert_allclose(cascade.predict_proba(X), probabilities[stage, np.arange(300)])
    assert_array_equal(cascade.predict_set(X), np.eye(3)[cascade.predict(X)])


def test_a_novel_row_is_passed_on_although_it_looks_robust():
    cascade = cp.Cascade([naive(), RidgeClassifier()]).fit(*blobs(300))
    assert cascade.stages_[0].robustness([[60, 0, 0]]) > 0.9
    assert cascade.answered_by([[3, 0, 0], [60, 0, 0]]).tolist() == [0, 1]
    assert not hasattr(cascade, "predict_proba")


@pytest.mark.parametrize(
    "convert", [lambda frame: frame, pl.from_pandas, lambda frame: frame.to_dict("series")]
)
def test_a_cautious_last_stage_keeps_its_sets(convert):
    X, y = mixed(200)
    last = naive(0.1).fit(X, y)
    cascade = cp.Cascade([naive(0.5), FrozenEstimator(last)]).fit(convert(X), y)
    assert_array_equal(cascade.predict_set(convert(X)), last.predict_set(X))


def test_a_search_reaches_the_stages():
    grid = {"stages__0__epsilon": [0.2], "stages__1__C": [3.0], "thresholds": [None, 0.5]}
    search = GridSearchCV(cp.Cascade([naive(), LogisticRegression()]), grid, cv=2).fit(*blobs(100))
    first, last = search.best_estimator_.stages_
    assert (first.epsilon_, last.C) == (0.2, 3.0)


@pytest.mark.parametrize(
    ("stages", "thresholds", "message"),
    [
        ([], None, "stages must be"),
        ([LogisticRegression(), naive()], None, "LogisticRegression has no robustness"),
        ([naive(), naive()], [0.1, 0.2], "thresholds must be"),
        ([naive(), FrozenEstimator(LogisticRegression().fit(*blobs(30, classes=2)))], None, "other classes"),
    ],
)
def test_a_malformed_cascade(stages, thresholds, message):
    with pytest.raises(ValueError, match=message):
        cp.Cascade(stages, thresholds).fit(*blobs(50))
