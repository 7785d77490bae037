"""Ours: the transcript file, or log. It is CSV or JSON Lines, with a row for each message.

    conversation  any name          } Without these two columns, every row is
    round         counted from 1    } the first round of its own conversation.
    speaker       who sent the message. The column may also be called agent or model.
    label         the correct action's name, or missing
    p_<action>    one column for each action. The columns answer and confidence may take their place.
    group         conversations that share a value here, such as a question, are not independent

A turn is one round of one conversation. It holds one message, or in a panel one message from each of several speakers.

A file is read in three steps. log_files.py splits its text into rows, the rows become the arrays of Messages, and the
conversations that have no bad row become a Transcript.
"""

from __future__ import annotations

import csv
import tempfile
from array import array
from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from experiments import log_columns, log_files
from experiments.log_columns import Columns
from experiments.log_files import MISSING, Table, action_name, listing, name_in, quoted
from experiments.settings import InputError

NO_LABEL = -1
UNKNOWN_LABEL = -2  # it names no action


@dataclass(frozen=True)
class Transcript:
    """A file's good messages, sorted by conversation, round and speaker. Each array has a row for each message."""

    actions: list[str]
    speakers: list[str]  # [""] if the speakers are not told apart
    p: np.ndarray  # (messages, actions)
    label: np.ndarray  # an index into actions, or NO_LABEL
    round: np.ndarray  # from 1
    turn: np.ndarray  # counted from 0 through the whole log, so a reply in turn t answers turn t − 1
    speaker: np.ndarray  # an index into speakers
    group: np.ndarray  # from 0, and the same throughout a conversation
    line: np.ndarray  # in the file, from 1
    columns: Columns
    bad_rows: int  # how many were skipped
    later_rows: int  # the other rows of their conversations, which were skipped too
    is_calibrated: bool  # whether it has raw_p_ columns that differ from its p_ columns
    sha256: str  # of the file

    @cached_property
    def is_panel(self) -> bool:
        return bool(self.turn[-1] + 1 < len(self.turn))

    def previous(self, rows: np.ndarray) -> np.ndarray:
        """The previous message of each of these replies. In a panel, it is the mean of the turn before."""
        if not self.is_panel:
            return self.p[rows - 1]
        return mean_by(self.turn, self.p)[self.turn[rows] - 1]

    def in_order(self, actions: list[str]) -> Transcript:
        """The same messages, with the actions in this order."""
        column = [self.actions.index(action) for action in actions]
        label = np.where(self.label == NO_LABEL, NO_LABEL, np.argsort(column)[self.label])
        return replace(self, actions=actions, p=self.p[:, column], label=label)


