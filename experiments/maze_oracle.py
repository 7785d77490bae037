"""Ours: the exact Bayes agent on small mazes. It shows which part of the gap is the protocol's own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

import collabgap
import maze
import report
from experiments.arms import Arm, with_protocol
from experiments.maze_sets import Mazes
from experiments.rows import Played


def with_few_deals(mazes: Mazes, deals: int) -> Mazes:
    """The oracle needs a whole table for each deal of the cells, so the scored mazes share a few."""
    return replace(mazes, owner=mazes.owner[np.arange(len(mazes.owner)) % deals], deals=deals)


def play(test: Mazes, protocols: Sequence[str], rounds: int, wall_density: float) -> Played:
    """For each deal, hold the exact conversation on the table of all mazes, and look the scored ones up in it."""
    walls, chance = maze.prior(test.walls.shape[1], wall_density)
    steps = maze.solve(walls)
    oracle = collabgap.oracle(np.eye(4)[steps.move], chance[steps.maze])

    number = {grid.tobytes(): i for i, grid in enumerate(walls)}
    for i, grid in enumerate(test.walls, 1):
        if grid.tobytes() not in number:
            raise report.InputError(f"maze {i} cannot occur at --wall-density {wall_density:g}: use a higher one")
    first_row = np.searchsorted(steps.maze, [number[grid.tobytes()] for grid in test.walls])
    row = first_row[test.steps.maze] + test.moves_made  # of each scored step, in the table

    played = {Arm("oracle", protocol): np.empty((rounds, 1, len(row), 4)) for protocol in protocols}
    deals, deal_of_maze = np.unique(test.owner, axis=0, return_inverse=True)
    with report.Progress("the oracle's deals", len(deals)) as progress:
        for i, owner in enumerate(deals):
            views = [collabgap.partition(view) for view in maze.views(walls, owner, steps, test.agents)]
            here = deal_of_maze.ravel()[test.steps.maze] == i
            for arm, forecasts in played.items():
                turns = collabgap.converse([with_protocol(oracle, arm.protocol)] * rounds, views)
                forecasts[:, 0, here] = [turn.forecast[row[here]] for turn in turns]
            progress.update(i + 1)
    return played
