"""The likelihood of rows, precise or bounded."""

import numpy as np

from credalpc.arrays import Floats
from credalpc.data.rows import Rows
from credalpc.engine.expectations import Evaluation, evaluate
from credalpc.model.layout import Layout
from credalpc.queries.bounds import Bounds
from credalpc.queries.leafsteps import Mode
from credalpc.queries.plan import plan_for
from credalpc.queries.query import NO_QUERY, Query
from credalpc.queries.settable import SetTable, precise_table
from credalpc.tiles.single import SinglePrecision


def _logs(table: SetTable, level: float, rows: Rows, threads: int, query: Query, ends: int) -> Floats:
    plan, logs = plan_for(table, query), np.empty((len(rows), ends))
    plan.run(
        query,
        evaluate,
        Evaluation(slots=plan.program.roots, roots=ends, queries=1, logs=logs),
        rows,
        level,
        threads,
    )
    return logs


def log_likelihood(layout: Layout, rows: Rows, threads: int = 1, query: Query = NO_QUERY) -> Floats:
    """The log-density of each row's observed cells, under the query's soft evidence."""
    if not (query.soft or query.terms) and (single := SinglePrecision.of(layout)):
        return single.log_likelihood(query.visible(rows), threads)
    return _logs(precise_table(layout), 0.0, rows, threads, query, 1)[:, 0]


def unit_log_likelihoods(layout: Layout, block: int, rows: Rows) -> Floats:
    """The log-density of each row under each unit of one block, (n, width)."""
    plan, width = plan_for(precise_table(layout), NO_QUERY, Mode(descending=True)), layout.width_list[block]
    slots, logs = plan.program.places[plan.slots[layout.units(block)]], np.empty((len(rows), width))
    plan.run(NO_QUERY, evaluate, Evaluation(slots=slots, roots=width, queries=1, logs=logs), rows, 0.0, 1)
    return logs


def log_likelihood_bounds(
    table: SetTable, level: float, rows: Rows, threads: int = 1, query: Query = NO_QUERY
) -> Bounds:
    """Bounds on `log_likelihood`. Evidence is never negative, so they are exact on any circuit."""
    logs = _logs(table, level, rows, threads, query, 2)
    return Bounds(logs[:, 0], logs[:, 1], np.ones(len(rows), dtype=bool))
