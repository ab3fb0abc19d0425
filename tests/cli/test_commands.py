import base64
import io
import json
import re
import signal
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import credalpc as cp
from credalpc.cli.console import working
from credalpc.cli.main import run
from credalpc.cli.settings import parse_costs, parse_structure
from credalpc.tables import sources

QUICK = ("--structure", "naive-bayes")


def loans(rows, seed):
    rng = np.random.default_rng(seed)
    bad = rng.random(rows) < 0.4
    return pd.DataFrame(
        {
            "id": [f"{seed}-{row:05}" for row in range(rows)],
            "income": np.round(rng.normal(50 - 15 * bad, 10), 2),
            "debt": np.where(rng.random(rows) < 0.1, np.nan, np.round(rng.normal(10 + 6 * bad, 4), 2)),
            "branch": np.where(rng.random(rows) < 0.3 + 0.4 * bad, "007", "7"),
            "risk": np.where(bad, "bad", "good"),
        }
    )


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loans")
    loans(400, 0).to_csv(folder / "train.csv", index=False)
    loans(200, 1).to_csv(folder / "test.csv", index=False)
    assert run(["fit", str(folder / "train.csv"), "--target", "risk", "-o", str(folder / "m"), *QUICK]) == 0
    return folder


def read(text):
    return pd.read_csv(io.StringIO(text), dtype={"id": str, "branch": str})


def test_demo(cli):
    out = cli("demo").out
    assert float(re.search(r"accuracy, if every row is answered +([\d.]+)%", out)[1]) > 90
    assert "robustness" in out


def test_fit_shows_how_it_read_each_column_and_equals_the_library(cli, files, tmp_path):
    out = cli("fit", files / "train.csv", "--target", "RISK", "-o", tmp_path / "m", "--seed", 3, *QUICK).out
    for line in (
        "id +not used +an identifier",
        "debt +number +\\d+",
        "branch +category +007, 7",
        "risk +target",
    ):
        assert re.search(line, out)
    train, test = loans(400, 0).drop(columns="id"), loans(200, 1)
    direct = cp.CredalClassifier(cp.NaiveBayes(), random_state=3).fit(
        train.drop(columns="risk"), train["risk"]
    )
    pd.testing.assert_frame_equal(cp.load(tmp_path / "m").decide(test), direct.decide(test))


def test_a_stated_kind_overrules_the_estimator_and_leaves_other_columns_alone(cli, tmp_path):
    table = loans(60, 0).assign(rate=[1.5, 2.5] * 30, flag=[0, 1] * 30, name=lambda rows: "n" + rows["id"])
    table.to_csv(tmp_path / "t.csv", index=False)
    stated = ("--categorical", "id", "--numeric", "rate")
    cli("fit", tmp_path / "t.csv", "--target", "risk", "-o", tmp_path / "m", *stated, *QUICK)
    read_as = {c.name: c.set_aside or c.kind for c in cp.load(tmp_path / "m").columns_}
    assert [read_as[name] for name in ("id", "rate", "flag", "name")] == [
        "category",
        "number",
        "category",
        "identifier",
    ]
    cli("evaluate", tmp_path / "m", tmp_path / "t.csv", "--folds", 2)


def test_predict_writes_exactly_the_table_of_decide(cli, files, monkeypatch):
    monkeypatch.setattr(sources, "BATCH_ROWS", 64)
    outcome = cli("predict", files / "m", files / "test.csv")
    expected = cp.load(files / "m").decide(loans(200, 1))
    expected["set"] = expected["set"].map("|".join)
    assert expected["reason"].notna().any()
    pd.testing.assert_frame_equal(read(outcome.out), read(expected.to_csv(index=False)), check_exact=True)
    assert "Scored 200 rows" in outcome.err


