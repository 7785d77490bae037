"""§5.1: train a fresh network for each round, on the messages of the round before.

Learner.train hands its fit() to collabgap.train_rounds, and fit() repeats gpt.Trainer.step.

    view      (rows, ...): what one agent sees. In the maze, a row is one step of a solution.
    received  (rows, actions): the partner's message about each row. None in round 1.
    labels    (rows,): the correct actions
    k         the round, from 1
"""

from __future__ import annotations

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

# ModelFiles.resume_and_save, which stands around a round's training. It gives a function to call after each step.
Saving = Callable[[str, int, gpt.Trainer, gpt.Examples], AbstractContextManager[Callable[[torch.Tensor], None]]]


@dataclass(frozen=True)
class Learner:
    encoder: Encoder  # how a network reads a view and a message
    draw: Callable[[int], tuple[list[np.ndarray], np.ndarray]]  # n mazes or worlds -> each agent's view, and the labels
    settings: Training
    seed: int

    def train(self, protocol: str, rounds: int, resume_and_save: Saving) -> list[Speaker]:
        """§5.1: a speaker for each round, all from one training set."""
        views, labels = self.draw(self.settings.n_train)
        forecasts: list[np.ndarray] = []  # each finished round's, about the training set

        def fit(view: np.ndarray, received: Any) -> Speaker:
            """train_rounds calls this once a round, and then asks its speaker for the next round's messages."""
            k = len(forecasts) + 1
            model = self.fresh_model(k)  # so that it learns of the partner's view only through the message
            examples = self.encoder.examples(view, received, labels)
            if self.settings.favour_hard and k > 1:  # ours
                examples = self.oversample_hard(examples, view, labels, forecasts[-1])

            trainer = gpt.Trainer(devices.on_processes(model), examples, self.plan(k))
            with resume_and_save(protocol, k, trainer, examples) as after_step:  # it loads any steps taken before
                while trainer.done < self.settings.steps:
                    loss = trainer.step()
                    after_step(loss)
            return recording(self.speaker(model, protocol), forecasts)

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

    # Ours, and on in the default maze preset. The paper draws its examples evenly.

    def oversample_hard(
        self, examples: gpt.Examples, view: np.ndarray, labels: np.ndarray, partners_forecast: np.ndarray
    ) -> gpt.Examples:
        """Draw all of a round's examples, more often those where the partner's forecast was wrong.

        Importance weights keep the loss unbiased. If p_wrong is 0 in one example and 1 in another, their sampling
        weights are 0.05 and 1.05: the second is drawn 21 times as often, and counts 1/21 as much.
        The forecast only picks the examples. The network reads the message, which may be an action.
        """
        p_correct = partners_forecast[np.arange(len(labels)), labels].astype(np.float32)  # (rows,)
        p_wrong = self.encoder.sum_by_example(view, 1 - p_correct).clamp(min=0)  # for a GPT, an example is one row
        sampling_weight = p_wrong.sqrt().double() + self.settings.easy_chance

        # Systematic sampling: lay the weights end to end, and take the examples under n evenly spaced points.
        n = self.settings.steps * self.settings.batch
        points = (torch.arange(n).double() + 0.5) / n * sampling_weight.sum()
        drawn = torch.searchsorted(sampling_weight.cumsum(0), points)

        importance = (sampling_weight.mean() / sampling_weight).float()  # (examples,)
        weight = torch.einsum("n...,n->n...", examples.weight, importance)  # a product, along the first axis
        inputs = tuple(x[drawn] for x in examples.inputs)
        return gpt.Examples(inputs, examples.target[drawn], weight[drawn])


def recording(speaker: Speaker, forecasts: list[np.ndarray]) -> Speaker:
    """The same speaker, which also adds its forecast to the list."""

    def speak(view: np.ndarray, received: Any) -> Turn:
        forecast, message = speaker(view, received)
        forecasts.append(forecast)
        return Turn(forecast, message)

    return speak
