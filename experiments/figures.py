"""The figures. All but Figure 12 are drawn from results.json alone. Needs matplotlib, the optional `plot` extra."""

from __future__ import annotations

import math
import textwrap
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

import maze
from experiments.arms import Arm, Played, Results, Row, chat_figures, curves
from experiments.printing import REPAIRS, chat_figure_lines, parts_used, spread

# Each kind of curve has a colour of Okabe and Ito's, which colour-blind readers can tell apart. Curves may lie on top
# of each other, so it also has a line, a marker and a marker size. Repairs are small, so that the honest curve shows.
LOOKS = {
    "prob": ("#0072B2", "-", "o", 11),
    "action": ("#E69F00", "-.", "^", 8),
    "sampled": ("#56B4E9", (0, (6, 2)), "p", 9),
    "full": ("#999999", (0, (3, 1, 1, 1, 1, 1)), "v", 7),
    "solo": ("#000000", "none", "*", 10),
    "distorted": ("#D55E00", (0, (8, 2)), "x", 8),
    "snapped": ("#000000", (0, (2, 2)), "+", 9),
    "self": ("#CC79A7", (0, (1, 2)), "s", 6),
    "conv": ("#009E73", (0, (4, 4)), "D", 3.5),
    "rare": ("#8C6D31", (0, (2, 4)), "1", 10),
}
OWN_COLOURS = ["#332288", "#882255", "#117733", "#999933"]  # for protocols of your own, in turn
BLUE, ORANGE, RED, GREEN = (LOOKS[kind][0] for kind in ("prob", "action", "distorted", "conv"))
REPAIRED = {"self": "self-calibrated", "conv": "conversation-calibrated", "rare": "the rare-action rule"}
LOGGED = {"none": "as logged", "saved": "calibrated"}  # the calibrate command's other rows

Curves = dict[Arm, list[Row]]


def draw(folder: Path, results: Results) -> list[str]:
    """Draw a run's figures into a folder, and return their names."""
    painters = {}
    by_command = {"maze": mazes, "llm": chat, "parity": parity, "warmup": warm_up, "sweep": sweep}
    if results["config"]["command"] in by_command:
        painters["figure.png"] = by_command[results["config"]["command"]]
    if any(row.get("reliability") and row["calibrate"] != "none" for row in results["rows"]):
        painters["reliability.png"] = reliability
    for name, paint in painters.items():
        figure = Figure(figsize=(7, 4), layout="constrained")
        paint(figure, results["rows"], results)
        figure.savefig(folder / name, dpi=130)
    return list(painters)


def plain(text: str) -> str:
    """matplotlib would read a name with dollar signs as a formula."""
    return text.replace("$", r"\$")


# The paper's figures


def parity(figure: Figure, rows: list[Row], results: Results) -> None:
    config = results["config"]
    speakers = "GPTs" if "gpt" in config["model"] else "the exact oracle"
    figure.suptitle(f"Chained parity, with {speakers}")
    theory = {row["round"]: row["theory"] for row in rows if Arm.of(row).slug in ("prob", "history")}
    smallest = min([row["excess_loss"] for row in rows if row["excess_loss"] > 1e-9], default=1)
    for axes, arms in panels(figure, by_distortion(rows)):
        if theory:
            axes.plot(list(theory), list(theory.values()), color="0.85", linewidth=9, label="Theorem 3.2")
        draw_curves(axes, arms, "excess_loss")
        axes.set_title(parity_title(arms, config["warp"]), fontsize=11)
        if smallest < 1e-3 and not any(arm.biased for arm in arms):  # a linear axis would hide the last rounds
            axes.set_yscale("symlog", linthresh=smallest)
            axes.set_ylim(bottom=0)
        axes.set_ylabel("squared loss above the Bayes risk")
        legend_below(axes)
    notes = []
    if any(row["protocol"] == "action" and row["round"] > 2 and row["theory"] for row in rows):
        notes.append(ZIGZAG)
    if any("excess_without_leak" in row and row["excess_loss"] < 0.9 * row["theory"] for row in rows):
        notes.append(DIP)
    figure.supxlabel("\n".join(notes), fontsize=9)


