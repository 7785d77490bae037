"""Ours: what the calibrate command prints. The findings and the next step come first, and the tables follow."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from experiments import bias_tests, log_files, printing
from experiments.arms import Results, Row
from experiments.log_scores import LEAST_GROUPS, SCORES, is_gain
from experiments.own_data import Settings

NAMES = {"none": "raw", "self": "self", "conv": "conv", "saved": "calibrated"}
MOST_TABLES = 4  # a log with more rounds than this gets one line for each round


def describe(settings: Settings, results: Results) -> str:
    rounds = [row for row in results["verdicts"] if row["groups"] >= LEAST_GROUPS]
    next_steps = applied(results) if settings.apply else what_to_deploy(settings, results)
    paragraphs = [[*findings(settings, results, rounds), *next_steps], list(about_the_log(settings, results))]
    if results["panels"]:
        paragraphs.append(panel_table(results["panels"]))
    if results["speakers"]:
        paragraphs.append(["Each speaker:", *line_table(results["speakers"], results)])
    if len(rounds) > MOST_TABLES:
        paragraphs.append(["Each round:", *line_table(rounds, results)])
    else:  # the last rounds of a few long conversations get no table
        paragraphs += [list(round_in_full(row, results)) for row in rounds or results["verdicts"][:1]]
    if results["verdicts"]:
        paragraphs.append(list(key(settings, results, has_full_tables=len(rounds) <= MOST_TABLES)))
    return "\n\n".join("\n".join(map(printing.printable, lines)) for lines in paragraphs)


# The summary


def findings(settings: Settings, results: Results, rounds: list[Row]) -> Iterator[str]:
    """Whether calibration helps, and how confident the speakers are."""
    by_speaker = {row["round"] for row in [*results["speakers"], *results["unjudged_speakers"]]}
    judged = [row for row in rounds if row["round"] not in by_speaker] + results["speakers"]
    gains = [row for row in judged if is_gain(row["change"])]
    small_gains = [row for row in judged if row["change"]["log_loss_ci"][1] < 0 and not row["change"]["clear"]]
    if gains:
        yield f"Calibration helps {where(gains, results)}."
    if small_gains:
        yield f"The gain {where(small_gains, results)} is real in this log, but too small to act on with these rows."
    if judged and not gains and not small_gains:
        yield "Calibration does not clearly help this log."

    scored = [row["round"] for row in results["verdicts"]]
    expected = scored if settings.apply or settings.extend else range(1, results["rounds"] + 1)
    if few := sorted(set(expected) - {row["round"] for row in rounds}):
        yield f"Too few groups have labels to judge {numbered(few)}. That takes {LEAST_GROUPS} groups."
    if unjudged := [row for row in results["unjudged_speakers"] if row["round"] not in few]:
        names = log_files.listing(list(dict.fromkeys(row["speaker"] for row in unjudged)))
        yield (
            f"Too few groups have labels {where(unjudged, results)} ({names}), so those reports are passed on "
            f"unchanged. Each speaker needs {LEAST_GROUPS} groups, unless you pool them with --speaker none."
        )
    if rounds:
        yield f"In round {rounds[0]['round']}, {confidence_in_words(rounds[0])}"


def where(rows: list[Row], results: Results) -> str:
    """Such as "in rounds 1 and 2", or "for 3 of the 5 speakers in round 1"."""
    everyone = Counter(row["round"] for row in [*results["speakers"], *results["unjudged_speakers"]])
    chosen = Counter(row["round"] for row in rows)
    parts = [f"for {chosen[k]:,} of the {everyone[k]:,} speakers in round {k}" for k in chosen if everyone[k]]
    if with_one_speaker := sorted(k for k in chosen if not everyone[k]):
        parts.insert(0, f"in {numbered(with_one_speaker)}")
    return ", and ".join(parts)


def confidence_in_words(row: Row) -> str:
    low, high = row["overconfidence_ci"]
    verdict = ""
    if low > 0:
        verdict = ", so the reports are overconfident"
    elif high < 0:
        verdict = ", so the reports are underconfident"
    confidence, accuracy = row["stated_confidence"], row["accuracy"]
    return f"the mean stated confidence is {confidence:.0%} and the accuracy is {accuracy:.0%}{verdict}."


def applied(results: Results) -> Iterator[str]:
    yield f"Wrote the calibrated copy of the log to {results['written']}."
    if left := range(results["fitted"] + 1, results["rounds"] + 1):
        yield f"The file has no calibrator for {numbered(left)}, so those reports are left as they are."


def what_to_deploy(settings: Settings, results: Results) -> Iterator[str]:
    deploy, last = results["deploy"], results["deployable"]
    is_repaired = last not in results["passed_on"]
    if results["passed_on"] and (is_repaired or settings.extend):
        yield f"Reports are passed on as they are in {numbered(results['passed_on'])}."

    if not results["deployed"]:
        yield f"{deploy} is from an earlier fit, and it stays as it is."
        if settings.extend:
            yield f"Nothing was added to {settings.extend}. Give its own folder as --out, or use another --out."
        else:
            yield "To add a round to it, name it with --extend. To start again, use another --out."
    elif not is_repaired and not settings.extend:
        yield f"There is nothing to deploy, because {deploy} changes no report."
    elif results["is_calibrated"] and not settings.extend:
        yield f"Do not deploy {deploy}. It was fitted on calibrated reports, since this log's raw_p_ columns differ."
    elif not results["has_rounds"]:
        yield f"If no row is a reply to another, then {deploy} is safe to deploy, for first messages alone."
        yield "If some rows are replies, name the columns conversation and round, and fit again in another --out."
    elif last == results["rounds"]:
        yield f"Safe to deploy: {deploy}, for every round of this log. There is nothing more to fit."
    else:
        yield f"Safe to deploy: {deploy}, for {numbered(range(1, last + 1))}."
        yield f"To fit round {last + 1}, deploy that file, log the messages that are then sent as NEW.csv, and run:"
        yield f"    {extending_command(settings, deploy)}"
    if results["fitted"] > last and is_repaired:
        yield f"To calibrate every round of a finished log, use --apply {results['written']}."
        yield f"Do not use that file live, because repairing round {last} changes what the later speakers hear."


def extending_command(settings: Settings, deploy: str) -> str:
    command = ["python", "train.py", "calibrate", "NEW.csv", "--extend", deploy, "--out", settings.out]
    command += ["--calibrator", settings.calibrator]
    if settings.group:
        command += ["--group", settings.group]
    if settings.speaker:
        command += ["--speaker", settings.speaker]
    return shlex.join(command)


def about_the_log(settings: Settings, results: Results) -> Iterator[str]:
    yield f"{settings.file} has the actions {log_files.listing(results['actions'])}."
    if results["group_column"]:
        yield f"Rows with the same value in the column {results['group_column']} count as one group."
    else:
        yield "Each conversation counts as one independent group."
    if not results["has_rounds"]:
        yield "The log has no columns conversation and round, so every row is taken for a first message."
    if results["is_panel"]:
        yield "Several speakers share a round, so the previous message is the mean of all messages in the round before."
    if results["bad_rows"]:
        others = f"{results['later_rows']:,} other rows of their conversations"
        yield f"Skipped {results['bad_rows']:,} bad rows" + (f", and {others}." if results["later_rows"] else ".")
    if results["rows_at_chance"]:
        yield f"{results['rows_at_chance']:,} confidences are at or below chance. They count as just above chance."


# The tables


def panel_table(panels: list[Row]) -> list[str]:
    header = ["round", "conversations", "majority vote", "mean of raw reports", "mean of calibrated reports"]
    lines = []
    for row in panels:
        cells = [printing.estimate(row[name], row[f"{name}_ci"]) for name in ("vote", "raw", "calibrated")]
        lines.append([row["round"], f"{row['conversations']:,}", *cells])
    return ["The accuracy of the panel's decision:", *printing.table(header, lines).splitlines()]


def line_table(rows: list[Row], results: Results) -> list[str]:
    """One line for each of these rounds or speakers."""
    bias_of_round = {row["round"]: row for row in results["bias"]}
    lines = []
    for row in rows:
        change = row["change"]
        bias = row.get("bias", bias_of_round[row["round"]])
        earlier = [other for other in results["bias"] if other["round"] < row["round"]]
        estimates = [None, None] if bias_tests.why_unknown(bias, earlier) else [bias["confidence"], bias["anchoring"]]
        line = {
            "round": row["round"],
            "speaker": row["speaker"],
            "rows": f"{row['messages']:,}",
            "confidence": f"{row['stated_confidence']:.0%}",
            "accuracy": f"{row['accuracy']:.0%}",
            "c": "-" if estimates[0] is None else f"{estimates[0]:.2f}",
            "λ": "-" if estimates[1] is None else f"{estimates[1]:.2f}",
            "zeros": f"{row['zeros']:,}",
            "Δ accuracy": f"{change['accuracy']:+.3f}",
            "Δ squared loss": f"{change['squared_loss']:+.3f}",
            "Δ log loss": printing.estimate(change["log_loss"], change["log_loss_ci"], "+.3f"),
            "verdict": verdict(change),
        }
        lines.append({name: cell for name, cell in line.items() if cell != ""})
    return printing.table(list(lines[0]), [list(line.values()) for line in lines]).splitlines()


def round_in_full(summary: Row, results: Results) -> Iterator[str]:
    k = summary["round"]
    yield f"Round {k} has {summary['messages']:,} labelled rows in {summary['groups']:,} groups."
    lines = []
    for row in [row for row in results["rows"] if row["round"] == k]:
        estimates = [printing.estimate(row[name], row[f"{name}_ci"]) for name in (*SCORES, "calibration_loss")]
        lines.append([NAMES[row["calibrate"]], *estimates, f"{row['calibration_floor']:.3f}"])
    has_speakers = any(row["round"] == k for row in results["speakers"])
    is_judged = has_speakers or not any(row["round"] == k for row in results["unjudged_speakers"])
    if summary["groups"] >= LEAST_GROUPS and is_judged:
        for row in [row for row in results["differences"] if row["round"] == k]:
            changes = [printing.estimate(row[name], row[f"{name}_ci"], "+.3f") for name in SCORES]
            lines.append([f"{NAMES[row['arm']]} − {NAMES[row['minus']]}", *changes, "", "", verdict(row)])
    header = ["", "accuracy", "squared loss", "log loss", "calibration loss", "floor", ""]
    yield from printing.table(header, lines).splitlines()

    yield f"Before calibration, {confidence_in_words(summary)}"
    if summary["zeros"]:
        yield f"In {summary['zeros']:,} rows the correct action got a probability of zero."
    if summary["groups"] >= LEAST_GROUPS:
        sentences = bias_tests.in_words(results["bias"])
        words = next(words for row, words in zip(results["bias"], sentences, strict=True) if row["round"] == k)
        yield f"For all labelled rows together: {words}" if has_speakers else words


def verdict(change: Row) -> str:
    low, high = change["log_loss_ci"]
    if low <= 0 <= high:
        return "no clear change"
    if change["clear"]:
        return "better" if high < 0 else "worse"
    return "a real but small gain" if high < 0 else "a real but small loss"


def key(settings: Settings, results: Results, has_full_tables: bool) -> Iterator[str]:
    """What the words in the tables mean."""
    if settings.apply:
        yield f"Brackets are 90% intervals. The calibrators are those in {settings.apply}."
        yield "If they were fitted on this very log, then these scores are too good."
    else:
        name = printing.CALIBRATOR_NAMES[settings.calibrator]
        yield f"Brackets are 90% intervals. The calibrator is {name}, cross-validated in {settings.folds} folds."
    if has_full_tables and not settings.apply:
        yield "self calibrates a report by itself, and conv also uses the previous message, if there is one."
    if has_full_tables:
        yield printing.ABOUT_FLOOR
    if results["speakers"] or not has_full_tables:
        yield "Δ is the change that calibration makes, and zeros counts the rows that gave zero to the correct action."
        yield "c is above 1 for overconfidence, and λ is above 0 for anchoring. A dash means that they are unknown."
    if any(row["zeros"] for row in results["verdicts"]):
        yield "Each zero on the correct action adds 27.6 to a row's log loss, so look at the squared loss too."


def numbered(rounds: Sequence[int]) -> str:
    """Such as "round 1", or "rounds 1, 2 and 4 to 9"."""
    parts = []
    for run in np.split(rounds, np.flatnonzero(np.diff(rounds) > 1) + 1):  # runs of consecutive rounds
        parts += [f"{run[0]} to {run[-1]}"] if len(run) > 2 else [str(k) for k in run]
    *others, last = parts
    noun = "round" if len(rounds) == 1 else "rounds"
    return f"{noun} {log_files.listing(others)} and {last}" if others else f"{noun} {last}"
