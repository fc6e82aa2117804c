"""Reading users' maps. Rows and columns in messages count from 0, as `start` and `goal` do."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tabular_envs.grid import MAX_CELLS, Cell, check_size
from tabular_envs.legend import FIRST_CODE, Legend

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


class Map(NamedTuple):
    """The fields of `Grid` that a map settles."""

    cells: np.ndarray
    starts: np.ndarray
    cell_rewards: np.ndarray | None


def _cells(rows: list[str], symbols: dict[str, Cell], legend: Legend, start: str) -> Map:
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
    codes = np.frombuffer("".join(rows).encode("utf-32-le", "replace"), np.int32).reshape(len(rows), width)
    table = np.full(FIRST_CODE + len(legend.symbols) + 1, _UNKNOWN, np.uint8)
    table[list(map(ord, "".join(symbols) + "".join(symbols).lower()))] = 2 * list(symbols.values())
    table[FIRST_CODE:-1] = legend.cells
    cells = table.take(codes, mode="clip")
    if (cells == _UNKNOWN).any():
        index, column = divmod(int((cells == _UNKNOWN).argmax()), width)
        known = " ".join([*symbols, *legend.symbols])
        raise ValueError(
            f"Unknown symbol {rows[index][column]!r} at row {index}, column {column}. Use {known}, or add it to legend="
        )
    is_start, rewards = np.isin(codes, list(map(ord, start + start.lower()))), None
    if (own := codes >= FIRST_CODE).any():
        rewards = np.full(cells.shape, np.nan)
        rewards[own], is_start[own] = legend.rewards[codes[own] - FIRST_CODE], legend.starts[codes[own] - FIRST_CODE]
    return Map(cells, np.flatnonzero(is_start), rewards)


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


def _moving_ai(rows: list[str], legend: Legend) -> Map:
    header = re.fullmatch(r"type\w+ (?:height(\d+) width(\d+)|width(\d+) height(\d+)) map", " ".join(rows[:4]).lower())
    if header is None:
        raise ValueError("A MovingAI map must begin with the lines 'type octile', 'height H', 'width W' and 'map'")
    shape = int(header[1] or header[4]), int(header[2] or header[3])
    check_size(*shape)
    found = _cells(_rows(legend.encoded("\n".join(rows[4:])).splitlines()), MOVING_AI_SYMBOLS, legend, "")
    if (cells := found.cells).shape != shape:
        raise ValueError(
            f"The header says {shape[0]} rows of {shape[1]}, but there are {len(cells)} of {cells.shape[1]}"
        )
    return found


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
    """The cells and the start states of a map with only the built-in symbols."""
    return parse_with_legend(layout, Legend())[:2]


def parse_with_legend(layout: str | Iterable[Any], legend: Legend) -> Map:
    """A map given as text, as rows, or as FrozenLake's `desc`."""
    text = layout if isinstance(layout, str) else "\n".join(_line(row).rstrip("\r\n") for row in layout)
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"The map is too large: a grid may have at most {MAX_CELLS:,} cells")
    text = text.replace("\ufeff", "").replace("\u200b", "")
    if re.match(r'[\s,;"]*type', text, re.IGNORECASE):
        return _moving_ai(_rows(text.splitlines()), legend)
    text = legend.encoded(text)
    size = _SIZE_LINE.match(text)
    lines = text[size.end() if size else 0 :].splitlines()
    rows = _maze_rows(lines, _rows(lines), [int(side) for side in size.groups() if side] if size else [])
    return _cells(_with_our_letters(rows), SYMBOLS, legend, "S")


def read_map(path: str | os.PathLike[str], legend: Legend) -> Map:
    try:
        with Path(path).open(encoding="utf-8") as file:
            return parse_with_legend(file.read(MAX_CHARACTERS + 1), legend)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text. Save it as UTF-8. ({error})") from None
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None
