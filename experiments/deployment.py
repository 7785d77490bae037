"""Ours: the two calibrator files of the calibrate command, and what each may be used for.

calibrators.json  has every round. Each was fitted on raw previous messages, so --apply can use it on raw logs.
deploy.json       is for live use. A repair changes what later speakers hear, so this file ends with the first
                  repaired round. --extend adds one more round, from a log that was made with the file in use.
"""

from __future__ import annotations

import filecmp
import json
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

import calibrate
from experiments import log_files, log_scores
from experiments.arms import Fitted, Results
from experiments.log_scores import LEAST_GROUPS, Examples
from experiments.settings import InputError
from experiments.transcripts import Transcript

Round = calibrate._Round  # one calibrator, or one for each speaker


class Stored:
    """The calibrators in the file that --apply or --extend names. It is read once, because it may be a pipe."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.contents = self.path.read_bytes()
        try:
            self.rounds = calibrate._parsed(self.contents, path)
        except ValueError as error:
            raise InputError(str(error)) from None
        if not self.rounds or self.rounds[0].uses_prev:
            raise InputError(
                f"{path} does not start with a calibrator for round 1, which has no previous message. "
                "Save one calibrator for each round."
            )
        self.notes = json.loads(self.contents)  # the command adds a few keys to what calibrate.save writes
        self.speakers = self.notes.get("speakers", [list(getattr(each, "speakers", [""])) for each in self.rounds])

    @property
    def actions(self) -> list[str]:
        return actions_of(self.rounds[0])

    def is_deployment(self) -> bool:
        """False for what a first fit leaves if it finds no repair: one round, which passes reports on as they are."""
        return len(self.rounds) > 1 or repairs(self.rounds[0])

    def is_same_as(self, path: Path) -> bool:
        return path.is_file() and path.read_bytes() == self.contents

    def was_extended(self) -> bool:
        """Say whether --extend wrote this file. A file from before release 3.2 does not record that.

        We assume that such a file was extended if it is a deploy.json. That matters only if it repairs two or more
        rounds, and only --extend could write such a deploy.json.
        """
        return self.notes.get("extended", self.is_same_as(self.path.with_name("deploy.json")))

    def order_of_actions(self, calibrator: Round, log: Transcript) -> list[int]:
        """The log's column for each of a calibrator's actions."""
        names = [log_files.action_name(action) for action in actions_of(calibrator)]
        in_log = [log_files.action_name(action) for action in log.actions]
        if sorted(names) != sorted(in_log):
            needed = log_files.listing([f"p_{action}" for action in actions_of(calibrator)])
            raise InputError(f"{self.path} needs the columns {needed}. Rename the log's columns, or fit on this log.")
        return [in_log.index(name) for name in names]

    def predict(self, k: int, log: Transcript, data: Examples) -> np.ndarray:
        """Round k's calibrated forecasts, with the actions in the log's order."""
        calibrator = self.rounds[k - 1]
        order = self.order_of_actions(calibrator, log)
        forecast = np.empty_like(data.p)
        for name, rows in log_scores.speakers_of(log, data).items():
            self.check_speaker(k, name)
            own = data.take(rows)
            prev = own.prev[:, order] if calibrator.uses_prev and own.prev is not None else None
            forecast[rows] = calibrator.predict(own.p[:, order], prev, speaker=name)
        return forecast[:, np.argsort(order)]

    def check_speaker(self, k: int, name: str) -> None:
        """A calibrator suits only its own speaker. A speaker without a name may use a round's only calibrator."""
        known = self.speakers[k - 1]
        is_unnamed = len(known) == 1 and "" in (name, known[0])
        if not is_unnamed and name.casefold() not in map(str.casefold, known):
            found = f"has the speaker {log_files.quoted(name)}" if name else "does not name its speakers"
            raise InputError(
                f"in round {k}, {self.path} was fitted for {log_files.listing(known)}, but the log {found}. "
                "Use the same names in the log's speaker column, or fit on this log."
            )


def members(calibrator: Round) -> list[Fitted]:
    return list(calibrator.speakers.values()) if isinstance(calibrator, calibrate._BySpeaker) else [calibrator]


def actions_of(calibrator: Round) -> list[str]:
    """A calibrator that was fitted without names has the actions 0, 1, 2 and so on."""
    return [str(action) for action in calibrator.actions or range(calibrate._count_actions(members(calibrator)[0]))]


def repairs(calibrator: Round) -> bool:
    """Whether it changes any speaker's reports."""
    reports = np.random.default_rng(0).dirichlet(np.ones(len(actions_of(calibrator))), 100)
    forecasts = (own.predict(reports, reports if own.uses_prev else None) for own in members(calibrator))
    return not all(np.allclose(forecast, reports, rtol=0, atol=1e-9) for forecast in forecasts)


