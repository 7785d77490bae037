"""§5.1: train a fresh network for each round, on the messages of the round before.

Learner.train loops over the rounds. Learner.train_round trains one round's network by repeating gpt.Trainer.step.

    view      (rows, ...): what one agent sees. In the maze, a row is one step of a solution.
    received  (rows, actions): the partner's message about each row, or None in round 1
    partner   the Turn of the round before, which holds its forecast and its message, or None in round 1
    labels    (rows,): the correct actions
    k         the round, counted from 1
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import gpt
from collabgap import Speaker, Turn
from experiments import devices
from experiments.encoders import Encoder, Network
from experiments.settings import Training, stream

Protocol = Callable[[Speaker], Speaker]  # an entry of collabgap.PROTOCOLS
TrainRound = Callable[[int, np.ndarray, Turn | None, np.ndarray], Network]  # (k, view, partner, labels) -> a network


def do_nothing(*arguments: Any) -> None:
    pass


@dataclass(frozen=True)
class Learner:
    encoder: Encoder  # how a network reads a view and a message
    draw: Callable[[int], tuple[list[np.ndarray], np.ndarray]]  # n mazes or worlds -> each agent's view, and the labels
    settings: Training
    seed: int

    def train(self, protocol: Protocol, rounds: int, train_round: TrainRound) -> list[Speaker]:
        """§5.1: train an agent for each round. `train_round` is the method below, or a wrapper that saves the network.

        This is the loop of collabgap.train_rounds, but it also keeps the partner's forecast for oversample_hard.
        """
        views, labels = self.draw(self.settings.n_train)
        agents = []
        partner = None
        received = None
        for k in range(1, rounds + 1):
            view = views[(k - 1) % len(views)]
            model = train_round(k, view, partner, labels)
            agent = self.speaker(model, protocol)
            agents.append(agent)
            if k < rounds:  # the next round is trained on what this agent says about the training set
                forecast, received = agent(view, received)
                partner = Turn(forecast, received)
        return agents

    def train_round(
        self,
        k: int,
        view: np.ndarray,
        partner: Turn | None,
        labels: np.ndarray,
        resume: Callable[[gpt.Trainer], None] = do_nothing,
        after_step: Callable[[gpt.Trainer, torch.Tensor], None] = do_nothing,
    ) -> Network:
        """Train round k's network. `resume` and `after_step` are hooks for checkpoints and the progress line."""
        received = partner.message if partner else None
        examples = self.encoder.examples(view, received, labels)
        if partner and self.settings.favour_hard:  # ours
            examples = self.oversample_hard(examples, view, labels, partner.forecast)

        model = self.fresh_model(k)  # a fresh model can learn about the partner's view only through the message
        trainer = gpt.Trainer(devices.on_processes(model), examples, self.plan(k))
        resume(trainer)
        while trainer.done < self.settings.steps:
            loss = trainer.step()
            after_step(trainer, loss)
        return model

    def speaker(self, model: Network, protocol: Protocol) -> Speaker:
        """§2: make a speaker. The network gives a forecast, and the protocol turns the forecast into a message."""

        def speak(view: np.ndarray, received: Any) -> Turn:
            forecast = self.encoder.forecast(model, view, received)  # (rows, actions)
            return Turn(forecast, forecast)

        return protocol(speak)

    def fresh_model(self, k: int) -> Network:
        """Make round k's network, with random weights."""
        with torch.random.fork_rng(devices=[]):  # this restores the caller's random state afterwards
            torch.default_generator.manual_seed(self.plan(k).seed)
            model = self.encoder.network()
        return model.to(devices.choose_device(self.settings.device))

    def plan(self, k: int) -> gpt.Plan:
        """Collect the training settings (App. E.2), with a separate seed for round k."""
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

    # Ours: the default maze preset oversamples hard examples. The paper draws its examples uniformly.

    def oversample_hard(
        self, examples: gpt.Examples, view: np.ndarray, labels: np.ndarray, partners_forecast: np.ndarray
    ) -> gpt.Examples:
        """Draw all of a round's training examples, favouring those on which the partner's forecast was wrong.

        Importance weights keep the loss unbiased. If p_wrong is 0 in one example and 1 in another, their sampling
        weights are 0.05 and 1.05: the second is drawn 21 times as often, and counts 1/21 as much.
        The forecast only picks the examples. The network reads the message, which may be an action.
        """
        n = self.settings.steps * self.settings.batch
        drawn, importance = systematic_sample(self.sampling_weight(view, labels, partners_forecast), n)  # (n,) each
        weight = torch.einsum("n...,n->n...", examples.weight[drawn], importance)  # scale each example
        inputs = tuple(x[drawn] for x in examples.inputs)
        return gpt.Examples(inputs, examples.target[drawn], weight)

    def sampling_weight(self, view: np.ndarray, labels: np.ndarray, partners_forecast: np.ndarray) -> torch.Tensor:
        p_correct = partners_forecast[np.arange(len(labels)), labels].astype(np.float32)  # (rows,)
        p_wrong = self.encoder.sum_by_example(view, 1 - p_correct).clamp(min=0)  # for a GPT, an example is one row
        return p_wrong.sqrt().double() + self.settings.easy_chance


def systematic_sample(weight: torch.Tensor, n: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Lay the weights end to end, and draw the examples under n evenly spaced points. Also return their importance."""
    points = (torch.arange(n).double() + 0.5) / n * weight.sum()
    drawn = torch.searchsorted(weight.cumsum(0), points)
    importance = weight.mean() / weight[drawn]
    return drawn, importance.float()
