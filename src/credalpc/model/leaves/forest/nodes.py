"""The nodes of a forest as arrays, and the one pass that checks them."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Final, NamedTuple, TypeVar

import numpy as np

from credalpc.arrays import Floats, Ints
from credalpc.engine.jit import jit
from credalpc.errors import CircuitError
from credalpc.model.leaves.binned import Bins, Codes
from credalpc.model.leaves.forest.record import SHUFFLED

Array = TypeVar("Array", bound=np.ndarray[Any, Any])

FEATURE: Final = 0
THRESHOLD: Final = 1
CHILD: Final = 2
# A node's number shares 32 bits with two flags and a sign.
MOST_NODES: Final = 1 << 29
# Paths are multiplied out in plain floats, which a cell with less marginal mass could overflow.
_LEAST_MASS = 1e-250


class Survey(NamedTuple):
    """What follows from the splits.

    Attributes
    ----------
    gain : (nodes,) array
        The marginal mass of a node's parent over its own: how much cutting raises the density.
    inverse : (nodes,) array
        The product of the gains from the root down.
    spans : (nodes, 2) array
        The first and the last position that a node holds of the feature on which its parent splits.
    depths : (nodes,) array
    """

    gain: Floats
    inverse: Floats
    spans: Codes
    depths: Codes


@dataclass(frozen=True, eq=False)
class Partition:
    """How each tree cuts up the features' bins. Every node is an interval of positions in each feature.

    Attributes
    ----------
    starts : (trees + 1,) array
        Each tree's root, then the number of nodes.
    nodes : (nodes, 3) array
        The feature, or -1 at a cell; the last position that goes left; and the left child, which the right
        one follows, or a cell's row of class probabilities.
    positions : (trees, categories) array
        Where each tree puts the categories of the features that have more than two. Other bins stay in order.
    """

    bins: Bins
    starts: Ints
    nodes: Codes
    positions: Codes

    @cached_property
    def shuffled(self) -> Ints:
        """Per feature, where its categories start in a row of ``positions``, or -1."""
        sizes = shuffled_sizes(self.bins)
        return np.where(sizes > 0, sizes.cumsum() - sizes, -1)

    @cached_property
    def shifts(self) -> Ints:
        """What kernels want added to each feature's codes."""
        return np.where(self.shuffled >= 0, SHUFFLED + self.shuffled, 0)

    def codes(self, rows: Floats) -> tuple[Codes, Floats]:
        """`Bins.locate` for the features of some rows, with those shifts."""
        return self.bins.locate(rows[:, : len(self.shifts)], self.shifts)

    @cached_property
    def largest(self) -> int:
        """The number of nodes in the largest tree."""
        return int(np.diff(self.starts).max())

    @cached_property
    def parents(self) -> Codes:
        """Each node's parent, -1 at a root."""
        parents = np.full(len(self.nodes), -1, dtype=np.int32)
        parents[self.children(self.splits)] = self.splits[:, np.newaxis]
        return parents

    def order(self, column: int) -> Codes:
        """The position of each of a feature's bins, with one row or a row per tree."""
        start, size = self.shuffled[column], self.bins.sizes[column]
        return np.arange(size, dtype=np.int32)[None] if start < 0 else self.positions[:, start : start + size]

    def boxes(self, nodes: Ints) -> tuple[Ints, Ints]:
        """The first and the last position of each feature within each of some nodes."""
        first = np.zeros((len(nodes), len(self.bins.variables)), dtype=np.int64)
        last = first + self.bins.sizes - 1
        _narrow(frozen(self.nodes), self.parents, self.survey.spans, nodes, first, last)
        return first, last

    def children(self, splits: Ints) -> Ints:
        """The two children of each of some splits."""
        return np.asarray(self.nodes[splits, CHILD, np.newaxis] + np.arange(2))

    @cached_property
    def splits(self) -> Ints:
        return np.flatnonzero(self.nodes[:, FEATURE] >= 0)

    @cached_property
    def survey(self) -> Survey:
        """Raises a CircuitError unless the arrays describe trees whose cells are not empty."""
        bins, count = self.bins, len(self.nodes)
        if not (count < MOST_NODES and self.starts[0] == 0 and (np.diff(self.starts) > 0).all()):
            raise CircuitError(f"a forest needs rising roots from 0 on, and fewer than {MOST_NODES:,} nodes")
        for column in np.flatnonzero(self.shuffled >= 0).tolist():
            if (np.sort(self.order(column), axis=1) != np.arange(bins.sizes[column])).any():
                name = bins.variables[column].name
                raise CircuitError(f"each tree needs its own position for every category of {name!r}")
        survey = Survey(
            np.zeros(count), np.zeros(count), np.zeros((count, 2), np.int32), np.zeros(count, np.int32)
        )
        arrays = frozen(self.nodes), frozen(self.positions), frozen(bins.masses)
        stack = np.empty((self.largest + 3, 4), dtype=np.int64)
        box, below = np.empty((len(bins.sizes), 2), dtype=np.int64), np.empty(len(bins.masses))
        parts: tuple[Any, ...] = survey
        bad = _survey(*arrays, self.starts, bins.offsets, self.shuffled, stack, box, below, *parts)
        if bad < 0 and not survey.gain.all():
            bad = int(survey.gain.argmin())
        if bad >= 0:
            raise CircuitError(
                f"node {bad} of a forest needs one parent, and if it splits, a known feature, two later "
                "children in its own tree, and some of the marginal mass on each side"
            )
        return survey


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
    def fields(self) -> dict[str, Any]:
        """Those of a `record.Forest` that every kernel may read."""
        partition, classes = self.partition, self.classes
        certain = (classes.max(axis=1) == 1) & (np.count_nonzero(classes, axis=1) == 1)
        return {
            "trees": len(partition.starts) - 1,
            "features": len(partition.bins.variables),
            "classes": classes.shape[1],
            "categories": partition.positions.shape[1],
            "probabilities": classes,
            "certain": np.where(certain, classes.argmax(axis=1), -1).astype(np.int32),
            "weight": self.weight,
            "count": self.count,
            **{name: getattr(partition.survey, name) for name in ("gain", "inverse", "spans")},
            **{name: getattr(partition, name) for name in ("starts", "nodes", "positions", "shuffled")},
        }


