"""Figure 12: one conversation of a finished run, played again from its saved models or cached replies."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import numpy as np

import maze
import report
from experiments import chat_models, folders, mazes, output, tables
from experiments.arms import Arm, calibrator_title
from experiments.conversation import Conversation
from experiments.maze_sets import Mazes
from experiments.rows import Played
from report import InputError

AGENTS = ("Alice", "Bob", "Carol", "Dave")


def show(args: Namespace, run: Namespace) -> None:
    """`args` are the flags of show, and `run` those of the finished run. Its first seed is shown."""
    stored = report.load(args.out)
    if args.case != "any" and not args.step:
        pairs([Arm.of(row) for row in stored["rows"]], args.case)  # refuses before any playing
    seed = run.seed[0]
    script = chat_models if run.command == "llm" else mazes
    test = script.test_set(run, seed)
    if args.maze and args.maze > len(test.walls):
        raise InputError(f"--maze {args.maze} does not exist: use 1 to {len(test.walls)}")

    # A cached reply is found by its maze's number, so a finished chat run is replayed whole. Any other
    # plays the chosen maze alone, which for a chat model saves calls.
    is_replay = run.command == "llm" and not args.test_mazes
    number = args.maze
    if args.step or (run.command == "llm" and not is_replay):
        number = number or 1
    skipped = 0
    if is_replay:
        run.max_calls = 0
    elif number:
        skipped = number - 1
        test = replace(test, walls=test.walls[[skipped]], owner=test.owner[[skipped]])
    played = script.replay(run, seed, test)

    candidates = np.arange(len(test.steps.move))
    if number:
        candidates = candidates[test.steps.maze + skipped == number - 1]
    if args.step and args.step > len(candidates):
        raise InputError(f"--step {args.step} does not exist: this maze has {len(candidates)} moves")
    step = candidates[args.step - 1] if args.step else clearest_step(played, test, candidates, args.case)

    conversation = Conversation(
        title=f"Maze {test.steps.maze[step] + skipped + 1}, move {test.moves_made[step] + 1}",
        source=source(run),
        names=[AGENTS[i] if i < len(AGENTS) else f"agent {i + 1}" for i in range(test.agents)],
        views=[view[step] for view in (*test.views, test.whole_view)],
        move=test.steps.move[step],
        forecasts={arm: forecasts[:, 0, step] for arm, forecasts in played.items()},
    )
    print(as_text(conversation))
    if output.can_draw():
        from experiments import figure12

        path = Path(args.out, "conversation.png")
        with folders.writing(path, stored["config"]) as draft:
            figure12.draw(conversation, draft)
        output.say(f"Drew {path}.")


def source(run: Namespace) -> str:
    if run.command == "llm":
        text = f"Model: {tables.chat_models(run.model)}."
    elif "gpt" in run.model:
        text = f"Network: {tables.NETWORKS[run.encoding]}."
    else:
        text = "The exact Bayes oracle speaks."
    if {"self", "conv"} & set(run.calibrate):
        text += f" Calibrator: {calibrator_title(run.calibrator)}."
    return text


def clearest_step(played: Played, test: Mazes, candidates: np.ndarray, case: str) -> int:
    """The step on which the conversation, or the case's better arm, makes the most difference."""
    moves = test.steps.move[candidates]
    belief = {arm: forecasts[:, 0, candidates, moves] for arm, forecasts in played.items()}  # P(correct), by round
    if case == "any":
        first_arm = next(iter(belief.values()))
        return int(candidates[np.nan_to_num(first_arm[-1] - first_arm[0], nan=-2).argmax()])

    for better, worse in pairs(played, case):
        gain = belief[better][-1] - belief[worse][-1]  # NaN where either has no forecast
        better_is_right = played[better][-1, 0, candidates].argmax(1) == moves
        worse_is_wrong = played[worse][-1, 0, candidates].argmax(1) != moves
        is_example = better_is_right & worse_is_wrong & ~np.isnan(gain)
        if is_example.any():
            return int(candidates[is_example][gain[is_example].argmax()])
    raise InputError(f"no step here is right with {better} and wrong with {worse}: try more mazes, or --case any")


def pairs(arms: Collection[Arm], case: str) -> list[tuple[Arm, Arm]]:
    """The arms that the case compares, each as (better, worse), with conversation calibration first."""
    if case == "gap":
        found = [(arm, Arm(arm.model, "action")) for arm in arms if arm == Arm(arm.model, "prob")]
        needs = "--protocol prob action"
    else:
        found = [(arm, arm.uncalibrated) for arm in arms if arm.calibrate != "none"]
        needs = "--calibrate conv"
    found = [(better, worse) for better, worse in found if worse in arms]
    if not found:
        raise InputError(f"--case {case} needs other arms than this run has: run the experiment with {needs}")
    return sorted(found, key=lambda pair: pair[0].calibrate != "conv")


def as_text(conversation: Conversation) -> str:
    move = conversation.move
    lines = [f"{conversation.title}. The walker is at [ ]. The correct move is {maze.MOVES[move]}."]
    lines += [conversation.source, ""]
    grids = [grid_lines(view) for view in conversation.views]
    names = [f" {name}" for name in (*conversation.names, "whole maze")]
    lines += [report.table(names, list(zip(*grids, strict=True))), ""]

    header = ["", *maze.MOVES, "decision"]
    header[1 + move] += " (correct)"
    for arm, forecasts in conversation.forecasts.items():
        table = [[conversation.speaker(arm, k), *forecast_cells(p, move)] for k, p in enumerate(forecasts)]
        note = " (only the decision is sent)" if arm.protocol == "action" else ""
        lines += [report.printable(f"{arm}{note}"), report.table(header, table), ""]
    return "\n".join(lines).rstrip()


def forecast_cells(p: np.ndarray, move: int) -> list[str]:
    if np.isnan(p[0]):
        return ["-", "-", "-", "-", "no forecast"]
    mark = "✓" if p.argmax() == move else "✗"
    return [*(f"{report.bar(x, 10)} {x:.2f}" for x in p), f"{maze.MOVES[p.argmax()]} {mark}"]


def grid_lines(view: np.ndarray) -> list[str]:
    cells = [[f" {symbol} " for symbol in row] for row in maze.draw(view)]
    row, column = divmod(int(view[-1]), len(cells))
    cells[row][column] = f"[{cells[row][column].strip()}]"
    return ["".join(row) + "  " for row in cells]
