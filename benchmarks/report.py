"""Keeps measurements in benchmarks/results, and writes them into the docs."""

import json
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent


def merged_results(name, fresh, titles):
    """The stored results with `fresh` ones in their place, for the cases that exist now."""
    path = ROOT / "benchmarks" / "results" / f"{name}.json"
    results = (json.loads(path.read_text("utf-8")) if path.exists() else {}) | fresh
    results = {title: results[title] for title in titles if title in results}
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n", "utf-8")
    return results


def write_table(page, name, header, rows):
    """Replace what stands between `<!-- name -->` and `<!-- end -->` in a page of the docs."""
    table = "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])
    path = ROOT / "docs" / page
    block = f"<!-- {name} -->\n\n{table}\n\n<!-- end -->"
    path.write_text(
        re.sub(f"<!-- {name} -->.*?<!-- end -->", lambda _: block, path.read_text("utf-8"), flags=re.DOTALL), "utf-8"
    )