def shuffled_sizes(bins: Bins) -> Ints:
    """Per feature, how many of its bins each tree puts in an order of its own."""
    return np.where((bins.tails == 0) & (bins.sizes > 2), bins.sizes, 0)


def frozen(array: Array) -> Array:
    """A read-only view, so that a kernel is not compiled again for the arrays of a frozen circuit."""
    view = array.view()
    view.flags.writeable = False
    return view


@jit
def _narrow(nodes: Codes, parents: Codes, spans: Codes, ends: Ints, first: Ints, last: Ints) -> None:
    """Cut a box down by each branch above its node."""
    for index, end in enumerate(ends):
        node = end
        while parents[node] >= 0:
            feature = nodes[parents[node], FEATURE]
            first[index, feature] = max(first[index, feature], spans[node, 0])
            last[index, feature] = min(last[index, feature], spans[node, 1])
            node = parents[node]


@jit
def _survey(
    nodes: Codes,
    positions: Codes,
    masses: Floats,
    starts: Ints,
    offsets: Ints,
    shuffled: Ints,
    stack: Ints,
    box: Ints,
    below: Floats,
    gain: Floats,
    inverse: Floats,
    spans: Codes,
    depths: Codes,
) -> int:
    """Visit each tree depth first, and return a node that is not valid, or -1.

    An entry of the stack sets one feature's interval, then visits its node unless that is -1.
    """
    for tree in range(len(starts) - 1):
        for feature in range(len(shuffled)):
            if tree == 0 or shuffled[feature] >= 0:
                first, last = offsets[feature], offsets[feature + 1] - 1
                box[feature, 0], box[feature, 1] = first, last
                for code in range(last + 1 - first):
                    place = code if shuffled[feature] < 0 else positions[tree, shuffled[feature] + code]
                    below[first + place] = masses[first + code]
                for place in range(first, last):
                    below[place + 1] += below[place]
        root, size = starts[tree], 1
        gain[root] = inverse[root] = 1.0
        stack[0, 0], stack[0, 1], stack[0, 2], stack[0, 3] = root, 0, box[0, 0], box[0, 1]
        while size:
            size -= 1
            node, feature = stack[size, 0], stack[size, 1]
            box[feature, 0], box[feature, 1] = stack[size, 2], stack[size, 3]
            if node < 0 or nodes[node, FEATURE] == -1:
                continue
            feature, left = nodes[node, FEATURE], nodes[node, CHILD]
            if not (0 <= feature < len(shuffled) and node < left < starts[tree + 1] - 1):
                return int(node)
            first, cut, last = box[feature, 0], offsets[feature] + nodes[node, THRESHOLD], box[feature, 1]
            if not first <= cut < last or gain[left] + gain[left + 1] != 0:
                return int(node)
            before = below[first - 1] if first > offsets[feature] else 0.0
            gain[left] = (below[last] - before) / (below[cut] - before)
            gain[left + 1] = (below[last] - before) / (below[last] - below[cut])
            inverse[left], inverse[left + 1] = inverse[node] * gain[left], inverse[node] * gain[left + 1]
            if not (inverse[left] + inverse[left + 1]) * _LEAST_MASS < 1:
                return int(node)
            spans[left, 0], spans[left, 1] = first - offsets[feature], cut - offsets[feature]
            spans[left + 1, 0], spans[left + 1, 1] = spans[left, 1] + 1, last - offsets[feature]
            depths[left] = depths[left + 1] = depths[node] + 1
            for turn in range(3):
                stack[size, 0], stack[size, 1] = left + 2 - turn if turn else -1, feature
                stack[size, 2], stack[size, 3] = cut + 1 if turn == 1 else first, cut if turn == 2 else last
                size += 1
    return -1
