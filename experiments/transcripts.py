"""Ours: the transcript file. It is CSV or JSON Lines, with a row for each message.

    conversation  any name          } without these two, every row is
    round         counted from 1    } the first round of its own conversation
    label         the correct action's name, or missing
    p_<action>    one column for each action
    group         conversations that share a value, such as a question, are not independent

A log with other columns must name its groups. A file is read in three steps: log_files.py makes rows of its text,
these columns of the rows become the arrays of Messages, and the good conversations become a Transcript.
"""

from __future__ import annotations

import csv
import json
import tempfile
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from experiments import log_files
from experiments.log_files import SUM_TOLERANCE, Table, listing, quoted
from experiments.settings import InputError

MISSING = {"", "na", "n/a", "#n/a", "<na>", "nan", "null", "none"}  # as R, pandas and spreadsheets write it
NO_LABEL = -1
UNKNOWN_LABEL = -2  # it names no action


@dataclass(frozen=True)
class Transcript:
    """A file's good messages, sorted by conversation and round. The message before a reply is the row above it."""

    actions: list[str]
    p: np.ndarray  # (messages, actions)
    label: np.ndarray  # an index into actions, or NO_LABEL
    round: np.ndarray  # from 1
    group: np.ndarray  # from 0, the same throughout a conversation
    line: np.ndarray  # in the file, from 1
    group_column: str  # "" if each conversation is a group of its own
    has_rounds: bool  # whether the file has the columns conversation and round
    bad_rows: int  # skipped
    later_rows: int  # skipped too: the other rows of their conversations
    sha256: str  # of the file

    def in_order(self, actions: list[str]) -> Transcript:
        """The same messages, with the actions in this order."""
        column = [self.actions.index(action) for action in actions]
        label = np.where(self.label == NO_LABEL, NO_LABEL, np.argsort(column)[self.label])
        return replace(self, actions=actions, p=self.p[:, column], label=label)


class Messages(NamedTuple):
    """Every row of a file as numbers, in the file's order. A name is its rank among the names: 0 if it is missing."""

    conversation: np.ndarray
    round: np.ndarray
    label: np.ndarray
    p: np.ndarray
    group: np.ndarray
    line: np.ndarray
    is_bad: np.ndarray


def read(
    path: str | Path, *, group: str = "", skip_bad_rows: bool = False, copy: IO[bytes] | None = None
) -> Transcript:
    """Read and check a transcript file. `group` and `skip_bad_rows` are the flags of those names.

    `copy` is an empty file, which receives the log's bytes. write_calibrated() takes the other columns from there.
    """
    if copy is None:
        with tempfile.TemporaryFile() as temporary:
            return read(path, group=group, skip_bad_rows=skip_bad_rows, copy=temporary)
    try:
        sha256 = log_files.copy_log(path, copy)
        table = Table(copy)
        actions = actions_of(table.columns)
        group_column = group_column_of(table, group)
        messages = messages_of(table, actions, group_column)
        check_labels(messages, actions, table)
        check_no_surplus_action(messages, actions)
        rows, bad_rows = good_conversations(messages, table, skip_bad_rows)
        groups = group_numbers(messages, rows, group_column)
    except UnicodeError:
        raise InputError(f"{path} is not UTF-8 text: save it as CSV UTF-8") from None
    except (InputError, csv.Error) as error:
        raise InputError(f"{path}: {error}") from None
    p = messages.p[rows]
    p /= p.sum(1, keepdims=True)
    return Transcript(
        actions=actions,
        p=p,
        label=messages.label[rows],
        round=messages.round[rows].astype(int),
        group=groups,
        line=messages.line[rows],
        group_column=group_column,
        has_rounds="round" in table.columns,
        bad_rows=bad_rows,
        later_rows=len(messages.line) - len(rows) - bad_rows,
        sha256=sha256,
    )


# What the columns mean


def actions_of(columns: list[str]) -> list[str]:
    actions = [column.removeprefix("p_") for column in columns if log_files.is_action(column)]
    if len(actions) < 2:
        raise InputError(f"its columns are {listing(columns)}: rename each action's p_<action>, as in p_yes and p_no")
    if ("conversation" in columns) != ("round" in columns):
        raise InputError("it has only one of the columns conversation and round: rename or add the other")
    return actions


def group_column_of(table: Table, flag: str) -> str:
    """The column that names the groups, or "". Any column beyond ours could be a question that many rows share."""
    if flag.casefold() == "none":
        return ""
    filled = filled_columns(table)
    for column in filled:
        if column.casefold() == (flag or "group").strip().casefold():
            return column
    if flag:
        raise InputError(f"--group {flag} names no column with values: use none, or one of {listing(filled)}")
    if others := [column for column in filled if not log_files.OUR_COLUMN.fullmatch(column)]:
        way_out = "if rows share a question or a person, name its column with --group COLUMN, or else add --group none"
        if "round" not in table.columns:
            renaming = "if two of them tell who replies to whom, rename those conversation and round"
            way_out = f"{renaming}. Otherwise every row is a first message, and {way_out}"
        raise InputError(f"it has the other columns {listing(others)}: {way_out}")
    return ""


