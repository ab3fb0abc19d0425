"""Which of the forest's kernels a program runs, and where they keep their numbers."""

import threading
from typing import Any, NamedTuple

import numpy as np

from credalpc.arrays import Floats
from credalpc.engine.frame import LEVEL, LOWER, ROWS, UPPER
from credalpc.engine.program import Builder, Slots, Value
from credalpc.engine.simd import LANES
from credalpc.engine.wide import widen
from credalpc.model.leaves.base import Site
from credalpc.model.leaves.forest import bounding, forks, pooling
from credalpc.model.leaves.forest.cells import PAIR
from credalpc.model.leaves.forest.evidence import Evidence
from credalpc.model.leaves.forest.nodes import CHILD, FEATURE, Weighted
from credalpc.model.leaves.forest.record import Forest
from credalpc.model.leaves.forest.sets import set_fields
from credalpc.model.leaves.forest.targets import descent_fields
from credalpc.model.leaves.forest.trunks import MOST_IN_GROUP
from credalpc.model.leaves.locating import Locator, locate
from credalpc.model.leaves.nested import FARTHEST, Asking, InnerSets

# The most words that a tile's forks keep from one pass to the next. Only what is used takes memory.
_TAPE = 6 << 20
# The floats in a batch of tiles, and the nodes of the trees whose forks are listed together.
_BATCH, _TOGETHER = 1 << 16, 1 << 15
# The most nodes for which each thread may keep what every trunk comes to at one level.
_FIXABLE = 1 << 19


class _Records(NamedTuple):
    """What the kernels read, and how much memory they need."""

    locator: Locator
    forest: Forest
    size: int


def _reach(forest: Weighted) -> Floats | None:
    """By how much the path to each node multiplies a row that settles every split on it; None if always 1."""
    partition = forest.partition
    reach, level = forest.weight * partition.survey.gain, partition.starts[:-1]
    reach[level] = 1.0
    if reach.min() > 1 - 1e-14 and reach.max() < 1 + 1e-14:
        return None
    while len(level := level[partition.nodes[level, FEATURE] >= 0]):
        reach[partition.children(level)] *= reach[level, np.newaxis]
        level = partition.children(level).ravel()
    return reach


def _one(builder: Builder) -> Slots:
    return builder.constant(1, lambda *_: (np.ones((1, 1)), np.zeros((1, 1))))


