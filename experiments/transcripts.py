"""Ours: the transcript file. It is CSV or JSON Lines, with a row for each message.

    conversation  any name          } without these two, every row is
    round         counted from 1    } the first round of its own conversation
    label         the correct action's name, or missing
    p_<action>    one column for each action
    group         conversations that share a value, such as a question, are not independent

A log with other columns must name its groups. A file is read in three steps:
its text becomes a Table of cells, each row becomes a Message, and the good conversations become a Transcript.
"""

from __future__ import annotations

import csv
import hashlib
import io
import json
import math
import re
import textwrap
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from experiments.settings import InputError

OUR_COLUMN = re.compile(r"conversation|round|label|group|(raw_)*p_.+")
MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none"}  # as R, pandas and spreadsheets write it
SUM_TOLERANCE = 0.1 + 1e-6  # with room for rounding, so that sums of 0.9 and 1.1 pass
NO_LABEL = -1
UNKNOWN_LABEL = -2  # it names no action


@dataclass
class Table:
    """A file's cells. A row is known by its line in the file, from 1."""

    columns: list[str]
    is_json: bool
    rows: dict[int, dict[str, Any]] = field(default_factory=dict)  # each row's cells, by column
    faults: dict[int, str] = field(default_factory=dict)  # what is wrong with each bad row


class Message(NamedTuple):
    """One row, which may be bad. Messages sort by conversation and round."""

    conversation: str
    round: float
    label: int
    p: list[float]
    group: str
    line: int


@dataclass(frozen=True)
class Transcript:
    """A file's good messages, sorted by conversation and round. The message before a reply is the row above it."""

    actions: list[str]
    p: np.ndarray  # (messages, actions)
    label: np.ndarray  # an index into actions, or NO_LABEL
    round: np.ndarray  # from 1
    group: np.ndarray  # from 0, the same throughout a conversation
    line: np.ndarray
    group_column: str  # "" if each conversation is a group of its own
    table: Table
    sha256: str  # of the file

    def in_order(self, actions: list[str]) -> Transcript:
        """The same messages, with the actions in this order."""
        column = [self.actions.index(action) for action in actions]
        label = np.where(self.label == NO_LABEL, NO_LABEL, np.argsort(column)[self.label])
        return replace(self, actions=actions, p=self.p[:, column], label=label)


def read(path: str | Path, *, group: str = "", skip_bad_rows: bool = False) -> Transcript:
    """Read and check a transcript file. The options are --group and --skip-bad-rows."""
    content = Path(path).read_bytes()  # only once: it may be a pipe, or a log that is still growing
    try:
        table = table_of(content.decode("utf-8"))
        actions = actions_of(table.columns)
        group_column = group_column_of(table, group)
        messages = messages_of(table, actions, group_column)
        check_labels(messages, actions, table)
        check_no_surplus_action(messages, actions)
        conversations = good_conversations(messages, table, skip_bad_rows)
        groups = group_numbers(conversations, group_column)
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as CSV UTF-8") from None
    except (InputError, csv.Error) as error:
        raise InputError(f"{path}: {error}") from None
    _, rounds, labels, reports, _, lines = zip(*chain(*conversations), strict=True)
    p = np.array(reports) / np.sum(reports, 1, keepdims=True)
    arrays = p, np.array(labels), np.array(rounds, int), groups, np.array(lines)
    return Transcript(actions, *arrays, group_column, table, hashlib.sha256(content).hexdigest())


# From text to a table


def table_of(content: str) -> Table:
    """The table starts at the first JSON object, or the first line that names two actions. A title may stand above."""
    csv.field_size_limit(2**31 - 1)  # a cell may hold a whole reply
    # Each of several files that were joined may start with a byte order mark.
    lines = [line.removeprefix("\ufeff") for line in io.StringIO(content, newline="")]
    for start, line in enumerate(lines):
        if re.match(r"\s*\[\s*(\{|$)", line):
            raise InputError(f"line {start + 1} starts a JSON array: write JSON Lines, one object a line")
        if line.lstrip().startswith("{"):
            return json_table(lines, start)
        for separator in ",;\t|":
            if names_actions(next(csv.reader([line], delimiter=separator, skipinitialspace=True))):
                return csv_table(lines, start, separator)
    raise InputError("no header names two actions: call each action's column p_<action>, as in p_yes and p_no")


def json_table(lines: list[str], start: int) -> Table:
    table = Table([], is_json=True)
    for line, written in enumerate(lines[start:], start + 1):
        try:
            record = json.loads(written)
            table.rows[line] = dict(zip(column_names(record.keys()), record.values(), strict=True))
        except (json.JSONDecodeError, RecursionError, AttributeError):
            if written.strip():
                table.rows[line] = {}
                table.faults[line] = "which is not a JSON object: write one whole object on each line"
    table.columns = list(dict.fromkeys(chain(*table.rows.values())))  # any row may bring a new column
    return table


