"""A trained network as a speaker (§5.1), with progress, checkpoints and a kept file for each round.

It trains with gpt.Trainer, which is gpt.fit()'s loop a step at a time. With --favour-hard, which is ours, it also draws
hard examples more often, and weighs them less. examples/walkthrough.py shows the method without any of this.
"""

from __future__ import annotations

import itertools
import time
from argparse import Namespace
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import gpt
from collabgap import Speaker, Turn
from experiments import devices, memory, output, saved_models
from experiments.arms import with_protocol
from experiments.randomness import stream
from experiments.saved_models import ModelFile, Probe
from report import InputError, Progress

CHECKPOINT_SECONDS = 60

Network = gpt.CausalGPT | gpt.GridNet


class Encoded(NamedTuple):
    inputs: tuple[np.ndarray, ...]  # the arguments of the network's forward()
    rows: np.ndarray  # the row of the view behind each of its forecasts, or -1 for padding


def as_text(tokens: np.ndarray) -> Encoded:
    """A GPT reads one sequence for each row, and makes one forecast."""
    return Encoded((tokens,), np.arange(len(tokens)))


@dataclass(frozen=True)
class Learner:
    """How each round's network is built, fed and trained, and where it is kept."""

    architecture: type[Network]
    config: gpt.Config
    encode: Callable[[np.ndarray, Any], Encoded]  # (view, received) -> the network's input
    plan: gpt.Plan  # with the run's seed
    favour_hard: bool
    n_train: int  # the mazes or worlds in a training pool
    passes: float  # how often a round's training goes through a pool
    settings: dict[str, Any]  # all that shapes a model, and so its file name
    folder: Path
    device: torch.device
    _ready: dict[tuple[str, int], Speaker] = field(default_factory=dict)

    def fit_function(self, labels: np.ndarray, protocol: str, rounds: int) -> Callable[[np.ndarray, Any], Speaker]:
        """The `fit` of collabgap.train_rounds. A round that is kept already is not trained again."""
        round_numbers = itertools.count(1)

        def fit(view: np.ndarray, received: Any) -> Speaker:
            k = next(round_numbers)
            if self._file(protocol, k).exists():
                return self._kept_speaker(protocol, k, rounds)
            model = self._fresh_model(k)
            self._train(model, view, received, labels, protocol, k, rounds)
            self._ready[protocol, k] = self._speaker(model, protocol)
            return self._ready[protocol, k]

        return fit

    def pools(self, rounds: int) -> list[tuple[int, int]]:
        """The training pools, each as (its number, the last round that it serves).

        A pool that is seen once on average is not memorised, so it serves every round. One that is seen many
        times is replaced after each round, because the messages about it would be too good.
        """
        if self.passes <= 1:
            return [(0, rounds)]
        return [(k, k) for k in range(1, rounds + 1)]

    def has_kept(self, protocol: str, rounds: int) -> bool:
        return all(self._file(protocol, k).exists() for k in range(1, rounds + 1))

    def load(self, protocol: str, rounds: int) -> list[Speaker]:
        """The saved speakers. Nothing is trained."""
        if protocol not in ("prob", "action") or not self.has_kept(protocol, rounds):
            raise InputError(
                f"{self.folder} has no agents for {protocol!r}: they are missing, or were never trained. "
                "Put the run's models there, or run maze again with --protocol prob or action"
            )
        return [self._kept_speaker(protocol, k, rounds) for k in range(1, rounds + 1)]

    def _speaker(self, model: Network, protocol: str) -> Speaker:
        def speak(view: np.ndarray, received: Any) -> Turn:
            inputs, rows = self.encode(view, received)
            forecast = model.forecast(*inputs).numpy()[rows >= 0]
            return Turn(forecast, forecast)

        return with_protocol(speak, protocol)

    def _seed(self, k: int) -> int:
        return int(stream(self.plan.seed, "model", k).integers(2**31))

    def _fresh_model(self, k: int) -> Network:
        torch.manual_seed(self._seed(k))
        return self.architecture(self.config).to(self.device)

    def _file(self, protocol: str, k: int) -> ModelFile:
        heard = protocol if k > 1 else None  # round 1 hears nothing, so all protocols share it
        return ModelFile(self.folder, self.settings | {"round": k, "protocol": heard}, self._logits)

    def _logits(self, weights: dict[str, torch.Tensor], probe: Probe) -> np.ndarray:
        """What today's code makes of these weights on a few examples. It shows whether that code has changed."""
        model = self.architecture(self.config)
        model.load_state_dict(weights)
        inputs, rows = self.encode(probe.view, probe.received)
        return model(*map(torch.from_numpy, inputs)).detach().numpy()[rows >= 0]

    def _kept_speaker(self, protocol: str, k: int, rounds: int) -> Speaker:
        if (protocol, k) not in self._ready:
            file = self._file(protocol, k)
            model = self._fresh_model(k)
            weights, was_checked = file.load(model.state_dict())
            model.load_state_dict(weights)
            caveat = "" if was_checked else " (version 1.0 kept it, so a change in the network's code would not show)"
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
            p_correct = received[np.arange(len(labels)), labels]
            examples = favouring_hard(examples, torch.from_numpy(p_correct[rows]), self.plan.steps * self.plan.batch)
        trainer = gpt.Trainer(model, examples, replace(self.plan, seed=self._seed(k)))
        probe = Probe.first_rows(view, received)
        later_steps = (rounds - k) * self.plan.steps
        train_and_keep(trainer, self._file(protocol, k), probe, f"{protocol}, round {k} of {rounds}", later_steps)


