"""From the arguments that users pass to encoded factors and evidence."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from credalpc.data.rows import Rows, encode, encode_value
from credalpc.data.tables import as_table
from credalpc.errors import DataError
from credalpc.model.factors import Between, OneOf, Soft, Term, as_term, is_factor
from credalpc.model.layout import Layout
from credalpc.queries.expectation import Evidence
from credalpc.queries.query import Query, position, soft_query


def _items(values: Any, what: str) -> Mapping[str, Any]:
    if not isinstance(values, Mapping):
        raise DataError(f"{what} must be a dict keyed by the names of variables, not {values!r}")
    return values


def factors_of(layout: Layout, factors: Any) -> dict[int, Term]:
    positions = {position(layout, name): factor for name, factor in _items(factors, "the factors").items()}
    return {index: as_term(layout.variables[index], factor) for index, factor in positions.items()}


def event_of(layout: Layout, event: Any) -> dict[int, Term]:
    for name, value in _items(event, "the event").items():
        if is_factor(value) and not isinstance(value, (Between, OneOf)):
            raise DataError(
                f"an event on {name!r} is a value, Between or OneOf, not {value!r}; see expectation"
            )
    return factors_of(layout, event)


def evidence_of(layout: Layout, given: Any, soft: Mapping[str, Any] | None = None) -> Evidence:
    """A dict is one query, and anything else a table with a query in each row."""
    query = soft_query(layout, soft)
    if given is not None and not isinstance(given, Mapping):
        # An absent column is unobserved, so a misspelt one would silently drop evidence.
        names = as_table(given).names
        if names is not None and not layout.index.keys() <= set(names):
            for name in names:
                position(layout, name)
        return Evidence(encode(given, layout.variables, optional=tuple(layout.index)), query, single=False)
    terms, cells = dict(query.terms), np.full((1, len(layout.variables)), math.nan)
    for name, value in (given or {}).items():
        index = position(layout, name)
        if isinstance(value, (Between, OneOf, Soft)) and index not in terms and index not in query.soft:
            terms[index] = as_term(layout.variables[index], value)
        elif is_factor(value):
            raise DataError(
                f"evidence on {name!r} is one value, Between, OneOf or Soft, not {value!r}. For many rows pass "
                "an array or a frame, and give Window or GaussianError under soft= beside an observed value"
            )
        else:
            cells[0, index] = encode_value(layout.variables[index], value)
    columns = np.where(np.isnan(cells[0]), -1, np.arange(cells.shape[1]))
    return Evidence(Rows.of(cells, columns), Query(terms, query.soft), single=True)


def rows_of(layout: Layout, X: Any, target: str | None = None) -> Rows:
    """A table, which may lack the target, or one row as a dict of values."""
    if isinstance(X, Mapping) and not any(map(is_factor, X.values())) and not any(map(np.ndim, X.values())):
        return evidence_of(layout, X).rows
    return encode(X, layout.variables, optional=() if target is None else (target,))
