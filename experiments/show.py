"""Figure 12: one conversation of a finished run, played again from its saved models or cached replies."""

from __future__ import annotations

import math
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

import maze
from experiments import arms, maze_sets, printing, runs
from experiments.arms import Arm, Played, Results
from experiments.maze_sets import Mazes
from experiments.settings import FILES, MAZES, InputError, Need, as_flags, device_setting, setting

SEARCHED = 1000  # the number of mazes that are searched for an example
BATCH = 10  # the number of mazes that are played at a time while searching for the first rescue


@dataclass(frozen=True)
class Settings:
    maze: int = setting(
        "The number of the test maze to show, counted from 1. By default the command searches for a good example.",
        0,
        limits=(1, math.inf),
    )
    step: int = setting(
        "The number of the move to show, counted from 1. By default --case chooses the move.", 0, limits=(1, math.inf)
    )
    case: str = setting(
        "The kind of move to look for. any finds the move where talking helps most. gap finds the move where "
        "probabilities beat actions by the most. rescue finds the first wrong move that calibration corrects.",
        "any",
        choices=["any", "gap", "rescue"],
        needs=Need("a run without --step", lambda run: not run.step),
    )
    test_mazes: str = setting(
        "Show the trained agents on the mazes in this file, in place of the run's own test mazes.",
        "",
        group=MAZES,
        metavar="FILE",
    )
    device: str = device_setting()
    out: str = setting("The folder of the finished run.", "runs/maze", group=FILES, metavar="FOLDER")

    def checked(self) -> Self:
        """Without --maze, --step refers to the first maze."""
        return replace(self, maze=self.maze or 1) if self.step else self


def run(settings: Settings) -> None:
    """Print and draw one conversation. If the run had several seeds, the first is shown."""
    results = runs.load(settings.out)
    if results["config"]["command"] not in ("maze", "sweep", "llm"):
        raise InputError(
            f"{settings.out} holds a {results['config']['command']} run, which has no maze to show. "
            "Name the folder of a maze, sweep or llm run with --out."
        )
    chosen = case_arms(results, settings)
    played, test, skipped = replay(settings, results, chosen)

    candidates = np.arange(len(test.steps.move))
    if settings.maze:
        candidates = candidates[test.steps.maze + skipped == settings.maze - 1]
    if settings.step > len(candidates):
        raise InputError(f"--step {settings.step} does not exist in this maze. Use 1 to {len(candidates)}.")
    step = candidates[settings.step - 1] if settings.step else find_step(played, test, candidates, settings.case)

    move = test.steps.move[step]
    title = f"Maze {test.steps.maze[step] + skipped + 1}, move {test.moves_made[step] + 1}"
    title += f". The correct move is to go {maze.MOVES[move]}."
    about = printing.parts_used(results["config"])
    names = printing.agent_names(test.agents)
    views = {
        name: view[step] for name, view in zip([*names, "whole maze"], [*test.views, test.whole_view], strict=True)
    }
    talks = {arm: arms.Talk(talk.forecasts[:, 0, step], talk.messages[:, 0, step]) for arm, talk in played.items()}
    print(f"{title}\n{about}\n\n{as_text(views, talks, move)}")
    if printing.can_draw():
        from experiments import figures

        if settings.case == "any":  # a sweep has dozens of arms, so draw only two protocols and the headline arms
            headline = arms.headline(results["rows"])
            drawn = [*[arm for arm in talks if arm == arm.honest][:2], headline.uncalibrated, headline]
            talks = {arm: talk for arm, talk in talks.items() if arm in drawn}
        with runs.writing(settings.out) as new:
            figures.conversation(title, about, views, talks, move).savefig(new / "conversation.png", dpi=130)
        printing.say(f"Drew {Path(settings.out, 'conversation.png')}.")


def case_arms(results: Results, settings: Settings) -> list[Arm]:
    """List the arms that --case compares. For a gap or a rescue, the worse arm and the better arm come last."""
    stored = list(arms.curves(results["rows"]))
    if settings.case == "any":
        return stored
    if settings.case == "gap":
        model = stored[-1].model
        worse, better = Arm(model, "action"), Arm(model, "prob")
        needs = "--protocol prob action"
    else:
        better = arms.headline(results["rows"])
        worse = better.uncalibrated
        needs = "--calibrate conv"
    if better == worse or better not in stored or worse not in stored:
        way_out = f"Use a maze or llm run that was made with {needs}."
        if results["config"]["command"] == "maze":
            way_out = f"To add them, run: {command_that_adds(settings, results)}"
        raise InputError(f"--case {settings.case} needs conditions that this run did not play. {way_out}")
    return [better.honest] * (better.honest not in (worse, better)) + [worse, better]


