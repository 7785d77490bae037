"""The experiments of "Narrowing the Collaboration Gap, Probably", one command each.
Start with: python train.py maze --protocol prob --calibrate conv
"""

# Each command imports its own modules, so that --help and usage errors do not wait for NumPy or torch.

from __future__ import annotations

import contextlib
import importlib.util
import io
import os
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import _settings
import report
from _settings import Settings


def _warmup(s: Settings) -> None:
    """Appendix B: two bits, where an action says nothing and a probability says all."""
    import _run_parity

    _experiment(s, _run_parity.warm_up, _run_parity.describe_warm_up)


def _parity(s: Settings) -> None:
    """Sections 3 and 4: chained parity, measured beside the theorems.

    parity --alphas 0.2 0.15 0.1 --protocol prob action        Theorems 3.2 and 3.3
    parity --model oracle gpt --protocol prob action           Figure 3
    """
    import _run_parity

    _experiment(s, _run_parity.run, _run_parity.describe)


def _maze(s: Settings) -> None:
    """Section 5.1: train a GPT for each round, and score honest, biased and calibrated talk about mazes.

    maze --protocol prob --calibrate conv                                  the main result
    maze --protocol prob action --calibrate self conv --anchoring 0 0.5    Figures 4 and 5

    Trained rounds are kept in --out, so another bias takes seconds, and a stopped run goes on.
    """
    import _run_maze

    _experiment(s, _run_maze.run, _run_maze.describe)


def _sweep(s: Settings) -> None:
    """Map where bias and rounding hurt the maze agents, and what each calibration wins back."""
    import _run_maze

    _experiment(s, _run_maze.run, _run_maze.describe_sweep)


def _llm(s: Settings) -> None:
    """Section 5.2: mazes with a chat model, on any OpenAI-compatible server.

    llm --model NAME --base-url URL --protocol prob --calibrate conv rare --dry-run

    The key is read from OPENAI_API_KEY. Replies are kept in --out, and never asked for twice.
    """
    import _run_llm
    import llm

    s = replace(s, base_url=llm.resolve_url(s.base_url))
    if s.dry_run:
        print(_run_llm.dry_run(s))
        return
    try:
        _experiment(s, _run_llm.run, _run_llm.describe)
    except llm.CallLimit as stop:
        print(stop, file=sys.stderr)
        raise SystemExit(3) from None


def _calibrate(s: Settings) -> None:
    """Measure and repair the bias in your own transcripts.

    calibrate examples/conversations.csv
    calibrate NEW.csv --apply runs/calibrate/calibrators.json

    The columns are conversation, round, label, and p_<action> for each action.
    """
    import _run_calibrate

    _experiment(s, _run_calibrate.run, _run_calibrate.describe)


def _show(s: Settings) -> None:
    """Figure 12: one conversation of the finished maze or llm run in --out."""
    import _run_show

    print(_run_show.show(s))


def _claims(s: Settings) -> None:
    """Check every result of the paper that needs no chat model."""
    import _run_claims

    _experiment(s, _run_claims.run, _run_claims.describe)


def _plot(s: Settings) -> None:
    """Draw the figures again from the results.json in --out."""
    _draw(s.out)


_COMMANDS = {f.__name__[1:]: f for f in (_maze, _parity, _warmup, _llm, _calibrate, _show, _sweep, _claims, _plot)}


def _experiment(
    s: Settings, run: Callable[[Settings], dict[str, Any]], describe: Callable[[Settings, dict[str, Any]], str]
) -> None:
    start = time.monotonic()
    try:
        Path(s.out).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=s.out).close()
    except OSError as error:
        raise ValueError(f"cannot write to {s.out} ({error.strerror}): choose another --out") from None
    with _on_device(s):
        results = {"config": s.config(), **run(s)}
    if _settings.is_first_process():
        path = report.save(s.out, results)
        print(describe(s, results), flush=True)
        _draw(s.out)
        print(f"Wrote {path} after {report.duration(time.monotonic() - start)}.", file=sys.stderr)


def _on_device(s: Settings) -> contextlib.AbstractContextManager[None]:
    if s.device == "auto" and "WORLD_SIZE" not in os.environ:
        return contextlib.nullcontext()
    import _agents

    _agents.device(s.device)  # an absent one is refused before any work
    return _agents.process_group(s) if "WORLD_SIZE" in os.environ else contextlib.nullcontext()


def _draw(folder: str) -> None:
    results = report.load(folder)
    if results["config"]["command"] == "claims":
        return
    if importlib.util.find_spec("matplotlib") is None:
        print("For figures: pip install matplotlib (the plot extra), then run the plot command.", file=sys.stderr)
        return
    import _figures

    for path in _figures.draw(folder, results):
        print(f"Drew {path}.", file=sys.stderr)


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a console that lacks a character shows "?"
    try:
        s = _settings.parse(argv, __doc__, {name: command.__doc__ or "" for name, command in _COMMANDS.items()})
        _COMMANDS[s.command](s)
    except (ValueError, OSError, MemoryError) as error:
        text = f"{error.filename}: {error.strerror}: check the path" if getattr(error, "filename", None) else str(error)  # type: ignore[union-attr]
        print(f"error: {report.printable(text or 'out of memory: use smaller sizes')}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("Stopped. The same command goes on from what was kept.", file=sys.stderr)
        return 130
    except SystemExit as stop:
        return int(stop.code or 0)
    return 0


if __name__ == "__main__":
    sys.exit(main())
