"""Ours: the rules that judge the paper's claims about trained agents on mazes. docs/results.md lists them.

A direction (rises, beats, falls) needs its whole interval on that side of 0. A share is judged by its estimate.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from experiments import effects
from experiments.arms import Arm
from experiments.effects import Effect
from experiments.verdicts import Claim, listed

Success = dict[Arm, np.ndarray]  # each arm's (rounds, seeds, mazes)

STALL = 0.02  # the most that success may change after round 2. More mazes would make any change significant.
HONEST = Arm("gpt", "prob")
ACTIONS = Arm("gpt", "action")
# The paper's c and λ are not known to us, so each claim about bias is judged at a strong one and a mild one.
C_ALONE = [Arm("gpt", "prob", 0.3, 0.0), Arm("gpt", "prob", 0.7, 0.0)]
BOTH_BIASES = [Arm("gpt", "prob", 0.3, 0.5), Arm("gpt", "prob", 0.7, 0.2)]
ARMS = [
    HONEST,
    ACTIONS,
    *(replace(arm, calibrate=repair) for arm in C_ALONE for repair in ("none", "self")),
    *(replace(arm, calibrate=repair) for arm in BOTH_BIASES for repair in ("none", "self", "conv")),
]


class Finding(NamedTuple):
    holds: bool
    measured: str
    effects: list[Effect]


def claims(success: Success) -> Iterator[Claim]:
    honest = success[HONEST]
    actions = success[ACTIONS]

    gains = [effects.mean(gain) for gain in np.diff(honest, axis=0)]
    says = "with probabilities, success rises in every round"
    measured = f"{curve(honest)}, with gains of {shown(gains)}"
    yield Claim("§5.1", says, measured, all(gain.low > 0 for gain in gains), effects=gains)

    changes = [effects.mean(later - actions[1]) for later in actions[2:]]
    says = f"with actions it stalls (within {STALL} of round 2)"
    measured = f"{curve(actions)}, with changes since round 2 of {shown(changes)}"
    yield Claim("§5.1", says, measured, all(abs(change.size) <= STALL for change in changes), effects=changes)

    gaps = [effects.mean(gap) for gap in (honest - actions)[1:]]
    says = "probabilities beat actions from round 2 on"
    yield Claim("§5.1", says, f"by {shown(gaps)}", all(gap.low > 0 for gap in gaps), effects=gaps)

    for name, arms in ("c alone", C_ALONE), ("c and λ", BOTH_BIASES):
        says = f"with {name}, success gets worse from round 2 on"
        yield at_both_sizes(says, arms, lambda arm: falls(success[arm]))
        says = f"with {name}, self-calibration wins back a part of the loss (5% to 95%)"
        yield at_both_sizes(says, arms, lambda arm: wins_back(success, arm, "self", least=0.05, most=0.95))
    says = "with c and λ, conversation calibration wins back nearly all (95% or more)"
    yield at_both_sizes(says, BOTH_BIASES, lambda arm: wins_back(success, arm, "conv", least=0.95, most=np.inf))


def at_both_sizes(says: str, arms: list[Arm], judge: Callable[[Arm], Finding]) -> Claim:
    strong, mild = map(judge, arms)
    measured = f"at {arms[0]}: {strong.measured}; at {arms[1]}: {mild.measured}"
    holds = strong.holds and mild.holds
    depends = strong.holds != mild.holds
    return Claim("Figures 4, 5", says, measured, holds, depends=depends, effects=strong.effects + mild.effects)


def falls(success: np.ndarray) -> Finding:
    """Counted from round 2, the first with both views. Bias cannot change round 1's decision."""
    change = effects.mean(success[-1] - success[1])
    some_round_rises = any(effects.mean(gain).low > 0 for gain in np.diff(success[1:], axis=0))
    measured = f"{curve(success)}, a change since round 2 of {change.shown()}"
    return Finding(change.high < 0 and not some_round_rises, measured, [change])


def wins_back(success: Success, biased: Arm, repair: str, least: float, most: float) -> Finding:
    repaired = success[replace(biased, calibrate=repair)]
    last = success[biased][-1]
    share = effects.share(gain=repaired[-1] - last, loss=success[HONEST][-1] - last)
    if share is None:
        return Finding(False, f"{curve(repaired)}, but the bias lost nothing", [])
    return Finding(least <= share.size < most, f"{curve(repaired)}, which is {share.shown('.1%')}", [share])


def curve(success: np.ndarray) -> str:
    return listed(success.mean((1, 2)))


def shown(found: list[Effect]) -> str:
    return ", ".join(effect.shown() for effect in found)
