"""Columns and blocks of cells as the numbers that `Variable` describes."""

import math
import threading
import warnings
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from types import FrameType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from credalpc.arrays import Floats
from credalpc.data import cells
from credalpc.data.tables import CellTypeError, Coded, Column, factorize
from credalpc.data.variables import Variable
from credalpc.errors import DataError, UnseenCategoryWarning

OUTSIDE = -1.0
_NAMED_PER_COLUMN = 5
_WIDEST_LOOKUP = 1 << 14
_FEW_CELLS = 32
_PACKAGE = str(Path(__file__).parents[1])


class Unseen:
    """Gathers the unknown categories of one table, so that each is named once."""

    def __init__(self, code: float, impossible: bool = False) -> None:
        self.code, self._impossible = code, impossible
        self._named: dict[str, list[Any]] = {}
        self._pending: dict[str, list[Any]] = {}
        self._lock = threading.Lock()

    def add(self, name: str, values: Sequence[Any]) -> None:
        """Note unknown values of a column."""
        with self._lock:
            named = self._named.setdefault(name, [])
            for value in map(cells.plain, values):
                if len(named) > _NAMED_PER_COLUMN:
                    break
                if value not in named:
                    named.append(value)
                    shown = repr(value) if len(named) <= _NAMED_PER_COLUMN else "and more"
                    self._pending.setdefault(name, []).append(shown)

    def warn(self) -> None:
        """Give one warning for everything noted since the last."""
        with self._lock:
            pending, self._pending = self._pending, {}
        if pending:
            found = "; ".join(f"{', '.join(values)} in column {name!r}" for name, values in pending.items())
            effect = "given probability 0" if self._impossible else "treated as missing"
            warn_caller(UnseenCategoryWarning(f"unknown categories are {effect}: {found}"))


def warn_caller(warning: Warning) -> None:
    """Attribute a warning to the first frame outside this package."""
    import inspect

    frame: FrameType | None = inspect.currentframe()
    level = 1
    while frame is not None and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(warning, stacklevel=level)


class ColumnReader:
    """Converts the cells of one variable."""

    def __init__(self, variable: Variable) -> None:
        self.variable = variable

    @cached_property
    def _codes(self) -> dict[Any, float]:
        return {cells.category_key(value): float(code) for code, value in enumerate(self.variable.categories)}

    @cached_property
    def _block(self) -> "BlockReader | None":
        return BlockReader([self], [0]) if _is_whole(self.variable) else None

    def cell(self, value: Any) -> float:
        """One cell; `OUTSIDE` for an unknown category."""
        kind = self.variable.kind
        try:
            if kind != "category":
                return cells.number(value) if kind == "number" else cells.date_seconds(value)
            if type(value) is str or type(value) is int:
                return self._codes.get(value, OUTSIDE)
            return (
                math.nan if cells.is_missing(value) else self._codes.get(cells.category_key(value), OUTSIDE)
            )
        except (TypeError, ValueError, OverflowError) as error:
            problem = CellTypeError if isinstance(error, TypeError) else DataError
            raise problem(
                f"column {self.variable.name!r} holds {cells.plain(value)!r}, not a {kind}"
            ) from None

    def column(self, column: Column, unseen: Unseen) -> Floats:
        """Many cells."""
        if not isinstance(column, Coded):
            if self.variable.kind != "category" and (numbers := self._numbers(column)) is not None:
                return numbers
            if column.dtype.kind in "biuf" and self._block is not None:
                return self._block.convert(column[:, np.newaxis], unseen)[:, 0]
            if len(column) <= _FEW_CELLS:
                return np.array(self.each(list(column), unseen))
        codes, levels = factorize(column, self.variable.name)
        return np.array([*self.each(levels, unseen), math.nan])[codes]

    def each(self, values: list[Any], unseen: Unseen) -> list[float]:
        """A few cells, one by one."""
        codes = list(map(self.cell, values))
        if self.variable.kind != "category" or OUTSIDE not in codes:
            return codes
        unseen.add(self.variable.name, [v for v, code in zip(values, codes, strict=True) if code == OUTSIDE])
        return [unseen.code if code == OUTSIDE else code for code in codes]

    def _numbers(self, column: NDArray[Any]) -> Floats | None:
        """A numeric or date column in one step, or None if it must be read cell by cell."""
        kind = column.dtype.kind
        if kind in "biuf":
            return column.astype(np.float64, copy=False)
        if kind == ("m" if self.variable.kind == "number" else "M"):
            return cells.array_seconds(column)
        if kind == "O" and set(map(type, column.tolist())) <= {float, int, bool, np.float64, type(None)}:
            return column.astype(np.float64)
        return None


