"""The time and peak memory of each command, beside those of the last release. It needs Linux, git and an idle machine.

python -m bench.releases                      all rows, which takes about twenty minutes
python -m bench.releases --only maze show     some rows. The rows show and sweep use the agents of the row maze.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import collabgap
from bench.calibrators import bayes, print_header
from experiments import log_files

ROOT = Path(__file__).parents[1]
LAST_RELEASE = "ebc943d"
COMMANDS = {
    "maze": "train.py maze --protocol prob --calibrate conv",
    "show": "train.py show --case rescue",
    "sweep": "train.py sweep",
    "claims": "train.py claims",
    "parity": "train.py parity --model gpt",
    "walkthrough": "examples/walkthrough.py",
    "sample": f"train.py calibrate {ROOT}/examples/conversations.csv --out sample",
    "large": "train.py calibrate ../large.csv --out large",
    "speakers": "train.py calibrate ../speakers.csv --group conversation --out speakers",
}
ON_ONE_CORE = {"sample", "large", "speakers"}


def log_rows(conversations: int, speakers: int) -> Iterator[list[object]]:
    """Conversations of two rounds, in which the replies are biased. The speakers take the conversations in turn."""
    p, prev, y = bayes(conversations, np.random.default_rng(0))
    rounds = np.stack([prev, collabgap.bias(0.3, 0.5)(p, prev)], axis=1).round(4)
    for conversation, messages in enumerate(rounds.tolist()):
        for k, message in enumerate(messages, 1):
            speaker = [f"speaker {conversation % speakers}"] if speakers else []
            yield [conversation, k, "abcd"[y[conversation]], *message, *speaker]


def write_logs(folder: Path) -> None:
    header = ["conversation", "round", "label", "p_a", "p_b", "p_c", "p_d"]
    log_files.write(folder / "large.csv", header, log_rows(100_000, speakers=0))
    log_files.write(folder / "speakers.csv", [*header, "speaker"], log_rows(50 * 125, speakers=50))


def measure(tree: Path, name: str, folder: Path) -> tuple[float, float]:
    """The seconds and the megabytes that one command takes."""
    script, *arguments = COMMANDS[name].split()
    environment = os.environ | ({"OMP_NUM_THREADS": "1"} if name in ON_ONE_CORE else {})
    folder.mkdir(exist_ok=True)
    with (folder / "output.txt").open("w") as output:
        start = time.monotonic()
        command = [sys.executable, str(tree / script), *arguments]
        process = subprocess.Popen(command, cwd=folder, env=environment, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit((folder / "output.txt").read_text("utf-8"))
    return time.monotonic() - start, usage.ru_maxrss * 1024 / 1e6


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", choices=COMMANDS, nargs="+", default=list(COMMANDS), help="The rows to measure.")
    names = parser.parse_args().only
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        (work / "release").mkdir()
        archive = subprocess.check_output(["git", "archive", LAST_RELEASE], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", work / "release"], input=archive, check=True)
        write_logs(work)
        print_header("Command", "Seconds now", "In the last release", "Megabytes now", "In the last release")
        for name in names:
            seconds, megabytes = measure(ROOT, name, work / "now")
            old_seconds, old_megabytes = measure(work / "release", name, work / "before")
            print(f"| {name} | {seconds:.1f} | {old_seconds:.1f} | {megabytes:.0f} | {old_megabytes:.0f} |", flush=True)
