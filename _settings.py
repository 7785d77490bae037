"""Every setting, with its line of help and its limits; which command takes which; and the presets.

Only the standard library is imported at the top, so that --help and usage errors come at once.
"""

from __future__ import annotations

import argparse
import inspect
import math
import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    import numpy as np


def _flag(default: Any, text: str, kind: type = str, low: float = -math.inf, high: float = math.inf) -> Any:
    """A tuple as the default makes a flag that takes several values."""
    return field(default=default, metadata={"help": text, "kind": kind, "low": low, "high": high})


@dataclass(frozen=True)
class Settings:
    command: str = "maze"
    file: str = ""

    # The arms. Several values give several rows of one table.
    model: Sequence[str] = _flag(("gpt",), "who speaks")
    protocol: Sequence[str] = _flag(("prob",), "what a message is")
    calibrate: Sequence[str] = _flag((), "repair each report from itself (self), or also from the last message (conv)")
    confidence: Sequence[float] = _flag((0.3,), "the bias's c: 1 is honest, less is timid", float, 1e-6, 100)
    anchoring: Sequence[float] = _flag((0.5,), "the bias's lambda: the pull of the last message", float, -100, 100)
    round_to: Sequence[int] = _flag((), "also send honest reports rounded to this many decimals", int, 1, 8)
    calibrator: str = _flag(
        "mlp", "mlp is ours; plain is the paper's; exact, for the parity oracle, is a conditional mean"
    )

    # The game
    rounds: int = _flag(4, "messages in a conversation", int, 1, 64)
    agents: int = _flag(2, "agents among whom the world is dealt", int, 1, 64)
    size: int = _flag(6, "a maze's side", int, 3, 7)
    wall_density: float = _flag(0.3, "a cell's chance of starting as a wall", float, 0, 0.5)
    test_mazes: str = _flag("", "play the mazes in this file")
    splits: int = _flag(200, "deals of the cells that the scored mazes share, when the oracle plays", int, 1, 100_000)
    alphas: Sequence[float] = _flag((), "the weights, one a bit (default: halving ones that sum to 0.49)", float)
    bits: int = _flag(30, "bits in a world, if --alphas is not given", int, 1, 64)
    epsilon: float = _flag(0.001, "parity: the excess loss to get below; warmup: App. B's margin", float, 1e-300, 1)
    warp: bool = _flag(False, "also bend biased reports by arcsinh, which is invertible but not affine", bool)
    n_train: int = _flag(0, "mazes or examples to train on (default: enough to see each once)", int, 1, 20_000_000)
    n_calibrate: int = _flag(4000, "mazes or examples to fit the calibrators on", int, 1, 1_000_000)
    n_test: int = _flag(5000, "mazes or examples to score", int, 1, 1_000_000)

    # The GPT
    encoding: str = _flag("fast", "fast reads a maze once for all its steps; text is the paper's (and sets size 4)")
    labels: str = _flag("exact", "train on p* itself, or on labels drawn from it as the paper does")
    digits: int = _flag(4, "decimals of a probability in a text message", int, 1, 8)
    width: int = _flag(32, "the GPT's width", int, 1, 4096)
    layers: int = _flag(4, "the GPT's blocks", int, 1, 64)
    heads: int = _flag(4, "attention heads", int, 1, 64)
    steps: int = _flag(800, "training steps a round", int, 1, 10_000_000)
    batch: int = _flag(64, "sequences a step", int, 1, 65_536)
    rate: float = _flag(0.025, "the peak learning rate", float, 1e-9, 1)
    optimizer: str = _flag("muon", "muon, or the paper's adamw with cosine decay")
    device: str = _flag("auto", "where the GPTs run: auto takes the best one present")

    # Chat models
    base_url: str = _flag("", "the server, with its /v1 (default: $OPENAI_BASE_URL, or else OpenAI)")
    rollouts: int = _flag(10, "attempts at each scored maze", int, 1, 1000)
    samples: int = _flag(10, "replies behind one message of the sampled protocol", int, 1, 1000)
    attempts: int = _flag(5, "tries for a readable reply", int, 1, 100)
    temperature: float = _flag(1.0, "the sampling temperature", float, 0, 2)
    reasoning_effort: str = _flag("low", "sent if the server takes it; '' sends none")
    max_tokens: int = _flag(2048, "the longest reply, reasoning included", int, 1, 1_000_000)
    structured: bool = _flag(False, "hold replies to a JSON schema, which helps small models", bool)
    workers: int = _flag(16, "requests at a time", int, 1, 512)
    timeout: float = _flag(300, "seconds that one request may take", float, 0.01, 86_400)
    max_calls: int | None = _flag(None, "stop after sending this many requests", int, 0)
    dry_run: bool = _flag(False, "print a prompt and the most calls that the run can make; send nothing", bool)

    # Transcripts, and one conversation
    transcripts: bool = _flag(False, "also write each arm's conversations as a transcript file", bool)
    apply: str = _flag("", "do not fit: apply the calibrators in this file")
    folds: int = _flag(5, "parts of the cross-validation", int, 2, 100)
    maze: int | None = _flag(None, "which scored maze, from 1", int, 1)
    step: int | None = _flag(None, "which move of its solution, from 1 (default: the most telling)", int, 1)
    case: str = _flag("any", "find a step where probabilities beat actions (gap), or calibration helps (rescue)")

    preset: str = _flag("laptop", "a set of sizes, each of which its own flag overrides")
    seed: int = _flag(0, "of all the randomness", int, 0, 2**31)
    out: str = _flag("", "the folder for results, and for all that is kept between runs")
    models: str = _flag("", "the folder of kept models (default: OUT/models; a sweep without --out uses maze's)")

    @property
    def model_folder(self) -> Path:
        return Path(self.models or Path(self.out, "models"))

    @property
    def one_pass(self) -> int:
        """The mazes or examples that last a round's training. In text, each move of a maze is a sequence."""
        return math.ceil(self.steps * self.batch / (2 * self.size - 2 if self.encoding == "text" else 1))

    def pick(self, names: str) -> dict[str, Any]:
        return {name: getattr(self, name) for name in names.split()}

    def config(self) -> dict[str, Any]:
        """Every setting of this command, for results.json."""
        return self.pick(f"command {FLAGS[self.command]}")

    def rng(self, purpose: str, number: int = 0) -> np.random.Generator:
        """An independent stream for each purpose: training, calibrating and scoring never share draws."""
        import numpy as np

        return np.random.default_rng([self.seed, zlib.crc32(purpose.encode()), number])


