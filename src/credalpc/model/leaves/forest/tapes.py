"""The nodes that rows can reach under any terms, listed so that array code can work on them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from credalpc.arrays import Floats, Ints
from credalpc.engine.jit import jit
from credalpc.model.leaves.binned import Codes
from credalpc.model.leaves.forest.nodes import CHILD, FEATURE, THRESHOLD, Weighted, frozen

# A tape ends with the tree that takes it past this many nodes.
_LENGTH = 1 << 18


class Tape(NamedTuple):
    """Active nodes for some pairs of a row and a tree, parents before children.

    Attributes
    ----------
    pair, node : (m,) arrays
    link : (m,) array
        Twice the parent's place on the tape, plus 1 for a right child; -1 at a root.
    gain : (m,) array
        What a node's value is multiplied by on its way to the parent, apart from its weight.
    mass : (m,) array
        The product of precise weights and gains from the root down.
    cells : (c,) array
        The places of the cells.
    factors : (c, channels) array
        For each cell, the product over the tables of their sum within it.
    """

    pair: Ints
    node: Ints
    link: Ints
    gain: Floats
    mass: Floats
    cells: Ints
    factors: Floats


@dataclass(frozen=True, eq=False)
class Evidence:
    """What is known of the features in each of n rows.

    Attributes
    ----------
    codes : (n, d) array
        The observed bins, and -1 elsewhere.
    tables : dict from a feature to a (1 or n, 1 or channels, bins) array
        Where the feature is not observed: each bin's marginal mass times its expectation of the term.
    largest : bool
        Take the largest entry of a table within a cell, not the sum.
    """

    forest: Weighted
    codes: Codes
    tables: dict[int, Floats]
    largest: bool = False

    def _packed(self) -> tuple[Ints, Floats, Ints]:
        """The tables' features with the start of each, the tables side by side, and where they are not zero."""
        bins, tables = self.forest.partition.bins, self.tables
        shape = np.broadcast_shapes((1, 1), *(table.shape[:2] for table in tables.values()))
        sizes = bins.sizes[list(tables)]
        starts = sizes.cumsum() - sizes
        packed = np.empty((*shape, sizes.sum()))
        support = np.zeros((shape[0], len(bins.sizes), 2), dtype=np.int64)
        support[:, :, 1] = bins.sizes - 1
        for (column, table), start, size in zip(tables.items(), starts, sizes, strict=True):
            packed[:, :, start : start + size] = table
            if bins.tails[column]:
                used = np.asarray(table.any(axis=1))
                support[:, column] = np.column_stack([used.argmax(1), size - 1 - used[:, ::-1].argmax(1)])
        places = np.full(len(bins.sizes), -1)
        places[list(tables)] = starts
        return places, packed, support

    def tapes(self, rows: Ints, trees: Ints) -> Iterator[Tape]:
        """Tapes of bounded length that cover the pairs in order."""
        partition, (places, packed, support) = self.forest.partition, self._packed()
        forest = frozen(partition.nodes), frozen(partition.positions), frozen(self.forest.weight)
        layout = partition.survey.gain, partition.shuffled, partition.bins.sizes
        pairs = np.column_stack([rows, trees, partition.starts[trees]]).astype(np.int64)
        evidence = np.ascontiguousarray(self.codes), places, np.flatnonzero(places >= 0), packed, support
        given = (*forest, *layout, *evidence, self.largest, pairs)
        done, room = 0, min(_LENGTH, len(pairs) * partition.largest) + partition.largest
        stack = np.empty((2 * int(partition.survey.depths.max()) + 3, 5), dtype=np.int64)
        while done < len(pairs):
            integers, reals = np.empty((4, room), dtype=np.int64), np.empty((2, room))
            factors, box = np.empty((room, packed.shape[1])), np.empty((len(places), 4), dtype=np.int64)
            work = stack, box, np.empty((len(places), packed.shape[1]))
            arguments: tuple[Any, ...] = (*given, done, *work, integers, reals, factors)
            done, size, cells = _unfold(*arguments)
            pair, node, link = integers[:3, :size]
            yield Tape(
                pair, node, link, reals[0, :size], reals[1, :size], integers[3, :cells], factors[:cells]
            )


@jit
def _within(
    table: Floats, order: Codes, shuffled: int, size: int, first: int, last: int, largest: bool
) -> float:
    """The sum, or the largest, of a table's entries for the positions from ``first`` to ``last``."""
    total = 0.0
    for code in range(first if shuffled < 0 else 0, last + 1 if shuffled < 0 else size):
        if shuffled < 0 or first <= order[shuffled + code] <= last:
            total = max(total, table[code]) if largest else total + table[code]
    return total


