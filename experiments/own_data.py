"""Ours: a user's own transcripts. Measure the bias, compare the repairs, and fit, extend or apply calibrators."""

from __future__ import annotations

import shlex
from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

import calibrate
import collabgap
import report
import transcripts
from experiments import output, rows, tables
from experiments.arms import PAPER_CALIBRATOR, calibrator_title
from experiments.randomness import stream
from experiments.rows import Row
from report import InputError
from transcripts import Transcript

NAMES = {"none": "raw", "self": "self", "conv": "conv", "saved": "calibrated"}
SCORES = ("accuracy", "squared_loss", "log_loss")
FEW = 30  # independent groups, below which the intervals themselves cannot be trusted

Results = dict[str, Any]


def run(args: Namespace) -> Results:
    log = transcripts.read(args.file, group=args.group or None, skip_bad_rows=args.skip_bad_rows)
    results: Results = {
        "actions": log.actions,
        "rounds": int(log.round.max()),
        "group_column": log.group_column,
        "bad_rows": log.bad_rows,
        "later_rows": log.later_rows,
        "rows": [],
        "bias": [],
        "differences": [],
    }
    check_output(args, Path(args.out, "results.json"))
    if args.apply:
        apply(args, log, results)
    else:
        fit_rounds(args, log, results)
    return results


def fit_rounds(args: Namespace, log: Transcript, results: Results) -> None:
    """Score and fit each round. With --extend, the rounds in that file are kept, and only the next is fitted."""
    written = check_output(args, Path(args.out, "calibrators.json"))
    deployable = check_output(args, Path(args.out, "deploy.json"))
    kept = calibrate.load(args.extend) if args.extend else []
    for calibrator in kept:
        column_order(calibrator, log, args.file, args.extend)
    if len(kept) >= log.round.max():
        raise InputError(
            f"{args.extend} holds {len(kept)} rounds, and {args.file} has no round {len(kept) + 1}: "
            "extend the file that you deployed (deploy.json), on a log with one more round"
        )
    first = len(kept) + 1
    last = first if args.extend else log.round.max()

    calibrators = list(kept)
    with report.Progress("calibrating round", last, len(kept)) as progress:
        for k in range(first, last + 1):
            labelled = labelled_rows(log, k)
            groups = len(np.unique(log.group[labelled]))
            if groups < 2 and k == first:
                raise InputError(
                    f"{args.file}: round {k} has labels for {groups} independent groups of rows: "
                    "label 2 or more, or use --apply"
                )
            if groups < 2:  # the last rounds of a few long conversations
                break
            forecasts = {"none": log.p[labelled], "self": cross_validated(args, log, labelled, uses_prev=False)}
            if k > 1:
                forecasts["conv"] = cross_validated(args, log, labelled, uses_prev=True)
            add_scores(results, log, k, labelled, forecasts)
            calibrators.append(fit(args, log, labelled, uses_prev=k > 1))
            progress.update(k)
    if kept:
        results["log_looks_raw"] = improves(kept[-1], log, len(kept), args.file, args.extend)

    # A calibrator holds only if its speaker will hear what it heard in this log. Deploying the first new
    # one changes what the later speakers hear.
    files = {written: calibrators, deployable: calibrators[:first]}
    if results.get("log_looks_raw"):  # what is deployed must not be replaced by a fit on the wrong log
        written = deployable = check_output(args, Path(args.out, "doubtful.json"))
        files = {written: calibrators}
    for path, content in files.items():
        with output.replacing(path) as draft:
            calibrate.save(draft, content)
    results |= {"written": str(written), "deploy": str(deployable), "deployable": first, "fitted": len(calibrators)}


def fit(args: Namespace, log: Transcript, chosen: np.ndarray, uses_prev: bool) -> calibrate.Calibrator:
    calibrator = calibrate.Calibrator(plain=args.calibrator in PAPER_CALIBRATOR, seed=args.seed, actions=log.actions)
    prev = log.p[chosen - 1] if uses_prev else None  # the message before a row is the row above it
    return calibrator.fit(log.p[chosen], log.label[chosen], prev, groups=log.group[chosen])


def cross_validated(args: Namespace, log: Transcript, chosen: np.ndarray, uses_prev: bool) -> np.ndarray:
    """Each row's forecast by a calibrator that saw no row of its group."""
    ids, group = np.unique(log.group[chosen], return_inverse=True)
    fold = stream(args.seed, "folds").permutation(len(ids))[group] % args.folds
    forecast = np.empty((len(chosen), len(log.actions)))
    for number in np.unique(fold):
        held_out = fold == number
        calibrator = fit(args, log, chosen[~held_out], uses_prev)
        forecast[held_out] = predict(calibrator, log, chosen[held_out], args.file, "")
    return forecast


