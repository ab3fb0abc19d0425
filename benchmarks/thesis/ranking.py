"""Whether robustness ranks errors better than the top probability does."""

import numpy as np
from sklearn.model_selection import train_test_split

import credalpc as cp
from benchmarks.thesis.measures import top_probability

FEW_ROWS = 100
#: The size of the noise and of the offsets, in deviations of the training rows.
SHIFT = 0.5
#: Kinds of robustness, as arguments of `Circuit.robustness`. The first is the thesis's.
KINDS = {"contamination": {}, "dirichlet": {"imprecision": "dirichlet"}, "leaves": {"leaves": True}}


def _test_sets(X, y, rng):
    """The test rows as they are, and after each kind of shift."""
    _, codes, counts = np.unique(y, return_inverse=True, return_counts=True)
    chances = (rng.dirichlet(np.ones(len(counts))) / counts)[codes]
    drawn = rng.choice(len(y), len(y), p=chances)
    return {
        "no shift": (X, y),
        "noise": (X + rng.normal(0, SHIFT, X.shape), y),
        "offsets": (X + rng.normal(0, SHIFT, X.shape[1]), y),
        "class shares": (X.iloc[drawn], y[drawn]),
    }


def areas(classifier, X, y, kinds=KINDS):
    """The error, and the area under the risk-coverage curve of each way to rank the same predictions."""
    circuit, probabilities = classifier.circuit_, classifier.predict_proba(X)
    circuit.n_jobs = 1
    correct = classifier.classes_[probabilities.argmax(axis=1)] == y
    scores = {"probability": top_probability(probabilities)}
    scores |= {kind: circuit.robustness(X, classifier.target_, **KINDS[kind]) for kind in kinds}
    return {
        "error": 1 - correct.mean(),
        **{name: cp.metrics.risk_coverage_area(correct, score) for name, score in scores.items()},
    }


def ranking(trial):
    """The three models and the default classifier, from all training rows and from a few, on each test set."""
    X, y, X_test, y_test = trial.scaled
    X_few, _, y_few, _ = train_test_split(X, y, train_size=FEW_ROWS, stratify=y, random_state=trial.seed)
    # At the thesis's settings so few rows would give trees with no split, and one step of Adam in each epoch.
    few = trial.fit_models(X_few, y_few, min_rows=15, batch_size=25)
    fitted = {
        "all rows": trial.models | {"default": trial.fit(X, y)},
        f"{FEW_ROWS} rows": few | {"default": trial.fit(X_few, y_few)},
    }
    test_sets = _test_sets(X_test, y_test, trial.generator())
    for training, models in fitted.items():
        for shift, rows in test_sets.items():
            for name, classifier in models.items():
                kinds = ["contamination"] if name == "default" else KINDS
                yield {"training": training, "shift": shift, "model": name, **areas(classifier, *rows, kinds)}
