"""The learner (§5.1): it trains a fresh network for each round, saves it, and makes it a speaker.

Start at Learner.train. It calls gpt.Trainer.step, which holds the loss and the optimiser's step.
"""

from __future__ import annotations

import atexit
import hashlib
import json
import os
import time
import zipfile
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

import collabgap
import gpt
from collabgap import Speaker, Turn
from experiments import printing
from experiments.settings import InputError, Training, is_first_process, processes, stream

Network = gpt.CausalGPT | gpt.GridNet
Tensors = dict[str, torch.Tensor]

FORMAT = 1  # of a model's file
CHECKPOINT_SECONDS = 60


class Encoded(NamedTuple):
    inputs: tuple[np.ndarray, ...]  # the arguments of the network's forward()
    rows: np.ndarray  # the row of the view behind each of its forecasts, or -1 for padding


def as_text(tokens: np.ndarray) -> Encoded:
    """A GPT reads one sequence for each row, and makes one forecast."""
    return Encoded((tokens,), np.arange(len(tokens)))


class TrainingSet(NamedTuple):
    views: list[np.ndarray]  # each agent's
    labels: np.ndarray
    turns: list[Turn]  # what the rounds that are trained already say about these views

    @property
    def next_input(self) -> tuple[np.ndarray, Any]:
        """The view and the received message of the round that speaks next."""
        view = self.views[len(self.turns) % len(self.views)]
        return view, self.turns[-1].message if self.turns else None


