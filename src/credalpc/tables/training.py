"""A table read for fitting: which columns and rows to learn from, and which column is the target."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from credalpc.data.rows import listed
from credalpc.data.variables import Kind
from credalpc.errors import DataError
from credalpc.tables.cells import CellReader, Column
from credalpc.tables.columns import column_names, find_column
from credalpc.tables.kinds import Typer
from credalpc.tables.options import AUTOMATIC, ReadOptions
from credalpc.tables.sources import Source, open_source

_FEW_ROWS = 20
_IDENTIFIER = re.compile(r"(?:(?:^|[\W_])(?i:id|no|nr|key)|[a-z](?:ID|Id|No|Nr|Key))\.?$|^(?i:id)[\W_]")


@dataclass(frozen=True)
class TrainingTable:
    """Typed features, the target (None if none was asked for), and remarks on how the file was read."""

    features: Any
    target: Any
    numbers: Any  # Each row's number in the file.
    dropped: list[str]
    stated: dict[str, Kind]  # The kinds that were not inferred.
    notes: list[str]


def read_training(
    path: str | Path,
    target: str | None,
    options: ReadOptions = AUTOMATIC,
    *,
    drop: Sequence[str] = (),
    kinds: Mapping[str, Kind] | None = None,
    keep_case: bool = False,
    not_missing: Collection[str] = (),
) -> TrainingTable:
    """Read a whole table, leaving out the rows that lack the target.

    Parameters
    ----------
    target, drop : columns, by name or by position from 1.
    kinds : "number", "category" or "date", for the columns whose kind is not to be inferred.
    keep_case : never merge categories that differ only in letter case.
    not_missing : words such as NA that are categories, though they usually mark a missing cell.
    """
    with open_source(path, options) as source:
        names = column_names(source)
        goal = None if target is None else find_column(source, target)
        stated = {find_column(source, name): kind for name, kind in (kinds or {}).items()}
        dropped = {find_column(source, name) for name in drop}
        if goal in dropped:
            raise DataError(f"the target {target!r} cannot be dropped")
        columns = _load(source, names, dropped)
    by_name = {names[index]: kind for index, kind in stated.items() if index in columns}
    if goal is not None:
        stated[goal] = "category"
    _drop_unnamed(source, columns, stated)
    _check_names(source, columns, goal)
    rows = next(iter(columns.values())).numbers
    typer = Typer(CellReader(source, options), source.notes, keep_case, options.date_format, not_missing)
    frame = typer.frame(columns, stated)
    unused = [names[index] for index in sorted(dropped)]
    for name in [name for name in frame if name not in by_name and _numbers_the_rows(frame[name])]:
        source.notes.append(f"dropped column {name!r}, which looks like an identifier; --numeric keeps it")
        unused.append(frame.pop(name).name)
    table = TrainingTable(frame, None, rows, unused, by_name, source.notes)
    return table if goal is None else _labelled(table, names[goal], source.label)


def _numbers_the_rows(column: Any) -> bool:
    """Read as a measurement, such a column leaks the order of the file and makes every later row novel."""
    if column.dtype != np.float64 or len(column) < _FEW_ROWS:
        return False
    counts = column.iloc[0] in (0, 1) and (np.diff(column) == 1).all()
    return bool(counts or (_IDENTIFIER.search(column.name) and column.is_unique and (column % 1 == 0).all()))


def _labelled(table: TrainingTable, target: str, label: str) -> TrainingTable:
    """The rows that have a class, with the target apart from the features."""
    frame, rows = table.features, table.numbers
    labelled = frame[target].notna().to_numpy()
    if not labelled.any():
        raise DataError(f"{label}: the target {target!r} is missing in every row")
    if not labelled.all():
        table.notes.append(unlabelled_note(target, rows[~labelled]))
        frame, rows = frame[labelled].reset_index(drop=True), rows[labelled]
    labels = frame.pop(target)
    if labels.cat.categories.dtype == np.float64:
        if table.stated.get(target) != "category":
            raise DataError(
                f"{label}: the target {target!r} looks continuous; if its values are classes, pass --categorical"
            )
        labels = labels.cat.rename_categories(lambda value: str(value).removesuffix(".0"))
    return replace(table, features=frame, target=labels, numbers=rows)


def unlabelled_note(target: str, rows: Any) -> str:
    """The remark on rows that were left out because they have no class."""
    return f"left out where {target!r} is missing: row {listed(rows.tolist(), 5)}"


def _load(source: Source, names: list[str], dropped: set[int]) -> dict[int, Column]:
    parts: dict[int, list[Any]] = {index: [] for index in range(len(names)) if index not in dropped}
    numbers = []
    for batch in source.batches:
        numbers.append(batch.numbers)
        for index, part in parts.items():
            part.append(batch.columns[index])
    rows = np.concatenate(numbers)
    return {index: Column(names[index], pa.concat_arrays(parts.pop(index)), rows) for index in list(parts)}


def _drop_unnamed(source: Source, columns: dict[int, Column], stated: Mapping[int, Kind]) -> None:
    """A column that the header leaves blank is a margin, or a row number that may leak the class."""
    for index in list(columns):
        if not source.headless and not source.names[index] and index not in stated:
            column = columns.pop(index)
            if any(text.strip() for text in column.distinct[0]):
                source.notes.append(f"dropped column {index + 1}, which has no name")


def _check_names(source: Source, columns: dict[int, Column], goal: int | None) -> None:
    if not set(columns) - {goal}:
        raise DataError(f"{source.label} has no columns to learn from; is --separator needed?")
    for name, count in Counter(column.name for column in columns.values()).items():
        if count > 1:
            raise DataError(
                f"{source.label} has {count} columns called {name!r}; rename or --drop by position"
            )
