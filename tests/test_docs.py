"""Every example in the manual and the docstrings runs, and every link between pages leads somewhere."""

import doctest
import importlib
import importlib.util
import re
import shlex
from pathlib import Path

import matplotlib
import numpy as np
import pandas as pd
import pytest

import credalpc as cp
from credalpc.cli.main import run

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def blocks(page, language):
    """The page's examples in one language, each after enough empty lines to keep its line numbers."""
    text = page.read_text(encoding="utf-8")
    found = re.finditer(rf"^```{language}\n(.*?)^```", text, flags=re.S | re.M)
    return ["\n" * text.count("\n", 0, block.start(1)) + block[1] for block in found]


def commands(page):
    """The arguments of each ``credalpc`` line in the page's shell examples."""
    lines = [line for block in blocks(page, "sh") for line in block.replace("\\\n", "").splitlines()]
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("credalpc ")]


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    matplotlib.use("Agg")
    monkeypatch.chdir(tmp_path)


def write_the_files_that_commands_name():
    rng, count = np.random.default_rng(0), 240
    table = pd.DataFrame(
        {
            "customer_id": [f"C{number:04}" for number in range(count)],
            "income": rng.normal(40, 10, count).round(1),
            "age": rng.integers(18, 80, count),
            "branch": rng.choice(["north", "south", "east"], count),
        }
    )
    table["risk"] = np.where(table.income + rng.normal(0, 8, count) > 36, "good", "bad")
    table[:160].to_csv("train.csv", index=False)
    table[160:].to_csv("test.csv", index=False)
    table[160:].drop(columns="risk").to_csv("new.csv", index=False)
    seasons = [
        cp.Product([cp.Categorical("rain", [1 - rain, rain], ["no", "yes"]), cp.Gaussian("temp", mean, 4)])
        for rain, mean in ((0.6, 8), (0.1, 20))
    ]
    cp.Circuit(cp.Sum(seasons)).save("weather.model")


@each(PAGES)
def test_links(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(encoding="utf-8"), flags=re.S)
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists(), f"{page.name} links to {target}"
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), flags=re.M)
            anchors = {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}
            assert anchor in anchors, f"{page.name} links to {target}#{anchor}"


@each([page for page in PAGES if blocks(page, "python")])
def test_python_examples(page):
    names = {"__name__": "__main__"}
    for example in blocks(page, "python"):
        if re.search(r"Adam|PIC|torch", example) and importlib.util.find_spec("torch") is None:
            pytest.skip("needs the deep extra")
        exec(compile(example, str(page), "exec"), names)


@each([page for page in PAGES if commands(page)])
def test_shell_examples(page):
    write_the_files_that_commands_name()
    for arguments in commands(page):
        assert run(arguments) == 0, shlex.join(["credalpc", *arguments])


def test_docstring_examples():
    for path in (ROOT / "src").rglob("*.py"):
        if ">>> " in path.read_text(encoding="utf-8"):
            name = ".".join(path.relative_to(ROOT / "src").with_suffix("").parts)
            assert not doctest.testmod(importlib.import_module(name), extraglobs={"cp": cp}).failed
