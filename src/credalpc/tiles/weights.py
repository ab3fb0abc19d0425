"""The M-step of sums and categorical leaves."""

from typing import Any

import numpy as np

from credalpc.arrays import Ints
from credalpc.engine.jit import jit
from credalpc.tiles.matrices import Reals
from credalpc.tiles.tile import total_of


@jit
def reweigh(
    tables: Ints, statistics: Reals, prior: Reals, strength: Any, kept: Any, weights: Reals, tiny: Any
) -> None:
    """Weights from their statistics, of which only the share ``kept`` then remains.

    Each table is a start, its units, their terms, and whether it has a row for each term instead of each unit.
    A unit that nothing reached gets its prior.
    """
    one, zero = np.float32(1), np.float32(0)
    for table in range(len(tables)):
        first, width, size = tables[table, 0], tables[table, 1], tables[table, 2]
        if not tables[table, 3]:
            for start in range(first, first + width * size, size):
                total = total_of(statistics, start, size)
                belief = strength if total + strength > tiny else one
                inverse = one / (total + belief)
                for i in range(size):
                    at = np.uint64(start + i)
                    count = statistics[at]
                    weights[at] = (count + belief * prior[at]) * inverse
                    statistics[at] = count * kept if count > tiny else zero
            continue
        totals = np.zeros(width, statistics.dtype)
        for start in range(first, first + width * size, width):
            for k in range(width):
                totals[k] += statistics[np.uint64(start + k)]
        for start in range(first, first + width * size, width):
            for k in range(width):
                at, belief = np.uint64(start + k), strength if totals[k] + strength > tiny else one
                count = statistics[at]
                weights[at] = (count + belief * prior[at]) / (totals[k] + belief)
                statistics[at] = count * kept if count > tiny else zero
