"""Ours: the calibrate command. It finds out whether calibration helps a user's own log, and fits the calibrators.

transcripts.py reads the log, log_scores.py judges a calibrator, deployment.py stores and applies the calibrators, and
log_report.py prints the result.
"""

from __future__ import annotations

import tempfile
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import numpy as np

import calibrate
from experiments import deployment, log_columns, log_scores, printing, transcripts
from experiments.arms import Fitted, Results
from experiments.deployment import Round, Stored
from experiments.log_scores import LEAST_GROUPS, Examples
from experiments.settings import SEEDS, InputError, Need, calibrator_setting, setting, stream
from experiments.transcripts import Transcript
from llm_replies import _ABOVE_CHANCE

FITTING = Need("a run without --apply", lambda run: not run.apply)


@dataclass(frozen=True)
class Settings:
    file: str = setting("The log, as a CSV or JSON Lines file with one row for each message.", "")
    group: str = setting(
        "A column such as a question's id. Rows that share a value in it are not treated as independent. "
        "They stay in one fold of the cross-validation, and the intervals resample them together. "
        "Use --group none if all conversations are independent.",
        "",
        metavar="COLUMN",
    )
    speaker: str = setting(
        "The column that says who sent each message, if it is not called speaker, agent or model. "
        "Use --speaker none to fit one calibrator for all speakers.",
        "",
        metavar="COLUMN",
    )
    skip_bad_rows: bool = setting("Leave out every conversation that has an unreadable row.", False)
    extend: str = setting(
        "Load this deploy.json, and add a calibrator for the next round. "
        "Record the log while your agents use this same deploy.json.",
        "",
        needs=FITTING,
        metavar="FILE",
    )
    apply: str = setting(
        "Correct the log with the calibrators that are saved in FILE, and write the result as a copy.",
        "",
        metavar="FILE",
    )
    folds: int = setting("The number of folds in the cross-validation.", 5, limits=(2, 100), needs=FITTING)
    calibrator: str = calibrator_setting("tuned", needs=FITTING)
    seed: int = setting("The random seed of the folds and the fits.", 0, limits=SEEDS, needs=FITTING)
    out: str = setting("The folder for the results and the calibrators.", "runs/calibrate", metavar="FOLDER")

    def checked(self) -> Self:
        outputs = ["calibrated.csv", "calibrated.jsonl"] if self.apply else ["deploy.json", "calibrators.json"]
        for path in [Path(self.out, name) for name in [*outputs, "results.json"]]:
            if path.exists() and path.samefile(self.file):
                raise InputError(f"{self.file} is the input, and it would be overwritten. Choose another --out.")
        return self


def run(settings: Settings, new: Path) -> Results:
    stored = Stored(settings.apply or settings.extend) if settings.apply or settings.extend else None
    with tempfile.TemporaryFile(dir=new) as copy:  # the system's folder for temporary files may be small
        log = transcripts.read(
            settings.file,
            group=settings.group,
            speaker=settings.speaker,
            skip_bad_rows=settings.skip_bad_rows,
            actions=stored.actions if stored else None,
            copy=copy,
        )
        results = about(log)
        if stored and settings.apply:
            calibrated = deployment.apply(stored, log, settings.file, results)
            results["written"] = str(Path(settings.out, deployment.write_calibrated(log, calibrated, copy, new)))
        else:
            rounds = fit_rounds(settings, log, stored, results)
            deployment.save(rounds, stored, results, settings.out, new)
    return results


def about(log: Transcript) -> Results:
    """The start of results.json: what was read, and an empty list for each kind of score."""
    at_chance = 0
    if isinstance(log.columns.reports, log_columns.Answers):
        at_chance = np.sum(abs(log.p.max(1) - 1 / len(log.actions) - _ABOVE_CHANCE) < 1e-12)
    results: Results = {
        "config": {"file_sha256": log.sha256},
        "actions": log.actions,
        "rounds": int(log.round.max()),
        "has_rounds": log.columns.has_rounds,
        "group_column": log.columns.group,
        "speaker_column": log.columns.speaker,
        "is_panel": log.is_panel,
        "is_calibrated": log.is_calibrated,
        "bad_rows": log.bad_rows,
        "later_rows": log.later_rows,
        "rows_at_chance": int(at_chance),
    }
    lists = ["rows", "bias", "differences", "verdicts", "panels", "passed_on"]
    lists += ["speakers", "unjudged_speakers", "speakers_by_round"]
    return results | {name: [] for name in lists}


