"""Completing rows from one tree each: first a cell, then a class and a value of each feature within it."""

from dataclasses import replace

import numpy as np

from credalpc.arrays import Floats, Ints
from credalpc.engine.jit import jit
from credalpc.model.leaves.base import Terms, draw
from credalpc.model.leaves.binned import Codes
from credalpc.model.leaves.forest.general import ForestQuestion
from credalpc.model.leaves.forest.nodes import CHILD, FEATURE, Weighted
from credalpc.model.leaves.forest.tapes import Evidence


def _random_cells(forest: Weighted, trees: Ints, rng: np.random.Generator) -> Ints:
    """A cell of each tree when nothing is known, which takes a single path."""
    nodes, at = forest.partition.nodes, forest.partition.starts[trees]
    while len(moving := np.flatnonzero(nodes[at, FEATURE] >= 0)):
        left = nodes[at[moving], CHILD]
        at[moving] = left + (rng.random(len(left)) >= forest.weight[left])
    return at


def _best_cells(
    evidence: Evidence, labels: Floats, rows: Ints, trees: Ints, rng: np.random.Generator | None
) -> tuple[Ints, Floats]:
    """For each row and its tree, a cell drawn by its mass or else the heaviest one, and its log-mass."""
    forest, cells, logs = evidence.forest, np.empty(len(rows), dtype=np.int64), np.empty(len(rows))
    for tape in evidence.tapes(rows, trees):
        pairs, nodes = tape.pair[tape.cells], tape.node[tape.cells]
        joint = forest.classes[forest.partition.nodes[nodes, CHILD]] * labels[rows[pairs]]
        masses = (
            tape.mass[tape.cells] * tape.factors[:, 0] * (joint.sum(axis=1) if rng else joint.max(axis=1))
        )
        # Whichever exponential clock rings first does so in proportion to its rate.
        scores = masses / rng.standard_exponential(len(masses)) if rng else masses
        firsts = np.flatnonzero(np.diff(pairs, prepend=-1))
        best = np.flatnonzero(scores == np.maximum.reduceat(scores, firsts)[pairs - pairs[0]])
        with np.errstate(divide="ignore"):
            cells[pairs[best]], logs[pairs[best]] = nodes[best], np.log(masses[best])
    return cells, logs


def _bins_within(
    forest: Weighted, column: int, table: Floats, trees: Ints, box: Ints, shares: Floats
) -> Ints:
    """The bin of one feature in each row's cell; see `_pick`."""
    order = forest.partition.order(column)
    chosen, orders = np.zeros(len(trees), dtype=np.int64), trees % len(order)
    shuffled = bool(forest.partition.shuffled[column] >= 0)
    _pick(np.array(table, order="C"), np.array(order, order="C"), orders, shuffled, box, shares, chosen)
    return chosen


def sample(forest: Weighted, trees: Ints, rows: Floats, terms: Terms, rng: np.random.Generator) -> Floats:
    question, bins = ForestQuestion(forest, rows, terms, [{}]), forest.partition.bins
    labels, missing, result = question.labels[:, 0], np.isnan(rows), rows.copy()
    cells = _random_cells(forest, trees, rng)
    if len(informed := np.flatnonzero(~missing.all(axis=1) | bool(terms))):
        cells[informed] = _best_cells(question.evidence, labels, informed, trees[informed], rng)[0]
    boxes = np.stack(forest.partition.boxes(cells), axis=2)
    for column in np.flatnonzero(missing.any(axis=0)).tolist():
        if column == len(bins.variables):
            values = draw(forest.classes[forest.partition.nodes[cells, CHILD]] * labels, rng).astype(
                np.float64
            )
        else:
            table = question.evidence.tables.get(
                column, bins.masses[np.newaxis, np.newaxis, bins.span(column)]
            )
            chosen = _bins_within(
                forest, column, table[:, 0], trees, boxes[:, column].copy(), rng.random(len(rows))
            )
            values = bins.draw(column, chosen, terms.get(column), rng)
        result[:, column] = np.where(missing[:, column], values, rows[:, column])
    return result


def mode(forest: Weighted, trees: Ints, rows: Floats) -> tuple[Floats, Floats]:
    """A tree is selective, so its best cell holds its most probable completion."""
    question, bins = ForestQuestion(forest, rows, {}, [{}]), forest.partition.bins
    labels, missing, result, logs = question.labels[:, 0], np.isnan(rows), rows.copy(), question.log_scale
    tables = {}
    for column in np.flatnonzero(missing[:, : len(bins.variables)].any(axis=0)).tolist():
        densities = bins.log_densities[bins.span(column)]
        tables[column] = np.exp(densities - densities.max())[np.newaxis, np.newaxis]
        logs = logs + missing[:, column] * densities.max()
    evidence = replace(question.evidence, tables=tables, largest=True)
    cells, masses = _best_cells(evidence, labels, np.arange(len(rows)), trees, None)
    boxes = np.stack(forest.partition.boxes(cells), axis=2)
    for column, table in tables.items():
        own = np.flatnonzero(missing[:, column])
        chosen = _bins_within(
            forest, column, table[:, 0], trees[own], boxes[own, column], np.full(len(own), -1.0)
        )
        result[own, column] = bins.peaks[bins.span(column)][chosen]
    if rows.shape[1] > len(bins.variables):
        best = forest.classes[forest.partition.nodes[cells, CHILD]].argmax(axis=1)
        result[:, -1] = np.where(missing[:, -1], best, rows[:, -1])
    return result, logs + masses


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
        total, best = 0.0, -1.0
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
