"""From the arms' forecasts to the rows of results.json, and from those rows to tables and plain words."""

from __future__ import annotations

from dataclasses import asdict, replace
from itertools import combinations

import numpy as np

import calibrate
import collabgap
import report
from _arms import Arm, Mazes, Played, Row


def score(played: Played, mazes: Mazes) -> list[Row]:
    """Success on all mazes, and the losses on the steps that every arm reached in that round."""
    rows, rounds = [], range(max(map(len, played.values())))
    reached = [np.all([~np.isnan(f[k, :, :, 0]) for f in played.values() if k < len(f)], 0) for k in rounds]
    for arm, forecasts in played.items():
        for k, forecast in enumerate(forecasts):
            success, shared = mazes.success(forecast), reached[k]
            row = asdict(arm) | {"round": k + 1, "success": success.mean(), "success_ci": mazes.interval(success)}
            row["scored_steps"] = int(shared.sum())
            if shared.any():
                y = np.broadcast_to(mazes.steps.move, shared.shape)[shared]
                row |= losses(forecast[shared], y, messages(arm, forecasts[k - 1][shared]) if k else None)
            rows.append(row)
    return rows


def messages(arm: Arm, forecast: np.ndarray) -> np.ndarray:
    return np.eye(4)[forecast.argmax(-1)] if arm.protocol == "action" else forecast


def losses(p: np.ndarray, y: np.ndarray, prev: np.ndarray | None) -> Row:
    row: Row = {name: values.mean() for name, values in collabgap.scores(p, y).items()}
    row["calibration_loss"] = calibrate.calibration_loss(p, y, prev)
    row["calibration_floor"] = calibrate.calibration_floor(p, prev)
    return row | {"reliability": _reliability(p, y, prev)}


def _reliability(p: np.ndarray, y: np.ndarray, prev: np.ndarray | None) -> dict[str, list[list[float]]]:
    """[mean forecast, frequency, count] in ten bins, for the actions that prev favoured and for the others."""
    right = y[:, None] == np.arange(p.shape[1])
    favoured = np.zeros_like(right) if prev is None else prev.argmax(1)[:, None] == np.arange(p.shape[1])
    curves = {}
    for name, part in (("favoured", favoured), ("other", ~favoured)):
        cell = (p[part] * 10).astype(int).clip(max=9)
        sums = zip(np.bincount(cell, p[part]), np.bincount(cell, right[part]), np.bincount(cell), strict=True)
        curves[name] = [[round(said / n, 4), round(true / n, 4), int(n)] for said, true, n in sums if n]
    return curves


def differences(played: Played, mazes: Mazes) -> list[Row]:
    """Paired differences in final success, between the repairs of one arm."""
    rows = []
    for a, b in combinations(played, 2):
        if a.uncalibrated == b.uncalibrated:
            a, b = (b, a) if a.calibrate == "none" or b.calibrate == "conv" else (a, b)
            gain = mazes.success(played[a][-1]) - mazes.success(played[b][-1])
            rows.append({"arm": str(a), "minus": str(b), "success": gain.mean(), "success_ci": mazes.interval(gain)})
    return rows


def by_arm(rows: list[Row]) -> dict[Arm, list[Row]]:
    grouped: dict[Arm, list[Row]] = {}
    for row in rows:
        grouped.setdefault(Arm.of(row), []).append(row)
    return grouped


def success_table(rows: list[Row]) -> str:
    lines: list[list[object]] = []
    for arm, rounds in by_arm(rows).items():
        for row in rounds:
            success = [report.estimate(row["success"], row["success_ci"]), report.bar(row["success"])]
            loss = f"{row['calibration_loss']:.3f} ({row['calibration_floor']:.3f})" if row["scored_steps"] else "-"
            lines.append([arm if row["round"] == 1 else "", row["round"], *success, loss])
        lines.append([])
    return report.table(["arm", "round", "success [90% CI]", "", "calibration loss (floor)"], lines)


def summary(rows: list[Row]) -> str:
    """The last round in one plain sentence: the first honest arm, actions, and the first repaired arm."""
    final = {arm: rounds[-1] for arm, rounds in by_arm(rows).items()}
    first = min(final, key=lambda arm: (arm.model == "oracle", arm.protocol != "prob"))
    solved = {arm: row["success"] for arm, row in final.items() if arm.model == first.model}
    who = "the oracle solves" if first.model == "oracle" else "the agents solve"
    clauses = [f"After round {final[first]['round']} {who} {solved[first]:.1%} of the mazes with {first.name}"]
    clauses += [f", {solved[arm]:.1%} with {arm.name}" for arm in solved if arm == arm.honest and arm != first]
    if changed := [arm for arm in solved if arm != arm.honest]:
        arm = max(changed, key=lambda arm: (arm.calibrate == "conv", arm.calibrate != "none", arm.biased))
        damaged, lost = solved[arm.uncalibrated], solved[arm.honest] - solved[arm.uncalibrated]
        if arm.uncalibrated != arm.honest:
            clauses.append(f", {damaged:.1%} with {'bias' if arm.biased else 'reports'} {arm.uncalibrated}")
        if arm != arm.uncalibrated:
            name = {"conv": "conversation calibration", "self": "self-calibration", "rare": "the rare-action rule"}
            whose = f" of {arm.honest.name}" if arm.uncalibrated == arm.honest else ""
            clauses.append(f", and {solved[arm]:.1%} after {name[arm.calibrate]}{whose}")
            if lost > 0.02:
                clauses.append(f", which wins back {(solved[arm] - damaged) / lost:.1%} of the loss")
    if first.model != "oracle" and (exact := final.get(replace(first, model="oracle"))):
        clauses.append(f"; the oracle solves {exact['success']:.1%} with {first.name}")
    return "".join(clauses) + "."


def bias_row(p: np.ndarray, y: np.ndarray, prev: np.ndarray | None) -> Row:
    bias = calibrate.estimate_bias(p, y, prev)
    return asdict(bias) | {"identified": bias.identified}


def bias_text(bias: Row) -> str:
    if not bias["identified"]:
        text = "the data cannot " + ("determine c" if bias["anchoring"] is None else "separate c from λ")
    else:
        text = f"c = {report.estimate(bias['confidence'], bias['confidence_ci'], '.2f')}"
        if bias["anchoring"] is not None:
            text += f", λ = {report.estimate(bias['anchoring'], bias['anchoring_ci'], '.2f')}"
    return f"{text}; warning: the reports look clipped, which pulls c toward 1" if bias["clipped"] else text
