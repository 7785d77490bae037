"""Figure 12: one conversation of a finished run, played again from its kept models or cached replies."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

import _run_llm
import _run_maze
import _settings
import maze
import report
from _arms import Arm, Mazes, Played
from _settings import Settings

AGENTS = ("Alice", "Bob", "Carol", "Dave")


def show(s: Settings) -> str:
    config = report.load(s.out)["config"]
    if config["command"] not in ("maze", "sweep", "llm"):
        raise ValueError(f"{s.out} holds a {config['command']} run: name the folder of a maze or llm run with --out")
    if unknown := set(config) - set(Settings.__annotations__):
        raise ValueError(f"the run in {s.out} has the unknown setting {min(unknown)}: upgrade collabgap")
    run = replace(
        _settings.settings(**config), out=s.out, device=s.device, test_mazes=s.test_mazes or config["test_mazes"]
    )
    mazes = Mazes.scored(run)
    if s.maze and s.maze > len(mazes.walls):
        raise ValueError(f"--maze {s.maze} does not exist: use 1 to {len(mazes.walls)}")
    if run.command == "llm" and not s.test_mazes:  # all in the cache
        played = _run_llm.play(replace(run, rollouts=1, max_calls=0), mazes)
        return _draw(played, mazes, _choose(s, played, mazes))
    if run.command == "llm":  # a typed maze needs new calls, so only the one that is shown is played
        s = replace(s, maze=s.maze or 1)
    first = 1
    if s.maze:
        first, mazes = s.maze, replace(mazes, walls=mazes.walls[[s.maze - 1]], owner=mazes.owner[[s.maze - 1]])
        s = replace(s, maze=1)
    played = _run_llm.play(replace(run, rollouts=1), mazes) if run.command == "llm" else _run_maze.play(run, mazes)
    return _draw(played, mazes, _choose(s, played, mazes), first)


def _choose(s: Settings, played: Played, mazes: Mazes) -> int:
    """The asked step, or the one on which the conversation makes the most difference."""
    steps = mazes.steps
    allowed = np.flatnonzero(steps.maze == (s.maze or 1) - 1 if s.maze or s.step else steps.maze >= 0)
    if s.step:
        if s.step > len(allowed):
            raise ValueError(f"--step {s.step} does not exist: this maze has {len(allowed)} moves")
        return int(allowed[s.step - 1])
    # The probability of the correct move, and whether it was chosen: (rounds, allowed steps) for each arm
    belief = {arm: f[:, 0, allowed, steps.move[allowed]] for arm, f in played.items()}
    right = {
        arm: (f[:, 0, allowed].argmax(2) == steps.move[allowed]) & ~np.isnan(belief[arm]) for arm, f in played.items()
    }
    if s.case == "any":
        first = next(iter(belief.values()))
        return int(allowed[np.nan_to_num(first[-1] - first[0], nan=-2).argmax()])
    if s.case == "gap":
        pairs, needs = (
            [(arm, Arm(arm.model, "action")) for arm in played if arm == Arm(arm.model, "prob")],
            "--protocol prob action",
        )
    else:
        pairs, needs = [(arm, arm.uncalibrated) for arm in played if arm != arm.uncalibrated], "--calibrate conv"
    if not (pairs := [pair for pair in pairs if pair[1] in played]):
        raise ValueError(f"--case {s.case} needs other arms than this run has: run the experiment with {needs}")
    for good, bad in sorted(pairs, key=lambda pair: pair[0].calibrate != "conv"):
        telling = np.flatnonzero(right[good][-1] & ~right[bad][-1] & ~np.isnan(belief[bad][-1]))
        if len(telling):
            return int(allowed[telling[(belief[good][-1] - belief[bad][-1])[telling].argmax()]])
    raise ValueError(f"no step here is right with {good} and wrong with {bad}: try more mazes, or --case any")


def _draw(played: Played, mazes: Mazes, step: int, first: int = 1) -> str:
    steps = mazes.steps
    number, move = steps.maze[step], steps.move[step]
    names = [AGENTS[i] if i < len(AGENTS) else f"agent {i + 1}" for i in range(mazes.agents)]
    grids = [_grid(view[step]) for view in (*mazes.views, mazes.whole_view)]
    place = mazes.place[step] + 1
    lines = [f"Maze {number + first}, move {place}. The walker is at [ ]. The correct move is {maze.MOVES[move]}.", ""]
    lines += [report.table([f" {name}" for name in (*names, "whole maze")], list(zip(*grids, strict=True))), ""]
    header = ["", *(f"{name} (correct)" if i == move else name for i, name in enumerate(maze.MOVES)), "decision"]
    for arm, forecasts in played.items():
        rows: list[list[object]] = []
        for k, p in enumerate(forecasts[:, 0, step]):
            who = f"{k + 1} {names[k % mazes.agents]}"
            if np.isnan(p[0]):
                rows.append([who, *"----", "no forecast"])
            else:
                verdict = f"{maze.MOVES[p.argmax()]} {'✓' if p.argmax() == move else '✗'}"
                rows.append([who, *(f"{report.bar(x, 10)} {x:.2f}" for x in p), verdict])
        note = " (only the decision is sent)" if arm.protocol == "action" else ""
        lines += [f"{arm}{note}", report.table(header, rows), ""]
    return "\n".join(lines).rstrip()


def _grid(view: np.ndarray) -> list[str]:
    rows = maze.draw(view)
    here = divmod(int(view[-1]), len(rows))
    return [
        "".join(f"[{c}]" if (y, x) == here else f" {c} " for x, c in enumerate(row)) + "  "
        for y, row in enumerate(rows)
    ]
