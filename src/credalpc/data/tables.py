"""One view of arrays, lists of rows, dicts of columns and data frames."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from credalpc.arrays import Ints
from credalpc.data.cells import is_missing
from credalpc.errors import DataError
from credalpc.partitions import is_dask_frame

# Below this many rows, one conversion of a frame is cheaper than a lookup per column.
_FEW_ROWS = 32


class CellTypeError(DataError, TypeError):
    """A cell or a table is of a Python type that cannot be read."""


class Coded(NamedTuple):
    """A column as its distinct values and a position for each cell; -1 is a missing cell."""

    codes: Ints
    levels: list[Any]


Column = NDArray[Any] | Coded


@dataclass(slots=True)
class Table:
    """Rows in a two-dimensional array, and the base of the other sources.

    ``names`` is None where columns are known by position only. ``image`` is the shape that each row had, if the
    rows came as an array of images.
    """

    source: Any
    rows: int
    width: int
    names: tuple[str, ...] | None = None
    image: tuple[int, ...] | None = None

    def column(self, position: int, start: int, stop: int) -> Column:
        """Part of one column."""
        cells: Column = self.source[start:stop, position]
        return cells

    def array(self) -> NDArray[Any] | None:
        """The whole table as one array, if that is cheap."""
        array: NDArray[Any] = self.source
        return array

    def declares_categories(self, position: int) -> bool:
        """Whether the column's own type says that it is categorical."""
        return False


class _Columns(Table):
    def column(self, position: int, start: int, stop: int) -> Column:
        cells: Column = self.source[position][start:stop]
        return cells

    def array(self) -> None:
        return None


class _PandasFrame(Table):
    """pandas is read directly: narwhals refuses some frames it allows, and has no fast ``factorize``."""

    def column(self, position: int, start: int, stop: int) -> Column:
        series = self.source.iloc[:, position]
        cells, kind = series.array[start:stop], series.dtype.kind
        if isinstance(series.dtype, np.dtype):
            return np.asarray(cells)
        if kind in "iuf":
            return np.asarray(cells.to_numpy(dtype=np.float64, na_value=np.nan))
        if kind == "M" and hasattr(cells, "tz_convert"):
            return np.asarray(cells.tz_convert(None))
        if hasattr(cells, "to_timestamp"):  # Periods count from their start.
            return np.asarray(cells.to_timestamp())
        codes, levels = cells.factorize()
        return Coded(codes, list(levels))

    def array(self) -> NDArray[Any] | None:
        if self.rows == 1:
            # Three times as fast as ``to_numpy`` where the columns are of several types.
            return np.asarray(self.source.iloc[0].to_numpy())[np.newaxis]
        return np.asarray(self.source.to_numpy()) if self.rows <= _FEW_ROWS else None

    def declares_categories(self, position: int) -> bool:
        return bool(self.source.iloc[:, position].dtype.name == "category")


class _OtherFrame(Table):
    def column(self, position: int, start: int, stop: int) -> Column:
        import narwhals as nw

        series = self.source[:, position]
        if stop - start < self.rows:
            series = series[start:stop]
        dtype = series.dtype
        if dtype.is_numeric() or dtype in (nw.Date, nw.Datetime, nw.Duration):
            return np.asarray(series.to_numpy())
        if len(series) <= _FEW_ROWS or dtype not in (nw.String, nw.Categorical, nw.Enum, nw.Boolean):
            return _objects(series.to_list())
        series = series if dtype == nw.Boolean else series.cast(nw.String)
        levels = series.drop_nulls().unique().to_list()
        if not levels:
            return np.full(len(series), np.nan)
        codes = series.replace_strict(levels, list(range(len(levels))), return_dtype=nw.Int64)
        return Coded(codes.fill_null(-1).to_numpy(), levels)

    def array(self) -> NDArray[Any] | None:
        if self.rows > _FEW_ROWS:
            return None
        cells = [cell for row in self.source.rows() for cell in row]
        return _objects(cells).reshape(self.rows, self.width)

    def declares_categories(self, position: int) -> bool:
        import narwhals as nw

        return self.source[:, position].dtype in (nw.Categorical, nw.Enum)


def _objects(cells: list[Any]) -> NDArray[np.object_]:
    return np.fromiter(cells, dtype=object, count=len(cells))