def csv_table(lines: list[str], start: int, separator: str) -> Table:
    reader = csv.reader(lines[start:], delimiter=separator, skipinitialspace=True)
    table = Table(column_names(next(reader)), is_json=False)
    last_line = start + reader.line_num
    for cells in reader:
        line = last_line + 1
        last_line = start + reader.line_num  # a quoted cell may hold line breaks
        if last_line > line:
            parts = separator.join(cells).splitlines()
            if sum(has_probabilities(part.split(separator), table.columns) for part in parts) > 1:
                raise InputError(f"line {line}: a quote runs on over other rows: close or remove it")
        if names_actions(cells) and not has_probabilities(cells, table.columns):
            if column_names(cells) != table.columns:
                raise InputError(f"line {line} is a different header: give every part the same columns, in one order")
        elif "".join(cells).strip():
            table.rows[line] = dict(zip(table.columns, cells, strict=False))
            if "".join(cells[len(table.columns) :]).strip():
                table.faults[line] = f"with more cells than columns: quote any cell that holds {separator!r}"
    return table


def column_names(header: Iterable[str]) -> list[str]:
    """Our columns are found in any letter case. The others keep their names."""
    columns = []
    for place, name in enumerate(header, 1):
        column = name.strip() or f"column {place}"
        if OUR_COLUMN.fullmatch(column.casefold()):
            column = column.casefold().replace("p_ ", "p_")
        if column in columns:
            raise InputError(f"column {column} appears twice: rename or remove one")
        columns.append(column)
    return columns


def is_action(column: str) -> bool:
    return column.startswith("p_") and column != "p_"


def names_actions(cells: list[str]) -> bool:
    return sum(is_action(cell.strip().casefold()) for cell in cells) >= 2


def has_probabilities(cells: list[str], columns: list[str]) -> bool:
    row = dict(zip(columns, cells, strict=False))
    return all(number(row.get(column)) >= 0 for column in columns if is_action(column))


# What the columns mean


def actions_of(columns: list[str]) -> list[str]:
    actions = [column.removeprefix("p_") for column in columns if is_action(column)]
    if len(actions) < 2:
        raise InputError(f"its columns are {listing(columns)}: rename each action's p_<action>, as in p_yes and p_no")
    if ("conversation" in columns) != ("round" in columns):
        raise InputError("it has only one of the columns conversation and round: give both, or neither")
    return actions


def group_column_of(table: Table, flag: str) -> str:
    """The column that names the groups, or "". Any column beyond ours could be a question that many rows share."""
    if flag.casefold() == "none":
        return ""
    filled = [column for column in table.columns if any(name_in(row.get(column)) for row in table.rows.values())]
    for column in filled:
        if column.casefold() == (flag or "group").strip().casefold():
            return column
    if flag:
        raise InputError(f"--group {flag} names no column with values: use none, or one of {listing(filled)}")
    if others := [column for column in filled if not OUR_COLUMN.fullmatch(column)]:
        raise InputError(
            f"it has the other columns {listing(others)}: if rows share a question or a person, name its column with "
            "--group COLUMN, or else add --group none. Replies need the columns conversation and round"
        )
    return ""


# From rows to messages


def messages_of(table: Table, actions: list[str], group_column: str) -> list[Message]:
    """Every row's message. The bad ones are noted in table.faults."""
    if not table.rows:
        raise InputError("no messages found: it needs rows below its header")
    labels = dict.fromkeys(MISSING, NO_LABEL) | {action_name(action): i for i, action in enumerate(actions)}
    messages = []
    for line, cells in table.rows.items():
        p = [number(cells.get(f"p_{action}")) for action in actions]
        if sum(p) > 10:  # percentages
            p = [x / 100 for x in p]
        k = 1.0
        if "round" in table.columns:
            k = number(cells.get("round"))
        if k == 0 and line not in table.faults:  # skipping these rows would turn replies into first rounds
            raise InputError(f"line {line}, column round: it is 0: count the rounds from 1")
        label = labels.get(action_name(cells.get("label")), UNKNOWN_LABEL)
        message = Message(name_in(cells.get("conversation")), k, label, p, name_in(cells.get(group_column)), line)
        if fault := fault_of(message, table, actions):
            table.faults.setdefault(line, fault)
        messages.append(message)
    return messages


def fault_of(message: Message, table: Table, actions: list[str]) -> str:
    """What is wrong with a message's cells, or ""."""
    cells = table.rows[message.line]
    if "conversation" in table.columns and not message.conversation:
        return "column conversation: it is missing: name the conversation in every row"
    if not message.round.is_integer():
        return f"column round: {quoted(cells.get('round'))} is not a round: count the rounds from 1"
    if message.label == UNKNOWN_LABEL:
        return f"column label: {quoted(cells['label'])} names no action: use one of {listing(actions)}"
    for action, x in zip(actions, message.p, strict=True):
        if not x >= 0:  # negative, or NaN
            return f"column p_{action}: {quoted(cells.get(f'p_{action}'))} is not a probability: give 0 or more"
    if abs(sum(message.p) - 1) > SUM_TOLERANCE:
        return f"whose probabilities sum to {sum(message.p):.0%}: make it 100%"
    return ""


