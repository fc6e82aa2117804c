"""Reading users' maps. Rows and columns in messages count from 0, as `start` and `goal` do."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from tabular_envs.grid import MAX_CELLS, Cell, check_size

MAX_CHARACTERS = 8 * MAX_CELLS
SYMBOLS = {
    "#": Cell.WALL,
    ".": Cell.FLOOR,
    "F": Cell.FLOOR,
    "S": Cell.FLOOR,
    "G": Cell.GOAL,
    "H": Cell.HOLE,
    "C": Cell.CLIFF,
}
MOVING_AI_SYMBOLS = dict.fromkeys(".GS", Cell.FLOOR) | dict.fromkeys("@OT", Cell.WALL) | {"W": Cell.WATER}
_PADDING = dict.fromkeys(map(ord, ' \t\xa0"'))
_UNKNOWN = 255
_SIZE_LINE = re.compile(r'\A[\s,;"]*(\d{1,9})(?:[ \t,;"xX×*]+(\d{1,9}))?[ \t,;"]*[\r\n]')


def _cells(rows: list[str], symbols: dict[str, Cell]) -> tuple[np.ndarray, np.ndarray]:
    """The cells, and their letters in upper case."""
    if not rows:
        raise ValueError("The map is empty")
    width = len(rows[0])
    for index, row in enumerate(rows):
        if len(row) != width:
            raise ValueError(
                f"Row {index} has {len(row)} cells, but row 0 has {width}, so they differ from column "
                f"{min(len(row), width)}"
            )
    check_size(len(rows), width)
    letters = np.frombuffer("".join(rows).encode("ascii", "replace").upper(), np.uint8).reshape(len(rows), width)
    table = np.full(128, _UNKNOWN, np.uint8)
    table[list(map(ord, symbols))] = list(symbols.values())
    cells = table[letters]
    if (cells == _UNKNOWN).any():
        index, column = divmod(int((cells == _UNKNOWN).argmax()), width)
        raise ValueError(
            f"Unknown symbol {rows[index][column]!r} at row {index}, column {column}. Use {' '.join(symbols)}"
        )
    return cells, letters


def _rows(lines: list[str]) -> list[str]:
    """Without padding, separators, and blank lines around the map."""
    rows = [line.translate(_PADDING).replace(";", ",").rstrip(",") for line in lines]
    filled = [index for index, row in enumerate(rows) if row]
    rows = rows[filled[0] : filled[-1] + 1] if filled else []
    margin = min((len(row) - len(row.lstrip(",")) for row in rows if row), default=0)  # Empty spreadsheet columns.
    for index, row in enumerate(rows):
        if row and "" in (fields := row[margin:].split(",")):
            raise ValueError(f"Row {index}, column {fields.index('')} is empty. Write floor as '.'")
    return [row.replace(",", "") for row in rows]


def _moving_ai(rows: list[str]) -> np.ndarray:
    header = re.fullmatch(r"type\w+ (?:height(\d+) width(\d+)|width(\d+) height(\d+)) map", " ".join(rows[:4]).lower())
    if header is None:
        raise ValueError("A MovingAI map must begin with the lines 'type octile', 'height H', 'width W' and 'map'")
    shape = int(header[1] or header[4]), int(header[2] or header[3])
    check_size(*shape)
    cells = _cells(_rows(rows[4:]), MOVING_AI_SYMBOLS)[0]
    if cells.shape != shape:
        raise ValueError(
            f"The header says {shape[0]} rows of {shape[1]}, but there are {len(cells)} of {cells.shape[1]}"
        )
    return cells


def _line(row: Any) -> str:
    if isinstance(row, str | bytes):
        return row.decode() if isinstance(row, bytes) else row
    if not isinstance(row, Iterable):
        raise ValueError(f"A row of the layout must be text or a list of symbols, not {row!r}")
    symbols = (cell.decode() if isinstance(cell, bytes) else str(cell) for cell in row)
    return ",".join("." if symbol == " " else symbol for symbol in symbols)


def _spaces_as_floor(lines: list[str]) -> list[str] | None:
    """The rows of a maze whose spaces are cells, or None if it cannot be one."""
    filled = [index for index, line in enumerate(lines) if line.strip()]
    lines = [line.replace("\xa0", " ") for line in lines[filled[0] : filled[-1] + 1]]
    margin = min(len(line) - len(line.lstrip()) for line in lines if line.strip())
    width = max(len(line.rstrip()) for line in lines)
    rows = [line[margin:width] for line in lines]
    text = "".join(rows).upper()
    if " " not in text or "" in rows or not set(text).isdisjoint(',;\t"'):
        return None
    is_spread = not "".join(row[1::2] for row in rows).strip()
    if "." in text or "F" in text:  # Then spaces are more likely to lie between the cells, or to be slips.
        if is_spread or len(set(map(len, rows))) > 1:
            return None
    elif (
        is_spread and len(rows) > 2 and width - margin > 3 and " " not in rows[0][::2].ljust((width - margin + 1) // 2)
    ):
        return [row.ljust(width - margin)[::2].replace(" ", ".") for row in rows]
    return [row.ljust(width - margin).replace(" ", ".") for row in rows]  # Editors strip spaces from the ends.


def _letters_in(rows: list[str]) -> set[str]:
    text = "".join(rows).upper()
    return {letter for letter in ".FSAGBE" if letter in text}


def _maze_rows(lines: list[str], rows: list[str], size: list[int]) -> list[str]:
    """`rows`, in which spaces only separate, or the rows in which they are floor. A stated `size` decides."""
    is_even, letters = len(set(map(len, rows))) == 1, _letters_in(rows)
    if not rows or (is_even and not size and (letters.isdisjoint("ABE") or not letters.isdisjoint(".F"))):
        return rows
    maze = _spaces_as_floor(lines) or rows
    for reading in (maze, rows, [line.replace(" ", ".") for line in lines if line]):
        if not size or sorted(size) in ([len(reading)], sorted((len(reading), len(reading[0])))):
            return reading
    raise ValueError(
        f"The first line says {' by '.join(map(str, size))}, but there are {len(maze)} rows of {len(maze[0])}"
    )


def _with_our_letters(rows: list[str]) -> list[str]:
    """A for the start, and B or E for the goal, where the map has no other letter for them."""
    letters = _letters_in(rows)
    table: dict[int, int] = {}
    for ours, theirs in (("S", "A"), ("G", "BE")):
        if len(used := letters & {ours, *theirs}) == 1 and (letter := used.pop()) != ours:
            table |= str.maketrans(letter + letter.lower(), ours * 2)
    return [row.translate(table) for row in rows] if table else rows


def parse_map(layout: str | Iterable[Any]) -> tuple[np.ndarray, np.ndarray]:
    """The cells and the start states of a map given as text, as rows, or as FrozenLake's `desc`."""
    text = layout if isinstance(layout, str) else "\n".join(_line(row).rstrip("\r\n") for row in layout)
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"The map is too large: a grid may have at most {MAX_CELLS:,} cells")
    text = text.replace("\ufeff", "").replace("\u200b", "")
    size = _SIZE_LINE.match(text)
    lines = text[size.end() if size else 0 :].splitlines()
    rows = _rows(lines)
    if rows and rows[0].lower().startswith("type"):
        return _moving_ai(rows), np.zeros(0, np.int64)
    rows = _maze_rows(lines, rows, [int(side) for side in size.groups() if side] if size else [])
    cells, letters = _cells(_with_our_letters(rows), SYMBOLS)
    return cells, np.flatnonzero(letters == ord("S"))


def read_map(path: str | os.PathLike[str]) -> tuple[np.ndarray, np.ndarray]:
    try:
        with Path(path).open(encoding="utf-8") as file:
            return parse_map(file.read(MAX_CHARACTERS + 1))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8. ({error})") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