def as_array(cells: Any) -> NDArray[Any]:
    """Like ``np.asarray``, but masked cells become missing and numbers beside text stay numbers."""
    if isinstance(cells, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(cells), np.nan if cells.dtype.kind in "biuf" else None, cells.data)  # type: ignore[arg-type]
    if hasattr(cells, "toarray"):
        raise CellTypeError("sparse input is not supported: convert it with X.toarray()")
    try:
        array = np.asarray(cells)
    except ValueError as error:
        raise DataError(f"the rows must all have the same number of cells ({error})") from None
    if array.dtype.kind == "c":
        raise DataError("Complex data not supported")
    if array.dtype.kind in "US" and not isinstance(cells, np.ndarray):
        return np.array(cells, dtype=object)
    return array


def as_table(X: Any) -> Table:
    """Wrap an array of rows or images, a list of rows or of dicts, a dict of columns or a frame, uncopied."""
    if isinstance(X, Table):
        return X
    # One of SciPy's sparse formats is a dict.
    if isinstance(X, Mapping) and not hasattr(X, "toarray"):
        return _from_columns(X)
    if isinstance(X, list) and X and all(isinstance(row, Mapping) for row in X):
        names = dict.fromkeys(name for row in X for name in row)
        return _from_columns({name: _objects([row.get(name) for row in X]) for name in names})
    if isinstance(X, np.ndarray) and X.dtype.names:
        return _from_columns({name: X[name] for name in X.dtype.names})
    if not isinstance(X, np.ndarray) and hasattr(X, "columns"):
        return _from_frame(X)
    array = as_array(X)
    if array.ndim in (3, 4):
        rows, width = len(array), math.prod(array.shape[1:])
        return Table(array.reshape(rows, width), rows, width, image=array.shape[1:])
    if array.ndim != 2:
        raise DataError(
            f"expected a table of rows and columns, got {array.ndim} dimension(s) of shape {array.shape}. "
            "Reshape your data: [row] is one row, and X.reshape(-1, 1) is one column"
        )
    return Table(array, *array.shape)


def _from_columns(columns: Mapping[Any, Any]) -> Table:
    arrays = [as_array(cells) for cells in columns.values()]
    for name, array in zip(columns, arrays, strict=True):
        if array.ndim != 1 or len(array) != len(arrays[0]):
            raise DataError(
                f"column {name!r} must be a sequence of cells, as long as the other columns. "
                "For one row as a dict, pass [row]"
            )
    return _Columns(arrays, len(arrays[0]) if arrays else 0, len(arrays), tuple(map(str, columns)))


def _from_frame(frame: Any) -> Table:
    if is_dask_frame(frame):
        raise CellTypeError(
            "a Dask frame can be scored, or given to EM().fit with a circuit, but this needs the rows in memory: "
            "pass frame.compute(), or a part such as frame.sample(frac=0.01).compute()"
        )
    if hasattr(frame, "iloc"):
        labels = frame.columns.tolist()
        # The labels that pandas makes up for an array are positions, not names.
        names = None if labels == list(range(len(labels))) else tuple(map(str, labels))
        return _PandasFrame(frame, len(frame), len(labels), names)
    import narwhals as nw

    try:
        frame = nw.from_native(frame, eager_only=True)
    except TypeError:
        raise CellTypeError(f"cannot read a {type(frame).__name__}: collect it into a frame first") from None
    return _OtherFrame(frame, len(frame), len(frame.columns), tuple(frame.columns))


def factorize(column: Column, name: str) -> Coded:
    """The distinct values of a column, in no particular order, and each cell's position among them."""
    if isinstance(column, Coded):
        return column
    if column.dtype.kind in "biufmM":
        distinct, codes = np.unique(column, return_inverse=True)
        levels = list(distinct)
    else:
        cells = column.tolist()
        try:
            levels = list(dict.fromkeys(cells))
        except TypeError as error:
            raise CellTypeError(
                f"column {name!r}: each argument must be a string, a date or a number ({error})"
            ) from None
        position = dict(zip(levels, range(len(levels)), strict=True))
        codes = np.fromiter(map(position.__getitem__, cells), np.int64, len(cells))
    present = np.array([type(level) is str or not is_missing(level) for level in levels], dtype=bool)
    if present.all():
        return Coded(codes, levels)
    renumbered = np.where(present, np.cumsum(present) - 1, -1)
    return Coded(renumbered[codes], [levels[index] for index in np.flatnonzero(present)])