def test_predict_reads_an_export_and_carries_identifiers(cli, files, tmp_path):
    test = loans(200, 1).drop(columns="risk")
    export = (
        test.iloc[:, ::-1].rename(columns=str.upper).to_csv(index=False, sep=";", decimal=",", na_rep="n/a")
    )
    (tmp_path / "export.csv").write_text("\ufeffNew loans\n\n" + export, encoding="utf-8")
    cli("predict", files / "m", tmp_path / "export.csv", "--keep", "id", "-o", tmp_path / "out.parquet")
    written, clean = (
        pd.read_parquet(tmp_path / "out.parquet"),
        cli("predict", files / "m", files / "test.csv"),
    )
    assert written.pop("ID").tolist() == test["id"].tolist()
    pd.testing.assert_frame_equal(written, read(clean.out), check_dtype=False)


def test_no_kept_column_is_lost_to_another_of_its_name(cli, files, tmp_path):
    (tmp_path / "t.csv").write_text("ref,ref,set,input_set,income,debt,branch\nv,w,x,y,40,12,7\n")
    predict = ("predict", files / "m", tmp_path / "t.csv", "--keep")
    header, row = cli(*predict, "set", "--keep", "input_set").out.splitlines()
    assert header.startswith("input_set,input_input_set,prediction,")
    assert row.startswith("x,y,")
    cli(*predict, 1, "--keep", 2, fails="the same name")


def test_a_model_fitted_on_an_array_reads_columns_in_order(cli, tmp_path):
    frame = loans(100, 0)
    X = np.column_stack([frame["income"], np.full(100, 7), frame["debt"]])
    model = cp.CredalClassifier(cp.NaiveBayes()).fit(X, (frame["risk"] == "bad").to_numpy(int))
    model.save(tmp_path / "m")
    np.savetxt(tmp_path / "x.txt", X)
    out = cli("predict", tmp_path / "m", tmp_path / "x.txt", "--no-header").out
    np.testing.assert_array_equal(read(out)["prediction"], model.predict(X))


def test_a_model_that_uses_no_column_answers_every_row(cli, tmp_path):
    (tmp_path / "t.csv").write_text("same,class\n1,a\n1,a\n1,b\n")
    cli("fit", tmp_path / "t.csv", "--target", "class", "-o", tmp_path / "m")
    assert read(cli("predict", tmp_path / "m", tmp_path / "t.csv").out)["prediction"].tolist() == ["a"] * 3


def test_an_unseen_category_gets_one_warning(cli, files, tmp_path, monkeypatch):
    monkeypatch.setattr(sources, "BATCH_ROWS", 2)
    (tmp_path / "new.csv").write_text("income,debt,branch\n" + "40,12,east\n40,12,\n" * 3)
    outcome = cli("predict", files / "m", tmp_path / "new.csv")
    assert outcome.err.count("'east'") == 1
    assert read(outcome.out)["probability"].nunique() == 1


def test_guarantees_and_costs_reach_the_model(cli, files, tmp_path):
    fit = ("fit", files / "train.csv", "--target", "last", "-o", tmp_path / "m", *QUICK)
    assert "Coverage(0.9, per_class=True)" in cli(*fit, "--coverage", 0.9, "--per-class").out
    assert len(json.loads(cli("info", tmp_path / "m", "--json").out)["epsilon"]) == 2
    cli(*fit, "--max-error", 0.3, "--cost", "Bad:good=5")
    model = cp.load(tmp_path / "m")
    assert (model.costs, model.epsilon.rate) == ({("bad", "good"): 5}, 0.3)
    assert "deciding good when the truth is bad: 5" in cli("info", tmp_path / "m").out
    assert "mean cost" in cli("evaluate", tmp_path / "m", files / "test.csv").out


def test_structures_and_costs_are_parsed():
    structure = parse_structure("per-class(learnspn(min_rows=50))")
    assert (type(structure), structure.structure.min_rows) == (cp.PerClass, 50)
    assert parse_costs(["a:b:c=2"], ["a:b", "c"]) == {("a:b", "c"): 2}
    assert parse_costs(["2,-1,0.5"], [-1, 2]) == {(2, -1): 0.5}
    for text in ("print('hi')", "Circuit", "LearnSPN(rows=1)", "LearnSPN(min_rows=1+x)", "(", ""):
        with pytest.raises(ValueError, match="structure"):
            parse_structure(text)