def command_that_adds(settings: Settings, results: Results) -> str:
    """Return the maze run's command, with the arms that --case needs added. That command reuses the saved agents."""
    from experiments import maze_settings

    run = runs.stored_settings(maze_settings.Settings, results, out=runs.home(settings.out).as_posix())
    if settings.case == "gap":
        run = replace(run, protocol=tuple(dict.fromkeys(["prob", "action", *run.protocol])))
    else:
        run = replace(run, protocol=tuple(dict.fromkeys(["prob", *run.protocol])), calibrate=("conv",))
        run = replace(run, model=tuple(dict.fromkeys([*run.model, "gpt"])))
    if replace(run, n_train=0).checked().n_train == run.n_train:  # n_train has its default, so leave out its flag
        run = replace(run, n_train=0)
    words = ["python", "train.py", "maze"]
    if run.preset != "faithful":
        words += ["--preset", run.preset]
    return shlex.join([*words, *as_flags(run, maze_settings.PRESETS[run.preset])])


def replay(settings: Settings, results: Results, chosen: list[Arm]) -> tuple[Played, Mazes, int]:
    """Play the arms again. Return the conversations, their mazes, and the number of test mazes that were skipped."""
    given = maze_sets.read(settings.test_mazes, results["config"]["size"]) or results["given_mazes"]
    if given is None:
        raise InputError(
            f"this run's maze file, {results['config']['test_mazes']}, is missing. Give its path with --test-mazes."
        )

    def part(test: Mazes, first: int, count: int) -> Mazes:
        if settings.maze > len(test.walls):
            raise InputError(f"--maze {settings.maze} does not exist. Use 1 to {len(test.walls)}.")
        return replace(test, walls=test.walls[first : first + count], owner=test.owner[first : first + count])

    run: Any
    first = max(settings.maze - 1, 0)
    if results["config"]["command"] == "llm":
        from experiments import chat

        run = runs.stored_settings(chat.Settings, results, out=settings.out)
        if settings.test_mazes and results["given_mazes"] is not None:
            raise InputError(
                "show cannot play new mazes with a chat model, because it sends no requests. "
                "First run llm with --test-mazes, and then show that run."
            )
        test = chat.test_set(run, run.seed[0], given)
        test = part(test, 0, len(test.walls))  # a cached reply is found by its maze's number
        return chat.replay(run, results, chosen, test), test, 0

    from experiments import maze_settings, mazes

    run = runs.stored_settings(maze_settings.Settings, results, out=settings.out, device=settings.device)
    test = part(mazes.test_set(run, run.seed[0], given), first, 1 if settings.maze else SEARCHED)
    protocols = {arm.protocol for arm in chosen if arm.model == "gpt"}
    agents = {protocol: mazes.saved_agents(run, results, protocol) for protocol in protocols}
    calibrators = runs.load_calibrators(results, settings.out, run.seed[0])
    calibrators |= mazes.fit_calibrators(run, run.seed[0], [arm for arm in chosen if arm not in calibrators], agents)
    if settings.case != "rescue":
        return mazes.play(run, chosen, agents, calibrators, test), test, first

    for start in range(0, len(test.walls), BATCH):
        batch = replace(test, walls=test.walls[start : start + BATCH], owner=test.owner[start : start + BATCH])
        played = mazes.play(run, chosen, agents, calibrators, batch)
        if is_example(played, batch).any():
            break
    return played, batch, first + start


def find_step(played: Played, test: Mazes, candidates: np.ndarray, case: str) -> int:
    """Choose the first rescue, or else the step on which the conversation (any) or the better arm (gap) helps most."""
    steps = np.arange(len(test.steps.move))
    beliefs = [talk.forecasts[:, 0, steps, test.steps.move] for talk in played.values()]  # (rounds, steps): P(correct)
    if case == "any":
        gain = beliefs[0][-1] - beliefs[0][0]
        return int(candidates[np.nan_to_num(gain[candidates], nan=-2).argmax()])

    examples = candidates[is_example(played, test)[candidates]]
    if not len(examples):
        *_, worse, better = played
        raise InputError(
            f"no move in these mazes is right with {better} and wrong with {worse}. Try more mazes, or use --case any."
        )
    if case == "rescue":
        return int(examples[0])
    gain = beliefs[-1][-1] - beliefs[-2][-1]
    return int(examples[gain[examples].argmax()])


def is_example(played: Played, test: Mazes) -> np.ndarray:
    """For each step, say whether the last arm ends with the correct move while the arm before it does not."""
    *_, worse, better = [talk.forecasts[-1, 0] for talk in played.values()]  # (steps, 4)
    both_spoke = ~np.isnan(worse[:, 0] + better[:, 0])
    return both_spoke & (better.argmax(1) == test.steps.move) & (worse.argmax(1) != test.steps.move)


def as_text(views: dict[str, np.ndarray], talks: Played, move: int) -> str:
    grids = [grid_lines(view) for view in views.values()]
    legend = (
        "The brackets [ ] mark the walker. @ is the start, * the goal, # a wall, and ? a hidden cell.\n"
        "Each table below is one condition, or way for the agents to talk. A row holds one speaker's probabilities."
    )
    blocks = [printing.table([f" {name}" for name in views], list(zip(*grids, strict=True))) + f"\n{legend}"]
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
