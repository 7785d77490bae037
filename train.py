"""The experiments of "Narrowing the Collaboration Gap, Probably", one command each.
Start with: python train.py maze --protocol prob --calibrate conv
"""

# This file turns a command line into an experiment's settings. Start reading the experiments at experiments/mazes.py.
# Each command imports its own experiment, so that those which train no network need no torch.

from __future__ import annotations

import argparse
import inspect
import io
import math
import os
import re
import sys
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import Field, fields, replace
from pathlib import Path
from typing import Any, NoReturn, get_args, get_origin, get_type_hints

from experiments import printing, runs
from experiments.arms import Results
from experiments.settings import EXPERIMENT, GROUPS, InputError, flag, is_first_process


def _maze(line: _CommandLine) -> None:
    """Section 5.1: train a network for each round, and score honest, biased and calibrated talk about mazes.

    maze --protocol prob --calibrate conv                                  the main result
    maze --protocol prob action --calibrate self conv --anchoring 0 0.5    Figures 4 and 5

    The network is a small GPT by default, and our faster grid network under --preset laptop.
    Trained rounds are saved in --out, so another bias needs no training, and a stopped run goes on.
    """
    from experiments import maze_report, maze_settings, mazes

    settings = line.settings(maze_settings.PRESETS, maze_settings.ABOUT_PRESETS)
    _experiment("maze", settings, mazes.run, maze_report.describe)


def _parity(line: _CommandLine) -> None:
    """Sections 3 and 4: chained parity, measured beside the theorems.

    parity --alphas 0.2 0.15 0.1 --protocol prob action        Theorems 3.2 and 3.3
    parity --model oracle gpt --protocol prob action           Figure 3
    """
    from experiments import chained_parity

    settings = line.settings(chained_parity.PRESETS, chained_parity.ABOUT_PRESETS, without=chained_parity.WITHOUT_FLAGS)
    _experiment("parity", settings, chained_parity.run, chained_parity.describe)


def _warmup(line: _CommandLine) -> None:
    """Appendix B: two bits, where an action says nothing and a probability says all."""
    from experiments import chained_parity

    settings = line.settings({"default": chained_parity.WarmUp()})
    _experiment("warmup", settings, chained_parity.run_warm_up, chained_parity.describe_warm_up)


def _llm(line: _CommandLine) -> None:
    """Section 5.2: mazes with a chat model, on any OpenAI-compatible server.

    llm --model MODEL --base-url URL --protocol prob --calibrate conv rare --dry-run
    llm --model ALICE BOB --base-url URL --protocol prob action solo      two unlike models

    The key is read from OPENAI_API_KEY. Replies are cached in --out, so a stopped run goes on.
    """
    from experiments import chat

    settings = line.settings(chat.PRESETS, "paper has the paper's MLP as its calibrator, and smoke is tiny")
    if settings.dry_run:
        print(chat.dry_run(settings))
    else:
        _experiment("llm", settings, chat.run, chat.describe)


def _calibrate(line: _CommandLine) -> None:
    """Measure and repair the bias in your own transcripts.

    calibrate examples/conversations.csv
    calibrate NEW.csv --extend runs/calibrate/deploy.json        fit the next round, on a log made with that file
    calibrate OTHER.csv --apply runs/calibrate/calibrators.json

    The columns are conversation, round, label, and p_<action> for each action.
    """
    from experiments import log_report, own_data

    _experiment("calibrate", line.settings({"default": own_data.Settings()}), own_data.run, log_report.describe)


def _show(line: _CommandLine) -> None:
    """Figure 12: one conversation of the finished maze or llm run in --out."""
    from experiments import show

    show.run(line.settings({"default": show.Settings()}))


def _sweep(line: _CommandLine) -> None:
    """Map where bias and rounding hurt the maze agents, and what each calibration wins back.

    Without --out and --models, it uses the agents that the maze command saved in runs/maze.
    """
    from experiments import maze_settings, mazes, sweep

    without = ["model", "protocol", "splits", "transcripts"]
    settings = line.settings(sweep.PRESETS, maze_settings.ABOUT_PRESETS, without)
    if settings.out == "runs/sweep" and not settings.models:
        settings = replace(settings, models="runs/maze/models")
    _experiment("sweep", settings, mazes.run, sweep.describe)


