"""Rough estimates of the memory that a run needs, so that sizes which cannot fit are refused before any work."""

from __future__ import annotations

import os
from argparse import Namespace
from typing import TYPE_CHECKING

from report import InputError

if TYPE_CHECKING:
    import gpt


def host_memory() -> int:
    if not hasattr(os, "sysconf"):  # Windows has no such call, and gets a generous guess
        return 64 * 2**30
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def check_network(config: gpt.Config, batch: int, available: int) -> None:
    weights = config.layers * (4 + 2 * config.expansion) * config.width**2
    kept_for_a_token = (10 + 2 * config.expansion) * config.width + 2 * config.heads * config.length  # in a block
    activations = batch * config.length * config.layers * kept_for_a_token
    floats = 4 * weights + activations  # a weight, its gradient and two moments
    sizes = f"--width {config.width}, --layers {config.layers} and --batch {batch}"
    _check(4 * floats, available, sizes)


def check_mazes(args: Namespace, arms: int, n_train: int = 0, rollouts: int = 1) -> None:
    views = args.agents * (args.size**2 + 1)  # bytes a step
    forecasts = arms * args.rounds * rollouts * 4 * 8
    for_a_step = n_train * (views + 200) + args.n_calibrate * (views + 400) + args.n_test * (views + forecasts + 400)
    steps = 2 * args.size - 1  # about, in a maze
    mazes = n_train + args.n_calibrate + args.n_test
    sizes = f"{mazes:,} mazes (--n-test and its like), --agents {args.agents} and --rounds {args.rounds}"
    _check(steps * for_a_step, host_memory(), sizes)


def _check(needed: int, available: int, sizes: str) -> None:
    if needed > available:
        raise InputError(
            f"{sizes} need about {needed / 1e9:,.0f} GB of memory, and there are {available / 1e9:,.0f}: use less"
        )
