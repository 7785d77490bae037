"""The learner (§5.1): it trains a fresh network for each round, saves it, and makes it a speaker."""

from __future__ import annotations

import itertools
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import collabgap
import gpt
from collabgap import Speaker, Turn
from experiments import cores, devices, memory, output, saved_models, training
from experiments.arms import with_protocol
from experiments.randomness import stream
from experiments.saved_models import ModelFile, Probe
from report import InputError

Network = gpt.CausalGPT | gpt.GridNet
DrawTrainingSet = Callable[[int, int], tuple[list[np.ndarray], np.ndarray]]  # (its size, its number) -> views, labels


class Encoded(NamedTuple):
    inputs: tuple[np.ndarray, ...]  # the arguments of the network's forward()
    rows: np.ndarray  # the row of the view behind each of its forecasts, or -1 for padding


def as_text(tokens: np.ndarray) -> Encoded:
    """A GPT reads one sequence for each row, and makes one forecast."""
    return Encoded((tokens,), np.arange(len(tokens)))


@dataclass(frozen=True)
class Learner:
    """How each round's network is built, fed and trained, and where it is saved."""

    architecture: type[Network]
    config: gpt.Config
    encode: Callable[[np.ndarray, Any], Encoded]  # (view, received) -> the network's input
    plan: gpt.Plan  # with the run's seed
    tuning: training.Tuning
    favour_hard: bool
    easy_chance: float  # with favour_hard: how often an easy example is drawn, where a hard one has about 1
    n_train: int  # the mazes or worlds in a training set
    passes: float  # how often a round's training goes through a training set
    settings: dict[str, Any]  # all that shapes a model, and so its file name
    folder: Path
    device: torch.device
    may_train: bool = True  # or else missing models are an error
    _ready: dict[tuple[str, int], Speaker] = field(default_factory=dict)

    def train(self, draw: DrawTrainingSet, protocol: str, rounds: int) -> list[Speaker]:
        """§5.1: a fresh network for each round, trained on the round before's messages. Saved ones are reused."""
        if self._has_saved(protocol, rounds) or not self.may_train:
            return self.load(protocol, rounds)
        for number, last_round in self._training_sets(rounds):
            views, labels = draw(self.n_train, number)
            speakers = collabgap.train_rounds(self._fit_function(labels, protocol, rounds), views, last_round)
        return speakers

    def load(self, protocol: str, rounds: int) -> list[Speaker]:
        """The saved speakers. Nothing is trained."""
        if protocol not in ("prob", "action") or not self._has_saved(protocol, rounds):
            raise InputError(
                f"{self.folder} has no agents for {protocol!r}: they are missing, or were never trained. "
                "Put the run's models there, or run maze again with --protocol prob or action"
            )
        return [self._saved_speaker(protocol, k, rounds) for k in range(1, rounds + 1)]

    def _training_sets(self, rounds: int) -> list[tuple[int, int]]:
        """Each training set's number, and the last round that it serves.

        One that is seen once on average is not memorised, so it serves every round. One that is seen many
        times is drawn anew after each round, because the messages about it would be too good.
        """
        if self.passes <= 1:
            return [(0, rounds)]
        return [(k, k) for k in range(1, rounds + 1)]

    def _fit_function(self, labels: np.ndarray, protocol: str, rounds: int) -> Callable[[np.ndarray, Any], Speaker]:
        """The `fit` of collabgap.train_rounds."""
        round_numbers = itertools.count(1)

        def fit(view: np.ndarray, received: Any) -> Speaker:
            k = next(round_numbers)
            if self._file(protocol, k).exists():
                return self._saved_speaker(protocol, k, rounds)
            model = self._fresh_model(k)
            self._train(model, view, received, labels, protocol, k, rounds)
            self._ready[protocol, k] = self._speaker(model, protocol)
            return self._ready[protocol, k]

        return fit

    def _has_saved(self, protocol: str, rounds: int) -> bool:
        return all(self._file(protocol, k).exists() for k in range(1, rounds + 1))

    def _speaker(self, model: Network, protocol: str) -> Speaker:
        def speak(view: np.ndarray, received: Any) -> Turn:
            inputs, rows = self.encode(view, received)
            forecast = cores.forecast(model, inputs).numpy()[rows >= 0]
            return Turn(forecast, forecast)

        return with_protocol(speak, protocol)

    def _seed(self, k: int) -> int:
        return int(stream(self.plan.seed, "model", k).integers(2**31))

    def _fresh_model(self, k: int) -> Network:
        with torch.random.fork_rng(devices=[]):  # load_agents leaves its caller's random state alone
            torch.default_generator.manual_seed(self._seed(k))
            return self.architecture(self.config).to(self.device)

    def _file(self, protocol: str, k: int) -> ModelFile:
        heard = protocol if k > 1 else None  # round 1 hears nothing, so all protocols share it
        return ModelFile(self.folder, self.settings | {"round": k, "protocol": heard}, self._logits)

    def _logits(self, weights: dict[str, torch.Tensor], probe: Probe) -> np.ndarray:
        """What today's code makes of these weights on a few examples. It shows whether that code has changed."""
        model = self._fresh_model(1).cpu()
        model.load_state_dict(weights)
        inputs, rows = self.encode(probe.view, probe.received)
        return model(*map(torch.from_numpy, inputs)).detach().numpy()[rows >= 0]

    def _saved_speaker(self, protocol: str, k: int, rounds: int) -> Speaker:
        if (protocol, k) not in self._ready:
            file = self._file(protocol, k)
            model = self._fresh_model(k)
            weights, was_checked = file.load(model.state_dict())
            model.load_state_dict(weights)
            caveat = "" if was_checked else " (version 1.0 saved it, so a change in the network's code would not show)"
            output.say(f"{protocol}, round {k} of {rounds}: reused {file.path}{caveat}")
            self._ready[protocol, k] = self._speaker(model, protocol)
        return self._ready[protocol, k]

    def _train(
        self, model: Network, view: np.ndarray, received: Any, labels: np.ndarray, protocol: str, k: int, rounds: int
    ) -> None:
        inputs, rows = self.encode(view, received)
        examples = gpt.Examples(
            inputs=tuple(map(torch.from_numpy, inputs)),
            target=torch.from_numpy(labels[rows]),
            weight=torch.from_numpy(rows >= 0).float(),
        )
        if self.favour_hard and received is not None:
            p_correct = torch.from_numpy(received[np.arange(len(labels)), labels][rows])
            examples = training.favouring_hard(examples, p_correct, self.plan.steps * self.plan.batch, self.easy_chance)
        trainer = training.TunedTrainer(model, examples, replace(self.plan, seed=self._seed(k)), self.tuning)
        probe = Probe.first_rows(view, received)
        label = f"{protocol}, round {k} of {rounds}"
        training.train_and_save(trainer, self._file(protocol, k), probe, label, (rounds - k) * self.plan.steps)


