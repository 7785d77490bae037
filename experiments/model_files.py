"""Ours: saved models. A round that is trained once is reused, and one that was stopped goes on from its checkpoint.

A model's file is roundK-HASH.npz. The first half of the hash is of the settings, and the second of the source code.
So it is reused only by a run that would train the same network. The file also stores a probe: a few inputs, with the
logits and the messages that they gave. Loading computes these again, and refuses the file if they differ.
"""

from __future__ import annotations

import ast
import hashlib
import inspect
import json
import math
import os
import textwrap
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import collabgap
import gpt
from collabgap import Speaker, Turn
from experiments import arms, devices, encoders, printing, runs
from experiments.learner import Learner
from experiments.settings import InputError, is_first_process, stream

Tensors = dict[str, torch.Tensor]
Header = dict[str, Any]

FORMAT = 1
HALF = 6  # hexadecimal digits in each half of the hash
CHECKPOINT_SECONDS = 60


class Task(NamedTuple):
    """What shapes a network, besides its own settings and code."""

    settings: dict[str, Any]
    code: tuple[Any, ...]  # modules and functions


class ModelFiles:
    """The files of one seed's networks: one for each protocol and round."""

    def __init__(self, learner: Learner, task: Task, protocols: Sequence[str], rounds: int) -> None:
        self.learner = learner
        self.task = task
        self.sample = draw_sample(learner)
        self.paths = {protocol: model_paths(learner, task, self.sample, protocol, rounds) for protocol in protocols}
        missing = {path for paths in self.paths.values() for path in paths if not path.exists()}
        self.progress = printing.TrainingProgress(len(missing) * learner.settings.steps)
        self.say_what_is_reused()

    def untrained(self) -> list[str]:
        """The protocols that lack a round's file."""
        return [protocol for protocol, paths in self.paths.items() if not all(path.exists() for path in paths)]

    def say_what_is_reused(self) -> None:
        for protocol, paths in self.paths.items():
            for k, path in enumerate(paths, 1):
                if path.exists():
                    printing.say(f"{protocol}, round {k} of {len(paths)}: reused {path}")
        notes = [note for protocol in self.untrained() for note in notes_on_others(self.paths[protocol], self.learner)]
        for note in dict.fromkeys(notes):
            printing.say(note)

    @contextmanager
    def resume_and_save(
        self, protocol: str, k: int, trainer: gpt.Trainer, examples: gpt.Examples
    ) -> Iterator[Callable[[torch.Tensor], None]]:
        """Around a round's training: take up any saved work, write checkpoints, and at the end save the model."""
        path = self.paths[protocol][k - 1]
        if path.exists():  # no step is left to take
            trainer.model.load_state_dict(checked_weights(self.learner, path, protocol))
            trainer.done = trainer.plan.steps
            yield lambda loss: None
            return
        if checkpoint(path).exists():
            restore(trainer, checkpoint(path))
        last_saved = time.monotonic()

        def after_step(loss: torch.Tensor) -> None:
            nonlocal last_saved
            self.progress.add_step(loss)
            if time.monotonic() - last_saved > CHECKPOINT_SECONDS and trainer.done < trainer.plan.steps:
                write(checkpoint(path), trainer.state(), {"settings_hash": settings_hash(path)})
                last_saved = time.monotonic()

        name = f"{protocol}, round {k} of {len(self.paths[protocol])}"
        device = trainer.model.place.device.type
        with self.progress.stage(name, k, device, trainer.done, examples.weight.mean().item()):
            try:
                yield after_step
            except ValueError as diverged:  # from Trainer.step. The checkpoint's weights may not be finite either.
                checkpoint(path).unlink(missing_ok=True)
                raise InputError(str(diverged)) from None
            self.save(trainer.model.state_dict(), protocol, k)

    def save(self, weights: Tensors, protocol: str, k: int) -> None:
        path = self.paths[protocol][k - 1]
        weights = {name: weight.cpu() for name, weight in weights.items()}
        header = {"settings": self.task.settings} | new_probe(self.learner, weights, self.sample, protocol, k)
        write(path, weights, header)
        checkpoint(path).unlink(missing_ok=True)
        devices.wait_for_all_processes()  # the first process saves, and no other may look for the file before it has

    def load_agents(self) -> tuple[dict[str, list[Speaker]], list[arms.Row]]:
        """Each protocol's speakers, and the list of their files for results.json."""
        speakers = {}
        rows = []
        for protocol, paths in self.paths.items():
            speakers[protocol] = [load(self.learner, path, protocol) for path in paths]
            rows += [{"protocol": protocol, "file": runs.relative(path, self.learner.settings.out)} for path in paths]
        return speakers, rows


