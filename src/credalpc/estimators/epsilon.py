"""The level of imprecision whose sets score best on held-out rows."""

import numpy as np

from credalpc.arrays import Floats, Ints
from credalpc.data.rows import Rows
from credalpc.queries.classes import ClassQueries
from credalpc.train.data import TrainingSet

#: How many rows and pairs of a row and a class are searched, and how much work that may be.
_MOST_ROWS, _MOST_PAIRS, _MOST_WORK = 4_000, 40_000, 10_000_000_000
_CANDIDATES = 200
#: The width of the smoothing, as a share of the candidates.
_SMOOTHING = 0.03


def choose_epsilon(
    folds: list[tuple[ClassQueries, Ints]], data: TrainingSet, costs: Floats | None, rng: np.random.Generator
) -> float:
    """`best_epsilon` on a sample of the rows that each fold's circuit never saw."""
    total, classes = sum(len(rows) for _, rows in folds), len(data.variables[-1].categories)
    if not total:
        return 0.0
    affordable = max(100, _MOST_WORK // (classes**2 * max(folds[0][0].comparison_cost(), 1)))
    share = min(total, _MOST_ROWS, max(300, _MOST_PAIRS // classes), affordable) / total
    entry, used = [], []
    for done, (queries, rows) in enumerate(folds):
        data.progress("Choosing epsilon", done, len(folds))
        used.append(rng.choice(rows, int(np.ceil(share * len(rows))), replace=False))
        entry.append(queries.entry_levels(Rows.of(data.values[used[-1]])))
    data.progress("Choosing epsilon", len(folds), len(folds))
    return best_epsilon(np.vstack(entry), data.values[np.concatenate(used), -1].astype(np.int64), costs)


def set_losses(entry: Floats, truth: Ints, costs: Floats | None) -> tuple[Floats, Floats]:
    """Each row's entry levels in order, and its loss once that many classes are in its set.

    Without costs the loss is 1 - u65. With them it is the mean cost of the set's classes, discounted by the
    same factor, 1 - 0.6 / size, where the set holds the true class. That is linear in the costs, so the sets
    that pay lie around the probability at which two decisions cost the same.
    """
    classes = entry.shape[1]
    regrets = 1 - np.eye(classes) if costs is None else costs - costs.min(axis=1, keepdims=True)
    order = np.argsort(entry, axis=1, kind="stable")
    sizes = np.arange(1, classes + 1)
    covered = np.cumsum(order == truth[:, None], axis=1)
    mean_regret = np.cumsum(regrets[truth[:, None], order], axis=1) / sizes
    return np.take_along_axis(entry, order, axis=1), mean_regret * (1 - 0.6 * covered / sizes)


def best_epsilon(entry: Floats, truth: Ints, costs: Floats | None) -> float:
    """The epsilon with the highest u65, given the level (n, C) at which each class enters each row's set."""
    levels, losses = set_losses(entry, truth, costs)
    changes, at = np.diff(losses, axis=1).ravel(), levels[:, 1:].ravel()
    seconds = np.unique(levels[:, 1:2][levels[:, 1:2] <= 1])
    if not len(seconds):
        return 0.0
    # Candidates lie between rows, never on one, where rounding would decide that row's set.
    between = (np.append(0.0, seconds[:-1]) + seconds) / 2
    candidates = between[np.linspace(0, len(between) - 1, min(_CANDIDATES, len(between))).astype(np.int64)]
    order = np.argsort(at, kind="stable")
    curve = np.append(0.0, np.cumsum(changes[order]))[np.searchsorted(at[order], candidates, "right")]
    return float(candidates[_smoothed_minimum(curve)])


def _smoothed_minimum(curve: Floats) -> int:
    """Where a random walk with drift is lowest, less swayed by single rows than its own minimum."""
    steps = np.arange(len(curve))
    # Near the start, where few rows are deferred, a wide window would hide a short descent.
    widths = np.minimum(_SMOOTHING * len(curve), steps / 3) + 1e-9
    weights = np.exp(-0.5 * np.minimum(((steps - steps[:, None]) / widths[:, None]) ** 2, 100))
    return int(np.argmin((weights * curve).sum(axis=1) / weights.sum(axis=1)))
