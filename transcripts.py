"""The transcript file: CSV or JSON Lines, with a row for each message. It is ours, not the paper's. Needs NumPy alone.

    conversation  any name          } without these two, every row is
    round         counted from 1    } the first round of its own conversation
    label         the correct action's name, or empty
    p_<action>    one column for each action
    group         optional: conversations that share a value, such as a question, are not independent

Other columns, such as raw_p_<action>, are carried along.
"""

from __future__ import annotations

import csv
import json
import os
import re
import unicodedata
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

_MAX_ROUNDS = 1000
_SUM_TOLERANCE = 0.1 + 1e-6  # with room for rounding, so that sums of 0.9 and 1.1 pass


class FileError(ValueError):
    """A file that is not a transcript, or that has bad rows."""


@dataclass(frozen=True)
class Transcript:
    """A file's messages, ordered by conversation name and round, whatever their order in the file."""

    actions: list[str]
    p: np.ndarray  # (messages, actions), each row with a sum of 1
    label: np.ndarray  # an index into actions, or -1
    conversation: np.ndarray  # numbered from 0
    round: np.ndarray  # from 1. The message before one of round 2 or later is the row above it.
    line: np.ndarray  # in the file, from 1
    group: np.ndarray = field(default_factory=lambda: np.empty(0, int))  # from 0, the same throughout a conversation
    group_column: str = ""  # "" if each conversation is a group of its own
    bad_rows: int = 0  # skipped
    later_rows: int = 0  # skipped because an earlier round of their conversation was

    def __post_init__(self) -> None:
        if not len(self.group):
            object.__setattr__(self, "group", self.conversation)  # the only way to set a frozen field


# Reading


def read(path: str | Path, *, group: str | None = None, skip_bad_rows: bool = False) -> Transcript:
    """Read and check a transcript file. An error names the line and the column.

    `group` names the column that groups the conversations, where it is not called "group".
    `skip_bad_rows` leaves out bad rows, and the later rounds of their conversations, in place of refusing the file.
    """
    with _opened(path) as file:
        columns, rows = _table(file)
        actions = _actions(columns)
        group_column = _group_column(columns, group)
        messages = _messages(rows, actions, "round" in columns, group_column)

        bad, later = _unusable(messages)
        if bad.any() and not skip_bad_rows:
            count = f"{bad.sum():,} of {len(bad):,} rows {'is' if bad.sum() == 1 else 'are'} bad"
            way_out = "Mend them, or leave them out with skip_bad_rows=True"
            raise FileError(f"{count}. The first is {_first_fault(messages)}. {way_out}")
        valid = ~bad & ~later
        if not valid.any():
            raise FileError(f"no row is left without the bad ones. The first is {_first_fault(messages)}")

        conversation = _renumbered(messages.conversation[valid])
        groups = _groups(messages, valid, group_column, asked_for=group is not None)
    return Transcript(
        actions=actions,
        p=messages.p[valid],
        label=messages.label[valid],
        conversation=conversation,
        round=messages.round[valid],
        line=messages.line[valid],
        group=conversation if groups is None else groups,
        group_column="" if groups is None else group_column,
        bad_rows=int(bad.sum()),
        later_rows=int(later.sum()),
    )


def is_json_lines(path: str | Path) -> bool:
    """Whether read() takes this file for JSON Lines. The content decides, not the name."""
    with _opened(path) as file:
        for text in file:
            if _starts_json(text):
                return True
            if _csv_delimiter(text):
                return False
    return False


def _actions(columns: list[str]) -> list[str]:
    actions = [column.removeprefix("p_") for column in columns if _is_action(column)]
    if len(actions) < 2:
        raise FileError(
            f"it needs two or more p_<action> columns, and its columns are {_listing(columns)}: "
            "rename each action's column of probabilities, as in p_yes and p_no, and the outcome's to label"
        )
    if ("conversation" in columns) != ("round" in columns):
        missing = "round" if "conversation" in columns else "conversation"
        raise FileError(f"column {missing} is missing: give both conversation and round, or neither")
    return actions


def _group_column(columns: list[str], wanted: str | None) -> str:
    """The column's name as the file spells it, or "" if there is none and none was asked for."""
    if wanted in columns:
        return wanted
    for column in columns:
        if _folded(column) == _folded("group" if wanted is None else wanted):
            return column
    if wanted is not None:
        raise FileError(f"there is no column {_quoted(wanted)} to group by: use one of {_listing(columns)}")
    return ""


