"""The missing cells of rows under one multivariate normal, for EM, sampling and modes."""

import math

import numpy as np

from credalpc.arrays import Floats
from credalpc.engine.jit import jit
from credalpc.model.leaves.multivariate.mahalanobis import LEAST_PIVOT


@jit
def fill_gaps(gaps: Floats, precision: Floats, weights: Floats, log_sizes: Floats, scatter: Floats) -> None:
    """Fill the missing cells of centred rows with their conditional means.

    ``log_sizes`` goes from the whole covariance's log-determinant to that of the observed part, and ``scatter``
    gains the weighted conditional covariances.
    """
    width = len(precision)
    missing, pull, inverse = np.empty(width, np.int64), np.empty(width), np.empty((width, width))
    for row in range(len(gaps)):
        count = 0
        for j in range(width):
            if gaps[row, j] != gaps[row, j]:
                missing[count], gaps[row, j] = j, 0.0
                count += 1
        for a in range(count):
            total = 0.0
            for j in range(width):
                total -= precision[missing[a], j] * gaps[row, j]
            pull[a] = total
            for b in range(count):
                inverse[a, b] = precision[missing[a], missing[b]]
        # Gauss-Jordan in place: the conditional covariance inverts the precision's missing block.
        for a in range(count):
            pivot, inverse[a, a] = inverse[a, a], 1.0
            log_sizes[row] += math.log(pivot)
            for b in range(count):
                inverse[a, b] /= pivot
            for other in range(count):
                if other != a:
                    factor, inverse[other, a] = inverse[other, a], 0.0
                    for b in range(count):
                        inverse[other, b] -= factor * inverse[a, b]
        for a in range(count):
            for b in range(count):
                gaps[row, missing[a]] += inverse[a, b] * pull[b]
                scatter[missing[a], missing[b]] += weights[row] * inverse[a, b]


@jit
def fill_means(gaps: Floats, correlation: Floats) -> None:
    """The conditional means of `fill_gaps`, from a Cholesky factor of each row's observed part.

    That is slower where few cells are missing, but stays accurate where missing variables are nearly collinear.
    """
    width = len(correlation)
    seen, lower, pull = np.full(width + 1, -1), np.empty((width, width)), np.empty(width)
    for cells in gaps:
        count = 0
        for j in range(width):
            if cells[j] != cells[j]:
                continue
            # The factor of the row before serves as far as the same cells are observed.
            if seen[count] != j:
                seen[count], seen[count + 1] = j, -1
                for b in range(count + 1):
                    entry = correlation[j, seen[b]]
                    for c in range(b):
                        entry -= lower[count, c] * lower[b, c]
                    lower[count, b] = entry / lower[b, b] if b < count else math.sqrt(max(entry, LEAST_PIVOT))
            total = cells[j]
            for b in range(count):
                total -= lower[count, b] * pull[b]
            pull[count] = total / lower[count, count]
            count += 1
        for a in range(count - 1, -1, -1):
            pull[a] /= lower[a, a]
            for b in range(a):
                pull[b] -= lower[a, b] * pull[a]
        for j in range(width):
            if cells[j] != cells[j]:
                total = 0.0
                for a in range(count):
                    total += correlation[j, seen[a]] * pull[a]
                cells[j] = total
