"""GPTs as speakers (§5.1): a fresh one is trained for each round, on the messages of the rounds before."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

import _store
import collabgap
import gpt
from _arms import with_protocol
from _settings import Settings, is_first_process
from collabgap import Speaker, Turn
from report import Progress

CHECKPOINT_SECONDS = 60

Encoded = tuple[tuple[np.ndarray, ...], np.ndarray]  # the GPT's inputs, and the example behind each forecast or -1


@dataclass(frozen=True)
class Task:
    """All that training needs to know of a task."""

    identity: dict[str, Any]  # the settings that shape its data
    draw: Callable[[int], tuple[list[np.ndarray], np.ndarray]]  # a pool's number -> its views and labels
    encode: Callable[[np.ndarray, Any], Encoded]  # (view, received) -> ...
    config: gpt.Config


def as_text(tokens: np.ndarray) -> Encoded:
    """One sequence an example, with the forecast after its last token."""
    return (tokens, np.full((len(tokens), 1), tokens.shape[1] - 1, np.int16)), np.arange(len(tokens))[:, None]


def speaker(model: gpt.GPT, task: Task) -> Speaker:
    def speak(view: np.ndarray, received: Any) -> Turn:
        inputs, rows = task.encode(view, received)
        forecast = model.forecast(*map(torch.from_numpy, inputs)).numpy()[rows >= 0]
        return Turn(forecast, forecast)

    return speak


def train(task: Task, protocol: str, s: Settings) -> list[Speaker]:
    """One speaker for each round. Rounds that were trained before with the same settings are reused."""
    speakers: list[Speaker] = []
    views: list[np.ndarray] = []
    turns: list[Turn] = []
    for k in range(1, s.rounds + 1):
        identity = task.identity | s.pick("n_train agents width layers heads steps batch rate optimizer seed")
        identity |= {"round": k, "protocol": protocol if k > 1 else None}  # round 1 hears nothing
        path = s.model_folder / f"round{k}-{_store.name(identity)}.npz"
        seed = int(s.rng("model", k).integers(2**31))
        torch.manual_seed(seed)
        model = gpt.GPT(task.config).to(device(s.device))
        if path.exists():
            model.load_state_dict(_tensors(_store.load(path, identity)))
        else:
            # A pool that is seen about once is not memorised, so it serves every round, and no round is
            # played twice. One that is seen many times is replaced: its messages would be too good.
            reused = s.one_pass <= s.n_train
            if not (reused and views):
                (views, labels), turns = task.draw(0 if reused else k), []
            turns = collabgap.converse(speakers, views, turns)
            s.model_folder.mkdir(parents=True, exist_ok=True)
            received = turns[-1].message if turns else None
            examples = _examples(task.encode(views[(k - 1) % s.agents], received), labels)
            if task.config.grid and received is not None:
                examples = _favour_hard(examples, s.steps * s.batch)
            trainer = gpt.Trainer(model, examples, gpt.Plan(s.steps, s.batch, s.rate, s.optimizer, seed))
            _fit(trainer, path, identity, f"{protocol}, round {k} of {s.rounds}", (s.rounds - k) * s.steps)
        speakers.append(with_protocol(speaker(model, task), protocol))
    return speakers


def _examples(encoded: Encoded, labels: np.ndarray) -> gpt.Examples:
    inputs, rows = encoded
    weight = (rows >= 0).astype(np.float32)
    return gpt.Examples(tuple(map(torch.from_numpy, inputs)), torch.from_numpy(labels[rows]), torch.from_numpy(weight))


def _favour_hard(examples: gpt.Examples, n: int) -> gpt.Examples:
    """Draw n sequences, more often those where the partner was wrong: the rest have little left to teach.

    Weights undo the favour, so the loss keeps its minimiser and the forecasts stay calibrated.
    """
    message = examples.inputs[-1]
    missed = (1 - message.gather(2, examples.target[..., None])[..., 0]) * examples.weight
    chance = missed.sum(1).clamp(min=0).sqrt().double() + 0.05
    rows = torch.searchsorted(chance.cumsum(0), (torch.arange(n).double() + 0.5) / n * chance.sum())
    weight = examples.weight * (chance.mean() / chance).float()[:, None]
    return gpt.Examples(tuple(x[rows] for x in examples.inputs), examples.target[rows], weight[rows])


def _fit(trainer: gpt.Trainer, path: Path, identity: dict[str, Any], label: str, later_steps: int) -> None:
    checkpoint, steps = path.with_suffix(".partial.npz"), trainer.plan.steps
    if checkpoint.exists():
        trainer.restore(_tensors(_store.load(checkpoint, identity)))
    saved = time.monotonic()
    with Progress(f"{label} on {trainer.model.place.device.type}", steps, trainer.done, later_steps) as progress:
        while trainer.done < steps:
            trainer.step()
            progress.update(trainer.done)
            if time.monotonic() - saved > CHECKPOINT_SECONDS and is_first_process():
                _store.save(checkpoint, identity, trainer.state())
                saved = time.monotonic()
    weights = {name: value.cpu() for name, value in trainer.model.state_dict().items()}
    diverged = not all(value.isfinite().all() for value in weights.values())
    if is_first_process():
        if not diverged:
            _store.save(path, identity, weights)
        checkpoint.unlink(missing_ok=True)
    if diverged:
        raise ValueError(f"training diverged at --rate {trainer.plan.rate:g}: use a lower one")


def _tensors(arrays: dict[str, np.ndarray]) -> dict[str, torch.Tensor]:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def device(name: str) -> torch.device:
    present = ["cuda"] * torch.cuda.is_available() + ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    if name not in ("auto", *present):
        raise ValueError(f"--device {name} is not present here: use {' or '.join(present)}")
    return torch.device(present[0] if name == "auto" else name)


@contextmanager
def process_group(s: Settings) -> Iterator[None]:
    """Join the other processes that torchrun started."""
    cuda, processes = device(s.device).type == "cuda", int(os.environ["WORLD_SIZE"])
    if s.batch < processes:
        raise ValueError(f"--batch {s.batch} cannot be shared among {processes} processes: use a larger one")
    if cuda:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl" if cuda else "gloo")
    try:
        yield
    finally:
        torch.distributed.destroy_process_group()
