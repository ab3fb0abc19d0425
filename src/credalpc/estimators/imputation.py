"""The best guess for each missing cell: a number's conditional mean, and a category's most probable value."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from credalpc.arrays import Floats, Ints
from credalpc.data.rows import Rows
from credalpc.data.variables import Variable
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


def best_guesses(layout: Layout, values: Floats, logs: Floats, threads: int, levels: bool = False) -> Floats:
    """Complete encoded rows that have the log-likelihoods ``logs``, each cell given its row's observed ones.

    With ``levels``, categories are the levels of pixels, and get the one nearest to their mean.
    """
    missing, completed = np.isnan(values), values.copy()
    guessing = all(family.guesses is not Leaf.guesses for family in layout.families)
    asking = _COLUMN_COST * missing.any(axis=0).sum() + missing.sum()
    if guessing and asking > _PASSES_COST + _ROW_COST * len(values):
        for rows, column, guesses in _from_flows(layout, values, logs, threads):
            completed[rows, column] = _chosen(layout.variables[column], guesses, levels)
    for column in np.flatnonzero(np.isnan(completed).any(axis=0)).tolist():
        gaps = np.isnan(completed[:, column])
        guesses = _column(layout, column, Rows.of(values[gaps]), threads)
        completed[gaps, column] = _chosen(layout.variables[column], guesses, levels)
    return completed


def _chosen(variable: Variable, guesses: Floats, levels: bool) -> Floats:
    """From a column of means, or each category's probability."""
    if not variable.categories:
        return guesses[:, 0]
    return np.asarray(np.rint(guesses @ np.arange(guesses.shape[1])) if levels else guesses.argmax(axis=1))


def _column(layout: Layout, column: int, rows: Rows, threads: int) -> Floats:
    variable = layout.variables[column]
    if variable.categories:
        return ClassQueries(layout, column, threads=threads).posterior(rows)
    terms = factors_of(layout, {variable.name: Moment(1)})
    return expectation(layout, terms, Evidence(rows, NO_QUERY, False), threads)[:, np.newaxis]


def _from_flows(
    layout: Layout, values: Floats, logs: Floats, threads: int
) -> Iterator[tuple[Ints, int, Floats]]:
    """One pass up and down for all columns: a missing cell's distribution is its leaves', mixed by their flows."""
    passes = Passes(layout, Marginals.of(values, layout.variables), 0.0, len(values), threads, keeping=True)
    for rows, found, flows in passes.tiles(values, np.arange(len(values)), 1.0):
        # The units of a block share one exponent here. A row that lost mass to that is left to the queries.
        cells, mixed, totals = values[rows], defaultdict[int, Any](float), defaultdict[int, Any](float)
        gaps = np.isnan(cells) & np.isclose(found, logs[rows], 1e-5, 1e-9)[:, np.newaxis]
        for leaf, columns, units in layout.stacks[0]:
            if len(lanes := np.flatnonzero(gaps[:, columns].any(axis=1))):
                own = flows[passes.flow_rows[units]][:, lanes].T.astype(np.float64)
                for column, guess in zip(
                    columns, leaf.guesses(cells[lanes[:, np.newaxis], columns], own), strict=True
                ):
                    mixed[column] += guess[gaps[lanes, column]]
                    totals[column] += own[gaps[lanes, column]].sum(axis=1, keepdims=True)
        # Flows add up to 1 only as far as their logarithms were rounded, which a large mean would show.
        for column, total in totals.items():
            yield rows[gaps[:, column]], column, mixed[column] / total
