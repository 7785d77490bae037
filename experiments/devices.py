"""Where the networks run: the CPU, a GPU, or several processes under torchrun."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch
import torch.distributed as dist

import gpt
from experiments import output
from experiments.memory import host_memory
from report import InputError


def present() -> list[str]:
    """The devices that torch sees, the best first."""
    names = []
    if torch.cuda.is_available():
        names.append("cuda")
    if torch.backends.mps.is_available() and "WORLD_SIZE" not in os.environ:  # torchrun's gloo does not serve MPS
        names.append("mps")
    return [*names, "cpu"]


@cache
def choose(name: str) -> torch.device:
    """The device that --device names. `auto` takes the best one, if it works."""
    if name not in ("auto", *present()):
        raise InputError(f"--device {name} is not present here: use {' or '.join(present())}")
    device = present()[0] if name == "auto" else name
    if device == "cpu":
        return torch.device("cpu")
    try:
        try_training(device)
    except Exception as error:  # such as a card that is too old for this build of torch, in whatever words
        reason = str(error).strip().partition("\n")[0]
        if name != "auto":
            raise InputError(f"a training step fails on --device {name} ({reason}): use --device cpu") from None
        output.say(f"A training step fails on {device} ({reason}), so the CPU is used.")
        return torch.device("cpu")
    return torch.device(device)


def choose_for(name: str, tokens: int) -> torch.device:
    """As choose(), for batches of so many tokens. A weight's gradient is a matrix product with that inner dimension."""
    device = choose(name)
    if device.type != "mps" or tokens < 32_767:
        return device
    risk = f"On M1 and M2, torch's matrix product can be wrong for a batch of {tokens:,} tokens (pytorch issue 193487)"
    if name == "auto":
        output.say(f"{risk}, so the CPU is used.")
        return torch.device("cpu")
    output.say(f"Warning: {risk}. Use a smaller --batch, or --device cpu.")
    return device


def try_training(device: str) -> None:
    """One small step of each network. torch can see a device for which it has no kernels."""
    config = gpt.Config(vocabulary=2, length=9, actions=2, width=16, layers=2, heads=2, grid=3)
    tokens = torch.zeros(2, 9, dtype=torch.long)
    first = tokens[:, :1]
    text = gpt.Examples((tokens,), first[:, 0], torch.ones(2))
    grid = gpt.Examples((tokens, first, torch.full((2, 1, 2), 0.5)), first, torch.ones(2, 1))
    for model, examples in [(gpt.CausalGPT(config), text), (gpt.GridNet(config), grid)]:
        loss = gpt.Trainer(model.to(device), examples, gpt.Plan(steps=1, batch=2, rate=0.01)).step()
        loss.item()  # waits for the device, which reports its errors late


def processes() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def memory(device: torch.device) -> int:
    """The bytes that training can use. Under torchrun, each GPU takes its share of a batch."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory * processes()
    return host_memory()


@contextmanager
def process_group(name: str) -> Iterator[None]:
    """Join the other processes that torchrun started."""
    if name in ("auto", "cuda") and torch.cuda.is_available():
        if int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count():
            raise InputError(f"there are more processes than GPUs ({torch.cuda.device_count()}): start fewer")
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl" if choose(name).type == "cuda" else "gloo")
    try:
        yield
    finally:
        dist.destroy_process_group()


def wait_for_all_processes() -> None:
    if dist.is_available() and dist.is_initialized():
        dist.barrier()
