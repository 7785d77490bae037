"""Ours: saved models. A trained round is reused, and a round that was stopped continues from its checkpoint.

A model's file is roundK-HASH.npz. The first half of the hash is a fingerprint of the settings, and the second half
is a fingerprint of the code. So a model is reused only by a run that would train the same network.

The file also stores a probe: a few inputs, with the logits and the messages that they gave. Loading a model computes
the logits and messages again, and refuses the file if they have changed.
"""

from __future__ import annotations

import json
import math
import os
import time
import zipfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

import collabgap
import gpt
from collabgap import Speaker, Turn
from experiments import arms, devices, printing, runs
from experiments.encoders import Network
from experiments.fingerprints import fingerprint
from experiments.learner import Learner, TrainRound
from experiments.settings import InputError, is_first_process, stream

Tensors = dict[str, torch.Tensor]
Header = dict[str, Any]

FORMAT = 1
HALF = 6  # the number of hexadecimal digits in each half of the hash
CHECKPOINT_SECONDS = 60


def load_or_train(
    learner: Learner, task_code: Any, protocols: Sequence[str], rounds: int
) -> tuple[dict[str, list[Speaker]], list[arms.Row]]:
    """Return each protocol's agents, and the list of their files. Only the rounds that have no file are trained."""
    files = ModelFiles(learner, task_code, protocols, rounds)
    agents = {}
    for name in protocols:
        train_round = files.with_saving(learner.train_round, name)
        agents[name] = files.load_agents(name) or learner.train(collabgap.PROTOCOLS[name], rounds, train_round)
    return agents, files.rows()


class ModelFiles:
    """The files of one seed's networks. There is one file for each protocol and round.

    `task_code` is the code that made the learner. Editing it, or anything that it uses, gives the files new names.
    """

    def __init__(self, learner: Learner, task_code: Any, protocols: Sequence[str], rounds: int) -> None:
        self.learner = learner
        self.sample = draw_sample(learner)
        self.paths = {name: model_paths(learner, task_code, self.sample, name, rounds) for name in protocols}
        missing = {path for paths in self.paths.values() for path in paths if not path.exists()}
        self.progress = printing.TrainingProgress(len(missing) * learner.settings.steps)
        runs.remove_temporary_files(learner.settings.models_folder)
        self.say_what_is_reused()

    def load_agents(self, protocol: str) -> list[Speaker]:
        """Load one protocol's agents if every round has a file. Otherwise return an empty list."""
        paths = self.paths[protocol]
        if not all(path.exists() for path in paths):
            return []
        return [load_agent(self.learner, path, protocol) for path in paths]

    def with_saving(self, train_round: Callable[..., Network], protocol: str) -> TrainRound:
        """Wrap Learner.train_round, so that a round is loaded if it has a file, and is otherwise trained and saved."""
        paths = self.paths[protocol]

        def load_or_train_round(k: int, view: np.ndarray, partner: Turn | None, labels: np.ndarray) -> Network:
            path = paths[k - 1]
            if path.exists():
                return load_model(self.learner, path, protocol)
            checkpoints = Checkpoints(path, self.learner, self.progress, k)
            try:
                model = train_round(k, view, partner, labels, checkpoints.resume, checkpoints.after_step)
            except gpt._Diverged as error:
                checkpoint(path).unlink(missing_ok=True)  # its weights have probably diverged too
                raise InputError(f"{error} You can set it with --rate.") from None
            finally:
                self.progress.clear()
            self.save(model, protocol, k)
            printing.say(f"{protocol}, round {k} of {len(paths)}: {self.progress.outcome()}")
            return model

        return load_or_train_round

    def rows(self) -> list[arms.Row]:
        """List the files, for results.json."""
        out = self.learner.settings.out
        files = [(protocol, path) for protocol, paths in self.paths.items() for path in paths]
        return [{"protocol": protocol, "file": runs.relative(path, out)} for protocol, path in files]

    def save(self, model: Network, protocol: str, k: int) -> None:
        path = self.paths[protocol][k - 1]
        weights = {name: weight.cpu() for name, weight in model.state_dict().items()}
        probe = new_probe(self.learner, weights, self.sample, protocol, k)
        write(path, weights, {"settings": training_settings(self.learner)} | probe)
        checkpoint(path).unlink(missing_ok=True)
        devices.wait_for_all_processes()  # only the first process saves, so the others must wait for the file

    def say_what_is_reused(self) -> None:
        notes: list[str] = []
        for protocol, paths in self.paths.items():
            for k, path in enumerate(paths, 1):
                if path.exists():
                    printing.say(f"{protocol}, round {k} of {len(paths)}: reused {path}")
            notes += notes_on_other_files(paths, self.learner)
        for note in dict.fromkeys(notes):
            printing.say(note)


