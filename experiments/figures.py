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
from experiments.printing import chat_figure_lines, parts_used, spread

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

SUCCESS_AXIS = {"ylim": (-0.02, 1.02), "ylabel": "share of mazes solved"}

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


def titled(figure: Figure, title: str, *sentences: str) -> None:
    """One title above, and a small caption below for all the rest."""
    figure.get_layout_engine().set(h_pad=0.1)  # type: ignore[union-attr, call-arg]
    figure.suptitle(plain(title), fontsize=14)
    caption = textwrap.fill(" ".join(sentences), width=int(15 * figure.get_figwidth()))
    figure.supxlabel(plain(caption), fontsize=8.5, color="0.35")


# The paper's figures


def parity(figure: Figure, rows: list[Row], results: Results) -> None:
    config = results["config"]
    theory = {row["round"]: row["theory"] for row in rows if Arm.of(row).slug in ("prob", "history")}
    smallest = min([row["excess_loss"] for row in rows if row["excess_loss"] > 1e-9], default=1)
    groups = by_distortion(rows)
    for axes, arms in panels(figure, groups):
        if theory:
            axes.plot(
                list(theory), list(theory.values()), color="0.85", linewidth=9, label="Theorem 3.2 (the wide band)"
            )
        draw_curves(axes, arms, "excess_loss")
        if smallest < 1e-3 and not any(arm.biased for arm in arms):  # a linear axis would hide the last rounds
            axes.set_yscale("symlog", linthresh=smallest)
            axes.set_ylim(0, 1.5 * axes.get_ylim()[1])
        axes.set_ylabel("squared loss above the Bayes risk")
        legend_below(axes)

    title = "Chained parity: the excess loss after each round"
    caption = ["We computed the results of the paper's §3 with exact Bayes agents."]
    if any(Arm.of(row).biased for row in rows):
        title = "Chained parity with biased reports"
        caption = ["We computed the results of the paper's §4.", *name_distortions(figure, groups)]
    if "gpt" in config["model"]:
        caption[0] = "This is our version of the paper's Figure 3, with GPTs. The oracle is the exact Bayes agent."
    if config["warp"]:
        caption.append("Biased reports also pass through arcsinh.")
    if any(row["protocol"] == "action" and row["round"] > 2 and row["theory"] for row in rows):
        caption.append(ZIGZAG)
    if any("excess_without_leak" in row and row["excess_loss"] < 0.9 * row["theory"] for row in rows):
        caption.append(DIP)
    titled(figure, title, *caption)


ZIGZAG = (
    "An action reveals only the first bit (Theorem 3.3), so Alice keeps repeating her forecast of round 1, "
    "and Bob his forecast of round 2."
)
DIP = (
    "A GPT's loss can dip below the theory, because its message also varies with its later bits, "
    "and the partner learns to read them."
)


def mazes(figure: Figure, rows: list[Row], results: Results) -> None:
    config = results["config"]
    groups = by_distortion(rows)
    for axes, arms in panels(figure, groups):
        draw_success(axes, arms)
    source = "We replicate the paper's §5.1."
    if any(Arm.of(row).biased for row in rows):
        source = "We replicate the paper's Figures 4 and 5, with a bias that we chose."
    caption = [source, *name_distortions(figure, groups), parts_used(config), f"Bars show the {spread(rows)}."]
    titled(figure, f"Mazes of {config['size']} × {config['size']} solved after each round", *caption)


def name_distortions(figure: Figure, groups: list[Curves]) -> list[str]:
    """Several panels get their distortions as titles. A single panel's is returned, as a sentence for the caption."""
    distortions = [[arm.uncalibrated.name for arm in arms if arm.uncalibrated != arm.honest] for arms in groups]
    if len(groups) == 1:
        return [f"The distortion is: {name}." for name in distortions[0][:1]]
    for axes, names in zip(figure.axes, distortions, strict=True):
        axes.set_title(names[0], fontsize=11)
    return []


