"""Decide from the training rows what each column is, and read later tables the same way."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Any, Literal

import numpy as np

from credalpc.arrays import Floats
from credalpc.data import cells
from credalpc.data.convert import ColumnReader, Unseen, warn_caller
from credalpc.data.rows import Rows, encode, listed, not_finite
from credalpc.data.tables import CellTypeError, Coded, Column, Table, as_table, factorize
from credalpc.data.variables import Kind, Variable
from credalpc.errors import DataError

MAX_COLUMNS = 100_000
MAX_CATEGORIES = 65_536

# A column with more distinct values than this is not a short list of codes.
_FEW_VALUES = 20
# With fewer cells than this, two distinct values say nothing about a column.
_ENOUGH_CELLS = 10
_NUMBER = re.compile(rf"\s*([+-]?(?!{cells.CODE.pattern})(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|nan)\s*")
# Such as 1.234,5 or $12 or 48% or 31/01/2024, but not a code of digits alone.
_MEASURED = re.compile(
    r"[$€£]\s?-?[\d.,]+|-?[\d.,]+\s?[$€£%]|-?\d[\d.,]*,\d[\d.,]*|\d\d?([./-])\d\d?\1\d{2,4}( [\d:]+)?"
)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d[\d:.+Z-]*)?")


class IdentifierWarning(UserWarning):
    """A column of nearly all-distinct text was left out of the model."""


@dataclass(frozen=True)
class ColumnInfo:
    """How one training column was read.

    Attributes
    ----------
    missing : int
        The number of missing cells.
    set_aside : {None, "identifier", "constant", "empty"}
        Why the model does not use the column, if it does not.
    """

    name: str
    kind: Kind
    categories: tuple[Any, ...] = ()
    missing: int = 0
    set_aside: Literal["identifier", "constant", "empty"] | None = None


@dataclass(frozen=True)
class Schema:
    """Every column of the training table. ``named`` is false if they had positions only."""

    columns: tuple[ColumnInfo, ...]
    named: bool
    image: tuple[int, ...] | None = None  # the shape of each row, if they came as an array of images

    @cached_property
    def names(self) -> tuple[str, ...]:
        """The name of every column."""
        return tuple(column.name for column in self.columns)

    @cached_property
    def variables(self) -> tuple[Variable, ...]:
        """The columns that the model uses."""
        return tuple(Variable(c.name, c.kind, c.categories) for c in self.columns if c.set_aside is None)

    def align(self, X: Any, owner: str) -> Table:
        """Give a table the training names: by its own names where both have them, else by position."""
        table = as_table(X)
        if table.image and self.image and _long_sides(table.image) != _long_sides(self.image):
            raise DataError(
                f"the images have the shape {table.image}, but {owner} was fitted on {self.image}"
            )
        if table.names is not None:
            if self.named or set(table.names) >= set(self.names):
                return table
            numbered = tuple(f"x{name}" for name in table.names)
            if set(numbered) == set(self.names):
                return replace(table, names=numbered)
        if table.width != len(self.columns):
            raise DataError(
                f"X has {table.width} features, "
                f"but {owner} is expecting {len(self.columns)} features as input"
            )
        return type(table)(table.source, table.rows, table.width, self.names)

    def encode(self, X: Any, owner: str, unseen: Literal["outside", "missing", "marked"]) -> Rows:
        """Read a table for `variables`. ``owner`` names the estimator in errors."""
        return encode(self.align(X, owner), self.variables, unseen=unseen)

    def in_use(self, by_column: Any, what: str) -> dict[str, Any]:
        """Key a dict by the names of `variables`, from names or positions. Columns set aside are dropped."""
        if not isinstance(by_column, Mapping):
            raise ValueError(f"{what} must be a dict with a column as each key, not {by_column!r}")
        columns = [self.columns[_position(key, self.names, what)] for key in by_column]
        return {
            c.name: value for c, value in zip(columns, by_column.values(), strict=True) if not c.set_aside
        }


def _long_sides(shape: tuple[int, ...]) -> list[int]:
    return [side for side in shape if side > 1]


def infer_schema(table: Table, categorical_features: Any = "auto", *, for_classes: bool = False) -> Schema:
    """Work out each column's kind and categories.

    Text, boolean and category columns are always categories. Among numeric columns, ``"auto"`` adds those of
    zeros and ones, ``"all"`` every one, and a list those it names.

    With ``for_classes``, what cannot bear on a class is left out of the model: constant columns are set
    aside, and ``"auto"`` takes any two values for zero and one, so that a column's unit does not matter.
    """
    names = _checked_names(table)
    chosen = _chosen_columns(categorical_features, names)
    automatic = isinstance(categorical_features, str) and categorical_features == "auto"
    columns, unparsed = [], []
    for position, name in enumerate(names):
        cells_ = table.column(position, 0, table.rows)
        if position in chosen or table.declares_categories(position):
            # "all" says nothing about one column in particular, so it does not vouch for an identifier.
            vouched = position in chosen and not isinstance(categorical_features, str)
            column = _categories(name, factorize(cells_, name), vouched)
        else:
            column, measured = _infer(name, cells_, automatic, for_classes)
            unparsed += [name] * measured
        if column.missing == table.rows:
            column = replace(column, set_aside="empty")
        elif for_classes and column.set_aside is None and _is_constant(column, cells_):
            column = replace(column, set_aside="constant")
        columns.append(column)
    identifiers = [column.name for column in columns if column.set_aside == "identifier"]
    if identifiers:
        warn_caller(
            IdentifierWarning(
                f"set aside as identifiers, since nearly every value is distinct: {listed(identifiers)}. "
                "Name a column in categorical_features to keep it"
            )
        )
    if unparsed:
        warn_caller(
            UserWarning(
                f"these columns look like numbers or dates, but are text and so not read as such: {listed(unparsed)}. "
                "Convert them, as with pandas.read_csv's decimal= or pandas.to_datetime, or name them in "
                "categorical_features"
            )
        )
    return Schema(tuple(columns), table.names is not None, table.image)


def _checked_names(table: Table) -> tuple[str, ...]:
    shape = (table.rows, table.width)
    for count, what in zip(shape, ("sample", "feature"), strict=True):
        if count == 0:
            raise DataError(f"Found array with 0 {what}(s) (shape={shape}) while a minimum of 1 is required.")
    if table.width > MAX_COLUMNS:
        raise DataError(f"the table has {table.width:,} columns; the limit is {MAX_COLUMNS:,}")
    names = table.names or tuple(f"x{position}" for position in range(table.width))
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise DataError(f"the table has more than one column named {listed(repeated)}: rename or drop them")
    return names


def _chosen_columns(request: Any, names: tuple[str, ...]) -> set[int]:
    if isinstance(request, str) and request in ("auto", "all"):
        return set(range(len(names))) if request == "all" else set()
    if isinstance(request, str) or not isinstance(request, Iterable):
        raise ValueError(f"categorical_features must be 'auto', 'all' or a list of columns, not {request!r}")
    entries = [cells.plain(entry) for entry in request]
    if entries and all(isinstance(entry, bool) for entry in entries):
        if len(entries) != len(names):
            raise DataError(f"categorical_features has {len(entries)} flags for {len(names)} columns")
        return {position for position, flag in enumerate(entries) if flag}
    return {_position(entry, names, "categorical_features") for entry in entries}


def _position(column: Any, names: tuple[str, ...], what: str) -> int:
    """A column by its name or, failing that, its position."""
    if str(column) in names:
        return names.index(str(column))
    if isinstance(column, Integral) and -len(names) <= int(column) < len(names):
        return int(column) % len(names)
    raise DataError(f"{what} names {column!r}, but the columns are {listed(names)}")


def _infer(name: str, column: Column, automatic: bool, for_classes: bool) -> tuple[ColumnInfo, bool]:
    """How to read a column, and whether it is text that looks like amounts or dates."""
    dtype = "O" if isinstance(column, Coded) else column.dtype.kind
    kind: Kind = "date" if dtype == "M" else "number"
    if dtype not in "iufmM":
        column = factorize(column, name)
        kind = _kind_of_objects(name, column, all_text=dtype in "UST")
        if kind == "category":
            info = _categories(name, column, vouched=False)
            return info, _look_measured(info.categories or column.levels)
    values = _numbers(name, kind, column)
    seen = values[~np.isnan(values)]
    missing = len(values) - len(seen)
    if automatic and kind == "number" and dtype in "iufO" and len(seen):
        low, high = float(seen.min()), float(seen.max())
        bits = {low, high} <= {0.0, 1.0}
        pair = for_classes and low < high and len(seen) >= _ENOUGH_CELLS
        if (bits or pair) and ((seen == low) | (seen == high)).all() and _holds_numbers(column):
            return ColumnInfo(name, "category", _ordered([low, high]), missing), False
    return ColumnInfo(name, kind, (), missing), False


def _look_measured(levels: Sequence[Any]) -> bool:
    """Whether many categories are nearly all written like amounts or dates."""
    matches = [bool(_MEASURED.fullmatch(str(level).strip())) for level in levels[:200]]
    return len(levels) > _FEW_VALUES and sum(matches) > 0.9 * len(matches)


def _holds_numbers(column: Column) -> bool:
    return not isinstance(column, Coded) or all(isinstance(v, int | float | np.number) for v in column.levels)


def _numbers(name: str, kind: Kind, column: Column) -> Floats:
    values = ColumnReader(Variable(name, kind)).column(column, Unseen(np.nan))
    if np.isinf(values).any():
        row = int(np.isinf(values).argmax())
        raise not_finite(name, values[row], row)
    return values


def _is_constant(info: ColumnInfo, column: Column) -> bool:
    if len(info.categories) > 2:
        return False
    values = ColumnReader(Variable(info.name, info.kind, info.categories)).column(column, Unseen(np.nan))
    return bool(np.nanmin(values) == np.nanmax(values))


def _kind_of_objects(name: str, column: Coded, all_text: bool) -> Kind:
    """The kind of a column of Python objects. ``all_text`` means that its array could hold nothing else."""
    types = set(map(type, column.levels))
    if all(issubclass(kind, bool | np.bool_) for kind in types):
        return "category"
    if all(issubclass(kind, cells.NUMBER_TYPES) for kind in types):
        return "number"
    if all(issubclass(kind, cells.DATE_TYPES) for kind in types):
        return "date"
    if len(column.levels) <= _FEW_VALUES:
        return "category"
    # A stray word must not turn measurements into thousands of categories.
    kinds: set[Kind] = set()
    strays: list[int] = []
    for code, level in enumerate(column.levels):
        kinds.add(kind := _kind_of_cell(level))
        if kind == "category":
            strays.append(code)
            if len(strays) > min(5, len(column.levels) // 10):
                return "category"
    if strays:
        row = int(np.isin(column.codes, strays).argmax())
        raise DataError(
            f"column {name!r} holds numbers or dates, but row {row} holds "
            f"{cells.plain(column.levels[column.codes[row]])!r}: correct it, make it a missing cell, "
            "or name the column in categorical_features"
        )
    if "date" in kinds:
        return "category" if "number" in kinds else "date"
    # Whole numbers kept as text are codes, such as postcodes, unless the array left no choice.
    codes = all(isinstance(level, str) and level.isdigit() for level in column.levels)
    return "category" if codes and not all_text else "number"


def _kind_of_cell(cell: Any) -> Kind:
    if isinstance(cell, str):
        return "number" if _NUMBER.fullmatch(cell) else "date" if _ISO_DATE.fullmatch(cell) else "category"
    if isinstance(cell, cells.NUMBER_TYPES):
        return "number"
    return "date" if isinstance(cell, cells.DATE_TYPES) else "category"


def _categories(name: str, column: Coded, vouched: bool) -> ColumnInfo:
    observed = int(np.count_nonzero(column.codes >= 0))
    distinct, missing = len(column.levels), len(column.codes) - observed
    mostly_distinct = distinct > (0.5 if distinct > MAX_CATEGORIES else 0.9) * observed
    if not vouched and distinct >= _FEW_VALUES and mostly_distinct and not _holds_numbers(column):
        return ColumnInfo(name, "category", (), missing, "identifier")
    if distinct > MAX_CATEGORIES:
        raise DataError(
            f"column {name!r} has {distinct:,} categories; the limit is {MAX_CATEGORIES:,}. "
            "Drop it, or merge its rare values"
        )
    categories = _ordered(column.levels)
    for category in categories:
        if isinstance(category, float) and np.isinf(category):
            raise DataError(f"column {name!r} holds {category}: use NaN for a missing cell")
        if isinstance(category, complex):
            raise CellTypeError(f"Complex data not supported, in column {name!r}")
    return ColumnInfo(name, "category", categories, missing)


def sort_key(value: Any) -> tuple[int, Any]:
    """An order for values of mixed types that does not depend on the hash seed."""
    if isinstance(value, int | float):
        return 0, value
    if isinstance(value, str):
        return 1, value
    return (2, cells.date_seconds(value)) if isinstance(value, cells.DATE_TYPES) else (3, repr(value))


def _ordered(levels: Iterable[Any]) -> tuple[Any, ...]:
    """Distinct values as sorted built-in ones. A zero or a one alone brings the other."""
    values = map(cells.plain, levels)
    whole = (int(v) if isinstance(v, float) and v.is_integer() and abs(v) < 2**53 else v for v in values)
    distinct = tuple(sorted({cells.category_key(value): value for value in whole}.values(), key=sort_key))
    if distinct in ((0,), (1,)):
        return (False, True) if isinstance(distinct[0], bool) else (0, 1)
    return distinct
