"""A table read for a model, in pieces: each column is read as the model's variable of that name."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow.compute as pc

from credalpc.arrays import Ints
from credalpc.data.variables import Variable
from credalpc.tables.cells import CellReader, Column
from credalpc.tables.columns import column_names, find_column, match_columns
from credalpc.tables.options import AUTOMATIC, ReadOptions
from credalpc.tables.sources import Batch, Source, is_text, open_source


@dataclass(frozen=True)
class Piece:
    """Consecutive rows: the model's variables, the columns carried along, and the rows' numbers."""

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
        optional: Collection[str],
        carry: Sequence[str],
    ) -> None:
        positions = match_columns(source, [variable.name for variable in variables], optional)
        self._columns = [
            (variable, positions[variable.name]) for variable in variables if variable.name in positions
        ]
        self._carried = {
            column_names(source)[index]: index for index in (find_column(source, n) for n in carry)
        }
        self._reader = CellReader(source, options)
        self.source = source

    def __iter__(self) -> Iterator[Piece]:
        return map(self._convert, self.source.batches)

    def _convert(self, batch: Batch) -> Piece:
        columns = [(v, Column(v.name, batch.columns[index], batch.numbers)) for v, index in self._columns]
        self._reader.learn_decimal(column for variable, column in columns if variable.kind == "number")
        frame = pd.DataFrame({v.name: self._read(v, column) for v, column in columns}, copy=False)
        carried = {name: _as_written(batch.columns[index]) for name, index in self._carried.items()}
        return Piece(frame, carried, batch.numbers)

    def _read(self, variable: Variable, column: Column) -> Any:
        if variable.kind == "category":
            return self._reader.categories(column, variable.categories)
        return self._reader.dates(column) if variable.kind == "date" else self._reader.numbers(column)


def _as_written(cells: Any) -> Any:
    if is_text(cells):
        cells = pc.replace_substring_regex(pc.utf8_trim_whitespace(cells), "^'(.*)'$", r"\1")
    return pd.arrays.ArrowExtensionArray(cells)


@contextmanager
def open_scoring(
    path: str | Path,
    variables: Sequence[Variable],
    options: ReadOptions = AUTOMATIC,
    *,
    optional: Collection[str] = (),
    carry: Sequence[str] = (),
) -> Iterator[ScoringTable]:
    """Open a table to be read according to a model's variables. Memory does not grow with its length.

    Parameters
    ----------
    optional : variables that the table need not have.
    carry : columns to hand on as they are written, such as identifiers.
    """
    with open_source(path, options) as source:
        yield ScoringTable(source, variables, options, optional, carry)