_GPT = "n_train width layers heads steps batch rate optimizer digits device models"
_GAME = "rounds agents calibrator n_calibrate n_test preset seed out"
_MAZE = f"calibrate confidence anchoring round_to size wall_density test_mazes encoding {_GAME} {_GPT}"
FLAGS = {
    "maze": f"model protocol {_MAZE} splits transcripts",
    "sweep": _MAZE,
    "parity": f"model protocol calibrate confidence anchoring warp alphas bits epsilon labels {_GAME} {_GPT}",
    "warmup": "epsilon out",
    "llm": f"model base_url protocol calibrate size wall_density test_mazes {_GAME} rollouts samples attempts "
    "temperature reasoning_effort max_tokens structured digits workers timeout max_calls dry_run",
    "calibrate": "file apply folds calibrator seed out",
    "show": "maze step case test_mazes device out",
    "plot": "out",
    "claims": "preset seed device out",
}

_CHOICES: dict[str | tuple[str, str], str] = {
    "model": "gpt oracle",
    ("llm", "model"): "",
    "protocol": "prob action",
    ("parity", "protocol"): "prob action history",
    ("llm", "protocol"): "action prob sampled full solo",
    "calibrate": "none self conv",
    ("llm", "calibrate"): "none self conv rare",
    "calibrator": "mlp plain",
    ("parity", "calibrator"): "exact mlp plain",
    "encoding": "fast text",
    "labels": "exact sampled",
    "optimizer": "muon adamw",
    "device": "auto cpu cuda mps",
    "case": "any gap rescue",
    "preset": "laptop paper smoke",
    ("maze", "preset"): "laptop quick best paper smoke",
    ("sweep", "preset"): "laptop quick best paper smoke",
}