def fit_rounds(settings: Settings, log: Transcript, deployed: Stored | None, results: Results) -> list[Round]:
    """A calibrator for each round. With --extend, the deployed rounds stay, and only the next one is fitted."""
    rounds: list[Round] = []
    last = results["rounds"]
    least_groups = 2
    if deployed:
        deployment.check_log_was_made_with(deployed, log, settings.file)
        rounds = list(deployed.rounds)
        results["speakers_by_round"] = list(deployed.speakers)
        log = log.in_order([log.actions[i] for i in deployed.order_of_actions(rounds[0], log)])  # one order for all
        log = replace(log, actions=deployed.actions)  # and one spelling
        results["actions"] = log.actions
        last = len(rounds) + 1
        least_groups = LEAST_GROUPS  # a round that joins a deployment stays there, so it must be judged
    first = len(rounds) + 1

    # The last rounds of a few long conversations may have too few labels, and then they get no calibrator.
    labelled = {k: log_scores.examples(log, k).labelled().count_groups() for k in range(first, last + 1)}
    last = max((k for k in labelled if labelled[k] >= least_groups), default=0)
    if not last:
        raise InputError(
            f"{settings.file} has too few labels to fit round {first}. "
            f"Fill the column label in {least_groups} or more groups."
        )
    to_fit = (first <= log.round) & (log.round <= last)
    speakers_in_rounds = len(np.unique((log.round * len(log.speakers) + log.speaker)[to_fit]))
    with printing.Progress("Fitting calibrators", speakers_in_rounds) as progress:
        for k in range(first, last + 1):
            rounds.append(fit_round(settings, log, k, results, progress))
    if deployed and results["unjudged_speakers"] and not results["speakers"]:
        raise InputError(
            f"no speaker in round {first} of {settings.file} has labels in {LEAST_GROUPS} or more groups. "
            "Add labels, or pool the speakers with --speaker none."
        )

    # The log shows what a speaker would hear live only up to the first round that is repaired.
    repaired = [k for k in range(first, len(rounds) + 1) if k not in results["passed_on"]]
    results["deployable"] = min(repaired, default=first)
    return rounds


def fit_round(settings: Settings, log: Transcript, k: int, results: Results, progress: printing.Progress) -> Round:
    """Round k's calibrator for each speaker. Unless cross-validation shows a clear gain, it changes no report."""
    data = log_scores.examples(log, k)
    names = list(log_scores.speakers_of(log, data))
    results["speakers_by_round"].append(names)
    data = data.labelled()
    least_groups = LEAST_GROUPS if len(names) > 1 else 2  # a lone speaker's scores are shown even if they are unsure
    by_speaker = log_scores.speakers_of(log, data).items()
    speakers = {name: rows for name, rows in by_speaker if data.take(rows).count_groups() >= least_groups}
    if len(names) > 1:
        results["unjudged_speakers"] += [{"round": k, "speaker": name} for name in names if name not in speakers]

    forecasts = {method: data.p.copy() for method in ["none", "self", "conv"] if method != "conv" or k > 1}
    for rows in speakers.values():
        own = data.take(rows)
        forecasts["self"][rows] = cross_validated(settings, own._replace(prev=None))
        if k > 1:
            forecasts["conv"][rows] = cross_validated(settings, own)
        progress.advance()
    verdicts = log_scores.add_round(results, log, k, data, forecasts) if len(data.p) else []

    calibrators: dict[str, Fitted] = dict.fromkeys(names, calibrate._identity(log.actions, uses_prev=k > 1))
    to_repair = [verdict["speaker"] or names[0] for verdict in verdicts if log_scores.is_gain(verdict["change"])]
    for name in to_repair:
        calibrators[name] = fit(settings, data.take(speakers[name]))
        calibrators[name].actions = log.actions
    if not to_repair:
        results["passed_on"].append(k)
    return calibrate._BySpeaker(calibrators) if len(names) > 1 else calibrators[names[0]]


def fit(settings: Settings, data: Examples) -> Fitted:
    if settings.calibrator == "paper":
        return calibrate.MLP(settings.seed).fit(data.p, data.y, data.prev)
    return calibrate.Calibrator(seed=settings.seed).fit(data.p, data.y, data.prev, groups=data.groups)


def cross_validated(settings: Settings, data: Examples) -> np.ndarray:
    """Each row's forecast, by a calibrator that saw no row of its group."""
    ids, group = np.unique(data.groups, return_inverse=True)
    fold = stream(settings.seed, "folds").permutation(len(ids))[group] % settings.folds
    forecast = np.empty_like(data.p)
    for number in np.unique(fold):
        calibrator = fit(settings, data.take(fold != number))
        held_out = data.take(fold == number)
        forecast[fold == number] = calibrator.predict(held_out.p, held_out.prev)
    return forecast
