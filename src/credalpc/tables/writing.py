"""Writing tables piece by piece, as CSV that is safe to open in a spreadsheet or as Parquet."""

import gzip
import re
from collections.abc import Iterable
from pathlib import Path
from typing import IO, Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from credalpc.errors import DataError
from credalpc.formats.atomic import atomic_write
from credalpc.tables.overlap import overlapped

# A spreadsheet runs a cell that starts with one of these, unless it is a number or the sign alone.
_FORMULA = r"^(\s*[=+@-]|[\t\r])"
_HARMLESS = r"^[+-]([0-9]+\.?[0-9]*([eE][+-]?[0-9]+)?)?$"


def check_output(path: Path, inputs: Iterable[str | Path]) -> None:
    """Refuse, before any work is done, an output that is one of the inputs or has nowhere to go."""
    if path.is_dir():
        raise DataError(f"cannot write {path}: it is a folder")
    if not path.parent.is_dir():
        raise DataError(f"cannot write {path}: there is no folder {path.parent}")
    for source in map(Path, inputs):
        if path.exists() and source.exists() and path.samefile(source):
            raise DataError(f"the output {path} would overwrite the input {source}; choose another name")


def write_table(frames: Iterable[Any], path: Path) -> None:
    """Write data frames as one table, atomically, in the format that the path's ending names."""
    endings = [ending.lower() for ending in path.suffixes[-2:]]
    if endings and endings[-1] in (".xlsx", ".xls", ".ods"):
        raise DataError(f"cannot write {path}: write a .csv file, which spreadsheets open")
    separator = "\t" if ".tsv" in endings else ","
    with atomic_write(path) as file:
        if endings[-1:] == [".parquet"]:
            _write_parquet(frames, file)
        elif endings[-1:] == [".gz"]:
            with gzip.GzipFile("", "wb", compresslevel=1, fileobj=file) as packed:
                write_csv(frames, packed, separator)
        else:
            write_csv(frames, file, separator)


def write_csv(frames: Iterable[Any], file: IO[bytes] | gzip.GzipFile, separator: str = ",") -> None:
    """Write data frames as one UTF-8 table. Numbers keep every digit."""
    for index, (names, lines) in enumerate(overlapped(lambda frame: _lines(frame, separator), frames)):
        for rest in [memoryview(names.encode())] * (index == 0) + [memoryview(lines)]:
            # Unbuffered standard output may take only part of what it is given.
            while len(rest):
                rest = rest[file.write(rest) :]


def _lines(frame: Any, separator: str) -> tuple[str, Any]:
    """The header's line, and a buffer with the rows' lines."""
    names = _fields(pa.array([str(name) for name in frame.columns]), separator).to_pylist()
    fields = [_column_fields(_arrow(column), separator) for _, column in frame.items()]
    lines = pc.binary_join_element_wise(*fields, separator, null_handling="replace")
    ended = pa.ListArray.from_arrays([0, len(lines) + 1], pa.concat_arrays([lines, pa.array([""])]))
    return separator.join(names) + "\n", pc.binary_join(ended, "\n")[0].as_buffer()


def _text(value: Any) -> str:
    return "|".join(map(str, value)) if isinstance(value, tuple) else str(value)


def _arrow(column: Any) -> Any:
    """A pandas column as an Arrow array. Python objects become text, with | between a tuple's members."""
    if column.dtype == object or isinstance(column.dtype, pd.CategoricalDtype):
        codes, values = pd.factorize(column)
        texts = pa.array([_text(value) for value in values], pa.string())
        return pa.DictionaryArray.from_arrays(pa.array(codes.astype(np.int32), mask=codes < 0), texts)
    array = pa.array(column)
    return array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array


def _column_fields(array: Any, separator: str) -> Any:
    if pa.types.is_dictionary(array.type):
        return _fields(array.dictionary.cast(pa.string()), separator).take(array.indices)
    if pa.types.is_boolean(array.type):
        return pc.if_else(array, "True", "False")
    text = array.cast(pa.string())
    return text if pa.types.is_primitive(array.type) else _fields(text, separator)


def _fields(text: Any, separator: str) -> Any:
    """Text as CSV fields. An apostrophe in front stops a spreadsheet from taking one for a formula."""
    risky = pc.and_not(pc.match_substring_regex(text, _FORMULA), pc.match_substring_regex(text, _HARMLESS))
    if pc.any(risky).as_py():
        text = pc.if_else(risky, pc.binary_join_element_wise("'", text, ""), text)
    # Semicolons too, since some locales' spreadsheets split on them.
    awkward = pc.match_substring_regex(text, f'[{re.escape(separator)};"\r\n]')
    if pc.any(awkward).as_py():
        quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
        text = pc.if_else(awkward, quoted, text)
    return text


def _write_parquet(frames: Iterable[Any], file: IO[bytes]) -> None:
    import pyarrow.parquet

    def plain(array: Any) -> Any:
        return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array

    tables = (pa.table({name: plain(_arrow(column)) for name, column in frame.items()}) for frame in frames)
    first = next(tables)
    with pyarrow.parquet.ParquetWriter(file, first.schema) as writer:
        writer.write_table(first)
        for table in tables:
            writer.write_table(table.cast(first.schema))
