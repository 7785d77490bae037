"""Ours: all that a chat model said in one arm, for its transcript file and the estimate of its bias."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import llm
import transcripts
from collabgap import Retelling, Speaker
from experiments import folders, rows
from experiments.configs import Config
from experiments.maze_sets import Mazes
from maze import MOVES


class Draw(NamedTuple):
    """Which conversation a situation belongs to. It also keeps the rollouts' replies apart in the cache."""

    seed: int
    part: str  # test or calibrate
    maze: int
    rollout: int

    @property
    def group(self) -> str:
        """Conversations about one maze are not independent."""
        return f"{self.part} maze {self.maze + 1}"


class Said(NamedTuple):
    """One round of a batch of conversations, as the model spoke it: before any repair."""

    round: int
    model: str
    situations: Sequence[llm.Situation]
    received: Any
    forecast: np.ndarray
    message: Any


@dataclass
class Log:
    mazes: dict[str, Mazes]  # by part
    said: list[Said] = field(default_factory=list)
    repairs: list[Retelling] = field(default_factory=list)  # one for each round that has one so far

    def recording(self, speaker: Speaker, k: int, model: str) -> Speaker:
        def speak(situations: Sequence[llm.Situation], received: Any) -> tuple[np.ndarray, Any]:
            forecast, message = speaker(situations, received)
            self.said.append(Said(k, model, situations, received, forecast, message))
            return forecast, message

        return speak

    def write(self, path: Path, config: Config) -> None:
        """A transcript file: what was sent under p_, and the model's own report under raw_p_."""
        numbers = [f"{kind}_{move}" for kind in ("p", "raw_p") for move in MOVES]
        header = ["conversation", "round", "label", *numbers, "view", "text", "group", "model"]
        if self.said:
            with folders.writing(path, config) as draft:
                transcripts.write(draft, header, self._lines())

    def _lines(self) -> Iterator[list[Any]]:
        for said in self.said:
            readable = np.flatnonzero(~np.isnan(said.forecast[:, 0])).tolist()
            sent = said.forecast
            if readable and said.round <= len(self.repairs):
                sent = self.repairs[said.round - 1](said.forecast, said.received)
            for i in readable:
                situation = said.situations[i]
                draw: Draw = situation.draw
                name = f"{draw.group} rollout {draw.rollout + 1} move {len(situation.moves) + 1}"
                numbers = [f"{p:.6g}" for p in (*sent[i], *said.forecast[i])]
                text = said.message[i] if isinstance(said.message, list) else ""
                label = MOVES[self._label(situation)]
                yield [name, said.round, label, *numbers, "/".join(situation.grid), text, draw.group, said.model]

    def _label(self, situation: llm.Situation) -> int:
        steps = self.mazes[situation.draw.part].steps
        first_step = np.searchsorted(steps.maze, situation.draw.maze)
        return int(steps.move[first_step + len(situation.moves)])

    def biases(self) -> Iterator[rows.Row]:
        """c and λ of the model's own reports in each round, from the first rollout: the others repeat its labels."""
        for k in sorted({said.round for said in self.said}):
            batches = [said for said in self.said if said.round == k]
            situations = [situation for said in batches for situation in said.situations]
            p = np.concatenate([said.forecast for said in batches])
            y = np.array([self._label(situation) for situation in situations])
            groups = np.array([situation.draw.group for situation in situations])
            used = ~np.isnan(p[:, 0]) & np.array([situation.draw.rollout == 0 for situation in situations])
            if used.any():
                prev = np.concatenate([said.received for said in batches])[used] if k > 1 else None
                yield {"round": k, "repaired": bool(self.repairs)} | rows.bias(p[used], y[used], prev, groups[used])