ZIGZAG = """The actions' curve zigzags because an action passes on the first bit alone (Theorem 3.3):
in odd rounds Alice is back at p₁, and in even rounds Bob adds his own bit and reaches p₂."""
DIP = """The theory's curve is no lower bound: a learned message varies a little with the speaker's
later bits, and the partner can learn to read them early."""


def parity_title(arms: Curves, warp: bool) -> str:
    arm = list(arms)[-1]
    repairs = [REPAIRS[repair] for repair in ("self", "conv") if any(arm.calibrate == repair for arm in arms)]
    if not arm.biased:
        return "Figure 3: learned messages" if arm.model == "gpt" else "§3: exact messages"
    if repairs:
        title = f"§4: the repair by {' and '.join(repairs)}"
    else:
        title = "App. D: a receiver that snaps" if arm.model == "oracle" else "§4: biased reports"
    return f"{title}\nBias: {arm.uncalibrated.name}" + ", bent by arcsinh" * warp


def mazes(figure: Figure, rows: list[Row], results: Results) -> None:
    config = results["config"]
    figure.suptitle(f"Mazes of {config['size']} × {config['size']}\n{parts_used(config)}", fontsize=11)
    for axes, arms in panels(figure, by_distortion(rows)):
        draw_success(axes, arms, spread(rows))
        arm = max(arms, key=lambda arm: arm.uncalibrated != arm.honest)
        if arm.biased and arm.anchoring:
            axes.set_title(f"Figure 5: confidence and anchoring bias (our {arm.uncalibrated})", fontsize=11)
        elif arm.biased:
            axes.set_title(f"Figure 4: confidence bias alone (our {arm.uncalibrated})", fontsize=11)
        else:
            axes.set_title(f"Messages {arm.uncalibrated}" if arm.round_to else "§5.1: honest messages", fontsize=11)


def chat(figure: Figure, rows: list[Row], results: Results) -> None:
    """A panel for each of Figures 7, 8 and 10 that the run can show, and one for the arms that are in none of them."""
    figure.suptitle(plain(f"§5.2: mazes. {parts_used(results['config'])}"))
    arms = curves(rows)
    contents = {}
    for title, (calibrated, rival) in chat_figures(arms).items():
        shown = [calibrated.uncalibrated, calibrated, rival]
        shown += [arm for arm in arms if arm.protocol == "solo" and rival.protocol == "full"]
        caption = "\n".join(chat_figure_lines(results, calibrated, rival))
        contents[title, caption] = {arm: curve for arm, curve in arms.items() if arm in shown}
    if others := [arm for arm in arms if not any(arm in panel for panel in contents.values())]:
        shown = [arm for arm in arms if arm in others or arm.slug == "prob"]
        contents["The other arms" if contents else "Success by round", ""] = {arm: arms[arm] for arm in shown}
    for (title, caption), (axes, panel) in zip(contents, panels(figure, list(contents.values())), strict=True):
        draw_success(axes, panel, spread(rows))
        axes.set_title(title, fontsize=11)
        axes.get_legend().set_title(caption, prop={"size": 9})


