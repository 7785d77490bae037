"""Ours: the sweep command. It is the maze experiment under many biases, printed as one table of the last round."""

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
        f"Success after round {settings.rounds} [{printing.spread(results['rows'])}], by distortion and calibration."
    )
    table = printing.table(["reports", *repairs, "not invertible"], lines)
    return f"{maze_report.heading(settings, results)}\n{caption}\n\n{table}"


def information_lost(arm: Arm) -> str:
    if arm.round_to:
        return "rounds"
    # The lowest report, as a multiple of u = 1/4, is for p = 0 and a previous message of 0 or, if λ < 0, of 1.
    lowest = 1 - arm.confidence + min(-arm.anchoring, 3 * arm.anchoring)
    return "clips" if lowest < -1e-12 else ""