class Checkpoints:
    """Hooks for one round's training. They resume from a checkpoint, save new ones, and update the progress line."""

    def __init__(self, model_path: Path, learner: Learner, progress: printing.TrainingProgress, k: int) -> None:
        self.path = checkpoint(model_path)
        self.learner = learner
        self.progress = progress
        self.k = k
        self.last_saved = time.monotonic()

    def resume(self, trainer: gpt.Trainer) -> None:
        if self.path.exists():
            restore(trainer, self.path, self.learner)
        device = trainer.model.place.device.type
        self.progress.start_round(self.k, device, trainer.done, trainer._examples.weight.mean().item())

    def after_step(self, trainer: gpt.Trainer, loss: torch.Tensor) -> None:
        self.progress.add_step(loss)
        if time.monotonic() - self.last_saved > CHECKPOINT_SECONDS and trainer.done < trainer.plan.steps:
            write(self.path, trainer.state(), {"settings": training_settings(self.learner)})
            self.last_saved = time.monotonic()


def load_agent(learner: Learner, path: Path, protocol: str) -> Speaker:
    return learner.speaker(load_model(learner, path, protocol), collabgap.PROTOCOLS[protocol])


def load_model(learner: Learner, path: Path, protocol: str) -> Network:
    model = learner.fresh_model(1)  # any round will do, because the weights are replaced
    model.load_state_dict(checked_weights(learner, path, protocol))
    return model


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
    """Return the protocol's messages for the sample, over two rounds. They change if its helpers are edited, too."""
    speaker = collabgap.PROTOCOLS[protocol](lambda view, received: Turn(sample.forecast, sample.forecast))
    turns = collabgap.converse([speaker] * 2, sample.views)
    return np.array([arms.checked_message(turn, protocol) for turn in turns])


def new_probe(learner: Learner, weights: Tensors, sample: Sample, protocol: str, k: int) -> Header:
    messages = sample_messages(sample, protocol)
    probe = [sample.views[0][:8], messages[0][:8] if k > 1 else None]
    header = {"probe": probe, "logits": probe_logits(learner, weights, *probe)}
    is_random = not np.array_equal(messages, sample_messages(sample, protocol))
    if k > 1 and not is_random:  # round 1 receives no message, so the protocol cannot affect it
        header |= {"sample": sample, "messages": messages}
    return header


def probe_logits(learner: Learner, weights: Tensors, view: Any, received: Any) -> np.ndarray:
    model = learner.fresh_model(1).cpu()
    model.load_state_dict(weights)
    if received is not None:
        received = np.array(received, np.float32)
    return learner.encoder.logits(model, np.array(view, np.int8), received)


def checked_weights(learner: Learner, path: Path, protocol: str) -> Tensors:
    """Read a file's weights, and check that the current code reproduces its probe. Older files hold less of a probe."""
    weights, header = read(path)
    way_out = "Undo the change, or delete that file and run its experiment again."
    is_same_network = shapes(weights) == shapes(learner.fresh_model(1).state_dict())
    if is_same_network and "probe" in header:
        logits = probe_logits(learner, weights, *header["probe"])
        is_same_network = np.allclose(logits, header["logits"], rtol=1e-4, atol=1e-3)
    if not is_same_network:
        raise InputError(f"the network's code has changed since {path} was trained. {way_out}")
    if "sample" in header:
        views, forecast = header["sample"]
        sample = Sample([np.array(view, np.int8) for view in views], np.array(forecast))
        if not np.allclose(sample_messages(sample, protocol), header["messages"], rtol=0, atol=1e-6):
            raise InputError(f"the protocol {protocol} has changed since {path} was trained. {way_out}")
    return weights


def shapes(weights: Tensors) -> dict[str, torch.Size]:
    return {name: value.shape for name, value in weights.items()}


# Names


