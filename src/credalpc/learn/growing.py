"""Growing one randomised tree on ranks.

Each node draws a few features and a few thresholds for each, and keeps the cut that gains most information.
Nothing is sorted. A node's rows stay grouped by class, so a cut is scored by counting within each group,
which vectorises.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from credalpc.arrays import Floats, Ints
from credalpc.engine.jit import jit
from credalpc.engine.kernel import inline
from credalpc.learn.binning import MISSING, BinnedTable, Ranks
from credalpc.model.leaves.forest.nodes import shuffled_sizes

Indices = NDArray[np.int32]
State = NDArray[np.uint64]

#: A larger node chooses its cut on a sample of about this many rows.
_SAMPLE = 1024
#: The rows' worth of doubt about a category's class shares, which decides how much trees vary its position.
_ORDER_PRIOR = 2.0


class Tree(NamedTuple):
    """Nodes with parents before children.

    Attributes
    ----------
    feature, threshold : (nodes,) arrays
        A position up to the threshold goes left. The feature is -1 at a cell.
    child : (nodes,) array
        The left child; the right one follows it.
    counts : (nodes, classes) array
    positions : (bins,) array
        The position of every bin of every feature. Only categories are ever out of their own order.
    gains : (d,) array
        The information that each feature's cuts gained, in nats summed over rows.
    """

    feature: Indices
    threshold: Indices
    child: Indices
    counts: Indices
    positions: Indices
    gains: Floats


@dataclass(frozen=True, eq=False)
class Grower:
    """What all trees on one table share."""

    table: BinnedTable

    @cached_property
    def _rows(self) -> Indices:
        return np.argsort(self.table.labels, kind="stable").astype(np.int32)

    @cached_property
    def _x_log_x(self) -> Floats:
        counts = np.arange(len(self.table.labels) + 1.0)
        return np.asarray(counts * np.log(np.maximum(counts, 1)))

    @cached_property
    def _reordered(self) -> NDArray[np.bool_]:
        """The features whose bins each tree puts in an order of its own."""
        return shuffled_sizes(self.table.bins) > 0

    @cached_property
    def _own_order(self) -> Indices:
        bins = self.table.bins
        return (np.arange(bins.offsets[-1]) - np.repeat(bins.offsets[:-1], bins.sizes)).astype(np.int32)

    @cached_property
    def _category_counts(self) -> tuple[Ints, Ints, Floats]:
        """For each category that is reordered: its flat index, its feature, and its rows in each class."""
        table, sizes = self.table, self.table.bins.sizes
        tallies = []
        for j in np.flatnonzero(self._reordered):
            seen = table.ranks[j] != MISSING
            pairs = table.ranks[j, seen].astype(np.int64) * table.classes + table.labels[seen]
            tallies.append(np.bincount(pairs, minlength=sizes[j] * table.classes).reshape(sizes[j], -1))
        slots = np.flatnonzero(np.repeat(self._reordered, sizes))
        return slots, np.repeat(np.arange(len(sizes)), sizes)[slots], np.vstack(tallies).astype(np.float64)

    def _positions(self, rng: np.random.Generator) -> Indices:
        """Order each feature's categories by a noisy mean of random scores given to the classes."""
        if not self._reordered.any():
            return self._own_order
        slots, features, tallies = self._category_counts
        scores, shares = rng.standard_normal(self.table.classes), tallies.sum(axis=0) / max(tallies.sum(), 1)
        scores -= shares @ scores
        scores /= np.sqrt(shares @ scores**2) + 1e-12
        rows = tallies.sum(axis=1) + _ORDER_PRIOR
        means = tallies @ scores / rows + rng.standard_normal(len(rows)) / np.sqrt(rows)
        positions = self._own_order.copy()
        positions[slots[np.lexsort((means, features))]] = self._own_order[slots]
        return positions

    def grow(
        self, features: int, thresholds: int, min_rows: int, share: float, rng: np.random.Generator
    ) -> Tree:
        """Grow a tree on a random share of the rows, trying so many features and thresholds at each node."""
        table, positions = self.table, self._positions(rng)
        rows = self._rows[rng.random(len(self._rows)) < share] if share < 1 else self._rows.copy()
        rows = rows if len(rows) else self._rows.copy()
        nodes = np.empty((4, 2 * len(rows)), dtype=np.int32)
        counts = np.empty((2 * len(rows), table.classes), dtype=np.int32)
        counts[0] = np.bincount(table.labels[rows], minlength=table.classes)
        gains = np.zeros(len(table.ranks))
        used = _grow(
            table.ranks,
            np.where(self._reordered, table.bins.offsets[:-1], -1),
            positions,
            rows,
            features,
            thresholds,
            min_rows,
            self._x_log_x,
            rng.integers(2**63, size=1, dtype=np.uint64),
            nodes,
            counts,
            gains,
        )
        feature, threshold, child = nodes[:3, :used].copy()
        return Tree(feature, threshold, child, counts[:used].copy(), positions, gains)


