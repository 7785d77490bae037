"""Ours: a log's text, as rows of cells. It is CSV or JSON Lines. transcripts.py says what the cells mean.

A log may be far larger than the memory, so its rows are read one at a time, and none is kept here.
"""

from __future__ import annotations

import csv
import hashlib
import json
import math
import re
import textwrap
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from experiments.settings import InputError

MAX_ROWS = 10_000_000
OUR_COLUMN = re.compile(r"conversation|round|label|group|speaker|agent|model|answer|confidence|(raw_)*p_.+")
MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none"}  # as R, pandas and spreadsheets write it
NEEDED_COLUMNS = "A log needs a column p_<action> for each action, such as p_yes, or the columns answer and confidence."
SEPARATORS = ",;\t|"
SUM_TOLERANCE = 0.1 + 1e-6  # with room for rounding, so that sums of 0.9 and 1.1 pass


def copy_log(path: str | Path, copy: IO[bytes]) -> str:
    """Copy a log, and return its SHA-256. The copy can be read again, though the log be a pipe or still growing."""
    checksum = hashlib.sha256()
    rows = 0
    quotes = 0
    with open(path, "rb") as file:
        while chunk := file.read(2**16):
            parts = chunk.split(b'"')
            outside_quotes = parts[quotes % 2 :: 2]  # a line break inside quotes belongs to a cell
            quotes += len(parts) - 1
            rows += b"".join(outside_quotes).count(b"\n")
            if rows > MAX_ROWS + 1:  # and the header
                raise InputError(f"it has over {MAX_ROWS:,} rows, which is the limit. Use some of its conversations.")
            checksum.update(chunk)
            copy.write(chunk)
    copy.flush()
    return checksum.hexdigest()


class Row(NamedTuple):
    line: int  # where it starts in the file, from 1
    cells: dict[str, Any]  # by column
    fault: str = ""  # what is wrong with its form


class Table:
    """The table starts at the first JSON object, or at the first line that is a header. A title may stand above it."""

    def __init__(self, file: IO[bytes]) -> None:
        csv.field_size_limit(2**31 - 1)  # a cell may hold a whole reply
        self.file = file
        self.start, self.separator = find_start(self.lines(0))
        self.is_json = not self.separator
        if self.is_json:  # any row may bring a new column
            self.columns = list(dict.fromkeys(column for row in self.rows() for column in row.cells))
        else:
            self.columns = column_names(tuple(next(self.records(self.lines(self.start)))))
        has_probabilities = sum(map(is_action, self.columns)) >= 2
        self.has_answers = not has_probabilities and {"answer", "confidence"} <= set(self.columns)

    def lines(self, start: int) -> Iterator[str]:
        with open(self.file.fileno(), encoding="utf-8", newline="", closefd=False) as file:
            file.seek(0)
            for line in islice(file, start, None):
                yield line.removeprefix("\ufeff")  # each of several joined files may start with a byte order mark

    def records(self, lines: Iterable[str], strict: bool = False) -> Iterator[list[str]]:
        return csv.reader(lines, delimiter=self.separator, skipinitialspace=True, strict=strict)

    def rows(self) -> Iterator[Row]:
        """One pass over the file."""
        if self.is_json:
            return self.json_rows()
        return self.csv_rows()

    def json_rows(self) -> Iterator[Row]:
        for line, written in enumerate(self.lines(self.start), self.start + 1):
            try:
                record = json.loads(written)
                yield Row(line, dict(zip(column_names(tuple(record.keys())), record.values(), strict=True)))
            except (json.JSONDecodeError, RecursionError, AttributeError):
                if written.strip():
                    yield Row(line, {}, "which is not a JSON object. Write one whole object on each line")

    def csv_rows(self) -> Iterator[Row]:
        for line, cells, lines in islice(self.located_records(), 1, None):  # the first is the header
            if len(lines) > 1 and self.runs_on(lines):
                raise InputError(f"line {line}: a quote is left open, and swallows other rows. Close it or remove it.")
            if is_header(cells) and not self.has_probabilities(cells):
                if column_names(tuple(cells)) != self.columns:
                    way_out = "Give every part of the file the same columns, in the same order."
                    raise InputError(f"line {line} is a different header. {way_out}")
            elif "".join(cells).strip():
                fault = ""
                if "".join(cells[len(self.columns) :]).strip():
                    fault = (
                        f"which has more cells than columns. Put quotes around any cell that holds {self.separator!r}"
                    )
                yield Row(line, dict(zip(self.columns, cells, strict=False)), fault)

    def located_records(self) -> Iterator[tuple[int, list[str], list[str]]]:
        """Each CSV record's line number, its cells, and its lines. A quoted cell may hold line breaks."""
        lines: list[str] = []

        def recorded() -> Iterator[str]:
            for written in self.lines(self.start):
                lines.append(written)
                yield written

        line = self.start + 1
        for cells in self.records(recorded()):
            yield line, cells, lines
            line += len(lines)
            lines = []

    def runs_on(self, lines: list[str]) -> bool:
        """Whether one record's lines are really several rows, which a stray quote has joined."""
        parts = [line.replace('"', "").rstrip("\r\n").split(self.separator) for line in lines]
        try:
            list(self.records(lines, strict=True))
        except csv.Error:  # the quote is never closed, or not at a cell's end
            return sum(map(self.has_probabilities, parts)) > 1
        return sum(map(self.is_whole_row, parts)) > 1  # valid CSV, though two stray quotes also make that

    def has_probabilities(self, cells: list[str]) -> bool:
        return all(x >= 0 for x in self.probabilities(cells))

    def is_whole_row(self, cells: list[str]) -> bool:
        """It has a cell for every column, and a distribution under the actions."""
        is_distribution = self.has_probabilities(cells) and abs(sum(self.probabilities(cells)) - 1) <= SUM_TOLERANCE
        return len(cells) >= len(self.columns) and is_distribution

    def probabilities(self, cells: list[str]) -> list[float]:
        row = dict(zip(self.columns, cells, strict=False))
        if self.has_answers:
            return [1.0 if number(row.get("confidence")) >= 0 else math.nan]  # any confidence gives a distribution
        return fractions([row.get(column) for column in self.columns if is_action(column)])


