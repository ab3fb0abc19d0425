"""Writing tables piece by piece, as CSV that is safe to open in a spreadsheet or as Parquet."""

import gzip
import re
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import IO, Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from credalpc.arrays import Floats, Ints
from credalpc.data.tables import Coded
from credalpc.engine.jit import jit
from credalpc.errors import DataError
from credalpc.formats.atomic import atomic_write
from credalpc.tables.overlap import consume_behind

#: Some rows, by column: NumPy arrays of numbers, Arrow arrays or `Coded` labels.
Columns = Mapping[str, Any]
Bytes = NDArray[np.uint8]

# A spreadsheet runs a cell that starts with one of these, unless it is a number or the sign alone.
_FORMULA = r"^(\s*[=+@-]|[\t\r])"
_HARMLESS = r"^[+-]([0-9]+\.?[0-9]*([eE][+-]?[0-9]+)?)?$"
_NO_TEXT = pa.array([""], pa.large_string())
_NEWLINE = ord("\n")
# The text of so few rows reuses its memory, where more would be fetched from the system page by page.
_RUN_ROWS = 1 << 14


def write_table(pieces: Iterator[Columns], path: Path) -> None:
    """Write at least one piece as one table, atomically, in the format that the path's ending names."""
    endings = [ending.lower() for ending in path.suffixes[-2:]]
    if endings and endings[-1] in (".xlsx", ".xls", ".ods"):
        raise DataError(f"cannot write {path}: write a .csv file, which spreadsheets open")
    separator = "\t" if ".tsv" in endings else ","
    with atomic_write(path) as file:
        if endings[-1:] == [".parquet"]:
            _write_parquet(pieces, file)
        elif endings[-1:] == [".gz"]:
            with gzip.GzipFile("", "wb", compresslevel=1, fileobj=file) as packed:
                write_csv(pieces, packed, separator)
        else:
            write_csv(pieces, file, separator)


def write_csv(pieces: Iterator[Columns], file: IO[bytes] | gzip.GzipFile, separator: str = ",") -> None:
    """Write at least one piece as one UTF-8 table. Numbers keep every digit."""

    def write(columns: Columns) -> None:
        for some in _runs(columns):
            rest = _lines(some, separator)
            # Unbuffered standard output may take only part of what it is given.
            while len(rest):
                rest = rest[file.write(rest) :]

    first = next(pieces)
    header = {name: pa.array([name]) for name in first}
    consume_behind(write, chain([header, first], pieces))


def _runs(columns: Columns) -> Iterator[Columns]:
    """A piece in runs of rows."""
    first = next(iter(columns.values()))
    for start in range(0, len(first.codes if isinstance(first, Coded) else first), _RUN_ROWS):
        run = slice(start, start + _RUN_ROWS)
        yield {
            name: Coded(cells.codes[run], cells.levels) if isinstance(cells, Coded) else cells[run]
            for name, cells in columns.items()
        }


def _lines(columns: Columns, separator: str) -> memoryview:
    """The bytes of a line for each row. Arrow's own casts and joins take as long as scoring a small model."""
    texts, spans, size = [], [], 0
    for column in columns.values():
        text, starts, stops = _numbers(column) if _is_finite(column) else _spans(*_fields(column, separator))
        texts.append(text)
        spans.append((starts + size, stops + size))
        size += len(text)
    places = np.array(spans, dtype=np.int64)
    out = np.empty((places[:, 1] - places[:, 0] + 1).sum(), dtype=np.uint8)
    _join(np.concatenate(texts), places, ord(separator), out)
    return out.data


@jit
def _join(text: Bytes, places: Ints, separator: int, out: Bytes) -> None:
    """``places`` has each field's start and stop in the text, as (columns, 2, rows)."""
    at = 0
    for row in range(places.shape[2]):
        for column in range(len(places)):
            for index in range(places[column, 0, row], places[column, 1, row]):
                out[np.uint64(at)], at = text[np.uint64(index)], at + 1
            out[at], at = separator, at + 1
        out[at - 1] = _NEWLINE


def _is_finite(column: Any) -> bool:
    return getattr(column, "dtype", None) == np.float64 and len(column) > 0 and np.isfinite(column).all()


def _numbers(column: Floats) -> tuple[Bytes, Ints, Ints]:
    """Floats printed with the fewest digits that read back the same, and where each starts and stops."""
    text = np.frombuffer(
        orjson.dumps(np.ascontiguousarray(column), option=orjson.OPT_SERIALIZE_NUMPY), np.uint8
    )
    stops = np.append(np.flatnonzero(text == ord(",")), len(text) - 1)
    return text, np.append(0, stops[:-1]) + 1, stops


def _spans(fields: Any, codes: Ints) -> tuple[Bytes, Ints, Ints]:
    """The same for `_fields`. The code of a missing cell, -1, finds an empty text after the others."""
    _, offsets, text = pa.concat_arrays([fields.cast(_NO_TEXT.type), _NO_TEXT]).buffers()
    ends = np.frombuffer(offsets, np.int64, len(fields) + 2)
    return np.frombuffer(text, np.uint8), ends[:-1][codes], ends[1:][codes]


def _fields(column: Any, separator: str) -> tuple[Any, Ints]:
    """A column as an Arrow array of CSV fields, and each row's position in it."""
    if isinstance(column, Coded):
        return _quoted(_texts(column.levels), separator), column.codes
    array = _arrow(column)
    if pa.types.is_boolean(array.type):
        return _texts([False, True]), np.asarray(array.cast(pa.int64()).fill_null(-1))
    text = array.cast(pa.string()).fill_null("")
    return text if pa.types.is_primitive(array.type) else _quoted(text, separator), np.arange(len(text))


def _quoted(text: Any, separator: str) -> Any:
    """Text as CSV fields. An apostrophe in front stops a spreadsheet from taking one for a formula."""
    # Semicolons too, since some locales' spreadsheets split on them.
    special = f'[{re.escape(separator)};"\r\n]'
    if not pc.any(pc.match_substring_regex(text, f"{_FORMULA}|{special}")).as_py():
        return text
    risky = pc.and_not(pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _HARMLESS))
    text = pc.if_else(risky, pc.binary_join_element_wise("'", text, ""), text)
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(text, special), quoted, text)


def _texts(labels: list[Any]) -> Any:
    """Labels as an Arrow array of text, with | between a tuple's members."""
    texts = ["|".join(map(str, label)) if isinstance(label, tuple) else str(label) for label in labels]
    return pa.array(texts, pa.string())


def _arrow(cells: Any) -> Any:
    """A column as an Arrow array. Labels keep their type if all are numbers or booleans, and else are text."""
    if not isinstance(cells, Coded):
        return pa.array(cells, from_pandas=True) if isinstance(cells, np.ndarray) else cells
    plain = all(isinstance(label, int | float) for label in cells.levels)
    numbers = np.array(cells.levels if plain else None)
    levels = _texts(cells.levels) if numbers.dtype == object else pa.array(numbers)
    return levels.take(pa.array(cells.codes, mask=cells.codes < 0))


def _write_parquet(pieces: Iterator[Columns], file: IO[bytes]) -> None:
    import pyarrow.parquet

    def table(columns: Columns) -> Any:
        return pa.table({name: _arrow(cells) for name, cells in columns.items()})

    first = next(pieces)
    with pyarrow.parquet.ParquetWriter(file, table(first).schema) as writer:
        consume_behind(lambda columns: writer.write_table(table(columns)), chain([first], pieces))
