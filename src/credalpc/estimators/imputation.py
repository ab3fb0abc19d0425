"""The best guess for each missing cell: a number's conditional mean, and a category's most probable value."""

from collections import defaultdict
from typing import Any

import numpy as np

from credalpc.arrays import Floats
from credalpc.data.rows import Rows
from credalpc.model.factors import Moment
from credalpc.model.layout import Layout
from credalpc.model.leaves.base import Leaf
from credalpc.queries.asking import factors_of
from credalpc.queries.classes import ClassQueries
from credalpc.queries.expectation import Evidence, expectation
from credalpc.queries.query import NO_QUERY
from credalpc.train.marginals import Marginals
from credalpc.train.passes import Passes

#: What it costs, in queries about one cell, to set up a column's query, to set up the passes, and to pass a row.
_COLUMN_COST, _PASSES_COST, _ROW_COST = 100, 800, 3


def best_guesses(layout: Layout, values: Floats, logs: Floats, threads: int) -> Floats:
    """Complete encoded rows that have the log-likelihoods ``logs``, each cell given its row's observed ones."""
    missing, completed = np.isnan(values), values.copy()
    guessing = all(family.guesses is not Leaf.guesses for family in layout.families)
    asking = _COLUMN_COST * missing.any(axis=0).sum() + missing.sum()
    if guessing and asking > _PASSES_COST + _ROW_COST * len(values):
        _fill_from_flows(layout, completed, logs, threads)
    for column in np.flatnonzero(np.isnan(completed).any(axis=0)).tolist():
        gaps = np.isnan(completed[:, column])
        completed[gaps, column] = _column(layout, column, Rows.of(values[gaps]), threads)
    return completed


def _column(layout: Layout, column: int, rows: Rows, threads: int) -> Floats:
    variable = layout.variables[column]
    if variable.categories:
        return np.asarray(ClassQueries(layout, column, threads=threads).posterior(rows).argmax(axis=1))
    terms = factors_of(layout, {variable.name: Moment(1)})
    return expectation(layout, terms, Evidence(rows, NO_QUERY, False), threads)


def _fill_from_flows(layout: Layout, values: Floats, logs: Floats, threads: int) -> None:
    """One pass up and down for all columns: a missing cell's distribution is its leaves', mixed by their flows."""
    passes = Passes(layout, Marginals.of(values, layout.variables), 0.0, len(values), threads, keeping=True)
    for rows, found, flows in passes.tiles(values, np.arange(len(values)), 1.0):
        # The units of a block share one exponent here. A row that lost mass to that is left to the queries.
        cells, mixed = values[rows], defaultdict[int, Any](float)
        gaps = np.isnan(cells) & np.isclose(found, logs[rows], 1e-5, 1e-9)[:, np.newaxis]
        for leaf, columns, units in layout.stacks[0]:
            if len(lanes := np.flatnonzero(gaps[:, columns].any(axis=1))):
                own = flows[passes.flow_rows[units]][:, lanes].T
                for column, guess in zip(
                    columns, leaf.guesses(cells[lanes[:, np.newaxis], columns], own), strict=True
                ):
                    mixed[column] += guess[gaps[lanes, column]]
        for column, total in mixed.items():
            guesses = total.argmax(axis=1) if layout.variables[column].categories else total[:, 0]
            values[rows[gaps[:, column]], column] = guesses
