"""What is asked of a circuit, in terms of the positions of its variables."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from credalpc.arrays import Floats, Ints
from credalpc.data.rows import Rows
from credalpc.errors import DataError
from credalpc.model.factors import GaussianError, Soft, Term, Window, soft_weights
from credalpc.model.layout import Layout
from credalpc.model.leaves.base import product_of

# Which of a query's functions a block is evaluated under: None where they all agree on its scope.
Channel = int | None


class Shape(NamedTuple):
    """All of a query that its program depends on. Sets of variables are the bits of a number."""

    weighed: int  # have a term or soft evidence in every channel
    soft: int  # have one that changes from row to row
    split: int  # differ between channels
    signed: int  # have a term that can be negative
    target: int | None
    read: int = 0  # have soft evidence and nothing else


@dataclass(frozen=True, eq=False)
class Query:
    """The expectation of ``terms`` times the evidence in each row, perhaps combined with the inputs.

    With a ``target``, there is an input for each of its categories, and they are a function of it. With a
    ``numerator``, there are two inputs: the query is the first times the expectation with those further
    terms, plus the second times the expectation without. The cells of a variable that has a term or is the
    target are ignored, unless it has ``soft`` evidence.
    """

    terms: Mapping[int, Term] = field(default_factory=dict)
    soft: Mapping[int, Window | GaussianError | Floats] = field(default_factory=dict)
    target: int | None = None
    numerator: Mapping[int, Term] = field(default_factory=dict)

    def shape(self) -> Shape:
        signed = {
            v for terms in (self.terms, self.numerator) for v, term in terms.items() if term.extent()[0] < 0
        }
        split = self.numerator if self.target is None else [self.target]
        return Shape(
            _bits({*self.terms, *self.soft}),
            _bits(self.soft),
            _bits(split),
            _bits(signed),
            self.target,
            _bits(self.soft.keys() - {*self.terms, *split}),
        )

    def visible(self, rows: Rows) -> Rows:
        """The rows without the cells that this query ignores."""
        ignored = {*self.terms, *self.numerator, self.target} - {None, *self.soft}
        hidden = [variable for variable in ignored if variable is not None and rows.columns[variable] >= 0]
        if not hidden:
            return rows
        columns = rows.columns.copy()
        columns[hidden] = -1
        return Rows(len(rows), columns, rows.chunk)

    def fixed_term(self, variable: int, channel: Channel, categories: int) -> Term | None:
        """A variable's term without its soft evidence."""
        if variable == self.target and channel is not None:
            return Term(weights=np.asarray(np.arange(categories) == channel, dtype=np.float64))
        return product_of(self.terms.get(variable), self.numerator.get(variable) if channel == 0 else None)

    def at_leaf(
        self, layout: Layout, variables: list[int], channel: Channel, rows: Floats, chosen: Ints | None = None
    ) -> tuple[Floats, dict[int, Term]]:
        """The rows and terms as a leaf over these variables sees them, for all rows or the chosen ones."""
        own, terms = rows[:, variables] if chosen is None else rows[chosen[:, np.newaxis], variables], {}
        for column, variable in enumerate(variables):
            term = self.fixed_term(variable, channel, len(layout.variables[variable].categories))
            if variable in self.soft:
                term = product_of(term, _soft_term(self.soft[variable], own[:, column].copy()))
            if term is not None:
                own[:, column], terms[column] = np.nan, term
        return own, terms


def _bits(variables: Any) -> int:
    return sum(1 << variable for variable in variables)


def _soft_term(soft: Window | GaussianError | Floats, cells: Floats) -> Term:
    if not isinstance(soft, np.ndarray):
        return soft.around(cells[:, np.newaxis])
    # The last two rows serve a missing cell and the code -1 of an unknown category.
    rows = np.vstack([soft, np.ones(len(soft)), np.zeros(len(soft))])
    return Term(weights=rows[np.nan_to_num(cells, nan=-2).astype(np.int64)])


def position(layout: Layout, name: Any) -> int:
    """Where a variable is among the circuit's."""
    if not isinstance(name, str) or name not in layout.index:
        names = list(layout.index)
        raise DataError(
            f"the circuit has no variable {name!r}; it has {names[:10]}{' and more' * (len(names) > 10)}"
        )
    return layout.index[name]


NO_QUERY = Query()


def soft_query(layout: Layout, soft: Mapping[str, Any] | None) -> Query:
    """The evidence in a ``soft=`` argument."""
    if soft is not None and not isinstance(soft, Mapping):
        raise DataError(f"soft must be a dict from columns to Window, GaussianError or Soft, not {soft!r}")
    if not soft:
        return NO_QUERY
    terms: dict[int, Term] = {}
    by_row: dict[int, Window | GaussianError | Floats] = {}
    for name, evidence in soft.items():
        index = position(layout, name)
        variable = layout.variables[index]
        if isinstance(evidence, Soft):
            weights = soft_weights(variable, evidence, matrix=True)
            if weights.ndim == 1:
                terms[index] = Term(weights=weights)
            else:
                by_row[index] = weights
        elif isinstance(evidence, (Window, GaussianError)) and variable.kind != "category":
            by_row[index] = evidence
        else:
            needed = "Soft" if variable.kind == "category" else "Window or GaussianError"
            raise DataError(f"soft evidence on {name!r} must be a {needed}, not {evidence!r}")
    return Query(terms, by_row)


def take(rows: Rows, indices: Ints) -> Rows:
    """A copy of some rows, given in rising order."""
    chunks = []
    for part, block in rows.parts() if len(indices) else ():
        first, last = np.searchsorted(indices, [part.start, part.stop])
        chunks.append(block.chunk(0, len(block))[indices[first:last] - part.start])
    return Rows.of(np.vstack(chunks) if chunks else np.empty((0, 0)), rows.columns)


def one_row(rows: Rows, index: int) -> Rows:
    return Rows.of(rows.chunk(index, index + 1), rows.columns)
