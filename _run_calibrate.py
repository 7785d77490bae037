"""The user's own transcripts: measure the bias, compare the repairs, and fit or apply calibrators."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np

import _scores
import calibrate
import collabgap
import report
import transcripts
from _arms import Row
from _settings import Settings
from transcripts import Transcript

NAMES = {"none": "raw", "self": "self", "conv": "conv", "saved": "calibrated"}
SCORES = ("accuracy", "squared_loss", "log_loss")
FEW = 30  # rows, below which the intervals themselves cannot be trusted


def run(s: Settings) -> dict[str, Any]:
    written = Path(s.out, "calibrators.json")
    if s.apply:
        written = Path(s.out, "calibrated" + (".jsonl" if s.file.lower().endswith((".jsonl", ".json")) else ".csv"))
    for path in (written, Path(s.out, "results.json")):
        if path.exists() and path.samefile(s.file):
            raise ValueError(f"{s.file} is the input, and would be overwritten: choose another --out")
    t = transcripts.read(s.file)
    results = _apply(t, s, written) if s.apply else _fit(t, s, written)
    return {"actions": t.actions, "rounds": int(t.round.max()), "written": str(written), **results}


def _rounds(t: Transcript) -> Iterator[tuple[int, np.ndarray]]:
    return ((k, np.flatnonzero(t.round == k)) for k in range(1, t.round.max() + 1))


def _fit(t: Transcript, s: Settings, path: Path) -> dict[str, Any]:
    def fit(rows: np.ndarray, conv: bool) -> calibrate.Calibrator:
        calibrator = calibrate.Calibrator(plain=s.calibrator == "plain", seed=s.seed, actions=t.actions)
        return calibrator.fit(t.p[rows], t.label[rows], t.p[rows - 1] if conv else None)

    def cross_validated(rows: np.ndarray, conv: bool) -> np.ndarray:
        # A round has one row for each conversation, so folds of rows are folds of conversations.
        forecast, fold = np.empty((len(rows), len(t.actions))), s.rng("folds").permutation(len(rows)) % s.folds
        for held in (fold == i for i in np.unique(fold)):
            forecast[held] = fit(rows[~held], conv).predict(t.p[rows[held]], t.p[rows[held] - 1] if conv else None)
        return forecast

    # Calibrators go as far as the labels do. The last rounds of a few long conversations are left out.
    every = {k: rows[t.label[rows] >= 0] for k, rows in _rounds(t)}
    labelled = dict(takewhile(lambda item: len(item[1]) >= 2, every.items()))
    if not labelled:
        raise ValueError(f"{s.file}: round 1 has {len(every[1])} rows with a label: label 2 or more, or use --apply")
    results: dict[str, list[Row]] = {"rows": [], "bias": [], "differences": []}
    calibrators = []
    with report.Progress("calibrating round", len(labelled)) as progress:
        for k, rows in labelled.items():
            forecasts = {"none": t.p[rows], "self": cross_validated(rows, conv=False)}
            forecasts |= {"conv": cross_validated(rows, conv=True)} if k > 1 else {}
            _report(results, t, k, rows, forecasts)
            calibrators.append(fit(rows, conv=k > 1))
            progress.update(k)
    calibrate.save(path, calibrators)
    return results


def _apply(t: Transcript, s: Settings, path: Path) -> dict[str, Any]:
    calibrators, new = calibrate.load(s.apply), np.empty_like(t.p)
    if t.round.max() > len(calibrators):
        raise ValueError(
            f"{s.file} has {t.round.max()} rounds, and {s.apply} only {len(calibrators)}: fit on longer ones"
        )
    results: dict[str, list[Row]] = {"rows": [], "bias": [], "differences": []}
    for (k, rows), calibrator in zip(_rounds(t), calibrators, strict=False):
        actions = [action.casefold() for action in calibrator.actions or t.actions]
        if sorted(actions) != sorted(t.actions):
            raise ValueError(f"{s.file} has the actions {', '.join(t.actions)}: {s.apply} needs {', '.join(actions)}")
        order = [t.actions.index(action) for action in actions]
        prev = t.p[rows - 1][:, order] if k > 1 and calibrator.uses_prev else None
        new[rows[:, None], order] = calibrator.predict(t.p[rows][:, order], prev)
        if len(rows := rows[t.label[rows] >= 0]):
            _report(results, t, k, rows, {"none": t.p[rows], "saved": new[rows]})
    transcripts.rewrite(s.file, path, t, new)
    return results


def _report(
    results: dict[str, list[Row]], t: Transcript, k: int, rows: np.ndarray, forecasts: dict[str, np.ndarray]
) -> None:
    y, prev = t.label[rows], t.p[rows - 1] if k > 1 else None
    results["bias"].append({"round": k} | _scores.bias_row(t.p[rows], y, prev))
    earlier: dict[str, np.ndarray] = {}
    for name, p in forecasts.items():
        scores = collabgap.scores(p, y)
        row: Row = {"calibrate": name, "round": k, "messages": len(rows)} | _scores.losses(p, y, prev)
        row |= {f"{score}_ci": collabgap.interval(scores[score]) for score in SCORES}
        margin = 1.645 * _loss_spread(p, y, prev)
        row["calibration_loss_ci"] = max(row["calibration_loss"] - margin, 0), row["calibration_loss"] + margin
        results["rows"].append(row)
        for other, loss in earlier.items():
            low, high = collabgap.interval(change := scores["log_loss"] - loss)
            paired = {"round": k, "arm": name, "minus": other, "log_loss": change.mean(), "log_loss_ci": (low, high)}
            results["differences"].append(paired | {"clear": len(rows) >= FEW and not low <= 0 <= high})
        earlier[name] = scores["log_loss"]


def _loss_spread(p: np.ndarray, y: np.ndarray, prev: np.ndarray | None) -> float:
    """The calibration loss's bootstrap deviation. Its quantiles would not do, as resampling inflates the loss."""
    size = min(len(p), 10_000)
    draws = np.random.default_rng(0).integers(len(p), size=(30, size))
    losses = [calibrate.calibration_loss(p[rows], y[rows], None if prev is None else prev[rows]) for rows in draws]
    return float(np.std(losses, ddof=1) * (size / len(p)) ** 0.5)