def mean_by(turn: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The mean of the rows of each turn. The turns are in order."""
    _, starts, sizes = np.unique(turn, return_index=True, return_counts=True)
    return np.add.reduceat(values, starts) / sizes[:, None]


class Messages(NamedTuple):
    """Every row of a file as numbers, in the file's order. A name is its rank among the names: 0 if it is missing."""

    conversation: np.ndarray
    round: np.ndarray
    speaker: np.ndarray
    label: np.ndarray
    p: np.ndarray
    group: np.ndarray
    line: np.ndarray
    is_bad: np.ndarray
    speakers: list[str]  # the names, by their rank


def read(
    path: str | Path,
    *,
    group: str = "",
    speaker: str = "",
    skip_bad_rows: bool = False,
    actions: list[str] | None = None,
    copy: IO[bytes] | None = None,
) -> Transcript:
    """Read and check a log. `group`, `speaker` and `skip_bad_rows` are the flags of those names.

    `actions` are those of a stored calibrator. They are used if the log has answers in place of p_ columns.
    `copy` is an empty file, which receives the log's bytes, so that the caller can read the other columns from it.
    """
    with tempfile.TemporaryFile() if copy is None else nullcontext(copy) as file:
        try:
            sha256 = log_files.copy_log(path, file)
            table = Table(file)
            columns = log_columns.find(table, group, speaker, actions)
            messages = messages_of(table, columns)
            check_labels(messages, table, columns)
            if not table.has_answers:
                check_no_surplus_action(messages, columns.actions)
            rows, bad_rows = good_conversations(messages, table, columns, skip_bad_rows)
            starts_conversation, starts_turn = starts(messages, rows)
            groups = group_numbers(messages, rows, starts_conversation, columns.group)
            is_calibrated = log_columns.differ_from_raw(table, columns.actions)
        except UnicodeError:
            raise InputError(f"{path} is not UTF-8 text. Save it as CSV UTF-8.") from None
        except (InputError, csv.Error) as error:
            raise InputError(f"{path}: {error}") from None
    p = messages.p[rows]
    p /= p.sum(1, keepdims=True)
    return Transcript(
        actions=columns.actions,
        speakers=messages.speakers if columns.speaker else [""],
        p=p,
        label=messages.label[rows],
        round=messages.round[rows].astype(int),
        turn=starts_turn.cumsum(dtype=np.int32) - 1,
        speaker=messages.speaker[rows] * bool(columns.speaker),
        group=groups,
        line=messages.line[rows],
        columns=columns,
        bad_rows=bad_rows,
        later_rows=len(messages.line) - len(rows) - bad_rows,
        is_calibrated=is_calibrated,
        sha256=sha256,
    )


# From rows to messages


class Message(NamedTuple):
    conversation: str
    round: float
    speaker: str
    label: int
    p: list[float]


def read_rows(table: Table, columns: Columns) -> Iterator[tuple[log_files.Row, Message, str]]:
    """Each row, the message in it, and what is wrong with it, if anything."""
    labels = dict.fromkeys(MISSING, NO_LABEL) | {action_name(action): i for i, action in enumerate(columns.actions)}
    for row in table.rows():
        cells = row.cells
        p, report_fault = columns.reports.read(cells)
        message = Message(
            conversation=name_in(cells.get("conversation")),
            round=log_files.number(cells.get("round")) if columns.has_rounds else 1.0,
            speaker=" ".join([name_in(cells.get(column)) for column in columns.senders]).strip(),
            label=labels.get(action_name(cells.get("label")), UNKNOWN_LABEL),
            p=p,
        )
        if message.round == 0 and not row.fault:  # skipping these rows would turn replies into first rounds
            raise InputError(f"line {row.line}, column round: the round is 0. Count the rounds from 1.")
        yield row, message, row.fault or fault_of(message, cells, columns) or report_fault


def fault_of(message: Message, cells: dict[str, Any], columns: Columns) -> str:
    """What is wrong with a message's cells, apart from its report, or "" if nothing is."""
    if columns.has_rounds and not message.conversation:
        return "column conversation: the name is missing. Name the conversation in every row"
    if not message.round.is_integer():
        return f"column round: {quoted(cells.get('round'))} is not a round. Count the rounds from 1"
    if columns.speaker and not message.speaker:
        return f"column {columns.speaker}: the name is missing. Name the speaker in every row, or add --speaker none"
    if message.label == UNKNOWN_LABEL:
        return f"column label: {quoted(cells['label'])} names no action. Use one of {listing(columns.actions)}"
    return ""


def messages_of(table: Table, columns: Columns) -> Messages:
    conversations = {"": 0}  # each name's number, in the order in which the names appear
    groups = {"": 0}
    speakers = {"": 0}
    integers = array("i")  # lists of Python's numbers would take several times the memory
    floats = array("d")
    for row, message, fault in read_rows(table, columns):
        conversation = conversations.setdefault(message.conversation, len(conversations))
        speaker = speakers.setdefault(message.speaker, len(speakers))
        group = groups.setdefault(name_in(row.cells.get(columns.group)).casefold(), len(groups))
        integers.extend([conversation, speaker, message.label, group, row.line, bool(fault)])
        floats.extend([message.round, *message.p])
    if not integers:
        raise InputError("no messages were found. The file needs rows below its header.")

    conversation_ids, speaker_ids, labels, group_ids, lines, is_bad = np.reshape(integers, (-1, 6)).T
    round_and_p = np.reshape(floats, (len(lines), -1))
    speaker_names, speaker_ranks = without_letter_case(list(speakers))
    return Messages(
        conversation=ranks(conversations)[conversation_ids],
        round=round_and_p[:, 0],
        speaker=speaker_ranks[speaker_ids],
        label=labels,
        p=round_and_p[:, 1:],
        group=ranks(groups)[group_ids],
        line=lines,
        is_bad=is_bad == 1,
        speakers=speaker_names,
    )


def ranks(numbers: dict[str, int]) -> np.ndarray:
    """For each name's number, that name's place among the sorted names."""
    return np.argsort([numbers[name] for name in sorted(numbers)]).astype(np.int32)


def without_letter_case(names: list[str]) -> tuple[list[str], np.ndarray]:
    """One spelling of each name, in sorted order, and the place of each of the given names among those."""
    spelling = {name.casefold(): name for name in sorted(names, reverse=True)}
    place = {name: i for i, name in enumerate(sorted(spelling))}
    return [spelling[name] for name in place], np.array([place[name.casefold()] for name in names], np.int32)


def row_at(line: int, table: Table, columns: Columns) -> tuple[log_files.Row, Message, str]:
    """Read one row again, to quote it in an error."""
    return next((row, message, fault) for row, message, fault in read_rows(table, columns) if row.line == line)


def check_labels(messages: Messages, table: Table, columns: Columns) -> None:
    """Only rare typing errors may be skipped. Skipping an action's other name would distort how often it is right."""
    labels = messages.label[messages.label != NO_LABEL]
    lines = messages.line[messages.label == UNKNOWN_LABEL]
    is_rare = len(lines) <= 0.02 * len(labels)
    may_be_an_action = len(lines) > 1 and never_correct(messages)
    if may_be_an_action or not is_rare:
        row, _, _ = row_at(lines[0], table, columns)
        raise InputError(
            f"{len(lines):,} of {len(labels):,} labels name no action, such as {quoted(row.cells['label'])} "
            f"on line {row.line}. Use one of {listing(columns.actions)}, or rename the actions after the labels. "
            "Where no action is correct, leave the label empty."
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
            raise InputError(f"the probabilities sum to 1 without {columns}. Use p_ only for the actions' columns.")


# From messages to conversations


def good_conversations(
    messages: Messages, table: Table, columns: Columns, skip_bad_rows: bool
) -> tuple[np.ndarray, int]:
    """The rows of the conversations that have no bad row, and the number of bad rows.

    The rows are sorted by all that they hold, so that their order in the file changes no result.
    """
    keys = [messages.conversation, messages.round, messages.speaker, messages.label, *messages.p.T, messages.group]
    rows = np.lexsort(keys[::-1])
    starts_conversation, starts_turn = starts(messages, rows)
    first_rows = np.flatnonzero(starts_conversation)
    conversation = starts_conversation.cumsum(dtype=np.int32) - 1
    turn = starts_turn.cumsum(dtype=np.int32)
    due = turn - turn[first_rows][conversation] + 1  # the round that each row should have
    is_repeat = ~starts_turn & (np.diff(messages.speaker[rows], prepend=-1) == 0)

    is_bad = messages.is_bad[rows]
    has_bad_cell = np.logical_or.reduceat(is_bad, first_rows)  # (conversations,)
    out_of_sequence = np.flatnonzero(((messages.round[rows] != due) | is_repeat) & ~has_bad_cell[conversation])
    _, first_of_each = np.unique(conversation[out_of_sequence], return_index=True)
    is_bad[out_of_sequence[first_of_each]] = True
    good = rows[~np.logical_or.reduceat(is_bad, first_rows)[conversation]]

    bad = np.flatnonzero(is_bad)
    if len(bad) and not (skip_bad_rows and len(good)):
        first = bad[rows[bad].argmin()]
        row, message, fault = row_at(messages.line[rows[first]], table, columns)
        fault = fault or sequence_fault(message, due[first])
        way_out = "Correct the bad rows, or add --skip-bad-rows." if len(good) else "Every conversation has a bad row."
        count = f"{len(bad):,} of {len(rows):,} rows are bad"
        raise InputError(f"{count}. The first is line {row.line}, {fault}. {way_out}")
    return good, len(bad)


def starts(messages: Messages, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each of these sorted rows, whether it is the first of its conversation, and whether the first of its turn."""
    name = messages.conversation[rows]
    starts_conversation = (name == 0) | (np.diff(name, prepend=-1) != 0)  # a row without a name stands alone
    return starts_conversation, starts_conversation | (np.diff(messages.round[rows], prepend=0) != 0)


def sequence_fault(message: Message, due: int) -> str:
    if message.round != due:
        return f"column round: it is round {message.round:g}, but this conversation has no round {due}. Count 1, 2, 3"
    if message.speaker:
        return f"column round: {quoted(message.speaker)} speaks twice in round {due}. Give each speaker its own name"
    return (
        f"column round: this conversation has two messages in round {due}. "
        "If several agents speak in each round, name them in a column called speaker"
    )


def group_numbers(messages: Messages, rows: np.ndarray, starts_conversation: np.ndarray, column: str) -> np.ndarray:
    """The group of each of these rows, from 0. A conversation that names no group is a group of its own."""
    first_rows = np.flatnonzero(starts_conversation)
    conversation = starts_conversation.cumsum() - 1
    named = messages.group[rows]
    group = np.maximum.reduceat(named, first_rows)  # (conversations,)

    differs = (named != 0) & (named != group[conversation])
    if differs.any():
        first_row = rows[first_rows[conversation[differs][0]]]
        place = f"line {messages.line[first_row]}, column {column}"
        raise InputError(f"{place}: this conversation is in several groups. Give it one, or use another --group.")
    of_its_own = group.max() + 1 + np.arange(len(group))
    _, numbers = np.unique(np.where(group == 0, of_its_own, group), return_inverse=True)
    return numbers[conversation]
