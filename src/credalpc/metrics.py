"""Measures of set-valued predictions, and of how well a confidence ranks errors.

The set measures take the true labels ``y``, the boolean ``sets`` of shape (n, classes) that ``predict_set``
returns, and ``classes``, the label of each column (by default 0, 1, ...). A label that is not among the
classes counts as not covered. A mean over no rows is NaN.

Discounted accuracy, u65 and u80 are from Zaffalon, Corani and Mauá, "Evaluating credal classifiers by
utility-discounted predictive accuracy" (2012).
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from credalpc.arrays import Bools, Floats, Ints
from credalpc.data.labels import cost_matrix, find_classes, label_array, label_codes
from credalpc.errors import DataError
from credalpc.wrappers import unwrap


def _sizes(sets: ArrayLike) -> Ints:
    members = np.asarray(sets)
    if members.ndim != 2 or (members.dtype != bool and not np.isin(members, (0, 1)).all()):
        raise DataError("sets must be a boolean array with a row for each case and a column for each class")
    return np.asarray(np.count_nonzero(members, axis=1))


def _outcomes(y: Any, sets: ArrayLike, classes: Any) -> tuple[Ints, Bools]:
    """Each set's size, and whether it holds the true class."""
    sizes, members = _sizes(sets), np.asarray(sets, dtype=bool)
    codes = label_codes(y, range(members.shape[1]) if classes is None else classes)
    if classes is None and (codes < 0).any():
        raise DataError("the labels are not column numbers: pass classes, such as clf.classes_")
    expected = (len(codes), members.shape[1] if classes is None else len(classes))
    if members.shape != expected:
        raise DataError(f"sets has shape {members.shape}, but the labels and classes call for {expected}")
    return sizes, members[np.arange(len(codes)), codes] & (codes >= 0)


def _mean(values: NDArray[Any]) -> float:
    return float(values.mean()) if len(values) else float("nan")


def _utility(y: Any, sets: ArrayLike, classes: Any, caution: float) -> float:
    sizes, covered = _outcomes(y, sets, classes)
    share = covered / np.maximum(sizes, 1)
    return _mean(share + caution * share * (1 - share))


def determinacy(sets: ArrayLike) -> float:
    """The share of sets with exactly one class."""
    return _mean(_sizes(sets) == 1)


def set_size(sets: ArrayLike) -> float:
    """The mean number of classes in a set."""
    return _mean(_sizes(sets))


def indeterminate_size(sets: ArrayLike) -> float:
    """The mean size of the sets with several classes."""
    sizes = _sizes(sets)
    return _mean(sizes[sizes > 1])


def coverage(y: Any, sets: ArrayLike, classes: Any = None) -> float:
    """The share of sets that hold the true class."""
    return _mean(_outcomes(y, sets, classes)[1])


def single_accuracy(y: Any, sets: ArrayLike, classes: Any = None) -> float:
    """The accuracy of the sets with one class."""
    sizes, covered = _outcomes(y, sets, classes)
    return _mean(covered[sizes == 1])


def set_accuracy(y: Any, sets: ArrayLike, classes: Any = None) -> float:
    """The share of the sets with several classes that hold the true one."""
    sizes, covered = _outcomes(y, sets, classes)
    return _mean(covered[sizes > 1])


def discounted_accuracy(y: Any, sets: ArrayLike, classes: Any = None) -> float:
    """The mean of ``x``, which is 1 / size if the set holds the true class and 0 otherwise."""
    return _utility(y, sets, classes, 0.0)


def u65(y: Any, sets: ArrayLike, classes: Any = None) -> float:
    """The mean of ``1.6 x - 0.6 x**2``: a pair of classes with the true one is worth 0.65."""
    return _utility(y, sets, classes, 0.6)


def u80(y: Any, sets: ArrayLike, classes: Any = None) -> float:
    """The mean of ``2.2 x - 1.2 x**2``: a pair of classes with the true one is worth 0.8."""
    return _utility(y, sets, classes, 1.2)


_SET_METRICS: dict[str, Callable[[Any, ArrayLike, Any], float]] = {
    "determinacy": lambda y, sets, classes: determinacy(sets),
    "single_accuracy": single_accuracy,
    "set_accuracy": set_accuracy,
    "set_size": lambda y, sets, classes: set_size(sets),
    "indeterminate_size": lambda y, sets, classes: indeterminate_size(sets),
    "discounted_accuracy": discounted_accuracy,
    "u65": u65,
    "u80": u80,
    "coverage": coverage,
}


