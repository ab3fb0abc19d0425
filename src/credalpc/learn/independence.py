"""Groups of columns that look independent of each other on some rows."""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial

import numpy as np

from credalpc.arrays import Bools, Floats, Ints
from credalpc.engine.jit import jit

#: The random features of a column in the randomised dependence coefficient.
FEATURES = 4
#: The coefficient measures an effect's size, which more rows than this hardly change.
RDC_ROWS = 2000
#: The G-test cuts numbers into this many quantile bins, and pools categories beyond `LEVELS`.
BINS = 4
LEVELS = 32


def rdc_groups(
    cells: Floats,
    rows: Ints,
    columns: Ints,
    sizes: Ints,
    thresholds: Sequence[float],
    rng: np.random.Generator,
) -> list[Ints]:
    """Group the columns whose randomised dependence coefficient exceeds a threshold.

    The coefficient (Lopez-Paz, Hennig and Schölkopf 2013) is the largest canonical correlation between random
    features of two columns: sinusoids of a number's rank, or a random projection of a category's indicator.
    ``sizes`` holds the number of categories of each of ``columns``, and 0 for a number. The columns that
    one threshold leaves alone are grouped among themselves by the next.
    """
    if len(rows) > RDC_ROWS:
        rows = rng.choice(rows, RDC_ROWS, replace=False)
    ranks = 2 * len(rows)
    levels = _levels(cells, rows, columns, sizes, ranks, ranks)
    # One frequency from each band, so that no draw misses either the slow or the quick shapes.
    frequencies = np.pi * (np.arange(FEATURES) + rng.uniform(0.5, 1.0, FEATURES))
    waves = np.sin(np.outer(np.arange(ranks) / ranks, frequencies) + rng.uniform(0, np.pi, FEATURES))
    features = _whiten(levels, np.concatenate([waves, rng.normal(size=(sizes.max(), FEATURES))]))
    groups, alone = [], np.arange(len(columns))
    for threshold in thresholds:
        found = _components(alone, partial(_correlated, features, threshold))
        groups += [group for group in found if len(group) > 1]
        alone = np.array([group[0] for group in found if len(group) == 1], dtype=np.int64)
    return [columns[group] for group in (*groups, *alone[:, None])]


def g_test_groups(cells: Floats, rows: Ints, columns: Ints, sizes: Ints, significance: float) -> list[Ints]:
    """Group the columns whose independence a G-test rejects, each pair on the rows that hold both."""
    widths = np.where(sizes == 0, BINS, np.minimum(sizes, LEVELS))
    starts = np.concatenate([[0], np.cumsum(widths)])
    bits = _pack(_levels(cells, rows, columns, sizes, BINS, 0), starts)
    counts = np.arange(len(rows) + 1.0)
    x_log_x = counts * np.log(np.maximum(counts, 1))
    linked = partial(_associated, bits, starts, x_log_x, _critical_values(significance))
    return [columns[group] for group in _components(np.arange(len(columns)), linked)]


@lru_cache(maxsize=16)
def _critical_values(significance: float) -> Floats:
    """Return the G statistic that is just significant, by degrees of freedom."""
    from scipy.special import chdtri

    return np.concatenate([[np.inf], chdtri(np.arange(1, LEVELS**2), significance)])


def _components(remaining: Ints, linked: Callable[[int, Ints], Bools]) -> list[Ints]:
    """Find connected components, testing only the pairs that could still join two of them."""
    groups = []
    while len(remaining):
        members, remaining = [int(remaining[0])], remaining[1:]
        for member in members:
            if not len(remaining):
                break
            joins = linked(member, remaining)
            members.extend(remaining[joins].tolist())
            remaining = remaining[~joins]
        groups.append(np.array(sorted(members)))
    return groups


def _levels(cells: Floats, rows: Ints, columns: Ints, sizes: Ints, bins: int, first_category: int) -> Ints:
    """Return (columns, rows) codes: a number's quantile bin, a category's shifted code, or -1 if missing."""
    block = _transposed(cells, rows, columns)
    return _rank(block, np.argsort(block[sizes == 0], axis=1), sizes, bins, first_category)


@jit
def _transposed(cells: Floats, rows: Ints, columns: Ints) -> Floats:
    block = np.empty((len(columns), len(rows)))
    # A few rows at a time, so that reads and writes both stay within a few cache lines.
    for start in range(0, len(rows), 16):
        for j in range(len(columns)):
            for i in range(start, min(start + 16, len(rows))):
                block[j, i] = cells[rows[i], columns[j]]
    return block


@jit
def _rank(block: Floats, orders: Ints, sizes: Ints, bins: int, first_category: int) -> Ints:
    width, n = block.shape
    levels = np.empty((width, n), np.int64)
    number = 0
    for j in range(width):
        observed = 0
        for i in range(n):
            seen = block[j, i] == block[j, i]
            observed += seen
            levels[j, i] = first_category + int(block[j, i]) if seen else -1
        if sizes[j] > 0:
            continue
        start = 0
        for stop in range(1, observed + 1):
            if stop == observed or block[j, orders[number, stop]] != block[j, orders[number, start]]:
                # Equal values share their middle rank.
                level = (start + stop) * bins // (2 * observed)
                for i in range(start, stop):
                    levels[j, orders[number, i]] = level
                start = stop
        number += 1
    return levels


