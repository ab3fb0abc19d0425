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


class _Pass(NamedTuple):
    """The value and companion of each node on a tape, and the weights chosen at its splits and cells."""

    values: Floats
    splits: Ints
    branches: Floats
    classes: Floats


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
        self._kept: list[Tape] | None = None

    def _tapes(self) -> Iterable[Tape]:
        """Tapes for every row with every tree."""
        if self._kept is not None:
            yield from self._kept
            return
        tapes: list[Tape] = []
        length = 0
        for tape in self.evidence.tapes(*np.divmod(np.arange(len(self.labels) * self._trees), self._trees)):
            length += len(tape.node)
            tapes = [*tapes, tape] if length <= _KEPT else []
            yield tape
        self._kept = tapes or None

    def _gambles(self, tape: Tape, inputs: Floats) -> Floats:
        """What each class is worth in each cell, ``(cells, 2, classes)``, from inputs for each row and tree."""
        rows, trees = np.divmod(tape.pair[tape.cells], self._trees)
        trees %= inputs.shape[1]
        if tape.factors.shape[1] == 1:
            return np.asarray(
                (inputs @ self.labels[:, np.newaxis])[rows, trees] * tape.factors[:, np.newaxis]
            )
        gambles = np.zeros((len(rows), 2, self.labels.shape[2]))
        for channel, factors in enumerate(tape.factors.T):
            weighed = inputs[..., channel, np.newaxis] * self.labels[:, np.newaxis, np.newaxis, channel]
            gambles += weighed[rows, trees] * factors[:, np.newaxis, np.newaxis]
        return gambles

    def _pass(self, tape: Tape, inputs: Floats, choose: Choose) -> _Pass:
        forest, rows = self._forest, tape.pair // self._trees
        nodes, gambles, cells = forest.partition.nodes, self._gambles(tape, inputs), tape.node[tape.cells]
        classes = choose(
            gambles[:, 0], forest.classes[nodes[cells, CHILD]], forest.count[cells], rows[tape.cells]
        )
        values = np.empty((len(rows), 2))
        values[tape.cells] = np.einsum("cpk,ck->cp", gambles, classes)
        splits = np.flatnonzero(nodes[tape.node, FEATURE] >= 0)
        weights = forest.weight[nodes[tape.node[splits], CHILD, np.newaxis] + np.arange(2)]
        sums = weights, forest.count[tape.node[splits]], rows[splits]
        # A set on two weights is an interval, so only the order of the two values matters.
        options = np.stack([choose(np.tile(order, (len(splits), 1)), *sums) for order in 1 - np.eye(2)])
        taken = np.empty(len(splits), dtype=np.int64)
        fold(tape.link, tape.gain, splits, options, values, taken)
        return _Pass(values, splits, options[taken, np.arange(len(splits))], classes)

    def lowest(self, inputs: Floats, choose: Choose) -> tuple[Floats, Floats]:
        ends = [
            self._pass(tape, inputs[:, np.newaxis], choose).values[tape.link < 0] for tape in self._tapes()
        ]
        return np.vstack(ends).reshape(len(inputs), self._trees, 2).transpose(0, 2, 1), self.log_scale

    def member(self, inputs: Floats, choose: Choose) -> tuple[Ints, Floats, Ints, Floats]:
        """The splits on one row's paths with their chosen weights, then the cells with theirs."""
        parts = []
        for tape in self._tapes():
            done = self._pass(tape, inputs[np.newaxis, :, np.newaxis].repeat(2, axis=2), choose)
            parts.append((tape.node[done.splits], done.branches, tape.node[tape.cells], done.classes))
        splits, branches, cells, classes = map(np.concatenate, zip(*parts, strict=True))
        return splits, branches, cells, classes