@inline
def _below(state: State, limit: int) -> int:
    """A random whole number below the limit, from the top bits of a 64-bit congruential generator."""
    state[0] = state[0] * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
    return int(np.int64(((state[0] >> np.uint64(32)) * np.uint64(limit)) >> np.uint64(32)))


@inline
def _gather(ranks: Ranks, feature: int, start: int, positions: Indices, rows: Indices, cells: Ranks) -> None:
    """Copy a feature's positions for some rows. ``start`` locates its categories' order, if it has one."""
    for i in range(len(rows)):
        cells[i] = ranks[feature, np.uint32(rows[i])]
    if start >= 0:
        for i in range(len(rows)):
            if cells[i] != MISSING:
                cells[i] = min(positions[np.uint64(start + cells[i])], MISSING - 1)


@inline
def _count(cells: Ranks, start: int, stop: int, threshold: int) -> int:
    # The casts keep the vector lanes narrow.
    total, limit = np.int32(0), np.uint16(threshold)
    for i in range(np.uint64(start), np.uint64(stop)):
        total = np.int32(total + np.int32(cells[i] <= limit))
    return int(total)


@inline
def _best_cut(
    cells: Ranks, ends: Ints, groups: int, seen: Ints, thresholds: int, x_log_x: Floats, state: State
) -> tuple[float, int]:
    """The gain and threshold of the best of some random cuts. The threshold is -1 if the cells are all alike.

    Class g has the cells ``ends[g]:ends[g + 1]``. Missing cells count for neither side.
    """
    size, lowest, after_highest, largest = ends[groups], np.uint16(MISSING), np.uint16(0), np.uint16(0)
    for i in range(size):
        lowest, largest = min(lowest, cells[i]), max(largest, cells[i])
        # A missing cell wraps round to 0.
        after_highest = max(after_highest, np.uint16(cells[i] + np.uint16(1)))
    low, high = int(np.int64(lowest)), int(np.int64(after_highest)) - 1
    if high <= low:
        return 0.0, -1
    total, before = 0, 0.0
    for g in range(groups):
        seen[g] = ends[g + 1] - ends[g]
        if largest == MISSING:
            seen[g] = _count(cells, ends[g], ends[g + 1], high)
        total += seen[g]
        before += x_log_x[seen[g]]
    best, chosen = -1.0, -1
    for attempt in range(min(thresholds, high - low)):
        threshold = low + (attempt if high - low <= thresholds else _below(state, high - low))
        if 1 < thresholds < high - low:
            # Cutting between two of the rows spends the attempts where the rows are.
            a, b = int(np.int64(cells[_below(state, size)])), int(np.int64(cells[_below(state, size)]))
            if a != b and max(a, b) != MISSING:
                threshold = min(a, b) + _below(state, abs(a - b))
        left, after = 0, 0.0
        for g in range(groups):
            count = _count(cells, ends[g], ends[g + 1], threshold)
            left += count
            after += x_log_x[count] + x_log_x[seen[g] - count]
        gain = after - x_log_x[left] - x_log_x[total - left] - before + x_log_x[total]
        if gain > best:
            best, chosen = gain, threshold
    return best, chosen


