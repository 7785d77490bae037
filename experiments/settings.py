"""How an experiment declares its settings, and the settings that all trained networks share.

An experiment's settings are one frozen dataclass, and a preset is a value of it. train.py makes a flag of each field
that is declared with setting(). A plain field has no flag, and only a preset sets it.
"""

from __future__ import annotations

import math
import os
import zlib
from collections.abc import Callable, Collection
from dataclasses import MISSING, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np


class InputError(ValueError):
    """An error in a flag or a file. The message says what to do, and a command prints it on one line."""


class Need(NamedTuple):
    """What a flag needs in order to have any effect. Typing the flag when its need is not met is an error."""

    what: str
    is_met: Callable[[Any], bool]  # takes the run's settings


# The headings in --help, in their order
EXPERIMENT = "the experiment"
MAZES = "the mazes"
SERVER = "the chat model and its server"
FILES = "files and devices"
NETWORK = "the network and its training"
GROUPS = (EXPERIMENT, MAZES, SERVER, FILES, NETWORK)


def setting(
    help: str,
    default: Any = MISSING,
    *,
    limits: tuple[float, float] = (-math.inf, math.inf),
    choices: Collection[str] | Callable[[], Collection[str]] | None = None,
    needs: Need | None = None,
    group: str = EXPERIMENT,
    may_repeat: bool = False,
    metavar: str | None = None,
) -> Any:
    """Declare a field that has a flag, which --help lists under `group`. Without a default, every preset must set it.

    If a flag is given the same value twice, the value counts once, unless `may_repeat` is true.
    """
    about: dict[str, Any] = {"help": help, "limits": limits, "choices": choices, "needs": needs}
    about |= {"group": group, "may_repeat": may_repeat, "metavar": metavar}
    return field(default=default, metadata=about)


def stream(seed: int, purpose: str, number: int = 0) -> np.random.Generator:
    """Return a separate random stream for each purpose, so that training, calibrating and scoring share no draws."""
    return np.random.default_rng([seed, zlib.crc32(purpose.encode()), number])


SEEDS = (0, 2**31)
CALIBRATORS = ("paper", "tuned")

# The paper uses this network and this optimiser for both mazes and parity (App. E.2).
PAPER_GPT: dict[str, Any] = {
    "width": 240,
    "layers": 4,
    "heads": 6,
    "batch": 1024,
    "optimizer": "adamw",
    "rate": 1e-4,
    "warm_up": 100,
    "final_rate": 1e-5,
    "max_gradient": 1.0,
    "weight_decay": 0.1,
}

CALIBRATED = Need("--calibrate self or conv", lambda run: bool({"self", "conv"} & set(run.calibrate)))
TRAINED = Need("a trained network (--model gpt)", lambda run: "gpt" in run.model)
ADAMW = Need("--optimizer adamw", lambda run: "gpt" in run.model and run.optimizer == "adamw")
REPLIES = Need("two or more --rounds", lambda run: run.rounds != 1 or run.anchoring == (0,))
DRAWN_MAZES = Need("a run without --test-mazes", lambda run: not run.test_mazes)


def tuning(help: str, default: Any = MISSING, needs: Need = TRAINED, **options: Any) -> Any:
    """Declare a setting of a network or of its training."""
    return setting(help, default, needs=needs, group=NETWORK, **options)


def calibrator_setting(default: str, needs: Need | None = CALIBRATED) -> Any:
    about = (
        "The model that corrects reports. paper is the paper's small neural network. "
        "tuned is this program's own design, which needs fewer examples with known answers."
    )
    return setting(about, default, choices=CALIBRATORS, needs=needs)


def repair_setting() -> Any:
    about = (
        "How to repair biased reports. With self, the correction looks only at the report. "
        "With conv, which is conversation calibration, it also looks at the previous message."
    )
    return setting(about, (), choices=["none", "self", "conv"])


def confidence_setting(default: float, needs: Need | None = None) -> Any:
    about = (
        "Bias each report by multiplying its distance from an even split by this factor, which the paper calls c. "
        "Reports are honest at 1, timid below 1, and overconfident above 1."
    )
    return setting(about, (default,), limits=(1e-6, 100), needs=needs)


def anchoring_setting(default: float, needs: Need) -> Any:
    about = "The anchoring λ of the bias, which pulls each report toward the previous message. 0 means no pull."
    return setting(about, (default,), limits=(-100, 100), needs=needs)


def maze_agents_setting() -> Any:
    return setting("The number of agents. The maze's cells are divided among them.", 2, limits=(1, 64))


def size_setting() -> Any:
    return setting("The number of cells along each side of a maze.", 6, limits=(3, 7), group=MAZES)


def wall_density_setting() -> Any:
    about = "The chance that each cell is made a wall. More walls are then added until only one solution is left."
    return setting(about, 0.3, limits=(0, 0.5), group=MAZES)


def seed_setting() -> Any:
    return setting("The random seed. Give several to average over them.", (0,), limits=SEEDS)


def device_setting() -> Any:
    about = "Where the networks run. auto means cuda if torch sees an NVIDIA GPU, and cpu otherwise."
    return setting(about, "cpu", choices=["auto", "cpu", "cuda", "mps"], group=FILES)