class ForestSteps:
    """Emits one forest into any number of programs, and keeps alive the records that they point to."""

    def __init__(self, forest: Weighted) -> None:
        self._forest, partition = forest, forest.partition
        self._depths = np.maximum.reduceat(partition.survey.depths, partition.starts[:-1])
        self._cost = 8 * int(self._depths.sum()) + 20 * len(self._depths)
        self._cache: dict[str, Any] = {}

    def _for_pooling(self, locator: Locator) -> tuple[Forest, dict[str, int]]:
        """A record, and the floats that each of its own parts of the memory takes."""
        forest, partition = self._forest, self._forest.partition
        nodes, certain = partition.nodes, forest.fields["certain"]
        kinds = np.where(certain >= 0, certain * LANES, ~np.arange(len(certain), dtype=np.int32))
        if (reach := _reach(forest)) is None:
            # Cells that share their probabilities have the same outcome, and most share a few.
            outcomes, reach = nodes[:, CHILD].astype(np.int64), np.ones(len(kinds))
        else:
            cells = nodes[:, FEATURE] < 0
            outcomes, kinds, reach = cells.cumsum() - 1, kinds[nodes[cells, CHILD]], reach[cells]
        record = Forest(**forest.fields, **descent_fields(forest, outcomes), outcomes=kinds, reach=reach)
        record.totals, locator.tile_size = locator.tile_size, locator.tile_size + record.classes * LANES
        locator.batch = max(_BATCH // locator.tile_size, 1)
        record.parts = np.append([1.0, 1.0], 1 / partition.survey.gain[partition.children(partition.splits)])
        record.most = int(np.diff(partition.starts[record.groups]).max()) + LANES
        return record, {"at_pour": pooling.POUR_PARTS * record.most}

    def _for_bounding(self, sets: InnerSets | None) -> tuple[Forest, dict[str, int]]:
        forest, partition, trees = self._forest, self._forest.partition, len(self._depths)
        if "descent" not in self._cache:
            self._cache["descent"] = descent_fields(forest, np.arange(len(partition.nodes)))
        record = Forest(**forest.fields, **self._cache["descent"], **set_fields(forest, sets))
        record.split_nodes, record.room = (
            partition.splits.astype(np.int32),
            min(_TAPE, 8 * LANES * len(partition.nodes)),
        )
        record.fixable = len(partition.nodes) * (len(partition.nodes) <= _FIXABLE)
        record.unfold, record.fold = forks.unfold.address, forks.fold.address
        record.together = min(max(_TOGETHER * trees // len(partition.nodes), 1), trees)
        sizes = np.diff(partition.starts[: -1 : record.together], append=len(partition.nodes))
        record.most = int(sizes.max()) + LANES
        return record, {
            "at_state": bounding.state_size(record.classes),
            "at_trees": trees * (bounding.TREE_VECTORS + record.classes) * LANES,
            "at_paths": (int(self._depths.sum()) + 3) * LANES * (record.link_size - 1),
            "at_forks": len(sizes) * LANES * forks.Forks.dtype.itemsize // 8,
            "at_fixed": 2 * record.fixable,
            "at_tape": record.room + LANES,
        }

    def _records(self, site: Site) -> _Records:
        cache, key = (
            self._cache if site.sets is None else site.sets.cache,
            "bounding" if site.pool is None else "pooling",
        )
        if key not in cache:
            locator = self._forest.partition.bins.locator(self._forest.partition.shifts)
            record, sizes = self._for_bounding(site.sets) if site.pool is None else self._for_pooling(locator)
            record.batch, record.tile_size, places = (
                locator.batch,
                locator.tile_size,
                MOST_IN_GROUP * LANES // 2,
            )
            end = record.batch * record.tile_size
            for name, size in {
                "at_targets": places,
                "at_queue": places * (self._depths.max() + 2),
                **sizes,
            }.items():
                setattr(record, name, end)
                end += -(-int(size) // 8) * 8
            # Another thread's program may already point to its own records.
            cache.setdefault(key, _Records(locator, record, end))
        records: _Records = cache[key]
        return records

    def _locate(self, site: Site, hidden: set[int]) -> tuple[Forest, dict[str, Any]]:
        """Find the rows' bins, and return the record with the fields that all further steps have."""
        locator, record, size = self._records(site)
        variables = [-1 if j in hidden else site.variables[j] for j in range(record.features)]
        memory = site.builder.memory(size)
        site.builder.step(
            locate, 0, data=variables, option=locator.address, memory=memory, cost=40 * len(variables)
        )
        return record, {"option": record.address, "memory": memory, "unit": site.unit}

    def emit(self, site: Site) -> Value:
        builder, operands = site.builder, site.categories or _one(site.builder)
        record, own = self._locate(site, set())
        if site.pool is None:
            builder.step(bounding.trace, 0, cost=self._cost // 4, **own)
            return self._ends(site, record, own, operands, [], 1)
        builder.step(pooling.pool, 0, reals=site.pool / site.pool.sum(), cost=self._cost // 2, **own)
        mean = builder.step(pooling.weigh_pool, 1, operands, **own) * record.trees
        return builder.value(mean, mean)

    def emit_question(self, site: Site, asking: Asking) -> Value:
        builder, operands = site.builder, site.categories or _one(site.builder)
        (record, own), last = self._locate(site, asking.soft), threading.local()

        def fill(query: Any, rows: Floats, levels: Floats) -> tuple[Floats, Floats]:
            """The evidence stays with the thread until its next tile, since the kernels read it in place."""
            known = last.evidence.weighings if getattr(last, "query", None) is query else {}
            known = {column: own for column, own in known.items() if column not in asking.soft}
            last.evidence = evidence = Evidence(self._forest, asking.question(query, rows), known)
            last.query, logs = (
                query,
                evidence.log_scale.clip(FARTHEST) if site.categories else evidence.log_scale,
            )
            numbers = np.zeros((2, len(rows), 2 + len(operands) * record.classes))
            numbers[0, :, 0] = evidence.address
            numbers[1, :, 0] = any(own.signed for own in evidence.weighings.values())
            numbers[:, :, 1], numbers[0, :, 2:] = (
                widen(1.0, logs),
                evidence.labels.swapaxes(1, 2).reshape(len(rows), -1),
            )
            return numbers[0], numbers[1]

        slots = builder.callback(2 + len(operands) * record.classes, fill, ROWS, ahead=False)
        channels = len(operands) if asking.split - {record.features} else 1
        builder.step(bounding.trace, 0, slots[:2], count=channels, cost=self._cost // 4, **own)
        return self._ends(site, record, own, operands, slots[2:], channels)

    def _ends(
        self, site: Site, record: Forest, own: dict[str, Any], operands: Slots, labels: Slots, channels: int
    ) -> Value:
        """Both ends of each tree, or only the lower one if the operands are the inputs."""
        builder, trees, classes = site.builder, record.trees, record.classes
        size = channels * classes * PAIR + forks.work_size(record.most, record.features, channels)
        own = own | {"stage": ROWS if site.unit < 0 else LEVEL, "stride": builder.memory(size)}
        builder.step(bounding.scale_trunks, 0, cost=self._cost // 16, **own)

        def emit_end(end: int) -> Slots:
            builder.step(
                bounding.set_gamble, 0, operands + labels, count=len(labels) // classes, end=end, **own
            )
            fields: dict[str, Any] = own | {"count": classes + 1, "end": end}
            builder.step(bounding.lower_forks, 0, operands, **fields)
            return builder.step(bounding.lower_trees, trees, operands, cost=trees * (classes + 4), **fields)

        lower = emit_end(LOWER)
        if builder.carries(operands[0]):
            return Value(lower, lower)
        return builder.value(lower, lower if site.unit < 0 else emit_end(UPPER))
