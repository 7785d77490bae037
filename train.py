"""The experiments of "Narrowing the Collaboration Gap, Probably", one command each.
Start with: python train.py maze --protocol prob --calibrate conv
"""

# This file holds the commands and their flags. The experiments are in experiments/: start with mazes.py.
# Each command imports its own script, so that --help and usage errors do not wait for NumPy or torch.

from __future__ import annotations

import argparse
import contextlib
import inspect
import io
import logging
import math
import os
import re
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import report
from experiments import configs, folders, idle_flags, output
from report import InputError

# The commands


def _maze(args: Namespace) -> None:
    """Section 5.1: train a network for each round, and score honest, biased and calibrated talk about mazes.

    maze --protocol prob --calibrate conv                                  the main result, on our fast grid network
    maze --protocol prob --calibrate conv --preset faithful                the same on the paper's GPT
    maze --protocol prob action --calibrate self conv --anchoring 0 0.5    Figures 4 and 5

    Trained rounds are saved in --out, so another bias needs no training, and a stopped run goes on.
    """
    from experiments import mazes

    _experiment(args, mazes.run, mazes.describe)


def _parity(args: Namespace) -> None:
    """Sections 3 and 4: chained parity, measured beside the theorems.

    parity --alphas 0.2 0.15 0.1 --protocol prob action        Theorems 3.2 and 3.3
    parity --model oracle gpt --protocol prob action           Figure 3
    """
    from experiments import chained_parity

    _experiment(args, chained_parity.run, chained_parity.describe)


def _warmup(args: Namespace) -> None:
    """Appendix B: two bits, where an action says nothing and a probability says all."""
    from experiments import theorems

    _experiment(args, theorems.run_warm_up, theorems.describe_warm_up)


def _llm(args: Namespace) -> None:
    """Section 5.2: mazes with a chat model, on any OpenAI-compatible server.

    llm --model MODEL --base-url URL --protocol prob --calibrate conv rare --dry-run
    llm --model ALICE BOB --base-url URL --protocol prob action solo      two unlike models

    The key is read from OPENAI_API_KEY. Replies are cached in --out, so a stopped run goes on.
    """
    import calibrate
    import llm
    from experiments import chat_cost, chat_models

    with _as_input_errors(args, llm.ChatError, calibrate.FileError):
        args.base_url = llm.resolve_url(args.base_url)
        if args.dry_run:
            print(chat_cost.dry_run(args))
            return
        try:
            _experiment(args, chat_models.run, chat_models.describe)
        except llm.CallLimit as stop:
            output.say(str(stop))
            raise SystemExit(3) from None


def _calibrate(args: Namespace) -> None:
    """Measure and repair the bias in your own transcripts.

    calibrate examples/conversations.csv
    calibrate NEW.csv --extend runs/calibrate/deploy.json        fit the next round, on a log made with that file
    calibrate OTHER.csv --apply runs/calibrate/calibrators.json

    The columns are conversation, round, label, and p_<action> for each action.
    """
    import calibrate
    import transcripts
    from experiments import deployment, own_data, own_data_report

    if Path(args.file).is_file():  # a pipe can be read only once
        args.file_sha256 = folders.digest(Path(args.file))  # a new log under an old name is another experiment
    with _as_input_errors(args, transcripts.FileError, calibrate.FileError):
        try:
            _experiment(args, own_data.run, own_data_report.describe)
        except deployment.UsedAlready as nothing_new:
            print(report.printable(str(nothing_new)))


def _show(args: Namespace) -> None:
    """Figure 12: one conversation of the finished maze or llm run in --out."""
    import calibrate
    import llm
    from experiments import one_conversation

    run = _stored_flags(args.out, ["maze", "sweep", "llm"], args.device)
    run.test_mazes = args.test_mazes or run.test_mazes
    with _as_input_errors(run, llm.ChatError, calibrate.FileError):
        one_conversation.show(args, run)