def describe(s: Settings, results: dict[str, Any]) -> str:
    how = f"calibrated by {s.apply}" if s.apply else f"cross-validated by conversation in {s.folds} folds"
    lines = [report.printable(f"{s.file}: actions {', '.join(results['actions'])}; {how}; 90% intervals.")]
    misled = False
    for bias in results["bias"]:
        rows, differences = (
            [r for r in results[key] if r["round"] == bias["round"]] for key in ("rows", "differences")
        )
        cells = [
            [
                NAMES[r["calibrate"]],
                *(report.estimate(r[x], r[f"{x}_ci"]) for x in (*SCORES, "calibration_loss")),
                f"{r['calibration_floor']:.3f}",
            ]
            for r in rows
        ]
        lines += ["", f"Round {bias['round']}, {rows[0]['messages']:,} labelled rows. Bias: {_scores.bias_text(bias)}."]
        if misled and bias["identified"]:
            lines.append("The speaker heard biased messages, so c and λ mix its own bias with its being misled.")
        low, high = bias["confidence_ci"]
        misled = misled or (bias["identified"] and not (low < 1.1 and high > 0.9))
        lines.append(report.table(["", "accuracy", "squared loss", "log loss", "calibration loss", "floor"], cells))
        for d in differences:
            verdict = "better" if d["log_loss"] < 0 else "worse"
            if not d["clear"]:
                alike = rows[0]["messages"] >= FEW and np.abs(d["log_loss_ci"]).max() < 0.005
                verdict = "no real difference" if alike else "too few rows to tell them apart"
            change = report.estimate(d["log_loss"], d["log_loss_ci"], "+.3f")
            lines.append(f"log loss, {NAMES[d['arm']]} − {NAMES[d['minus']]}: {change}, {verdict}")
    if not s.apply and (first := len(results["bias"]) + 1) <= results["rounds"]:
        lines += ["", f"Round {first} has too few labelled rows to fit: it and any later ones are left out."]
    what = "the calibrated transcript" if s.apply else "each round's calibrator, fitted on all its rows,"
    return "\n".join([*lines, "", f"Wrote {what} to {results['written']}"])
