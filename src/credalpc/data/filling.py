"""Write values back into a copy of the user's table, keeping its type and its other cells."""

import datetime as dt
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from credalpc.arrays import Floats, Ints
from credalpc.data.cells import array_seconds
from credalpc.data.rows import decode_column
from credalpc.data.tables import Coded, Table, as_array, factorize
from credalpc.data.variables import Variable
from credalpc.errors import DataError

_OUT_OF_RANGE = (
    "a filled date lies beyond what its column's type can hold: its row is far from the training rows"
)
_NANOSECONDS_REACH = 9.2e9


class Filling(NamedTuple):
    """New values for some rows of the column at a position: floats, UTC ``datetime64`` or objects."""

    position: int
    rows: Ints
    values: NDArray[Any]


def filling(table: Table, position: int, variable: Variable, rows: Ints, cells: Floats) -> Filling:
    """Encoded cells as new values. In a column of text or objects, dates and durations look like the others."""
    values = decode_column(cells, variable)
    column = None if variable.categories else table.column(position, 0, table.rows)
    if isinstance(column, Coded) or (column is not None and column.dtype.kind in "OUST"):
        example = next(iter(factorize(column, variable.name).levels), None)
        if isinstance(example, dt.timedelta) or (
            variable.kind == "date" and isinstance(example, str | dt.date)
        ):
            values = np.fromiter((_like(example, value) for value in values.tolist()), dtype=object)
    return Filling(position, rows, values)


def _like(example: Any, value: Any) -> Any:
    """Seconds, or a time in UTC, in the form of another cell."""
    if isinstance(example, dt.timedelta):
        return dt.timedelta(seconds=value)
    if not isinstance(value, dt.datetime):
        raise DataError(_OUT_OF_RANGE)
    if isinstance(example, str):
        if len(example := example.strip()) <= len("2000-01-01"):
            return value.date().isoformat()
        return _like(dt.datetime.fromisoformat(example), value).isoformat(
            " " if " " in example else "T", "seconds"
        )
    if not isinstance(example, dt.datetime):
        return value.date()
    return value.replace(tzinfo=dt.UTC).astimezone(example.tzinfo) if example.tzinfo else value


def fill(X: Any, fillings: list[Filling]) -> Any:
    """A copy of any table with the values written in. A column of whole numbers becomes float if it must."""
    if isinstance(X, Mapping):
        columns = [as_array(cells).copy() for cells in X.values()]
        for position, rows, values in fillings:
            columns[position] = _filled(columns[position], rows, values)
        return dict(zip(X, columns, strict=True))
    if isinstance(X, list) and X and isinstance(X[0], Mapping):
        names, records = list(dict.fromkeys(name for row in X for name in row)), [dict(row) for row in X]
        for position, rows, values in fillings:
            for row, value in zip(rows, values.tolist(), strict=True):
                records[row][names[position]] = value
        return records
    if hasattr(X, "iloc"):
        return _fill_pandas(X.copy(), fillings)
    if hasattr(X, "columns"):
        return _fill_frame(X, fillings)
    array = as_array(X).copy()
    for position, rows, values in fillings:
        if array.dtype.names:
            array[array.dtype.names[position]][rows] = values
        else:
            array = _filled(array, (rows, *np.unravel_index(position, array.shape[1:])), values)
    return array


def _filled(array: NDArray[Any], where: Any, values: NDArray[Any]) -> NDArray[Any]:
    if array.dtype.kind == "m":
        values = (values * 1e6).astype("timedelta64[us]")
    elif array.dtype.kind != values.dtype.kind and not (array.dtype.kind == "f" and _are_numbers(values)):
        array = array.astype(object, copy=False)
    # NumPy would wrap around.
    if array.dtype in ("m8[ns]", "M8[ns]") and (abs(array_seconds(values)) > _NANOSECONDS_REACH).any():
        raise DataError(_OUT_OF_RANGE)
    array[where] = values
    return array


def _are_numbers(values: NDArray[Any]) -> bool:
    return values.dtype.kind == "f" or set(map(type, values)) <= {int, float, bool}


def _is_whole(values: NDArray[Any]) -> bool:
    return _are_numbers(values) and bool((values.astype(np.float64) % 1 == 0).all())


def _fill_pandas(frame: Any, fillings: list[Filling]) -> Any:
    import pandas as pd

    for position, rows, values in fillings:
        column = frame.iloc[:, position]
        if isinstance(column.dtype, np.dtype):
            cells = _filled(column.to_numpy(copy=True), rows, values)
            frame.isetitem(position, pd.Series(cells, frame.index, dtype=cells.dtype))
            continue
        zone = getattr(column.dtype, "tz", None)
        cells = _filled(column.to_numpy(dtype=object, copy=True), rows, values)
        if zone is not None:
            cells[rows] = pd.DatetimeIndex(values, tz="UTC").tz_convert(zone).to_numpy(dtype=object)
        elif column.dtype.kind == "m":
            cells[rows] = pd.to_timedelta(values, "s").to_numpy(dtype=object)
        dtype = column.dtype
        if isinstance(dtype, pd.CategoricalDtype):
            added = pd.Index(pd.unique(values).tolist()).difference(dtype.categories)
            dtype = column.cat.add_categories(added).dtype
        elif dtype.kind in "iu" and not _is_whole(values):
            dtype = "Float64"
        elif dtype.kind == "f" and not _are_numbers(values):
            dtype = None
        frame.isetitem(position, pd.Series(cells, frame.index, dtype=dtype))
    return frame


def _fill_frame(X: Any, fillings: list[Filling]) -> Any:
    import narwhals as nw

    frame = nw.from_native(X, eager_only=True)
    for position, rows, values in fillings:
        column = frame.get_column(frame.columns[position])
        dtype = column.dtype
        if dtype == nw.Duration:
            values = (values * 1e6).astype("timedelta64[us]")
        cells = values.tolist() if values.dtype == object else values
        new = nw.new_series(column.name, cells, backend=frame.implementation)
        if dtype == nw.Datetime and dtype.time_zone:
            new = new.dt.replace_time_zone("UTC").dt.convert_time_zone(dtype.time_zone)
        if column.null_count() == len(column) and dtype == nw.Unknown:
            dtype = new.dtype
        elif dtype.is_integer() and not _is_whole(values):
            dtype = nw.Float64()
        frame = frame.with_columns(column.cast(dtype).scatter(rows.tolist(), new.cast(dtype)))
    return frame.to_native()