def _sweep(args: Namespace) -> None:
    """Map where bias and rounding hurt the maze agents, and what each calibration wins back."""
    from experiments import sweep

    _experiment(args, sweep.run, sweep.describe)


def _claims(args: Namespace) -> None:
    """Check every result of the paper that needs no chat model."""
    from experiments import claims

    shared = ["--seed", *map(str, args.seed), "--protocol", "prob", "action", f"--preset={args.preset}"]
    shared += [f"--device={args.device}", f"--out={args.out}", f"--models={args.models}"]
    parity_args = _parse(["parity", *shared, "--model", "gpt"])
    maze_args = _parse(["maze", *shared, f"--calibrator={args.calibrator}"])
    _experiment(args, lambda args: claims.run(parity_args, maze_args), claims.describe)


def _plot(args: Namespace) -> None:
    """Draw the figures again from the results.json in --out."""
    results = report.load(args.out)
    if results["config"]["command"] != "claims" and output.can_draw():
        from experiments import figures

        for path in figures.draw(args.out, results):
            output.say(f"Drew {path}.")


def _experiment(
    args: Namespace, run: Callable[[Namespace], dict[str, Any]], describe: Callable[[Namespace, dict[str, Any]], str]
) -> None:
    start = time.monotonic()
    folders.prepare(args.out)
    with _devices(args):
        results = {"config": configs.of(args), **run(args)}
    if output.is_first_process():
        path = folders.save_results(Path(args.out), results)
        print(describe(args, results), flush=True)
        _plot(args)
        output.say(f"Wrote {path} after {report.duration(time.monotonic() - start)}.")


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status. Bad input gets one line, and a bug gets its traceback."""
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):  # files and pipes get UTF-8, and a poor console shows "?"
            stream.reconfigure(encoding=stream.encoding if stream.isatty() else "utf-8", errors="replace")
    try:
        args = _parse(argv)
        for warning in idle_flags.warnings(args, sys.argv[1:] if argv is None else argv):
            output.say(warning)
        command, _ = _COMMANDS[args.command]
        command(args)
    except (InputError, OSError, MemoryError) as error:
        print(f"error: {report.printable(_explained(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from what was saved.", file=sys.stderr)
        return 130
    except SystemExit as stop:
        return int(stop.code or 0)
    return 0


def load_agents(folder: str | Path, protocol: str = "prob", device: str = "auto") -> list[Callable[[Any, Any], Any]]:
    """The honest speakers of a finished maze run, one for each round, for collabgap.converse. Nothing is trained.

    They take maze.views() of that run's size. Of several seeds, the first is loaded. `device` is as for --device.
    """
    from experiments import maze_networks

    run = _stored_flags(str(folder), ["maze", "sweep"], str(device))
    return maze_networks.learner(run, run.seed[0]).load(protocol, run.rounds)


# The flags


class _Default:
    """A flag's default, and the value that each preset gives it in its place. A flag that is typed beats both.

    `text` is for --encoding text at the presets that were made for the grid network: small mazes and a small GPT.
    """

    def __init__(self, value: Any, **presets: Any) -> None:
        self.value = value
        self.presets = presets

    def under(self, presets: Sequence[str]) -> Any:
        for preset in presets:
            if preset in self.presets:
                return self.presets[preset]
        return self.value

    def __str__(self) -> str:
        names = {"text": "with --encoding text"}
        others = ", ".join(f"{names.get(name, name)} {_shown(value)}" for name, value in self.presets.items())
        return f"{_shown(self.value)}; {others}" if others else _shown(self.value)


# fmt: off
def _maze_flags(add: Any) -> None:
    add("--model", nargs="+", choices=["gpt", "oracle"], default=["gpt"],
        help="who speaks: gpt is the trained network that --encoding names, and oracle the exact Bayes agent")
    add("--protocol", nargs="+", choices=["prob", "action"], default=["prob"], help="what a message is")
    _repair_flags(add, ["none", "self", "conv"], default=[])
    _bias_flags(add, confidence=[0.3], anchoring=[0.5])
    _rounding_flag(add, default=[])
    _trained_maze_flags(add, n_calibrate=4000, n_test=5000)
    add("--splits", type=_int(1, 100_000), default=_Default(200, smoke=5),
        help="deals of the cells that the scored mazes share, when the oracle plays")
    add("--transcripts", action="store_true", help="also write each arm's conversations as a transcript file")
    _run_flags(add, "runs/maze", ["laptop", "quick", "best", "faithful", "paper", "smoke"])


def _sweep_flags(add: Any) -> None:
    _repair_flags(add, ["none", "self", "conv"], default=["self", "conv"])
    _bias_flags(add, confidence=[0.3, 0.5, 0.7, 0.9, 0.99, 1.0, 2.0], anchoring=[0.0, 0.5])
    _rounding_flag(add, default=[1, 2, 3])
    _trained_maze_flags(add, n_calibrate=2000, n_test=2000)
    _run_flags(add, "runs/sweep", ["laptop", "quick", "best", "faithful", "paper", "smoke"])


def _trained_maze_flags(add: Any, n_calibrate: int, n_test: int) -> None:
    _calibrator_flag(add, default="paper")
    add("--rounds", type=_int(1, 64), default=4, help="messages in a conversation")
    _world_flags(add, size=_Default(6, text=4))
    # The paper has 2,000,000 steps, of which a maze has 10.46, and splits them 90/10.
    add("--n-train", type=_int(1, 20_000_000), default=_Default(0, paper=172_000),
        help="mazes to train on; 0 is enough to see each once")
    add("--n-calibrate", type=_int(1, 10**6), default=_Default(n_calibrate, text=1000, smoke=100),
        help="mazes to fit the calibrators on")
    add("--n-test", type=_int(1, 10**6), default=_Default(n_test, paper=19_000, text=2000, smoke=100),
        help="mazes to score")

    add("--encoding", choices=["fast", "text"], default=_Default("fast", faithful="text", paper="text"),
        help="text: the paper's GPT reads characters; fast: our grid network reads a maze once for all its steps")
    add("--width", type=_int(1, 4096), default=_Default(32, best=48, paper=240, smoke=16), help="the network's width")
    add("--layers", type=_int(1, 64), default=_Default(4, best=6, text=2, smoke=2), help="the network's blocks")
    add("--heads", type=_int(1, 64), default=_Default(4, faithful=2, paper=6, text=2), help="attention heads")
    add("--steps", type=_int(1, 10**7), help="training steps a round",
        default=_Default(800, quick=220, best=4000, faithful=3200, paper=50_000, text=500, smoke=20))
    add("--batch", type=_int(1, 65_536), default=_Default(64, paper=1024, text=128, smoke=32), help="sequences a step")
    add("--rate", type=_float(1e-9, 1), help="the peak learning rate",
        default=_Default(0.025, quick=0.03, best=0.012, faithful=0.008, paper=1e-4, text=0.01))
    add("--favour-hard", action=argparse.BooleanOptionalAction, default=_Default(True, paper=False),
        help="ours: train more often on steps where the partner was wrong, with weights that keep the loss unbiased")
    add("--easy-chance", type=_float(1e-3, 10), default=_Default(0.05, faithful=0.02),
        help="ours: with --favour-hard, how often an easy step is drawn, where a hard one has about 1")
    add("--max-gradient", type=_float(0, 1e6), default=_Default(0.0, faithful=0.3),
        help="ours: clip the gradient to this norm; 0 clips none")
    add("--weight-decay", type=_float(0, 1), default=_Default(0.0, faithful=0.1),
        help="ours: extra weight decay of the blocks' matrices")
    add("--position-rate", type=_float(0, 100), default=_Default(1.0, faithful=3.0),
        help="ours: the positions' embeddings learn at this many times --rate")
    _training_flags(add)

    add("--digits", type=_int(1, 8), default=_Default(4, faithful=2, text=1), help="GPT: decimals of a probability")
    add("--expansion", type=_int(1, 16), default=_Default(4, faithful=1), help="GPT: its MLP's width, over --width")
    add("--embedding-scale", type=_float(1e-3, 10), default=0.3, help="GPT: the embeddings' size at the start")
    add("--walker", choices=["symbol", "coordinates"], default="symbol",
        help="GPT: the walker is an @ in the grid, as in the paper, or two digits, as in collabgap 1.0")
    add("--message-floor", type=_float(1e-9, 1), default=0.02,
        help="grid network: it reads log(message + this), so that far smaller differences do not count")


def _parity_flags(add: Any) -> None:
    add("--model", nargs="+", choices=["gpt", "oracle"], default=_Default(["oracle"], paper=["gpt"]), help="who speaks")
    add("--protocol", nargs="+", choices=["prob", "action", "history"], default=["prob"], help="what a message is")
    _repair_flags(add, ["none", "self", "conv"], default=[])
    _bias_flags(add, confidence=[1.0], anchoring=[0.0])
    add("--warp", action="store_true", help="also bend biased reports by arcsinh, which is invertible but not affine")
    add("--calibrator", choices=["exact", *_CALIBRATORS], default=_Default("exact", paper="paper"),
        help=f"exact is the oracle's conditional mean, and means tuned for a GPT; {_CALIBRATOR_HELP}")

    add("--alphas", nargs="+", type=_float(-math.inf, math.inf), default=[],
        help="the weights, one a bit; by default they halve, and sum to 0.49")
    add("--bits", type=_int(1, 64), default=_Default(30), help="bits in a world, if --alphas is not given")
    add("--epsilon", type=_float(1e-300, 1), default=0.001, help="the excess loss to get below")
    add("--rounds", type=_int(1, 64), default=0, help="messages in a conversation; 0 is one a bit, or 5 past 12 bits")
    add("--agents", type=_int(1, 64), default=2, help="agents among whom the bits are dealt")
    add("--n-train", type=_int(1, 20_000_000), default=_Default(0, paper=1_800_000),
        help="worlds to train on; 0 is enough to see each once")
    add("--n-calibrate", type=_int(1, 10**6), default=_Default(100_000, smoke=100), help="worlds to fit calibrators on")
    add("--n-test", type=_int(1, 10**6), default=_Default(20_000, paper=200_000, smoke=100), help="worlds to score")

    add("--labels", choices=["exact", "sampled"], default=_Default("exact", paper="sampled"),
        help="train on p* itself, or on labels drawn from it as the paper does")
    add("--digits", type=_int(1, 8), default=_Default(2, paper=4), help="decimals of the probability in a message")
    add("--width", type=_int(1, 4096), default=_Default(32, paper=240, smoke=16), help="the GPT's width")
    add("--layers", type=_int(1, 64), default=_Default(2, paper=4), help="the GPT's blocks")
    add("--heads", type=_int(1, 64), default=_Default(2, paper=6), help="attention heads")
    add("--steps", type=_int(1, 10**7), default=_Default(500, paper=2000, smoke=20), help="training steps a round")
    add("--batch", type=_int(1, 65_536), default=_Default(256, paper=1024, smoke=32), help="sequences a step")
    add("--rate", type=_float(1e-9, 1), default=_Default(0.01, paper=1e-4), help="the peak learning rate")
    _training_flags(add)
    _run_flags(add, "runs/parity", ["laptop", "faithful", "paper", "smoke"])


def _warmup_flags(add: Any) -> None:
    add("--epsilon", type=_float(1e-300, 1), default=0.05, help="App. B's margin")
    add("--out", metavar="DIR", default="runs/warmup", help="the folder for results")


def _llm_flags(add: Any) -> None:
    add("--model", nargs="+", metavar="NAME", default=[],
        help="the name by which the server knows the model; or two names, Alice's and Bob's")
    add("--base-url", metavar="URL", default="", help="the server, with its /v1; else $OPENAI_BASE_URL, or OpenAI")
    add("--protocol", nargs="+", choices=["action", "prob", "sampled", "full", "solo"], default=["prob"],
        help="what a message is")
    _repair_flags(add, ["none", "self", "conv", "rare"], default=[])
    _calibrator_flag(add, default=_Default("tuned", paper="paper"))
    add("--rounds", type=_int(1, 64), default=_Default(4, smoke=2), help="messages in a conversation")
    _world_flags(add, size=_Default(6, smoke=3))
    add("--n-calibrate", type=_int(1, 10**6), default=_Default(100, smoke=4), help="mazes to fit the calibrators on")
    add("--n-test", type=_int(1, 10**6), default=_Default(30, smoke=2), help="mazes to score")
    add("--rollouts", type=_int(1, 1000), default=_Default(10, smoke=1), help="attempts at each scored maze")
    add("--samples", type=_int(1, 1000), default=_Default(10, smoke=2), help="replies behind one sampled message")
    add("--digits", type=_int(1, 8), default=2, help="decimals of a probability in a prompt")

    add("--attempts", type=_int(1, 100), default=5, help="tries for a readable reply")
    add("--temperature", type=_float(0, 2), default=1.0, help="the sampling temperature")
    add("--reasoning-effort", metavar="TEXT", default="low", help="how long the model thinks; '' sends none")
    add("--max-tokens", type=_int(1, 10**6), default=2048, help="the longest reply, reasoning included")
    add("--structured", action="store_true", help="hold replies to a JSON schema, which helps small models")
    add("--workers", type=_int(1, 512), default=16, help="requests at a time")
    add("--timeout", type=_float(0.01, 86_400), default=300, help="seconds that one request may take")
    add("--max-calls", type=_int(0, math.inf), help="stop after sending this many requests")
    add("--dry-run", action="store_true", help="print a prompt, and the calls and tokens that remain; send nothing")
    _run_flags(add, "runs/llm", ["laptop", "paper", "smoke"])


def _calibrate_flags(add: Any) -> None:
    add("file", help="a transcript file: CSV or JSON Lines")
    add("--group", metavar="COLUMN", default="",
        help="rows that share this column's value, such as a question, stay together in folds and intervals")
    add("--skip-bad-rows", action="store_true", help="go on without bad rows, and their conversations' later rounds")
    add("--extend", metavar="FILE", default="", help="keep the deployed calibrators in this file, and fit the next")
    add("--apply", metavar="FILE", default="", help="do not fit: apply the calibrators in this file")
    add("--folds", type=_int(2, 100), default=5, help="parts of the cross-validation")
    _calibrator_flag(add, default="tuned")
    add("--seed", type=_int(0, 2**31), default=0, help="of all the randomness")
    add("--out", metavar="DIR", default="runs/calibrate", help="the folder for results and calibrators")


def _show_flags(add: Any) -> None:
    add("--maze", type=_int(1, math.inf), help="which scored maze, from 1")
    add("--step", type=_int(1, math.inf),
        help="which move of its solution, from 1; by default the one that the talk changes most")
    add("--case", choices=["any", "gap", "rescue"], default="any",
        help="find a step where probabilities beat actions (gap), or calibration helps (rescue)")
    add("--test-mazes", metavar="FILE", default="", help="play the mazes in this file")
    _device_flag(add)
    _plot_flags(add)


def _claims_flags(add: Any) -> None:
    _calibrator_flag(add, default="paper")
    _device_flag(add)
    _models_flag(add)
    _run_flags(add, "runs/claims", ["laptop", "faithful", "paper", "smoke"])


def _plot_flags(add: Any) -> None:
    add("--out", metavar="DIR", default="runs/maze", help="the folder of the finished run")


# Flags that several commands share

_CALIBRATORS = ["paper", "tuned", "plain", "mlp"]
_CALIBRATOR_HELP = "paper is the paper's MLP, and tuned is ours (plain and mlp are older names for these two)"


def _repair_flags(add: Any, choices: list[str], default: list[str]) -> None:
    add("--calibrate", nargs="+", choices=choices, default=default,
        help="repair each report from itself (self), or also from the previous message (conv)")


def _calibrator_flag(add: Any, default: str | _Default) -> None:
    add("--calibrator", choices=_CALIBRATORS, default=default, help=_CALIBRATOR_HELP)


def _bias_flags(add: Any, confidence: list[float], anchoring: list[float]) -> None:
    add("--confidence", nargs="+", type=_float(1e-6, 100), default=_Default(confidence),
        help="the bias's c: 1 is honest, less is timid")
    add("--anchoring", nargs="+", type=_float(-100, 100), default=_Default(anchoring),
        help="the bias's lambda: the pull of the previous message")


def _rounding_flag(add: Any, default: list[int]) -> None:
    add("--round-to", nargs="+", type=_int(1, 8), default=default,
        help="also send honest reports rounded to this many decimals")


def _world_flags(add: Any, size: _Default) -> None:
    add("--agents", type=_int(1, 64), default=2, help="agents among whom the cells are dealt")
    add("--size", type=_int(3, 7), default=size, help="a maze's side")
    add("--wall-density", type=_float(0, 0.5), default=0.3, help="a cell's chance of starting as a wall")
    add("--test-mazes", metavar="FILE", default="", help="score the mazes in this file")


def _training_flags(add: Any) -> None:
    add("--optimizer", choices=["muon", "adamw"], default=_Default("muon", paper="adamw"),
        help="muon is ours; adamw with cosine decay is the paper's")
    add("--warm-up", type=_int(0, 10**7), default=_Default(0, paper=100), help="adamw: steps until the peak rate")
    add("--final-rate", type=_float(0, 1), default=_Default(0.0, paper=1e-5), help="adamw: the rate at the end")
    _device_flag(add)
    _models_flag(add)


def _device_flag(add: Any) -> None:
    add("--device", choices=["auto", "cpu", "cuda", "mps"], default="auto",
        help="where the networks run: auto takes the best one that works")


def _models_flag(add: Any) -> None:
    add("--models", metavar="DIR", default="",
        help="the folder of saved models; by default OUT/models, and maze's for a sweep without --out")


def _run_flags(add: Any, out: str, presets: list[str]) -> None:
    add("--preset", choices=presets, default="laptop", help="a set of defaults, shown beside each flag that it changes")
    add("--seed", nargs="+", type=_int(0, 2**31), default=[0], help="of all the randomness; several give means")
    add("--out", metavar="DIR", default=_Default(out), help="the folder for results, models and replies")
# fmt: on


_COMMANDS = {
    "maze": (_maze, _maze_flags),
    "parity": (_parity, _parity_flags),
    "warmup": (_warmup, _warmup_flags),
    "llm": (_llm, _llm_flags),
    "calibrate": (_calibrate, _calibrate_flags),
    "show": (_show, _show_flags),
    "sweep": (_sweep, _sweep_flags),
    "claims": (_claims, _claims_flags),
    "plot": (_plot, _plot_flags),
}


# Parsing and checking


def _parse(argv: Sequence[str] | None) -> Namespace:
    args, unknown = _parser().parse_known_args(argv)
    if unknown:
        raise InputError(f"unrecognized arguments: {' '.join(unknown)} (see {args.command} --help)")
    typed = _fill_in_defaults(args)
    if args.command == "sweep" and "out" not in typed:
        args.models = args.models or "runs/maze/models"
    if args.command == "parity":
        _complete_parity(args, typed)
    if "steps" in args:
        _complete_training(args)
    if "protocol" in args:
        _check_arms(args, typed)
    if args.command == "calibrate" and args.apply and args.extend:
        raise InputError("--apply fits nothing, and --extend fits a round: give one of them")
    return args


def _parser() -> ArgumentParser:
    parser = _Parser(description=__doc__, allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (command, add_flags) in _COMMANDS.items():
        text = inspect.getdoc(command) or name
        summary = text.splitlines()[0]
        flags = commands.add_parser(name, help=summary, description=text, formatter_class=_Help, allow_abbrev=False)
        add_flags(flags.add_argument)
    commands.choices["sweep"].set_defaults(model=["gpt"], protocol=["prob"], transcripts=False)
    return parser


def _fill_in_defaults(args: Namespace) -> set[str]:
    """Replace each _Default by its value under the chosen preset. Returns the names of all the other flags."""
    presets = [getattr(args, "preset", "laptop")]
    if getattr(args, "encoding", None) == "text" and presets[0] not in ("faithful", "paper"):
        presets.append("text")
    typed = set()
    for name, value in vars(args).items():
        if isinstance(value, _Default):
            value = value.under(presets)
        else:
            typed.add(name)
        if isinstance(value, list) and name != "alphas":
            value = list(dict.fromkeys(value))  # a repeated value is one arm
        setattr(args, name, value)
    return typed


def _complete_parity(args: Namespace, typed: set[str]) -> None:
    if args.alphas and "bits" in typed and args.bits != len(args.alphas):
        raise InputError(f"--bits {args.bits} does not match the {len(args.alphas)} weights of --alphas: leave it out")
    args.bits = len(args.alphas) or args.bits
    if not args.rounds:
        args.rounds = args.bits if args.bits <= 12 else 5
    if not 2 <= args.agents <= args.bits:
        raise InputError(f"--agents {args.agents} with {args.bits} bits: parity needs 2 or more, and a bit for each")
    if "gpt" in args.model and "history" in args.protocol:
        raise InputError("--protocol history is for the oracle: run it with --model oracle alone")
    if args.warp and args.confidence == [1] and args.anchoring == [0]:
        raise InputError("--warp bends biased reports, and there are none: add --confidence or --anchoring")


def _complete_training(args: Namespace) -> None:
    if args.width % args.heads:
        raise InputError(f"--width {args.width} cannot be split among the heads: use a multiple of {args.heads}")
    sequences = args.steps * args.batch
    if sequences > 200_000_000:
        raise InputError(
            f"--steps {args.steps} of --batch {args.batch} is too much: keep the product within 200 million"
        )
    # As text, each move of a maze is a sequence, and a maze has at least 2 size − 2.
    sequences_each = 2 * args.size - 2 if getattr(args, "encoding", None) == "text" else 1
    args.n_train = args.n_train or min(math.ceil(sequences / sequences_each), 2_000_000)


def _check_arms(args: Namespace, typed: set[str]) -> None:
    is_repaired = bool(set(args.calibrate) - {"none"})
    if is_repaired and not {"prob", "sampled"} & set(args.protocol):
        raise InputError(f"--calibrate needs probabilities, not {args.protocol[0]} messages: add --protocol prob")
    if args.command == "llm" and len(args.model) not in (1, 2):
        raise InputError("give one --model, by the name that the server knows, or two: Alice's and Bob's")
    if args.command == "llm" and len(args.model) == 2 and args.agents != 2:
        raise InputError(f"two names in --model need two agents, not --agents {args.agents}: give one name")
    is_maze_oracle = args.command == "maze" and "oracle" in args.model
    if is_maze_oracle and args.size > 4:
        raise InputError(f"the oracle cannot list all mazes of --size {args.size}: use --size 3 or 4")
    is_oracle_alone = is_maze_oracle and "gpt" not in args.model
    if is_oracle_alone and (is_repaired or args.round_to):
        raise InputError("the maze oracle plays honest arms only: add --model gpt, or drop --calibrate, --round-to")
    for name, honest in [("confidence", [1]), ("anchoring", [0])]:
        if name in typed and getattr(args, name) != honest and ("prob" not in args.protocol or is_oracle_alone):
            raise InputError("no arm here can be biased: that needs --protocol prob, and on mazes --model gpt")


def _int(low: int, high: float) -> Callable[[str], float]:
    return _ranged(int, low, high)


def _float(low: float, high: float) -> Callable[[str], float]:
    return _ranged(float, low, high)


def _ranged(kind: type, low: float, high: float) -> Callable[[str], float]:
    def convert(text: str) -> float:
        value = kind(text)
        if not low <= value <= high:
            limits = f"from {low:,} to {high:,}" if math.isfinite(high) else f"{low:,} or more"
            raise argparse.ArgumentTypeError(f"{text} is out of range: use a number {limits}")
        return value

    convert.__name__ = kind.__name__  # argparse names it in its errors, and _Help in the usage
    return convert


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


class _Help(argparse.RawDescriptionHelpFormatter):
    """Keeps the line breaks of a command's description, and shows each flag's default."""

    def _get_help_string(self, action: argparse.Action) -> str | None:
        if action.default and action.default != argparse.SUPPRESS:
            return f"{action.help} (default: {_shown(action.default)})"
        return action.help

    def _get_default_metavar_for_optional(self, action: argparse.Action) -> str:
        return {"int": "N", "float": "X"}.get(getattr(action.type, "__name__", ""), "")


def _shown(value: Any) -> str:
    return " ".join(map(str, value)) if isinstance(value, list) else str(value)


# Flags in results.json, devices and errors


def _stored_flags(folder: str, commands: Sequence[str], device: str) -> Namespace:
    """The flags of the finished run in a folder, to play it again from here, on this device."""
    results = report.load(folder)
    config = results["config"]
    if config["command"] not in commands:
        raise InputError(f"{folder} holds a {config['command']} run: name the folder of one of {', '.join(commands)}")
    args = _parser().parse_args([config["command"]])
    _fill_in_defaults(args)
    if unknown := set(config) - set(vars(args)):
        raise InputError(f"the run in {folder} has the unknown setting {min(unknown)}: upgrade collabgap")
    vars(args).update(configs.legacy_values(config.get("encoding")) | config, out=folder, device=device)
    for name in {"models", "test_mazes"} & set(config):
        setattr(args, name, folders.located(config[name], folder, results))
    if not isinstance(args.seed, list):
        args.seed = [args.seed]
    return args


def _devices(args: Namespace) -> contextlib.AbstractContextManager[Any]:
    """Refuse an absent device before any work, and under torchrun join the other processes."""
    under_torchrun = "WORLD_SIZE" in os.environ
    if "device" not in args or (args.device == "auto" and not under_torchrun):
        return contextlib.nullcontext()
    from experiments import devices

    if under_torchrun:
        return devices.process_group(args.device)
    return contextlib.nullcontext(devices.choose(args.device))


@contextlib.contextmanager
def _as_input_errors(args: Namespace, *kinds: type[ValueError]) -> Iterator[None]:
    """A library works when copied alone, so it has its own error class, and names its arguments and not our flags."""

    def with_flags(record: logging.LogRecord) -> bool:
        record.msg = _with_flags(record.msg, args)
        return True

    logging.getLogger("llm").addFilter(with_flags)
    try:
        yield
    except kinds as error:
        raise InputError(_with_flags(str(error), args)) from None
    finally:
        logging.getLogger("llm").removeFilter(with_flags)


def _with_flags(message: str, args: Namespace) -> str:
    """max_tokens=99 becomes --max-tokens 99, and structured=True becomes --structured."""

    def flag(found: re.Match[str]) -> str:
        return "--" + found[1].replace("_", "-") + ("" if found[2] else " ")

    return re.sub(rf"\b({'|'.join(vars(args))})=(True\b)?", flag, message)


def _explained(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "out of memory: use smaller sizes"
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}: check the path and its disk"
    return str(error)


if __name__ == "__main__":
    sys.exit(main())
