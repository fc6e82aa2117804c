"""CSV with a header, one row a step. The layout is in docs/demonstrations.md."""

import csv
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from functools import lru_cache
from itertools import islice, repeat
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import Any

import numpy as np

from sb3_ext.data.formats.common import Fields, split_steps

MAX_BYTES = 2 * 2**30
#: How far down the header may lie.
MAX_TITLE_ROWS = 50
#: How many rows are held as text at a time. Many more would set off the garbage collector, which doubles the time.
CHUNK_ROWS = 200
FIELDS = {
    "observations": "obs observation observations",
    "next_observations": "next_obs next_observation next_observations",
    "actions": "action actions",
    "rewards": "reward rewards",
    "terminations": "terminated termination terminations terminal terminals",
    "truncations": "truncated truncation truncations timeout timeouts",
    "episode": "episode episode_id",
    "step": "step",
}
_FIELD_OF = {alias: field for field, aliases in FIELDS.items() for alias in aliases.split()}
_VECTORS, _FLAGS = ("observations", "next_observations", "actions"), ("terminations", "truncations")
_WORDS = {"true": "1", "yes": "1", "false": "0", "no": "0"}


def _parse_name(heading: str) -> tuple[str, int | None]:
    name, number = re.fullmatch(r"(.*?)_?(\d{0,9})", re.sub(r"[\W_]+", "_", heading.lower()).strip("_")).groups()  # type: ignore[union-attr]
    return name, int(number) if number else None


def _columns(header: list[str]) -> dict[str, list[int]]:
    """For each field, its columns in order."""
    found: dict[str, dict[int | None, int]] = defaultdict(dict)
    for column, heading in enumerate(header):
        name, number = _parse_name(heading)
        if name in ("done", "dones"):
            raise ValueError(f"the column {heading!r} is ambiguous: call it terminated, or truncated for a time limit")
        if name not in _FIELD_OF:
            if guess := get_close_matches(name, _FIELD_OF, 1, 0.8) or [
                a for a in ("obs", "action") if name.startswith(f"{a}_")
            ]:
                raise ValueError(
                    f"the column {heading!r} is unknown. Did you mean {guess[0]}, or {guess[0]}_0 and so on?"
                )
        elif found[_FIELD_OF[name]].setdefault(number, column) != column:
            raise ValueError(f"the column {heading!r} appears twice")
    for field, columns in found.items():
        numbers = sorted(-1 if number is None else number for number in columns)
        if len(numbers) > 1 and (field not in _VECTORS or numbers[0] < 0 or numbers[-1] - numbers[0] >= len(numbers)):
            raise ValueError(f"the columns of {field} must be one column, or for a vector be numbered without a gap")
    if found.keys().isdisjoint((*_FLAGS, "episode")):
        raise ValueError("nothing says where episodes end: add the columns terminated and truncated")
    return {
        field: [columns[number] for number in sorted(columns, key=lambda n: n or 0)] for field, columns in found.items()
    }


@lru_cache(64)
def _flag(cell: str) -> float:
    return float(_WORDS.get(cell.strip().lower(), cell))


def _local_number(cell: str) -> float:
    return float(cell.replace(",", ".").replace("−", "-"))


class _Numbers:
    """Reads cells, and keeps track of which decimal mark the file uses."""

    def __init__(self, delimiter: str) -> None:
        self.delimiter, self.example_with = delimiter, {".": "", ",": ""}
        self.commas_are_decimal = delimiter == ";"

    def read(self, cells: Sequence[str], heading: str, lines: np.ndarray, is_flag: bool) -> np.ndarray:
        text = "\n".join(cells)
        for mark in self.example_with:
            if mark in text and not self.example_with[mark]:
                row = next(row for row, cell in enumerate(cells) if mark in cell)
                self.example_with[mark] = f"{cells[row].strip()!r} on line {lines[row]}"
        if "," in text and not self.commas_are_decimal:
            self.commas_are_decimal = any(
                "," in cell and not re.fullmatch(r"\s*-?[1-9]\d{0,2},\d{3}\s*", cell) for cell in cells
            )
        parse: Any = _flag if is_flag else _local_number if "," in text or "−" in text else float
        try:
            return np.fromiter(map(parse, cells), np.float64, len(cells))
        except ValueError:
            for line, cell in zip(lines, cells, strict=True):
                try:
                    parse(cell)
                except ValueError:
                    raise ValueError(
                        f"line {line}: {heading} is {cell!r}, not {'true or false' if is_flag else 'a number'}"
                    ) from None
            raise

    def check_marks(self) -> None:
        point, comma = self.example_with.values()
        if comma and (point or not self.commas_are_decimal):
            also = f", given {point}" if point else ""
            raise ValueError(f"{comma} is ambiguous{also}. Use one decimal mark, and no thousands separator.")