def models_setting(needs: Need | None = None) -> Any:
    about = "The folder in which trained networks are saved and reused. The default is models/ inside --out."
    return setting(about, "", needs=needs, group=FILES, metavar="FOLDER")


@dataclass(frozen=True, kw_only=True)
class Training:
    """The settings of learner.py. The maze and parity experiments add their own."""

    # These settings do not change a trained network, so a run with other values for them reuses the saved models.
    # Any setting that is not listed here, including one that you add, gives the models new names.
    NOT_TRAINING: ClassVar[set[str]] = {
        *("preset", "out", "models", "device", "model", "protocol", "rounds", "transcripts"),
        *("confidence", "anchoring", "round_to", "warp", "calibrate", "calibrator", "n_calibrate"),
        *("n_test", "test_mazes", "splits", "epsilon"),
    }

    out: str
    width: int = tuning("The width of the network: the length of each token's vector.", limits=(1, 4096))
    layers: int = tuning("The number of transformer blocks.", limits=(1, 64))
    heads: int = tuning("The number of attention heads in each block.", limits=(1, 64))
    steps: int = tuning("The number of training steps for each round's network.", limits=(1, 10**7))
    batch: int = tuning("The number of examples in each training step.", limits=(1, 65_536))
    rate: float = tuning("The peak learning rate.", limits=(1e-9, 1))
    n_train: int = tuning(
        "The number of mazes or parity problems in the training set. By default it grows with --steps and --batch.",
        0,
        limits=(0, 10**7),
    )
    optimizer: str = tuning(
        "The optimiser. The paper uses adamw, but muon needs fewer steps.", "muon", choices=["muon", "adamw"]
    )
    warm_up: int = tuning("For adamw: the number of steps until the learning rate peaks.", 0, ADAMW, limits=(0, 10**7))
    final_rate: float = tuning("For adamw: the learning rate at the end of training.", 0.0, ADAMW, limits=(0, 1))
    max_gradient: float = tuning("Clip the gradient to this norm. 0 turns clipping off.", 0.0, limits=(0, 1e6))
    weight_decay: float = tuning("The weight decay of the matrices and the embeddings.", 0.0, limits=(0, 1))
    position_rate: float = tuning("Train the position embeddings at this many times --rate.", 1.0, limits=(0, 100))
    favour_hard: bool = tuning(
        "Train more often on the examples that the previous round's network got wrong. "
        "Each of them then counts for less, so the expected loss stays the same.",
        False,
    )
    easy_chance: float = tuning(
        "With --favour-hard: roughly how often an easy example is picked, relative to the hardest.",
        0.05,
        limits=(1e-3, 10),
    )

    device: str = device_setting()
    models: str = models_setting(needs=TRAINED)

    @property
    def models_folder(self) -> Path:
        return Path(self.models or Path(self.out, "models"))

    def changes_to(self, preset: Self) -> list[str]:
        """List the flags of the network and its training whose values differ from the preset's."""
        names = [field.name for field in fields(self) if field.metadata.get("group") == NETWORK]
        return [flag(name) for name in names if getattr(self, name) != getattr(preset, name)]

    def with_training_set(self, sequences_each: int) -> Self:
        """Check the sizes, and work out n_train if it is 0. A maze or a world makes `sequences_each` sequences."""
        if self.width % self.heads:
            raise InputError(f"--width {self.width} cannot be split among the heads. Use a multiple of {self.heads}.")
        check_product(200_000_000, steps=self.steps, batch=self.batch)
        check_product(8_000_000, batch=self.batch, width=self.width, layers=self.layers)
        needed = math.ceil(self.steps * self.batch / sequences_each)
        return replace(self, n_train=self.n_train or min(needed, 2_000_000))


def check_product(limit: int, **sizes: int) -> None:
    """Refuse sizes that would take tens of gigabytes together."""
    if math.prod(sizes.values()) > limit:
        flags = " × ".join(f"{flag(name)} {size}" for name, size in sizes.items())
        raise InputError(f"{flags} is too much. Lower these flags until their product is at most {limit:,}.")


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def as_flags(settings: Any, preset: Any) -> list[str]:
    """Return the command-line words that turn this preset into these settings."""
    words = []
    for about in fields(settings):
        value = getattr(settings, about.name)
        need = about.metadata.get("needs")
        if not about.metadata or value == getattr(preset, about.name) or (need and not need.is_met(settings)):
            continue
        if isinstance(value, bool):
            words.append(flag(about.name if value else f"no_{about.name}"))
        elif isinstance(value, tuple):
            words += [flag(about.name), *map(str, value)]
        else:
            words += [flag(about.name), str(value)]
    return words


def processes() -> int:
    """How many processes torchrun has started, or 1."""
    return int(os.environ.get("WORLD_SIZE", 1)) if "LOCAL_RANK" in os.environ else 1


def is_first_process() -> bool:
    """Under torchrun, only the first process prints and writes."""
    return processes() == 1 or os.environ["RANK"] == "0"
