"""§5.1 and Figures 4 and 5: trained agents talk about mazes, first honestly, then with a bias, then calibrated.

run_seed() is the whole experiment. Its flags and presets are in maze_settings.py.

    arm    one condition of the experiment: what the agents send, and whether that is biased or calibrated.
           `--protocol prob --calibrate conv` plays three arms: honest, biased, and biased but calibrated.
    step   one move of a maze's solution, and one row of a view. Only settings.steps counts training steps instead.
"""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import collabgap
import gpt
import maze
from collabgap import Speaker
from experiments import arms, devices, maze_oracle, maze_report, maze_sets, model_files, printing, runs
from experiments.arms import Arm, Calibrators, Played, Results, Talk
from experiments.encoders import GridEncoder, TextEncoder
from experiments.learner import Learner
from experiments.maze_sets import Mazes, MazeSource
from experiments.maze_settings import Settings
from experiments.settings import InputError

Agents = dict[str, list[Speaker]]  # for each protocol, the honest speaker of each round


def run_seed(settings: Settings, seed: int, given_mazes: str, folder: Path) -> Results:
    """Train the agents, fit the calibrators, play every arm on the test mazes, and score the conversations."""
    test = test_set(settings, seed, given_mazes)
    chosen = list_arms(settings)
    agents, model_rows = trained_agents(settings, seed)
    calibrators = fit_calibrators(settings, seed, chosen, agents)
    played = play(settings, chosen, agents, calibrators, test)
    if settings.transcripts:
        for arm, talk in played.items():
            name = runs.seeded_name(f"{arm.model}-{arm.slug}", seed, settings.seed)
            maze_report.write_transcript(folder / f"{name}.csv", talk, test)
    return {
        "mazes": len(test.walls),
        "rows": arms.score(played, test),
        "differences": arms.differences(played, test, arms.repair_pairs(played)),
        "won_back": arms.won_back(played, test),
        "models": model_rows,
        "calibrators": runs.save_calibrators(calibrators, settings.out),
    }


def run(settings: Settings, folder: Path) -> Results:
    """Run the experiment once for each seed."""
    given = maze_sets.read(settings.test_mazes, settings.size)
    return runs.over_seeds(settings.seed, lambda seed: run_seed(settings, seed, given, folder)) | {"given_mazes": given}


def fit_calibrators(settings: Settings, seed: int, chosen: list[Arm], agents: Agents) -> Calibrators:
    """§4: fit the calibrators of each calibrated arm, on mazes that are drawn apart from the training and test sets."""
    repaired = [arm for arm in chosen if arm.calibrate != "none"]
    if not repaired:
        return {}
    mazes = source(settings, seed).draw("calibrate", settings.n_calibrate)
    labels = mazes.steps.move
    agents = with_round_1_cached(agents)
    calibrators: Calibrators = {}
    with printing.Progress("Calibrating the conditions", len(repaired)) as progress:
        for arm in repaired:
            biased = distorted(agents[arm.protocol], arm)
            calibrators[arm] = arms.fit_calibrators(biased, arm, mazes.views, labels, settings.calibrator, seed)
            progress.update(len(calibrators))
    return calibrators


def play(settings: Settings, chosen: list[Arm], agents: Agents, calibrators: Calibrators, test: Mazes) -> Played:
    """For each arm, hold one conversation about every step of the test mazes."""
    # Ours: the oracle plays only with --model oracle, so by default `played` starts empty.
    played = maze_oracle.play([arm for arm in chosen if arm.model == "oracle"], settings, test)
    agents = with_round_1_cached(agents)
    with printing.Progress("Playing the conditions", len(chosen), len(played)) as progress:
        for arm in [arm for arm in chosen if arm.model == "gpt"]:
            speakers = distorted(agents[arm.protocol], arm)
            if arm.calibrate != "none":
                speakers = arms.calibrated(speakers, arm, calibrators[arm])
            turns = collabgap.converse(speakers, test.views)
            forecasts = np.array([[turn.forecast] for turn in turns])  # (rounds, 1 rollout, steps, 4)
            messages = np.array([[turn.message] for turn in turns])
            played[arm] = Talk(forecasts, messages)
            progress.update(len(played))
    return played


def distorted(agents: list[Speaker], arm: Arm) -> list[Speaker]:
    """§4: apply the arm's bias or rounding to what the agents say. The networks stay as they were trained."""
    if arm == arm.honest:
        return agents
    agents = [arms.as_sent(agent) for agent in agents]
    if arm.biased:
        return [collabgap.reporting(agent, collabgap.bias(arm.confidence, arm.anchoring)) for agent in agents]
    if arm.round_to:  # ours
        return [collabgap.reporting(agent, collabgap.rounding(arm.round_to)) for agent in agents]
    return agents


