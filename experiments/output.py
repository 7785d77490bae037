"""What a command says as it goes. Under torchrun, only the first process speaks and writes."""

from __future__ import annotations

import importlib.util
import os
import sys

import report


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(line: str) -> None:
    """A line of news on standard error. Standard output is for results."""
    if is_first_process():
        print(report.printable(line), file=sys.stderr, flush=True)


def can_draw() -> bool:
    if importlib.util.find_spec("matplotlib") is None:
        say("For figures: pip install matplotlib (the plot extra), then run the plot command.")
        return False
    return True
