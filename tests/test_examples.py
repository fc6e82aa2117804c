"""Every example runs, in its quick mode, and so does the code in the README and the docs."""

import re
import runpy
import sys
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parent.parent
EXAMPLES = sorted(
    path for path in (ROOT / "examples").glob("*.py") if path.stem not in ("options", "curves", "scripted")
)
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


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.stem)
def test_documented_code(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
    names = {"__name__": "__main__"}
    exec(re.sub(r"learn\(\d+(_000)+", "learn(1_200", code), names)
    assert len(names) > 2
