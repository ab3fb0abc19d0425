"""Reach a classifier through scikit-learn's pipelines and searches."""

from typing import Any


def unwrap(model: Any, X: Any, method: str) -> tuple[Any, Any]:
    """Return the fitted estimator inside ``model`` that has ``method``, and ``X`` as it arrives there.

    Pipelines, searches and frozen estimators may be nested in any order.
    """
    while not hasattr(model, method):
        if hasattr(model, "best_estimator_"):
            model = model.best_estimator_
        elif hasattr(model, "steps"):
            for _, step in model.steps[:-1]:
                # "passthrough" has no transform, nor have the resamplers that act only in fit.
                X = step.transform(X) if hasattr(step, "transform") else X
            model = model.steps[-1][1]
        else:
            raise ValueError(
                f"{type(model).__name__} has no {method}: pass a fitted CredalClassifier, "
                "or a fitted pipeline or search that ends in one"
            )
    return model, X
