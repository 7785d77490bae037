"""Tables of the messages in a small task, with a row for each world and a column for each round.

The task has two actions, so a probability message is shown as one number: the probability of the second action.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from collabgap import Speaker, Turn
from experiments import printing
from experiments.arms import Arm, Row

MOST_BITS = 3  # with more bits, each arm's table would have at least 16 rows


def record(
    arm: Arm,
    worlds: dict[str, np.ndarray],
    views: list[np.ndarray],
    turns: list[Turn],
    reporters: Sequence[Speaker] = (),
) -> Row:
    """Record one arm's conversations for results.json. `worlds` holds the table's first columns, including p*.

    If the reports were repaired or snapped before they were sent, `reporters` are the speakers that made the reports.
    """
    reports = []
    for k, reporter in enumerate(reporters):
        received = turns[k - 1].message if k else None
        report, _ = reporter(views[k % len(views)], received)
        reports.append(report[:, 1].tolist())
    return asdict(arm) | {
        "agents": len(views),
        "worlds": {name: column.tolist() for name, column in worlds.items()},
        "messages": [in_each_world(turn) for turn in turns],  # (rounds, worlds)
        "reports": reports,
    }


def in_each_world(turn: Turn) -> list[Any]:
    message = turn.message[-1] if isinstance(turn.message, tuple) else turn.message  # a history shows its latest
    if np.shape(message) == turn.forecast.shape:
        return np.asarray(message)[:, 1].tolist()
    return [str(row) for row in message]  # a protocol of your own


def describe(conversations: list[Row], actions: Sequence[str]) -> list[str]:
    """Return each arm's table for the first seed, with notes on it. `actions` are the two actions' names."""
    lines = []
    explained = set()
    for conversation in conversations:
        if conversation.get("seed") != conversations[0].get("seed"):
            continue
        arm = Arm.of(conversation)
        lines += ["", printing.printable(str(arm)), table(conversation, actions)]
        if arm.model == "oracle":
            lines += worlds_not_told_apart(conversation)
        if arm.model == "oracle" and arm.calibrate != "none" and arm.uncalibrated not in explained:
            explained.add(arm.uncalibrated)
            lines += equal_reports(conversation)
    return lines


def table(conversation: Row, actions: Sequence[str]) -> str:
    arm = Arm.of(conversation)
    decimals = decimals_needed(conversation)
    columns = {"world": [str(i) for i in range(1, len(conversation["messages"][0]) + 1)]}
    for name, values in conversation["worlds"].items():
        columns[name] = [cell(value, decimals) for value in values]

    agents = printing.agent_names(conversation["agents"])
    for k, messages in enumerate(conversation["messages"]):
        speaker = arm.speaker(k, agents)
        if conversation["reports"]:
            columns[f"{speaker} reports"] = [cell(report, decimals) for report in conversation["reports"][k]]
        if arm.protocol == "action":
            columns[f"{speaker} sends"] = [actions[int(message)] for message in messages]
        else:
            columns[f"{speaker} sends"] = [cell(message, decimals) for message in messages]
    return printing.table(list(columns), list(zip(*columns.values(), strict=True)))


def decimals_needed(conversation: Row) -> int:
    """Use four decimals, or more if the oracle's different numbers would otherwise look the same."""
    columns = [conversation["worlds"]["p*"], *conversation["messages"], *conversation["reports"]]
    numbers = [column for column in columns if isinstance(column[0], float)]
    if conversation["model"] == "oracle":
        for decimals in range(4, 12):
            if all(len(set(np.round(x, decimals))) >= len(set(np.round(x, 12))) for x in numbers):
                return decimals
        return 12
    return 4


def cell(value: Any, decimals: int) -> str:
    """Format one cell. A probability gets at least two decimals, and no trailing zeros after those."""
    if not isinstance(value, float):
        return str(value)
    return np.format_float_positional(round(value, decimals) + 0.0, min_digits=2)  # + 0.0 turns −0 into 0


def worlds_not_told_apart(conversation: Row) -> Iterator[str]:
    decimals = decimals_needed(conversation)
    alike = defaultdict(list)  # the worlds that share a whole conversation
    for world, messages in enumerate(zip(*conversation["messages"], strict=True)):
        alike[tuple(cell(message, decimals) for message in messages)].append(world)
    for worlds in alike.values():
        truths = [conversation["worlds"]["p*"][world] for world in worlds]
        low, high = cell(min(truths), decimals), cell(max(truths), decimals)
        if low != high:
            numbers = ", ".join(str(world + 1) for world in worlds)
            yield f"Worlds {numbers} have the same messages, although their p* ranges from {low} to {high}."


def equal_reports(conversation: Row) -> list[str]:
    """§4: describe the first two worlds, if any, in which the same report follows different messages."""
    decimals = decimals_needed(conversation)
    for k in range(1, len(conversation["reports"])):
        reports = [cell(report, decimals) for report in conversation["reports"][k]]
        heard = [cell(message, decimals) for message in conversation["messages"][k - 1]]
        for second, report in enumerate(reports):
            first = reports.index(report)
            if heard[first] != heard[second]:
                return [
                    f"Worlds {first + 1} and {second + 1} both report {report} in round {k + 1}, after the messages "
                    f"{heard[first]} and {heard[second]}. Self-calibration must treat these worlds alike, but "
                    "conversation calibration can tell them apart."
                ]
    return []
