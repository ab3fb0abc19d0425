import numpy as np
import pytest
from matplotlib.figure import Figure
from sklearn.datasets import load_iris
from sklearn.model_selection import StratifiedKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import credalpc as cp
from credalpc import plots
from credalpc.evaluation import cross_evaluate, evaluate
from credalpc.report import html_report

X, y = load_iris(return_X_y=True, as_frame=True)


def classifier():
    return cp.CredalClassifier(cp.NaiveBayes(), epsilon=0.4, random_state=0)


def axes():
    return Figure().subplots()


def test_the_confusion_table_counts_decisions_and_deferrals():
    rows, truth = X.copy(), y.copy()
    rows.iloc[0], truth.iloc[1] = 1000.0, 9
    model = classifier().fit(X, y)
    result, table = evaluate(model, rows, truth), model.decide(rows)
    labels, counts = result.confusion()
    outcomes = table["reason"].where(table["reason"].notna(), table["decision"])
    expected = [
        [((truth == a) & (outcomes == b)).sum() for b in (0, 1, 2, "ambiguous", "novel")] for a in labels
    ]
    assert labels.tolist() == [0, 1, 2, 9]
    np.testing.assert_array_equal(counts, expected)
    assert counts[:, 3:].sum(axis=0).all()
    assert result.summary()["decided_accuracy"] == pytest.approx(np.trace(counts[:3]) / counts[:, :3].sum())
    assert [why.robustness for why in result.weakest.values()] == sorted(table["robustness"])[:10]


def test_cross_validation_decides_each_row_by_a_model_that_never_saw_it():
    result = cross_evaluate(classifier(), X, y, 3, seed=1)
    folds = StratifiedKFold(3, shuffle=True, random_state=1)
    expected = cross_val_predict(classifier(), X, y, cv=folds, method="predict_proba").max(axis=1)
    np.testing.assert_allclose(result.decisions["probability"], expected)
    assert all(result.decisions["robustness"][row] == why.robustness for row, why in result.weakest.items())


def test_a_report_with_no_errors_and_many_classes():
    model = classifier().fit(X, np.arange(len(X)) // 3)
    result = evaluate(model, X[:20], model.predict(X[:20]))
    assert result.correct.all()
    assert ">wrong</th>" in html_report(result, "Many classes")


def test_displays_show_the_numbers_given():
    correct, robustness = [True, False, True, True], [0.4, 0.1, 0.3, 0.2]
    accuracy, kept = plots.RobustnessCurveDisplay.from_predictions(correct, robustness, ax=axes()).ax_.lines
    np.testing.assert_allclose(accuracy.get_xydata(), [[0.4, 1], [0.3, 1], [0.2, 1], [0.1, 0.75], [0, 0.75]])
    np.testing.assert_allclose(kept.get_ydata(), [0.25, 0.5, 0.75, 1, 1])
    risk = plots.RiskCoverageDisplay.from_predictions(correct, robustness, [0.6, 0.9, 0.7, 0.8], ax=axes())
    assert risk.areas == pytest.approx({"robustness": 1 / 16, "probability": (1 + 1 / 2 + 1 / 3 + 1 / 4) / 4})
    sizes = plots.SetSizeDisplay.from_predictions(
        ["a", "b", "b"], [[1, 0], [1, 0], [1, 1]], ["a", "b"], ax=axes()
    )
    assert (sizes.covering.tolist(), sizes.missing.tolist()) == ([0, 1, 1], [0, 1, 0])


@pytest.mark.parametrize("display", [plots.RobustnessCurveDisplay, plots.RobustnessDistributionDisplay])
def test_tiny_levels_get_a_logarithmic_axis(display):
    levels = np.append(np.geomspace(1e-12, 0.1, 50), 0)
    assert "log" in display.from_predictions(levels > 1e-9, levels, ax=axes()).ax_.get_xscale()


def test_displays_reach_through_a_pipeline():
    model = make_pipeline(StandardScaler(), classifier()).fit(X, y)
    errors = (model.predict(X) != y).sum()
    assert plots.RobustnessCurveDisplay.from_estimator(model, X, y, ax=axes()).epsilon == 0.4
    assert len(plots.RobustnessDistributionDisplay.from_estimator(model, X, y, ax=axes()).wrong) == errors
    risk = plots.RiskCoverageDisplay.from_estimator(model, X, y, ax=axes())
    assert risk.curves["probability"].risk[-1] == pytest.approx(errors / len(y))
    assert plots.SetSizeDisplay.from_estimator(model, X, y, epsilon=0, ax=axes()).missing.sum() == errors


def test_arrays_are_evaluated_like_frames():
    arrays, frames = (cross_evaluate(classifier(), *data, 3) for data in [(X.to_numpy(), y.tolist()), (X, y)])
    assert arrays.summary() == frames.summary()


@pytest.mark.parametrize("measure", [evaluate, cross_evaluate])
def test_rows_that_do_not_match_the_labels_or_are_not_in_memory_are_refused(measure):
    model = classifier().fit(X, y)
    with pytest.raises(ValueError, match="150 rows and 149 labels"):
        measure(model, X, y[1:])
    with pytest.raises(ValueError, match="rows in memory"):
        measure(model, pytest.importorskip("dask.dataframe").from_pandas(X), y)


def test_unknown_categories_get_one_warning():
    X = np.array([["a"], ["b"]] * 10, dtype=object)
    fitted = cp.CredalClassifier(cp.NaiveBayes(), epsilon=0.1).fit(X, X[:, 0])
    with pytest.warns(cp.UnseenCategoryWarning) as caught:
        evaluate(fitted, np.array([["a"], ["c"]], dtype=object), ["a", "b"])
    assert len(caught) == 1
