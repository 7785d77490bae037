"""Figures, drawn from results.json alone. Needs matplotlib, the optional `plot` extra."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from _arms import Arm, Row
from _scores import by_arm

# Okabe and Ito's colours, which stay apart for colour-blind readers
COLOURS = {
    "prob": "#0072B2", "action": "#E69F00", "sampled": "#56B4E9", "history": "#56B4E9", "full": "#999999",
    "solo": "#000000", "distorted": "#D55E00", "self": "#CC79A7", "conv": "#009E73", "saved": "#009E73",
    "rare": "#8C6D31",
}  # fmt: skip
MARKERS = {"none": "o", "self": "s", "conv": "D", "rare": "^"}


def draw(folder: str | Path, results: dict[str, Any]) -> list[Path]:
    command, rows = results["config"]["command"], results["rows"]
    painters: dict[str, Callable[[Figure, list[Row]], None]] = {}
    if command != "calibrate":
        painters["figure"] = {"parity": _losses, "warmup": _warm_up, "sweep": _map}.get(command, _success)
    if any(row.get("reliability") and row["calibrate"] != "none" for row in rows):
        painters["reliability"] = _reliability
    Path(folder, "reliability.png").unlink(missing_ok=True)  # an earlier run's would pass for this one's
    for name, paint in painters.items():
        figure = Figure(figsize=(7, 4), layout="constrained")
        paint(figure, rows)
        figure.savefig(Path(folder, f"{name}.png"), dpi=130)
    return [Path(folder, f"{name}.png") for name in painters]


def _style(arm: Arm) -> dict[str, Any]:
    kind = arm.calibrate if arm.calibrate != "none" else arm.protocol if arm == arm.honest else "distorted"
    line = "--" if arm.model == "oracle" or arm.protocol == "sampled" else "-"
    return {"color": COLOURS[kind], "marker": MARKERS[arm.calibrate], "linestyle": line, "label": str(arm)}


def _curves(axes: Any, arms: dict[Arm, list[Row]], key: str) -> None:
    for arm, rows in arms.items():
        rounds, style = [row["round"] for row in rows], _style(arm)
        wide = key == "success" and arm == Arm("gpt", "prob")  # or a perfect repair would hide it
        axes.plot(rounds, [row[key] for row in rows], markersize=10 if wide else 5, lw=4.5 if wide else 1.5, **style)
        if f"{key}_ci" in rows[0]:
            axes.fill_between(
                rounds, *np.transpose([row[f"{key}_ci"] for row in rows]), color=style["color"], alpha=0.2, lw=0
            )
    axes.set_xlabel("round")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def _panels(figure: Figure, rows: list[Row]) -> list[tuple[Any, dict[Arm, list[Row]]]]:
    """A panel for each distortion, each with the undistorted arms beside it."""
    arms = by_arm(rows)
    distortions = list(
        dict.fromkeys((a.confidence, a.anchoring, a.round_to) for a in arms if a.uncalibrated != a.honest)
    )
    groups = [
        {a: r for a, r in arms.items() if a.uncalibrated == a.honest or (a.confidence, a.anchoring, a.round_to) == d}
        for d in distortions
    ] or [arms]
    columns = min(len(groups), 3)
    lines = -(-len(groups) // columns)
    figure.set_size_inches(2 + 4.6 * columns, 4.2 * lines)
    return [(figure.add_subplot(lines, columns, i + 1), group) for i, group in enumerate(groups)]


def _success(figure: Figure, rows: list[Row]) -> None:
    for axes, arms in _panels(figure, rows):
        _curves(axes, arms, "success")
        axes.set(ylim=(0, 1.02), ylabel="mazes solved (bands: 90% intervals)")
        beside = {"loc": "upper left", "bbox_to_anchor": (1, 1)} if len(arms) > 5 else {}
        axes.legend(frameon=False, fontsize=9, **beside)


def _losses(figure: Figure, rows: list[Row]) -> None:
    theory = {r["round"]: r["theory"] for r in rows if r["protocol"] != "action" and Arm.of(r) == Arm.of(r).honest}
    for axes, arms in _panels(figure, rows):
        if theory:
            axes.plot(list(theory), list(theory.values()), color="0.8", lw=6, label="Theorem 3.2")
        _curves(axes, arms, "excess_loss")
        axes.set_yscale("symlog", linthresh=min([r["excess_loss"] for r in rows if r["excess_loss"] > 1e-9], default=1))
        axes.set(ylim=0, ylabel="squared loss above the Bayes risk")
        axes.legend(frameon=False, fontsize=9)


def _warm_up(figure: Figure, rows: list[Row]) -> None:
    axes = figure.add_subplot()
    _curves(axes, by_arm(rows), "accuracy")
    axes.set_ylabel("probability of the correct action")
    axes.legend(frameon=False)


def _map(figure: Figure, rows: list[Row]) -> None:
    """Final success over c and λ for each repair, and against the decimals of a message."""
    final = {arm: rounds[-1] for arm, rounds in by_arm(rows).items()}
    grid = [arm for arm in final if not arm.round_to]
    cs, anchorings = sorted({arm.confidence for arm in grid}), sorted({arm.anchoring for arm in grid})
    repairs, decimals = (
        list(dict.fromkeys(arm.calibrate for arm in final)),
        sorted({a.round_to for a in final if a.round_to}),
    )
    figure.set_size_inches(3.4 * (len(repairs) + 1), 3.6)
    *maps, digits = figure.subplots(1, len(repairs) + 1)
    for axes, repair in zip(maps, repairs, strict=True):
        cells = [
            [final.get(Arm("gpt", "prob", c, a, None, repair), {}).get("success", np.nan) for a in anchorings]
            for c in cs
        ]
        axes.imshow(cells, vmin=0, vmax=1, cmap="cividis", origin="lower", aspect="auto")
        for (y, x), value in np.ndenumerate(cells):
            axes.text(x, y, f"{value:.2f}", ha="center", va="center", color="black" if value > 0.5 else "white")
        axes.set_xticks(range(len(anchorings)), [f"{a:g}" for a in anchorings])
        axes.set_yticks(range(len(cs)), [f"{c:g}" for c in cs])
        axes.set(xlabel="anchoring λ", ylabel="confidence c", title=f"mazes solved, calibration: {repair}")
        rounded = [Arm("gpt", "prob", round_to=d, calibrate=repair) for d in decimals]
        if rounded:
            style, band = _style(rounded[0]), np.transpose([final[arm]["success_ci"] for arm in rounded])
            digits.plot(decimals, [final[arm]["success"] for arm in rounded], **style | {"label": repair})
            digits.fill_between(decimals, *band, color=style["color"], alpha=0.12, lw=0)
    digits.axhline(final[Arm("gpt", "prob")]["success"], color=COLOURS["prob"], label="not rounded")
    digits.set(xlabel="decimals in a message", ylabel="mazes solved (bands: 90% intervals)", xticks=decimals)
    digits.legend(frameon=False, fontsize=9)


def _reliability(figure: Figure, rows: list[Row]) -> None:
    """The last round, before and after each repair, split by what the previous message favoured."""
    scored = [row for row in rows if row.get("reliability")]
    last = [row for row in scored if row["round"] == max(row["round"] for row in scored)]
    if "model" in last[0]:  # of several distortions, the most anchored one that was repaired
        base = Arm.of(max(last, key=lambda row: (row["calibrate"] != "none", row["anchoring"]))).uncalibrated
        last = [row for row in last if Arm.of(row).uncalibrated == base]
    figure.set_size_inches(3.5 * len(last), 4.1)
    for axes, row in zip(figure.subplots(1, len(last), squeeze=False)[0], last, strict=True):
        arm = Arm.of(row) if "model" in row else None
        colour = _style(arm)["color"] if arm else COLOURS.get(row["calibrate"], COLOURS["distorted"])
        axes.plot([0, 1], [0, 1], color="0.8")
        parts = (("favoured", "o-", "the previous message's choice"), ("other", "x:", "the other actions"))
        for part, style, label in parts if row["round"] > 1 else [("other", "o-", "all actions")]:
            if points := [point[:2] for point in row["reliability"][part] if point[2] >= 10]:
                axes.plot(*np.transpose(points), style, color=colour, label=label)
        title = str(arm) if arm else f"calibration: {row['calibrate']}"
        axes.set(title=f"{title}, round {row['round']}", xlabel="reported probability", aspect="equal")
        axes.set_ylabel("how often it was correct (bins of 10+)")
        if axes.get_legend_handles_labels()[0]:
            axes.legend(frameon=False, fontsize=8, loc="lower right")
