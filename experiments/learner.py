"""The learner (§5.1): it trains a fresh network for each round, saves it, and makes it a speaker.

Start at Learner.train. It runs collabgap.train_rounds, and gpt.Trainer.step holds the loss and the optimiser's step.
"""

from __future__ import annotations

import sys
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import collabgap
import gpt
from collabgap import Speaker, Turn
from experiments import devices, model_files, printing
from experiments.settings import InputError, Training, stream

Network = gpt.CausalGPT | gpt.GridNet

CHECKPOINT_SECONDS = 60


class Encoded(NamedTuple):
    inputs: tuple[np.ndarray, ...]  # the arguments of the network's forward()
    rows: np.ndarray  # the row of the view behind each of its forecasts, or -1 for padding


def as_text(tokens: np.ndarray) -> Encoded:
    """A GPT reads one sequence for each row, and makes one forecast."""
    return Encoded((tokens,), np.arange(len(tokens)))


@dataclass(frozen=True)
class Learner:
    config: gpt.Config
    encode: Callable[[np.ndarray, Any], Encoded]  # (view, received) -> the network's input
    draw: Callable[[int], tuple[list[np.ndarray], np.ndarray]]  # n mazes or worlds -> each agent's view, and the labels
    task: dict[str, Any]  # the settings behind encode and draw
    code: tuple[Any, ...]  # the modules and functions behind them
    settings: Training
    seed: int

    def train(self, protocol: str, paths: list[Path], later_steps: float = 0) -> None:
        """§5.1: a fresh network for each round, all on one training set. Round k's is saved as the k-th path."""
        devices.keep_freed_memory()
        devices.join_processes(self.settings)
        rounds = len(paths)
        names = [f"{protocol}, round {k} of {rounds}" for k in range(1, rounds + 1)]
        for name, path in zip(names, paths, strict=True):
            if path.exists():
                printing.say(f"{name}: reused {path}")
        if all(path.exists() for path in paths):
            return
        model_files.explain_other_files(paths)

        views, labels = self.draw(self.settings.n_train)
        forecasts: list[np.ndarray] = []  # each finished round's, about the training set

        def fit(view: np.ndarray, received: Any) -> Speaker:
            k = len(forecasts) + 1
            path = paths[k - 1]
            if not path.exists():
                partners_forecast = forecasts[-1] if forecasts else None
                trainer = self.trainer(k, view, received, labels, partners_forecast)
                steps_after = self.steps_after(k, rounds) + later_steps
                self.fit_and_save(trainer, view, received, path, names[k - 1], steps_after)
            return recording(self.load(path, protocol), forecasts)

        collabgap.train_rounds(fit, views, rounds)

    def trainer(
        self, k: int, view: np.ndarray, received: Any, labels: np.ndarray, partners_forecast: np.ndarray | None
    ) -> gpt.Trainer:
        """Round k's training. The network reads the message. The partner's forecast only picks the examples."""
        inputs, rows = self.encode(view, received)
        examples = gpt.Examples(
            inputs=tuple(map(torch.from_numpy, inputs)),
            target=torch.from_numpy(labels[rows]),
            weight=torch.from_numpy(rows >= 0).float(),
        )
        plan = self.plan(k)
        if self.settings.favour_hard and partners_forecast is not None:  # ours
            p_correct = torch.from_numpy(partners_forecast[rows, labels[rows]]).float()
            examples = favouring_hard(examples, p_correct, plan.steps * plan.batch, self.settings.easy_chance)
        return gpt.Trainer(devices.on_processes(self.fresh_model(k)), examples, plan)

    def fit_and_save(
        self, trainer: gpt.Trainer, view: np.ndarray, received: Any, path: Path, name: str, later_steps: float
    ) -> None:
        """Take all the steps, from a checkpoint if there is one, and save the weights."""
        checkpoint = model_files.checkpoint(path)
        if checkpoint.exists():
            restore(trainer, checkpoint)
        losses: deque[torch.Tensor] = deque(maxlen=100)
        padding = np.mean(self.encode(view, received).rows < 0)  # grid network only: it would dilute the loss
        last_saved = time.monotonic()
        with printing.Progress(name, trainer.plan.steps, trainer.done, later_steps) as progress:
            while trainer.done < trainer.plan.steps:
                if time.monotonic() - last_saved > CHECKPOINT_SECONDS:
                    model_files.write(checkpoint, trainer.state(), {})
                    last_saved = time.monotonic()
                try:
                    losses.append(trainer.step())
                except ValueError as diverged:
                    checkpoint.unlink(missing_ok=True)
                    raise InputError(str(diverged)) from None
                if trainer.done % 20 == 0 or trainer.done == trainer.plan.steps:  # reading a loss makes a GPU wait
                    loss = torch.stack(list(losses)).mean().item() / (1 - padding)
                    progress.update(trainer.done, f"loss {loss:.4f}")

        device = trainer.model.place.device.type
        model = trainer.model.cpu()
        probe = [view[:8], None if received is None else received[:8]]  # load() checks the network's output on these
        header = {"settings": self.task, "probe": probe, "logits": self.logits(model, *probe)}
        model_files.write(path, model.state_dict(), header)
        checkpoint.unlink(missing_ok=True)
        devices.wait_for_all_processes()  # the first process saves, and no other may look for the file before it has
        printing.say(f"{name}: trained on {device}, final loss {loss:.4f}")

    def speaker(self, model: Network, protocol: str) -> Speaker:
        """The network as a speaker for collabgap.converse, which sends what the protocol makes of its forecast."""

        def speak(view: np.ndarray, received: Any) -> Turn:
            inputs, rows = self.encode(view, received)
            forecast = model.forecast(*inputs).numpy()[rows >= 0]
            return Turn(forecast, forecast)

        return collabgap.PROTOCOLS[protocol](speak)

    def plan(self, k: int) -> gpt.Plan:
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

    def fresh_model(self, k: int) -> Network:
        architecture = gpt.GridNet if self.config.grid else gpt.CausalGPT
        with torch.random.fork_rng(devices=[]):  # load_agents leaves its caller's random state alone
            torch.default_generator.manual_seed(self.plan(k).seed)
            return architecture(self.config).to(devices.choose_device(self.settings.device))

    def steps_after(self, k: int, rounds: int) -> float:
        """For the time left: the work of the rounds after round k, counted in training steps."""
        steps = self.settings.steps
        return (rounds - k) * (steps + self.as_steps(steps * self.settings.batch))  # training, and making its messages

    def as_steps(self, forecasts: int) -> float:
        """Forecasting a sequence takes about a quarter of the time of training on it."""
        return forecasts / self.settings.batch / 4

    # Ours: saved models

    def paths(self, protocol: str, rounds: int) -> list[Path]:
        """Each round's file, named by all that shapes its network. A protocol that no network can read is refused."""
        sampling = self.settings.n_train, self.settings.favour_hard, self.settings.easy_chance
        settings = [self.task, self.config, self.plan(1), sampling]
        code = [*self.code, gpt, sys.modules[__name__], collabgap.train_rounds, stream]
        sources = [model_files.source(part) for part in code]
        names = [model_files.name(1, settings, sources)]  # round 1 hears nothing, so all protocols share its file

        settings.append(protocol)
        sources.append(model_files.source(collabgap.PROTOCOLS[protocol]))
        sources.append(self.sample_messages(protocol))
        names += [model_files.name(k, settings, sources) for k in range(2, rounds + 1)]
        return [self.settings.models_folder / name for name in names]

    def sample_messages(self, protocol: str) -> str:
        """What the protocol sends of some fixed forecasts. This shows an edit to a helper or a constant of its own."""
        views, labels = self.draw(8)
        forecast = stream(0, "sample").dirichlet(np.full(self.config.actions, 0.3), len(labels))
        speaker = collabgap.PROTOCOLS[protocol](lambda view, received: Turn(forecast, forecast))
        turns = collabgap.converse([speaker] * 2, views)
        return str([checked_message(turn, protocol).round(6).tolist() for turn in turns])

    def load(self, path: Path, protocol: str) -> Speaker:
        """A saved network as a speaker. Its file holds its logits on a few examples, which today's code must give."""
        weights, header = model_files.read(path)
        model = self.fresh_model(1)
        is_intact = shapes(weights) == shapes(model.state_dict())
        if is_intact:
            model.load_state_dict(weights)
        if is_intact and "probe" in header:
            logits = self.logits(model.cpu(), *header["probe"])
            is_intact = np.allclose(logits, header["logits"], rtol=1e-4, atol=1e-3)
        if not is_intact:
            raise InputError(f"the network's code has changed since {path} was trained: run its experiment again")
        return self.speaker(model.to(devices.choose_device(self.settings.device)), protocol)

    def logits(self, model: Network, view: Any, received: Any) -> np.ndarray:
        inputs, rows = self.encode(
            np.array(view, np.int8), None if received is None else np.array(received, np.float32)
        )
        return model(*map(torch.from_numpy, inputs)).detach().numpy()[rows >= 0]


