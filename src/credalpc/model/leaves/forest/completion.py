"""Completing rows from one tree each: first a cell, then a class and a value of each feature within it."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from credalpc.arrays import Floats, Ints
from credalpc.engine.jit import jit
from credalpc.engine.kernel import Kernel, inline
from credalpc.engine.structs import Integers, Reals, Record, SmallIntegers, call
from credalpc.model.leaves.base import Terms, draw
from credalpc.model.leaves.binned import Codes
from credalpc.model.leaves.forest import forks as forking
from credalpc.model.leaves.forest.evidence import Evidence, Weighing
from credalpc.model.leaves.forest.forks import (
    CELL_NODES,
    HALF,
    SLOT_MASK,
    VALUES,
    Forks,
    cell_count,
    entries,
    part,
)
from credalpc.model.leaves.forest.nodes import CHILD, FEATURE, Weighted, frozen
from credalpc.model.leaves.forest.record import Forest
from credalpc.model.leaves.locating import casting
from credalpc.model.leaves.nested import Question

_as_forks = casting(Forks.numba_type)


class Choice(Record):
    """Rows whose cells are weighed in one tree at a time. The last four fields serve `_choose`."""

    forks: int  # the address of a record to work in
    unfold: int
    rows: int
    codes: SmallIntegers
    labels: Reals
    opens: Reals  # per node, the weight of its branch where the row can take both
    trees: Integers
    shares: Reals  # per row, how far into the total mass its cell lies, or -1 for the heaviest cell and class
    cells: Integers
    masses: Reals


@inline
def weigh_cells(forest: Forest, choice: Choice, row: int, tree: int, heaviest: bool) -> tuple[Forks, float]:
    """List a row's cells in one tree, with their masses in place of their factors, and give the total."""
    forks = _as_forks(choice.forks)
    forks.codes, forks.row, forks.roots = choice.codes + row * forest.features, row, 0
    forking.plant(forest, forks, tree, forest.starts[tree])
    forks.roots = 1
    call(choice.unfold, forest, forks)
    weights, labels, total = part(forest, forks, VALUES), choice.labels + row * forest.classes, 0.0
    branches, opens = entries(forest, forks, forking.BRANCHES), entries(forest, forks, forking.OPENS)
    for slot in range(1 + 2 * forks.open_count):
        weights[slot] = 1.0
    for index in range(forks.branch_count):
        weights[branches[index] & SLOT_MASK] *= forest.weight[branches[index] >> HALF]
    for index in range(2 * forks.open_count):
        entry = opens[index >> 1]
        weights[1 + index] *= weights[entry & SLOT_MASK] * choice.opens[(entry >> HALF) + (index & 1)]
    for index in range(cell_count(forks)):
        probabilities, own = forest.probabilities + (forks.cells[index] >> HALF) * forest.classes, 0.0
        for code in range(forest.classes):
            joint = probabilities[code] * labels[code]
            own = max(own, joint) if heaviest else own + joint
        forks.factors[index] *= own * weights[forks.cells[index] & SLOT_MASK]
        total += forks.factors[index]
    return forks, total


@Kernel
def _choose(forest: Forest, choice: Choice) -> None:
    for row in range(choice.rows):
        heaviest = choice.shares[row] < 0
        forks, total = weigh_cells(forest, choice, row, choice.trees[row], heaviest)
        left, best = total * choice.shares[row], 0
        for index in range(cell_count(forks)):
            mass = forks.factors[index]
            if mass > forks.factors[best] if heaviest else left >= 0 and mass > 0:
                best, left = index, left - mass
        choice.cells[row] = entries(forest, forks, CELL_NODES)[best] >> HALF
        choice.masses[row] = forks.factors[best]


