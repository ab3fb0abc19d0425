"""Splitting rows in two, by EM on a mixture of two fully factorised distributions."""

import math
from typing import NamedTuple

import numpy as np

from credalpc.arrays import Floats, Ints
from credalpc.engine.jit import jit
from credalpc.train.marginals import Marginals

#: EM sees at most this many rows; the rest are only assigned.
EM_ROWS = 4000
STARTS = 3
ITERATIONS = 30
#: EM stops when a step gains less than this share of what all steps have gained.
TOLERANCE = 3e-3
#: The rows' worth of belief that each component gives to the distribution of all rows.
STRENGTH = 2.0


class Bisection(NamedTuple):
    """The log-odds of each row being in the second cluster, and the mixture's gain in log-likelihood."""

    log_odds: Floats
    gain: float


def bisect(
    cells: Floats, rows: Ints, columns: Ints, marginals: Marginals, rng: np.random.Generator
) -> Bisection:
    """Fit two clusters to rows whose distribution is ``marginals``. Missing cells are marginalised."""
    sizes = marginals.sizes[columns]
    numeric, categorical = columns[sizes == 0], columns[sizes > 0]
    numbers, floors = _numbers(cells, rows, numeric, marginals.mean, marginals.variance, marginals.floor)
    starts, shares, modes = _slots(marginals.shares, marginals.offsets, categorical)
    ends, entries = _unusual_cells(cells, rows, categorical, starts, modes)
    everything = np.arange(len(rows))
    sample = everything if len(rows) <= EM_ROWS else np.sort(rng.choice(len(rows), EM_ROWS, replace=False))

    # The log-odds are a quadratic in each number plus a term for each category. They start as a random cut,
    # of which one number allows only one.
    tries = STARTS if len(columns) > 1 else 1
    quadratics, terms = np.zeros((tries, 3, len(numeric))), rng.normal(size=(tries, len(shares)))
    quadratics[:, 1] = rng.normal(size=(tries, len(numeric)))
    fits = [
        _em(numbers, floors, ends, entries, starts, shares, modes, sample, quadratics[start], terms[start])
        for start in range(tries)
    ]
    # Starts often reach the same clusters in either order. Rounding must not choose between them.
    enough = max(gain for _, gain in fits) - 1e-3
    best = next((start for start, (_, gain) in enumerate(fits) if gain >= enough), 0)
    bias, gain = fits[best]
    log_odds = _log_odds(numbers, ends, entries, everything, quadratics[best], terms[best], bias)
    return Bisection(log_odds, gain * len(rows) / len(sample))


@jit
def _numbers(
    cells: Floats, rows: Ints, columns: Ints, mean: Floats, variance: Floats, floor: Floats
) -> tuple[Floats, Floats]:
    """Return the numbers and their variance floors, in units that make each column standard normal."""
    numbers, floors = np.zeros((len(rows), len(columns))), np.zeros(len(columns))
    for j in range(len(columns)):
        floors[j] = floor[columns[j]] / variance[columns[j]]
    for i in range(len(rows)):
        for j in range(len(columns)):
            numbers[i, j] = (cells[rows[i], columns[j]] - mean[columns[j]]) / math.sqrt(variance[columns[j]])
    return numbers, floors


@jit
def _slots(shares: Floats, offsets: Ints, columns: Ints) -> tuple[Ints, Floats, Ints]:
    """Give each column a slot per category and a last one for missing cells; find its likeliest slot."""
    starts, modes = np.zeros(len(columns) + 1, np.int64), np.zeros(len(columns), np.int64)
    own = np.zeros(len(shares) + len(columns))
    for j in range(len(columns)):
        first, size = offsets[columns[j]], offsets[columns[j] + 1] - offsets[columns[j]]
        starts[j + 1], modes[j] = starts[j] + size + 1, starts[j]
        for k in range(size):
            own[starts[j] + k] = shares[first + k]
            if shares[first + k] > own[modes[j]]:
                modes[j] = starts[j] + k
    return starts, own[: starts[len(columns)]], modes


@jit
def _unusual_cells(cells: Floats, rows: Ints, columns: Ints, starts: Ints, modes: Ints) -> tuple[Ints, Ints]:
    """List each row's slots other than the likeliest, which is all that EM needs to visit."""
    ends, entries = np.zeros(len(rows) + 1, np.int64), np.empty(len(rows) * len(columns) + 1, np.int64)
    used = 0
    for i in range(len(rows)):
        for j in range(len(columns)):
            value = cells[rows[i], columns[j]]
            slot = starts[j] + int(value) if value == value else starts[j + 1] - 1
            entries[used] = slot
            used += slot != modes[j]
        ends[i + 1] = used
    return ends, entries


@jit
def _log_odds(
    numbers: Floats, ends: Ints, entries: Ints, sample: Ints, quadratics: Floats, terms: Floats, bias: float
) -> Floats:
    log_odds = np.zeros(len(sample))
    for position in range(len(sample)):
        row, total = sample[position], bias
        for j in range(numbers.shape[1]):
            value = numbers[row, j]
            if value == value:
                total += quadratics[0, j] + value * (quadratics[1, j] + value * quadratics[2, j])
        for entry in range(ends[row], ends[row + 1]):
            total += terms[entries[entry]]
        log_odds[position] = total
    return log_odds


