"""The tables of docs/speed.md: the two networks side by side on this CPU, and what each part of ours buys.

    python -m bench.speed
    python -m bench.speed --parts

Scores come from validation mazes, which no experiment uses.
"""

from __future__ import annotations

import argparse
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

import collabgap
import gpt
import maze
import train
from experiments import maze_networks, tables
from experiments.maze_sets import MazeSource

SEEDS = (100, 101)


def flags(line: str) -> Namespace:
    return train._parse(["maze", "--device", "cpu", *line.split()])


def seconds(work: Callable[[], object], at_least: float = 3) -> float:
    """The mean time of one call."""
    work()  # the first call pays for setting up
    start = time.perf_counter()
    calls = 0
    while time.perf_counter() - start < at_least:
        work()
        calls += 1
    return (time.perf_counter() - start) / calls


def trained(line: str, seed: int, architecture: Any = None) -> tuple[float, float]:
    """The last round's success on 10,000 mazes, and the seconds that training took."""
    args = flags(line)
    source = MazeSource(args.size, args.wall_density, args.agents, seed)
    with tempfile.TemporaryDirectory() as args.models:
        learner = maze_networks.learner(args, seed)
        learner = replace(learner, architecture=architecture or learner.architecture)
        start = time.perf_counter()
        agents = learner.train(source.training_set, "prob", args.rounds)
        took = time.perf_counter() - start
    validation = source.draw("validation", 10_000)
    forecast = collabgap.converse(agents, validation.views)[-1].forecast
    return maze.success(forecast, validation.steps).mean(), took


def one_step(args: Namespace) -> tuple[float, float, float]:
    """The seconds, floating-point operations and moves of one training step, in a round that hears a message."""
    learner = maze_networks.learner(args, SEEDS[0])
    pool = MazeSource(args.size, args.wall_density, args.agents, SEEDS[0]).draw("train", 1000)
    inputs, rows = learner.encode(pool.views[0], maze_networks.uniform(pool.views[0]))
    target = torch.from_numpy(pool.steps.move[rows])
    examples = gpt.Examples(tuple(map(torch.from_numpy, inputs)), target, torch.from_numpy(rows >= 0).float())
    trainer = gpt.Trainer(learner.architecture(learner.config), examples, replace(learner.plan, steps=10_000))
    with FlopCounterMode(display=False) as counter:
        trainer.step()
    moves = args.batch * len(pool.steps.move) / len(rows)
    return seconds(trainer.step), counter.get_total_flops(), moves


def networks(budget: float = 20) -> None:
    """Each network at the presets that were tuned for it, with the same time for a round."""
    print(f"Mazes generated a second: {50_000 / seconds(lambda: maze.generate(50_000, rng=0)):,.0f}")
    square = torch.randn(2048, 2048)
    peak = 2 * 2048**3 / seconds(lambda: square @ square)
    print(f"float32 matrix multiply: {peak / 1e9:.0f} GFLOP/s on {torch.get_num_threads()} threads\n")
    print(
        f"| Network | Preset | Moves trained a second | Share of that rate | Steps in {budget:g} s | Round-2 success |"
    )
    print("|---" * 6 + "|")
    for preset in ("laptop", "best", "faithful"):
        args = flags(f"--preset {preset}")
        step, operations, moves = one_step(args)
        steps = round(budget / step)
        success, _ = trained(f"--preset {preset} --rounds 2 --steps {steps}", SEEDS[0])
        speed = f"{moves / step:,.0f} | {operations / step / peak:.0%} | {steps:,}"
        print(f"| {tables.NETWORKS[args.encoding]} | `{preset}` | {speed} | {success:.3f} |", flush=True)


# The grid network, less one part at a time


def by_content(config: gpt.Config) -> gpt.GridNet:
    model = gpt.GridNet(config)
    model.blocks = torch.nn.ModuleList(gpt.Block(config, config.heads, by_content=True) for _ in model.blocks)
    return model


def flat_start(config: gpt.Config) -> gpt.GridNet:
    model = gpt.GridNet(config)
    for name, parameter in model.named_parameters():
        if name.endswith("bias.score"):
            parameter.data.zero_()
    return model


def own_cell_only(config: gpt.Config) -> gpt.GridNet:
    model = gpt.GridNet(config)
    model.embed = torch.nn.Conv2d(config.vocabulary, config.width, kernel_size=1)
    return model


def no_trust(config: gpt.Config) -> gpt.GridNet:
    model = gpt.GridNet(config)
    model.trust.requires_grad_(False).zero_()
    return model


def parts() -> None:
    without = {
        "nothing: `--preset quick`": (gpt.GridNet, ""),
        "attention by offset alone (q·k in every block)": (by_content, ""),
        "heads that start on the neighbours": (flat_start, ""),
        "the 3 × 3 embedding": (own_cell_only, ""),
        "log m added to the logits": (no_trust, ""),
        "drawing hard mazes more often": (gpt.GridNet, "--no-favour-hard"),
        "Muon (AdamW at 0.01)": (gpt.GridNet, "--optimizer adamw --rate 0.01"),
    }
    trained("--preset smoke --rounds 1", SEEDS[0])  # so that the first row does not pay for imports
    print("| Without | Round-3 success | Seconds |\n|---|---|---|")
    for name, (architecture, more_flags) in without.items():
        runs = [trained(f"--preset quick --rounds 3 {more_flags}", seed, architecture) for seed in SEEDS]
        success, took = np.mean(runs, 0)
        print(f"| {name} | {success:.3f} | {took:.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", action="store_true", help="leave out one part of the grid network at a time")
    if parser.parse_args().parts:
        parts()
    else:
        networks()
