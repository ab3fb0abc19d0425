"""Raw cells turned into numbers, dates or categories. A cell that does not fit is an error, never a guess."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from credalpc.arrays import Floats, Ints
from credalpc.data.cells import CODE
from credalpc.data.rows import listed
from credalpc.errors import DataError
from credalpc.tables.dates import candidate_patterns, parse_dates
from credalpc.tables.options import ReadOptions
from credalpc.tables.sources import Source, holds_any, is_text
from credalpc.tables.spelling import MISSING, Names, decimal_mark, fold, number, tidy


@dataclass
class Column:
    """The raw cells of one column, an Arrow array, with each row's number in the file."""

    name: str
    cells: Any
    numbers: Ints

    @cached_property
    def text(self) -> Any:
        """The cells as an Arrow array of text, with "" where there is none."""
        try:
            return (self.cells if is_text(self.cells) else self.cells.cast(pa.string())).fill_null("")
        except pa.ArrowException:
            raise DataError(f"column {self.name!r} holds {self.cells.type}, not plain values") from None

    @cached_property
    def distinct(self) -> tuple[list[str], Ints]:
        """The distinct texts in order of appearance, and each row's position among them."""
        encoded = self.text.dictionary_encode()
        return encoded.dictionary.to_pylist(), np.asarray(encoded.indices)

    def row_of(self, position: int) -> int:
        """The first row that holds one of the distinct texts."""
        return int(np.argmax(self.distinct[1] == position))


class _Known(NamedTuple):
    """The positions of a variable's categories, by their spelling and, for numbers, by their value."""

    names: Names
    numeric: dict[float, int]

    @classmethod
    def of(cls, values: Sequence[Any]) -> "_Known":
        numeric = {float(value): index for index, value in enumerate(values) if isinstance(value, Real)}
        return cls(Names([str(value) for value in values]), numeric)


