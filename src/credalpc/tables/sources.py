"""A table file of any format, as a stream of raw cells."""

import codecs
import csv
import gzip
import shutil
import sys
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from credalpc.arrays import Ints
from credalpc.data.cells import array_seconds
from credalpc.data.rows import listed
from credalpc.errors import DataError
from credalpc.tables.dialect import Dialect, find_dialect
from credalpc.tables.options import ReadOptions
from credalpc.tables.spelling import MISSING, fold, is_number, number, tidy

BLOCK_BYTES = 1 << 22
BATCH_ROWS = 1 << 16
_UNREADABLE = (DataError, pa.ArrowException, csv.Error, UnicodeError, gzip.BadGzipFile, zlib.error, EOFError)


@dataclass(frozen=True)
class Batch:
    """Consecutive rows: an Arrow array for each column, and each row's number in the file."""

    columns: list[Any]
    numbers: Ints

    def take(self, rows: Any) -> "Batch":
        """The rows at the given positions."""
        return Batch([column.take(rows) for column in self.columns], self.numbers[rows])


@dataclass
class Source:
    """An open table. ``batches`` can be read once, and ``notes`` grows as it is."""

    label: str
    names: list[str]  # "" for a column without a name.
    batches: Iterator[Batch]
    headless: bool = False
    separator: str | None = None
    estimated_rows: int | None = None
    notes: list[str] = field(default_factory=list)
    #: What the first cell of a closing row of totals may say.
    totals: frozenset[str] = frozenset({"total", "totals", "grand total", "sum"})


def is_text(column: Any) -> bool:
    """Whether an Arrow array holds text."""
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def holds_any(column: Any, marks: bytes) -> bool:
    """Whether a text holds one of these characters. It may also see the other texts of the same block."""
    text = bytes(column.buffers()[2] or b"")
    return any(mark in text for mark in marks)


@contextmanager
def _naming(label: str) -> Iterator[None]:
    """Give the parsers' failures the file's name and a remedy."""
    try:
        yield
    except _UNREADABLE as error:
        reason = str(error)
        if isinstance(error, UnicodeError) or "invalid UTF8" in reason:
            reason = "its text is in another encoding; pass --encoding, such as cp1252"
        raise DataError(f"cannot read {label}: {reason}") from None


@contextmanager
def open_source(path: str | Path, options: ReadOptions) -> Iterator[Source]:
    """Open delimited text, which may be gzipped, Parquet or a workbook. ``-`` is standard input."""
    label = "standard input" if str(path) == "-" else str(path)
    with tempfile.TemporaryDirectory(prefix="credalpc-", ignore_cleanup_errors=True) as name:
        scratch = Path(name)
        with _naming(label):
            source = _open(label, _on_disk(path, scratch), scratch, options)
        source.batches = _data_rows(source, source.batches)
        yield source


def _on_disk(path: str | Path, scratch: Path) -> Path:
    """A pipe is copied to a file, because its first lines are read twice."""
    if str(path) != "-" and Path(path).is_file():
        return Path(path)
    with (scratch / "piped").open("wb") as copy:
        if str(path) == "-":
            shutil.copyfileobj(sys.stdin.buffer, copy)
        else:
            with Path(path).open("rb") as pipe:
                shutil.copyfileobj(pipe, copy)
    return scratch / "piped"


