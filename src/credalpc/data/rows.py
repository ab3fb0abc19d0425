"""Tables as the rows of numbers that circuits read, converted a part at a time."""

import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from credalpc.arrays import Floats, Ints
from credalpc.data.cells import seconds_to_dates
from credalpc.data.convert import OUTSIDE, BlockReader, ColumnReader, Unseen
from credalpc.data.tables import Table, as_table
from credalpc.data.variables import Variable
from credalpc.errors import DataError

_PAGE_CELLS = 1 << 21  # converted at once and kept: 16 MB
_CACHE_CELLS = 1 << 16  # checked at once, so that temporaries stay in the processor's cache
_FEW_ROWS = 4

Read = Callable[[int, int], Floats]


class Rows:
    """Encoded rows, read in chunks.

    Attributes
    ----------
    columns : (d,) int array
        The chunk column that holds each variable, or -1 for a variable that the table lacks.
    """

    __slots__ = ("_count", "_read", "columns")

    def __init__(self, count: int, columns: Ints, read: Read) -> None:
        self._count, self.columns, self._read = count, columns, read

    @classmethod
    def of(cls, matrix: Floats, columns: Ints | None = None) -> "Rows":
        """Wrap an encoded matrix, by default with a column for each variable in order."""
        columns = np.arange(matrix.shape[1]) if columns is None else columns
        return cls(len(matrix), columns, lambda start, stop: matrix[start:stop])

    def __len__(self) -> int:
        return self._count

    def chunk(self, start: int, stop: int) -> Floats:
        """Rows ``start`` to ``stop``, with any strides. It may be the user's array: never write to it."""
        return self._read(start, min(stop, self._count))

    def matrix(self) -> Floats:
        """A new (n, d) matrix of every row, NaN for absent variables."""
        out, absent = np.empty((self._count, len(self.columns))), self.columns < 0
        for part, rows in () if absent.all() else self.parts():
            rows.chunk(0, len(rows)).take(self.columns, axis=1, out=out[part], mode="clip")
        out[:, absent] = np.nan
        return out

    def parts(self, width: int = 0) -> Iterator[tuple[slice, "Rows"]]:
        """Consecutive parts, each converted once and small even with ``width`` more numbers for each row."""
        step = _page_rows(len(self.columns) + width)
        for start in range(0, self._count, step):
            yield slice(start, start + step), Rows.of(self.chunk(start, start + step), self.columns)


