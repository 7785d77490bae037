"""What a run prints: progress on the standard error stream, and tables and sentences on the standard output."""

from __future__ import annotations

import importlib.util
import math
import sys
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, Self

from experiments.arms import Arm, Results, Row, averaged, curves, headline
from experiments.settings import is_first_process

AGENTS = ("Alice", "Bob", "Carol", "Dave")
ABOUT_CONDITIONS = (
    "Each condition is one way for the agents to talk: what they send, and whether it is biased or calibrated."
)
ABOUT_FLOOR = (
    "The calibration loss is the distance between the reported probabilities and how often things happen. "
    "Its floor is what chance alone would give."
)
REPAIRS = {"conv": "conversation calibration", "self": "self-calibration", "rare": "the rare-action rule"}
CALIBRATOR_NAMES = {"paper": "the paper's MLP", "tuned": "our tuned calibrator"}
NETWORK_NAMES = {"text": "a causal GPT", "fast": "our grid network"}  # by --encoding


def say(line: str) -> None:
    if is_first_process():
        print(printable(line), file=sys.stderr, flush=True)


def can_draw() -> bool:
    if importlib.util.find_spec("matplotlib") is None:
        say("No figures were drawn, because matplotlib is missing. Run pip install matplotlib, then the plot command.")
        return False
    return True


def printable(text: str) -> str:
    """Replace control characters, so that text from a file or a model cannot control the terminal."""
    return "".join(character if character.isprintable() else " " for character in text)


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Align the cells in columns. A row may be shorter than the header, and an empty row is a blank line."""
    cells = [[printable(str(cell)) for cell in row] for row in (header, *rows)]
    widths = [max(len(row[i]) for row in cells if i < len(row)) for i in range(len(header))]
    lines = ["  ".join(map(str.ljust, row, widths)) for row in cells]
    return "\n".join(line.rstrip() for line in lines)


def bar(share: float, width: int = 20) -> str:
    filled = round(share * width)
    return "█" * filled + "·" * (width - filled)


def estimate(value: float, interval: Sequence[float], form: str = ".3f") -> str:
    return f"{value:{form}} [{interval[0]:{form}}, {interval[1]:{form}}]"


def duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.1f} {unit}"
    return f"{seconds:.0f} s"


class Progress:
    """Show the progress and the time left. A terminal redraws one line, and a log gets a new line every half minute."""

    def __init__(self, label: str, total: int, done: int = 0) -> None:
        self._label = label
        self.total = total
        self._done_before = done
        self._done = done
        self._in_terminal = sys.stderr.isatty()
        self._started = time.monotonic()
        self._last_shown = -math.inf

    def __enter__(self) -> Self:
        return self

    def advance(self) -> None:
        self._done += 1
        self.update(self._done)

    def update(self, done: int, note: str = "") -> None:
        now = time.monotonic()
        pause = 0.2 if self._in_terminal else 30
        is_due = now - self._started > 1 and now - self._last_shown > pause
        if not is_due or not self._done_before < done < self.total or not is_first_process():
            return
        seconds_each = (now - self._started) / (done - self._done_before)
        left = seconds_each * (self.total - done)
        parts = [f"{done:,} of {self.total:,}", note, f"about {duration(left)} left"]
        line = printable(f"{self._label}: {', '.join(filter(None, parts))}")
        if self._in_terminal:
            print(f"\r{line:<79}", end="", file=sys.stderr, flush=True)
        else:
            print(line, file=sys.stderr, flush=True)
        self._last_shown = now

    def __exit__(self, *error: object) -> None:
        self.clear()

    def clear(self) -> None:
        if self._in_terminal and self._last_shown > -math.inf:
            print(f"\r{'':<79}\r", end="", file=sys.stderr, flush=True)


class TrainingProgress:
    """One progress line, which counts the steps of all of a seed's networks that are still to train."""

    def __init__(self, steps: int) -> None:
        self._line = Progress("", steps)
        self._done = 0
        self._round = 0
        self._device = ""
        self._losses: deque[Any] = deque(maxlen=100)  # of the latest steps, as tensors
        self._mean_weight = 1.0

    def start_round(self, k: int, device: str, steps_in_checkpoint: int, mean_weight: float) -> None:
        """Note that round k's training starts. `mean_weight` is the mean weight of its examples."""
        steps = self._line.total - steps_in_checkpoint
        if self._done == 0:  # the clock starts with the first step
            self._line = Progress(f"Training steps on {device}", steps)
        self._line.total = steps
        self._round = k
        self._device = device
        self._losses.clear()
        self._mean_weight = mean_weight

    def clear(self) -> None:
        self._line.clear()

    def outcome(self) -> str:
        return f"trained on {self._device}, final loss {self._loss():.4f}"

    def add_step(self, loss: Any) -> None:
        self._done += 1
        self._losses.append(loss)
        if self._done % 20 == 0:  # reading a loss makes a GPU wait
            self._line.update(self._done, f"round {self._round}, loss {self._loss():.4f}")

    def _loss(self) -> float:
        """Average the latest losses. Padding has no weight and would lower the mean, so divide by the mean weight."""
        return float(sum(self._losses)) / len(self._losses) / self._mean_weight