def filled_columns(table: Table) -> list[str]:
    """The columns that have a value in some row."""
    empty = table.columns
    for row in table.rows():
        empty = [column for column in empty if not name_in(row.cells.get(column))]
        if not empty:
            break
    return [column for column in table.columns if column not in empty]


def name_in(cell: Any) -> str:
    """A conversation's or a group's name, or "" if it is missing."""
    name = log_files.text(cell)
    return "" if name.casefold() in MISSING else name


def action_name(cell: Any) -> str:
    """The spelling in which labels and actions are compared: without letter case, or the ' that as_text adds."""
    return log_files.text(cell).casefold().removeprefix("'")


# From rows to messages


class Message(NamedTuple):
    conversation: str
    round: float
    label: int
    p: list[float]


def read_rows(table: Table, actions: list[str]) -> Iterator[tuple[log_files.Row, Message, str]]:
    """Each row, the message in it, and what is wrong with it, if anything."""
    labels = dict.fromkeys(MISSING, NO_LABEL) | {action_name(action): i for i, action in enumerate(actions)}
    p_columns = [f"p_{action}" for action in actions]
    has_rounds = "round" in table.columns
    for row in table.rows():
        cells = row.cells
        message = Message(
            conversation=name_in(cells.get("conversation")),
            round=log_files.number(cells.get("round")) if has_rounds else 1.0,
            label=labels.get(action_name(cells.get("label")), UNKNOWN_LABEL),
            p=log_files.fractions([cells.get(column) for column in p_columns]),
        )
        if message.round == 0 and not row.fault:  # skipping these rows would turn replies into first rounds
            raise InputError(f"line {row.line}, column round: it is 0: count the rounds from 1")
        yield row, message, row.fault or fault_of(message, cells, actions, has_rounds)


def fault_of(message: Message, cells: dict[str, Any], actions: list[str], has_rounds: bool) -> str:
    """What is wrong with a message's cells, or ""."""
    if has_rounds and not message.conversation:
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


def messages_of(table: Table, actions: list[str], group_column: str) -> Messages:
    conversations = {"": 0}  # each name's number, in the order in which they appear
    groups = {"": 0}
    integers = array("i")  # lists of Python's numbers would take several times the memory
    floats = array("d")
    for row, message, fault in read_rows(table, actions):
        conversation = conversations.setdefault(message.conversation, len(conversations))
        group = groups.setdefault(name_in(row.cells.get(group_column)).casefold(), len(groups))
        integers.extend([conversation, message.label, group, row.line, bool(fault)])
        floats.extend([message.round, *message.p])
    if not integers:
        raise InputError("no messages found: it needs rows below its header")

    conversation_ids, labels, group_ids, lines, is_bad = np.reshape(integers, (-1, 5)).T
    round_and_p = np.reshape(floats, (len(lines), -1))
    return Messages(
        conversation=ranks(conversations)[conversation_ids],
        round=round_and_p[:, 0],
        label=labels,
        p=round_and_p[:, 1:],
        group=ranks(groups)[group_ids],
        line=lines,
        is_bad=is_bad == 1,
    )


def ranks(numbers: dict[str, int]) -> np.ndarray:
    """For each name's number, that name's place among the sorted names."""
    return np.argsort([numbers[name] for name in sorted(numbers)]).astype(np.int32)


def row_at(line: int, table: Table) -> tuple[log_files.Row, Message, str]:
    """Read one row again, to quote it in an error."""
    rows = read_rows(table, actions_of(table.columns))
    return next((row, message, fault) for row, message, fault in rows if row.line == line)


def check_labels(messages: Messages, actions: list[str], table: Table) -> None:
    """Only rare typing errors may be skipped. Skipping an action's other name would distort how often it is right."""
    labels = messages.label[messages.label != NO_LABEL]
    lines = messages.line[messages.label == UNKNOWN_LABEL]
    is_rare = len(lines) <= 0.02 * len(labels)
    may_be_an_action = len(lines) > 1 and never_correct(messages)
    if may_be_an_action or not is_rare:
        row, _, _ = row_at(lines[0], table)
        raise InputError(
            f"{len(lines):,} of {len(labels):,} labels name no action, such as {quoted(row.cells['label'])} "
            f"on line {row.line}: use one of {listing(actions)}, or rename the p_ columns after the labels. "
            "Where no action is correct, leave the label empty"
        )


