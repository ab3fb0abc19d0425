"""What the experiments record about a set of predictions."""

import numpy as np

import credalpc as cp

#: The thesis's grid of robustness thresholds.
THRESHOLDS = np.linspace(0, 0.5, 51)


def threshold_curves(correct, robustness):
    """The share of rows that reach each threshold, and the accuracy among them, or None if there are none."""
    kept = robustness >= THRESHOLDS[:, np.newaxis]
    return {
        "kept_curve": kept.mean(axis=1).tolist(),
        "accuracy_curve": [correct[rows].mean() if rows.any() else None for rows in kept],
    }


def accuracy_of_surer_half(correct, confidence):
    """The accuracy on the half of the rows with the highest confidence; ties are taken in random order."""
    coverage, risk, _ = cp.metrics.risk_coverage_curve(correct, confidence)
    return 1 - 2 * np.interp(0.5, np.append(0, coverage), np.append(0, risk * coverage))


def top_probability(probabilities):
    """The top probability less 1, added up from the other classes so that sure rows do not tie at 1.0."""
    return -np.sort(probabilities, axis=1)[:, :-1].sum(axis=1)


def outcome(correct, robustness):
    """The record of one classifier on one set of test rows."""
    return {
        "accuracy": correct.mean(),
        "surer_half": accuracy_of_surer_half(correct, robustness),
        "area": cp.metrics.risk_coverage_area(correct, robustness),
        **threshold_curves(correct, robustness),
    }
