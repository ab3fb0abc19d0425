"""Bounds on a forest for any terms and any local sets, and the member that attains them."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from credalpc.arrays import Floats, Ints
from credalpc.model.factors import Term
from credalpc.model.leaves.base import Terms, product_of
from credalpc.model.leaves.binned import Bins
from credalpc.model.leaves.forest.nodes import CHILD, FEATURE, Weighted
from credalpc.model.leaves.forest.tapes import Evidence, Tape, fold
from credalpc.model.leaves.nested import Choose

# Tapes are kept from one pass to the next up to this many nodes in all.
_KEPT = 1 << 20


class _Sums(NamedTuple):
    """Some sums on a tape, as `Choose` takes them."""

    weights: Floats
    counts: Floats
    rows: Ints


class _Piece:
    """A tape, with all that stays the same from one pass over it to the next."""

    def __init__(self, forest: Weighted, tape: Tape) -> None:
        nodes, trees = forest.partition.nodes.take(tape.node, axis=0), len(forest.partition.starts) - 1
        self.tape, self.splits, self.roots = (
            tape,
            np.flatnonzero(nodes[:, FEATURE] >= 0),
            np.flatnonzero(tape.link < 0),
        )

        def sums(places: Ints, weights: Floats) -> _Sums:
            return _Sums(weights, forest.count[tape.node[places]], tape.pair[places] // trees)

        self.branches = sums(self.splits, forest.weight[nodes[self.splits, CHILD, np.newaxis] + np.arange(2)])
        self.cells = sums(tape.cells, forest.classes[nodes[tape.cells, CHILD]])
        self.cell_trees = tape.pair[tape.cells] % trees
        self._options: tuple[Choose, Floats] | None = None

    def options(self, choose: Choose) -> Floats:
        """A set on two weights is an interval, so each split has just two best vectors; see `fold`."""
        if self._options is None or self._options[0] is not choose:
            orders = (np.tile(order, (len(self.splits), 1)) for order in 1 - np.eye(2))
            self._options = choose, np.stack([choose(values, *self.branches) for values in orders])
        return self._options[1]

    def lowest(self, gambles: Floats, choose: Choose) -> tuple[Floats, Ints, Floats]:
        """The value and companion of each root, the option taken at each split, and the cells' weights."""
        tape, classes = self.tape, choose(gambles[:, 0], *self.cells)
        values, taken = np.empty((len(tape.node), 2)), np.empty(len(self.splits), dtype=np.int64)
        values[tape.cells] = np.einsum("cpk,ck->cp", gambles, classes)
        fold(tape.link, tape.gain, self.splits, self.options(choose), values, taken)
        return values[self.roots], taken, classes


def _table(bins: Bins, column: int, terms: Sequence[Term | None]) -> tuple[Floats, Floats]:
    """Mass times expectation for each channel's term, ``(rows, channels, bins)``, and the log-scales."""
    whole = np.ones((1, bins.sizes[column])), np.zeros((1, 1))
    values, scales = zip(
        *(whole if term is None else bins.expectations(column, term) for term in terms), strict=True
    )
    table = np.stack(np.broadcast_arrays(*values), axis=1) * bins.masses[bins.span(column)]
    # A channel that is zero must not set the scale of the others.
    return table, np.where(table.any(axis=2), np.hstack(np.broadcast_arrays(*scales)), -math.inf)


class ForestQuestion:
    """A `Question` about a forest.

    Attributes
    ----------
    evidence : Evidence
    labels : (rows, channels, classes) array
        The weight that each channel gives each class, at the row's scale.
    log_scale : (rows,) array
    """

    def __init__(self, forest: Weighted, rows: Floats, terms: Terms, channels: Sequence[Terms]) -> None:
        bins, classes = forest.partition.bins, forest.classes.shape[1]
        features = len(bins.variables)
        codes, logs = bins.locate(rows[:, :features])
        tables, scales = {}, np.zeros((len(rows), len(channels)))
        for column in sorted({*terms, *(column for channel in channels for column in channel)} - {features}):
            varying = any(column in channel for channel in channels)
            own = [
                product_of(terms.get(column), channel.get(column))
                for channel in (channels if varying else [{}])
            ]
            tables[column], scale = _table(bins, column, own)
            scales += scale
        labels = np.ones((len(rows), len(channels), classes))
        if rows.shape[1] > features:
            labels *= (np.isnan(rows[:, -1:]) | (rows[:, -1:] == np.arange(classes)))[:, np.newaxis]
        for index, channel in enumerate(channels):
            if (term := product_of(terms.get(features), channel.get(features))) is not None:
                labels[:, index] *= np.asarray(term.weights)
        top = np.nan_to_num(scales.max(axis=1), neginf=0.0)
        self.labels, self.log_scale = (
            labels * np.exp(scales - top[:, np.newaxis])[:, :, np.newaxis],
            logs + top,
        )
        self.evidence, self._forest = Evidence(forest, codes, tables), forest
        self._trees = len(forest.partition.starts) - 1
        self._kept: list[_Piece] | None = None

    def _pieces(self) -> Iterable[_Piece]:
        """For every row with every tree."""
        if self._kept is not None:
            yield from self._kept
            return
        pieces: list[_Piece] = []
        length = 0
        for tape in self.evidence.tapes(*np.divmod(np.arange(len(self.labels) * self._trees), self._trees)):
            piece, length = _Piece(self._forest, tape), length + len(tape.node)
            pieces = [*pieces, piece] if length <= _KEPT else []
            yield piece
        self._kept = pieces or None

    def _gambles(self, piece: _Piece, inputs: Floats) -> Floats:
        """What each class is worth in each cell, ``(cells, 2, classes)``, from inputs for each row and tree."""
        factors, at = piece.tape.factors, (piece.cells.rows, piece.cell_trees % inputs.shape[1])
        if factors.shape[1] == 1:
            return np.asarray((inputs @ self.labels[:, np.newaxis])[at] * factors[:, np.newaxis])
        gambles = np.zeros((len(factors), 2, self.labels.shape[2]))
        for channel in range(factors.shape[1]):
            weighed = inputs[..., channel, np.newaxis] * self.labels[:, np.newaxis, np.newaxis, channel]
            gambles += weighed[at] * factors[:, channel, np.newaxis, np.newaxis]
        return gambles

    def lowest(self, inputs: Floats, choose: Choose) -> tuple[Floats, Floats]:
        ends = [
            piece.lowest(self._gambles(piece, inputs[:, np.newaxis]), choose)[0] for piece in self._pieces()
        ]
        return np.vstack(ends).reshape(len(inputs), self._trees, 2).transpose(0, 2, 1), self.log_scale

    def member(self, inputs: Floats, choose: Choose) -> tuple[Ints, Floats, Ints, Floats]:
        """The splits on one row's paths with their chosen weights, then the cells with theirs."""
        parts, inputs = [], inputs[np.newaxis, :, np.newaxis].repeat(2, axis=2)
        for piece in self._pieces():
            _, taken, classes = piece.lowest(self._gambles(piece, inputs), choose)
            nodes, branches = piece.tape.node, piece.options(choose)[taken, np.arange(len(taken))]
            parts.append((nodes[piece.splits], branches, nodes[piece.tape.cells], classes))
        splits, branches, cells, classes = map(np.concatenate, zip(*parts, strict=True))
        return splits, branches, cells, classes