class Completion:
    """Draws and modes of one forest."""

    def __init__(self, forest: Weighted) -> None:
        self._forest, self._partition, self._bins = forest, forest.partition, forest.partition.bins
        self.record = Forest(
            **forest.fields, parents=self._partition.parents, most=self._partition.largest + 2
        )

    @contextmanager
    def weighing(self, evidence: Evidence, codes: Codes, opens: Floats) -> Iterator[Choice]:
        """What `weigh_cells` needs. The record holds addresses, which are good within the block."""
        work = np.empty(forking.work_size(self.record.most, self.record.features, 1))
        forks = Forks(work=work, stride=1, tables=evidence.address, channels=1)
        choice = Choice(forks=forks.address, unfold=forking.unfold.address, rows=len(codes), codes=codes)
        choice.labels, choice.opens = evidence.labels, opens
        yield choice

    def _cells(self, evidence: Evidence, codes: Codes, trees: Ints, opens: Floats, shares: Floats) -> Choice:
        with self.weighing(evidence, codes, opens) as choice:
            choice.trees, choice.shares = trees, shares
            choice.cells, choice.masses = np.empty(len(trees), dtype=np.int64), np.empty(len(trees))
            _choose.call(self.record.address, choice.address)
        return choice

    def _random_cells(self, trees: Ints, rng: np.random.Generator) -> Ints:
        """A cell of each tree when nothing is known, which takes a single path."""
        nodes, at = self._partition.nodes, self._partition.starts[trees]
        while len(moving := np.flatnonzero(nodes[at, FEATURE] >= 0)):
            left = nodes[at[moving], CHILD]
            at[moving] = left + (rng.random(len(left)) >= self._forest.weight[left])
        return at

    def _bins_within(
        self, column: int, table: Floats, trees: Ints, first: Ints, last: Ints, shares: Floats
    ) -> Ints:
        """The bin of one feature in each row's cell; see `_pick`."""
        order, chosen = (
            np.array(self._partition.order(column), order="C"),
            np.zeros(len(trees), dtype=np.int64),
        )
        shuffled, box = (
            bool(self._partition.shuffled[column] >= 0),
            np.column_stack([first, last]).astype(np.int64),
        )
        _pick(np.array(table, order="C"), order, trees % len(order), shuffled, box, shares, chosen)
        return chosen

    def _drawn_bins(
        self, column: int, weighing: Weighing | None, trees: Ints, first: Ints, last: Ints, shares: Floats
    ) -> Ints:
        masses = self._bins.masses[self._bins.span(column)]
        if weighing is not None or self._partition.shuffled[column] >= 0:
            table = masses[np.newaxis] if weighing is None else weighing.masses[:, 0]
            return self._bins_within(column, table, trees, first, last, shares)
        below = np.append(0.0, masses.cumsum())
        places = below[first] + shares * (below[last + 1] - below[first])
        return np.asarray(np.clip(np.searchsorted(below, places, "right") - 1, first, last))

    def sample(self, trees: Ints, rows: Floats, terms: Terms, rng: np.random.Generator) -> Floats:
        bins, missing, result = self._bins, np.isnan(rows), rows.copy()
        evidence = Evidence(self._forest, Question(rows, terms))
        if terms or not missing.all():
            codes = self._partition.codes(rows)[0]
            cells = self._cells(evidence, codes, trees, self._forest.weight, rng.random(len(rows))).cells
        else:
            cells = self._random_cells(trees, rng)
        first, last = self._partition.boxes(cells)
        for column in np.flatnonzero(missing.any(axis=0)).tolist():
            if column == len(bins.variables):
                classes = self._forest.classes[self._partition.nodes[cells, CHILD]]
                values = draw(classes * evidence.labels[:, 0], rng).astype(np.float64)
            else:
                box, own = (first[:, column], last[:, column]), evidence.weighings.get(column)
                chosen = self._drawn_bins(column, own, trees, *box, rng.random(len(rows)))
                values = bins.draw(column, chosen, terms.get(column), rng)
            result[:, column] = np.where(missing[:, column], values, rows[:, column])
        return result

    @cached_property
    def _peaks(self) -> tuple[Ints, Floats]:
        """Per node, its densest bin of the feature on which its parent splits; and the weight of its branch,
        times the change in that density."""
        partition, bins = self._partition, self._bins
        children, features = partition.children(partition.splits), partition.nodes[partition.splits, FEATURE]
        peaks = np.zeros(len(partition.nodes), dtype=np.int64)
        for column in np.unique(features).tolist():
            own = children[features == column].ravel()
            trees, table = (
                np.searchsorted(partition.starts, own, "right") - 1,
                bins.log_densities[bins.span(column)],
            )
            first, last = partition.survey.spans[own].T
            chosen = self._bins_within(column, table[np.newaxis], trees, first, last, -np.ones(len(own)))
            peaks[own] = bins.offsets[column] + chosen
        logs, opens = bins.log_densities[peaks[children]], self._forest.weight * partition.survey.gain
        opens[children] *= np.exp(logs - logs.max(axis=1, keepdims=True))
        return peaks, opens

    def mode(self, trees: Ints, rows: Floats) -> tuple[Floats, Floats]:
        """A tree is selective, so its best cell holds its most probable completion."""
        partition, bins, (peaks, opens) = self._partition, self._bins, self._peaks
        (codes, logs), features = partition.codes(rows), len(bins.variables)
        choice = self._cells(
            Evidence(self._forest, Question(rows, {})), codes, trees, opens, -np.ones(len(rows))
        )
        chosen = np.full(codes.shape, -1)
        _deepest(frozen(partition.nodes), partition.parents, peaks, choice.cells, chosen)
        values = bins.peaks[np.where(chosen < 0, bins.densest, chosen)]
        classes = self._forest.classes[partition.nodes[choice.cells, CHILD]].argmax(axis=1)
        values = np.column_stack([values, classes]) if rows.shape[1] > features else values
        with np.errstate(divide="ignore"):
            logs += np.log(choice.masses) + (codes < 0) @ bins.log_densities[bins.densest]
        return np.where(np.isnan(rows), values, rows), logs


@jit
def _deepest(nodes: Codes, parents: Codes, peaks: Ints, cells: Ints, chosen: Ints) -> None:
    """For each cell and feature, the peak of the last branch on that feature above the cell."""
    for row, cell in enumerate(cells):
        node = cell
        while parents[node] >= 0:
            feature = nodes[parents[node], FEATURE]
            if chosen[row, feature] < 0:
                chosen[row, feature] = peaks[node]
            node = parents[node]


@jit
def _pick(
    tables: Floats, order: Codes, orders: Ints, shuffled: bool, box: Ints, shares: Floats, chosen: Ints
) -> None:
    """Among the bins in each row's box: the one at a share of their total, or for a share of -1 the largest."""
    for row in range(len(chosen)):
        table, positions, first, last = (
            tables[min(row, len(tables) - 1)],
            order[orders[row]],
            box[row, 0],
            box[row, 1],
        )
        start, stop = (0, len(table)) if shuffled else (first, last + 1)
        total, best = 0.0, -math.inf
        for code in range(start, stop):
            if first <= positions[code] <= last:
                total += table[code]
                if table[code] > best:
                    chosen[row], best = code, table[code]
        left = shares[row] * total
        for code in range(start, stop if shares[row] >= 0 else start):
            left -= table[code] * (first <= positions[code] <= last)
            if left < 0:
                chosen[row] = code
                break
