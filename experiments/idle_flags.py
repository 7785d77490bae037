"""One rule: a flag that was typed, in a run that lacks what the flag needs, gets a warning before the work starts."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator, Sequence

TRAINING = (
    "n_train width layers heads steps batch rate optimizer warm_up final_rate device models labels digits expansion "
    "embedding_scale walker message_floor favour_hard easy_chance max_gradient weight_decay position_rate"
)


def needs(args: Namespace) -> Iterator[tuple[str, str, bool]]:
    """Some flags, what they need, and whether this run has it."""
    if "calibrate" in args:
        is_calibrated = bool({"self", "conv"} & set(args.calibrate))
        yield "calibrator n_calibrate", "--calibrate self or conv", is_calibrated
        yield "anchoring digits favour_hard easy_chance", "a second round", args.rounds > 1
    if "steps" in args:
        yield TRAINING, "a trained network (--model gpt)", "gpt" in args.model
        yield "warm_up final_rate", "--optimizer adamw", args.optimizer == "adamw"
    if "encoding" in args:
        yield "digits expansion embedding_scale walker", "the paper's GPT (--preset faithful)", args.encoding == "text"
        yield "message_floor", "the grid network (--encoding fast)", args.encoding == "fast"
        yield "easy_chance", "--favour-hard", args.favour_hard
        yield "splits", "--model oracle", "oracle" in args.model
    if "test_mazes" in args:
        yield "n_test", "a run without --test-mazes", not args.test_mazes
    if args.command == "parity":
        is_sampled = "gpt" in args.model or (is_calibrated and args.calibrator != "exact")
        yield "seed n_calibrate", "--model gpt, or a learned --calibrator", is_sampled
        yield "n_test", "--model gpt", "gpt" in args.model
        yield "preset", "another value: faithful is for mazes", args.preset != "faithful"
    if args.command == "llm":
        yield "samples", "--protocol sampled", "sampled" in args.protocol
        yield "digits", "--protocol prob or sampled", bool({"prob", "sampled"} & set(args.protocol))
        yield "rounds agents", "a protocol other than solo", args.protocol != ["solo"]
    if args.command == "calibrate":
        yield "folds calibrator seed", "a run without --apply", not args.apply
    if args.command == "show":
        yield "case", "a run without --step", not args.step


def warnings(args: Namespace, argv: Sequence[str]) -> list[str]:
    lacks = {name: need for names, need, is_met in needs(args) if not is_met for name in names.split()}
    typed = dict.fromkeys(word.partition("=")[0] for word in argv if word.startswith("--"))
    names = {flag: flag.removeprefix("--").removeprefix("no-").replace("-", "_") for flag in typed}
    return [
        f"Warning: {flag} does nothing in this run. It needs {lacks[name]}."
        for flag, name in names.items()
        if name in lacks
    ]
