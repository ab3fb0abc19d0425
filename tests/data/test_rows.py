import datetime as dt
import warnings
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

from credalpc.data import rows as rows_module
from credalpc.data.rows import Rows, decode, encode, encode_value
from credalpc.data.tables import as_table
from credalpc.data.variables import Variable
from credalpc.errors import DataError, UnseenCategoryWarning

NAN = np.nan
VARIABLES = (
    Variable("size"),
    Variable("side", "category", ("north", "south")),
    Variable("code", "category", (10, 20)),
    Variable("day", "date"),
    Variable("flag", "category", (False, True)),
)
COLUMNS = {
    "size": [1.5, None, 3.0],
    "side": ["south", None, "north"],
    "code": [10, 20, None],
    "day": [dt.date(1970, 1, 2), None, dt.date(1969, 12, 31)],
    "flag": [True, None, False],
}
ENCODED = np.array([[1.5, 1, 0, 86400, 1], [NAN, NAN, 1, NAN, NAN], [3, 0, NAN, -86400, 0]])

SOURCES = {
    "dict": dict,
    "rows": lambda columns: list(zip(*columns.values(), strict=True)),
    "records": lambda columns: pl.DataFrame(columns).to_dicts(),
    "objects": lambda columns: np.array(list(columns.values()), dtype=object).T,
    "pandas": pd.DataFrame,
    "pandas nullable": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "pandas arrow": lambda columns: pa.table(columns).to_pandas(types_mapper=pd.ArrowDtype),
    "pandas categories": lambda columns: pd.DataFrame(columns).astype("category"),
    "pandas datetimes": lambda columns: pd.DataFrame({**columns, "day": pd.to_datetime(columns["day"])}),
    "pandas zoned": lambda columns: pd.DataFrame(
        {**columns, "day": pd.to_datetime(columns["day"], utc=True).tz_convert("Asia/Tokyo")}
    ),
    "polars": pl.DataFrame,
    "polars categories": lambda columns: pl.DataFrame(columns).cast({"side": pl.Categorical}),
    "polars zoned": lambda columns: pl.DataFrame(columns).with_columns(
        pl.col("day").cast(pl.Datetime).dt.replace_time_zone("UTC").dt.convert_time_zone("Asia/Tokyo")
    ),
    "arrow": pa.table,
}


@pytest.mark.parametrize("repeats", [1, 3, 40])
@pytest.mark.parametrize("source", SOURCES)
def test_every_source_gives_the_same_rows(source, repeats):
    table = SOURCES[source]({name: cells * repeats for name, cells in COLUMNS.items()})
    assert_array_equal(encode(table, VARIABLES).matrix(), np.tile(ENCODED, (repeats, 1)))


@pytest.mark.parametrize("source", [name for name in SOURCES if name.startswith("pandas")])
def test_one_row_of_a_frame(source):
    frame = SOURCES[source](COLUMNS)
    for row in range(3):
        assert_array_equal(encode(frame[row : row + 1], VARIABLES).matrix()[0], ENCODED[row])
        for at, variable in enumerate(VARIABLES):
            assert_array_equal(encode(frame.iloc[[row], [at]], [variable]).matrix(), [[ENCODED[row, at]]])


@pytest.mark.parametrize("source", ["dict", "objects", "pandas", "polars"])
def test_large_tables_are_read_in_any_chunks_from_any_thread(source, monkeypatch):
    monkeypatch.setattr(rows_module, "_PAGE_CELLS", 500)
    rows = encode(SOURCES[source]({name: cells * 200 for name, cells in COLUMNS.items()}), VARIABLES)
    with ThreadPoolExecutor(2) as pool:
        chunks = list(pool.map(lambda start: rows.chunk(start, start + 7), range(0, 600, 7)))
    assert_array_equal(np.vstack(chunks)[:, rows.columns], np.tile(ENCODED, (200, 1)))
    assert_array_equal(rows.matrix(), np.tile(ENCODED, (200, 1)))


@pytest.mark.parametrize("repeats", [1, 50])
@pytest.mark.parametrize(
    "cell", [None, NAN, np.float32("nan"), pd.NA, pd.NaT, np.datetime64("NaT"), Decimal("NaN")], ids=repr
)
def test_missing_cells_of_every_flavour(cell, repeats):
    assert np.isnan(encode([[cell] * 5] * repeats, VARIABLES).matrix()).all()


def test_masked_cells_are_missing():
    X = np.ma.masked_equal([[1, 10], [-9, -9]], -9)
    assert_array_equal(encode(X, (VARIABLES[0], VARIABLES[2])).matrix(), [[1, 0], [NAN, NAN]])


def test_a_float_array_of_codes_is_not_copied():
    X = np.array([[0.5, 1.0], [NAN, NAN], [2.0, 2.0]])
    rows = encode(X, (Variable("a"), Variable("b", "category", (0, 1, 2))))
    assert np.shares_memory(rows.chunk(0, 3), X)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "float32", "float64", "object"])
