"""The flags and presets of the maze and sweep commands. The experiment itself is in mazes.py."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

import collabgap
import maze
from experiments.settings import (
    CALIBRATED,
    DRAWN_MAZES,
    FILES,
    MAZES,
    PAPER_GPT,
    REPLIES,
    InputError,
    Need,
    Training,
    anchoring_setting,
    calibrator_setting,
    check_product,
    confidence_setting,
    maze_agents_setting,
    repair_setting,
    seed_setting,
    setting,
    size_setting,
    tuning,
    wall_density_setting,
)

GPT = Need("the GPT (--preset faithful)", lambda run: "gpt" in run.model and run.encoding == "text")
GRID = Need("our grid network (--preset laptop)", lambda run: "gpt" in run.model and run.encoding == "fast")
ORACLE = Need("--model oracle", lambda run: "oracle" in run.model)
REPORTS = Need("--protocol prob and --model gpt", lambda run: "prob" in run.protocol and "gpt" in run.model)
CONFIDENCE = Need(REPORTS.what, lambda run: REPORTS.is_met(run) or run.confidence == (1,))
ANCHORING = Need(
    f"{REPORTS.what}, and {REPLIES.what}",
    lambda run: (REPORTS.is_met(run) and REPLIES.is_met(run)) or run.anchoring == (0,),
)


def protocols() -> list[str]:
    """List the protocols for mazes. A maze agent reads only one message, so history is left out."""
    return [name for name in collabgap.PROTOCOLS if name != "history"]


@dataclass(frozen=True, kw_only=True)
class Settings(Training):
    """The command starts from the preset FAITHFUL, below, whose values replace the defaults here."""

    preset: str = "faithful"
    protocol: tuple[str, ...] = setting(
        "What the agents send: their probabilities (prob) or their best move (action). Give both to compare them.",
        ("prob",),
        choices=protocols,
    )
    calibrate: tuple[str, ...] = repair_setting()
    confidence: tuple[float, ...] = confidence_setting(0.3, needs=CONFIDENCE)
    anchoring: tuple[float, ...] = anchoring_setting(0.5, needs=ANCHORING)
    round_to: tuple[int, ...] = setting(
        "Also score honest reports that are rounded to this many decimals.", (), limits=(1, 8), needs=REPORTS
    )
    calibrator: str = calibrator_setting("paper")
    model: tuple[str, ...] = setting(
        "Who speaks. gpt is a trained network, which --preset chooses. oracle is an agent that computes exact "
        "probabilities from what it has seen and heard, and it needs --size 3 or 4.",
        ("gpt",),
        choices=["gpt", "oracle"],
    )
    rounds: int = setting("The number of messages in a conversation.", 4, limits=(1, 64))
    agents: int = maze_agents_setting()
    seed: tuple[int, ...] = seed_setting()

    size: int = size_setting()
    wall_density: float = wall_density_setting()
    n_calibrate: int = setting("The number of mazes to fit the calibrators on.", 4000, limits=(1, 10**6), group=MAZES)
    n_test: int = setting("The number of mazes to score.", 5000, limits=(1, 10**6), needs=DRAWN_MAZES, group=MAZES)
    test_mazes: str = setting("Score the mazes in this file instead of random ones.", "", group=MAZES, metavar="FILE")
    splits: int = setting(
        "For the oracle: draw this many ways to divide the cells among the agents, and give each test maze one.",
        200,
        limits=(1, 100_000),
        needs=ORACLE,
        group=MAZES,
    )
    transcripts: bool = setting("Also write all conversations as CSV files.", False, group=FILES)
    out: str = setting("The folder for the results and the models.", "runs/maze", group=FILES, metavar="FOLDER")

    encoding: str = tuning(
        "The network to train: text is the GPT, and fast is our grid network.", choices=["fast", "text"]
    )
    digits: int = tuning(
        "For the GPT: round each probability to this many decimals before the GPT reads it.", 4, GPT, limits=(1, 8)
    )
    walker_last: bool = tuning(
        "For the GPT: reorder its input so that the cell from which the agents move comes last.", False, GPT
    )
    window: int = tuning(
        "For the GPT: build each token's input vector from that token and this many before it. The paper uses 0.",
        0,
        GPT,
        limits=(0, 64),
    )
    distances: bool = tuning(
        "For the GPT: add a learned amount to each attention score, based on how far apart the two tokens are.",
        False,
        GPT,
    )
    expansion: int = tuning("For the GPT: make each MLP this many times as wide as --width.", 4, GPT, limits=(1, 16))
    embedding_scale: float = tuning(
        "For the GPT: the standard deviation of the embeddings at the start.", 0.3, GPT, limits=(1e-3, 10)
    )
    message_floor: float = tuning(
        "The grid network reads a probability p as log(p + X). A larger X makes tiny probabilities look alike.",
        0.02,
        GRID,
        limits=(1e-9, 1),
    )
    serialise: Callable[[np.ndarray, Any, int], np.ndarray] = maze.serialise  # (view, message, digits) -> a GPT's text

    @property
    def sequences_each(self) -> int:
        """How many training sequences we count on from each maze, to choose the size of the training set."""
        if self.encoding == "fast":
            return 1
        if self.favour_hard:  # hard moves are drawn many times each, so a GPT would memorise those of a smaller set
            return self.size
        return 2 * self.size - 2  # each move is one sequence, and a maze has at least this many

    def checked(self) -> Self:
        if "oracle" in self.model and self.size > 4:
            raise InputError(f"the oracle cannot list all mazes of --size {self.size}. Use --size 3 or 4.")
        if CALIBRATED.is_met(self) and not REPORTS.is_met(self):
            raise InputError(
                f"--calibrate repairs a network's probabilities, so it needs {REPORTS.what}. Add these flags."
            )
        check_product(10**7, agents=self.agents, rounds=self.rounds, n_test=self.n_test)
        check_product(10**7, agents=self.agents, n_calibrate=self.n_calibrate)
        settings = self.with_training_set(self.sequences_each)
        check_product(10**7, agents=self.agents, n_train=settings.n_train)
        return settings


# This is a small causal GPT. Unlike the paper's, it embeds a window of tokens, reads the walker's cell last,
# is trained with Muon, and sees hard examples more often.
FAITHFUL = Settings(
    encoding="text",
    width=32,
    layers=1,
    heads=8,
    expansion=16,
    window=13,
    digits=1,
    walker_last=True,
    steps=1200,
    batch=256,
    rate=0.024,
    max_gradient=0.3,
    favour_hard=True,
)
# These settings follow App. E.1 and E.2. At 10.46 moves a maze, the paper's 2,000,000 moves are 191,000 mazes,
# which are split 90/10.
PAPER = Settings(
    **PAPER_GPT,
    encoding="text",
    steps=50_000,
    n_train=172_000,
    n_test=19_000,
    device="cuda",  # a CPU would take weeks
)
# Our grid network
LAPTOP = Settings(encoding="fast", width=32, layers=4, heads=4, steps=800, batch=64, rate=0.025, favour_hard=True)

ABOUT_PRESETS = (
    "paper is the paper's full-size GPT, which needs a GPU, and faithful is a much smaller GPT. "
    "The others train our grid network, which reads a maze as a grid of cells. "
    "From the shortest training to the longest, they are smoke, quick, laptop and best."
)
PRESETS = {
    "faithful": FAITHFUL,  # the default
    "paper": PAPER,
    "laptop": LAPTOP,
    "quick": replace(LAPTOP, steps=220, rate=0.03),
    "best": replace(LAPTOP, width=48, layers=6, steps=4000, rate=0.012),
    "smoke": replace(LAPTOP, width=16, layers=2, steps=20, batch=32, n_calibrate=100, n_test=100, splits=5),
}