def test_evaluate_matches_the_metrics(cli, files):
    model, test = cp.load(files / "m"), loans(200, 1)
    summary = json.loads(cli("evaluate", files / "m", files / "test.csv", "--json").out)
    assert summary["accuracy"] == pytest.approx(model.score(test, test["risk"]))
    assert summary["u65"] == pytest.approx(
        cp.metrics.u65(test["risk"], model.predict_set(test), model.classes_)
    )
    vacuous = json.loads(cli("evaluate", files / "m", files / "test.csv", "--json", "--epsilon", 1).out)
    assert vacuous["decided"] < summary["decided"]
    assert "cross-validated in 3 folds" in cli("evaluate", files / "m", files / "train.csv", "--folds", 3).out


def test_the_report_is_self_contained_and_labels_stay_text(cli, tmp_path):
    table = (
        loans(200, 0).rename(columns={"income": "<img src=x>"}).replace({"bad": "<script>", "good": "=1+1"})
    )
    table.to_csv(tmp_path / "t.csv", index=False)
    cli("fit", tmp_path / "t.csv", "--target", "risk", "-o", tmp_path / "m", *QUICK)
    cli("evaluate", tmp_path / "m", tmp_path / "t.csv", "--report", tmp_path / "r.html")
    page = (tmp_path / "r.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;" in page
    assert "&lt;img src=x&gt;" in page
    assert not re.search("<script|<img src=x|http", re.sub('src="data:[^"]*"', "", page))
    charts = re.findall('base64,([^"]*)', page)
    assert [ElementTree.fromstring(base64.b64decode(chart)).tag[-3:] for chart in charts] == ["svg"] * 4
    assert set(read(cli("predict", tmp_path / "m", tmp_path / "t.csv").out)["prediction"]) == {
        "<script>",
        "'=1+1",
    }


def test_explain_picks_deferred_rows_or_those_asked_for(cli, files):
    deferred = np.flatnonzero(cp.load(files / "m").decide(loans(200, 1))["reason"].notna())
    found = json.loads(
        cli("explain", files / "m", files / "test.csv", "--json", "--limit", 3, "--keep", "id").out
    )
    assert [(each["row"], each["kept"]["id"]) for each in found] == [
        (r + 2, f"1-{r:05}") for r in deferred[:3]
    ]
    assert cli("explain", files / "m", files / "test.csv", "--row", 5).out.startswith("Row 5: ")
    cli("explain", files / "m", files / "test.csv", "--row", 1, fails="no data in row 1")


def test_query_and_draw_on_a_classifier(cli, files, tmp_path):
    answer = json.loads(cli("query", files / "m", "P(risk = bad | income = 40, branch = 007)", "--json").out)
    model, row = cp.load(files / "m"), {"income": [40], "debt": [np.nan], "branch": ["007"]}
    bounds = model.predict_bounds(row)
    expected = [bounds.lower[0, 0], model.predict_proba(row)[0, 0], bounds.upper[0, 0]]
    assert [answer["lower"], answer["value"], answer["upper"]] == pytest.approx(expected)
    assert cli("draw", files / "m").out.startswith("digraph")
    cli("draw", files / "m", "-o", tmp_path / "m.png")
    assert (tmp_path / "m.png").read_bytes().startswith(b"\x89PNG")


def test_a_density(cli, files, tmp_path):
    cli("fit", files / "train.csv", "--density", "--drop", "id", "-o", tmp_path / "m", *QUICK)
    scores = read(cli("predict", tmp_path / "m", files / "test.csv").out)["log_likelihood"]
    np.testing.assert_allclose(scores, cp.load(tmp_path / "m").score_samples(loans(200, 1)))
    mean = json.loads(cli("query", tmp_path / "m", "E[income]", "--json").out)["value"]
    assert mean == pytest.approx(loans(400, 0)["income"].mean(), rel=0.01)
    cli("evaluate", tmp_path / "m", files / "test.csv", fails="needs a classifier")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("fit train.csv -o out", "--target"),
        ("fit train.csv --target rsik -o out", "did you mean 'risk'"),
        ("fit absent.csv --target risk -o out", "absent.csv: No such file"),
        ("fit train.csv --target risk -o train.csv", "would overwrite the input"),
        ("fit train.csv --target income -o out", "continuous"),
        ("fit train.csv --target risk -o out --coverage 90", "level"),
        ("fit train.csv --target risk -o out --coverage 0.9 --max-error 0.1", "only one of"),
        ("fit train.csv --target risk -o out --cost ugly:good=5", "two of the classes"),
        ("fit train.csv --target risk -o out --numeric id", "row 2, column 'id'"),
        ("fit train.csv --taget risk -o out", "--taget"),
        ("predict m test.csv -o m", "would overwrite the input"),
        ("predict m test.csv --separator ;", "lacks the columns"),
        ("predict test.csv m", "test.csv"),
        ("predict m m", "cannot read m"),
        ("evaluate m test.csv --folds 150", "150 folds are too many"),
        ("evaluate m test.csv --report test.csv", "would overwrite the input"),
        ("evaluate m test.csv --target branch", "one of the model's classes"),
    ],
)
def test_a_mistake_gets_one_line(cli, files, monkeypatch, arguments, message):
    monkeypatch.chdir(files)
    cli(*arguments.split(), fails=message)
    assert {path.name for path in files.iterdir()} == {"m", "train.csv", "test.csv"}