@pytest.mark.parametrize("categories", [(0, 1, 2), (1, 2, 3), (30, 10, 20), (0, 100, 10**9), (0.5, 1, 2)])
def test_numbers_are_category_values_and_never_positions(categories, dtype):
    cells = np.random.default_rng(0).choice([0, 1, 2, 3, 10, 30, 100, 127], (60, 3)).astype(dtype)
    variables = (Variable("a", "category", categories), Variable("b"), Variable("c", "category", categories))
    expected = [[categories.index(v) if v in categories else -1 for v in row] for row in cells.tolist()]
    with pytest.warns(UnseenCategoryWarning, match="127"):
        encode(cells[np.argsort(-cells[:, 0].astype(float))][:5], variables)
    with warnings.catch_warnings(action="ignore"):
        found = encode(cells, variables).matrix()
    assert_array_equal(found[:, [0, 2]], np.array(expected)[:, [0, 2]])
    assert_array_equal(found[:, 1], cells[:, 1])


@pytest.mark.parametrize("value", [-1, 0.5, 2, 1e300, np.inf])
def test_values_beside_the_codes_are_unseen(value):
    with pytest.warns(UnseenCategoryWarning, match="'bit'"):
        rows = encode(np.array([[1.0], [value]]), (Variable("bit", "category", (0, 1)),))
    assert_array_equal(rows.matrix(), [[1], [-1]])


@pytest.mark.parametrize(("unseen", "code"), [("outside", -1), ("missing", NAN)])
@pytest.mark.parametrize("page", [100, 1 << 20])
def test_an_unseen_category_is_named_once(unseen, code, page, monkeypatch):
    monkeypatch.setattr(rows_module, "_PAGE_CELLS", page)
    with pytest.warns(UnseenCategoryWarning, match="'east' in column 'side'") as caught:
        found = encode({"side": ["east", "south"] * 300}, VARIABLES[1:2], unseen=unseen).matrix()
    assert [warning.filename for warning in caught] == [__file__]
    assert_array_equal(found[:2, 0], [code, 1])


def test_frames_match_by_name_and_arrays_by_position():
    variables = (Variable("a"), Variable("y", "category", (0, 1)), Variable("b"))
    frame = pd.DataFrame({"extra": [np.inf], "b": [2.0], "a": [1.0]})
    assert_array_equal(encode(frame, variables, optional=["y"]).matrix(), [[1, NAN, 2]])
    assert_array_equal(encode([[1, 2]], variables, optional=["y"]).matrix(), [[1, NAN, 2]])
    assert_array_equal(encode(pd.DataFrame([[5, 1, 2]]), variables).matrix(), [[5, 1, 2]])


@pytest.mark.parametrize(
    ("X", "message"),
    [
        ({"a": [1.0]}, "lacks the column.*'b'"),
        (np.ones((2, 3)), "expected 2 columns, got 3"),
        (np.ones(2), "Reshape your data"),
        ([[1, 2], [3]], "same number of cells"),
        ({"a": [1], "b": [1, 2]}, "column 'b'"),
        (np.array([[0, 1], [0, -np.inf]]), "'b' holds -inf in row 1"),
        (pl.DataFrame({"a": [np.inf], "b": [1]}), "'a' holds inf in row 0"),
        ([[1, "tall"]], "'b' holds 'tall', not a number"),
        ([[1, dt.date(2020, 1, 1)]], "'b' holds datetime.date"),
        (pd.DataFrame([[1, 2, 3]], columns=["a", "b", "b"]), "more than one column named 'b'"),
        (np.ones((1, 2), dtype=complex), "Complex"),
    ],
)
def test_bad_tables_are_refused_by_name(X, message):
    with pytest.raises(DataError, match=message):
        encode(X, (Variable("a"), Variable("b")))


@pytest.mark.parametrize("source", ["dict", "pandas", "polars"])
def test_a_table_without_rows(source):
    assert encode(SOURCES[source]({name: [] for name in COLUMNS}), VARIABLES).matrix().shape == (0, 5)


def test_text_and_numbers_are_different_categories():
    variable = Variable("v", "category", ("007", "7", "7.0", "True"))
    assert [encode_value(variable, text) for text in variable.categories] == [0, 1, 2, 3]
    with pytest.raises(DataError, match="7 is not a category of 'v'"):
        encode_value(variable, 7)


def test_a_date_in_any_spelling():
    spellings = [
        "1970-01-02",
        "1970-01-02T01:00+01:00",
        np.datetime64("1970-01-02"),
        pd.Timestamp(1970, 1, 2),
    ]
    assert {encode_value(VARIABLES[3], date) for date in spellings} == {86400.0}


def test_decode_undoes_encode():
    decoded = decode(ENCODED, VARIABLES)
    assert decoded[0].tolist() == [1.5, "south", 10, dt.datetime(1970, 1, 2), True]
    assert_array_equal(encode(decoded, VARIABLES).matrix(), ENCODED)
    numbers = decode(ENCODED[:, [0, 2]], (VARIABLES[0], VARIABLES[2]))
    assert numbers.dtype == np.float64
    assert_array_equal(numbers, [[1.5, 10], [NAN, 20], [3, NAN]])
    assert_array_equal(Rows.of(ENCODED).matrix(), ENCODED)


@pytest.mark.parametrize("form", [sparse.csr_array, sparse.dok_array])
def test_sparse_tables_are_refused_as_such(form):
    with pytest.raises(TypeError, match="sparse input"):
        as_table(form((2, 2)))
