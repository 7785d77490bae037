"""Ours: the maze experiment under many biases and roundings, as one table of the last round."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import replace
from typing import Any

import report
from experiments import mazes, rows
from experiments.arms import Arm

run = mazes.run


def describe(args: Namespace, results: dict[str, Any]) -> str:
    final = {arm: curve[-1] for arm, curve in rows.curves(results["rows"]).items()}
    repairs = list(dict.fromkeys(("none", *args.calibrate)))
    lines = []
    for arm in dict.fromkeys(arm.uncalibrated for arm in final):
        repaired = [final.get(replace(arm, calibrate=repair)) for repair in repairs]
        cells = [report.estimate(row["success"], row["success_ci"]) if row else "-" for row in repaired]
        lines.append([arm, *cells, information_lost(arm)])
    caption = f"Success after round {args.rounds} [{rows.spread(results['rows'])}], by distortion and calibration."
    table = report.table(["reports", *repairs, "not invertible"], lines)
    return f"{mazes.heading(args, results)}\n{caption}\n\n{table}"


def information_lost(arm: Arm) -> str:
    if arm.round_to:
        return "rounds"
    # The lowest report, as a multiple of u = 1/4, is for p = 0 and a previous message of 0 or, if λ < 0, of 1.
    lowest = 1 - arm.confidence + min(-arm.anchoring, 3 * arm.anchoring)
    return "clips" if lowest < -1e-12 else ""