# Scores in words


def agent_names(agents: int) -> list[str]:
    return [AGENTS[i] if i < len(AGENTS) else f"agent {i + 1}" for i in range(agents)]


def seeds_in_words(seeds: Sequence[int]) -> str:
    """Return a phrase that can end a sentence, such as "with seed 0" or "averaged over seeds 0, 1, 2"."""
    return f"with seed {seeds[0]}" if len(seeds) == 1 else f"averaged over seeds {', '.join(map(str, seeds))}"


def network_size(layers: int, width: int) -> str:
    noun = "layer" if layers == 1 else "layers"
    return f"{layers} {noun} of width {width}"


def changes_in_words(flags: list[str]) -> str:
    """Say whether a run of --preset paper still has the paper's settings. `flags` are those that were changed."""
    if flags:
        return f"These are not the paper's settings, because you changed {', '.join(flags)}."
    return "This GPT has the paper's size and training settings. See docs/departures.md for what still differs."


def parts_used(config: dict[str, Any]) -> str:
    """Say who spoke in a maze or llm run, and which calibrator repaired the reports."""
    model = config["model"]
    if config["command"] == "llm":
        text = f"Model: {model[0]}." if len(model) == 1 else f"Model: {model[0]} as Alice and {model[1]} as Bob."
    elif "gpt" in model:
        text = f"Network: {NETWORK_NAMES[config['encoding']]}, {network_size(config['layers'], config['width'])}."
    else:
        text = "The speakers are exact Bayes agents (the oracle)."
    if {"self", "conv"} & set(config["calibrate"]):
        text += f" Calibrator: {CALIBRATOR_NAMES[config['calibrator']]}."
    return printable(text)


def success_table(rows: list[Row]) -> str:
    lines: list[list[object]] = []
    for arm, curve in curves(rows).items():
        for row in curve:
            name = arm if row["round"] == 1 else ""
            success = estimate(row["success"], row["success_ci"])
            loss = f"{row['calibration_loss']:.3f} ({row['calibration_floor']:.3f})" if row["scored_steps"] else "-"
            lines.append([name, row["round"], success, bar(row["success"]), loss])
        lines.append([])
    legend = [ABOUT_CONDITIONS]
    for repair in dict.fromkeys(row["calibrate"] for row in rows if row["calibrate"] != "none"):
        legend.append(f'"+ {repair}" means that the reports are repaired by {REPAIRS[repair]}.')
    legend += ["Success is the share of mazes in which every move is right.", ABOUT_FLOOR]
    scores = table(["condition", "round", f"success [{spread(rows)}]", "", "calibration loss (floor)"], lines)
    return "\n".join([*legend, "", scores])


def summary(rows: list[Row], shares: list[Row]) -> str:
    """Describe the last round, first for the honest arms and then for the headline arm."""
    solved = {arm: f"{curve[-1]['success']:.1%}" for arm, curve in curves(rows).items()}
    honest = ", and ".join(f"{solved[arm]} with {arm}" for arm in solved if arm == arm.honest)
    last_round = max(row["round"] for row in rows)
    lines = [f"After round {last_round}, the share of mazes solved is {honest}."] if honest else []
    arm = headline(rows)
    if arm.uncalibrated != arm.honest:
        reports = "biased reports" if arm.biased else "reports"
        lines.append(f"With {reports} ({arm.uncalibrated}), it is {solved[arm.uncalibrated]}.")
    if arm.calibrate != "none":
        lines.append(f"After {REPAIRS[arm.calibrate]}, it is {solved[arm]}.")
    for row in curves(shares).get(arm, []):
        lines.append(f"So calibration wins back {estimate(row['share'], row['share_ci'], '.1%')} of the drop.")
    return "\n".join(map(printable, lines))


def spread(rows: list[Row]) -> str:
    """Say what the brackets and error bars of these rows mean."""
    seeds = {row.get("seed") for row in rows}
    return "90% CI" if len(seeds) == 1 else f"range of {len(seeds)} seeds"


def chat_figure_lines(results: Results, arm: Arm, rival: Arm) -> list[str]:
    """Caption a panel of §5.2 with the paired difference in final success, and for Figure 8 also with the cost."""
    lines = []
    if paired := [row for row in results["differences"] if (row["arm"], row["minus"]) == (str(arm), str(rival))]:
        gain = averaged(paired)
        lines.append(f"({arm}) − ({rival}): {estimate(gain['success'], gain['success_ci'], '+.3f')}")
    if rival.protocol == "sampled":
        for name in map(str, [arm.uncalibrated, arm, rival]):
            calls = sum(row["calls"] for row in results["usage"] if row["arm"] == name)
            lines.append(f"{name}: {calls:,} generations" + ", including those for calibration" * (name == str(arm)))
    return lines
