"""A forest's splits, laid out for `trunks.descend`."""

from typing import Any

import numpy as np

from credalpc.arrays import Ints
from credalpc.engine.simd import LANES
from credalpc.model.leaves.binned import Codes
from credalpc.model.leaves.forest.nodes import FEATURE, Weighted
from credalpc.model.leaves.forest.trunks import MOST_IN_GROUP, SPLIT_FIELDS

# The nodes in a group of trees, which fit a core's own cache beside a batch of tiles.
_GROUP = 1 << 15
# A split in a crown costs about as much as one lane's step, so it pays once a tile sends it a row.
_CROWN_SHARE = 1 / LANES
_CROWN_CATEGORIES = 32


def _crown_nodes(forest: Weighted) -> Ints:
    """The splits that enough of the training rows reached, in rising order."""
    partition, found = forest.partition, [np.empty(0, dtype=np.int64)]
    # The last entry serves the cells.
    fits = np.append((partition.shuffled < 0) | (partition.bins.sizes <= _CROWN_CATEGORIES), False)
    level, shares = partition.starts[:-1], np.ones(len(partition.starts) - 1)
    while (kept := fits[partition.nodes[level, FEATURE]] & (shares >= _CROWN_SHARE)).any():
        found.append(level[kept])
        counts = forest.count[forest.partition.children(level[kept])] + 0.5
        shares = (shares[kept, np.newaxis] * counts / counts.sum(axis=1, keepdims=True)).ravel()
        level = forest.partition.children(level[kept]).ravel()
    return np.sort(np.concatenate(found))


def _splits(forest: Weighted, targets: Codes, nodes: Ints) -> Codes:
    """Some splits as `trunks` reads them."""
    table = np.empty((len(nodes), SPLIT_FIELDS), dtype=np.int32)
    table[:, :3] = forest.partition.nodes.take(nodes, axis=0)
    table[:, 0] *= LANES
    table[:, 3], table[:, 2] = targets[table[:, 2] + 1], targets[table[:, 2]]
    return table


def _crowns(forest: Weighted, targets: Codes, nodes: Ints) -> Codes:
    partition, bits = forest.partition, np.zeros(len(nodes), dtype=np.int64)
    feature, threshold, _ = partition.nodes[nodes].T
    trees, starts = np.searchsorted(partition.starts, nodes, "right") - 1, partition.shuffled[feature]
    sizes = np.where(starts >= 0, partition.bins.sizes[feature], 0)
    for category in range(sizes.max(initial=0)):
        own = np.flatnonzero(sizes > category)
        code = starts[own] + category
        bits[own] |= (partition.positions[trees[own], code] > threshold[own]).astype(np.int64) << (
            31 - code % 32
        )
    table = np.column_stack([_splits(forest, targets, nodes), targets[nodes], bits]).astype(np.int32)
    table[starts >= 0, 1] = np.iinfo(np.int32).max
    return table


def _groups(starts: Ints) -> Ints:
    """The first tree of each group, then the number of trees."""
    firsts = [0]
    for tree, stop in enumerate(starts[2:].tolist(), 1):
        if tree - firsts[-1] == MOST_IN_GROUP or stop - starts[firsts[-1]] > _GROUP:
            firsts.append(tree)
    return np.array([*firsts, len(starts) - 1])


def descent_fields(forest: Weighted, outcomes: Ints) -> dict[str, Any]:
    """The fields of a `record.Forest` with which a trunk ends at its cell's entry in ``outcomes``."""
    starts, splits, crowns = forest.partition.starts, forest.partition.splits, _crown_nodes(forest)
    targets = (-2 - outcomes).astype(np.int32)
    targets[splits] = SPLIT_FIELDS * np.arange(len(splits))
    return {
        "crowns": _crowns(forest, targets, crowns),
        "crown_starts": np.searchsorted(crowns, starts),
        "splits": _splits(forest, targets, splits),
        "roots": targets[starts[:-1]],
        "groups": _groups(starts),
    }
