"""Methods that take a table, applied to each partition of a Dask frame."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np

Method = TypeVar("Method", bound=Callable[..., Any])


def is_dask_frame(X: Any) -> bool:
    """Whoever holds one has imported Dask, so nobody else has to."""
    return "dask.dataframe" in sys.modules and isinstance(X, sys.modules["dask.dataframe"].DataFrame)


def sent_once(value: Any) -> Any:
    """A value as one node of Dask's graph, so that each worker gets one copy however many tasks read it."""
    from dask.delayed import delayed

    # Behind a function, since Dask would take a named tuple or a dataclass apart.
    return delayed(_Boxed(value).open)()


class _Boxed:
    def __init__(self, value: Any) -> None:
        self._value = value

    def open(self) -> Any:
        return self._value


def partitionwise(method: Method) -> Method:
    """Let ``method(model, X, ...)`` take a Dask frame, and then give a lazy series or frame with its index."""

    @wraps(method)
    def either(model: Any, /, *arguments: Any, **options: Any) -> Any:
        if not is_dask_frame(arguments[0] if arguments else options.get("X")):
            return method(model, *arguments, **options)
        from dask.dataframe.utils import make_meta

        frame, *rest = arguments or [options.pop("X")]
        call = either, model, rest, options
        # A table without rows gives the result's types, and finds a missing column before any work starts.
        return frame.map_partitions(_answer, sent_once(call), meta=_answer(make_meta(frame), call))

    return cast(Method, either)


def _answer(part: Any, call: tuple[Any, ...]) -> Any:
    """A method's result for one partition, in pandas."""
    import pandas as pd

    method, model, arguments, options = call
    result = method(model, part, *arguments, **options)
    if isinstance(result, pd.DataFrame):
        return _typed_decisions(result, model)
    if isinstance(result, np.ndarray) and result.ndim == 1:
        dtype = _label_type(model) if result.dtype.kind in "OU" else None
        return pd.Series(result, part.index, dtype, method.__name__)
    if isinstance(result, np.ndarray):
        return pd.DataFrame(result, part.index, list(map(str, model.classes_)))
    columns: dict[str, Any] = {}
    for name in ("lower", "upper", "exact"):
        cells = getattr(result, name)
        names = [name] if cells.ndim == 1 else [f"{name}_{label}" for label in model.classes_]
        columns.update(zip(names, np.atleast_2d(cells.T), strict=True))
    return pd.DataFrame(columns, part.index)


def _label_type(model: Any) -> Any:
    """A type that holds every class and a missing cell, whichever of them a partition has."""
    import pandas as pd

    return pd.array(list(model.classes_)).dtype


def _typed_decisions(table: Any, model: Any) -> Any:
    """Dask cannot write a column of Python objects to a file, so `decide`'s get types."""
    labels = _label_type(model)
    table["set"] = table["set"].map(
        {members: "|".join(map(str, members)) for members in set(table["set"])}.get
    )
    return table.astype({"prediction": labels, "decision": labels, "set": "string", "reason": "string"})
