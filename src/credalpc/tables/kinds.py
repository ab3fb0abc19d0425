"""Whether a column holds numbers, dates or categories, judged from its cells alone."""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from credalpc.data.cells import CODE
from credalpc.data.variables import Kind
from credalpc.tables.cells import CellReader, Column, categorical
from credalpc.tables.dates import looks_like_date, parse_dates
from credalpc.tables.sources import is_text
from credalpc.tables.spelling import fold, is_number, tidy

_SAMPLE = 2000


@dataclass
class Typer:
    """Gives each column a kind and converts it. Remarks on merged spellings go to ``notes``."""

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
