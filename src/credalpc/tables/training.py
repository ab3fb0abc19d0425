"""A table read for fitting: nothing is known of its columns, so each one's kind comes from its cells."""

import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from credalpc.data.cells import CODE
from credalpc.data.rows import listed
from credalpc.data.variables import Kind
from credalpc.errors import DataError
from credalpc.tables.cells import CellReader, Column, categorical
from credalpc.tables.columns import column_names, find_column
from credalpc.tables.dates import looks_like_date, parse_dates
from credalpc.tables.options import AUTOMATIC, ReadOptions
from credalpc.tables.sources import Source, is_text, open_source
from credalpc.tables.spelling import fold, is_number, tidy

_SAMPLE = 2000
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
    typer = _Typer(CellReader(source, options), source.notes, keep_case, options.date_format, not_missing)
    frame = typer.frame(columns, stated)
    unused = [names[index] for index in sorted(dropped)]
    for name in [name for name in frame if name not in by_name and _numbers_the_rows(frame[name])]:
        source.notes.append(f"dropped column {name!r}, which numbers the rows; --numeric keeps it")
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


@dataclass
class _Typer:
    reader: CellReader
    notes: list[str]
    keep_case: bool
    date_format: str | None
    not_missing: Collection[str]

    def frame(self, columns: dict[int, Column], stated: Mapping[int, Kind]) -> Any:
        """The columns, typed. Each is taken out of ``columns`` in its turn, so that its text is freed."""
        kind = cache(lambda index: stated.get(index) or self._kind(columns[index]))
        # A category such as "1,2" says nothing about the decimal mark.
        self.reader.learn_decimal(column for index, column in columns.items() if kind(index) == "number")
        typed = {}
        for index in list(columns):
            remedy = "" if index in stated else "; if the column holds categories, pass --categorical"
            typed[columns[index].name] = self._convert(columns[index], kind(index), remedy)
            del columns[index]
        return pd.DataFrame(typed)

    def _convert(self, column: Column, kind: Kind, remedy: str) -> Any:
        if kind == "number":
            return self.reader.numbers(column, remedy)
        return self.reader.dates(column, remedy) if kind == "date" else self._categories(column)

    def _kind(self, column: Column) -> Kind:
        cells = column.cells
        if pa.types.is_timestamp(cells.type) or pa.types.is_date(cells.type):
            return "date"
        if not is_text(cells):
            return "category" if self.reader.plain_numbers(column) is None else "number"
        sample = cells.take(np.arange(0, len(cells), len(cells) // _SAMPLE + 1)).fill_null("").to_pylist()
        counts = Counter(sample)
        whole = all(text.strip().isdecimal() or self.reader.is_missing(text) for text in counts)
        if whole and any(CODE.fullmatch(text.strip()) for text in counts):
            return "category"
        if not self.date_format and self.reader.plain_numbers(column) is not None:
            return "number"
        present = {text: count for text, count in counts.items() if not self.reader.is_missing(text)}
        if not present:
            texts = column.distinct[0]
            present = {text: 1 for text in texts if not self.reader.is_missing(text)}
        return self._kind_of_words(present)

    def _kind_of_words(self, counts: dict[str, int]) -> Kind:
        total = sum(counts.values())
        texts = [tidy(text) for text in counts]
        if self.date_format:
            dated = list(~np.isnat(parse_dates(texts, self.date_format)))
        else:
            dated = [looks_like_date(text) for text in texts]
        if 2 * sum(count for count, is_date in zip(counts.values(), dated, strict=True) if is_date) > total:
            return "date"
        numeric = [count for text, count in counts.items() if is_number(text)]
        words = total - sum(numeric)
        # A scale such as 2, 3, 4, "5 or more" has few numbers and uses its words often. A typo is rare.
        scale = len(numeric) <= 10 and words >= max(5, total / 20)
        return "category" if scale or 2 * words > total else "number"

    def _categories(self, column: Column) -> Any:
        texts, codes = column.distinct
        words = [
            None if self.reader.is_missing(word) and word not in self.not_missing else word
            for word in map(tidy, texts)
        ]
        counts: Counter[str] = Counter()
        for word, count in zip(words, np.bincount(codes).tolist(), strict=True):
            if word is not None:
                counts[word] += count
        meaning = _typed(list(counts), self.reader.mark) or self._merge_cases(column.name, counts)
        values = sorted(set(meaning.values()))
        position = {value: index for index, value in enumerate(values)}
        table = np.array([-1 if word is None else position[meaning[word]] for word in words])
        return categorical(table[codes], values)

    def _merge_cases(self, name: str, counts: Counter[str]) -> dict[str, str]:
        """Map each spelling to the commonest one of the same word, unless the difference looks meant."""
        meaning = {word: word for word in counts}
        groups: dict[str, list[str]] = {}
        for word, _ in [] if self.keep_case else counts.most_common():
            groups.setdefault(fold(word).rstrip("."), []).append(word)
        merged, apart = [], []
        for usual, *others in groups.values():
            for other in others:
                # "Low" beside "low" is a slip. "hid" beside "hId", or "Aa" beside "AA", is one only if rare.
                slip = fold(usual) == fold(other) and _plainly_cased(usual) and _plainly_cased(other)
                same = slip or 10 * counts[other] <= counts[usual]
                meaning[other] = usual if same else other
                if same:
                    merged.append(f"{other!r} as {usual!r}")
                else:
                    apart.append(f"{other!r} and {usual!r}")
        if merged:
            self.notes.append(f"column {name!r}: read {_few(merged)}; --keep-case keeps them apart")
        if apart:
            self.notes.append(f"column {name!r}: {_few(apart)} are spelt almost alike, and stay distinct")
        return meaning


def _few(phrases: list[str]) -> str:
    return ", ".join(phrases[:3]) + (f" and {len(phrases) - 3} more" if phrases[3:] else "")


def _plainly_cased(word: str) -> bool:
    plain = (word.lower(), word.upper(), word.capitalize(), word.title())
    return (len(word) > 2 or word.lower() in ("no", "up", "on", "ok")) and word in plain


def _typed(words: list[str], decimal: str) -> dict[str, Any]:
    """The words as booleans or numbers if all of them are, so that the model also suits a data frame."""
    if all(fold(word) in ("true", "false") for word in words):
        return {word: fold(word) == "true" for word in words}
    numeral = re.compile(rf"[+-]?(0|[1-9][0-9]{{0,14}})([{decimal}][0-9]+)?")
    if not all(map(numeral.fullmatch, words)):
        return {}
    values = {word: float(word.replace(",", ".")) for word in words}
    fractions = [value for value in values.values() if not value.is_integer()]
    if not fractions:
        return {word: int(value) for word, value in values.items()}
    # 2 and 2.0 are one value, but sections 1.1 and 1.10 are two.
    return values if len(set(fractions)) == len(fractions) else {}
