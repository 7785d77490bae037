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
    # A deal is one way to divide the cells among the agents. If `deals` is 0, each maze has its own deal.
    deals: int = 0  # otherwise the mazes cycle through this many deals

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
        """For each step, the number of earlier steps in the same maze."""
        first_step = np.searchsorted(self.steps.maze, self.steps.maze)
        return np.arange(len(first_step)) - first_step

    def success(self, rollouts: np.ndarray) -> np.ndarray:
        """Return each maze's success, averaged over the rollouts' forecasts (rollouts, steps, 4)."""
        return np.mean([maze.success(forecast, self.steps) for forecast in rollouts], 0)

    def success_sampled(self, rollouts: np.ndarray) -> np.ndarray:
        """Return each maze's expected success if moves are sampled: the product of the correct moves' probabilities."""
        p_right = rollouts[:, np.arange(len(self.steps.move)), self.steps.move].astype(float)  # (rollouts, steps)
        return np.multiply.reduceat(p_right, np.flatnonzero(self.moves_made == 0), axis=1).mean(0)

    def interval(self, values: np.ndarray) -> tuple[float, float]:
        """Return a 90% interval for the mean of the mazes' values. Mazes that share a deal are resampled together."""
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
        """Draw n mazes, and return the agents' views of every step, with the correct moves."""
        mazes = self.draw("train", n)
        return mazes.views, mazes.steps.move

    def test_set(self, n: int, given: str = "") -> Mazes:
        """Return the mazes in `given`, which is the text of a maze file. If `given` is empty, draw n new mazes."""
        return self.dealt(maze.loads(given, self.size), "test") if given else self.draw("test", n)

    def dealt(self, walls: np.ndarray, purpose: str) -> Mazes:
        owner = maze.deal(walls, self.agents, stream(self.seed, f"{purpose} deal"))
        return Mazes(walls, owner, self.agents)


def read(file: str, size: int) -> str:
    """Read and check the --test-mazes file, if any. results.json stores the text, so the file is needed only once."""
    try:
        return maze.dumps(maze.loads(Path(file).read_text("utf-8-sig"), size)) if file else ""
    except UnicodeError:
        raise InputError(f"{file} is not UTF-8 text. Save it as UTF-8.") from None
    except maze.FileError as error:
        raise InputError(f"{file}: {error}") from None
