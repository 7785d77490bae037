"""What a run leaves behind: its folder, and its results.json.

A run writes its files into OUT/.new, ending with results.json, which lists them. Only then are the files moved into
OUT. Any file that they replace is first copied to OUT/old/TIME. So a run that stops leaves the earlier run intact.
"""

from __future__ import annotations

import filecmp
import hashlib
import json
import os
import shutil
import sqlite3
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, fields
from datetime import datetime
from pathlib import Path
from typing import Any, TypeVar

import calibrate
from experiments.arms import Arm, Calibrators, Results, Row
from experiments.printing import say
from experiments.settings import InputError, is_first_process

Settings = TypeVar("Settings")

FORMAT = 1
DERIVED = ("figure.png", "reliability.png", "conversation.png", "*.partial.csv")  # a new run makes these outdated


# The folder


@contextmanager
def writing(out: str | Path) -> Iterator[Path]:
    """Lock the folder, and give a directory for new files. They move into the folder if the block ends normally."""
    folder = Path(out)
    if not is_first_process():
        with tempfile.TemporaryDirectory() as discarded:
            yield Path(discarded)
        return
    with locked(folder):
        tidy(folder)  # in case an earlier command was killed
        remove_temporary_files(folder / "models")
        remove_temporary_files(folder / "calibrators")
        new = folder / ".new"
        new.mkdir()
        try:
            yield new
            publish(new)
        except OSError as error:  # the error for a full disk has no file name, so add the folder's
            raise OSError(error.errno, error.strerror or str(error), error.filename or str(folder)) from None
        finally:
            tidy(folder)  # so that even Ctrl-C never leaves a mixture of two runs


def tidy(folder: Path) -> None:
    """Move a finished run's files into the folder, and delete the files of an unfinished run."""
    new = folder / ".new"
    try:
        move_in(folder)
        if is_finished(new):
            publish(new)
    except OSError as error:
        kept = new if new.exists() else folder / ".ready"
        raise InputError(
            f"the files in {folder} cannot be replaced ({error}). The new files are kept in {kept}. "
            f"Close any program that uses the old files, and then run: python train.py plot --out {folder}"
        ) from None
    shutil.rmtree(new, ignore_errors=True)


def remove_temporary_files(folder: Path) -> None:
    """Remove the half-written models and calibrators that killed runs have left in a folder."""
    if not is_first_process():
        return
    for path in [*folder.glob("round[0-9]*-*.tmp"), *folder.glob("*.json.[0-9]*.tmp")]:
        with suppress(OSError):
            path.unlink()


def is_finished(folder: Path) -> bool:
    try:
        load(folder)
    except InputError:
        return False
    return True


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Lock the folder. We use SQLite's lock, because it works on every system and is released when its process ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = sqlite3.connect(folder / "run.lock", timeout=0, isolation_level=None)
    except (OSError, sqlite3.Error) as error:
        raise InputError(f"this run cannot write to {folder} ({error}). Choose another --out.") from None
    with closing(lock):
        try:
            lock.execute("PRAGMA journal_mode = OFF")
            lock.execute("BEGIN EXCLUSIVE")
        except sqlite3.Error as error:
            causes = f"another run is using {folder}, or its file system has no locks"
            raise InputError(f"{causes} ({error}). Wait for the other run to end, or choose another --out.") from None
        yield


def publish(new: Path) -> None:
    """Back up the files that will be replaced, and then move the new files into the folder."""
    folder = new.parent
    replaced = {path.name for path in new.iterdir()} | outdated(new)
    earlier = [folder / name for name in replaced if (folder / name).is_file()]
    old = folder / "old" / datetime.now().strftime("%Y-%m-%d-%H%M%S-%f")
    is_change = not all(is_same(path, new / path.name) for path in earlier)
    if is_change:
        old.mkdir(parents=True)
        for path in earlier:
            shutil.copyfile(path, old / path.name)  # copy only the contents, as some mounts refuse to set times
    new.rename(folder / ".ready")  # if this process stops after the rename, the next command completes the move
    move_in(folder)
    if is_change:
        say(f"The files that were replaced are kept in {old}.")


def move_in(folder: Path) -> None:
    ready = folder / ".ready"
    if not ready.exists():
        return
    results = ready / "results.json"
    if results.exists():
        new = load(ready)
        # Never delete a calibrator file, which may be in use, or the user's input file.
        for name in outdated(ready) - set(new["files"]):
            path = folder / name
            if path.suffix != ".json" and path.resolve() != Path(new["config"].get("file", "")).resolve():
                path.unlink(missing_ok=True)
    for path in sorted(ready.iterdir(), key=lambda path: path == results):  # results.json goes last
        path.replace(folder / path.name)
    ready.rmdir()


def outdated(new: Path) -> set[str]:
    """Name the earlier run's files if the new files are a whole run. A new figure alone makes nothing outdated."""
    if not (new / "results.json").exists():
        return set()
    names = {path.name for pattern in DERIVED for path in new.parent.glob(pattern)}
    with suppress(InputError):  # there may be no earlier run
        names |= {Path(name).name for name in load(new.parent)["files"]}
    return names


