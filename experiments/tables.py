"""The rows of results.json as tables and plain words."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

import report
from experiments.arms import Arm
from experiments.rows import Row, curves, spread

NETWORKS = {"text": "the paper's causal GPT", "fast": "our grid network"}  # by --encoding
REPAIRS = {"conv": "conversation calibration", "self": "self-calibration", "rare": "the rare-action rule"}
LEGEND = "An arm is one way to talk. The floor is the loss that perfect calibration would show by chance."


def seeds(numbers: Sequence[int]) -> str:
    if len(numbers) == 1:
        return f"seed {numbers[0]}"
    return f"means of seeds {', '.join(map(str, numbers))}"


def chat_models(names: Sequence[str]) -> str:
    if len(names) == 1:
        return report.printable(names[0])
    return report.printable(f"{names[0]} as Alice and {names[1]} as Bob")


def success_table(rows: list[Row]) -> str:
    lines: list[list[object]] = []
    for arm, curve in curves(rows).items():
        for row in curve:
            name = arm if row["round"] == 1 else ""
            success = report.estimate(row["success"], row["success_ci"])
            loss = "-"
            if row["scored_steps"]:
                loss = f"{row['calibration_loss']:.3f} ({row['calibration_floor']:.3f})"
            lines.append([name, row["round"], success, report.bar(row["success"]), loss])
        lines.append([])
    table = report.table(["arm", "round", f"success [{spread(rows)}]", "", "calibration loss (floor)"], lines)
    return f"{LEGEND}\n\n{table}"


def summary(rows: list[Row], won_back: list[Row]) -> str:
    """The last round in one plain sentence: the honest arms, then the one of the others that ranks first."""
    final = {arm: curve[-1] for arm, curve in curves(rows).items()}
    first = min(final, key=lambda arm: (arm.model == "oracle", arm.protocol != "prob"))
    solved = {arm: row["success"] for arm, row in final.items() if arm.model == first.model or arm.solo_of}
    who = "the oracle solves" if first.model == "oracle" else "the agents solve"
    text = f"After round {final[first]['round']} {who} {solved[first]:.1%} of the mazes with {first.name}"
    for arm in solved:
        if arm == arm.honest and arm != first:
            text += f", {solved[arm]:.1%} with {arm.name}"
    if changed := [arm for arm in solved if arm != arm.honest]:
        arm = max(changed, key=lambda arm: _rank(arm, solved))
        text += _damage_and_repair(arm, solved, won_back)
    oracle = replace(first, model="oracle")
    if oracle != first and oracle in final:
        text += f"; the oracle solves {final[oracle]['success']:.1%} with {first.name}"
    return report.printable(text + ".")


def _rank(arm: Arm, solved: dict[Arm, float]) -> tuple[bool, bool, bool, float]:
    """Conversation calibration comes before other repairs, both biases before one, and more damage before less."""
    return arm.calibrate == "conv", arm.calibrate != "none", arm.anchoring != 0, -solved[arm.uncalibrated]


def _damage_and_repair(arm: Arm, solved: dict[Arm, float], won_back: list[Row]) -> str:
    text = ""
    is_distorted = arm.uncalibrated != arm.honest
    if is_distorted:
        kind = "bias" if arm.biased else "reports"
        text += f", {solved[arm.uncalibrated]:.1%} with {kind} {arm.uncalibrated}"
    if arm.calibrate != "none":
        text += f", and {solved[arm]:.1%} after {REPAIRS[arm.calibrate]}"
    if not is_distorted:
        text += f" of {arm.honest.name}"
    for row in curves(won_back).get(arm, []):
        text += f", which wins back {report.estimate(row['share'], row['share_ci'], '.1%')} of the loss"
    return text


# The estimate of c and λ in plain words


def bias_lines(rounds: list[Row], messages_were_raw: bool = True) -> Iterator[list[str]]:
    """For each round's estimate: the numbers, what they mean, and any warnings."""
    heard_bias = False
    for bias in rounds:
        lines = [_bias_text(bias)]
        if bias["clipped"]:
            lines.append("Warning: many reports hold a zero, as if clipped, which pulls c toward 1.")
        if heard_bias and bias["identified"]:
            lines.append("Warning: the speaker heard biased messages, so c and λ mix its own bias with being misled.")
        yield lines
        low, high = bias["confidence_ci"]
        if messages_were_raw and bias["identified"] and (low >= 1.1 or high <= 0.9):
            heard_bias = True


def _bias_text(bias: Row) -> str:
    if not bias["identified"]:
        return "the data cannot determine c" if bias["anchoring"] is None else "the data cannot separate c from λ"
    c = report.estimate(bias["confidence"], bias["confidence_ci"], ".2f")
    text = f"c = {c}: {_confidence_words(*bias['confidence_ci'])}"
    if bias["anchoring"] is not None:
        anchoring = report.estimate(bias["anchoring"], bias["anchoring_ci"], ".2f")
        text += f"; λ = {anchoring}: {_anchoring_words(*bias['anchoring_ci'])}"
    return text


def _confidence_words(low: float, high: float) -> str:
    if high < 0:
        return "the reports point away from the correct action"
    if high < 1:
        return "underconfident"
    if low > 1:
        return "overconfident"
    return "not clearly over- or underconfident"


def _anchoring_words(low: float, high: float) -> str:
    if low > 0:
        return "follows the previous message more than it should"
    if high < 0:
        return "uses the previous message less than it should"
    return "no clear anchoring"
