"""The folder of a run: writing its results without losing another's, and reading the flags of a stored one."""

from __future__ import annotations

import filecmp
import importlib.util
import itertools
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import report
from report import InputError


def is_first_process() -> bool:
    """Under torchrun every process has the same results, and the first alone writes them."""
    return os.environ.get("RANK", "0") == "0"


def say(line: str) -> None:
    """A line of news on standard error. Standard output is for results."""
    if is_first_process():
        print(report.printable(line), file=sys.stderr, flush=True)


def prepare(folder: str) -> None:
    """Find out before the work whether its results can be written."""
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write to {folder} ({error.strerror}): choose another --out") from None


def save_results(folder: str, results: dict[str, Any]) -> Path:
    """Write results.json. Those of another command, or of another input file, are set aside first."""
    try:
        earlier = report.load(folder)["config"]
    except InputError:
        earlier = results["config"]
    if any(earlier.get(name) != results["config"].get(name) for name in ("command", "file")):
        set_aside(Path(folder, "results.json"))
    return report.save(folder, results)


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a draft to write, which then takes the place of `path`. An earlier file that differs is set aside."""
    draft = path.with_name(f"draft-{os.getpid()}-{path.name}")
    yield draft
    if path.exists() and not filecmp.cmp(path, draft, shallow=False):
        set_aside(path)
    draft.replace(path)


def set_aside(path: Path) -> None:
    names = (path.with_suffix(f".{number}{path.suffix}") for number in itertools.count(1))
    free = next(name for name in names if not name.exists())
    path.rename(free)
    say(f"The earlier {path} is kept as {free}.")


def seeded_name(name: str, seed: int, seeds: Sequence[int]) -> str:
    return f"{name}-seed{seed}" if len(seeds) > 1 else name


def can_draw() -> bool:
    if importlib.util.find_spec("matplotlib") is None:
        say("For figures: pip install matplotlib (the plot extra), then run the plot command.")
        return False
    return True


def draw_figures(folder: str) -> None:
    results = report.load(folder)
    if results["config"]["command"] != "claims" and can_draw():
        from experiments import figures

        for path in figures.draw(folder, results):
            say(f"Drew {path}.")


def released_values(encoding: str | None) -> dict[str, Any]:
    """The settings that version 1.0 had no flags for. A stored run that lacks one means this value."""
    return {
        "message_floor": 1e-6,
        "walker": "coordinates",
        "expansion": 4,
        "embedding_scale": 1.0,
        "favour_hard": encoding == "fast",
        "warm_up": 0,
        "final_rate": 0.0,
    }
