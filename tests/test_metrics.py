from itertools import permutations

import numpy as np
import pytest
from numpy.testing import assert_allclose

from credalpc import metrics

# (size, right) = (1, yes), (1, no), (2, yes), (3, yes), (2, no)
SETS = np.array([[1, 0, 0], [0, 1, 0], [1, 1, 0], [1, 1, 1], [0, 1, 1]], dtype=bool)
EXPECTED = {
    "determinacy": 0.4,
    "single_accuracy": 0.5,
    "set_accuracy": 2 / 3,
    "set_size": 1.8,
    "indeterminate_size": 7 / 3,
    "discounted_accuracy": 0.366667,
    "u65": 0.423333,
    "u80": 0.48,
    "coverage": 0.6,
}


@pytest.mark.parametrize(("y", "classes"), [([0] * 5, None), (["z"] * 5, ["z", "a", "m"])])
def test_worked_example(y, classes):
    assert metrics.set_metrics(y, SETS, classes) == pytest.approx(EXPECTED, abs=1e-6)
    assert metrics.u65(y, SETS, classes) == pytest.approx(EXPECTED["u65"], abs=1e-6)


def test_a_label_outside_the_classes_is_never_covered():
    assert metrics.set_metrics(["new"] * 5, SETS, ["a", "b", "c"])["coverage"] == 0


def test_a_mean_over_no_rows_is_nan_without_a_warning(recwarn):
    assert np.isnan(metrics.set_accuracy([0], [[True, False]]))
    assert np.isnan(metrics.single_accuracy([0], [[True, True]]))
    assert metrics.u65([0], [[False, False]]) == 0
    assert not recwarn


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["a"] * 5, SETS), "pass classes"),
        (([0] * 4, SETS), "shape"),
        (([0] * 5, SETS, [0, 1]), "shape"),
        (([0] * 5, SETS / 2), "boolean"),
    ],
)
def test_mismatched_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        metrics.coverage(*arguments)


def test_risk_coverage_curve():
    curve = metrics.risk_coverage_curve([True, False, True, False], [0.9, 0.5, 0.5, 0.1])
    assert_allclose(curve, [[0.25, 0.75, 1], [0, 1 / 3, 0.5], [0.9, 0.5, 0.1]])


def test_the_area_averages_over_the_orders_of_tied_rows():
    correct, confidence = np.array([1, 0, 1, 1, 0, 0]), np.array([3, 2, 2, 2, 1, 3])
    areas = [
        np.mean(np.cumsum(1 - correct[list(order)]) / np.arange(1, 7))
        for order in permutations(range(6))
        if (np.diff(confidence[list(order)]) <= 0).all()
    ]
    assert metrics.risk_coverage_area(correct, confidence) == pytest.approx(np.mean(areas))


def test_mean_cost():
    costs = {("bad", "good"): 5, ("absent", "good"): 9}
    assert metrics.mean_cost(["bad", "good", "good", "bad"], ["good", "bad", "good", "bad"], costs) == 1.5


def test_an_unknown_scorer_lists_the_known():
    with pytest.raises(ValueError, match="u65"):
        metrics.scorer("u66")