def model_paths(learner: Learner, task_code: Any, sample: Sample, protocol: str, rounds: int) -> list[Path]:
    """Name each round's file by everything that affects its network. Refuse a protocol that no network can read."""
    settings: list[Any] = [training_settings(learner)]
    code = [task_code, Learner, [value for value in vars(learner.settings).values() if callable(value)]]
    names = [f"round1-{fingerprint(settings)}{fingerprint(code)}.npz"]  # round 1 is the same for every protocol

    settings.append(protocol)
    code += [collabgap.PROTOCOLS[protocol], sample_messages(sample, protocol).round(6)]
    later = fingerprint(settings) + fingerprint(code)
    names += [f"round{k}-{later}.npz" for k in range(2, rounds + 1)]
    return [learner.settings.models_folder / name for name in names]


def training_settings(learner: Learner) -> dict[str, Any]:
    """Return the values of all settings, except those that are declared to have no effect on a network."""
    stored = runs.config("", learner.settings) | {"seed": learner.seed}
    return {name: value for name, value in stored.items() if name not in {"command", *learner.settings.NOT_TRAINING}}


def notes_on_other_files(paths: list[Path], learner: Learner) -> Iterator[str]:
    """Explain why saved files with this run's settings are not reused, and how to continue from such a checkpoint."""
    folder = paths[0].parent
    missing = [(k, path) for k, path in enumerate(paths, 1) if not path.exists()]
    if not missing or checkpoint(missing[0][1]).exists():
        return
    k, path = missing[0]
    settings_half = path.name.partition("-")[2][:HALF]
    if any(folder.glob(f"round{k}-{settings_half}*.npz")):
        yield f"Training again from round {k}, because the code has changed since the models in {folder} were saved."
    for k, path in missing:
        for found in sorted(folder.glob(f"round{k}-*.partial.npz")):
            if found != checkpoint(path) and may_continue_from(found, learner):
                wanted = ", ".join(file.name for file in [*paths[: k - 1], checkpoint(path)])
                yield (
                    f"Found the checkpoint {found}, which a different version of the code saved. If its settings are "
                    "the same as this run's, you can continue from it. To do so, stop this run, and rename the saved "
                    f"files to the names that this run wants: {wanted}."
                )


def may_continue_from(path: Path, learner: Learner) -> bool:
    """Say whether a checkpoint fits this run. If it stores no settings, only its step and its shapes are checked."""
    try:
        state, header = read(path)
    except InputError:
        return False
    saved = {name.removeprefix("model/"): value for name, value in state.items() if name.startswith("model/")}
    is_same_network = shapes(saved) == shapes(learner.fresh_model(1).state_dict())
    now = training_settings(learner)
    has_same_settings = all(now.get(name, value) == value for name, value in header.get("settings", {}).items())
    return is_same_network and has_same_settings and bool(state.get("done", math.inf) < learner.settings.steps)


# The files


def checkpoint(path: Path) -> Path:
    return path.with_suffix(".partial.npz")


def restore(trainer: gpt.Trainer, path: Path, learner: Learner) -> None:
    state, _ = read(path)
    refusal = InputError(f"{path} has other settings than this run. Give the flags that it was saved with, or move it.")
    if not may_continue_from(path, learner):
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
        while True:
            with temporary.open("wb") as file:
                np.savez(file, header=json.dumps({"format": FORMAT} | header, default=np.ndarray.tolist), **arrays)
            with suppress(FileNotFoundError):  # another run has just removed the temporary file, so write it again
                temporary.replace(path)
                return
    finally:
        temporary.unlink(missing_ok=True)


def read(path: Path) -> tuple[Tensors, Header]:
    """Read a model or a checkpoint. The archive's checksums reveal whether the file is damaged."""
    if not path.exists():
        raise InputError(f"{path} is missing. Put the run's models back, or run its experiment again.")
    try:
        with path.open("rb") as file:
            arrays = dict(np.lib.npyio.NpzFile(file))
        header = json.loads(str(arrays.pop("header")))
    except (zipfile.BadZipFile, ValueError, KeyError, EOFError, OSError, RuntimeError):
        raise InputError(f"{path} is damaged. Delete it, and that round will be trained again.") from None
    if header["format"] != FORMAT:
        raise InputError(
            f"{path} has format {header['format']}, which this release cannot read. "
            "Upgrade collabgap, or choose another --out."
        )
    return {name: torch.from_numpy(array) for name, array in arrays.items()}, header
