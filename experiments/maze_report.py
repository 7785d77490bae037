"""What the maze command prints, and the transcript files that it writes."""

from __future__ import annotations

from pathlib import Path

import maze
from experiments import arms, log_files, printing
from experiments.arms import Arm, Results, Talk
from experiments.maze_sets import Mazes
from experiments.maze_settings import GPT, GRID, PAPER, Settings


def describe(settings: Settings, results: Results) -> str:
    table = printing.success_table(results["rows"])
    return f"{heading(settings, results)}\n\n{table}\n{printing.summary(results['rows'], results['won_back'])}"


def heading(settings: Settings, results: Results) -> str:
    """Say which mazes were scored, and which network played."""
    origin = "unseen" if settings.size > 5 else "freshly drawn"  # a small maze may also be in the training set
    if settings.test_mazes:
        origin = "given"
    mazes = f"{results['mazes']:,} {origin} mazes of {settings.size} × {settings.size} cells"
    agents = "one agent" if settings.agents == 1 else f"{settings.agents} agents"
    lines = [f"Results for {agents} on {mazes}, {printing.seeds_in_words(settings.seed)}."]
    lines.append(printing.parts_used(results["config"]))
    if GRID.is_met(settings):
        lines.append("The grid network is not a GPT. To train a GPT, use --preset faithful, which is the default.")
    elif GPT.is_met(settings) and settings.preset == "paper":
        lines.append(printing.changes_in_words(settings.changes_to(PAPER)))
    elif GPT.is_met(settings):
        lines.append("This GPT is a small stand-in for the paper's. docs/departures.md lists what we changed.")
    if any(Arm.of(row).biased for row in results["rows"]):
        lines.append("The bias flattens a report if c < 1, and pulls it toward the previous message if λ > 0.")
    if "oracle" in settings.model:
        lines.append(f"The oracle is an exact Bayes agent. The cells are divided in {settings.splits} different ways.")
    return "\n".join(lines)


def write_transcript(path: Path, talk: Talk, mazes: Mazes) -> None:
    """Write a log with one conversation for each step. The steps of one maze share a value in the group column."""
    sent = arms.as_distribution(talk.messages[:, 0])  # (rounds, steps, 4)
    header = ["conversation", "round", "label", *(f"p_{move}" for move in maze.MOVES), "group"]
    lines = (
        [step + 1, k, maze.MOVES[move], *(f"{p:.6g}" for p in message), f"maze {mazes.steps.maze[step] + 1}"]
        for step, move in enumerate(mazes.steps.move)
        for k, message in enumerate(sent[:, step], 1)
    )
    log_files.write(path, header, lines)