class _Messages(NamedTuple):
    """Every row of the file, the bad ones too, ordered by conversation and round."""

    p: np.ndarray  # NaN in a row with a bad cell
    label: np.ndarray
    conversation: np.ndarray  # an index into names
    round: np.ndarray  # 0 where the conversation or the round cannot be read
    line: np.ndarray
    group: np.ndarray  # numbered from 1, and 0 for an empty cell
    names: list[str]  # of the conversations
    fault: tuple[int, str] | None  # the first row with a bad cell: its line, and what to tell the user


def _messages(rows: Iterable[_Row], actions: list[str], has_rounds: bool, group_column: str) -> _Messages:
    """Turn each row's cells into numbers, and sort the rows."""
    p_columns = [f"p_{action}" for action in actions]
    label_index = {"": -1} | {action: i for i, action in enumerate(actions)}
    numbers = array("d")  # for each row: line, round, label, probabilities. A list would take four times the memory.
    names = []
    group_names = []
    first_fault = None
    for line, cells, fault in rows:
        name = ""
        k = 0
        try:
            name, k = _conversation_and_round(line, cells) if has_rounds else ("", 1)
            if fault:
                raise FileError(fault)
            probabilities = _probabilities(line, cells, p_columns)
            numbers.extend([line, k, _label(line, cells, label_index), *probabilities])
        except FileError as error:
            first_fault = first_fault or (line, fault or str(error))
            numbers.extend([line, k, -1, *[np.nan] * len(actions)])
        names.append(name)
        group_names.append(_text(cells.get(group_column)))
    if not names:
        raise FileError("no messages found: it needs rows below its header")

    table = np.reshape(numbers, (len(names), -1))
    lines, rounds, labels = table[:, :3].astype(int).T
    p = table[:, 3:] / table[:, 3:].sum(1, keepdims=True)
    p = p.round(15)  # so that 7% and 0.07 give the same float
    group, _ = _numbered(group_names)
    conversation, names = _numbered(names)
    if not has_rounds:  # number the rows by their content, so that their order in the file makes no difference
        conversation = np.lexsort([group, labels, *p.T]).argsort()
    order = np.lexsort([rounds, conversation])
    columns = [column[order] for column in (p, labels, conversation, rounds, lines, group)]
    return _Messages._make([*columns, names, first_fault])


def _unusable(messages: _Messages) -> tuple[np.ndarray, np.ndarray]:
    """Which rows are bad, and which good ones come after a bad round, so that the message they answer is missing."""
    jump = _round_jumps(messages)
    repeated = (jump == 0) | np.roll(jump == 0, -1)  # both copies, as there is no telling which one is right
    bad = np.isnan(messages.p[:, 0]) | repeated | (jump > 1)

    first_bad_round = np.full(messages.conversation.max() + 1, _MAX_ROUNDS + 1)  # of each conversation
    placed = bad & (messages.round > 0)
    np.minimum.at(first_bad_round, messages.conversation[placed], messages.round[placed])
    later = ~bad & (messages.round > first_bad_round[messages.conversation])
    return bad, later


def _round_jumps(messages: _Messages) -> np.ndarray:
    """Each row's round less the one before it in its conversation: 1, unless a round is repeated or missing."""
    starts = np.diff(messages.conversation, prepend=-1) != 0
    previous_round = np.where(starts, 0, np.roll(messages.round, 1))
    return np.where(messages.round > 0, messages.round - previous_round, 1)


def _first_fault(messages: _Messages) -> str:
    """The bad cell or the badly numbered round that comes first in the file."""
    faults = [messages.fault] if messages.fault else []
    jump = _round_jumps(messages)
    misnumbered = np.flatnonzero(jump != 1)
    if len(misnumbered):
        row = misnumbered[messages.line[misnumbered].argmin()]
        k = messages.round[row]
        name = _quoted(messages.names[messages.conversation[row]])
        problem = f"has round {k} twice" if jump[row] == 0 else f"has no round {k - jump[row] + 1}"
        line = messages.line[row]
        faults.append((line, f"line {line}, column round: conversation {name} {problem}: number its rounds 1, 2, 3"))
    return min(faults, key=lambda fault: fault[0])[1]


