"""The experiments that section 6.2.2 of the thesis leaves to later work."""

import itertools

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss

import credalpc as cp
from benchmarks import tables
from benchmarks.thesis.measures import accuracy_of_surer_half, top_probability

CATEGORY_TABLES = ("kr-vs-kp", "phishing", "dna")
#: The share of test cells that are redrawn at random, and the share of each cell that soft evidence spreads.
NOISES, SPREADS = (0.0, 0.2), (0.0, 0.1, 0.2, 0.4)

SIGNED_EPSILON, _QUERIES, _BUDGET = 0.05, 6, 500
_TRAINING_IMAGES, _TEST_IMAGES = 5000, 1000


def _spread(count, share):
    """Soft evidence that leaves ``1 - share`` on a cell's category and shares the rest among all of them."""
    return cp.Soft((1 - share) * np.eye(count) + share / count)


def discrete(trial):
    """A CD-Tree on clean and on corrupted categories, read at face value and as soft evidence."""
    X, y, X_test, y_test = trial.raw
    X, X_test = (pd.DataFrame(tables.as_codes(part), columns=X.columns) for part in (X, X_test))
    structure = cp.PerClass(cp.LearnSPN(min_rows=200))
    classifier = trial.fit(X, y, structure=structure, categorical_features="all")
    circuit, rng = classifier.circuit_, trial.generator()
    categories = {name: circuit.categories(name) for name in circuit.variables if name != classifier.target_}
    redrawn = pd.DataFrame({name: rng.choice(values, len(X_test)) for name, values in categories.items()})
    chances = rng.random(redrawn.shape)
    for noise, share in itertools.product(NOISES, SPREADS):
        rows = X_test[list(categories)].mask(chances < noise, redrawn)
        soft = {name: _spread(len(values), share) for name, values in categories.items()} if share else None
        probabilities = classifier.predict_proba(rows, soft=soft)
        correct = classifier.classes_[probabilities.argmax(axis=1)] == y_test
        yield {
            "noise": noise,
            "spread": share,
            "accuracy": correct.mean(),
            "log_loss": log_loss(y_test, probabilities, labels=classifier.classes_),
            "area": cp.metrics.risk_coverage_area(correct, classifier.robustness(rows, soft=soft)),
        }


def signed(trial):
    """Bounds on the mean product of two to four centred columns, and whether the test rows agree on its sign."""
    X, y, X_test, _ = trial.scaled
    # The thesis's DAG will not do: its shared sums mostly have one term, and it is trained on the class alone.
    dag = cp.PerClass(cp.RatSPN(depth=2, repetitions=1, units=2, layer="tucker"))
    models = {"tree": trial.models["CD-Tree"], "DAG": trial.fit(X, y, structure=dag, training=cp.EM(20))}
    rng = trial.generator()
    queries = [rng.choice(X.columns, count, replace=False) for count in (2, 3, 4) for _ in range(_QUERIES)]
    for name, classifier in models.items():
        credal = classifier.circuit_.credal(cp.Contamination(SIGNED_EPSILON))
        for columns in queries:
            factors = dict.fromkeys(columns, cp.Moment(1))
            quick, branched = credal.expectation(factors), credal.expectation(factors, exact=_BUDGET)
            observed = X_test[columns].prod(axis=1).mean()
            yield {
                "model": name,
                "factors": len(columns),
                "exact": quick.exact,
                "exact_by_branching": branched.exact,
                # Against what members attain, so that the excess is never understated.
                "excess": (quick.upper - quick.lower) / (branched.inner_upper - branched.inner_lower) - 1,
                "sign_known": bool(branched.lower * branched.upper > 0),
                "sign_right": bool(classifier.circuit_.expectation(factors) * observed > 0),
            }


def _halved(images):
    """Images of half the side, each pixel the mean of four in one of four shades, as flat rows."""
    count, height, width = images.shape
    means = images.reshape(count, height // 2, 2, width // 2, 2).mean(axis=(2, 4))
    return (means.reshape(count, -1) // 64).astype(np.uint8)


def _some(X, y, count, rng):
    chosen = rng.permutation(len(y))[:count]
    return X[chosen], y[chosen]


def images(trial):
    """A Poon-Domingos circuit for each digit, on test images as they are and moved two pixels to the right."""
    rng = trial.generator()
    with np.load(trial.folder / "mnist.npz") as data:
        X, y = _some(data["x_train"], data["y_train"], _TRAINING_IMAGES, rng)
        X_test, y_test = _some(data["x_test"], data["y_test"], _TEST_IMAGES, rng)
    structure = cp.PerClass(cp.PoonDomingos(units=8, pieces=2))
    classifier = trial.fit(_halved(X), y, structure=structure, training=cp.EM(5, batch_size=128))
    for shift, pixels in (("no shift", 0), ("moved", 2)):
        rows = _halved(np.roll(X_test, pixels, axis=2))
        probabilities, robustness = classifier.predict_proba(rows), classifier.robustness(rows)
        correct = classifier.classes_[probabilities.argmax(axis=1)] == y_test
        yield {
            "shift": shift,
            "nodes": classifier.circuit_.stats()["nodes"],
            "accuracy": correct.mean(),
            "surer_half": accuracy_of_surer_half(correct, robustness),
            "median_robustness": np.median(robustness),
            "contamination": cp.metrics.risk_coverage_area(correct, robustness),
            "probability": cp.metrics.risk_coverage_area(correct, top_probability(probabilities)),
        }
