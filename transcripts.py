"""The transcript file: CSV or JSON Lines, with a row for each message. Needs NumPy alone.

conversation  any name          } without these two, every row is
round         counted from 1    } the first round of its own conversation
label         the correct action's name, or empty
p_<action>    one column for each action. Other columns are carried along.
"""

from __future__ import annotations

import csv
import json
import os
import re
from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

_MAX_ROUNDS = 1000
_NUMBER = re.compile(r"[+-]?(\d+[.,]?\d*|[.,]\d+)(e[+-]?\d+)?%?", re.IGNORECASE)
_END = "\x03"


@dataclass(frozen=True)
class Transcript:
    """A file's messages, ordered by conversation name and round, whatever their order in the file."""

    actions: list[str]
    p: np.ndarray  # (messages, actions), each row with a sum of 1
    label: np.ndarray  # an index into actions, or -1
    conversation: np.ndarray  # numbered from 0
    round: np.ndarray  # from 1. The message before one of round 2 or later is the row above it.
    line: np.ndarray  # in the file, from 1


def read(path: str | Path) -> Transcript:
    """Read and check a transcript file. An error names the line and the column."""
    try:
        return _read(_rows(path))
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text: save it as CSV UTF-8") from None
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{path}: {error}") from None


def _read(rows: Iterator[tuple[int, dict[str, Any]]]) -> Transcript:
    actions: list[str] = []
    names, p, label, rounds, lines = [], array("d"), array("q"), array("q"), array("q")
    for line, row in rows:
        if not actions:
            actions, threaded = _actions(line, row), "round" in row
            columns, labels = [f"p_{a}" for a in actions], {"": -1} | {a: i for i, a in enumerate(actions)}
        p.extend(_probabilities(line, row, columns))
        text = _key(_text(row.get("label")))
        if (known := labels.get(text, labels.get(text.removeprefix("'").removesuffix(".0")))) is None:
            raise ValueError(f"line {line}, column label: {text!r} is unknown: use one of {', '.join(actions)}")
        name, number = (_text(row.get("conversation")), _number(row.get("round"))) if threaded else ("", 1.0)
        if threaded and not name:
            raise ValueError(f"line {line}, column conversation: it is empty: name the conversation in every row")
        if not (1 <= number <= _MAX_ROUNDS and number.is_integer()):
            raise ValueError(f"line {line}, column round: {row.get('round')!r} is not a round: use 1 to {_MAX_ROUNDS}")
        names.append(name)
        label.append(known)
        rounds.append(int(number))
        lines.append(line)
    if not actions:
        raise ValueError("no messages found: it needs a header with two or more p_<action> columns, and rows below")

    probabilities = np.reshape(p, (-1, len(actions)))
    if threaded:
        numbers = {name: i for i, name in enumerate(sorted(set(names)))}
        conversation = np.array([numbers[name] for name in names])
    else:
        conversation = np.lexsort([np.asarray(label), *probabilities.T]).argsort()
    order = np.lexsort([np.asarray(rounds), conversation])
    t = Transcript(actions, *(np.asarray(x)[order] for x in (probabilities, label, conversation, rounds, lines)))
    expected = np.where(np.diff(t.conversation, prepend=-1), 1, np.roll(t.round, 1) + 1)
    for i in np.flatnonzero(t.round != expected)[:1]:
        fault = f"has round {t.round[i]} twice" if t.round[i] < expected[i] else f"has no round {expected[i]}"
        where = f"line {t.line[i]}, column round"
        raise ValueError(f"{where}: conversation {names[order[i]]!r} {fault}: number its rounds 1, 2, 3 and so on")
    return t


def _actions(line: int, row: dict[str, Any]) -> list[str]:
    actions = [name[2:] for name in row if name.startswith("p_") and name[2:]]
    if len(actions) < 2:
        raise ValueError(f"line {line}: fewer than two p_<action> columns: give one for each action")
    if ("conversation" in row) != ("round" in row):
        missing = "round" if "conversation" in row else "conversation"
        raise ValueError(f"line {line}: column {missing} is missing: give both conversation and round, or neither")
    return actions


def _probabilities(line: int, row: dict[str, Any], columns: list[str]) -> list[float]:
    p = [_number(row.get(column)) for column in columns]
    total = sum(p)
    if not (min(p) >= 0 and total >= 0):
        column = next(column for column, x in zip(columns, p, strict=True) if not x >= 0)
        value = repr(text) if (text := _text(row.get(column))) else "an empty cell"
        raise ValueError(f"line {line}, column {column}: {value} is not a probability: give a number, 0 or more")
    slack = min(max(0.03, 0.005 * len(p)), 0.1) + 1e-9  # what rounding to two decimals can add up to
    if abs(total - 1) > slack and abs(total / 100 - 1) > slack:
        raise ValueError(f"line {line}, columns {columns[0]} to {columns[-1]}: the sum is {total:g}: make it 1, or 100")
    return [round(x / total, 15) for x in p]  # so that 7% and 0.07 give the same float


def _number(cell: Any) -> float:
    text = _text(cell).replace(",", ".")
    try:
        return float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        return np.nan


