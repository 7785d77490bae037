"""Ours: the calibrators that are deployed, one for each round. deploy() states the rule for changing them."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

import calibrate
from experiments import folders
from report import InputError
from transcripts import Transcript


class Round(NamedTuple):
    calibrator: calibrate.Calibrator
    source: str | None  # a hash of the rows that it was fitted on. Version 1.1 and calibrate.save store none.


class UsedAlready(Exception):
    """The log is one that a deployed round came from, so nothing changes."""


def deploy(path: Path, earlier: Sequence[Round], new: Round) -> bool:
    """The rule: a deployment never goes backwards. Returns whether `path` now holds `earlier` and then `new`.

    One log adds one round, because deploying that round changes what the later speakers hear. So a file of several
    rounds took several logs to build, and gives way only to one that starts with all of its rounds. A file of one
    round is set aside. own_data.py makes `new` pass reports on as they are if its calibrator was found to do harm.
    """
    rounds = [*earlier, new]
    try:
        current = load(path) if path.exists() else []
    except calibrate.FileError:
        raise InputError(f"{path} may be deployed, and cannot be read: move it away, or choose another --out") from None
    starts_with_current = list(map(as_text, rounds[: len(current)])) == list(map(as_text, current))
    if len(current) > 1 and not starts_with_current:
        return False
    save(path, rounds)
    return True


def as_text(round: Round) -> str:
    """Text that is equal for equal calibrators."""
    return json.dumps(calibrate._entry(round.calibrator), sort_keys=True)


def check_is_new(log: Transcript, earlier: Sequence[Round], file: str, deployed: str) -> None:
    for k, round in enumerate(earlier, 1):
        if round.source == fingerprint(log, k):
            raise UsedAlready(
                f"Round {k} of {deployed} was fitted on {file} already, so nothing is changed. "
                f"To fit round {len(earlier) + 1}, deploy that file and log new conversations."
            )


def fingerprint(log: Transcript, k: int) -> str:
    """A hash of round k's labelled reports. The order of rows and columns, and the file's form, make no difference."""
    log = in_order(log, sorted(log.actions))
    chosen = (log.round == k) & (log.label >= 0)
    p = np.floor(log.p[chosen] * 1e4 + 1 / np.pi)  # four decimals, cut where no exported number lies
    rows = np.column_stack([log.label[chosen], p]).tolist()
    return hashlib.sha256(json.dumps(sorted(rows)).encode()).hexdigest()


def in_order(log: Transcript, actions: list[str]) -> Transcript:
    """The same log, with its actions in this order."""
    column = [log.actions.index(action) for action in actions]
    label = np.where(log.label >= 0, np.argsort(column)[log.label], -1)
    return replace(log, actions=actions, p=log.p[:, column], label=label)


def load(path: str | Path) -> list[Round]:
    calibrators = calibrate.load(path)
    entries = json.loads(Path(path).read_text("utf-8-sig"))["calibrators"]
    return [Round(calibrator, entry.get("source")) for calibrator, entry in zip(calibrators, entries, strict=True)]


def save(path: Path, rounds: Sequence[Round]) -> None:
    """calibrate.save's file, with each round's source beside its weights."""
    entries = [calibrate._entry(calibrator) | {"source": source} for calibrator, source in rounds]
    with folders.keeping_earlier(path) as draft:
        draft.write_text(json.dumps({"format": calibrate._FORMAT, "calibrators": entries}), "utf-8")