_DEFAULTS: dict[str, dict[str, Any]] = {
    "sweep": dict(calibrate=("self", "conv"), confidence=(0.3, 0.6, 1.0, 2.0), anchoring=(0.0, 0.25, 0.5))
    | dict(round_to=(1, 2, 3, 4), n_calibrate=2000, n_test=2000),
    "parity": dict(model=("oracle",), confidence=(1.0,), anchoring=(0.0,), calibrator="exact", rounds=0)
    | dict(n_calibrate=100_000, n_test=20_000, digits=2, layers=2, heads=2, steps=500, batch=256, rate=0.01),
    "warmup": dict(epsilon=0.05),
    "llm": dict(model=(), n_calibrate=100, n_test=30, digits=2),
    "show": dict(out="runs/maze"),
    "plot": dict(out="runs/maze"),
}

_PAPER = dict(width=240, layers=4, heads=6, batch=1024, rate=1e-4, optimizer="adamw", digits=4, calibrator="plain")
_SMOKE = dict(width=16, layers=2, steps=20, batch=32, n_calibrate=100, n_test=100)
_PRESETS: dict[tuple[str, str], dict[str, Any]] = {
    ("maze", "quick"): dict(steps=220, rate=0.03),
    ("maze", "best"): dict(width=48, layers=6, steps=4000, rate=0.012),
    # 2,000,000 steps of 10.46 a maze, split 90/10
    ("maze", "paper"): _PAPER | dict(encoding="text", steps=50_000, n_train=172_000, n_test=19_000),
    ("maze", "smoke"): _SMOKE | dict(splits=5),
    ("parity", "paper"): _PAPER | dict(model=("gpt",), labels="sampled", steps=2000, n_train=1_800_000, n_test=200_000),
    ("parity", "smoke"): _SMOKE,
    ("llm", "paper"): dict(calibrator="plain"),
    ("llm", "smoke"): dict(size=3, rounds=2, n_calibrate=4, n_test=2, rollouts=1, samples=2),
}
# Text learns slowly: in a laptop's minutes it manages small mazes only.
_SMALL_TEXT = dict(size=4, layers=2, heads=2, steps=500, batch=128, rate=0.01, digits=1, n_calibrate=1000, n_test=2000)


def settings(command: str, **given: Any) -> Settings:
    """The command's defaults, then its preset, then what was given."""
    preset = given.get("preset", "laptop")
    values = {"out": f"runs/{command}"} | _DEFAULTS.get(command, {})
    values |= {"models": "runs/maze/models"} if command == "sweep" and "out" not in given else {}
    values |= _SMALL_TEXT if given.get("encoding") == "text" and preset != "paper" else {}
    values |= _PRESETS.get(("maze" if command == "sweep" else command, preset), {})
    s = Settings(command, **values | given)  # type: ignore[arg-type]
    if command == "parity":
        if s.alphas and given.get("bits", len(s.alphas)) != len(s.alphas):
            raise ValueError(f"--bits {s.bits} does not match the {len(s.alphas)} weights of --alphas: leave it out")
        bits = len(s.alphas) or s.bits
        s = replace(s, bits=bits, rounds=s.rounds or (bits if bits <= 12 else 5))
    s = replace(s, n_train=s.n_train or min(s.one_pass, 2_000_000))
    _check(s)
    return s


