"""Ours: the sweep command. It runs the maze experiment under many biases, and prints a table of the last round."""

from __future__ import annotations

from dataclasses import replace

from experiments import arms, maze_report, maze_settings, printing
from experiments.arms import Arm, Results
from experiments.maze_settings import Settings

PRESETS = {
    name: replace(
        preset,
        confidence=(0.3, 0.5, 0.7, 0.9, 0.97, 1.0, 2.0),
        anchoring=(0.0, 0.5),
        round_to=(1, 2, 3),
        calibrate=("self", "conv"),
        n_calibrate=min(preset.n_calibrate, 2000),
        n_test=min(preset.n_test, 2000),
        out="runs/sweep",
    )
    for name, preset in maze_settings.PRESETS.items()
}


def describe(settings: Settings, results: Results) -> str:
    final = {arm: curve[-1] for arm, curve in arms.curves(results["rows"]).items()}
    repairs = list(dict.fromkeys(("none", *settings.calibrate)))
    lines = []
    for arm in dict.fromkeys(arm.uncalibrated for arm in final):
        repaired = [final.get(replace(arm, calibrate=repair)) for repair in repairs]
        cells = [printing.estimate(row["success"], row["success_ci"]) if row else "-" for row in repaired]
        lines.append([arm, *cells, information_lost(arm)])
    caption = (
        f"The table shows the share of mazes solved after round {settings.rounds} "
        f"[{printing.spread(results['rows'])}]. Each row is one way to distort the reports.\n"
        "The columns are the repairs: self is self-calibration, and conv is conversation calibration.\n"
        "The last column marks distortions that lose information, by rounding a report or by clipping it at zero."
    )
    table = printing.table(["reports", *repairs, "not invertible"], lines)
    return f"{maze_report.heading(settings, results)}\n{caption}\n\n{table}"


def information_lost(arm: Arm) -> str:
    if arm.round_to:
        return "rounds"
    # A report is lowest when p = 0 and the previous message is 0 (or 1, if λ < 0). `lowest` is in units of u = 1/4.
    lowest = 1 - arm.confidence + min(-arm.anchoring, 3 * arm.anchoring)
    return "clips" if lowest < -1e-12 else ""
