"""The folder of a run. One rule: a command replaces only what the same experiment wrote.

Anything else that is in its way is set aside under a number: results.json becomes results.1.json. Figures and
transcripts belong to the results.json beside them, and go with it. A ledger in the folder records which experiment
wrote each of them, with a hash that shows whether it is still that file.
"""

from __future__ import annotations

import filecmp
import hashlib
import itertools
import json
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import report
from experiments.configs import Config, same_experiment
from experiments.output import say
from report import InputError

LEDGER = ".written.json"
LEGACY_FIGURES = ["figure.png", "reliability.png", "conversation.png"]  # versions 1.0 and 1.1 kept no ledger


def prepare(folder: str) -> None:
    """Find out before the work whether its results can be written."""
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write to {folder} ({error.strerror}): choose another --out") from None


def save_results(folder: Path, results: dict[str, Any]) -> Path:
    set_aside(other_run(folder, results["config"]))
    return report.save(folder, results | {"started_in": way_back(folder)})


@contextmanager
def writing(path: Path, config: Config) -> Iterator[Path]:
    """Gives a draft to write a figure or a transcript to. It then becomes this experiment's file `path`."""
    with drafting(path) as draft:
        yield draft
        other = other_run(path.parent, config)
        if path in other:
            set_aside(other)
        elif not was_written_by(path, config):
            set_aside_if_different(path, draft)
    entry = {"config": config, "sha256": digest(path)}
    files = ledger(path.parent) | {path.name: entry}
    with drafting(path.with_name(LEDGER)) as draft:
        draft.write_text(json.dumps({"format": 1, "files": files}), "utf-8")


@contextmanager
def keeping_earlier(path: Path) -> Iterator[Path]:
    """As writing(), for a file that outlives its run, such as a calibrator. An earlier one is always set aside."""
    with drafting(path) as draft:
        yield draft
        set_aside_if_different(path, draft)


def remove(path: Path, config: Config) -> None:
    """Delete a file, if this experiment wrote it."""
    if was_written_by(path, config):
        path.unlink()


@contextmanager
def drafting(path: Path) -> Iterator[Path]:
    """Gives a draft that then takes the place of `path`. A failed write names `path`, and leaves nothing behind."""
    draft = path.with_name(f"draft-{os.getpid()}-{path.name}")
    try:
        yield draft
        draft.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


# Who wrote what


def other_run(folder: Path, config: Config) -> list[Path]:
    """A results.json that is not this experiment's, and the files that belong to it."""
    results = folder / "results.json"
    try:
        stored = report.load(folder)
    except InputError:  # there is none, or it is not ours
        return [results] if results.exists() else []
    if same_experiment(stored["config"], config):
        return []
    files = [path for path in sorted(folder.iterdir()) if was_written_by(path, stored["config"])]
    if "started_in" not in stored:  # a run of version 1.0 or 1.1, which has no ledger
        files = list(dict.fromkeys(files + [folder / name for name in LEGACY_FIGURES if (folder / name).exists()]))
    this_input = Path(config.get("file", "")).resolve()  # a transcript that is being calibrated stays in its place
    return [results, *(path for path in files if path.resolve() != this_input)]


def was_written_by(path: Path, config: Config) -> bool:
    """Whether this experiment wrote the file, and nobody has changed it since."""
    entry = ledger(path.parent).get(path.name)
    if not entry or not path.exists():
        return False
    return same_experiment(entry["config"], config) and digest(path) == entry["sha256"]


def ledger(folder: Path) -> dict[str, Any]:
    """Without a readable ledger no file is known to be ours, so none is replaced."""
    try:
        return json.loads((folder / LEDGER).read_text("utf-8"))["files"]
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return {}


def digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def set_aside_if_different(path: Path, draft: Path) -> None:
    if path.exists() and not filecmp.cmp(path, draft, shallow=False):
        set_aside([path])


def set_aside(paths: Sequence[Path]) -> None:
    """Rename the files, with the first number that is free for all of them."""
    if not paths:
        return
    for number in itertools.count(1):
        targets = [path.with_suffix(f".{number}{path.suffix}") for path in paths]
        if not any(target.exists() for target in targets):
            break
    for path, target in zip(paths, targets, strict=True):
        path.rename(target)
    others = f", with {', '.join(target.name for target in targets[1:])}" if targets[1:] else ""
    say(f"The earlier {paths[0]} is kept as {targets[0]}{others}.")


# Names and paths


def seeded_name(name: str, seed: int, seeds: Sequence[int]) -> str:
    return f"{name}-seed{seed}" if len(seeds) > 1 else name


def way_back(folder: str | Path) -> str:
    """The path from a run's folder to the current directory, against which its flags' relative paths were meant."""
    try:
        return os.path.relpath(Path.cwd().resolve(), Path(folder).resolve())
    except ValueError:  # on Windows, they are on different drives
        return str(Path.cwd())


def located(path: str, folder: str, results: dict[str, Any]) -> str:
    """A path among a stored run's flags, as seen from here. Failing that, the path as it was typed."""
    started_in = results.get("started_in") or way_back(results["config"].get("out", folder))
    found = Path(folder, started_in, path)
    return str(found.resolve()) if path and found.exists() else path