def _is_whole(variable: Variable) -> bool:
    values = variable.categories
    whole = all(
        isinstance(v, int | float | np.integer) and abs(float(v)) < 2**52 and v == int(v) for v in values
    )
    return bool(values) and whole and max(values) - min(values) < _WIDEST_LOOKUP


class BlockReader:
    """Converts the category columns of a numeric array, all at once where categories are whole numbers."""

    def __init__(self, readers: Sequence[ColumnReader], positions: Sequence[int]) -> None:
        pairs = [
            (r, p)
            for r, p in zip(readers, positions, strict=True)
            if p >= 0 and r.variable.kind == "category"
        ]
        self._others = [(reader, at) for reader, at in pairs if not _is_whole(reader.variable)]
        whole = [(reader.variable, at) for reader, at in pairs if _is_whole(reader.variable)]
        self._variables = [variable for variable, _ in whole]
        at = [position for _, position in whole]
        contiguous = bool(at) and at == list(range(at[0], at[-1] + 1))
        self._at = slice(at[0], at[-1] + 1) if contiguous else np.array(at, dtype=np.int64)
        self._identity = not self._others and all(
            v.categories == tuple(range(len(v.categories))) for v in self._variables
        )
        # One table serves every column, with a slot at either end for values out of its range.
        self._low = np.array([min(v.categories) - 1 for v in self._variables], dtype=np.float64)
        self._high = np.array([max(v.categories) + 1 for v in self._variables], dtype=np.float64)
        sizes = (self._high - self._low + 1).astype(np.int64)
        self._offsets = np.cumsum(sizes) - sizes - self._low.astype(np.int64)
        self._table = np.full(sizes.sum(), OUTSIDE)
        for variable, offset in zip(self._variables, self._offsets, strict=True):
            self._table[np.array(variable.categories, dtype=np.int64) + offset] = range(
                len(variable.categories)
            )
        self._top = self._high - 1

    def is_encoded(self, block: NDArray[Any]) -> bool:
        """Whether every category cell is already its own code, or missing."""
        if not self._identity or not self._variables or not len(block):
            return self._identity
        values = block[:, self._at]
        if block.dtype.kind != "f":
            return bool(values.min() >= 0 and (values.max(axis=0) <= self._top).all())
        nearest = np.rint(values)
        np.maximum(np.minimum(nearest, self._top, out=nearest), 0.0, out=nearest)
        return not (np.count_nonzero(nearest < values) or np.count_nonzero(nearest > values))

    def convert(self, block: NDArray[Any], unseen: Unseen) -> Floats:
        """A float copy of the block with categories replaced by their codes."""
        out = block.astype(np.float64)
        if self.is_encoded(block):
            return out
        for reader, position in self._others:
            out[:, position] = reader.column(block[:, position], unseen)
        if self._variables:
            out[:, self._at] = self._look_up(out[:, self._at], unseen)
        return out

    def _look_up(self, values: Floats, unseen: Unseen) -> Floats:
        nearest = np.fmin(np.fmax(values, self._low), self._high).astype(np.int64)
        codes: Floats = self._table.take(nearest + self._offsets)
        absent = (codes < 0) | (nearest != values)
        if np.count_nonzero(absent):
            np.putmask(codes, absent, np.nan)
            unknown = absent & ~np.isnan(values)
            np.putmask(codes, unknown, unseen.code)
            for index in np.flatnonzero(unknown.any(axis=0)):
                found = np.unique(values[unknown[:, index], index])[: _NAMED_PER_COLUMN + 1].tolist()
                unseen.add(self._variables[index].name, [int(v) if v.is_integer() else v for v in found])
        return codes