def _claims(line: _CommandLine) -> None:
    """Check every result of the paper that needs no chat model."""
    from experiments import claims, maze_settings

    settings = line.settings(claims.PRESETS, f"On mazes, {maze_settings.ABOUT_PRESETS}")
    _experiment("claims", settings, claims.run, claims.describe)


def _plot(line: _CommandLine) -> None:
    """Draw the figures again from the results.json in --out."""
    line.parser.add_argument("--out", default="runs/maze", help="the folder of the finished run (default: runs/maze)")
    out = line.parser.parse_args(line.words).out
    if not Path(out).is_dir():
        raise InputError(f"{out} does not exist: run an experiment first, or name its folder with --out")
    with runs.writing(out) as new:
        results = runs.load(out)
        drawn = _draw(new, results)
    for name in drawn:
        printing.say(f"Drew {Path(out, name)}.")


_COMMANDS = {
    "maze": _maze,
    "parity": _parity,
    "warmup": _warmup,
    "llm": _llm,
    "calibrate": _calibrate,
    "show": _show,
    "sweep": _sweep,
    "claims": _claims,
    "plot": _plot,
}


def _experiment(
    command: str, settings: Any, run: Callable[[Any, Path], Results], describe: Callable[[Any, Results], str]
) -> None:
    """run() writes any files of its own into the directory that it is given. The figures and results.json join them."""
    start = time.monotonic()
    with runs.writing(settings.out) as new:
        results = run(settings, new)
        results["config"] = runs.config(command, settings) | results.get("config", {})
        results["started_in"] = runs.relative(".", settings.out)
        try:
            drawn = _draw(new, results)
            runs.save(new, results)
        finally:  # whatever the disk does, the table is shown
            if is_first_process():
                print(describe(settings, results), flush=True)
    written = ", ".join(["results.json", *drawn])
    printing.say(f"Wrote {written} to {settings.out} after {printing.duration(time.monotonic() - start)}.")


def _draw(folder: Path, results: Results) -> list[str]:
    if not printing.can_draw():
        return []
    from experiments import figures

    return figures.draw(folder, results)


