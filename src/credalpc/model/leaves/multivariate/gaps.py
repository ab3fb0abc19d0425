"""The missing cells of rows under one multivariate normal, for EM, sampling and modes."""

import math

import numpy as np

from credalpc.arrays import Floats
from credalpc.engine.jit import jit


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


def filled(gaps: Floats, precision: Floats) -> Floats:
    """A copy of centred rows with their conditional means in the missing cells."""
    rows, none = np.array(gaps, order="C"), np.zeros((2, len(gaps)))
    fill_gaps(rows, precision, none[0], none[1], np.zeros(precision.shape))
    return rows
