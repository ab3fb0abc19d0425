"""Every Python example in the manual runs, page by page, and every link between pages leads somewhere."""

import importlib.util
import re
from pathlib import Path

import matplotlib
import pytest

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch):
    text = page.read_text(encoding="utf-8")
    for target in re.findall(
        r"\]\((?!https?:|#)([^)#\s]+)", re.sub(r"```.*?```|`.*?`", "", text, flags=re.S)
    ):
        assert (page.parent / target).exists(), f"{page.name} links to {target}"
    matplotlib.use("Agg")
    monkeypatch.chdir(tmp_path)
    names = {"__name__": "__main__"}
    for example in re.finditer(r"^```python\n(.*?)^```", text, flags=re.S | re.M):
        if re.search(r"Adam|PIC|torch", example[1]) and importlib.util.find_spec("torch") is None:
            pytest.skip("needs the deep extra")
        exec(compile("\n" * text.count("\n", 0, example.start(1)) + example[1], str(page), "exec"), names)
