"""Ours: exact Bayes agents on small mazes. They need no training, so they show what a protocol itself loses."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

import collabgap
import maze
from experiments import arms, printing
from experiments.arms import Arm, Played, Talk
from experiments.maze_sets import Mazes
from experiments.maze_settings import Settings
from experiments.settings import InputError


def play(chosen: Sequence[Arm], settings: Settings, test: Mazes) -> Played:
    """For each way of dividing the cells, the oracles talk about all possible mazes. The test mazes are looked up."""
    if not chosen:
        return {}
    walls, chance = maze.prior(settings.size, settings.wall_density)
    steps = maze.solve(walls)
    oracle = collabgap.oracle(np.eye(4)[steps.move], chance[steps.maze])

    number = {grid.tobytes(): i for i, grid in enumerate(walls)}
    for i, grid in enumerate(test.walls, 1):
        if grid.tobytes() not in number:
            raise InputError(
                f"maze {i} cannot occur at --wall-density {settings.wall_density:g}. Use a higher density."
            )
    first_row = np.searchsorted(steps.maze, [number[grid.tobytes()] for grid in test.walls])
    row = first_row[test.steps.maze] + test.moves_made  # each scored step's row in the table of all mazes

    played = {arm: Talk(*np.empty((2, settings.rounds, 1, len(row), 4))) for arm in chosen}
    deals, deal_of_maze = np.unique(test.owner, axis=0, return_inverse=True)
    with printing.Progress("Playing the oracle", len(deals)) as progress:
        for i, owner in enumerate(deals):
            views = [collabgap.partition(view) for view in maze.views(walls, owner, steps, test.agents)]
            here = deal_of_maze.ravel()[test.steps.maze] == i
            for arm, talk in played.items():
                turns = collabgap.converse([collabgap.PROTOCOLS[arm.protocol](oracle)] * settings.rounds, views)
                talk.forecasts[:, 0, here] = [turn.forecast[row[here]] for turn in turns]
                talk.messages[:, 0, here] = [arms.checked_message(turn, arm.protocol)[row[here]] for turn in turns]
            progress.update(i + 1)
    return played