def _groups(messages: _Messages, valid: np.ndarray, column: str, asked_for: bool) -> np.ndarray | None:
    """The valid rows' groups, numbered from 0, or None if the file has none. Later rounds may leave the cell empty."""
    group = messages.group[valid]
    first_row = np.arange(len(group)) - (messages.round[valid] - 1)  # of each row's conversation
    changed = (group != 0) & (group != group[first_row])
    if changed.any() and asked_for:
        raise FileError(
            f"line {messages.line[valid][changed].min()}, column {_shortened(column)}: it is not the same as in "
            "round 1: group by a column that has one value for each conversation"
        )
    if changed.any() or not group.any():  # a column that happens to be called "group" may mean something else
        return None
    group = group[first_row]
    alone = group.max() + 1 + first_row  # a conversation without a value is a group of its own
    return _renumbered(np.where(group == 0, alone, group))


def _numbered(names: list[str]) -> tuple[np.ndarray, list[str]]:
    """Each name's index among the distinct names, and those names, sorted. The empty name is always number 0."""
    distinct = sorted({"", *names})
    index = {name: i for i, name in enumerate(distinct)}
    return np.array([index[name] for name in names]), distinct


def _renumbered(ids: np.ndarray) -> np.ndarray:
    return np.unique(ids, return_inverse=True)[1]


# The cells of one row


def _conversation_and_round(line: int, cells: dict[str, Any]) -> tuple[str, int]:
    name = _text(cells.get("conversation"))
    if not name:
        raise FileError(f"line {line}, column conversation: it is empty: name the conversation in every row")
    k = _number(cells.get("round"))
    if not (1 <= k <= _MAX_ROUNDS and k.is_integer()):
        value = _quoted(cells.get("round"))
        raise FileError(f"line {line}, column round: {value} is not a round: use 1 to {_MAX_ROUNDS}")
    return name, int(k)


def _probabilities(line: int, cells: dict[str, Any], columns: list[str]) -> list[float]:
    """As they are written: fractions or percentages."""
    p = [_number(cells.get(column)) for column in columns]
    total = sum(p)
    if min(p) >= 0 and (abs(total - 1) <= _SUM_TOLERANCE or abs(total / 100 - 1) <= _SUM_TOLERANCE):
        return p
    for column, x in zip(columns, p, strict=True):
        if not x >= 0:  # negative, or NaN
            value = _quoted(cells.get(column))
            raise FileError(
                f"line {line}, column {_shortened(column)}: {value} is not a probability: give a number, 0 or more"
            )
    span = f"{_shortened(columns[0])} to {_shortened(columns[-1])}"
    raise FileError(f"line {line}, columns {span}: the sum is {total:g}: make it 1, or 100")


def _label(line: int, cells: dict[str, Any], label_index: dict[str, int]) -> int:
    text = _folded(_text(cells.get("label")))
    if text not in label_index:
        text = text.removeprefix("'").removesuffix(".0")  # as spreadsheets and data frames write -1 and 1
    if text not in label_index:
        actions = _listing([action for action in label_index if action])
        raise FileError(f"line {line}, column label: {_quoted(cells['label'])} is unknown: use one of {actions}")
    return label_index[text]


def _number(cell: Any) -> float:
    """The number in a cell, which may have a decimal comma or a percent sign. NaN if there is none."""
    text = unicodedata.normalize("NFKC", str(cell))  # full-width digits and marks become plain ones
    text = text.strip().replace(",", ".")
    try:
        if text.endswith("%"):
            return float(text[:-1]) / 100
        return float(text)
    except ValueError:
        return np.nan


def _text(cell: Any) -> str:
    return "" if cell is None else str(cell).strip()


def _folded(name: str) -> str:
    return name.strip().casefold()


def _shortened(text: str) -> str:
    return text if len(text) <= 40 else text[:40] + "…"


def _quoted(cell: Any) -> str:
    return repr(_shortened(_text(cell))) if _text(cell) else "an empty cell"


def _listing(names: list[str]) -> str:
    shown = ", ".join(_shortened(name) for name in names[:20])
    return shown if len(names) <= 20 else f"{shown} and {len(names) - 20:,} more"


# From text to rows

_Row = tuple[int, dict[str, Any], str]  # its line, its cells by column, and what is wrong with its form, or ""
_DELIMITERS = ",;\t|"
_END = "\x03"  # the "end of text" character


@contextmanager
def _opened(path: str | Path) -> Iterator[Iterator[str]]:
    """The file's lines. A fault found while it is open is reported with its name."""
    csv.field_size_limit(2**31 - 1)  # a carried column may hold a whole reply
    try:
        with open(path, encoding="utf-8-sig", newline="") as file:
            yield file
    except UnicodeError:
        raise FileError(f"{path} is not UTF-8 text: save it as CSV UTF-8") from None
    except (FileError, csv.Error) as error:
        raise FileError(f"{path}: {error}") from None


