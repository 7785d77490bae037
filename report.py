"""Results for people and programs: results.json, tables in the terminal, and progress. Standard library alone."""

from __future__ import annotations

import json
import math
import os
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_FORMAT = 1


class InputError(ValueError):
    """A flag or a file is at fault, and the message says how to go on. A command shows it in one line."""


def save(folder: str | Path, results: dict[str, Any]) -> Path:
    """Write results.json in one step. A number that is not finite becomes null, as JSON has no other."""
    text = json.dumps({"format": _FORMAT, **results})
    with_nulls = json.loads(text, parse_constant=lambda name: None)
    path = Path(folder, "results.json")
    draft = path.with_suffix(f".{os.getpid()}.tmp")
    try:
        draft.write_text(json.dumps(with_nulls, indent=1) + "\n", "utf-8")
        return draft.replace(path)
    except OSError as error:  # a full disk names no file
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def load(folder: str | Path) -> dict[str, Any]:
    """Read the results.json in a folder."""
    path = Path(folder, "results.json")
    if Path(folder).is_file():
        raise InputError(f"{folder} is a file: give the folder that holds results.json")
    if not path.exists():
        raise InputError(f"{path} does not exist: run an experiment first, or name its folder with --out")
    try:
        results = json.loads(path.read_text("utf-8-sig"))
        is_whole = "format" in results and "rows" in results and "command" in results["config"]
    except (ValueError, KeyError, TypeError):
        is_whole = False
    if not is_whole:
        raise InputError(f"{path} is damaged: run its experiment again")
    if results["format"] != _FORMAT:
        raise InputError(f"{path} has format {results['format']}: upgrade collabgap to read it")
    return results


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Aligned columns. An empty row is a blank line."""
    cells = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(len(row[i]) for row in cells if row) for i in range(len(header))]
    lines = ["  ".join(map(str.ljust, row, widths)) for row in cells]
    return "\n".join(line.rstrip() for line in lines)


def printable(text: str) -> str:
    """Replace control characters, so that text from a file or a model cannot steer the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def bar(share: float, width: int = 20) -> str:
    filled = round(share * width)
    return "█" * filled + "·" * (width - filled)


def estimate(value: float, interval: Sequence[float], form: str = ".3f") -> str:
    return f"{value:{form}} [{interval[0]:{form}}, {interval[1]:{form}}]"


def duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.0f} s"


class Progress:
    """Progress with time left, on standard error. `later` counts the work that follows this stage.

    In a terminal one line is redrawn. In a log, a line is added every half minute.
    """

    def __init__(self, label: str, total: int, done: int = 0, later: int = 0) -> None:
        self._label = label
        self._total = total
        self._done_before = done
        self._later = later
        self._in_terminal = sys.stderr.isatty()
        self._started = time.monotonic()
        self._last_shown = -math.inf

    def __enter__(self) -> Progress:
        return self

    def update(self, done: int, note: str = "") -> None:
        now = time.monotonic()
        pause = 0.2 if self._in_terminal else 30
        is_due = now - self._started > 1 and now - self._last_shown > pause
        if not is_due or not self._done_before < done < self._total:
            return
        seconds_each = (now - self._started) / (done - self._done_before)
        left = seconds_each * (self._total - done + self._later)
        parts = [f"{done:,} of {self._total:,}", note, f"about {duration(left)} left"]
        line = f"{self._label}: {', '.join(filter(None, parts))}"
        if self._in_terminal:
            print(f"\r{line:<79}", end="", file=sys.stderr, flush=True)
        else:
            print(line, file=sys.stderr, flush=True)
        self._last_shown = now

    def __exit__(self, *error: object) -> None:
        if self._in_terminal and self._last_shown > -math.inf:
            print(f"\r{'':<79}\r", end="", file=sys.stderr, flush=True)
