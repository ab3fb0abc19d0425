import csv
import datetime
import io

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest

from credalpc.data.tables import Coded
from credalpc.tables.writing import write_csv, write_table


def piece(rows=slice(None)):
    return {
        "label": pa.array(["a,b", 'say "hi"', "two\nlines", "Köln"])[rows],
        "value": np.array([0.1, 1 / 3, np.nan, -2e-300])[rows],
        "exact": np.array([True, False, True, True])[rows],
        "set": Coded(np.array([1, 0, 0, -1])[rows], [("a",), ("a", 2)]),
    }


@pytest.mark.parametrize("name", ["out.csv", "out.CSV.gz", "out.tsv", "out.parquet"])
def test_pieces_come_back_as_one_table(tmp_path, name):
    write_table(map(piece, [slice(3), slice(3, 4)]), tmp_path / name)
    if name.endswith("parquet"):
        back = pd.read_parquet(tmp_path / name)
    else:
        back = pd.read_csv(tmp_path / name, sep="\t" if name.endswith("tsv") else ",")
    expected = pd.DataFrame(piece() | {"label": piece()["label"].to_pylist(), "set": ["a|2", "a", "a", None]})
    pd.testing.assert_frame_equal(back, expected, check_dtype=False, rtol=1e-15)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [([7, 9], [9, None]), ([False, True], [True, None]), ([7, "x"], ["x", None]), (["7", "9"], ["9", None])],
)
def test_labels_keep_their_type_in_parquet(tmp_path, labels, expected):
    write_table(
        iter([{"decision": Coded(np.array([code]), labels)} for code in (1, -1)]), tmp_path / "t.parquet"
    )
    assert repr(pyarrow.parquet.read_table(tmp_path / "t.parquet")["decision"].to_pylist()) == repr(expected)


@pytest.mark.parametrize("finite", [True, False])
def test_numbers_read_back_the_same(finite):
    rng = np.random.default_rng(0)
    edges = np.concatenate([2.0 ** np.arange(-1074, 1024), [float(f"1e{n}") for n in range(-323, 309)]])
    numbers = np.concatenate(
        [
            [0.0, -0.0, np.inf, -np.inf, np.nan, np.finfo(float).max, -np.finfo(float).tiny],
            *(edges, np.nextafter(edges, 0), np.nextafter(edges, np.inf)),
            rng.integers(-(2**63), 2**63, 20_000).view(float),
            np.arange(2000).view(float),
            rng.random(5000),
            rng.normal(0, 1000, 5000).round(2),
            rng.integers(2**60, size=5000) / 8,
        ]
    )
    numbers, out = numbers[np.isfinite(numbers) | (not finite)], io.BytesIO()
    write_csv(iter([{"x": numbers}]), out)
    cells = out.getvalue().decode().split("\n")[1:-1]
    np.testing.assert_array_equal([float(cell or "nan") for cell in cells], numbers)
    assert "nan" not in cells


def test_columns_of_any_type_keep_their_missing_cells():
    values = {"flag": True, "count": -3, "day": datetime.date(2024, 1, 31), "word": "a;b"}
    columns = {name: pa.array([None, value, None])[1:] for name, value in values.items()}
    out = io.BytesIO()
    write_csv(
        iter([columns | {"code": pa.array(["x", None]).dictionary_encode(), "n": np.array([7, 8])}]), out
    )
    assert out.getvalue() == b'flag,count,day,word,code,n\nTrue,-3,2024-01-31,"a;b",x,7\n,,,,,8\n'


def test_formulas_stay_text_and_numbers_stay_numbers():
    cells = ["=1+1", "@SUM(A1)", "+A1", "-2+3", " =1", "-1", "+", "a=b"]
    out = io.BytesIO()
    write_csv(iter([{"=name": pa.array(cells), "category": Coded(np.arange(len(cells)), cells)}]), out)
    header, *rows = csv.reader(io.StringIO(out.getvalue().decode()))
    assert header == ["'=name", "category"]
    assert rows == [[cell, cell] for cell in ["'" + cell for cell in cells[:5]] + cells[5:]]


def test_a_failure_leaves_the_old_file_whole(tmp_path):
    def failing():
        yield piece()
        raise OSError("No space left on device")

    (tmp_path / "out.csv").write_text("old")
    with pytest.raises(OSError, match="No space"):
        write_table(failing(), tmp_path / "out.csv")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_runs_of_rows_join_up(tmp_path, monkeypatch):
    monkeypatch.setattr("credalpc.tables.writing._RUN_ROWS", 2)
    piece = {
        "c": Coded(np.array([1, -1, 0]), ["a", "b"]),
        "x": np.array([0.5, 1.5, 2.5]),
        "t": pa.array(list("pqr")),
    }
    write_table(iter([piece]), tmp_path / "out.csv")
    assert (tmp_path / "out.csv").read_text() == "c,x,t\nb,0.5,p\n,1.5,q\na,2.5,r\n"
