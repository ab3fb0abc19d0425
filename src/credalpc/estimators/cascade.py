"""Ask several classifiers in turn, until one is robust enough."""

from collections.abc import Iterator, Sequence
from numbers import Real
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.utils import _safe_indexing, get_tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.validation import check_is_fitted

from credalpc.arrays import Bools, Floats, Ints
from credalpc.data.labels import label_codes
from credalpc.data.tables import as_array, as_table
from credalpc.wrappers import unwrap


def _last_stage_has_probabilities(cascade: "Cascade") -> bool:
    return hasattr(getattr(cascade, "stages_", cascade.stages)[-1], "predict_proba")


class Cascade(ClassifierMixin, BaseEstimator):
    """A hierarchy of classifiers, in which each passes on the rows that it is unsure of.

    After Conaty, Martínez del Rincon and de Campos, "A hierarchy of sum-product networks using robustness"
    (2019). A stage also passes on the rows that it finds novel, since those can look very robust.

    Parameters
    ----------
    stages : list of classifiers
        Each is a `CredalClassifier`, or a pipeline or search that ends in one. The last answers whatever
        reaches it, and may be any scikit-learn classifier. Searches reach their parameters as
        ``stages__0__epsilon``. Wrap a fitted stage in ``FrozenEstimator`` to keep it as it is.
    thresholds : float, list of floats, or None
        The robustness that each stage but the last must exceed to answer a row. None means that a stage
        answers where its own set has one class.

    Attributes
    ----------
    stages_ : list
        The fitted stages.
    classes_ : array
    """

    def __init__(
        self, stages: Sequence[Any], thresholds: float | Sequence[float | None] | None = None
    ) -> None:
        self.stages = stages
        self.thresholds = thresholds

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The parameters, with those of stage 0 as ``stages__0__name``."""
        params: dict[str, Any] = super().get_params(deep=False)
        if deep and isinstance(self.stages, list | tuple):
            for index, stage in enumerate(self.stages):
                inner = stage.get_params() if hasattr(stage, "get_params") else {}
                params |= {f"stages__{index}__{name}": value for name, value in inner.items()}
        return params

    def set_params(self, **params: Any) -> Self:
        """Set parameters, named as in `get_params`."""
        nested = {key: params.pop(key) for key in list(params) if key.startswith("stages__")}
        super().set_params(**params)
        for key, value in nested.items():
            index, _, name = key.removeprefix("stages__").partition("__")
            if not name or not index.isdigit() or int(index) >= len(self.stages):
                raise ValueError(f"Invalid parameter {key!r}: write a stage's own as stages__0__epsilon")
            self.stages[int(index)].set_params(**{name: value})
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = all(get_tags(stage).input_tags.allow_nan for stage in self.stages)
        return tags

    @property
    def n_features_in_(self) -> int:
        """The number of training columns."""
        return int(self.stages_[0].n_features_in_)

    @property
    def feature_names_in_(self) -> Any:
        """The names of the training columns, if they had names."""
        return self.stages_[0].feature_names_in_

    def fit(self, X: Any, y: Any) -> Self:
        """Fit a copy of every stage on all the rows."""
        if not isinstance(self.stages, list | tuple) or not self.stages:
            raise ValueError(f"stages must be a list of at least one classifier, not {self.stages!r}")
        self._thresholds()
        stages = []
        for stage in self.stages:
            stages.append(clone(stage).fit(X, y))
            if len(stages) < len(self.stages):
                unwrap(stages[-1], _take(X, np.arange(1)), "robustness")
            if not np.array_equal(stages[-1].classes_, stages[0].classes_):
                raise ValueError(f"stage {len(stages) - 1} has other classes than stage 0")
        self.stages_, self.classes_ = stages, stages[0].classes_
        return self

    def _thresholds(self) -> list[Any]:
        count, given = len(self.stages) - 1, self.thresholds
        levels = list(given) if isinstance(given, list | tuple | np.ndarray) else [given] * count
        if len(levels) != count or not all(
            t is None or (isinstance(t, Real) and 0 <= float(t) <= 1) for t in levels
        ):
            raise ValueError(
                f"thresholds must be None, a number in [0, 1] or {count} of those, not {given!r}"
            )
        return levels

    def _route(self, X: Any) -> Iterator[tuple[int, Ints, Any]]:
        """Yield each stage that answers some rows, their positions, and those rows."""
        waiting = np.arange(as_table(X).rows)
        for index, threshold in enumerate(self._thresholds()):
            if not len(waiting):
                return
            classifier, arriving = unwrap(self.stages_[index], X, "robustness")
            if threshold is None:
                sure = classifier.predict_set(arriving).sum(axis=1) == 1
            else:
                sure = classifier.robustness(arriving) > threshold
            sure &= ~classifier.is_novel(arriving)
            if sure.any():
                yield index, waiting[sure], _take(X, np.flatnonzero(sure))
            waiting, X = waiting[~sure], _take(X, np.flatnonzero(~sure))
        if len(waiting):
            yield len(self.stages_) - 1, waiting, X

    def _count(self, X: Any) -> int:
        check_is_fitted(self, "stages_")
        return as_table(X).rows

    def answered_by(self, X: Any) -> Ints:
        """The position of the stage that answers each row."""
        out = np.empty(self._count(X), dtype=np.int64)
        for index, positions, _ in self._route(X):
            out[positions] = index
        return out

    def predict(self, X: Any) -> NDArray[Any]:
        """The class given by the stage that answers each row."""
        out = np.empty(self._count(X), dtype=self.classes_.dtype)
        for index, positions, rows in self._route(X):
            out[positions] = self.stages_[index].predict(rows)
        return out

    @available_if(_last_stage_has_probabilities)  # type: ignore[untyped-decorator]
    def predict_proba(self, X: Any) -> Floats:
        """The class probabilities of the stage that answers each row."""
        out = np.empty((self._count(X), len(self.classes_)))
        for index, positions, rows in self._route(X):
            out[positions] = self.stages_[index].predict_proba(rows)
        return out

    def predict_set(self, X: Any) -> Bools:
        """One class for each row, or the last stage's set where that stage is a `CredalClassifier`."""
        out = np.zeros((self._count(X), len(self.classes_)), dtype=bool)
        for index, positions, rows in self._route(X):
            stage = self.stages_[index]
            if index == len(self.stages_) - 1 and hasattr(stage, "predict_set"):
                out[positions] = stage.predict_set(rows)
            else:
                out[positions, label_codes(stage.predict(rows), self.classes_)] = True
        return out


def _take(X: Any, positions: Ints) -> Any:
    if isinstance(X, dict):
        return {name: as_array(cells)[positions] for name, cells in X.items()}
    return _safe_indexing(X if isinstance(X, list) or hasattr(X, "columns") else as_array(X), positions)