def never_correct(messages: Messages) -> list[int]:
    """The actions that no label names."""
    return np.setdiff1d(np.arange(messages.p.shape[1]), messages.label).tolist()


def check_no_surplus_action(messages: Messages, actions: list[str]) -> None:
    """Refuse a column such as p_value: it is never the label, and in most rows the others sum to 1 without it."""
    unused = never_correct(messages)
    error = abs(messages.p.sum(1) - 1)
    for suspects in [*([i] for i in unused), unused]:
        is_other = ~np.isin(np.arange(len(actions)), suspects)
        error_without = abs(messages.p.sum(1, where=is_other) - 1)
        is_surplus = (error_without < 0.02) & (2 * error_without + 1e-5 < error)
        if is_surplus.mean() > 0.5:
            columns = listing([f"p_{actions[i]}" for i in suspects])
            raise InputError(f"the probabilities sum to 1 without {columns}: keep p_ for the actions' columns alone")


# From messages to conversations


def good_conversations(messages: Messages, table: Table, skip_bad_rows: bool) -> tuple[np.ndarray, int]:
    """The rows of the conversations that have no bad row, and the number of bad rows.

    The rows are sorted by all that they hold, so that their order in the file changes no result.
    """
    rows = np.lexsort([messages.group, *messages.p.T[::-1], messages.label, messages.round, messages.conversation])
    name = messages.conversation[rows]
    is_first = (name == 0) | (np.diff(name, prepend=-1) != 0)  # a row without a name is a conversation of its own
    starts = np.flatnonzero(is_first)
    conversation = is_first.cumsum() - 1
    due = np.arange(len(rows)) - starts[conversation] + 1  # the round that each row should have

    is_bad = messages.is_bad[rows]
    has_bad_cell = np.logical_or.reduceat(is_bad, starts)  # (conversations,)
    out_of_sequence = np.flatnonzero((messages.round[rows] != due) & ~has_bad_cell[conversation])
    _, first_of_each = np.unique(conversation[out_of_sequence], return_index=True)
    is_bad[out_of_sequence[first_of_each]] = True
    good = rows[~np.logical_or.reduceat(is_bad, starts)[conversation]]

    bad = np.flatnonzero(is_bad)
    if len(bad) and not (skip_bad_rows and len(good)):
        first = bad[rows[bad].argmin()]
        row, message, fault = row_at(messages.line[rows[first]], table)
        fault = fault or f"column round: it is {message.round:g} where {due[first]} is due: count 1, 2, 3"
        way_out = "Mend them, or add --skip-bad-rows" if len(good) else "No conversation is left without them"
        count = f"{len(bad):,} of {len(rows):,} rows are bad"
        raise InputError(f"{count}. The first is line {row.line}, {fault}. {way_out}")
    return good, len(bad)


def group_numbers(messages: Messages, rows: np.ndarray, column: str) -> np.ndarray:
    """The group of each of these rows, from 0. A conversation that names no group is a group of its own."""
    is_first = messages.round[rows] == 1
    starts = np.flatnonzero(is_first)
    conversation = is_first.cumsum() - 1
    named = messages.group[rows]
    group = np.maximum.reduceat(named, starts)  # (conversations,)

    differs = (named != 0) & (named != group[conversation])
    if differs.any():
        first_row = rows[starts[conversation[differs][0]]]
        place = f"line {messages.line[first_row]}, column {column}"
        raise InputError(f"{place}: this conversation is in several groups: give it one, or use another --group")
    of_its_own = group.max() + 1 + np.arange(len(group))
    _, numbers = np.unique(np.where(group == 0, of_its_own, group), return_inverse=True)
    return numbers[conversation]


# The calibrated copy


def write_calibrated(log: Transcript, p: np.ndarray, copy: IO[bytes], folder: Path) -> str:
    """Write the log's good rows, with the probabilities p and the old ones beside them. Returns the file's name."""
    table = Table(copy)
    p_columns = [f"p_{action}" for action in log.actions]
    raw = "raw_"
    while any(raw + column in table.columns for column in p_columns):  # the file has raw numbers already
        raw += "raw_"
    message_at = np.full(log.line.max() + 1, -1, np.int32)  # by line
    message_at[log.line] = np.arange(len(p))

    def rows() -> Iterator[dict[str, Any]]:
        for line, cells, _ in table.rows():
            if line < len(message_at) and message_at[line] >= 0:
                new = dict(zip(p_columns, p[message_at[line]].tolist(), strict=True))
                old = {raw + column: cells[column] for column in p_columns}
                yield cells | new | old

    if table.is_json:
        with open(folder / "calibrated.jsonl", "w", encoding="utf-8") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows())
        return "calibrated.jsonl"
    header = table.columns + [raw + column for column in p_columns]
    log_files.write(folder / "calibrated.csv", header, (map(row.get, header) for row in rows()))
    return "calibrated.csv"
