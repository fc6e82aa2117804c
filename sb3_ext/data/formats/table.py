"""CSV with a header, one row a step. The layout is in docs/demonstrations.md."""

import csv
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice, repeat
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import Any, TextIO
from unicodedata import normalize

import numpy as np

from sb3_ext.data.formats import cells, headings
from sb3_ext.data.formats.common import Fields, split_steps
from sb3_ext.data.formats.headings import FLAGS

MAX_BYTES = 2 * 2**30
#: How far down the header may lie.
MAX_TITLE_ROWS = 50
#: How many rows are held as lists at a time. Many more would set off the garbage collector, which doubles the time.
CHUNK_ROWS = 200
_TRUE_OR_FALSE = (*FLAGS, "action_masks", "next_action_masks")


def _find_header(file: TextIO, given: Mapping[str, Any]) -> tuple[int, str, list[str]]:
    """The number, the delimiter and the cells of the line that names most fields."""
    best: Any = (-1, 0), (0, ",", [])
    for number, line in enumerate(islice(file, MAX_TITLE_ROWS), 1):
        for delimiter in ",;\t|":
            if delimiter in line or delimiter == ",":
                header = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
                fields = headings.fields_in(header, given)
                if (score := (len(fields), sum(map(bool, header)))) > best[0]:
                    best = score, (number, delimiter, header)
                if fields > {"observations", "actions"}:
                    return number, delimiter, header
    return best[1]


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


def _joined(column: Any) -> str:
    text = "\n".join(column)
    return text if text.count("\n") < len(column) else "\n".join(cell.replace("\n", " ") for cell in column)


