"""What the maze experiments share: the arms, and the sets of mazes that they play."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import calibrate
import collabgap
import maze
from _settings import Settings

Row = dict[str, Any]  # of results.json: one arm at one round


@dataclass(frozen=True)
class Arm:
    """One way to hold the conversation."""

    model: str
    protocol: str
    confidence: float = 1.0
    anchoring: float = 0.0
    round_to: int | None = None
    calibrate: str = "none"

    @staticmethod
    def of(row: Row) -> Arm:
        return Arm(**{name: row[name] for name in Arm.__annotations__})

    @property
    def biased(self) -> bool:
        return (self.confidence, self.anchoring) != (1, 0)

    @property
    def honest(self) -> Arm:
        return Arm(self.model, self.protocol)

    @property
    def uncalibrated(self) -> Arm:
        return replace(self, calibrate="none")

    @property
    def slug(self) -> str:
        """For file names: prob-c0.3-a0.5-conv."""
        bias = f"c{self.confidence:g}-a{self.anchoring:g}" if self.biased else ""
        digits = f"d{self.round_to}" if self.round_to else ""
        return "-".join(part for part in (self.protocol, bias, digits, self.calibrate) if part not in ("", "none"))

    @property
    def name(self) -> str:
        if self.biased:
            name = f"c={self.confidence:g}, λ={self.anchoring:g}"
        elif self.round_to:
            name = f"rounded to {10.0**-self.round_to:g}"
        else:
            name = {"prob": "probabilities", "action": "actions", "full": "full response"}.get(
                self.protocol, self.protocol
            )
        return name if self.calibrate == "none" else f"{name} + {self.calibrate}"

    def __str__(self) -> str:
        return f"oracle: {self.name}" if self.model == "oracle" else self.name


def arms(s: Settings, model: str) -> list[Arm]:
    """Each protocol as it is; then each distortion of the probabilities, with and without each repair."""
    found = [Arm(model, protocol) for protocol in s.protocol]
    if "prob" in s.protocol:
        distorted = [Arm(model, "prob", *pair) for pair in product(s.confidence, s.anchoring)]
        distorted += [Arm(model, "prob", round_to=decimals) for decimals in s.round_to]
        found += [replace(arm, calibrate=repair) for arm in distorted for repair in ("none", *s.calibrate)]
    return list(dict.fromkeys(found))


def with_protocol(speaker: collabgap.Speaker, protocol: str) -> collabgap.Speaker:
    wrap = {"action": collabgap.sending_actions, "history": collabgap.sending_history}.get(protocol)
    return wrap(speaker) if wrap else speaker


def fit_calibrator(arm: Arm, s: Settings, p: np.ndarray, y: np.ndarray, prev: Any) -> calibrate.Calibrator:
    return calibrate.Calibrator(plain=s.calibrator == "plain", seed=s.seed).fit(p, y, shown(arm, prev))


def shown(arm: Arm, prev: Any) -> Any:
    """What the arm's calibrator sees of the previous message: self-calibration sees nothing."""
    return prev if arm.calibrate == "conv" else None


def repair(arm: Arm, calibrator: calibrate.Calibrator) -> collabgap.Retelling:
    return lambda p, prev: calibrator.predict(p, shown(arm, prev))


@dataclass(frozen=True)
class Mazes:
    walls: np.ndarray
    owner: np.ndarray
    agents: int
    splits: int = 0  # if not 0, maze i has deal number i mod splits

    @staticmethod
    def drawn(s: Settings, purpose: str, n: int, number: int = 0) -> Mazes:
        walls = maze.generate(n, s.size, s.wall_density, s.rng(purpose, number))
        return Mazes(walls, maze.deal(walls, s.agents, s.rng(f"{purpose} deal", number)), s.agents)

    @staticmethod
    def scored(s: Settings) -> Mazes:
        try:
            walls = maze.loads(Path(s.test_mazes).read_text("utf-8-sig"), s.size) if s.test_mazes else None
        except UnicodeError:
            raise ValueError(f"{s.test_mazes} is not UTF-8 text: save it as UTF-8") from None
        except ValueError as error:
            raise ValueError(f"{s.test_mazes}: {error}") from None
        walls = maze.generate(s.n_test, s.size, s.wall_density, s.rng("test")) if walls is None else walls
        owner = maze.deal(walls, s.agents, s.rng("test deal"))
        if "oracle" in s.model and s.command == "maze":  # it needs a whole table for each deal, so there are few
            return Mazes(walls, owner[np.arange(len(walls)) % s.splits], s.agents, s.splits)
        return Mazes(walls, owner, s.agents)

    @cached_property
    def steps(self) -> maze.Steps:
        return maze.solve(self.walls)

    @cached_property
    def place(self) -> np.ndarray:
        """For each step, the moves that come before it in its maze."""
        return np.arange(len(self.steps.maze)) - np.searchsorted(self.steps.maze, self.steps.maze)

    @cached_property
    def views(self) -> list[np.ndarray]:
        return maze.views(self.walls, self.owner, self.steps, self.agents)

    @cached_property
    def whole_view(self) -> np.ndarray:
        return maze.views(self.walls, np.zeros_like(self.owner), self.steps, agents=1)[0]

    def success(self, forecast: np.ndarray) -> np.ndarray:
        """Each maze's success, averaged over rollouts. A step without a forecast is a failure."""
        wrong = np.eye(4)[(self.steps.move + 1) % 4]
        return np.mean([maze.success(np.where(np.isnan(f), wrong, f), self.steps) for f in forecast], 0)

    def interval(self, values: np.ndarray) -> tuple[float, float]:
        """For the mean of a value for each maze. Mazes that share a deal are resampled together."""
        deal = np.arange(len(values)) % (self.splits or len(values))
        return collabgap.interval(np.bincount(deal, values) / np.bincount(deal))


# An arm's forecasts have shape (rounds, rollouts, steps, 4), and are NaN where it gave none.
Played = dict[Arm, np.ndarray]