def with_round_1_cached(agents: Agents) -> Agents:
    """Cache round 1 for speed. The first speaker receives no message, so its forecast is the same in every arm."""
    return {protocol: [cached(first), *later] for protocol, (first, *later) in agents.items()}


def cached(first_speaker: Speaker) -> Speaker:
    said: dict[bytes, Any] = {}

    def speak(view: np.ndarray, received: None) -> Any:
        if view.tobytes() not in said:
            said[view.tobytes()] = first_speaker(view, received)
        return said[view.tobytes()]

    return speak


def list_arms(settings: Settings) -> list[Arm]:
    """List the oracle's arms, which are all honest, and then the network's arms."""
    found = []
    if "oracle" in settings.model:
        found += [Arm("oracle", protocol) for protocol in settings.protocol]
    if "gpt" in settings.model:
        biases = settings.confidence, settings.anchoring
        found += arms.list_arms("gpt", settings.protocol, *biases, settings.calibrate, settings.round_to)
    return found


def source(settings: Settings, seed: int) -> MazeSource:
    return MazeSource(settings.size, settings.wall_density, settings.agents, seed)


def test_set(settings: Settings, seed: int, given_mazes: str = "") -> Mazes:
    test = source(settings, seed).test_set(settings.n_test, given_mazes)
    if "oracle" not in settings.model:
        return test
    # The oracle needs a new table for each way of dividing the cells, so the test mazes share only --splits such ways.
    return replace(test, owner=test.owner[np.arange(len(test.owner)) % settings.splits], deals=settings.splits)


# The agents


def trained_agents(settings: Settings, seed: int) -> tuple[Agents, list[arms.Row]]:
    """§5.1: train or load each protocol's honest speakers. Also return the list of their files, for results.json."""
    if "gpt" not in settings.model:
        return {}, []
    devices.prepare(settings)
    learner = make_learner(settings, seed)
    return model_files.load_or_train(learner, make_learner, settings.protocol, settings.rounds)


def make_learner(settings: Settings, seed: int) -> Learner:
    encoder = text_encoder(settings) if settings.encoding == "text" else grid_encoder(settings)
    return Learner(encoder, source(settings, seed).training_set, settings, seed)


def text_encoder(settings: Settings) -> TextEncoder:
    """§5.1: the GPT reads each step's view and message as characters."""

    def characters(view: np.ndarray, received: np.ndarray | None) -> np.ndarray:
        text = settings.serialise(view, received, settings.digits)  # (steps, T)
        if settings.walker_last:  # ours
            text = maze.walker_last(text, view)
        return text

    any_view = np.zeros((1, settings.size**2 + 1), np.int8)
    longest_text = characters(any_view, received=np.zeros((1, 4)))
    config = gpt.Config(
        vocabulary=len(maze.CHARACTERS),
        length=longest_text.shape[1],
        actions=len(maze.MOVES),
        width=settings.width,
        layers=settings.layers,
        heads=settings.heads,
        expansion=settings.expansion,
        embedding_scale=settings.embedding_scale,
        distances=settings.distances,
        window=settings.window,
    )
    return TextEncoder(config, characters)


def grid_encoder(settings: Settings) -> GridEncoder:
    """Ours: the grid network reads a maze's cells once for all its steps, and the message as numbers."""
    config = gpt.Config(
        vocabulary=len(maze.SYMBOLS),
        length=settings.size**2,
        actions=len(maze.MOVES),
        width=settings.width,
        layers=settings.layers,
        heads=settings.heads,
        grid=settings.size,
        message_floor=settings.message_floor,
    )
    return GridEncoder(config)


def saved_agents(settings: Settings, results: Results, protocol: str) -> list[Speaker]:
    """Load the honest speakers of a finished run's first seed. Nothing is trained."""
    seed = settings.seed[0]
    files = [row["file"] for row in results["models"] if (row["protocol"], row["seed"]) == (protocol, seed)]
    if not files:
        raise InputError(f"{settings.out} has no agents for {protocol!r}. Run maze with --protocol {protocol}.")
    if protocol not in collabgap.PROTOCOLS:
        raise InputError(f"{settings.out} uses the unknown protocol {protocol!r}. Add it to collabgap.PROTOCOLS.")
    learner = make_learner(settings, seed)
    return [model_files.load_agent(learner, runs.home(settings.out) / file, protocol) for file in files]