def save(rounds: list[Round], extended: Stored | None, results: Results, out: str, new: Path) -> None:
    """Write the two files. An existing deployment changes only if --extend names that very file.

    This log may have been made with that deployment in use. A fit on it would then be wrong for raw reports.
    """
    deploy = Path(out, "deploy.json")
    fitted = new / "deploy.json"
    speakers, last = results["speakers_by_round"], results["deployable"]
    calibrate._write(fitted, rounds[:last], extended=extended is not None, speakers=speakers[:last])
    is_deployed = True
    if deploy.exists() and Stored(deploy).is_deployment():
        is_deployed = (extended and extended.is_same_as(deploy)) or filecmp.cmp(deploy, fitted, shallow=False)
    if not is_deployed:
        fitted.unlink()
    if not extended:
        calibrate._write(new / "calibrators.json", rounds, extended=False, speakers=speakers)
    results |= {"fitted": len(rounds), "deployed": is_deployed}
    results["log_looks_raw"] = False  # no key is ever removed from results.json
    results |= {"deploy": str(deploy), "written": str(deploy if extended else Path(out, "calibrators.json"))}


def check_log_was_made_with(deployed: Stored, log: Transcript, file: str) -> None:
    """--extend needs a log whose first rounds are the output of the deployed calibrators."""
    if len(deployed.rounds) >= log.round.max():
        raise InputError(
            f"{file} has no round {len(deployed.rounds) + 1} to add to {deployed.path}. "
            "Give --extend the file that you deploy, and a log with more rounds than that file."
        )
    for k in range(1, len(deployed.rounds) + 1):
        data = log_scores.examples(log, k).labelled()
        if data.count_groups() < LEAST_GROUPS:
            raise InputError(
                f"{file} has too few labels in round {k} to check that it was made with {deployed.path} in use. "
                f"Fill the column label in that round, for {LEAST_GROUPS} or more groups."
            )
        again = deployed.predict(k, log, data)
        by_speaker = log_scores.speakers_of(log, data).values()
        parts = [np.arange(len(again)), *by_speaker] if len(by_speaker) > 1 else by_speaker
        if any(log_scores.is_gain(log_scores.difference(data.take(rows), again[rows], data.p[rows])) for rows in parts):
            raise InputError(
                f"{file} looks uncalibrated in round {k}, because {deployed.path} still improves it. Log the messages "
                "as they are sent with that file in use. If you did, then its calibrators no longer suit the speakers, "
                "so fit new ones in another --out."
            )


def apply(stored: Stored, log: Transcript, file: str, results: Results) -> np.ndarray:
    """Every row's calibrated probabilities. They are scored where there are labels."""
    if log.is_calibrated:
        raise InputError(
            f"{file} is calibrated already, because its p_ columns differ from its raw_p_ columns. "
            "Apply the calibrators to the original log."
        )
    used = stored.rounds[: log.round.max()]
    if stored.was_extended() and sum(map(repairs, used)) > 1:
        raise InputError(
            f"{stored.path} was extended for live use, so its later rounds expect calibrated previous messages. "
            "For a raw log, use the calibrators.json of a fit without --extend."
        )
    results["fitted"] = len(used)
    calibrated = log.p.copy()
    for k in range(1, len(used) + 1):
        data = log_scores.examples(log, k)
        calibrated[data.rows] = stored.predict(k, log, data)
        data = data.labelled()
        if not len(data.p):
            continue
        verdicts = log_scores.add_round(results, log, k, data, {"none": data.p, "saved": calibrated[data.rows]})
        for verdict in [*verdicts, results["verdicts"][-1]]:
            if log_scores.is_harm(verdict["change"]):
                whose = f" for {log_files.quoted(verdict['speaker'])}" if verdict["speaker"] else ""
                harm = verdict["change"]["log_loss"]
                raise InputError(
                    f"{stored.path} would raise the log loss of round {k}{whose} by {harm:.3f}. "
                    f"So {file} is calibrated already, or comes from other speakers. "
                    "Apply the calibrators to raw reports, or fit new ones on this log."
                )
    return calibrated


def write_calibrated(log: Transcript, p: np.ndarray, copy: IO[bytes], folder: Path) -> str:
    """Write the log's good rows, with the probabilities p and the raw ones beside them. It returns the file's name."""
    table = log_files.Table(copy)
    p_columns = [f"p_{action}" for action in log.actions]
    raw = "raw_"
    while any(raw + column in table.columns for column in p_columns):  # the file has raw numbers already
        raw += "raw_"
    message_at = np.full(log.line.max() + 1, -1, np.int32)  # by line
    message_at[log.line] = np.arange(len(p))

    def rows() -> Iterator[dict[str, Any]]:
        for line, cells, _ in table.rows():
            if line < len(message_at) and message_at[line] >= 0:
                message = message_at[line]
                new = dict(zip(p_columns, p[message].tolist(), strict=True))
                old = log.p[message].tolist() if table.has_answers else [cells[column] for column in p_columns]
                yield cells | new | {raw + column: value for column, value in zip(p_columns, old, strict=True)}

    if table.is_json:
        with open(folder / "calibrated.jsonl", "w", encoding="utf-8") as file:
            file.writelines(json.dumps(row) + "\n" for row in rows())
        return "calibrated.jsonl"
    header = list(dict.fromkeys([*table.columns, *p_columns, *(raw + column for column in p_columns)]))
    log_files.write(folder / "calibrated.csv", header, (map(row.get, header) for row in rows()))
    return "calibrated.csv"
