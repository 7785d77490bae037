"""Why bias hurts, for docs/results.md: python -m bench.receivers [--preset laptop] [--models FOLDER]

In the first table, agents are trained on honest messages or on timid ones, and then hear either kind. If timid messages
were poor in themselves, both sets of agents would suffer from them. Its last rows bias only some of the moves, to see
whether the rare moves are to blame.

The second table makes the reports overconfident, as real models' are, and repairs them with each calibrator.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

import collabgap
import maze
from bench.calibrators import print_header, print_row
from collabgap import Speaker, Turn
from experiments import arms, maze_settings, mazes
from experiments.arms import Arm
from experiments.maze_sets import Mazes

SEEDS = (0, 1, 2)
ALL = [0, 1, 2, 3]  # down, right, up, left
ROWS = [  # the protocol that the agents were trained under, and the c and the moves of the bias that they then hear
    ("prob", 1.0, ALL),
    ("prob", 0.5, ALL),
    ("timid", 0.5, ALL),
    ("timid", 1.0, ALL),
    ("prob", 0.8, ALL),
    ("prob", 0.8, [0, 1]),
    ("prob", 0.8, [2, 3]),
]


def sharpened(p: np.ndarray, previous: np.ndarray | None) -> np.ndarray:
    """A temperature of 1/3."""
    return p**3 / (p**3).sum(1, keepdims=True)


OVERCONFIDENT: dict[str, collabgap.Retelling] = {
    "honest": lambda p, previous: p,
    "temperature 1/3": sharpened,
    "c = 1.87, λ = 0": collabgap.bias(1.87),
    "c = 1.87, λ = −0.8": collabgap.bias(1.87, -0.8),
}


def sending_biased(confidence: float, moves: list[int]) -> Callable[[Speaker], Speaker]:
    """A protocol: the message is the forecast, with §4's bias on these moves."""

    def protocol(speaker: Speaker) -> Speaker:
        def speak(view: np.ndarray, received: np.ndarray | None) -> Turn:
            forecast, _ = speaker(view, received)
            message = forecast.copy()
            message[:, moves] = collabgap.bias(confidence)(forecast, None)[:, moves]
            return Turn(forecast, message)

        return speak

    return protocol


def last_success(speakers: list[Speaker], test: Mazes) -> float:
    turns = collabgap.converse(speakers, test.views)
    return maze.success(turns[-1].forecast, test.steps).mean()


def with_other_receivers(agents: mazes.Agents, test: Mazes) -> Iterator[float]:
    """The last round's success in each of ROWS."""
    for trained_under, confidence, moves in ROWS:
        yield last_success([sending_biased(confidence, moves)(agent) for agent in agents[trained_under]], test)


def with_overconfidence(agents: list[Speaker], calibration: Mazes, test: Mazes, seed: int) -> Iterator[list[float]]:
    """For each of OVERCONFIDENT, the last round's success without calibration, and then with each calibrator."""
    arm = Arm("gpt", "prob", calibrate="conv")
    for distortion in OVERCONFIDENT.values():
        speakers = [collabgap.reporting(agent, distortion) for agent in agents]
        success = [last_success(speakers, test)]
        for kind in "paper", "tuned":
            calibrators = arms.fit_calibrators(speakers, arm, calibration.views, calibration.steps.move, kind, seed)
            success.append(last_success(arms.calibrated(speakers, arm, calibrators), test))
        yield success


def mean_and_range(success: np.ndarray) -> str:
    return f"{success.mean():.3f} [{success.min():.3f}, {success.max():.3f}]"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--preset", choices=maze_settings.PRESETS, default="faithful", help="The network to train.")
    parser.add_argument("--models", default="runs/maze/models", help="The folder in which networks are saved.")
    flags = parser.parse_args()
    collabgap.PROTOCOLS["timid"] = sending_biased(0.5, ALL)
    settings = replace(maze_settings.PRESETS[flags.preset], protocol=("prob", "timid"), models=flags.models).checked()
    receivers = []
    overconfidence = []
    for seed in SEEDS:
        agents, _ = mazes.trained_agents(settings, seed)
        test = mazes.test_set(settings, seed)
        calibration = mazes.source(settings, seed).draw("calibrate", settings.n_calibrate)
        receivers.append(list(with_other_receivers(agents, test)))
        overconfidence.append(list(with_overconfidence(agents["prob"], calibration, test, seed)))

    print_header("Trained on", "Hears c", "On the moves", "Success [range]")
    for (trained_under, confidence, moves), success in zip(ROWS, np.transpose(receivers), strict=True):
        print_row(trained_under, confidence, ", ".join(maze.MOVES[move] for move in moves), mean_and_range(success))
    print_header("Reports", "Not calibrated", "The paper's MLP", "Our tuned calibrator")
    for name, by_method in zip(OVERCONFIDENT, np.moveaxis(np.array(overconfidence), 0, -1), strict=True):
        print_row(name, *map(mean_and_range, by_method))