@jit
def _whiten(levels: Ints, basis: Floats) -> Floats:
    """Look up each cell's features, and make a column's orthonormal. Missing cells get zeros."""
    width, n = levels.shape
    # Feature 0 says whether the cell is observed. Being orthogonal to it centres the others.
    features = np.zeros((width, FEATURES + 1, n))
    for j in range(width):
        own = features[j]
        observed = 0
        for i in range(n):
            if levels[j, i] >= 0:
                observed += 1
                own[0, i] = 1.0
                for k in range(FEATURES):
                    own[k + 1, i] = basis[levels[j, i], k]
        for k in range(1, FEATURES + 1):
            for earlier in range(k):
                overlap = _dot(own[k], own[earlier]) / max(observed, 1)
                for i in range(n):
                    own[k, i] -= overlap * own[earlier, i]
            variance = _dot(own[k], own[k]) / max(observed, 1)
            # A column with few values has fewer directions than features. The rest is rounding error.
            factor = variance**-0.5 if variance > 1e-14 else 0.0
            for i in range(n):
                own[k, i] *= factor
    return features


@jit
def _dot(left: Floats, right: Floats) -> float:
    """Add up in four independent chains, since the compiler may not reorder one."""
    a = b = c = d = 0.0
    whole = len(left) // 4 * 4
    for i in range(0, whole, 4):
        a += left[i] * right[i]
        b += left[i + 1] * right[i + 1]
        c += left[i + 2] * right[i + 2]
        d += left[i + 3] * right[i + 3]
    for i in range(whole, len(left)):
        a += left[i] * right[i]
    return (a + b) + (c + d)


@jit
def _correlated(features: Floats, threshold: float, one: int, others: Ints) -> Bools:
    """Say of each other column whether a canonical correlation with ``one`` passes the threshold."""
    linked = np.zeros(len(others), np.bool_)
    cross, slack = np.empty((FEATURES, FEATURES)), np.empty((FEATURES, FEATURES))
    for position in range(len(others)):
        left, right = features[one], features[others[position]]
        both = _dot(left[0], right[0])
        if both < 2:
            continue
        for a in range(FEATURES):
            for b in range(FEATURES):
                cross[a, b] = _dot(left[a + 1], right[b + 1]) / both
        # Every singular value is below the threshold just if this matrix is positive definite.
        for a in range(FEATURES):
            for b in range(FEATURES):
                slack[a, b] = (threshold * threshold if a == b else 0.0) - _dot(cross[a], cross[b])
        for pivot in range(FEATURES):
            if slack[pivot, pivot] <= 0:
                linked[position] = True
                break
            for a in range(pivot + 1, FEATURES):
                for b in range(pivot + 1, FEATURES):
                    slack[a, b] -= slack[a, pivot] * slack[pivot, b] / slack[pivot, pivot]
    return linked


@jit
def _pack(levels: Ints, starts: Ints) -> Ints:
    """Return a bit set of rows for each level of each column."""
    width, n = levels.shape
    bits = np.zeros((starts[width], (n + 63) // 64), np.int64)
    for j in range(width):
        for i in range(n):
            if levels[j, i] >= 0:
                bits[starts[j] + levels[j, i] % LEVELS, i >> 6] |= 1 << (i & 63)
    return bits


@jit
def _common(left: Ints, right: Ints) -> int:
    """Count the bits that two sets share. The compiler turns this arithmetic into one instruction."""
    total = 0
    for i in range(len(left)):
        word = left[i] & right[i]
        word -= (word >> 1) & 0x5555555555555555
        word = (word & 0x3333333333333333) + ((word >> 2) & 0x3333333333333333)
        word = (word + (word >> 4)) & 0x0F0F0F0F0F0F0F0F
        total += ((word * 0x0101010101010101) >> 56) & 0xFF
    return total


@jit
def _associated(bits: Ints, starts: Ints, x_log_x: Floats, critical: Floats, one: int, others: Ints) -> Bools:
    """Say for each other column whether the G-test rejects its independence of ``one``."""
    linked = np.zeros(len(others), np.bool_)
    margin = np.zeros(LEVELS, np.int64)
    for position in range(len(others)):
        first, stop = starts[others[position]], starts[others[position] + 1]
        half, total, own_levels, other_levels = 0.0, 0, 0, 0
        for a in range(starts[one], starts[one + 1]):
            line = 0
            for b in range(first, stop):
                count = _common(bits[a], bits[b])
                half += x_log_x[count]
                line += count
                margin[b - first] += count
            half -= x_log_x[line]
            total += line
            own_levels += line > 0
        for b in range(stop - first):
            half -= x_log_x[margin[b]]
            other_levels += margin[b] > 0
            margin[b] = 0
        freedom = max(own_levels - 1, 0) * max(other_levels - 1, 0)
        linked[position] = 2 * (half + x_log_x[total]) > critical[freedom]
    return linked