def _table(file: Iterator[str]) -> tuple[list[str], Iterator[_Row]]:
    """The columns and the rows. They start at the first JSON object, or the first line that names two p_ columns."""
    passed_over: list[str] = []
    for line, text in enumerate(file, 1):
        if _starts_json(text):
            return _json_table(chain([text], file), line)
        if text.strip() == "[" or re.match(r"\s*\[\s*\{", text):
            raise FileError(f"line {line} starts a JSON array: write JSON Lines, one object a line")
        if delimiter := _csv_delimiter(text):
            columns = _columns(_split(text, delimiter), line)
            return columns, _csv_rows(file, delimiter, columns, line)
        if text.strip() and len(passed_over) < 20:
            passed_over.append(text)
    if not passed_over:
        raise FileError("it is empty: it needs a header with two or more p_<action> columns, and rows below")
    return _likely_header(passed_over), iter([])


def _starts_json(text: str) -> bool:
    return text.lstrip().startswith("{")


def _csv_delimiter(text: str) -> str:
    """The delimiter that splits this line into a header with two p_ columns, or ""."""
    if "p_" in text.lower():
        for delimiter in _DELIMITERS:
            if sum(_is_action(_folded(name)) for name in _split(text, delimiter)) >= 2:
                return delimiter
    return ""


def _likely_header(lines: list[str]) -> list[str]:
    """For the error where no line has p_ columns: the first line that has as many cells as the next one."""
    for text, following in pairwise(lines):
        for delimiter in _DELIMITERS:
            cells = _split(text, delimiter)
            if len(cells) == len(_split(following, delimiter)) > 1:
                return [cell.strip() for cell in cells]
    return [lines[0].strip()]


def _split(text: str, delimiter: str) -> list[str]:
    return next(csv.reader([text], delimiter=delimiter, skipinitialspace=True))


def _is_action(column: str) -> bool:
    return column.startswith("p_") and column != "p_"


def _columns(header: Iterable[str], line: int) -> list[str]:
    """The columns that we read are found in any letter case. The others keep their names."""
    columns: dict[str, None] = {}  # a set that keeps its order
    for position, name in enumerate(header, 1):
        folded = _folded(name)
        if folded.startswith("p_"):
            column = "p_" + folded[2:].strip()
        elif folded in ("conversation", "round", "label"):
            column = folded
        else:
            column = name.strip() or f"column {position}"
        if column in columns:
            raise FileError(f"line {line}: column {_shortened(column)} appears twice: rename or remove one")
        columns[column] = None
    return list(columns)


def _csv_rows(file: Iterable[str], delimiter: str, columns: list[str], header_line: int) -> Iterator[_Row]:
    # A last line of our own shows whether a quote was left open. strict=True would also refuse `"a" ,`.
    reader = csv.reader(chain(file, [_END]), delimiter=delimiter, skipinitialspace=True)
    line = header_line + 1
    for cells in reader:
        last_line = header_line + reader.line_num  # a quoted cell may hold line breaks
        if last_line > line:
            _check_quotes(cells, delimiter, columns, line, last_line)
        if cells != [_END] and any(map(str.strip, cells)):
            fault = ""
            if len(cells) > len(columns) and any(map(str.strip, cells[len(columns) :])):
                fault = f"line {line}: {len(cells)} cells under {len(columns)} columns: quote cells with {delimiter!r}"
            cells += [""] * (len(columns) - len(cells))
            yield line, dict(zip(columns, cells, strict=False)), fault
        line = last_line + 1


def _check_quotes(cells: list[str], delimiter: str, columns: list[str], line: int, last_line: int) -> None:
    """Refuse a row of several lines if a stray quote made it: one that runs to the end, or swallows other rows."""
    if cells[-1].endswith(_END):
        raise FileError(f"line {line}: a quote is never closed: close it, or remove it")
    positions = [i for i, column in enumerate(columns) if _is_action(column)]
    whole_rows = 0  # the lines that have a cell for every column, and a number for every action
    for text in delimiter.join(cells).splitlines():
        parts = text.split(delimiter)
        if len(parts) >= len(columns) and all(_number(parts[i]) >= 0 for i in positions):
            whole_rows += 1
    if whole_rows > 1:
        raise FileError(f"line {line}: a quote runs on over other rows, to line {last_line}: close it, or remove it")


