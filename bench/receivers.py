"""Why bias hurts, for docs/results.md: python -m bench.receivers [--preset laptop] [--models FOLDER]

Agents are trained on honest messages, or on timid ones, and then hear either kind. If timid messages were poor in
themselves, both would suffer from them. The last rows bias some moves alone, to see whether the rare ones are to blame.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable
from dataclasses import replace

import numpy as np

import collabgap
import maze
from collabgap import Speaker, Turn
from experiments import mazes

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


def measure(settings: mazes.Settings, seed: int) -> list[float]:
    """The last round's success in each of ROWS."""
    agents, _ = mazes.trained_agents(settings, seed)
    test = mazes.test_set(settings, seed)
    success = []
    for trained_under, confidence, moves in ROWS:
        speakers = [sending_biased(confidence, moves)(agent) for agent in agents[trained_under]]
        turns = collabgap.converse(speakers, test.views)
        success.append(maze.success(turns[-1].forecast, test.steps).mean())
    return success


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--preset", choices=mazes.PRESETS, default="faithful")
    parser.add_argument("--models", default="runs/maze/models")
    flags = parser.parse_args()
    collabgap.PROTOCOLS["timid"] = sending_biased(0.5, ALL)
    settings = replace(mazes.PRESETS[flags.preset], protocol=("prob", "timid"), models=flags.models).checked()
    measured = np.array([measure(settings, seed) for seed in SEEDS])  # (seeds, rows)
    print("| Trained on | Hears c | On the moves | Success [range] |\n|---|---|---|---|")
    for (trained_under, confidence, moves), success in zip(ROWS, measured.T, strict=True):
        names = ", ".join(maze.MOVES[move] for move in moves)
        spread = f"{success.mean():.3f} [{success.min():.3f}, {success.max():.3f}]"
        print(f"| {trained_under} | {confidence} | {names} | {spread} |")
