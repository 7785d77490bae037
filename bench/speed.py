"""How fast the maze path runs on this CPU, and what each trick buys. Scores come from validation mazes.

python -m bench.speed
python -m bench.speed --tricks
"""

from __future__ import annotations

import argparse
import tempfile
import time
import tracemalloc
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch.utils.flop_counter import FlopCounterMode

import _agents
import _run_maze
import collabgap
import gpt
import maze
from _arms import Mazes
from _settings import Settings, settings


def seconds(work: Callable[[], object], at_least: float = 2) -> float:
    start, calls = time.perf_counter(), 0
    while time.perf_counter() - start < at_least or not calls:
        work()
        calls += 1
    return (time.perf_counter() - start) / calls


def trained(s: Settings, scored: int) -> tuple[float, float]:
    """The last round's success, and the seconds that training took."""
    with tempfile.TemporaryDirectory() as out:
        start = time.perf_counter()
        speakers = _agents.train(_run_maze.task(s), "prob", replace(s, out=out))
        took = time.perf_counter() - start
    mazes = Mazes.drawn(s, "validation", scored)
    return maze.success(collabgap.converse(speakers, mazes.views)[-1].forecast, mazes.steps).mean(), took


def speed(budget: float = 15) -> None:
    print(f"Mazes generated a second: {200_000 / seconds(lambda: maze.generate(200_000, rng=0)):,.0f}")
    square = torch.randn(2048, 2048)
    peak = 2 * 2048**3 / seconds(lambda: square @ square)
    print(f"float32 matrix multiply: {peak / 1e9:.0f} GFLOP/s on {torch.get_num_threads()} threads\n")
    print(f"| Model | Moves trained a second | Share of that rate | Steps in {budget:g} s | Round-2 success |")
    print("|---" * 5 + "|")
    for name, preset in (("fast encoding", "laptop"), ("paper's GPT and text", "paper")):
        s = settings("maze", preset=preset, rounds=2, n_train=1000, device="cpu")
        task = _run_maze.task(s)
        views, labels = task.draw(0)
        examples = _agents._examples(task.encode(views[0], None), labels)
        trainer = gpt.Trainer(gpt.GPT(task.config), examples, gpt.Plan(10_000, s.batch, s.rate, s.optimizer))
        with FlopCounterMode(display=False) as flops:
            trainer.step()
        step, moves = seconds(trainer.step), s.batch * len(labels) / len(examples.target)
        steps = max(1, round(budget / step))
        fast = preset == "laptop"
        success, _ = trained(replace(s, steps=steps, n_train=steps * s.batch // (1 if fast else 10)), 200)
        share = flops.get_total_flops() / step / peak
        print(f"| {name} | {moves / step:,.0f} | {share:.0%} | {steps:,} | {success:.3f} |", flush=True)

    print("\n| Mazes | Seconds to draw and encode | Peak MB |\n|---|---|---|")
    for n in (50_000, 500_000):
        task = _run_maze.task(settings("maze", n_train=n))

        def prepare(task: _agents.Task = task) -> None:
            task.encode(task.draw(0)[0][0], None)

        took = seconds(prepare, at_least=10)
        tracemalloc.start()
        prepare()
        print(f"| {n:,} | {took:.2f} | {tracemalloc.get_traced_memory()[1] / 1e6:.0f} |")
        tracemalloc.stop()


def altered(change: Callable[[Any], object]) -> AbstractContextManager[Any]:
    """Build every GPT as usual, then change it."""
    build = gpt.GPT.__init__

    def init(model: gpt.GPT, config: gpt.Config) -> None:
        build(model, config)
        change(model)

    return patch.object(gpt.GPT, "__init__", init)


def by_content(model: Any) -> None:
    model.blocks = torch.nn.ModuleList(gpt.Block(model.config, model.config.heads, True) for _ in model.blocks)


def own_cell_only(model: Any) -> None:
    model.embed = torch.nn.Conv2d(model.config.vocabulary, model.config.width, 1)


def flat_start(model: Any) -> None:
    for block in (*model.blocks, model.last):
        block.bias.score.data.zero_()


def no_trust(model: Any) -> None:
    model.trust.requires_grad_(False).zero_()


def tricks(seeds: range = range(100, 102)) -> None:
    without: dict[str, tuple[AbstractContextManager[Any], dict[str, Any]]] = {
        "nothing: `--preset quick`": (nullcontext(), {}),
        "attention by offset alone (q·k in every block)": (altered(by_content), {}),
        "heads that start on the neighbours": (altered(flat_start), {}),
        "the 3 × 3 embedding": (altered(own_cell_only), {}),
        "log m added to the logits": (altered(no_trust), {}),
        "drawing hard mazes more often": (patch.object(_agents, "_favour_hard", lambda examples, n: examples), {}),
        "Muon (AdamW at 0.01)": (nullcontext(), {"optimizer": "adamw", "rate": 0.01}),
    }
    trained(settings("maze", preset="smoke", rounds=1), 1)  # so that the first row does not pay for imports
    print("| Without | Round-3 success | Seconds |\n|---|---|---|")
    for name, (change, given) in without.items():
        with change:
            runs = [settings("maze", preset="quick", rounds=3, seed=seed, device="cpu", **given) for seed in seeds]
            success, took = np.mean([trained(s, 10_000) for s in runs], 0)
        print(f"| {name} | {success:.3f} | {took:.0f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tricks", action="store_true", help="leave out one trick at a time")
    tricks() if parser.parse_args().tricks else speed()