def chat(figure: Figure, rows: list[Row], results: Results) -> None:
    """A panel for each of Figures 7, 8 and 10 that the run can show, and one for the arms that are in none of them."""
    arms = curves(rows)
    contents = {}
    for title, (calibrated, rival) in chat_figures(arms).items():
        shown = [calibrated.uncalibrated, calibrated, rival]
        shown += [arm for arm in arms if arm.protocol == "solo" and rival.protocol == "full"]
        caption = "\n".join(chat_figure_lines(results, calibrated, rival))
        contents[title, caption] = {arm: curve for arm, curve in arms.items() if arm in shown}
    if others := [arm for arm in arms if not any(arm in panel for panel in contents.values())]:
        shown = [arm for arm in arms if arm in others or arm.slug == "prob"]
        contents["The other conditions" if contents else "Success by round", ""] = {arm: arms[arm] for arm in shown}
    for (title, caption), (axes, panel) in zip(contents, panels(figure, list(contents.values())), strict=True):
        draw_success(axes, panel)
        axes.set_title(title.replace("Figure", "As Figure"), fontsize=11)
        axes.get_legend().set_title(caption, prop={"size": 9})
    source = "We replicate the paper's §5.2."
    bars = f"Bars show the {spread(rows)}."
    titled(figure, "Mazes solved by chat models", source, parts_used(results["config"]), bars)


def conversation(title: str, about: str, views: dict[str, np.ndarray], talks: Played, move: int) -> Figure:
    """Figure 12: the agents' views, and each round's probabilities, with the correct move in green."""
    rounds = max(len(talk.forecasts) for talk in talks.values())
    figure = Figure(figsize=(max(9, 1.9 * rounds), 3.3 + 1.8 * len(talks)), layout="constrained")
    key = "The dot is the walker, * the goal, and ? a hidden cell. Bars are the speaker's probabilities."
    titled(figure, title, key, "The correct move is green.", "The layout follows the paper's Figure 12.", about)
    top, *bottom = figure.subfigures(1 + len(talks), squeeze=False, height_ratios=[2.5] + [1.8] * len(talks))[:, 0]
    for axes, (name, view) in zip(top.subplots(1, len(views)), views.items(), strict=True):
        draw_view(axes, view)
        axes.set_title(name, fontsize=10)
    for row, (arm, talk) in zip(bottom, talks.items(), strict=True):
        words = in_words(arm)
        if arm.uncalibrated != arm.honest:
            words += f" ({arm.uncalibrated.name})"
        row.suptitle(f"Sending: {words}", x=0.02, ha="left", fontsize=10, weight="bold")
        for k, p in enumerate(talk.forecasts):
            axes = row.add_subplot(1, rounds, k + 1, ylim=(0, 1.25), yticks=[0, 1])
            bars = axes.bar(maze.MOVES, np.nan_to_num(p), color=[GREEN if i == move else "0.6" for i in range(4)])
            axes.bar_label(bars, ["" if np.isnan(x) else f"{x:.2f}" for x in p], fontsize=8)
            speaker = f"round {arm.speaker(k, list(views)[:-1])}"
            if arm.protocol == "action" and not np.isnan(p[0]):
                speaker += f' sends "{maze.MOVES[p.argmax()]}"'
            axes.set_title(speaker, fontsize=9)
            axes.tick_params(labelsize=8)
            axes.spines[["top", "right"]].set_visible(False)
    return figure


def draw_view(axes: Any, view: np.ndarray) -> None:
    size = len(maze.draw(view))
    cells = view[:-1].reshape(size, size)
    colours = ListedColormap(["white", "0.15", "0.8", "white", "white"])  # in the order of maze.SYMBOLS
    axes.pcolormesh(cells, cmap=colours, vmin=0, vmax=4, edgecolors="0.6", linewidth=0.5)
    for (row, column), cell in np.ndenumerate(cells):
        if maze.SYMBOLS[cell] in "?*" and row * size + column != view[-1]:
            axes.text(column + 0.5, row + 0.5, maze.SYMBOLS[cell], ha="center", va="center", color="0.35")
    row, column = divmod(int(view[-1]), size)
    axes.plot(column + 0.5, row + 0.5, "o", color=RED, markersize=11)
    axes.set(xticks=[], yticks=[], aspect="equal", ylim=(size, 0))


def warm_up(figure: Figure, rows: list[Row], results: Results) -> None:
    titled(figure, "A probability reveals what an action hides", "We computed the paper's warm-up example (App. B).")
    axes = figure.add_subplot(ylabel="probability of the correct action")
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


def draw_success(axes: Any, arms: Curves) -> None:
    draw_curves(axes, arms, "success")
    axes.set(**SUCCESS_AXIS)
    legend_below(axes)


