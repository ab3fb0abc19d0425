"""Reading a table whose rows are images."""

from dataclasses import replace
from typing import Literal

import numpy as np

from credalpc.data.schema import ColumnInfo, Schema, infer_schema
from credalpc.data.tables import Table
from credalpc.errors import DataError

_BYTE = 256


def pixel_schema(table: Table, pixels: Literal["auto", "levels", "numbers"]) -> Schema:
    """Keep every column, and give all one range: as numbers, or as the levels from 0 to the brightest.

    Images that get past half the range of a byte have all its 256 levels.
    """
    schema = infer_schema(table, [])
    for column in schema.columns:
        if column.kind != "number" and column.categories != (False, True) and column.set_aside != "empty":
            raise DataError(f"the pixels of an image must be numbers, but column {column.name!r} is not")
    numbers = replace(
        schema, columns=tuple(ColumnInfo(c.name, "number", (), c.missing) for c in schema.columns)
    )
    if pixels == "numbers":
        return numbers
    brightest = 1
    for _, rows in numbers.encode(table, "the image structure", "missing").parts():
        cells = np.nan_to_num(rows.matrix())
        stray = (cells < 0) | (cells >= _BYTE) | (cells != np.rint(cells))
        if stray.any() and pixels == "auto":
            return numbers
        if stray.any():
            row, place = np.unravel_index(stray.argmax(), stray.shape)
            raise DataError(
                f"these leaves need whole numbers from 0 to 255, but column {schema.names[place]!r} holds "
                f"{cells[row, place]}: use leaves='gaussian'"
            )
        brightest = max(brightest, int(cells.max()))
    levels = tuple(range(_BYTE if brightest > _BYTE // 2 else brightest + 1))
    return replace(
        schema, columns=tuple(replace(c, kind="category", categories=levels) for c in numbers.columns)
    )
