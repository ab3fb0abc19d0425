"""Whole tables, saved as people save them, give the model and the decisions of the clean file."""

import csv
import gzip
import io
import sys

import numpy as np
import pandas as pd
import pytest

FIT = ("--target", "class", "--structure", "naive-bayes", "--epsilon", 0.1)


def generated(kind):
    rng, rows = np.random.default_rng(0), 60
    side = rng.integers(2, size=rows)
    numbers = {
        "mass": np.where(rng.random(rows) < 0.1, np.nan, rng.normal(900 + 200 * side, 300).round(2)),
        "visits": rng.poisson(2 + side),
    }
    words = {
        "city": rng.choice(["Köln", "New York", "Paris, TX", "L'Aquila", None], rows),
        "member": np.where(rng.random(rows) < 0.3 + 0.4 * side, "yes", "no"),
    }
    dates = {"joined": pd.Timestamp("2021-01-01") + pd.to_timedelta(rng.integers(900, size=rows), "D")}
    columns = {"numbers": numbers, "words": words, "mixed": numbers | words | dates}[kind]
    return pd.DataFrame(columns | {"class": side if kind == "numbers" else np.array(["bad", "good"])[side]})


def public(folder, name):
    headless = {"sep": " ", "header": None} if name == "german" else {}
    frame = pd.read_csv(folder / f"{name}.csv", na_values="?", **headless).add_prefix("c")
    return frame.rename(columns={frame.columns[-1]: "class"})


def text(frame, **dialect):
    return frame.to_csv(index=False, lineterminator="\n", **dialect).encode()


def workbook(frame):
    file = io.BytesIO()
    frame.to_excel(file, index=False, startrow=2, startcol=1)
    return file.getvalue()


def shouted(frame):
    words = frame.columns[:-1].difference(frame.select_dtypes(["number", "datetime"]).columns)
    return frame.assign(**{name: frame[name].str.upper() for name in words}).rename(columns=str.upper)


def padded(frame):
    cells = pd.read_csv(io.BytesIO(text(frame)), dtype=str, keep_default_na=False)
    return (" " + cells + "  ").add_suffix(" ")


FORMS = {
    "semicolons and decimal commas": lambda frame: text(frame, sep=";", decimal=","),
    "quoted decimal commas": lambda frame: text(frame, decimal=",", quoting=csv.QUOTE_ALL),
    "tabs and n/a": lambda frame: text(frame, sep="\t", na_rep="n/a"),
    "bars and question marks": lambda frame: text(frame, sep="|", na_rep="?"),
    "single quotes": lambda frame: text(frame, quotechar="'", quoting=csv.QUOTE_NONNUMERIC),
    "parquet": lambda frame: frame.to_parquet(),
    "workbook": workbook,
    "gzip": lambda frame: gzip.compress(text(frame)),
    "standard input": text,
    "title and byte-order mark": lambda frame: "\ufeffExport\nMay 2024\n\n".encode() + text(frame),
    "empty rows": lambda frame: text(frame).replace(b"\n", b"\r\n\r\n"),
    "stray spaces": lambda frame: text(padded(frame)),
    "letter case": lambda frame: text(shouted(frame)),
    "day first": lambda frame: text(frame, date_format="%d/%m/%Y"),
    "reordered and extra columns": lambda frame: text(frame.iloc[:, ::-1].assign(remark="none")),
}


@pytest.mark.parametrize("table", ["numbers", "words", "mixed", "diabetes", "german", "vowel"])
def test_fit_and_predict_read_every_form_alike(cli, request, tmp_path, monkeypatch, table):
    if table in ("numbers", "words", "mixed"):
        frame = generated(table)
    else:
        frame = public(request.getfixturevalue("shared") / "data" / "tables", table)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "clean").write_bytes(text(frame))
    cli("fit", "clean", *FIT, "-o", "clean.model")
    expected = cli("predict", "clean.model", "clean").out
    for form, save in FORMS.items():
        (tmp_path / "saved").write_bytes(content := save(frame))

        def source(content=content, piped=form == "standard input"):
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(content)))
            return "-" if piped else "saved"

        outcome = cli("predict", "clean.model", source())
        assert (outcome.out, "unknown categories" in outcome.err) == (expected, False), form
        cli("fit", source(), *FIT, "-o", "saved.model")
        refitted = cli("predict", "saved.model", "clean").out
        # The order of the columns changes the rounding, and the rows that novelty draws.
        compared = ["prediction", "probability", "lower", "upper", "set"]
        tables = (pd.read_csv(io.StringIO(out), usecols=compared) for out in (refitted, expected))
        pd.testing.assert_frame_equal(*tables, rtol=1e-9, obj=form)