def recording(speaker: Speaker, forecasts: list[np.ndarray]) -> Speaker:
    """The same speaker, which also adds its forecast to the list."""

    def speak(view: np.ndarray, received: Any) -> Turn:
        forecast, message = speaker(view, received)
        forecasts.append(forecast)
        return Turn(forecast, message)

    return speak


def restore(trainer: gpt.Trainer, checkpoint: Path) -> None:
    state, _ = model_files.read(checkpoint)
    try:
        trainer.restore(state)
    except RuntimeError:
        raise InputError(f"{checkpoint} is of another network: give the flags that it was saved with") from None


def favouring_hard(examples: gpt.Examples, p_correct: torch.Tensor, n: int, easy_chance: float) -> gpt.Examples:
    """Ours: draw n sequences, more often those where the partner gave the correct action little probability.

    Importance weights keep the loss unbiased, and so the forecasts calibrated.
    """
    p_wrong = (1 - p_correct) * examples.weight
    p_wrong = p_wrong.view(len(p_wrong), -1).sum(1).clamp(min=0)  # (sequences,)
    sampling_weight = p_wrong.sqrt().double() + easy_chance
    evenly_spaced = (torch.arange(n).double() + 0.5) / n * sampling_weight.sum()
    drawn = torch.searchsorted(sampling_weight.cumsum(0), evenly_spaced)  # systematic sampling
    importance = (sampling_weight.mean() / sampling_weight).float()  # (sequences,)
    if examples.weight.ndim == 2:  # the grid network makes several forecasts a sequence
        importance = importance[:, None]
    weight = examples.weight * importance
    return gpt.Examples(tuple(x[drawn] for x in examples.inputs), examples.target[drawn], weight[drawn])


def checked_message(turn: Turn, protocol: str) -> np.ndarray:
    message = turn.message
    is_array = isinstance(message, np.ndarray) and message.shape == turn.forecast.shape
    if not is_array or not ((message >= 0) & (message <= 1.001)).all():
        raise InputError(
            f"a network cannot read the messages of --protocol {protocol}: "
            "it takes an array with a number from 0 to 1 for each action"
        )
    return message


def shapes(weights: model_files.Tensors) -> dict[str, torch.Size]:
    return {name: value.shape for name, value in weights.items()}
