"""The speed tables of docs/speed.md: what each part buys, for the paper's GPT and for our grid network.

    python -m bench.speed           the two networks' rates, with and without our threads
    python -m bench.speed --gpt     the GPT's training, less one part at a time
    python -m bench.speed --parts   the grid network, less one part at a time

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

import collabgap
import gpt
import maze
import train
from experiments import cores, maze_networks, training
from experiments.maze_sets import MazeSource

SEEDS = (100, 101)


def flags(line: str) -> Namespace:
    return train._parse(["maze", "--device", "cpu", *line.split()])


def seconds(work: Callable[[], object], calls: int = 1) -> float:
    """The mean time of one call."""
    start = time.perf_counter()
    for _ in range(calls):
        work()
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


def rates(preset: str) -> np.ndarray:
    """Milliseconds for a training step and for 1,000 forecasts, each with torch's threads and with ours."""
    args = flags(f"--preset {preset}")
    learner = maze_networks.learner(args, SEEDS[0])
    [view, _], moves = MazeSource(args.size, args.wall_density, args.agents, SEEDS[0]).training_set(4000, 0)
    inputs, rows = learner.encode(view, maze_networks.uniform(view))
    inputs = tuple(x[:4096] for x in inputs)
    rows = rows[:4096]
    weight = torch.from_numpy(rows >= 0).float()
    examples = gpt.Examples(tuple(map(torch.from_numpy, inputs)), torch.from_numpy(moves[rows]), weight)
    model = learner.architecture(learner.config)
    trainer = training.TunedTrainer(model, examples, learner.plan, learner.tuning)
    thousands = weight.sum().item() / 1000

    def measure() -> list[float]:
        times = [seconds(trainer.step, 20)]
        with trainer.sharing_cores():
            times.append(seconds(trainer.step, 20))
        times.append(seconds(lambda: model.forecast(*inputs)) / thousands)
        times.append(seconds(lambda: cores.forecast(model, inputs)) / thousands)
        return times

    return 1000 * np.median([measure() for _ in range(9)], 0)  # in turn, since a shared machine's speed drifts


def networks() -> None:
    print("| Preset | A step, ms | … on our threads | 1,000 forecasts, ms | … on our threads |\n" + "|---" * 5 + "|")
    for preset in "faithful", "laptop":
        print(f"| `{preset}` | {' | '.join(f'{ms:.1f}' for ms in rates(preset))} |", flush=True)


# The GPT's training, less one part at a time


def gpt_parts(steps: int = 1500) -> None:
    """Round 2 alone, at about half the budget. All rows hear the same round 1."""
    without = {
        "nothing": "",
        "the narrow MLP": "--expansion 2",
        "fewer easy examples": "--easy-chance 0.05",
        "clipping": "--max-gradient 0",
        "weight decay": "--weight-decay 0",
        "faster positions": "--position-rate 1",
        "the last four together": "--easy-chance 0.05 --max-gradient 0 --weight-decay 0 --position-rate 1",
    }
    source = MazeSource(6, 0.3, 2, SEEDS[0])
    validation = source.draw("validation", 4000)
    views, moves = source.training_set(steps * 64 // 10, 1)
    print("| Without | Flag | Round-2 log loss, by seed | Success |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        base = f"--preset faithful --models {folder}"
        [first] = maze_networks.learner(flags(base), SEEDS[0]).train(source.training_set, "prob", rounds=1)
        _, heard = first(views[0], None)
        _, heard_in_validation = first(validation.views[0], None)
        for name, more_flags in without.items():
            forecasts = []
            for seed in SEEDS:
                learner = maze_networks.learner(flags(f"{base} --steps {steps} {more_flags}"), seed)
                second = learner._fit_function(moves, "prob", rounds=1)(views[1], heard)
                forecasts.append(second(validation.views[1], heard_in_validation)[0])
            losses = [collabgap.scores(p, validation.steps.move)["log_loss"].mean() for p in forecasts]
            success = validation.success(np.array(forecasts)).mean()
            print(f"| {name} | {more_flags} | {losses[0]:.4f}, {losses[1]:.4f} | {success:.3f} |", flush=True)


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
    parser.add_argument("--gpt", action="store_true", help="leave out one part of the GPT's training at a time")
    chosen = parser.parse_args()
    if chosen.parts:
        parts()
    elif chosen.gpt:
        gpt_parts()
    else:
        networks()