def is_same(path: Path, other: Path) -> bool:
    return other.exists() and filecmp.cmp(path, other, shallow=False)


def home(out: str | Path) -> Path:
    """Find the folder that holds a run's models and replies. These stay in OUT when the run moves to OUT/old/TIME."""
    folder = Path(out).resolve()
    is_set_aside = folder.parent.name == "old" and (folder.parent.parent / "results.json").exists()
    return folder.parent.parent if is_set_aside else Path(out)


def relative(path: str | Path, folder: str | Path) -> str:
    """Make a path relative to a run's folder, so that the two can be moved together."""
    with suppress(ValueError):  # on Windows, they may be on different drives
        return Path(os.path.relpath(Path(path).resolve(), Path(folder).resolve())).as_posix()
    return str(Path(path).resolve())


# results.json


def save(new: Path, results: Results) -> None:
    """Write results.json, which lists the files beside it. JSON has no infinity or NaN, so those become null."""
    files = sorted(path.name for path in new.iterdir())
    text = json.dumps({"format": FORMAT, **results, "files": files})
    with_nulls = json.loads(text, parse_constant=lambda name: None)
    (new / "results.json").write_text(json.dumps(with_nulls, indent=1) + "\n", "utf-8")


def load(folder: str | Path) -> Results:
    """Read the results.json in a folder. A file from an earlier release is converted to the current form."""
    path = Path(folder, "results.json")
    if not path.exists():
        raise InputError(f"{path} does not exist. Either run an experiment first, or name a run's folder with --out.")
    try:
        results = json.loads(path.read_text("utf-8-sig"))
        is_whole = "format" in results and "rows" in results and "command" in results["config"]
    except (ValueError, KeyError, TypeError):
        is_whole = False
    if not is_whole:
        raise InputError(f"{path} is damaged. Run its experiment again.")
    if results["format"] != FORMAT:
        raise InputError(f"{path} has format {results['format']}, which this release cannot read. Upgrade collabgap.")
    if "files" not in results:
        from experiments import migrate

        return migrate.results(results, home(folder))
    return results


def config(command: str, settings: Any) -> dict[str, Any]:
    """Return the settings as results.json stores them. A single seed is stored as a number."""
    stored = {name: value for name, value in vars(settings).items() if not callable(value)}
    if isinstance(stored.get("seed"), tuple) and len(settings.seed) == 1:
        stored["seed"] = settings.seed[0]
    return json.loads(json.dumps({"command": command} | stored))


def stored_settings(kind: type[Settings], results: Results, **changes: Any) -> Settings:
    """Rebuild the settings of a finished run from its results. Settings that no longer exist are left out."""
    known = {field.name for field in fields(kind)}  # type: ignore[arg-type]
    stored = {}
    for name, value in results["config"].items():
        if name in known:
            stored[name] = tuple(value) if isinstance(value, list) else value
    if isinstance(stored["seed"], int):
        stored["seed"] = (stored["seed"],)
    return kind(**stored | changes)


# A maze run saves its calibrators, so that the show command need not play thousands of mazes to fit them again.


def save_calibrators(calibrators: Calibrators, out: str) -> list[Row]:
    """Save the calibrators, and list their files. A name includes a hash of the contents, so no file is replaced."""
    rows = []
    for arm, rounds in calibrators.items():
        contents = json.dumps([calibrate._entry(calibrator) for calibrator in rounds])
        file = f"calibrators/{arm.slug}-{hashlib.sha256(contents.encode()).hexdigest()[:12]}.json"
        if is_first_process():
            Path(out, file).parent.mkdir(exist_ok=True)
            calibrate.save(Path(out, file), rounds)
        rows.append(asdict(arm) | {"file": file})
    return rows


def load_calibrators(results: Results, out: str, seed: int) -> Calibrators:
    """Load whichever of a run's calibrators can be read. A run from before release 3.1 saved no calibrators."""
    calibrators: Calibrators = {}
    for row in results.get("calibrators", []):
        if row["seed"] == seed:
            with suppress(OSError, calibrate.FileError):
                calibrators[Arm.of(row)] = calibrate.load(home(out) / row["file"])
    return calibrators


# Several seeds


def over_seeds(seeds: Sequence[int], run: Callable[[int], Results]) -> Results:
    """Call run(seed) for each seed, and join the lists of rows. Every row records its seed."""
    results: Results = {}
    for seed in seeds:
        if len(seeds) > 1:
            say(f"Running seed {seed}.")
        for name, value in run(seed).items():
            if isinstance(value, list):
                value = results.get(name, []) + [row | {"seed": seed} for row in value]
            results[name] = value
    return results


def seeded_name(name: str, seed: int, seeds: Sequence[int]) -> str:
    return f"{name}-seed{seed}" if len(seeds) > 1 else name
