"""The calibrators beside their peers on real forecasts, and each model's c and λ. docs/benchmarks.md has the sources.

pip install probmetrics numba scikit-learn
python -m bench.real_forecasts FILE.csv ...    # transcripts, with a column question_id or group, and perhaps model
"""

from __future__ import annotations

import argparse
import warnings
from pathlib import Path
from typing import Any

import numpy as np

import collabgap
from bench.calibrators import METHODS, Method, print_header, print_row
from experiments import bias_tests, transcripts

FOLDS = 5
REPEATS = 2  # of the cross-validation, each with other folds


def cross_validated(fit: Method, transcript: transcripts.Transcript, rows: np.ndarray) -> np.ndarray:
    """Each row's log loss under a calibrator that never saw its question, averaged over the repeats."""
    losses = np.zeros(len(rows))
    for repeat in range(REPEATS):
        fold_of_question = np.random.default_rng(repeat).permutation(transcript.group.max() + 1) % FOLDS
        for fold in range(FOLDS):
            held = fold_of_question[transcript.group[rows]] == fold
            repair = fit(*examples(transcript, rows[~held]))
            p, y, prev, _ = examples(transcript, rows[held])
            losses[held] += collabgap.scores(repair(p, prev), y)["log_loss"] / REPEATS
    return losses


def examples(transcript: transcripts.Transcript, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray, Any, np.ndarray]:
    """p, y, prev and the questions, for rows that are all in round 1 or all in later rounds."""
    prev = transcript.previous(rows) if transcript.round[rows[0]] > 1 else None
    return transcript.p[rows], transcript.label[rows], prev, transcript.group[rows]


def print_losses(name: str, transcript: transcripts.Transcript, parts: list[np.ndarray]) -> None:
    """One row of the table. Each part of the rows gets calibrators of its own."""
    losses = {}
    for method, fit in METHODS.items():
        losses[method] = np.hstack([cross_validated(fit, transcript, rows) for rows in parts])
    means = {method: loss.mean() for method, loss in losses.items()}
    best = min(means.keys() - {"tuned"}, key=means.__getitem__)  # picked in hindsight, which favours the peers
    difference = losses["tuned"] - losses[best]
    by_question = np.bincount(transcript.group[np.hstack(parts)], difference - difference.mean())
    standard_error = np.linalg.norm(by_question) / len(difference)
    cells = [f"{mean:.4f}" for mean in means.values()]
    print_row(name, f"{len(difference):,}", *cells, f"{difference.mean():+.4f} ± {standard_error:.4f}")


def print_bias(name: str, transcript: transcripts.Transcript, rows: np.ndarray) -> None:
    p, y, prev, questions = examples(transcript, rows)
    bias = bias_tests.estimate(p, y, prev, questions)
    c = estimate(bias["confidence"], bias["confidence_ci"])
    anchoring = estimate(bias["anchoring"], bias["anchoring_ci"])
    checks = ["yes" if bias[check] else "no" for check in ("clipped", "heard_bias", "formula_fits")]
    print_row(name, len(rows), f"{np.mean(p.argmax(1) == y):.0%}", c, anchoring, *checks)


def estimate(value: float | None, interval: Any) -> str:
    if value is None:
        return ""
    low, high = interval
    return f"{value:.2f} [{low:.2f}, {high:.2f}]"


def measure(path: Path) -> None:
    group = "question_id" if "question_id" in path.read_text("utf-8").partition("\n")[0] else "group"
    transcript = transcripts.read(path, group=group, skip_bad_rows=True)
    print(f"\n{path.name}: {transcript.group.max() + 1} questions, {transcript.bad_rows} bad rows left out")
    rounds = {"round 1": np.flatnonzero(transcript.round == 1)}
    if transcript.round.max() > 1:
        rounds["replies"] = np.flatnonzero(transcript.round > 1)
    last = list(rounds.values())[-1]  # these rows are each model's own forecasts
    by_model = {name: last[transcript.speaker[last] == i] for i, name in enumerate(transcript.speakers) if name}

    print_header("Forecasts", "Rows", *METHODS, "tuned − best other")
    for name, rows in rounds.items():
        print_losses(name, transcript, [rows])
    if by_model:
        print_losses("fitted for each model", transcript, list(by_model.values()))

    print_header("Forecasts", "Rows", "Accuracy", "c", "λ", "Clipped", "Heard bias", "Formula fits")
    for name, rows in (rounds | by_model).items():
        print_bias(name, transcript, rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+", help="CSV transcripts in which every row has a label")
    warnings.simplefilter("ignore")  # the peers warn when they stop before they have converged
    for file in parser.parse_args().files:
        measure(file)
