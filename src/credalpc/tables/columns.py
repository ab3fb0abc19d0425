"""Finding columns in a table, by name or by position."""

from collections.abc import Collection, Sequence

from credalpc.data.rows import listed
from credalpc.errors import DataError
from credalpc.tables.sources import Source
from credalpc.tables.spelling import Names


def column_names(source: Source) -> list[str]:
    """The columns' names. One that has none is called V1, V2 and so on, after its position."""
    return [name or f"V{position}" for position, name in enumerate(source.names, 1)]


def _only(source: Source, name: str, matches: list[int]) -> int:
    if len(matches) > 1:
        positions = listed([match + 1 for match in matches])
        raise DataError(f"{source.label} has several columns called {name!r}: those at positions {positions}")
    return matches[0]


def find_column(source: Source, name: str) -> int:
    """The column that a user means by a name, a position from 1, ``first`` or ``last``."""
    names = Names(column_names(source))
    if matches := names.find(name):
        return _only(source, name, matches)
    named = [index for index, each in enumerate(source.names) if each] or range(len(source.names))
    if name in ("first", "last"):
        return named[0 if name == "first" else -1]
    if name.isdecimal() and 1 <= int(name) <= len(source.names):
        return int(name) - 1
    raise DataError(f"{source.label} has no column {name!r}; {names.hint(name)}")


def match_columns(source: Source, wanted: Sequence[str], optional: Collection[str] = ()) -> dict[str, int]:
    """The column that holds each of a model's variables. A table without a header may give them in order."""
    names = Names(column_names(source))
    matches = {name: found for name in wanted if (found := names.find(name))}
    absent = [name for name in wanted if name not in matches and name not in optional]
    if not absent:
        columns = {name: _only(source, name, found) for name, found in matches.items()}
        if len(set(columns.values())) < len(columns):
            raise DataError(
                f"{source.label}: the model has columns that differ only in case; spell each exactly"
            )
        return columns
    if not source.headless:
        hint = f"; {names.hint(absent[0])}" if len(absent) == 1 else ""
        raise DataError(f"{source.label} lacks the column{'s' * (len(absent) > 1)} {listed(absent)}{hint}")
    required = [name for name in wanted if name not in optional]
    without_last = wanted[:-1] if wanted[-1] in optional else wanted
    for order in (wanted, without_last, required):
        if len(order) == len(source.names):
            source.notes.append(f"without a header, the columns were taken to be {listed(order)}")
            return {name: position for position, name in enumerate(order)}
    raise DataError(
        f"{source.label} has no header and {len(source.names)} columns, where the model reads {len(required)}"
    )
