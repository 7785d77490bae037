"""What each of our additions buys the GPT, for docs/speed.md: python -m bench.speed

Round 2 is trained with one addition left out at a time, always on the messages of the same round 1.
Scores come from validation mazes, which no experiment uses.
"""

from __future__ import annotations

import tempfile
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

import collabgap
import maze
from experiments import mazes

SEEDS = (100, 101)
WITHOUT: dict[str, dict[str, Any]] = {
    "nothing": {},
    "the walker last": {"walker_last": False},
    "distances": {"distances": False},
    "hard examples": {"favour_hard": False},
    "Muon (AdamW at 0.005)": {"optimizer": "adamw", "rate": 0.005, "warm_up": 50},
}


def measure(seed: int) -> Iterator[tuple[float, float]]:
    """For each row of WITHOUT, round 2's success and log loss on 5,000 mazes."""
    with tempfile.TemporaryDirectory() as folder:
        settings = replace(mazes.FAITHFUL, rounds=1, out=folder).checked()
        agents, _ = mazes.trained_agents(settings, seed)
    [alice] = agents["prob"]
    views, labels = mazes.source(settings, seed).training_set(settings.n_train)
    partner = collabgap.Turn(*alice(views[0], None))
    validation = mazes.source(settings, seed).draw("validation", 5000)

    for changes in WITHOUT.values():
        learner = mazes.make_learner(replace(settings, **changes), seed)
        model = learner.train_round(2, views[1], partner, labels)
        bob = learner.speaker(model, collabgap.PROTOCOLS["prob"])
        reply = collabgap.converse([alice, bob], validation.views)[-1].forecast
        log_loss = collabgap.scores(reply, validation.steps.move)["log_loss"]
        yield maze.success(reply, validation.steps).mean(), log_loss.mean()


if __name__ == "__main__":
    measured = np.array([list(measure(seed)) for seed in SEEDS])  # (seeds, rows, 2)
    print("| Without | Round-2 success | Log loss |\n|---|---|---|")
    for name, (success, log_loss) in zip(WITHOUT, measured.mean(0), strict=True):
        print(f"| {name} | {success:.3f} | {log_loss:.4f} |")
