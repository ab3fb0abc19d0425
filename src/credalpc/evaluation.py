"""A classifier's decisions on labelled rows, and what they add up to."""

import warnings
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from sklearn.base import clone
from sklearn.model_selection import StratifiedKFold
from sklearn.utils import _safe_indexing

from credalpc import metrics
from credalpc.arrays import Bools, Ints
from credalpc.data.labels import find_classes, label_array, label_codes
from credalpc.data.tables import as_table
from credalpc.errors import DataError, UnseenCategoryWarning
from credalpc.estimators.explain import Explanation, explain
from credalpc.train.data import Progress, silent

_WEAKEST = 10
_STEP = 1 << 15


@dataclass(frozen=True)
class Evaluation:
    """Decisions beside the truth.

    Attributes
    ----------
    decisions : data frame
        From `CredalClassifier.decide`, indexed by each row's position.
    truth : (n,) array
    epsilon : float or None
        The level in use, unless it varied between classes or folds.
    weakest : dict
        For the least robust rows, by position, why each is in doubt.
    """

    decisions: Any
    truth: NDArray[Any]
    classes: NDArray[Any]
    costs: Any
    epsilon: float | None
    weakest: dict[int, Explanation]

    @cached_property
    def correct(self) -> Bools:
        """Whether each row's prediction is right, deferred or not."""
        predicted = label_codes(self.decisions["prediction"], self.classes)
        return np.asarray(predicted == label_codes(self.truth, self.classes))

    @cached_property
    def decided(self) -> Bools:
        """Whether each row got a decision."""
        return np.asarray(self.decisions["reason"].isna())

    @cached_property
    def sets(self) -> Bools:
        """Each row's set, with a column for each class."""
        codes, distinct = pd.factorize(self.decisions["set"])
        table: Bools = np.array([[label in members for label in self.classes] for members in distinct])
        return table[np.asarray(codes, dtype=np.int64)]

    def confusion(self) -> tuple[NDArray[Any], Ints]:
        """The true labels, and counts for each: decided as each class, deferred as ambiguous, as novel."""
        labels, rows = find_classes(self.truth)
        deferrals = len(self.classes) + np.asarray(self.decisions["reason"] == "novel")
        columns = np.where(self.decided, self.sets.argmax(axis=1), deferrals)
        counts = np.zeros((len(labels), len(self.classes) + 2), dtype=np.int64)
        np.add.at(counts, (rows, columns), 1)
        return labels, counts

    def summary(self) -> dict[str, float | None]:
        """Every measure by name. One that has no rows to go on is None."""
        correct, decided, table = self.correct, self.decided, self.decisions
        values = {
            "rows": len(correct),
            "epsilon": self.epsilon,
            "accuracy": correct.mean(),
            "decided": decided.mean(),
            "decided_accuracy": correct[decided].mean() if decided.any() else None,
            "deferred_ambiguous": (table["reason"] == "ambiguous").mean(),
            "deferred_novel": (table["reason"] == "novel").mean(),
            "deferred_accuracy": None if decided.all() else correct[~decided].mean(),
            **metrics.set_metrics(self.truth, self.sets, self.classes),
            "risk_coverage_area": metrics.risk_coverage_area(correct, table["robustness"]),
            "risk_coverage_area_probability": metrics.risk_coverage_area(correct, table["probability"]),
        }
        if self.costs:
            values["mean_cost"] = metrics.mean_cost(self.truth, table["prediction"], self.costs)
        return {k: None if v is None or np.isnan(v) else np.asarray(v).item() for k, v in values.items()}


def _truth(X: Any, y: Any) -> NDArray[Any]:
    rows, truth = as_table(X).rows, label_array(y)
    if len(truth) != rows or not rows:
        raise DataError(f"there are {rows} rows and {len(truth)} labels")
    return truth


def evaluate(classifier: Any, X: Any, y: Any, *, progress: Progress = silent) -> Evaluation:
    """Run a fitted classifier on labelled rows that it has not seen. ``X`` is an array or a frame."""
    truth = _truth(X, y)
    parts = []
    for start in range(0, len(X), _STEP):
        progress("Deciding", start, len(X))
        parts.append(classifier.decide(_safe_indexing(X, slice(start, start + _STEP))))
    decisions = pd.concat(parts, ignore_index=True)
    rows = np.argsort(decisions["robustness"].to_numpy(), kind="stable")[:_WEAKEST]
    # These rows have had their warning.
    with warnings.catch_warnings(action="ignore", category=UnseenCategoryWarning):
        weakest = dict(zip(rows.tolist(), explain(classifier, _safe_indexing(X, rows)), strict=True))
    epsilon = None if np.ndim(classifier.epsilon_) else float(classifier.epsilon_)
    return Evaluation(decisions, truth, classifier.classes_, classifier.costs, epsilon, weakest)


def cross_evaluate(
    classifier: Any, X: Any, y: Any, folds: int = 5, *, seed: int = 0, progress: Progress = silent
) -> Evaluation:
    """Pool stratified folds, each decided by a copy of the classifier fitted on the other rows."""
    truth = _truth(X, y)
    classes, codes = find_classes(truth)
    if folds > (largest := np.bincount(codes).max()):
        raise DataError(f"{folds} folds are too many: the largest class has {largest:,} rows")
    splits = StratifiedKFold(folds, shuffle=True, random_state=seed).split(codes, codes)
    parts, weakest = [], []
    for fold, (training, held) in enumerate(splits):
        progress("Cross-validating", fold, folds)
        fitted = clone(classifier).fit(_safe_indexing(X, training), _safe_indexing(y, training))
        result = evaluate(fitted, _safe_indexing(X, held), truth[held])
        parts.append(result.decisions.set_axis(held))
        weakest += [(int(held[row]), why) for row, why in result.weakest.items()]
    weakest.sort(key=lambda entry: (entry[1].robustness, entry[0]))
    return Evaluation(
        pd.concat(parts).sort_index(), truth, classes, classifier.costs, None, dict(weakest[:_WEAKEST])
    )


#: For each measure that people are shown: its title and its format.
MEASURES = {
    "accuracy": ("accuracy, if every row is answered", ".1%"),
    "decided": ("rows decided", ".1%"),
    "decided_accuracy": ("accuracy on decided rows", ".1%"),
    "deferred_ambiguous": ("rows deferred as ambiguous", ".1%"),
    "deferred_novel": ("rows deferred as novel", ".1%"),
    "deferred_accuracy": ("accuracy on deferred rows, had they been answered", ".1%"),
    "mean_cost": ("mean cost, if every row is answered", ".3f"),
    "coverage": ("sets that hold the true class (coverage)", ".1%"),
    "set_size": ("mean number of classes in a set", ".2f"),
    "u65": ("u65 utility of the sets", ".3f"),
    "risk_coverage_area": ("area under the risk-coverage curve, by robustness", ".4f"),
    "risk_coverage_area_probability": ("area under the risk-coverage curve, by probability", ".4f"),
}


def readable(summary: dict[str, float | None]) -> dict[str, tuple[str, str]]:
    """The title and the formatted value of each of the `MEASURES` that has a value."""
    return {
        name: (title, format(summary[name], style))
        for name, (title, style) in MEASURES.items()
        if summary.get(name) is not None
    }
