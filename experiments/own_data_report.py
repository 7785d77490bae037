"""What the calibrate command prints: each round's scores, what was written, and what to do next."""

from __future__ import annotations

import shlex
from argparse import Namespace
from typing import Any

import report
from experiments import tables
from experiments.arms import PAPER_CALIBRATOR, calibrator_title
from experiments.rows import Row

NAMES = {"none": "raw", "self": "self", "conv": "conv", "saved": "calibrated"}
SCORES = ("accuracy", "squared_loss", "log_loss")
FEW = 30  # independent groups, below which the intervals themselves cannot be trusted

Results = dict[str, Any]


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
    groups = {row["round"]: row["groups"] for row in results["rows"]}
    thin = [k for k in groups if groups[k] < min(FEW, max(groups.values()) / 2)]  # those of a few long conversations
    for bias, words in zip(results["bias"], tables.bias_lines(results["bias"]), strict=True):
        if bias["round"] not in thin:
            lines += ["", *describe_round(results, bias["round"], words)]
    if thin:
        lines += ["", f"Too few rows to judge, with under {FEW} groups (results.json has them): {numbered(thin)}."]
    if args.apply:
        return "\n".join([*lines, "", f"Wrote the calibrated transcript to {results['written']}"])
    return "\n".join([*lines, "", *next_steps(args, results)])


def numbered(rounds: list[int]) -> str:
    if len(rounds) == 1:
        return f"round {rounds[0]}"
    if rounds == list(range(rounds[0], rounds[-1] + 1)):
        return f"rounds {rounds[0]} to {rounds[-1]}"
    return f"rounds {', '.join(map(str, rounds))}"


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


def assurance(results: Results, k: int) -> str:
    """What is known of round k, the newest one to deploy."""
    if k in results["passed_on"]:
        return f"Ready to deploy, with no change to round {k}'s reports"
    if any(row["round"] == k and row["groups"] < FEW for row in results["rows"]):
        return "Ready to deploy, but on too few rows to show that it does no harm"
    return "Safe to deploy"


def next_steps(args: Namespace, results: Results) -> list[str]:
    """What was written, what may be deployed, and the command for the next round."""
    safe = results["deployable"]
    if results["log_looks_raw"]:
        raw = numbered(results["raw_rounds"])
        return [
            f"Warning: this log looks uncalibrated in {raw}, so {args.extend} was not extended.",
            "Log again with that file deployed, and with what was sent in the p_ columns.",
            f"If this log was made so, deploy {results['deploy']}, which holds rounds 1 to {safe}.",
        ]
    lines = []
    if not args.extend and results["fitted"] < results["rounds"]:
        lines.append(f"Round {results['fitted'] + 1} has too few labelled rows: it and any later ones are left out.")
    if results["passed_on"]:
        harmed = numbered(results["passed_on"])
        lines.append(f"Calibration made the log loss worse in {harmed}, so reports are passed on there as they are.")
    if results["fitted"] > safe:
        lines += [
            f"Wrote each round's calibrator to {results['written']}, for --apply to logs like this one.",
            "Warning: do not deploy that file. Only round 1's calibrator holds live: once it changes what round 2",
            "hears, the later ones no longer match their speakers, and can make forecasts much worse.",
        ]
    if not results["deployed"]:
        return [
            *lines,
            f"{results['deploy']} stays as it is: it took several logs to build, and this fit does not continue it.",
            "To add a round to it, name it with --extend. For a fresh start, use another --out.",
        ]
    lines.append(f"{assurance(results, safe)}: {results['deploy']}, for {numbered(list(range(1, safe + 1)))}.")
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
