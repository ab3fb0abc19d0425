"""A table read for a model, in pieces: each column is read as the model's variable of that name."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from credalpc.arrays import Ints
from credalpc.data.variables import Variable
from credalpc.errors import DataError
from credalpc.tables.cells import CellReader, Column
from credalpc.tables.columns import column_names, find_column, match_columns
from credalpc.tables.options import AUTOMATIC, ReadOptions
from credalpc.tables.overlap import produced_ahead
from credalpc.tables.sources import Batch, Source, open_source
from credalpc.tables.spelling import fold


@dataclass(frozen=True)
class Piece:
    """Consecutive rows: the model's variables, the Arrow columns carried along, and the rows' numbers."""

    frame: Any
    carried: dict[str, Any]
    numbers: Ints


class ScoringTable:
    """An open table. Iterating over it, once, gives its pieces."""

    def __init__(
        self,
        source: Source,
        variables: Sequence[Variable],
        options: ReadOptions,
        unread: Collection[str],
        carry: Sequence[str],
        places: Mapping[str, str],
    ) -> None:
        positions = match_columns(source, [variable.name for variable in variables], {*unread, *places})
        positions |= {name: find_column(source, place) for name, place in places.items()}
        self._columns = [(v, positions[v.name]) for v in variables if v.name not in unread]
        # Without names, the classes, which come last, show whether the columns are in the model's order.
        self._witness = [
            (v, positions[v.name])
            for v in variables[-1:]
            if source.headless and v.categories and v.name in unread and v.name in positions
        ]
        source.totals -= {fold(str(value)) for v, at in self._columns if at == 0 for value in v.categories}
        kept = [find_column(source, name) for name in carry]
        self._carried = {column_names(source)[index]: index for index in kept}
        if len(self._carried) < len(set(kept)):
            raise DataError(f"{source.label}: two of the columns to keep have the same name; rename one")
        self._reader = CellReader(source, options)
        self.source = source

    def __iter__(self) -> Iterator[Piece]:
        return produced_ahead(map(self._convert, self.source.batches))

    def whole(self) -> Piece:
        """All the pieces as one, in memory, without the columns carried along."""
        pieces = list(self)
        # Pieces may differ in their unknown categories.
        texts = {variable.name: object for variable, _ in self._columns if variable.kind == "category"}
        frame = pd.concat([piece.frame.astype(texts) for piece in pieces], ignore_index=True)
        numbers = np.concatenate([piece.numbers for piece in pieces])
        return Piece(frame.astype(dict.fromkeys(texts, "category")), {}, numbers)

    def _convert(self, batch: Batch) -> Piece:
        columns = [(v, Column(v.name, batch.columns[index], batch.numbers)) for v, index in self._columns]
        self._reader.learn_decimal(column for variable, column in columns if _holds_numbers(variable))
        for variable, index in self._witness:
            self._check_place(variable, Column(variable.name, batch.columns[index], batch.numbers))
        cells = {variable.name: self._read(variable, column) for variable, column in columns}
        frame = pd.DataFrame(cells, index=pd.RangeIndex(len(batch.numbers)), copy=False)
        carried = {
            name: _as_written(Column(name, batch.columns[index], batch.numbers))
            for name, index in self._carried.items()
        }
        return Piece(frame, carried, batch.numbers)

    def _check_place(self, variable: Variable, column: Column) -> None:
        codes = self._reader.categories(column, variable.categories).codes
        if (foreign := codes >= len(variable.categories)).mean() > 0.5:
            problem = "is not one of its values, so the columns are not in the model's order; add a header"
            raise self._reader.refusal(column, int(foreign.argmax()), problem)

    def _read(self, variable: Variable, column: Column) -> Any:
        if variable.kind == "category":
            return self._reader.categories(column, variable.categories)
        return self._reader.dates(column) if variable.kind == "date" else self._reader.numbers(column)


def _holds_numbers(variable: Variable) -> bool:
    return variable.kind == "number" or any(isinstance(value, float) for value in variable.categories)


def _as_written(column: Column) -> Any:
    if pa.types.is_primitive(column.cells.type) or pa.types.is_decimal(column.cells.type):
        return column.cells
    cells = pc.utf8_trim_whitespace(column.text)
    quoted = pc.any(pc.starts_with(cells, "'")).as_py()
    return pc.replace_substring_regex(cells, "^'(.*)'$", r"\1") if quoted else cells


@contextmanager
def open_scoring(
    path: str | Path,
    variables: Sequence[Variable],
    options: ReadOptions = AUTOMATIC,
    *,
    unread: Collection[str] = (),
    carry: Sequence[str] = (),
    places: Mapping[str, str] | None = None,
) -> Iterator[ScoringTable]:
    """Open a table to be read according to a model's variables. Memory does not grow with its length.

    Parameters
    ----------
    unread : variables that are not wanted, though a table without a header may have columns for them.
    carry : columns to hand on as they are written, such as identifiers.
    places : for a variable whose column goes by another name, that name or its position from 1.
    """
    with open_source(path, options) as source:
        yield ScoringTable(source, variables, options, unread, carry, places or {})