class _Table:
    def __init__(self, file: TextIO, given: Mapping[str, Any]) -> None:
        self.file = file
        self.offset, self.delimiter, self.header = _find_header(file, given)
        try:
            self.columns = headings.find(self.header, given)
        except ValueError as error:
            raise ValueError(f"{str(error).rstrip('.')}. {self.advice()}".replace("?.", "?")) from None
        self.field_at = {int(at): field for field, places in self.columns.items() for at in np.ravel(places)}

    def advice(self) -> str:
        found = ", ".join(map(repr, self.header[:50])) + ", …" * (len(self.header) > 50)
        return f"The columns are {found or 'missing'}. To say which is which, pass columns=dict(obs=[…], action=…, …)."

    def _lines(self) -> Iterator[str]:
        self.file.seek(0)
        return islice(self.file, self.offset, None)

    def _rows(self) -> Any:
        return csv.reader(self._lines(), delimiter=self.delimiter, skipinitialspace=True)

    def read_tidy(self) -> tuple[dict[int, Any], np.ndarray]:
        """By Arrow's reader, which is quick, but takes only whole rows with plain numbers and does not count lines."""
        from pyarrow import csv as arrow  # It takes a while to import.

        first: list[str] = next(self._rows(), [])
        if len(first) != len(self.header) or not "".join(first).strip():
            raise ValueError("untidy")
        kinds, worded = (
            {},
            {at for at, field in self.field_at.items() if field in _TRUE_OR_FALSE and first[at].isalpha()},
        )
        for at, field in self.field_at.items():
            if field == "episode":
                kinds[at] = "int64" if first[at].isdecimal() else "string"
            else:
                kinds[at] = (
                    "string" if at in worded or not first[at].strip() or cells.is_vector(first[at]) else "double"
                )
        # Between semicolons a comma is the decimal mark, and a point is left to the slower reading.
        commas = self.delimiter == ";" and not any(
            cells.shows_point(first[at]) for at in kinds if kinds[at] == "double"
        )
        types = {str(at): kind for at, kind in kinds.items()}
        table = arrow.read_csv(
            self.file.name,
            arrow.ReadOptions(use_threads=False, skip_rows=self.offset, column_names=list(map(str, range(len(first))))),
            arrow.ParseOptions(delimiter=self.delimiter, newlines_in_values=True),
            arrow.ConvertOptions(
                column_types=types, include_columns=list(types), null_values=[], decimal_point=".,"[commas]
            ),
        )
        read: dict[int, Any] = {}
        for at, kind in kinds.items():
            column = table[str(at)].combine_chunks()
            if at in worded:
                coded = column.dictionary_encode()
                read[at] = np.take(list(map(cells.flag, coded.dictionary.to_pylist())), coded.indices)
            else:
                read[at] = _joined(column.to_pylist()) if kind == "string" else np.from_dlpack(column)
        if any(isinstance(one, str) and one.strip() and not first[at].strip() for at, one in read.items()):
            raise ValueError("untidy")
        return read, np.arange(len(table))

    def read_any(self) -> tuple[dict[int, Any], np.ndarray]:
        """The text of each column, and the line that each row came from."""
        texts: dict[int, list[str]] = {at: [] for at in self.field_at}
        lines = []
        for columns, numbers in _chunks(self._rows(), self.offset, self.header, max(texts) + 1):
            lines.append(numbers)
            for at, parts in texts.items():
                parts.append(_joined(columns[at]))
        if not lines:
            raise ValueError("it has a header but no steps")
        return {at: "\n".join(texts.pop(at)) for at in self.field_at}, np.concatenate(lines)

    def fields(self, read: dict[int, Any], lines: np.ndarray) -> dict[str, np.ndarray]:
        """An array for each field, without the optional ones that were left empty."""
        empty = {at for at, one in read.items() if isinstance(one, str) and not one.strip()}
        columns = {
            field: places
            for field, places in self.columns.items()
            if field in ("observations", "actions") or not empty.issuperset(np.ravel(places))
        }
        numbers = []
        for at, text in read.items():
            if not isinstance(text, str) or (field := self.field_at[at]) not in columns:
                continue
            if field == "episode":
                read[at] = np.array(list(map(str.strip, normalize("NFKC", text).split("\n"))), object)
            elif cells.is_vector(text.partition("\n")[0]):
                read[at] = cells.vectors(text, self.header[at], lines)
            elif field in _TRUE_OR_FALSE:
                read[at] = cells.flags(text, self.header[at], lines)
            else:
                numbers.append(at)
        thousands = cells.thousands_mark([read[at] for at in numbers], lines, self.delimiter)
        for at in numbers:
            read[at] = cells.numbers(read[at], self.header[at], lines, thousands)
        return {
            field: read[places]
            if isinstance(places, int)
            else np.column_stack([read[at].reshape(len(lines), -1) for at in places])
            for field, places in columns.items()
        }

    def steps(self, read: dict[int, Any], lines: np.ndarray, max_episode_steps: int | None) -> dict[str, np.ndarray]:
        """The columns for `split_steps`."""
        fields, size = self.fields(read, lines), len(lines)
        if fields.keys().isdisjoint((*FLAGS, "episode")) and not max_episode_steps:
            raise ValueError(
                f"nothing says where episodes end: add terminated and truncated, or episode. {self.advice()}"
            )
        ended = np.zeros(size, bool)
        for flag in fields.keys() & FLAGS:
            values = fields[flag].reshape(size, -1)
            if (wrong := ((values != 0) & (values != 1)).any(1)).any():
                raise ValueError(f"line {lines[wrong.argmax()]}: {flag} must be true or false")
            fields[flag] = np.count_nonzero(values, axis=1) > 0
            ended |= fields[flag]
        starts = np.zeros(size, bool)
        if (labels := fields.pop("episode", None)) is not None:
            labels = labels.reshape(size, -1)
            seen: set[tuple[str, ...]] = {("",)}
            starts[0], starts[1:] = True, (labels[1:] != labels[:-1]).any(1)
            for row in starts.nonzero()[0]:
                if (label := tuple(map(str, labels[row]))) in seen:
                    name = ", ".join(label)
                    raise ValueError(
                        f"line {lines[row]}: episode is empty, or the rows of episode {name!r} are not together"
                    )
                seen.add(label)
        if (steps := fields.pop("step", None)) is not None:
            steps = steps.reshape(size)
            if max_episode_steps:
                ended |= steps - steps.min() + 1 == max_episode_steps
            if (jumps := (np.diff(steps) != 1) & ~ended[:-1] & ~starts[1:]).any():
                raise ValueError(f"line {lines[jumps.argmax() + 1]}: step does not follow on from the row before")
        if np.array_equal(fields["actions"], fields["actions"].clip(-(2**31), 2**31).round()):
            fields["actions"] = fields["actions"].astype(np.int64)
        return fields | {"starts": starts}


def read(path: Path, max_episode_steps: int | None, columns: Mapping[str, Any]) -> Iterator[Fields]:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"a CSV file may have at most {MAX_BYTES // 2**30} GiB")
    try:
        with path.open(encoding="utf-8-sig") as file:
            table = _Table(file, headings.by_field(columns))
            with suppress(ValueError):  # The slower reading copes with it, or names the line.
                return split_steps(table.steps(*table.read_tidy(), max_episode_steps), max_episode_steps)
            return split_steps(table.steps(*table.read_any(), max_episode_steps), max_episode_steps)
    except UnicodeDecodeError as error:
        raise ValueError(f"it is not UTF-8 text. Save it as 'CSV UTF-8'. ({error})") from None
    except csv.Error as error:
        raise ValueError(f"it is not valid CSV ({error})") from None
