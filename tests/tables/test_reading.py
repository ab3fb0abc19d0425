import csv
import datetime
import gzip
import io
import sys

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from credalpc.data.variables import Variable
from credalpc.errors import DataError
from credalpc.tables import sources
from credalpc.tables.options import ReadOptions
from credalpc.tables.scoring import open_scoring
from credalpc.tables.training import read_training

HEADER = ["code", "age", "income", "city", "joined", "member", "class"]
ROWS = [
    ["007", "34", "1234.5", "Köln, DE", "2024-01-15", "true", "good"],
    ["7", "51", "22000.25", "Paris", "2023-11-02", "false", "bad"],
    ["007", "29", "-310.75", "New York", "2022-06-30", "true", "good"],
    ["010", "45", "98000", "Paris", "2021-03-04", "false", "bad"],
    ["7", "38", "", "New York", "2020-12-25", "true", "good"],
]
EXPECTED = {
    "code": ["007", "7", "007", "010", "7"],
    "age": [34, 51, 29, 45, 38],
    "income": [1234.5, 22000.25, -310.75, 98000, None],
    "city": ["Köln, DE", "Paris", "New York", "Paris", "New York"],
    "joined": [pd.Timestamp(row[4]) for row in ROWS],
    "member": [True, False, True, False, True],
    "class": ["good", "bad", "good", "bad", "good"],
}
VARIABLES = [
    Variable("code", "category", ("007", "010", "7")),
    Variable("age"),
    Variable("income"),
    Variable("city", "category", ("Köln, DE", "New York", "Paris")),
    Variable("joined", "date"),
    Variable("member", "category", (False, True)),
    Variable("class", "category", ("bad", "good")),
]


def text(rows=ROWS, header=HEADER, **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **dialect}).writerows([header, *rows] if header else rows)
    return out.getvalue()


def changed(name, change):
    at = HEADER.index(name)
    return [[*row[:at], change(row[at]) if row[at] else "", *row[at + 1 :]] for row in ROWS]


def dated(pattern):
    return text(changed("joined", lambda day: datetime.date.fromisoformat(day).strftime(pattern)))


def european(value):
    return f"{float(value):,}".translate(str.maketrans(",.", ".,"))


