"""Figure 12: one conversation of a finished run, played again from its saved models or cached replies."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

import maze
from experiments import arms, maze_sets, printing, runs
from experiments.arms import Arm, Played, Results
from experiments.maze_sets import Mazes
from experiments.settings import InputError, Need, device_setting, setting

AGENTS = ("Alice", "Bob", "Carol", "Dave")
SEARCHED = 1000  # mazes, for the clearest step


@dataclass(frozen=True)
class Settings:
    maze: int = setting("which scored maze, from 1", 0, limits=(1, math.inf))
    step: int = setting("which move, from 1; by default the one that the talk changes most", 0, limits=(1, math.inf))
    case: str = setting(
        "find a step where probabilities beat actions (gap), or calibration helps (rescue)",
        "any",
        choices=["any", "gap", "rescue"],
        needs=Need("a run without --step", lambda run: not run.step),
    )
    test_mazes: str = setting("play the mazes in this file, with a maze run's networks", "")
    device: str = device_setting()
    out: str = setting("the folder of the finished run", "runs/maze")

    def checked(self) -> Self:
        """--step alone is a step of the first maze."""
        return replace(self, maze=self.maze or 1) if self.step else self


def run(settings: Settings) -> None:
    """The run's first seed is shown."""
    results = runs.load(settings.out)
    if results["config"]["command"] not in ("maze", "sweep", "llm"):
        raise InputError(f"{settings.out} holds a {results['config']['command']} run: name that of maze, sweep or llm")
    chosen = case_arms(results["rows"], settings.case)
    played, test, skipped = replay(settings, results, chosen)

    candidates = np.arange(len(test.steps.move))
    if settings.maze:
        candidates = candidates[test.steps.maze + skipped == settings.maze - 1]
    if settings.step > len(candidates):
        raise InputError(f"--step {settings.step} does not exist: this maze has {len(candidates)} moves")
    step = candidates[settings.step - 1] if settings.step else clearest_step(played, test, candidates, settings.case)

    move = test.steps.move[step]
    title = f"Maze {test.steps.maze[step] + skipped + 1}, move {test.moves_made[step] + 1}"
    title += f". The correct move is {maze.MOVES[move]}."
    about = printing.parts_used(results["config"])
    names = [AGENTS[i] if i < len(AGENTS) else f"agent {i + 1}" for i in range(test.agents)]
    views = {
        name: view[step] for name, view in zip([*names, "whole maze"], [*test.views, test.whole_view], strict=True)
    }
    talks = {arm: arms.Talk(talk.forecasts[:, 0, step], talk.messages[:, 0, step]) for arm, talk in played.items()}
    print(f"{title}\n{about}\n\n{as_text(views, talks, move)}")
    if printing.can_draw():
        from experiments import figures

        if settings.case == "any":  # a sweep has dozens of arms: draw two protocols, and the headline bias and repair
            headline = arms.headline(results["rows"])
            drawn = [*[arm for arm in talks if arm == arm.honest][:2], headline.uncalibrated, headline]
            talks = {arm: talk for arm, talk in talks.items() if arm in drawn}
        with runs.writing(settings.out) as new:
            figures.conversation(title, about, views, talks, move).savefig(new / "conversation.png", dpi=130)
        printing.say(f"Drew {Path(settings.out, 'conversation.png')}.")


def case_arms(rows: list[arms.Row], case: str) -> list[Arm]:
    """The arms that the case is about. For a gap or a rescue, the better one is last, and the worse one before it."""
    stored = list(arms.curves(rows))
    if case == "any":
        return stored
    if case == "gap":
        model = stored[-1].model
        worse, better = Arm(model, "action"), Arm(model, "prob")
        needs = "--protocol prob action"
    else:
        better = arms.headline(rows)
        worse = better.uncalibrated
        needs = "--calibrate conv"
    if better == worse or better not in stored or worse not in stored:
        raise InputError(f"--case {case} needs other arms than this run has: run the experiment with {needs}")
    return [better.honest] * (better.honest not in (worse, better)) + [worse, better]


