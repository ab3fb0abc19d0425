"""Typed values as strict JSON, so that labels and categories come back as what they were."""

import datetime
import decimal
import math
import uuid
import zoneinfo
from collections.abc import Callable
from typing import Any

import numpy as np

from credalpc.errors import ModelFileError

#: A value that JSON lacks is written as ``{"$": [tag, *parts]}``.
MARK = "$"


def to_json(value: Any) -> Any:
    """Return ``value`` as JSON's own types. NumPy's numbers and strings become Python's."""
    if isinstance(value, np.generic) and value.dtype.kind in "biufSU":
        value = value.item()
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    if isinstance(value, list):
        return [to_json(item) for item in value]
    if isinstance(value, dict) and MARK not in value and all(isinstance(key, str) for key in value):
        return {key: to_json(item) for key, item in value.items()}
    return {MARK: [to_json(part) for part in _take_apart(value)]}


def from_json(value: Any) -> Any:
    """Undo `to_json`."""
    if isinstance(value, list):
        return [from_json(item) for item in value]
    if not isinstance(value, dict):
        return value
    if MARK not in value:
        return {key: from_json(item) for key, item in value.items()}
    tag, *parts = from_json(value[MARK])
    return _BUILDERS[tag](*parts)


def _take_apart(value: Any) -> tuple[Any, ...]:
    if type(value).__module__.partition(".")[0] == "pandas":
        return _take_pandas_apart(value)
    match value:
        case float():
            return "float", repr(value)
        case tuple():
            return "tuple", list(value)
        case dict():
            return "dict", list(value), list(value.values())
        case bytes():
            return "bytes", value.hex()
        case datetime.datetime():
            return "datetime", value.isoformat(), getattr(value.tzinfo, "key", None)
        case datetime.date():
            return "date", value.isoformat()
        case datetime.time():
            return "time", value.isoformat()
        case datetime.timedelta():
            return "timedelta", value.days, value.seconds, value.microseconds
        case decimal.Decimal():
            return "decimal", str(value)
        case uuid.UUID():
            return "uuid", str(value)
        case np.datetime64() | np.timedelta64():
            return "scalar", np.array([value])
        case np.ndarray() if value.dtype.kind in "biufSUOMm":
            items = value.astype(np.int64) if value.dtype.kind in "Mm" else value
            # Text takes its width from its items, so that a file cannot ask for a huge one.
            dtype = value.dtype.kind if value.dtype.kind in "SU" else value.dtype.str
            return "array", dtype, list(value.shape), items.ravel().tolist()
    raise _unsupported(value)


def _take_pandas_apart(value: Any) -> tuple[Any, ...]:
    import pandas as pd

    match value:
        case pd.Timestamp():
            # pandas 2 takes its zones from pytz, which has another word for their names.
            zone = getattr(value.tzinfo, "key", None) or getattr(value.tzinfo, "zone", None)
            return "pandas.Timestamp", value.isoformat(), zone
        case pd.Timedelta():
            return "pandas.Timedelta", value.to_timedelta64()
        case pd.Interval():
            return "pandas.Interval", value.left, value.right, value.closed
        case pd.Period():
            return "pandas.Period", value.start_time, value.freqstr
    raise _unsupported(value)


def _unsupported(value: Any) -> ModelFileError:
    return ModelFileError(
        f"a model file cannot hold {value!r}, of type {type(value).__name__}; use text, numbers or dates"
    )


def _in_zone(moment: datetime.datetime, zone: str | None) -> datetime.datetime:
    return moment if zone is None else moment.astimezone(zoneinfo.ZoneInfo(zone))


def _array(dtype: str, shape: list[int], items: list[Any]) -> Any:
    kind = np.dtype(dtype).kind
    if dtype in ("S", "U"):
        return np.array(items, dtype).reshape(shape)
    if kind not in "biufOMm":
        raise ValueError(f"unknown array type {dtype!r}")
    return np.fromiter(items, np.int64 if kind in "Mm" else dtype, len(items)).astype(dtype).reshape(shape)


def _pandas() -> Any:
    import pandas

    return pandas


_BUILDERS: dict[str, Callable[..., Any]] = {
    "float": float,
    "tuple": tuple,
    "dict": lambda keys, items: dict(zip(keys, items, strict=True)),
    "bytes": bytes.fromhex,
    "datetime": lambda text, zone: _in_zone(datetime.datetime.fromisoformat(text), zone),
    "date": datetime.date.fromisoformat,
    "time": datetime.time.fromisoformat,
    "timedelta": datetime.timedelta,
    "decimal": decimal.Decimal,
    "uuid": uuid.UUID,
    "scalar": lambda array: array[0],
    "array": _array,
    "pandas.Timestamp": lambda text, zone: _in_zone(_pandas().Timestamp(text), zone),
    "pandas.Timedelta": lambda length: _pandas().Timedelta(length),
    "pandas.Interval": lambda left, right, closed: _pandas().Interval(left, right, closed),
    "pandas.Period": lambda start, frequency: _pandas().Period(start, frequency),
}