CLEAN = text()
VARIANTS = {
    "clean": CLEAN,
    "semicolons": text(delimiter=";"),
    "tabs": text(delimiter="\t"),
    "bars": text(delimiter="|"),
    "spaces": text([[cell or "?" for cell in row] for row in ROWS], delimiter=" ").replace(" 3", "   3"),
    "all quoted": text(quoting=csv.QUOTE_ALL),
    "single quotes": text(quotechar="'", quoting=csv.QUOTE_ALL),
    "two kinds of quote": text([], quoting=csv.QUOTE_ALL) + text(header=None, quotechar="'"),
    "space after separator": text(delimiter="|").replace("Köln, DE", '"Köln, DE"').replace("|", ", "),
    "decimal comma": text(changed("income", lambda value: value.replace(".", ",")), delimiter=";"),
    "thousands points": text(changed("income", european), delimiter=";"),
    "thousands commas": text(changed("income", lambda value: f"{float(value):,}")),
    "currency": text(changed("income", lambda value: f"{value} €".replace("-", "\u2212"))),
    "accountant's minus": CLEAN.replace("-310.75", "(310.75)"),
    "accounting format": CLEAN.replace("-310.75", " $ (310.75)").replace("98000", '" $ 98,000.00 "'),
    "byte-order mark": "\ufeff" + CLEAN,
    "a spreadsheet's unicode text": text(delimiter="\t").encode("utf-16"),
    "windows lines": CLEAN.replace("\n", "\r\n"),
    "old mac lines": CLEAN.replace("\n", "\r"),
    "title": "Customers of 2024\n\n" + CLEAN,
    "padded title": "Customers,,,,,,\nExported,2024-05-01,,,,,\n,,,,,,\n" + CLEAN,
    "separator line": "sep=;\n" + text(delimiter=";"),
    "empty rows": CLEAN.replace("bad\n", "bad\n\n,,,,,,\n  \n"),
    "totals": CLEAN + "Total,197,120924,,,,\n",
    "trailing separator": CLEAN.replace("\n", ",\n"),
    "trailing separator in rows only": text([[*row, ""] for row in ROWS]),
    "row numbers": text([[index, *row] for index, row in enumerate(ROWS)], ["", *HEADER]),
    "question mark": CLEAN.replace(",,", ",?,"),
    "not available": CLEAN.replace(",,", ", N/a ,"),
    "stray spaces": text([[f" {cell} " for cell in row] for row in ROWS], [f"{name} " for name in HEADER]),
    "letter case": text(header=[name.upper() for name in HEADER])
    .replace("false", "FALSE")
    .replace("25,true,good", "25,true,Good"),
    "decomposed accent": CLEAN.replace("ö", "o\u0308"),
    "typeset minus": CLEAN.replace("-310", "\u2013310"),
    "times with a zone": dated("%Y-%m-%dT02:00:00+02:00"),
    "times without one": dated("%Y-%m-%d 00:00"),
    "reordered": text([row[::-1] for row in ROWS], HEADER[::-1]),
    "day first": dated("%d/%m/%Y"),
    "month first": dated("%m/%d/%y"),
    "dotted dates": dated("%d.%m.%Y"),
    "month names": dated("%B %d, %Y"),
    "weekdays": dated("%A, %B %d, %Y"),
    "a twelve-hour clock": dated("%m/%d/%y %I:%M %p"),
}


def plain(frame):
    return {name.lower(): [None if pd.isna(cell) else cell for cell in frame[name]] for name in frame}


def for_fit(path, options=None, target="class", **choices):
    table = read_training(path, target, ReadOptions(**options or {}), **choices)
    return plain(pd.concat([table.features, table.target], axis=1))


def for_model(path, options=None, variables=VARIABLES, **choices):
    with open_scoring(path, variables, ReadOptions(**options or {}), **choices) as table:
        return plain(pd.concat([piece.frame.astype(object) for piece in table]))


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / "table [1].csv"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


both_readers = pytest.mark.parametrize("read", [for_fit, for_model])


@both_readers
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_spelling_gives_the_clean_table(saved, read, variant):
    assert read(saved(VARIANTS[variant])) == EXPECTED


@both_readers
def test_gzip_standard_input_and_other_encodings(saved, read, monkeypatch):
    assert read(saved(gzip.compress(CLEAN.encode()))) == EXPECTED
    assert read(saved(CLEAN.encode("cp1252")), {"encoding": "cp1252"}) == EXPECTED
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(CLEAN.encode())))
    assert read("-") == EXPECTED


@both_readers
def test_parquet_and_workbooks(tmp_path, read):
    frame = pd.DataFrame(EXPECTED, index=[9, 4, 6, 1, 0]).astype({"city": "category"})
    frame.to_parquet(tmp_path / "t.parquet")
    assert read(tmp_path / "t.parquet") == EXPECTED
    with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
        frame.to_excel(book, sheet_name="data", index=False, startrow=2, startcol=1)
        book.sheets["data"]["A1"] = "Customers"
        frame.head(2).to_excel(book, sheet_name="few", index=False)
    assert read(tmp_path / "t.xlsx") == EXPECTED
    assert read(tmp_path / "t.xlsx", {"sheet": "few"})["age"] == [34, 51]
    with pytest.raises(DataError, match=r"sheet 'data'; --sheet picks another\) has no column 'risk'"):
        for_fit(tmp_path / "t.xlsx", target="risk")


