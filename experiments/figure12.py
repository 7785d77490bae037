"""Figure 12 as a picture: the agents' views, and each round's probabilities. Needs matplotlib."""

from __future__ import annotations

import textwrap
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

import maze
from experiments.conversation import Conversation
from experiments.figures import COLOURS, plain

CELL_COLOURS = ListedColormap(["white", "0.15", "0.8", "white", "white"])  # in the order of maze.SYMBOLS
MOST_ARMS = 8  # a sweep has dozens


def draw(conversation: Conversation, path: Path) -> None:
    arms = list(conversation.forecasts.items())[:MOST_ARMS]
    rounds = max(len(forecasts) for _, forecasts in arms)
    figure = Figure(figsize=(max(9, 1.9 * rounds), 3.2 + 1.5 * len(arms)), layout="constrained")
    correct = maze.MOVES[conversation.move]
    title = f"Figure 12: one conversation. {conversation.title}: the correct move is {correct}, in green"
    figure.suptitle(plain(f"{title}\n{conversation.source}"))
    top, *bottom = figure.subfigures(1 + len(arms), squeeze=False, height_ratios=[2.7] + [1.5] * len(arms))[:, 0]

    names = [*conversation.names, "the whole maze"]
    for axes, name, view in zip(top.subplots(1, len(names)), names, conversation.views, strict=True):
        draw_view(axes, view)
        axes.set_title(name, fontsize=10)
    for row, (arm, forecasts) in zip(bottom, arms, strict=True):
        distortion = arm.uncalibrated.name if arm.uncalibrated != arm.honest else ""
        lines = [*textwrap.wrap(arm.in_words, 24, break_on_hyphens=False), distortion, ""]
        label = "\n".join(lines[:3])  # three lines each, so that the rows align
        row.supylabel(plain(label), fontsize=9)
        for k, axes in enumerate(row.subplots(1, rounds, sharey=True, squeeze=False)[0]):
            if k < len(forecasts):
                draw_forecast(axes, forecasts[k], conversation.move)
                axes.set_title(f"round {conversation.speaker(arm, k)}", fontsize=9)
            else:
                axes.set_axis_off()
    figure.savefig(path, dpi=130)


def draw_view(axes: Any, view: np.ndarray) -> None:
    size = len(maze.draw(view))
    cells = view[:-1].reshape(size, size)
    axes.pcolormesh(cells, cmap=CELL_COLOURS, vmin=0, vmax=4, edgecolors="0.6", linewidth=0.5)
    for (row, column), cell in np.ndenumerate(cells):
        if maze.SYMBOLS[cell] in "?*":
            axes.text(column + 0.5, row + 0.5, maze.SYMBOLS[cell], ha="center", va="center", color="0.35")
    row, column = divmod(int(view[-1]), size)
    axes.plot(column + 0.5, row + 0.5, "o", color=COLOURS["distorted"], markersize=11)
    axes.set(xticks=[], yticks=[], aspect="equal", ylim=(size, 0))


def draw_forecast(axes: Any, p: np.ndarray, move: int) -> None:
    colours = [COLOURS["conv"] if i == move else "0.6" for i in range(4)]
    bars = axes.bar(maze.MOVES, np.nan_to_num(p), color=colours)
    if not np.isnan(p[0]):
        axes.bar_label(bars, fmt="%.2f", fontsize=8)
    axes.set(ylim=(0, 1.25), yticks=[0, 1])
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)