class CellReader:
    """Converts the columns of one file, and remembers what their cells showed about its spelling."""

    def __init__(self, source: Source, options: ReadOptions) -> None:
        self._source = source
        self._options = options
        self._missing = MISSING | {fold(word) for word in options.missing}
        spellings = {form for word in MISSING for form in (word, word.upper())} | {"NaN", *options.missing}
        self._usual_missing = pa.array(sorted(spellings))
        # -999 also marks -999.0, and the number itself in a typed column.
        numerals = [word for word in options.missing if not CODE.fullmatch(word)]
        self._missing_values = [value for value in pd.to_numeric(numerals, "coerce") if not np.isnan(value)]
        self._date_patterns: dict[str, list[str]] = {}
        self._known: dict[str, _Known] = {}
        self._assumed_point = False
        self.decimal = options.decimal

    def learn_decimal(self, columns: Iterable[Column]) -> None:
        """Settle the file's decimal mark, if it is still open and these columns show it."""
        if self.decimal is None:
            marked = (
                pc.filter(column.cells, pc.match_substring_regex(column.cells, "[0-9][.,][0-9]"))
                for column in columns
                if is_text(column.cells) and holds_any(column.cells, b".,")
            )
            self.decimal = decimal_mark(cell for cells in marked for cell in cells[:1000].to_pylist())
            if self.decimal and self._assumed_point:
                self.decimal = "."  # Rows already read cannot change, so a decimal comma is now an error.

    @property
    def mark(self) -> str:
        """The decimal mark, or while that is open, the one that goes with the file's separator."""
        return self.decimal or ("," if self._source.separator == ";" else ".")

    def is_missing(self, text: str) -> bool:
        """Whether the text marks a missing cell."""
        if self._missing_values and number(text, self.mark) in self._missing_values:
            return True
        return fold(text) in self._missing

    def refusal(self, column: Column, row: int, problem: str) -> DataError:
        """The error for one cell."""
        place = f"{self._source.label}, row {column.numbers[row]}, column {column.name!r}"
        return DataError(f"{place}: {column.text[row].as_py()[:60]!r} {problem}")

    def plain_numbers(self, column: Column) -> Floats | None:
        """The column, at Arrow's speed, if it holds only ordinary numbers and missing cells."""
        cells = column.cells
        if not is_text(cells):
            kinds = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_null)
            return _cast(cells, pa.float64()) if any(kind(cells.type) for kind in kinds) else None
        pointed = self.mark == "."
        if pointed and not self._options.missing and (values := _cast(cells, pa.float64())) is not None:
            return values
        if not pointed and holds_any(cells, b"."):
            return None
        cells = self._bare(cells)
        return _cast(pc.replace_substring(cells, ",", ".") if self.decimal == "," else cells, pa.float64())

    def _bare(self, cells: Any) -> Any:
        """Text without padding or quotes, and null for the usual marks of a missing cell."""
        cells = pc.ascii_trim(cells, " '")
        return pc.if_else(pc.is_in(cells, self._usual_missing), None, cells)

    def numbers(self, column: Column, remedy: str = "") -> Floats:
        """The column as numbers, with NaN where a cell is missing."""
        values = self.plain_numbers(column)
        if values is None:
            texts, codes = column.distinct
            values = np.array([self._number(column, index, remedy) for index in range(len(texts))])[codes]
        if self.decimal is None and is_text(column.cells):
            self._assumed_point |= holds_any(column.cells, b".")
        if self._missing_values:
            values = np.where(np.isin(values, self._missing_values), np.nan, values)
        if np.isinf(values).any():
            problem = "is not a finite number; correct it, or name it with --missing"
            raise self.refusal(column, int(np.isinf(values).argmax()), problem)
        return values

    def _number(self, column: Column, position: int, remedy: str) -> float:
        text = column.distinct[0][position]
        if self.is_missing(text):
            return np.nan
        readings = {number(text, mark) for mark in self.decimal or ".,"}
        found = [reading for reading in readings if reading is not None]
        if len(found) == 1:
            return found[0]
        if found:
            problem = f"may mean {min(found):g} or {max(found):g}; pass --decimal . or --decimal ,"
        elif self.decimal and number(text, "," if self.decimal == "." else ".") is not None:
            problem = f"does not use the file's decimal mark, {self.decimal!r}; correct it, or pass --decimal"
        else:
            problem = f"is not a number; correct it, or name it with --missing{remedy}"
        raise self.refusal(column, column.row_of(position), problem)

    def dates(self, column: Column, remedy: str = "") -> Any:
        """The column as UTC times, with NaT where a cell is missing."""
        if pa.types.is_timestamp(column.cells.type) or pa.types.is_date(column.cells.type):
            return _cast(column.cells, pa.timestamp("us"))
        # Arrow reads ISO 8601, either with a zone in every cell or in none.
        for zone in () if self._options.date_format else (None, "UTC"):
            if (values := _cast(self._bare(column.text), pa.timestamp("us", zone))) is not None:
                return values
        raw, codes = column.distinct
        present = np.flatnonzero([not self.is_missing(text) for text in raw])
        values = np.full(len(raw), "NaT", "datetime64[us]")
        if len(present):
            values[present] = self._dates(column, present, [tidy(raw[index]) for index in present], remedy)
        return values[codes]

    def _dates(self, column: Column, positions: Ints, texts: list[str], remedy: str) -> Any:
        stated = [self._options.date_format] if self._options.date_format else None
        patterns = stated or self._date_patterns.get(column.name) or candidate_patterns(texts)
        sample = texts[:: len(texts) // 50 + 1]
        likely = [pattern for pattern in patterns if not np.isnat(parse_dates(sample, pattern)).all()]
        readings = {pattern: parse_dates(texts, pattern) for pattern in likely or patterns[:1]}
        complete = [pattern for pattern, values in readings.items() if not np.isnat(values).any()]
        if not complete:
            failed = min((np.isnat(values) for values in readings.values()), key=np.count_nonzero)
            problem = f"is not a date in the column's spelling; correct it, or pass --date-format{remedy}"
            raise self.refusal(column, column.row_of(positions[failed.argmax()]), problem)
        for other in complete[1:]:
            differ = readings[other] != readings[complete[0]]
            if differ.any():
                problem = f"can be read two ways; pass --date-format {complete[0]!r} or {other!r}"
                raise self.refusal(column, column.row_of(positions[differ.argmax()]), problem)
        self._date_patterns[column.name] = complete
        return readings[complete[0]]

    def categories(self, column: Column, known: Sequence[Any]) -> Any:
        """The column as a pandas categorical of the known values. Other texts are kept as further values."""
        texts, codes = column.distinct
        if column.name not in self._known:
            self._known[column.name] = _Known.of(known)
        names, numeric = self._known[column.name]
        unseen: dict[str, int] = {}

        def code(position: int, text: str) -> int:
            matches = names.find(text)
            if len(matches) > 1:
                problem = f"could be any of {listed([known[index] for index in matches])}"
                raise self.refusal(column, column.row_of(position), problem)
            if matches:
                return matches[0]
            if self.is_missing(text):
                return -1
            value = {"true": 1.0, "false": 0.0}.get(fold(text), number(text, self.mark))
            if value is not None and value in numeric:
                return numeric[value]
            return len(known) + unseen.setdefault(tidy(text), len(unseen))

        table = np.array([code(position, text) for position, text in enumerate(texts)])
        return categorical(table[codes], [*known, *unseen])


def categorical(codes: Ints, values: Sequence[Any]) -> Any:
    """A pandas categorical whose values keep their types. The code -1 is a missing cell."""
    uniform = len({type(value) for value in values}) == 1
    return pd.Categorical.from_codes(codes, pd.Index(values, dtype=None if uniform else object))


def _cast(cells: Any, kind: Any) -> NDArray[Any] | None:
    """Arrow cells as a NumPy array of another type, or None if some cell does not fit it."""
    try:
        cells[:64].cast(kind, safe=False)  # A failing cast is slow, so try a few cells first.
        return np.asarray(cells.cast(kind, safe=False).to_numpy(zero_copy_only=False))
    except pa.ArrowInvalid:
        return None
