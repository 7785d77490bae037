"""Ours: a piece of the work for each CPU core.

torch spreads every operation over the cores. Ours are so small that the cores then often wait for each other. So each
core gets a piece of the batch, and takes it through the whole network. docs/speed.md has what that buys.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

import torch

T = TypeVar("T")

THREADS = 2  # they take turns in Python's interpreter, so further cores go to each thread's operations
PIECE = 1024  # sequences to forecast


def can_share(device: torch.device) -> bool:
    return device.type == "cpu" and torch.get_num_threads() >= THREADS


@contextmanager
def shared() -> Iterator[Callable[[Callable[[Any], T], Sequence[Any]], list[T]]]:
    """Gives map(work, pieces), which runs on our threads. Meanwhile each thread has its share of torch's cores."""
    cores = torch.get_num_threads()
    torch.set_num_threads(cores // THREADS)
    try:
        yield lambda work, pieces: list(pool(os.getpid(), cores).map(work, pieces))
    finally:
        torch.set_num_threads(cores)


@cache
def pool(process: int, cores: int) -> ThreadPoolExecutor:
    """One for each process, since a forked one has none of its parent's threads."""
    return ThreadPoolExecutor(THREADS, initializer=torch.set_num_threads, initargs=(cores // THREADS,))


def forecast(model: Any, inputs: Sequence[Any]) -> torch.Tensor:
    """model.forecast(*inputs), with the threads taking a piece each in turn."""
    if len(inputs[0]) <= PIECE or not can_share(model.place.device):
        return model.forecast(*inputs)
    pieces = [[x[start : start + PIECE] for x in inputs] for start in range(0, len(inputs[0]), PIECE)]
    with shared() as on_threads:
        return torch.cat(on_threads(lambda piece: model.forecast(*piece), pieces))
