"""The best guess for each missing cell: a number's conditional mean, and a category's most probable value."""

import numpy as np

from credalpc.arrays import Floats, Ints
from credalpc.data.rows import Rows
from credalpc.model.factors import Moment
from credalpc.model.layout import Layout
from credalpc.model.leaves.binomial import Binomial
from credalpc.model.leaves.categorical import Categorical, Indicator
from credalpc.model.leaves.gaussian import Gaussian
from credalpc.queries.asking import factors_of
from credalpc.queries.classes import ClassQueries
from credalpc.queries.expectation import Evidence, expectation
from credalpc.queries.query import NO_QUERY
from credalpc.train.marginals import Marginals
from credalpc.train.passes import Passes

#: With gaps in fewer columns, a query for each costs less than setting up the passes of EM.
_MANY_COLUMNS = 8


def best_guesses(layout: Layout, values: Floats, logs: Floats, threads: int) -> Floats:
    """Complete encoded rows that have the log-likelihoods ``logs``, each cell given its row's observed ones."""
    missing, completed = np.isnan(values), values.copy()
    univariate = set(layout.families) <= {Binomial, Categorical, Gaussian, Indicator}
    if univariate and missing.any(axis=0).sum() >= _MANY_COLUMNS:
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
    leaves: dict[int, list[tuple[Ints, Floats]]] = {
        int(j): [] for j in np.flatnonzero(np.isnan(values).any(axis=0))
    }
    for leaf, (column,), units in layout.stacks[0]:
        if column in leaves:
            table = leaf.mean[:, np.newaxis] if isinstance(leaf, Gaussian) else np.exp(leaf.constants())
            leaves[column].append((passes.flow_rows[units], table))
    for rows, found, flows in passes.tiles(values, np.arange(len(values)), 1.0):
        # The units of a block share one exponent here. A row that lost mass to that is left to the queries.
        gaps = np.isnan(values[rows]) & np.isclose(found, logs[rows], 1e-5, 1e-9)[:, np.newaxis]
        for column in np.flatnonzero(gaps.any(axis=0)).tolist():
            lanes = np.flatnonzero(gaps[:, column])
            mixed = sum(flows[own][:, lanes].T @ table for own, table in leaves[column])
            guesses = np.argmax(mixed, axis=1) if layout.variables[column].categories else np.ravel(mixed)
            values[rows[lanes], column] = guesses
