"""The time and memory that reading a log takes, for docs/benchmarks.md. It needs Linux, and about a minute.

python -m bench.logs
"""

from __future__ import annotations

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from experiments import log_files

ACTIONS = ["a", "b", "c", "d"]
ROUNDS = 4
LOGS = [(200_000, ""), (2_000_000, ""), (20_000, "word " * 800)]  # the rows, and each one's reply

# A process of its own, so that its peak memory is the reader's
READ = """
import re, sys, time
from experiments import transcripts
start = time.monotonic()
transcripts.read(sys.argv[1], group="none")
print(time.monotonic() - start, re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def rows(n: int, reply: str) -> Iterator[list[object]]:
    rng = np.random.default_rng(0)
    for conversation in range(n // ROUNDS):
        label = ACTIONS[rng.integers(len(ACTIONS))]
        for k, p in enumerate(rng.dirichlet(np.ones(len(ACTIONS)), ROUNDS).round(4).tolist(), 1):
            yield [f"c{conversation}", k, label, *p, reply]


if __name__ == "__main__":
    print("| Rows | File | Time | Peak memory |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "log.csv")
        for n, reply in LOGS:
            header = ["conversation", "round", "label", *(f"p_{action}" for action in ACTIONS), "reply"]
            log_files.write(path, header, rows(n, reply))
            seconds, kibibytes = map(float, subprocess.check_output([sys.executable, "-c", READ, path]).split())
            print(f"| {n:,} | {path.stat().st_size / 1e6:.0f} MB | {seconds:.1f} s | {kibibytes * 1024 / 1e6:.0f} MB |")
