"""§5.1 and Figures 4 and 5: trained agents talk about mazes, honestly, with a bias, and with the bias repaired.

Start at play(), which is the experiment. The networks are in maze_networks.py, and their learner in networks.py.
"""

from __future__ import annotations

from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import collabgap
import report
import transcripts
from collabgap import Speaker
from experiments import configs, folders, maze_networks, maze_oracle, memory, output, rows, tables
from experiments.arms import Arm, as_repair, calibrator_title, fit_calibrator, list_arms, opening_once
from experiments.maze_sets import Mazes, MazeSource
from experiments.networks import Learner
from experiments.rows import Played
from maze import MOVES


def play(args: Namespace, seed: int, arms: list[Arm], test: Mazes, learner: Learner) -> Played:
    """Every arm's conversations about every step of the test mazes."""
    mazes = MazeSource(args.size, args.wall_density, args.agents, seed)
    # A fresh network for each round, trained on the honest messages of the round before. Saved ones are reused.
    agents = {protocol: learner.train(mazes.training_set, protocol, args.rounds) for protocol in args.protocol}
    agents = {protocol: opening_once(speakers) for protocol, speakers in agents.items()}  # this only saves time
    calibration = mazes.draw("calibrate", args.n_calibrate)

    played: Played = {}
    with report.Progress("playing the arms", len(arms)) as progress:
        for arm in arms:
            speakers = distorted(agents[arm.protocol], arm)
            if arm.calibrate != "none":
                speakers = calibrated(speakers, arm, calibration, args.calibrator, seed)
            turns = collabgap.converse(speakers, test.views)
            played[arm] = np.array([[turn.forecast] for turn in turns])  # (rounds, 1 rollout, steps, 4)
            progress.update(len(played))
    return played


def distorted(agents: list[Speaker], arm: Arm) -> list[Speaker]:
    """§4: the agents stay as they were trained. The bias acts on what they say."""
    if arm.biased:
        return [collabgap.reporting(agent, collabgap.bias(arm.confidence, arm.anchoring)) for agent in agents]
    if arm.round_to:  # ours
        return [collabgap.reporting(agent, collabgap.rounding(arm.round_to)) for agent in agents]
    return agents


def calibrated(speakers: list[Speaker], arm: Arm, calibration: Mazes, kind: str, seed: int) -> list[Speaker]:
    """§4: each round's reports pass through a calibrator, which is fitted on mazes of its own."""

    def fit_repair(reports: np.ndarray, previous: np.ndarray | None) -> collabgap.Retelling:
        calibrator = fit_calibrator(kind, seed, reports, calibration.steps.move, arm.calibrator_sees(previous))
        return as_repair(calibrator, arm)

    return collabgap.calibrate_rounds(speakers, calibration.views, fit_repair)


# The command: play with each seed, score and print


def run(args: Namespace) -> dict[str, Any]:
    memory.check_mazes(args, len(trained_arms(args)), args.n_train)
    return rows.over_seeds(args.seed, lambda seed: run_seed(args, seed))


def run_seed(args: Namespace, seed: int) -> dict[str, Any]:
    test = test_set(args, seed)
    played = play_all(args, seed, test)
    if args.transcripts and output.is_first_process():
        for arm, forecasts in played.items():
            name = folders.seeded_name(f"{arm.model}-{arm.slug}", seed, args.seed)
            with folders.writing(Path(args.out, f"{name}.csv"), configs.of(args)) as draft:
                write_transcript(draft, rows.messages(arm, forecasts[:, 0]), test)
    return {
        "mazes": len(test.walls),
        "rows": rows.score(played, test, sampled=True),
        "differences": rows.differences(played, test),
        "won_back": rows.won_back(played, test),
    }


def play_all(args: Namespace, seed: int, test: Mazes, may_train: bool = True) -> Played:
    """The oracle's arms, and the trained network's. --model gpt stands for either network."""
    played: Played = {}
    if "oracle" in args.model:
        played |= maze_oracle.play(test, args.protocol, args.rounds, args.wall_density)
    if "gpt" in args.model:
        learner = replace(maze_networks.learner(args, seed), may_train=may_train)
        played |= play(args, seed, trained_arms(args), test, learner)
    return played


def replay(args: Namespace, seed: int, test: Mazes) -> Played:
    """For the show command: a finished run's arms, from its saved models."""
    return play_all(args, seed, test, may_train=False)


def describe(args: Namespace, results: dict[str, Any]) -> str:
    table = tables.success_table(results["rows"])
    summary = tables.summary(results["rows"], results["won_back"])
    return f"{heading(args, results)}\n\n{table}\n{summary}"


# From the flags to the arms, the test mazes, a heading and a transcript file


def trained_arms(args: Namespace) -> list[Arm]:
    return list_arms("gpt", args.protocol, args.confidence, args.anchoring, args.calibrate, args.round_to)


def test_set(args: Namespace, seed: int) -> Mazes:
    test = MazeSource(args.size, args.wall_density, args.agents, seed).test_set(args.n_test, args.test_mazes)
    if "oracle" in args.model:
        return maze_oracle.with_few_deals(test, args.splits)
    return test


def heading(args: Namespace, results: dict[str, Any]) -> str:
    """What was scored, and which of the parts were the paper's."""
    origin = "unseen" if args.size > 5 else "freshly drawn"  # small mazes recur
    if args.test_mazes:
        origin = "given"
    agents = "one agent" if args.agents == 1 else f"{args.agents} agents"
    lines = [f"{results['mazes']:,} {origin} {args.size} × {args.size} mazes, {agents}, {tables.seeds(args.seed)}."]
    if "gpt" in args.model:
        lines.append(f"Network: {tables.NETWORKS[args.encoding]}, {args.layers} layers of width {args.width}.")
    if set(args.calibrate) - {"none"}:
        lines[-1] += f" Calibrator: {calibrator_title(args.calibrator)}."
    if "gpt" in args.model and args.encoding == "fast":
        lines.append("That network is no GPT: --preset faithful is the paper's GPT.")
    if any(Arm.of(row).biased for row in results["rows"]):
        lines.append("Bias: c is the confidence, and λ the anchoring to the previous message.")
    if "oracle" in args.model:
        lines.append(f"The oracle is exact for the generator's distribution, given each of {args.splits} deals.")
    return "\n".join(lines)


def write_transcript(path: Path, sent: np.ndarray, mazes: Mazes) -> None:
    """One conversation for each step, from the messages (rounds, steps, 4). A maze's steps form a group."""
    header = ["conversation", "round", "label", *(f"p_{move}" for move in MOVES), "group"]
    lines = (
        [step + 1, k, MOVES[move], *(f"{p:.6g}" for p in message), f"maze {mazes.steps.maze[step] + 1}"]
        for step, move in enumerate(mazes.steps.move)
        for k, message in enumerate(sent[:, step], 1)
    )
    transcripts.write(path, header, lines)
