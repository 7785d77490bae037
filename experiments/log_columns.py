"""Ours: what the columns of a log mean. Which ones name the groups and the speakers, and which hold the reports?"""

from __future__ import annotations

import math
import statistics
from array import array
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from experiments import log_files
from experiments.log_files import MISSING, SUM_TOLERANCE, Table, action_name, listing, name_in, quoted
from experiments.settings import InputError
from llm_replies import _spread

SPEAKER_COLUMNS = ("speaker", "agent", "model")
FEW = 3  # an answer is rare if it occurs for this many questions or fewer

Cells = dict[str, Any]


@dataclass(frozen=True)
class Columns:
    reports: Probabilities | Answers
    has_rounds: bool  # whether the log has the columns conversation and round
    group: str  # "" if each conversation is a group of its own
    speaker: str  # "" if all rows are pooled
    senders: list[str]  # the columns that tell a panel's members apart, even if their rows are pooled

    @property
    def actions(self) -> list[str]:
        return self.reports.actions


def find(table: Table, group_flag: str, speaker_flag: str, stored_actions: list[str] | None) -> Columns:
    actions = [column.removeprefix("p_") for column in table.columns if log_files.is_action(column)]
    if len(actions) < 2 and not table.has_answers:
        raise InputError(f"its columns are {listing(table.columns)}. {log_files.NEEDED_COLUMNS}")
    if ("conversation" in table.columns) != ("round" in table.columns):
        raise InputError("it has only one of the columns conversation and round. Rename or add the other.")
    filled = filled_columns(table)
    group = flagged_column("--group", group_flag, filled)
    speaker = flagged_column("--speaker", speaker_flag, filled)
    senders = [speaker] if speaker else [column for column in SPEAKER_COLUMNS if column in filled and column != group]
    if not speaker_flag and senders:
        speaker = only_speaker_column(senders)
    if not group_flag:
        group = default_group_column(filled, speaker)
    reports = find_answers(table, group, stored_actions) if table.has_answers else Probabilities(actions)
    return Columns(reports, "round" in table.columns, group, speaker, senders)


def filled_columns(table: Table) -> list[str]:
    """The columns that have a value in some row."""
    empty = table.columns
    for row in table.rows():
        empty = [column for column in empty if not name_in(row.cells.get(column))]
        if not empty:
            break
    return [column for column in table.columns if column not in empty]


def flagged_column(flag: str, value: str, filled: list[str]) -> str:
    """The column that a flag names, or "" if the flag is none or was not given."""
    if value.casefold() in ("", "none"):
        return ""
    for column in filled:
        if column.casefold() == value.strip().casefold():
            return column
    raise InputError(f"{flag} {value} names no column with values. Use none, or one of {listing(filled)}.")


def only_speaker_column(candidates: list[str]) -> str:
    if len(candidates) > 1:
        raise InputError(
            f"each of the columns {listing(candidates)} could name the speakers. "
            "Choose one with --speaker COLUMN, or pool all rows with --speaker none."
        )
    return candidates[0]


def default_group_column(filled: list[str], speaker: str) -> str:
    """Any column that we do not know could be a question that many rows share, so the user must say."""
    if "group" in filled:
        return "group"
    others = [column for column in filled if not log_files.OUR_COLUMN.fullmatch(column) and column != speaker]
    if not others:
        return ""
    advice = "If rows share a question or a person, name that column with --group COLUMN. If not, add --group none."
    if "round" not in filled:
        advice = f"If two of them tell who replies to whom, rename those conversation and round. {advice}"
    raise InputError(f"it has the other columns {listing(others)}. {advice}")


# Reports with a probability for each action


class Probabilities:
    def __init__(self, actions: list[str]) -> None:
        self.actions = actions
        self.columns = [f"p_{action}" for action in actions]

    def read(self, cells: Cells) -> tuple[list[float], str]:
        """A row's probabilities, and what is wrong with them, if anything."""
        p = log_files.fractions([cells.get(column) for column in self.columns])
        for column, x in zip(self.columns, p, strict=True):
            if not x >= 0:  # negative, or NaN
                return p, f"column {column}: {quoted(cells.get(column))} is not a probability. Give 0 or more"
        if abs(sum(p) - 1) > SUM_TOLERANCE:
            return p, f"whose probabilities sum to {sum(p):.0%}. Make them sum to 100%"
        return p, ""


def differ_from_raw(table: Table, actions: list[str]) -> bool:
    """Whether the log is a calibrated copy. Such a copy keeps the reports that it replaced in raw_p_ columns."""
    sent = [f"p_{action}" for action in actions]
    raw = [f"raw_{column}" for column in sent]
    if not {*sent, *raw} <= set(table.columns):
        return False
    for row in table.rows():
        now, before = ([log_files.number(row.cells.get(column)) for column in columns] for columns in (sent, raw))
        total, total_before = sum(now), sum(before)
        if any(
            abs(x * total_before - y * total) > 1e-4 * total * total_before for x, y in zip(now, before, strict=True)
        ):
            return True
    return False


# Reports with one answer and a confidence


