"""Run the experiments of "Narrowing the Collaboration Gap, Probably". Each experiment is one command.
Start with: python train.py maze --protocol prob --calibrate conv
"""

# This file turns a command line into an experiment's settings. Start reading the experiments at experiments/mazes.py.
# Each command imports its own experiment, so that the commands which train no network run without torch.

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
    """Train agents that solve mazes by talking, and score them (Section 5.1).

    Each agent sees only some cells of a maze. The agents talk in turns, and each turn is
    a round with its own network. The probabilities that an agent sends are its report.
    We score the agents with honest reports, and then with reports that we bias on
    purpose. If you give --calibrate, we also score them after correcting that bias.

    To see calibration repair the bias:
      python train.py maze --protocol prob --calibrate conv
    To draw the paper's Figures 4 and 5, which compare two biases and two repairs:
      python train.py maze --protocol prob action --calibrate self conv --anchoring 0 0.5

    The default network is a small GPT. --preset laptop trains our grid network instead,
    which reads a maze as a grid of cells.
    The trained networks are saved in --out, so you can try another bias without training
    again. If a run stops, the same command continues it.
    """
    from experiments import maze_report, maze_settings, mazes

    settings = line.settings(maze_settings.PRESETS, maze_settings.ABOUT_PRESETS)
    _experiment("maze", settings, mazes.run, maze_report.describe)


def _parity(line: _CommandLine) -> None:
    """Test the paper's theorems on chained parity, a game with random bits (Sections 3 and 4).

    The agents predict a label, 0 or 1, whose chance depends on a row of random bits. Each
    agent sees only some of the bits. One setting of the bits is called a world.

    To see the loss fall with probabilities and stall with actions (Theorems 3.2 and 3.3):
      python train.py parity --alphas 0.2 0.15 0.1 --protocol prob action
    To see trained GPTs do the same (Figure 3):
      python train.py parity --model oracle gpt --protocol prob action
    """
    from experiments import chained_parity

    settings = line.settings(chained_parity.PRESETS, chained_parity.ABOUT_PRESETS, without=chained_parity.WITHOUT_FLAGS)
    _experiment("parity", settings, chained_parity.run, chained_parity.describe)


def _warmup(line: _CommandLine) -> None:
    """Play a tiny game in which a probability tells the partner more than a best guess (Appendix B)."""
    from experiments import chained_parity

    settings = line.settings({"default": chained_parity.WarmUp()})
    _experiment("warmup", settings, chained_parity.run_warm_up, chained_parity.describe_warm_up)


def _llm(line: _CommandLine) -> None:
    """Score chat models that solve mazes by talking, on any OpenAI-compatible server (Section 5.2).

    To see a prompt and the size of a run, without sending anything:
      python train.py llm --model MODEL --base-url URL --protocol prob --calibrate conv rare --dry-run
    To let two different models talk to each other:
      python train.py llm --model ALICE BOB --base-url URL --protocol prob action solo

    The API key is read from OPENAI_API_KEY. The replies are cached in --out, so if a run
    stops, the same command continues it.
    """
    from experiments import chat

    about = "laptop uses our tuned calibrator, and paper uses the paper's MLP. smoke is a tiny run for testing."
    settings = line.settings(chat.PRESETS, about)
    if settings.dry_run:
        print(chat.dry_run(settings))
    else:
        _experiment("llm", settings, chat.run, chat.describe)


def _calibrate(line: _CommandLine) -> None:
    """Measure and repair the bias in a log of your own agents' conversations.

    A log is a CSV or JSON Lines file with one row for each message. The column label
    holds the correct action. Add a column for the probability of each action, such as
    p_yes and p_no. Or add the columns answer and confidence, such as B and 85%. If some
    messages are replies, add the columns conversation and round. If several agents speak,
    name them in a column called speaker.

    To fit calibrators on a log:
      python train.py calibrate examples/conversations.csv
    That writes two files. calibrators.json corrects logs that you have already recorded.
    deploy.json corrects your agents while they talk. It grows by one round at a time,
    because correcting a round changes the later messages. To add the next round, run your
    agents with deploy.json, record a new log, and give this command:
      python train.py calibrate NEW.csv --extend runs/calibrate/deploy.json
    To calibrate a finished log:
      python train.py calibrate OTHER.csv --apply runs/calibrate/calibrators.json
    """
    from experiments import log_report, own_data

    _experiment("calibrate", line.settings({"default": own_data.Settings()}), own_data.run, log_report.describe)


def _show(line: _CommandLine) -> None:
    """Show one conversation from a finished maze, sweep or llm run (Figure 12)."""
    from experiments import show

    show.run(line.settings({"default": show.Settings()}))


def _sweep(line: _CommandLine) -> None:
    """Measure how much each bias or rounding hurts the maze agents, and how much calibration helps.

    Unless you give --out or --models, the sweep reuses the agents that the maze command
    saved in runs/maze.
    """
    from experiments import maze_settings, mazes, sweep

    without = ["model", "protocol", "splits", "transcripts"]
    settings = line.settings(sweep.PRESETS, maze_settings.ABOUT_PRESETS, without)
    if settings.out == "runs/sweep" and not settings.models:
        settings = replace(settings, models="runs/maze/models")
    _experiment("sweep", settings, mazes.run, sweep.describe)