def conversation(title: str, views: dict[str, np.ndarray], talks: Played, move: int) -> Figure:
    """Figure 12: the agents' views, and each round's probabilities, with the correct move in green."""
    rounds = max(len(talk.forecasts) for talk in talks.values())
    figure = Figure(figsize=(max(9, 1.9 * rounds), 3.2 + 1.5 * len(talks)), layout="constrained")
    figure.suptitle(plain(f"Figure 12: one conversation. {title}"))
    figure.supxlabel("Each speaker's probabilities. The correct move is green. An action is the tallest bar.", size=9)
    top, *bottom = figure.subfigures(1 + len(talks), squeeze=False, height_ratios=[2.7] + [1.5] * len(talks))[:, 0]
    for axes, (name, view) in zip(top.subplots(1, len(views)), views.items(), strict=True):
        draw_view(axes, view)
        axes.set_title(name, fontsize=10)
    for row, (arm, talk) in zip(bottom, talks.items(), strict=True):
        distortion = arm.uncalibrated.name if arm.uncalibrated != arm.honest else ""
        lines = [*textwrap.wrap(in_words(arm), 24, break_on_hyphens=False), distortion, ""]
        row.supylabel("\n".join(lines[:3]), fontsize=9)  # three lines each, so that the rows align
        for k, p in enumerate(talk.forecasts):
            axes = row.add_subplot(1, rounds, k + 1, ylim=(0, 1.25), yticks=[0, 1])
            bars = axes.bar(maze.MOVES, np.nan_to_num(p), color=[GREEN if i == move else "0.6" for i in range(4)])
            axes.bar_label(bars, ["" if np.isnan(x) else f"{x:.2f}" for x in p], fontsize=8)
            axes.set_title(f"round {arm.speaker(k, list(views)[:-1])}", fontsize=9)
            axes.tick_params(labelsize=8)
            axes.spines[["top", "right"]].set_visible(False)
    return figure


def draw_view(axes: Any, view: np.ndarray) -> None:
    size = len(maze.draw(view))
    cells = view[:-1].reshape(size, size)
    colours = ListedColormap(["white", "0.15", "0.8", "white", "white"])  # in the order of maze.SYMBOLS
    axes.pcolormesh(cells, cmap=colours, vmin=0, vmax=4, edgecolors="0.6", linewidth=0.5)
    for (row, column), cell in np.ndenumerate(cells):
        if maze.SYMBOLS[cell] in "?*":
            axes.text(column + 0.5, row + 0.5, maze.SYMBOLS[cell], ha="center", va="center", color="0.35")
    row, column = divmod(int(view[-1]), size)
    axes.plot(column + 0.5, row + 0.5, "o", color=RED, markersize=11)
    axes.set(xticks=[], yticks=[], aspect="equal", ylim=(size, 0))


def warm_up(figure: Figure, rows: list[Row], results: Results) -> None:
    axes = figure.add_subplot(title="App. B: the warm-up", ylabel="probability of the correct action")
    draw_curves(axes, curves(rows), "accuracy")
    axes.legend(frameon=False)


def by_distortion(rows: list[Row]) -> list[Curves]:
    """The arms of each distortion, each time with the undistorted arms beside them."""
    arms = curves(rows)
    undistorted = {arm: curve for arm, curve in arms.items() if arm.uncalibrated == arm.honest}
    groups: dict[object, Curves] = {}
    for arm, curve in arms.items():
        if arm not in undistorted:
            distortion = (arm.confidence, arm.anchoring, arm.round_to)
            groups.setdefault(distortion, dict(undistorted))[arm] = curve
    return list(groups.values()) or [undistorted]


def panels(figure: Figure, contents: list[Curves]) -> list[tuple[Any, Curves]]:
    columns = 2 if len(contents) == 4 else min(len(contents), 3)
    lines = math.ceil(len(contents) / columns)
    figure.set_size_inches(3 + 4.6 * columns, 5.2 * lines)
    return [(figure.add_subplot(lines, columns, i), group) for i, group in enumerate(contents, 1)]


def draw_success(axes: Any, arms: Curves, bars: str) -> None:
    draw_curves(axes, arms, "success")
    success_axis(axes, bars)
    legend_below(axes)


def success_axis(axes: Any, bars: str) -> None:
    axes.set(ylim=(-0.02, 1.02), ylabel=f"mazes solved (bars: {bars})")


def legend_below(axes: Any) -> None:
    axes.legend(frameon=False, fontsize=9, loc="upper center", bbox_to_anchor=(0.5, -0.13), ncols=2, handlelength=4)