def set_metrics(y: Any, sets: ArrayLike, classes: Any = None) -> dict[str, float]:
    """Every set measure, by the name of its function."""
    if classes is not None:
        # Read the labels once; an unknown one becomes -1, which is still not a class.
        y, classes = label_codes(y, classes), range(len(classes))
    return {name: metric(y, sets, classes) for name, metric in _SET_METRICS.items()}


def mean_cost(y: Any, predicted: Any, costs: Mapping[tuple[Any, Any], float]) -> float:
    """The mean cost of predictions under ``{(true, decided): cost}``, where other errors cost 1."""
    true, decided = label_array(y), label_array(predicted)
    if len(true) != len(decided):
        raise DataError(f"there are {len(true)} labels but {len(decided)} predictions")
    named = [label for pair in costs for label in pair]
    classes, _ = find_classes([*find_classes(true)[0], *find_classes(decided)[0], *named])
    return _mean(cost_matrix(costs, classes)[label_codes(true, classes), label_codes(decided, classes)])


class RiskCoverage(NamedTuple):
    """The share of rows with a confidence of at least each threshold, and the error among them."""

    coverage: Floats
    risk: Floats
    thresholds: Floats


def _ranked(correct: ArrayLike, confidence: ArrayLike) -> tuple[Floats, Ints, Floats]:
    """Distinct confidences from the highest down, with the rows and the errors at or above each."""
    right, score = np.asarray(correct), np.asarray(confidence, dtype=np.float64)
    if right.ndim != 1 or right.shape != score.shape or not len(right):
        raise DataError(
            f"correct and confidence need a value for each row, not {right.shape} and {score.shape}"
        )
    if not np.isin(right, (0, 1)).all() or np.isnan(score).any():
        raise DataError("correct must be boolean, such as predicted == y, and confidence must have no NaN")
    negated, group, counts = np.unique(-score, return_inverse=True, return_counts=True)
    return -negated, np.cumsum(counts), np.cumsum(np.bincount(group, right == 0))


def risk_coverage_curve(correct: ArrayLike, confidence: ArrayLike) -> RiskCoverage:
    """The error among the most confident rows, at every threshold.

    Parameters
    ----------
    correct : (n,) bool
        Whether each prediction was right.
    confidence : (n,)
        Higher is surer: a robustness or a top probability.
    """
    thresholds, kept, errors = _ranked(correct, confidence)
    return RiskCoverage(kept / kept[-1], errors / kept, thresholds)


def risk_coverage_area(correct: ArrayLike, confidence: ArrayLike) -> float:
    """The mean, over k, of the error among the k most confident rows. Lower is better.

    Rows of equal confidence count as taken in random order, so the order of the rows does not matter.
    """
    _, kept, errors = _ranked(correct, confidence)
    ranks = np.arange(1, kept[-1] + 1)
    return _mean(np.interp(ranks, np.append(0, kept), np.append(0, errors)) / ranks)


_LOWER_IS_BETTER = ("set_size", "indeterminate_size", "risk_coverage_area")


@dataclass(frozen=True)
class _Scorer:
    name: str
    sign: float

    def __call__(self, model: Any, X: Any, y: Any) -> float:
        if self.name == "risk_coverage_area":
            classifier, X = unwrap(model, X, "robustness")
            correct = label_codes(classifier.predict(X), classifier.classes_) == label_codes(
                y, classifier.classes_
            )
            return self.sign * risk_coverage_area(correct, classifier.robustness(X))
        classifier, X = unwrap(model, X, "predict_set")
        return self.sign * _SET_METRICS[self.name](y, classifier.predict_set(X), classifier.classes_)


def scorer(name: str) -> Callable[[Any, Any, Any], float]:
    """A measure as ``scoring=`` for scikit-learn, which reaches through pipelines and searches.

    ``name`` is a set measure or ``"risk_coverage_area"`` (ranking by robustness). A search maximises its
    score, so for one put ``neg_`` before a measure where lower is better, such as ``"neg_set_size"``.
    """
    known = [*_SET_METRICS, "risk_coverage_area", *(f"neg_{name}" for name in _LOWER_IS_BETTER)]
    if name not in known:
        raise ValueError(f"there is no scorer {name!r}; choose from {', '.join(known)}")
    return _Scorer(name.removeprefix("neg_"), -1.0 if name.startswith("neg_") else 1.0)


def scorers(*names: str) -> dict[str, Callable[[Any, Any, Any], float]]:
    """A dict of `scorer`s for ``cross_validate``: those named, or every measure."""
    return {name: scorer(name) for name in names or (*_SET_METRICS, "risk_coverage_area")}