@jit
def _statistics(
    numbers: Floats, ends: Ints, entries: Ints, sample: Ints, second: Floats, slots: int
) -> tuple[Floats, Floats, Floats]:
    """Return, for both clusters, their rows, the moments of their numbers and the tallies of their slots."""
    mass, moments, tallies = np.zeros(2), np.zeros((6, numbers.shape[1])), np.zeros((2, slots))
    for position in range(len(sample)):
        row = sample[position]
        for side in range(2):
            weight = second[position] if side else 1 - second[position]
            if weight < 1e-12:
                continue
            mass[side] += weight
            for j in range(numbers.shape[1]):
                seen = numbers[row, j] == numbers[row, j]
                value = numbers[row, j] if seen else 0.0
                moments[3 * side, j] += weight * seen
                moments[3 * side + 1, j] += weight * value
                moments[3 * side + 2, j] += weight * value * value
            for entry in range(ends[row], ends[row + 1]):
                tallies[side, entries[entry]] += weight
    return mass, moments, tallies


@jit
def _fit_numbers(moments: Floats, floors: Floats, quadratics: Floats) -> float:
    """Set the quadratics. Return the gain in log-likelihood if the first cluster had to explain all rows."""
    gain = 0.0
    for j in range(len(floors)):
        for power in range(3):
            quadratics[power, j] = 0.0
        for side in range(2):
            count = moments[3 * side, j] + STRENGTH
            mean = moments[3 * side + 1, j] / count
            variance = max((moments[3 * side + 2, j] + STRENGTH) / count - mean * mean, floors[j])
            # The log-density's coefficients, less those of the standard normal that fits all rows.
            own = (
                -0.5 * (math.log(variance) + mean * mean / variance),
                mean / variance,
                0.5 - 0.5 / variance,
            )
            for power in range(3):
                quadratics[power, j] += own[power] if side else -own[power]
                if side == 0:
                    gain += own[power] * (moments[power, j] + moments[3 + power, j])
    return gain


@jit
def _fit_categories(
    mass: Floats, tallies: Floats, starts: Ints, shares: Floats, modes: Ints, terms: Floats
) -> tuple[float, float]:
    """Set the terms. Return the log-odds of the likeliest slots, and the gain as `_fit_numbers` does."""
    bias = gain = 0.0
    for j in range(len(modes)):
        missing = starts[j + 1] - 1
        for side in range(2):
            rest = mass[side]
            for slot in range(starts[j], missing + 1):
                rest -= tallies[side, slot]
            tallies[side, modes[j]] = max(rest, 0.0)
        for slot in range(starts[j], missing):
            prior = STRENGTH * shares[slot]
            first = (tallies[0, slot] + prior) / (mass[0] - tallies[0, missing] + STRENGTH)
            second = (tallies[1, slot] + prior) / (mass[1] - tallies[1, missing] + STRENGTH)
            terms[slot] = math.log(second / first)
            gain += (tallies[0, slot] + tallies[1, slot]) * math.log(first / shares[slot])
        terms[missing] = 0.0
        usual = terms[modes[j]]
        bias += usual
        for slot in range(starts[j], missing + 1):
            terms[slot] -= usual
    return bias, gain


@jit
def _em(
    numbers: Floats,
    floors: Floats,
    ends: Ints,
    entries: Ints,
    starts: Ints,
    shares: Floats,
    modes: Ints,
    sample: Ints,
    quadratics: Floats,
    terms: Floats,
) -> tuple[float, float]:
    """Start from the cut that the coefficients give, and improve them in place. Return bias and gain."""
    bias = gain = middle = 0.0
    second = _log_odds(numbers, ends, entries, sample, quadratics, terms, bias)
    for value in second:
        middle += value / len(sample)
    for position in range(len(sample)):
        second[position] = second[position] > middle + 1e-6
    for iteration in range(ITERATIONS):
        previous = gain
        mass, moments, tallies = _statistics(numbers, ends, entries, sample, second, len(terms))
        bias, gain = _fit_categories(mass, tallies, starts, shares, modes, terms)
        bias += math.log((mass[1] + 0.5) / (mass[0] + 0.5))
        gain += _fit_numbers(moments, floors, quadratics)
        gain += len(sample) * math.log((mass[0] + 0.5) / (len(sample) + 1))
        log_odds = _log_odds(numbers, ends, entries, sample, quadratics, terms, bias)
        for position in range(len(sample)):
            odds = math.exp(-abs(log_odds[position]))
            gain += max(log_odds[position], 0.0) + math.log(1 + odds)
            second[position] = (1.0 if log_odds[position] > 0 else odds) / (1 + odds)
        if iteration >= 4 and gain - previous < TOLERANCE * gain:
            break
    return bias, gain
