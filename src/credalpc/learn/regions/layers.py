"""From a region graph to blocks of sums and products."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from credalpc.arrays import Floats, Ints
from credalpc.learn.regions.graph import Region, RegionGraph
from credalpc.model.nodes import Mix, Node, Outer, Sum
from credalpc.train.marginals import product

Layer = Literal["cp", "cp-t", "tucker"]
#: At first, unit k of a sum gives this much weight to unit k of its child. Weights that are all random would
#: blur the units within a few layers, and leave the upper ones nothing to learn from.
ALIGNED = 0.7
#: Numbers in a slab: enough that the allocator always maps it apart. Pages that are never written cost nothing.
_SLAB = 5_000_000


class Slabs:
    """Keeps the parameters of many nodes in a few large arrays, which go back to the system with the nodes.

    Thousands of small arrays would leave the heap as large as the circuit for the rest of training.
    """

    def __init__(self) -> None:
        self._free = np.empty(0)

    def keep(self, node: Node) -> Node:
        size = node.parameters.size
        if size > len(self._free):
            self._free = np.empty(max(size, _SLAB))
        self._free[:size] = node.parameters
        node.parameters, self._free = self._free[:size], self._free[size:]
        return node


@dataclass(frozen=True)
class Layers:
    """Lays out blocks of ``units`` units, with random weights.

    ``leaf(column, width)`` gives the leaves, which have ``leaf_units`` units in an input region.
    """

    layer: Layer
    units: int
    leaf_units: int
    leaf: Callable[[int, int], Node]
    rng: np.random.Generator
    slabs: Slabs

    def over(self, graph: RegionGraph, outputs: int) -> Node:
        """A block of ``outputs`` distributions over the graph's root."""
        blocks: list[Node] = []
        for region in graph.regions[:-1]:
            blocks.append(self._region(region, blocks))
        root = graph.regions[-1]
        if root.columns:
            terms = [self._region(root, blocks)]
        else:
            terms = [self._terms([blocks[part] for part in parts]) for parts in root.partitions]
        if len({isinstance(term, Outer) for term in terms}) > 1:
            # In an integral circuit, one sum cannot run over one latent variable here and over two there.
            terms = [self._dense(term) if isinstance(term, Outer) else term for term in terms]
        units = np.concatenate([_diagonal(term) for term in terms])
        weights = self._random(outputs, len(units))
        if outputs > 1:
            # Each class starts with the units that its own rows seeded.
            weights *= 1 + 4 * outputs * (
                (units >= 0) & (units % outputs == np.arange(outputs)[:, np.newaxis])
            )
        return Sum(terms, weights / weights.sum(axis=1, keepdims=True))

    def weight_count(self, graph: RegionGraph) -> int:
        """Roughly how many weights `over` would draw."""
        widths = [self.units if region.partitions else self.leaf_units for region in graph.regions]
        terms = 0
        for parts in (parts for region in graph.regions for parts in region.partitions):
            own = [widths[part] for part in parts]
            terms += {"cp": sum(own), "cp-t": max(own), "tucker": max(own) * sum(own[1:]) or own[0]}[
                self.layer
            ]
        return self.units * terms

    def _region(self, region: Region, blocks: list[Node]) -> Node:
        width = self.units if region.partitions else self.leaf_units
        factors = [self.leaf(column, width) for column in region.columns]
        merged = [self._merge([blocks[part] for part in parts]) for parts in region.partitions]
        return product(factors + ([Mix(merged)] if len(merged) > 1 else merged))

    def _merge(self, parts: list[Node]) -> Node:
        """A partition as a block of ``units`` units."""
        terms = self._terms(parts)
        return terms if self.layer == "cp" else self._dense(terms)

    def _terms(self, parts: list[Node]) -> Node:
        """A partition up to its last product."""
        if self.layer == "cp":
            return product([self._dense(part) for part in parts])
        if self.layer == "cp-t":
            mixed = len({part.width for part in parts}) > 1
            return product(
                [self._dense(part) if mixed and part.width != self.units else part for part in parts]
            )
        # An outer product of many parts would have too many units, so they are merged two at a time.
        while len(parts) > 2:
            parts = [*parts[2:], self._dense(Outer(parts[0], parts[1]))]
        return Outer(parts[0], parts[1]) if len(parts) == 2 else parts[0]

    def _dense(self, child: Node) -> Node:
        units = np.arange(self.units)
        partners = units % child.width
        if isinstance(child, Outer):
            left, right = (part.width for part in child.children)
            partners = units % left * right + units % right
        weights = (1 - ALIGNED) * self._random(self.units, child.width)
        weights[units, partners] += ALIGNED
        return self.slabs.keep(Sum([child], weights))

    def _random(self, units: int, terms: int) -> Floats:
        weights = np.exp(self.rng.standard_normal((units, terms)))
        return np.asarray(weights / weights.sum(axis=1, keepdims=True))


def _diagonal(block: Node) -> Ints:
    """Each unit's number; in an outer product, the number that its two factors share, or else -1."""
    if not isinstance(block, Outer):
        return np.arange(block.width)
    left, right = np.divmod(np.arange(block.width), block.children[1].width)
    return np.where(left == right, left, -1)