def check_labels(messages: list[Message], actions: list[str], table: Table) -> None:
    """Only rare typing errors may be skipped. Skipping an action's other name would distort how often it is right."""
    labels = [message.label for message in messages if message.label != NO_LABEL]
    lines = [message.line for message in messages if message.label == UNKNOWN_LABEL]
    is_rare = len(lines) <= 0.02 * len(labels)
    may_be_an_action = len(lines) > 1 and not set(range(len(actions))) <= set(labels)  # one that no label names
    if may_be_an_action or not is_rare:
        raise InputError(
            f"{len(lines):,} of {len(labels):,} labels name no action, such as {quoted(table.rows[lines[0]]['label'])} "
            f"on line {lines[0]}: use one of {listing(actions)}, or rename the p_ columns after the labels"
        )


def check_no_surplus_action(messages: list[Message], actions: list[str]) -> None:
    """Refuse a column such as p_value: it is never the label, and in most rows the others sum to 1 without it."""
    p = np.array([message.p for message in messages])
    never_correct = sorted(set(range(len(actions))) - {message.label for message in messages})
    for suspects in [*([i] for i in never_correct), never_correct]:
        error_without = abs(np.delete(p, suspects, 1).sum(1) - 1)
        is_surplus = (error_without < 0.02) & (2 * error_without + 1e-5 < abs(p.sum(1) - 1))
        if is_surplus.mean() > 0.5:
            columns = listing([f"p_{actions[i]}" for i in suspects])
            raise InputError(f"the probabilities sum to 1 without {columns}: keep p_ for the actions' columns alone")


# From messages to conversations


def good_conversations(messages: list[Message], table: Table, skip_bad_rows: bool) -> list[list[Message]]:
    """The conversations that have no bad row, sorted so that the order of the file's rows changes no result."""
    faults = table.faults
    good = []
    for _, rows in groupby(sorted(messages), key=lambda message: message.conversation or message.line):
        conversation = list(rows)
        if any(message.line in faults for message in conversation):
            continue
        for k, message in enumerate(conversation, 1):
            if message.round != k:
                faults[message.line] = f"column round: it is {message.round:g} where {k} is due: count 1, 2, 3"
                break
        else:
            good.append(conversation)
    if faults:
        summary = f"{len(faults):,} of {len(messages):,} rows are bad. The first is line {min(faults)}"
        if not good:
            raise InputError(f"{summary}, {faults[min(faults)]}. No conversation is left without them")
        if not skip_bad_rows:
            raise InputError(f"{summary}, {faults[min(faults)]}. Mend them, or add --skip-bad-rows")
    return good


def group_numbers(conversations: list[list[Message]], column: str) -> np.ndarray:
    """Each message's group, from 0. A conversation that names no group is a group of its own."""
    ids = []  # (0, the group's name), or (the conversation's number, "")
    for count, conversation in enumerate(conversations, 1):
        names = {message.group.casefold() for message in conversation} - {""}
        if len(names) > 1:
            place = f"line {conversation[0].line}, column {column}"
            raise InputError(f"{place}: this conversation is in several groups: give it one, or use another --group")
        ids += [(0, names.pop()) if names else (count, "")] * len(conversation)
    numbers = {group: i for i, group in enumerate(sorted(set(ids)))}
    return np.array([numbers[group] for group in ids])


# One cell


def text(cell: Any) -> str:
    if cell is None:
        return ""
    written = unicodedata.normalize("NFKC", str(cell)).strip()  # one spelling of accents and full-width letters
    return re.sub(r"^(-?\d+)[.,]00?$", r"\1", written)  # a data frame writes 7 as 7.0 once its column has a gap


def name_in(cell: Any) -> str:
    """A conversation's or a group's name, or "" if it is missing."""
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


def write_calibrated(log: Transcript, p: np.ndarray, folder: Path) -> str:
    """Copy the log's rows, with the probabilities p and the old ones beside them. Returns the copy's name."""
    p_columns = [f"p_{action}" for action in log.actions]
    raw = "raw_"
    while any(raw + column in log.table.columns for column in p_columns):  # the file has raw numbers already
        raw += "raw_"
    rows = []
    for i in log.line.argsort():  # in the file's order
        cells = log.table.rows[log.line[i]]
        old = {raw + column: cells[column] for column in p_columns}
        rows.append(cells | dict(zip(p_columns, p[i].tolist(), strict=True)) | old)
    if log.table.is_json:
        (folder / "calibrated.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows), "utf-8")
        return "calibrated.jsonl"
    header = log.table.columns + [raw + column for column in p_columns]
    write(folder / "calibrated.csv", header, (map(row.get, header) for row in rows))
    return "calibrated.csv"