def replay(settings: Settings, results: Results, chosen: list[Arm]) -> tuple[Played, Mazes, int]:
    """The arms' conversations, the mazes that they are about, and how many scored mazes come before those."""
    given = maze_sets.read(settings.test_mazes, results["config"]["size"]) or results["given_mazes"]
    if given is None:
        raise InputError(f"this run's {results['config']['test_mazes']} is missing: name it with --test-mazes")

    def part(test: Mazes, first: int, count: int) -> Mazes:
        if settings.maze > len(test.walls):
            raise InputError(f"--maze {settings.maze} does not exist: use 1 to {len(test.walls)}")
        return replace(test, walls=test.walls[first : first + count], owner=test.owner[first : first + count])

    run: Any
    first = max(settings.maze - 1, 0)
    if results["config"]["command"] == "llm":
        from experiments import chat

        run = runs.stored_settings(chat.Settings, results, out=settings.out)
        if settings.test_mazes and results["given_mazes"] is not None:
            raise InputError("show sends no request to a chat model: run llm with --test-mazes, and show that run")
        test = chat.test_set(run, run.seed[0], given)
        test = part(test, 0, len(test.walls))  # a cached reply is found by its maze's number
        return chat.replay(run, chosen, test), test, 0

    from experiments import mazes

    run = runs.stored_settings(mazes.Settings, results, out=settings.out, device=settings.device)
    test = part(mazes.test_set(run, run.seed[0], given), first, 1 if settings.maze else SEARCHED)
    protocols = {arm.protocol for arm in chosen if arm.model == "gpt"}
    agents = {protocol: mazes.saved_agents(run, results, protocol) for protocol in protocols}
    return mazes.play(run, run.seed[0], chosen, agents, test), test, first


def clearest_step(played: Played, test: Mazes, candidates: np.ndarray, case: str) -> int:
    """The step on which the conversation, or the case's better arm, makes the most difference."""
    moves = test.steps.move[candidates]
    forecasts = [talk.forecasts[:, 0, candidates] for talk in played.values()]  # each (rounds, candidates, 4)
    beliefs = [forecast[:, np.arange(len(moves)), moves] for forecast in forecasts]  # P(the correct move)
    if case == "any":
        gain = beliefs[0][-1] - beliefs[0][0]
        return int(candidates[np.nan_to_num(gain, nan=-2).argmax()])

    *_, worse, better = played
    gain = beliefs[-1][-1] - beliefs[-2][-1]  # NaN where either has no forecast
    better_is_right = forecasts[-1][-1].argmax(1) == moves
    worse_is_wrong = forecasts[-2][-1].argmax(1) != moves
    is_example = better_is_right & worse_is_wrong & ~np.isnan(gain)
    if not is_example.any():
        raise InputError(f"no step here is right with {better} and wrong with {worse}: try more mazes, or --case any")
    return int(candidates[is_example][gain[is_example].argmax()])


def as_text(views: dict[str, np.ndarray], talks: Played, move: int) -> str:
    grids = [grid_lines(view) for view in views.values()]
    blocks = [
        printing.table([f" {name}" for name in views], list(zip(*grids, strict=True))) + "\nThe walker is at [ ]."
    ]
    for arm, talk in talks.items():
        header = ["", *maze.MOVES, "decision"]
        header[1 + move] += " (correct)"
        lines = [[arm.speaker(k, list(views)[:-1]), *forecast_cells(p, move)] for k, p in enumerate(talk.forecasts)]
        if not np.array_equal(talk.messages, talk.forecasts, equal_nan=True):
            header.append("sent")
            for line, message in zip(lines, talk.messages, strict=True):
                line.append(", ".join(f"{name} {p:.0%}" for name, p in zip(maze.MOVES, message, strict=True) if p))
        blocks.append(f"{printing.printable(str(arm))}\n{printing.table(header, lines)}")
    return "\n\n".join(blocks)


def forecast_cells(p: np.ndarray, move: int) -> list[str]:
    if np.isnan(p[0]):
        return ["-", "-", "-", "-", "no forecast"]
    mark = "✓" if p.argmax() == move else "✗"
    return [*(f"{printing.bar(x, 10)} {x:.2f}" for x in p), f"{maze.MOVES[p.argmax()]} {mark}"]


def grid_lines(view: np.ndarray) -> list[str]:
    cells = [[f" {symbol} " for symbol in row] for row in maze.draw(view)]
    row, column = divmod(int(view[-1]), len(cells))
    cells[row][column] = f"[{cells[row][column].strip()}]"
    return ["".join(row) + "  " for row in cells]
