import datetime as dt
import tracemalloc
import warnings
from decimal import Decimal

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_array_equal

from credalpc.data.filling import Filling, fill
from credalpc.data.labels import MAX_CLASSES, cost_matrix, find_classes, label_codes
from credalpc.data.schema import MAX_CATEGORIES, MAX_COLUMNS, IdentifierWarning, infer_schema
from credalpc.data.tables import as_table
from credalpc.errors import DataError

DAY = dt.date(2020, 1, 1)


def read(X, categorical_features="auto", **options):
    return infer_schema(as_table(X), categorical_features, **options)


@pytest.mark.parametrize("frame", [dict, pd.DataFrame, pl.DataFrame])
@pytest.mark.parametrize(
    ("cells", "kind", "categories"),
    [
        ([1.5, None, 2.0], "number", ()),
        ([1, 2, 3], "number", ()),
        ([0, 1, None], "category", (0, 1)),
        ([0.0, 0.0, 0.0], "category", (0, 1)),
        ([0.0, 0.5, 1.0], "number", ()),
        ([True, True, None], "category", (False, True)),
        (["7.0", "007", "True", "7", None], "category", ("007", "7", "7.0", "True")),
        ([DAY, None, DAY], "date", ()),
        ([dt.datetime(2020, 1, 1, 5), None], "date", ()),
        ([dt.timedelta(days=1), dt.timedelta(0), None], "number", ()),
        ([Decimal("1.5"), Decimal("2.5"), None], "number", ()),
        ([f"{value / 4}" for value in range(30)], "number", ()),
        ([f"2020-01-{day:02}" for day in range(1, 31)], "date", ()),
        ([f"{1000 + code}" for code in range(30)] * 2, "category", tuple(map(str, range(1000, 1030)))),
    ],
)
def test_kinds(frame, cells, kind, categories):
    table = frame({"a": cells})
    schema = read(table)
    (column,) = schema.columns
    assert (column.kind, column.categories, column.missing) == (kind, categories, cells.count(None))
    assert list(map(type, column.categories)) == list(map(type, categories))
    assert np.isnan(schema.encode(table, "model", "missing").matrix()).sum() == cells.count(None)


def test_a_category_dtype_is_believed():
    assert read(pd.DataFrame({"a": pd.Categorical([3, 1, 2])})).columns[0].categories == (1, 2, 3)


def test_an_array_of_text_may_hold_numbers():
    X = np.array([[value, "ab"[value % 2]] for value in range(30)])
    assert [column.kind for column in read(X).columns] == ["number", "category"]


@pytest.mark.parametrize("request_", [["b"], [1], [-2], [False, True, False], np.array([1]), {"b"}])
def test_a_list_chooses_among_the_numeric_columns(request_):
    X = {"a": [0, 1, 0], "b": [20, 10, -1], "c": ["x", "y", "x"]}
    assert [column.categories for column in read(X, request_).columns] == [(), (-1, 10, 20), ("x", "y")]
    assert {column.kind for column in read(X, "all").columns} == {"category"}


def test_two_values_are_a_category_for_a_classifier_in_any_unit():
    X = {"a": np.tile([0, 1e9], 10)}
    assert read(X, for_classes=True).columns[0].categories == (0, 10**9)
    assert read(X).columns[0].kind == "number"


def test_columns_that_say_nothing_are_set_aside_silently():
    X = {"same": [7, 7, None], "word": ["a"] * 3, "zero": [0] * 3, "none": [None] * 3, "x": [1, 2, 4]}
    for_classes = read(X, for_classes=True)
    assert [column.set_aside for column in for_classes.columns] == ["constant"] * 3 + ["empty", None]
    assert [variable.name for variable in read(X).variables] == ["same", "word", "zero", "x"]
    assert_array_equal(for_classes.encode({"x": [3]}, "model", "missing").matrix(), [[3]])