def _signature(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(4)


def _open(label: str, path: Path, scratch: Path, options: ReadOptions) -> Source:
    signature = _signature(path)
    if signature == b"PAR1":
        return _open_parquet(label, path)
    if signature not in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
        return _open_text(label, path, scratch, options)
    rows, sheet = _sheet_rows(path, options.sheet)
    rows = ([_unambiguous(cell, options.decimal) for cell in row] for row in rows)
    plain = ReadOptions(separator=",", quote='"', header=options.header, skip=options.skip)
    source = _open_text(label, _write_rows(rows, scratch / "sheet", ",", '"'), scratch, plain)
    if sheet is not None:
        source.label += f" (sheet {sheet!r}; --sheet picks another)"
        source.notes.append(f"read {source.label}")
    return source


def _open_parquet(label: str, path: Path) -> Source:
    import pyarrow.parquet

    file = pyarrow.parquet.ParquetFile(path, pre_buffer=False, buffer_size=1 << 16)
    described = (file.schema_arrow.pandas_metadata or {}).get("columns", [])
    dtypes = {column["field_name"]: column["numpy_type"] for column in described}

    def batches() -> Iterator[Batch]:
        first = 1
        for batch in file.iter_batches(BATCH_ROWS):
            columns = [_usual(batch[at], dtypes.get(name, "")) for at, name in enumerate(batch.schema.names)]
            yield Batch(columns, np.arange(first, first + len(batch)))
            first += len(batch)

    # pandas stores a frame's unnamed index under this name.
    names = ["" if name.startswith("__index_level_") else tidy(name) for name in file.schema_arrow.names]
    return Source(label, names, batches(), estimated_rows=file.metadata.num_rows)


def _usual(column: Any, pandas_dtype: str) -> Any:
    """A typed column as a data frame's would be read: a duration in seconds, and a period by its start."""
    if pa.types.is_duration(column.type):
        return pa.array(array_seconds(column.to_numpy(zero_copy_only=False)), from_pandas=True)
    if pandas_dtype.startswith("period["):
        import pandas as pd

        ordinals = column.cast(pa.int64()).fill_null(pd.NaT.value).to_numpy()
        return pa.array(
            pd.PeriodIndex.from_ordinals(ordinals, freq=pd.PeriodDtype(pandas_dtype).freq).start_time
        )
    return column.cast(pa.string()) if pa.types.is_string_view(column.type) else column


def _sheet_rows(path: Path, name: str | None) -> tuple[Iterable[list[Any]], str | None]:
    """A sheet's cells, and its name if it was picked from several."""
    import pandas as pd
    from python_calamine import CalamineError

    try:
        with path.open("rb") as file, pd.ExcelFile(file, engine="calamine") as book:
            sheets = book.sheet_names
            if name is not None and name not in sheets:
                raise DataError(f"it has no sheet {name!r}, only {listed(sheets)}")
            for sheet in sheets if name is None else [name]:
                cells = pd.read_excel(book, sheet, header=None, dtype=object, na_filter=False)
                if len(cells):
                    return cells.to_numpy().tolist(), sheet if name is None and sheets[1:] else None
    except CalamineError as error:
        raise DataError(f"it is not a readable workbook ({error})") from None
    raise DataError("it is empty")


def _unambiguous(cell: Any, decimal: str | None) -> Any:
    """A sheet's fraction as text that cannot be taken for thousands, whatever mark its text cells use."""
    if not isinstance(cell, float):
        return cell
    text = repr(cell)
    if decimal == ",":
        return text.replace(".", ",")
    return text + "0" if text[-4:-3] == "." and number(text, ",") is not None else text


def _write_rows(rows: Iterable[list[Any]], path: Path, separator: str, quote: str) -> Path:
    with path.open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator, quotechar=quote).writerows(rows)
    return path


def _is_gzipped(path: Path) -> bool:
    return _signature(path).startswith(b"\x1f\x8b")


def _text(path: Path, encoding: str) -> TextIO:
    encoding = "utf-8-sig" if encoding == "utf-8" else encoding
    if _is_gzipped(path):
        return gzip.open(path, "rt", encoding=encoding)
    return path.open(encoding=encoding)


def _open_text(label: str, path: Path, scratch: Path, options: ReadOptions) -> Source:
    wide = _signature(path)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    encoding = codecs.lookup("utf-16" if wide and options.encoding == "utf-8" else options.encoding).name
    with _text(path, encoding) as text:
        lines = list(islice(text, options.skip + 40))
        lines += text.readlines(1 << 16)[:300]
    dialect = find_dialect(lines, options)
    size = None if _is_gzipped(path) else path.stat().st_size * len(lines) // sum(map(len, lines))
    if dialect.padded or encoding != "utf-8":
        # Arrow parses UTF-8 without padding.
        with _text(path, encoding) as text:
            bare = (line.strip(" \n") + "\n" for line in text)
            rows = csv.reader(
                bare, delimiter=dialect.separator, quotechar=dialect.quote, skipinitialspace=True
            )
            path = _write_rows(rows, scratch / "plain", dialect.separator, dialect.quote)
    names = dialect.names or [""] * dialect.width
    batches = _parse(path, dialect)
    if options.quote is None:
        batches = (_without_open_quotes(batch, dialect) for batch in batches)
    source = Source(label, names, batches, dialect.names is None, dialect.separator, size)
    if dialect.titles:
        source.notes.append(f"skipped {_rows(dialect.titles)} above the table")
    return source