def draw_curves(axes: Any, arms: Curves, key: str) -> None:
    axes.set_prop_cycle(color=OWN_COLOURS)
    for arm, curve in arms.items():
        draw_curve(axes, [row["round"] for row in curve], curve, key, style(arm))
    axes.set_xlabel("round")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def draw_curve(axes: Any, x: list[float], rows: list[Row], key: str, look: dict[str, Any]) -> None:
    [line] = axes.plot(x, [row[key] for row in rows], **look)
    if f"{key}_ci" in rows[0]:
        low, high = np.transpose([row[f"{key}_ci"] for row in rows])
        axes.vlines(x, low, high, color=line.get_color())
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)


def style(arm: Arm) -> dict[str, Any]:
    kind = arm.protocol if arm == arm.honest else "distorted"
    if arm.calibrate != "none":
        kind = arm.calibrate
    if arm.is_snapped:
        kind = "snapped"
    is_second_of_its_kind = arm.model == "oracle" or arm.solo_of == "bob" or arm.protocol == "sampled" != kind
    colour, line, marker, size = LOOKS.get(kind, (None, (0, (6, 2)), "+", 9))  # a protocol of your own
    look = {"color": colour, "linestyle": line, "marker": marker, "markersize": size, "markerfacecolor": "none"}
    if is_second_of_its_kind:
        look |= {"linewidth": 0.8, "markersize": 1.5 * size}
    return look | {"label": in_words(arm)}


def in_words(arm: Arm) -> str:
    """For legends: biased, then conversation-calibrated."""
    words = str(arm.honest)
    if arm.biased or arm.round_to:
        words = "oracle: " * (arm.model == "oracle") + ("biased" if arm.biased else "rounded")
        words += ", snapped (App. D)" * arm.is_snapped + ", taken as it is" * arm.raw
    if arm.calibrate != "none":
        words += f", then {REPAIRED[arm.calibrate]}"
    return plain(words)


# Ours


def sweep(figure: Figure, rows: list[Row], results: Results) -> None:
    """Final success against c, with a panel for each λ, and against the decimals of a message."""
    config = results["config"]
    final = {arm: curve[-1] for arm, curve in curves(rows).items()}
    anchorings = sorted(config["anchoring"])
    count = len(anchorings) + bool(config["round_to"])
    figure.set_size_inches(2.5 + 3.6 * count, 4.2)
    figure.suptitle(f"Success after round {config['rounds']}. {parts_used(config)}", fontsize=11)
    all_axes = figure.subplots(1, count, sharey=True, squeeze=False)[0]

    def draw_panel(axes: Any, setting: str, arms: list[Arm]) -> None:
        axes.axhline(final[Arm("gpt", "prob")]["success"], color=BLUE, linewidth=1, label="honest")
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
    success_axis(all_axes[0], spread(rows))
    all_axes[0].legend(frameon=False, fontsize=9, loc="lower right")


def reliability(figure: Figure, rows: list[Row], results: Results) -> None:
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
        for part, look in parts(row).items():
            if points := [point[:2] for point in row["reliability"][part] if point[2] >= 10]:
                axes.plot(*np.transpose(points), **look)
        title = in_words(Arm.of(row)) if "model" in row else (REPAIRED | LOGGED)[row["calibrate"]]
        if "model" in row and chosen.biased:
            title += f"\n{chosen.uncalibrated.name}"
        axes.set_title(title, fontsize=10)
        axes.set(xlabel="reported probability", aspect="equal")
    all_axes[0].set_ylabel("how often the action was correct (bins of 10+)")
    handles = {label: line for axes in all_axes for line, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    if handles:
        figure.legend(handles.values(), handles.keys(), frameon=False, loc="outside lower center", ncols=2)


def parts(row: Row) -> dict[str, dict[str, str]]:
    if row["round"] == 1:
        return {"other": {"label": "all actions", "color": BLUE, "marker": "o"}}
    return {
        "favoured": {"label": "the previous message's choice", "color": BLUE, "marker": "o"},
        "other": {"label": "the other actions", "color": ORANGE, "marker": "s"},
    }
