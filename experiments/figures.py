"""Figures, drawn from results.json alone. Needs matplotlib, the optional `plot` extra."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from experiments import folders, tables
from experiments.arms import REPAIRED, Arm, calibrator_title
from experiments.rows import Row, curves, spread

# Okabe and Ito's colours, which stay apart for colour-blind readers
COLOURS = {
    "prob": "#0072B2",
    "action": "#E69F00",
    "sampled": "#56B4E9",
    "history": "#56B4E9",
    "full": "#999999",
    "solo": "#000000",
    "distorted": "#D55E00",
    "self": "#CC79A7",
    "conv": "#009E73",
    "saved": "#009E73",
    "rare": "#8C6D31",
}
# Curves may lie on top of each other, so each kind also has a line and a marker of its own. Repairs are small and
# broken, so that the honest curve's large open circles show around them.
LOOKS: dict[str, dict[str, Any]] = {
    "prob": {"linestyle": "-", "marker": "o", "markersize": 11, "markerfacecolor": "none"},
    "action": {"linestyle": "-.", "marker": "^", "markersize": 8, "markerfacecolor": "none"},
    "sampled": {"linestyle": (0, (6, 2)), "marker": "p", "markersize": 9, "markerfacecolor": "none"},
    "history": {"linestyle": (0, (6, 2)), "marker": "+", "markersize": 9},
    "full": {"linestyle": (0, (3, 1, 1, 1, 1, 1)), "marker": "v", "markersize": 7},
    "solo": {"linestyle": "none", "marker": "*", "markersize": 10},
    "distorted": {"linestyle": (0, (8, 2)), "marker": "x", "markersize": 8},
    "self": {"linestyle": (0, (1, 2)), "marker": "s", "markersize": 6, "markerfacecolor": "none"},
    "conv": {"linestyle": (0, (4, 4)), "marker": "D", "markersize": 3.5},
    "rare": {"linestyle": (0, (2, 4)), "marker": "1", "markersize": 10},
}
LOGGED = {"none": "as logged", "saved": "calibrated"}  # the calibrate command's other rows

Curves = dict[Arm, list[Row]]


def draw(folder: str | Path, results: dict[str, Any]) -> list[Path]:
    config = results["config"]
    rows = results["rows"]
    painters = {}
    if config["command"] != "calibrate":
        by_command = {"maze": mazes, "llm": chat, "parity": parity, "warmup": warm_up, "sweep": sweep}
        painters["figure.png"] = by_command[config["command"]]
    if any(row.get("reliability") and row["calibrate"] != "none" for row in rows):
        painters["reliability.png"] = reliability
    else:  # the same command may have drawn one from other data
        folders.remove(Path(folder, "reliability.png"), config)
    for name, paint in painters.items():
        figure = Figure(figsize=(7, 4), layout="constrained")
        paint(figure, rows, config)
        with folders.writing(Path(folder, name), config) as draft:
            figure.savefig(draft, dpi=130)
    return [Path(folder, name) for name in painters]


def plain(text: str) -> str:
    """matplotlib would read a name with dollar signs as a formula."""
    return text.replace("$", r"\$")


# The paper's figures


def parity(figure: Figure, rows: list[Row], config: dict[str, Any]) -> None:
    speakers = "GPTs" if "gpt" in config["model"] else "the exact oracle in place of its GPTs"
    figure.suptitle(f"Figure 3: chained parity, with {speakers}")
    honest = [row for row in rows if row["protocol"] != "action" and Arm.of(row) == Arm.of(row).honest]
    theory = {row["round"]: row["theory"] for row in honest}
    smallest = min([row["excess_loss"] for row in rows if row["excess_loss"] > 1e-9], default=1)
    for axes, arms in panels(figure, rows):
        if theory:
            axes.plot(list(theory), list(theory.values()), color="0.85", linewidth=9, label="Theorem 3.2")
        draw_curves(axes, arms, "excess_loss")
        axes.set_title(next((f"Bias: {arm.uncalibrated.name}" for arm in arms if arm.biased), ""))
        axes.set_yscale("symlog", linthresh=smallest)
        axes.set(ylim=0, ylabel="squared loss above the Bayes risk")
        axes.legend(frameon=False, fontsize=9, loc="lower left")
    if any(row["protocol"] == "action" and row["round"] > 2 and row["theory"] for row in rows):
        figure.supxlabel(
            "The actions' curve zigzags because an action passes on the first bit alone (Theorem 3.3):\n"
            "in odd rounds Alice is back at p₁, and in even rounds Bob adds his own bit and reaches p₂.",
            fontsize=9,
        )


def mazes(figure: Figure, rows: list[Row], config: dict[str, Any]) -> None:
    figure.suptitle(f"Mazes of {config['size']} × {config['size']}. {parts_used(rows, config)}", fontsize=11)
    for axes, arms in panels(figure, rows):
        draw_success(axes, arms, spread(rows))
        arm = max(arms, key=lambda arm: arm.uncalibrated != arm.honest)
        if arm.biased and arm.anchoring:
            axes.set_title(f"Figure 5: confidence and anchoring bias ({arm.uncalibrated})", fontsize=11)
        elif arm.biased:
            axes.set_title(f"Figure 4: confidence bias alone ({arm.uncalibrated})", fontsize=11)
        else:
            axes.set_title(f"Messages {arm.uncalibrated}" if arm.round_to else "§5.1: honest messages", fontsize=11)


def chat(figure: Figure, rows: list[Row], config: dict[str, Any]) -> None:
    figure.suptitle(plain(f"§5.2: mazes with {tables.chat_models(config['model'])}"))
    for axes, arms in panels(figure, rows):
        draw_success(axes, arms, spread(rows))


def warm_up(figure: Figure, rows: list[Row], config: dict[str, Any]) -> None:
    axes = figure.add_subplot(title="App. B: the warm-up", ylabel="probability of the correct action")
    draw_curves(axes, curves(rows), "accuracy")
    axes.legend(frameon=False)


def parts_used(rows: list[Row], config: dict[str, Any]) -> str:
    if all(row["model"] == "oracle" for row in rows):
        return "The exact Bayes oracle."
    text = f"Network: {tables.NETWORKS[config['encoding']]}."
    if any(row["calibrate"] != "none" for row in rows):
        text += f" Calibrator: {calibrator_title(config['calibrator'])}."
    return text


def panels(figure: Figure, rows: list[Row]) -> list[tuple[Any, Curves]]:
    """A panel for each distortion, each with the undistorted arms beside it."""
    arms = curves(rows)
    undistorted = {arm: curve for arm, curve in arms.items() if arm.uncalibrated == arm.honest}
    groups: dict[object, Curves] = {}
    for arm, curve in arms.items():
        if arm not in undistorted:
            distortion = (arm.confidence, arm.anchoring, arm.round_to)
            groups.setdefault(distortion, dict(undistorted))[arm] = curve
    contents = list(groups.values()) or [undistorted]
    columns = min(len(contents), 3)
    lines = math.ceil(len(contents) / columns)
    figure.set_size_inches(3 + 4.6 * columns, 5.2 * lines)
    return [(figure.add_subplot(lines, columns, i), group) for i, group in enumerate(contents, 1)]


def draw_success(axes: Any, arms: Curves, bars: str) -> None:
    draw_curves(axes, arms, "success")
    axes.set(ylim=(-0.02, 1.02), ylabel=f"mazes solved (bars: {bars})")
    axes.legend(frameon=False, fontsize=9, loc="upper center", bbox_to_anchor=(0.5, -0.13), ncols=2, handlelength=4)


def draw_curves(axes: Any, arms: Curves, key: str) -> None:
    for arm, curve in arms.items():
        draw_curve(axes, [row["round"] for row in curve], curve, key, style(arm))
    axes.set_xlabel("round")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def draw_curve(axes: Any, x: list[float], rows: list[Row], key: str, look: dict[str, Any]) -> None:
    axes.plot(x, [row[key] for row in rows], **look)
    if f"{key}_ci" in rows[0]:
        low, high = np.transpose([row[f"{key}_ci"] for row in rows])
        axes.vlines(x, low, high, color=look["color"])
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def style(arm: Arm) -> dict[str, Any]:
    kind = arm.protocol if arm == arm.honest else "distorted"
    if arm.calibrate != "none":
        kind = arm.calibrate
    look = LOOKS[kind] | {"color": COLOURS[kind], "label": plain(arm.in_words)}
    is_second_of_its_kind = (
        arm.model == "oracle" or arm.solo_of == "bob" or (arm.protocol == "sampled" and kind != "sampled")
    )
    if is_second_of_its_kind:
        look |= {"linewidth": 0.8, "markersize": 1.5 * LOOKS[kind]["markersize"], "markerfacecolor": "none"}
    return look


# Ours


def sweep(figure: Figure, rows: list[Row], config: dict[str, Any]) -> None:
    """Final success against c, with a panel for each λ, and against the decimals of a message."""
    final = {arm: curve[-1] for arm, curve in curves(rows).items()}
    anchorings = sorted(config["anchoring"])
    count = len(anchorings) + bool(config["round_to"])
    figure.set_size_inches(2.5 + 3.6 * count, 4.2)
    figure.suptitle(f"Success after round {config['rounds']}. {parts_used(rows, config)}", fontsize=11)
    all_axes = figure.subplots(1, count, sharey=True, squeeze=False)[0]

    def draw_panel(axes: Any, setting: str, arms: list[Arm]) -> None:
        axes.axhline(final[Arm("gpt", "prob")]["success"], color=COLOURS["prob"], linewidth=1, label="honest")
        for repair in dict.fromkeys(arm.calibrate for arm in arms):
            points = sorted((final[arm] for arm in arms if arm.calibrate == repair), key=lambda row: row[setting])
            look = style(Arm("gpt", "prob", confidence=0.5, calibrate=repair))
            look["label"] = look["label"].replace("biased", "distorted")
            draw_curve(axes, [row[setting] for row in points], points, "success", look)

    for axes, anchoring in zip(all_axes, anchorings, strict=False):
        draw_panel(axes, "confidence", [arm for arm in final if arm.anchoring == anchoring and not arm.round_to])
        axes.set(xlabel="confidence c", title=f"anchoring λ = {anchoring:g}")
    if config["round_to"]:
        draw_panel(all_axes[-1], "round_to", [arm for arm in final if arm.round_to])
        all_axes[-1].set(xlabel="decimals in a message", xticks=config["round_to"], title="honest, but rounded")
    all_axes[0].set_ylabel(f"mazes solved (bars: {spread(rows)})")
    all_axes[0].legend(frameon=False, fontsize=9, loc="lower right")


def reliability(figure: Figure, rows: list[Row], config: dict[str, Any]) -> None:
    """The first reply, before and after each repair, split by what the previous message said.

    Self-calibration is right on average. Only conversation calibration is right for both parts.
    Later rounds show little: by then nearly every report is close to 0 or 1, and the bins between are almost empty.
    """
    scored = [row for row in rows if row.get("reliability") and row.get("seed") == rows[0].get("seed")]
    first_reply = min((row["round"] for row in scored if row["round"] > 1), default=1)
    shown = [row for row in scored if row["round"] == first_reply]
    if "model" in shown[0]:  # of several distortions, the most anchored one that was repaired
        chosen = Arm.of(max(shown, key=lambda row: (row["calibrate"] != "none", row["anchoring"])))
        shown = [row for row in shown if Arm.of(row).uncalibrated == chosen.uncalibrated]
    figure.set_size_inches(1 + 3.4 * len(shown), 4.8)
    figure.suptitle(f"Round {first_reply}: is a report right, whatever the previous message said?")
    all_axes = figure.subplots(1, len(shown), sharey=True, squeeze=False)[0]
    for axes, row in zip(all_axes, shown, strict=True):
        axes.plot([0, 1], [0, 1], color="0.8")
        for part, (label, look) in parts(row).items():
            if points := [point[:2] for point in row["reliability"][part] if point[2] >= 10]:
                axes.plot(*np.transpose(points), label=label, **look)
        title = Arm.of(row).in_words if "model" in row else (REPAIRED | LOGGED)[row["calibrate"]]
        axes.set_title(plain(title), fontsize=10)
        axes.set(xlabel="reported probability", aspect="equal")
    all_axes[0].set_ylabel("how often the action was correct (bins of 10+)")
    handles = {label: line for axes in all_axes for line, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    if handles:
        figure.legend(handles.values(), handles.keys(), frameon=False, loc="outside lower center", ncols=2)


def parts(row: Row) -> dict[str, tuple[str, dict[str, str]]]:
    blue = {"color": COLOURS["prob"], "marker": "o"}
    orange = {"color": COLOURS["action"], "marker": "s"}
    if row["round"] == 1:
        return {"other": ("all actions", blue)}
    return {"favoured": ("the previous message's choice", blue), "other": ("the other actions", orange)}