def apply(args: Namespace, log: Transcript, results: Results) -> None:
    """Write a copy of the log with calibrated probabilities, and score them where there are labels."""
    suffix = ".jsonl" if transcripts.is_json_lines(args.file) else ".csv"
    written = check_output(args, Path(args.out, f"calibrated{suffix}"))
    calibrators = calibrate.load(args.apply)
    if log.round.max() > len(calibrators):
        raise InputError(
            f"{args.file} has {log.round.max()} rounds, and {args.apply} only {len(calibrators)}: fit on longer ones"
        )
    calibrated = np.empty_like(log.p)
    for k in range(1, log.round.max() + 1):
        in_round = np.flatnonzero(log.round == k)
        calibrated[in_round] = predict(calibrators[k - 1], log, in_round, args.file, args.apply)
        if len(labelled := labelled_rows(log, k)):
            add_scores(results, log, k, labelled, {"none": log.p[labelled], "saved": calibrated[labelled]})
    with output.replacing(written) as draft:
        transcripts.rewrite(args.file, draft, log, calibrated)
    results["written"] = str(written)


def predict(
    calibrator: calibrate.Calibrator, log: Transcript, chosen: np.ndarray, file: str, source: str
) -> np.ndarray:
    """The calibrated forecasts for these rows of one round, in the log's order of the actions."""
    order = column_order(calibrator, log, file, source)
    if calibrator.uses_prev and log.round[chosen[0]] == 1:
        raise InputError(f"the first calibrator in {source} needs a previous message: give one for each round")
    prev = log.p[chosen - 1][:, order] if calibrator.uses_prev else None
    return calibrator.predict(log.p[chosen][:, order], prev)[:, np.argsort(order)]


def column_order(calibrator: calibrate.Calibrator, log: Transcript, file: str, source: str) -> list[int]:
    """The log's column for each of the calibrator's actions."""
    actions = [action.casefold() for action in calibrator.actions or log.actions]
    if sorted(actions) != sorted(log.actions):
        raise InputError(f"{file} has the actions {', '.join(log.actions)}: {source} needs {', '.join(actions)}")
    return [log.actions.index(action) for action in actions]


def improves(calibrator: calibrate.Calibrator, log: Transcript, k: int, file: str, source: str) -> bool:
    """Whether the calibrator clearly improves round k of the log, as it would if it had never been deployed."""
    labelled = labelled_rows(log, k)
    if len(np.unique(log.group[labelled])) < FEW:
        return False
    y = log.label[labelled]
    before = collabgap.scores(log.p[labelled], y)["log_loss"]
    after = collabgap.scores(predict(calibrator, log, labelled, file, source), y)["log_loss"]
    _, high = collabgap.interval(after - before, groups=log.group[labelled])
    return high < -0.005


def labelled_rows(log: Transcript, k: int) -> np.ndarray:
    return np.flatnonzero((log.round == k) & (log.label >= 0))


def check_output(args: Namespace, path: Path) -> Path:
    if path.exists() and path.samefile(args.file):
        raise InputError(f"{args.file} is the input, and would be overwritten: choose another --out")
    return path


def add_scores(results: Results, log: Transcript, k: int, chosen: np.ndarray, forecasts: dict[str, np.ndarray]) -> None:
    """Round k's bias, each method's scores, and their paired differences. Intervals resample whole groups."""
    y = log.label[chosen]
    prev = log.p[chosen - 1] if k > 1 else None
    groups = log.group[chosen]
    counts = {"round": k, "messages": len(chosen), "groups": len(np.unique(groups))}
    results["bias"].append({"round": k} | rows.bias(log.p[chosen], y, prev, groups))
    log_losses: dict[str, np.ndarray] = {}
    for name, p in forecasts.items():
        scores = collabgap.scores(p, y)
        row: Row = {"calibrate": name} | counts | rows.losses(p, y, prev)
        for score in SCORES:
            row[f"{score}_ci"] = collabgap.interval(scores[score], groups=groups)
        margin = 1.645 * loss_deviation(p, y, prev, groups)
        row["calibration_loss_ci"] = (max(row["calibration_loss"] - margin, 0), row["calibration_loss"] + margin)
        results["rows"].append(row)

        for other, other_loss in log_losses.items():
            change = scores["log_loss"] - other_loss
            low, high = collabgap.interval(change, groups=groups)
            is_clear = counts["groups"] >= FEW and not low <= 0 <= high
            paired = {"round": k, "arm": name, "minus": other, "log_loss": change.mean(), "log_loss_ci": (low, high)}
            results["differences"].append(paired | {"clear": is_clear})
        log_losses[name] = scores["log_loss"]


