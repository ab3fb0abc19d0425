"""Which of the forest's kernels a program runs, and where they keep their numbers."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from credalpc.arrays import Floats
from credalpc.engine.frame import LEVEL, LOWER, ROWS, UPPER
from credalpc.engine.program import Slots, Value
from credalpc.engine.simd import LANES
from credalpc.model.leaves.base import Site
from credalpc.model.leaves.forest import kernels
from credalpc.model.leaves.forest.nodes import CHILD, FEATURE, Partition

# The most nodes that a tile's forks keep from one pass to the next, at four bytes each.
_TAPE = 1 << 22


@dataclass(frozen=True, eq=False)
class Weighted:
    """A partition with the weights of its sums.

    Attributes
    ----------
    weight : (nodes,) array
        Of the branch into each node, and 1 at a root.
    count : (nodes,) array
    classes : (rows, classes) array
        Without a class variable, one row that holds a 1.
    """

    partition: Partition
    weight: Floats
    count: Floats
    classes: Floats

    @cached_property
    def reach(self) -> Floats:
        """For a row with a value at every split on the way, the factor by which each node's path multiplies."""
        nodes, gain = self.partition.nodes, self.partition.survey.gain
        reach, level = np.ones(len(nodes)), self.partition.starts[:-1]
        while len(level := level[nodes[level, FEATURE] >= 0]):
            above, level = reach[level].repeat(2), (nodes[level, CHILD, np.newaxis] + np.arange(2)).ravel()
            reach[level] = above * self.weight[level] * gain[level]
        return reach

    @cached_property
    def _records(self) -> dict[tuple[bool, bool], tuple[kernels.Forest, int]]:
        return {}

    def _sizes(self, pooled: bool, counting: bool, room: int) -> dict[str, int]:
        """The floats that each part of the memory takes."""
        partition, classes = self.partition, self.classes.shape[1]
        trees, depths = len(partition.starts) - 1, partition.survey.depths
        sizes = {
            "at_lanes": 2 * LANES,
            "at_codes": len(partition.shuffled) * LANES // 2,
            "at_density": 2 * LANES,
            "at_gamble": (2 * classes + 4) * LANES,
            "at_values": 2 * partition.largest + 2,
            "at_tape": (room + partition.largest) // 2 + 2,
        }
        if not pooled:
            sizes["at_trees"] = trees * (kernels.TREE_VECTORS + classes) * LANES
            sizes["at_depths"] = trees // 2 + 1
            sizes["at_forks"] = trees * kernels.FORK_FIELDS * LANES // 2
            sizes["at_paths"] = (int(depths.sum()) + 1) * LANES << counting
        return sizes

    def record(self, pooled: bool, counting: bool) -> tuple[kernels.Forest, int]:
        """What the kernels read, and how much memory they need."""
        if (pooled, counting) not in self._records:
            partition, bins = self.partition, self.partition.bins
            certain = (self.classes.max(axis=1) == 1) & (np.count_nonzero(self.classes, axis=1) == 1)
            record = kernels.Forest(
                trees=len(partition.starts) - 1,
                features=len(bins.variables),
                classes=self.classes.shape[1],
                categories=partition.positions.shape[1],
                probabilities=self.classes,
                certain=np.where(certain, self.classes.argmax(axis=1), -1).astype(np.int32),
                counting=int(counting),
                room=0 if pooled else min(_TAPE, LANES * len(partition.nodes)),
                **{name: getattr(partition, name) for name in ("starts", "nodes", "positions", "shuffled")},
                **{name: getattr(bins, name) for name in ("offsets", "edges", "tails", "log_densities")},
                **{name: getattr(partition.survey, name) for name in ("gain", "inverse")},
                **{name: getattr(self, name) for name in ("weight", "count", "reach")[: 2 + pooled]},
            )
            end = 0
            # The codes follow the lanes, whose spare room serves as the codes of the feature -1.
            for name, size in self._sizes(pooled, counting, record.room).items():
                setattr(record, name, end)
                end += -(-size // 8) * 8
            # Programs point into the record, so another thread's must not be replaced.
            self._records.setdefault((pooled, counting), (record, end))
        return self._records[pooled, counting]

    def emit(self, site: Site) -> Value:
        """Both ends of each tree, or only the lower one if the class carries the inputs."""
        builder, pooled = site.builder, site.pool is not None
        record, size = self.record(pooled, site.counting)
        trees, classes, features = record.trees, record.classes, record.features
        operands = site.categories or builder.constant(1, lambda *_: (np.ones((1, 1)), np.zeros((1, 1))))
        own: dict[str, Any] = {"option": record.address, "memory": builder.memory(size), "unit": site.unit}
        walking = 8 * int(self.partition.survey.depths.sum()) + 20 * trees
        builder.step(kernels.locate, 0, data=site.variables[:features], cost=40 * features, **own)
        if site.pool is not None:
            builder.step(kernels.pool, 0, reals=site.pool / site.pool.sum(), cost=walking // 2, **own)
            mean = builder.step(kernels.weigh_pool, 1, operands, **own) * trees
            return builder.value(mean, mean)
        stage = ROWS if site.unit < 0 else LEVEL
        builder.step(kernels.trace, 0, cost=walking // 4, **own)
        builder.step(kernels.scale_trunks, 0, stage=stage, cost=walking // 16, **own)

        def emit_end(end: int) -> Slots:
            for kernel in (kernels.set_gamble, kernels.lower_forks):
                builder.step(kernel, 0, operands, stage=stage, end=end, **own)
            cost = trees * (classes + 4)
            return builder.step(kernels.lower_trees, trees, operands, stage=stage, end=end, cost=cost, **own)

        lower = emit_end(LOWER)
        if builder.carries(operands[0]):
            return Value(lower, lower)
        return builder.value(lower, lower if site.unit < 0 else emit_end(UPPER))