def _claims(line: _CommandLine) -> None:
    """Repeat the paper's experiments, except those with chat models, and say which results hold."""
    from experiments import claims

    about_presets = (
        "paper is the paper's full-size GPT, which needs a GPU, and faithful is a much smaller GPT. "
        "On mazes, laptop and smoke train our grid network instead. smoke is only a quick check."
    )
    settings = line.settings(claims.PRESETS, about_presets)
    _experiment("claims", settings, claims.run, claims.describe)


def _plot(line: _CommandLine) -> None:
    """Draw the figures of a finished run again, from its results.json."""
    about = "The folder of the finished run. (default: runs/maze)"
    line.parser.add_argument("--out", default="runs/maze", metavar="FOLDER", help=about)
    out = line.parser.parse_args(line.words).out
    if not Path(out).is_dir():
        raise InputError(f"{out} does not exist. Either run an experiment first, or name a run's folder with --out.")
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
    """Run an experiment, print its table, and save its figures and results.json beside any files that run() wrote."""
    start = time.monotonic()
    with runs.writing(settings.out) as new:
        results = run(settings, new)
        results["config"] = runs.config(command, settings) | results.get("config", {})
        results["started_in"] = runs.relative(".", settings.out)
        try:
            drawn = _draw(new, results)
            runs.save(new, results)
        finally:  # print the table even if saving fails
            if is_first_process():
                print(describe(settings, results), flush=True)
    written = ", ".join(["results.json", *drawn])
    printing.say(f"Wrote {written} to {settings.out} after {printing.duration(time.monotonic() - start)}.")


def _draw(folder: Path, results: Results) -> list[str]:
    if not printing.can_draw():
        return []
    from experiments import figures

    return figures.draw(folder, results)


_OUT_OF_MEMORY = "out of memory|allocate memory|not enough memory"  # torch has no single exception class for this


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status. Bad input prints a one-line error, and a bug prints a traceback."""
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):  # write UTF-8 to files, and "?" where a console lacks a character
            stream.reconfigure(encoding=stream.encoding if stream.isatty() else "utf-8", errors="replace")
    try:
        try:
            line = _CommandLine(sys.argv[1:] if argv is None else argv)
            _COMMANDS[line.command](line)
        finally:
            sys.stdout.flush()  # so that a closed pipe raises its error here
    except InputError as error:
        return _refuse(str(error))
    except BrokenPipeError:  # a reader such as `head` has closed the pipe. Stop Python from reporting that on exit.
        for stream in sys.stdout, sys.stderr:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return 141
    except OSError as error:
        return _refuse(f"{error.filename or 'a file'}: {error.strerror or error}. Check the path and its disk.")
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search(_OUT_OF_MEMORY, str(error)):
            raise
        return _refuse(f"out of memory ({str(error)[:200]}). Run the command again with smaller sizes.")
    except KeyboardInterrupt:
        print("Stopped. Run the same command again to continue from what was saved.", file=sys.stderr)
        return 130
    except SystemExit as stop:
        return int(stop.code or 0)
    return 0


def _refuse(message: str) -> int:
    print(f"error: {printing.printable(message)}", file=sys.stderr)
    return 2


def load_agents(folder: str | Path, protocol: str = "prob", device: str = "cpu") -> list[Callable[[Any, Any], Any]]:
    """Load the honest speakers of a finished maze run, one for each round, for collabgap.converse. Nothing is trained.

    The speakers take maze.views() of mazes of that run's size. If the run had several seeds, the first seed's speakers
    are loaded. `device` takes the same values as --device.
    """
    from experiments import maze_settings, mazes

    results = runs.load(folder)
    if results["config"]["command"] not in ("maze", "sweep"):
        raise InputError(f"{folder} holds a {results['config']['command']} run. Name the folder of a maze run.")
    settings = runs.stored_settings(maze_settings.Settings, results, out=str(folder), device=str(device))
    return mazes.saved_agents(settings, results, protocol)


# From a dataclass to its flags, and back


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See {self.prog} --help")


class _CommandLine:
    """The command's name, the words that follow the name, and a parser for those words."""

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
        """Return the chosen preset (by default the first), with its values replaced by the flags that were typed."""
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
                raise InputError(
                    f"{flag(name)} does nothing in this run, because it needs {need.what}. "
                    f"Leave {flag(name)} out, or change the other flags."
                )
        return settings.checked()


def _options(field: Field[Any], kind: Any, presets: dict[str, Any]) -> dict[str, Any]:
    """Return the options of add_argument for a field of this type."""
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
            raise argparse.ArgumentTypeError(f"{text} is out of range. Use a number from {low:,} {end}")
        return kind(text)

    number.__name__ = kind.__name__  # argparse prints this name in its errors
    return options | {"type": number, "metavar": "N" if kind is int else "X"}


def _default(name: str, presets: dict[str, Any]) -> str:
    """Describe a setting's value in the default preset, for --help. An empty value is not shown."""
    value = getattr(next(iter(presets.values())), name)
    if not value and name != "seed":
        return ""
    if value is True:
        return " (default: on)"
    return f" (default: {' '.join(map(str, value)) if isinstance(value, tuple) else value})"


if __name__ == "__main__":
    sys.exit(main())