def _page_rows(width: int) -> int:
    return max(64, _PAGE_CELLS // max(width, 1))


class _Plan:
    """How tables with these column names are read for these variables."""

    def __init__(self, variables: Sequence[Variable], names: Sequence[str], optional: Sequence[str]) -> None:
        position, counts = {name: index for index, name in enumerate(names)}, Counter(names)
        absent = [v.name for v in variables if v.name not in position and v.name not in optional]
        if absent:
            raise DataError(f"the table lacks the column(s) {listed(absent)}; it has {listed(names)}")
        repeated = [v.name for v in variables if counts[v.name] > 1]
        if repeated:
            raise DataError(f"the table has more than one column named {listed(repeated)}")
        positions = [position.get(variable.name, -1) for variable in variables]
        self.readers = [ColumnReader(variable) for variable in variables]
        self.present = [(reader, at) for reader, at in zip(self.readers, positions, strict=True) if at >= 0]
        # Numeric arrays keep their own column order; other tables are packed in the variables' order.
        self.in_place = np.array(positions, dtype=np.int64)
        self.packed = np.where(self.in_place >= 0, np.cumsum(self.in_place >= 0) - 1, -1)

    @cached_property
    def block(self) -> BlockReader:
        return BlockReader(self.readers, self.in_place.tolist())

    def check_finite(self, block: Floats, columns: Ints, start: int) -> None:
        infinite = np.isinf(block)
        if np.count_nonzero(infinite):
            for reader, at in zip(self.readers, columns, strict=True):
                if at >= 0 and infinite[:, at].any():
                    row = int(infinite[:, at].argmax())
                    raise not_finite(reader.variable.name, block[row, at], start + row)


def not_finite(name: str, value: float, row: int) -> DataError:
    """The error for an infinite cell."""
    return DataError(
        f"column {name!r} holds {value} in row {row}: use a finite number, or NaN for a missing cell"
    )


def listed(values: Sequence[Any], most: int = 10) -> str:
    """The first few values, for a message."""
    return ", ".join(map(repr, values[:most])) + (f" and {len(values) - most:,} more" * (len(values) > most))


class _Identity:
    """A cache key that compares by identity, since hashing every variable costs more than reading a row."""

    __slots__ = ("variables",)

    def __init__(self, variables: tuple[Variable, ...]) -> None:
        self.variables = variables

    def __hash__(self) -> int:
        return id(self.variables)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.variables is self.variables


@lru_cache(maxsize=32)
def _plan(key: _Identity, names: tuple[str, ...] | None, width: int, optional: tuple[str, ...]) -> _Plan:
    if names is None:
        names = tuple(v.name for v in key.variables if width == len(key.variables) or v.name not in optional)
        if width != len(names):
            expected = [variable.name for variable in key.variables]
            without = f" (or {len(names)} without {listed(optional)})" * (len(names) < len(expected))
            raise DataError(f"expected {len(expected)} columns{without}, got {width}: {listed(expected)}")
    return _Plan(key.variables, names, optional)


def encode(
    X: Any,
    variables: Sequence[Variable],
    *,
    unseen: Literal["outside", "missing", "marked"] = "outside",
    optional: Sequence[str] = (),
) -> Rows:
    """Read a table for the given variables.

    Parameters
    ----------
    X : array, list of rows, dict of columns, or pandas, polars or Arrow frame
        An array's columns follow ``variables``; a frame's match by name, and others are ignored.
    variables : sequence of Variable
        Pass the same tuple each time: how to read it is cached.
    unseen : {"outside", "missing", "marked"}
        An unknown category becomes -1 or NaN, with a warning that names it. "marked" gives -1 to a caller
        that will treat it as missing.
    optional : names
        Variables that the table may lack. An array has all of them or none.

    A large table is converted as it is read, so a bad cell may be reported only then.
    """
    table = as_table(X)
    plan = _plan(_Identity(tuple(variables)), table.names, table.width, tuple(optional))
    array = table.array()
    numeric = array is not None and array.dtype.kind in "biuf"
    if array is not None and array.dtype == np.float64 and _is_encoded(array, plan):
        return Rows.of(array, plan.in_place)
    unknown = Unseen(math.nan if unseen == "missing" else OUTSIDE, impossible=unseen == "outside")
    columns = plan.in_place if numeric else plan.packed

    def read(start: int, stop: int) -> Floats:
        if array is None:
            block = _read_columns(table, plan, start, stop, unknown)
        elif numeric:
            block = _read_numbers(array[start:stop], plan, unknown)
        else:
            block = _read_objects(array[start:stop], plan, unknown)
        plan.check_finite(block, columns, start)
        unknown.warn()
        return block

    page = _page_rows(table.width if numeric else len(plan.present))
    if table.rows <= page:
        return Rows.of(read(0, table.rows), columns)
    return Rows(table.rows, columns, read if numeric else _paged(read, table.rows, page))


def _is_encoded(array: Floats, plan: _Plan) -> bool:
    step = _CACHE_CELLS // max(array.shape[1], 1) + 1
    for start in range(0, len(array), step):
        block = array[start : start + step]
        if not plan.block.is_encoded(block):
            return False
        plan.check_finite(block, plan.in_place, start)
    return True


def _read_numbers(array: NDArray[Any], plan: _Plan, unseen: Unseen) -> Floats:
    step = _CACHE_CELLS // max(array.shape[1], 1) + 1
    if len(array) <= step:
        return plan.block.convert(array, unseen)
    out = np.empty(array.shape)
    for start in range(0, len(array), step):
        out[start : start + step] = plan.block.convert(array[start : start + step], unseen)
    return out


def _read_objects(array: NDArray[Any], plan: _Plan, unseen: Unseen) -> Floats:
    if len(array) > _FEW_ROWS or array.dtype.kind != "O":
        return _read_columns(Table(array, *array.shape), plan, 0, len(array), unseen)
    columns = array.T.tolist()
    values = [reader.each(columns[at], unseen) for reader, at in plan.present]
    return np.array(values, dtype=np.float64).reshape(len(values), len(array)).T


def _read_columns(table: Table, plan: _Plan, start: int, stop: int, unseen: Unseen) -> Floats:
    out = np.empty((len(plan.present), stop - start))
    for index, (reader, position) in enumerate(plan.present):
        out[index] = reader.column(table.column(position, start, stop), unseen)
    return out.T


def _paged(read: Read, count: int, size: int) -> Read:
    """Serve small chunks from a few large pages, as slicing a frame has a high fixed cost."""
    page = lru_cache(maxsize=3)(lambda index: read(index * size, min(index * size + size, count)))
    lock = threading.Lock()

    def chunk(start: int, stop: int) -> Floats:
        index, offset = divmod(start, size)
        with lock:
            if stop - start > size // 8 or offset + stop - start > size:
                return read(start, stop)
            return page(index)[offset : offset + stop - start]

    return chunk


def encode_value(variable: Variable, value: Any) -> float:
    """Encode one cell. An unknown category is an error here."""
    code = ColumnReader(variable).cell(value)
    if variable.kind == "category" and code == OUTSIDE:
        raise DataError(f"{value!r} is not a category of {variable.name!r}: {listed(variable.categories)}")
    if math.isinf(code):
        raise DataError(f"{variable.name!r} must be a finite number, not {value!r}")
    return code


def _is_numeric(variable: Variable) -> bool:
    """Whether the variable's own values fit in a float array."""
    return variable.kind != "date" and all(
        isinstance(c, int | float | np.number) for c in variable.categories
    )


def decode_column(values: Floats, variable: Variable) -> NDArray[Any]:
    """Encoded cells as floats, as ``datetime64``, or as category objects with None for missing."""
    if variable.kind != "category":
        return values if variable.kind == "number" else seconds_to_dates(values)
    return np.fromiter([*variable.categories, None], dtype=object)[_codes(values)]


def _codes(values: Floats) -> Ints:
    return np.fmax(values, OUTSIDE).astype(np.int64)


def decode(matrix: Floats, variables: Sequence[Variable]) -> NDArray[Any]:
    """Encoded rows as values: floats if every category is a number and there are no dates, else objects."""
    numeric = all(map(_is_numeric, variables))
    out = matrix.copy() if numeric else np.empty(matrix.shape, dtype=object)
    for index, variable in enumerate(variables):
        if not numeric:
            out[:, index] = decode_column(matrix[:, index], variable)
        elif variable.kind == "category":
            out[:, index] = np.array([*variable.categories, np.nan])[_codes(matrix[:, index])]
    return out