def _find_header(file: Iterator[str]) -> tuple[int, str, list[str]]:
    for number, line in enumerate(islice(file, MAX_TITLE_ROWS), 1):
        for delimiter in ",;\t|":
            header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if {"observations", "actions"} <= {_FIELD_OF.get(_parse_name(heading)[0]) for heading in header}:
                return number, delimiter, header
    raise ValueError(f"no header with obs and action columns is in its first {MAX_TITLE_ROWS} lines")


def _chunks(reader: Any, offset: int, header: list[str], width: int) -> Iterator[tuple[list[Any], np.ndarray]]:
    """The columns and line numbers of a few rows at a time, without empty rows and repeats of the header."""
    numbered = zip(reader, map(attrgetter("line_num"), repeat(reader)), strict=False)
    while chunk := list(islice(numbered, CHUNK_ROWS)):
        rows, lines = zip(*chunk, strict=True)
        firsts = map(str.strip, map(itemgetter(0), rows))
        if set(map(len, rows)) != {len(header)} or header in rows or not all(firsts):
            if not (chunk := [(row, line) for row, line in chunk if row != header and "".join(row).strip()]):
                continue
            for row, line in chunk:
                if len(row) < width or "".join(row[len(header) :]).strip():
                    raise ValueError(f"line {offset + line} has {len(row)} cells, but the header has {len(header)}")
            rows, lines = zip(*chunk, strict=True)
        yield list(zip(*rows, strict=False)), offset + np.array(lines)


def _read_columns(path: Path) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """The fields, and the line that each row came from."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        offset, delimiter, header = _find_header(file)
        columns, numbers = _columns(header), _Numbers(delimiter)
        width = max(map(max, columns.values())) + 1
        vectors = {name for name in columns.keys() & _VECTORS if _parse_name(header[columns[name][0]])[1] is not None}
        chunks: dict[str, list[np.ndarray]] = defaultdict(list)
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
        for cells, lines in _chunks(reader, offset, header, width):
            chunks["lines"].append(lines)
            for field, places in columns.items():
                if field == "episode":
                    chunks[field].append(np.strings.strip(np.array(cells[places[0]])))
                else:
                    values = [numbers.read(cells[at], header[at], lines, field in _FLAGS) for at in places]
                    chunks[field].append(np.column_stack(values) if field in vectors else values[0])
    if not chunks:
        raise ValueError("it has a header but no steps")
    numbers.check_marks()
    fields = {field: np.concatenate(parts) for field, parts in chunks.items()}
    return fields, fields.pop("lines")


def read(path: Path) -> Iterator[Fields]:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"a CSV file may have at most {MAX_BYTES // 2**30} GiB")
    try:
        fields, lines = _read_columns(path)
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not UTF-8 text. Save it as 'CSV UTF-8'. ({error})") from None
    except csv.Error as error:
        raise ValueError(f"it is not valid CSV ({error})") from None

    starts = np.zeros(len(lines), bool)
    if (labels := fields.pop("episode", None)) is not None:
        starts[0], starts[1:], seen = True, labels[1:] != labels[:-1], {""}
        for row in starts.nonzero()[0]:
            if labels[row] in seen:
                raise ValueError(
                    f"line {lines[row]}: episode is empty, or the rows of episode '{labels[row]}' are not together"
                )
            seen.add(labels[row])
    if (steps := fields.pop("step", None)) is not None:
        ended = starts[1:] | np.any([fields[flag][:-1] for flag in _FLAGS if flag in fields] or [starts[1:]], axis=0)
        if (jumps := (np.diff(steps) != 1) & ~ended).any():
            raise ValueError(f"line {lines[jumps.argmax() + 1]}: step does not follow on from the row before")
    if np.array_equal(fields["actions"], fields["actions"].clip(-(2**31), 2**31).round()):
        fields["actions"] = fields["actions"].astype(np.int64)
    return split_steps(fields | {"starts": starts})