def loss_deviation(p: np.ndarray, y: np.ndarray, prev: np.ndarray | None, groups: np.ndarray) -> float:
    """The calibration loss's bootstrap deviation. Its quantiles would not do, as resampling inflates the loss."""
    ids, group = np.unique(groups, return_inverse=True)
    drawn = min(len(ids), 10_000)  # a larger sample's deviation follows by scaling
    rng = np.random.default_rng(0)
    losses = []
    for _ in range(30):
        times = np.bincount(rng.integers(len(ids), size=drawn), minlength=len(ids))
        sample = np.repeat(np.arange(len(p)), times[group])
        losses.append(calibrate.calibration_loss(p[sample], y[sample], None if prev is None else prev[sample]))
    return float(np.std(losses, ddof=1) * (drawn / len(ids)) ** 0.5)


def describe(args: Namespace, results: Results) -> str:
    method = f"Calibrator: {calibrator_title(args.calibrator)}, cross-validated in {args.folds} folds."
    if args.apply:
        method = f"Calibrated by {args.apply}."
    lines = [f"{args.file}: actions {', '.join(results['actions'])}. {method} Brackets are 90% intervals."]
    if column := results["group_column"]:
        lines.append(f"Taken as independent: the values of column {column}. Rows that share one stay together.")
    else:
        lines.append(
            "Taken as independent: conversations. If several share a question or a person, use --group COLUMN."
        )
    if results["bad_rows"]:
        later = f"{results['later_rows']:,} later rounds of their conversations"
        lines.append(f"Skipped {results['bad_rows']:,} bad rows, and {later}.")
    lines = [report.printable(line) for line in lines]
    for bias, words in zip(results["bias"], tables.bias_lines(results["bias"]), strict=True):
        lines += ["", *describe_round(results, bias["round"], words)]
    if args.apply:
        return "\n".join([*lines, "", f"Wrote the calibrated transcript to {results['written']}"])
    return "\n".join([*lines, "", *next_steps(args, results)])


def describe_round(results: Results, k: int, bias_words: list[str]) -> list[str]:
    scored = [row for row in results["rows"] if row["round"] == k]
    groups = scored[0]["groups"]
    lines = [f"Round {k}: {scored[0]['messages']:,} labelled rows, in {groups:,} independent groups."]
    lines += [f"Bias: {bias_words[0]}.", *bias_words[1:]]
    cells = []
    for row in scored:
        estimates = [report.estimate(row[name], row[f"{name}_ci"]) for name in (*SCORES, "calibration_loss")]
        cells.append([NAMES[row["calibrate"]], *estimates, f"{row['calibration_floor']:.3f}"])
    lines.append(report.table(["", "accuracy", "squared loss", "log loss", "calibration loss", "floor"], cells))
    for row in results["differences"]:
        if row["round"] == k:
            change = report.estimate(row["log_loss"], row["log_loss_ci"], "+.3f")
            lines.append(f"log loss, {NAMES[row['arm']]} − {NAMES[row['minus']]}: {change}, {verdict(row, groups)}")
    return lines


def verdict(difference: Row, groups: int) -> str:
    if groups < FEW:
        return "too few rows to tell them apart"
    if not difference["clear"]:
        return "no clear change"
    return "better" if difference["log_loss"] < 0 else "worse"


def next_steps(args: Namespace, results: Results) -> list[str]:
    """What was written, what may be deployed, and the command for the next round."""
    safe = results["deployable"]
    if results.get("log_looks_raw"):
        return [
            f"Warning: round {safe - 1} of this log looks uncalibrated, so {args.extend} was not extended.",
            "Log again with that file deployed, and with what was sent in the p_ columns.",
            f"If this log was made so, deploy {results['deploy']}, which holds rounds 1 to {safe}.",
        ]
    lines = []
    if not args.extend and results["fitted"] < results["rounds"]:
        lines.append(f"Round {results['fitted'] + 1} has too few labelled rows: it and any later ones are left out.")
    rounds = "round 1" if safe == 1 else f"rounds 1 to {safe}"
    if results["fitted"] > safe:
        lines += [
            f"Wrote each round's calibrator to {results['written']}, for --apply to logs like this one.",
            "Warning: do not deploy that file. Only round 1's calibrator holds live: once it changes what round 2",
            "hears, the later ones no longer match their speakers, and can make forecasts much worse.",
        ]
    lines.append(f"Safe to deploy: {results['deploy']}, for {rounds}.")
    if safe < results["rounds"]:
        command = ["python", "train.py", "calibrate", "NEW.csv", "--extend", results["deploy"], "--out", args.out]
        if args.group:
            command += ["--group", args.group]
        if args.calibrator in PAPER_CALIBRATOR:
            command += ["--calibrator", "paper"]
        lines += [f"To fit round {safe + 1}, deploy it, log what is sent as NEW.csv, and run:"]
        lines += [report.printable(f"    {shlex.join(command)}")]
    else:
        lines.append("It covers every round of this log, so there is nothing more to fit.")
    return lines