def learner(
    args: Namespace,
    seed: int,
    architecture: type[Network],
    config: gpt.Config,
    encode: Callable[[np.ndarray, Any], Encoded],
    task: dict[str, Any],
    sequences_each: int = 1,
) -> Learner:
    """A learner from the training flags and the task's own settings. A maze or world gives `sequences_each`."""
    device = devices.choose_for(args.device, tokens=args.batch * config.length)
    if args.batch < devices.processes():
        raise InputError(f"--batch {args.batch} cannot be shared among {devices.processes()} processes: raise it")
    memory.check_network(config, args.batch, devices.memory(device))
    flags = ["n_train", "agents", "width", "layers", "heads", "steps", "batch", "rate", "optimizer"]
    if args.optimizer == "adamw":
        flags += ["warm_up", "final_rate"]
    settings = task | {name: getattr(args, name) for name in flags} | {"seed": seed}
    return Learner(
        architecture=architecture,
        config=config,
        encode=encode,
        plan=gpt.Plan(args.steps, args.batch, args.rate, args.optimizer, seed, args.warm_up, args.final_rate),
        tuning=training.Tuning(**{part.name: task.get(part.name, part.default) for part in fields(training.Tuning)}),
        favour_hard=task.get("favour_hard", False),
        easy_chance=task.get("easy_chance", 0.0),
        n_train=args.n_train,
        passes=args.steps * args.batch / (args.n_train * sequences_each),
        settings=saved_models.without_legacy_values(settings),
        folder=Path(args.models or Path(args.out, "models")),
        device=device,
    )
