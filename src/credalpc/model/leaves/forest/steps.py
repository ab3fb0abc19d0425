"""Which of the forest's kernels a program runs, and where they keep their numbers."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from credalpc.arrays import Floats, Ints
from credalpc.engine.frame import LEVEL, LOWER, ROWS, UPPER
from credalpc.engine.program import Slots, Value
from credalpc.engine.simd import LANES
from credalpc.model.leaves.base import Site
from credalpc.model.leaves.binned import Codes
from credalpc.model.leaves.forest import bounding, pooling, walking
from credalpc.model.leaves.forest.nodes import CHILD, FEATURE, Weighted

# The most nodes that a tile's forks keep from one pass to the next, at four bytes each.
_TAPE = 1 << 22
# The floats in a batch of tiles and the nodes in a group of trees: together they fit a core's own cache.
_BATCH, _GROUP = 1 << 16, 1 << 15
# A split in a crown costs about as much as one lane's step, so it pays once a tile sends it a row.
_CROWN_SHARE = 1 / LANES
_CROWN_CATEGORIES = 32


def _children(forest: Weighted, splits: Ints) -> Ints:
    return np.asarray(forest.partition.nodes[splits, CHILD, np.newaxis] + np.arange(2))


def _levels(forest: Weighted) -> Iterator[Ints]:
    """The splits, depth by depth."""
    level = forest.partition.starts[:-1]
    while len(level := level[forest.partition.nodes[level, FEATURE] >= 0]):
        yield level
        level = _children(forest, level).ravel()


def _reach(forest: Weighted) -> Floats | None:
    """By how much the path to each node multiplies a row that settles every split on it; None if always 1."""
    reach = forest.weight * forest.partition.survey.gain
    reach[forest.partition.starts[:-1]] = 1.0
    if reach.min() > 1 - 1e-14 and reach.max() < 1 + 1e-14:
        return None
    for level in _levels(forest):
        reach[_children(forest, level)] *= reach[level, np.newaxis]
    return reach


def _crown_nodes(forest: Weighted) -> Ints:
    """The splits that enough of the training rows reached, in rising order."""
    partition, found = forest.partition, [np.empty(0, dtype=np.int64)]
    # The last entry serves the cells.
    fits = np.append((partition.shuffled < 0) | (partition.bins.sizes <= _CROWN_CATEGORIES), False)
    level, shares = partition.starts[:-1], np.ones(len(partition.starts) - 1)
    while (kept := fits[partition.nodes[level, FEATURE]] & (shares >= _CROWN_SHARE)).any():
        found.append(level[kept])
        counts = forest.count[_children(forest, level[kept])] + 0.5
        shares = (shares[kept, np.newaxis] * counts / counts.sum(axis=1, keepdims=True)).ravel()
        level = _children(forest, level[kept]).ravel()
    return np.sort(np.concatenate(found))


def _splits(forest: Weighted, targets: Codes, nodes: Ints) -> Codes:
    """Some splits as `pooling` reads them."""
    table = np.empty((len(nodes), pooling.SPLIT_FIELDS), dtype=np.int32)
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
        if tree - firsts[-1] == pooling.MOST_IN_GROUP or stop - starts[firsts[-1]] > _GROUP:
            firsts.append(tree)
    return np.array([*firsts, len(starts) - 1])


class ForestSteps:
    """Emits one forest into any number of programs, and keeps alive the records that they point to."""

    def __init__(self, forest: Weighted) -> None:
        self._forest, self._depths = forest, forest.partition.survey.depths
        self._records: dict[tuple[bool, bool], tuple[walking.Forest, int]] = {}

    def _shared(self) -> walking.Forest:
        forest, partition, bins = self._forest, self._forest.partition, self._forest.partition.bins
        certain = (forest.classes.max(axis=1) == 1) & (np.count_nonzero(forest.classes, axis=1) == 1)
        return walking.Forest(
            trees=len(self._depths),
            features=len(bins.variables),
            classes=forest.classes.shape[1],
            categories=partition.positions.shape[1],
            probabilities=forest.classes,
            certain=np.where(certain, forest.classes.argmax(axis=1), -1).astype(np.int32),
            weight=forest.weight,
            count=forest.count,
            gain=partition.survey.gain,
            inverse=partition.survey.inverse,
            batch=1,
            tile_size=walking.DENSITY_SIZE + (len(bins.variables) + 1) * LANES // 2,
            **{name: getattr(partition, name) for name in ("starts", "nodes", "positions", "shuffled")},
            **{name: getattr(bins, name) for name in ("offsets", "edges", "tails", "log_densities")},
        )

    def _for_pooling(self, record: walking.Forest) -> dict[str, int]:
        """Complete a record, and return the floats that each of its own parts of the memory takes."""
        forest, starts, nodes = self._forest, self._forest.partition.starts, self._forest.partition.nodes
        splits, cells = np.flatnonzero(nodes[:, FEATURE] >= 0), np.flatnonzero(nodes[:, FEATURE] < 0)
        kinds = np.where(
            record.certain >= 0, record.certain * LANES, ~np.arange(len(record.certain), dtype=np.int32)
        )
        targets, rows = np.empty(len(nodes), dtype=np.int32), nodes[cells, CHILD]
        targets[splits] = pooling.SPLIT_FIELDS * np.arange(len(splits))
        if (reach := _reach(forest)) is None:
            # Cells that share their probabilities have the same outcome, and most share a few.
            targets[cells], record.outcomes, record.reach = -2 - rows, kinds, np.ones(len(kinds))
        else:
            targets[cells], record.outcomes, record.reach = (
                -2 - np.arange(len(cells)),
                kinds[rows],
                reach[cells],
            )
        crowns = _crown_nodes(forest)
        record.crowns, record.crown_starts = _crowns(forest, targets, crowns), np.searchsorted(crowns, starts)
        record.splits, record.roots = _splits(forest, targets, splits), targets[starts[:-1]]
        record.groups, places = _groups(starts), pooling.MOST_IN_GROUP * LANES
        record.totals, record.tile_size = record.tile_size, record.tile_size + record.classes * LANES
        record.batch = max(_BATCH // record.tile_size, 1)
        return {
            "at_values": (int(self._depths.max()) + 2) * pooling.SHELF,
            "at_targets": places // 2,
            "at_queue": places * (int(self._depths.max()) + 1) // 2,
            "at_positions": record.features * (LANES + 1),
        }

    def _for_bounding(self, record: walking.Forest, counting: bool) -> dict[str, int]:
        partition, trees = self._forest.partition, record.trees
        record.counting, record.room = int(counting), min(_TAPE, LANES * len(partition.nodes))
        return {
            "at_gamble": (2 * record.classes + 5) * LANES,
            "at_trees": trees * (bounding.TREE_VECTORS + record.classes) * LANES,
            "at_depths": trees // 2 + 1,
            "at_forks": trees * bounding.FORK_FIELDS * LANES // 2,
            "at_paths": (int(self._depths.sum()) + 1) * LANES << counting,
            "at_values": 2 * partition.largest,
            "at_tape": (record.room + partition.largest) // 2 + 2,
        }

    def _record(self, pooled: bool, counting: bool) -> tuple[walking.Forest, int]:
        """What the kernels read, and how much memory they need."""
        if (pooled, counting) not in self._records:
            record, end = self._shared(), 0
            sizes = self._for_pooling(record) if pooled else self._for_bounding(record, counting)
            for name, size in {
                "at_lanes": 3 * LANES,
                "at_tiles": record.batch * record.tile_size,
                **sizes,
            }.items():
                setattr(record, name, end)
                end += -(-size // 8) * 8
            # Another thread's program may already point to its own record.
            self._records.setdefault((pooled, counting), (record, end))
        return self._records[pooled, counting]

    def emit(self, site: Site) -> Value:
        """Both ends of each tree, or only the lower one if the class carries the inputs."""
        builder = site.builder
        record, size = self._record(site.pool is not None, site.counting)
        trees, classes, features = record.trees, record.classes, record.features
        operands = site.categories or builder.constant(1, lambda *_: (np.ones((1, 1)), np.zeros((1, 1))))
        own: dict[str, Any] = {"option": record.address, "memory": builder.memory(size), "unit": site.unit}
        walk = 8 * int(self._depths.sum()) + 20 * trees
        builder.step(walking.locate, 0, data=site.variables[:features], cost=40 * features, **own)
        if site.pool is not None:
            builder.step(pooling.pool, 0, reals=site.pool / site.pool.sum(), cost=walk // 2, **own)
            mean = builder.step(pooling.weigh_pool, 1, operands, **own) * trees
            return builder.value(mean, mean)
        stage = ROWS if site.unit < 0 else LEVEL
        builder.step(bounding.trace, 0, cost=walk // 4, **own)
        builder.step(bounding.scale_trunks, 0, stage=stage, cost=walk // 16, **own)

        def emit_end(end: int) -> Slots:
            for kernel in (bounding.set_gamble, bounding.lower_forks):
                builder.step(kernel, 0, operands, stage=stage, end=end, **own)
            cost = trees * (classes + 4)
            return builder.step(bounding.lower_trees, trees, operands, stage=stage, end=end, cost=cost, **own)

        lower = emit_end(LOWER)
        if builder.carries(operands[0]):
            return Value(lower, lower)
        return builder.value(lower, lower if site.unit < 0 else emit_end(UPPER))
