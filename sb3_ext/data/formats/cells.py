"""Numbers, flags and vectors as spreadsheets and Python write them. A column's text has a line for each cell."""

import ast
import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

_WORDS = {"true": "1", "yes": "1", "false": "0", "no": "0", "": "0"}
#: Thousands that are set apart by spaces or apostrophes.
_SPACED = re.compile(r"(?m)^ *[-+]?[1-9]\d{0,2}(?:[ '’\xa0\u2009\u202f]\d{3})+(?:[.,]\d*)? *$")
#: Such as array(…, dtype=float32) and np.int64(3) around a vector or its numbers.
_CALL = re.compile(r"[a-z][\w.]*\((?:([^()\n]*?)(?:, *dtype=[\w.]+)?)\)")
#: A cell in which the mark M cannot be setting thousands apart, with D as the decimal mark.
_NOT_GROUPED = r"(?! *[-+−]?[1-9]\d{0,2}(?:M\d{3})+(?:D\d*)? *$)"
_BRACKETS = str.maketrans("(),", "[] ")


@lru_cache(64)
def flag(cell: str) -> float:
    return float(_WORDS.get(cell.strip().lower(), cell))


def is_vector(cell: str) -> bool:
    return bool(re.search(r"^\s*(\[|\(.*[ ,]|[a-z][\w.]*\()|[\d.] +[-\d]", cell)) and not _SPACED.fullmatch(cell)


def _each(parse: Callable[[str], Any], cells: Sequence[str], written: str, heading: str, lines: Any, kind: str) -> Any:
    try:
        return np.fromiter(map(parse, cells), np.float64, len(cells))
    except ValueError:
        for line, cell, as_written in zip(lines, cells, written.split("\n"), strict=True):
            try:
                parse(cell)
            except ValueError:
                raise ValueError(f"line {line}: {heading} is {as_written!r}, not {kind}") from None
        raise


def flags(text: str, heading: str, lines: np.ndarray) -> np.ndarray:
    return _each(flag, text.split("\n"), text, heading, lines, "true or false")


def numbers(text: str, heading: str, lines: np.ndarray, thousands: str) -> np.ndarray:
    plain = text.replace("−", "-")
    if any(space in plain for space in " '’\xa0\u2009\u202f"):
        plain = _SPACED.sub(lambda match: re.sub(r"[^-\d.,]", "", match[0]), plain)
    return _each(float, plain.replace(thousands, "").replace(",", ".").split("\n"), text, heading, lines, "a number")


def vectors(text: str, heading: str, lines: np.ndarray) -> np.ndarray:
    """`[N, …]`, in the shape of the first cell."""
    plain = text.lower()
    for written, meant in {"−": "-", "np.true_": "1", "np.false_": "0", "true": "1", "false": "0"}.items():
        plain = plain.replace(written, meant)
    while "(" in plain and (inner := _CALL.sub(r"\1", plain)) != plain:
        plain = inner
    first = plain.partition("\n")[0]
    if re.search(r"\d,\d", first) and re.search(r"[\d.][,;]? +[-\d]", first):
        raise ValueError(f"line {lines[0]}: {heading} is {first!r}, but the numbers of a vector need a decimal point")
    plain = plain.translate(_BRACKETS)
    cells = plain.replace("[", " ").replace("]", " ").split("\n")
    try:
        skeleton = re.sub(r"[^\s\[\]]+", "0,", first.translate(_BRACKETS)).replace("]", "],")
        shape = np.shape(ast.literal_eval(skeleton.strip().rstrip(",")))
        return np.loadtxt(cells, comments=None, ndmin=2).reshape(len(cells), *shape)
    except (ValueError, SyntaxError):
        size = len(cells[0].split())
        kind = f"a vector of {size} numbers"
        _each(lambda cell: np.array(cell.split(), float).reshape(size).sum(), cells, text, heading, lines, kind)
        raise ValueError(f"line {lines[0]}: the brackets of {heading} do not make an array") from None


def _find(text: str, mark: str, pattern: str) -> re.Match | None:
    """The first cell that holds `mark` and matches `pattern`, in which M is that mark and D the other one."""
    pattern = rf"(?m)^(?=.*M){pattern}.*".replace("M", f"[{mark}]").replace("D", "[.]" if mark == "," else ",")
    return re.search(pattern, text) if mark in text else None


def shows_point(cell: str) -> bool:
    """Whether it has a point that can only be a decimal one."""
    return bool(_find(cell, ".", _NOT_GROUPED))


def thousands_mark(texts: list[str], lines: np.ndarray, delimiter: str) -> str:
    """Of the comma and the point, the one that is not the decimal mark in these columns of numbers."""

    def example(mark: str, pattern: str = "") -> str:
        for text in texts:
            if match := _find(text, mark, pattern):
                return f"{match[0].strip()!r} on line {lines[text.count(chr(10), 0, match.start())]}"
        return ""

    comma, point = example(","), example(".")
    decimal_comma, decimal_point = example(",", _NOT_GROUPED), example(".", _NOT_GROUPED)
    # 1.234 is what any program prints, so only 1.234,5 or 1.234.567 makes its point a separator.
    if not decimal_point and (example(".", ".*M.*[.,]") if point else decimal_comma or delimiter == ";"):
        return "."
    if not decimal_comma and (decimal_point or example(",", ".*M.*M") or not (comma or delimiter == ";")):
        return ","
    also = f", given {decimal_point or point}" if comma and point else ""
    raise ValueError(
        f"{decimal_comma or comma or point} is ambiguous{also}. Use one decimal mark, and no thousands separator."
    )
