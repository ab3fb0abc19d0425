import csv
import io

import numpy as np
import pandas as pd
import pytest

from credalpc.errors import DataError
from credalpc.tables.writing import check_output, write_csv, write_table


def frame():
    return pd.DataFrame(
        {
            "label": ["a,b", 'say "hi"', "two\nlines", "Köln"],
            "value": [0.1, 1 / 3, np.nan, -2e-300],
            "exact": [True, False, True, True],
        }
    )


@pytest.mark.parametrize("name", ["out.csv", "out.CSV.gz", "out.tsv", "out.parquet"])
def test_pieces_come_back_as_one_table(tmp_path, name):
    write_table([frame()[:3], frame()[3:]], tmp_path / name)
    if name.endswith("parquet"):
        back = pd.read_parquet(tmp_path / name)
    else:
        back = pd.read_csv(tmp_path / name, sep="\t" if name.endswith("tsv") else ",")
    pd.testing.assert_frame_equal(back, frame(), check_dtype=False, rtol=1e-15)


def test_formulas_stay_text_and_numbers_stay_numbers():
    cells = ["=1+1", "@SUM(A1)", "+A1", "-2+3", " =1", "-1", "+", "a=b"]
    out = io.BytesIO()
    write_csv([pd.DataFrame({"=name": cells, "category": pd.Categorical(cells)})], out)
    header, *rows = csv.reader(io.StringIO(out.getvalue().decode()))
    assert header == ["'=name", "category"]
    assert rows == [[cell, cell] for cell in ["'" + cell for cell in cells[:5]] + cells[5:]]


def test_a_failure_leaves_the_old_file_whole(tmp_path):
    def failing():
        yield frame()
        raise OSError("No space left on device")

    (tmp_path / "out.csv").write_text("old")
    with pytest.raises(OSError, match="No space"):
        write_table(failing(), tmp_path / "out.csv")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_an_input_is_never_an_output(tmp_path):
    (tmp_path / "in.csv").write_text("a")
    (tmp_path / "link.csv").symlink_to(tmp_path / "in.csv")
    with pytest.raises(DataError, match="would overwrite the input"):
        check_output(tmp_path / "link.csv", ["-", tmp_path / "in.csv"])
    with pytest.raises(DataError, match="no folder"):
        check_output(tmp_path / "absent" / "out.csv", [])