def test_typed_columns_are_read_as_a_frame_holds_them(tmp_path):
    path, months = tmp_path / "t.parquet", pd.PeriodIndex(["2024-01", None, "2024-03"], freq="M")
    frame = pd.DataFrame(
        {"month": months, "wait": pd.to_timedelta(["1h", "90s", None]), "class": list("aba")}
    )
    table = pa.table(frame).append_column("size", pa.array(["1.5", "2", "?"], pa.string_view()))
    pyarrow.parquet.write_table(table.append_column("tags", pa.array([[1], [], [2]])), path)
    assert for_fit(path, drop=["tags"]) == {
        "month": [pd.Timestamp("2024-01-01"), None, pd.Timestamp("2024-03-01")],
        "wait": [3600, 90, None],
        "size": [1.5, 2, None],
        "class": ["a", "b", "a"],
    }
    with pytest.raises(DataError, match=r"'tags' holds list.*not plain values"):
        for_model(path, variables=[Variable("wait")], carry=["tags"])


@both_readers
@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("29", "young"), r"row 4, column 'age': 'young' is not a number"),
        ("Title\n\n" + CLEAN.replace("bad\n", "bad\n \n\n").replace("38", "x"), r"row 12, column 'age'"),
        (CLEAN.replace("29", "inf"), "row 4.*not a finite number"),
        (CLEAN.replace("98000", '"98,5"'), "row 5.*decimal mark"),
        (text(changed("income", lambda _: "1,234")), "1.234 or 1234.*--decimal"),
        (text(changed("income", lambda _: "1.234"), delimiter=";"), "1.234 or 1234.*--decimal"),
        (text(changed("joined", lambda _: "01/02/2024")), "two ways.*--date-format"),
        (CLEAN.replace("2022-06-30", "soon"), "row 4, column 'joined': 'soon' is not a date"),
        (CLEAN.replace("29,", ""), "row 4 has 6 fields where 7"),
        (CLEAN.replace("29,", "29,1,"), "row 4 has 8 fields where 7"),
        (CLEAN.replace("false,bad", 'false,"bad', 1), "row 3 opens a quote"),
        (text(header=None), "--no-header"),
        (text([]), "no rows"),
        ("", "empty"),
        (CLEAN.encode("cp1252"), "--encoding"),
        (CLEAN.replace("Paris", '"', 1).replace("New York", '"', 1), "row 3 opens a quote"),
        (CLEAN.replace("Paris", '"'), "row 3 opens a quote"),
        (CLEAN.replace("29", "29\u00b9"), "row 4, column 'age'.*not a number"),
        (gzip.compress(CLEAN.encode())[:-20], "cannot read"),
        (b"PAR1 and no more", "cannot read"),
        (b"PK\x03\x04 and no more", "not a readable workbook"),
        (CLEAN.replace("city", "age"), "called 'age'|lacks the column 'city'"),
    ],
)
def test_what_is_wrong_or_ambiguous_is_named(saved, read, content, message):
    with pytest.raises(DataError, match=message):
        read(saved(content))


@both_readers
def test_options_settle_what_is_ambiguous(saved, read):
    commas = saved(text(changed("income", lambda _: "1,234")))
    assert read(commas, {"decimal": ","})["income"][0] == 1.234
    assert read(commas, {"decimal": "."})["income"][0] == 1234
    days = saved(text(changed("joined", lambda _: "01/02/2024")))
    assert read(days, {"date_format": "%d/%m/%Y"})["joined"][0] == pd.Timestamp("2024-02-01")
    assert read(saved(CLEAN.replace(",,", ",-999,")), {"missing": ("-999",)}) == EXPECTED
    assert read(saved("a,b,c,d,e,f,g\n" + CLEAN), {"skip": 1}) == EXPECTED


@both_readers
def test_a_stated_quote_is_trusted(saved, read):
    path = saved(CLEAN.replace("Köln, DE", "a, b, c, d\ne, f, g, h"))
    with pytest.raises(DataError, match=r"row 2 opens a quote.*--quote"):
        read(path)
    assert read(path, {"quote": '"'})["city"][0] == "a, b, c, d e, f, g, h"