def _parse(path: Path, dialect: Dialect) -> Iterator[Batch]:
    """Stream a text file. Rows are numbered as a spreadsheet would show them."""
    blank: list[int] = []
    ragged: list[str] = []

    def on_ragged(row: Any) -> str:
        shown = row.number - dialect.lines_above + dialect.rows_above
        if not row.text.replace(dialect.separator, "").strip():
            blank.append(shown)
            return "skip"
        ragged.append(
            f"row {shown} has {row.actual_columns} fields where {row.expected_columns} are expected: "
            f"{row.text[:60]!r}"
        )
        return "error"

    names = [str(column) for column in range(dialect.width)]
    reading = pyarrow.csv.ReadOptions(
        column_names=names, skip_rows=dialect.lines_above, block_size=BLOCK_BYTES, use_threads=False
    )
    parsing = pyarrow.csv.ParseOptions(
        delimiter=dialect.separator,
        quote_char=dialect.quote,
        newlines_in_values=True,
        ignore_empty_lines=False,
        invalid_row_handler=on_ragged,
    )
    as_text = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
    stream = pa.input_stream(str(path), compression="gzip" if _is_gzipped(path) else None)
    first = dialect.rows_above + 1
    try:
        for block in pyarrow.csv.open_csv(stream, reading, parsing, as_text):
            following = np.arange(first, first + len(block) + len(blank))
            numbers = np.setdiff1d(following, blank, assume_unique=True)[: len(block)]
            for start in range(0, len(block), BATCH_ROWS):
                yield Batch(block.slice(start, BATCH_ROWS).columns, numbers[start : start + BATCH_ROWS])
            first = int(numbers[-1]) + 1 if len(block) else first
    except (pa.ArrowException, OSError) as error:
        if "Empty CSV" not in str(error):
            raise DataError(ragged[0] if ragged else str(error)) from None


def _without_open_quotes(batch: Batch, dialect: Dialect) -> Batch:
    """A stray quote swallows rows down to the next one in its column, and yet gives the right width."""
    for at, column in enumerate(batch.columns):
        if not holds_any(column, b"\n"):
            continue
        for row in pc.indices_nonzero(pc.match_substring(column, "\n")).to_pylist():
            first, second, *rest = (line.count(dialect.separator) for line in column[row].as_py().split("\n"))
            if (first, second) == (dialect.width - 1 - at, dialect.width - 1 if rest else at):
                raise DataError(
                    f"row {batch.numbers[row]} opens a quote that it does not close; "
                    "correct it, or pass --quote if its cell does run over several lines"
                )
    return batch


def _rows(count: int) -> str:
    return "1 row" if count == 1 else f"{count:,} rows"


def _without_empty_rows(batch: Batch) -> Batch:
    empty = np.arange(len(batch.numbers))
    for column in batch.columns:
        if not is_text(column) or not len(empty):
            return batch
        cells = column if len(empty) == len(column) else column.take(empty)
        empty = empty[np.asarray(pc.equal(pc.utf8_trim_whitespace(cells), "").fill_null(False))]
    return batch.take(np.delete(np.arange(len(batch.numbers)), empty)) if len(empty) else batch


def _ends_in_totals(source: Source, batch: Batch) -> bool:
    """Whether the last row holds such a word, which no row above it does, and otherwise only numbers."""
    word, *others = (column[-1].as_py() for column in batch.columns)
    if not isinstance(word, str) or fold(word).rstrip(":") not in source.totals:
        return False
    texts = [fold(cell) for cell in others if isinstance(cell, str)]
    figures = all(text.strip("-") in MISSING or is_number(text) for text in texts)
    return figures and batch.columns[0].to_pylist().count(word) == 1


def _data_rows(source: Source, batches: Iterator[Batch]) -> Iterator[Batch]:
    """Leave out empty rows and a closing row of totals."""
    held, skipped, count = None, 0, 0
    with _naming(source.label):
        for raw in batches:
            batch = _without_empty_rows(raw)
            skipped += len(raw.numbers) - len(batch.numbers)
            count += len(batch.numbers)
            if len(batch.numbers):
                if held is not None:
                    yield held
                held = batch
        if held is None:
            raise DataError("it has no rows of data")
    if skipped:
        source.notes.append(f"skipped {_rows(skipped)} with nothing in {'it' if skipped == 1 else 'them'}")
    if count > 1 and _ends_in_totals(source, held):
        source.notes.append(f"skipped row {held.numbers[-1]}, which holds totals")
        held = held.take(np.arange(len(held.numbers) - 1))
    if len(held.numbers):
        yield held