@dataclass(frozen=True)
class Learner:
    config: gpt.Config
    encode: Callable[[np.ndarray, Any], Encoded]  # (view, received) -> the network's input
    draw: Callable[[int, int], tuple[list[np.ndarray], np.ndarray]]  # (n, a random stream's number) -> views, labels
    task: dict[str, Any]  # the settings behind encode and draw
    settings: Training
    seed: int

    def train(self, protocol: str, paths: list[Path], later_steps: float = 0) -> None:
        """§5.1: a fresh network for each round, trained on the messages of the round before, and saved in `paths`.

        It is the loop of collabgap.train_rounds, plus saved models and settings.new_data.
        """
        keep_freed_memory()
        rounds = len(paths)
        speakers: list[Speaker] = []
        data = None
        for k, path in enumerate(paths, 1):
            label = f"{protocol}, round {k} of {rounds}"
            if path.exists():
                printing.say(f"{label}: reused {path}")
            else:
                data = self.training_set(speakers, data)
                trainer = self.trainer(data, on_processes(self.fresh_model(k)))
                self.fit_and_save(trainer, data, path, label, self.steps_after(k, rounds) + later_steps)
            speakers.append(self.load(path, protocol))

    def training_set(self, speakers: list[Speaker], data: TrainingSet | None) -> TrainingSet:
        """Views and labels for the round after these speakers, and all that they say about those views."""
        if data is None or self.settings.new_data:
            number = len(speakers) + 1 if self.settings.new_data else 0  # picks the set's random stream
            data = TrainingSet(*self.draw(self.settings.n_train, number), turns=[])
        return data._replace(turns=collabgap.converse(speakers, data.views, data.turns))

    def trainer(self, data: TrainingSet, model: torch.nn.Module) -> gpt.Trainer:
        """The training of the round that speaks next."""
        view, received = data.next_input
        inputs, rows = self.encode(view, received)
        examples = gpt.Examples(
            inputs=tuple(map(torch.from_numpy, inputs)),
            target=torch.from_numpy(data.labels[rows]),
            weight=torch.from_numpy(rows >= 0).float(),
        )
        plan = self.plan(len(data.turns) + 1)
        # Ours. Only a partner that sends its forecast shows which examples are hard: as a one-hot action, a lucky
        # guess looks like knowledge. So under any other protocol the examples are drawn evenly.
        if self.settings.favour_hard and data.turns and np.array_equal(received, data.turns[-1].forecast):
            p_correct = torch.from_numpy(received[rows, data.labels[rows]])
            examples = favouring_hard(examples, p_correct, plan.steps * plan.batch, self.settings.easy_chance)
        return gpt.Trainer(model, examples, plan)

    def fit_and_save(self, trainer: gpt.Trainer, data: TrainingSet, path: Path, label: str, later_steps: float) -> None:
        """Take all the steps, from a checkpoint if there is one, and save the weights."""
        checkpoint = path.with_suffix(".partial.npz")
        if checkpoint.exists():
            trainer.restore(read(checkpoint)[0])
        losses: deque[torch.Tensor] = deque(maxlen=100)
        padding = np.mean(self.encode(*data.next_input).rows < 0)  # grid network only: it would dilute the loss
        last_saved = time.monotonic()
        with printing.Progress(label, trainer.plan.steps, trainer.done, later_steps) as progress:
            while trainer.done < trainer.plan.steps:
                if time.monotonic() - last_saved > CHECKPOINT_SECONDS:
                    write(checkpoint, trainer.state(), {})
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
        probe = [x if x is None else x[:8] for x in data.next_input]  # load() checks the network's output on these
        write(path, model.state_dict(), {"settings": self.task, "probe": probe, "logits": self.logits(model, *probe)})
        checkpoint.unlink(missing_ok=True)
        if processes() > 1:
            dist.barrier()  # the first process saves, and no other may look for the file before it has
        printing.say(f"{label}: trained on {device}, final loss {loss:.4f}")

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
            return architecture(self.config).to(choose_device(self.settings.device))

    def steps_after(self, k: int, rounds: int) -> float:
        """For the time left: the work of the rounds after round k, counted in training steps."""
        settings = self.settings
        passes = sum(range(k, rounds)) if settings.new_data else rounds - k  # of forecasting over a training set
        return (rounds - k) * settings.steps + passes * self.as_steps(settings.steps * settings.batch)

    def as_steps(self, forecasts: int) -> float:
        """Forecasting a sequence takes about a quarter of the time of training on it."""
        return forecasts / self.settings.batch / 4

    # Ours: saved models

    def paths(self, protocol: str, rounds: int) -> list[Path]:
        """Each round's file. Its name is a hash of the settings, and of what today's code does with them.

        To see what the code does, we train a miniature of the run: a few steps on a few examples. An edit to the data,
        the messages, the network or its training changes the miniature's weights, and so the file's name.
        The miniature also refuses a message that no network can read, so name all of a run's files before training any.
        """
        settings = self.settings
        join_processes(settings)
        schedule = [self.plan(1).schedule(settings.steps * percent // 100) for percent in range(100)]
        sampling = settings.n_train, settings.new_data, settings.favour_hard and settings.easy_chance
        digest = hashlib.sha256(repr([self.task, self.config, self.plan(1), schedule, sampling]).encode())

        # The high learning rate makes the forecasts sharp and the gradients large, as in a real run.
        small = replace(settings, steps=6, batch=8, n_train=8, rate=0.1, warm_up=0, device="cpu")
        miniature = replace(self, settings=small)
        speakers: list[Speaker] = []
        paths = []
        data = None
        with one_thread():
            for k in range(1, rounds + 1):
                data = miniature.training_set(speakers, data)
                if data.turns:  # round 1 hears nothing, so all protocols share its file
                    digest.update(protocol.encode() + checked_message(data.turns[-1], protocol).tobytes())
                trainer = miniature.trainer(data, miniature.fresh_model(k))
                while trainer.done < small.steps:
                    trainer.step()
                for weight in trainer.model.state_dict().values():
                    digest.update(weight.numpy().tobytes())
                paths.append(settings.models_folder / f"round{k}-{digest.hexdigest()[:12]}.npz")
                speakers.append(miniature.speaker(trainer.model, protocol))
            checked_message(miniature.training_set(speakers, data).turns[-1], protocol)  # the last round's too

        if any(settings.models_folder.glob("*.partial.npz")) and is_first_process():
            from experiments import migrate

            migrate.stopped_run(vars(settings) | self.task, self.seed, protocol, paths)
        if processes() > 1:
            dist.barrier()
        return paths

    def load(self, path: Path, protocol: str) -> Speaker:
        """A saved network as a speaker. Its file holds its logits on a few examples, which today's code must give."""
        weights, header = read(path)
        model = self.fresh_model(1)
        is_intact = shapes(weights) == shapes(model.state_dict())
        if is_intact:
            model.load_state_dict(weights)
        if is_intact and "probe" in header:
            logits = self.logits(model.cpu(), *header["probe"])
            is_intact = np.allclose(logits, header["logits"], rtol=1e-4, atol=1e-3)
        if not is_intact:
            raise InputError(f"the network's code has changed since {path} was trained: run its experiment again")
        return self.speaker(model.to(choose_device(self.settings.device)), protocol)

    def logits(self, model: Network, view: Any, received: Any) -> np.ndarray:
        inputs, rows = self.encode(
            np.array(view, np.int8), None if received is None else np.array(received, np.float32)
        )
        return model(*map(torch.from_numpy, inputs)).detach().numpy()[rows >= 0]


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


# A model's file is an .npz archive: its checksums catch damage, and nothing is unpickled.


def write(path: Path, tensors: Tensors, header: dict[str, Any]) -> None:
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


def read(path: Path) -> tuple[Tensors, dict[str, Any]]:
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


def shapes(weights: Tensors) -> dict[str, torch.Size]:
    return {name: value.shape for name, value in weights.items()}


# Devices


def choose_device(name: str) -> torch.device:
    """The device that --device names. Under torchrun, each process takes a GPU of its own."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = "cuda" if present["cuda"] else "cpu"
    if not present.get(name):
        raise InputError(f"--device {name} is not present here: use --device cpu")
    if name != "cuda" or processes() == 1:
        return torch.device(name)
    if int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count():
        raise InputError(f"there are more processes than GPUs ({torch.cuda.device_count()}): start fewer")
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]))


def keep_freed_memory() -> None:
    """Allocate 30 MB, and free it at once. Linux's allocator then keeps blocks up to that size for the next batch.

    Otherwise it asks the system for each batch's memory anew, and the GPT's forecasts take 40% longer.
    """
    np.empty(30_000_000, np.uint8)


def on_processes(model: Network) -> torch.nn.Module:
    """Under torchrun, the model wrapped so that gpt.Trainer shares each batch among the processes."""
    if processes() == 1:
        return model
    return torch.nn.parallel.DistributedDataParallel(model)


def join_processes(settings: Training) -> None:
    """Under torchrun, connect to the other processes."""
    device = choose_device(settings.device)
    if processes() == 1 or dist.is_initialized():
        return
    if settings.batch < processes():
        raise InputError(f"--batch {settings.batch} cannot be shared among {processes()} processes: raise it")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    atexit.register(dist.destroy_process_group)


@contextmanager
def one_thread() -> Iterator[None]:
    """Another number of threads would round differently."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
