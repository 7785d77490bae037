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


def save(folder: str | Path, results: dict[str, Any]) -> Path:
    """Write results.json in one step. A number that is not finite becomes null, as JSON has no other."""
    path = Path(folder, "results.json")
    plain = json.loads(json.dumps({"format": _FORMAT, **results}), parse_constant=lambda name: None)
    draft = path.with_suffix(f".{os.getpid()}.tmp")
    draft.write_text(json.dumps(plain, indent=1) + "\n", "utf-8")
    return draft.replace(path)


def load(folder: str | Path) -> dict[str, Any]:
    path = Path(folder, "results.json")
    if Path(folder).is_file():
        raise ValueError(f"{folder} is a file: give the folder that holds results.json")
    if not path.exists():
        raise ValueError(f"{path} does not exist: run an experiment first, or name its folder with --out")
    try:
        results = json.loads(path.read_text("utf-8-sig"))
        version, _, _ = results["format"], results["config"]["command"], results["rows"]
    except (ValueError, KeyError, TypeError):
        raise ValueError(f"{path} is damaged: run its experiment again") from None
    if version != _FORMAT:
        raise ValueError(f"{path} has format {version}: upgrade collabgap to read it")
    return results


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Aligned columns. An empty row is a blank line."""
    cells = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(len(row[i]) for row in cells if row) for i in range(len(header))]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def printable(text: str) -> str:
    """Text from a file or a model cannot steer the terminal."""
    return "".join(c if c.isprintable() else " " for c in text)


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
    """Progress with time left, on standard error. `later` counts the work that follows this stage."""

    def __init__(self, label: str, total: int, done: int = 0, later: int = 0) -> None:
        self._label, self._total, self._first, self._later = label, total, done, later
        self._live, self._start, self._shown = sys.stderr.isatty(), time.monotonic(), -math.inf

    def __enter__(self) -> Progress:
        return self

    def update(self, done: int) -> None:
        now = time.monotonic()
        due = now - self._start > 1 and now - self._shown > (0.2 if self._live else 30)
        if due and self._first < done < self._total:
            left = (now - self._start) / (done - self._first) * (self._total - done + self._later)
            line = f"{self._label}: {done:,} of {self._total:,}, about {duration(left)} left"
            print(f"\r{line:<79}" if self._live else f"{line}\n", end="", file=sys.stderr, flush=True)
            self._shown = now

    def __exit__(self, *error: object) -> None:
        if self._live and self._shown > -math.inf:
            print(f"\r{'':<79}\r", end="", file=sys.stderr, flush=True)