def find_start(lines: Iterable[str]) -> tuple[int, str]:
    """How many lines stand above the table, and its separator. JSON Lines has none."""
    is_csv = False
    for start, line in enumerate(lines):
        if not is_csv and re.match(r"\s*\[\s*(\{|$)", line):
            raise InputError(f"line {start + 1} starts a JSON array. Write JSON Lines, with one object on each line.")
        if not is_csv and line.lstrip().startswith("{"):
            return start, ""
        for separator in SEPARATORS:
            if is_header(next(csv.reader([line], delimiter=separator, skipinitialspace=True))):
                return start, separator
        leaves_a_cell_open = line.count('"') % 2 and re.search(f'(^|[{SEPARATORS}]) *"', line)
        if leaves_a_cell_open:  # so the lines below are a cell's text, however they begin
            is_csv = True
    raise InputError(f"no header line was found. {NEEDED_COLUMNS}")


@lru_cache  # JSON Lines repeats its names in every row
def column_names(header: tuple[str, ...]) -> list[str]:
    """Our columns are found in any letter case. The others keep their names."""
    columns = []
    for place, name in enumerate(header, 1):
        column = name.strip() or f"column {place}"
        if OUR_COLUMN.fullmatch(column.casefold()):
            column = column.casefold().replace("p_ ", "p_")
        if column in columns:
            raise InputError(f"column {column} appears twice. Rename or remove one of them.")
        columns.append(column)
    return columns


def is_action(column: str) -> bool:
    return column.startswith("p_") and column != "p_"


def is_header(cells: list[str]) -> bool:
    """Whether these cells name two actions, or else an answer and a confidence."""
    joined = "".join(cells).casefold()
    if "p_" not in joined and "confidence" not in joined:  # a quick test, because this is asked of every row
        return False
    names = [cell.strip().casefold() for cell in cells]
    return sum(map(is_action, names)) >= 2 or {"answer", "confidence"} <= set(names)


# One cell


def text(cell: Any) -> str:
    if cell is None:
        return ""
    written = unicodedata.normalize("NFKC", str(cell)).strip()  # one spelling of accents and full-width letters
    if written.endswith("0"):  # a data frame writes 7 as 7.0 once its column has a gap
        return re.sub(r"^(-?\d+)[.,]00?$", r"\1", written)
    return written


def name_in(cell: Any) -> str:
    """The name of a conversation, a speaker or a group, or "" if it is missing."""
    name = text(cell)
    return "" if name.casefold() in MISSING else name


def action_name(cell: Any) -> str:
    """The spelling in which labels and actions are compared: without letter case, or the ' that as_text adds."""
    return text(cell).casefold().removeprefix("'")


def number(cell: Any) -> float:
    """The number in a cell, which may have a decimal comma, a percent sign or full-width digits. Or NaN."""
    written = unicodedata.normalize("NFKC", str(cell)).replace(",", ".").replace(" %", "%").replace("%", "e-2")
    try:
        return float(written)
    except ValueError:
        return math.nan


def fractions(cells: list[Any]) -> list[float]:
    """One row's probabilities, which may be written as percentages."""
    p = [number(cell) for cell in cells]
    if sum(p) > 10:
        return [x / 100 for x in p]
    return p


def quoted(cell: Any) -> str:
    return repr(text(cell)[:40])


def listing(names: list[str]) -> str:
    return textwrap.shorten(", ".join(names), 200, placeholder=" …")


# Writing


def write(path: str | Path, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    """Write CSV."""
    with open(path, "w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        csv.writer(file).writerows(map(as_text, row) for row in chain([header], rows))


def as_text(cell: Any) -> Any:
    """Text that a spreadsheet would run as a formula goes behind a '."""
    if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell) and not math.isfinite(number(cell)):
        return f"'{cell}"
    return cell
