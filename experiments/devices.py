"""Where a network runs: the device, and the processes that torchrun has started."""

from __future__ import annotations

import atexit
import os

import numpy as np
import torch
import torch.distributed as dist

from experiments.settings import InputError, Training, processes


def choose_device(name: str) -> torch.device:
    """Return the device that --device names. Under torchrun, each process takes a GPU of its own."""
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if name == "auto":
        name = "cuda" if present["cuda"] else "cpu"
    if not present.get(name):
        cause = "torch sees no such GPU here."
        if name == "cuda" and not torch.backends.cuda.is_built():
            cause = "this build of torch has no CUDA support. If you have an NVIDIA GPU, install a CUDA build of torch."
        raise InputError(f"this run is set to --device {name}, but {cause} To run without a GPU, use --device cpu.")
    if name != "cuda" or processes() == 1:
        return torch.device(name)
    if int(os.environ["LOCAL_WORLD_SIZE"]) > torch.cuda.device_count():
        raise InputError(f"there are more processes than GPUs ({torch.cuda.device_count()}). Start fewer processes.")
    return torch.device("cuda", int(os.environ["LOCAL_RANK"]))


def prepare(settings: Training) -> None:
    """Set up the process before any training, and raise an error if the device is missing."""
    keep_freed_memory()
    join_processes(settings)


def keep_freed_memory() -> None:
    """Allocate 30 MB, and free it at once. Linux's allocator then keeps blocks up to that size for the next batch.

    Otherwise the allocator asks the system for new memory for each batch, and the GPT's forecasts take 40% longer.
    """
    np.empty(30_000_000, np.uint8)


def on_processes(model: torch.nn.Module) -> torch.nn.Module:
    """Under torchrun, wrap the model so that gpt.Trainer shares each batch among the processes."""
    if processes() == 1:
        return model
    return torch.nn.parallel.DistributedDataParallel(model)


def join_processes(settings: Training) -> None:
    """Under torchrun, connect to the other processes."""
    device = choose_device(settings.device)
    if processes() == 1 or dist.is_initialized():
        return
    if settings.batch < processes():
        raise InputError(
            f"--batch {settings.batch} cannot be shared among {processes()} processes. Use a larger batch."
        )
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    atexit.register(dist.destroy_process_group)


def wait_for_all_processes() -> None:
    if processes() > 1:
        dist.barrier()