def legend_below(axes: Any) -> None:
    place = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.15)}
    axes.legend(frameon=False, fontsize=9, ncols=2, handlelength=4, labelspacing=1, **place)


def draw_curves(axes: Any, arms: Curves, key: str) -> None:
    """Arms whose curves lie on each other are drawn once, and share a label."""
    axes.set_prop_cycle(color=OWN_COLOURS)
    alike: dict[tuple[float, ...], list[Arm]] = {}
    for arm, curve in arms.items():
        alike.setdefault(tuple(round(row[key], 9) for row in curve), []).append(arm)
    for same in alike.values():
        curve = arms[same[0]]
        look = style(same[0]) | {"label": "\n= ".join(map(in_words, same))}
        draw_curve(axes, [row["round"] for row in curve], curve, key, look)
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
        words = "biased" if arm.biased else "rounded"
        if arm.model == "oracle":
            words = f"oracle: {words}"
    if arm.is_snapped:
        words += ", snapped (App. D)"
    if arm.raw:
        words += ", taken as it is"
    if arm.calibrate != "none":
        words += f", then {REPAIRED[arm.calibrate]}"
    return plain(words)


# Ours


def sweep(figure: Figure, rows: list[Row], results: Results) -> None:
    """Final success against c, with a panel for each λ, and against the decimals of a message."""
    config = results["config"]
    final = {arm: curve[-1] for arm, curve in curves(rows).items()}
    anchorings = sorted(config["anchoring"])
    has_rounding = len(config["round_to"]) > 1  # one point makes no curve
    count = len(anchorings) + has_rounding
    figure.set_size_inches(2.5 + 3.6 * count, 4.2)
    caption = (
        f"Success is measured after round {config['rounds']}. Reports are timid if c < 1, and overconfident if c > 1."
    )
    titled(figure, "How much harm each bias does", caption, parts_used(config), f"Bars show the {spread(rows)}.")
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
        axes.set(xlabel="confidence c", title=f"anchoring λ = {anchoring:g}", xscale="log")
        ticks = sorted({float(f"{c:.1g}") for c in config["confidence"]})
        axes.set_xticks(ticks, [f"{c:g}" for c in ticks])
        axes.minorticks_off()
    if has_rounding:
        draw_panel(all_axes[-1], "round_to", [arm for arm in final if arm.round_to])
        all_axes[-1].set(xlabel="decimals in a message", xticks=config["round_to"], title="honest, but rounded")
    all_axes[0].set(**SUCCESS_AXIS)
    all_axes[-1].legend(frameon=False, fontsize=9, loc="best")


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
    figure.set_size_inches(max(7, 1 + 3.4 * len(shown)), 4.8)
    caption = [
        f"Each point is a bin of ten or more reports from round {first_reply}. Calibrated reports lie on the diagonal."
    ]
    if "model" in shown[0] and chosen.biased:
        caption.append(f"The bias is {chosen.uncalibrated.name}.")
    titled(figure, "Are the reports calibrated, whatever the previous message said?", *caption)
    all_axes = figure.subplots(1, len(shown), sharey=True, squeeze=False)[0]
    for axes, row in zip(all_axes, shown, strict=True):
        axes.plot([0, 1], [0, 1], color="0.8")
        for part, look in parts(row).items():
            if points := [point[:2] for point in row["reliability"][part] if point[2] >= 10]:
                axes.plot(*np.transpose(points), **look)
        title = in_words(Arm.of(row)) if "model" in row else (REPAIRED | LOGGED)[row["calibrate"]]
        axes.set_title(title, fontsize=10)
        axes.set(xlabel="reported probability")
    all_axes[0].set_ylabel("how often the action was correct")
    lines, labels = all_axes[0].get_legend_handles_labels()
    if lines:
        all_axes[-1].legend(lines, labels, frameon=False, fontsize=9, loc="upper left")


def parts(row: Row) -> dict[str, dict[str, str]]:
    if row["round"] == 1:
        return {"other": {"label": "all actions", "color": BLUE, "marker": "o"}}
    return {
        "favoured": {"label": "the previous message's choice", "color": BLUE, "marker": "o"},
        "other": {"label": "the other actions", "color": ORANGE, "marker": "s"},
    }
