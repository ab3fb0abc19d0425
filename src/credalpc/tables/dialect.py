"""Where the table lies in a text file: its separator, its quote and its header row."""

import csv
import re
from collections import Counter
from dataclasses import dataclass
from functools import cache
from itertools import compress, product
from typing import NamedTuple

from credalpc.data.schema import MAX_COLUMNS
from credalpc.errors import DataError
from credalpc.tables.options import ReadOptions
from credalpc.tables.spelling import MISSING, fold, is_number, tidy

# On a tie the earlier wins: "1,5;2,5" holds two numbers, not three.
SEPARATORS = ("\t", ";", "|", ",")


@dataclass(frozen=True)
class Dialect:
    """How to parse a text file. ``names`` is None without a header, and ``""`` for an unnamed column."""

    separator: str
    quote: str
    padded: bool  # Spaces stand before quotes, or line the columns up.
    width: int
    names: list[str] | None
    lines_above: int  # Lines before the first row of data.
    rows_above: int  # The same in a spreadsheet's rows, which are fewer if a name or a title wraps.
    titles: int  # Those of them that hold something other than the names.


class _Row(NamedTuple):
    cells: list[str]
    number: int
    lines: range


def _split(lines: list[str], separator: str, quote: str) -> list[_Row]:
    """The rows that hold anything."""
    if separator == " ":
        lines = [line.strip() for line in lines]
    reader = csv.reader(lines, delimiter=separator, quotechar=quote, skipinitialspace=True)
    rows, start = [], 0
    for number, cells in enumerate(reader, 1):
        if "".join(cells).strip():
            rows.append(_Row(cells, number, range(start, reader.line_num)))
        start = reader.line_num
    return rows


def _usual_width(rows: list[_Row]) -> tuple[int, int]:
    """How many rows have the commonest number of fields above one, and that number."""
    widths = Counter(len(row.cells) for row in rows if len(row.cells) > 1)
    return max(((count, width) for width, count in widths.items()), default=(0, 1))


def _is_one_column(lines: list[str], options: ReadOptions) -> bool:
    """Whether the lines are single numbers below a single name, so that a comma in them separates nothing."""
    cells = [line for line in lines if fold(line) not in MISSING]
    if options.header is False:
        return options.decimal == "," and all(map(is_number, cells))
    return len(cells) > 1 and "," not in cells[0] and all(map(is_number, cells[1:]))


def _choose_marks(lines: list[str], options: ReadOptions) -> tuple[str, str]:
    """The separator and the quote that give the most rows of one width."""

    def regularity(marks: tuple[str, str]) -> float:
        rows = _split(lines, *marks)
        return _usual_width(rows)[0] / max(len(rows), 1)

    def best(separators: tuple[str, ...]) -> tuple[str, str]:
        return max(product(separators, options.quote or "\"'"), key=regularity)

    if options.separator is not None:
        return best((options.separator,))
    text = "".join(lines)
    present = tuple(separator for separator in SEPARATORS if separator in text)
    if present == (",",) and _is_one_column(lines, options):
        return best((";",))
    marks = best(present or (",",))
    # Spaces are everywhere, so they separate fields only where nothing else does.
    if regularity(marks) < 0.5 and regularity(spaced := best((" ",))) > 0.8:
        return spaced
    return marks


def _find_header(rows: list[list[str]], width: int) -> int | None:
    """The fullest row above the first that resembles data."""
    numeric = cache(is_number)
    body = [row for row in rows if len(row) == width]
    typical = body[len(body) // 2 :][:9]
    numbers = [2 * sum(numeric(row[column]) for row in typical) > len(typical) for column in range(width)]

    def resembles_data(row: list[str]) -> bool:
        counting = [cell for cell in row if cell.isdecimal()]
        if len(counting) > 2 and counting == [str(name) for name in range(len(counting))]:
            return False  # pandas numbers the columns of a frame that has no names.
        others = [other for other in body if other != row]
        votes = sum(
            numeric(cell) if numbers[column] else any(other[column] == cell for other in others)
            for column, cell in enumerate(row[:width])
            if cell
        )
        return 2 * votes > used

    used = sum(any(row[column] for row in body) for column in range(width))
    best, most = None, 0
    for index, row in enumerate(rows[:30]):
        # A header may repeat a name, or leave one blank as pandas does above its row numbers.
        named = best is not None and sum(map(bool, rows[best])) >= used - 1
        if resembles_data(row) or (named and any(map(numeric, compress(row, numbers)))):
            break
        names = len(set(row) - {""})
        if names > most and 2 * sum(map(bool, row)) > used:
            best, most = index, names
        if most >= used:
            break
    return best


def _fit_names(names: list[str], rows: list[_Row]) -> tuple[list[str], int]:
    """One name for each field of a row, though only the header or only the rows may end in a separator."""
    width = _usual_width(rows)[1] if len(names) > 1 else 1
    if any(names[width:]) or any("".join(row.cells[len(names) :]).strip() for row in rows):
        width = len(names)  # The parser will name the first row that disagrees.
    return (names + [""] * width)[:width], width


def find_dialect(lines: list[str], options: ReadOptions) -> Dialect:
    """Work out the dialect from a file's first lines."""
    lines = ["\n"] * min(options.skip, len(lines)) + lines[options.skip :]
    separator, quote = _choose_marks(lines, options)
    rows = _split(lines, separator, quote)
    if not rows:
        raise DataError("it is empty")
    count, width = _usual_width(rows)
    if 3 * count < len(rows) and len(rows) > 12:
        width = 1
    if width > MAX_COLUMNS:
        raise DataError(f"it has {width:,} columns, and the limit is {MAX_COLUMNS:,}")
    padding = r"(?m)^ |  | \r?$" if separator == " " else f"{re.escape(separator)} +{quote}"
    padded = re.search(padding, "".join(lines)) is not None
    if options.header is False:
        titles, first = next((at, row) for at, row in enumerate(rows) if len(row.cells) == width)
        return Dialect(separator, quote, padded, width, None, first.lines.start, first.number - 1, titles)
    cells = [[cell.strip() for cell in row.cells] for row in rows]
    header = 0 if options.header else _find_header(cells, width)
    if header is None:
        raise DataError(
            "its first row looks like data, not names; pass --no-header, or --header if those are names"
        )
    names, width = _fit_names([tidy(cell) for cell in cells[header]], rows[header + 1 :])
    return Dialect(
        separator, quote, padded, width, names, rows[header].lines.stop, rows[header].number, header
    )