@both_readers
def test_a_number_that_marks_a_missing_cell_does_so_in_any_spelling(saved, read, tmp_path):
    assert read(saved(CLEAN.replace(",,", ",-999.00,")), {"missing": ("-999",)}) == EXPECTED
    for mark in (-999, np.inf):
        pd.DataFrame(EXPECTED).fillna({"income": mark}).to_parquet(tmp_path / "t.parquet")
        assert read(tmp_path / "t.parquet", {"missing": (str(mark),)}) == EXPECTED


def test_a_sheets_numbers_do_not_follow_the_decimal_mark_of_its_text(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "t.xlsx"
    for row in [["x", "text", "class"], [1.234, "12,5", "a"], [2.125, "3,5", "b"], [7, "4,25", "a"]]:
        book.active.append(row)
    book.save(path)
    with pytest.raises(DataError, match="pass --decimal"):
        for_fit(path)
    read = for_fit(path, {"decimal": ","})
    assert (read["x"], read["text"]) == ([1.234, 2.125, 7], [12.5, 3.5, 4.25])
    assert for_fit(path, drop=["text"])["x"] == [1.234, 2.125, 7]


def test_only_numbers_show_the_decimal_mark(saved):
    path = saved('picks,x,class\n"1,2",1.234,a\n"1,3",2.125,b\n')
    assert for_fit(path, kinds={"picks": "category"})["x"] == [1.234, 2.125]
    pair = [Variable("rate", "category", (1.5, 2.5))]
    for content in ('rate,x\n"2,50",1\n', "rate;x\n2,50;1\n", "rate;x\n2.50;1\n"):
        assert for_model(saved(content), variables=pair) == {"rate": [2.5]}


def test_one_column_with_decimal_commas(saved):
    expected, variables = [1.5, None, 1002.25, 3], [Variable("x")]
    cells = "1,5\n?\n1.002,25\n3\n"
    assert for_fit(saved("x\n" + cells), target=None) == {"x": expected}
    assert for_model(saved("x\n" + cells), variables=variables) == {"x": expected}
    assert for_model(saved(cells), {"header": False, "decimal": ","}, variables) == {"x": expected}
    assert for_fit(saved("1,5\n2,6\n"), {"header": False}, None) == {"v1": [1, 2], "v2": [5, 6]}


def test_a_name_that_wraps_is_one_row(saved):
    wrapped = '"Loans\nof May"\n\n"net\nincome",age,class\n1,2,a\n  \n3,4,b\n5,6,a\n'
    table = read_training(saved(wrapped), "class")
    assert (list(table.features), table.numbers.tolist()) == (["net income", "age"], [4, 6, 7])
    assert table.notes[0] == "skipped 1 row above the table"
    with pytest.raises(DataError, match="row 8 has 2 fields"):
        read_training(saved(wrapped + "7,a\n"), "class")


def test_a_blank_or_repeated_name_does_not_hide_the_header(saved):
    path = saved(",name,city,class\n0,Ann,Paris,yes\n1,Bob,Rome,no\n2,Cy,Oslo,yes\n")
    assert for_fit(path, target="last")["name"] == ["Ann", "Bob", "Cy"]
    assert for_model(saved("note,note,x\nnew,late,1.5\n"), variables=[Variable("x")]) == {"x": [1.5]}


def test_a_last_row_that_says_total_may_be_data(saved, monkeypatch):
    assert for_fit(saved("firm,x,class\nShell,1,a\nBP,2,b\nTotal,3,a\n"))["x"] == [1, 2, 3]
    path, x = saved("damage,x\npartial,1\npartial,2\ntotal,3\n"), Variable("x")
    damage = Variable("damage", "category", ("partial", "total"))
    for rows in (64, 2):
        monkeypatch.setattr(sources, "BATCH_ROWS", rows)
        assert for_model(path, variables=[damage, x])["x"] == [1, 2, 3]
        assert for_model(path, variables=[x])["x"] == [1, 2]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ("1.1 1.10 1.2", ["1.1", "1.10", "1.2"]),
        ("0% 50% 100%", ["0%", "50%", "100%"]),
        ("(1) 1E3 $5", ["(1)", "1E3", "$5"]),
        ("2 2.0 -1", [2, 2, -1]),
        ("1 1.5 2.0", ["1", "1.5", "2"]),
    ],
)
def test_classes_that_resemble_numbers_keep_their_identity(saved, cells, expected):
    path = saved("x,class\n" + "".join(f"1,{cell}\n" for cell in cells.split()))
    assert for_fit(path, {"header": True}, kinds={"class": "category"})["class"] == expected