def test_the_limits_are_refused(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tables = {
        "100,001 columns": "x," * 100_000 + "y\n" + "1," * 100_000 + "a\n",
        "4,097 classes": "x,y\n" + "".join(f"1,c{row}\n" for row in range(4_097)),
        "65,537 categories": "x,y\n" + "".join(f"c{row},a\nc{row},b\n" for row in range(65_537)),
    }
    for message, table in tables.items():
        (tmp_path / "t.csv").write_text(table)
        cli("fit", "t.csv", "--target", "y", "-o", "m", fails=message)


def test_compiling_is_announced_once(capsys):
    import numba

    with working():
        numba.njit(lambda: 1)()
        numba.njit(lambda: 2)()
    assert capsys.readouterr().err.count("Compiling") == 1


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_an_interrupt_that_python_cannot_act_on_ends_the_command_and_leaves_no_draft(tmp_path):
    script = """
import signal, sys, time
from credalpc.cli import main
from credalpc.formats.atomic import atomic_write

def stuck(arguments):
    signal.signal(signal.SIGINT, lambda *_: None)
    with atomic_write(arguments[0]):
        signal.raise_signal(signal.SIGINT)
        time.sleep(60)

main.run = stuck
main.main()
"""
    (tmp_path / "out").write_text("old")
    assert subprocess.run([sys.executable, "-c", script, tmp_path / "out"], check=False).returncode == 130
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_help_imports_nothing_heavy():
    code = "import sys; from credalpc.cli.main import run; run(['fit', '--help']); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert not {"numpy", "numba", "pandas", "pyarrow", "sklearn", "matplotlib"} & set(modules.split())


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
@pytest.mark.parametrize("ending", ["closed pipe", "interrupt"])
def test_ending_early_is_quiet(files, tmp_path, ending):
    loans(20_000, 2).to_csv(tmp_path / "long.csv", index=False)
    command = [sys.executable, "-m", "credalpc", "predict", files / "m", tmp_path / "long.csv"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline().startswith(b"prediction,")
        if ending == "interrupt":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
        assert process.wait(60) == (130 if ending == "interrupt" else 1)
        assert all(line.startswith(b"Compiling") for line in process.stderr)