def test_identifiers_are_set_aside_with_a_message_and_little_memory():
    count = 50_000
    X = pd.DataFrame(
        {"id": [f"u{i}" for i in range(count)], "mail": [f"{i}@x" for i in range(count)], "x": 2.5}
    )
    tracemalloc.start()
    with pytest.warns(IdentifierWarning, match="'id', 'mail'") as caught:
        schema = read(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(caught) == 1
    assert [variable.name for variable in schema.variables] == ["x"]
    assert peak < 20e6
    assert len(read(X[:100], ["id", "mail"]).columns[0].categories) == 100


@pytest.mark.parametrize("spell", [float, str])
def test_a_stray_word_is_reported_with_its_row(spell):
    cells = [spell(value / 4) for value in range(50)]
    cells[17] = "high"
    with pytest.raises(DataError, match=r"'a'.*row 17 holds 'high'"):
        read({"a": cells})


def test_names_that_are_not_text():
    schema = read(pd.DataFrame([[1.5, 2.5]], columns=[2020, ("a", 1)]))
    swapped = pd.DataFrame([[2.5, 1.5]], columns=[("a", 1), 2020])
    assert_array_equal(schema.encode(swapped, "model", "missing").matrix(), [[1.5, 2.5]])
    numbered = pd.DataFrame([[1.5, 2.5]])
    assert_array_equal(read(numbered).encode(numbered[[1, 0]], "model", "missing").matrix(), [[1.5, 2.5]])


@pytest.mark.parametrize(
    ("X", "request_", "message"),
    [
        (pd.DataFrame([[1, 2]], columns=["a", "a"]), "auto", "more than one column named 'a'"),
        ({"a": [1.0, np.inf]}, "auto", "'a' holds inf in row 1"),
        ({"a": [1.0, np.inf]}, "all", "'a' holds inf"),
        ({"a": [1]}, ["b"], "names 'b'"),
        ({"a": [1]}, "some", "categorical_features must be"),
        (np.ones((0, 2)), "auto", "0 sample"),
        (np.ones((1, MAX_COLUMNS + 1)), "auto", "limit is 100,000"),
        ({"a": np.arange(MAX_CATEGORIES + 1)}, "all", "'a' has 65,537 categories; the limit"),
    ],
)
def test_refusals(X, request_, message):
    with pytest.raises(ValueError, match=message):
        read(X, request_)


@pytest.mark.parametrize("wrap", [list, np.array, pd.Series, pl.Series])
@pytest.mark.parametrize(
    "pair", [("a", "b"), (-1, 5), (1.0, 2.0), (False, True), ("007", "7"), (DAY, dt.date(2021, 1, 1))]
)
def test_any_label_type(wrap, pair):
    y = wrap([pair[1], pair[0], pair[1]])
    classes, codes = find_classes(y)
    assert_array_equal(classes, np.unique(np.asarray(y)))
    assert_array_equal(codes, [1, 0, 1])
    assert_array_equal(label_codes([pair[1], "other"], classes), [1, -1])


def test_labels_of_mixed_types_stay_apart():
    assert find_classes(["7", 7, "a"])[0].tolist() == [7, "7", "a"]


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (["a", None], "missing .* row 1"),
        ([1.0, np.nan], "missing .* row 1"),
        ([0.5, 1.0], "continuous"),
        ([[0, 1], [1, 0]], "1d array"),
        (np.arange(MAX_CLASSES + 1), "limit is 4,096"),
    ],
)
def test_bad_labels(y, message):
    with pytest.raises(DataError, match=message):
        find_classes(y)


def test_costs():
    assert_array_equal(cost_matrix({("bad", "good"): 5}, ["bad", "good"]), [[0, 5], [1, 0]])
    for costs, message in [
        ({("bad", "god"): 5}, "'god'"),
        ({"bad": 5}, "pair"),
        ({("bad", "good"): -1}, "-1"),
    ]:
        with pytest.raises(ValueError, match=message):
            cost_matrix(costs, ["bad", "good"])


@pytest.mark.parametrize("rows", [1, 5, 60])
def test_periods_are_dates_from_their_start(rows):
    months = pd.period_range("2020-01", periods=60, freq="M").insert(1, pd.NaT)
    frame, starts = pd.DataFrame({"month": months}), pd.DataFrame({"month": months.to_timestamp()})
    schema = infer_schema(as_table(frame))
    assert schema == infer_schema(as_table(starts))
    read, expected = (schema.encode(X[:rows], "", "missing").matrix() for X in (frame, starts))
    np.testing.assert_array_equal(read, expected)
    filled = fill(frame, [Filling(0, np.array([1]), np.array(["2021-03-09"], "datetime64[us]"))])
    assert filled["month"][1] == pd.Period("2021-03", "M")


@pytest.mark.parametrize("form", ["{},5", "1.0{:02},50 €", "{}%", "${}", "03/04/19{:02}", "3.4.{:02} 10:00"])
def test_numbers_and_dates_left_as_text_are_pointed_out(form):
    cells = [form.format(value % 40) for value in range(80)]
    with pytest.warns(UserWarning, match="look like numbers or dates.*: 'a'. Convert"):
        infer_schema(as_table({"a": cells, "code": [f"{value % 40:05}" for value in range(80)]}))
    with warnings.catch_warnings(action="error"):
        infer_schema(as_table({"a": cells}), ["a"])
