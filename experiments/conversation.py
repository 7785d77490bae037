"""What Figure 12 shows. one_conversation.py finds it and prints it, and figure12.py draws it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from experiments.arms import Arm


@dataclass(frozen=True)
class Conversation:
    """One step of one maze, in every arm."""

    title: str
    source: str  # who spoke, and which calibrator repaired them
    names: list[str]  # of the agents
    views: list[np.ndarray]  # each agent's, then the whole maze
    move: int  # the correct one
    forecasts: dict[Arm, np.ndarray]  # (rounds, 4)

    def speaker(self, arm: Arm, k: int) -> str:
        return f"{k + 1} {arm.solo_of.title() or self.names[k % len(self.names)]}"
