"""What each of our additions does for the default GPT, for docs/speed.md: python -m bench.speed

Round 2 is trained with one change at a time, always on the messages of the same round 1. The other settings are not
tuned again. Scores come from validation mazes, which no experiment uses.
"""

from __future__ import annotations

import tempfile
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

import collabgap
import maze
from bench.calibrators import print_header
from experiments import maze_settings, mazes

SEEDS = (100, 101, 102)
CHANGES: dict[str, dict[str, Any]] = {
    "None": {},
    "Without the window": {"window": 0},
    "Without the walker last": {"walker_last": False},
    "Without favouring hard examples": {"favour_hard": False},
    "AdamW at 0.005 in place of Muon": {"optimizer": "adamw", "rate": 0.005, "warm_up": 50},
    "With scores by distance": {"distances": True},
    "With a second layer, and narrower MLPs": {"layers": 2, "heads": 4, "expansion": 4},
}


def measure(seed: int) -> Iterator[tuple[float, float, float]]:
    """For each of the CHANGES, round 2's success and log loss on 5,000 mazes, and its processor time."""
    with tempfile.TemporaryDirectory() as folder:
        settings = replace(maze_settings.FAITHFUL, rounds=1, out=folder).checked()
        agents, _ = mazes.trained_agents(settings, seed)
    [alice] = agents["prob"]
    views, labels = mazes.source(settings, seed).training_set(settings.n_train)
    partner = collabgap.Turn(*alice(views[0], None))
    validation = mazes.source(settings, seed).draw("validation", 5000)

    for changes in CHANGES.values():
        learner = mazes.make_learner(replace(settings, **changes), seed)
        start = time.process_time()
        model = learner.train_round(2, views[1], partner, labels)
        seconds = time.process_time() - start
        bob = learner.speaker(model, collabgap.PROTOCOLS["prob"])
        reply = collabgap.converse([alice, bob], validation.views)[-1].forecast
        log_loss = collabgap.scores(reply, validation.steps.move)["log_loss"]
        yield maze.success(reply, validation.steps).mean(), log_loss.mean(), seconds


if __name__ == "__main__":
    measured = np.array([list(measure(seed)) for seed in SEEDS])  # (seeds, changes, 3)
    print_header("Change", "Round-2 success", "Log loss", "Seconds")
    for name, (success, log_loss, seconds) in zip(CHANGES, measured.mean(0), strict=True):
        print(f"| {name} | {success:.3f} | {log_loss:.4f} | {seconds:.0f} |")
