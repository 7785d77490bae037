"""§5.1: train a fresh network for each round, on the messages of the round before.

Learner.train hands its fit() to collabgap.train_rounds, and fit() repeats gpt.Trainer.step.

    view      (rows, ...): what one agent sees. In the maze, a row is one step of a solution.
    received  (rows, actions): the partner's message about each row. None in round 1.
    labels    (rows,): the correct actions
    k         the round, from 1
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import collabgap
import gpt
from collabgap import Speaker, Turn
from experiments import devices
from experiments.encoders import Encoder, Network
from experiments.settings import Training, stream

# Whatever goes on around a round's training: see ModelFiles.monitor. It gives a function to call after each step.
Monitor = Callable[[str, int, gpt.Trainer, gpt.Examples], AbstractContextManager[Callable[[torch.Tensor], None]]]


@dataclass(frozen=True)
class Learner:
    encoder: Encoder  # how a network reads a view and a message
    draw: Callable[[int], tuple[list[np.ndarray], np.ndarray]]  # n mazes or worlds -> each agent's view, and the labels
    settings: Training
    seed: int

    def train(self, protocol: str, rounds: int, monitor: Monitor) -> list[Speaker]:
        """§5.1: a speaker for each round, all from one training set."""
        views, labels = self.draw(self.settings.n_train)
        round_numbers = itertools.count(1)
        hard = HardExamples(self.encoder, labels, self.settings)  # ours

        def fit(view: np.ndarray, received: Any) -> Speaker:
            k = next(round_numbers)
            model = self.fresh_model(k)  # so a gain can come only through the message
            examples = self.encoder.examples(view, received, labels)
            examples = hard.resample(examples, view)

            trainer = gpt.Trainer(devices.on_processes(model), examples, self.plan(k))
            with monitor(protocol, k, trainer, examples) as after_step:
                while trainer.done < self.settings.steps:
                    loss = trainer.step()
                    after_step(loss)

            speaker = self.speaker(model, protocol)
            return hard.listening_to(speaker)

        return collabgap.train_rounds(fit, views, rounds)

    def speaker(self, model: Network, protocol: str) -> Speaker:
        """§2: the network makes a forecast, and the protocol decides what is sent of it."""

        def speak(view: np.ndarray, received: Any) -> Turn:
            forecast = self.encoder.forecast(model, view, received)  # (rows, actions)
            return Turn(forecast, forecast)

        return collabgap.PROTOCOLS[protocol](speak)

    def fresh_model(self, k: int) -> Network:
        """Round k's network, with random weights."""
        with torch.random.fork_rng(devices=[]):  # the caller's random state comes back afterwards
            torch.default_generator.manual_seed(self.plan(k).seed)
            model = self.encoder.network()
        return model.to(devices.choose_device(self.settings.device))

    def plan(self, k: int) -> gpt.Plan:
        """App. E.2's training settings, with a seed for round k."""
        settings = self.settings
        return gpt.Plan(
            steps=settings.steps,
            batch=settings.batch,
            rate=settings.rate,
            optimizer=settings.optimizer,
            seed=int(stream(self.seed, "model", k).integers(2**31)),
            warm_up=settings.warm_up,
            final_rate=settings.final_rate,
            max_gradient=settings.max_gradient,
            weight_decay=settings.weight_decay,
            position_rate=settings.position_rate,
        )


# Ours: --favour-hard. The paper draws its examples evenly.


@dataclass
class HardExamples:
    """Draws an example more often if the partner gave its correct action little probability."""

    encoder: Encoder
    labels: np.ndarray
    settings: Training
    partners_forecast: np.ndarray | None = None  # it only picks the examples: the network reads the message

    def listening_to(self, speaker: Speaker) -> Speaker:
        """The same speaker. Its forecast about the training set is kept, for the next round."""

        def speak(view: np.ndarray, received: Any) -> Turn:
            forecast, message = speaker(view, received)
            self.partners_forecast = forecast
            return Turn(forecast, message)

        return speak

    def resample(self, examples: gpt.Examples, view: np.ndarray) -> gpt.Examples:
        """The examples for all of a round's steps. Importance weights keep the loss unbiased."""
        if not self.settings.favour_hard or self.partners_forecast is None:
            return examples
        p_correct = self.partners_forecast[np.arange(len(view)), self.labels].astype(np.float32)  # (rows,)
        p_wrong = self.encoder.sum_by_example(view, 1 - p_correct).clamp(min=0)  # (examples,)
        chance = p_wrong.sqrt().double() + self.settings.easy_chance  # of being drawn, up to a factor

        # Systematic sampling: lay the chances end to end, and take the examples under n evenly spaced points.
        n = self.settings.steps * self.settings.batch
        points = (torch.arange(n).double() + 0.5) / n * chance.sum()
        drawn = torch.searchsorted(chance.cumsum(0), points)

        importance = (chance.mean() / chance).float()  # (examples,)
        weight = torch.einsum("n...,n->n...", examples.weight, importance)  # each example's, times its importance
        inputs = tuple(x[drawn] for x in examples.inputs)
        return gpt.Examples(inputs, examples.target[drawn], weight[drawn])