@inline
def _sample(rows: Indices, counts: Indices, step: int, state: State, sample: Indices, ends: Ints) -> int:
    """Take one row in every ``step`` of each class, note where the classes end, and return their number."""
    groups, start = 0, 0
    for count in counts:
        taken = ends[groups]
        if step == 1:
            taken += count
        elif count:
            for i in range(start + _below(state, min(step, count)), start + count, step):
                sample[taken] = rows[i]
                taken += 1
        if count:
            groups, start = groups + 1, start + count
            ends[groups] = taken
    return groups


@inline
def _partition(
    rows: Indices,
    cells: Ranks,
    threshold: int,
    counts: Indices,
    node: int,
    child: int,
    spare: Indices,
    state: State,
) -> int:
    """Move the left child's rows to the front, keeping their order, and return how many they are."""
    below, seen = _count(cells, 0, len(rows), threshold), _count(cells, 0, len(rows), MISSING - 1)
    left, right = 0, 0
    for label in range(counts.shape[1]):
        before = left
        for i in range(left + right, left + right + counts[node, label]):
            row, goes_left = rows[i], cells[i] <= threshold
            if cells[i] == MISSING:
                goes_left = _below(state, seen) < below
            rows[np.uint64(left)] = spare[np.uint64(right)] = row
            left, right = left + goes_left, right + 1 - goes_left
        counts[child, label] = left - before
        counts[child + 1, label] = counts[node, label] - counts[child, label]
    for i in range(right):
        rows[np.uint64(left + i)] = spare[i]
    return left


@jit
def _grow(
    ranks: Ranks,
    starts: Ints,
    positions: Indices,
    rows: Indices,
    features: int,
    thresholds: int,
    min_rows: int,
    x_log_x: Floats,
    state: State,
    nodes: Indices,
    counts: Indices,
    gains: Floats,
) -> int:
    """Fill in each node's feature, threshold, child and first row, depth first. Return the number of nodes."""
    width, classes = len(starts), counts.shape[1]
    cells, spare = np.empty(len(rows), np.uint16), np.empty(len(rows), np.int32)
    pending = np.empty(len(rows) + 1, np.int32)
    order, ends, seen = (
        np.empty(width, np.int64),
        np.empty(classes + 1, np.int64),
        np.empty(classes, np.int64),
    )
    for j in range(width):
        order[j] = j
    nodes[3, 0] = pending[0] = ends[0] = 0
    used, waiting, exhaustive = 1, 1, False
    while waiting:
        waiting -= 1
        node, size, largest = int(np.int64(pending[waiting])), 0, 0
        nodes[0, node], nodes[1, node], nodes[2, node] = -1, 0, 0
        for label in range(classes):
            size, largest = size + counts[node, label], max(largest, counts[node, label])
        if size < min_rows or largest == size:
            continue
        own = rows[nodes[3, node] : nodes[3, node] + size]
        step = 1 if exhaustive else max(1, size // _SAMPLE)
        groups = _sample(own, counts[node], step, state, spare, ends)
        sample = own if step == 1 else spare[: ends[groups]]
        best, feature, threshold, tried = -1.0, -1, 0, 0
        for k in range(width):
            other = k + _below(state, width - k)
            order[k], order[other] = order[other], order[k]
            _gather(ranks, order[k], starts[order[k]], positions, sample, cells)
            gain, cut = _best_cut(cells, ends, groups, seen, thresholds, x_log_x, state)
            if cut >= 0 and gain > best:
                best, feature, threshold = gain, order[k], cut
            tried += cut >= 0
            if tried == features:
                break
        # A sample may miss the few rows that differ, so such a node is tried again in full.
        exhaustive = feature < 0 and step > 1
        if feature < 0:
            waiting += exhaustive
            continue
        _gather(ranks, feature, starts[feature], positions, own, cells)
        left = _partition(own, cells, threshold, counts, node, used, spare, state)
        gains[feature] += max(best, 0.0) * step
        nodes[0, node], nodes[1, node], nodes[2, node] = feature, threshold, used
        nodes[3, used], nodes[3, used + 1] = nodes[3, node], nodes[3, node] + left
        pending[waiting], pending[waiting + 1] = used + 1, used
        used, waiting = used + 2, waiting + 2
    return used