def _text(cell: Any) -> str:
    return "" if cell is None else str(cell).strip()


def _key(name: str) -> str:
    return name.strip().casefold()


def _rows(path: str | Path) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each message's line number and cells. The header is the first line that names two p_ columns."""
    csv.field_size_limit(2**31 - 1)  # a carried column may hold a whole reply
    with open(path, encoding="utf-8-sig", newline="") as file:
        for start, first in enumerate(file, 1):
            if first.lstrip().startswith("{"):
                yield from _json_rows(chain([first], file), start)
                return
            if first.lstrip().startswith("[") and '"p_' in first.lower() or first.strip() == "[":
                raise ValueError(f"line {start} starts a JSON array: write JSON Lines, one object a line")
            for delimiter in ",;\t|":
                header = next(csv.reader([first], delimiter=delimiter, skipinitialspace=True))
                if sum(_key(name).startswith("p_") for name in header) >= 2:
                    yield from _csv_rows(file, delimiter, _columns(header, start), start)
                    return


def _columns(header: Iterable[str], line: int) -> list[str]:
    """The columns that we read are found in any letter case. The others keep their names."""
    ours = ("conversation", "round", "label")
    names = [_key(name) if _key(name) in ours or _key(name).startswith("p_") else name.strip() for name in header]
    names = [re.sub(r"^p_\s+", "p_", name) for name in names]
    if len(set(names)) < len(names) and (twice := [name for name in names if name and names.count(name) > 1]):
        raise ValueError(f"line {line}: column {twice[0]} appears twice: rename or remove one")
    return [name or f"column {i}" for i, name in enumerate(names, 1)]


def _csv_rows(
    file: Iterable[str], delimiter: str, names: list[str], start: int
) -> Iterator[tuple[int, dict[str, Any]]]:
    # A last line of our own shows whether a quote was left open. strict=True would also refuse `"a" ,`.
    reader, line = csv.reader(chain(file, [_END]), delimiter=delimiter, skipinitialspace=True), start + 1
    for cells in reader:
        if cells == [_END]:
            return
        if cells and cells[-1].endswith(_END):
            raise ValueError(f"line {line}: a quote is never closed: close it, or remove it")
        if any(map(str.strip, cells[len(names) :])):
            raise ValueError(
                f"line {line}: {len(cells)} cells under {len(names)} columns: quote cells with {delimiter!r}"
            )
        if any(map(str.strip, cells)):
            yield line, dict(zip(names, cells + [""] * len(names), strict=False))
        line = start + reader.line_num + 1


def _json_rows(file: Iterable[str], start: int) -> Iterator[tuple[int, dict[str, Any]]]:
    known: dict[tuple[str, ...], list[str]] = {}
    for line, text in enumerate(file, start):
        if text.strip():
            try:
                row = json.loads(text)
                keys = tuple(row.keys())
            except (ValueError, AttributeError):
                raise ValueError(f"line {line} is not a JSON object: write one whole object on each line") from None
            if keys not in known:
                known[keys] = _columns(keys, line)
                for name in set(known[keys]) - set(next(iter(known.values()))):
                    if name.startswith("p_") or name in ("conversation", "round"):
                        raise ValueError(f"line {line}, column {name}: the first row lacks it: give it in every row")
            yield line, dict(zip(known[keys], row.values(), strict=True))


def write(path: str | Path, header: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """Write JSON Lines if the name ends in .jsonl, and otherwise CSV in which no text can act as a formula."""
    draft = Path(f"{path}.{os.getpid()}.tmp")
    with draft.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        if str(path).endswith(".jsonl"):
            file.writelines(json.dumps(dict(zip(header, row, strict=True))) + "\n" for row in rows)
        else:
            csv.writer(file).writerows(map(_inert, row) for row in chain([header], rows))
    draft.replace(path)


def _inert(cell: Any) -> Any:
    risky = isinstance(cell, str) and (cell.lstrip().startswith(tuple("=+-@")) or cell.startswith(("\t", "\r")))
    return f"'{cell}" if risky and not _NUMBER.fullmatch(cell.strip()) else cell


def rewrite(source: str | Path, target: str | Path, transcript: Transcript, p: np.ndarray) -> None:
    """Copy the file that `transcript` was read from, with new probabilities. The old ones go to raw_p_<action>."""
    if Path(target).exists() and Path(target).samefile(source):
        raise ValueError(f"{target} is the input file, which is never overwritten: write to another place")
    header = list(dict.fromkeys(name for _, row in _rows(source) for name in row))
    columns, prefix = [f"p_{action}" for action in transcript.actions], "raw_"
    while any(prefix + column in header for column in columns):
        prefix += "raw_"

    def rows() -> Iterator[list[Any]]:
        for (_, row), new in zip(_rows(source), p[transcript.line.argsort()], strict=True):
            changed = row | dict(zip(columns, new.tolist(), strict=True))
            yield [changed.get(name) for name in header] + [row[column] for column in columns]

    write(target, header + [prefix + column for column in columns], rows())
