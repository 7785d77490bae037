"""Ours: how the experiments train one network. It is gpt.Trainer's loop, made to learn more in the same time.

docs/speed.md has what each part buys. examples/walkthrough.py shows the method without any of them.
"""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import gpt
from experiments import cores, devices, output
from experiments.saved_models import ModelFile, Probe
from report import InputError, Progress

CHECKPOINT_SECONDS = 60


@dataclass(frozen=True)
class Tuning:
    """With these defaults, training is gpt.Trainer's."""

    max_gradient: float = 0.0  # a longer gradient is scaled down to this norm, unless it is 0
    weight_decay: float = 0.0  # of the blocks' matrices
    position_rate: float = 1.0  # the positions' embeddings learn this many times as fast as the rest


class TunedTrainer(gpt.Trainer):
    def __init__(self, model: Any, examples: gpt.Examples, plan: gpt.Plan, tuning: Tuning) -> None:
        super().__init__(model, examples, plan)
        self.tuning = tuning
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.matrices = gpt._matrices(model)
        self.mean_weight = examples.weight.mean().item()  # below 1 where there is padding
        self.on_threads: Any = None

    @contextmanager
    def sharing_cores(self) -> Iterator[None]:
        """Inside this, steps are shared among threads, unless a GPU or other processes do the work."""
        gains_nothing = self.model.config.grid  # the grid network's step takes as long either way
        if gains_nothing or self._processes > 1 or not cores.can_share(self.model.place.device):
            yield
            return
        with cores.shared() as self.on_threads:
            yield
        self.on_threads = None

    def _backward(self, rows: Tensor) -> Tensor:
        """The loss is a sum over rows, so each thread takes some rows, and their gradients are added."""
        if not self.on_threads:
            return super()._backward(rows)

        def loss_and_gradients(rows: Tensor) -> tuple[Tensor, ...]:
            loss = self._loss(rows)
            return loss.detach(), *torch.autograd.grad(loss, self.parameters)

        total, *others = self.on_threads(loss_and_gradients, rows.chunk(cores.THREADS))
        for other in others:
            torch._foreach_add_(total, other)
        loss, *gradients = total
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient.contiguous()
        return loss

    @torch.no_grad()
    def _update(self, rate: float) -> None:
        if self.tuning.max_gradient:
            torch.nn.utils.clip_grad_norm_(self.parameters, self.tuning.max_gradient)
        if self.tuning.weight_decay:
            torch._foreach_mul_(self.matrices, 1 - rate * self.tuning.weight_decay)
        positions_before = self.model.place.clone()
        super()._update(rate)
        self.model.place += (self.tuning.position_rate - 1) * (self.model.place - positions_before)


def favouring_hard(examples: gpt.Examples, p_correct: Tensor, n: int, easy_chance: float) -> gpt.Examples:
    """Draw n sequences, more often those where the partner gave the correct action little probability.

    The others have little left to teach. Importance weights keep the loss unbiased, and so the forecasts calibrated.
    """
    missed = (1 - p_correct) * examples.weight
    missed = missed.view(len(missed), -1).sum(1).clamp(min=0)  # (sequences,)
    chance = missed.sqrt().double() + easy_chance
    evenly_spaced = (torch.arange(n).double() + 0.5) / n * chance.sum()
    drawn = torch.searchsorted(chance.cumsum(0), evenly_spaced)  # systematic sampling
    importance = (chance.mean() / chance).float()  # (sequences,)
    if examples.weight.ndim == 2:  # the grid network makes several forecasts a sequence
        importance = importance[:, None]
    weight = examples.weight * importance
    return gpt.Examples(tuple(x[drawn] for x in examples.inputs), examples.target[drawn], weight[drawn])


def train_and_save(trainer: TunedTrainer, file: ModelFile, probe: Probe, label: str, later_steps: int) -> None:
    """Train to the end, from a checkpoint if there is one, and save the weights."""
    if file.checkpoint.exists():
        trainer.restore(file.load_checkpoint(trainer.model.state_dict()))
    steps = trainer.plan.steps
    losses: deque[Tensor] = deque(maxlen=100)
    note = ""
    last_saved = time.monotonic()
    with Progress(label, steps, trainer.done, later_steps) as progress, trainer.sharing_cores():
        while trainer.done < steps:
            losses.append(trainer.step())
            if not note or trainer.done % 20 == 0 or trainer.done == steps:  # reading a loss makes a GPU wait
                note = f"loss {torch.stack(list(losses)).mean() / trainer.mean_weight:.4f}"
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
