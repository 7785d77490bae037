"""The sets of mazes to train, calibrate and score on. Each set has a random stream of its own."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

import collabgap
import maze
from experiments.settings import InputError, stream


@dataclass(frozen=True)
class Mazes:
    walls: np.ndarray  # (mazes, size, size)
    owner: np.ndarray  # (mazes, size, size): who sees each cell
    agents: int
    deals: int = 0  # if not 0, the mazes share this many deals of the cells, in rotation

    @cached_property
    def steps(self) -> maze.Steps:
        return maze.solve(self.walls)

    @cached_property
    def views(self) -> list[np.ndarray]:
        return maze.views(self.walls, self.owner, self.steps, self.agents)

    @cached_property
    def whole_view(self) -> np.ndarray:
        """The view of an agent who sees every cell."""
        return maze.views(self.walls, np.zeros_like(self.owner), self.steps, agents=1)[0]

    @cached_property
    def moves_made(self) -> np.ndarray:
        """For each step, how many come before it in its maze."""
        first_step = np.searchsorted(self.steps.maze, self.steps.maze)
        return np.arange(len(first_step)) - first_step

    def success(self, rollouts: np.ndarray) -> np.ndarray:
        """Each maze's success, averaged over the rollouts' forecasts (rollouts, steps, 4)."""
        return np.mean([maze.success(forecast, self.steps) for forecast in rollouts], 0)

    def success_sampled(self, rollouts: np.ndarray) -> np.ndarray:
        """Each maze's expected success if its moves are sampled: the product of the right moves' probabilities."""
        p_right = rollouts[:, np.arange(len(self.steps.move)), self.steps.move].astype(float)  # (rollouts, steps)
        return np.multiply.reduceat(p_right, np.flatnonzero(self.moves_made == 0), axis=1).mean(0)

    def interval(self, values: np.ndarray) -> tuple[float, float]:
        """A 90% interval for the mean of a value for each maze. Mazes that share a deal are resampled together."""
        deal = np.arange(len(values)) % (self.deals or len(values))
        return collabgap.interval(np.bincount(deal, values) / np.bincount(deal))


@dataclass(frozen=True)
class MazeSource:
    size: int
    wall_density: float
    agents: int
    seed: int

    def draw(self, purpose: str, n: int) -> Mazes:
        walls = maze.generate(n, self.size, self.wall_density, stream(self.seed, purpose))
        return self.dealt(walls, purpose)

    def training_set(self, n: int) -> tuple[list[np.ndarray], np.ndarray]:
        """The agents' views of every step of n mazes, and the correct moves."""
        mazes = self.draw("train", n)
        return mazes.views, mazes.steps.move

    def test_set(self, n: int, given: str = "") -> Mazes:
        """The mazes to score on: those in the text of a maze file, or else n new ones."""
        return self.dealt(maze.loads(given, self.size), "test") if given else self.draw("test", n)

    def dealt(self, walls: np.ndarray, purpose: str) -> Mazes:
        owner = maze.deal(walls, self.agents, stream(self.seed, f"{purpose} deal"))
        return Mazes(walls, owner, self.agents)


def read(file: str, size: int) -> str:
    """The checked text of --test-mazes, or "" if there is none. results.json keeps it, so the file is read once."""
    try:
        return maze.dumps(maze.loads(Path(file).read_text("utf-8-sig"), size)) if file else ""
    except UnicodeError:
        raise InputError(f"{file} is not UTF-8 text: save it as UTF-8") from None
    except maze.FileError as error:
        raise InputError(f"{file}: {error}") from None
