"""Put an agent of your own in the maze. This agent follows a fixed rule, so it needs no training.

    python examples/own_agent.py

A speaker is any function that takes a batch of views and received messages, and returns forecasts and messages to send.
"""

import sys
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).parents[1]))  # the modules are in the clone's root

import collabgap
import maze

WALL = maze.SYMBOLS.index("#")
OFFSETS = [(1, 0), (0, 1), (-1, 0), (0, -1)]  # down, right, up, left


def cautious(view: np.ndarray, received: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
    """Start from the partner's message, or else prefer down and right. Then rule out the walls in sight."""
    grid = view[:, :-1].reshape(-1, 6, 6)
    grid = np.pad(grid, [(0, 0), (1, 1), (1, 1)], constant_values=WALL)  # a wall around the maze
    row, column = np.divmod(view[:, -1], 6)
    steps = np.arange(len(view))
    ahead = np.column_stack([grid[steps, row + 1 + down, column + 1 + right] for down, right in OFFSETS])
    prior = np.array([20, 20, 1, 1]) if received is None else received
    weights = prior * (ahead != WALL)  # (steps, 4)
    forecast = weights / weights.sum(1, keepdims=True)
    return forecast, forecast


def main() -> list[float]:
    walls = maze.generate(2000, rng=0)
    steps = maze.solve(walls)
    views = maze.views(walls, maze.deal(walls, rng=1), steps)
    success = [maze.success(turn.forecast, steps).mean() for turn in collabgap.converse([cautious] * 2, views)]
    print("success by round", np.round(success, 3))
    return success


if __name__ == "__main__":
    main()