_OUT_OF_MEMORY = "out of memory|allocate memory|not enough memory"  # torch has no one class of error for that


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status. Bad input gets one line, and a bug gets its traceback."""
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):  # files and pipes get UTF-8, and a poor console shows "?"
            stream.reconfigure(encoding=stream.encoding if stream.isatty() else "utf-8", errors="replace")
    try:
        try:
            line = _CommandLine(sys.argv[1:] if argv is None else argv)
            _COMMANDS[line.command](line)
        finally:
            sys.stdout.flush()  # so that a closed pipe shows here
    except InputError as error:
        return _refuse(str(error))
    except BrokenPipeError:  # the reader has gone, as `head` does. Python would complain of it again as it exits.
        for stream in sys.stdout, sys.stderr:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return 141
    except OSError as error:
        return _refuse(f"{error.filename}: {error.strerror}: check the path and its disk")
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search(_OUT_OF_MEMORY, str(error)):
            raise
        return _refuse(f"out of memory ({str(error)[:200]}): use smaller sizes")
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from what was saved.", file=sys.stderr)
        return 130
    except SystemExit as stop:
        return int(stop.code or 0)
    return 0


def _refuse(message: str) -> int:
    print(f"error: {printing.printable(message)}", file=sys.stderr)
    return 2


def load_agents(folder: str | Path, protocol: str = "prob", device: str = "cpu") -> list[Callable[[Any, Any], Any]]:
    """The honest speakers of a finished maze run, one for each round, for collabgap.converse. Nothing is trained.

    They take maze.views() of that run's size. Of several seeds, the first is loaded. `device` is as for --device.
    """
    from experiments import maze_settings, mazes

    results = runs.load(folder)
    if results["config"]["command"] not in ("maze", "sweep"):
        raise InputError(f"{folder} holds a {results['config']['command']} run: name the folder of a maze run")
    settings = runs.stored_settings(maze_settings.Settings, results, out=str(folder), device=str(device))
    return mazes.saved_agents(settings, results, protocol)


# From a dataclass to its flags, and back


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see {self.prog} --help)")


class _CommandLine:
    """The command's name, the words after it, and a parser for those."""

    def __init__(self, argv: Sequence[str]) -> None:
        parser = _Parser(description=__doc__, allow_abbrev=False)
        commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
        for name, command in _COMMANDS.items():
            text = inspect.getdoc(command) or name
            look = argparse.RawDescriptionHelpFormatter
            commands.add_parser(
                name, help=text.splitlines()[0], description=text, formatter_class=look, allow_abbrev=False
            )
        self.command = parser.parse_args(argv[:1]).command
        self.words = argv[1:]
        self.parser = commands.choices[self.command]

    def settings(self, presets: dict[str, Any], about_presets: str = "", without: Collection[str] = ()) -> Any:
        """The chosen preset, by default the first, with the typed flags in place of its values."""
        default_name, default = next(iter(presets.items()))
        flags = {field.name: field for field in fields(default) if field.metadata and field.name not in without}
        self.parser.usage = "%(prog)s FILE [options]" if "file" in flags else "%(prog)s [options]"
        groups = {title: self.parser.add_argument_group(title) for title in GROUPS}
        for name, field in flags.items():
            options = _options(field, get_type_hints(type(default))[name], presets)
            group = groups[field.metadata["group"]]
            group.add_argument(name if name == "file" else flag(name), default=argparse.SUPPRESS, **options)
        if len(presets) > 1:
            about = f"A set of defaults for the other flags. {about_presets} (default: {default_name})"
            groups[EXPERIMENT].add_argument("--preset", choices=presets, default=default_name, help=about)

        typed = vars(self.parser.parse_args(self.words))
        for name, values in typed.items():
            if isinstance(values, list):
                typed[name] = tuple(values if flags[name].metadata["may_repeat"] else dict.fromkeys(values))
        settings = replace(presets[typed.get("preset", default_name)], **typed)
        for name, field in flags.items():
            need = field.metadata["needs"]
            if name in typed and need and not need.is_met(settings):
                raise InputError(f"{flag(name)} does nothing in this run: it needs {need.what}")
        return settings.checked()


def _options(field: Field[Any], kind: Any, presets: dict[str, Any]) -> dict[str, Any]:
    """add_argument's options for a field of this type."""
    options: dict[str, Any] = {"help": field.metadata["help"] + _default(field.name, presets)}
    if kind is bool:
        is_ever_on = any(getattr(preset, field.name) for preset in presets.values())
        return options | {"action": argparse.BooleanOptionalAction if is_ever_on else "store_true"}
    if get_origin(kind) is tuple:
        options["nargs"] = "+"
    kind = (*get_args(kind), kind)[0]  # the int in tuple[int, ...] or in int | None
    if kind is str:
        choices = field.metadata["choices"]
        return options | {"choices": choices() if callable(choices) else choices, "metavar": field.metadata["metavar"]}
    low, high = field.metadata["limits"]

    def number(text: str) -> float:
        if not low <= kind(text) <= high:
            end = "up" if high == math.inf else f"to {high:,}"
            raise argparse.ArgumentTypeError(f"{text} is out of range: use a number from {low:,} {end}")
        return kind(text)

    number.__name__ = kind.__name__  # argparse names it in its errors
    return options | {"type": number, "metavar": "N" if kind is int else "X"}


def _default(name: str, presets: dict[str, Any]) -> str:
    """For --help: the value in the default preset, if it has one."""
    value = getattr(next(iter(presets.values())), name)
    if not value and name != "seed":
        return ""
    if value is True:
        return " (default: on)"
    return f" (default: {' '.join(map(str, value)) if isinstance(value, tuple) else value})"


if __name__ == "__main__":
    sys.exit(main())