def load(learner: Learner, path: Path, protocol: str) -> Speaker:
    """A saved network as a speaker."""
    model = learner.fresh_model(1)  # any round will do: the weights are replaced
    model.load_state_dict(checked_weights(learner, path, protocol))
    return learner.speaker(model, protocol)


# The probe


class Sample(NamedTuple):
    """A few rows of two agents' views, and some fixed forecasts about them."""

    views: list[np.ndarray]
    forecast: np.ndarray


def draw_sample(learner: Learner) -> Sample:
    views, labels = learner.draw(8)
    forecast = stream(0, "sample").dirichlet(np.full(learner.encoder.config.actions, 0.3), len(labels))
    return Sample(views[:2], forecast)


def sample_messages(sample: Sample, protocol: str) -> np.ndarray:
    """What the protocol sends of those forecasts in two rounds. An edit to one of its helpers shows here too."""
    speaker = collabgap.PROTOCOLS[protocol](lambda view, received: Turn(sample.forecast, sample.forecast))
    turns = collabgap.converse([speaker] * 2, sample.views)
    return np.array([arms.checked_message(turn, protocol) for turn in turns])


def new_probe(learner: Learner, weights: Tensors, sample: Sample, protocol: str, k: int) -> Header:
    messages = sample_messages(sample, protocol)
    probe = [sample.views[0][:8], messages[0][:8] if k > 1 else None]
    header = {"probe": probe, "logits": probe_logits(learner, weights, *probe)}
    is_random = not np.array_equal(messages, sample_messages(sample, protocol))
    if k > 1 and not is_random:  # round 1 hears no protocol
        header |= {"sample": sample, "messages": messages}
    return header


def probe_logits(learner: Learner, weights: Tensors, view: Any, received: Any) -> np.ndarray:
    model = learner.fresh_model(1).cpu()
    model.load_state_dict(weights)
    if received is not None:
        received = np.array(received, np.float32)
    return learner.encoder.logits(model, np.array(view, np.int8), received)


def checked_weights(learner: Learner, path: Path, protocol: str) -> Tensors:
    """A file's weights, if today's code gives its probe's results. Earlier releases stored less of the probe."""
    weights, header = read(path)
    is_same_network = shapes(weights) == shapes(learner.fresh_model(1).state_dict())
    if is_same_network and "probe" in header:
        logits = probe_logits(learner, weights, *header["probe"])
        is_same_network = np.allclose(logits, header["logits"], rtol=1e-4, atol=1e-3)
    if not is_same_network:
        raise InputError(f"the network's code has changed since {path} was trained: run its experiment again")
    if "sample" in header:
        views, forecast = header["sample"]
        sample = Sample([np.array(view, np.int8) for view in views], np.array(forecast))
        if not np.allclose(sample_messages(sample, protocol), header["messages"], rtol=0, atol=1e-6):
            raise InputError(f"the protocol {protocol} has changed since {path} was trained: run its experiment again")
    return weights


def shapes(weights: Tensors) -> dict[str, torch.Size]:
    return {name: value.shape for name, value in weights.items()}


# Names


def model_paths(learner: Learner, task: Task, sample: Sample, protocol: str, rounds: int) -> list[Path]:
    """Each round's file, named by all that shapes its network. A protocol that no network can read is refused."""
    sampling = learner.settings.n_train, learner.settings.favour_hard, learner.settings.easy_chance
    settings = [task.settings, learner.encoder.config, learner.plan(1), sampling]
    code = [*task.code, gpt, inspect.getmodule(Learner), encoders, collabgap.train_rounds, stream]
    sources = [source_code(part) for part in code]
    names = [f"round1-{short_hash(settings)}{short_hash(sources)}.npz"]  # it hears nothing, so all protocols share it

    settings.append(protocol)
    sources.append(source_code(collabgap.PROTOCOLS[protocol]))
    sources.append(str(sample_messages(sample, protocol).round(6).tolist()))
    names += [f"round{k}-{short_hash(settings)}{short_hash(sources)}.npz" for k in range(2, rounds + 1)]
    return [learner.settings.models_folder / name for name in names]


