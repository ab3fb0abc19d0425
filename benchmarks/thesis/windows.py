"""Section 5.2 of the thesis: soft evidence on numbers.

The thesis's window is as many of *each leaf's* deviations wide. That is no function of the variable, so the
library has no such evidence, and it is built here from a leaf of our own. The thesis's code also takes a
difference of two cdfs, which is 0 far above the mean, and measures the robustness of the class that was
predicted *without* the window. The experiment removes these three one at a time.
"""

import numpy as np
from scipy.special import log_ndtr, ndtr

import credalpc as cp
from benchmarks.thesis.measures import outcome

WIDTHS = (2, 4, 6)
#: The first step of the thesis's grid.
NEAR_ZERO = 0.01
#: A leaf in Python is far slower than a compiled one, so only so many test rows are used.
_TEST_ROWS = 1000

NONE = "no window"
AS_PUBLISHED = "per leaf, as in the thesis"
TRUE_TAILS = "per leaf, true tails"
OWN_CLASS = "per leaf, own class"
PER_VARIABLE = "per variable"
READINGS = (AS_PUBLISHED, TRUE_TAILS, OWN_CLASS, PER_VARIABLE)


def cdf_difference(z, width):
    """The log-probability of a window around z, as the thesis works it out."""
    with np.errstate(divide="ignore"):
        return np.log(ndtr(z + width / 2) - ndtr(z - width / 2))


def log_window(z, width):
    """The same, mirrored into the lower tail and in logarithms, so that it never cancels."""
    near = log_ndtr(width / 2 - abs(z))
    return near + np.log1p(-np.exp(log_ndtr(-width / 2 - abs(z)) - near))


class WindowedGaussians(cp.Leaf):
    """A product of Gaussians, each of which weighs an observed cell by ``exp(weigh(z))`` of its z-score."""

    def __init__(self, gaussians, weigh):
        super().__init__([leaf.variables[0] for leaf in gaussians], gaussians[0].width)
        self.means = np.column_stack([leaf.mean for leaf in gaussians])
        self.stds = np.column_stack([leaf.std for leaf in gaussians])
        self.weigh = weigh

    def expectation(self, rows, terms, epsilon):
        logs = self.weigh((rows[:, np.newaxis] - self.means) / self.stds)
        return cp.LeafBounds(1.0, 1.0, np.nansum(logs, axis=2))


def with_leaf_windows(circuit, weigh):
    """A circuit with the same sums, in which all Gaussians weigh their cells by ``weigh``."""
    root = circuit.root()
    stack, seen = [root], set()
    while stack:
        node = stack.pop()
        gaussians = [child for child in node.children if isinstance(child, cp.Gaussian)]
        if gaussians and isinstance(node, cp.Product):
            # Each leaf is a call into Python, so a product's Gaussians share one.
            others = [child for child in node.children if child not in gaussians]
            node.children = [*others, WindowedGaussians(gaussians, weigh)]
        else:
            node.children = [
                WindowedGaussians([child], weigh) if child in gaussians else child for child in node.children
            ]
        stack += set(node.children) - seen
        seen.update(node.children)
    windowed = cp.Circuit(root, circuit.variables)
    windowed.n_jobs = 1
    return windowed


def _per_leaf(classifier, X, width, log_mass):
    """Predictions and their robustness under the thesis's window."""
    circuit = with_leaf_windows(classifier.circuit_, lambda z: log_mass(z, width))
    predicted = classifier.classes_[circuit.predict_proba(X, classifier.target_).argmax(axis=1)]
    return predicted, circuit.robustness(X, classifier.target_)


def _readings(classifier, X, width, plain):
    """For each reading, the class under the window, the class that is scored, and the robustness of that."""
    for reading, log_mass in ((AS_PUBLISHED, cdf_difference), (TRUE_TAILS, log_window)):
        predicted, robustness = _per_leaf(classifier, X, width, log_mass)
        # A class that is not the most probable one survives no imprecision at all.
        yield reading, predicted, plain, np.where(predicted == plain, robustness, 0.0)
    yield OWN_CLASS, predicted, predicted, robustness
    soft = dict.fromkeys(X.columns, cp.Window(width))
    predicted = classifier.predict(X, soft=soft)
    yield PER_VARIABLE, predicted, predicted, classifier.robustness(X, soft=soft)


def _record(correct, robustness, changed):
    near_zero = robustness < NEAR_ZERO
    return {
        **outcome(correct, robustness),
        "near_zero": near_zero.mean(),
        "near_zero_and_wrong": (near_zero & ~correct).mean(),
        "changed": changed.mean(),
    }


def windows(trial):
    """Each model without a window, and under each reading of each width."""
    X, y = (part[:_TEST_ROWS] for part in trial.scaled[2:])
    for name, classifier in trial.models.items():
        plain = classifier.predict(X)
        record = _record(plain == y, classifier.robustness(X), np.zeros(len(y)))
        yield {"model": name, "reading": NONE, "width": 0, **record}
        for width in WIDTHS:
            for reading, predicted, scored, robustness in _readings(classifier, X, width, plain):
                record = _record(scored == y, robustness, predicted != plain)
                yield {"model": name, "reading": reading, "width": width, **record}