@jit
def _unfold(
    nodes: Codes,
    positions: Codes,
    weight: Floats,
    gain: Floats,
    shuffled: Ints,
    sizes: Ints,
    codes: Codes,
    places: Ints,
    tabled: Ints,
    tables: Floats,
    support: Ints,
    largest: bool,
    pairs: Ints,
    done: int,
    stack: Ints,
    box: Ints,
    sums: Floats,
    integers: Ints,
    reals: Floats,
    factors: Floats,
) -> tuple[int, int, int]:
    """Fill one tape, depth first. Return the pairs done so far, and the numbers of nodes and of cells.

    An entry of the stack sets one feature's interval in the box, then visits its node unless that is -1. The
    box also has the interval to which each feature's ``sums`` belong.
    """
    size = cells = 0
    while done < len(pairs) and size < _LENGTH:
        row, tree, root = pairs[done]
        own = min(row, len(tables) - 1)
        for feature in range(len(box)):
            box[feature, 0], box[feature, 1] = support[own, feature, 0], support[own, feature, 1]
            if size == 0 or row != pairs[done - 1, 0] or shuffled[feature] >= 0:
                box[feature, 2] = -1
        stack[0, 0], stack[0, 1], stack[0, 2], stack[0, 3], stack[0, 4], depth = (
            root,
            0,
            box[0, 0],
            box[0, 1],
            -1,
            1,
        )
        while depth:
            depth -= 1
            node, feature, first, last, link = stack[depth]
            box[feature, 0], box[feature, 1] = first, last
            if node < 0:
                continue
            integers[0, size], integers[1, size], integers[2, size] = done, node, link
            reals[0, size] = gain[node] if codes[row, feature] >= 0 or places[feature] >= 0 else 1.0
            reals[1, size] = 1.0 if link < 0 else reals[1, link >> 1] * weight[node] * reals[0, size]
            feature, cut, size = nodes[node, FEATURE], nodes[node, THRESHOLD], size + 1
            if feature >= 0:
                first, last, code = box[feature, 0], box[feature, 1], codes[row, feature]
                if code >= 0 and shuffled[feature] >= 0:
                    code = positions[tree, shuffled[feature] + code]
                for turn in range(3):
                    low, high = (
                        max(first, cut + 1) if turn == 1 else first,
                        min(last, cut) if turn == 2 else last,
                    )
                    if turn == 0 or (low <= high and (code < 0 or (code > cut) == (turn == 1))):
                        stack[depth, 0], stack[depth, 1] = (
                            nodes[node, CHILD] + 2 - turn if turn else -1,
                            feature,
                        )
                        stack[depth, 2], stack[depth, 3], stack[depth, 4] = low, high, 2 * size - turn
                        depth += 1
                continue
            for channel in range(tables.shape[1]):
                factors[cells, channel] = 1.0
            for j in tabled:
                first, last = box[j, 0], box[j, 1]
                for channel in range(tables.shape[1] * (codes[row, j] < 0)):
                    if box[j, 2] != first or box[j, 3] != last:
                        table = tables[own, channel, places[j] :]
                        sums[j, channel] = _within(
                            table, positions[tree], shuffled[j], sizes[j], first, last, largest
                        )
                    factors[cells, channel] *= sums[j, channel]
                box[j, 2], box[j, 3] = first, last
            integers[3, cells], cells = size - 1, cells + 1
        done += 1
    return done, size, cells


@jit
def fold(link: Ints, gain: Floats, splits: Ints, options: Floats, values: Floats, taken: Ints) -> None:
    """Pass the cells' ``values``, each a number and its companion, up to the roots.

    A split, at one of the places ``splits``, has two ``options`` for its weights: the best if its left branch is
    the lower one, and the best if its right branch is. ``taken`` notes which it used.
    """
    sides, split = np.zeros((2 * len(link), 2)), len(splits) - 1
    for place in range(len(link) - 1, -1, -1):
        if split >= 0 and splits[split] == place:
            taken[split] = option = int(sides[2 * place + 1, 0] < sides[2 * place, 0])
            for part in range(2):
                left, right = sides[2 * place, part], sides[2 * place + 1, part]
                values[place, part] = options[option, split, 0] * left + options[option, split, 1] * right
            split -= 1
        for part in range(2 * (link[place] >= 0)):
            sides[link[place], part] = values[place, part] * gain[place]