def short_hash(parts: list[Any]) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:HALF]


def settings_hash(path: Path) -> str:
    return path.name.partition("-")[2][:HALF]


def source_code(code: Any) -> str:
    """The source of a module or a function, without its comments and docstrings."""
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(code)))
    except (OSError, TypeError, SyntaxError):  # a function that was typed at a prompt has none
        return ""
    for node in ast.walk(tree):
        if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef) and ast.get_docstring(node) is not None:
            del node.body[0]
    return ast.unparse(tree)


def notes_on_others(paths: list[Path], learner: Learner) -> Iterator[str]:
    """Why files that have this run's settings are not used, and how a checkpoint among them can be."""
    folder = paths[0].parent
    missing = [(k, path) for k, path in enumerate(paths, 1) if not path.exists()]
    k, path = missing[0]
    if checkpoint(path).exists():
        return
    if any(folder.glob(f"round{k}-{settings_hash(path)}*.npz")):
        yield f"Training anew from round {k}: the source has changed since the models in {folder} were saved."
    for k, path in missing:
        for found in sorted(folder.glob(f"round{k}-*.partial.npz")):
            wanted = ", ".join(file.name for file in [*paths[: k - 1], checkpoint(path)])
            advice = f"To go on from it, this run wants the names {wanted}."
            if found == checkpoint(path):
                continue
            if settings_hash(found) == settings_hash(path):
                yield f"Found the checkpoint {found}. {advice}"
            elif may_have_these_settings(found, learner):
                yield f"Found an earlier release's checkpoint, {found}. Use it only if it has these settings. {advice}"


def may_have_these_settings(found: Path, learner: Learner) -> bool:
    """Up to 2.0 the hash had another form, so only the checkpoint's step and shapes can rule it out."""
    try:
        state, header = read(found)
    except InputError:
        return False
    saved = {name.removeprefix("model/"): value for name, value in state.items() if name.startswith("model/")}
    is_same_network = shapes(saved) == shapes(learner.fresh_model(1).state_dict())
    return "settings_hash" not in header and is_same_network and bool(state["done"] < learner.settings.steps)


# The files


def checkpoint(path: Path) -> Path:
    return path.with_suffix(".partial.npz")


def restore(trainer: gpt.Trainer, path: Path) -> None:
    state, header = read(path)
    refusal = InputError(f"{path} has other settings: give the flags that it was saved with, or move it away")
    has_other_settings = header.get("settings_hash", settings_hash(path)) != settings_hash(path)
    if has_other_settings or state.get("done", math.inf) >= trainer.plan.steps:
        raise refusal
    try:
        trainer.restore(state)
    except (ValueError, RuntimeError):
        raise refusal from None


def write(path: Path, tensors: Tensors, header: Header) -> None:
    if not is_first_process():
        return
    arrays: dict[str, Any] = {name: tensor.numpy() for name, tensor in tensors.items()}
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_suffix(f".{os.getpid()}.tmp")  # so that a killed run never leaves half a model
    try:
        with temporary.open("wb") as file:
            np.savez(file, header=json.dumps({"format": FORMAT} | header, default=np.ndarray.tolist), **arrays)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def read(path: Path) -> tuple[Tensors, Header]:
    """The archive's checksums catch damage."""
    if not path.exists():
        raise InputError(f"{path} is missing: put the run's models back, or run its experiment again")
    try:
        with path.open("rb") as file:
            arrays = dict(np.lib.npyio.NpzFile(file))
        header = json.loads(str(arrays.pop("header")))
    except (zipfile.BadZipFile, ValueError, KeyError, EOFError, OSError, RuntimeError):
        raise InputError(f"{path} is damaged: delete it, and that round will be trained again") from None
    if header["format"] != FORMAT:
        raise InputError(f"{path} has format {header['format']}: upgrade collabgap, or choose another --out")
    return {name: torch.from_numpy(array) for name, array in arrays.items()}, header
