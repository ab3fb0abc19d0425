import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import credalpc as cp
from credalpc.estimators.explain import explain


@pytest.fixture(scope="module")
def model():
    """Classes a and b differ much in `strong` and a little in `weak`; c lies far off in `apart`."""
    rng = np.random.default_rng(0)
    y = np.repeat(["a", "b", "c"], 1500)
    sign = (y == "a") * 1.0 - (y == "b")
    X = pd.DataFrame(
        {
            "strong": rng.normal(1.5 * sign),
            "weak": rng.normal(0.3 * sign),
            "noise": rng.choice(["x", "y"], len(y)),
            "apart": rng.normal(8.0 * (y == "c")),
        }
    )
    return cp.CredalClassifier(cp.NaiveBayes(), epsilon=0.3, random_state=0).fit(X, y)


def row(**cells):
    return pd.DataFrame([{"strong": np.nan, "weak": np.nan, "noise": None, "apart": 0.0} | cells])


def test_weights_are_the_log_likelihood_ratios_of_naive_bayes(model):
    (why,) = explain(model, row(strong=0.3, weak=-0.8, noise="x"))
    assert (why.prediction, why.rival, why.reason) == ("a", "b", "ambiguous")
    assert [(cell.column, cell.value) for cell in why.evidence[:2]] == [("strong", 0.3), ("weak", -0.8)]
    assert [cell.weight for cell in why.evidence[:2]] == pytest.approx([3 * 0.3, 0.6 * -0.8], abs=0.15)
    assert "In favour of a: strong = 0.3" in str(why)
    assert "In favour of b: weak = -0.8" in str(why)


def test_the_informative_missing_cell_is_the_one_to_fill_in(model):
    (why,) = explain(model, row())
    assert list(why.settling) == ["strong", "weak", "noise"]
    grid = np.linspace(-4, 4, 401)
    settled = model.predict_set(pd.concat([row(strong=value) for value in grid])).sum(axis=1) == 1
    chance = np.average(settled, weights=norm(1.5).pdf(grid) + norm(-1.5).pdf(grid))
    assert why.settling["strong"] == pytest.approx(chance, abs=0.1)
    assert why.settling["noise"] == 0
    assert "Filling in strong" in str(why)


def test_a_novel_row_names_the_cell_that_is_out_of_place(model):
    (why,) = explain(model, row(strong=1.0, weak=40.0))
    assert why.reason == "novel"
    assert [cell.column for cell in why.unusual] == ["weak"]


def test_a_decided_row_through_a_pipeline(model):
    (why,) = explain(make_pipeline(FunctionTransformer(), model), row(strong=-2.0))
    assert (why.decision, why.rival, why.settling) == ("b", "a", {})
    assert str(why).startswith("Decided as b")


def test_a_single_class_has_no_rival():
    model = cp.CredalClassifier().fit(np.arange(6.0)[:, None], ["a"] * 6)
    assert [str(why) for why in explain(model, [[2.0]])] == ["Decided as a (100%)."]