def test_a_mark_of_missing_cells_can_be_a_category(saved):
    read = for_fit(saved("x,class\n1,NA\nNA,EU\n3,n/a\n"), not_missing=["NA"])
    assert read == {"x": [1, None], "class": ["NA", "EU"]}


def test_columns_that_number_the_rows_are_dropped(tmp_path):
    distinct = np.random.default_rng(0).permutation(30) + 1990
    columns = dict.fromkeys(["customerId", "Order No.", "year", "paid", "ID"], distinct)
    columns |= {"row": np.arange(30), "shop_id": distinct // 2}
    pd.DataFrame(columns).to_csv(tmp_path / "t.csv", index=False)
    table = read_training(tmp_path / "t.csv", None, kinds={"ID": "number"})
    assert table.dropped == ["customerId", "Order No.", "row"]
    assert list(table.features) == ["year", "paid", "ID", "shop_id"]


def test_classes_out_of_place_show_that_nameless_columns_are_in_another_order(saved):
    variables = [Variable("x"), Variable("z"), Variable("class", "category", (0, 1))]
    reading = {"options": {"header": False}, "variables": variables, "unread": ["class"]}
    assert for_model(saved("2.5,7,0\n3.5,8,?\n"), **reading) == {"x": [2.5, 3.5], "z": [7, 8]}
    with pytest.raises(DataError, match="not in the model's order"):
        for_model(saved("0,2.5,7\n1,3.5,8\n"), **reading)


def test_a_table_without_a_header(saved):
    path = saved(text(header=None))
    assert list(for_fit(path, {"header": False}, "last")) == [f"v{index}" for index in range(1, 8)]
    assert for_model(path, {"header": False}) == EXPECTED
    with pytest.raises(DataError, match="no header and 7 columns"):
        for_model(path, {"header": False}, VARIABLES[:3])
    with pytest.raises(DataError, match="--no-header"):
        for_fit(saved("red,big,yes\nblue,big,no\nred,small,yes\n"), target="last")


def test_columns_can_be_dropped_and_retyped(saved):
    read = for_fit(saved(CLEAN), drop=["City", "5"], kinds={"age": "category", "code": "number"})
    assert list(read) == ["code", "age", "income", "member", "class"]
    assert read["code"] == [7, 7, 7, 10, 7]
    with pytest.raises(DataError, match="did you mean 'income'"):
        for_fit(saved(CLEAN), drop=["incom"])


def test_a_scale_with_words_is_categories_but_one_word_never_is(saved):
    doors = "doors,class\n" + "2,a\n3,b\n5more,a\n" * 6
    assert for_fit(saved(doors))["doors"][:3] == ["2", "3", "5more"]
    with pytest.raises(DataError, match="row 20, column 'doors'"):
        for_fit(saved(doors.replace("5more", "4") + "five,a\n"))


def test_letter_case_that_is_meant_is_kept(saved):
    path = saved("x,class\n" + "1,hid\n2,hId\n" * 3 + "3,Low\n4,low\n5,low\n")
    assert set(for_fit(path)["class"]) == {"hid", "hId", "low"}
    assert set(for_fit(path, keep_case=True)["class"]) == {"hid", "hId", "low", "Low"}
    with pytest.raises(DataError, match="'HID' could be any of 'hid', 'hId'"):
        for_model(saved("x,class\n1,HID\n"), variables=[Variable("class", "category", ("hid", "hId"))])


def test_typeset_punctuation_is_the_same_word(saved):
    variables = [Variable("city", "category", ("L'Aquila", "Aix-en-Provence"))]
    path = saved("city,class\nL\u2019Aquila,a\nL'Aquila,b\nL'Aquila,b\nAix\u2013en\u2013Provence,a\n")
    assert for_model(path, variables=variables)["city"] == ["L'Aquila"] * 3 + ["Aix-en-Provence"]
    assert for_fit(path)["city"][:3] == ["L'Aquila"] * 3


def test_rows_without_a_class_are_left_out_with_a_note(saved):
    table = read_training(saved(CLEAN.replace("false,bad", "false,?", 1)), "class")
    assert table.numbers.tolist() == [2, 4, 5, 6]
    assert table.notes == ["left out where 'class' is missing: row 3"]


def test_a_model_decides_how_cells_are_read(saved):
    variables = [
        Variable("a", "category", ("007", "7", "7.0", "True", "NA")),
        Variable("b", "category", (1, 2)),
    ]
    path = saved("a,b,id\n7.0,1.0,001\n007,2,002\nTrue,?,003\nNA,3,004\n7,1,005\n")
    assert for_model(path, variables=variables) == {
        "a": ["7.0", "007", "True", "NA", "7"],
        "b": [1, 2, None, "3", 1],
    }
    with open_scoring(path, variables, carry=["ID"]) as table:
        assert next(iter(table)).carried["id"].to_pylist() == ["001", "002", "003", "004", "005"]


def test_a_long_file_streams_and_keeps_its_row_numbers(saved, monkeypatch):
    monkeypatch.setattr(sources, "BLOCK_BYTES", 2000)
    lines = [f"{index}.5,a\n" + " \n" * (index % 100 == 0) for index in range(3000)]
    with open_scoring(saved("x,y\n" + "".join(lines)), [Variable("x")]) as table:
        pieces = list(table)
    assert len(pieces) > 10
    np.testing.assert_array_equal(
        np.concatenate([piece.frame["x"] for piece in pieces]), np.arange(3000) + 0.5
    )
    with pytest.raises(DataError, match="row 3032, column 'x'"):
        for_model(saved("x,y\n" + "".join(lines) + "oops,a\n"), variables=[Variable("x")])


def test_the_decimal_mark_cannot_change_late_in_a_file(saved, monkeypatch):
    monkeypatch.setattr(sources, "BATCH_ROWS", 2)
    variables = [Variable("x")]
    assert for_model(saved("x\ty\n1\ta\n2\ta\n2,5\ta\n"), variables=variables)["x"] == [1, 2, 2.5]
    with pytest.raises(DataError, match=r"row 4.*decimal mark"):
        for_model(saved("x\ty\n1.234\ta\n2\ta\n2,5\ta\n1.234\ta\n"), variables=variables)


def test_every_benchmark_table_reads_as_pandas_reads_it(shared):
    for path in (shared / "data" / "tables").glob("*.csv"):
        headless = path.stem == "german"
        table = read_training(path, "last", ReadOptions(header=False if headless else None), keep_case=True)
        reference = pd.read_csv(path, na_values="?", **({"sep": " ", "header": None} if headless else {}))
        numbers = reference.iloc[:, :-1].select_dtypes("number")
        np.testing.assert_allclose(table.features.select_dtypes("number"), numbers, rtol=1e-14)
        assert table.target.nunique() == reference.iloc[:, -1].nunique()