def _check(s: Settings) -> None:
    if s.width % s.heads:
        raise ValueError(f"--width {s.width} cannot be split among --heads {s.heads}: use a multiple of {s.heads}")
    if s.steps * s.batch > 200_000_000:
        raise ValueError(f"--steps {s.steps} of --batch {s.batch} is too much: keep the product within 200,000,000")
    if set(s.calibrate) - {"none"} and not {"prob", "sampled"} & set(s.protocol):
        raise ValueError(f"--calibrate needs probabilities, not {s.protocol[0]} messages: add --protocol prob")
    if s.command == "maze" and "oracle" in s.model:
        if s.size > 4:
            raise ValueError(f"the oracle cannot list all mazes of --size {s.size}: use --size 3 or 4")
        if "gpt" not in s.model and (set(s.calibrate) - {"none"} or s.round_to):
            raise ValueError("the maze oracle plays honest arms only: add --model gpt, or drop --calibrate, --round-to")
    if s.warp and (set(s.confidence), set(s.anchoring)) == ({1}, {0}):
        raise ValueError("--warp bends biased reports, and there are none: add --confidence or --anchoring")
    if s.command == "llm" and len(s.model) != 1:
        raise ValueError("give one --model: the name by which the server knows it")


def is_first_process() -> bool:
    """Under torchrun every process has the same results, and the first alone writes them."""
    return os.environ.get("RANK", "0") == "0"


_METAVARS = dict(test_mazes="FILE", apply="FILE", out="DIR", models="DIR", base_url="URL", model="NAME")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ValueError(f"{message} (see {self.prog} --help)")


def parse(argv: Sequence[str] | None, description: str, commands: dict[str, str]) -> Settings:
    parser = _Parser(description=description, allow_abbrev=False)
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    about = {f.name: f.metadata for f in fields(Settings)}
    for command, text in commands.items():
        sub = subparsers.add_parser(
            command, help=text.splitlines()[0], description=inspect.cleandoc(text), allow_abbrev=False
        )
        sub.formatter_class = argparse.RawDescriptionHelpFormatter
        defaults = replace(Settings(out=f"runs/{command}"), **_DEFAULTS.get(command, {}))
        for name in FLAGS[command].split():
            if name == "file":
                sub.add_argument(name, help="a transcript file: CSV or JSON Lines")
            else:
                choices = _CHOICES.get((command, name), _CHOICES.get(name, "")).split()
                _add_flag(sub, name, getattr(defaults, name), choices, dict(about[name]))
    namespace, unknown = parser.parse_known_args(argv)
    if unknown:
        subparsers.choices[namespace.command].error(f"unrecognized arguments: {' '.join(unknown)}")
    given = vars(namespace)
    repeatable = [name for name, value in given.items() if isinstance(value, list) and name != "alphas"]
    given |= {name: tuple(dict.fromkeys(given[name])) for name in repeatable}
    s = settings(**given)
    bias_is_idle = "prob" not in s.protocol or (s.command == "maze" and "gpt" not in s.model)
    if bias_is_idle and (set(given.get("confidence", ())) - {1} or set(given.get("anchoring", ())) - {0}):
        raise ValueError("no arm here can be biased: that needs --protocol prob, and on mazes --model gpt")
    return s


def _add_flag(
    parser: argparse.ArgumentParser, name: str, default: Any, choices: list[str], about: dict[str, Any]
) -> None:
    def convert(text: str) -> Any:
        value, low, high = about["kind"](text), about["low"], about["high"]
        if about["kind"] is not str and not low <= value <= high:
            limits = f"from {low:,} to {high:,}" if math.isfinite(high) else f"{low:,} or more"
            raise argparse.ArgumentTypeError(f"{text} is out of range: use a number {limits}")
        return value

    convert.__name__ = about["kind"].__name__  # argparse names it in its errors
    several = isinstance(default, tuple)
    shown = " ".join(map(str, default)) if several else default
    text = f"{about['help']} (default: {shown})" if shown else about["help"]
    how: dict[str, Any] = {"type": convert, "choices": choices or None, "nargs": "+" if several else None}
    how["metavar"] = None if choices else {int: "N", float: "X"}.get(about["kind"], _METAVARS.get(name, "TEXT"))
    how = {"action": "store_true"} if about["kind"] is bool else how
    parser.add_argument(f"--{name.replace('_', '-')}", default=argparse.SUPPRESS, help=text, **how)