class Answers:
    def __init__(self, actions: list[str], in_percent: bool) -> None:
        self.actions = actions
        self.in_percent = in_percent
        self.position = {action_name(action): i for i, action in enumerate(actions)}

    def read(self, cells: Cells) -> tuple[list[float], str]:
        """As Probabilities.read."""
        answer = self.position.get(action_name(cells.get("answer")))
        confidence = log_files.number(cells.get("confidence"))
        if self.in_percent and not has_percent_sign(cells):
            confidence /= 100
        if answer is None:
            fault = f"column answer: {quoted(cells.get('answer'))} names no action. Use one of {listing(self.actions)}"
        elif not 0 <= confidence <= 1:
            fault = f"column confidence: {quoted(cells.get('confidence'))} is not a probability. Give 0 to 100%"
        else:
            return _spread(answer, confidence, len(self.actions)), ""
        return [math.nan] * len(self.actions), fault


def has_percent_sign(cells: Cells) -> bool:
    return log_files.text(cells.get("confidence")).endswith("%")


def find_answers(table: Table, group_column: str, stored_actions: list[str] | None) -> Answers:
    """Go through the log once, to find its actions and the scale of its confidences."""
    values = AnswerValues()
    confidences = array("f")  # those that have no percent sign
    for row in table.rows():
        cells = row.cells
        if row.fault:
            continue
        confidence = log_files.number(cells.get("confidence"))
        if 0 <= confidence <= 100 and not has_percent_sign(cells):
            confidences.append(confidence)
        if stored_actions is None:
            question = name_in(cells.get(group_column)) or name_in(cells.get("conversation")) or row.line
            values.add(cells, question)
    return Answers(stored_actions or values.actions(), is_in_percent(confidences))


def is_in_percent(confidences: array[float]) -> bool:
    highest = max(confidences, default=0)
    fractions = sum(0 < confidence < 1 for confidence in confidences)
    if highest > 1 and (statistics.median_low(confidences) <= 10 or fractions > FEW):
        raise InputError(
            f"column confidence goes up to {highest:g}, but many of its values are small. So it may be a scale of "
            "1 to 5 or 1 to 10, or a mix of fractions and percentages. Write every confidence as a probability, such "
            "as 0.85 or 85%."
        )
    return highest > 1


class AnswerValues:
    """The values that occur as answers and as labels, by the spelling in which they are compared."""

    def __init__(self) -> None:
        self.spelling: dict[str, str] = {}
        self.count = {"answer": Counter[str](), "label": Counter[str]()}
        self.questions: dict[str, set[object]] = defaultdict(set)  # the first few questions of each value
        self.all_questions: set[object] = set()  # the first few questions in the whole log
        self.columns_with_none: set[str] = set()

    def add(self, cells: Cells, question: object) -> None:
        if len(self.all_questions) < 10 * FEW:
            self.all_questions.add(question)
        for column, count in self.count.items():
            name = action_name(cells.get(column))
            if name == "none":
                self.columns_with_none.add(column)
            if name not in MISSING:
                written = log_files.text(cells[column]).removeprefix("'")
                self.spelling[name] = min(written, self.spelling.get(name, written))
                count[name] += 1
                if len(self.questions[name]) <= FEW:
                    self.questions[name].add(question)

    def is_rare(self, name: str) -> bool:
        has_few_rows = self.count["answer"][name] + self.count["label"][name] <= FEW
        return has_few_rows or len(self.questions[name]) <= len(self.all_questions) // 10

    def actions(self) -> list[str]:
        names = sorted(self.spelling)
        answers, labels = self.count["answer"], self.count["label"]
        rare = [quoted(self.spelling[name]) for name in names if self.is_rare(name)]
        if len(names) > 10 and 2 * len(rare) > len(names):
            raise InputError(
                f"the answers look like free text, because {len(rare):,} of their {len(names):,} values are rare, such "
                f"as {listing(rare[:3])}. Log the confidence as p_right and the rest as p_wrong instead, with the "
                "label right or wrong."
            )
        for name in names:
            bare = name.lstrip("([*`'\"").rstrip(")]*`'\".")
            if bare != name and bare in self.spelling:
                raise InputError(
                    f"it has both {quoted(self.spelling[bare])} and {quoted(self.spelling[name])} as actions. "
                    "Write each action in one way, or give clearly different names to different actions."
                )
        if len(names) < 2:
            raise InputError("its answers and labels name fewer than two actions, so there is nothing to calibrate.")
        if labels and answers and labels.keys().isdisjoint(answers):
            raise InputError(
                f"its answers are {listing(sorted(answers)[:5])}, but its labels are {listing(sorted(labels)[:5])}. "
                "Write each label as the correct answer."
            )
        if self.columns_with_none == {"answer", "label"}:
            raise InputError(
                "'none' occurs as an answer and as a label. If it is an action, give it another name. "
                "If it means that a value is missing, leave those cells empty."
            )
        return [self.spelling[name] for name in names if not self.is_stray(name)]

    def is_stray(self, name: str) -> bool:
        """Whether a value is a typing error or a refusal. As an action, it would distort every row's probabilities.

        Such a value is only ever an answer or only ever a label, and it is far rarer than any value that is both.
        """
        answers, labels = self.count["answer"], self.count["label"]
        totals = [answers[other] + labels[other] for other in answers.keys() & labels.keys()]
        return len(totals) > 1 and 50 * (answers[name] + labels[name]) < min(totals)