def train_and_keep(trainer: gpt.Trainer, file: ModelFile, probe: Probe, label: str, later_steps: int) -> None:
    """Train to the end, from a checkpoint if there is one, and keep the weights."""
    if file.checkpoint.exists():
        trainer.restore(file.load_checkpoint(trainer.model.state_dict()))
    steps = trainer.plan.steps
    losses: deque[torch.Tensor] = deque(maxlen=100)
    note = ""
    last_saved = time.monotonic()
    with Progress(label, steps, trainer.done, later_steps) as progress:
        while trainer.done < steps:
            losses.append(trainer.step())
            if not note or trainer.done % 20 == 0 or trainer.done == steps:  # reading a loss makes a GPU wait
                note = f"loss {torch.stack(list(losses)).mean():.4f}"
            progress.update(trainer.done, note)
            if trainer.done < steps and time.monotonic() - last_saved > CHECKPOINT_SECONDS:
                file.save_checkpoint(trainer.state(), probe)
                last_saved = time.monotonic()

    weights = {name: value.cpu() for name, value in trainer.model.state_dict().items()}
    if not all(value.isfinite().all() for value in weights.values()):
        file.checkpoint.unlink(missing_ok=True)
        raise InputError(f"training diverged at --rate {trainer.plan.rate:g}: use a lower one")
    file.save(weights, probe)
    devices.wait_for_all_processes()  # the first one saves, and no other may look for the file before it has
    output.say(f"{label}: trained on {trainer.model.place.device.type}, final {note}")


def favouring_hard(examples: gpt.Examples, p_correct: torch.Tensor, n: int) -> gpt.Examples:
    """Ours: draw n sequences, more often those where the partner gave the correct action little probability.

    The others have little left to teach. Importance weights keep the loss unbiased, and so the forecasts calibrated.
    """
    missed = (1 - p_correct) * examples.weight
    missed = missed.view(len(missed), -1).sum(1).clamp(min=0)  # (sequences,)
    chance = missed.sqrt().double() + 0.05
    evenly_spaced = (torch.arange(n).double() + 0.5) / n * chance.sum()
    drawn = torch.searchsorted(chance.cumsum(0), evenly_spaced)  # systematic sampling
    importance = (chance.mean() / chance).float()  # (sequences,)
    if examples.weight.ndim == 2:  # the grid network makes several forecasts a sequence
        importance = importance[:, None]
    weight = examples.weight * importance
    return gpt.Examples(tuple(x[drawn] for x in examples.inputs), examples.target[drawn], weight[drawn])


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
        favour_hard=task.get("favour_hard", False),
        n_train=args.n_train,
        passes=args.steps * args.batch / (args.n_train * sequences_each),
        settings=saved_models.without_legacy_values(settings),
        folder=Path(args.models or Path(args.out, "models")),
        device=device,
    )
