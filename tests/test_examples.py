"""Every example runs, in its quick mode, and so does the code in the README and the docs."""

import json
import re
import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from tabular_envs.rendering.window import Window

ROOT = Path(__file__).parent.parent
#: The scripts of the book have tests of their own.
EXAMPLES = sorted(
    path
    for path in (ROOT / "examples").glob("*.py")
    if not path.stem.startswith("book_") and path.stem not in ("options", "curves", "scripted")
)
LESSON = ROOT / "docs" / "tutorials" / "grid.md"
PAGES = [
    path
    for path in (ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")))
    if "```python" in path.read_text("utf-8")
]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_example(example, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(example), "--quick", "--output", str(tmp_path)])
    runpy.run_path(str(example), run_name="__main__")
    plt.close("all")
    assert any(path.stat().st_size > 1000 for path in tmp_path.iterdir())


def code_of(page):
    return re.findall(r"```python\n(.*?)\n```", page.read_text("utf-8"), re.DOTALL)


def test_the_notebook_is_the_lesson():
    cells = json.loads(LESSON.with_suffix(".ipynb").read_bytes())["cells"]
    assert ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"] == code_of(LESSON)


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_documented_code(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Window, "next_event", Window.close)  # The reader closes the viewer.
    code = "\n".join(code_of(page))
    names = {"__name__": "__main__"}
    exec(re.sub(r"learn\(\d+(_000)+", "learn(1_200", code), names)
    assert len(names) > 2
    if page == LESSON:  # Its comments say what it prints.
        assert capsys.readouterr().out.split() == " ".join(re.findall(r"print\(.*  # (.*)", code)).split()
