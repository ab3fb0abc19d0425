"""Single cells of any Python type: whether they are missing, and the number they stand for."""

import datetime as dt
import math
import re
from collections.abc import Hashable
from decimal import Decimal
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import NDArray

from credalpc.arrays import Floats
from credalpc.errors import DataError

EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)
NUMBER_TYPES = (Real, Decimal, np.bool_, dt.timedelta)
DATE_TYPES = (dt.date, np.datetime64)
#: Zeros in front mark a code: 007 is not the number 7.
CODE = re.compile(r"0[0-9]+")
# As far from 1970 as 64 bits of microseconds reach.
_MOST_SECONDS = 9.2e12


def is_missing(cell: Any) -> bool:
    """Recognise None, NaN, NaT, pandas' NA and a masked cell."""
    if isinstance(cell, NUMBER_TYPES + DATE_TYPES):
        return bool(cell != cell)
    return cell is None or cell is np.ma.masked or type(cell).__name__ == "NAType"


def plain(cell: Any) -> Any:
    """Turn a NumPy or pandas scalar into the built-in type that it stands for."""
    if isinstance(cell, np.datetime64):
        return cell.astype("datetime64[us]").item()
    if isinstance(cell, np.timedelta64):
        return cell.astype("timedelta64[us]").item()
    if isinstance(cell, np.generic):
        return cell.item()
    return cell.to_pydatetime(warn=False) if hasattr(cell, "to_pydatetime") else cell


def category_key(cell: Any) -> Hashable:
    """What decides whether two cells are one category: a moment is the same in every date type."""
    if isinstance(cell, DATE_TYPES):
        return ("date", date_seconds(cell))
    key: Hashable = plain(cell)
    return key


def number(cell: Any) -> float:
    """Read a cell of a numeric column. A duration counts in seconds."""
    if type(cell) is float or type(cell) is int:
        return float(cell)
    if is_missing(cell):
        return math.nan
    value = plain(cell)
    return value.total_seconds() if isinstance(value, dt.timedelta) else float(value)


def date_seconds(cell: Any) -> float:
    """Read a date, an ISO date text or a number of seconds. A time without a zone is taken as UTC."""
    if is_missing(cell):
        return math.nan
    cell = getattr(cell, "start_time", cell)  # A pandas period counts from its start.
    value = dt.datetime.fromisoformat(cell.strip()) if isinstance(cell, str) else plain(cell)
    if not isinstance(value, dt.date):
        return float(value)
    if not isinstance(value, dt.datetime):
        value = dt.datetime(value.year, value.month, value.day)
    seconds: float = (value.replace(tzinfo=value.tzinfo or dt.UTC) - EPOCH).total_seconds()
    return seconds


def array_seconds(times: NDArray[Any]) -> Floats:
    """Seconds for an array of ``datetime64`` or ``timedelta64``, NaN for NaT."""
    ticks = times.astype(f"{times.dtype.kind}8[us]").view(np.int64)
    return np.where(np.isnat(times), np.nan, ticks / 1e6)


def seconds_to_dates(seconds: Floats) -> NDArray[np.datetime64]:
    """The inverse of `array_seconds`, in UTC."""
    if (abs(seconds) > _MOST_SECONDS).any():
        raise DataError(
            "a date would lie more than 290,000 years away: its row is far from the training rows"
        )
    ticks = np.rint(np.nan_to_num(seconds) * 1e6).astype(np.int64).view("datetime64[us]")
    return np.where(np.isnan(seconds), np.datetime64("NaT", "us"), ticks)