def _json_table(file: Iterable[str], first_line: int) -> tuple[list[str], Iterator[_Row]]:
    """The columns are those of the first row with probabilities. A log may open with rows that lack them."""
    rows = _json_rows(file, first_line)
    head = list(islice(rows, 1000))
    for _, cells, _ in head:
        if sum(map(_is_action, cells)) >= 2:
            return list(cells), _within(list(cells), chain(head, rows))
    _, cells, fault = head[0]
    if fault:
        raise FileError(fault)
    return list(cells), iter([])


def _json_rows(file: Iterable[str], first_line: int) -> Iterator[_Row]:
    columns_for: dict[tuple[str, ...], list[str]] = {}  # most rows have the same keys
    for line, text in enumerate(file, first_line):
        if not text.strip():
            continue
        try:
            record = json.loads(text)
            keys = tuple(record.keys())
        except (ValueError, AttributeError, RecursionError):
            yield line, {}, f"line {line}: it is not a JSON object: write one whole object on each line"
            continue
        if keys not in columns_for:
            columns_for[keys] = _columns(keys, line)
        yield line, dict(zip(columns_for[keys], record.values(), strict=True)), ""


def _within(columns: list[str], rows: Iterable[_Row]) -> Iterator[_Row]:
    """Mark as bad each row that brings in an action, a conversation or a round of which `columns` know nothing."""
    known = set(columns)
    for line, cells, fault in rows:
        for column in sorted(cells.keys() - known):
            if _is_action(column) or column in ("conversation", "round"):
                fault = f"line {line}, column {_shortened(column)}: the first row lacks it: give it in every row"
        yield line, cells, fault


# Writing

_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?%?", re.IGNORECASE)


def write(path: str | Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write JSON Lines if the name ends in .jsonl, .ndjson or .json, and otherwise CSV."""
    draft = Path(f"{path}.{os.getpid()}.tmp")  # an interrupted write leaves the old file whole
    try:
        with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
            if str(path).lower().endswith((".jsonl", ".ndjson", ".json")):
                for row in rows:
                    file.write(_json(dict(zip(header, row, strict=True))) + "\n")
            else:
                writer = csv.writer(file)
                for row in chain([header], rows):
                    writer.writerow(map(_csv_cell, row))
        draft.replace(path)
    except OSError as error:  # a full disk names no file
        raise OSError(error.errno, error.strerror, error.filename or str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


_json = json.JSONEncoder(default=lambda value: value.tolist()).encode  # NumPy's numbers and arrays too


def _csv_cell(cell: Any) -> Any:
    """A list or an object as JSON. Text that a spreadsheet would run as a formula goes behind a '."""
    if isinstance(cell, str):
        formula = cell.lstrip().startswith(("=", "+", "-", "@")) or cell.startswith(("\t", "\r"))
        if formula and not _NUMBER.fullmatch(cell.strip()):
            return f"'{cell}"
    elif isinstance(cell, list | dict):
        return _json(cell)
    return cell


def rewrite(source: str | Path, target: str | Path, transcript: Transcript, p: np.ndarray) -> None:
    """Copy the rows that `transcript` was read from, with new probabilities. The old ones go to raw_p_<action>."""
    if Path(target).exists() and Path(target).samefile(source):
        raise FileError(f"{target} is the input file, which is never overwritten: write to another place")
    valid_lines = set(transcript.line.tolist())

    def old_rows() -> Iterator[dict[str, Any]]:
        with _opened(source) as file:
            _, rows = _table(file)
            for line, cells, _ in rows:
                if line in valid_lines:
                    yield cells

    header = list(dict.fromkeys(chain.from_iterable(old_rows())))  # in JSON Lines, any row may bring a new column
    p_columns = [f"p_{action}" for action in transcript.actions]
    prefix = "raw_"
    while any(prefix + column in map(_folded, header) for column in p_columns):  # the file has raw numbers already
        prefix += "raw_"

    def new_rows() -> Iterator[list[Any]]:
        in_file_order = np.asarray(p)[transcript.line.argsort()]
        for old, forecast in zip(old_rows(), in_file_order, strict=True):
            new = old | dict(zip(p_columns, forecast.tolist(), strict=True))
            yield [new.get(column) for column in header] + [old[column] for column in p_columns]

    write(target, header + [prefix + column for column in p_columns], new_rows())
